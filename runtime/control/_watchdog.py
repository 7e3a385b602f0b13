"""Names the code that blocks the event loop. BEAM would pre-empt it; we can only tell.

A thread pings the loop. While a ping goes unanswered, the loop is either busy, and runs one task after another, or
blocked, and stays in one. Only the second is reported. What counts is how often the thread has seen that task, not for
how long: a garbage collection or a SIGSTOP stops the thread too, and is no fault of whoever was running.
"""

from __future__ import annotations

import asyncio
import logging
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from actors.lowlevel import log
from registry import Registry
from runtime.control._frames import frames_of, nearest_to_user
from runtime.control.answers import Blockage

PING_EVERY = 0.4  # each ping wakes two threads, which is most of what an idle runtime costs
SAMPLE_EVERY = 0.2
BLOCKED_AFTER = 0.6
FROZEN_AFTER = 2.0


@dataclass(slots=True)
class _RunningTask:
    """The task that was running while a ping went unanswered. `sampled` sums the pauses between its sightings."""

    task: object
    since: float
    sampled: float = 0.0
    logged: bool = False


class Watchdog:
    """The thread that pings the loop, and what it has seen. Build it on the loop; any thread may then ask it."""

    def __init__(self, registry: Registry) -> None:
        self.lag = 0.0  # how long the last ping waited
        self._registry = registry
        self._loop = asyncio.get_running_loop()
        self._loop_thread = threading.get_ident()
        self._answered = True
        self._running = _RunningTask(None, 0.0)

    @contextmanager
    def watching(self) -> Iterator[None]:
        done = threading.Event()
        thread = threading.Thread(target=self._watch, args=(done,), name="beamtree-watchdog", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def blockage(self) -> Blockage | None:
        """What has held the loop for long enough to be named, if anything has."""
        return self._held_for(BLOCKED_AFTER)

    def frozen(self) -> Blockage | None:
        """A blockage that has gone on for too long to wait out."""
        return self._held_for(FROZEN_AFTER)

    def _held_for(self, seconds: float) -> Blockage | None:
        seen = self._running
        if self._answered or seen.sampled < seconds:
            return None
        running = self._registry.running()
        frames = frames_of(self._loop_thread)
        if not frames or self._current_task() != seen.task or not self._loop.is_running():
            return None
        file, line, function = nearest_to_user(frames)
        return {
            "seconds": round(time.monotonic() - seen.since, 1),
            "actor": str(running.key) if running else None,
            "file": file,
            "line": line,
            "function": function,
            "stack": [str(frame) for frame in frames],
        }

    def _current_task(self) -> object:
        """A weak reference, or None between tasks. A task that has ended would keep its actor and its run in memory."""
        task = asyncio.current_task(self._loop)
        return task and weakref.ref(task)

    def _watch(self, done: threading.Event) -> None:
        pause = PING_EVERY
        while not done.wait(pause):
            task = self._current_task()
            if self._answered:
                self._running, pause = _RunningTask(task, time.monotonic()), PING_EVERY
                self._ping()
            else:
                self._sample(task, pause)
                pause = SAMPLE_EVERY

    def _sample(self, task: object, pause: float) -> None:
        if task == self._running.task:
            self._running.sampled += pause
        else:
            self._running = _RunningTask(task, time.monotonic())
        if not self._running.logged and (blockage := self.blockage()):
            self._running.logged = True
            log(logging.WARNING, "loop.blocked", **blockage)

    def _ping(self) -> None:
        self._answered = False
        with suppress(RuntimeError):  # it was closed without stopping the runtime
            self._loop.call_soon_threadsafe(self._answer, time.monotonic())

    def _answer(self, asked_at: float) -> None:
        self.lag = time.monotonic() - asked_at
        self._answered = True


def describe_blockage(blockage: Blockage) -> str:
    place = f"{blockage['file']}:{blockage['line']} in {blockage['function']}"
    blocker = blockage["actor"] or "code outside any actor"
    return f"{blocker} has blocked the event loop for {blockage['seconds']:.1f} s, at {place}"
