"""Immutable data that is stored as JSON."""

from __future__ import annotations

from typing import Literal, TypeVar

from pydantic import BaseModel, ConfigDict
from pydantic_core import PydanticSerializationError, to_json

V = TypeVar("V", bound=BaseModel)

FinalStatus = Literal["completed", "failed", "cancelled", "timed_out", "suppressed"]


class Value(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Failure(Value):
    """An error as data: a stable kind, and a message for people."""

    kind: str
    message: str


def encodable(text: str) -> str:
    """The text with any lone surrogate, as in a file name that is not UTF-8, written as its escape."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def storable(value: V) -> tuple[V, str]:
    """The value as it will be read back, and its JSON."""
    try:
        return value, value.model_dump_json()
    except PydanticSerializationError:
        value = value.model_validate(_escaped(value))
        return value, value.model_dump_json()


def json_of(value: object) -> str:
    """JSON for anything that pydantic can write. Other objects are written as their `str`."""
    try:
        return to_json(value, fallback=str).decode()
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
