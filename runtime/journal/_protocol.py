"""What the rest of the runtime may ask of a journal."""

from __future__ import annotations

from collections.abc import Awaitable
from typing import Protocol

from runtime.journal._notices import Hear
from runtime.journal._records import (
    Due,
    Entry,
    Found,
    Lease,
    Members,
    Opened,
    Parked,
    Relative,
    Reserve,
    RunRecord,
    Search,
    Verdict,
)
from runtime.journal._writes import Derive, Mail, Write


class Journal(Protocol):
    """Durable runs, their steps, and sessions' values.

    A read sees every commit queued before it. While storage is full, read-only or away, calls wait for it to
    return; `fail_fast` is for callers that must not.

    A read of thousands of rows or of megabytes is made in parts, and may see later commits in the later parts. One
    that meets text which is not UTF-8 raises BeamtreeError("unreadable"); but in a list of runs or waiters such a
    text is given as "", so that the others can be read.
    """

    @property
    def fail_fast(self) -> Journal:
        """The same journal, for admitting new work and for answering operators.

        Its calls raise BeamtreeError("storage_unavailable") rather than wait for storage. Where storage can be
        read but not written, its reads answer from what is stored, without the commits that are waiting.
        """

    def commit(self, lease: Lease | None, *writes: Write) -> Awaitable[None]:
        """Apply all the writes or none, exactly once; they are durable when the result is ready.

        Commits are queued at once, in call order, and go through even if the caller is cancelled. Raises
        BeamtreeError: "fenced", "run_exists", "result_evicted", "unknown_run", "unstorable", "journal_closed",
        "changed", "busy", "reservation_lost", and, for a commit with an `Accept`, which never waits for storage,
        "storage_unavailable".
        """

    async def run(self, id: str) -> RunRecord | None:
        """The run, unless it was never accepted or retention has removed it."""

    async def runs(
        self, *, session: str | None = None, unfinished: bool = False, limit: int | None = None
    ) -> list[RunRecord]:
        """Newest first."""

    async def search(self, search: Search, before: int, limit: int) -> tuple[list[Found], int | None]:
        """What one short look finds among the runs numbered below `before`, newest first, which may be nothing.

        With it comes the `before` of the next look, or None if no run is left.
        """

    async def ahead_of(self, run: str) -> dict[str, bool]:
        """The unfinished runs that its session accepted before it, oldest first, and whether each is parked.

        Durable actors' runs, which never finish, are left out.
        """

    async def entries(self, run: str, task: str | None = None, *, since: int = 0) -> list[Entry]:
        """By task, and by `seq` within a task. None has a `seq` below `since`."""

    async def values(self, session: str, prefix: str = "") -> dict[str, str]:
        """In order of name. A counter reads as its number, such as "3" or "0.25"."""

    async def value(self, session: str, name: str) -> str | None:
        """One value or counter."""

    async def open_session(self, session: str, owner: str, *, prefix: str = "") -> Opened | None:
        """Take the session's lease, which makes every earlier one stale. None if another live owner has it."""

    async def renew(self, owner: str) -> set[str]:
        """Keep an owner live for another lease period. Returns the sessions that are still its own.

        An owner that has expired keeps, and may commit for, each session until somebody else opens it.
        """

    async def heartbeat(self, replica: str, facts: str) -> Members:
        """Keep a replica listed for another lease period. All get notice if it is new or its facts are."""

    def reserve(self, request: Reserve) -> Awaitable[Verdict]:
        """Queued at once, like a commit. An `Unreserve` of it must wait for the answer."""

    async def mail(self, replica: str) -> list[Mail]:
        """The oldest of its letters that have not been dropped."""

    async def listen(self, replica: str, hear: Hear) -> None:
        """Hear a replica's notices, until cancelled. The first, and the first after any break, is MISSED."""

    async def owned(self, owner: str) -> list[tuple[str, str]]:
        """The id and session of each unfinished run in the owner's sessions, but for those parked and not due."""

    def release(self, lease: Lease, to: str | None = None, *, was_empty: bool = False) -> Awaitable[None]:
        """Give a session up, or to a replica; queued at once, like a commit. Does nothing if the lease is stale.

        One that `was_empty` and still is leaves no row, so that opening a forgotten session does not keep its name.
        """

    async def expire(self, owner: str) -> None:
        """Make all an owner's leases stale now, and take it off the list of replicas, since it has stopped."""

    async def owner(self, session: str) -> str | None:
        """The session's live owner."""

    async def orphans(self, owner: str, age: float = 0.0) -> list[str]:
        """The sessions that have unfinished runs and no live owner other than `owner`, longest waiting first.

        A parked run does not count, unless its `wake_at` has passed. Nor does one accepted within `age` seconds.
        """

    async def parked(
        self,
        *,
        session: str | None = None,
        role: str | None = None,
        run: str | None = None,
        key: str | None = None,
        limit: int | None = None,
        asking: int | None = None,
    ) -> list[Parked]:
        """The waiters of parked runs, longest parked first.

        With `asking`, only those of the runs in which that many, the longest waiting, wait for a person.
        """

    async def count_waiters(self, prefixes: tuple[str, ...]) -> list[int]:
        """For each prefix, how many waiters' `data` begins with it. This reads them all."""

    async def due(self, owner: str, now: float) -> Due:
        """The parked runs whose `wake_at` is `now` or earlier, in sessions with no live owner other than `owner`."""

    async def blob(self, run: str, name: str, session: str | None = None) -> bytes | None:
        """What the run has kept by this name, or else what the session has."""

    async def delivered(self, session: str, recipient: str, id: str) -> bool:
        """Whether the recipient has had a message with this id."""

    async def reply(self, session: str, recipient: str, id: str) -> str | None:
        """The reply to the message with this id: "" if it has none, and None if it was not delivered."""

    async def evicted(self, id: str) -> str | None:
        """The final status of a run that was removed for size, while its id stays taken."""

    async def family(self, session: str) -> list[Relative]:
        """A session's runs, oldest first, and then their forks in other sessions, each after its origin."""

    async def derived(self, run: str) -> list[Derive]:
        """The retry and the forks that were made of a run, oldest first; at most the first 1,000."""

    async def scrub(self) -> None:
        """Return once SQLite's files hold nothing of what has been erased. Other calls go on meanwhile.

        Only the process that owns the files does this. Raises BeamtreeError, "not_scrubbed", and tries again later.
        """
