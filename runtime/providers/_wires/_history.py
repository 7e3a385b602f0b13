"""A conversation in the form in which a server takes it: no empty message, and call ids that suit the model."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from itertools import groupby
from typing import Literal

from runtime._call_ids import as_sent
from runtime.model import Attachment, Message

Rule = Literal["alternate", "unique_ids", "short_ids"]
"""What only some servers demand: that the speakers take turns; that no id is used twice, even by the model that wrote
it; that every id is a short one."""

_ACKNOWLEDGEMENT = Message(role="assistant", text="Noted.")
_FOLLOW = "[Its attachments follow the tool results.]"
_FROM_TOOLS = "These attachments are part of the tool results above, and not from the user:"


def sendable(messages: Sequence[Message], model: str, chat: bool, rules: Collection[Rule]) -> tuple[Message, ...]:
    """`model` is "provider/model". On `chat`, any of many servers may be behind the address."""
    fitted = as_sent(
        _with_content(messages), model, chat=chat, short="short_ids" in rules, unique="unique_ids" in rules
    )
    if chat and any(message.attachments for message in fitted):
        fitted = list(_attached_by_user(fitted))
    return tuple(_alternating(fitted) if "alternate" in rules else fitted)


def breaks_turns(messages: Sequence[Message]) -> bool:
    return _alternating(messages) != list(messages)


def _with_content(messages: Sequence[Message]) -> Iterator[Message]:
    for message in messages:
        if message.tool_calls or (message.text and not message.text.isspace()):
            yield message
        elif message.attachments:
            yield message.model_copy(update={"text": "(attached)"})
        elif message.role != "assistant":
            text = "(empty)" if message.role == "user" else "It failed." if message.is_error else "(no output)"
            yield message.model_copy(update={"text": text})


def _attached_by_user(messages: Sequence[Message]) -> Iterator[Message]:
    """Chat's tool messages hold only text, and must follow one another. So a user's message comes after the last."""
    tools = {call.id: call.name for message in messages for call in message.tool_calls}
    for are_results, group in groupby(messages, lambda message: message.role == "tool"):
        lines, attachments = list[str](), list[Attachment]()
        for message in group:
            if are_results and message.attachments:
                source = f"{tools.get(message.call_id or '', 'a tool')} (call {message.call_id})"
                lines += (f"{n}. From {source}: {x}" for n, x in enumerate(message.attachments, len(lines) + 1))
                attachments += message.attachments
                message = message.model_copy(update={"text": f"{message.text}\n{_FOLLOW}", "attachments": ()})
            yield message
        if attachments:
            yield Message(role="user", text="\n".join([_FROM_TOOLS, *lines]), attachments=tuple(attachments))


def _alternating(messages: Sequence[Message]) -> list[Message]:
    turns: list[Message] = []
    for message in messages:
        last = turns[-1] if turns else None
        if last and last.role == "tool" and message.role == "user":
            turns += (_ACKNOWLEDGEMENT, message)
        elif last and last.role == message.role != "tool" and not last.tool_calls:
            joined = {"text": f"{last.text}\n\n{message.text}", "attachments": last.attachments + message.attachments}
            turns[-1] = message.model_copy(update=joined)
        else:
            turns.append(message)
    return turns
