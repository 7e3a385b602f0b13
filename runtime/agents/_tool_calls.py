"""The tools that an agent is offered, and the answering of one reply's calls, side by side."""

from __future__ import annotations

from collections.abc import Mapping

from runtime import calls
from runtime._settings import suggest
from runtime.agents import _delegation as delegation
from runtime.agents._context import AgentContext
from runtime.agents._memory import remember
from runtime.agents._todos import TODO_TOOLS
from runtime.agents._toolset import wait_for_tools
from runtime.errors import BeamtreeError, UsageError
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
                delegates = delegation.is_delegation(tool)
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
    """A refusal of arguments that may have a misnamed key. If the model repeats them, the key was only an extra."""
    history = context.history
    is_under_way = call.id in context.process.begun or call.id in history.questions or call.id in history.answers
    if is_under_way or (fault := tool.signature.doubt(call.arguments)) is None:
        return None
    refusal = ToolResult.not_run(call.name, fault)
    return None if any(each.text == refusal.text for each in history.messages) else refusal


async def tools_to_answer_with(context: AgentContext) -> dict[str, Tool]:
    return await tools_of(context, offered=False)


async def tools_of(context: AgentContext, *, offered: bool) -> dict[str, Tool]:
    """The user's tools and the built-in ones. Those `offered` are worth calling now; the others answer, or refuse."""
    agent, built_in = context.process, dict[str, Tool]()
    if delegation.delegates(agent) and not (offered and delegation.why_cannot_delegate(context)):
        built_in |= delegation.delegation_tools(context)
    if (built_in and not agent.assignment.delegated) or context.history.todos:
        built_in |= TODO_TOOLS
    if agent.role.memory:
        built_in[remember.name] = remember
    sources = (*agent.lineage(), *agent.continued())
    if context.run.store.conversation.shows_handle or any(each.history.saw_handle for each in sources):
        built_in[calls.read_output.name] = calls.read_output
    tools = await wait_for_tools(context)
    if clash := tools.keys() & built_in:
        raise UsageError("bad_tool", f"{min(clash)!r} is a built-in tool of {agent.key.role}; rename yours")
    return tools | built_in
