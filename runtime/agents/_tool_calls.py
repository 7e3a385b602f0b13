"""Runs a reply's tool calls so that no effect is silently repeated: the intent is committed first, the result after."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from contextlib import nullcontext

from runtime._settings import suggest
from runtime.agents import _steps as steps
from runtime.agents._aside import page, read_output, store_aside
from runtime.agents._delegation import is_delegation
from runtime.agents._history import result_message
from runtime.agents._incarnation import AgentContext, Incarnation
from runtime.errors import BeamtreeError
from runtime.journal import Write
from runtime.model import ToolCall
from runtime.tools import Tool, ToolResult


async def answer_open_calls(agent: Incarnation, tools: Mapping[str, Tool]) -> None:
    calls = agent.history.open_calls()
    if len(calls) == 1:
        return await _answer(agent, tools, *calls[0])
    stops: list[BeamtreeError] = []

    async def answer(position: int, call: ToolCall) -> None:
        try:
            await _answer(agent, tools, position, call)
        except BeamtreeError as stop:  # such as a suppression, which lets the calls under way finish
            stops.append(stop)

    async with asyncio.TaskGroup() as group:
        for position, call in calls:
            group.create_task(answer(position, call))
    if stops:
        raise stops[0]
    return None


async def _answer(agent: Incarnation, tools: Mapping[str, Tool], position: int, call: ToolCall) -> None:
    tool = tools.get(call.name)
    if interrupted := _interrupted(agent, call, tool):
        return await _record(agent, call, interrupted)
    if tool is None:
        why = f"there is no such tool; {suggest(call.name, tools)}"
        return await _record(agent, call, ToolResult.not_run(call.name, why))
    # A call that was parked needs its verdict, even if the tool has lost the option since.
    guarded = tool.approval or call.id in agent.history.parked or call.id in agent.history.decisions
    if guarded and (refusal := await _await_approval(agent, tool, call)):
        return await _record(agent, call, refusal)

    task = agent.task
    context = AgentContext(task.key.session, agent.crew.run, task.key, call.id, agent, position)
    delegating = is_delegation(tool)
    if delegating:  # its subagents take steps of their own, so a drain must not wait for it
        agent.check_may_step()
    async with nullcontext() if delegating else agent.step():
        await agent.publish("tool_started", name=call.name, call_id=call.id)
        if call.id not in agent.history.intended:
            agent.history.unbegun.add(call.id)
        await agent.commit(steps.Intended(call_id=call.id))
        agent.history.unbegun.discard(call.id)
        with agent.waiting("delegating" if delegating else "tool", f"tool {call.name}"):
            result = await agent.services.toolbox.run(tool, call.arguments, context)
        await _record(agent, call, result, bounded=delegating or tool is read_output)
    await agent.publish("tool_finished", name=call.name, call_id=call.id, is_error=result.is_error)
    return None


def _interrupted(agent: Incarnation, call: ToolCall, tool: Tool | None) -> ToolResult | None:
    if agent.history.may_have_begun(call) and not (tool and tool.idempotent):
        return ToolResult.outcome_unknown(call.name, "a crash interrupted the call, and it was not repeated")
    return None


async def _await_approval(agent: Incarnation, tool: Tool, call: ToolCall) -> ToolResult | None:
    """None once the call may go ahead."""
    history = agent.history
    if fault := tool.check(call.arguments):
        return ToolResult(fault, is_error=True)
    if call.id not in history.decisions:
        if call.id not in history.parked:
            await agent.commit(steps.Parked(call_id=call.id))
        await agent.publish("approval_requested", name=call.name, call_id=call.id, arguments=call.arguments)
    with agent.waiting("waiting", f"approval of {call.name} (run {agent.crew.run}, call {call.id})"):
        while call.id not in history.decisions:
            agent.check_may_step()
            await agent.crew.store.verdicts.wait()
    decision = history.decisions[call.id]
    if decision.approved:
        return None
    return ToolResult.not_run(call.name, f"an operator denied it: {decision.reason}".removesuffix(": "))


async def _record(agent: Incarnation, call: ToolCall, result: ToolResult, *, bounded: bool = False) -> None:
    agent.check_alive()
    writes: list[Write] = []
    if len(result.text) > (most := agent.limits.tool_output_chars) and not bounded:
        handle, writes = store_aside(agent.crew, result.text)
        result = ToolResult(page(result.text, handle, 0, most), result.is_error)
    await agent.commit(steps.Returned(message=result_message(call, result)), *writes)
