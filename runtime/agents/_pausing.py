"""A suppressed agent's wait for its suppressor, who may yet release it or fail."""

from __future__ import annotations

from runtime.agents._context import AgentContext

_PAUSE = "#pause"


async def wait_out_suppression(context: AgentContext) -> bool:
    """True once the agent is free. False once a suppression is one that nobody at work in this run could lift."""
    agent = context.process

    def woken(_: object) -> None:
        context.wake(_PAUSE)

    while agent.suppression():
        if not (suppressors := agent.working_suppressors()):
            return False
        agent.blocked_by = suppressors
        context.services.slots.review()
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
