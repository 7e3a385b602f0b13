"""Logs go to stderr: for people on a terminal, otherwise as one JSON object a line."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Callable

import structlog
from structlog.typing import EventDict, Processor

from runtime._settings import suggest
from runtime.errors import UsageError

_LEVEL_VARIABLE = "BEAMTREE_LOG"
_LEVELS = ("debug", "info", "warning", "error")


def log_for_daemon() -> None:
    _configure(_chosen_level() or logging.INFO)


def log_for_command(note: Callable[[str], None]) -> None:
    """A command tells its own story, so only the local model's first-use messages get through, to `note`."""
    if level := _chosen_level():
        _configure(level)
        return

    def pass_on(_logger: object, _method: str, event: EventDict) -> EventDict:
        if event["event"].startswith("local_model.") and "message" in event:
            note(event["message"])
        raise structlog.DropEvent

    structlog.configure(processors=[pass_on], wrapper_class=structlog.make_filtering_bound_logger(logging.WARNING))
    logging.basicConfig(handlers=[logging.NullHandler()], force=True)


def _chosen_level() -> int | None:
    if not (name := os.environ.get(_LEVEL_VARIABLE, "").strip().lower()):
        return None
    if name not in _LEVELS:
        raise UsageError("bad_config", f"{_LEVEL_VARIABLE} is not a log level; {suggest(name, _LEVELS)}")
    return logging.getLevelNamesMapping()[name.upper()]


def _configure(level: int) -> None:
    """Set up structlog, and send the libraries' own logs and warnings the same way."""
    context: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        # A plain traceback: the richer ones print local variables, which may hold keys.
        structlog.processors.format_exc_info,
    ]
    structlog.configure(
        processors=[*context, *_renderer()],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: _Stderr(),
    )
    handler = logging.StreamHandler()
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=[structlog.stdlib.add_logger_name, *context],
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, *_renderer()],
        )
    )
    # Below warnings, the SDKs log every request and, at debug level, its headers.
    logging.basicConfig(handlers=[handler], level=max(level, logging.WARNING), force=True)
    logging.captureWarnings(True)


def _renderer() -> list[Processor]:
    if not sys.stderr.isatty():
        return [structlog.processors.JSONRenderer(default=str)]
    return [_printable, structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)]


def _printable(_logger: object, _method: str, event: EventDict) -> EventDict:
    def escape(text: str) -> str:
        return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)

    return {name: value if isinstance(value, int | float) else escape(str(value)) for name, value in event.items()}


class _Stderr:
    """The log's output. One that can no longer be written, as on a full disk, must not crash the actor that logs."""

    def msg(self, line: str) -> None:
        try:
            sys.stderr.write(line + "\n")
            sys.stderr.flush()
        except (OSError, ValueError):
            pass

    debug = info = warning = error = critical = exception = msg
