"""Keeps a conversation inside the model's context window, by putting a summary in the place of its older turns."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

from runtime.agents._attachments import free_tokens, leave_out_those_in
from runtime.agents._context import AgentContext
from runtime.agents._conversation import summary_briefing
from runtime.agents._entries import Compacted
from runtime.agents._omissions import without
from runtime.agents._summaries import USABLE_SHARE, Condenser, most_words, room_for_input
from runtime.agents._todos import reminder
from runtime.errors import BeamtreeError
from runtime.model import Message, Request
from runtime.providers import MessagesRefused, estimate_tokens

MAX_COMPACTIONS = 2  # between two replies: the first keeps the latest turns, the second keeps none
_CHARS_PER_TOKEN = 2.5
_ROOM_AFTER = 0.75  # of what may be filled, once attachments have been left out
_PROMPT = (
    "Summarise this record of an agent's work, so that the agent can carry on from the summary alone. Keep its "
    "instructions, findings, decisions, names, numbers and handles, and say which actions are already done."
)
_MAILBOX_PROMPT = "Summarise these messages to an agent. Keep their order, and all that they ask, change or withdraw."


async def make_room(context: AgentContext, request: Request) -> bool:
    """Compact if the request nearly fills a window that is known. True if the request must be made anew."""
    if (room := room_for_input(context)) is None or (tokens := estimate_tokens(request)) <= room * USABLE_SHARE:
        return False
    if await free_tokens(context, tokens - room * USABLE_SHARE * _ROOM_AFTER) or await compact(context):
        return True
    if context.process.assignment.verbatim and tokens > room:
        raise BeamtreeError("context_overflow", f"about {tokens} tokens do not fit the model's room for {room}")
    return False


async def compact(context: AgentContext, refusal: MessagesRefused | None = None) -> bool:
    """Sum up what precedes the task, and the agent's own older turns. False if no more can be done.

    Messages from the mailbox stay word for word and in order, unless they alone still fill the window. Before all
    that, the attachments that the model has seen are left out.
    """
    if await free_tokens(context, math.inf):
        return True
    history, earlier = context.history, context.earlier(verbatim=False)
    kept = 0 if history.compactions else _worth_keeping(history.messages, earlier)
    of_mailbox = _too_long_to_keep(context) if history.compactions == MAX_COMPACTIONS else 0
    older = [Message(role="user", text=text) for text in history.read[:of_mailbox]]
    older = older or [*earlier, *history.messages[: len(history.messages) - kept]]
    if not older or (history.compactions >= MAX_COMPACTIONS and not of_mailbox):
        return False
    summed_up = history.messages if of_mailbox else older
    if await leave_out_those_in(
        context, [each for each in summed_up if each.role == ("user" if of_mailbox else "tool")]
    ):
        return True
    carried = _summary_to_carry(context, older)
    older = older[len(summary_briefing(carried)) :]
    record = "\n".join(map(_as_text, without(context.omitted_before | history.omitted, older)))
    condenser = Condenser(context, _MAILBOX_PROMPT if of_mailbox else _PROMPT, most_words(context, len(record)))
    summary, warning = await condenser.summary(record, short=bool(of_mailbox)), None
    if summary and (refusal or condenser.in_pieces):
        called = Counter(each.name for message in older for each in message.tool_calls)
        summary += "".join(f"\nCalls of {name} already made: {count}." for name, count in called.items())
    if summary and refusal:
        warning = f"{len(older)} messages of {context.process.name} were summarised ({refusal.message})"
    summary = summary and f"{carried}\n\n{summary}".lstrip()
    await context.commit(
        Compacted(summary=summary, kept=kept, reminder=reminder(history.todos), of_mailbox=of_mailbox, warning=warning)
    )
    if summary:
        await context.publish("compacted")
    return True


def _summary_to_carry(context: AgentContext, older: Sequence[Message]) -> str:
    """The last summary, while it is short beside the rest: a summary of a summary loses more."""
    history = context.history
    if history.compactions or not history.summary:
        return ""
    return history.summary if 3 * len(history.summary) <= sum(len(_as_text(each)) for each in older) else ""


def _worth_keeping(messages: Sequence[Message], earlier: Sequence[Message]) -> int:
    """How many of the latest messages make up a quarter of the whole, never parting a result from its call."""
    allowance = sum(len(_as_text(message)) for message in (*earlier, *messages)) // 4
    kept = 0
    for count, message in enumerate(reversed(messages), 1):
        if (allowance := allowance - len(_as_text(message))) < 0:
            break
        if message.role == "assistant":
            kept = count
    return kept


def _too_long_to_keep(context: AgentContext) -> int:
    """How many of the messages from the mailbox go, so that a quarter of the window, or of them, is left."""
    read, room = context.history.read, room_for_input(context)
    allowance = (room * _CHARS_PER_TOKEN if room else sum(map(len, read))) / 4
    return sum(size > allowance for size in accumulate(map(len, reversed(read))))


def _as_text(message: Message) -> str:
    calls = (f"\ncalled {call.name}({call.arguments})" for call in message.tool_calls)
    attached = (f"\nattached {each}" for each in message.attachments)
    return f"{message.role}: {message.text}{''.join((*calls, *attached))}"
