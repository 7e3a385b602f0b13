"""Checks of the text and names that callers give."""

from __future__ import annotations

from collections.abc import Sequence

from pydantic import BaseModel
from pydantic_core import from_json, to_json

from runtime._attachment import Attachment, Collected, references
from runtime.calls import Limits, check_attachments
from runtime.durable import Letter, Received
from runtime.errors import UsageError

MAX_NAME_CHARS = 200
_ATTACH = "; give an image or a PDF as attachments=[Attachment(data, media_type)]"


def check_message(text: str, id: str | None, most: int, *, may_be_empty: bool = False) -> None:
    if not isinstance(text, str) or not isinstance(id, str | None):
        raise UsageError("bad_request", f"a message and its id are text, not {type(text).__name__} and {id!r:.40}")
    check_text("message", text, most, may_be_empty=may_be_empty)
    if id is not None:
        check_name("message id", id)


def message_of(value: object, topic: str | None, most: int, *, may_be_empty: bool = False) -> Received:
    """The entry for a message: text, or anything that pydantic can write as JSON. Text for a model may not be empty."""
    if topic is not None:
        check_name("topic", topic)
    if isinstance(value, str):
        check_text("message", value, most, may_be_empty=may_be_empty or topic is not None)
        return Received(text=value, topic=topic)
    attachments = Collected([value] if isinstance(value, Attachment) else [])
    try:
        text = "" if attachments else to_json(value, inf_nan_mode="constants", context=attachments).decode()
    except ValueError as error:
        remedy = _ATTACH if isinstance(value, bytes) else ""
        raise UsageError("bad_request", f"a message is text or JSON data: {error}{remedy}") from None
    if attachments:
        raise UsageError("bad_request", f"a message is text or JSON data{_ATTACH}")
    check_size("message", text, most, ", or raise limits.task_chars")
    try:
        from_json(text)
    except ValueError as error:  # what cannot be read back would stop its receiver
        raise UsageError("bad_request", f"the message is nested too deeply: {error}") from None
    return Received(text=text, is_json=True, topic=topic)


def letter_of(
    value: object, topic: str | None, attachments: Sequence[Attachment], limits: Limits, id: str | None, *, waits: bool
) -> Letter:
    """A message with its attachments. Raises UsageError."""
    check_attachments(attachments, limits)
    entry = message_of(value, topic, limits.task_chars, may_be_empty=bool(attachments))
    entry = entry.model_copy(update={"attachments": references(attachments)}) if attachments else entry
    return Letter(entry, id, waits, attachments=tuple(attachments))


def task_text(task: str | BaseModel) -> str:
    if not isinstance(task, str | BaseModel):
        remedy = _ATTACH if isinstance(task, bytes | bytearray | memoryview | Attachment) else ""
        raise UsageError("bad_request", f"a task is text or a pydantic model, not {type(task).__name__}{remedy}")
    if isinstance(task, str):
        return task
    text = task.model_dump_json(by_alias=True, context=(attachments := Collected()))
    if attachments:
        raise UsageError("bad_request", f"a task cannot hold an Attachment in a field{_ATTACH}")
    return text


def check_text(what: str, text: str, most: int, *, may_be_empty: bool = False) -> None:
    if not (text.strip() or may_be_empty):
        raise UsageError(f"empty_{what}", f"the {what} is empty; say what the agents should do")
    check_size(what, text, most, ", or raise limits.task_chars")


def check_size(what: str, text: str, most: int, remedy: str = "") -> None:
    if len(text) > most:
        raise UsageError("too_large", f"the {what} has {len(text):,} characters; shorten it{remedy or f' to {most:,}'}")
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        raise UsageError("bad_request", f"character {error.start} of the {what} is not text; use UTF-8") from None


def check_name(what: str, name: str) -> None:
    whose = "a run's" if what in ("session", "id", "account") else "a"
    if not isinstance(name, str):
        raise UsageError("bad_request", f"{whose} {what} is text, not {name!r:.40}")
    if not name.strip() or len(name) > MAX_NAME_CHARS:
        raise UsageError("bad_request", f"{whose} {what} has 1 to {MAX_NAME_CHARS} characters, not {name[:40]!r}")
    if what == "session" and name.startswith("_"):
        raise UsageError("bad_request", f"sessions that start with '_' are the runtime's own; rename {name!r}")
    check_size(what, name, MAX_NAME_CHARS)
