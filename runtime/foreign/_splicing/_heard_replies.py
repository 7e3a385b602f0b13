"""The replies that this run of the program has heard, and what the model has seen that the program has not."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import dropwhile

from runtime.foreign._splicing._formats import FORMATS, Json, unmarked
from runtime.foreign._splicing._record import ExchangeNode
from runtime.foreign._splicing._requests import FramedRequest, ItemCache, Span, WireItem, marks_of
from runtime.foreign._splicing._rewrites import has_summary, is_transcript_of, may_go_on_from, quotes_a_call

_TELLING_CHARS = 20
_SUMMARIES = 256  # a summary is used as soon as it is written


@dataclass(slots=True, eq=False)
class HeardReply:
    """A reply as the program heard it.

    Attributes:
        request: The program's own, without any splice.
        said: The reply's items, which may lack some of its calls.
        spliced: The rounds that the model saw between that request and this reply.
        withheld: The results of the calls that it lacks.
    """

    node: ExchangeNode
    parent: HeardReply | None
    request: FramedRequest
    said: tuple[WireItem, ...]
    spliced: tuple[WireItem, ...] = ()
    withheld: tuple[Json, ...] = ()
    marks: frozenset[str] = frozenset()
    is_spliced: bool = False

    def __post_init__(self) -> None:
        self.marks = marks_of(self.said)
        self.is_spliced = bool(self.spliced or self.withheld or (self.parent and self.parent.is_spliced))


class HeardReplies:
    """The replies that one run of a program has heard. `open` has those with calls, until a request follows."""

    def __init__(self) -> None:
        self.open: dict[HeardReply, None] = {}
        self.by_id: dict[object, HeardReply] = {}
        self._by_mark: defaultdict[str, list[HeardReply]] = defaultdict(list)
        self._summaries: deque[tuple[ExchangeNode, HeardReply]] = deque(maxlen=_SUMMARIES)

    def add(self, heard: HeardReply) -> None:
        self.by_id[str((heard.node.reply or {}).get("id"))] = heard
        self._index(heard)
        if any(each.calls for each in heard.said):
            self.open[heard] = None
        elif not heard.request.tools and (about := self._summarised_by(heard)):
            self._summaries.append((heard.node, about))

    def rewritten_as(self, request: FramedRequest) -> HeardReply | None:
        """The reply whose conversation it has as a transcript or a summary."""
        for summary, about in reversed(self._summaries):
            if has_summary(request, summary, about.node):
                self._summaries.remove((summary, about))
                return about
        return next((each for each in reversed(self.open) if is_transcript_of(request, each.node)), None)

    def perhaps_rewritten_as(self, request: FramedRequest) -> HeardReply | None:
        """Only of the replies with a splice, which the request would lose."""
        running = [each.node for each in self.open]
        return next((x for x in reversed(self.open) if x.is_spliced and may_go_on_from(request, x.node, running)), None)

    def _summarised_by(self, heard: HeardReply) -> HeardReply | None:
        if heard.node.is_side_request:
            return heard.parent
        return next((each for each in reversed(self.open) if quotes_a_call(heard.request, each.node)), None)

    def followed_by(self, request: FramedRequest) -> HeardReply | None:
        """The last reply that it repeats. Some servers give every call one id, so what precedes it decides a tie."""
        for span, marks in reversed(request.turns):
            if self._renamed(request, span, marks) or any(mark in self._by_mark for mark in marks):
                fitting = [x for mark in marks for x in self._by_mark.get(mark, ()) if _may_be(x, request, span)]
                if len(fitting := list(dict.fromkeys(fitting))) > 1:
                    return max(reversed(fitting), key=lambda each: self._fit(each, request, span))
                if fitting:
                    return fitting[0]
        return None

    def _index(self, heard: HeardReply) -> None:
        for mark in heard.marks:
            self._by_mark[mark].append(heard)

    def _renamed(self, request: FramedRequest, span: Span, marks: frozenset[str]) -> bool:
        """A program may give calls ids of its own, or rewrite their arguments. The reply is then known by its place."""
        if any(mark in self._by_mark for mark in marks) or not any(x.calls for x in request.items[slice(*span)]):
            return False
        history = request.history(span.start)
        if heard := next((each for each in self.open if each.request.history() == history), None):
            heard.marks = marks
            self._index(heard)
        return heard is not None

    def _fit(self, heard: HeardReply, request: FramedRequest, span: Span) -> tuple[object, ...]:
        place = request.place_of(heard.marks, span.start + 1) or span
        before, own = request.history(place.start), heard.request.history()
        calls = marks_of(request.items[slice(*place)]) == heard.marks
        role = request.prompt == heard.request.prompt, request.has_role_of(heard.request)
        return before == own, calls, role, heard in self.open, not heard.node.children, len({*before} & {*own})


def _may_be(heard: HeardReply, request: FramedRequest, span: Span) -> bool:
    """Words such as "ok" are no proof, unless they follow the same message, or what a trim has left."""
    if heard.request.protocol != request.protocol:
        return False
    if any(each.calls for each in heard.said):
        return True
    is_next = not any(each.is_taken for each in heard.node.children) and request.has_role_of(heard.request)
    if is_next and any(len(each) >= _TELLING_CHARS for each in heard.marks):  # whatever summary they follow
        return True
    before, own = request.history(span.start), heard.request.history()
    return before[-1:] == own[-1:] or {*before} <= {*own}


def as_the_model_saw(request: FramedRequest, heard: HeardReply | None, items: ItemCache) -> FramedRequest:
    """The request with each splice of its conversation, just before the reply that followed that.

    A splice is older than that reply, so a program that trims the reply away is rid of the splice too. If it has put
    other words in the reply's place, those cannot tell of the splice, which then goes before them.
    """
    if not (heard and heard.is_spliced):
        return request
    sent, before, lost, first = list(request.items), None, list[WireItem](), heard
    while heard and heard.is_spliced:
        if place := request.place_of(heard.marks, before):
            before = place.start
            if heard.withheld:
                rest = [x.raw for x in sent[slice(*place)] if x.side != "assistant"] + [
                    x.raw for x in sent[place.end :]
                ]
                answers = FORMATS[request.protocol].answer(heard.withheld, rest)
                sent[before:] = *heard.node.said, *items.read(request.protocol, answers)
            sent[before:before] = heard.spliced
        else:
            lost[:0] = *heard.spliced, *_withheld_round(heard, items)
        first, heard = heard, heard.parent
    if lost and _is_rewritten(request, first.request):
        opening, at = _opening(first.request), request.start
        is_kept = [x.words for x in sent[at : at + len(opening)]] == [x.words for x in opening]
        again = () if is_kept else items.read(request.protocol, (unmarked(each.raw) for each in opening))
        at += len(opening) * is_kept
        sent[at:at] = *again, *lost
    return FramedRequest(request.protocol, request.frame, tuple(sent))


def _withheld_round(heard: HeardReply, items: ItemCache) -> tuple[WireItem, ...]:
    """The calls that were left out of a reply, with their results."""
    if not (heard.withheld and heard.node.reply):
        return ()
    format, request = FORMATS[heard.request.protocol], heard.request
    answers = items.read(request.protocol, format.answer(heard.withheld, ()))
    kept = {call.id for call in heard.node.calls} - {each.id for item in answers for each in item.results}
    said = format.items_of(format.without(heard.node.reply, kept), request.frame)
    return *items.read(request.protocol, said), *answers


def _opening(request: FramedRequest) -> tuple[WireItem, ...]:
    """Its messages before the model's first."""
    return request.items[request.start : request.turns[0][0].start if request.turns else None]


