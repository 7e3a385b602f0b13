"""Answers the tool calls of one reply, side by side."""

from __future__ import annotations

from collections.abc import Mapping

from runtime import calls
from runtime._settings import suggest
from runtime.agents._context import AgentContext
from runtime.agents._delegation import is_delegation
from runtime.errors import BeamtreeError
from runtime.model import ToolCall
from runtime.tools import Tool, ToolResult

_call_tool = calls.chain(
    calls.journalled,
    calls.large_outputs,
    calls.recovery,
    calls.tool_suppression,
    calls.tool_middleware,
    calls.approval,
    calls.tool_events,
    last=calls.run_tool,
)


async def answer_open_calls(context: AgentContext, tools: Mapping[str, Tool]) -> None:
    serial: list[tuple[int, ToolCall]] = []
    branches, refused = [serial], []
    for position, call in context.history.open_calls():
        if (tool := tools.get(call.name)) is None or position >= context.limits.calls_per_reply:
            refused.append(_refusal(context, tools, position, call))
        elif doubt := _doubt(context, tool, call):
            refused.append(calls.Returned.of(call, doubt))
        elif tool.serial:
            serial.append((position, call))
        else:
            branches.append([(position, call)])
    if refused:
        await context.commit(*refused)

    async def answer(branch: list[tuple[int, ToolCall]]) -> Exception | None:
        try:
            for position, call in branch:
                tool, begun = tools[call.name], context.process.begun
                delegates = is_delegation(tool)
                use = calls.ToolUse(context.history.as_run(call), call, tool, position, begun, delegates)
                use.in_vain = delegates
                await _call_tool(context, use)
        except BeamtreeError as stop:  # such as a suppression, which lets the calls under way finish
            return stop
        except Exception as crash:
            if context.failure is None:
                raise
            return crash  # a middleware's, which must not cost the other calls their results
        return None

    work = [answer(branch) for branch in branches if branch]
    if stop := await work[0] if len(work) == 1 else next(filter(None, await context.gather(*work)), None):
        raise stop


def _refusal(context: AgentContext, tools: Mapping[str, Tool], position: int, call: ToolCall) -> calls.Returned:
    if call.id in context.process.begun:
        return calls.Returned.of(call, calls.interrupted(call))
    if position >= (most := context.limits.calls_per_reply):
        return calls.Returned.of(call, ToolResult.not_run(call.name, f"a reply may make {most} calls; make it again"))
    return calls.Returned.of(call, ToolResult.not_run(call.name, f"there is no such tool; {suggest(call.name, tools)}"))


def _doubt(context: AgentContext, tool: Tool, call: ToolCall) -> ToolResult | None:
    """Arguments that may have a misnamed key go back once. If the model repeats them, the key was only an extra."""
    history = context.history
    is_under_way = call.id in context.process.begun or call.id in history.questions or call.id in history.answers
    if is_under_way or (fault := tool.signature.doubt(call.arguments)) is None:
        return None
    refusal = ToolResult.not_run(call.name, fault)
    return None if any(each.text == refusal.text for each in history.messages) else refusal
