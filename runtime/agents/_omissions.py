"""What is left out of a history because a server refused it. The journal keeps it all; only requests change.

A part is one message's content, or the form of one round of tool calls. It is named by a hash of what it says, so that
it is found again in later turns, whatever has been compacted or renamed.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterator, Sequence

from runtime._values import json_of
from runtime.model import Message

_LEFT_OUT = "[left out, because the model's server refused it]"


def content_of(message: Message) -> str:
    said = json_of([message.role, message.text, *((call.name, call.arguments) for call in message.tool_calls)])
    return hashlib.sha256(said.encode()).hexdigest()[:16]


def form_of(message: Message) -> str | None:
    return f"form/{content_of(message)}" if message.tool_calls else None


def without(parts: Collection[str], messages: Sequence[Message]) -> Sequence[Message]:
    """A round of tool calls that has lost its form, or its arguments, is told in plain text: it stays known."""
    return list(_without(parts, messages)) if parts else messages


def _without(parts: Collection[str], messages: Sequence[Message]) -> Iterator[Message]:
    retold: dict[str | None, str] = {}
    for message in messages:
        shown = content_of(message) not in parts
        text = message.text if shown else _LEFT_OUT
        if message.tool_calls and (not shown or form_of(message) in parts):
            retold = {call.id: call.name for call in message.tool_calls}
            calls = (f"I called {call.name}({call.arguments if shown else '...'})." for call in message.tool_calls)
            yield Message(role="assistant", text="\n".join(filter(None, [text, *calls])))
        elif name := retold.pop(message.call_id, None):
            yield Message(role="user", text=f"{name} {'gave an error' if message.is_error else 'returned'}: {text}")
        else:
            yield message if shown else message.model_copy(update={"text": text, "reasoning": ()})


def describe(parts: Collection[str], messages: Sequence[Message]) -> Iterator[str]:
    """The parts in words for a person. None is quoted, since a filter may have refused it."""
    tools: dict[str | None, str] = {call.id: call.name for message in messages for call in message.tool_calls}
    for number, message in enumerate(messages, 1):
        called = ", ".join(dict.fromkeys(call.name for call in message.tool_calls))
        if content_of(message) in parts:
            said = f"the arguments of {called}" if called else f"the {message.role}'s words"
            yield f"{f'the result of {tools.get(message.call_id)}' if message.call_id else said} (message {number})"
        elif form_of(message) in parts:
            yield f"the form of the call of {called} (message {number}), which is told as text"
