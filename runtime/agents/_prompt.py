"""An agent's system prompt: its role's, which may be a function of the run, and the runtime's own sections."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any

from runtime._recorded import Raised
from runtime.agents import _delegation as delegation
from runtime.agents._context import AgentContext
from runtime.agents._file_tools import given_files_prompt
from runtime.calls import LiveContext
from runtime.errors import UsageError
from runtime.tools import Call, import_object, outcome_of, recording, step_function


def system_prompt(context: AgentContext) -> str:
    return "\n\n".join(filter(None, _sections(context)))


async def role_prompt(context: AgentContext) -> str:
    """The role's prompt. A function is called once for each agent and its text recorded, so that it never changes."""
    role = context.process.role
    if role.prompt_function:
        function = import_object(role.prompt_function, context.run.settings.search_path)
    elif isinstance(function := role.prompt, str):
        return function
    return await context.step(f"{context.process.id}/prompt", str, partial(_call, context, function))


async def _call(context: AgentContext, function: Callable[..., str | Awaitable[str]]) -> str:
    """Call it as a tool is called: on a thread unless it is async, and with a time limit. A failure is a crash."""
    agent, (runnable, annotations) = context.process, step_function(function)
    if annotations.is_durable:
        raise UsageError("bad_role", f"the prompt of {agent.key.role} is no durable code; have it take a ToolContext")
    given = LiveContext(agent.key.session, context.run.id, agent.key, agent.id, context)
    bound = partial(function, given) if annotations.parameters else partial(function)
    call = Call(runnable, partial(recording, bound, runnable.name, Any), given, None, context.may_begin)
    with context.waiting("tool", f"prompt function {runnable.name}"):
        result = await context.services.toolbox.perform(call)
    context.check_alive()
    if result.is_error:
        raise TimeoutError(f"the prompt of {agent.key.role}: {result.text}")
    if isinstance(outcome := outcome_of(result), Raised):
        raise outcome.rebuild()
    if not isinstance(text := json.loads(outcome), str):
        raise UsageError("bad_role", f"the prompt of {agent.key.role} must return text, not {outcome:.40}")
    return text


def _sections(context: AgentContext) -> Iterator[str]:
    agent, assignment, run = context.process, context.process.assignment, context.run
    yield from (context.prompt, assignment.prompt, run.settings.instructions)
    if delegation.delegates(agent):
        why = delegation.why_cannot_delegate(context)
        yield f"You cannot delegate: {why}. Answer with what you have." if why else delegation.PROMPT
    if assignment.teammates:
        yield run.store.suppressions.prompt(agent.name, agent.level, assignment.teammates)
    yield from (given_files_prompt(context), context.memory)
    if assignment.output:  # some servers ignore the request's schema
        yield f"Answer with only JSON that fits this schema: {json.dumps(assignment.output.schema)}"
