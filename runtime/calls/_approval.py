"""The link that asks a person before a guarded tool runs. The call then runs with the arguments that they approved."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from runtime.calls._caller import Caller
from runtime.calls._tool import NextTool, ToolUse
from runtime.durable import Answer, Question
from runtime.model import ToolCall
from runtime.tools import ToolResult


async def approval(caller: Caller, use: ToolUse, next: NextTool) -> ToolResult:
    call = use.call
    if not needs_approval(caller, call.id, use.tool.approval if use.approval is None else use.approval):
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


async def decision(
    caller: Caller,
    call: ToolCall,
    question: Question,
    checks: Iterable[Callable[[], None]],
    validate: Callable[[str], object],
) -> Answer:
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


def denied(call: ToolCall, answer: Answer) -> ToolResult:
    return ToolResult.not_run(call.name, f"an operator denied it: {answer.reason}".removesuffix(": "))
