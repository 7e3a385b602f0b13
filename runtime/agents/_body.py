"""A role's body: the user's own async function, in the place of the model loop."""

from __future__ import annotations

import inspect

import pydantic_core

from runtime.agents._incarnation import Incarnation
from runtime.errors import UsageError
from runtime.model import Message, Reply, Usage
from runtime.tools import ToolContext, import_object


async def run_body(agent: Incarnation) -> Reply:
    task, assignment, body = agent.task, agent.task.assignment, agent.task.role.body
    function = import_object(body, agent.crew.search_path) if isinstance(body, str) else body
    if not callable(function):
        raise _not_async(task.key.role)
    steered = (message.text for message in agent.history.messages if message.role == "user")
    arguments: list[object] = ["\n\n".join(filter(None, [assignment.context, assignment.task, *steered]))]
    parameters = inspect.signature(function).parameters.values()
    if sum(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters) > 1:
        arguments.append(ToolContext(task.key.session, agent.crew.run, task.key, task.id))
    with agent.waiting("working", f"the body of {task.key.role}"):
        if not inspect.isawaitable(running := function(*arguments)):
            raise _not_async(task.key.role)
        value = await running
    text = (
        ""
        if value is None
        else value
        if isinstance(value, str)
        else pydantic_core.to_json(value, fallback=str).decode()
    )
    return Reply(message=Message(role="assistant", text=text), stop="end", usage=Usage(), model="body")


def _not_async(role: str) -> UsageError:
    return UsageError("bad_role", f"the body of {role} must be an async function of the task")
