"""Provider-neutral messages, tool calls and usage, so that a conversation can change provider between any two steps."""

from __future__ import annotations

import operator
from typing import Any, Literal

from pydantic import Field

from runtime._attachment import Attachment
from runtime._values import Failure, Value

__all__ = ["Attachment", "Failure", "Message", "Reasoning", "Reply", "Request", "ToolCall", "ToolSchema", "Usage"]


class Usage(Value):
    """Tokens and their cost. `input_tokens` includes `cached_tokens`; `cost` is 0 for a model with no price."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cost: float = 0.0

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            input_tokens=self.input_tokens + other.input_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
            cached_tokens=self.cached_tokens + other.cached_tokens,
            cost=self.cost + other.cost,
        )


class ToolCall(Value):
    """A model's call of a tool. `arguments` is the JSON text as the model wrote it, which may be invalid.

    `id` may be replaced to make it unique. The model `written_by` is always given back the `written_id` that it chose.
    """

    id: str
    name: str
    arguments: str = "{}"
    written_id: str | None = Field(default=None, repr=False, exclude_if=lambda value: value is None)
    written_by: str | None = Field(default=None, repr=False, exclude_if=lambda value: value is None)


class Reasoning(Value):
    """An opaque block that goes back, unchanged, only to the provider and model that wrote it."""

    model: str
    block: dict[str, Any]


class Message(Value):
    """One turn. An assistant's may hold `tool_calls`; each is answered by a "tool" message with its `call_id`.

    A user's or a tool's may hold `attachments`. They have their bytes in a `Request`, and are references elsewhere.
    """

    role: Literal["user", "assistant", "tool"]
    text: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    reasoning: tuple[Reasoning, ...] = ()
    call_id: str | None = None
    is_error: bool = False
    attachments: tuple[Attachment, ...] = Field(default=(), exclude_if=operator.not_)


class ToolSchema(Value):
    """A tool as the model is told of it. `parameters` is a JSON schema."""

    name: str
    description: str
    parameters: dict[str, Any]


class Request(Value):
    """One model call. `output_schema` is a JSON schema that the reply's text must fit."""

    messages: tuple[Message, ...]
    system: str = ""
    tools: tuple[ToolSchema, ...] = ()
    max_output_tokens: int | None = None
    temperature: float | None = None
    output_schema: dict[str, Any] | None = None


class Reply(Value):
    """A reply whose stream reached its final event.

    With `stop` "length" (the output cap) or "refused", the text is not a whole answer and there are no tool calls.
    """

    message: Message
    stop: Literal["end", "tool_calls", "length", "refused"]
    usage: Usage
    model: str
