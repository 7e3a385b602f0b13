"""The files that `--attach` and a batch's lines name."""

from __future__ import annotations

import base64
from collections.abc import Iterable
from pathlib import Path

from runtime.control.operations import Upload


def read_attachments(paths: Iterable[Path]) -> tuple[Upload, ...]:
    """Raises UsageError."""
    return tuple(map(_read, paths))


def _read(path: Path) -> Upload:
    from runtime._attachment import Attachment  # it imports pydantic, which a client otherwise does without

    file = Attachment.from_file(path)
    return {"data": base64.b64encode(file.data).decode(), "media_type": file.media_type, "name": file.name}
