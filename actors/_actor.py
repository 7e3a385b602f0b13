"""The class that users subclass."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from typing import Any, ClassVar, Self, TypeVar, TypeVarTuple, cast

from actors._exits import NOPROC, NORMAL, ActorDied, Reason, checked
from actors._handlers import handlers_of, outside_handler
from actors._links import add_link, remove_link, send_signal
from actors._mailbox import Handler
from actors._owned import IdleTimer, Monitor, Timer
from actors._process import CLEANUP_TIMEOUT, Process
from actors._ref import Ref
from actors._reply import Reply

R = TypeVar("R")
Ts = TypeVarTuple("Ts")


class Actor:
    """State, and `async` methods that handle one message at a time. An exception, other than a Refusal, crashes it.

    Each start makes a new instance, as `cls(*args)`, inside the actor's own task.
    """

    trap_exit: bool = False
    """If true, exit signals go to `handle_exit`, and a shutdown by the supervisor runs `terminate`."""

    max_deferred: int = 10_000
    """The most deferred replies at one time. Past it, `defer` refuses with Overloaded."""

    _handlers_: ClassVar[dict[Handler, Handler]]
    _grace_: float | None = CLEANUP_TIMEOUT  # Seconds for its tasks to end in, once they are cancelled.
    __process: Process

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._handlers_ = handlers_of(cls)

    @classmethod
    def _handler_for_(cls, handler: Handler) -> Handler:
        return cls._handlers_.get(handler) or outside_handler(cls, handler)

    @classmethod
    def _instance_for_(cls, process: Process) -> Self:
        actor = object.__new__(cls)
        actor.__process = process
        return actor

    def _closed_(self) -> None:
        """Called at the moment of death, whatever its cause, even if the constructor never ran."""

    def _state_(self) -> dict[str, object]:
        """The attributes that an inspection shows. It may be called from another thread."""
        return {name: value for name, value in attributes_of(self).items() if value is not self.__process}

    # Callbacks

    async def init(self) -> None:
        """Runs before any message; the start waits for it. Raise Ignore to decline to start."""

    async def terminate(self, reason: Reason) -> None:
        """Runs after a stop or a crash; after a supervisor's shutdown only with `trap_exit`; never after a kill.

        What must always be released belongs on `exit_stack`.
        """

    async def handle_exit(self, sender: Ref[Any] | None, reason: Reason) -> None:
        """A trapped exit signal. `sender` is None if it came from outside any actor."""

    async def handle_down(self, monitor: Monitor, reason: Reason) -> None:
        """The monitored actor, `monitor.ref`, has ended."""

    def describe(self) -> Mapping[str, object]:
        """JSON-able extras for snapshots; `status` and `waiting_on` replace the kernel's own.

        It may be called from another thread at any time after `init`, so it must only read.
        """
        return {}

    # Services

    @property
    def ref(self) -> Ref[Self]:
        return self.__process.ref

    @property
    def exit_stack(self) -> AsyncExitStack:
        """Unwound however the actor ends: after its tasks have ended, and before it is restarted."""
        owned = self.__process.ensure_owned()
        if owned.stack is None:
            owned.stack = AsyncExitStack()
        return owned.stack

    def stop(self, reason: Reason = NORMAL) -> None:
        """End once the running handler has replied, ahead of any queued message. It works from a task too."""
        self.__process.stop(checked(reason))

    def defer(self, work: Awaitable[R]) -> R:
        """`return self.defer(work())` replies with the result of `work`, and frees the mailbox meanwhile.

        Its exceptions count as the handler's. It is cancelled if the actor ends, or if every caller that waits for it
        gives up; but a task from `start_task` outlasts its callers.
        """
        self.__process.ensure_owned().defer(work)
        return cast("R", None)

    def reply_later(self, keep: Callable[[Reply[R]], object]) -> R:
        """`return self.reply_later(self.waiting.append)` hands `keep` a Reply, and leaves the caller waiting for it.

        Until it is answered or the caller gives up, it counts towards `max_deferred`. `keep` may raise a Refusal.
        """
        self.__process.ensure_owned().reply_later(keep)
        return cast("R", None)

    def caller(self) -> Ref[Any] | None:
        """The actor whose call is being handled. None for a cast, or a call from outside any actor."""
        process = self.__process
        if asyncio.current_task() is not process.task:
            raise RuntimeError("caller() belongs in a handler; pass its result to the task")
        return process.call.sender.ref if process.call and process.call.sender else None

    def continue_with(self, handler: Callable[[Self, *Ts], Awaitable[object]], /, *args: *Ts) -> None:
        """Run a handler once `init` or the running handler has replied, ahead of every message.

        Any exception in it crashes the actor, even a Refusal.
        """
        self.__process.continue_with(handler, args)

    def start_task(self, work: Awaitable[R]) -> asyncio.Task[R]:
        """Run `work` beside the handlers until the actor ends. If it raises, the actor crashes."""
        return self.__process.ensure_owned().start_task(work)

    def send_after(self, seconds: float, handler: Callable[[Self, *Ts], Awaitable[object]], /, *args: *Ts) -> Timer:
        """Send this actor a message later."""
        return Timer(self.__process.ensure_owned(), seconds, handler, args, repeat=False)

    def send_every(self, seconds: float, handler: Callable[[Self, *Ts], Awaitable[object]], /, *args: *Ts) -> Timer:
        """Send this actor a message again and again. At most one is queued at a time."""
        return Timer(self.__process.ensure_owned(), seconds, handler, args, repeat=True)

    def send_when_idle(self, seconds: float, handler: Callable[[Self, *Ts], Awaitable[object]], /, *args: *Ts) -> Timer:
        """Send this actor a message whenever it has had none for `seconds`. It replaces an earlier such timer."""
        return IdleTimer(self.__process.ensure_owned(), seconds, handler, args)

    def monitor(self, other: Ref[Any]) -> Monitor:
        """Have `handle_down` run when `other` ends; with NOPROC if it already has."""
        return Monitor(self.__process.ensure_owned(), _incarnation(other))

    def link(self, other: Ref[Any]) -> None:
        """Tie two actors together: when either ends, the other gets an exit signal.

        If `other` is dead this raises ActorDied or, with `trap_exit`, signals NOPROC.
        """
        me, peer = self.__process, _incarnation(other)._process
        if me is peer or not me.alive:
            return
        if peer.alive:
            add_link(me, peer)
            add_link(peer, me)
        elif self.trap_exit:
            send_signal(me, peer, NOPROC)
        else:
            raise ActorDied(other.name, NOPROC)

    def unlink(self, other: Ref[Any]) -> None:
        """Remove a link, whichever side made it. The link between a parent and its child stays."""
        me, peer = self.__process, _incarnation(other)._process
        if peer.parent is not me:
            remove_link(me, peer)
        if me.parent is not peer:
            remove_link(peer, me)


Actor._handlers_ = handlers_of(Actor)


def attributes_of(instance: object) -> dict[str, object]:
    state = object.__getstate__(instance)  # It covers `__slots__` too.
    parts = state if isinstance(state, tuple) else (state,)
    return {name: value for part in parts if isinstance(part, dict) for name, value in part.copy().items()}


def _incarnation(other: Ref[Any]) -> Ref[Any]:
    if not isinstance(other, Ref):
        raise TypeError(f"links and monitors take a Ref, such as registry.lookup(key), not {other!r}")
    return other
