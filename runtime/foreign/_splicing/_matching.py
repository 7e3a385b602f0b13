"""Which recorded exchange a restarted program's request is.

Nothing in a request says whether it opens a subagent's conversation. So that is judged by the tools that were running
when it opened: a subagent's is over with the call that made it, and an equal one from a later call is new work.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Set
from dataclasses import dataclass

from runtime.agents import Exchanges
from runtime.foreign._splicing._clock_readings import without_clock_readings
from runtime.foreign._splicing._differences import Difference, difference
from runtime.foreign._splicing._record import ExchangeNode
from runtime.foreign._splicing._requests import FramedRequest

_TELLING_CHARS = 8  # a shorter argument may be in a prompt by chance


@dataclass(frozen=True, slots=True)
class ExchangeMatcher:
    """The search of the record for a request.

    Each method gives the exchange, or None for new work, or the Difference that only an operator can decide.
    """

    exchanges: Exchanges
    nodes: Mapping[int, ExchangeNode]
    idempotent: Collection[str]

    def opening(self, request: FramedRequest, running: Set[str], now: float) -> ExchangeNode | Difference | None:
        """`running` are the names of the tools that the program is running."""
        roots = [each for each in self.nodes.values() if not each.parent]
        if not (free := [each for each in self._free(roots) if not (running and self._is_spent(each))]):
            return None
        doubtful = [each for each in free if self._is_over(each) and self._may_be_of(each, running)]
        same = (x for x in free if x not in doubtful and x.request.protocol == request.protocol)
        if not request.frame.get("conversation") and (node := _equal(same, _opening, request.opening, now)):
            return node
        latest = max((each.number for each in roots if each.is_taken), default=-1)
        expected = [
            each
            for each in free
            if (request.tools and self._is_expected(each, request, running, latest))
            or (each in doubtful and _equal([each], _opening, request.opening, now))
        ]
        return self._nearest(expected, _opening, request.opening, now)

    def sequel(
        self, parent: ExchangeNode, request: FramedRequest, echo: int, now: float
    ) -> ExchangeNode | Difference | None:
        if not (free := self._free(parent.children)):
            return None
        text = request.sequel(echo)
        return _equal(free, _sequel, text, now) or self._nearest(free, _sequel, text, now)

    def _free(self, nodes: Iterable[ExchangeNode]) -> list[ExchangeNode]:
        return [x for x in nodes if x.reply and not x.is_taken and x.number not in self.exchanges.forgotten]

    def _nearest(
        self, nodes: Iterable[ExchangeNode], text_of: Callable[[ExchangeNode], str], text: str, now: float
    ) -> ExchangeNode | Difference | None:
        """Of those that called tools. To begin any other again costs only money."""
        differences = [
            difference(x.number, _timeless(x, text_of), without_clock_readings(text, now), tools)
            for x in nodes
            if (tools := self._tools_called(x))
        ]
        if (nearest := min(differences, default=None)) and (nearest.exchange, nearest.name) in self.exchanges.reused:
            return self.nodes[nearest.exchange]
        return nearest

    def _tools_called(self, node: ExchangeNode) -> tuple[str, ...]:
        names = (call.name for each in node.tree() for call in each.tool_calls if call.id in each.exchange.called)
        return tuple(name for name in dict.fromkeys(names) if name not in self.idempotent)

    def _is_expected(self, root: ExchangeNode, request: FramedRequest, running: Set[str], latest: int) -> bool:
        """Whether the program has yet to open it, so that this request may be that opening in other words."""
        if _has_ended(root) and root.last().number < latest:
            return False
        if not any(each.is_skipped for each in self._around(root)):
            return True
        could_repeat = request.tools.keys() & self._tools_called(root)
        return bool(could_repeat) and not (self._callers(root) or self._may_be_of(root, running))

    def _around(self, root: ExchangeNode) -> list[ExchangeNode]:
        return [self.nodes[each] for each in root.exchange.within]

    def _is_over(self, root: ExchangeNode) -> bool:
        """Whether it ended during a tool call that this run of the program has passed."""
        return _has_ended(root) and any(x.is_skipped and _outlasts(x, root) for x in self._around(root))

    def _is_spent(self, root: ExchangeNode) -> bool:
        """Whether it is a subagent's, whose answer has gone to the call that it was for."""
        if not self._is_over(root):
            return False
        callers = self._callers(root)
        return bool(callers) and all(_outlasts(x, root) and (x.is_skipped or not x.is_taken) for x in callers)

    def _callers(self, root: ExchangeNode) -> list[ExchangeNode]:
        """Of the replies whose tools were running when it opened, those with the most to show that it was theirs."""
        signs = {each: _sign(each, root) for each in self._around(root)}
        return [each for each, sign in signs.items() if sign and sign == max(signs.values())]

    def _may_be_of(self, root: ExchangeNode, running: Set[str]) -> bool:
        """Whether a tool that ran when it opened runs again. One agent with several tasks is no subagent of itself."""
        others = (each for each in self._around(root) if not root.request.has_role_of(each.root().request))
        return any(call.name in running for each in others for call in each.calls)


def _outlasts(caller: ExchangeNode, root: ExchangeNode) -> bool:
    """Whether the results of its calls are known, and came after that conversation's last request."""
    results = caller.exchange.returned
    return (
        bool(results and caller.children) and all(results.values()) and root.last().number < caller.children[0].number
    )


def _sign(caller: ExchangeNode, root: ExchangeNode) -> int:
    """4 for a result that holds that conversation's answer, 2 for an argument that is its task, 1 for one in that."""
    task, answer = "".join(root.request.history()[-1:]), "".join(each.text for each in root.last().said).strip()
    given = [text for call in caller.calls for text in call.texts]
    results = (result.text for child in caller.children for item in child.round for result in item.results)
    has_answer = bool(answer) and any(answer in each for each in results)
    return 4 * has_answer + 2 * (task in given) + any(len(each) >= _TELLING_CHARS and each in task for each in given)


def _equal(
    nodes: Iterable[ExchangeNode], text_of: Callable[[ExchangeNode], str], text: str, now: float
) -> ExchangeNode | None:
    """The first that is equal, or else the first that differs only in the time of day."""
    nodes = list(nodes)
    if exact := next((each for each in nodes if text_of(each) == text), None):
        return exact
    timeless = without_clock_readings(text, now)
    return next((each for each in nodes if _timeless(each, text_of) == timeless), None)


def _timeless(node: ExchangeNode, text_of: Callable[[ExchangeNode], str]) -> str:
    if node.timeless is None:
        node.timeless = without_clock_readings(text_of(node), node.exchange.at)
    return node.timeless


def _opening(node: ExchangeNode) -> str:
    return node.request.opening


def _sequel(node: ExchangeNode) -> str:
    return node.request.sequel(node.exchange.asked.echo)


def _has_ended(root: ExchangeNode) -> bool:
    return bool((last := root.last()).reply) and not last.tool_calls
