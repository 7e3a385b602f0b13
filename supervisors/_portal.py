"""A way in from synchronous code: the tree runs on a thread of its own.

with Portal(supervise(tree)) as portal:
    worker = portal.call(start_child, portal.value, spec)
    total = portal.call(worker.call, Counter.add, 2)
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import AbstractAsyncContextManager, suppress
from contextvars import copy_context
from functools import partial
from inspect import isawaitable
from types import TracebackType
from typing import Any, Generic, ParamSpec, Self, TypeVar, overload

from actors import Ref
from actors.lowlevel import CrossThreadCall, LoopInbox

T = TypeVar("T")
R = TypeVar("R")
P = ParamSpec("P")


class PortalClosed(RuntimeError):
    """The portal is not running. If what it ran has failed, that failure is the `__cause__`."""


class Portal(Generic[T]):
    """Runs an async context manager on its own thread and event loop. It installs no signal handlers.

    If the manager's value is a Ref, or has `async wait_stopped()` as a Runtime does, the portal closes when that
    ends. `ended` then holds whatever leaving the manager raised, and `close` raises it too.
    """

    value: T
    """What the manager gave. Use it through `call`, since it belongs to the other thread."""

    def __init__(self, manager: AbstractAsyncContextManager[T]) -> None:
        self.ended: Future[None] = Future()
        self.ended.set_running_or_notify_cancel()
        self._manager = manager
        self._thread = threading.Thread(target=copy_context().run, args=(self._run,), name="beamtree", daemon=True)
        self._settled = threading.Event()  # It is open, or never will be.
        self._lock = threading.Lock()
        self._open = self._closing = False
        self._owed: dict[Future[Any], CrossThreadCall[None]] = {}
        self._interrupt: Callable[[], object] | None = None

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    def start(self) -> Self:
        """Enter the manager, and raise what that raises. A portal starts once."""
        self._thread.start()
        try:
            self._settled.wait()
        except BaseException:
            self.close()
            raise
        if not hasattr(self, "value"):
            self.close()
        return self

    def close(self) -> None:
        """Refuse new calls, leave the manager, and wait for that. Calls that outlast it get PortalClosed."""
        if not self.ended.done():
            self._refuse_own_thread()
        with self._lock:
            self._open = False
            if not self._closing and self._interrupt is not None:
                self._inbox.post(self._interrupt)
            self._closing = True
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()
        if self.ended.done():
            self.ended.result()

    @overload
    def call(self, function: Callable[P, Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs) -> R: ...
    @overload
    def call(self, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R: ...
    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run a function, async or not, on the portal's loop and wait for it. Ctrl-C cancels it."""
        self._refuse_own_thread()
        future = self.submit(function, *args, **kwargs)
        try:
            return future.result()
        finally:
            future.cancel()

    @overload
    def submit(self, function: Callable[P, Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs) -> Future[R]: ...
    @overload
    def submit(self, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Future[R]: ...
    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Like `call`, without waiting. It runs with the caller's context variables; cancelling the future ends it."""
        if not callable(function):
            raise TypeError(f"pass a function and its arguments, as in portal.call(f, 1), not {function!r}")
        if self._open and not self._thread.is_alive():
            raise PortalClosed("a portal does not survive a fork; start it in the process that uses it")
        future: Future[Any] = Future()
        with self._lock:
            if not self._open:
                raise self._closed()
            work = partial(self._answer, future, partial(function, *args, **kwargs))
            self._owed[future] = CrossThreadCall(self._inbox, work)
        future.add_done_callback(self._finished)
        return future

    def _finished(self, future: Future[Any]) -> None:
        with self._lock:
            if self._interrupt is not None:  # Otherwise `_run` is going through what is owed.
                call = self._owed.pop(future)
                if future.cancelled():
                    call.cancel()

    def _refuse_own_thread(self) -> None:
        if threading.current_thread() is self._thread:
            raise RuntimeError("this would block the portal's own event loop; use `await` here")

    def _closed(self) -> PortalClosed:
        cause = self.ended.exception() if self.ended.done() else None
        error = PortalClosed(f"the portal has closed: {cause}" if cause else "the portal is not open")
        error.__cause__ = cause
        return error

    # On the portal's thread

    def _run(self) -> None:
        try:
            asyncio.run(self._main())
        except BaseException as error:
            self.ended.set_exception(error)
        else:
            self.ended.set_result(None)
        self._settled.set()
        for future in self._owed:
            _settle(future.set_exception, self._closed())

    async def _main(self) -> None:
        self._inbox = LoopInbox(asyncio.get_running_loop())
        stop = asyncio.Event()
        with self._lock:
            self._interrupt = stop.set
            if self._closing:
                return
        try:
            async with self._manager as self.value:
                with self._lock:
                    self._open = not self._closing
                self._settled.set()
                try:
                    await _either(stop, self.value)
                finally:
                    with self._lock:
                        self._open = False
        finally:
            with self._lock:
                self._interrupt = None

    async def _answer(self, future: Future[Any], function: Callable[[], object]) -> None:
        try:
            result = function()
            _settle(future.set_result, await result if isawaitable(result) else result)
        except asyncio.CancelledError:
            if self._interrupt is not None:  # Otherwise the portal has ended, and `_run` says so.
                future.cancel()
        except BaseException as error:  # Even SystemExit belongs to the caller, and not to this loop.
            _settle(future.set_exception, error)


def _settle(setter: Callable[[Any], None], outcome: object) -> None:
    with suppress(InvalidStateError):  # Its caller has cancelled it.
        setter(outcome)


async def _either(stop: asyncio.Event, root: object) -> None:
    """Wait until asked to stop, or until the root has ended."""
    waits: list[asyncio.Task[Any]] = [asyncio.create_task(stop.wait())]
    if wait := root.wait if isinstance(root, Ref) else getattr(root, "wait_stopped", None):
        waits.append(asyncio.create_task(wait()))
    done, pending = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    for task in done:
        task.result()
