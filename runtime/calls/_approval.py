"""The link that asks a person before a guarded tool runs. The call then runs with the arguments that they approved."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from runtime.calls._caller import Caller
from runtime.calls._tool import CallContext, NextTool, ToolUse
from runtime.durable import Decided, Question
from runtime.errors import BeamtreeError
from runtime.model import ToolCall
from runtime.tools import InvalidArguments, Tool, ToolContext, ToolResult


async def approval(caller: Caller, use: ToolUse, next: NextTool) -> ToolResult:
    call = use.call
    is_guarded = use.tool.approval if use.approval is None else use.approval
    if not needs_approval(caller, call.id, is_guarded or (is_guarded_by_fork(caller, call.name) and _acts(use.tool))):
        return await next(caller, use)
    if fault := use.tool.check(call.arguments):
        return ToolResult(fault, is_error=True)
    question = Question(call_id=call.id, arguments=use.other_arguments or "")
    answer = await decision(caller, call, question, use.checks, use.tool.signature.validate_strictly)
    if not answer.approved:
        return denied(call, answer)
    if answer.arguments not in (None, call.arguments):
        use.written = use.call = call.model_copy(update={"arguments": answer.arguments})
        if use.after_change:
            use.after_change()
    return await next(caller, use)


def needs_approval(caller: Caller, id: str, is_guarded: bool) -> bool:
    """A call that has been asked about needs its answer, even if the tool has lost the option since."""
    state = caller.process.state
    return is_guarded or id in state.answers or (id in state.questions and not state.questions[id].question.about)


def is_guarded_by_fork(caller: Caller, name: str) -> bool:
    """Whether a run on the other side of a fork has called that, so that the caller may be about to repeat it."""
    return bool((origin := caller.run.origin) and name in origin.guarded)


def _acts(tool: Tool) -> bool:
    """An idempotent tool that takes a context may be so only by its key, which a fork changes.

    The runtime's own tools use no key, and the steps of durable code are guarded one by one.
    """
    has_key = tool.signature.takes(ToolContext) and not tool.signature.takes(CallContext)
    return not tool.signature.is_durable and (has_key or not tool.idempotent)


async def approve_body(caller: Caller, *, starts_over: bool) -> None:
    """Nobody knows what a plain body did in another run, so all of it needs approval. Raises "denied".

    It `starts_over` if it began in that run, and has no record to resume from.
    """
    id, role = body_call_id(caller.process.id), caller.process.key.role
    if needs_approval(caller, id, starts_over or is_guarded_by_fork(caller, role)):
        await approve_as_it_is(caller, ToolCall(id=id, name=role, arguments="{}"), "", [])


def body_call_id(process: str) -> str:
    return f"body:{process}"


async def approve_as_it_is(caller: Caller, call: ToolCall, scope: str, checks: Iterable[Callable[[], None]]) -> None:
    """For what is no tool, and so cannot be given other arguments. Raises "denied"."""

    def refuse(_: str) -> None:
        raise InvalidArguments(f"those of {call.name} cannot be changed; approve it as it is, or deny it")

    question = Question(call_id=call.id, scope=scope, name=call.name, arguments=call.arguments)
    if not (answer := await decision(caller, call, question, checks, refuse)).approved:
        raise BeamtreeError("denied", denied(call, answer).text)


async def decision(
    caller: Caller,
    call: ToolCall,
    question: Question,
    checks: Iterable[Callable[[], None]],
    validate: Callable[[str], object],
) -> Decided:
    """Wait for an operator's. `validate` raises InvalidArguments for arguments that they may not give the call."""
    state = caller.process.state
    if call.id in state.answers:
        return state.answers[call.id]
    validators = caller.validators = caller.validators or {}
    validators[call.id] = validate
    caller.run.changed.notify()
    try:
        if call.id not in state.questions or caller.run.asks_again is not False:
            await caller.ask_person(question)
            await caller.publish("approval_requested", name=call.name, call_id=call.id, arguments=call.arguments)
            caller.run.flag_approvals()
        return await caller.receive(call.id, f"approval of {call.name} (run {caller.run.id}, call {call.id})", checks)
    finally:
        del validators[call.id]


def denied(call: ToolCall, answer: Decided) -> ToolResult:
    return ToolResult.not_run(call.name, f"an operator denied it: {answer.reason}".removesuffix(": "))
