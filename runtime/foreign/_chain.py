"""A program's model call on the chain of our own agents' calls, and its reply in the program's protocol."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from runtime import calls
from runtime._call_ids import with_unique_ids
from runtime.agents import AgentContext
from runtime.foreign._protocols import MALFORMED, Json, ParsedBody, Protocol
from runtime.model import Reply
from runtime.providers import VerbatimReply, VerbatimRequest, parse_json
from runtime.subsumption import SubsumptionLayer


class WireReply(NamedTuple):
    """A reply as the program is to hear it. It has its `events` if they are a server's, unchanged."""

    whole: Json
    events: list[bytes] | None = None


@dataclass(slots=True, kw_only=True)
class ProgramCall(calls.ModelCall):
    """A program's model call. Its reply is not the agent's answer: that is what the program makes of it.

    Attributes:
        answers: Each reply that a server gave, of which a middleware may return any.
    """

    protocol: Protocol
    reading: ParsedBody
    headers: dict[str, str]
    answers: list[tuple[Reply, WireReply]]


def new_call(context: AgentContext, protocol: Protocol, reading: ParsedBody, headers: dict[str, str]) -> ProgramCall:
    """Raises UsageError, "wrong_protocol"."""
    agent, request = context.process, reading.request
    if (most := agent.role.max_output_tokens) and (request.max_output_tokens or most + 1) > most:
        request = request.model_copy(update={"max_output_tokens": most})
    return ProgramCall(
        request,
        context.services.providers.speaking(agent.models, protocol.api),
        SubsumptionLayer.of(agent.level),
        is_answer=False,
        event_id=os.urandom(6).hex(),
        least_output=reading.thinking + calls.LEAST_OUTPUT,  # a library's own cap is often the model's highest
        protocol=protocol,
        reading=reading,
        headers=headers,
        answers=[],
    )


async def complete(context: AgentContext, call: ProgramCall) -> tuple[Reply, WireReply]:
    """Raises BeamtreeError."""
    reply = await _chain(context, call)
    for given, answer in reversed(call.answers):
        if given.stop == reply.stop and given.message == reply.message:
            return reply, answer
    reply = with_unique_ids(reply)  # a middleware's own calls may have no ids
    sent = call.answers[-1][1].whole if call.answers else {}
    return reply, WireReply(sent | call.protocol.write(reply, call.reading.short or call.reading.body))


async def _send(caller: calls.Caller, call: ProgramCall) -> Reply:
    protocol, request = call.protocol, call.request
    body, choices = protocol.rewrite(call.reading, request), call.reading.choices
    call.request = VerbatimRequest(**vars(request), api=protocol.api, body=body, headers=call.headers, choices=choices)
    try:
        reply = await calls.send(caller, call)
    finally:
        call.request = request
    if not isinstance(reply, VerbatimReply):
        return reply
    events, reply = reply.events, Reply(message=reply.message, stop=reply.stop, usage=reply.usage, model=reply.model)
    with suppress(*MALFORMED):  # in a part that only the program reads. The reply is paid for, so it is written anew
        whole = protocol.assemble(parse_json(b"[%b]" % b",".join(events)), reply)
        if choices > 1:
            reply = reply.model_copy(update={"message": protocol.first_choice(whole)})
        call.answers.append((reply, WireReply(whole, events)))
    return reply


_chain = calls.chain(calls.model_suppression, calls.model_middleware, calls.budget, calls.model_events, last=_send)
