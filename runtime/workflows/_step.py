"""A step that calls a function: suppression, approval and events, then the intent, in the tools' own pools."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from inspect import Parameter
from typing import Any

from runtime import calls
from runtime._attachment import Attachment
from runtime._recorded import Raised
from runtime.calls import Caller, LiveContext
from runtime.durable import Operation, Replay, unknown_outcome
from runtime.errors import BeamtreeError, UsageError
from runtime.tools import Annotations, Call, PlainFunction, Tool, ToolContext, ToolResult, outcome_of, plain, recording
from runtime.workflows._approval import approval, as_approved
from runtime.workflows._arguments import call_text, shorten_call, unwrapped


def bind_context(
    function: Callable[..., Any], annotations: Annotations, args: tuple[Any, ...], context: ToolContext
) -> Any:
    """The call, with the context for a parameter that asks for one."""
    if (place := annotations.context) is None:
        return partial(function, *args)
    parameter = annotations.parameters[place]
    if place > len(args) or parameter.kind is Parameter.KEYWORD_ONLY:
        return partial(function, *args, **{parameter.name: context})
    is_given = place < len(args) and isinstance(args[place], ToolContext)
    return partial(function, *args[:place], context, *args[place + is_given :])


async def perform_step(
    replay: Replay, tool: Tool | PlainFunction, annotations: Annotations, args: tuple[Any, ...], step: Operation
) -> str | Raised:
    caller: Caller = replay.context  # type: ignore[assignment]
    if isinstance(approved := await approval(replay, tool, annotations, args, step), Raised):
        return approved
    try:
        function, args = as_approved(tool, annotations, args, approved)
    except BeamtreeError as error:
        return Raised.of(error)
    if approved:  # its record, and any question about its outcome, name what really ran
        step.call, step.whole_call = shorten_call(call_text(tool.name, *unwrapped(function, args)))
    caller.check_may_work()
    if isinstance(tool, Tool) and tool.isolate:
        caller.services.toolbox.check([tool])
    run = caller.run
    context: ToolContext = LiveContext(run.session, run.id_for_effects, caller.process.key, step.id, caller)
    try:
        function, args = await _with_bytes(context, function, args)
    except UsageError as error:
        return Raised.of(error)
    context = plain(context) if tool.isolate else context

    async def before_start() -> None:
        calls.check_not_suppressed(caller)
        await caller.begin_work()
        step.working = True
        if not tool.idempotent:
            await replay.begin(step)

    invoke = partial(recording, bind_context(function, annotations, args, context), tool.name, annotations.result[0])
    call = Call(tool, invoke, context, before_start, caller.may_begin)
    call.queues_without_limit = True  # code may gather thousands, and would get the refusal again in every replay
    await caller.publish("tool_started", name=tool.name, call_id=step.id, **calls.changes_to(caller, step.id))
    with caller.waiting("tool", f"step {tool.name}") as wait:
        wait.repeats = tool.idempotent
        result = await caller.services.toolbox.perform(call)
    if result.attachments:
        step.writes = calls.keep_attachments(caller.run.id, result.attachments)
    outcome = _failure(step, call, result) if result.is_error else outcome_of(result)
    caller.publish_nowait("tool_finished", name=tool.name, call_id=step.id, is_error=isinstance(outcome, Raised))
    return outcome


async def _with_bytes(
    context: ToolContext, function: Callable[..., Any], args: tuple[Any, ...]
) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """The call, with the bytes of each argument that is an attachment, or a list or a tuple of them."""

    async def loaded(value: Any) -> Any:
        if type(value) is Attachment:
            return await context.load(value)
        return type(value)([await loaded(each) for each in value]) if _has_attachments(value) else value

    fixed, keywords = (function.args, function.keywords) if isinstance(function, partial) else ((), {})
    if not any(map(_has_attachments, (*fixed, *args, *keywords.values()))):
        return function, args
    if isinstance(function, partial):
        named = {name: await loaded(each) for name, each in keywords.items()}
        function = partial(function.func, *[await loaded(each) for each in fixed], **named)
    return function, tuple([await loaded(each) for each in args])


def _has_attachments(value: Any) -> bool:
    return type(value) is Attachment or (type(value) in (list, tuple) and Attachment in map(type, value))


def _failure(step: Operation, call: Call, result: ToolResult) -> Raised:
    if call.began is None:
        return Raised.of(BeamtreeError("not_run", result.text))
    why = result.text.partition("outcome unknown: ")[2].rpartition(". It may or may not")[0]
    return unknown_outcome(step, why or result.text)
