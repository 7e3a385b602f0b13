"""Immutable data that is stored as JSON."""

from __future__ import annotations

import re
from typing import Literal, TypeVar

from pydantic import BaseModel, ConfigDict
from pydantic_core import PydanticSerializationError, to_json

from runtime.errors import BeamtreeError

V = TypeVar("V", bound=BaseModel)

FinalStatus = Literal["completed", "failed", "cancelled", "timed_out", "suppressed"]

TOKEN_PREFIX = "sk-beamtree-"
"""Begins the token of an agent's endpoint, so that it is known in whatever the agent's code returns or raises."""


class Value(BaseModel):
    """The base of every stored model."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class Failure(Value):
    """An error as data: a stable kind, and a message for people."""

    kind: str
    message: str


def failure_of(error: BeamtreeError) -> Failure:
    return Failure(kind=error.kind, message=error.message)


def _without_tokens(text: str) -> str:
    return re.sub(TOKEN_PREFIX + "[0-9a-f]{40}", "[token]", text) if TOKEN_PREFIX in text else text


def encodable(text: str) -> str:
    """The text as it may be stored: without any endpoint's token, and with any lone surrogate as its escape."""
    text = _without_tokens(text)
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def storable(value: V) -> tuple[V, str]:
    """The value as it will be read back, and its JSON."""
    try:
        if _without_tokens(data := value.model_dump_json()) == data:
            return value, data
    except PydanticSerializationError:
        pass
    value = value.model_validate(_escaped(value))
    return value, value.model_dump_json()


def json_of(value: object) -> str:
    """JSON for anything that pydantic can write. Other objects are written as their `str`."""
    try:
        return _without_tokens(to_json(value, fallback=str).decode())
    except PydanticSerializationError:
        return to_json(_escaped(value), fallback=lambda other: encodable(str(other))).decode()


def _escaped(value: object) -> object:
    if isinstance(value, BaseModel):
        value = value.model_dump()
    if isinstance(value, dict):
        return {_escaped(name): _escaped(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped(each) for each in value]
    return encodable(value) if isinstance(value, str) else value
