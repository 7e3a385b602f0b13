"""The actor of an agent."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from runtime._attachment import Attachment
from runtime._values import Failure
from runtime.agents._checks import check_message, letter_of
from runtime.agents._context import AgentContext
from runtime.agents._loop import answer
from runtime.agents._run import AgentRun
from runtime.agents._summaries import summary_for_parent
from runtime.durable import ProgramActor


class Agent(ProgramActor):
    """The actor at an agent's key. It exits with `Reason("shutdown", status)`, or with "parked" as it leaves memory."""

    context_class = AgentContext
    _run: AgentRun

    async def tell(self, text: str, id: str | None = None, attachments: Sequence[Attachment] = ()) -> None:
        """Give it a message, which it reads before its next step. The reply comes once that is in the journal.

        One `id` is delivered once. Refuses with UsageError: "not_working" once the agent can read no more.
        """
        check_message(text, id, self._run.limits.task_chars, may_be_empty=bool(attachments))
        await self.deliver(letter_of(text, None, attachments, self._run.limits, id, waits=True))

    async def main(self, context: AgentContext) -> None:
        agent, timeout = context.process, context.process.role.timeout
        if structlog := sys.modules.get("structlog"):  # else nobody logs through it, and its import is large
            where = {"key": str(agent.key), "parent": agent.parent and str(agent.parent.key)}
            structlog.contextvars.bind_contextvars(run=context.run.id, depth=agent.assignment.depth, **where)

        def time_out() -> None:
            if agent.blocked_by and (held := agent.suppressed()):  # it spent the time waiting, not working
                return agent.stop("suppressed", held)
            why = f"no answer within {timeout:g} s; raise the timeout of {agent.key.role}"
            return agent.stop("timed_out", Failure(kind="timed_out", message=why))

        with context.deadline(None if timeout is None else context.history.began_at + timeout, time_out):
            if not agent.announced:
                await context.services.bus.publish(agent.announce())
            output, warning = await answer(context)
            agent.answered = True
            is_read_by_model = agent.awaited_by and not agent.assignment.for_code
            summary, writes = await summary_for_parent(context, output) if is_read_by_model else (None, [])
            context.check_alive()
            agent.conclude("completed", *writes, output=output, summary=summary, warning=warning)