def _is_rewritten(request: FramedRequest, earlier: FramedRequest) -> bool:
    """Whether it begins with other words than the earlier one, and not just with fewer."""
    is_new = {each.words for each in _opening(request)} - {*earlier.history()}
    return bool(is_new) or not request.has_prompt_of(earlier)


def rounds_of(path: Sequence[ExchangeNode]) -> tuple[WireItem, ...]:
    """What the last request of a path has beyond the first: as much of it as the program had not trimmed."""
    first, last = path[0].request, path[-1].request
    start = len(last.items)
    for node in reversed(path[1:]):
        if (place := last.place_of(marks_of(node.round), start)) is None:  # whatever is new before it is a summary
            return *_summary(first, last, start), *last.items[start:]
        start = place.start
    return last.items[start:]


def _summary(first: FramedRequest, last: FramedRequest, end: int) -> list[WireItem]:
    """With any earlier splice that went before it. It may be in the prompt, which a restart has put back."""
    known, digests = set(first.history()), {each.digest for each in first.items}
    items = list(dropwhile(lambda each: each.digest in digests, last.items[last.start : end]))
    new = [x for x in items if x.side == "assistant" or x.results or x.words not in known]
    prompt = [] if last.has_prompt_of(first) else [{"role": "user", "content": last.prompt}]
    return [*ItemCache().read(last.protocol, [each for each in prompt if each["content"]]), *new]
