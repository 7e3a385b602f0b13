"""A run's journal entries, read back. Streams that start with "#" are the run's own; the others are agents' tasks."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Self

from runtime.agents._history import History
from runtime.journal import Entry

NOTES = "#notes"
ASIDE = "#output/"


@dataclass(frozen=True, slots=True)
class PastTask:
    history: History
    written: int
    first_at: float
    last_at: float


@dataclass(slots=True)
class Past:
    tasks: list[PastTask] = field(default_factory=list)
    notes: dict[str, str] = field(default_factory=dict)
    notes_written: int = 0
    stored_aside: set[str] = field(default_factory=set)

    @classmethod
    def replay(cls, entries: Iterable[Entry]) -> Self:
        past = cls()
        for stream, group in groupby(entries, key=lambda entry: entry.task):
            rows = list(group)
            if stream == NOTES:
                past.notes = dict(json.loads(row.data) for row in rows)
                past.notes_written = len(rows)
            elif stream.startswith(ASIDE):
                past.stored_aside.add(stream.removeprefix(ASIDE))
            else:
                history = History.replay(row.data for row in rows)
                past.tasks.append(PastTask(history, len(rows), rows[0].at, rows[-1].at))
        past.tasks.sort(key=lambda task: (task.first_at, task.history.started.assignment.depth))
        return past
