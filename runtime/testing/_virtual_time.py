"""Virtual time on the running event loop.

A loop with nothing to do waits in its selector for the next timer. Here the selector moves the loop's clock instead.
Libraries that do the same cannot see the runtime's threads and processes, and so time them out.
"""

from __future__ import annotations

import asyncio
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from math import ceil
from selectors import BaseSelector, SelectorKey
from typing import Any

from actors.lowlevel import virtual_clocks
from runtime.errors import UsageError

_Ready = list[tuple[SelectorKey, int]]

_TICKS = 1_000_000  # in a second. Whole ticks add up exactly


@contextmanager
def virtual_time(start: datetime | float | None = None) -> Iterator[None]:
    """Within the block, the running loop skips ahead to its next timer whenever it has nothing to do.

        with virtual_time():
            async with Runtime(roles=roles) as rt:
                await asyncio.sleep(2 * 86_400)  # takes milliseconds

    While a blocking step, a process or a server is at work, time passes at its real speed. `start` is the date that
    runtimes read, with a time zone, or Unix time; by default the present. Enter this before them.
    """
    loop = _selector_loop()
    if loop in virtual_clocks:
        raise UsageError("bad_request", "this loop is on virtual time already; use one `virtual_time()` for the test")
    if isinstance(start, datetime):
        if start.utcoffset() is None:
            raise UsageError("bad_request", f"start={start} has no time zone; give it one, such as tzinfo=UTC")
        start = start.timestamp()
    with _Clock(loop, time.time() if start is None else start).installed():
        yield


def _selector_loop() -> asyncio.SelectorEventLoop:
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        raise UsageError("bad_request", "virtual time needs a running loop; enter it in an async function") from None
    if not isinstance(loop, asyncio.SelectorEventLoop):
        raise UsageError("bad_request", f"virtual time needs asyncio's own loop, not one of {type(loop).__module__}")
    return loop


class _Clock:
    def __init__(self, loop: Any, start: float) -> None:
        self._loop = loop
        self._selector: BaseSelector = loop._selector
        self._start = start
        self._first: int = ceil(loop.time()) * _TICKS
        self._ticks: int = self._first
        self._certain = self._possible = 0  # how much real work is under way
        self._children: list[asyncio.SubprocessTransport] = []

    @property
    def working(self) -> bool:
        return bool(self._certain or (self._possible and self._is_connected()))

    def time(self) -> float:
        return self._ticks / _TICKS

    def wall(self) -> float:
        return self._start + (self._ticks - self._first) / _TICKS

    @contextmanager
    def real_work(self, *, if_connected: bool) -> Iterator[None]:
        self._count(1, if_connected)
        try:
            yield
        finally:
            self._count(-1, if_connected)

    @contextmanager
    def installed(self) -> Iterator[None]:
        loop = self._loop
        loop.time = self.time
        loop._clock_resolution = 0.5 / _TICKS  # the usual nanosecond is lost in a float after 200 days
        wrappers: list[tuple[object, str, Callable[..., object]]] = [
            (self._selector, "select", self._select),
            (loop, "run_in_executor", self._run_in_executor),
            (loop, "subprocess_exec", self._start_child),
            (loop, "subprocess_shell", self._start_child),
        ]
        for owner, name, wrapper in wrappers:
            setattr(owner, name, partial(wrapper, getattr(owner, name)))
        virtual_clocks[loop] = self
        try:
            yield
        finally:
            del virtual_clocks[loop]
            for owner, name, _ in wrappers:
                delattr(owner, name)
            ahead = self.time() - time.monotonic()
            loop.time = lambda: time.monotonic() + ahead  # timers are still set, so it must not go back

    def _count(self, change: int, if_connected: bool) -> None:
        if if_connected:
            self._possible += change
        else:
            self._certain += change

    def _select(self, select: Callable[[float | None], _Ready], timeout: float | None) -> _Ready:
        if timeout is None or timeout <= 0:
            return select(timeout)
        if self.working:
            began = time.monotonic()
            ready = select(timeout)
            self._ticks += round(min(time.monotonic() - began, timeout) * _TICKS)
        elif not (ready := select(0)):
            self._ticks += max(round(timeout * _TICKS), 1)
        return ready

    def _is_connected(self) -> bool:
        self._children = [child for child in self._children if child.get_returncode() is None]
        watched = self._selector.get_map().keys() - {self._loop._ssock.fileno()}  # less the loop's own wake-up socket
        return bool(self._children) or not all(map(_is_listening, watched))

    def _run_in_executor(self, run: Callable[..., asyncio.Future[Any]], *args: object) -> asyncio.Future[Any]:
        job = run(*args)
        self._count(1, if_connected=False)
        job.add_done_callback(lambda _: self._count(-1, if_connected=False))
        return job

    async def _start_child(self, start: Callable[..., Any], *args: object, **options: object) -> object:
        transport, protocol = await start(*args, **options)
        self._children.append(transport)
        return transport, protocol


def _is_listening(descriptor: Any) -> bool:
    try:
        with socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as copy:
            return bool(copy.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
    except OSError:  # a pipe
        return False
