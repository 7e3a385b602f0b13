"""A request as a frame and a list of items, and the places in it that repeat the model's replies."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from pydantic_core import PydanticSerializationError, to_json

from runtime.agents import digest_of
from runtime.foreign._splicing._clock_readings import without_times
from runtime.foreign._splicing._formats import (
    FORMATS,
    ItemCall,
    ItemResult,
    Json,
    Side,
    canonical,
    objects,
    text_of,
    unmarked,
)

_NUMBER = re.compile(r"\d[\w-]*")


def encoded(value: Json) -> bytes:
    try:
        return to_json(value)
    except PydanticSerializationError:  # a lone surrogate
        return json.dumps(value).encode()


@dataclass(frozen=True, slots=True, eq=False)
class WireItem:
    """A message, or an item of Responses. `digest` names its blob, and `words` is all that it says but its ids."""

    raw: Json
    digest: str
    words: str
    side: Side
    text: str
    calls: tuple[ItemCall, ...]
    results: tuple[ItemResult, ...]


class ItemCache:
    """A cache that reads each item once, though every request of a conversation repeats it."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, str], WireItem] = {}

    def read(self, protocol: str, raws: Iterable[Json]) -> tuple[WireItem, ...]:
        return tuple(self._item(protocol, each) for each in raws)

    def _item(self, protocol: str, raw: Json) -> WireItem:
        if (item := self._known.get(key := (protocol, digest_of(encoded(raw))))) is None:
            said = FORMATS[protocol].read(raw)
            parts = [said.text, *(f"{x.name} {x.arguments}" for x in said.calls), *(x.text for x in said.results)]
            item = WireItem(raw, digest_of(encoded(unmarked(raw))), "\n".join(filter(None, parts)), *said)
            self._known[key] = item
        return item


class Span(NamedTuple):
    start: int
    end: int


def marks_of(items: Sequence[WireItem]) -> frozenset[str]:
    """What tells a reply from others, wherever it is repeated: its calls, or else its last words."""
    calls = frozenset(f"{call.id} {call.name} {call.arguments}" for item in items for call in item.calls)
    return calls or frozenset(["".join(item.text.split()) for item in items if item.side == "assistant"][-1:])


@dataclass(frozen=True)
class FramedRequest:
    """A request, as the items of its conversation and a `frame`, which is the rest of its body."""

    protocol: str
    frame: Json
    items: tuple[WireItem, ...]

    def body(self) -> Json:
        return {**self.frame, FORMATS[self.protocol].key: [each.raw for each in self.items]}

    @cached_property
    def turns(self) -> list[tuple[Span, frozenset[str]]]:
        """Each run of the model's items, with its marks."""
        turns, start = [], 0
        for is_models, run in groupby(self.items, lambda each: each.side == "assistant"):
            items = list(run)
            if is_models:
                turns.append((Span(start, start + len(items)), marks_of(items)))
            start += len(items)
        return turns

    def place_of(self, marks: Set[str], before: int | None = None) -> Span | None:
        """Where it last repeats a reply. Some programs put each call beside its result, so that may be many turns."""
        missing, place = set(marks), None
        for span, found in reversed(self.turns):
            if before is not None and span.start >= before:
                continue
            if found & missing:
                missing -= found
                place = Span(span.start, (place or span).end)
            elif place:
                break
        return place

    def history(self, end: int | None = None) -> list[str]:
        return [each.words for each in self.items[:end] if each.side != "system" and each.words]

    @cached_property
    def text(self) -> str:
        """Its messages' words, without the prompt, the calls and the results."""
        return "\n".join(each.text for each in self.items if each.side != "system" and each.text)

    @cached_property
    def start(self) -> int:
        """The place of the first item after the prompt."""
        return next((n for n, each in enumerate(self.items) if each.side != "system"), len(self.items))

    @cached_property
    def tools(self) -> dict[str, Json]:
        """Their definitions by name, in the order in which they are offered."""
        tools = (unmarked(each) for each in objects(self.frame.get("tools")))
        return {str(name_in(each) or each.get("type")): each for each in tools}

    @cached_property
    def prompt(self) -> str:
        parts = [text_of(self.frame.get(FORMATS[self.protocol].prompt)), *(x.text for x in self.items[: self.start])]
        return "\n".join(filter(None, parts))

    def has_role_of(self, other: FramedRequest) -> bool:
        """Whether it has the same prompt and tools, but for times and counts."""
        return self.tools.keys() == other.tools.keys() and self.has_prompt_of(other)

    def has_prompt_of(self, other: FramedRequest) -> bool:
        return self.prompt == other.prompt or self._plain_prompt == other._plain_prompt

    @cached_property
    def _plain_prompt(self) -> str:
        return _NUMBER.sub("#", without_times(self.prompt))

    @cached_property
    def role(self) -> str:
        return "\n".join([self._plain_prompt, *sorted(self.tools)])

    @cached_property
    def opening(self) -> str:
        """All that the model is told."""
        said = [text_of(self.frame.get(FORMATS[self.protocol].prompt)), *(each.words for each in self.items)]
        tools = [canonical(self.tools[name]) for name in sorted(self.tools)]
        names = ("response_format", "text", "output_config", "prompt", "previous_response_id", "conversation")
        return "\n".join(filter(None, [*said, *tools, *(canonical(self.frame[x]) for x in names if self.frame.get(x))]))

    def sequel(self, echo: int) -> str:
        """What it adds after the reply that begins at `echo`, but for results, which may differ from run to run."""
        after = next((span.end for span, _ in self.turns if span.start == echo), echo)
        return "\n".join([self.role, *(each.text for each in self.items[after:] if each.text)])


def name_in(tool: object) -> str | None:
    """That of a tool's definition, or of the tool that a `tool_choice` forces."""
    if not isinstance(tool, dict):
        return None
    return tool.get("name") or name_in(tool.get("function") or tool.get("custom"))
