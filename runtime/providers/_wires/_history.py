"""A conversation in the form in which a server takes it: no empty message, and call ids that suit the model."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby
from typing import Literal

from runtime.model import Attachment, Message, ToolCall

Rule = Literal["alternate", "unique_ids", "short_ids"]
"""What only some servers demand: that the speakers take turns; that no id is used twice, even by the model that wrote
it; that every id is a short one."""

_PORTABLE_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")  # the one form that every known server takes
_NUMBERED_ID = re.compile(r"(.*:)(\d{1,9})")
_ACKNOWLEDGEMENT = Message(role="assistant", text="Noted.")
_FOLLOW = "[Its attachments follow the tool results.]"
_FROM_TOOLS = "These attachments are part of the tool results above, and not from the user:"


def sendable(messages: Sequence[Message], model: str, chat: bool, rules: Collection[Rule]) -> tuple[Message, ...]:
    """`model` is "provider/model". On `chat`, any of many servers may be behind the address."""
    fitted = _with_ids(list(_with_content(messages)), model, chat, rules)
    if chat and any(message.attachments for message in fitted):
        fitted = list(_attached_by_user(fitted))
    return tuple(_alternating(fitted) if "alternate" in rules else fitted)


def breaks_turns(messages: Sequence[Message]) -> bool:
    return _alternating(messages) != list(messages)


def is_short(call_id: str) -> bool:
    return _SHORT_ID.fullmatch(call_id) is not None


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


def _with_ids(messages: list[Message], model: str, chat: bool, rules: Collection[Rule]) -> list[Message]:
    """An id depends only on the messages before it, so that a provider's cache of them holds."""
    sent: dict[str | None, str] = {}
    used: set[str] = set()
    for position, message in enumerate(messages):
        if message.tool_calls:
            calls: list[ToolCall] = []
            for call in message.tool_calls:
                wanted = _id_for(call, model, chat, "short_ids" in rules)
                may_repeat = call.written_by == model and "unique_ids" not in rules
                while wanted in ([each.id for each in calls] if may_repeat else used):
                    wanted = _another(wanted)
                used.add(wanted)
                sent[call.id] = wanted
                calls.append(call if wanted == call.id else call.model_copy(update={"id": wanted}))
            if any(new is not old for new, old in zip(calls, message.tool_calls, strict=True)):
                messages[position] = message.model_copy(update={"tool_calls": tuple(calls)})
        elif message.role == "tool" and (wanted := sent.get(message.call_id, "")) != message.call_id:
            messages[position] = message.model_copy(update={"call_id": wanted or _short(message.call_id or "")})
    return messages


def _id_for(call: ToolCall, model: str, chat: bool, short: bool) -> str:
    if call.written_by == model and call.written_id:  # some models read the function's name from it
        return _short(call.written_id) if short else call.written_id
    if short or (chat and call.written_by not in (None, model)):
        return _short(call.id)
    return call.id if _PORTABLE_ID.fullmatch(call.id) else _short(call.id)


def _short(call_id: str) -> str:
    return call_id if is_short(call_id) else _digest(call_id)


def _another(call_id: str) -> str:
    """In the same form, where the form has a meaning: `functions.NAME:0`."""
    numbered = _NUMBERED_ID.fullmatch(call_id)
    return f"{numbered[1]}{int(numbered[2]) + 1}" if numbered else _digest(call_id)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:9]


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
