"""Delegation: the `task` and `parallel_tasks` tools.

A model without tool calls may ask in JSON instead. Such a reply becomes a call, and is never taken for an answer.
"""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Annotated, Any

from pydantic import AliasChoices, Field

from runtime._settings import suggest
from runtime._values import Value
from runtime.agents._assignment import Assignment, folded
from runtime.agents._context import AgentContext, AgentToolContext, closing_calls
from runtime.agents._entries import Refused, RefusedSubtask
from runtime.agents._output import object_in, unfenced
from runtime.agents._process import AgentProcess
from runtime.agents._role import Role, delegates_of
from runtime.agents._toolset import role_tools
from runtime.calls import ModelCall, NextModel
from runtime.durable import Children
from runtime.errors import UsageError
from runtime.model import Reply, ToolCall
from runtime.tools import Tool, ToolResult, built_in_tool

PROMPT = (
    "Answer a simple question yourself. Hand a larger or specialised piece of work to a subagent with the task tool, "
    "or several at once with parallel_tasks; a subagent sees only the description that you give it. Instead of "
    'calling a tool you may reply with just {"needs_delegation": true, "subtasks": [{"role": "...", "task": "..."}]}. '
    "When the results are in, combine them into your own answer."
)
_FLAG = re.compile(r"(?:needs?|requires?)[_ -]?delegation", re.IGNORECASE)
_FLAG_SET = re.compile(rf"""{_FLAG.pattern}["']?\s*+:\s*+["']?(?:true|yes|1)\b""", re.IGNORECASE)
_LIST = re.compile(r"""tasks["']?\s*+:\s*+\[""", re.IGNORECASE)
_CALL = re.compile(r"""["']name["']\s*+:\s*+["'](?:task|parallel_tasks)["']""")
_ROLE = re.compile(r"""["'](?:role|subagent_type)["']\s*+:\s*+["'](?P<role>[^"']{1,200})["']""")
_TASK = re.compile(r"""["'](?:task|description)["']\s*+:""")


class Subtask(Value):
    description: str = Field(
        min_length=1,
        validation_alias=AliasChoices("description", "task"),
        description="The whole task, with all that the subagent needs to know.",
    )
    subagent_type: str = Field(validation_alias=AliasChoices("subagent_type", "role"))
    tools: list[str] | None = Field(default=None, description="Only these of its tools; all of them if left out.")


@built_in_tool(name="task", idempotent=True, timeout=None)
async def _task(
    context: AgentToolContext,
    description: Annotated[str, Field(min_length=1)],
    subagent_type: str,
    tools: list[str] | None = None,
) -> ToolResult:
    """Hand a task to a subagent, and get its answer.

    Args:
        description: The whole task, with all that the subagent needs to know.
        tools: Only these of its tools; all of them if left out.
    """
    subtask = Subtask(description=description, subagent_type=subagent_type, tools=tools)
    return await _delegate(context, "task", [subtask])


@built_in_tool(name="parallel_tasks", idempotent=True, timeout=None)
async def _parallel_tasks(
    context: AgentToolContext, tasks: Annotated[list[Subtask], Field(min_length=1, max_length=1000)]
) -> ToolResult:
    """Hand several independent tasks to subagents that work at the same time, and get all their answers."""
    return await _delegate(context, "parallel_tasks", tasks)


_TOOLS = {each.name: each for each in (_task, _parallel_tasks)}


def is_delegation(tool: Tool) -> bool:
    return tool.function in (_task.function, _parallel_tasks.function)


def delegates(agent: AgentProcess) -> bool:
    return agent.role.can_delegate and agent.assignment.may_delegate


def delegation_tools(context: AgentContext) -> Mapping[str, Tool]:
    """The two tools, with this agent's choice of roles in their schemas."""
    return _tools_for(tuple((name, _described(context, name)) for name in _allowed_roles(context)))


