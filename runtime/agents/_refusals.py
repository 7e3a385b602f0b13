"""Finds the parts of a history that a server refuses, by asking it. No wording of an error is relied on."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from runtime.agents._context import AgentContext
from runtime.agents._entries import Omitted, Probed
from runtime.agents._omissions import content_of, describe, form_of
from runtime.model import Message, Request
from runtime.providers import MessagesRefused

MAX_PROBES = 24  # enough to find one part in 2,000. What is not cleared by then is left out too
_PROBE_OUTPUT = 256
_MOST_NAMED = 10


async def leave_out_refused(context: AgentContext, refusal: MessagesRefused, request: Request) -> bool:
    """Leave out as little as the server will take. False if the history is not to blame, as when the task is."""
    earlier, own, cap = context.earlier(), context.history.messages, request.max_output_tokens or _PROBE_OUTPUT

    def still_sent(part_of: Callable[[Message], str | None]) -> list[str]:
        parts = [*(part for part in map(part_of, earlier) if part not in context.omitted_before), *map(part_of, own)]
        return [part for part in dict.fromkeys(parts) if part and part not in context.history.omitted]

    async def works(leaving_out: set[str]) -> bool:
        changes = {"messages": context.messages(leaving_out), "max_output_tokens": min(cap, _PROBE_OUTPUT)}
        try:
            async with context.work():
                reply, call = await context.call_aside(request.model_copy(update=changes))
                await context.commit_call(Probed(usage=reply.usage), call)
        except MessagesRefused:
            return False
        return True

    contents, forms = still_sent(content_of), still_sent(form_of)
    if not (suspects := {*contents, *forms}) or not await works(suspects):
        return False
    groups = deque(filter(None, [contents[:-1], contents[-1:], forms]))  # the newest message is the likeliest
    probes = 1
    while groups and (probes := probes + 1) <= MAX_PROBES:
        if await works(suspects.difference(group := groups.popleft())):
            suspects.difference_update(group)
        elif half := len(group) // 2:
            groups.extendleft([group[half:], group[:half]])
    if named := list(describe(suspects, [*earlier, Message(role="user"), *own])):
        more = f" and {len(named) - _MOST_NAMED} more" if len(named) > _MOST_NAMED else ""
        warning = f"left out of what {context.process.name} sends: {'; '.join(named[:_MOST_NAMED])}{more}"
        await context.commit(Omitted(parts=tuple(sorted(suspects)), warning=f"{warning} ({refusal.message})"))
    return bool(named)
