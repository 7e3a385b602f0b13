"""Crash reports. They go through structlog if the host uses it. Nothing is imported for one: that stalls the loop."""

from __future__ import annotations

import logging
import sys
import threading
from contextlib import suppress
from typing import TYPE_CHECKING

from actors._node import handler_name

if TYPE_CHECKING:
    from actors._process import Process


_standard = logging.getLogger("beamtree")
_this_thread = threading.local()


def mute_this_thread() -> None:
    _this_thread.is_muted = True


def log(level: int, event: str, **fields: object) -> None:
    """Log through the host's structlog set-up or, if it has none, to the standard logger "beamtree".

    Left to its defaults structlog prints to stdout, which belongs to the host.
    """
    if hasattr(_this_thread, "is_muted"):
        return
    if _structlog_is_configured():
        # A log that fails, say on a full disk, must not take a supervisor with it. The standard logger never raises.
        with suppress(Exception):
            sys.modules["structlog"].get_logger("beamtree").log(level, event, **fields)
            return
    if _standard.isEnabledFor(level):
        exception = fields.pop("exc_info", None)
        line = " ".join(f"{name}={value!r}" for name, value in {"event": event, **fields}.items())
        _standard.log(
            level, "%s", line, exc_info=exception if isinstance(exception, BaseException) else bool(exception)
        )


def _structlog_is_configured() -> bool:
    is_configured = getattr(sys.modules.get("structlog"), "is_configured", None)  # It may be halfway imported.
    return is_configured is not None and is_configured()


def report_crash(process: Process, action: str, **fields: object) -> None:
    """Say why `process` ended, and what its supervisor did about it."""
    assert process.reason is not None
    for listener in process.node.crash_listeners:
        try:
            listener(process, action)
        except Exception as error:
            log(logging.ERROR, "actor.crash_listener_failed", key=process.name, exc_info=error)
    if not (_standard.isEnabledFor(logging.ERROR) or _structlog_is_configured()):
        return
    if process.reason.exception is not None:
        fields["exc_info"] = process.reason.exception
    log(
        logging.ERROR,
        "actor.crashed",
        key=process.name,
        reason=str(process.reason),
        handler=process.handler and handler_name(process.handler),
        action=action,
        supervisor=process.parent and process.parent.name,
        **fields,
    )
