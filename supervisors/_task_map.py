"""One function over many items, each as a supervised task."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Iterable, Iterator
from typing import Any, Final, Generic, TypeVar

from actors import Reason
from actors.lowlevel import Wait, current, process_of
from supervisors._requests import start_child
from supervisors._spec import ChildSpec, bad_option
from supervisors._tasks import (
    TASK_TIMEOUT,
    TIMEOUT_GRACE,
    AnyTaskSupervisor,
    Job,
    Task,
    TaskResult,
    check_function,
    end_with_owner,
)

T = TypeVar("T")
R = TypeVar("R")

RESULTS_HELD: Final = 1000  # How far an ordered map may run ahead of its slowest item.


class _Items(Generic[T]):
    """The input. An async one is read by a task of its own, so that results do not wait for a slow item."""

    def __init__(self, items: Iterable[T] | AsyncIterable[T], changed: asyncio.Event) -> None:
        self.ended = False
        self._changed = changed
        self._wanted = asyncio.Event()
        self._next: tuple[T] | None = None
        self._source: Iterator[T] | asyncio.Task[None]
        if isinstance(items, AsyncIterable):
            self._source = asyncio.create_task(self._read(items))
            self._source.add_done_callback(lambda _: changed.set())
        else:
            self._source = iter(items)

    def take(self) -> tuple[T] | None:
        """The next item, if there is one now. Raises what the input raised."""
        if not isinstance(self._source, asyncio.Task):
            for item in self._source:
                return (item,)
            self.ended = True
        elif self._next is not None:
            found, self._next = self._next, None
            return found
        elif self._source.done():
            self.ended = True
            self._source.result()
        else:
            self._wanted.set()
        return None

    async def _read(self, items: AsyncIterable[T]) -> None:
        await self._wanted.wait()
        async for item in items:
            self._next = (item,)
            self._wanted.clear()
            self._changed.set()
            await self._wanted.wait()

    def cancel(self) -> None:
        if isinstance(self._source, asyncio.Task):
            self._source.cancel()

    async def wait_released(self) -> None:
        """Until the reader has left an async generator, its owner cannot close it."""
        if isinstance(self._source, asyncio.Task) and not self._source.done():
            await asyncio.wait([self._source], timeout=TIMEOUT_GRACE)


class _Map(Generic[T]):
    """The state of one `map_tasks`: the items to come, the jobs that run, and those that have ended."""

    def __init__(self, items: Iterable[T] | AsyncIterable[T]) -> None:
        self.changed = asyncio.Event()
        self.items = _Items(items, self.changed)
        self.running: dict[int, Job] = {}
        self.ended: list[tuple[int, Reason]] = []

    def spec_of(self, number: int, job: Job) -> ChildSpec[Any]:
        def on_exit(reason: Reason, restarting: bool) -> None:
            self.ended.append((number, reason))
            self.changed.set()

        self.running[number] = job
        return ChildSpec(Task, args=(job,), restart="temporary", on_exit=on_exit)

    async def wait_changed(self) -> None:
        """Meanwhile, the reader's snapshot says that it waits for the oldest task."""
        reader, oldest = current.get(), next(iter(self.running.values()), None)
        if reader is None or oldest is None or oldest.ref is None:
            await self.changed.wait()
            return
        wait = Wait(process_of(oldest.ref), "exit")
        reader.task_waits(wait, asyncio.current_task())
        try:
            await self.changed.wait()
        finally:
            if reader.owned is not None:
                reader.owned.waits.pop(wait, None)

    def cancel(self) -> None:
        self.items.cancel()
        for job in self.running.values():
            job.cancel()


async def map_tasks(
    supervisor: AnyTaskSupervisor,
    function: Callable[[T], Awaitable[R]],
    items: Iterable[T] | AsyncIterable[T],
    /,
    *,
    limit: int = 8,
    ordered: bool = True,
    timeout: float | None = TASK_TIMEOUT,
) -> AsyncGenerator[TaskResult[T, R], None]:
    """Run `function` on each item, at most `limit` at a time, and yield a result for each, failed or not.

    Items are taken only as they are needed. The tasks that are still running end when the generator is closed, or
    when the actor that began to read it ends.
    """
    check_function(function)
    if limit < 1:
        raise bad_option("limit", "1 or more", limit)
    state = _Map(items)
    release = end_with_owner(state)
    held: dict[int, TaskResult[T, R]] = {}
    started = yielded = 0
    try:
        while True:
            state.changed.clear()
            while len(state.running) < limit and len(held) < RESULTS_HELD and (args := state.items.take()):
                await start_child(supervisor, state.spec_of(started, Job(function, args, timeout)))
                started += 1
            if state.items.ended and not state.running:
                return
            if not state.ended:
                await state.wait_changed()
                continue
            number, reason = state.ended.pop(0)
            job = state.running.pop(number)
            held[number if ordered else yielded] = TaskResult(job.args[0], job.succeeded, job.value, reason)
            while yielded in held:
                yield held.pop(yielded)
                yielded += 1
    finally:
        release()
        state.cancel()
        await state.items.wait_released()
