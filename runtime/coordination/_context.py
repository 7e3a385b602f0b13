"""The context of a run's coordinator."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Self

from runtime._attachment import Attachment
from runtime._values import Failure, FinalStatus
from runtime.agents import AgentProcess, AgentRun, Assignment, Outcome
from runtime.coordination._outcome import TeamOutcome, as_team
from runtime.durable import Children, ProcessContext

_EARLY = 0.002  # by which a loop's timer may fire before its moment
NOT_NEEDED = "its answer was no longer needed"
_WHY_STOPPED = {"timed_out": "the team's deadline passed", "cancelled": NOT_NEEDED}


class CoordinatorContext(ProcessContext[AgentProcess]):
    """The context in which a team or a plan runs: a coordinator's, or that of an `ask` in durable code."""

    run: AgentRun
    parent: AgentProcess | None = None
    attachments: tuple[Attachment, ...] | None = None  # for its agents, in the place of the parent's
    deadline_is_set = True

    def below(self, parent: AgentProcess, prefix: str) -> Self:
        """Make its agents children of the asker. Their ids must start with `prefix`."""
        self.parent, self.prefix = parent, prefix
        return self

    @property
    def agents(self) -> list[AgentProcess]:
        """Its agents, at any depth."""
        return [each for id, each in self.run.processes.items() if id.startswith(self.prefix)]

    def agent(self, assignment: Assignment) -> AgentProcess:
        self.check_alive()
        if parent := self.parent:
            above, tags = parent.assignment, {"parent": parent.name}
            place = {"parent": parent.id, "depth": above.depth + 1, "delegated": True, "for_code": True, "tags": tags}
            assignment = assignment.model_copy(update=place | {"attachments": self.attachments})
        return self.run.agent(assignment)

    async def ask(self, assignment: Assignment) -> Outcome:
        """Have an agent do the assignment, unless one has."""
        return (await self.child(self.agent(assignment))).outcome

    async def ask_alone(self, assignment: Assignment) -> TeamOutcome:
        """As `ask`, for an agent that has the whole task. Its answer is left out while it is suppressed."""
        return as_team((await self.child(self.agent(assignment))).visible_outcome())

    def extended(self, deadline: float) -> float:
        """The deadline as it stands. A default one stands still while any agent sleeps or waits for a message."""
        if self.deadline_is_set or deadline > self.now() + _EARLY:
            return deadline
        pauses: list[tuple[float, float]] = []
        for agent in self.agents:
            if (steps := agent.history.steps) is not None:
                end = agent.history.last_at if agent.ended else math.inf
                pauses += [*steps.pauses, *((each.at, end) for each in steps.open_records() if each.is_pause)]
        covered = 0.0
        for start, end in sorted(pauses):
            if start < deadline and end > covered:
                deadline, covered = deadline + end - max(start, covered), end
        return deadline

    async def next_in_time(self, working: Children[AgentProcess], deadline: float | None) -> AgentProcess | None:
        """The next to end, or None at the deadline as `extended` gives it."""
        while True:
            moment = None if deadline is None else self.extended(deadline)
            watchers = (working.interrupt,) if moment == math.inf else ()
            self.run.step_watchers += watchers
            try:
                ended = await working.next(None if watchers else moment)
            finally:
                self.run.step_watchers = tuple(each for each in self.run.step_watchers if each not in watchers)
            if ended or deadline is None or self.extended(deadline) <= self.now() + _EARLY:
                return ended

    async def stop(self, assignments: Iterable[Assignment], status: FinalStatus) -> list[Outcome]:
        """End agents, with their subagents. One that has finished keeps its outcome; one not begun never begins."""
        self.check_alive()
        agents = [self.agent(each) for each in assignments]
        for agent in agents:
            agent.stop(status, Failure(kind=status, message=_WHY_STOPPED[status]))
        with Children(self, agents) as stopping:
            await stopping.join()
        return [agent.outcome for agent in agents]

    def suppression_of(self, id: str) -> str | None:
        """Why an agent's completed answer must be left out, if it must."""
        agent = self.run.processes[id]
        held = agent.suppressed() if agent.outcome.status == "completed" else None
        return held.message if held else None

    def may_be_freed(self, id: str) -> bool:
        """Whether those who suppress an agent are still at work."""
        return bool(self.run.processes[id].working_suppressors())

    def warnings_of_tools(self) -> list[str]:
        """The warnings that each lead's latest call of a specialists' tool left."""
        return [each for id in self.run.processes for each in self.recorded(f"{id}/warnings", list[str]) or ()]

    async def end_turn(self, name: str) -> None:
        """Count the session's suppressions down, once for each name. A team that code asks is part of one turn."""
        self.check_alive()
        if not self.parent and not self.recorded(note := f"turn_ended/{name}", bool):
            await self.record(note, True, *self.run.store.end_turn(self.run.root))
