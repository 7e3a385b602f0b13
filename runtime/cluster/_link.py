"""Calls and casts between the head and one worker, both ways, in order and in batches.

A Ray call costs as much CPU as a model request, and a run needs a few dozen messages. So nothing crosses alone: each
end queues its messages, and whoever carries them takes all that have gathered. A batch is never sent twice. If one may
have been lost, the link is closed and the worker is replaced.
"""

from __future__ import annotations

import asyncio
import contextvars
import itertools
import logging
import math
import pickle
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, TypeVarTuple, cast

from actors.lowlevel import log
from runtime.errors import BeamtreeError, UsageError

R = TypeVar("R")
Ts = TypeVarTuple("Ts")

# The fuller a batch, the longer the next one gathers, so a busy link is cheap. But a few runs soon all wait for it, and
# then there is nothing more to gather.
_PAUSE_PER_RUN = 0.0005
_PAUSE_PER_MESSAGE, _SHORTEST_PAUSE, _LONGEST_PAUSE = 0.003, 0.001, 0.025
_CROWDED = 50_000
_CAST, _CALL, _CANCEL, _ANSWER = range(4)


class LinkClosed(Exception):
    """The other end is gone. What was asked of it may or may not have been done."""


class Link:
    """One end. `served` has the methods that the other end names, as in `link.call(Worker.drain, 20.0)`."""

    def __init__(self, served: object) -> None:
        self.runs = math.inf
        """How many the worker had at its last heartbeat."""
        self._served = served
        self._outbox: list[tuple[int, int, str, Any]] = []
        self._due: asyncio.Future[None] | None = None
        self._due_at = math.inf
        self._last_call = asyncio.Event()
        self._alarm: asyncio.TimerHandle | None = None
        self._next_at = -math.inf
        self._numbers = itertools.count()
        self._asked: dict[int, asyncio.Future[Any]] = {}
        self._serving: dict[int, asyncio.Task[None]] = {}
        self._closed = False

    @property
    def crowded(self) -> bool:
        """The other end is far behind. Calls are bounded by their callers; a flood of casts must stop itself."""
        return len(self._outbox) >= _CROWDED

    @property
    def due(self) -> asyncio.Future[None]:
        """Done when it is time to `take` the next batch."""
        self._due = self._due or asyncio.get_running_loop().create_future()
        return self._due

    def cast(self, handler: Callable[[Any, *Ts], None], /, *args: *Ts) -> None:
        """Nobody waits for it, so it waits for company."""
        self._post(_CAST, 0, handler.__name__, args)

    def cast_soon(self, handler: Callable[[Any, *Ts], None], /, *args: *Ts) -> None:
        """It leaves as soon as a call would."""
        self.cast(handler, *args)
        self._leave_in(_SHORTEST_PAUSE)

    async def call(self, handler: Callable[[Any, *Ts], Awaitable[R]], /, *args: *Ts) -> R:
        """Raises the handler's BeamtreeError, or LinkClosed. Cancelling this cancels the handler."""
        if self._closed:
            raise LinkClosed
        number = next(self._numbers)
        answer = self._asked[number] = asyncio.get_running_loop().create_future()
        self._post(_CALL, number, handler.__name__, args)
        try:
            return cast("R", unwrap(await answer))
        finally:
            if self._asked.pop(number, None):
                self._post(_CANCEL, number, "", None)

    async def wait_last_call(self) -> None:
        """For a caller that gathers a batch of its own: what it asks on waking goes with the one that is leaving."""
        self._leave_in(_SHORTEST_PAUSE)
        await self._last_call.wait()

    def take(self) -> bytes:
        """All that has gathered, for the other end's `deliver`."""
        batch, self._outbox = self._outbox, []
        if self._alarm:
            self._alarm.cancel()
        self._last_call.set()
        self._last_call.clear()
        self._due_at, self._alarm, self._due = math.inf, None, None
        pause = min(len(batch) * _PAUSE_PER_MESSAGE, self.runs * _PAUSE_PER_RUN, _LONGEST_PAUSE)
        self._next_at = asyncio.get_running_loop().time() + pause
        return pickle.dumps(batch, pickle.HIGHEST_PROTOCOL) if batch else b""

    def deliver(self, batch: bytes) -> list[asyncio.Task[None]]:
        """Returns the tasks that answer its calls."""
        if self._closed or not batch:
            return []
        loop, asked = asyncio.get_running_loop(), []
        for kind, number, name, body in pickle.loads(batch):
            if kind == _CAST:
                getattr(self._served, name)(*body)
            elif kind == _CALL:
                # In a context of its own, so that it does not act as whichever actor carried the batch.
                self._serving[number] = loop.create_task(self._serve(number, name, body), context=contextvars.Context())
                asked.append(self._serving[number])
            elif kind == _CANCEL:
                if task := self._serving.pop(number, None):
                    task.cancel()
            elif (answer := self._asked.pop(number, None)) and not answer.done():
                answer.set_result(body)
        return asked

    def close(self) -> None:
        self._closed = True
        self._outbox.clear()
        for task in self._serving.values():
            task.cancel()
        for answer in self._asked.values():
            if not answer.done():
                answer.set_result(LinkClosed())
        self._serving.clear()

    async def _serve(self, number: int, name: str, args: tuple[object, ...]) -> None:
        answer = await wrap(getattr(self._served, name)(*args))
        self._serving.pop(number, None)
        self._post(_ANSWER, number, "", answer)

    def _post(self, kind: int, number: int, name: str, body: object) -> None:
        if not self._closed:
            self._outbox.append((kind, number, name, body))
            self._leave_in(_LONGEST_PAUSE if kind == _CAST else _SHORTEST_PAUSE)

    def _leave_in(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        when = max(loop.time() + seconds, self._next_at)
        if when < self._due_at:
            if self._alarm:
                self._alarm.cancel()
            self._due_at, self._alarm = when, loop.call_at(when, self._ring, context=contextvars.Context())

    def _ring(self) -> None:
        self._last_call.set()  # first, so that those who wait for it wake before the carrier
        if not self.due.done():
            self.due.set_result(None)


async def wrap(work: Awaitable[R]) -> R | BeamtreeError:
    """Its result, or its failure in a form that is sure to cross, and that Ray does not log."""
    try:
        return await work
    except BeamtreeError as error:
        return (UsageError if isinstance(error, UsageError) else BeamtreeError)(error.kind, error.message)
    except Exception as error:
        log(logging.ERROR, "cluster.call_failed", exc_info=error)
        return BeamtreeError("internal", f"{type(error).__name__}: {error}; see the daemon's log")


def unwrap(answer: R | Exception) -> R:
    if isinstance(answer, Exception):
        raise answer
    return answer
