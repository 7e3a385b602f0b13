"""What a commit is made of. Payloads are JSON text, which only `Push` looks into."""

from __future__ import annotations

from dataclasses import dataclass

from runtime.journal._records import Waiter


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
    """End a `Watch`."""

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
