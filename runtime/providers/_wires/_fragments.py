"""From the fragments in a stream to the tool calls that the model meant.

Servers send a call's arguments as deltas, as growing snapshots, after a placeholder, or once more as a whole. Under
one id none of those is a second call; different arguments under one id are. In doubt no call is added: a model can
ask again for a call that was lost, but one that ran twice cannot be taken back.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise, takewhile

from runtime.model import ToolCall

_JSON = json.JSONDecoder()
_NOT_SPACE = re.compile(r"\S")
_PLACEHOLDERS = ("", "{}", '""', "null", "[]", '"{}"')


@dataclass(slots=True, eq=False)
class _Group:
    """The fragments that came under one index, id and name. `named` has the positions that the name came at."""

    index: object
    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    named: set[int] = field(default_factory=set)
    extra: object = None
    only_whole_calls: bool = True

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class CallFragments:
    """Collects the `tool_calls` deltas of Chat Completions."""

    def __init__(self) -> None:
        self._groups: list[_Group] = []
        self._at: dict[object, _Group] = {}

    def add(self, index: object, call_id: str | None, name: str | None, arguments: object, extra: object) -> None:
        group = self._at.get(index)
        if group is None or (call_id and call_id != group.id) or (name and name != group.name):
            group = self._at[index] = self._find(group, index, str(call_id or ""), name or "")
        if extra:
            group.extra = extra
        if name:
            group.named.add(len(group.pieces))
        if not (name and arguments):
            group.only_whole_calls = False
        if arguments:
            group.pieces.append(arguments if isinstance(arguments, str) else json.dumps(arguments))

    def characters(self) -> int:
        return sum(new_characters(group.pieces) for group in self._groups)

    def calls(self) -> list[tuple[ToolCall, object]]:
        """Each call, with what else the server attached to it."""
        groups = self._groups
        if all(isinstance(group.index, int) for group in groups):
            groups = sorted(groups, key=lambda group: int(str(group.index)))
        found = [
            (ToolCall(id=group.id, name=group.name, arguments=arguments), None if position else group.extra)
            for group in _with_parts_joined(_with_strays_joined(groups))
            for position, arguments in enumerate(_arguments_of(group))
        ]
        kept = set(map(id, distinct([call for call, _ in found])))
        return [each for each in found if id(each[0]) in kept]

    def _find(self, latest: _Group | None, index: object, call_id: str, name: str) -> _Group:
        """The group of a fragment that is not plainly a continuation of the latest one at its index."""
        known = [g for g in (self._groups if call_id else ()) if g.id == call_id and (not name or g.name in ("", name))]
        if group := next((g for g in reversed(known) if g.index == index), None):
            if latest and latest.id == call_id and name and "".join(group.pieces[-1:]).rstrip().endswith("}"):
                group = None  # after another function under this id, so that the calls keep their order
        elif known and not name:
            group = known[-1]
        elif latest and not (name and latest.name):  # some servers make up an id for every fragment
            unnamed_call = not latest.name and call_id and latest.id and call_id != latest.id
            group = None if unnamed_call else latest
        elif latest and name == latest.name and not latest.id:
            group = latest if not _is_whole(latest) else None
        elif latest and latest.id and not call_id and not latest.pieces:  # the name itself comes in pieces
            group, latest.name = latest, name if name.startswith(latest.name) else latest.name + name
        if group is None:
            self._groups.append(group := _Group(index))
        group.id, group.name = group.id or call_id, group.name or name
        return group


def distinct(calls: Sequence[ToolCall]) -> list[ToolCall]:
    """Without the repeats of a call under its id or under none, and without its placeholders and unfinished copies."""
    if len({call.id for call in calls if call.id}) == len(calls):
        return list(calls)
    identified = {(name, _key(call.arguments)) for call in calls if call.id for name in (call.name, "")}
    texts: dict[tuple[str, str], list[str]] = {}
    for call in calls:
        texts.setdefault((call.id, call.name), []).append(call.arguments)
    meant = {key: _meant(each) for key, each in texts.items()}
    kept = []
    for call in calls:
        if not call.id:
            if (call.name, _key(call.arguments)) not in identified:
                kept.append(call)
        elif call.arguments in (left := meant[call.id, call.name]):
            left.remove(call.arguments)
            kept.append(call)
    return kept


def one_calls_arguments(pieces: Sequence[str]) -> str:
    """For a protocol that marks where each call begins."""
    return _arguments_of(_Group(None, pieces=list(pieces)))[0]


def new_characters(pieces: Sequence[str]) -> int:
    """How much the model wrote, where a piece may be a snapshot that repeats the one before."""
    pairs = pairwise(("", *pieces))
    return sum(len(piece) - len(last) * (last.startswith("{") and piece.startswith(last)) for last, piece in pairs)


def _with_strays_joined(groups: Sequence[_Group]) -> Iterator[_Group]:
    """Some servers give each fragment a new index, or end with an empty one."""
    last: _Group | None = None
    for group in groups:
        if last and not (group.name or group.id) and (not group.pieces or not _is_whole(last)):
            last.pieces += group.pieces
        elif group.name or group.pieces:
            yield from [last] if last else ()
            last = group
    yield from [last] if last else ()


def _with_parts_joined(groups: Iterable[_Group]) -> list[_Group]:
    """Some servers give each fragment the name and a new id or index. They are one call if only together whole."""
    joined: list[_Group] = []
    for group in groups:
        joined.append(group)
        if not group.text.rstrip().endswith("}") or _is_whole(group):
            continue
        pieces: list[str] = []
        for count, first in enumerate(takewhile(lambda each: each.name == joined[-1].name, reversed(joined)), 1):
            pieces[:0] = first.pieces
            if first.text.lstrip().startswith("{") and _is_json("".join(pieces)):
                first.pieces = pieces
                joined[-count:] = [first]
                if len(joined) > 1 and not (head := joined[-2]).pieces and head.name == first.name:
                    head.pieces = joined.pop().pieces  # the opening fragment, which had only the name
                break
    return joined


def _is_whole(group: _Group) -> bool:
    return _is_json(group.text)


def _arguments_of(group: _Group) -> list[str]:
    """One text for each call in the group. What cannot be read for certain stays as it is, for the model to mend."""
    text = group.text
    if not text.strip() or _is_json(text):
        return [text if text.strip() else "{}"]
    offsets = [0, *accumulate(map(len, group.pieces))]
    openings = [at for offset in offsets if text.startswith("{", at := _next_word(text, offset))]
    named = {_next_word(text, offsets[position]) for position in group.named}
    parts = dict(_split(text, openings, named))
    if not group.id and group.only_whole_calls and len(group.pieces) == len(parts):
        # With no ids, nothing says that one repeats another.
        return [part for part in parts.values() if _squeezed(part) not in _PLACEHOLDERS] or list(parts.values())
    announced, since = set(), 0  # a further call must have been preceded by the function's name
    for at, part in parts.items():
        if any(since <= each <= at for each in named):
            announced.add(_key(part))
        if _squeezed(part) not in _PLACEHOLDERS:
            since = at + len(part)
    meant = _meant(list(parts.values()))
    if all(_key(part) in announced for part in meant[1:]):
        return meant
    # A server that parses as it goes closes each snapshot.
    growing = all(later.startswith(part.rstrip('"]} ')) and len(later) > len(part) for part, later in pairwise(meant))
    return meant[-1:] if growing else [text]


def _split(text: str, openings: list[int], named: set[int]) -> Iterator[tuple[int, str]]:
    """The JSON texts that follow one another, by offset, less the snapshots. An object may begin at `openings`."""
    at = _next_word(text, 0)
    while at < len(text):
        try:
            end = _JSON.raw_decode(text, at)[1]
        except (ValueError, RecursionError):
            if (after := _past_snapshots(text, at, openings)) > at:
                at = after
                continue
            end = next((each for each in openings if each > at and each in named and text[each - 1] == "}"), len(text))
        yield at, text[at:end]
        at = _next_word(text, end)


def _past_snapshots(text: str, at: int, openings: list[int]) -> int:
    """Skip an unfinished text that is then begun again, and any others like it that follow at once."""
    start = at
    for opening in openings:
        if opening > at:
            unfinished, again = text[at:opening], text[opening : opening + 4 * (opening - at)]
            if unfinished.rstrip().endswith("}") and _is_json(unfinished):
                break
            if again.startswith(unfinished) or _squeezed(again).startswith(_squeezed(unfinished)):
                at = opening
            elif at > start:
                break
    return at


def _meant(texts: list[str]) -> list[str]:
    """The first of each meaning, less the placeholders and the unfinished starts of others."""
    real = [text for text in texts if _squeezed(text) not in _PLACEHOLDERS]
    firsts: dict[str, str] = {}
    for text in real:
        firsts.setdefault(_key(text), text)
    squeezed = [_squeezed(text) for text in firsts.values()]
    return [
        text
        for text, own in zip(firsts.values(), squeezed, strict=True)
        if _is_json(text) or not any(other != own and other.startswith(own) for other in squeezed)
    ] or [next((text for text in texts if _squeezed(text) == "{}"), "{}")]


def _key(text: str) -> str:
    return _meaning(text) or text


def _is_json(text: str) -> bool:
    try:
        _JSON.decode(text)
    except (ValueError, RecursionError):
        return False
    return True


def _meaning(text: str) -> str | None:
    """The same for two spellings of one JSON value; None for what is no JSON."""
    try:
        value = json.loads(text, parse_float=_number)
        # A tool takes arguments that are encoded once more for the same.
        return (isinstance(value, str) and _meaning(value)) or json.dumps(value, sort_keys=True)
    except (ValueError, RecursionError):
        return None


def _number(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _next_word(text: str, at: int) -> int:
    return found.start() if (found := _NOT_SPACE.search(text, at)) else len(text)
