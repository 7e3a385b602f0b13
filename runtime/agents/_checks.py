"""Checks of the text and names that callers give."""

from __future__ import annotations

from runtime.errors import UsageError

MAX_NAME_CHARS = 200


def check_message(text: str, id: str | None, most: int) -> None:
    if not isinstance(text, str) or not isinstance(id, str | None):
        raise UsageError("bad_request", f"a message and its id are text, not {type(text).__name__} and {id!r:.40}")
    check_text("message", text, most)
    if id is not None:
        check_name("message id", id)


def check_text(what: str, text: str, most: int) -> None:
    if not text.strip():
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
    if not name.strip() or len(name) > MAX_NAME_CHARS:
        raise UsageError("bad_request", f"a run's {what} has 1 to {MAX_NAME_CHARS} characters, not {name[:40]!r}")
    if what == "session" and name.startswith("_"):
        raise UsageError("bad_request", f"sessions that start with '_' are the runtime's own; rename {name!r}")
    check_size(what, name, MAX_NAME_CHARS)
