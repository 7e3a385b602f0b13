"""What is left out of a history because a server refused it, or for room. Only requests change.

A part is a paragraph of a user's message, the content of any other, the form of one round of tool calls, or an
attachment. It is named by a hash of what it says, so that it is found again in later turns, whatever has been
compacted or renamed.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set

from runtime._attachment import Attachment
from runtime._values import json_of
from runtime.agents._sent import digest_of
from runtime.model import Message

_LEFT_OUT = "[left out, because the model's server refused it]"
_NO_ROOM = "there is no room for it, or the model does not take it"


def contents_of(message: Message) -> list[str]:
    """The names of a message's parts. Messages that were read from the mailbox together are paragraphs of one."""
    calls = [(call.name, call.arguments) for call in message.tool_calls]
    return [digest_of(json_of([message.role, text, calls]).encode()) for text in _texts(message)]


def forms_of(message: Message) -> list[str]:
    """The name of the part that stands for a message's being tool calls, and not text."""
    return [f"form/{part}" for part in contents_of(message)] if message.tool_calls else []


def attachment_part(message: Message, attachment: Attachment) -> str:
    """The name of an attachment as a part. In another message it is another part, so that it can be sent again."""
    place = json_of([message.call_id or message.text, attachment.sha256])
    return f"attachment/{digest_of(place.encode())}"


def with_notes(message: Message, attachments: Sequence[Attachment], why: str) -> Message:
    """The message with a note in the place of each of these attachments."""
    if not attachments:
        return message
    text = "\n".join(filter(None, [message.text, *(f"[Not shown: {each}, because {why}.]" for each in attachments)]))
    others = tuple(each for each in message.attachments if each not in attachments)
    return message.model_copy(update={"text": text, "attachments": others})


def without_gone(messages: Sequence[Message], gone: Sequence[Attachment]) -> Iterator[Message]:
    """The messages with a note in the place of each attachment that the journal has lost."""
    return (with_notes(x, [each for each in x.attachments if each in gone], "it is no longer kept") for x in messages)


def _texts(message: Message) -> list[str]:
    return message.text.split("\n\n") if message.role == "user" else [message.text]


def without(parts: Set[str], messages: Sequence[Message]) -> Sequence[Message]:
    """The messages without these parts. Tool calls that have lost their form or arguments are told in plain text."""
    return list(_without(parts, messages)) if parts else messages


def _without(parts: Set[str], messages: Sequence[Message]) -> Iterator[Message]:
    retold: dict[str | None, str] = {}
    for message in messages:
        shown = parts.isdisjoint(contents := contents_of(message))
        texts = (_LEFT_OUT if part in parts else text for part, text in zip(contents, _texts(message), strict=True))
        text = "\n\n".join(texts)
        if gone := [each for each in message.attachments if attachment_part(message, each) in parts]:
            message = with_notes(message.model_copy(update={"text": text}), gone, _NO_ROOM)
            text = message.text
        if message.tool_calls and not (shown and parts.isdisjoint(forms_of(message))):
            retold = {call.id: call.name for call in message.tool_calls}
            calls = (f"I called {call.name}({call.arguments if shown else '...'})." for call in message.tool_calls)
            yield Message(role="assistant", text="\n".join(filter(None, [text, *calls])))
        elif name := retold.pop(message.call_id, None):
            text = f"{name} {'gave an error' if message.is_error else 'returned'}: {text}"
            yield Message(role="user", text=text, attachments=message.attachments)
        else:
            yield message if shown else message.model_copy(update={"text": text, "reasoning": ()})


def describe(parts: Set[str], messages: Sequence[Message]) -> Iterator[str]:
    """The parts in words for a person. None is quoted, since a filter may have refused it."""
    tools: dict[str | None, str] = {call.id: call.name for message in messages for call in message.tool_calls}
    for number, message in enumerate(messages, 1):
        called = ", ".join(dict.fromkeys(call.name for call in message.tool_calls))
        if not parts.isdisjoint(contents_of(message)):
            said = f"the arguments of {called}" if called else f"the {message.role}'s words"
            yield f"{f'the result of {tools.get(message.call_id)}' if message.call_id else said} (message {number})"
        elif not parts.isdisjoint(forms_of(message)):
            yield f"the form of the call of {called} (message {number}), which is told as text"
