"""Reads a journal without a runtime, whether or not one is writing to it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from runtime.journal._batch import Read
from runtime.journal._database import Database
from runtime.journal._pages import Pager
from runtime.journal._reads import Reads
from runtime.journal._records import LiveReplica
from runtime.journal._replicas import alive
from runtime.journal._store import read_handlers


class JournalReader(Reads):
    """A read-only connection to a journal, of this format or an older one. Its reads block the event loop."""

    def __init__(self, db: Database) -> None:
        self._db = db

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        """The reads within see the journal as of one moment. It holds up no writer."""
        self._db.execute(self._db.BEGIN_SNAPSHOT)
        try:
            yield
        finally:
            self._db.rollback()

    def count_parked(self) -> int:
        if self._db.format == 1:
            return 0
        return int(self._db.query("SELECT count(*) FROM runs WHERE finished_at IS NULL AND wake_at >= 0")[0][0])

    def replicas(self) -> list[LiveReplica]:
        """The replicas whose leases lasted when the journal was opened, unless none is connected."""
        return alive(self._db) if self._is_in_use else []

    def owners(self) -> dict[str, str]:
        """The replica that has each session."""
        sql = "SELECT session, owner FROM sessions JOIN replicas r ON name = owner WHERE r.expires_at > ?"
        return {row[0]: row[1] for row in self._db.query(sql, self._db.now)} if self._is_in_use else {}

    @property
    def _is_in_use(self) -> bool:
        return self._db.format > 1 and self._db.has_replicas_connected()

    async def _ask(self, read: Read) -> Any:
        return read_handlers(Pager(self._db))[type(read)](self._db, [read])[0]
