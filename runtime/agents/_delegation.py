"""Delegation: the `task` and `parallel_tasks` tools, and the JSON reply that stands for a call of the second."""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, Field

from runtime._settings import suggest
from runtime.agents._assignment import Assignment, Outcome, folded, unfenced
from runtime.agents._equipment import own_tools
from runtime.agents._history import History
from runtime.agents._incarnation import AgentContext
from runtime.agents._reservation import affords_subagent
from runtime.agents._role import Role, delegates_of
from runtime.agents._task import AgentTask
from runtime.model import Message, Reply, ToolCall
from runtime.tools import Tool, ToolResult, tool

PROMPT = (
    "Answer a simple question yourself. Hand a larger or specialised piece of work to a subagent with the task tool, "
    "or several at once with parallel_tasks; a subagent sees only the description that you give it. Instead of "
    'calling a tool you may reply with just {"needs_delegation": true, "subtasks": [{"role": "...", "task": "..."}]}. '
    "When the results are in, combine them into your own answer."
)


class Subtask(BaseModel):
    description: str = Field(
        min_length=1,
        validation_alias=AliasChoices("description", "task"),
        description="The whole task, with all that the subagent needs to know.",
    )
    subagent_type: str = Field(validation_alias=AliasChoices("subagent_type", "role"))
    tools: list[str] | None = Field(default=None, description="Only these of its tools; all of them if left out.")


@tool(name="task", idempotent=True, timeout=None)
async def _task(
    context: AgentContext,
    description: Annotated[str, Field(min_length=1)],
    subagent_type: str,
    tools: list[str] | None = None,
) -> ToolResult:
    """Hand a task to a subagent, and get its answer.

    Args:
        description: The whole task, with all that the subagent needs to know.
        tools: Only these of its tools; all of them if left out.
    """
    return await _delegate(
        context, "task", [Subtask(description=description, subagent_type=subagent_type, tools=tools)]
    )


@tool(name="parallel_tasks", idempotent=True, timeout=None)
async def _parallel_tasks(
    context: AgentContext, tasks: Annotated[list[Subtask], Field(min_length=1, max_length=1000)]
) -> ToolResult:
    """Hand several independent tasks to subagents that work at the same time, and get all their answers."""
    return await _delegate(context, "parallel_tasks", tasks)


_TOOLS = {each.name: each for each in (_task, _parallel_tasks)}


def is_delegation(tool: Tool) -> bool:
    return tool.function in (_task.function, _parallel_tasks.function)


def delegates(task: AgentTask) -> bool:
    return task.role.can_delegate and task.assignment.may_delegate


def delegation_tools(task: AgentTask) -> Mapping[str, Tool]:
    """The two tools, with this agent's choice of roles in their schemas."""
    return _tools_for(tuple((name, role.description) for name, role in _allowed_roles(task).items()))


def why_closed(task: AgentTask) -> str | None:
    """Why this agent can start no subagent at all."""
    crew = task.crew
    if task.assignment.depth >= crew.limits.depth:
        return f"you are at the depth limit of {crew.limits.depth}"
    if crew.agents_left <= 0:
        return f"this run has used all its {crew.limits.agents_per_run} subagents"
    if not _allowed_roles(task):
        return "there is no role that you may delegate to"
    return None if affords_subagent(task) else "the budget has no room for another subagent"


def as_tool_call(reply: Reply) -> Reply:
    """Turn a reply that is just a delegation in JSON into the `parallel_tasks` call that it means."""
    if reply.stop != "end" or "needs_delegation" not in reply.message.text:
        return reply
    if not (text := unfenced(reply.message.text)).startswith("{"):
        return reply
    try:
        request = json.loads(text)
    except (ValueError, RecursionError):
        arguments = text  # the tool's own check tells the model what is wrong with it
    else:
        if request.get("needs_delegation") not in (True, "true"):
            return reply
        arguments = json.dumps({"tasks": request.get("subtasks")})
    call = ToolCall(id="", name="parallel_tasks", arguments=arguments)
    message = reply.message.model_copy(update={"text": "", "tool_calls": (call,)})
    return reply.model_copy(update={"message": message, "stop": "tool_calls"})


def only_declines(text: str) -> bool:
    """Whether a reply is the delegation JSON saying that none is needed, with no answer in it."""
    try:
        said = json.loads(unfenced(text)) if "needs_delegation" in text else None
    except (ValueError, RecursionError):
        return False
    return isinstance(said, dict) and "needs_delegation" in said and said.keys() <= {"needs_delegation", "subtasks"}


def refusals_in_a_row(history: History) -> list[Message]:
    """The last result of each of the latest rounds that did nothing but delegate in vain, latest first."""
    refusals = []
    for calls in history.rounds():
        if not all(
            call.name in _TOOLS and result.text.startswith(f"{call.name} was not run") for call, result in calls
        ):
            break
        refusals.append(calls[-1][1])
    return refusals


