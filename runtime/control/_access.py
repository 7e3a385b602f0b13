"""How an operation, on whichever thread, reaches the runtime's loop and its journal."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from actors import ActorError
from registry import Registry
from runtime.control._actions import ROOT
from runtime.control._main_loop import MainLoop
from runtime.control._watchdog import Watchdog
from runtime.errors import BeamtreeError

T = TypeVar("T")

_START_POLL = 0.05
_BRIEFLY = 1.0


class Access:
    """The runtime's loop, with the watchdog that says when it is blocked. Build it on that loop."""

    def __init__(self, registry: Registry) -> None:
        self.watchdog = Watchdog(registry)
        self.loop = MainLoop(self.watchdog)
        self._registry = registry

    def is_starting(self) -> bool:
        root = self._registry.snapshot(ROOT)
        return root is not None and root.status == "starting"

    async def on_loop(self, work: Callable[[], Awaitable[T]], *, patient: bool = False) -> T:
        """As `MainLoop.run`, once the runtime has started."""

        async def once_started() -> T:
            while self.is_starting():  # the socket opens first
                await asyncio.sleep(_START_POLL)
            try:
                return await work()
            except ActorError as error:
                raise BeamtreeError("restarting", f"{error}; try again") from None

        return await self.loop.run(once_started, patient=patient)

    async def try_on_loop(self, work: Callable[[], Awaitable[T]]) -> T | None:
        """For a part that an answer can do without. None while the loop is blocked or storage is away."""
        if not self.watchdog.blockage():
            with suppress(BeamtreeError, TimeoutError):
                async with asyncio.timeout(_BRIEFLY):
                    return await self.on_loop(work)
        return None
