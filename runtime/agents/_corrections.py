"""What is wrong with an answer, in words for the model that gave it."""

from __future__ import annotations

from runtime.agents import _delegation as delegation
from runtime.agents._context import AgentContext
from runtime.agents._delegation import asks_to_delegate, may_ask_to_delegate, only_declines
from runtime.agents._entries import Corrected
from runtime.agents._output import Doubtful, unfenced
from runtime.agents._role import is_code
from runtime.errors import BeamtreeError
from runtime.model import Reply
from runtime.providers import MEND_JSON

_CUT_OFF = "Your reply was cut off at the output limit, so it was not used. Answer again, much more briefly."
_CAN_DELEGATE = "Call the tool task or parallel_tasks, or give your own answer."
_CANNOT_DELEGATE = "You cannot delegate now, so give your own answer."


def correction_for(context: AgentContext, answer: Reply) -> Corrected | None:
    """What to tell the model, if its answer will not do. Raises once `limits.repairs` are used up."""
    agent, history, output = context.process, context.history, context.process.assignment.output
    last_chance = history.corrections >= context.limits.repairs
    if answer.stop == "refused":
        raise BeamtreeError("refused", f"{answer.model} refused to answer: {answer.message.text[:200]!r}")
    if answer.stop == "length":
        if last_chance or history.was_cut_off:
            raise BeamtreeError("truncated", "the answer was cut off at the output cap; raise max_output_tokens")
        return Corrected(text=_CUT_OFF)
    declines = delegation.delegates(agent) and output is None and only_declines(answer.message.text)
    if (declines or not answer.message.text.strip()) and not (history.had_tokens or is_code(agent.role)):
        if last_chance:
            raise BeamtreeError("empty_answer", f"{answer.model} keeps replying with nothing; try another model")
        return Corrected(text=f"Your reply {'held no answer' if declines else 'was empty'}. Give your answer now.")
    may_doubt = not (last_chance or history.doubted or is_code(agent.role))
    if output is None:
        return _for_delegation_request(context, answer, last_chance=last_chance, may_doubt=may_doubt)
    fault = output.fault_in(unfenced(answer.message.text))
    if fault is None or (isinstance(fault, Doubtful) and not may_doubt):
        return None
    if last_chance or is_code(agent.role):
        raise BeamtreeError("invalid_output", f"the answer does not fit its schema: {fault}")
    return Corrected(text=f"That answer is not valid: {fault}\n{MEND_JSON}", doubt=isinstance(fault, Doubtful))


def _for_delegation_request(
    context: AgentContext, answer: Reply, *, last_chance: bool, may_doubt: bool
) -> Corrected | None:
    """The correction for a request to delegate that could not be made a tool call."""
    agent, text = context.process, answer.message.text
    if not agent.role.can_delegate or is_code(agent.role):
        return None
    remedy = (
        _CANNOT_DELEGATE
        if not delegation.delegates(agent) or delegation.why_cannot_delegate(context)
        else _CAN_DELEGATE
    )
    if asks_to_delegate(text):
        if last_chance:
            raise BeamtreeError("bad_delegation", f"{answer.model} keeps asking for subagents in place of an answer")
        return Corrected(text=f"A request to delegate is no answer. {remedy}")
    if may_doubt and may_be_a_request(context, text):
        return Corrected(text=f"If that was your answer, give it again. It started no subagent. {remedy}", doubt=True)
    return None


def may_be_a_request(context: AgentContext, text: str) -> bool:
    role = context.process.role
    is_free_text = not (is_code(role) or context.process.assignment.output)
    return role.can_delegate and is_free_text and may_ask_to_delegate(text, context.run.roles)
