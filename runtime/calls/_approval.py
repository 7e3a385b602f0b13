"""The link that asks a person before a guarded tool runs."""

from __future__ import annotations

from runtime.calls._caller import Caller
from runtime.calls._tool import NextTool, ToolUse
from runtime.tools import ToolResult


async def approval(caller: Caller, use: ToolUse, next: NextTool) -> ToolResult:
    call, state = use.call, caller.process.state
    # A call that has been asked about needs its answer, even if the tool has lost the option since.
    if not (use.tool.approval or call.id in state.questions or call.id in state.answers):
        return await next(caller, use)
    if fault := use.tool.check(call.arguments):
        return ToolResult(fault, is_error=True)
    if call.id not in state.answers:
        await caller.ask_person(call.id)
        await caller.publish("approval_requested", name=call.name, call_id=call.id, arguments=call.arguments)
    answer = await caller.receive(call.id, f"approval of {call.name} (run {caller.run.id}, call {call.id})", use.checks)
    if not answer.approved:
        return ToolResult.not_run(call.name, f"an operator denied it: {answer.reason}".removesuffix(": "))
    return await next(caller, use)