def results_so_far(task: AgentTask) -> str | None:
    """What the subagents brought back, if the agent does nothing but delegate and that may stand for its answer.

    It may not where an answer has a schema, or competes with those of a team.
    """
    last_round = next(task.history.rounds(), [])
    if task.assignment.output or task.assignment.teammates or not last_round:
        return None
    if not all(call.name in _TOOLS for call, _ in last_round):
        return None
    outcomes = (child.heeded_outcome() for child in task.crew.children.get(task.id, ()))
    return "\n\n".join(dict.fromkeys(f"{each.role}: {_shown(each).text}" for each in outcomes if each))


async def _delegate(context: AgentContext, name: str, subtasks: Sequence[Subtask]) -> ToolResult:
    parent, crew = context.agent.task, context.crew
    children: list[AgentTask | str] = []
    for number, subtask in enumerate(subtasks):
        id = f"{parent.id}/{parent.history.replies}.{context.position}.{number}"
        child = crew.tasks.get(id) or await _admit(context, id, subtask)
        children.append(child)
        if isinstance(child, AgentTask):
            parent.start_awaiting(child)
            crew.start(child)
    if all(isinstance(child, str) for child in children):
        return ToolResult.not_run(name, "; ".join(dict.fromkeys(map(str, children))))

    results = []
    for child in children:
        if isinstance(child, str):
            results.append(ToolResult(f"Error (refused): {child}", is_error=True))
        else:
            outcome = await crew.outcome_of(child)
            results.append(_shown(child.heeded_outcome() or outcome))
            parent.stop_awaiting(child)
    if name == "task":
        return results[0]
    parts = enumerate(zip(subtasks, results, strict=True), 1)
    text = "\n\n".join(
        f"Task {number} ({subtask.subagent_type}):\n{result.text}" for number, (subtask, result) in parts
    )
    return ToolResult(text, is_error=all(result.is_error for result in results))


async def _admit(context: AgentContext, id: str, subtask: Subtask) -> AgentTask | str:
    """The subagent's task, or why there will be none."""
    parent, crew = context.agent.task, context.crew
    allowed = _allowed_roles(parent)
    wanted = subtask.subagent_type.strip()
    role = wanted if wanted in allowed else next((name for name in allowed if name.lower() == wanted.lower()), None)
    if role is None:
        return f"you cannot delegate to {wanted[:80]!r}; {suggest(wanted[:80], allowed)}"
    if subtask.tools and (extra := set(subtask.tools) - set(tools := await own_tools(crew, allowed[role], parent))):
        return f"{role} has no tool {min(extra)!r}, and you can only narrow its tools; {suggest(min(extra), tools)}"
    if any(folded(subtask.description) == folded(above.assignment.task) for above in parent.lineage()):
        return "that task repeats your own or an ancestor's; do it yourself, or hand over a smaller part"
    assignment = Assignment(
        id=id,
        role=role,
        task=subtask.description,
        only_tools=None if subtask.tools is None else tuple(sorted(subtask.tools)),
        parent=parent.id,
        depth=parent.assignment.depth + 1,
        delegated=True,
        tags={**parent.assignment.tags, "parent": parent.name, "call": context.call_id},
    )
    if allowed[role].cacheable and (same := crew.same_task(assignment)) and not _waits_for(same, parent):
        return same
    if why := why_closed(parent):
        return f"{why}; finish with what you have"
    context.agent.check_alive()
    return crew.add(assignment)


def _waits_for(task: AgentTask, other: AgentTask) -> bool:
    """Sharing a task that waits for us, however indirectly, would leave both waiting for ever."""
    seen, stack = {task}, [task]
    while stack:
        stack += (fresh := stack.pop().awaited - seen)
        seen |= fresh
    return other in seen


def _shown(outcome: Outcome) -> ToolResult:
    if outcome.error:
        return ToolResult(f"Error ({outcome.error.kind}): {outcome.error.message}", is_error=True)
    return ToolResult(outcome.summary or outcome.output or "(no text)")


def _allowed_roles(task: AgentTask) -> dict[str, Role]:
    return delegates_of(task.role, task.crew.roles)


@lru_cache(maxsize=256)
def _tools_for(roles: tuple[tuple[str, str], ...]) -> Mapping[str, Tool]:
    choice = {
        "type": "string",
        "enum": [name for name, _ in roles],
        "description": "\n".join(f"{name}: {description or f'The {name} role.'}" for name, description in roles),
    }
    tools = {}
    for name, plain in _TOOLS.items():
        parameters = copy.deepcopy(plain.schema.parameters)
        _put_choice(parameters, choice)
        tools[name] = replace(plain, schema=plain.schema.model_copy(update={"parameters": parameters}))
    return tools


def _put_choice(schema: dict[str, Any], choice: dict[str, Any]) -> None:
    for name, value in schema.items():
        if name == "subagent_type":
            schema[name] = choice
        elif isinstance(value, dict):
            _put_choice(value, choice)
