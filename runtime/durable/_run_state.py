"""A run's entries, folded: the coordinator's own stream, and the states of the run's processes."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, TypeAdapter

from runtime import journal
from runtime.durable._entries import Announced, Crashed, InboxRead, ProcessState, Received
from runtime.durable._steps import Entry
from runtime.errors import BeamtreeError

S = TypeVar("S", bound=ProcessState)

OWN_STREAM = "#notes"
"""The id of the coordinator's stream."""


class Noted(Entry):
    """One of the run's notes: a named value, as JSON, that a replay reads back."""

    kind: Literal["noted"] = "noted"
    name: str
    value: str


class RunState(ProcessState):
    """The coordinator's stream, folded. `messages` are for the processes that have yet to start."""

    def __init__(self) -> None:
        super().__init__()
        self.notes: dict[str, str] = {}
        self.messages: list[Received] = []

    def apply(self, entry: Entry) -> None:
        if isinstance(entry, Noted):
            self.notes[entry.name] = entry.value
            if entry.name == "steered":  # format 1 kept the messages so
                self.messages = [Received(text=text) for text in json.loads(entry.value)]
        elif isinstance(entry, Received):
            self.messages.append(entry)
        elif isinstance(entry, InboxRead):
            self.unread.clear()
        super().apply(entry)


_OWN_ENTRY: TypeAdapter[Entry | tuple[str, str]] = TypeAdapter(
    Annotated[Noted | Received | InboxRead | Crashed | Announced, Field(discriminator="kind")] | tuple[str, str],
    config={"defer_build": True},
)


def parse_own_entry(data: str) -> Entry:
    """An entry of the coordinator's stream. Format 1 stored a note as a pair. Raises ValueError."""
    entry = _OWN_ENTRY.validate_json(data)
    return Noted(name=entry[0], value=entry[1]) if isinstance(entry, tuple) else entry


def fold_streams(
    rows: Iterable[journal.Entry], parse: Callable[[str], Entry], begin: Callable[[Any], S]
) -> tuple[RunState, list[S]]:
    """The run's state, and that of each process, which `begin` makes from its first entry. Raises "unreadable"."""
    own, others = RunState(), []
    for stream, group in groupby(rows, key=lambda row: row.task):
        state: ProcessState | None = own if stream == OWN_STREAM else None
        for row in group:
            try:
                entry = parse_own_entry(row.data) if state is own else parse(row.data)
                if state is None:
                    others.append(state := begin(entry))
                state.add(entry, row.at)
            except Exception as error:
                raise unreadable(row.run, f"entry {row.seq} of {stream!r}", error) from None
    return own, others


def next_seq_after(rows: Sequence[journal.Entry]) -> int:
    """The `seq` of a run's next entry. Older versions counted for each process, so the highest may be too low."""
    return max([len(rows), *(row.seq + 1 for row in rows)])


def unreadable(run: str, part: str, error: Exception) -> BeamtreeError:
    why = f"{part} of run {run} cannot be read ({type(error).__name__}); restore a backup, or submit the task again"
    return BeamtreeError("unreadable", why)
