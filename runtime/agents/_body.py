"""A role's body: the user's own async function, in the place of a model."""

from __future__ import annotations

import inspect

from runtime._values import json_of
from runtime.agents._context import AgentContext
from runtime.calls import ModelCall
from runtime.errors import UsageError
from runtime.model import Message, Reply, Usage
from runtime.tools import ToolContext, import_object


async def run_body(context: AgentContext, _: ModelCall) -> Reply:
    agent, assignment, body = context.process, context.process.assignment, context.process.role.body
    function = import_object(body, context.run.settings.search_path) if isinstance(body, str) else body
    not_async = UsageError("bad_role", f"the body of {agent.key.role} must be an async function of the task")
    if not callable(function):
        raise not_async
    told = (message.text for message in context.history.messages if message.role == "user")
    arguments: list[object] = ["\n\n".join(filter(None, [assignment.context, assignment.task, *told]))]
    parameters = inspect.signature(function).parameters.values()
    if sum(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters) > 1:
        arguments.append(ToolContext(agent.key.session, context.run.id, agent.key, agent.id))
    with context.waiting("working", f"the body of {agent.key.role}"):
        if not inspect.isawaitable(running := function(*arguments)):
            raise not_async
        value = await running
    text = "" if value is None else value if isinstance(value, str) else json_of(value)
    return Reply(message=Message(role="assistant", text=text), stop="end", usage=Usage(), model="body")
