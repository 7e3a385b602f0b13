"""The agent loop.

Each pass reads the history and does the one thing that is missing, so resuming is no different from carrying on.
"""

from __future__ import annotations

from contextlib import closing, nullcontext
from functools import partial
from typing import Any

from runtime import calls
from runtime._call_ids import call_ids, with_unique_ids
from runtime._values import json_of
from runtime.agents import _delegation as delegation
from runtime.agents._attachments import go_on_without, has_attachments, keep_within_limits, still_sent, with_bytes
from runtime.agents._body import Body
from runtime.agents._command import command_slot
from runtime.agents._compaction import compact, make_room
from runtime.agents._context import AgentContext
from runtime.agents._corrections import correction_for, may_be_a_request
from runtime.agents._delegation import json_as_tool_call
from runtime.agents._entries import BODY, Replied
from runtime.agents._memory import recall
from runtime.agents._output import unfenced
from runtime.agents._prompt import role_prompt, system_prompt
from runtime.agents._refusals import recover
from runtime.agents._tool_calls import answer_open_calls, tools_of, tools_to_answer_with
from runtime.agents._waits import Diverged, closing_questions, wait_for_operator, wait_out_suppression
from runtime.durable import Halted
from runtime.errors import BeamtreeError
from runtime.model import Message, Reply, Request, Usage
from runtime.providers import MessagesRefused

_call_model = calls.chain(
    calls.model_suppression,
    json_as_tool_call,
    calls.model_middleware,
    calls.budget,
    calls.model_events,
    last=calls.send,
)


async def answer(context: AgentContext) -> tuple[str, str | None]:
    """The whole answer, and any warning about it. Raises BeamtreeError if there can be none."""
    while True:
        try:
            return await _work(context)
        except Diverged as diverged:
            await wait_for_operator(context, diverged.question)
        except Halted as halt:
            if halt.status != "suppressed" or not await wait_out_suppression(context):
                raise


async def _work(context: AgentContext) -> tuple[str, str | None]:
    agent, history = context.process, context.history
    if agent.role.memory:
        context.memory = await recall(context)
    body, is_workflow = context.run.body_of(agent.key.role), agent.is_workflow
    if not (body or is_workflow):
        context.prompt = await role_prompt(context)
    has_read = False  # once between two model calls, or a fast sender would leave no time for the model
    while True:
        may_read, has_read = not has_read, False
        if history.open_calls():
            await answer_open_calls(context, await tools_to_answer_with(context))
        elif history.unread and may_read and history.inbox() and not is_workflow:
            await context.read_inbox()
            has_read = True
        elif history.answer:
            if (correction := correction_for(context, history.answer)) is None:
                text = history.answer.message.text
                doubt = (
                    f"the answer of {agent.name} may be a request to delegate"
                    if may_be_a_request(context, text)
                    else None
                )
                return unfenced(text) if agent.assignment.output else text, doubt or _budget_warning(context)
            await context.commit(correction)
        elif stop := _limit_reached(context):
            if results := delegation.results_so_far(agent):
                warning = f"{agent.name} kept delegating and gave no answer of its own ({stop.message})"
                return f"Note: {warning}. Its subagents' results:\n\n{results}", warning
            raise stop
        elif body or is_workflow:
            if context.run.origin and not is_workflow:
                await calls.approve_body(context, starts_over=bool(history.kept_at and not history.exchanges))
            slot = command_slot(context) if agent.role.command else nullcontext()
            async with slot, nullcontext() if is_workflow else context.work():  # a drain waits only for its steps
                call = context.model_call(Request(messages=()))
                await _commit(context, await calls.model_suppression(context, call, partial(_run_body, body)), call)
        else:
            await _ask_model(context)


