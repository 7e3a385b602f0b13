"""The runtime's event loop, as other threads reach it.

Thousands of operations may be on their way at once, so one that only waits costs nothing: a loop is woken once for
all that have gathered, and one timer looks out for them all.
"""

from __future__ import annotations

import asyncio
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

from runtime.control._watchdog import Watchdog, describe_blockage
from runtime.control.answers import Blockage
from runtime.errors import BeamtreeError

T = TypeVar("T")

_LOOK_EVERY = 0.25


class MainLoop:
    def __init__(self, watchdog: Watchdog) -> None:
        self._loop = asyncio.get_running_loop()
        self._inbox = _Inbox(self._loop)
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
        errand: _Errand[T] = _Errand(work, loop.create_future(), caller.inbox)
        caller.add(errand, patient=patient)
        self._inbox.post(errand.begin)
        try:
            return await errand.answer
        finally:
            if not errand.ended and not errand.withdraw():
                self._inbox.post(errand.cancel)
            if not caller.remove(errand):
                del self._callers[loop]
            del errand  # a failure's traceback holds this frame, which would make a cycle

    def call_soon(self, callback: Callable[[], object]) -> None:
        self._inbox.post(callback)


class _Inbox:
    """Callbacks for a loop, from any thread."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._callbacks: deque[Callable[[], object]] = deque()
        self._woken = False

    def post(self, callback: Callable[[], object]) -> None:
        self._callbacks.append(callback)
        if not self._woken:
            self._woken = True
            with suppress(RuntimeError):  # the loop is closed, and with it whatever this would have done
                self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._woken = False
        for _ in range(len(self._callbacks)):
            self._loop.call_soon(self._callbacks.popleft())


class _Errand(Generic[T]):
    """`begin` and `cancel` are for the runtime's loop, and `answer` belongs to the caller's."""

    def __init__(self, work: Callable[[], Awaitable[T]], answer: asyncio.Future[T], reply_to: _Inbox) -> None:
        self.answer = answer
        self.ended = False
        self._work = work
        self._reply_to = reply_to
        self._claim = threading.Lock()  # whoever gets it first decides whether the work begins at all
        self._task: asyncio.Future[T] | None = None

    def withdraw(self) -> bool:
        """False if it is too late."""
        return self._claim.acquire(blocking=False)

    def begin(self) -> None:
        self._task = asyncio.ensure_future(self._do())
        self._task.add_done_callback(self._end)

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()

    async def _do(self) -> T:
        if not self._claim.acquire(blocking=False):
            raise asyncio.CancelledError
        work = self._work
        del self  # as in `MainLoop.run`
        return await work()

    def _end(self, task: asyncio.Future[T]) -> None:
        self.ended = True
        error = _stopped() if task.cancelled() else task.exception()
        self._reply_to.post(partial(self._settle, task, error))

    def _settle(self, task: asyncio.Future[T], error: BaseException | None) -> None:
        if self.answer.done():
            return
        if error:
            self.answer.set_exception(error)
        else:
            self.answer.set_result(task.result())


class _Caller:
    """Another thread's loop, for as long as it has errands out."""

    def __init__(self, loop: asyncio.AbstractEventLoop, watchdog: Watchdog) -> None:
        self.inbox = _Inbox(loop)
        self._loop = loop
        self._watchdog = watchdog
        self._is_patient: dict[_Errand[Any], bool] = {}
        self._timer = loop.call_later(_LOOK_EVERY, self._look)

    def add(self, errand: _Errand[Any], *, patient: bool) -> None:
        self._is_patient[errand] = patient

    def remove(self, errand: _Errand[Any]) -> int:
        """Returns how many are left."""
        del self._is_patient[errand]
        if not self._is_patient:
            self._timer.cancel()
        return len(self._is_patient)

    def _look(self) -> None:
        self._timer = self._loop.call_later(_LOOK_EVERY, self._look)
        if blockage := self._watchdog.frozen():
            for errand, patient in self._is_patient.items():
                if not (patient or errand.ended or errand.answer.done()):
                    errand.answer.set_exception(_blocked(blockage, begun=not errand.withdraw()))


def _blocked(blockage: Blockage, *, begun: bool) -> BeamtreeError:
    effect = "this had begun, and may yet take effect" if begun else "nothing was done"
    return BeamtreeError(
        "loop_blocked", f"{describe_blockage(blockage)}; {effect}. Wait for it, or restart the process"
    )


def _stopped() -> BeamtreeError:
    return BeamtreeError("stopped", "the runtime has stopped; accepted runs resume when it is started again")
