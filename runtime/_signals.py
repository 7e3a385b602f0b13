"""Things to wait for. Every run has several, and an asyncio.Event, with its deque, takes ten times the memory."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")


class Condition:
    """Wakes the tasks that are waiting now. Unlike `asyncio.Condition`, it has no lock."""

    __slots__ = ("_waiters",)

    def __init__(self) -> None:
        self._waiters: dict[asyncio.Future[None], None] | None = None

    def notify(self) -> None:
        waiters, self._waiters = self._waiters, None
        for waiter in waiters or ():
            if not waiter.done():
                waiter.set_result(None)

    async def wait_at_most(self, seconds: float | None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.wait()

    async def wait(self) -> None:
        if (waiters := self._waiters) is None:
            waiters = self._waiters = {}
        waiters[waiter := asyncio.get_running_loop().create_future()] = None
        try:
            await waiter
        finally:
            del waiters[waiter]


class Latch(Condition):
    """A one-shot event, smaller than `asyncio.Event`."""

    __slots__ = ("is_set",)

    def __init__(self) -> None:
        self._waiters = None
        self.is_set = False

    def set(self) -> None:
        self.is_set = True
        self.notify()

    async def wait(self) -> None:
        if not self.is_set:
            await super().wait()


def unawaited(asked: Awaitable[T]) -> asyncio.Future[T]:
    """For a request to the journal that nobody need wait for. It fails, unlogged, if the runtime stops first."""
    future = asyncio.ensure_future(asked)
    future.add_done_callback(lambda done: done.cancelled() or done.exception())
    return future
