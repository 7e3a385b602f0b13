"""An image or a PDF for a model. What is stored as JSON is a reference to it; its bytes are a blob of the journal."""

from __future__ import annotations

import copy
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from pydantic_core import CoreSchema, PydanticSerializationUnexpectedValue, core_schema

from runtime._values import encodable
from runtime.errors import UsageError

MAX_BYTES = 50_000_000  # whatever the limits say
_NAME_CHARS = 200
_REFERENCE = {"sha256": str, "media_type": str, "name": str, "size": int, "tokens": int}


class Attachment:
    """A PNG, JPEG, GIF or WebP image, or a PDF. Raises UsageError for any other type or content.

    Attributes:
        name: A file name, for the model and for people.
        tokens: An estimate, on the high side, of what a model counts for it.
    """

    __slots__ = ("__weakref__", "_data", "media_type", "name", "sha256", "size", "tokens")

    def __init__(self, data: bytes, media_type: str, name: str = "") -> None:
        from runtime import _media

        if not (isinstance(data, bytes | bytearray | memoryview) and isinstance(name, str)):
            why = f"an attachment's data is bytes and its name is text, not {type(data).__name__} and {name!r:.40}"
            raise UsageError("bad_attachment", f"{why}; for a file, use Attachment.from_file(path)")
        self._data: bytes | None = (data := bytes(data))
        self.name = "".join(filter(str.isprintable, encodable(name[:_NAME_CHARS])))
        self.size = len(data)
        what = self.name or "the attachment"
        if self.size > MAX_BYTES:
            raise UsageError("too_large", f"{what} has more than {MAX_BYTES:,} bytes; scale it down, or split it")
        self.media_type = _media.checked_type(data, media_type, what)
        self.sha256 = hashlib.sha256(data).hexdigest()
        self.tokens = _media.estimate_tokens(data, self.media_type)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """Its type is read from its content. Raises UsageError."""
        from runtime import _media

        try:
            with Path(path).open("rb") as file:
                data = file.read(MAX_BYTES + 1)
        except (OSError, ValueError) as error:
            why = getattr(error, "strerror", None) or error
            raise UsageError("bad_attachment", f"cannot attach {str(path)!r}: {why}; check the path") from None
        if (media_type := _media.type_of(data)) is None:
            raise _media.unsupported(repr(str(path)))
        return cls(data, media_type, Path(path).name)

    @property
    def data(self) -> bytes:
        """Raises UsageError for a reference, such as a step's result."""
        if self._data is None:
            why = f"this is only a reference to {self}; in a tool or a step, `await ctx.load(it)` gives its bytes"
            raise UsageError("bad_attachment", why)
        return self._data

    @property
    def is_loaded(self) -> bool:
        return self._data is not None

    def with_data(self, data: bytes | None) -> Self:
        """A reference with its own bytes put back or, with None, an attachment as a reference."""
        other = copy.copy(self)
        other._data = data
        return other

    def __str__(self) -> str:
        name = self.name or ("an image" if self.media_type.startswith("image/") else "a PDF")
        return f"{name} ({self.media_type}, {self.size:,} bytes)"

    def __repr__(self) -> str:
        return f"<Attachment {self.media_type} {self.name!r} {self.sha256[:16]}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Attachment) and (self.sha256, self.name) == (other.sha256, other.name)

    def __hash__(self) -> int:
        return hash(self.sha256)

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> CoreSchema:
        kinds = {str: core_schema.str_schema(), int: core_schema.int_schema(ge=0)}
        fields = {name: core_schema.typed_dict_field(kinds[kind]) for name, kind in _REFERENCE.items()}
        stored = core_schema.no_info_after_validator_function(
            cls._from_reference, core_schema.typed_dict_schema(fields)
        )
        return core_schema.json_or_python_schema(
            stored,
            core_schema.union_schema(
                [core_schema.is_instance_schema(cls), stored],
                custom_error_type="attachment",
                custom_error_message="Input should be an Attachment(data, media_type)",
            ),
            serialization=core_schema.plain_serializer_function_ser_schema(cls._to_reference, info_arg=True),
        )

    @classmethod
    def _from_reference(cls, fields: dict[str, Any]) -> Self:
        self = cls.__new__(cls)
        for name, value in {**fields, "_data": None}.items():
            setattr(self, name, value)
        return self

    def _to_reference(self, info: core_schema.SerializationInfo) -> dict[str, Any]:
        if not isinstance(self, Attachment):  # pydantic tries each member of a union
            raise PydanticSerializationUnexpectedValue("not an Attachment")
        if isinstance(info.context, Collected):
            info.context.append(self)
        return {name: getattr(self, name) for name in _REFERENCE}


class Collected(list[Attachment]):
    """The attachments that a serialisation wrote as references. Give one to pydantic as the `context`."""


def references(attachments: Sequence[Attachment]) -> tuple[Attachment, ...]:
    return tuple(each.with_data(None) for each in attachments)


def blob_name(attachment: Attachment) -> str:
    """Its name among the blobs of a run or a session."""
    return f"attachment/{attachment.sha256}"