def _budget_warning(context: AgentContext) -> str | None:
    """The warning for code whose model calls, if it made any, no budget has counted. Its own answer counts as one."""
    agent, history = context.process, context.history
    made_calls = history.kept_at or history.model_calls > history.replies  # a retry does not count those that it kept
    if not (agent.is_code and context.budgets.has_limit) or agent.children or made_calls:
        return None
    remedy = "if it calls a model, have it use ctx.openai_client(), ctx.anthropic_client() or the endpoint's address"
    return f"{agent.name} ran under a budget, but made no model call that the budget could count; {remedy}"


def _limit_reached(context: AgentContext) -> BeamtreeError | None:
    history, limits = context.history, context.limits
    if history.replies - history.kept_replies >= limits.steps_per_agent:
        return BeamtreeError("step_limit", f"no answer after {history.replies} steps; raise limits.steps_per_agent")
    if history.stalls >= limits.steps_without_progress:
        why = f"{history.stalls} steps in a row only repeated earlier tool calls, with the same results"
        return BeamtreeError("no_progress", f"{why}; mend the tool or the prompt")
    if (count := history.failed_delegations) > limits.repairs:
        return BeamtreeError("bad_delegation", f"{count} delegations in a row failed: {history.last_round[-1][1].text}")
    return None


async def _run_body(body: Body | None, context: Any, _: calls.ModelCall) -> Reply:
    agent = context.process
    if body is None or agent.is_workflow:
        value = await context.run.run_durable_body(context, agent.key.role)
    else:
        what = f"the {'command' if agent.role.command else 'body'} of {agent.key.role}"
        with context.waiting("working", what), closing(calls.BodyContext(context)) as given:
            value = await body(agent.task_for(body), given)
        if agent.history.questions:
            await context.commit_steps(closing_questions(context))
    text = "" if value is None else value if isinstance(value, str) else json_of(value)
    return Reply(message=Message(role="assistant", text=text), stop="end", usage=Usage(), model=BODY)


async def _ask_model(context: AgentContext) -> None:
    call = context.model_call(await _request(context))
    call.is_from_history = True
    if await make_room(context, call.request):
        return
    if has_attachments(call.request.messages):
        if await keep_within_limits(context):
            return
        call.load = partial(with_bytes, context)
    try:
        async with context.work():
            await _commit(context, await _call_model(context, call), call)
    except BeamtreeError as error:
        if call.cut:  # it is paid for
            await _commit(context, call.cut, call)
        if isinstance(error, MessagesRefused):
            can_go_on = call.cut or await recover(context, error, call.request)
        elif error.kind == "attachment_refused":
            can_go_on = await go_on_without(context, still_sent(context), error.message)
        else:
            can_go_on = error.kind == "context_overflow" and (call.cut or await compact(context))
        if not can_go_on:
            raise


async def _commit(context: AgentContext, reply: Reply, call: calls.ModelCall) -> None:
    if reply.message.tool_calls:
        # Unique in the whole run too, since an operator approves a call by its run and id.
        taken = context.run.call_ids, call_ids(context.view.conversation(context.history))
        reply = with_unique_ids(reply, *taken, all_new=context.run.forgets_calls)
        context.run.call_ids.update(each.id for each in reply.message.tool_calls)
    record = context.record_of(Replied(reply=reply, had_tokens=call.had_tokens), call)
    if context.middleware or context.process.awaited_by or call.cut:  # a link or a summary may act before any commit
        await context.commit(*record)
    else:  # an intent or the outcome follows at once. That is waited for, and the two share a write to disk
        context.commit_nowait(*record)


async def _request(context: AgentContext) -> Request:
    assignment, role = context.process.assignment, context.process.role
    schema = assignment.output.schema if assignment.output else None
    options = {"max_output_tokens": role.max_output_tokens, "temperature": role.temperature, "output_schema": schema}
    given: dict[str, Any] = {name: each for name, each in options.items() if each is not None}
    return Request(  # pydantic keeps a set of the fields that are given, so only those that differ are
        system=system_prompt(context),
        messages=context.messages(),
        tools=tuple(tool.schema for tool in (await tools_of(context, offered=True)).values()),
        **given,
    )
