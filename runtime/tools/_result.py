"""From whatever a tool returns or raises to text that a model can read."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import pydantic_core

from runtime._attachment import MAX_BYTES, Attachment, Collected
from runtime._values import encodable
from runtime.errors import BeamtreeError

MAX_RESULT_CHARS = 16_000_000
_MAX_ERROR_CHARS = 4_000


@dataclass(frozen=True, slots=True)
class ToolResult:
    """What the model is told. A tool may return one, to report an error without raising it."""

    text: str
    is_error: bool = False
    attachments: Sequence[Attachment] = ()

    @classmethod
    def not_run(cls, name: str, why: str) -> Self:
        """For a call that certainly had no effect."""
        return cls(f"{name} was not run: {why}", is_error=True)

    @classmethod
    def outcome_unknown(cls, name: str, why: str) -> Self:
        """For a call that began, and whose end nobody saw."""
        return cls(f"{name}: outcome unknown: {why}. It may or may not have taken effect.", is_error=True)


def result_of(value: object) -> ToolResult:
    attachments, is_error = Collected(), False
    if isinstance(value, ToolResult):
        if not all(isinstance(each, Attachment) for each in value.attachments):
            raise TypeError("the attachments of a ToolResult are a list of Attachment(data, media_type)")
        attachments += value.attachments
        is_error, value = value.is_error, value.text
    text = as_text(value, attachments)
    if len(text) > MAX_RESULT_CHARS:
        text = f"{text[:MAX_RESULT_CHARS]}\n[cut: the output is longer than {MAX_RESULT_CHARS:,} characters]"
    if attachments and (size := sum(each.size for each in attachments)) > MAX_BYTES:
        text, attachments = f"{text}\n[cut: {size:,} bytes of attachments are more than {MAX_BYTES:,}]", Collected()
    return ToolResult(encodable(text), is_error, tuple(attachments))


def failure_of(error: BaseException) -> ToolResult:
    return result_of(ToolResult(error.message if isinstance(error, BeamtreeError) else explain(error), is_error=True))


def as_text(value: object, attachments: Collected) -> str:
    """The attachments in it, at any depth, are added to `attachments`."""
    if value is None:
        return "Done."  # some providers refuse an empty result, and "null" reads as a failure
    if isinstance(value, bytes | bytearray | memoryview):
        return _decode(bytes(value))
    if type(value) is str:
        return value
    if isinstance(value, Attachment):
        value = [value]
    if isinstance(value, list | tuple) and (found := [each for each in value if isinstance(each, Attachment)]):
        attachments += found
        return "\n".join(as_text(each, attachments) for each in value if not isinstance(each, Attachment))
    try:
        text = pydantic_core.to_json(value, fallback=partial(_plain, attachments), context=attachments).decode()
    except Exception:  # a cycle, or bytes that are not text; the call itself succeeded
        return str(value)
    # A date, a path or an enum is one JSON string, and reads better without the quotes.
    return str(pydantic_core.from_json(text)) if text.startswith('"') else text


def explain(error: BaseException) -> str:
    """The type and message of an exception, or of those in a group."""
    if isinstance(error, BaseExceptionGroup):
        text = "; ".join(dict.fromkeys(map(explain, error.exceptions)))
    else:
        try:
            text = f"{type(error).__name__}: {error}".removesuffix(": ")
        except Exception:
            text = type(error).__name__
    return encodable(text if len(text) <= _MAX_ERROR_CHARS else f"{text[:_MAX_ERROR_CHARS]} [cut]")


def _plain(attachments: Collected, value: object) -> object:
    if isinstance(value, Attachment):
        attachments.append(value)
    if isinstance(value, Mapping):
        return dict(value)
    if callable(tolist := getattr(value, "tolist", None)):  # array, numpy
        return tolist()
    has_own_text = type(value).__str__ is not object.__str__
    return list(value) if isinstance(value, Iterable) and not has_own_text else str(value)


def _decode(data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return f"[{len(data):,} bytes of binary data]"
