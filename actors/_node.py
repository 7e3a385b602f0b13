"""What the actors of one tree share: a run queue, one timer for all deadlines, and the dead letters."""

from __future__ import annotations

import asyncio
import heapq
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable
from contextvars import Context
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import TYPE_CHECKING, Any, Protocol

from actors._virtual import virtual_clocks

if TYPE_CHECKING:
    from actors._process import Process, Tracer
    from actors._waiting import Wait

WAKEUPS_PER_TURN = 128
SECONDS_PER_TURN = 0.005
DEAD_LETTERS_KEPT = 1000
_SMALLEST_SWEEP = 64


@dataclass(frozen=True, slots=True)
class DeadLetter:
    """A cast that was not handled. Its arguments are not kept: they may be large or secret."""

    to: str
    handler: str
    why: str
    at: float


class Expiring(Protocol):
    """Something with a deadline, such as a call or an alarm."""

    finished: bool

    def expire(self) -> None: ...


class Alarm:
    """Runs `action` at a deadline, unless cancelled first."""

    __slots__ = ("_action", "finished")

    def __init__(self, node: Node, seconds: float, action: Callable[[], object]) -> None:
        self.finished = False
        self._action: Callable[[], object] | None = action
        node.expire_after(seconds, self)

    def cancel(self) -> None:
        self.finished = True
        self._action = None

    def expire(self) -> None:
        action = self._action
        self.cancel()
        if action is not None:
            action()


class Node:
    """The home of a set of actors, on one event loop."""

    loop: asyncio.AbstractEventLoop

    def __init__(self, registry: object = None) -> None:
        self.registry = registry
        self.thread: int | None = None
        self.context = Context()  # For the node's own callbacks, which belong to no actor.
        self.tasks: dict[asyncio.Task[Any], Process] = {}
        self.on_actor_done = self._actor_done  # Bound once, rather than once for each actor.
        self.zombies: dict[Process, None] = {}
        self.restarts = 0  # By all its supervisors.
        self.dead_letters: deque[DeadLetter] = deque(maxlen=DEAD_LETTERS_KEPT)
        self.exits: deque[Process] | None = None  # Those that have yet to reach their links.
        self.ready: deque[Wait] = deque()
        self.draining = False
        self._drain_again = False
        self.turn_ends = inf
        self.turn_is_over = False  # Set by the first actor to see that, so the run queue need not read the clock.
        self.tracers: dict[Process, list[Tracer]] = {}
        self.meter: Callable[..., object] | None = None  # Runs each wake-up while CPU is being measured.
        self.crash_listeners: list[Callable[[Process, str], object]] = []
        self._deadlines: list[tuple[float, int, Expiring]] = []
        self._order = itertools.count()
        self._sweep_at = _SMALLEST_SWEEP
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = inf
        self._newest: Expiring | None = None  # The item that was given last, while it is not in the heap.
        self._newest_due = inf

    def attach(self) -> None:
        """Adopt the running loop. A node moves to another only while it has no actors."""
        loop = asyncio.get_running_loop()
        if self.thread is not None and loop is self.loop:
            return
        if len(self.tasks) and not self.loop.is_closed():
            raise RuntimeError("these actors run on another event loop; give each loop its own Registry")
        self.loop, self.thread = loop, threading.get_ident()
        self._success = loop.create_future()
        self._success.set_result(None)
        # On a loop with a clock of its own, such as a test's, the order of events must not depend on real time.
        own_clock = isinstance(loop, asyncio.BaseEventLoop) and abs(loop.time() - time.monotonic()) > 1
        self._turn_seconds = inf if own_clock or loop in virtual_clocks else SECONDS_PER_TURN
        self.ready.clear()
        self._deadlines.clear()
        self.draining, self._newest, self._timer, self._timer_due = False, None, None, inf

    def _actor_done(self, task: asyncio.Task[None]) -> None:
        self.tasks[task].ended(None if task.cancelled() else task.exception())

    def forget(self, task: asyncio.Task[Any]) -> None:
        del self.tasks[task]
        if not self.tasks:
            self._sweep()
            self._rearm()

    def dead_letter(self, to: str, handler: object, why: str) -> None:
        self.dead_letters.append(DeadLetter(to, handler_name(handler), why, time.time()))

    def start_draining(self) -> None:
        """Resume the tasks whose waiters are `ready`. Many share one turn of the loop, which makes calls cheap."""
        self.draining = True
        self.loop.call_soon(self._drain, context=self.context)

    def drain_next_turn(self) -> None:
        """Have the run queue follow a new task's first step, so that its starter resumes in the same turn."""
        if self.draining:
            self._drain_again = True
        else:
            self.start_draining()

    def _drain(self) -> None:
        ready = self.ready
        allowance = len(ready) + WAKEUPS_PER_TURN
        self.turn_ends, self.turn_is_over = time.monotonic() + self._turn_seconds, False
        try:
            while ready and allowance and not self.turn_is_over:
                allowance -= 1
                waiter = ready.popleft()
                resume, waiter.resume = waiter.resume, None
                assert resume is not None
                if self.meter is not None:
                    resume = partial(self.meter, resume)
                # A task reads its outcome from what it is handed, and reads a real future fastest.
                waiter.context.run(resume, self._success if waiter.error is None else waiter)
        finally:
            if ready or self._drain_again:
                self._drain_again = False
                self.loop.call_soon(self._drain, context=self.context)
            else:
                self.draining = False

    def expire_after(self, seconds: float, item: Expiring) -> None:
        """Call `item.expire()` in `seconds`, unless it has finished. Finished items are swept out in batches."""
        due = self.loop.time() + seconds
        if due != due:  # NaN has no place in the order, and would hold up every other deadline.
            raise ValueError("a timeout must be a number of seconds or None, not nan")
        # Most calls are answered before the next is made, so their deadlines need never enter the heap.
        if self._newest is not None and not self._newest.finished:
            self._push_newest()
        self._newest, self._newest_due = item, due
        if due < self._timer_due:
            self._rearm()

    def _push_newest(self) -> None:
        item, self._newest = self._newest, None
        if item is not None and not item.finished:
            if len(self._deadlines) >= self._sweep_at:
                self._sweep()
            heapq.heappush(self._deadlines, (self._newest_due, next(self._order), item))

    def _sweep(self) -> None:
        self._deadlines = [entry for entry in self._deadlines if not entry[2].finished]
        heapq.heapify(self._deadlines)
        self._sweep_at = max(_SMALLEST_SWEEP, 2 * len(self._deadlines))

    def _rearm(self) -> None:
        self._push_newest()
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._timer_due = None, self._deadlines[0][0] if self._deadlines else inf
        if self._timer_due < inf:
            self._timer = self.loop.call_at(self._timer_due, self._expire, context=self.context)

    def _expire(self) -> None:
        now = max(self.loop.time(), self._timer_due)  # A loop may fire a timer slightly early.
        self._push_newest()
        try:
            while self._deadlines and (self._deadlines[0][0] <= now or self._deadlines[0][2].finished):
                item = heapq.heappop(self._deadlines)[2]
                if not item.finished:
                    item.expire()
        finally:
            self._rearm()


def handler_name(handler: object) -> str:
    while isinstance(handler, partial):
        handler = handler.func
    return getattr(handler, "__qualname__", None) or type(handler).__name__
