"""What an actor owns, and takes with it when it ends: tasks, timers, monitors and an exit stack."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import AsyncExitStack
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from inspect import isawaitable
from time import monotonic
from types import CoroutineType
from typing import TYPE_CHECKING, Any, TypeVar

from actors._exits import ActorDied, Overloaded, Reason, Refusal, Stop
from actors._log import log
from actors._mailbox import Handler
from actors._node import handler_name
from actors._reply import Reply
from actors._waiting import Cancellable, Wait, current

if TYPE_CHECKING:
    from actors._actor import Actor
    from actors._process import Process
    from actors._ref import Ref

R = TypeVar("R")

_CANCELLED = "a deferred reply was cancelled; work that callers share belongs in self.start_task(...)"


class Timer:
    """A message that an actor will send itself. It takes no mailbox slot."""

    __slots__ = ("_args", "_handle", "_handler", "_interval", "_owned")

    def __init__(self, owned: Owned, delay: float, handler: Handler, args: tuple[Any, ...], *, repeat: bool) -> None:
        self._owned = owned
        self._handler = handler
        self._args = args
        self._interval = delay if repeat else None
        self._arm(delay)
        owned.hold(self)

    def cancel(self) -> None:
        """The handler will not run again, even if the timer has already fired."""
        self._handle.cancel()
        self._owned.pending.pop(self, None)

    def _arm(self, delay: float) -> None:
        process = self._owned.process
        self._handle = process.node.loop.call_later(delay, process.post, self._fire)

    async def _fire(self, actor: Actor) -> None:
        owned = self._owned
        if self not in owned.pending:
            return
        if self._interval is None:
            self.cancel()
        else:
            self._arm(self._interval)  # Only now, so that ticks cannot pile up behind a busy actor.
        await owned.process.run_as(self._handler, self._args)


class IdleTimer(Timer):
    """Fires whenever its actor has had no message for its interval. A message only moves the deadline."""

    __slots__ = ("_armed", "_due", "_seconds")

    def __init__(self, owned: Owned, seconds: float, handler: Handler, args: tuple[Any, ...]) -> None:
        if not seconds >= 0:
            raise ValueError(f"an idle timeout must be 0 seconds or more, not {seconds!r}")
        if owned.idle_timer is not None:
            owned.idle_timer.cancel()
        owned.idle_timer, self._seconds = self, seconds
        super().__init__(owned, seconds, handler, args, repeat=False)

    def cancel(self) -> None:
        super().cancel()
        if self._owned.idle_timer is self:
            self._owned.idle_timer = None

    def _restart_(self) -> None:
        if self._armed:
            self._due = self._owned.process.node.loop.time() + self._seconds
        else:
            self._arm(self._seconds)

    def _arm(self, delay: float) -> None:
        loop = self._owned.process.node.loop
        self._armed, self._due = True, loop.time() + delay
        self._handle = loop.call_at(self._due, self._check, self._due)

    def _check(self, due: float) -> None:
        process = self._owned.process
        if self._due > due:
            self._handle = process.node.loop.call_at(self._due, self._check, self._due)
            return
        self._armed = False
        if process.idle is not None and not process.queue:
            process.post(self._fire)

    async def _fire(self, actor: Actor) -> None:
        if self in self._owned.pending:
            await self._owned.process.run_as(self._handler, self._args)


class Monitor:
    """One actor's watch on another, `ref`. It fires once."""

    __slots__ = ("_owned", "ref")

    def __init__(self, owned: Owned, ref: Ref[Any]) -> None:
        self._owned = owned
        self.ref = ref
        ref._process.watch(self)
        owned.hold(self)

    def cancel(self) -> None:
        """`handle_down` will not run for this monitor, even if the other actor has already ended."""
        self.ref._process.unwatch(self)
        self._owned.pending.pop(self, None)

    def notify(self, reason: Reason) -> None:
        self._owned.process.post(self._fire, reason)

    async def _fire(self, actor: Actor, reason: Reason) -> None:
        if self in self._owned.pending:
            del self._owned.pending[self]
            self._owned.process.handler = type(actor).handle_down
            await actor.handle_down(self, reason)


