"""The link that asks a person before a guarded tool runs."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from runtime.calls._caller import Caller
from runtime.calls._tool import NextTool, ToolUse
from runtime.durable import Question
from runtime.model import ToolCall
from runtime.tools import ToolResult


async def approval(caller: Caller, use: ToolUse, next: NextTool) -> ToolResult:
    call = use.call
    if not needs_approval(caller, call.id, use.tool.approval):
        return await next(caller, use)
    if fault := use.tool.check(call.arguments):
        return ToolResult(fault, is_error=True)
    return await denial(caller, call, Question(call_id=call.id), use.checks) or await next(caller, use)


def needs_approval(caller: Caller, id: str, is_guarded: bool) -> bool:
    """A call that has been asked about needs its answer, even if the tool has lost the option since."""
    state = caller.process.state
    return is_guarded or id in state.answers or (id in state.questions and not state.questions[id].question.about)


async def denial(
    caller: Caller, call: ToolCall, question: Question, checks: Iterable[Callable[[], None]]
) -> ToolResult | None:
    """Wait for an operator's decision. None if they approve."""
    state = caller.process.state
    if call.id not in state.answers and (call.id not in state.questions or caller.run.asks_again is not False):
        await caller.ask_person(question)
        await caller.publish("approval_requested", name=call.name, call_id=call.id, arguments=call.arguments)
    answer = await caller.receive(call.id, f"approval of {call.name} (run {caller.run.id}, call {call.id})", checks)
    why = f"an operator denied it: {answer.reason}".removesuffix(": ")
    return None if answer.approved else ToolResult.not_run(call.name, why)
