"""Looking at an actor without asking it. All of this only reads, and works from any thread."""

from __future__ import annotations

import asyncio
import sys
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from time import monotonic
from types import FrameType
from typing import Any

from actors.lowlevel import RUNNING, STARTING, STOPPING, Node, Process, current, handler_name
from registry._key import Key

_TASKS_SHOWN = 20
UNNAMED = "_unnamed"


@dataclass(frozen=True, slots=True)
class Snapshot:
    """One actor at one moment. Taken from another thread, its fields may be a message apart."""

    key: Key
    parent: Key | None
    cls: type
    status: str
    """starting, idle, running, waiting, stopping, restarting, dropped or zombie; or whatever `describe` says."""
    mailbox: int
    capacity: int
    blocked_senders: int
    dropped: int
    tasks: int
    restarts: int
    last_exit: str | None
    waiting_on: str | None
    waits_for: Key | None
    """The actor that this one's handler is blocked on, or else the first whose end one of its tasks waits for."""
    handler: str | None
    since_progress: float
    """Seconds since it last began a message, or one of its tasks ended."""
    extras: Mapping[str, object]
    deferred: int = 0
    """Replies that are owed, through `defer` or `reply_later`."""
    deferred_for: float | None = None
    """Seconds since the oldest of them was deferred."""
    calls: tuple[Key, ...] = ()
    """The actors that its tasks wait for, longest wait first. Tasks that it is not held up by are left out."""


def key_of(process: Process | None) -> Key | None:
    return process.key if process is not None and isinstance(process.key, Key) else None


def label_of(process: Process) -> Key:
    """An actor's key or, for one without, a stand-in to list it under."""
    return key_of(process) or Key(UNNAMED, process.cls.__name__, process.number)


def take_snapshot(key: Key, process: Process, status: str | None = None, *, unnamed: bool = False) -> Snapshot:
    wait, handler, owned = process.waiting, process.handler, process.owned
    extras = _describe(process) if process.state == RUNNING else {}
    own_status, own_wait = extras.pop("status", None), extras.pop("waiting_on", None) or wait
    oldest = next(iter(owned.deferred.copy().values()), None) if owned and process.alive else None
    if oldest and handler is None and not own_status:
        own_status, own_wait = "waiting", own_wait or f"the deferred reply of {handler_name(oldest[0])}"
    awaited = wait.target if wait else next(iter(process.awaited()), None)
    name = label_of if unnamed or key.session == UNNAMED else key_of
    return Snapshot(
        key=key,
        parent=name(process.parent) if process.parent else None,
        cls=process.cls,
        status=status or str(own_status or _status(process)),
        mailbox=max(process.size, inbox) if isinstance(inbox := extras.get("pykka_inbox"), int) else process.size,
        capacity=process.capacity,
        blocked_senders=len(process.blocked or ()),
        dropped=process.dropped,
        tasks=len(owned.tasks) if owned else 0,
        restarts=process.starter.restarts,
        last_exit=process.starter.last_exit,
        waiting_on=str(own_wait) if own_wait else None,
        waits_for=label_of(awaited) if awaited else None,
        handler=handler_name(handler) if handler and (process.alive or status) else None,
        since_progress=max(0.0, monotonic() - process.progress),
        extras=extras,
        deferred=len(owned.deferred) if owned and oldest else 0,
        deferred_for=max(0.0, monotonic() - oldest[1]) if oldest else None,
        calls=_calls_of(process),
    )


def _calls_of(process: Process) -> tuple[Key, ...]:
    owned = process.owned
    if owned is None or not owned.waits:
        return ()
    causes = set(_holding_up(process))
    # A task that the actor does not own, such as one of a `gather`, is taken to be awaited.
    waits = [wait for wait, task in owned.waits.copy().items() if task in causes or task not in owned.tasks]
    return tuple(dict.fromkeys(label_of(wait.target) for wait in waits if not wait.finished))


def _holding_up(process: Process) -> list[asyncio.Task[Any]]:
    """The task that its handler awaits; with no handler, its deferred work; and with neither, all its tasks."""
    owned = process.owned
    if owned is None:
        return []
    tasks = owned.tasks.copy()
    if process.handler is not None and not process.task.done():
        awaited = getattr(process.task, "_fut_waiter", None)
        return [awaited] if awaited in tasks else []
    deferred = [each for each in list(owned.deferred) if isinstance(each, asyncio.Task)]
    shared = [each for each in list(owned.sharers or ()) if isinstance(each, asyncio.Task) and each in tasks]
    return [*shared, *deferred] if owned.deferred else list(tasks)


def unnamed_processes(node: Node) -> Iterator[Process]:
    """Those without a key that have yet to be reported dead."""
    for task, process in node.tasks.copy().items():
        if process.key is None and task is process.task and not process.reported:
            yield process


def _status(process: Process) -> str:
    if process.reported:
        return "restarting"
    if process.state == STARTING:
        return "starting"
    if process.state >= STOPPING:
        return "stopping"
    if process.waiting is not None:
        return "waiting"
    return "idle" if process.handler is None else "running"


def _describe(process: Process) -> dict[str, object]:
    try:
        return dict(process.actor.describe())
    except Exception as error:  # It is the user's code, and may be racing with the loop.
        return {"describe_error": repr(error)}


def running_process(node: Node) -> Process | None:
    task = None if node.thread is None else asyncio.current_task(node.loop)
    if task is None:
        return None
    process = node.tasks.get(task)
    if process is None and sys.version_info >= (3, 12):
        process = task.get_context().get(current)
    return process


def stack_of(process: Process, only_cause: bool) -> list[str]:
    owned = process.owned
    lines = _task_stack(process.node, process.task)
    tasks = _holding_up(process) if only_cause else list(owned.tasks) if owned else []
    for task in tasks[: 1 if only_cause and owned and owned.deferred else _TASKS_SHOWN]:
        lines += [f"task {task.get_name()}:", *(f"  {line}" for line in _task_stack(process.node, task))]
    return lines


def _task_stack(node: Node, task: asyncio.Task[Any]) -> list[str]:
    frames = list(_awaited_frames(task.get_coro()))
    if frames and node.thread is not None and asyncio.current_task(node.loop) is task:
        # A task that is running awaits nothing: its frames are on its thread's stack.
        live = [frame for frame, _ in traceback.walk_stack(sys._current_frames().get(node.thread))][::-1]
        frames = live[live.index(frames[0]) :] if frames[0] in live else frames
    return [f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_qualname}" for frame in frames]


def _awaited_frames(awaitable: object) -> Iterator[FrameType]:
    while frame := getattr(awaitable, "cr_frame", None) or getattr(awaitable, "gi_frame", None):
        yield frame
        awaitable = getattr(awaitable, "cr_await", None) or getattr(awaitable, "gi_yieldfrom", None)
