"""Reaching an event loop from another thread. Blocking sends, portals and the control API are all built on this."""

from __future__ import annotations

import asyncio
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import copy_context
from math import inf
from time import monotonic
from typing import Generic, TypeVar

from actors._exits import NOPROC, ActorDied, CallTimeout
from actors._node import Node

R = TypeVar("R")

_POLL_SECONDS = 0.25  # A loop that is frozen or closed wakes nobody.


class LoopInbox:
    """Callbacks for a loop, from any thread. The loop is woken once for all that have gathered."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._callbacks: deque[Callable[[], object]] = deque()
        self._woken = False

    def post(self, callback: Callable[[], object]) -> None:
        self._callbacks.append(callback)
        if not self._woken:
            self._woken = True
            with suppress(RuntimeError):  # The loop is closed, and with it whatever this would have done.
                self.loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._woken = False
        for _ in range(len(self._callbacks)):
            self.loop.call_soon(self._callbacks.popleft())


class CrossThreadCall(Generic[R]):
    """A task on another thread's loop, with the caller's context variables. `on_end` gets it there, once it is done."""

    def __init__(
        self,
        inbox: LoopInbox,
        work: Callable[[], Awaitable[R]],
        on_end: Callable[[asyncio.Task[R]], object] | None = None,
    ) -> None:
        self.task: asyncio.Task[R] | None = None
        self._inbox = inbox
        self._on_end = on_end
        self._claim = threading.Lock()  # Whoever gets it first decides whether the work begins at all.
        context = copy_context()
        inbox.post(lambda: context.run(self._begin, work))

    @property
    def ended(self) -> bool:
        return self.task is not None and self.task.done()

    def cancel(self) -> bool:
        """From any thread. Returns True if the work had not begun, and so never will."""
        if self._claim.acquire(blocking=False):
            return True
        if not self.ended:
            self._inbox.post(lambda: self.task and self.task.cancel())
        return False

    def _begin(self, work: Callable[[], Awaitable[R]]) -> None:
        self.task = self._inbox.loop.create_task(_unless_claimed(self._claim, work))
        if self._on_end is not None:
            self.task.add_done_callback(self._on_end)


async def _unless_claimed(claim: threading.Lock, work: Callable[[], Awaitable[R]]) -> R:
    if not claim.acquire(blocking=False):
        raise asyncio.CancelledError
    return await work()


def send_blocking(node: Node, name: str, send: Callable[[], Awaitable[R]], timeout: float | None) -> R:
    """Run `send` on the node's loop, as the actor whose context this thread has, if any."""
    if node.thread is None or node.loop.is_closed():
        raise ActorDied(name, NOPROC)
    if threading.get_ident() == node.thread:
        raise RuntimeError("this would block the actors' own event loop; here, await `call` or `cast`")
    loop, done = node.loop, threading.Event()
    deadline = inf if timeout is None else monotonic() + timeout + _POLL_SECONDS
    call = CrossThreadCall(LoopInbox(loop), send, lambda _: done.set())
    try:
        while not done.wait(_POLL_SECONDS) and not loop.is_closed():
            if monotonic() > deadline:
                raise CallTimeout(f"timed out waiting for {name}, whose event loop is blocked")
        if call.task is None or not call.task.done() or call.task.cancelled():
            raise ActorDied(name, NOPROC)
        return call.task.result()
    finally:
        call.cancel()
