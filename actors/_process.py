"""One incarnation of an actor: its task, its links, and how it ends.

Every end, whatever its cause, takes the same three steps:

1. close: the actor is dead. It takes no messages, its links are signalled, and what it owns is cancelled.
2. clean up: its own task waits for its other tasks, and unwinds the exit stack.
3. report: its supervisor, callers and monitors are told, so that a restart finds the resources free.

Cancellation is only a request, so step 3 does not wait for ever. An actor that is overdue is reported anyway, and
is listed as a zombie, and cancelled again and again, until its last task ends.
"""

from __future__ import annotations

import asyncio
import itertools
import logging
import threading
import weakref
from collections.abc import Awaitable
from contextlib import suppress
from functools import partial
from time import monotonic
from traceback import walk_tb
from typing import TYPE_CHECKING, Any, Final, Protocol

from actors._exits import KILLED, NOPROC, SHUTDOWN, ActorDied, Ignore, Reason, Refusal, Stop, summarize
from actors._handlers import WrongActor
from actors._links import add_link, signal_links
from actors._log import log
from actors._mailbox import DEFAULT_CAPACITY, SIGNAL, Handler, Mailbox, Overflow
from actors._node import Alarm, Node, handler_name
from actors._owned import IdleTimer, Owned, Timer
from actors._ref import Ref
from actors._states import CLEANING, CLOSED, RUNNING, STARTING, STOPPING
from actors._waiting import NextTurn, Wait, current

if TYPE_CHECKING:
    from actors._actor import Actor

MESSAGES_PER_TURN: Final = 512
KILL_GRACE: Final = 0.1  # Seconds for a killed handler to unwind.
CLEANUP_TIMEOUT: Final = 5.0  # The same after a shutdown; and for the owned tasks, and for the exit stack.
RECANCEL_AFTER: Final = 1.0  # Seconds until a zombie is cancelled again. It doubles, up to RECANCEL_AT_MOST.
RECANCEL_AT_MOST: Final = 60.0
CANCELLED_AGAIN: Final = "its actor has ended"

_HOW_TO_START: Final = "a ChildSpec's args go to __init__, and init is `async def init(self)`"
_HOW_TO_SEND: Final = "a message is an `async def` method and its arguments, as in ref.call(Counter.add, 1)"

_numbers = itertools.count(1)
_numbering = threading.RLock()  # A finalizer may log an actor's name at any moment.


class Starter(Protocol):
    """Whoever started a process, such as its supervisor.

    It is told of the start and the end first, and synchronously, and it writes the crash report.
    """

    restarts: int
    last_exit: str | None

    def started(self, process: Process) -> None: ...
    def exited(self, process: Process) -> None: ...


class Watcher(Protocol):
    """Whatever is told of a process's end, such as a monitor or a wait."""

    def notify(self, reason: Reason) -> None: ...


class Tracer(Protocol):
    """Wraps each handler of a process while it is traced."""

    def wrap(self, handler: Handler, is_signal: bool) -> Handler: ...


