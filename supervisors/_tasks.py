"""Plain coroutines as supervised children. Each runs in an actor of its own, so its failure is its own."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Final, Generic, TypeAlias, TypeVar, TypeVarTuple, Unpack, cast

from actors import NORMAL, SHUTDOWN, Actor, ActorDied, Reason, Ref, Stop
from actors.lowlevel import handler_name, process_of
from registry import Key, Via
from supervisors._dynamic import DynamicSupervisor
from supervisors._requests import start_child
from supervisors._spec import ChildOptions, ChildSpec, bad_option

T = TypeVar("T")
R = TypeVar("R")
Ts = TypeVarTuple("Ts")

TASK_TIMEOUT: Final = 60.0
RESULTS_HELD: Final = 1000  # How far an ordered map may run ahead of its slowest item.


class TaskSupervisor(DynamicSupervisor):
    """A DynamicSupervisor for `start_task`, `run_task` and `map_tasks`."""


AnyTaskSupervisor: TypeAlias = Ref[TaskSupervisor] | Via[TaskSupervisor]


@dataclass(frozen=True, slots=True)
class TaskResult(Generic[T, R]):
    """How one item of `map_tasks` went. `value` is None unless `ok`."""

    item: T
    ok: bool
    value: R | None
    reason: Reason


@dataclass(slots=True)
class _Job:
    function: Callable[..., Awaitable[Any]]
    args: tuple[Any, ...]
    timeout: float | None = None
    ref: Ref[Any] | None = None
    value: Any = None
    succeeded: bool = False
    abandoned: bool = False

    def abandon(self) -> None:
        self.abandoned = True
        if self.ref is not None:
            process_of(self.ref).kill(SHUTDOWN)  # Not through the Ref: the owner may itself have been killed.


class Task(Actor):
    def __init__(self, job: _Job) -> None:
        self._job = job

    def describe(self) -> dict[str, object]:
        return {"function": handler_name(self._job.function), "status": "running"}

    async def init(self) -> None:
        self._job.ref = self.ref
        self.start_task(self._work(self._job))

    async def _work(self, job: _Job) -> None:
        if job.abandoned:
            raise Stop(SHUTDOWN)
        try:
            async with asyncio.timeout(job.timeout):
                job.value = await job.function(*job.args)
        except asyncio.CancelledError as error:
            raise Stop(Reason.of(error) if self.ref.alive else SHUTDOWN) from error
        job.succeeded = True
        self.stop(NORMAL)


async def start_task(
    supervisor: AnyTaskSupervisor,
    function: Callable[[*Ts], Awaitable[object]],
    /,
    *args: *Ts,
    key: Key | None = None,
    **options: Unpack[ChildOptions],
) -> Ref[Actor]:
    """Run `function(*args)` in the background, as a child that is temporary unless `restart` says otherwise."""
    _check(function)
    options.setdefault("restart", "temporary")
    return await start_child(supervisor, ChildSpec(Task, key, (_Job(function, args),), **options))


async def run_task(
    supervisor: AnyTaskSupervisor,
    function: Callable[[*Ts], Awaitable[R]],
    /,
    *args: *Ts,
    timeout: float | None = TASK_TIMEOUT,
) -> R:
    """Run `function(*args)` as a child and return its result. Cancelling the wait ends the child.

    Raises ActorDied if it fails or runs out of time; `reason.exception` is the cause.
    """
    _check(function)
    results = map_tasks(supervisor, lambda _: function(*args), [None], limit=1, timeout=timeout)
    async with aclosing(results):
        result = await anext(results)
    if not result.ok:
        raise ActorDied(handler_name(function), result.reason)
    return cast("R", result.value)


async def map_tasks(
    supervisor: AnyTaskSupervisor,
    function: Callable[[T], Awaitable[R]],
    items: Iterable[T],
    /,
    *,
    limit: int = 8,
    ordered: bool = True,
    timeout: float | None = TASK_TIMEOUT,
) -> AsyncGenerator[TaskResult[T, R], None]:
    """Run `function` on each item, at most `limit` at a time, and yield a result for each, failed or not.

    Items are taken only as they are needed. Closing the generator ends the tasks that are still running.
    """
    _check(function)
    if limit < 1:
        raise bad_option("limit", "1 or more", limit)
    waiting = enumerate(items)
    running: dict[int, _Job] = {}
    ended: asyncio.Queue[tuple[int, Reason]] = asyncio.Queue()
    held: dict[int, TaskResult[T, R]] = {}
    yielded = 0
    try:
        while True:
            while len(running) < limit and len(held) < RESULTS_HELD and (entry := next(waiting, None)):
                number, item = entry
                running[number] = _Job(function, (item,), timeout)
                await start_child(supervisor, _spec_of(running[number], number, ended))
            if not running:
                return
            number, reason = await ended.get()
            job = running.pop(number)
            held[number if ordered else yielded] = TaskResult(job.args[0], job.succeeded, job.value, reason)
            while yielded in held:
                yield held.pop(yielded)
                yielded += 1
    finally:
        for job in running.values():
            job.abandon()


def _check(function: object) -> None:
    if not callable(function):
        raise TypeError(f"pass a function and its arguments, as in `work, 1` rather than `work(1)`, not {function!r}")


def _spec_of(job: _Job, number: int, ended: asyncio.Queue[tuple[int, Reason]]) -> ChildSpec[Task]:
    return ChildSpec(Task, args=(job,), restart="temporary", on_exit=lambda why, _: ended.put_nowait((number, why)))
