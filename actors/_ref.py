"""A Ref is the address of one incarnation of an actor, like a pid."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from threading import get_ident
from typing import TYPE_CHECKING, Final, Generic, NoReturn, TypeVar, TypeVarTuple

from actors._exits import NOPROC, NORMAL, ActorDied, Deadlock, Reason, checked
from actors._links import send_signal
from actors._mailbox import Message
from actors._states import CLOSED
from actors._threads import send_blocking
from actors._waiting import Wait, current_process, refuse_cycle, refuse_held_cycle

if TYPE_CHECKING:
    from actors._actor import Actor
    from actors._process import Process

A_co = TypeVar("A_co", bound="Actor", covariant=True)
R = TypeVar("R")
Ts = TypeVarTuple("Ts")

CALL_TIMEOUT: Final = 5.0
STOP_TIMEOUT: Final = 60.0

_HOW_TO_CAST: Final = (
    "the mailbox of {} is full, and it cannot read on until the sender does; send from self.start_task(...), "
    "which can wait for room while its actor reads, or give that mailbox a dropping overflow policy"
)


class Ref(Generic[A_co]):
    """The address of one incarnation of an actor.

    A message is a handler and its positional arguments. Every `timeout` is in seconds; None waits for ever.
    """

    __slots__ = ("__weakref__", "_process")

    def __init__(self, process: Process) -> None:
        self._process = process

    def __repr__(self) -> str:
        return f"<Ref {self.name}{'' if self.alive else ' (dead)'}>"

    @property
    def name(self) -> str:
        """The actor's key as text or, if it has none, its class and a number."""
        return self._process.name

    @property
    def alive(self) -> bool:
        return self._process.state < CLOSED

    async def call(
        self, handler: Callable[[A_co, *Ts], Awaitable[R]], /, *args: *Ts, timeout: float | None = CALL_TIMEOUT
    ) -> R:
        """Run a handler in the actor and return its reply. One deadline covers the wait for room and the reply.

        Raises the handler's Refusal, ActorDied, CallTimeout, Deadlock or (under a dropping policy) MailboxFull.
        If the caller times out or is cancelled, a message that is already queued is still handled, but a
        deferred reply is cancelled.
        """
        target = self._process
        node = target.node
        if get_ident() != node.thread:
            raise wrong_thread()
        sender = current_process()
        if sender is not None:
            if sender.state >= CLOSED and sender.silenced():
                await _die_again()
            if target.waiting is not None or target is sender:
                refuse_cycle(target)
        if target.state >= CLOSED:
            raise ActorDied(target.name, NOPROC)
        call = Wait(target, handler)
        if timeout is not None:
            node.expire_after(timeout, call)
        message = (handler, args, call)
        if not target.offer(message):
            if target.overflow == "block":
                refuse_held_cycle(target)
                target.block(call, message)
            else:
                target.shed(message)
        if sender is not None:
            call.sender = sender
            if asyncio.current_task(node.loop) is sender.task:
                sender.waiting = call
            else:  # Another task of that actor: its mailbox is not held up.
                sender.task_waits(call, asyncio.current_task(node.loop))
        try:
            await call
        except BaseException:
            target.unblock(call)
            if call.task is not None and target.state < CLOSED:
                call.task.cancel()
            raise
        finally:
            call.task = None
            if sender is not None:
                if sender.waiting is call:
                    sender.waiting = None
                elif sender.owned is not None:
                    sender.owned.waits.pop(call, None)
        reply: R = call.value
        call.value = None  # The deadline heap holds on to the call for a while.
        return reply

    async def cast(
        self, handler: Callable[[A_co, *Ts], Awaitable[object]], /, *args: *Ts, timeout: float | None = CALL_TIMEOUT
    ) -> None:
        """Queue a message, waiting for room. A cast to a dead actor becomes a dead letter, not an error.

        A cast that could never get room, such as one to oneself, uses the mailbox's reserve. Raises CallTimeout or,
        once that is full too, Deadlock; then nothing was sent.
        """
        target = self._process
        queue, sender = target.queue, current_process()
        if sender is not None and sender.state >= CLOSED and sender.silenced():
            await _die_again()
        message = (handler, args, None)
        if queue and len(queue) < target.limit and target.state < CLOSED:
            queue.append(message)
        elif not (_can_reach(target) and target.offer(message)):
            await self._cast_slowly(message, timeout)

    async def _cast_slowly(self, message: Message, timeout: float | None) -> None:
        target = self._process
        if not target.alive or target.overflow != "block":
            deliver(target, message)
            await asyncio.sleep(0)  # Or a producer in a tight loop would never let anybody else run.
            return
        try:
            refuse_cycle(target)
        except Deadlock as deadlock:
            if target.use_reserve(message):
                return
            raise Deadlock(deadlock.cycle, _HOW_TO_CAST.format(target.name)) from None
        refuse_held_cycle(target)
        room = Wait(target, "room in its mailbox")
        target.block(room, message)
        try:
            await room.outcome(timeout)
        finally:
            target.unblock(room)

    def cast_nowait(self, handler: Callable[[A_co, *Ts], Awaitable[object]], /, *args: *Ts) -> None:
        """Like `cast`, but raises MailboxFull where that would wait."""
        target = self._process
        if not deliver(target, (handler, args, None)) and target.overflow == "block" and _can_reach(target):
            raise target.full()

    def call_blocking(
        self, handler: Callable[[A_co, *Ts], Awaitable[R]], /, *args: *Ts, timeout: float | None = CALL_TIMEOUT
    ) -> R:
        """`call` for another thread, such as a blocking tool's. On the actors' own thread it raises RuntimeError."""
        return send_blocking(self._process.node, self.name, lambda: self.call(handler, *args, timeout=timeout), timeout)

    def cast_blocking(
        self, handler: Callable[[A_co, *Ts], Awaitable[object]], /, *args: *Ts, timeout: float | None = CALL_TIMEOUT
    ) -> None:
        """`cast` for another thread."""
        send_blocking(self._process.node, self.name, lambda: self.cast(handler, *args, timeout=timeout), timeout)

    def exit(self, reason: Reason) -> None:
        """Send an exit signal. It ends an actor that does not trap exits, unless the reason is NORMAL."""
        if _can_reach(self._process):
            send_signal(self._process, current_process(), checked(reason))

    def kill(self) -> None:
        """End the actor at once, without `terminate`. Its exit stack is still unwound."""
        if _can_reach(self._process):
            self._process.kill()
        else:
            self._process.end_grace()

    async def stop(self, reason: Reason = NORMAL, *, timeout: float | None = STOP_TIMEOUT) -> Reason:
        """Have the actor handle what is queued, run `terminate` and end. A permanent child is then restarted.

        Returns the reason that it ended with, or NOPROC if it was already dead. Raises CallTimeout or Deadlock.
        """
        target = self._process
        refuse_cycle(target)
        if not _can_reach(target):
            await target.wait(timeout)
            return NOPROC
        target.request_stop(checked(reason))
        return await target.wait(timeout)

    async def wait(self, *, timeout: float | None = None) -> Reason:
        """Wait until the actor has ended and cleaned up, and return why it ended."""
        if self._process.alive:
            refuse_cycle(self._process)
        return await self._process.wait(timeout)


def deliver(target: Process, message: Message) -> bool:
    """Queue a cast without waiting, under the target's overflow policy. Returns whether it got in."""
    if not _can_reach(target):
        target.node.dead_letter(target.name, message[0], "the sender is dead" if target.alive else "not running")
        return False
    return target.offer(message) or (target.overflow != "block" and target.shed(message))


def _can_reach(target: Process) -> bool:
    if get_ident() != target.node.thread:
        raise wrong_thread()
    sender = current_process()
    return target.state < CLOSED and (sender is None or sender.state < CLOSED or not sender.silenced())


async def _die_again() -> NoReturn:
    await asyncio.sleep(0)  # A zombie that retries in a loop must not freeze everybody else.
    raise asyncio.CancelledError("a killed actor cannot send")


def wrong_thread() -> RuntimeError:
    return RuntimeError(
        "an actor can be reached only from its event loop's thread; from another, use call_blocking or a portal"
    )
