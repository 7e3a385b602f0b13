"""The runtime's event loop, as other threads reach it.

Thousands of operations may be on their way at once, so one that only waits costs nothing: a loop is woken once for
all that have gathered, and one timer checks for all of them whether the loop is blocked.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from actors import ActorError
from actors.lowlevel import CrossThreadCall, LoopInbox
from registry import Registry
from runtime._keys import ROOT
from runtime.control._watchdog import Watchdog, describe_blockage
from runtime.control.answers import Blockage
from runtime.errors import BeamtreeError

T = TypeVar("T")

_CHECK_EVERY = 0.25
_START_POLL = 0.05
_OPTIONAL_SECONDS = 1.0


class MainLoop:
    """The runtime's loop, with the watchdog that says when it is blocked. Build it on that loop."""

    def __init__(self, registry: Registry) -> None:
        self.watchdog = Watchdog(registry)
        self._registry = registry
        self._loop = asyncio.get_running_loop()
        self._inbox = LoopInbox(self._loop)
        self._callers: dict[asyncio.AbstractEventLoop, _CallerLoop] = {}

    async def run(self, work: Callable[[], Awaitable[T]], *, wait_if_blocked: bool = False) -> T:
        """Do `work` on the loop. Raises "loop_blocked" if that is frozen, unless `wait_if_blocked`."""
        if (loop := asyncio.get_running_loop()) is self._loop:
            return await work()
        if self._loop.is_closed():
            raise _stopped()
        if not wait_if_blocked and (blockage := self.watchdog.frozen()):
            raise _blocked(blockage, begun=False)
        caller = self._callers.get(loop) or self._callers.setdefault(loop, _CallerLoop(loop, self.watchdog))
        answer: asyncio.Future[T] = loop.create_future()
        call = CrossThreadCall(self._inbox, work, partial(_send_back, caller.inbox, answer))
        caller.calls[answer] = call, wait_if_blocked
        try:
            return await answer
        finally:
            call.cancel()
            del caller.calls[answer]
            if not caller.calls:
                caller.timer.cancel()
                del self._callers[loop]
            del answer, call  # a failure's traceback holds this frame, which would make a cycle

    async def run_once_started(self, work: Callable[[], Awaitable[T]], *, wait_if_blocked: bool = False) -> T:
        """As `run`, for work that needs the runtime's actors. The control socket opens before they have started."""

        async def once_started() -> T:
            while self.is_starting():
                await asyncio.sleep(_START_POLL)
            try:
                return await work()
            except ActorError as error:
                raise BeamtreeError("restarting", f"{error}; try again") from None

        return await self.run(once_started, wait_if_blocked=wait_if_blocked)

    async def try_run(self, work: Callable[[], Awaitable[T]]) -> T | None:
        """For a part that an answer can do without. None while the loop is blocked or storage is away."""
        if not self.watchdog.blockage():
            with suppress(BeamtreeError, TimeoutError):
                async with asyncio.timeout(_OPTIONAL_SECONDS):
                    return await self.run_once_started(work)
        return None

    def is_starting(self) -> bool:
        root = self._registry.snapshot(ROOT)
        return root is not None and root.status == "starting"

    def call_soon(self, callback: Callable[[], object]) -> None:
        self._inbox.post(callback)


class _CallerLoop:
    """Another thread's loop, for as long as it waits for answers."""

    def __init__(self, loop: asyncio.AbstractEventLoop, watchdog: Watchdog) -> None:
        self.inbox = LoopInbox(loop)
        self.calls: dict[asyncio.Future[Any], tuple[CrossThreadCall[Any], bool]] = {}  # and whether each waits
        self._watchdog = watchdog
        self.timer = loop.call_later(_CHECK_EVERY, self._check)

    def _check(self) -> None:
        self.timer = self.inbox.loop.call_later(_CHECK_EVERY, self._check)
        if blockage := self._watchdog.frozen():
            for answer, (call, waits) in self.calls.items():
                if not (waits or call.ended or answer.done()):
                    answer.set_exception(_blocked(blockage, begun=not call.cancel()))


def _send_back(inbox: LoopInbox, answer: asyncio.Future[T], task: asyncio.Task[T]) -> None:
    error = _stopped() if task.cancelled() else task.exception()

    def settle() -> None:
        if answer.done():
            return
        if error:
            answer.set_exception(error)
        else:
            answer.set_result(task.result())

    inbox.post(settle)


def _blocked(blockage: Blockage, *, begun: bool) -> BeamtreeError:
    effect = "this had begun, and may yet take effect" if begun else "nothing was done"
    return BeamtreeError(
        "loop_blocked", f"{describe_blockage(blockage)}; {effect}. Wait for it, or restart the process"
    )


def _stopped() -> BeamtreeError:
    return BeamtreeError("stopped", "the runtime has stopped; accepted runs resume when it is started again")
