"""Waiting: a light future that is woken through the node's run queue, and the graph of who waits for whom."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Generator
from contextvars import Context, ContextVar
from typing import TYPE_CHECKING, Any, Protocol

from actors._exits import CallTimeout, Deadlock, Reason
from actors._node import handler_name

if TYPE_CHECKING:
    from actors._process import Process

current: ContextVar[Process | None] = ContextVar("actor", default=None)
current_process = current.get  # Where `current` is imported, `current.get()` makes a bound method each time.


class Cancellable(Protocol):
    """What owes a deferred reply, and is cancelled if the caller gives up."""

    def cancel(self) -> object: ...


class Wait:
    """One task's wait for an actor, and so an edge of the wait-for graph. `what` is a handler, or words for people.

    It is a future, with just the methods that `asyncio.Task` asks of one. An idle actor waits on one too: CPython
    specializes each method for one class, and a second class on the path of a call makes it 8% slower.
    """

    __slots__ = (
        "_asyncio_future_blocking", "_loop", "context", "error", "finished", "resume", "sender", "target", "task",
        "value", "what",
    )  # fmt: skip

    context: Context
    value: Any

    def __init__(self, target: Process, what: object) -> None:
        self._loop = target.node.loop
        self.target = target
        self.what = what
        self.finished = False
        self.error: BaseException | None = None
        self.resume: Callable[[object], object] | None = None
        self.sender: Process | None = None
        self.task: Cancellable | None = None  # What owes the reply, once it is deferred.

    def __str__(self) -> str:
        return f"{self.target.name} ({self.what if isinstance(self.what, str) else handler_name(self.what)})"

    def resolve(self, value: object = None) -> None:
        """The first outcome wins; a late one is dropped."""
        if not self.finished:
            self.finished = True
            self.value = value
            if self.resume is not None:
                node = self.target.node
                node.ready.append(self)
                if not node.draining:
                    node.start_draining()

    def fail(self, error: BaseException) -> None:
        if not self.finished:
            self.error = error
            self.resolve()

    def expire(self) -> None:
        self.fail(CallTimeout(f"timed out waiting for {self}, which is {self.target.activity()}"))

    def notify(self, reason: Reason) -> None:
        self.resolve(reason)

    async def outcome(self, timeout: float | None = None) -> Any:
        """Wait, and meanwhile show as what the current actor is waiting on."""
        if timeout is not None:
            self.target.node.expire_after(timeout, self)
        waiter = current.get()
        if waiter is not None:
            if (task := asyncio.current_task(self._loop)) is waiter.task:
                waiter.waiting = self
            else:
                waiter.task_waits(self, task)
        try:
            await self
        finally:
            if waiter is not None:
                if waiter.waiting is self:
                    waiter.waiting = None
                elif waiter.owned is not None:
                    waiter.owned.waits.pop(self, None)
        return self.value

    # What a task asks of a future

    def __await__(self) -> Generator[Any, None, None]:
        """Gives nothing; read `value` afterwards. That spares every waiting task a generator."""
        if self.finished:
            self.result()
            return iter(())  # type: ignore[return-value]
        self._asyncio_future_blocking = True
        return iter((self,))  # type: ignore[return-value]

    def add_done_callback(self, resume: Callable[[object], object], /, *, context: Context) -> None:
        self.resume = resume
        self.context = context

    def result(self) -> None:
        if self.error is not None:
            try:
                raise self.error
            finally:
                self.error = None

    def cancel(self, msg: object = None) -> bool:
        if self.finished:
            return False
        self.fail(asyncio.CancelledError() if msg is None else asyncio.CancelledError(msg))
        return True


class NextTurn(Wait):
    """A wait that puts the task at the back of the run queue."""

    __slots__ = ()

    def add_done_callback(self, resume: Callable[[object], object], /, *, context: Context) -> None:
        super().add_done_callback(resume, context=context)
        self.resolve()


def refuse_cycle(target: Process) -> None:
    """Raise Deadlock if `target` cannot read its mailbox until the current task has moved on.

    An actor's own task waits for one thing at a time, so the graph is a set of chains, and this walks one.
    """
    task = asyncio.current_task(target.node.loop)
    chain: dict[Process, None] = {}
    while target not in chain:
        if target.task is task:
            raise _deadlock(target, chain)
        chain[target] = None
        wait = target.waiting
        if wait is None or wait.finished:
            return
        if wait.task is task:
            raise _deadlock(wait.target, chain)
        if wait.task is not None:
            return
        target = wait.target


def refuse_held_cycle(target: Process) -> None:
    """Raise Deadlock if `target` holds its slots, and has a task that waits for the current actor to end."""
    if not target.held or (me := current.get()) is None:
        return
    paths, seen = [[target]], {target}
    for path in paths:  # It grows as we go.
        if path[-1] is me:
            remedy = f"the mailbox of {target.name} stays full until the sender has finished; raise its capacity"
            raise Deadlock(tuple(process.name for process in (me, *path)), remedy)
        onward = [each for each in path[-1].awaited() if each not in seen]
        seen.update(onward)
        paths += ([*path, each] for each in onward)


def _deadlock(me: Process, chain: dict[Process, None]) -> Deadlock:
    return Deadlock(tuple(process.name for process in (me, *chain, me)))
