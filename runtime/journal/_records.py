"""What goes into the journal and what comes out. Payloads are JSON text, which the journal never looks into."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class RunRecord:
    """A run. Its status is "running" until a `Finish` gives it another."""

    id: str
    session: str
    request: str
    status: str
    result: str | None
    accepted_at: float
    finished_at: float | None


@dataclass(frozen=True, slots=True)
class Entry:
    """One step of one task of a run."""

    run: str
    task: str
    seq: int
    data: str
    at: float


@dataclass(frozen=True, slots=True)
class Lease:
    """The right to write for a session. It is stale once the session is released or opened again, by anyone."""

    session: str
    owner: str
    epoch: int


@dataclass(frozen=True, slots=True)
class Opened:
    """All that a session needs to wake: its lease, its values, and its unfinished runs, oldest first."""

    lease: Lease
    values: dict[str, str]
    unfinished: list[RunRecord]


@dataclass(frozen=True, slots=True)
class Accept:
    """Record a new run. Fails with "run_exists" if the id is taken."""

    run: str
    session: str
    request: str


@dataclass(frozen=True, slots=True)
class Append:
    """Add an entry to an accepted run. Fails with "fenced" if the task has used this `seq` already."""

    run: str
    task: str
    seq: int
    data: str


@dataclass(frozen=True, slots=True)
class Put:
    """Set a session's value, or delete it with None. Session "" is runtime-wide, and outside retention."""

    session: str
    name: str
    value: str | None


@dataclass(frozen=True, slots=True)
class Add:
    """Add to a counter. It starts from 0, and again after a `Put` to its name."""

    session: str
    name: str
    amount: float


@dataclass(frozen=True, slots=True)
class Finish:
    """End a run. Fails with "fenced" if it has ended already, so a result never changes."""

    run: str
    status: str
    result: str | None


Write = Accept | Append | Put | Add | Finish
