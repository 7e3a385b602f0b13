"""A step that needs approval: its arguments as a person sees them, and the call that their changes make."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from inspect import Parameter
from typing import Any

from runtime import calls
from runtime._recorded import Raised
from runtime.calls import Caller
from runtime.durable import Operation, Question, Replay
from runtime.errors import BeamtreeError
from runtime.model import ToolCall
from runtime.tools import Annotations, InvalidArguments, PlainFunction, Tool
from runtime.workflows._arguments import plain_data, unwrapped

Arguments = tuple[Any, ...]


async def approval(
    replay: Replay, tool: Tool | PlainFunction, annotations: Annotations, args: Arguments, step: Operation
) -> ToolCall | Raised | None:
    """Wait for approval, if it needs that. Gives the call that was approved. Raises if its caller is suppressed.

    That is what a person was first shown, or gave: a step with an `id` may be another call in the next replay.
    """
    caller: Caller = replay.context  # type: ignore[assignment]
    check = partial(calls.check_not_suppressed, caller)
    check()
    acts = not tool.idempotent or annotations.context is not None
    may_repeat = acts and calls.is_guarded_by_fork(caller, tool.name)
    if not calls.needs_approval(caller, step.id, tool.approval or may_repeat):
        return None
    question = Question(
        call_id=step.id, scope=replay.scope, name=tool.name, arguments=_arguments_json(tool, annotations, args)
    )
    if asked := caller.process.state.questions.get(step.id):
        question = asked.question
    validate = partial(_with_arguments, tool, annotations, args)
    answer = await calls.decision(caller, call := _call_in(question), question, [check], validate)
    if not answer.approved:
        return Raised.of(BeamtreeError("denied", calls.denied(call, answer).text))
    call = _call_in(answer.question or question)
    return call.model_copy(update={"arguments": answer.arguments}) if answer.arguments else call


def has_asked(replay: Replay, name: str) -> bool:
    """Whether a person was asked about a step with that name. Their decision holds if the tool has lost the option."""
    state = replay.context.process.state
    questions = [each.question for each in state.answers.values()] + [x.question for x in state.questions.values()]
    return any(each and each.name == name and not each.about for each in questions)


def as_approved(
    tool: Tool | PlainFunction, annotations: Annotations, args: Arguments, call: ToolCall | None
) -> tuple[Callable[..., Any], Arguments]:
    """The function and the arguments that make that call. Raises "not_run" if changed code cannot make it."""
    if call is None or (call.name, call.arguments) == (tool.name, _arguments_json(tool, annotations, args)):
        return tool.function, args
    try:
        if call.name == tool.name:
            return _with_arguments(tool, annotations, args, call.arguments)
        why = f"an operator approved {call.name}, which the code no longer calls"
    except InvalidArguments as problem:
        why = f"the arguments that an operator approved do not fit the code as it is now: {problem}"
    raise BeamtreeError("not_run", f"{tool.name} was not run: {why}")


def _call_in(question: Question) -> ToolCall:
    return ToolCall(id=question.call_id, name=question.name or "", arguments=question.arguments)


def _arguments_json(tool: Tool | PlainFunction, annotations: Annotations, args: Arguments) -> str:
    if (named := _by_name(tool, annotations, args)) is None:
        named = {"args": unwrapped(tool.function, args)[0], **unwrapped(tool.function, ())[1]}
    return json.dumps(plain_data(named))


def _with_arguments(
    tool: Tool | PlainFunction, annotations: Annotations, args: Arguments, arguments: str
) -> tuple[Callable[..., Any], Arguments]:
    """The function and its arguments, given an operator's. Raises InvalidArguments.

    What they left as it was shown stays the code's own object, which its JSON may not describe.
    """
    if not isinstance(tool, Tool) or (own := _by_name(tool, annotations, args)) is None:
        raise InvalidArguments("those of this step cannot be told apart by name, so they cannot be changed")
    given = json.loads(arguments)
    kept = {name for name in own.keys() & given if _json(given[name]) == _json(plain_data(own[name]))}
    changed = tool.signature.values_of({name: given[name] for name in given.keys() - kept}, {*own, *given} - kept)
    if fixed := own.keys() - kept - changed.keys():
        raise InvalidArguments(f"{min(fixed)}: the code fixes it, so it must stay as it is")
    values = own | changed
    by_place = [each.name for each in _parameters(annotations)][: len(unwrapped(None, args)[0])]
    keywords = {name: value for name, value in changed.items() if name not in by_place}
    return partial(tool.function, **keywords), tuple(values[name] for name in by_place)


def _by_name(tool: Tool | PlainFunction, annotations: Annotations, args: Arguments) -> dict[str, Any] | None:
    fixed, keywords = unwrapped(tool.function, ())
    given, parameters = unwrapped(None, args)[0], _parameters(annotations)
    if fixed or len(given) > sum(each.kind <= Parameter.POSITIONAL_OR_KEYWORD for each in parameters):
        return None
    return {each.name: value for each, value in zip(parameters, given, strict=False)} | keywords


def _parameters(annotations: Annotations) -> list[Parameter]:
    return [each for n, each in enumerate(annotations.parameters) if n != annotations.context]


def _json(value: object) -> str:
    return json.dumps(value, sort_keys=True)
