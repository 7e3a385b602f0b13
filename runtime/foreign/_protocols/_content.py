"""A message's content, which in each protocol is a text or a list of parts."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import Any

from pydantic import TypeAdapter

from runtime.errors import UsageError
from runtime.foreign._protocols._protocol import Json
from runtime.model import Attachment
from runtime.providers import serialise

_TEXTS = ("text", "input_text", "output_text")
_BYTES_PER_TOKEN = 3
_UNSEEN_TOKENS = 3_000  # of an image or a file that the server fetches
_adapter = cache(TypeAdapter)


def text_of(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    return "\n\n".join([part["text"] for part in content if part["type"] in _TEXTS])


def attachments_of(content: Any) -> tuple[Attachment, ...]:
    """The parts that are no text. Any but an image or a PDF whose bytes are there is a reference, with no bytes."""
    if content is None or isinstance(content, str):
        return ()
    return tuple([_attachment(part) for part in content if part["type"] not in (*_TEXTS, "refusal")])


def with_text(content: Any, text: str, type: str) -> str | list[Json]:
    """The content with that text where its first was. `type` is that of a text part."""
    if content is None or isinstance(content, str):
        return text
    first = next((part for part in content if part["type"] in _TEXTS), None)
    parts: list[Json] = [part for part in content if part["type"] not in _TEXTS or (part is first and text)]
    if first is None and text:
        return [*parts, {"type": type, "text": text}]
    return [part | {"text": text} if part is first else part for part in parts] or text


def joined(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


def _attachment(part: Json) -> Attachment:
    inner = next((part[name] for name in ("image_url", "file", "source") if isinstance(part.get(name), dict)), part)
    place = inner.get("url") or inner.get("image_url") or inner.get("file_data") or ""
    with suppress(ValueError, UsageError):  # whether it is valid is for the provider to say
        if place.startswith("data:"):
            head, _, data = place.partition(",")
            return Attachment(base64.b64decode(data), head.removeprefix("data:"), inner.get("filename") or "")
        if inner.get("type") == "base64":
            return Attachment(base64.b64decode(inner["data"]), inner["media_type"], part.get("title") or "")
    written = serialise(part)
    is_fetched = place.startswith("http") or "file_id" in inner or "file_url" in inner
    reference = {
        "sha256": hashlib.sha256(written).hexdigest(),
        "media_type": "application/octet-stream",
        "name": part["type"],
        "size": 0,
        "tokens": _UNSEEN_TOKENS if is_fetched else len(written) // _BYTES_PER_TOKEN,
    }
    attachment: Attachment = _adapter(Attachment).validate_python(reference)
    return attachment
