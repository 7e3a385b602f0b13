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
) -> str | Raised | None:
    """Wait for approval, if it needs that. Gives any changed arguments. Raises if its caller is suppressed."""
    caller: Caller = replay.context  # type: ignore[assignment]
    check = partial(calls.check_not_suppressed, caller)
    check()
    if not calls.needs_approval(caller, step.id, tool.approval):
        return None
    named = _by_name(tool, annotations, args)
    shown = {"args": unwrapped(tool.function, args)[0], **unwrapped(tool.function, ())[1]} if named is None else named
    call = ToolCall(id=step.id, name=tool.name, arguments=json.dumps(plain_data(shown)))
    question = Question(call_id=call.id, scope=replay.scope, name=call.name, arguments=call.arguments)
    answer = await calls.decision(caller, call, question, [check], partial(changed_call, tool, annotations, args))
    if not answer.approved:
        return Raised.of(BeamtreeError("denied", calls.denied(call, answer).text))
    try:
        changed_call(tool, annotations, args, answer.arguments)
    except InvalidArguments as problem:  # the code has changed since
        return Raised.of(BeamtreeError("not_run", f"{tool.name} was not run: invalid arguments: {problem}"))
    return answer.arguments


def changed_call(
    tool: Tool | PlainFunction, annotations: Annotations, args: Arguments, arguments: str | None
) -> tuple[Callable[..., Any], Arguments]:
    """The function and its arguments, given an operator's. Raises InvalidArguments.

    What they left as it was shown stays the code's own object, which its JSON may not describe.
    """
    if arguments is None:
        return tool.function, args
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
