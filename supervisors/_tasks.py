"""Plain coroutines as supervised children. Each runs in an actor of its own, so its failure is its own."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Final, Generic, TypeAlias, TypeVar, TypeVarTuple, Unpack, cast

from actors import NORMAL, SHUTDOWN, Actor, ActorDied, CallTimeout, Reason, Ref, Stop
from actors.lowlevel import CALL_TIMEOUT, KILL_GRACE, Alarm, Cancellable, current, handler_name, process_of
from registry import Key, Via
from supervisors._child import Child
from supervisors._dynamic import DynamicSupervisor
from supervisors._requests import start_child
from supervisors._spec import ChildOptions, ChildSpec, Shutdown

T = TypeVar("T")
R = TypeVar("R")
Ts = TypeVarTuple("Ts")

TASK_TIMEOUT: Final = 60.0
TIMEOUT_GRACE: Final = 1.0  # Seconds for a task to give way once its time is up.


class TaskSupervisor(DynamicSupervisor):
    """A DynamicSupervisor for `start_task`, `async_task`, `run_task` and `map_tasks`."""


AnyTaskSupervisor: TypeAlias = Ref[TaskSupervisor] | Via[TaskSupervisor]


@dataclass(frozen=True, slots=True)
class TaskResult(Generic[T, R]):
    """How a task went. `value` is None unless `ok`; `item` is None unless it is from `map_tasks`."""

    item: T
    ok: bool
    value: R | None
    reason: Reason


@dataclass(slots=True, eq=False)
class Job:
    """A task's function and its outcome, shared by the actor that runs it and the handle that waits for it."""

    function: Callable[..., Awaitable[Any]]
    args: tuple[Any, ...]
    timeout: float | None = None
    ref: Ref[Any] | None = None
    value: Any = None
    succeeded: bool = False
    abandoned: bool = False

    def cancel(self) -> None:
        self.abandoned = True
        if self.ref is not None:
            process_of(self.ref).kill(SHUTDOWN)  # Not through the Ref: the owner may itself have been killed.


class Task(Actor):
    """The actor that runs one Job."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def describe(self) -> dict[str, object]:
        return {"function": handler_name(self._job.function), "status": "running"}

    async def init(self) -> None:
        self._job.ref = self.ref
        if isinstance(child := process_of(self.ref).starter, Child):
            shutdown = child.spec.shutdown
            self._grace_ = None if shutdown == "infinity" else KILL_GRACE if shutdown == "brutal_kill" else shutdown
        work: Any = self._work(self._job)
        work.__qualname__ = handler_name(self._job.function)  # What stacks and crash reports call it.
        self.start_task(work)

    async def _work(self, job: Job) -> None:
        if job.abandoned:
            raise Stop(SHUTDOWN)
        node = process_of(self.ref).node
        alarm = None if job.timeout is None else Alarm(node, job.timeout + TIMEOUT_GRACE, self._overdue)
        try:
            async with asyncio.timeout(job.timeout) as limit:
                value = await job.function(*job.args)
        except asyncio.CancelledError as error:
            raise Stop(Reason.of(error) if self.ref.alive else SHUTDOWN) from error
        finally:
            if alarm is not None:
                alarm.cancel()
        if not self.ref.alive:
            return
        if limit.expired():
            raise self._late()
        job.value, job.succeeded = value, True
        self.stop(NORMAL)

    def _overdue(self) -> None:
        process = process_of(self.ref)
        if process.alive:
            self._grace_, process.handler = KILL_GRACE, self._job.function
            process.kill(Reason.of(self._late()))

    def _late(self) -> TimeoutError:
        return TimeoutError(f"it ran on past its timeout of {self._job.timeout:g} s")


class TaskHandle(Generic[R]):
    """A running task, and then its result."""

    __slots__ = ("_job", "ref")

    def __init__(self, job: Job, ref: Ref[Actor]) -> None:
        self._job = job
        self.ref = ref

    async def result(self, *, timeout: float | None = CALL_TIMEOUT) -> R:
        """What it returned. Raises ActorDied if it failed; or CallTimeout, and then it runs on."""
        reason = await self.ref.wait(timeout=timeout)
        if not self._job.succeeded:
            raise ActorDied(handler_name(self._job.function), reason)
        return cast("R", self._job.value)

    async def poll(self, *, timeout: float | None = 0) -> TaskResult[None, R] | None:
        """How it went, or None if it is still running after `timeout` seconds."""
        with suppress(CallTimeout):
            return await self._outcome(timeout)
        return None

    async def shutdown(self) -> TaskResult[None, R]:
        """Cancel it, and give it its `shutdown` time to end. The result is `ok` if it had already returned."""
        self._job.cancel()
        return await self._outcome(None)

    async def _outcome(self, timeout: float | None) -> TaskResult[None, R]:
        reason = await self.ref.wait(timeout=timeout)
        return TaskResult(None, self._job.succeeded, self._job.value, reason)


def task_spec(
    function: Callable[[*Ts], Awaitable[object]], /, *args: *Ts, key: Key | None = None, **options: Unpack[ChildOptions]
) -> ChildSpec[Actor]:
    """`function(*args)` as a child of any supervisor. It is temporary unless `restart` says otherwise."""
    check_function(function)
    options.setdefault("restart", "temporary")
    return ChildSpec(Task, key, (Job(function, args),), **options)


async def start_task(
    supervisor: AnyTaskSupervisor,
    function: Callable[[*Ts], Awaitable[object]],
    /,
    *args: *Ts,
    key: Key | None = None,
    **options: Unpack[ChildOptions],
) -> Ref[Actor]:
    """Run `function(*args)` in the background, as a child that is temporary unless `restart` says otherwise."""
    return await start_child(supervisor, task_spec(function, *args, key=key, **options))


async def async_task(
    supervisor: AnyTaskSupervisor,
    function: Callable[[*Ts], Awaitable[R]],
    /,
    *args: *Ts,
    key: Key | None = None,
    timeout: float | None = None,
    shutdown: Shutdown = 5.0,
) -> TaskHandle[R]:
    """Start `function(*args)` as a child, and return its handle. It ends with the actor that starts it, if any."""
    check_function(function)
    job = Job(function, args, timeout)
    release = end_with_owner(job)
    try:
        spec = ChildSpec(Task, key, (job,), restart="temporary", shutdown=shutdown, on_exit=lambda *_: release())
        return TaskHandle(job, await start_child(supervisor, spec))
    except BaseException:
        release()
        job.cancel()
        raise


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
    check_function(function)
    job = Job(function, args, timeout)
    try:
        ref = await start_child(supervisor, ChildSpec(Task, args=(job,), restart="temporary"))
        return await TaskHandle[R](job, ref).result(timeout=None)
    finally:
        job.cancel()


def end_with_owner(work: Cancellable) -> Callable[[], None]:
    """Have `work` cancelled when the current actor ends. Returns the function that undoes this."""
    owner = current.get()
    if owner is None or not owner.alive:  # What a dead actor's exit stack starts is left to run.
        return lambda: None
    pending = owner.ensure_owned().pending
    pending[work] = None
    return lambda: pending.pop(work, None)


def check_function(function: object) -> None:
    if not callable(function):
        raise TypeError(f"pass a function and its arguments, as in `work, 1` rather than `work(1)`, not {function!r}")
