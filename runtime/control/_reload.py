"""Reloading the config, for SIGHUP and `reload` alike, and saying what a reload cannot change."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable
from pathlib import Path

from actors.lowlevel import log
from runtime.config import read_only_at_start
from runtime.errors import BeamtreeError, UsageError


class Reloader:
    """The reload of a config file, which it compares with its first reading, since a flag may overrule the file."""

    def __init__(self, file: Path | None) -> None:
        self._file = file
        self._at_start = read_only_at_start(file)

    async def reload(self, apply: Callable[[], Awaitable[object]] | None) -> str:
        try:
            if apply is None:
                raise UsageError("no_config", "this runtime has no config file to read again; start it with one")
            await apply()
        except Exception as error:
            bug = None if isinstance(error, BeamtreeError) else error
            log(logging.ERROR, "daemon.reload_rejected", problems=str(error).splitlines(), exc_info=bug)
            raise
        now = read_only_at_start(self._file)
        left = [name for name, value in self._at_start.items() if now[name] != value]
        log(logging.WARNING if left else logging.INFO, "daemon.reloaded", needs_restart=left)
        return "reloaded the config" + (f"; the change to {' and '.join(left)} needs a restart" if left else "")
