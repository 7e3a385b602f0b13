"""The context of a run's coordinator."""

from __future__ import annotations

from collections.abc import Iterable

from runtime._values import Failure, FinalStatus
from runtime.agents import AgentProcess, AgentRun, Assignment, Outcome
from runtime.durable import Children, Context

_WHY_STOPPED = {"timed_out": "the team's deadline passed", "cancelled": "its answer was no longer needed"}


class CoordinatorContext(Context[AgentProcess]):
    run: AgentRun

    async def ask(self, assignment: Assignment) -> Outcome:
        """Have an agent do it, unless one has."""
        self.check_alive()
        return (await self.child(self.run.agent(assignment))).outcome

    async def stop(self, assignments: Iterable[Assignment], status: FinalStatus) -> list[Outcome]:
        """End agents, with their subagents. One that has finished keeps its outcome; one not begun never begins."""
        self.check_alive()
        agents = [self.run.agent(each) for each in assignments]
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
        """Those that each lead's latest call of a specialists' tool left."""
        return [each for id in self.run.processes for each in self.recorded(f"{id}/warnings", list[str]) or ()]

    async def end_turn(self, name: str) -> None:
        """Count the session's suppressions down, once for each name."""
        self.check_alive()
        if not self.recorded(step := f"turn_ended/{name}", bool):
            await self.record(step, True, *self.run.store.end_turn(self.run.id))
