"""The journal as the rest of the runtime uses it."""

from __future__ import annotations

from collections.abc import Awaitable
from typing import Any, cast

from runtime.errors import BeamtreeError
from runtime.journal._batch import Commit, Expire, Heartbeat, OpenSession, Operation, Read, Release, Renew
from runtime.journal._commits import estimate_bytes
from runtime.journal._leases import opening_reads
from runtime.journal._notices import Listen, NoticeHandler
from runtime.journal._outbox import Outbox, Unavailable
from runtime.journal._reads import Reads
from runtime.journal._records import HeartbeatReply, Lease, OpenedSession, Reserve, ReserveReply
from runtime.journal._writes import Accept, Write

_BACKLOG = 32


class Journal(Reads):
    """Durable runs, their steps, and sessions' values.

    A read sees every commit queued before it. While storage is full, read-only or away, calls wait for it to
    return; `fail_fast` is for callers that must not.
    """

    def __init__(self, outbox: Outbox, listen: Listen, *, wait_for_storage: bool = True) -> None:
        self._listen = listen
        self._outbox = outbox
        self._wait_for_storage = wait_for_storage

    @property
    def fail_fast(self) -> Journal:
        """The same journal, for admitting new work and for answering operators.

        Its calls raise BeamtreeError("storage_unavailable") rather than wait for storage. Where storage can be
        read but not written, its reads answer from what is stored, without the commits that are waiting.
        """
        return Journal(self._outbox, self._listen, wait_for_storage=False)

    def has_backlog(self) -> bool:
        """Whether many calls wait for storage's answer."""
        return len(self._outbox) > _BACKLOG

    def commit(self, lease: Lease | None, *writes: Write) -> Awaitable[None]:
        """Apply all the writes or none, exactly once; they are durable when the result is ready.

        Commits are queued at once, in call order, and go through even if the caller is cancelled. Raises
        BeamtreeError: "fenced", "run_exists", "result_evicted", "unknown_run", "unstorable", "journal_closed",
        "changed", "busy", "reservation_lost", and, for a commit with an `Accept`, which never waits for storage,
        "storage_unavailable".
        """
        wait_for_storage = self._wait_for_storage and Accept not in map(type, writes)
        return self._outbox.put(Commit(lease, writes, estimate_bytes(writes)), wait_for_storage=wait_for_storage)

    def open_session(self, session: str, owner: str, *, prefix: str = "") -> Awaitable[OpenedSession | None]:
        """Take the session's lease, which makes every earlier one stale; queued at once, like a commit.

        None if another live owner has it.
        """
        opening = OpenSession(session, owner, prefix)
        return self._read_opened(opening, self._outbox.put(opening, wait_for_storage=self._wait_for_storage))

    async def _read_opened(self, opening: OpenSession, taking: Awaitable[Any]) -> OpenedSession | None:
        if (taken := await taking) is None:
            return None
        (lease, first_values, first_runs), (values, runs) = taken, opening_reads(opening)
        try:
            return OpenedSession(
                lease, dict(await self._read_from(first_values, values)), await self._read_from(first_runs, runs)
            )
        except BeamtreeError:
            self._outbox.put(Release(lease), wait_for_storage=True).cancel()  # it goes through all the same
            raise

    async def renew(self, owner: str) -> set[str]:
        """Keep an owner live for another lease period. Returns the sessions that are still its own.

        An owner that has expired keeps, and may commit for, each session until somebody else opens it.
        """
        return cast("set[str]", await self._ask(Renew(owner)))

    def release(
        self, lease: Lease, to: str | None = None, *, was_empty: bool = False, urgent: bool = True
    ) -> Awaitable[None]:
        """Give a session up, or to a replica; queued at once, like a commit. Does nothing if the lease is stale.

        One that `was_empty` and still is leaves no row, so that opening a forgotten session does not keep its name.
        A release that is not `urgent` goes with the next call, which saves a write to disk.
        """
        return self._outbox.put(Release(lease, to, was_empty), wait_for_storage=self._wait_for_storage, urgent=urgent)

    async def expire(self, owner: str) -> None:
        """Make all an owner's leases stale now, and take it off the list of replicas, since it has stopped."""
        await self._ask(Expire(owner))

    async def heartbeat(self, replica: str, facts: str) -> HeartbeatReply:
        """Keep a replica listed for another lease period. All get notice if it is new or its facts are."""
        return cast("HeartbeatReply", await self._ask(Heartbeat(replica, facts)))

    def reserve(self, request: Reserve) -> Awaitable[ReserveReply]:
        """Ask for a share of the budgets; queued at once, like a commit. An `Unreserve` must wait for the answer."""
        return self._outbox.put(request, wait_for_storage=self._wait_for_storage)

    async def listen(self, replica: str, hear: NoticeHandler) -> None:
        """Hear a replica's notices, until cancelled. The first, and the first after any break, is MISSED."""
        await self._listen(replica, hear)

    async def scrub(self) -> None:
        """Return once SQLite's files hold nothing of what has been erased. Other calls go on meanwhile.

        Only the process that owns the files does this. Raises BeamtreeError, "not_scrubbed", and tries again later.
        """

    async def _ask(self, operation: Operation) -> Any:
        try:
            return await self._outbox.put(operation, wait_for_storage=self._wait_for_storage)
        except Unavailable as error:
            if not (error.readable and isinstance(operation, Read)):
                raise
        return await self._outbox.read_out_of_turn(operation)
