"""Results and exceptions as the journal holds them. Durable code gets what is read back, even the first time."""

from __future__ import annotations

import json
import re
import traceback
from collections.abc import Hashable
from contextlib import suppress
from functools import lru_cache
from typing import Any, Self

from pydantic import ConfigDict, Field, TypeAdapter

from runtime._attachment import Collected
from runtime._values import Value, encodable
from runtime.errors import BeamtreeError

MAX_RESULT_CHARS = 4_000_000
_MAX_ERROR_CHARS = 20_000
_SECRET = re.compile(r"\(b?'\*{10}'\)")  # as pydantic's secret types show themselves
_LOSSLESS = ConfigDict(ser_json_inf_nan="constants", ser_json_bytes="base64", val_json_bytes="base64")


class Codec:
    """A converter between values of one type and JSON. Both ways raise ValueError."""

    def __init__(self, type: Any) -> None:
        # In a tuple, since a model takes no config from its adapter.
        self._adapter: TypeAdapter[tuple[Any]] = TypeAdapter(tuple[type], config=_LOSSLESS)
        self._type = type

    def encode(self, value: object, attachments: Collected | None = None) -> str:
        """Of an attachment it writes only a reference, and adds it to `attachments`."""
        data = self._adapter.dump_json((value,), by_alias=True, round_trip=True, warnings=False, context=attachments)
        text = data.decode()[1:-1]
        if len(text) > MAX_RESULT_CHARS:
            raise ValueError(f"it has {len(text):,} characters as JSON, and the limit is {MAX_RESULT_CHARS:,}")
        if "*" * 10 in text and _SECRET.search(repr(value)):
            raise ValueError("it holds a secret, which JSON would turn into stars")
        self.decode(text)
        return text

    def decode(self, text: str) -> Any:
        return self._adapter.validate_json(f"[{text}]")[0]

    def schema(self) -> dict[str, Any] | None:
        with suppress(Exception):  # a type that can be stored need not have one
            return TypeAdapter(self._type).json_schema()
        return None


_shared_codec = lru_cache(maxsize=1024)(Codec)


def codec_of(type: Any) -> Codec:
    return _shared_codec(type) if isinstance(type, Hashable) else Codec(type)


class Raised(Value):
    """An exception: its class and bases from the most general, its text, and whatever else of it is plain JSON."""

    classes: tuple[str, ...]
    text: str
    args: str = "null"
    attributes: dict[str, str] = Field(default_factory=dict)
    where: str = ""

    @property
    def class_name(self) -> str:
        return self.classes[-1].rpartition(":")[2]

    @classmethod
    def of(cls, error: Exception) -> Self:
        text = type(error).__name__
        with suppress(Exception):
            text = str(error)
        attributes = {name: stored for name, value in vars(error).items() if (stored := _plain(value))}
        frames = [f"{frame.f_code.co_filename}:{line}" for frame, line in traceback.walk_tb(error.__traceback__)]
        return cls(
            classes=tuple(_name(each) for each in reversed(type(error).__mro__) if issubclass(each, Exception)),
            text=encodable(text[:_MAX_ERROR_CHARS]),
            args=_plain(list(OSError.__reduce__(error)[1] if isinstance(error, OSError) else error.args)) or "null",
            attributes=dict(list(attributes.items())[:20]),
            where=encodable(frames[-1]) if frames else "",
        )

    def rebuild(self) -> Exception:
        """As the nearest of its classes that is loaded and can hold its text. No name is imported."""
        found: list[type[Exception]] = [Exception]
        for name in self.classes[1:]:
            heirs = (each for base in reversed(found) for each in reversed(base.__subclasses__()))
            found += filter(None, [next((each for each in heirs if _name(each) == name), None)])
        attempts = ((each, args) for each in reversed(found) for args in (json.loads(self.args), [self.text]))
        error = next(each for cls, args in attempts if (each := self._instance(cls, args)) is not None)
        if self.where:
            error.add_note(f"Raised in a step, at {self.where}")
        return error

    def _instance(self, cls: type[Exception], args: list[Any]) -> Exception | None:
        with suppress(Exception):
            error = cls.__new__(cls, *args)  # a constructor of the user's may take anything, and do anything
            built_in = next(each for each in cls.__mro__ if each.__module__ == "builtins")
            built_in.__init__(error, *args)  # type: ignore[misc]
            vars(error).update({name: json.loads(value) for name, value in self.attributes.items()})
            if str(error) == self.text and (hasattr(error, "kind") or not isinstance(error, BeamtreeError)):
                return error
        return None


def brief(error: Exception) -> str:
    """The first problem of one of pydantic's errors, in one line and without the value."""
    return " ".join(str(error).split()).partition(" [type=")[0][:300]


def _name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _plain(value: object) -> str | None:
    with suppress(TypeError, ValueError, RecursionError):
        return text if len(text := json.dumps(value)) <= _MAX_ERROR_CHARS else None
    return None
