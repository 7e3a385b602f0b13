"""Whether a replica is in touch with the database, and so with the others."""

from __future__ import annotations

import asyncio
import math
from concurrent.futures import Future

from runtime._clock import Clock
from runtime.errors import BeamtreeError
from runtime.journal import Journal
from runtime.replicas import Replicas

_READ_EVERY = 0.5  # at most, since probes need no token
_WAIT_FOR_READ = 0.25
_LOOK_EVERY = 0.002
_SILENT_AFTER = 3.0


class Contact:
    """Build it on the loop. It may then be asked from any thread.

    An idle replica would not find out before its next heartbeat that the database is away, so asking makes it read.
    """

    def __init__(self, replicas: Replicas, journal: Journal, clock: Clock) -> None:
        self.heard_at: float | None = None
        """When the last heartbeat was answered."""
        self._replicas = replicas
        self._journal = journal
        self._clock = clock
        self._loop = asyncio.get_running_loop()
        self._read: Future[str | None] | None = None
        self._read_at = -math.inf
        replicas.on_heartbeat.append(self._note_heartbeat)

    async def trouble(self) -> str | None:
        if self.heard_at is None:
            return "starting"
        if self._read is None or (self._read.done() and self._clock.now() - self._read_at >= _READ_EVERY):
            self._read_at = self._clock.now()
            self._read = asyncio.run_coroutine_threadsafe(self._try_reading(), self._loop)
        read = self._read
        while not read.done() and self._clock.now() - self._read_at < _WAIT_FOR_READ:
            await asyncio.sleep(_LOOK_EVERY)  # a callback might find this thread's loop closed
        if read.done() and not read.cancelled() and (failure := read.result()):
            return failure
        if not read.done() and (silent := self._clock.now() - self._read_at) >= _SILENT_AFTER:
            return f"the database has not answered for {silent:.0f} s"
        if self._replicas.lease_term.is_overdue(self._clock):
            return "its lease is overdue, so other replicas may have taken its sessions"
        return None

    def close(self) -> None:
        if self._read:
            self._read.cancel()

    def _note_heartbeat(self, lapsed: bool) -> None:
        self.heard_at = self._clock.now()

    async def _try_reading(self) -> str | None:
        try:
            await self._journal.fail_fast.owner("")
        except BeamtreeError as error:
            return error.message
        return None
