"""How a request differs from a recorded one, for an operator."""

from __future__ import annotations

import json
from difflib import SequenceMatcher
from typing import NamedTuple

from runtime.agents import digest_of

_MOST_COMPARED = 2000  # words, since the comparison is quadratic
_MOST_SHOWN = 300
_AROUND = 4

REWRITTEN = "conversation.rewritten"
CHANGED_BY = "conversation.changed."


class Difference(NamedTuple):
    """How a request differs from the recorded `exchange` that is most like it, which went on to call `tools`.

    `name` stands for the recorded words that differ, so it is the same whichever random id has taken their place.
    Two names stand for a habit of the program, and a decision on one holds wherever that shows: `REWRITTEN`, for a
    request that may be the same conversation in other words; and `CHANGED_BY` with a hash of the tools whose calls
    changed the prompt or the tools.
    """

    size: int
    exchange: int
    name: str
    recorded: str
    now: str
    tools: tuple[str, ...]

    @property
    def is_habit(self) -> bool:
        return self.name.startswith((REWRITTEN, CHANGED_BY))

    @property
    def message(self) -> str:
        tools = f"{', '.join(self.tools[:10]):.300}"
        if self.name == REWRITTEN:
            return f"its program may have rewritten the conversation that called {tools}, or begun another"
        if self.name.startswith(CHANGED_BY):
            return f"its program's prompt or tools changed when it ran {tools}, which it would have to run again"
        return f"its program's request cannot be matched with the recorded one that led to calls of {tools}"


def difference(exchange: int, recorded: str, now: str, tools: tuple[str, ...]) -> Difference:
    old, new = recorded.split(), now.split()
    start = max(_shared(old, new) - _AROUND, 0)
    end = max(_shared(old[start:][::-1], new[start:][::-1]) - _AROUND, 0)
    old, new = old[start : len(old) - end], new[start : len(new) - end]
    matcher = SequenceMatcher(None, old[:_MOST_COMPARED], new[:_MOST_COMPARED])
    changes = [each[1:] for each in matcher.get_opcodes() if each[0] != "equal"]
    size = sum(max(b - a, d - c) for a, b, c, d in changes)
    name = "conversation." + digest_of(json.dumps([(start + a, old[a:b]) for a, b, _, _ in changes]).encode())[:8]
    shown = _excerpts(old, [each[:2] for each in changes]), _excerpts(new, [each[2:] for each in changes])
    return Difference(size, exchange, name, *shown, tools)


def _shared(old: list[str], new: list[str]) -> int:
    """How many words they begin with in common."""
    return next((n for n, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new)))


def _excerpts(words: list[str], places: list[tuple[int, int]]) -> str:
    text = " … ".join(" ".join(words[max(start - _AROUND, 0) : end + _AROUND]) for start, end in places)
    return text if len(text) <= _MOST_SHOWN else f"{text[:_MOST_SHOWN]}…"
