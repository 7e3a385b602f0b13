"""Durable code from its start to its end: pass after pass, with the waits for an operator between them."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from runtime.durable._context import ProcessContext
from runtime.durable._entries import Question, QuestionClosed
from runtime.durable._questions import Undecided
from runtime.durable._replay import OutOfTime, Replay

T = TypeVar("T")


async def run_durably(
    context: ProcessContext[Any],
    scope: str,
    code: Callable[[Replay], Coroutine[Any, Any, T]],
    *,
    timeout: float | None = None,
    retried: bool = True,
) -> asyncio.Task[T]:
    """The code's task once it is done, after as many passes as operators' decisions take. Raises OutOfTime."""
    state = context.process.state
    while True:
        if question := next(state.undecided(scope, "outcome_unknown"), None):
            await _wait_for_operator(context, question)
            continue
        replay = Replay(context, scope, timeout, retried=retried)
        try:
            return await replay.run(code(replay))
        except Undecided as undecided:
            if undecided.question:
                await _wait_for_operator(context, undecided.question)


async def _wait_for_operator(context: ProcessContext[Any], question: Question) -> None:
    """Any wake ends the wait of code that diverged, since it may have been mended."""
    state, id, about = context.process.state, question.call_id, question.about
    assert about is not None
    if state.own_steps().cancelling:
        raise OutOfTime
    earlier = [each.call_id for each in state.undecided(question.scope, "diverged") if each.call_id != id]
    await context.commit_steps([*(QuestionClosed(call_id=each) for each in earlier), question])
    while (asked := state.questions.get(id)) and not state.own_steps().cancelling:
        with context.waiting(about.kind, f"an operator: {about.message:.500}", asked.since):
            await context.wait_until_woken(id)
        if about.kind == "diverged":
            break
