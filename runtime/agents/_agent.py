"""The agent actor. It works in a task of its own, so that it can be inspected, killed and restarted at any point."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Mapping

from actors import Actor
from runtime.agents._incarnation import Incarnation, Wait
from runtime.agents._loop import Loop
from runtime.agents._summary import summary_for_parent
from runtime.agents._task import AgentTask
from runtime.errors import BeamtreeError
from runtime.subsumption import SubsumptionLayer


class Agent(Actor):
    """A BeamtreeError, such as a provider's, is its task's result. Any other exception is a crash."""

    def __init__(self, task: AgentTask) -> None:
        self._task = task
        self._life = Incarnation(task, self.ref)

    async def init(self) -> None:
        if structlog := sys.modules.get("structlog"):  # else nobody logs through it, and its import is large
            structlog.contextvars.bind_contextvars(**self._task.log_fields())
        self.start_task(self._work())

    async def _work(self) -> None:
        task, life = self._task, self._life
        try:
            answer, warning = await Loop(life).answer()
            task.answered = True
            summary, writes = await summary_for_parent(life, answer) if task.awaited_by else (None, [])
            life.check_alive()
            task.finish("completed", *writes, output=answer, summary=summary, warning=warning)
        except BeamtreeError as error:
            life.check_alive()
            if error.kind in ("draining", "stopped") and life.services.drain.begun:
                life.waits.append(Wait("draining", "the runtime to stop"))  # the next start takes the task up
            else:
                task.fail(error.kind, error.message)
        except asyncio.CancelledError as error:
            if life.alive:  # not our own cancellation, but one that a body let out
                raise RuntimeError("something that the agent awaited was cancelled") from error
            raise

    def describe(self) -> Mapping[str, object]:
        task, life = self._task, self._life
        waits = list(life.waits)
        # A hung tool beside a delegation is what an operator needs to see.
        wait = next((each for each in waits if each.status != "delegating"), waits[0] if waits else None)
        children = [child for child in list(task.awaited) if not child.history.outcome]
        waits_for = sorted(str(child.key) for child in children) if wait and wait.status == "delegating" else []
        suppression = task.suppression()
        return {
            "status": "suppressed" if suppression else wait.status if wait else "working",
            "waiting_on": _some(waits_for) if waits_for else wait.what if wait else None,
            "waits_for": waits_for,
            "provider": wait.provider if wait else None,
            "idle": life.clock() - life.progressed_at,
            "run": task.crew.run,
            "task_id": task.id,
            "parent_key": str(parent.key) if (parent := task.parent) else None,
            "depth": task.assignment.depth,
            "layer": int(SubsumptionLayer.of(task.role.level)),
            "tokens": task.history.usage.tokens,
            "cost": task.history.usage.cost,
            "tags": [f"{name}={value}" for name, value in task.assignment.tags.items()],
            "todos": [todo.model_dump() for todo in task.history.todos],
            "suppression": suppression,
            "task": task.assignment.task,
        }


def _some(keys: list[str]) -> str:
    return f"subagent {keys[0]}" + (f" and {len(keys) - 1} more" if len(keys) > 1 else "")
