"""One run of the user's code, as its model calls show it: what is done for each, and what a failure ends."""

from __future__ import annotations

import asyncio
import hashlib
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

from runtime.agents import AgentContext, wait_out_suppression
from runtime.durable import Halted
from runtime.errors import BeamtreeError, UsageError
from runtime.foreign._chain import WireReply, complete, new_call
from runtime.foreign._conversations import Conversations, PlannedRequest
from runtime.foreign._protocols import OVERFLOW, Json, ParsedBody, Protocol
from runtime.foreign._retries import EndpointCall, EndpointCalls
from runtime.foreign._stored_responses import StoredResponses
from runtime.providers import serialise

MOST_CALLS = 1_000  # at once, as many as an SDK's pool has connections
MOST_OVERFLOWS = 20  # in a row


class EndpointRequest(NamedTuple):
    """A request. `content` is its body as it came; `attempt` is how often the SDK says that it sent it before."""

    protocol: Protocol
    content: bytes
    body: Json
    headers: dict[str, str]
    attempt: int


BodyOrError = bytes | BeamtreeError
"""The body of the response, or why there is none."""


class Program:
    """A body, which runs in the task `body`; or else the tool call or the step `scope`.

    `pause` and `stored` are the whole agent's.
    """

    def __init__(
        self,
        context: AgentContext,
        pause: asyncio.Lock,
        stored: StoredResponses,
        scope: str,
        body: asyncio.Task[Any] | None,
    ) -> None:
        self._context = context
        self._pause = pause
        self._stored = stored
        self._body = body
        self._conversations = Conversations(context, scope)
        self._calls = EndpointCalls[BodyOrError]()
        self._cancelled_for: BeamtreeError | None = None
        self._is_over = False
        self._overflows: dict[bytes, BeamtreeError] = {}  # by request, since the last reply

    def call(self, asked: EndpointRequest) -> EndpointCall[BodyOrError]:
        """The call that answers a request. Raises BeamtreeError to refuse it, which ends nothing."""
        if self._is_over or self._cancelled_for or not self._context.alive:
            raise UsageError("not_working", "the code that this endpoint served has ended")
        digest = hashlib.sha256(asked.content).digest() + asked.protocol.name.encode()
        if call := self._calls.retried(digest, asked.attempt):
            return call
        if len(self._calls.under_way) >= MOST_CALLS:
            raise BeamtreeError("busy", f"this agent has {MOST_CALLS:,} model calls under way; wait for some to end")
        reading = asked.protocol.read(asked.body)
        result = self._context.start_branch(self._respond(asked, reading, digest))
        return self._calls.add(digest, asked.attempt, result)

    def close(self) -> None:
        """In the body's task, as it ends. A drain lets the calls that are paid for be recorded."""
        self._is_over = True
        if not self._context.services.drain.begun:
            for call in self._calls.under_way:
                call.result.cancel()
        if self._cancelled_for and self._body:
            self._body.uncancel()
            self._context.check_alive()
            raise self._cancelled_for
        if self._overflows and self._body and self._context.alive and not self._body.cancelling():
            self._context.fail(self._overflows.popitem()[1])  # it did not get past that, and nor would a restart
            self._context.check_alive()

    async def _respond(self, asked: EndpointRequest, reading: ParsedBody, digest: bytes) -> BodyOrError:
        """Any other exception, such as a middleware's, is the agent's crash."""
        if repeated := self._overflows.get(digest):
            self._end_for(repeated)
            return repeated
        earlier = list(self._overflows)
        try:
            answer = await self._answer(asked, reading)
        except BeamtreeError as error:
            self._context.check_alive()
            if error.kind == OVERFLOW and len(self._overflows) < MOST_OVERFLOWS:
                self._overflows[digest] = error  # the program may shorten its history, as our own agents do
            else:
                self._end_for(error)
            return error
        for each in earlier:
            self._overflows.pop(each, None)
        if not asked.body.get("stream"):
            return serialise(answer.whole)
        if answer.events:
            return asked.protocol.stream(answer.events, asked.body)
        return asked.protocol.stream_of(answer.whole, asked.body)

    async def _answer(self, asked: EndpointRequest, reading: ParsedBody) -> WireReply:
        async with self._conversations.turn(asked.protocol.name, asked.body) as turn:
            if turn.recorded is not None:
                return WireReply(turn.recorded)
            if turn.body is not asked.body:
                reading = asked.protocol.read(turn.body)
            whole_body = turn.whole_body if self._body else partial(self._stored.whole_body, asked.body)
            reading = asked.protocol.spelled_out(reading, whole_body)
            while True:
                try:
                    answer = await self._call_model(asked, reading, turn)
                    if not self._body and asked.protocol.name == "responses":
                        self._stored.add(reading.body, answer.whole)
                    return answer
                except Halted as halt:
                    if halt.status != "suppressed" or not await self._wait_out_suppression():
                        raise

    async def _call_model(self, asked: EndpointRequest, reading: ParsedBody, turn: PlannedRequest) -> WireReply:
        context = self._context
        call = new_call(context, asked.protocol, reading, asked.headers)
        call.within_work = self._body is None  # a body can be taken up again at this call, but a tool cannot
        try:
            async with nullcontext() if call.within_work else context.work():
                reply, answer = await complete(context, call)
                await turn.commit(answer.whole, reply, call)
                return answer
        except BeamtreeError:
            if call.cut:  # it is paid for
                await turn.commit(None, call.cut, call)
            raise
        finally:
            context.end_work()

    async def _wait_out_suppression(self) -> bool:
        async with self._pause:  # an agent waits for its suppressor in one place
            return await wait_out_suppression(self._context)

    def _end_for(self, error: BeamtreeError) -> None:
        """Before the program hears of it, since that might swallow the error, or crash and be restarted."""
        is_stopping = error.kind in ("draining", "stopped") and self._context.services.drain.begun
        if not (is_stopping or error.kind == "diverged"):
            self._context.fail(error)
        elif self._body and not (self._is_over or self._cancelled_for):
            self._cancelled_for = error
            self._body.cancel()
