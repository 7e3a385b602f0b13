"""Attachments between memory and the journal. A history holds references, and only a call under way has the bytes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from weakref import WeakValueDictionary

from runtime._attachment import Attachment, blob_name
from runtime.calls._caller import Caller
from runtime.calls._limits import Limits
from runtime.errors import UsageError
from runtime.journal import Keep

_LOADED: WeakValueDictionary[Attachment, Attachment] = WeakValueDictionary()  # by reference


def check_attachments(attachments: Sequence[Attachment], limits: Limits, *, loaded: bool = True) -> None:
    """Those of one task, message or result. Raises UsageError."""
    if not isinstance(attachments, list | tuple) or not all(isinstance(each, Attachment) for each in attachments):
        raise UsageError("bad_attachment", "attachments are a list of Attachment(data, media_type)")
    if loaded and (bare := next((each for each in attachments if not each.is_loaded), None)):
        raise UsageError("bad_attachment", f"{bare} is only a reference; attach it again, with its bytes")
    if len(attachments) > (most := limits.attachment_count):
        why = f"{len(attachments):,} attachments are more than {most:,}; send fewer, or raise limits.attachment_count"
        raise UsageError("too_large", why)
    if (size := sum(each.size for each in attachments)) > (most := limits.attachment_bytes):
        why = f"{size:,} bytes of attachments are more than {most:,}; send less, or raise limits.attachment_bytes"
        raise UsageError("too_large", why)


def keep_attachments(run: str, attachments: Iterable[Attachment]) -> list[Keep]:
    """The writes that store their bytes. Commit them with whatever refers to them."""
    return [Keep(run, blob_name(each), each.data) for each in attachments if each.is_loaded]


async def load_attachment(caller: Caller, attachment: Attachment) -> Attachment | None:
    """With its bytes; or None, unless the caller's run or its session's conversation has them.

    All who hold it at one time share one copy. Each reads it first, which shows that they may have it.
    """
    if attachment.is_loaded:
        return attachment
    with caller.waiting("journal", "the journal"):
        data = await caller.services.journal.blob(caller.run.id, blob_name(attachment), caller.run.session)
    return None if data is None else _LOADED.setdefault(attachment, attachment.with_data(data))
