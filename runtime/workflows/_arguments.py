"""A call's arguments as text that is the same in every process."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import partial
from hashlib import blake2b
from pathlib import PurePath
from uuid import UUID

from pydantic import AnyUrl, BaseModel

from runtime._attachment import Attachment
from runtime._values import encodable
from runtime.tools import ToolContext

_SHOWN_CHARS = 500
_MOST_LEVELS = 50


def unwrapped(function: object, args: tuple[object, ...]) -> tuple[tuple[object, ...], dict[str, object]]:
    """The arguments with those of any partial. A context is none of them."""
    keywords: dict[str, object] = {}
    while isinstance(function, partial):
        args, keywords = (*function.args, *args), function.keywords | keywords
        function = function.func
    return tuple(each for each in args if not isinstance(each, ToolContext)), keywords


def call_text(name: str, args: tuple[object, ...], keywords: Mapping[str, object] | None = None) -> str:
    named = (f"{key}={text_of(value)}" for key, value in sorted((keywords or {}).items()))
    return f"{name}({', '.join([*map(text_of, args), *named])})"


def shorten_call(call: str) -> tuple[str, str]:
    """The call's text for messages, and its whole text if that had to be cut."""
    if len(call) <= _SHOWN_CHARS:
        return encodable(call), ""
    return encodable(f"{call[:_SHOWN_CHARS]}...)"), encodable(call)


def text_of(value: object) -> str:
    return str(value) if type(value) is int else json.dumps(plain_data(value), ensure_ascii=False)


def plain_data(value: object, around: tuple[int, ...] = ()) -> object:
    """The value as JSON's types. An object that is not data, or is within itself, is given by its class alone."""
    if value is None or isinstance(value, str | int | float):
        return value
    if id(value) in around or len(around) >= _MOST_LEVELS:
        return f"<{type(value).__name__}>"
    inner = partial(plain_data, around=(*around, id(value)))
    if isinstance(value, list | tuple):
        return [inner(each) for each in value]
    if isinstance(value, set | frozenset):
        return sorted(map(inner, value), key=repr)
    if isinstance(value, dict):
        return dict(sorted({str(inner(key)): inner(each) for key, each in value.items()}.items()))
    if isinstance(value, BaseModel):  # so that a new field with a default changes no recorded call
        return inner({name: each for name, each in BaseModel.__iter__(value) if name in value.model_fields_set})
    if is_dataclass(value) and not isinstance(value, type):
        with suppress(AttributeError):
            return inner({each.name: getattr(value, each.name) for each in fields(value) if each.repr})
    if isinstance(value, bytes | bytearray):
        return f"<{len(value)} bytes, {blake2b(value, digest_size=8).hexdigest()}>"
    if isinstance(value, Attachment):
        return repr(value)
    if isinstance(value, date | time | timedelta | Decimal | UUID | PurePath | Enum | AnyUrl | range):
        return str(value)
    return f"<{getattr(value, '__name__', None) if callable(value) else type(value).__name__}>"
