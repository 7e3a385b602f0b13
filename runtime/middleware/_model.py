"""A model call through the user's middleware, which is outside the budgets: each attempt reserves and pays anew."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from runtime._values import json_of
from runtime.calls import Caller, ModelCall, NextModel
from runtime.durable import Halted
from runtime.errors import BeamtreeError
from runtime.events import Event
from runtime.middleware._api import MiddlewareContext
from runtime.middleware._invocation import Hook, Invocation
from runtime.model import Message, Reply, Request, Usage

M = TypeVar("M", bound=BaseModel)


class ModelInvocation(Invocation[Request, Reply]):
    """One model call on its way through the middleware.

    Text is published once the middleware has returned it, and before the last attempt's "model_finished".

    If all of them let it stream, the first attempt does, and a "reset" takes back what they then change or refuse.
    """

    def __init__(self, hooks: Sequence[Hook], caller: Caller, call: ModelCall, next: NextModel) -> None:
        call.id = _id_of(caller, call)
        super().__init__(hooks, MiddlewareContext(caller, call.id, call.purpose))
        self._call = call
        self._send = next
        self._usage = Usage()
        self._model = "middleware"
        self._finished: list[Event] = []
        self._streamed: str | None = ""  # None if it broke off
        self._cut_by: BeamtreeError | None = None

    async def reply(self) -> Reply:
        self._call.is_recorded = True
        request = await self._call.load(self._call.request) if self._call.load else self._call.request
        try:
            reply = (await self.run(request)).model_copy(update={"usage": self._usage})
            self._show(reply.message.text)
        except BaseException:
            self._show("")
            raise
        finally:
            self._publish_finished()
        if self._cut_by and reply.stop == "length":
            self._call.cut = reply
            raise self._cut_by
        return reply

    async def attempt(self, request: Request) -> Reply:
        """A reply that a budget cut goes through the middleware like any other, since it may be shown as `partial`."""
        self._publish_finished()
        streams = self._call.is_answer and self.attempts == 1 and all(hook.streams for hook in self.hooks)
        call = replace(self._call, request=request, is_answer=streams, held=self._finished)
        try:
            reply, self._cut_by = await self._send(self.caller, call), None
        except BeamtreeError as error:
            if isinstance(error, Halted) or error.kind == "draining":
                self.stop = error
            if not call.cut:
                raise
            reply, self._cut_by = call.cut, error
        finally:
            if streams and call.chars:
                self._streamed = None
        self._usage, self._model = self._usage + reply.usage, reply.model
        self._streamed = reply.message.text if streams else self._streamed
        await self.caller.record_request(call.request, reply, call)
        return reply

    def passed_on(self, value: object, given: Request) -> Request:
        if not isinstance(value, Request):
            raise TypeError(f"{type(value).__name__}; next takes a Request")
        if value is given:
            return given
        request, known = _valid(value), set(map(id, given.messages))
        messages = tuple(each if id(each) in known else _valid(each) for each in request.messages)
        return request.model_copy(update={"messages": messages})

    def returned(self, value: object) -> Reply:
        if isinstance(value, str):
            return Reply(message=Message(role="assistant", text=value), stop="end", usage=Usage(), model=self._model)
        if not isinstance(value, Reply):
            raise TypeError(f"{type(value).__name__}; return a Reply, as next does, or text")
        reply = _valid(value)
        if (message := _valid(reply.message)).role != "assistant":
            raise ValueError(f"a reply whose message has the role {message.role!r}; make it 'assistant'")
        if reply.stop in ("length", "refused"):
            return reply.model_copy(update={"message": message.model_copy(update={"tool_calls": ()})})
        return reply.model_copy(update={"message": message, "stop": "tool_calls" if message.tool_calls else "end"})

    def _show(self, text: str) -> None:
        if self._call.is_answer and text != self._streamed:
            if self._streamed != "":
                self.caller.publish_nowait("reset", reason="middleware")
            if text:
                self.caller.publish_nowait("text", text=text)

    def _publish_finished(self) -> None:
        while self._finished:
            self.caller.services.bus.publish_nowait(self._finished.pop(0))


def _id_of(caller: Caller, call: ModelCall) -> str:
    """The same when the call is made again after a crash."""
    what = "" if call.is_answer else f"/{hashlib.sha256(json_of(call.request).encode()).hexdigest()[:16]}"
    return f"{caller.process.id}/{call.purpose}/{caller.replies}{what}"


def _valid(value: M) -> M:
    """`model_copy` checks nothing, and what is wrong in a reply could not be read back from the journal."""
    try:
        return value.model_validate(vars(value))
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        raise ValueError(f"a {type(value).__name__} that is not valid: {where}: {problem['msg']}") from None
