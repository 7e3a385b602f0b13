"""Which of the user's tools an agent has."""

from __future__ import annotations

from typing import TYPE_CHECKING

from runtime.agents._files import FILE_TOOLS
from runtime.agents._role import Role
from runtime.agents._task import AgentTask
from runtime.tools import Tool

if TYPE_CHECKING:
    from runtime.agents._crew import Crew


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
