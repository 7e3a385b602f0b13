"""Reads a journal without a runtime, whether or not one is writing to it."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from runtime.journal._batch import (
    GetBlob,
    GetDerived,
    GetEntries,
    GetFound,
    GetLarge,
    GetParked,
    GetRun,
    GetRuns,
    GetSlice,
    GetValues,
    PagedRead,
)
from runtime.journal._blobs import FORMAT_1_OUTPUTS
from runtime.journal._database import Database
from runtime.journal._lineage import get_derived
from runtime.journal._pages import Pager, get_large
from runtime.journal._reads import query_for, read_on
from runtime.journal._records import Entry, Found, Member, Parked, RunRecord, Search
from runtime.journal._replicas import alive
from runtime.journal._search import get_slices
from runtime.journal._writes import Derive


class JournalReader:
    """The reads of `Journal`, as blocking calls. It reads an older format as it is."""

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

    def run(self, id: str) -> RunRecord | None:
        return next(iter(self._read(GetRun(id))), None)

    def runs(
        self, *, session: str | None = None, unfinished: bool = False, limit: int | None = None
    ) -> list[RunRecord]:
        return self._read(GetRuns(session, unfinished, limit))

    def search(self, search: Search, before: int, limit: int) -> tuple[list[Found], int | None]:
        [(numbers, further)] = get_slices(self._db, [GetSlice(search, before, limit)])
        return self._read(GetFound(tuple(numbers))) if numbers else [], further

    def unparked_runs(self, session: str | None = None) -> list[RunRecord]:
        """The unfinished runs that were in memory, or in line for it."""
        return self._read(GetRuns(session, True, None, unparked=self._db.format > 1))

    def count_parked(self) -> int:
        if self._db.format == 1:
            return 0
        return int(self._db.query("SELECT count(*) FROM runs WHERE finished_at IS NULL AND wake_at >= 0")[0][0])

    def entries(self, run: str, task: str | None = None, *, since: int = 0) -> list[Entry]:
        return self._read(GetEntries(run, task, since))

    def blob(self, run: str, name: str, session: str | None = None) -> bytes | None:
        if self._db.format > 1:
            return next(iter(self._read(GetBlob(run, name, session))), None)
        rows = self._db.query("SELECT data FROM entries WHERE run = ? AND task = ?", run, FORMAT_1_OUTPUTS + name)
        return json.loads(rows[0][0]).encode(errors="replace") if rows else None

    def values(self, session: str, prefix: str = "") -> dict[str, str]:
        return dict(self._read(GetValues(session, prefix)))

    def parked(
        self,
        *,
        session: str | None = None,
        role: str | None = None,
        run: str | None = None,
        key: str | None = None,
        limit: int | None = None,
        asking: int | None = None,
    ) -> list[Parked]:
        return self._read(GetParked(session, role, run, key, limit, asking)) if self._db.format > 1 else []

    def derived(self, run: str) -> list[Derive]:
        return get_derived(self._db, [GetDerived(run)])[0] if self._db.format > 1 else []

    def replicas(self) -> list[Member]:
        """Those whose leases lasted when the journal was opened, unless none is connected."""
        return alive(self._db) if self._is_in_use else []

    def owners(self) -> dict[str, str]:
        """By session, the one of those that has it."""
        sql = "SELECT session, owner FROM sessions JOIN replicas r ON name = owner WHERE r.expires_at > ?"
        return {row[0]: row[1] for row in self._db.query(sql, self._db.now)} if self._is_in_use else {}

    @property
    def _is_in_use(self) -> bool:
        return self._db.format > 1 and self._db.has_replicas_connected()

    def _read(self, read: PagedRead) -> list[Any]:
        steps, answer = read_on(read, self._answer(read)), None
        try:
            while True:
                answer = self._answer(steps.send(answer))
        except StopIteration as end:
            return list(end.value)

    def _answer(self, read: PagedRead | GetLarge) -> Any:
        if isinstance(read, GetLarge):
            return get_large(self._db, [read])[0]
        return Pager(self._db).read([query_for(self._db, read)])[0]
