"""The daemon's life: start, say so, serve until told to stop, drain."""

from __future__ import annotations

import asyncio
import signal
from collections.abc import Awaitable, Coroutine
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, TypeVar

import structlog

from actors import ActorDied
from runtime.config import Config
from runtime.control import Operations
from runtime.control.operations import Health, Reload

from ._freezing import imports_frozen
from ._host import Host, OpenHost, open_runtime
from ._logging import log_for_daemon
from ._stop_signals import on_stop_signal
from ._systemd import Systemd

log = structlog.get_logger()

T = TypeVar("T")

_START_GRACE = 2.0  # seconds that a start gets after a signal, so that a usual one ends in an orderly drain


async def run_daemon(
    config: Config, state_dir: Path, model: str | None = None, open_host: OpenHost = open_runtime
) -> bool:
    """Serve until SIGTERM, SIGINT or `stop`. Returns False if the root supervisor died instead.

    Raises BeamtreeError if it cannot start.
    """
    log_for_daemon()
    daemon = _Daemon(config, state_dir)
    try:
        with imports_frozen():
            async with AsyncExitStack() as stack:
                if opened := await daemon.start(stack.enter_async_context(open_host(config, state_dir, model=model))):
                    await daemon.serve(*opened)
    except ActorDied as death:
        log.error("daemon.died", cause=str(death), remedy="start it again; accepted runs resume")
        return False
    log.info("daemon.stopped")
    return True


class _Daemon:
    """The handling of signals round a host. It begins first, so that an early signal is neither lost nor fatal."""

    def __init__(self, config: Config, state_dir: Path) -> None:
        self._config = config
        self._state_dir = state_dir
        self._systemd = Systemd()
        self._stop = asyncio.Event()
        self._reload = asyncio.Event()
        on_stop_signal(self._stop.set)
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._reload.set)

    async def start(self, opening: Awaitable[T]) -> T | None:
        """None if a signal ended a start that was slow, as when a user's actor hangs in `init`."""

        async def end_once_stopped() -> None:
            await self._stop.wait()
            deadline.reschedule(asyncio.get_running_loop().time() + _START_GRACE)

        watching = asyncio.create_task(end_once_stopped())
        try:
            async with asyncio.timeout(None) as deadline:
                return await opening
        except TimeoutError:
            if not deadline.expired():
                raise
            log.warning("daemon.start_interrupted")
            return None
        finally:
            watching.cancel()

    async def serve(self, host: Host, operations: Operations) -> None:
        watchdog = asyncio.create_task(self._systemd.feed_watchdog())
        try:
            await _first_of(
                host.wait_stopped(), self._announce_and_wait(operations), self._reload_on_signal(operations)
            )
            await self._drain(host)
        finally:
            watchdog.cancel()

    async def _announce_and_wait(self, operations: Operations) -> None:
        health = await operations.perform(Health())
        facts = {"pid": health["pid"], "state_dir": str(self._state_dir), "config": health["config"]}
        if health["url"]:
            variable = self._config.http.token_env
            facts |= {
                "url": health["url"],
                "token_in": f"${variable}" if variable else str(self._state_dir / "http-token"),
            }
        log.info("daemon.ready", **facts)
        self._systemd.notify("READY=1")
        await self._stop.wait()

    async def _reload_on_signal(self, operations: Operations) -> None:
        while True:
            await self._reload.wait()
            self._reload.clear()
            try:
                await operations.perform(Reload())
            except Exception:  # it is logged; whatever a file can cause, the runs under way must not pay for it
                self._systemd.notify("STATUS=The changed config was rejected; see `beamtree check`")
            else:
                self._systemd.notify("STATUS=")

    async def _drain(self, host: Host) -> None:
        """A further signal cuts the drain short. Either way, what is unfinished stays in the journal."""

        async def drain() -> None:
            if not await host.drain():
                log.warning("daemon.drain_timed_out")

        self._stop.clear()
        self._systemd.notify("STOPPING=1")
        log.info("daemon.draining")
        await _first_of(drain(), self._stop.wait())


async def _first_of(*waits: Coroutine[Any, Any, object]) -> None:
    tasks = [asyncio.create_task(wait) for wait in waits]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    for task in done:
        task.result()
