"""Which of the user's tools an agent has."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

from runtime.agents._files import FILE_TOOLS
from runtime.agents._incarnation import Incarnation
from runtime.agents._role import Role
from runtime.agents._task import AgentTask
from runtime.errors import BeamtreeError
from runtime.tools import Tool

if TYPE_CHECKING:
    from runtime.agents._crew import Crew

_RECHECK = 0.25


async def own_tools(crew: Crew, role: Role, parent: AgentTask | None) -> dict[str, Tool]:
    """The role's tools, else its parent's."""
    if role.tools is not None:
        tools = await crew.services.toolbox.resolve(role.tools)
    else:
        tools = await tools_of(parent) if parent else {}
    return tools | {name: tools.get(name, tool) for name, tool in FILE_TOOLS.items()} if role.files else tools


async def tools_of(task: AgentTask) -> dict[str, Tool]:
    """Those of its role's tools that its caller left it."""
    tools = await own_tools(task.crew, task.role, task.parent)
    only = task.assignment.only_tools
    return tools if only is None else {name: tool for name, tool in tools.items() if name in only}


async def wait_for_tools(agent: Incarnation, error: BeamtreeError) -> dict[str, Tool]:
    """Raises `error`, unless an agent that has done work lacks only an MCP server, as it may after a reboot."""
    if not agent.history.replies:
        raise error
    with agent.waiting("misconfigured", "") as wait:
        while error.kind == "mcp_unavailable":
            wait.what = f"its tools: {error.message}"
            await asyncio.sleep(_RECHECK)
            agent.check_may_step()
            try:
                return await tools_of(agent.task)
            except BeamtreeError as again:
                error = again
    raise error


def source_of_tools(task: AgentTask) -> frozenset[object]:
    """Equal for two tasks that have the same tools."""
    sources: set[object] = set()
    for each in task.lineage():
        if each.assignment.only_tools is not None:
            sources.add(each.assignment.only_tools)
        if each.role.tools or each.role.files:
            sources.add(each.key.role)
        if each.role.tools is not None:
            break
    return frozenset(sources)
