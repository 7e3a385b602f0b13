"""The ids of tool calls. Nothing else changes one.

In a history, an id stands for one call: one that is empty or in use gets a random one in its place. On the way to a
server, it is put into a form that the server takes, and the history is left as it is.
"""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable, Container, Iterable, Iterator

from runtime.model import Message, Reply, ToolCall

_PORTABLE = re.compile(r"[A-Za-z0-9_-]{1,40}")
_SHORT = re.compile(r"[A-Za-z0-9]{9}")  # the one form that every known server takes
_NUMBERED = re.compile(r"(.*:)(\d{1,9})")

_NewId = Callable[[ToolCall, Container[str]], str]
"""Gives a call its id, from the call and the ids of those before it in its message."""


def call_ids(messages: Iterable[Message]) -> set[str]:
    return {call.id for message in messages for call in message.tool_calls}


def with_unique_ids(reply: Reply, *taken: Container[str], all_new: bool = False) -> Reply:
    """The reply with a new id for each call whose own is empty or in use; or, with `all_new`, for every call."""
    message = _renamed(reply.message, lambda call, beside: _unique("" if all_new else call.id, beside, *taken))
    return reply if message is reply.message else reply.model_copy(update={"message": message})


def apart_from(earlier: Iterable[Message], messages: Iterable[Message]) -> tuple[Message, ...]:
    """The messages with ids that the earlier ones do not have."""
    taken = call_ids(earlier)

    def new_id(call: ToolCall, _: Container[str]) -> str:
        taken.add(id := _unique(call.id, taken))
        return id

    return tuple(_renamed_with_results(messages, new_id))


def as_sent(messages: Iterable[Message], model: str, *, chat: bool, short: bool, unique: bool) -> list[Message]:
    """The messages with ids that suit `model`. Each depends only on what is before it, so a provider's cache holds.

    Args:
        chat: Any of many servers may be behind the address.
        short: The server takes only short ids.
        unique: It takes no id twice, even from the model that wrote it.
    """
    used: set[str] = set()

    def new_id(call: ToolCall, beside: Container[str]) -> str:
        is_own = call.written_by == model
        if is_own and call.written_id:  # some models read the function's name from it
            id, fits = call.written_id, True
        else:
            id, fits = call.id, bool(_PORTABLE.fullmatch(call.id)) and not (chat and call.written_by and not is_own)
        id = id if fits and not short else _shortened(id)
        while id in (beside if is_own and not unique else used):
            id = _another(id)
        used.add(id)
        return id

    return list(_renamed_with_results(messages, new_id))


def is_short(id: str) -> bool:
    return _SHORT.fullmatch(id) is not None


def _renamed(message: Message, new_id: _NewId) -> Message:
    calls: dict[str, ToolCall] = {}
    for call in message.tool_calls:
        id = new_id(call, calls)
        calls[id] = call if id == call.id else call.model_copy(update={"id": id})
    renamed = tuple(calls.values())
    return message if renamed == message.tool_calls else message.model_copy(update={"tool_calls": renamed})


def _renamed_with_results(messages: Iterable[Message], new_id: _NewId) -> Iterator[Message]:
    new_ids: dict[str | None, str] = {}
    for message in messages:
        if calls := message.tool_calls:
            message = _renamed(message, new_id)
            new_ids.update((old.id, new.id) for old, new in zip(calls, message.tool_calls, strict=True))
        elif message.role == "tool" and (id := new_ids.get(message.call_id, "")) != message.call_id:
            message = message.model_copy(update={"call_id": id or _shortened(message.call_id or "")})
        yield message


def _unique(id: str, *taken: Container[str]) -> str:
    return id if id and not any(id in ids for ids in taken) else f"call_{os.urandom(12).hex()}"


def _shortened(id: str) -> str:
    return id if is_short(id) else _digest(id)


def _another(id: str) -> str:
    """In the same form, where the form has a meaning: `functions.NAME:0`."""
    numbered = _NUMBERED.fullmatch(id)
    return f"{numbered[1]}{int(numbered[2]) + 1}" if numbered else _digest(id)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:9]
