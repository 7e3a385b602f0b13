"""The waits that interrupt an agent's work: for its suppressor, and for an operator if its program has diverged."""

from __future__ import annotations

from runtime.agents._context import AgentContext
from runtime.agents._exchanges import PROGRAM
from runtime.durable import Question, QuestionClosed
from runtime.errors import BeamtreeError

_PAUSE = "#pause"


async def wait_out_suppression(context: AgentContext) -> bool:
    """Wait for its suppressors. True once the agent is free; False once nobody at work in this run could free it."""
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


class Diverged(BeamtreeError):
    """A foreign program's request matches none that is recorded. The program is stopped until an operator decides."""

    def __init__(self, question: Question) -> None:
        super().__init__("diverged", "this request matches no recorded one; `beamtree why` shows the difference")
        self.question = question


async def wait_for_operator(context: AgentContext, question: Question) -> None:
    """Ask the question, and wait. Any wake ends the wait, since the program may have been mended."""
    id, about = question.call_id, question.about
    assert about is not None
    await context.commit_steps([*(each for each in closing_questions(context) if each.call_id != id), question])
    if asked := context.history.questions.get(id):
        with context.waiting("diverged", f"an operator: {about.message}", asked.since):
            await context.wait_until_woken(id)


def closing_questions(context: AgentContext) -> list[QuestionClosed]:
    return [QuestionClosed(call_id=each.call_id) for each in context.history.undecided(PROGRAM, "diverged")]
