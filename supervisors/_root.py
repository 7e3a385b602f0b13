"""The top of a tree, which has no supervisor above it."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from actors import SHUTDOWN, Actor, ActorDied, Ref
from actors.lowlevel import STARTING, Process, current, send_signal
from registry import Registry
from registry.lowlevel import node_of
from supervisors._base import BaseSupervisor, subtree
from supervisors._child import Child
from supervisors._spec import ChildSpec, not_a_spec

A = TypeVar("A", bound=Actor)


class _Unsupervised:
    """Stands where a supervisor would, and never restarts. An actor that is the parent gets the exit signal."""

    def __init__(self, registry: Registry, parent: Process | None) -> None:
        self._registry = registry
        self._process = parent

    def child(self, spec: ChildSpec[Any]) -> Child:
        if not isinstance(spec, ChildSpec):
            raise not_a_spec(spec)
        return Child(self, spec)

    def _child_exited(self, child: Child) -> None:
        child.retire("not supervised")
        if self._process is not None:
            send_signal(self._process, child.process, child.process.exit_reason)

    def _child_stopped(self, child: Child) -> None:
        self._forget(child)

    def _forget(self, child: Child) -> None:
        child.forget()


async def _start(child: Child) -> Ref[Any]:
    child.start()
    return await child.wait_started()


async def start_link(spec: ChildSpec[A]) -> Ref[A]:
    """From inside an actor, start another that is linked to it and has it as its parent. Nothing restarts it.

    Raises StartFailed, or ChildError: already_started or ignored.
    """
    return await _start(_Unsupervised(Registry.current(), current.get()).child(spec))


@asynccontextmanager
async def supervise(spec: ChildSpec[A], registry: Registry | None = None) -> AsyncIterator[Ref[A]]:
    """Run a tree for the length of an `async with` block, and shut it down in order at the end.

    Entering raises StartFailed. If the root crashes or gives up, `await root.wait()` returns at once, and leaving
    the block raises ActorDied. Cancelling the shutdown kills what is left.
    """
    registry = Registry() if registry is None else registry
    node_of(registry).attach()
    root = _Unsupervised(registry, None).child(spec)
    try:
        yield await _start(root)
    finally:
        died_unasked = root.phase == "stopped"
        await _shut_down(root)
    reason = root.process.exit_reason
    if died_unasked and (reason.exception is not None or not reason.clean):
        raise ActorDied(root.name, reason)


async def _shut_down(root: Child) -> None:
    process = root.stop()
    if process is None:
        return
    if process.state == STARTING:  # Whoever entered the block has given up, so no supervisor goes on starting.
        for each in subtree(process):
            if each is process or (each.state == STARTING and issubclass(each.cls, BaseSupervisor)):
                each.interrupt(SHUTDOWN)
    try:
        await process.wait()
    except asyncio.CancelledError:
        _kill_tree(process)
        raise


def _kill_tree(root: Process) -> None:
    for process in subtree(root):
        process.kill()
