"""What all supervisors do: keep children, decide on restarts, give up, and answer requests."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from actors import Actor, CallTimeout, Reason, Ref, Stop
from actors.lowlevel import KILL_GRACE, Process, Wait, process_of
from registry import Key, Registry
from registry.lowlevel import table_of
from supervisors._child import Child, ChildError
from supervisors._restarts import RestartBudget, RestartWindow
from supervisors._spec import ChildSpec

ORPHAN_GRACE = 4.0  # Seconds. Within the time that an exit stack is given.
_DOWN = ("stopped", "pending")


class TooManyRestarts(Exception):
    """Why a supervisor gave up. It is the `exception` of that supervisor's exit reason, which is `shutdown`."""


@dataclass(frozen=True, slots=True)
class ChildInfo:
    """One child, as its supervisor lists it."""

    spec: ChildSpec[Any]
    ref: Ref[Any] | None
    """None while the child is down."""
    restarting: bool


@dataclass(frozen=True, slots=True)
class ChildCounts:
    """A supervisor's children in numbers, as OTP's `count_children` gives them."""

    specs: int
    active: int
    supervisors: int
    workers: int


class BaseSupervisor(Actor):
    """A supervisor that treats each child by itself: no child's start, backoff or shutdown holds up another's."""

    trap_exit = True

    def __init__(self, intensity: RestartBudget) -> None:
        self._registry = Registry.current()
        self._me = process_of(self.ref)
        self._process: Process | None = self._me
        self._intensity = intensity
        self._window: RestartWindow | None = None
        self._children: dict[Hashable, Child] = {}

    def describe(self) -> Mapping[str, object]:
        return {"children": len(self._children)}

    async def terminate(self, reason: Reason) -> None:
        await self._stop_children()

    # What differs between supervisors

    def _admit(self, spec: ChildSpec[Any]) -> Child:
        """Make the record of a new child, or refuse."""
        raise NotImplementedError

    def _find(self, which: Hashable) -> Child | None:
        raise NotImplementedError

    def _child_stopped(self, child: Child) -> None:
        raise NotImplementedError

    async def _stop_children(self) -> None:
        raise NotImplementedError

    def _child_finished(self, child: Child) -> None:
        """A child has ended by itself, for good."""

    # Requests

    async def _start_child(self, spec: ChildSpec[Any], free_index: bool) -> Ref[Any] | None:
        if free_index and (key := spec.key) is not None:
            spec = replace(spec, key=Key(key.session, key.role, self._registry.next_index(key.session, key.role)))
        child = self._admit(spec)
        child.start()
        self._children[child.id] = child
        return await self._answer_when_started(child)

    async def _answer_when_started(self, child: Child) -> Ref[Any] | None:
        child.caller = self._hand_over(child.process)
        return None

    async def _terminate_child(self, which: Hashable) -> None:
        process = self._known(which).stop()
        if process is not None and (call := self._hand_over(process)) is not None:
            process.watch(call)

    async def _restart_child(self, which: Hashable) -> Ref[Any] | None:
        child = self._stopped(which)
        child.start()
        return await self._answer_when_started(child)

    async def _delete_child(self, which: Hashable) -> None:
        self._forget(self._stopped(which))

    def _stopped(self, which: Hashable) -> Child:
        child = self._known(which)
        if child.phase in ("pending", "restarting", "exited"):
            raise ChildError("restarting", f"{child.name} is being restarted; use terminate_child first")
        if child.phase != "stopped":
            raise ChildError("running", f"{child.name} is running; use terminate_child first")
        return child

    async def _recycle_child(self, which: Hashable) -> Ref[Any]:
        child = self._known(which)
        if child.spec.restart == "temporary":
            raise ChildError("invalid", f"{child.name} is temporary, so it is never restarted")
        if child.in_init or child.phase in ("stopping", "recycling"):
            raise ChildError("restarting", f"{child.name} is starting or stopping; try again when it has finished")
        child.set_alarm(None)
        return await self._recycle(child)

    async def _recycle(self, child: Child) -> Ref[Any]:
        # In a task that the caller cannot cancel, or the child might be left down.
        relaunch = self.start_task(self._relaunch(child, child.stop("recycling")))
        return self.defer(_outcome_of(child, relaunch))

    async def _relaunch(self, child: Child, old: Process | None) -> Wait | None:
        await wait_for_all([old])
        if child.phase != "pending":
            return None
        child.start("restarting")
        child.caller = Wait(child.process, "init")
        return child.caller

    def _hand_over(self, process: Process) -> Wait | None:
        """Leave the caller waiting for a child rather than for this supervisor, which can then get on."""
        call = self._me.take_call()
        if call is not None:
            call.target = process
        return call

    def _forget(self, child: Child) -> None:
        self._children.pop(child.id, None)
        child.forget()

    def _known(self, which: Hashable) -> Child:
        child = self._find(which)
        if child is None and isinstance(which, Key) and (down := table_of(self._registry).down.get(which)):
            child = self._child_at(down[0])
        if child is None:
            raise ChildError("not_found", f"{self.ref.name} has no child {which}")
        return child

    def _child_at(self, process: Process | None) -> Child | None:
        child = process and process.starter
        if not isinstance(child, Child) or self._children.get(child.id) is not child:
            return None
        # Until a restart succeeds, nobody has been given a newer Ref.
        return child if child.process is process or (child.up_since is None and child.restarts) else None

    async def _which_children(self) -> list[ChildInfo]:
        return [
            ChildInfo(child.spec, _living(child), child.phase in ("pending", "restarting"))
            for child in self._children.values()
        ]

    async def _count_children(self) -> ChildCounts:
        children = self._children.values()
        active = sum(_living(child) is not None and child.phase != "restarting" for child in children)
        supervisors = sum(issubclass(child.spec.cls, BaseSupervisor) for child in children)
        return ChildCounts(len(children), active, supervisors, len(children) - supervisors)

    # Restarts

    def _child_exited(self, child: Child) -> None:
        if self._me.alive:
            self._me.post(BaseSupervisor._decide, child, child.process)
        else:
            child.retire("stopped")

    async def _decide(self, child: Child, process: Process) -> None:
        if child.process is not process or child.phase != "exited":
            return  # A request, or a sibling's restart, has dealt with it meanwhile.
        now = process.node.loop.time()
        if not child.wants_restart:
            child.retire("left stopped")
            self._child_finished(child)
        elif self._window_of(child).spend(now):
            delay = _next_delay(child, now)
            child.hold("restarted", **({"delay": round(delay, 3)} if delay else {}))
            if delay:
                child.set_alarm(delay, partial(self._me.post, BaseSupervisor._end_backoff, child, process))
            await self._restart(child)
        elif child.spec.budget is not None and child.spec.exhausted != "escalate":
            self._drop(child)
            self._child_finished(child)
            await self._resume(child)
        else:
            child.retire("escalated")
            budget = child.spec.budget or self._intensity
            cause = TooManyRestarts(f"over {budget}; the last was {child.name}, {process.exit_reason}")
            cause.__cause__ = process.exit_reason.exception
            raise Stop(Reason("shutdown", exception=cause))

    def _drop(self, child: Child) -> None:
        if child.spec.exhausted == "keep":
            child.keep()
        else:
            child.retire("dropped")
            self._forget(child)

    def _window_of(self, child: Child) -> RestartWindow:
        if child.spec.budget is None:
            self._window = self._window or RestartWindow(self._intensity)
            return self._window
        child.window = child.window or RestartWindow(child.spec.budget)
        return child.window

    async def _restart(self, child: Child) -> None:
        await self._resume(child)

    async def _end_backoff(self, child: Child, process: Process) -> None:
        if child.process is process and child.phase == "pending":
            child.set_alarm(None)
            await self._resume(child)

    async def _resume(self, child: Child) -> None:
        """Start whatever was waiting on `child` and need wait no longer."""
        if child.phase == "pending" and child.alarm is None:
            child.start("restarting")

    # Stopping

    async def _let_starts_finish(self) -> None:
        """OTP never interrupts an `init`. We do, but give a quick one the moment it needs."""
        clock = self._me.node.loop.time
        deadline = clock() + KILL_GRACE
        for child in [child for child in self._children.values() if child.in_init]:
            while child.in_init and clock() < deadline:
                await asyncio.sleep(KILL_GRACE / 100)

    def _closed_(self) -> None:
        children = getattr(self, "_children", {})  # It may have been killed before its constructor ran.
        for child in [child for child in children.values() if child.phase == "stopped"]:
            self._forget(child)
        if children:
            self.exit_stack.push_async_callback(self._abandon_children)

    async def _abandon_children(self) -> None:
        """After a kill, the children go down through their links. Their keys should be free before a restart."""
        leaving = []
        for child in list(self._children.values()):
            if child.phase in ("exited", "pending"):
                child.retire("stopped")
            elif child.phase in ("stopping", "recycling"):
                child.phase = "stopping"
                child.set_alarm(None)
            if child.phase != "stopped":
                leaving.append(child.process)
        try:
            await wait_for_all(leaving, ORPHAN_GRACE)
        except CallTimeout:
            self._take_keys_from(leaving)

    def _take_keys_from(self, orphans: list[Process]) -> None:
        """Kill whoever still has a key that a successor will need. One without a key may linger, as in OTP."""
        for process in [each for orphan in orphans for each in subtree(orphan)]:
            if isinstance(process.key, Key):
                process.kill()
                table_of(self._registry).release(process.key, process)


