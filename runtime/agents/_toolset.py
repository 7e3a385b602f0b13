"""Which of the user's tools an agent has."""

from __future__ import annotations

import asyncio

from runtime.agents._context import AgentContext
from runtime.agents._file_tools import FILE_TOOLS
from runtime.agents._process import AgentProcess
from runtime.agents._role import Role
from runtime.calls import check_not_suppressed
from runtime.errors import BeamtreeError
from runtime.tools import Tool, Toolbox

_RECHECK = 0.25


async def role_tools(toolbox: Toolbox, role: Role, parent: AgentProcess | None) -> dict[str, Tool]:
    """The role's tools, else its parent's."""
    if role.tools is not None:
        tools = await toolbox.resolve(role.tools)
    else:
        tools = await _tools_of(toolbox, parent) if parent else {}
    return tools | {name: tools.get(name, tool) for name, tool in FILE_TOOLS.items()} if role.files else tools


async def _tools_of(toolbox: Toolbox, agent: AgentProcess) -> dict[str, Tool]:
    """The tools of an agent's role, less those that its parent withheld."""
    tools, only = await role_tools(toolbox, agent.role, agent.parent), agent.assignment.only_tools
    return tools if only is None else {name: tool for name, tool in tools.items() if name in only}


async def wait_for_tools(context: AgentContext) -> dict[str, Tool]:
    """The agent's tools. One that has done work waits for an MCP server that is down, as it may be after a reboot."""
    while True:
        try:
            return await _tools_of(context.services.toolbox, context.process)
        except BeamtreeError as error:
            if error.kind != "mcp_unavailable" or not context.history.replies:
                raise
            with context.waiting("misconfigured", f"its tools: {error.message}"):
                await asyncio.sleep(_RECHECK)
            context.check_may_work()
            check_not_suppressed(context)
