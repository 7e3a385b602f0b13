"""A session's working agents: it gives each task a key and a supervised actor, and takes both back at its end."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from actors import ActorDied, Reason, Ref, StartFailed
from registry import Key
from runtime.agents import _steps as steps
from runtime.agents._agent import Agent
from runtime.agents._services import Services
from runtime.agents._store import SessionStore
from runtime.agents._task import AgentTask
from supervisors import Backoff, ChildSpec, DynamicSupervisor, RestartBudget, start_child, terminate_child

_BACKOFF = Backoff(initial=0.05, maximum=5.0)
# A count in a window misses a slow crash loop, so the real bound is on crashes since the last committed step.
# This one only keeps an agent's crashes from counting against its siblings.
_BUDGET = RestartBudget(max_restarts=1000, max_seconds=1.0)

StartTask = Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]


class Roster:
    """Valid for one incarnation of the agents' supervisor."""

    def __init__(
        self, services: Services, store: SessionStore, supervisor: Ref[DynamicSupervisor], start_task: StartTask
    ) -> None:
        self.services = services
        self.store = store
        self.supervisor = supervisor
        self._start_task = start_task
        self._taken: set[Key] = set()
        self._lowest_free: defaultdict[str, int] = defaultdict(int)
        self._keepers: set[asyncio.Task[None]] = set()

    def take_key(self, role: str, wanted: int | None) -> Key:
        """Reserved at once, since suppression and the journal need it before the actor exists."""
        key = None if wanted is None else Key(self.store.name, role, wanted)
        while key is None or key in self._taken or key in self.services.registry:
            key = Key(self.store.name, role, self._lowest_free[role])
            self._lowest_free[role] += 1
        self._taken.add(key)
        return key

    def staff(self, task: AgentTask) -> None:
        if not task.staffed and not task.closed.is_set:
            task.staffed = True
            keeper = self._start_task(self._keep(task))
            self._keepers.add(keeper)
            keeper.add_done_callback(self._keepers.discard)

    def disband(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()

    async def _keep(self, task: AgentTask) -> None:
        bus, parent = self.services.bus, task.parent
        await bus.publish(
            task.event(
                "agent_started",
                role=task.key.role,
                parent=task.assignment.parent,
                parent_key=str(parent.key) if parent else None,
                task=task.assignment.task,
                call_id=task.assignment.tags.get("call"),
                resumed=task.interrupted,
            )
        )
        if not task.ended.is_set:
            try:
                await self._supervise(task)
            except (ActorDied, StartFailed):
                if self.supervisor.alive:
                    raise
                return  # its successor gets a new roster, which takes the task up again
        assert task.final_commit is not None
        assert task.history.outcome is not None
        await task.final_commit
        self._taken.remove(task.key)
        self._lowest_free[task.key.role] = min(self._lowest_free[task.key.role], task.key.index)
        data = task.history.outcome.model_dump(include={"role", "status", "error", "usage", "output"})
        task.closed.set()  # first, since a subscriber that blocks us may itself be waiting for this
        await bus.publish(task.event("agent_finished", **data))

    async def _supervise(self, task: AgentTask) -> None:
        role, on_exit = task.role, partial(_exited, task)
        spec = ChildSpec(
            Agent, task.key, (task,), start_timeout=None, backoff=_BACKOFF, budget=_BUDGET, on_exit=on_exit
        )
        await start_child(self.supervisor, spec)
        try:
            async with asyncio.timeout(role.timeout and task.started_at + role.timeout - time.time()):
                await task.ended.wait()
        except TimeoutError:
            task.fail("timed_out", f"no answer within {role.timeout:g} s; raise the timeout of {task.key.role}")
        await terminate_child(self.supervisor, task.key)


def _exited(task: AgentTask, reason: Reason, restarting: bool) -> None:
    if task.history.outcome or not restarting or reason.clean:
        return
    task.write(steps.Crashed(reason=str(reason)[:1000].encode(errors="replace").decode()))
    history = task.history
    again = history.crashes <= task.crew.limits.crashes_per_step
    task.crew.services.bus.publish_nowait(task.event("agent_crashed", reason=history.last_crash, restarting=again))
    if not again:
        task.fail("crashed", f"{task.name} crashed {history.crashes} times in one step, last with {history.last_crash}")
