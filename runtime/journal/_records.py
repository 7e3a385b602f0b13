"""What goes into the journal and what comes out. Payloads are JSON text, which only `Push` looks into."""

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


class Found(NamedTuple):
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
class Opened:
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
class Parked:
    """A `Waiter` as it is read back, with its run and session."""

    run: str
    session: str
    key: str
    role: str
    since: float | None
    data: str


@dataclass(frozen=True, slots=True)
class Due:
    """The parked runs that should wake now, and figures for all of them."""

    runs: list[tuple[str, str]]
    """The id and session of each, earliest first, and at most 1,000."""
    next_at: float | None
    """The earliest `wake_at` that is still to come."""
    parked: int
    asking: int
    """How many waiters wait for a person."""


@dataclass(frozen=True, slots=True)
class Relative:
    """A run of a session, or one that was forked from those, at any remove."""

    run: str
    session: str
    finished: bool
    began_session: bool
    """It is a fork, and the oldest run of its own session."""


@dataclass(frozen=True, slots=True)
class Member:
    """A live replica, with the `facts` of its last heartbeat, and how many sessions it holds."""

    name: str
    facts: str
    seconds_left: float
    sessions: int


@dataclass(frozen=True, slots=True)
class Members:
    """The answer to a heartbeat. `lapsed` says that its sender was not alive, as the others saw it."""

    others: list[Member]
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
class Verdict:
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


@dataclass(frozen=True, slots=True)
class Accept:
    """Record a new run. Fails with "run_exists" if the id is taken, or else "result_evicted" or "session_taken"."""

    run: str
    session: str
    request: str
    chosen_id: bool = False
    """The caller chose the id, so it stays taken for a day after the run's end, even if the run must go for size."""
    most_ahead: int | None = None
    """Fail with "busy" if more runs than this are ahead of it, as `Journal.ahead_of` lists them."""
    account: str | None = None
    """Its session must be this account's, or unused, and then becomes so."""
    chosen_session: bool = False
    """The caller chose the session, so it may be an account's. A run with no account is refused there."""
    target: str | None = None
    """Who gets the task, for searches."""


@dataclass(frozen=True, slots=True)
class Append:
    """Add an entry to an accepted run. Fails with "fenced" if the task has used this `seq` already.

    The runtime counts `seq` within the run, so that it orders the entries of all its tasks.
    """

    run: str
    task: str
    seq: int
    data: str
    at: float | None = None
    """A copy keeps its original's time."""


@dataclass(frozen=True, slots=True)
class Derive:
    """Record that a new run is a "retry" or a "fork" of `origin`, and give it all the blobs of that run.

    Its session gets the `shared` blobs of the origin's. Fails with "unknown_run" if the origin has gone.
    """

    run: str
    kind: str
    origin: str
    step: str | None = None
    shared: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Put:
    """Set a session's value, or delete it with None. Session "" is runtime-wide, and outside retention."""

    session: str
    name: str
    value: str | None


@dataclass(frozen=True, slots=True)
class Swap:
    """Set a value that no lease covers. Fails with "changed" unless it is still `old`, where None means unset."""

    session: str
    name: str
    old: str | None
    new: str


@dataclass(frozen=True, slots=True)
class Add:
    """Add to a counter. It starts from 0, and again after a `Put` to its name."""

    session: str
    name: str
    amount: float


@dataclass(frozen=True, slots=True)
class Push:
    """Make a text the newest in a list of distinct ones, and drop the oldest until they all fit in `most_chars`.

    The list is the session's values under `prefix`: each is a JSON string, and their names sort from the oldest. The
    run gets a blob named `report`, with a JSON list of those that were dropped. Does nothing if it has that blob.
    """

    session: str
    prefix: str
    text: str
    most_chars: int
    run: str
    report: str


@dataclass(frozen=True, slots=True)
class Finish:
    """End a run, and unpark it. Fails with "fenced" if it has ended already, so a result never changes."""

    run: str
    status: str
    result: str | None
    error_kind: str | None = None


@dataclass(frozen=True, slots=True)
class Park:
    """Record that a run only waits, in place of any earlier parking. Does nothing if the run has finished."""

    run: str
    wake_at: float | None
    waiters: tuple[Waiter, ...]


@dataclass(frozen=True, slots=True)
class Unpark:
    """Record that a run is at work again. Does nothing if it is not parked."""

    run: str


@dataclass(frozen=True, slots=True)
class Wake:
    """Make a parked run due now. Does nothing if it is not parked."""

    run: str


@dataclass(frozen=True, slots=True)
class Keep:
    """Give a run a blob, in place of any that it has by this name. Equal bytes are stored once, for all runs."""

    run: str
    name: str
    data: bytes


@dataclass(frozen=True, slots=True)
class Share:
    """Give a session the blob that a run has by this name, so that it outlasts the run. With None, take it away."""

    session: str
    name: str
    run: str | None


@dataclass(frozen=True, slots=True)
class Delivered:
    """Record a message's id, for as long as the run is kept. If the recipient has had it, only set a `reply`."""

    run: str
    session: str
    recipient: str
    id: str
    reply: str | None = None
    lasting: bool = False
    """No `Rewind` removes it."""


@dataclass(frozen=True, slots=True)
class Rewind:
    """Empty a run of its entries and blobs, before this commit's own are added. A finished run is unfinished again.

    The ids that were delivered before `ids_since` go too, but for the latest `ids_kept`.
    """

    run: str
    ids_since: float = 0.0
    ids_kept: int = 0


@dataclass(frozen=True, slots=True)
class EraseReceipts:
    """Remove every recipient's record of the messages that these runs, or the actors of a session, sent to it."""

    runs: tuple[str, ...]
    session: str | None


@dataclass(frozen=True, slots=True)
class EraseRuns:
    """Remove runs, finished or not, with all that they own. A chosen id stays taken, as after a removal for size."""

    runs: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class EraseSession:
    """Remove a session's values, its blobs, its lease and any run that is left, after this commit's other writes."""

    session: str


@dataclass(frozen=True, slots=True)
class Notify:
    """Give a notice to one replica or, with None, to all. Its arguments are a few kB of JSON at most."""

    to: str | None
    topic: str
    args: tuple[object, ...] = ()


@dataclass(frozen=True, slots=True)
class Mail:
    """Keep a letter for a replica until it is dropped, and give that replica notice."""

    to: str
    id: str
    body: str


@dataclass(frozen=True, slots=True)
class DropMail:
    """Remove a letter, if it is still there."""

    to: str
    id: str


@dataclass(frozen=True, slots=True)
class Watch:
    """Give a replica notice of a run's end, or of its every commit. One that is being made just now may be missed."""

    run: str
    replica: str
    every_commit: bool


@dataclass(frozen=True, slots=True)
class Unwatch:
    run: str
    replica: str


@dataclass(frozen=True, slots=True)
class MarkSent:
    """Record whether a reservation is in its budgets' counters, to which the same commit adds.

    With `sent`, fails with "reservation_lost" if its replica was taken for dead, or its day has ended.
    """

    id: str
    budgets: tuple[str, ...]
    sent: bool


@dataclass(frozen=True, slots=True)
class Unreserve:
    """End a reservation, or give up its place in line."""

    id: str


Write = (
    Accept | Append | Put | Swap | Add | Push | Finish | Park | Unpark | Keep | Share | Delivered | Wake | Rewind
    | EraseReceipts | EraseRuns | EraseSession | Derive | Notify | Mail | DropMail | Watch | Unwatch
    | MarkSent | Unreserve
)  # fmt: skip
