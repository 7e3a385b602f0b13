"""A model that says what it is told to. Its calls go through the real queue, retries and breaker."""

from __future__ import annotations

import asyncio
import inspect
import json
import random
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, cast, get_args

from pydantic import BaseModel
from pydantic_core import to_json

from runtime._settings import suggest
from runtime.errors import BeamtreeError, UsageError
from runtime.model import Message, Reply, Request, ToolCall, Usage
from runtime.providers import Fault, Listener

FaultKind = Literal[
    "server_error", "broken_stream", "stalled", "unreachable", "rate_limited", "bad_reply",
    "out_of_money", "bad_key", "bad_request", "context_overflow", "bad_messages", "content_filter",
]  # fmt: skip

_CHARACTERS_PER_TOKEN = 4
_BLAMES: dict[str, Literal["messages", "filter"]] = {"bad_messages": "messages", "content_filter": "filter"}
_WORDS = re.compile(r"\S+\s*|\s+")


@dataclass(frozen=True)
class Interruption:
    """Streams `after`, and then raises `error` or, without one, goes silent."""

    after: str
    error: Fault | None


Step: TypeAlias = str | BaseModel | Mapping[str, Any] | Sequence[str | ToolCall] | Interruption | Exception
Responder: TypeAlias = Callable[[Request], Step | Awaitable[Step]]


def tool_call(tool: str, /, **arguments: object) -> ToolCall:
    """A reply that calls a tool. Put several in a list to call them in parallel."""
    return ToolCall(id="", name=tool, arguments=to_json(arguments).decode())


def fault(kind: FaultKind = "server_error", *, after: str = "", retry_after: float | None = None) -> Interruption:
    """A request that fails as a provider's would, `after` streaming that text.

    "bad_messages" and "content_filter" are a "bad_request" that the request's messages may have caused.
    """
    if kind not in get_args(FaultKind):
        raise UsageError("bad_script", f"no fault is called {kind!r}; {suggest(kind, get_args(FaultKind))}")
    blame = _BLAMES.get(kind)
    error = Fault("bad_request" if blame else kind, f"a scripted {kind}", retry_after=retry_after, blame=blame)
    return Interruption(after, error)


def hang(*, after: str = "") -> Interruption:
    """A request that goes silent, `after` streaming that text, until it is cancelled or times out."""
    return Interruption(after, None)


class ScriptedModel:
    """Answers each request with the next item of `script`, or with what the function `script` returns for it.

    A reply is text; a `tool_call`, or a list of them and text; a pydantic model or a dict, sent as JSON; a `Reply`;
    a `fault` or a `hang`. An item of a list may be a function too. An exception is raised, as a bug would be.

    `faults` maps kinds of fault to the share of requests that meet them, drawn from `seed`; those use up no reply.
    It may be changed at any time: `model.faults = {"server_error": 1}` is an outage.
    """

    def __init__(
        self,
        script: Iterable[Step | Responder] | Step | Responder,
        *,
        delay: float = 0.0,
        faults: Mapping[FaultKind, float] | None = None,
        seed: int = 0,
    ) -> None:
        self.requests: list[Request] = []
        self.delay = delay
        self.faults = dict(faults or {})
        for kind in self.faults:
            fault(kind)
        self._random = random.Random(seed)
        self._respond: Responder = script if callable(script) else self._next_of_list
        many = isinstance(script, Iterable) and not isinstance(script, str | BaseModel | Mapping)
        self._steps: Iterator[Step | Responder] = iter(cast(Any, script) if many else [script])
        self._calls_made = 0

    async def send(self, model: str, request: Request, listener: Listener) -> Reply:
        self.requests.append(request)
        step = self._injected() or self._respond(request)
        if inspect.isawaitable(step):
            step = await step
        await asyncio.sleep(self.delay)
        if isinstance(step, BeamtreeError) and not isinstance(step, Fault):
            raise Fault(step.kind, step.message)
        if isinstance(step, Exception):
            raise step
        if isinstance(step, Interruption):
            await _stream(step.after, listener)
            if step.error is None:
                await asyncio.Event().wait()
            assert step.error
            raise step.error.reworded(step.error.message)  # a fresh one, since a step may be used again
        reply = step if isinstance(step, Reply) else _reply(self._message(step), request, model)
        await _stream(reply.message.text, listener)
        return reply

    def _injected(self) -> Interruption | None:
        chance = self._random.random()
        for kind, share in self.faults.items():
            if (chance := chance - share) < 0:
                return fault(kind, after="This reply breaks " if kind in ("broken_stream", "stalled") else "")
        return None

    def _next_of_list(self, request: Request) -> Step | Awaitable[Step]:
        step = next(self._steps, None)
        if step is None:
            raise Fault("script_exhausted", f"the script has no reply for request {len(self.requests)}; add one")
        return step(request) if callable(step) else step

    def _message(self, step: object) -> Message:
        if isinstance(step, Message):
            return step
        if isinstance(step, BaseModel | Mapping) and not isinstance(step, ToolCall):
            return Message(role="assistant", text=to_json(step).decode())
        parts = list(step) if isinstance(step, list | tuple) else [step]
        if not all(isinstance(part, str | ToolCall) for part in parts):
            raise UsageError("bad_script", f"{step!r} is no reply; use text, tool_call(), a pydantic model or fault()")
        calls = tuple(self._with_id(part) for part in parts if isinstance(part, ToolCall))
        return Message(role="assistant", text="".join(p for p in parts if isinstance(p, str)), tool_calls=calls)

    def _with_id(self, call: ToolCall) -> ToolCall:
        self._calls_made += 1
        return call if call.id else call.model_copy(update={"id": f"call_{self._calls_made}"})


def _reply(message: Message, request: Request, model: str) -> Reply:
    """Like a real model, it counts tokens and stops at the output cap."""
    tools = "".join(tool.description + json.dumps(tool.parameters) for tool in request.tools)
    read = _tokens(len(request.system) + len(tools) + sum(map(_length, request.messages)))
    read += sum(each.tokens for message in request.messages for each in message.attachments)
    written, cap = _tokens(_length(message)), request.max_output_tokens
    if cap is not None and written > cap:
        cut = Message(role="assistant", text=message.text[: cap * _CHARACTERS_PER_TOKEN])
        return Reply(message=cut, stop="length", usage=Usage(input_tokens=read, output_tokens=cap), model=model)
    usage = Usage(input_tokens=read, output_tokens=written)
    return Reply(message=message, stop="tool_calls" if message.tool_calls else "end", usage=usage, model=model)


def _length(message: Message) -> int:
    return len(message.text) + sum(len(call.name) + len(call.arguments) for call in message.tool_calls)


def _tokens(characters: int) -> int:
    return max(1, characters // _CHARACTERS_PER_TOKEN)


async def _stream(text: str, listener: Listener) -> None:
    for word in _WORDS.findall(text):
        await listener.text(word)
