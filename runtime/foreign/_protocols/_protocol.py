"""What the protocols share: a body read as a Request, and a middleware's changes to that written back.

Only what a middleware changed is written anew. All else stays as the program wrote it, known to us or not.
"""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from runtime.errors import UsageError
from runtime.model import Message, Reply, Request, ToolSchema
from runtime.providers import Api, encode, parse_json, serialise

Json = dict[str, Any]

PROGRAM = "program"
"""In the place of a model's name, on the reasoning that is read from a request."""

OVERFLOW = "context_overflow"
ONE_LINE = bytes.maketrans(b"\r\n", b"  ")  # an event's data may have come in several
MALFORMED = (ValueError, LookupError, TypeError, AttributeError)


class MessageSource(NamedTuple):
    """A message, and the items of the body that it was read from."""

    message: Message
    items: list[Json]


@dataclass(frozen=True, slots=True)
class ParsedBody:
    """A body, and the same as a Request.

    Attributes:
        choices: How many replies it asks for. The request's output cap is for all of them.
        thinking: The tokens for thinking that it asks for, which its output cap must pass.
        short: The same request, which only names what the server knows of its conversation.
    """

    body: Json
    request: Request
    sources: Sequence[MessageSource]
    choices: int = 1
    thinking: int = 0
    short: Json | None = None


class Protocol(ABC):
    """The server's side of one model API. A `whole` is the body of a reply that is not streamed."""

    name: Literal["chat", "responses", "messages"]
    api: Api
    path: str

    def read(self, body: Json) -> ParsedBody:
        """Raises UsageError, "bad_request"."""
        try:
            return self._read(body)
        except MALFORMED as error:
            lacks = f"it lacks {error}" if isinstance(error, KeyError) else "a field has the wrong type"
            raise UsageError("bad_request", f"this is no request for {self.path}: {lacks}") from None

    def spelled_out(self, reading: ParsedBody, whole_body: Callable[[], Json]) -> ParsedBody:
        """With all its conversation, which budgets, middleware and scripts must see. `whole_body` gives that."""
        return reading

    def rewrite(self, reading: ParsedBody, request: Request) -> Json:
        """The body, with what `request` has changed. The output cap is left to the provider's code."""
        body, read = reading.short or reading.body, reading.request
        if request.messages != read.messages or request.system != read.system:
            items = [item for each in self._paired(reading.sources, request.messages) for item in each]
            system = None if request.system == read.system else request.system
            body = self._with_conversation(reading.body, items, system)
        if request.tools != read.tools:
            given = list(zip(read.tools, body.get("tools") or (), strict=True))
            tools = [
                next((raw for each, raw in given if each == tool), None) or self._tool(tool) for tool in request.tools
            ]
            no_tools = {} if tools else {"tool_choice": None, "parallel_tool_calls": None}
            body = updated(body, tools=tools or None, **no_tools)
        if request.temperature != read.temperature:
            body = updated(body, temperature=request.temperature)
        if request.output_schema != read.output_schema:
            body = self._with_format(body, self._encode(output_schema=request.output_schema))
        return body

    def stream(self, events: Iterable[bytes], body: Json) -> bytes:
        """The server-sent events with that data, as the request `body` asked for them."""
        named = ((str(parse_json(data).get("type", "message")).split("\n")[0].encode(), data) for data in events)
        return b"".join([b"event: %b\ndata: %b\n\n" % (name, data.translate(ONE_LINE)) for name, data in named])

    def stream_of(self, whole: Json, body: Json) -> bytes:
        return self.stream(map(serialise, self._events(whole)), body)

    def error(self, kind: str, message: str) -> Json:
        """An overflow is in the vendor's own terms, by which a program knows to shorten its history."""
        type, code = ("invalid_request_error", "context_length_exceeded") if kind == OVERFLOW else (kind, kind)
        return {"error": {"message": message, "type": type, "code": code, "param": None}}

    def first_choice(self, whole: Json) -> Message:
        """Only a protocol whose requests may ask for several has this."""
        raise NotImplementedError

    @abstractmethod
    def assemble(self, events: list[Json], reply: Reply) -> Json:
        """The whole of a stream, which the provider's code has read as `reply`. It may change the events."""

    @abstractmethod
    def write(self, reply: Reply, body: Json) -> Json:
        """The whole of a reply that no server wrote."""

    @abstractmethod
    def _events(self, whole: Json) -> Iterator[Json]: ...

    @abstractmethod
    def _read(self, body: Json) -> ParsedBody: ...

    @abstractmethod
    def _items(self, message: Message) -> list[Json]:
        """Those of a message that a middleware made."""

    @abstractmethod
    def _with_text(self, items: list[Json], text: str) -> list[Json]: ...

    @abstractmethod
    def _with_conversation(self, body: Json, items: list[Json], system: str | None) -> Json:
        """`system` is None if that has not changed."""

    @abstractmethod
    def _with_format(self, body: Json, encoded: Json) -> Json:
        """With the output format of the body `encoded`, or with none if that has none."""

    def _encode(self, *messages: Message, model: str = PROGRAM, **fields: Any) -> Json:
        loaded = (
            each.model_copy(update={"attachments": tuple(x for x in each.attachments if x.is_loaded)})
            for each in messages
        )
        return encode(self.api, Request(messages=tuple(loaded), **fields), model)

    def _tool(self, tool: ToolSchema) -> Any:
        return self._encode(tools=(tool,))["tools"][0]

    def _paired(self, sources: Sequence[MessageSource], messages: Sequence[Message]) -> Iterator[list[Json]]:
        """The items of each message: as they came, if it is the same or only its text differs."""
        kept = {id(each) for each in messages}
        by_identity = {id(each.message): each for each in sources}
        left = [each for each in sources if id(each.message) not in kept]
        for message in messages:
            if source := by_identity.get(id(message)):
                yield source.items
            elif source := _closest(left, message):
                left.remove(source)
                yield source.items if source.message == message else self._with_text(source.items, message.text)
            else:
                yield self._items(message)


def _closest(sources: Sequence[MessageSource], message: Message) -> MessageSource | None:
    def rest(each: Message) -> tuple[object, ...]:
        return each.role, each.call_id, each.is_error, each.tool_calls, each.attachments, each.reasoning

    alike = [each for each in sources if rest(each.message) == rest(message)]
    return next((each for each in alike if each.message.text == message.text), alike[0] if alike else None)


def updated(body: Json, **fields: object) -> Json:
    """A copy with those fields, and without those that are None."""
    return {name: value for name, value in (body | fields).items() if value is not None or name not in fields}


def new_id(prefix: str) -> str:
    return prefix + os.urandom(12).hex()


def positive(value: object) -> int | None:
    """An optional count. Raises TypeError."""
    if value is not None and (type(value) is not int or value < 1):
        raise TypeError
    return value


def listed(value: object) -> list[Json]:
    """Raises TypeError."""
    if not isinstance(value, list):
        raise TypeError
    return value


def tool_schema(tool: Json, parameters: str) -> ToolSchema:
    """A tool that the server runs has only a type."""
    name, description = tool.get("name") or tool["type"], tool.get("description") or ""
    return ToolSchema(name=name, description=description, parameters=tool.get(parameters) or {})
