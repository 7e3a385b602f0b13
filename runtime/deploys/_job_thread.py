"""A thread with an event loop, for code that may never return."""

from __future__ import annotations

import asyncio
import ctypes
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from actors.lowlevel import mute_this_thread
from runtime.control import frames_of, users_line

T = TypeVar("T")


class Hung(Exception):
    """A job passed its deadline, and its thread is of no further use. `line` is where the user's code was."""

    def __init__(self, line: str | None) -> None:
        self.line = line


class JobThread:
    """A daemon thread that runs each job on a new event loop. It logs nothing, since nothing on it is real."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Coroutine[Any, Any, Any], Future[Any]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="beamtree-check", daemon=True)
        self._thread.start()

    async def run(self, job: Coroutine[Any, Any, T], seconds: float) -> T:
        """Raises Hung."""
        outcome: Future[T] = Future()
        outcome.set_running_or_notify_cancel()
        self._jobs.put((job, outcome))
        waiting = asyncio.wrap_future(outcome)
        try:
            await asyncio.wait([waiting], timeout=seconds)
            if waiting.done():
                return waiting.result()
            raise Hung(users_line([str(each) for each in frames_of(self._thread.ident or 0)]))
        finally:
            if waiting.cancel():
                self._abandon()

    def close(self) -> None:
        self._jobs.put(None)

    def _abandon(self) -> None:
        """Code that spins would slow every later run. Code that blocks is left to it."""
        self.close()
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(self._thread.ident or 0), ctypes.py_object(SystemExit)
        )

    def _work(self) -> None:
        mute_this_thread()
        with suppress(SystemExit):
            while queued := self._jobs.get():
                job, outcome = queued
                try:
                    outcome.set_result(asyncio.run(job))
                except BaseException as error:
                    outcome.set_exception(error if isinstance(error, Exception) else Exited(repr(error)))


class Exited(Exception):
    """The user's code raised SystemExit, or the like."""
