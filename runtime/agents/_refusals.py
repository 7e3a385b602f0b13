"""Going on after a server has refused a history. What it refuses is found by asking it, not from its wording."""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial

from runtime.agents._attachments import SentAttachment, go_on_without, has_attachments, still_sent, with_bytes
from runtime.agents._compaction import compact
from runtime.agents._context import AgentContext
from runtime.agents._entries import Omitted, Probed
from runtime.agents._omissions import contents_of, describe, forms_of
from runtime.agents._summaries import may_be_overflow
from runtime.errors import BeamtreeError
from runtime.model import Message, Request
from runtime.providers import MessagesRefused

MAX_PROBES = 24  # enough to find one part in 2,000. What is not cleared by then is left out too
_PROBE_OUTPUT = 256
_MOST_NAMED = 10
_PROBE_TEXT = "Reply with one word."


async def recover(context: AgentContext, refusal: MessagesRefused, request: Request) -> bool:
    """Make the history one that the server takes. False if the cause is elsewhere, such as in the task."""
    history, task = context.history, Message(role="user", text=context.process.assignment.task)
    is_first = not history.probes
    is_accepted = partial(_is_accepted, context, request)
    if refused := await _refused_attachments(context, is_accepted):
        return await go_on_without(context, refused, refusal.message)
    if may_be_overflow(refusal) and not history.compactions:
        with suppress(MessagesRefused):  # of the request for a summary
            if await compact(context, refusal):
                return True
    if context.process.assignment.verbatim and may_be_overflow(refusal):
        raise BeamtreeError("context_overflow", refusal.message)
    contents, forms = _parts_still_sent(context, contents_of), _parts_still_sent(context, forms_of)
    if not ((suspects := {*contents, *forms}) and await is_accepted(context.messages(suspects))):
        # If the task is accepted alone, what is refused is the history as a whole, as for its number of messages.
        return len(request.messages) > 1 and await is_accepted((task,)) and await compact(context, refusal)
    groups = deque(filter(None, [contents[:-1], contents[-1:], forms]))  # the newest message is the likeliest
    probes = 1
    while groups and (probes := probes + 1) <= MAX_PROBES:
        if await is_accepted(context.messages(suspects.difference(group := groups.popleft()))):
            suspects.difference_update(group)
        elif half := len(group) // 2:
            groups.extendleft([group[half:], group[:half]])
    if named := list(describe(suspects, [*context.earlier(), Message(role="user"), *history.messages])):
        more = f" and {len(named) - _MOST_NAMED} more" if len(named) > _MOST_NAMED else ""
        warning = f"left out of what {context.process.name} sends: {'; '.join(named[:_MOST_NAMED])}{more}"
        await context.commit(Omitted(parts=tuple(sorted(suspects)), warning=f"{warning} ({refusal.message})"))
    return bool(named) or is_first  # a refusal that does not come again allows one more try


async def _is_accepted(context: AgentContext, request: Request, messages: tuple[Message, ...]) -> bool:
    cap = min(request.max_output_tokens or _PROBE_OUTPUT, _PROBE_OUTPUT)
    probe = await with_bytes(context, request.model_copy(update={"messages": messages, "max_output_tokens": cap}))
    try:
        async with context.work():
            reply, call = await context.call_internally(probe, "probe")
            await context.commit_call(Probed(usage=reply.usage, model=reply.model), call)
    except BeamtreeError as error:
        if isinstance(error, MessagesRefused) or (error.kind == "context_overflow" and has_attachments(messages)):
            return False
        raise
    return True


async def _refused_attachments(
    context: AgentContext, is_accepted: Callable[[tuple[Message, ...]], Awaitable[bool]]
) -> list[SentAttachment]:
    """The attachments that the server refuses even in a request with little else, so that length is not the cause."""

    def alone(group: Sequence[SentAttachment]) -> Awaitable[bool]:
        return is_accepted((Message(role="user", text=_PROBE_TEXT, attachments=tuple(x.attachment for x in group)),))

    if not (attached := still_sent(context)) or await alone(attached) or not await alone(()):
        return []
    groups: dict[tuple[bool, str, bool], list[SentAttachment]] = {}
    for each in attached:
        groups.setdefault((each.is_given, each.attachment.media_type, each.is_new), []).append(each)
    refused = [each for group in groups.values() if len(groups) == 1 or not await alone(group) for each in group]
    others = [each for each in attached if not each.is_given]  # if no group is refused, they are too many together
    return refused or [each for each in others if not each.is_new] or others


def _parts_still_sent(context: AgentContext, parts_of: Callable[[Message], list[str]]) -> list[str]:
    messages = context.earlier(verbatim=False)
    earlier = (part for each in messages for part in parts_of(each) if part not in context.omitted_before)
    own = (part for each in context.history.messages for part in parts_of(each))
    return [part for part in dict.fromkeys((*earlier, *own)) if part not in context.history.omitted]
