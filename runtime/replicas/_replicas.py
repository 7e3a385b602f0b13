"""One runtime's view of the replicas, and its actor."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from contextlib import suppress

from actors import Actor, Reason
from runtime._clock import Clock
from runtime._keys import system_key
from runtime.errors import BeamtreeError
from runtime.journal import Journal
from runtime.replicas._calls import ReplicaCalls
from runtime.replicas._members import Members
from runtime.replicas._notices import Notices
from runtime.replicas._watches import Watches
from supervisors import ChildSpec

_LEAVING_SECONDS = 2.0


class Replicas(Members):
    """The live replicas, with the `calls`, `notices` and `watches` between them.

    It outlives its actor. Whoever renews the leases sends its heartbeats.
    """

    def __init__(self, journal: Journal, clock: Clock, *, shared: bool = False) -> None:
        self.notices = Notices(journal)
        super().__init__(journal, clock, self.notices, shared=shared)
        self.calls = ReplicaCalls(journal, clock, self, self.notices)
        self.watches = Watches(journal, self, self.notices)
        self.leaving = False

    def child_specs(self) -> list[ChildSpec[NoticeListener]]:
        return [ChildSpec(NoticeListener, system_key("replicas"), (self, self._journal))] if self.shared else []

    def begin_leaving(self) -> None:
        """The tree is about to stop, and not only the listener."""
        self.leaving = True


class NoticeListener(Actor):
    """The actor that receives this replica's notices and mail. It stops after the work, and before the journal."""

    trap_exit = True

    def __init__(self, replicas: Replicas, journal: Journal) -> None:
        self._replicas = replicas
        self._journal = journal

    async def init(self) -> None:
        self.start_task(self._journal.listen(self._replicas.own.name, self._replicas.notices.hear))
        self.start_task(self._replicas.calls.read_mail())

    async def terminate(self, reason: Reason) -> None:
        """If this fails, the others find out after the lease."""
        if reason.clean and self._replicas.leaving:
            with suppress(BeamtreeError, TimeoutError):
                async with asyncio.timeout(_LEAVING_SECONDS):
                    await self._journal.fail_fast.expire(self._replicas.own.name)

    def describe(self) -> Mapping[str, object]:
        return {"status": "idle", "name": self._replicas.own.name, "others": len(self._replicas.others)}