class Process(Mailbox):
    """The kernel's record of one incarnation of an actor: the mailbox, the task that reads it, links and watchers."""

    __slots__ = (
        "_number", "_ref", "actor", "alarm", "call", "cls", "handler", "handlers", "ignored", "key", "links", "owned",
        "parent", "progress", "reason", "reported", "starter", "state", "task", "waiting", "watchers",
    )  # fmt: skip

    task: asyncio.Task[None]
    _number: int

    def __init__(
        self,
        node: Node,
        cls: type[Actor],
        starter: Starter,
        key: object = None,
        parent: Process | None = None,
        capacity: int = DEFAULT_CAPACITY,
        overflow: Overflow = "block",
    ) -> None:
        Mailbox.__init__(self, node, capacity, overflow)
        self.cls = cls
        self.handlers = cls._handlers_
        self.actor = cls._instance_for_(self)
        self.starter = starter
        self.key = key
        self.parent = parent
        self._ref: Ref[Any] | weakref.ref[Ref[Any]] = Ref(self)
        self.state = STARTING
        self.reported = self.ignored = False
        self.progress = monotonic()
        self.reason: Reason | None = None  # Set as soon as the actor means to end.
        self.handler: object = None
        self.call: Wait | None = None
        self.waiting: Wait | None = None
        self.owned: Owned | None = None
        self.alarm: Alarm | None = None
        self.links: dict[Process, None] | None = None
        self.watchers: dict[Watcher, None] | None = None

    @property
    def ref(self) -> Ref[Any]:
        """Its one Ref. A process that has ended holds it weakly, so that the two need no garbage collector."""
        if isinstance(self._ref, Ref):
            return self._ref
        ref = self._ref() or Ref(self)
        self._ref = weakref.ref(ref)
        return ref

    @property
    def name(self) -> str:
        return f"{self.cls.__name__}@{self.number}" if self.key is None else str(self.key)

    @property
    def number(self) -> int:
        """Given at first use, on any thread. Unlike an address it is never reused, so a stale one names nobody."""
        with _numbering:
            if not hasattr(self, "_number"):
                self._number = next(_numbers)
        return self._number

    @property
    def alive(self) -> bool:
        return self.state < CLOSED

    @property
    def exit_reason(self) -> Reason:
        assert self.reason is not None
        return self.reason

    def activity(self) -> str:
        if not self.alive:
            return "not running"
        if self.handler is not None:
            return f"in {handler_name(self.handler)}"
        return "waiting for deferred work" if self.owned and self.owned.deferred else "idle"

    def awaited(self) -> list[Process]:
        """The actors whose end its tasks wait for. It may be called from another thread."""
        return [each for find in list(self.owned.awaited) for each in find()] if self.owned else []

    def ensure_owned(self) -> Owned:
        if self.owned is None:
            self.owned = Owned(self)
        return self.owned

    def task_waits(self, wait: Wait, task: asyncio.Task[Any] | None) -> None:
        if self.state < CLOSED:
            self.ensure_owned().waits[wait] = task

    def start(self, args: tuple[Any, ...]) -> None:
        """Create the actor's task. None of its code runs until the starter waits."""
        node, parent = self.node, self.parent
        self.handler = self.cls.init
        idle = self.idle = Wait(self, "a message")  # While it is idle, ending it does not cancel its task.
        # Not `create_task`, since the host's task factory may start it at once.
        task = self.task = asyncio.Task(self._run(idle, args), loop=node.loop, name=self.cls.__name__)
        task.add_done_callback(node.on_actor_done, context=node.context)
        node.tasks[task] = self
        node.drain_next_turn()
        if parent is None:
            return
        if parent.state < CLOSED:
            add_link(parent, self)
        else:
            self.kill(SHUTDOWN)  # Nobody would ever stop it.

    async def _run(self, idle: Wait, args: tuple[Any, ...]) -> None:
        current.set(self)
        actor, node, turn = self.actor, self.node, MESSAGES_PER_TURN
        handler: Handler
        try:
            self.idle = None
            if self.reason is None:
                type(actor).__init__(actor, *args)
                await actor.init()
                if self.state == STARTING:
                    self.state, self.handler = RUNNING, None
                    self.starter.started(self)
            while self.reason is None:
                if not self.queue:
                    self.queue = self.handler = None
                    handler, args, turn = _stop, (), MESSAGES_PER_TURN  # Let go of the last message.
                    if self.owned is not None and self.owned.idle_timer is not None:
                        self.owned.idle_timer._restart_()
                    self.idle, idle.finished = idle, False
                    await idle
                    self.idle = None
                    continue
                self.progress = monotonic()
                if self.progress > node.turn_ends:
                    node.turn_is_over = True
                    if self.handler is not None:  # One that has only just been woken still gets a message.
                        self.handler = None
                        await NextTurn(self, "its turn")
                        continue
                handler, args, call = self.queue.popleft()
                if call is SIGNAL:
                    self.limit -= 1
                else:
                    self.call = call
                    if self.blocked is not None and self.held is None and len(self.queue) < self.limit:
                        self.admit()
                self.handler = handler
                try:
                    try:
                        handler = self.handlers[handler]
                    except KeyError:
                        handler = self._look_up(handler, call is SIGNAL)
                    reply = await (handler(actor, *args) if args else handler(actor))
                except Refusal as refusal:
                    self.refuse(self.take_call(), self.handler, refusal)
                else:
                    if self.call is not None and self.state == RUNNING:
                        self.call.resolve(reply)
                        self.call = None
                    reply = None
                turn -= 1
                if not turn:
                    turn, self.handler = MESSAGES_PER_TURN, None
                    await asyncio.sleep(0)
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:
            self._failed(error)
        self.idle = None
        await self._finish()

    def _look_up(self, handler: Handler, is_signal: bool) -> Handler:
        """For a handler that is not a method; or for any while it is traced, since its table is then empty."""
        handler = self.cls._handler_for_(handler)
        for tracer in self.node.tracers.get(self, ()):
            handler = tracer.wrap(handler, is_signal)
        return handler

    def trace(self, tracer: Tracer) -> None:
        self.node.tracers.setdefault(self, []).append(tracer)
        self.handlers = {}

    def untrace(self, tracer: Tracer) -> None:
        self.node.tracers[self].remove(tracer)
        if not self.node.tracers[self]:
            del self.node.tracers[self]
            self.handlers = self.cls._handlers_

    def run_as(self, handler: Handler, args: tuple[Any, ...]) -> Awaitable[object]:
        """Run the handler that a signal stands for, under that handler's name."""
        self.handler = handler
        return self.cls._handler_for_(handler)(self.actor, *args)

    def continue_with(self, handler: Handler, args: tuple[Any, ...]) -> None:
        if self.alive:
            self.post_first(run_continuation, self, handler, args)

    def take_call(self) -> Wait | None:
        """Take over the duty to answer the message that is being handled. None if it is a cast."""
        call, self.call = self.call, None
        return call

    def refuse(self, call: Wait | None, handler: object, refusal: Refusal) -> None:
        if call is not None:
            call.fail(refusal)
        else:
            self.node.dead_letter(self.name, handler, f"refused ({summarize(refusal)})")
            if isinstance(refusal, WrongActor):  # A mistake, which no caller will hear of.
                log(logging.ERROR, "actor.wrong_handler", key=self.name, reason=str(refusal))

    # Ways to end

    def stop(self, reason: Reason) -> None:
        """End after the running handler, ahead of whatever is queued."""
        if self.reason is None:
            self.reason = reason
            if self.idle is not None:
                self.idle.resolve()

    def interrupt(self, reason: Reason, culprit: object = None) -> bool:
        """End now, as if the running handler had raised. False if the actor is already ending."""
        if self.state > RUNNING or (self.reason is not None and not self.reason.clean):
            return False
        self.reason = reason
        self.handler = culprit or self.handler
        if self.idle is None and not reason.clean:
            self.alarm = Alarm(self.node, CLEANUP_TIMEOUT, partial(self.kill, reason))  # The handler may not give way.
        self._wake_or_cancel()
        return True

    def kill(self, reason: Reason = KILLED) -> None:
        """End now, without `terminate`."""
        if self.alive:
            self.reason = reason
            if self.idle is None:
                self._set_alarm(CLEANUP_TIMEOUT if reason.clean else KILL_GRACE)
            self._wake_or_cancel()  # Ahead of its links, so that a supervisor hears of the cause before the effects.
            self._close()
        elif self.state == CLOSED and self.idle is None and not self.reported and self.exit_reason.clean:
            self.reason = reason
            self._set_alarm(KILL_GRACE)
        elif reason == KILLED:
            self.end_grace()

    def end_grace(self) -> None:
        """If it is dead, and may wait for its tasks for longer than is usual, have it wait no more."""
        if self.alive or self.reported or self.alarm is not None or self.owned is None or not self.owned.tasks:
            return
        if self.actor._grace_ is None or self.actor._grace_ > CLEANUP_TIMEOUT:
            self.reason = KILLED
            self.owned.cancel()
            if self.state == CLEANING:
                self.task.cancel()

    def request_stop(self, reason: Reason) -> None:
        """End after the messages that are already queued."""
        self.post(_stop, reason)

    def _wake_or_cancel(self) -> None:
        if self.idle is not None:
            self.idle.resolve()
        else:
            self.task.cancel()

    def _failed(self, error: BaseException) -> None:
        asked_for = isinstance(error, asyncio.CancelledError) and self.reason is not None
        if self.alive and not asked_for:
            self.reason = Reason.of(error)
            self.ignored = self.state == STARTING and isinstance(error, Ignore)
            if type(error) is TypeError and _is_from_our_call(error):
                remedy = _HOW_TO_START if self.state == STARTING else _HOW_TO_SEND
                self.reason = Reason("error", f"{self.reason.detail}; {remedy}", error)

    async def _finish(self) -> None:
        if self.state == RUNNING:
            await self._terminate()
        if self.alive:
            self._close()
        self.state = CLEANING
        if self.owned is not None and (self.owned.tasks or self.owned.stack):
            await self._clean_up(self.owned)
        # The done callback is for a task that never gets here. Not waiting for it saves two turns of the loop.
        self.task.remove_done_callback(self.node.on_actor_done)
        current.set(None)
        self.ended()

    async def _terminate(self) -> None:
        self.state = STOPPING
        self._set_alarm(None)
        await self._absorb_cancellation()
        if not self.alive:
            return
        culprit, self.handler = self.handler, self.cls.terminate
        try:
            await self.actor.terminate(self.exit_reason)
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:
            if not self.exit_reason.clean and self.alive:
                log(logging.ERROR, "actor.cleanup_failed", key=self.name, exc_info=error)
            elif self.alive:
                self.reason, culprit = Reason.of(error), self.handler
            else:
                culprit = self.handler
        self.handler = culprit

    async def _absorb_cancellation(self) -> None:
        """Use up a cancellation meant for a handler, so that it does not hit `terminate` or the exit stack."""
        if self.task.cancelling():
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(0)
            while self.task.uncancel():
                pass

    def _close(self) -> None:
        self.state = CLOSED
        self.actor._closed_()
        if self.owned is not None:
            self.owned.cancel()
        signal_links(self)

    async def _clean_up(self, owned: Owned) -> None:
        await self._absorb_cancellation()
        self._set_alarm(None)
        if owned.tasks:
            with suppress(asyncio.CancelledError):
                await asyncio.wait(owned.tasks, timeout=KILL_GRACE if self.reason == KILLED else self.actor._grace_)
        self._set_alarm(CLEANUP_TIMEOUT)
        await owned.unwind(self.exit_reason)

    def _set_alarm(self, seconds: float | None) -> None:
        if self.alarm is not None:
            self.alarm.cancel()
        self.alarm = None if seconds is None else Alarm(self.node, seconds, self._exit_overdue)

    def _exit_overdue(self) -> None:
        if self.state == CLEANING:
            self.task.cancel()  # The exit stack moves on to its next callback.
            self._set_alarm(CLEANUP_TIMEOUT)
        elif not self.reported:
            self._set_alarm(CLEANUP_TIMEOUT)
        elif self.owned is not None:
            self.owned.unwind_elsewhere()
        self._become_zombie()
        self._report()

    def _become_zombie(self) -> None:
        if self not in self.node.zombies:
            self.node.zombies[self] = None
            Alarm(self.node, RECANCEL_AFTER, partial(self._cancel_again, RECANCEL_AFTER))

    def _cancel_again(self, waited: float) -> None:
        """A cancellation can be lost by accident, as in `wait_for` when its result comes at the same moment."""
        if self not in self.node.zombies:
            return
        if self.state == CLOSED:
            self.task.cancel(CANCELLED_AGAIN)
        for task in self.owned.tasks if self.owned else ():
            task.cancel(CANCELLED_AGAIN)
        waited = min(2 * waited, RECANCEL_AT_MOST)
        Alarm(self.node, waited, partial(self._cancel_again, waited))

    def ended(self, error: BaseException | None = None) -> None:
        if self.alive:  # It was hit by KeyboardInterrupt.
            self.reason = self.reason or Reason.of(error or asyncio.CancelledError())
            self._close()
        if self.owned is not None:
            self.owned.unwind_elsewhere()
        if self.alarm is not None:
            self._set_alarm(None)
        self._report()
        self.task_ended(self.task)

    def task_ended(self, task: asyncio.Task[Any]) -> None:
        self.node.forget(task)
        if not self.reported or self.task in self.node.tasks:
            return
        if self.owned is not None and self.owned.tasks:
            self._become_zombie()
        else:
            self.node.zombies.pop(self, None)
            self.owned = self.queue = self.idle = None
            self._ref = weakref.ref(self.ref)
            if hasattr(self, "actor"):  # A task that was started after the end comes here again.
                del self.actor  # A Ref may outlive its actor by weeks; the actor's state should not.

    def _report(self) -> None:
        if self.reported:
            return
        self.reported = True
        self.progress = monotonic()
        reason = self.exit_reason
        self.starter.exited(self)
        if (call := self.take_call()) is not None:
            call.fail(ActorDied(self.name, reason))
        if self.owned is not None:
            self.owned.bounce(reason)
        if self.queue or self.blocked:
            self.bounce(reason)
        watchers, self.watchers = self.watchers, None
        # As on BEAM, a supervisor that is waiting moves on before any monitor's handler runs.
        for watcher in sorted(watchers, key=lambda each: not isinstance(each, Wait)) if watchers else ():
            watcher.notify(reason)

    # Watchers

    def watch(self, watcher: Watcher) -> None:
        if self.reported:
            watcher.notify(NOPROC)
        elif self.watchers is None:
            self.watchers = {watcher: None}
        else:
            self.watchers[watcher] = None

    def unwatch(self, watcher: Watcher) -> None:
        if self.watchers is not None:
            self.watchers.pop(watcher, None)

    async def wait(self, timeout: float | None = None) -> Reason:
        if not self.reported:
            wait = Wait(self, "exit")
            self.watch(wait)
            try:
                await wait.outcome(timeout)
            finally:
                self.unwatch(wait)
        return self.exit_reason

    def silenced(self) -> bool:
        """Whether the current task is this dead actor carrying on regardless. Cleaning up does not count."""
        task = asyncio.current_task(self.node.loop)
        if task is self.task:
            return self.state == CLOSED
        return self.reported and self.owned is not None and task in self.owned.tasks


async def run_continuation(actor: Actor, process: Process, handler: Handler, args: tuple[Any, ...]) -> None:
    try:
        await process.run_as(handler, args)
    except Refusal as refusal:  # There is nobody to refuse, and the actor is not ready for its messages.
        raise Stop(Reason.of(refusal)) from refusal


def _is_from_our_call(error: BaseException) -> bool:
    """Whether our attempt to call or await a handler raised it, so its traceback shows nothing of the user's."""
    codes = [frame.f_code for frame, _ in walk_tb(error.__traceback__)]
    callers = (Process._run, Process.run_as, run_continuation, Timer._fire, IdleTimer._fire)
    return bool(codes) and codes[-1] in [each.__code__ for each in callers]


async def _stop(actor: Actor, reason: Reason) -> None:
    raise Stop(reason)
