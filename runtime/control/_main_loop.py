"""The runtime's event loop, as other threads reach it.

Thousands of operations may be on their way at once, so one that only waits costs nothing: a loop is woken once for
all that have gathered, and one timer looks out for them all.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from actors.lowlevel import CrossThreadCall, LoopInbox
from runtime.control._watchdog import Watchdog, describe_blockage
from runtime.control.answers import Blockage
from runtime.errors import BeamtreeError

T = TypeVar("T")

_LOOK_EVERY = 0.25


class MainLoop:
    """Runs work on the loop that made it, for callers on any loop."""

    def __init__(self, watchdog: Watchdog) -> None:
        self._loop = asyncio.get_running_loop()
        self._inbox = LoopInbox(self._loop)
        self._watchdog = watchdog
        self._callers: dict[asyncio.AbstractEventLoop, _Caller] = {}

    async def run(self, work: Callable[[], Awaitable[T]], *, patient: bool = False) -> T:
        """Do `work` on the loop. Unless `patient`, raise "loop_blocked" rather than wait for a loop that is frozen."""
        if (loop := asyncio.get_running_loop()) is self._loop:
            return await work()
        if self._loop.is_closed():
            raise _stopped()
        if not patient and (blockage := self._watchdog.frozen()):
            raise _blocked(blockage, begun=False)
        caller = self._callers.get(loop) or self._callers.setdefault(loop, _Caller(loop, self._watchdog))
        answer: asyncio.Future[T] = loop.create_future()
        call = CrossThreadCall(self._inbox, work, partial(_send_back, caller.inbox, answer))
        caller.calls[answer] = call, patient
        try:
            return await answer
        finally:
            call.cancel()
            del caller.calls[answer]
            if not caller.calls:
                caller.timer.cancel()
                del self._callers[loop]
            del answer, call  # a failure's traceback holds this frame, which would make a cycle

    def call_soon(self, callback: Callable[[], object]) -> None:
        self._inbox.post(callback)


class _Caller:
    """Another thread's loop, for as long as it waits for answers."""

    def __init__(self, loop: asyncio.AbstractEventLoop, watchdog: Watchdog) -> None:
        self.inbox = LoopInbox(loop)
        self.calls: dict[asyncio.Future[Any], tuple[CrossThreadCall[Any], bool]] = {}  # and whether each waits
        self._watchdog = watchdog
        self.timer = loop.call_later(_LOOK_EVERY, self._look)

    def _look(self) -> None:
        self.timer = self.inbox.loop.call_later(_LOOK_EVERY, self._look)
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
