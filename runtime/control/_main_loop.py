"""The runtime's event loop, as other threads reach it."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

from runtime.control._watchdog import Watchdog, describe_blockage
from runtime.errors import BeamtreeError

T = TypeVar("T")

_LOOK_EVERY = 0.25


class MainLoop:
    def __init__(self, watchdog: Watchdog) -> None:
        self._loop = asyncio.get_running_loop()
        self._watchdog = watchdog

    async def run(self, work: Callable[[], Awaitable[T]], *, patient: bool = False) -> T:
        """Do `work` on the loop. Unless `patient`, raise "loop_blocked" rather than wait for a loop that is frozen."""
        if asyncio.get_running_loop() is self._loop:
            return await work()
        claim: Future[None] = Future()  # whoever gets it first decides whether the work begins at all
        outcome = asyncio.wrap_future(self._schedule(work, claim))
        try:
            while not patient and not outcome.done():
                self._refuse_if_frozen(claim)
                await asyncio.wait([outcome], timeout=_LOOK_EVERY)
            await asyncio.wait([outcome])
        finally:
            claim.cancel()
            abandoned = outcome.cancelled()
            outcome.cancel()
        if abandoned:
            raise _stopped()
        return outcome.result()

    def call_soon(self, callback: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # the loop is closed, and with it whatever this would have tidied
            self._loop.call_soon_threadsafe(callback)

    def _schedule(self, work: Callable[[], Awaitable[T]], claim: Future[None]) -> Future[T]:
        async def claimed() -> T:
            if not claim.set_running_or_notify_cancel():
                raise asyncio.CancelledError
            return await work()

        if self._loop.is_closed():
            raise _stopped()
        return asyncio.run_coroutine_threadsafe(claimed(), self._loop)

    def _refuse_if_frozen(self, claim: Future[None]) -> None:
        if blockage := self._watchdog.frozen():
            effect = "nothing was done" if claim.cancel() else "this had begun, and may yet take effect"
            raise BeamtreeError(
                "loop_blocked", f"{describe_blockage(blockage)}; {effect}. Wait for it, or restart the process"
            )


def _stopped() -> BeamtreeError:
    return BeamtreeError("stopped", "the runtime has stopped; accepted runs resume when it is started again")
