"""A journal that fails at a chosen write, and the storage under it, which outlives runtimes."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

from registry import Registry
from runtime._clock import Clock
from runtime.journal import Journal, JournalSettings, Lease, OpenedSession, Write, open_journal
from supervisors import supervise


@asynccontextmanager
async def storage(settings: JournalSettings | None = None) -> AsyncIterator[Journal]:
    """A journal in memory, for one runtime after another on virtual time."""
    registry = Registry()
    opening = open_journal(settings or JournalSettings(), None, registry, now=Clock().now, threaded=False)
    async with opening as journal, supervise(journal.child_spec(), registry):
        yield journal


class FaultyJournal:
    """Passes everything on to a journal, and calls `fault(self)` at the commit numbered `at`, counting from 1.

    That commit is queued first. Unless `stored`, it is queued afterwards, and so is lost if the fault is `die`.
    """

    def __init__(
        self,
        journal: Journal,
        at: int | None = None,
        fault: Callable[[FaultyJournal], object] | None = None,
        *,
        stored: bool = True,
    ) -> None:
        self.commits = 0
        self.dead = asyncio.Event()
        self._journal = journal
        self.at = at
        self._fault = fault or FaultyJournal.die
        self._stored = stored
        self._owners: set[str] = set()

    @property
    def fail_fast(self) -> FaultyJournal:
        return self

    @property
    def struck(self) -> bool:
        return self.at is not None and self.commits >= self.at

    def die(self) -> None:
        """As after kill -9: nothing more is written, and nothing is answered."""
        self.dead.set()

    def commit(self, lease: Lease | None, *writes: Write) -> Awaitable[None]:
        if self.dead.is_set():
            return asyncio.Future()
        self.commits += 1
        strikes = self.commits == self.at
        if strikes and not self._stored:
            self._fault(self)
        committed: Awaitable[None] = self.__getattr__("commit")(lease, *writes)
        if strikes and self._stored:
            self._fault(self)
        if not self.dead.is_set():
            return committed
        asyncio.ensure_future(committed).cancel()  # it goes through all the same
        return asyncio.Future()

    def open_session(self, session: str, owner: str, *, prefix: str = "") -> Awaitable[OpenedSession | None]:
        self._owners.add(owner)
        opening: Awaitable[OpenedSession | None] = self.__getattr__("open_session")(session, owner, prefix=prefix)
        return opening

    async def heartbeat(self, replica: str, facts: str) -> Any:
        self._owners.add(replica)
        return await self.__getattr__("heartbeat")(replica, facts)

    async def end_leases(self) -> None:
        """Free its sessions for the next runtime, as opening a state folder does."""
        for owner in self._owners:
            await self._journal.expire(owner)

    def __getattr__(self, name: str) -> Any:
        return (lambda *_, **__: asyncio.Future()) if self.dead.is_set() else getattr(self._journal, name)
