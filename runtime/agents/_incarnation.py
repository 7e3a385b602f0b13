"""One life of an agent, from a start to a crash: how it writes, begins a step, and tells what it waits for."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from actors import Actor, Ref
from runtime.agents import _steps as steps
from runtime.agents._assignment import Assignment
from runtime.agents._task import AgentTask
from runtime.errors import BeamtreeError
from runtime.events import EventType
from runtime.journal import Write
from runtime.tools import ToolContext

if TYPE_CHECKING:
    from runtime.agents._crew import Crew


@dataclass(slots=True, eq=False)
class Wait:
    status: str
    what: str
    provider: str | None = None


class Incarnation:
    def __init__(self, task: AgentTask, actor: Ref[Actor]) -> None:
        self.task = task
        self.crew = task.crew
        self.history = task.history
        self.limits = task.crew.limits
        self.services = task.crew.services
        self.waits: list[Wait] = []
        self.clock = asyncio.get_running_loop().time
        self.progressed_at = self.clock()
        self._actor = actor

    @property
    def alive(self) -> bool:
        return self._actor.alive and not self.history.outcome

    def check_alive(self) -> None:
        """A tool or a body may swallow the kill. What it returns to must then neither write nor spend."""
        if not self.alive:
            raise asyncio.CancelledError

    async def commit(self, step: steps.Step, *also: Write) -> None:
        self.check_alive()
        with self.waiting("journal", "the journal"):
            await self.task.write(step, *also)

    async def publish(self, type: EventType, **data: object) -> None:
        await self.services.bus.publish(self.task.event(type, **data))

    @contextmanager
    def waiting(self, status: str, what: str) -> Iterator[Wait]:
        self.waits.append(wait := Wait(status, what))
        try:
            yield wait
        finally:
            self.waits.remove(wait)
            self.progressed_at = self.clock()

    def check_may_step(self) -> None:
        self.check_alive()
        if self.services.drain.begun:
            raise BeamtreeError("draining", "the runtime is stopping")
        if held := self.task.suppressed():
            raise BeamtreeError(held.kind, held.message)

    @asynccontextmanager
    async def step(self) -> AsyncIterator[None]:
        """A model call, a tool call or a body, with its commit. A drain waits for it to end."""
        self.check_may_step()
        self.services.drain.enter(step := asyncio.current_task())
        try:
            if self.task.interrupted:
                await self._count_interruption()
            yield
        finally:
            self.services.drain.leave(step)

    async def _count_interruption(self) -> None:
        """Written before the step, since a step that takes the process down leaves no other trace."""
        self.task.interrupted = False
        if self.history.interruptions >= (most := self.limits.interruptions_per_step):
            raise BeamtreeError(
                "interrupted",
                f"the process or the session died {most} times during one step; "
                "if a tool takes it down, give that tool isolate='process'",
            )
        await self.commit(steps.Resumed())


@dataclass(frozen=True)
class AgentContext(ToolContext):
    """The context of the runtime's own tools, which act on the agent that calls them."""

    agent: Incarnation
    position: int

    @property
    def crew(self) -> Crew:
        return self.agent.crew

    @property
    def assignment(self) -> Assignment:
        return self.agent.task.assignment
