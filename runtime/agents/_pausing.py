"""A suppressed agent's wait for its suppressor, who may yet release it or fail."""

from __future__ import annotations

from runtime.agents._context import AgentContext
from runtime.agents._process import AgentProcess

_PAUSE = "#pause"


async def wait_out_suppression(context: AgentContext) -> bool:
    """True once the agent is free. False once a suppression is one that nobody at work in this run could lift."""
    agent = context.process

    def woken(_: object) -> None:
        context.wake(_PAUSE)

    while agent.suppression():
        if not (suppressors := _working_suppressors(context)):
            return False
        agent.blocked_by = suppressors
        for each in suppressors:
            each.watchers[woken] = None
        try:
            with context.waiting("suppressed", f"its suppressor {suppressors[0].key}"):
                await context.wait_until_woken(_PAUSE)
        finally:
            agent.blocked_by = ()
            for each in suppressors:
                each.watchers.pop(woken, None)
    return True


def _working_suppressors(context: AgentContext) -> list[AgentProcess]:
    """Nobody, unless all of them are at work in this run, and none waits for the agent."""
    agent, suppressors = context.process, []
    for origin in agent.store.suppressions.origins(each.name for each in agent.lineage()):
        other = context.run.processes.get(origin.removeprefix(f"{context.run.id}/"))
        if other is None or other.ended or other.waits_for(agent):
            return []
        suppressors.append(other)
    return suppressors
