"""The event loop of durable code. It does no I/O, and runs only when its replay says so.

That makes the order of the code's tasks depend on nothing but the order of its results, and tells exactly when the
code has settled. So `gather`, `TaskGroup`, queues and timeouts do in a replay what they did the first time.
"""

from __future__ import annotations

import asyncio
import logging
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from typing import Any, NoReturn, TypeVar

from actors.lowlevel import log
from runtime.durable._outside import CodeLoop, outside_a_step

T = TypeVar("T")

StartTimer = Callable[[float, Callable[[], None]], Callable[[], None]]
"""Takes the seconds and what to do then. Returns what cancels the timer."""

_MOST_ROUNDS = 1000  # code that polls with `sleep(0)` never settles, so a count decides, which a replay repeats
_MOST_CANCELS = 100

_owner: ContextVar[CodeScheduler] = ContextVar("scheduler")
_threads = threading.local()


class CodeScheduler:
    """The tasks of one piece of code. `time` is what its loop's clock reads, and `seed` fixes the order of sets."""

    def __init__(self, seed: int, start_timer: StartTimer, on_ready: Callable[[], None]) -> None:
        self.time = 0.0
        self.start_timer = start_timer
        self.on_ready = on_ready
        self.ready: deque[asyncio.Handle] = deque()
        self.tasks: dict[asyncio.Task[Any], None] = {}
        self.last_hash = seed << 24
        if not hasattr(_threads, "loop"):
            _threads.loop = _Loop()  # type: ignore[abstract]
        self.loop: _Loop = _threads.loop

    @property
    def is_running(self) -> bool:
        return self.loop.running is self and asyncio._get_running_loop() is self.loop

    def start(self, code: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        variables = copy_context()
        variables.run(_owner.set, self)
        return self.loop.create_task(code, context=variables)

    def settle(self) -> None:
        """Run the code until all its tasks wait. Call it from a task."""
        if not self.ready:
            return
        outer, task, ready = asyncio.get_running_loop(), asyncio.current_task(), self.ready
        assert task is not None
        asyncio._leave_task(outer, task)
        asyncio._set_running_loop(self.loop)
        self.loop.running = self
        try:
            for _ in range(_MOST_ROUNDS):
                for _ in range(len(ready)):
                    if not (handle := ready.popleft()).cancelled():
                        handle._run()
                if not ready:
                    break
        finally:
            self.loop.running = None
            asyncio._set_running_loop(outer)
            asyncio._enter_task(outer, task)

    def close(self) -> None:
        """Cancel its tasks, and again whatever they then wait for."""
        for _ in range(_MOST_CANCELS):
            if not (tasks := [task for task in self.tasks if not task.done()]):
                break
            for task in tasks:
                task.cancel()
            self.settle()
            for task in tasks:
                if task.done():
                    with suppress(asyncio.CancelledError):  # until it is asked, a task keeps that error's frames
                        task.exception()
        self.tasks.clear()
        self.ready.clear()
        self.start_timer = lambda *_: lambda: None  # it refers to the replay, and collecting cycles is slow


class _Task(asyncio.Task[Any]):
    """A task whose hash is the same in every replay, since asyncio keeps tasks in sets."""

    __slots__ = ("_hash",)

    def __init__(self, hash: int, code: Any, **options: Any) -> None:
        self._hash = hash
        super().__init__(code, **options)

    def __hash__(self) -> int:
        return self._hash


class _Timer(asyncio.TimerHandle):
    __slots__ = ("withdraw",)

    withdraw: Callable[[], None]

    def cancel(self) -> None:
        if not self.cancelled():
            self.withdraw()
            del self.withdraw  # it refers back to this
        super().cancel()


class _Loop(CodeLoop):
    """The loop that a thread's schedulers share, since an Event or a lock is tied to the first loop to wait on it."""

    running: CodeScheduler | None = None

    def _owner_of(self, context: Context) -> CodeScheduler:
        if (owner := context.get(_owner) or self.running) is None:
            raise outside_a_step("share a future with other code")
        return owner

    def call_soon(self, callback: Any, *args: Any, context: Context | None = None) -> asyncio.Handle:  # type: ignore[override]
        context = copy_context() if context is None else context
        owner = self._owner_of(context)
        owner.ready.append(handle := asyncio.Handle(callback, args, self, context))
        if owner is not self.running:
            owner.on_ready()
        return handle

    def call_later(self, delay: float, callback: Any, *args: Any, context: Context | None = None) -> _Timer:  # type: ignore[override]
        return self.call_at(self.time() + delay, callback, *args, context=context)

    def call_at(self, when: float, callback: Any, *args: Any, context: Context | None = None) -> _Timer:  # type: ignore[override]
        context = copy_context() if context is None else context
        owner, timer = self._owner_of(context), _Timer(when, callback, args, self, context)
        timer.withdraw = owner.start_timer(round(when - owner.time, 3), lambda: owner.ready.append(timer))
        return timer

    def time(self) -> float:
        return self.running.time if self.running else 0.0

    def create_future(self) -> asyncio.Future[Any]:
        return asyncio.Future(loop=self)

    def create_task(self, coro: Any, *, context: Context | None = None, **options: Any) -> asyncio.Task[Any]:
        context = copy_context() if context is None else context
        owner = self._owner_of(context)
        if context.get(_owner) is None:
            context.run(_owner.set, owner)
        owner.last_hash += 1
        task = _Task(owner.last_hash, coro, loop=self, name=options.get("name"), context=context)
        owner.tasks[task] = None
        task.add_done_callback(lambda done: owner.tasks.pop(done, None), context=context)
        return task

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        log(logging.WARNING, "workflow.task_failed", cause=context["message"], exc_info=context.get("exception"))

    def get_debug(self) -> bool:
        return False

    def is_closed(self) -> bool:
        return False

    def is_running(self) -> bool:
        return True

    def _timer_handle_cancelled(self, handle: asyncio.TimerHandle) -> None:
        pass


def _refuse(*_: object, **__: object) -> NoReturn:
    raise outside_a_step("use the network, a thread or a process")


for _name in vars(asyncio.AbstractEventLoop).keys() - vars(_Loop).keys():
    if not _name.startswith("_"):
        setattr(_Loop, _name, _refuse)
