"""The wait of a foreign program whose conversation cannot be matched. The program is not running meanwhile."""

from __future__ import annotations

from runtime.agents._context import AgentContext
from runtime.agents._exchanges import PROGRAM
from runtime.durable import Question, QuestionClosed
from runtime.errors import BeamtreeError


class Diverged(BeamtreeError):
    def __init__(self, question: Question) -> None:
        super().__init__("diverged", "this request matches no recorded one; `beamtree why` shows the difference")
        self.question = question


async def wait_for_operator(context: AgentContext, question: Question) -> None:
    """Any wake ends the wait, since the program may have been mended."""
    id, about = question.call_id, question.about
    assert about is not None
    await context.commit_steps([*(each for each in closing_questions(context) if each.call_id != id), question])
    if asked := context.history.questions.get(id):
        with context.waiting("diverged", f"an operator: {about.message}", asked.since):
            await context.wait_until_woken(id)


def closing_questions(context: AgentContext) -> list[QuestionClosed]:
    return [QuestionClosed(call_id=each.call_id) for each in context.history.undecided(PROGRAM, "diverged")]
