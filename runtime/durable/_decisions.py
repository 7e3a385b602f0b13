"""An operator's decision on a step whose outcome is unknown, or that the code no longer asks for."""

from __future__ import annotations

import asyncio
import json
from typing import Any, Literal, get_args

from runtime._settings import suggest
from runtime.durable._entries import Question
from runtime.durable._run import Run
from runtime.durable._steps import Entry, Reconciled, StepChanged, name_in
from runtime.errors import UsageError
from runtime.journal import Write

Action = Literal["result", "retry", "reuse"]


def check_action(action: Action, value: object) -> None:
    if action not in get_args(Action):
        raise UsageError("bad_request", f"there is no action {action!r}; {suggest(str(action), get_args(Action))}")
    if action != "result" and value is not None:
        raise UsageError("bad_request", f'"{action}" takes no value; to supply one, choose "result"')


def decide(run: Run[Any], action: Action, value: str, id: str | None, *also: Write) -> asyncio.Future[None] | None:
    """Commit a decision. Returns None if the run waits for no such one. Raises UsageError.

    `value` is JSON, and `id` says which step is meant, if there are several.
    """
    open = [x.id for each in run.open for x in each.state.waiting_for() if x.kind != "question"]
    if not open:
        return None
    if (chosen := open[0] if id is None and len(open) == 1 else id) not in open:
        raise UsageError("which_call", f"name one of the steps that run {run.id} waits on: {', '.join(open[:10])}")
    process = run.questions[chosen or ""]
    question = process.state.questions[chosen].question
    entries = _entries(question, action, value, run.environment.clock.now(), process.state.length)
    if question.steps and question.about.kind == "outcome_unknown":  # the code may now reach its cleanup late, or never
        entries.append(Reconciled(scope=question.scope, waived=question.steps))
    committed = run.commit(*map(process.write, entries), *run.close_question(chosen or ""), *also)
    if process.activity:
        process.activity.wake()
    return committed


def _entries(question: Question, action: Action, value: str, at: float, position: int) -> list[Entry]:
    """A decision's entries. None forgets a record that diverged, so code that asks for it later does not act again."""
    about, scope, name = question.about, question.scope or "", question.name
    assert about is not None
    is_about_result = about.kind == "outcome_unknown" or (name is None and about.result_schema is not None)
    replaced = question.steps if name in (None, name_in(about.id)) else ()
    if action == "retry":
        again = StepChanged(scope=scope, id=about.id, status="cleared", at=at)
        return [again if is_about_result else Reconciled(scope=scope, name=name, waived=replaced, allowed=True)]
    if action == "reuse" and name:
        return [Reconciled(scope=scope, name=name, reused=question.steps)]
    if action == "result" and (is_about_result or (name and question.takes_result)):
        _check_fit(value, about.result_schema or {}, call := about.instead or about.call or "")
        id = about.id if is_about_result else f"{name}-supplied-{position}"
        supplied = StepChanged(scope=scope, id=id, status="ended", at=at, type="idempotent", call=call, value=value)
        if name is None:
            return [supplied]
        return [supplied, Reconciled(scope=scope, name=name, reused=(id,), waived=replaced[:1], before=about.id)]
    choices = (
        '"result" or "retry"' if is_about_result else '"reuse" or "retry"' if name else '"retry", or mend the code'
    )
    raise UsageError("bad_request", f'no call could take a result by "{action}" here; choose {choices}')


def _check_fit(text: str, schema: dict[str, Any], call: str | None) -> None:
    from jsonschema import Draft202012Validator, exceptions  # type: ignore[import-untyped]

    if error := exceptions.best_match(Draft202012Validator(schema).iter_errors(json.loads(text))):
        raise UsageError("bad_request", f"that is no result of {call}: {error.json_path}: {error.message[:300]}")
