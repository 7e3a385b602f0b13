"""Whether the runtime is alive, and ready for work."""

from __future__ import annotations

import asyncio
import math
import os
import time
from collections.abc import Callable
from concurrent.futures import Future

from registry import Registry, Snapshot
from runtime._clock import Clock
from runtime._keys import system_key
from runtime.config import Config
from runtime.control import answers
from runtime.control._actor import CONTROL
from runtime.control._main_loop import MainLoop
from runtime.control._rows import plain
from runtime.control._watchdog import describe_blockage
from runtime.errors import BeamtreeError
from runtime.journal import Journal
from runtime.replicas import Replicas
from runtime.sessions import Sessions

_READ_EVERY = 0.5  # at most, since probes need no token
_WAIT_FOR_READ = 0.25
_POLL_EVERY = 0.002
_SILENT_AFTER = 3.0


class HealthCheck:
    """The answer to `Health`, for any thread. Build it on the loop."""

    def __init__(
        self,
        loop: MainLoop,
        registry: Registry,
        sessions: Sessions,
        config: Callable[[], Config],
        *,
        temporary: bool,
        shared: bool,
    ) -> None:
        environment = sessions.directory.environment
        self.probe = DatabaseProbe(environment.replicas, environment.journal, environment.clock)
        self._loop = loop
        self._registry = registry
        self._sessions = sessions
        self._replicas = environment.replicas
        self._config = config
        self._temporary = temporary
        self._shared = shared
        self._started = time.monotonic()

    async def check(self) -> answers.Condition:
        frozen = self._loop.watchdog.frozen()
        dropped = self._registry.dropped()
        reason = describe_blockage(frozen) if frozen else await self._why_not_ready() or _describe_dropped(dropped)
        control, path = self._registry.snapshot(CONTROL), self._config().path
        condition: answers.Condition = {
            "alive": frozen is None,
            "ready": reason is None,
            "reason": reason,
            "dropped": [str(each.key) for each in dropped],
            "temporary": self._temporary,
            "pid": os.getpid(),
            "uptime": round(time.monotonic() - self._started, 1),
            "url": plain(control.extras.get("url")) if control else None,
            "config": str(path) if path else None,
        }
        if self._shared:
            condition["replica"], condition["replicas"] = self._replicas.own.name, replica_names(self._replicas)
        return condition

    async def _why_not_ready(self) -> str | None:
        if self._loop.is_starting():
            return "starting"
        if self._sessions.draining:
            return "draining"
        probe_failure = await self.probe.failure() if self._shared else None
        journal = self._registry.snapshot(system_key("journal"))
        return str(trouble) if journal and (trouble := journal.extras.get("trouble")) else probe_failure


class DatabaseProbe:
    """A test, for any thread, of whether a replica can reach the database. Build it on the loop.

    An idle replica would not find out before its next heartbeat that the database is away, so asking makes it read.
    """

    def __init__(self, replicas: Replicas, journal: Journal, clock: Clock) -> None:
        self.heartbeat_at: float | None = None
        """When the last heartbeat was answered."""
        self._replicas = replicas
        self._journal = journal
        self._clock = clock
        self._loop = asyncio.get_running_loop()
        self._read: Future[str | None] | None = None
        self._read_at = -math.inf
        replicas.on_heartbeat.append(self._note_heartbeat)

    async def failure(self) -> str | None:
        if self.heartbeat_at is None:
            return "starting"
        if self._read is None or (self._read.done() and self._clock.now() - self._read_at >= _READ_EVERY):
            self._read_at = self._clock.now()
            self._read = asyncio.run_coroutine_threadsafe(self._try_reading(), self._loop)
        read = self._read
        while not read.done() and self._clock.now() - self._read_at < _WAIT_FOR_READ:
            await asyncio.sleep(_POLL_EVERY)  # a callback might find this thread's loop closed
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
        self.heartbeat_at = self._clock.now()

    async def _try_reading(self) -> str | None:
        try:
            await self._journal.fail_fast.owner("")
        except BeamtreeError as error:
            return error.message
        return None


def replica_names(replicas: Replicas) -> list[str]:
    """This one's first. A cluster counts as one."""
    return [replicas.own.name, *(each.name for each in replicas.others.values() if each.head in (None, each.name))]


def _describe_dropped(dropped: list[Snapshot]) -> str | None:
    if not dropped:
        return None
    more = f" and {len(dropped) - 1} more" if len(dropped) > 1 else ""
    return f"{dropped[0].key}{more} ran out of restarts ({dropped[0].last_exit}); `restart` starts it again"
