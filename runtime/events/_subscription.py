"""One subscriber's bounded queue."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Literal, Self

from runtime.errors import BeamtreeError
from runtime.events._event import Event, EventType

DropStrategy = Literal["drop_oldest", "drop_newest", "error", "block"]

# Some publishers cannot wait, a supervisor's callback for one. Under "block" their events get this much extra room.
_NOWAIT_HEADROOM = 1000


class Subscription:
    """The events that match a filter, in order. A `gap` event stands wherever some were lost.

    Iterate it inside `with` or `async with`, or call `close()` when done. Cancelling a wait loses no event.
    Under the "error" strategy, an overflow raises BeamtreeError("events_overflow") after the events that did fit.
    """

    def __init__(
        self,
        session: str | None,
        run: str | None,
        types: frozenset[EventType],
        max_queue: int,
        drop_strategy: DropStrategy,
        detach: Callable[[Subscription], None],
    ) -> None:
        self._session = session
        self._run = run
        self._types = types
        self._max_queue = max_queue
        self._strategy = drop_strategy
        self._detach = detach
        self._queue: deque[tuple[int, Event]] = deque()  # each with the number lost just before it
        self._lost_at_head = 0
        self._lost_at_tail = 0
        self._taken = 0
        self._blocked: deque[tuple[int, asyncio.Future[None]]] = deque()  # each goes on once `_taken` reaches it
        self._changed = asyncio.Event()
        self._on_end: Callable[[], object] | None = None
        self._is_taken_over = False
        self._ended = False
        self._overflowed = False

    def close(self) -> None:
        """Unsubscribe, and forget what is still queued."""
        self._end()
        self._queue.clear()
        self._lost_at_head = self._lost_at_tail = 0
        self._overflowed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        while (event := self._take()) is None:
            if self._overflowed:
                self._overflowed = False
                raise BeamtreeError(
                    "events_overflow",
                    f"the subscriber fell more than {self._max_queue} events behind; "
                    "read faster, raise max_queue or choose another drop_strategy",
                )
            if self._ended:
                raise StopAsyncIteration
            self._changed.clear()
            await self._changed.wait()
        return event

    def _take(self) -> Event | None:
        if not self._queue:
            lost, self._lost_at_tail = self._lost_at_tail, 0
            return self._gap(lost) if lost else None
        lost, event = self._queue[0]
        if lost := lost + self._lost_at_head:
            self._queue[0], self._lost_at_head = (0, event), 0
            return self._gap(lost)
        self._queue.popleft()
        self._taken += 1
        while self._blocked and self._blocked[0][0] <= self._taken:
            self._unblock_next()
        return event

    def _gap(self, lost: int) -> Event:
        return Event("gap", session=self._session, run=self._run, data={"lost": lost})

    def _offer(self, event: Event, can_wait: bool) -> asyncio.Future[None] | None:
        """Take in an event. Returns what its publisher must wait for, if anything."""
        if self._ended or (self._session is not None and event.session != self._session):
            return None
        if self._run is not None and event.type == "run_finished":
            if event.type in self._types:
                self._append(event)
            self._end()
        elif event.type in self._types or event.type == "gap":
            if len(self._queue) >= self._max_queue:
                return self._overflow(event, can_wait)
            self._append(event)
        return None

    def _overflow(self, event: Event, can_wait: bool) -> asyncio.Future[None] | None:
        match self._strategy:
            case "drop_oldest":
                lost, oldest = self._queue.popleft()
                self._lost_at_head += lost + _stands_for(oldest)
                self._append(event)
            case "error":
                self._overflowed = True
                self._end()
            case "block" if can_wait:
                # The event takes its place at once, so order holds even if its publisher is cancelled.
                self._append(event)
                room = asyncio.get_running_loop().create_future()
                self._blocked.append((self._taken + len(self._queue) - self._max_queue, room))
                return room
            case "block" if len(self._queue) < self._max_queue + len(self._blocked) + _NOWAIT_HEADROOM:
                self._append(event)
            case _:
                self._lost_at_tail += _stands_for(event)
        return None

    def _append(self, event: Event) -> None:
        self._queue.append((self._lost_at_tail, event))
        self._lost_at_tail = 0
        self._changed.set()

    def _end(self) -> None:
        """Take no more events. Those queued can still be read."""
        if not self._ended:
            self._ended = True
            self._detach(self)
            if self._on_end:
                self._on_end()
            self._changed.set()
            while self._blocked:
                self._unblock_next()

    def _unblock_next(self) -> None:
        _, room = self._blocked.popleft()
        if not room.done():
            room.set_result(None)


def _stands_for(event: Event) -> int:
    """A gap relayed from another bus counts for all that it lost."""
    return int(event.data.get("lost") or 1) if event.type == "gap" else 1