@dataclass(slots=True, eq=False)
class _Owed:
    """What `reply_later` leaves where `defer` leaves a task."""

    owned: Owned
    call: Wait

    def cancel(self) -> None:
        self.owned.deferred.pop(self, None)
        self.owned.unanswered.pop(self.call, None)


class Owned:
    """One actor's tasks, timers, monitors and exit stack. It is made on first use, since most actors own nothing."""

    __slots__ = (
        "awaited", "deferred", "idle_timer", "pending", "process", "sharers", "stack", "tasks", "unanswered", "waits",
    )  # fmt: skip

    def __init__(self, process: Process) -> None:
        self.process = process
        self.tasks: dict[asyncio.Task[Any], None] = {}  # Dicts, for an order that is the same in every run.
        self.deferred: dict[object, tuple[object, float]] = {}  # With the handler that deferred each, and when.
        self.sharers: dict[object, int] | None = None  # How many deferred replies wait for each future.
        self.unanswered: dict[Wait, None] = {}
        self.pending: dict[Cancellable, None] = {}
        self.idle_timer: IdleTimer | None = None
        self.waits: dict[Wait, asyncio.Task[Any] | None] = {}  # Of tasks other than its own. Only to be shown.
        self.stack: AsyncExitStack | None = None
        self.awaited: dict[Callable[[], Iterable[Process]], None] = {}  # Its tasks' edges of the wait-for graph.

    def hold(self, item: Cancellable) -> None:
        if self.process.alive:
            self.pending[item] = None
        else:
            item.cancel()

    def start_task(self, work: Awaitable[R]) -> asyncio.Task[R]:
        _check(work)
        return self._start(_contain_exit(work), work, None)

    def defer(self, work: Awaitable[object]) -> None:
        _check(work)
        process = self.process
        try:
            self._may_defer("defer() belongs in a handler; in a task, just await the work")
        except (RuntimeError, Overloaded):
            self._let_go(work)
            raise
        call = process.take_call()
        task = self._start(self._reply(work, call), work, call)
        self.deferred[task] = (process.handler, monotonic())
        if asyncio.isfuture(work):
            self.sharers = self.sharers or {}
            self.sharers[work] = self.sharers.get(work, 0) + 1
            task.add_done_callback(partial(self._unshare, work), context=process.node.context)
        if call is not None:
            self.unanswered[call] = None
            call.task = task
            if call.finished:
                task.cancel()

    def reply_later(self, keep: Callable[[Reply[Any]], object]) -> None:
        self._may_defer("reply_later() belongs in a handler")
        reply = self._owe(self.process.take_call())
        try:
            keep(reply)
        except BaseException:
            if unanswered := reply._take():  # The handler owes the answer again, which may be this very Refusal.
                self.process.call, unanswered.task = unanswered, None
            raise

    def _owe(self, call: Wait | None) -> Reply[Any]:
        if call is None or call.finished:
            return Reply(call, lambda: None)
        owed = call.task = _Owed(self, call)
        self.deferred[owed] = (self.process.handler, monotonic())
        self.unanswered[call] = None
        return Reply(call, owed.cancel)

    def _may_defer(self, if_in_a_task: str) -> None:
        process = self.process
        if asyncio.current_task(process.node.loop) is not process.task:
            raise RuntimeError(if_in_a_task)
        if len(self.deferred) >= process.actor.max_deferred:
            raise Overloaded(f"{process.name} already has {len(self.deferred)} deferred replies (its max_deferred)")

    async def _share(self, work: asyncio.Future[R]) -> R:
        """Wait for a future. It is cancelled with the last who waits for it, unless it is a task of the actor's."""
        try:
            return await asyncio.shield(work)
        except asyncio.CancelledError:
            assert self.sharers is not None
            if self.sharers[work] > 1 or work in self.tasks or not work.cancel():
                raise
        return await work

    def _unshare(self, work: Awaitable[object], _: object) -> None:
        assert self.sharers is not None
        self.sharers[work] -= 1
        if not self.sharers[work]:
            del self.sharers[work]
            self._let_go(work)

    def _let_go(self, work: Awaitable[object]) -> None:
        if isinstance(work, CoroutineType):
            work.close()
        elif asyncio.isfuture(work) and work not in self.tasks and work not in (self.sharers or ()):
            work.cancel()

    async def _reply(self, work: Awaitable[object], call: Wait | None) -> None:
        try:
            reply = await _contain_exit(self._share(work) if asyncio.isfuture(work) else work)
        except Refusal as refusal:
            self.process.refuse(call, work, refusal)
        else:
            if call is not None and self.process.alive:
                call.resolve(reply)
        # Now, not in the done callback: the caller may be back with its next call before that runs.
        self.deferred.pop(asyncio.current_task(self.process.node.loop), None)

    def _start(self, wrapper: Coroutine[Any, Any, R], work: Awaitable[object], call: Wait | None) -> asyncio.Task[R]:
        process, node = self.process, self.process.node
        context = copy_context()
        if context.get(current) is not process:
            context.run(current.set, process)
        task = asyncio.Task(wrapper, loop=node.loop, name=handler_name(work), context=context)
        task.add_done_callback(partial(self._task_done, work, call), context=node.context)
        self.tasks[task] = None
        node.tasks[task] = process
        if not process.alive:
            task.cancel()
        return task

    def _task_done(self, work: Awaitable[object], call: Wait | None, task: asyncio.Task[Any]) -> None:
        self._let_go(work)  # A task that was cancelled before its first step never started it.
        process = self.process
        process.progress = monotonic()
        del self.tasks[task]
        self.deferred.pop(task, None)
        error = None if task.cancelled() else task.exception()
        if call is not None and call.finished:
            self.unanswered.pop(call, None)
        elif call is not None and task.cancelled() and process.alive:
            error = asyncio.CancelledError(_CANCELLED)
        if error is not None:
            reason = Reason.of(error)
            if not process.interrupt(reason, work) and not reason.clean and error is not process.exit_reason.exception:
                log(logging.ERROR, "actor.task_failed", key=process.name, exc_info=error)
        process.task_ended(task)

    def cancel(self) -> None:
        for item in list(self.pending):
            item.cancel()
        for task in self.tasks:
            task.cancel()

    def bounce(self, reason: Reason) -> None:
        for call in self.unanswered:
            call.fail(ActorDied(self.process.name, reason))

    def unwind_elsewhere(self) -> None:
        """The actor's own task is stuck or gone, so another has to release whatever is left."""
        if self.stack is not None:
            node = self.process.node
            task = node.loop.create_task(self.unwind(self.process.exit_reason))
            node.tasks[task] = self.process
            task.add_done_callback(node.forget)

    async def unwind(self, reason: Reason) -> None:
        """Leave the exit stack as `async with` would: with the exception, if the actor failed."""
        stack, self.stack = self.stack, None
        if stack is None:
            return
        cause = reason.exception or asyncio.CancelledError()
        try:
            await (stack.aclose() if reason.clean else stack.__aexit__(type(cause), cause, cause.__traceback__))
        except (Exception, SystemExit, BaseExceptionGroup) as error:
            if error is not cause:
                log(logging.ERROR, "actor.cleanup_failed", key=self.process.name, exc_info=error)


def _check(work: object) -> None:
    if not isawaitable(work):
        raise TypeError(f"pass something to await, such as work(1) rather than work, not {work!r}")


async def _contain_exit(work: Awaitable[R]) -> R:
    try:
        return await work
    except SystemExit as error:  # asyncio would let it stop the whole loop.
        raise Stop(Reason.of(error)) from error