def _described(context: AgentContext, role: str) -> str:
    description = context.run.roles[role].description
    with suppress(UsageError):  # the subagent's failure will say so
        if (body := context.run.body_of(role)) and body.model:
            return (
                f"{description} Its task is JSON with this schema: {json.dumps(body.model.model_json_schema())}".strip()
            )
    return description


def why_cannot_delegate(context: AgentContext) -> str | None:
    """Why this agent can start no subagent at all."""
    agent, limits = context.process, context.limits
    if agent.assignment.depth >= limits.depth:
        return f"you are at the depth limit of {limits.depth}"
    if context.run.delegated >= limits.agents_per_run:
        return f"this run has used all its {limits.agents_per_run} subagents"
    if not _allowed_roles(context):
        return "there is no role that you may delegate to"
    if not context.budgets.limited:
        return None
    refused = any(each.error and each.error.kind == "budget_exceeded" for each in agent.children_outcomes())
    affordable = context.budgets.afford_a_call(closing_calls(agent), one_was_refused=refused)
    return None if affordable else "the budget has no room for another subagent"


def results_so_far(agent: AgentProcess) -> str | None:
    """The subagents' results, to stand for the answer of an agent that does nothing but delegate.

    None where an answer has a schema, or competes with those of a team.
    """
    last_round = agent.history.last_round
    if agent.assignment.output or agent.assignment.teammates or not (delegates(agent) and last_round):
        return None
    if not all(call.name in _TOOLS for call, _ in last_round):
        return None
    ended = (each for each in agent.children if each.history.outcome)
    return "\n\n".join(dict.fromkeys(f"{each.key.role}: {_shown(each).text}" for each in ended))


async def _delegate(context: AgentToolContext, name: str, subtasks: Sequence[Subtask]) -> ToolResult:
    parent, use = context.caller.process, context.use
    children: list[AgentProcess | str] = []
    with Children(context.caller) as working:
        for number, subtask in enumerate(subtasks):
            id = f"{parent.id}/{parent.history.replies}.{use.position}.{number}"
            children.append(child := context.caller.run.processes.get(id) or await _admit(context, id, subtask))
            if isinstance(child, AgentProcess):
                working.add(child)
        await working.join()
    asked = zip(subtasks, children, strict=True)
    refused = [
        RefusedSubtask(role=each.subagent_type, task=each.description, why=why.partition(";")[0])
        for each, why in asked
        if isinstance(why, str)
    ]
    use.writes += [Refused(subtasks=tuple(refused))] if refused else []
    if not (reached := [child for child in children if isinstance(child, AgentProcess)]):
        return ToolResult.not_run(name, "; ".join(dict.fromkeys(map(str, children))))
    use.in_vain = False
    use.shows_handle = any(child.outcome.summary or child.history.saw_handle for child in reached)
    results = [
        ToolResult(f"Error (refused): {each}", True) if isinstance(each, str) else _shown(each) for each in children
    ]
    if name == "task":
        return results[0]
    parts = enumerate(zip(subtasks, results, strict=True), 1)
    text = "\n\n".join(f"Task {n} ({subtask.subagent_type}):\n{result.text}" for n, (subtask, result) in parts)
    return ToolResult(text, is_error=all(result.is_error for result in results))


async def _admit(context: AgentToolContext, id: str, subtask: Subtask) -> AgentProcess | str:
    """The subagent, or why there will be none."""
    caller, parent = context.caller, context.caller.process
    allowed = _allowed_roles(caller)
    wanted = subtask.subagent_type.strip()
    role = wanted if wanted in allowed else next((name for name in allowed if name.lower() == wanted.lower()), None)
    if role is None:
        return f"you cannot delegate to {wanted[:80]!r}; {suggest(wanted[:80], allowed)}"
    tools = await role_tools(caller.services.toolbox, allowed[role], parent) if subtask.tools else {}
    if extra := set(subtask.tools or ()) - set(tools):
        return f"{role} has no tool {min(extra)!r}, and you can only narrow its tools; {suggest(min(extra), tools)}"
    same_role = (above for above in parent.lineage() if above.key.role == role)
    if any(folded(subtask.description) == folded(above.assignment.task) for above in same_role):
        return "that task repeats your own or an ancestor's, in the same role; do it yourself, or hand over a part"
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
    # Sharing an agent that waits for us, however indirectly, would leave both waiting for ever.
    if allowed[role].cacheable and (same := caller.run.same_work(assignment)) and not same.waits_for(parent):
        return same
    if why := why_cannot_delegate(caller):
        return f"{why}; finish with what you have"
    caller.check_alive()
    return caller.run.agent(assignment)


