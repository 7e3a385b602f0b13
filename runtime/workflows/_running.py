"""Running a piece of durable code in an agent's process, and what its end means there."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from runtime.agents import AgentContext
from runtime.durable import OutOfTime, Replay, is_final, leaves, outside_a_step, run_durably
from runtime.errors import BeamtreeError, UsageError
from runtime.model import ToolCall
from runtime.tools import Tool, ToolResult, explain, failure_of, result_of
from runtime.workflows._context import Context, parse_recorded

T = TypeVar("T")


async def run_code(agent: AgentContext, scope: str, function: Callable[[Context], Awaitable[T]]) -> T:
    """What the code returns or raises. With the same scope, it is replayed."""
    return (await _run(agent, scope, function)).result()


async def _run(
    agent: AgentContext,
    scope: str,
    function: Callable[[Context], Awaitable[T]],
    timeout: float | None = None,
    *,
    retried: bool = True,
) -> asyncio.Task[T]:
    run, process = agent.run, agent.process

    async def code(replay: Replay) -> T:
        try:
            return await function(Context(run.session, run.id_for_code, process.key, scope or process.id, replay))
        except RuntimeError as error:
            if "different loop" in str(error) or "different event loop" in str(error):
                raise outside_a_step("wait for a future, a lock or a client from outside") from error
            raise

    return await run_durably(agent, scope, code, timeout=timeout, retried=retried)


async def run_body(agent: AgentContext, role: str) -> object:
    """Run a role's body. An exception that a step recorded fails the agent, since a restart would meet it again."""
    process, steps = agent.process, agent.history.own_steps()

    async def code(context: Context) -> object:
        body = agent.run.body_of(role, replayed=True)  # in each pass, since a reload may have mended it
        if not (body and body.is_durable):
            raise UsageError("bad_role", f"{role} no longer has a body that takes a Context; restore it, or cancel")
        text = process.assignment.task
        task = await parse_recorded(context, body.parse, text) if body.model else process.task_for(body)
        return await body(task, context)

    try:
        ended = await _run(agent, "", code)
    except OutOfTime:
        assert steps.cancelling
    if steps.cancelling:
        raise BeamtreeError(steps.cancelling[0].error.kind, steps.cancelling[0].error.message)
    if not ended.cancelled() and (error := ended.exception()) and is_final(error):
        first = leaves(error)[0]
        raise first if isinstance(first, BeamtreeError) else BeamtreeError("step_failed", explain(first))
    return ended.result()


async def run_tool(agent: AgentContext, tool: Tool, call: ToolCall) -> ToolResult:
    """Run a tool that is durable code. A timeout that the user set runs on in a wait; the default does not."""
    if fault := tool.check(call.arguments):
        return ToolResult(fault, is_error=True)
    timed_out = ToolResult.outcome_unknown(tool.name, f"it timed out after {tool.timeout or 0:g} s")

    async def code(context: Context) -> ToolResult:
        try:
            async with asyncio.timeout(tool.timeout if tool.timeout_is_set else None) as limit:
                return result_of(await tool.signature.bind(tool.function, call.arguments, context)())
        except TimeoutError:
            if limit.expired():
                return timed_out
            raise

    ended = await _run(agent, call.id, code, None if tool.timeout_is_set else tool.timeout, retried=False)
    if not ended.done() or ended.cancelled():
        return timed_out
    return failure_of(error) if (error := ended.exception()) else ended.result()