def subtree(root: Process) -> list[Process]:
    """A process and its descendants, parents first. Those of a dead supervisor are found until they are reported."""
    tree = [root]
    for process in tree:  # It grows as we go.
        below = dict.fromkeys(linked for linked in process.links or () if linked.parent is process)
        if isinstance(actor := getattr(process, "actor", None), BaseSupervisor):
            children = getattr(actor, "_children", {}).values()
            below |= dict.fromkeys(each.process for each in children if each.phase not in _DOWN)
        tree += below
    return tree


async def wait_for_all(processes: Iterable[Process | None], timeout: float | None = None) -> None:
    for process in processes:
        if process is not None and not process.reported:
            began = process.node.loop.time()
            await process.wait(timeout)
            if timeout is not None:
                timeout -= process.node.loop.time() - began


async def _outcome_of(child: Child, relaunch: asyncio.Task[Wait | None]) -> Ref[Any]:
    start = await asyncio.shield(relaunch)
    if start is None:
        raise ChildError("not_found", f"{child.name} was terminated before it could start again")
    ref: Ref[Any] = await start.outcome()
    return ref


def _living(child: Child) -> Ref[Any] | None:
    return child.process.ref if child.phase not in _DOWN and child.process.alive else None


def _next_delay(child: Child, now: float) -> float:
    backoff = child.spec.backoff
    if backoff is None:
        return 0.0
    child.delay = backoff.after(child.delay, 0.0 if child.up_since is None else now - child.up_since)
    return child.delay * (1 - backoff.jitter * random.random())