def _shown(child: AgentProcess) -> ToolResult:
    """A subagent's result as its parent reads it. That of one that failed has what its own subagents finished."""
    if (outcome := child.visible_outcome()).error:
        found = "" if outcome.status == "suppressed" else child.found_by_subagents(summarised=True)
        kept = found and f"\nIts subagents had finished this:\n\n{found}"
        return ToolResult(f"Error ({outcome.error.kind}): {outcome.error.message}{kept}", is_error=True)
    return ToolResult(outcome.summary or outcome.output or "(no text)")


def _allowed_roles(context: AgentContext) -> dict[str, Role]:
    return delegates_of(context.process.key.role, context.process.level, context.run.roles)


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
        tools[name] = replace(plain, parameters=parameters)
    return tools


def _put_choice(schema: dict[str, Any], choice: dict[str, Any]) -> None:
    for name, value in schema.items():
        if name == "subagent_type":
            schema[name] = choice
        elif isinstance(value, dict):
            _put_choice(value, choice)


def asks_to_delegate(text: str) -> bool:
    """Whether a reply asks for subagents: even in prose, in invalid JSON, or as a tool call written out as text."""
    if "{" not in text:
        return False
    if _FLAG_SET.search(text):
        return unfenced(text).startswith("{") or _LIST.search(text) is not None
    return _CALL.search(text) is not None and "subagent_type" in text


def may_ask_to_delegate(text: str, roles: Container[str]) -> bool:
    """Whether a reply has JSON that gives a task to a role. That may well be an answer, such as a staffing plan."""
    return any(match["role"] in roles for match in _ROLE.finditer(text)) and _TASK.search(text) is not None


async def json_as_tool_call(context: AgentContext, call: ModelCall, next: NextModel) -> Reply:
    """A link of the model chain, which turns a request in JSON into the `parallel_tasks` call that it means."""
    reply = await next(context, call)
    text, agent = reply.message.text, context.process
    if not (reply.stop == "end" and delegates(agent) and asks_to_delegate(text)):
        return reply
    if (arguments := _arguments_in(text)) is None:
        return reply  # the loop sends it back
    meant = ToolCall(id="", name="parallel_tasks", arguments=arguments)
    said = "" if unfenced(text).startswith("{") else text
    message = reply.message.model_copy(update={"text": said, "tool_calls": (meant,)})
    return reply.model_copy(update={"message": message, "stop": "tool_calls"})


def only_declines(text: str) -> bool:
    """Whether a reply is the delegation JSON saying that none is needed, with no answer in it."""
    said = _parsed(text) if "needs_delegation" in text and unfenced(text).startswith("{") else None
    return said is not None and unfenced(text).endswith("}") and said.keys() <= {"needs_delegation", "subtasks"}


def _arguments_in(text: str) -> str | None:
    """The arguments of the call that is meant. If they are wrong, the tool's own check tells the model how."""
    if (request := _parsed(text)) is None:
        return unfenced(text) if unfenced(text).startswith("{") else None
    flags = [str(request.pop(key)).lower() for key in list(request) if _FLAG.fullmatch(key)]
    asks = flags and {"true", "yes", "1"}.issuperset(flags)
    return json.dumps({"tasks": request["subtasks"]} if "subtasks" in request else request) if asks else None


def _parsed(text: str) -> dict[str, Any] | None:
    try:
        return dict(json.loads(object_in(text)))
    except (ValueError, RecursionError):
        return None
