"""Token counts without a tokenizer, since every model has its own."""

from __future__ import annotations

import json

from runtime.model import Message, Request

CHARACTERS_PER_TOKEN = 3  # prose is nearer to 4
_FRAMING = 12  # tokens of markup round a message, a call or a tool


def estimate_tokens(request: Request) -> int:
    """The request's input tokens, erring high for prose, code and JSON."""
    total = _in_text(request.system) + sum(map(estimate_message, request.messages))
    for tool in request.tools:
        total += 2 * _FRAMING + _in_text(tool.name + tool.description + json.dumps(tool.parameters))
    if request.output_schema:
        total += _in_text(json.dumps(request.output_schema))
    return total


def estimate_message(message: Message) -> int:
    total = _FRAMING + _in_text(message.text)
    for call in message.tool_calls:
        total += 3 * _FRAMING + _in_text(call.name) + _in_text(call.arguments)
    for attachment in message.attachments:
        total += _FRAMING + attachment.tokens
    for reasoning in message.reasoning:
        total += _in_text(json.dumps(reasoning.block))
    return total


def _in_text(text: str) -> int:
    # Outside ASCII, a token may be as little as one byte.
    extra_bytes = 0 if text.isascii() else len(text.encode(errors="replace")) - len(text)
    return -(-len(text) // CHARACTERS_PER_TOKEN) + extra_bytes
