"""The attachments of an agent's next request: which of them are left out for room, and the bytes of the others."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from runtime import calls
from runtime._attachment import Attachment
from runtime.agents._context import AgentContext
from runtime.agents._entries import Omitted, Warned
from runtime.agents._omissions import attachment_part, without_gone
from runtime.errors import BeamtreeError
from runtime.model import Message, Request

_SHARE_KEPT = 0.75  # of a limit that was passed. Leaving out spoils a provider's cache, so it should be rare
_WINDOW_IS_FULL = "the context window is full"


class SentAttachment(NamedTuple):
    """An attachment that is still sent.

    Attributes:
        part: The name under which it can be left out.
        is_new: No reply has followed it.
        is_given: It came with this run's task or in a message, not from a tool or an earlier turn.
    """

    attachment: Attachment
    part: str
    is_new: bool
    is_given: bool


def still_sent(context: AgentContext) -> list[SentAttachment]:
    """Those not yet left out, in the order in which they would be: oldest first, but those given to the run last."""
    if not context.process.role.attachments:
        return []
    history, found = context.history, []
    own, omitted = [context.task_message(), *history.messages], history.omitted
    replied = max((n for n, message in enumerate(own) if message.role == "assistant"), default=min(history.replies, 1))
    for messages, left_out in ((context.earlier(), omitted | context.omitted_before), (own, omitted)):
        for n, message in enumerate(messages):
            is_new, is_given = messages is own and n >= replied, messages is own and message.role == "user"
            parts = ((each, attachment_part(message, each)) for each in message.attachments)
            found += [SentAttachment(each, part, is_new, is_given) for each, part in parts if part not in left_out]
    return sorted(found, key=lambda each: (each.is_new, each.is_given))


async def leave_out(context: AgentContext, attachments: Iterable[SentAttachment], why: str) -> bool:
    """Have the model get a note in the place of each, from now on. False if there are none."""
    if parts := tuple(sorted({each.part for each in attachments})):
        warning = f"attachments were left out of what {context.process.name} sends: {why}"
        await context.commit(Omitted(parts=parts, warning=warning))
    return bool(parts)


async def keep_within_limits(context: AgentContext) -> bool:
    """Leave out what passes the limits. True if any did, and the request must be made anew."""
    limits, kept, dropped = context.limits, still_sent(context), list[SentAttachment]()

    def exceeds(share: float) -> bool:
        size = sum(each.attachment.size for each in kept)
        return len(kept) > limits.attachment_count * share or size > limits.attachment_bytes * share

    while exceeds(_SHARE_KEPT if dropped and kept and not (kept[0].is_new or kept[0].is_given) else 1):
        dropped.append(kept.pop(0))
    return await leave_out(context, dropped, "a request may hold only limits.attachment_count and attachment_bytes")


async def free_tokens(context: AgentContext, tokens: float) -> bool:
    """Leave out attachments that the model has seen, until so many tokens are free. False if there are none."""
    dropped = []
    for each in still_sent(context):
        if tokens > 0 and not each.is_new:
            dropped.append(each)
            tokens -= each.attachment.tokens
    return await leave_out(context, dropped, _WINDOW_IS_FULL)


async def leave_out_those_in(context: AgentContext, messages: Sequence[Message]) -> bool:
    """Leave out the attachments of messages that are about to be summed up, even if the model has not seen them."""
    parts = {attachment_part(message, each) for message in messages for each in message.attachments}
    return bool(parts) and await leave_out(
        context, (each for each in still_sent(context) if each.part in parts), _WINDOW_IS_FULL
    )


async def go_on_without(context: AgentContext, refused: Sequence[SentAttachment], why: str) -> bool:
    """Leave out those that the model refuses. Raises "attachment_refused" if the task came with any of them."""
    if given := [each.attachment for each in refused if each.is_given]:
        role = context.process.key.role
        remedy = f"give {role} a model that takes it, or attachments = false"
        raise BeamtreeError(
            "attachment_refused", f"the model of {role} refuses {', '.join(map(str, given))}; {remedy} ({why})"
        )
    return await leave_out(context, refused, f"the model refuses them ({why})")


def has_attachments(messages: Sequence[Message]) -> bool:
    return any(message.attachments for message in messages)


async def with_bytes(context: AgentContext, request: Request) -> Request:
    """The request with its attachments loaded, and a note for any that a parallel run has pushed out of the session.

    Raises "bad_attachment" if the task came with such a one.
    """
    wanted = dict.fromkeys(each for message in request.messages for each in message.attachments)
    loaded = {each: await calls.load_attachment(context, each) for each in wanted}
    if lost := next((x for x in context.process.assignment.attachments or () if not loaded.get(x, x)), None):
        raise BeamtreeError("bad_attachment", f"{lost} came with the task, but is no longer kept; attach it again")
    if (gone := tuple(each for each in loaded if not loaded[each])) != context.view.gone:
        context.view = context.view._replace(gone=gone)
    messages = [
        each.model_copy(update={"attachments": tuple(map(loaded.get, each.attachments))}) if each.attachments else each
        for each in without_gone(request.messages, gone)
    ]
    warnings = (f"{context.process.name} was not shown {x}: it is no longer kept" for x in gone)
    if news := [Warned(text=each) for each in warnings if each not in context.history.warnings]:
        await context.commit(*news)
    return request.model_copy(update={"messages": tuple(messages)})
