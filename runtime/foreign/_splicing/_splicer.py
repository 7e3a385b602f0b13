"""What to do with each request of one run of a program.

A request that was recorded is not sent again. The splicer follows its conversation past each reply whose calls have
run, up to one that the program must hear, or to the end. The model goes on seeing the rounds that were passed, and the
program never hears of them. With `replay`, it passes none.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from runtime.agents import (
    Exchanges,
    ProgramAnswered,
    ProgramAsked,
    ProgramCalled,
    ProgramRejoined,
    ProgramReturned,
    Warned,
    digest_of,
    slices_of,
)
from runtime.calls import interrupted
from runtime.durable import Entry
from runtime.errors import UsageError
from runtime.foreign._splicing._conventions import forces_a_call, is_output
from runtime.foreign._splicing._differences import CHANGED_BY, REWRITTEN, Difference, difference
from runtime.foreign._splicing._formats import FORMATS, ItemCall, Json, unmarked
from runtime.foreign._splicing._heard_replies import HeardReplies, HeardReply, as_the_model_saw, rounds_of
from runtime.foreign._splicing._matching import ExchangeMatcher
from runtime.foreign._splicing._record import ExchangeNode, read_record
from runtime.foreign._splicing._requests import FramedRequest, ItemCache, WireItem, encoded, marks_of, name_in
from runtime.foreign._splicing._rewrites import may_go_on_from
from runtime.model import Message, Reply, ToolCall

_PREVIOUS = "previous_response_id"
_RESULT_CHARS = 20_000  # in an entry; the blob has all


@dataclass(slots=True)
class UseRecord:
    """A plan: commit the entries, and give the program this recorded reply."""

    reply: Json
    entries: list[Entry]


@dataclass(slots=True)
class AskModel:
    """A plan: commit the entries and the blobs, and send this body. `path` has the exchanges that led to it."""

    body: Json
    entries: list[Entry]
    blobs: dict[str, bytes]
    heard: HeardReply
    path: Sequence[ExchangeNode] = field(default=())


class Splicer:
    """The planner of one run of a program's requests.

    The entries that a method gives must be applied to `exchanges` before the next call.
    """

    def __init__(
        self, exchanges: Exchanges, blobs: Mapping[str, bytes], *, replay: bool, idempotent: Collection[str] = ()
    ) -> None:
        self._exchanges, self._replay, self._idempotent = exchanges, replay, idempotent
        self._items, self._heard, self._stored = ItemCache(), HeardReplies(), set(blobs)
        self._nodes = read_record(exchanges, blobs, self._items)
        self._recorded = list(self._nodes.values())
        self._matcher = ExchangeMatcher(exchanges, self._nodes, idempotent)

    def running(self) -> list[str]:
        """The tools whose calls the program has heard and not yet answered."""
        ids = ((heard.node, {x.id for item in heard.said for x in item.calls}) for heard in self._heard.open)
        return [call.name for node, heard in ids for call in node.tool_calls if call.id in heard]

    def is_taken(self, exchange: int) -> bool:
        return self._nodes[exchange].is_taken

    def plan(self, protocol: str, body: Json, now: float) -> UseRecord | AskModel | Difference:
        """A Difference changes nothing, so the request may be planned again. Raises UsageError."""
        request, heard = self._read(protocol, body)
        heard = heard or self._heard.followed_by(request) or self._heard.rewritten_as(request)
        found = None if heard or not self._recorded else self._matcher.opening(request, set(self.running()), now)
        if not (heard or isinstance(found, ExchangeNode)):
            heard = self._remembered(request)
        if not (heard or isinstance(found, ExchangeNode)) and (perhaps := self._heard.perhaps_rewritten_as(request)):
            if REWRITTEN not in self._exchanges.reuse_by_difference:
                return self._rewrite(perhaps.node, perhaps.request, request)
            heard = perhaps if self._exchanges.reuse_by_difference[REWRITTEN] else None
        seen = as_the_model_saw(request, heard, self._items)
        echo = place.start if heard and (place := seen.place_of(heard.marks)) else len(seen.items)
        if heard:
            found = self._matcher.sequel(heard.node, seen, echo, now)
        if isinstance(found, Difference):
            return found
        if found and (undecided := self._undecided(found)):
            return undecided
        if heard:
            self._heard.open.pop(heard, None)
        if found:
            return self._resume(found, heard, request, seen)
        as_it_is = seen is request or (heard and body.get(_PREVIOUS) and not heard.withheld)
        extends = bool(heard and _extends(request, heard.request))
        node, entries, blobs = self._record(seen, heard.node if heard else None, echo, extends)
        return AskModel(body if as_it_is else seen.body(), entries, blobs, HeardReply(node, heard, request, ()))

    def answered(
        self, send: AskModel, whole: Json, reply: Reply
    ) -> tuple[ProgramAnswered, list[Entry], dict[str, bytes]]:
        """The entries and blobs to commit before the program hears the reply."""
        waiting, node, data = send.heard, send.heard.node, encoded(whole)
        node.answer(whole, self._items)
        self._heard.add(HeardReply(node, waiting.parent, waiting.request, node.said, waiting.spliced))
        answered = ProgramAnswered(exchange=node.number, reply=reply, body=digest_of(data))
        return answered, list(self._called(node, node.calls)), self._new({answered.body: data})

    def abandon(self, send: AskModel) -> None:
        """It got no reply, so the same request may come again."""
        for node in (*send.path, send.heard.node):
            node.is_taken = node.is_skipped = False

    def _read(self, protocol: str, body: Json) -> tuple[FramedRequest, HeardReply | None]:
        """The request with all its conversation, and any reply that it names as the previous one."""
        frame = dict(body)
        raws = frame.pop(key := FORMATS[protocol].key, [])
        raws = [{"role": "user", "content": raws}] if isinstance(raws, str) else raws
        if not (isinstance(raws, list) and all(isinstance(each, dict) for each in raws)):
            raise UsageError("bad_request", f"{key} must be a list of objects")
        items = self._items.read(protocol, raws)
        if not isinstance(previous := frame.get(_PREVIOUS), str):
            return FramedRequest(protocol, frame, items), None
        kept = (each for each in self._recorded if each.reply and each.reply.get("id") == previous)
        if (heard := self._heard.by_id.get(previous) or self._as_if_heard(next(kept, None))) is None:
            return FramedRequest(protocol, frame, items), None
        del frame[_PREVIOUS]
        frame |= {name: heard.request.frame[name] for name in heard.request.frame.keys() & {_PREVIOUS}}
        return FramedRequest(protocol, frame, (*heard.request.items, *heard.said, *items)), heard

    def _remembered(self, request: FramedRequest) -> HeardReply | None:
        """A program that stores its own history comes back in the middle of a conversation."""
        if not (self._recorded and request.turns):
            return None
        span, marks = request.turns[-1]
        fitting = (x for x in self._recorded if not x.is_taken and marks & marks_of(x.said))
        same = (x for x in fitting if _but_results(x.request.items) == _but_results(request.items[: span.start]))
        if (node := next(same, None)) is None:
            return None
        return self._as_if_heard(node, self._cut_off(node, request))

    def _cut_off(self, last: ExchangeNode, request: FramedRequest) -> HeardReply | None:
        """The calls that it stored just before a crash have no results, and a provider would refuse them so."""
        answered, nodes, heard = {x.id for item in request.items for x in item.results}, [last], None
        while nodes[-1].parent:
            nodes.append(nodes[-1].parent)
        for node in reversed(nodes):
            if missing := [each for each in node.calls if each.id not in answered]:
                results = tuple(node.results().get(each.id) or self._unknown(node, each) for each in missing)
                heard = HeardReply(node, heard, node.request, node.said, (), results)
        return heard

    def _as_if_heard(self, node: ExchangeNode | None, cut_off: HeardReply | None = None) -> HeardReply | None:
        if node is None:
            return None
        heard = cut_off if cut_off and cut_off.node is node else HeardReply(node, cut_off, node.request, node.said)
        self._heard.add(heard)
        while node:
            node.is_taken, node = True, node.parent
        return heard

    # Following the record

    def _resume(
        self, node: ExchangeNode, heard: HeardReply | None, request: FramedRequest, seen: FramedRequest
    ) -> UseRecord | AskModel:
        entries, path = list[Entry](), [node]
        if not node.parent and (within := self._within()) != node.exchange.within:
            entries.append(ProgramRejoined(exchange=node.number, within=within))
        while node.reply:
            node.is_taken, after = True, self._next(node)
            if (calls := self._to_hear(node, after)) is not None:
                entries += self._called(node, calls)
                entries += () if self._replay else self._warnings(node, calls)
                return UseRecord(self._hear(path, calls, after, heard, request), entries)
            node.is_skipped = True
            if after is None:
                break
            path.append(node := after)
        send = self._go_on(path, heard, request, seen)
        send.entries[:0] = entries
        return send

    def _next(self, node: ExchangeNode) -> ExchangeNode | None:
        """The request that went on from it: the first to be answered, or else the last to be tried."""
        free = [x for x in node.children if x.number not in self._exchanges.forgotten and not x.is_side_request]
        if not free and self._exchanges.reuse_by_difference.get(REWRITTEN):
            return self._perhaps_next(node)
        return max(free, key=_precedence, default=None)

    def _perhaps_next(self, node: ExchangeNode) -> ExchangeNode | None:
        """A conversation that opened while its calls ran, and may be the same one in other words."""
        if node.results() or self._replay:
            return None
        roots = (x for x in self._recorded if not (x.parent or x.is_taken) and node.number in x.exchange.within)
        around = ((each, [self._nodes[n] for n in each.exchange.within]) for each in roots)
        return next((each for each, running in around if may_go_on_from(each.request, node, running)), None)

    def _undecided(self, node: ExchangeNode) -> Difference | None:
        """What an operator must decide before the record is followed from there, since a tool might run again."""
        while node.reply and not self._replay:
            after, decided = self._next(node), self._exchanges.reuse_by_difference
            if after is None:
                other = None if REWRITTEN in decided or not self._not_idempotent(node) else self._perhaps_next(node)
                return self._rewrite(node, node.request, other.request) if other else None
            if (calls := self._to_hear(node, after)) is not None:
                if not (again := self._not_idempotent(node, calls)) or _changed_by(again) in decided:
                    return None
                roles = (f"{x.request.prompt} {' '.join(x.request.tools)}" for x in (node, after))
                return difference(node.number, next(roles), next(roles), again)._replace(name=_changed_by(again))
            node = after
        return None

    def _rewrite(self, node: ExchangeNode, before: FramedRequest, after: FramedRequest) -> Difference:
        tools = tuple(dict.fromkeys(call.name for each in node.root().tree() for call in each.tool_calls))
        return difference(node.number, before.text, after.text, tools)._replace(name=REWRITTEN)

    def _not_idempotent(self, node: ExchangeNode, calls: Sequence[ItemCall] | None = None) -> tuple[str, ...]:
        """The names of its tools that have run, of these calls or all, and must not run again."""
        have_run = (x for x in node.tool_calls if x.id in node.exchange.called and (calls is None or x in calls))
        return tuple(sorted({x.name for x in have_run} - {*self._idempotent}))

    def _to_hear(self, node: ExchangeNode, after: ExchangeNode | None) -> list[ItemCall] | None:
        """Which of a reply's calls the program must hear. None if it need not hear the reply at all."""
        calls, tool_calls = node.calls, node.tool_calls
        if self._replay or not calls:
            return calls
        if after is None:
            once, told = self._not_idempotent(node), node.results()
            has_run = [x for x in tool_calls if x.id in node.exchange.called and (x.name in once or x.id in told)]
            return [each for each in calls if each not in has_run] or None
        others = [each for each in calls if each not in tool_calls]
        if after.parent and not after.exchange.asked.extends:
            is_passed = self._exchanges.reuse_by_difference.get(_changed_by(self._not_idempotent(node)))
            return others or (None if is_passed else calls)
        if after.request.prompt == node.request.prompt:  # so nothing was handed off, whatever the call's name
            others = [each for each in others if is_output(each, node.request)]
        is_repair = not any(each.text for each in after.round if each.side != "assistant")
        return [each for each in others if not (is_repair and is_output(each, node.request))] or None

    def _hear(
        self,
        path: Sequence[ExchangeNode],
        calls: Sequence[ItemCall],
        after: ExchangeNode | None,
        heard: HeardReply | None,
        request: FramedRequest,
    ) -> Json:
        node, format = path[-1], FORMATS[request.protocol]
        assert node.reply is not None
        known = node.results() | {x.id: x.raw for item in (after.round if after else ()) for x in item.results}
        withheld = {x.id: known.get(x.id) or self._unknown(node, x) for x in node.calls if x not in calls}
        reply = format.without(node.reply, withheld) if withheld else node.reply
        said = self._items.read(request.protocol, format.items_of(reply, request.frame))
        self._heard.add(HeardReply(node, heard, request, said, rounds_of(path), tuple(withheld.values())))
        return reply

    def _go_on(
        self, path: Sequence[ExchangeNode], heard: HeardReply | None, request: FramedRequest, seen: FramedRequest
    ) -> AskModel:
        """From the end of the record, which is a request with no reply, or a reply whose calls have no results."""
        last, spliced = path[-1], rounds_of(path)
        known = last.results()
        results = [known.get(each.id) or self._unknown(last, each) for each in last.calls]
        frame = {name: value for name, value in seen.frame.items() if name != "tool_choice"}
        # A program may force its first call only, and the model must not be forced to make a call again.
        is_forced_again = name_in(last.request.frame.get("tool_choice")) or len(last.request.tools) == 1
        if "tool_choice" in last.request.frame and not (
            results and forces_a_call(last.request.frame) and is_forced_again
        ):
            frame["tool_choice"] = last.request.frame["tool_choice"]
        parent, round = last.parent, last.round
        if last.reply:
            answers = self._items.read(seen.protocol, FORMATS[seen.protocol].answer(results, ()))
            parent, round = last, (*last.said, *answers)
            spliced += round
        sent = FramedRequest(seen.protocol, frame, (*seen.items, *spliced))
        node, entries, blobs = self._record(sent, parent, len(sent.items) - len(round), True)
        return AskModel(sent.body(), entries, blobs, HeardReply(node, heard, request, (), spliced), path)

    def _unknown(self, node: ExchangeNode, call: ItemCall) -> Json:
        return FORMATS[node.request.protocol].error(call, _unknown_text(call))

    def _warnings(self, node: ExchangeNode, calls: Sequence[ItemCall]) -> list[Warned]:
        why = "after a crash, since its prompt or tools had changed with that call"
        return [Warned(text=f"a program ran {name} again {why}") for name in self._not_idempotent(node, calls)]

    # Adding to the record

    def _within(self) -> tuple[int, ...]:
        return tuple(each.node.number for each in self._heard.open)

    def _record(
        self, sent: FramedRequest, parent: ExchangeNode | None, echo: int, extends: bool
    ) -> tuple[ExchangeNode, list[Entry], dict[str, bytes]]:
        before = [each.digest for each in parent.request.items] if parent else []
        frame = encoded(sent.frame)
        asked = ProgramAsked(
            protocol=sent.protocol,
            frame=digest_of(frame),
            items=slices_of([each.digest for each in sent.items], before),
            parent=parent.number if parent else None,
            echo=echo,
            extends=extends,
            within=() if parent else self._within(),
        )
        new = {x.digest: encoded(unmarked(x.raw)) for x in sent.items if x.digest not in self._stored}
        number = len(self._exchanges)
        node = self._nodes[number] = ExchangeNode(number, self._exchanges, parent, sent, is_taken=True)
        returned = list(self._returned(parent, sent.items[echo:])) if parent else []
        return node, [*returned, asked], self._new({asked.frame: frame, **new})

    def _called(self, node: ExchangeNode, calls: Sequence[ItemCall]) -> Iterator[Entry]:
        for call in calls:
            if call.id not in node.exchange.called and not is_output(call, node.request):
                yield ProgramCalled(exchange=node.number, call_id=call.id, name=call.name)

    def _returned(self, node: ExchangeNode, round: Sequence[WireItem]) -> Iterator[Entry]:
        results, exchange = {each.id: each for item in round for each in item.results}, node.exchange
        for call in node.calls:
            if call.id in exchange.called and call.id not in exchange.returned and (result := results.get(call.id)):
                is_known = result.text != _unknown_text(call)
                is_error = bool(result.raw.get("is_error")) or not is_known
                message = Message(role="tool", call_id=call.id, text=result.text[:_RESULT_CHARS], is_error=is_error)
                yield ProgramReturned(exchange=node.number, name=call.name, message=message, is_known=is_known)

    def _new(self, blobs: dict[str, bytes]) -> dict[str, bytes]:
        new = {digest: data for digest, data in blobs.items() if digest not in self._stored}
        self._stored.update(new)
        return new


def _but_results(items: Sequence[WireItem]) -> list[tuple[str, tuple[ItemCall, ...]]]:
    return [(each.text, each.calls) for each in items if each.side != "system" and (each.text or each.calls)]


def _extends(request: FramedRequest, earlier: FramedRequest) -> bool:
    """Many programs offer no tools once they have the results."""
    return request.has_role_of(earlier) if request.tools else request.has_prompt_of(earlier)


def _precedence(node: ExchangeNode) -> tuple[bool, bool, float]:
    return node.exchange.asked.extends, bool(node.round), -node.number if node.reply else node.number - 1e9


def _changed_by(tools: Sequence[str]) -> str:
    return CHANGED_BY + digest_of(" ".join(tools).encode())[:8]


def _unknown_text(call: ItemCall) -> str:
    return interrupted(ToolCall(id=call.id, name=call.name)).text
