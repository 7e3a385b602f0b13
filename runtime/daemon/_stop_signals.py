"""SIGTERM and SIGINT. The event loop handles them, so one that is blocked needs another way out."""

from __future__ import annotations

import asyncio
import logging
import os
import signal
import time
from collections.abc import Callable

from actors.lowlevel import log

_DUPLICATE_SECONDS = 2.0  # `sudo` and the like pass a signal on, so that it comes twice at once


def on_stop_signal(stop: Callable[[], object]) -> None:
    """Call `stop` on the loop. A signal that finds an earlier one still unheard ends the process, as a crash would."""
    unheard_since: float | None = None

    def hear() -> None:
        nonlocal unheard_since
        unheard_since = None
        stop()

    def interrupt(*_: object) -> None:
        nonlocal unheard_since
        if unheard_since is None:
            unheard_since = time.monotonic()
        elif time.monotonic() - unheard_since >= _DUPLICATE_SECONDS:
            cause = "it was told twice to stop while its event loop was blocked"
            log(logging.ERROR, "daemon.died", cause=cause, remedy="start it again; accepted runs resume")
            os._exit(1)

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, hear)
        signal.signal(number, interrupt)  # in place of asyncio's, which does nothing: the loop is woken all the same
