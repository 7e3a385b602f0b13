"""Attachments as JSON carries them."""

from __future__ import annotations

import base64
from collections.abc import Sequence

from runtime._attachment import Attachment
from runtime.control.operations import Upload
from runtime.errors import UsageError


def attachments_of(uploads: Sequence[Upload]) -> list[Attachment]:
    """Raises UsageError."""
    if not all("data" in each and "media_type" in each for each in uploads):
        raise UsageError("bad_attachment", "an attachment needs its data, as base64, and its media_type")
    return [Attachment(_decoded(each["data"]), each["media_type"], each.get("name", "")) for each in uploads]


def _decoded(text: str) -> bytes:
    try:
        return base64.b64decode(text.replace("\n", "").replace("\r", ""), validate=True)
    except ValueError:
        raise UsageError("bad_attachment", "an attachment's data is not base64; encode the file's bytes") from None
