"""Calls and casts between the head and one worker, both ways, in order and in batches.

A Ray call costs as much CPU as a model request, and a run needs a few dozen messages. So no message is sent alone: each
end queues its messages, and `_exchange` takes all that have gathered. A batch is never sent twice. If one may
have been lost, the link is closed and the worker is replaced.
"""

from __future__ import annotations

import asyncio
import contextvars
import math
import pickle
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar, TypeVarTuple, cast

from runtime._requests import Requests
from runtime._serving import Serving

R = TypeVar("R")
Ts = TypeVarTuple("Ts")

CALL_FAILED = "cluster.call_failed"

# The fuller a batch, the longer the next one gathers, so a busy link is cheap. But a few runs soon all wait for it, and
# then there is nothing more to gather.
_PAUSE_PER_RUN = 0.0005
_PAUSE_PER_MESSAGE, _SHORTEST_PAUSE, _LONGEST_PAUSE = 0.003, 0.001, 0.025
_BACKLOGGED = 50_000
_CAST, _CALL, _CANCEL, _ANSWER = range(4)


class LinkClosed(Exception):
    """The other end is gone. What was asked of it may or may not have been done."""


class Link:
    """One end of a link. `served` has the methods that the other names, as in `link.call(ToWorker.drain, 20.0)`."""

    def __init__(self, served: object) -> None:
        self.runs = math.inf
        """How many the worker had at its last heartbeat."""
        self._served = served
        self._outbox: list[tuple[int, int, str, Any]] = []
        self._due: asyncio.Future[None] | None = None
        self._due_at = math.inf
        self._about_to_send = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._next_at = -math.inf
        self._requests = Requests[None](lambda request: self._post(_CANCEL, request.number, "", None), LinkClosed)
        self._serving = Serving[int](lambda number, reply: self._post(_ANSWER, number, "", reply), CALL_FAILED)

    @property
    def is_backlogged(self) -> bool:
        """The other end is far behind. Calls are bounded by their callers; a flood of casts must stop itself."""
        return len(self._outbox) >= _BACKLOGGED

    @property
    def due(self) -> asyncio.Future[None]:
        """Done when it is time to `take` the next batch."""
        self._due = self._due or asyncio.get_running_loop().create_future()
        return self._due

    def cast(self, handler: Callable[[Any, *Ts], None], /, *args: *Ts) -> None:
        """Nobody waits for it, so it may wait for the batch to fill."""
        self._post(_CAST, 0, handler.__name__, args)

    def cast_soon(self, handler: Callable[[Any, *Ts], None], /, *args: *Ts) -> None:
        """A cast that is sent as soon as a call would be."""
        self.cast(handler, *args)
        self._send_within(_SHORTEST_PAUSE)

    async def call(self, handler: Callable[[Any, *Ts], Awaitable[R]], /, *args: *Ts) -> R:
        """Raises the handler's BeamtreeError, or LinkClosed. Cancelling this cancels the handler."""
        with self._requests.open(None) as request:
            self._post(_CALL, request.number, handler.__name__, args)
            return cast("R", await request.wait())

    async def wait_until_due(self) -> None:
        """Until a batch is about to be sent. What the caller then asks goes in that batch."""
        self._send_within(_SHORTEST_PAUSE)
        await self._about_to_send.wait()

    def take(self) -> bytes:
        """All that has gathered, for the other end's `deliver`."""
        batch, self._outbox = self._outbox, []
        if self._timer:
            self._timer.cancel()
        self._about_to_send.set()
        self._about_to_send.clear()
        self._due_at, self._timer, self._due = math.inf, None, None
        pause = min(len(batch) * _PAUSE_PER_MESSAGE, self.runs * _PAUSE_PER_RUN, _LONGEST_PAUSE)
        self._next_at = asyncio.get_running_loop().time() + pause
        return pickle.dumps(batch, pickle.HIGHEST_PROTOCOL) if batch else b""

    def deliver(self, batch: bytes) -> list[asyncio.Task[object]]:
        """Returns the tasks that answer its calls."""
        asked = []
        for kind, number, name, body in pickle.loads(batch) if batch and not self._requests.closed else ():
            if kind == _CAST:
                getattr(self._served, name)(*body)
            elif kind == _CALL:
                asked.append(self._serving.start(number, name, partial(getattr(self._served, name), *body)))
            elif kind == _CANCEL:
                self._serving.withdraw(number)
            else:
                self._requests.answer(number, body)
        return asked

    def close(self) -> None:
        self._outbox.clear()
        self._serving.close()
        self._requests.close()

    def _post(self, kind: int, number: int, name: str, body: object) -> None:
        if not self._requests.closed:
            self._outbox.append((kind, number, name, body))
            self._send_within(_LONGEST_PAUSE if kind == _CAST else _SHORTEST_PAUSE)

    def _send_within(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        when = max(loop.time() + seconds, self._next_at)
        if when < self._due_at:
            if self._timer:
                self._timer.cancel()
            self._due_at, self._timer = when, loop.call_at(when, self._become_due, context=contextvars.Context())

    def _become_due(self) -> None:
        self._about_to_send.set()  # first, so that those who wait for it wake before the batch is taken
        if not self.due.done():
            self.due.set_result(None)
