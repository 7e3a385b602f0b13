"""What the journal is asked for, and what it gives back. Payloads are JSON text."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

ACTOR_RUN = "_actor:"  # the id of a durable actor's run is this and its key
NEWEST = 2**62
"""A number above every run's, from which a search begins."""
SENDER_CHARS = 100
"""The id of a message that a run sends is this many of the last characters of its own, "/" and more."""
SENDERS = "#senders"
"""Ends the name of a recipient whose ids are the keys of those that have sent to it."""

MEMBERS, MAIL, PROGRESS, MISSED = "members", "mail", "progress", "missed"
"""The topics of the journal's own notices: a replica has come, changed or gone; there is mail; a watched run has
committed or ended; any notice may have been missed."""
RESERVATION_LOST = "reservation_lost"

Amounts = tuple[float, ...]
"""Steps, tokens and cost."""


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
    parked: bool = False


@dataclass(frozen=True, slots=True)
class Search:
    """What runs to look for. It finds all that match, and may find others, which the caller must tell apart."""

    session: str | None = None
    unfinished: bool = False
    statuses: tuple[str, ...] = ()
    waiting: bool | None = None
    """Of parked runs, only those that wait for a person, or only those that do not."""
    target: str | None = None
    target_mark: str = ""
    """For runs that were stored with no target: a text that their request must hold."""
    account: str | None = None
    error_kind: str | None = None
    origin: str | None = None
    since: float | None = None
    until: float | None = None
    text: str | None = None
    """In the id, the session, the task, the output or the error's message, in any letter case."""


class Origin(NamedTuple):
    """The run that another is a retry or a fork of."""

    run: str
    kind: str
    step: str | None


class FoundRun(NamedTuple):
    """A run, with its number: a later run has a higher one."""

    number: int
    record: RunRecord
    origin: Origin | None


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
class OpenedSession:
    """All that a session needs to wake: its lease, its values, and its unfinished runs, oldest first.

    A parked run is left out, unless its `wake_at` has passed.
    """

    lease: Lease
    values: dict[str, str]
    unfinished: list[RunRecord]


@dataclass(frozen=True, slots=True)
class Waiter:
    """One unfinished process of a parked run."""

    key: str
    """As "session/role/index"."""
    role: str
    since: float | None
    """When it began to wait for a person. None if it only waits for its children."""
    data: str


@dataclass(frozen=True, slots=True)
class ParkedWaiter:
    """A `Waiter` as it is read back, with its run and session."""

    run: str
    session: str
    key: str
    role: str
    since: float | None
    data: str


@dataclass(frozen=True, slots=True)
class DueRuns:
    """The parked runs that should wake now, and how many are parked in all."""

    runs: list[tuple[str, str]]
    """The id and session of each, earliest first, and at most 1,000."""
    next_at: float | None
    """The earliest `wake_at` that is still to come."""
    parked: int


@dataclass(frozen=True, slots=True)
class RelatedRun:
    """A run of a session, or one that was forked from those, at any remove."""

    run: str
    session: str
    finished: bool
    began_session: bool
    """It is a fork, and the oldest run of its own session."""


@dataclass(frozen=True, slots=True)
class LiveReplica:
    """A live replica, with the `facts` of its last heartbeat, and how many sessions it holds."""

    name: str
    facts: str
    seconds_left: float
    sessions: int


@dataclass(frozen=True, slots=True)
class HeartbeatReply:
    """The answer to a heartbeat. `lapsed` says that its sender was not alive, as the others saw it."""

    others: list[LiveReplica]
    lapsed: bool


@dataclass(frozen=True, slots=True)
class Reserve:
    """A replica's request for a share of today's budgets, which it gets in all of them or in none.

    `limits` has an account's, by its name, and then the runtime's, by None; or only one of them. If it must wait, it
    may take a place in line at the first `lines` of them, and keeps that until it is granted or unreserved.
    """

    id: str
    replica: str
    amount: Amounts
    limits: Mapping[str | None, Amounts]
    lines: int = 0


@dataclass(frozen=True, slots=True)
class ReserveReply:
    """The answer to a `Reserve`.

    Attributes:
        budgets: The prefix of each one's counters.
        full: The number of the first that has no room; None if it was granted.
        taken: What is spent or held of that one.
        may_clear: Other calls have reservations there, so it may have room later.
    """

    budgets: tuple[str, ...]
    full: int | None = None
    taken: Amounts = ()
    may_clear: bool = False
