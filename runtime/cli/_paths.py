"""Which config file and which state folder a command means."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from runtime.control import CommandClient

from ._exit import CommandError, Status
from ._terminal import note

if TYPE_CHECKING:
    from runtime.config import Config
    from runtime.control import Operations

DEFAULT_CONFIG = Path("beamtree.toml")


class Paths:
    """A command's config file and state folder, and the ways to the runtime or journal there."""

    def __init__(self, config: Path | None, state_dir: Path | None, pid: int | None = None) -> None:
        self._pid = pid
        self.config_file = config or (DEFAULT_CONFIG if os.path.lexists(DEFAULT_CONFIG) else None)
        self._state_dir = state_dir or os.environ.get("BEAMTREE_STATE_DIR")

    def daemon(self) -> CommandClient:
        return CommandClient(self.state_dir, pid=self._pid)

    def load_config(self) -> Config:
        from runtime.config import Config, load_config

        return load_config(self.config_file) if self.config_file else Config()

    @asynccontextmanager
    async def offline(self) -> AsyncIterator[Operations]:
        """The operations that the journal alone can answer."""
        from runtime.config import load_journal_settings, mailboxes_in
        from runtime.control import OfflineOperations
        from runtime.journal import database_of

        settings = load_journal_settings(self.config_file)
        if settings.postgres_url() is None and (database := database_of(self.state_dir)):
            cause = f"the last runtime in {self.state_dir} had its journal in {database}, but this reads SQLite"
            note(f"{cause}; name a --config that has journal.url")
        yield OfflineOperations(settings, self.state_dir, mailboxes_in(self.config_file))

    @cached_property
    def state_dir(self) -> Path:
        """Found without validating the config: that is slow, and a mistake in a role must not stop a `dump`."""
        if self._state_dir:
            return Path(os.path.expanduser(self._state_dir)).absolute()  # noqa: PTH111 - leaves an unknown ~name alone
        if self.config_file and (configured := _configured_state_dir(self.config_file)):
            return configured
        from platformdirs import user_state_path

        return user_state_path("beamtree")


def _configured_state_dir(file: Path) -> Path | None:
    from runtime.config import state_dir_in

    try:
        return state_dir_in(file)
    except ValueError as error:
        raise CommandError(Status.USAGE, f"{file}: {error}") from None
