"""Reads a journal without a runtime, whether or not one is writing to it."""

from __future__ import annotations

from runtime.journal import _reads as reads
from runtime.journal._batch import GetEntries, GetParked, GetRun, GetRuns, GetValues
from runtime.journal._database import Database
from runtime.journal._parking import get_parked
from runtime.journal._records import Entry, Parked, RunRecord


class JournalReader:
    """The reads of `Journal`, as blocking calls."""

    def __init__(self, db: Database) -> None:
        self._db = db

    def run(self, id: str) -> RunRecord | None:
        return reads.get_run(self._db, [GetRun(id)])[0]

    def runs(
        self, *, session: str | None = None, unfinished: bool = False, limit: int | None = None
    ) -> list[RunRecord]:
        return reads.get_runs(self._db, [GetRuns(session, unfinished, limit)])[0]

    def entries(self, run: str, task: str | None = None) -> list[Entry]:
        return reads.get_entries(self._db, [GetEntries(run, task)])[0]

    def values(self, session: str, prefix: str = "") -> dict[str, str]:
        return reads.get_values(self._db, [GetValues(session, prefix)])[0]

    def parked(
        self,
        *,
        session: str | None = None,
        role: str | None = None,
        run: str | None = None,
        key: str | None = None,
        limit: int | None = None,
    ) -> list[Parked]:
        return get_parked(self._db, [GetParked(session, role, run, key, limit)])[0] if self._db.format > 1 else []
