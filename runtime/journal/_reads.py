"""Answers reads, all those of one kind together."""

from __future__ import annotations

from collections.abc import Sequence

from runtime.journal._batch import GetEntries, GetRun, GetRuns, GetValue, GetValues
from runtime.journal._blobs import FORMAT_1_OUTPUTS
from runtime.journal._database import Beyond, Database, Row
from runtime.journal._parking import passed
from runtime.journal._records import Entry, RunRecord


def get_run(db: Database, reads: Sequence[GetRun]) -> list[RunRecord | None]:
    found = _look_up(
        db, _run_columns(db), "ROWS(i, id) CROSS JOIN runs r WHERE r.id = given.id", [(each.id,) for each in reads]
    )
    return [_record(rows[0]) if rows else None for rows in found]


def get_runs(db: Database, reads: Sequence[GetRuns]) -> list[list[RunRecord]]:
    return [_list_runs(db, read) for read in reads]


def unfinished_runs(db: Database, sessions: Sequence[str]) -> list[list[RunRecord]]:
    """For each session, oldest first."""
    found = _look_up(
        db,
        f"r.n, {_run_columns(db)}",
        """ROWS(i, session, passed) CROSS JOIN runs r
        WHERE r.session = given.session AND r.finished_at IS NULL AND r.wake_at <= given.passed""",
        [(session, passed(db)) for session in sessions],
    )
    return [[_record(row[1:]) for row in rows] for rows in found]


def get_entries(db: Database, reads: Sequence[GetEntries]) -> list[list[Entry]]:
    found = _look_up(
        db,
        "e.run, e.task, e.seq, e.data, e.at",
        """ROWS(i, run, low, high) CROSS JOIN entries e
        WHERE e.run = given.run AND e.task BETWEEN given.low AND given.high""",
        [(each.run, "", Beyond("")) if each.task is None else (each.run, each.task, each.task) for each in reads],
    )
    return [[Entry(*row) for row in rows if db.format > 1 or not row[1].startswith(FORMAT_1_OUTPUTS)] for rows in found]


def get_values(db: Database, reads: Sequence[GetValues]) -> list[dict[str, str]]:
    return _values_between(db, [(each.session, each.prefix, Beyond(each.prefix)) for each in reads])


def get_value(db: Database, reads: Sequence[GetValue]) -> list[str | None]:
    found = _values_between(db, [(each.session, each.name, each.name) for each in reads])
    return [values.get(read.name) for read, values in zip(reads, found, strict=True)]


def _values_between(db: Database, ranges: list[Row]) -> list[dict[str, str]]:
    found = _look_up(
        db,
        "v.name, v.value, v.amount",
        """ROWS(i, session, low, high) CROSS JOIN session_values v
        WHERE v.session = given.session AND v.name BETWEEN given.low AND given.high""",
        ranges,
    )
    return [{name: f"{amount:.15g}" if text is None else text for name, text, amount in rows} for rows in found]


def _list_runs(db: Database, read: GetRuns) -> list[RunRecord]:
    sql = f"SELECT {_run_columns(db)} FROM runs r WHERE TRUE"
    parameters: list[object] = []
    if read.session is not None:
        sql += " AND r.session = ?"
        parameters.append(read.session)
    if read.unfinished:
        sql += " AND r.finished_at IS NULL"
    sql += " ORDER BY r.n DESC"
    if read.limit is not None:
        sql += " LIMIT ?"
        parameters.append(min(max(read.limit, 0), 2**62))
    return [_record(row) for row in db.query(sql, *parameters)]


def _run_columns(db: Database) -> str:
    parked = "r.wake_at >= 0" if db.format > 1 else "FALSE"
    return f"r.id, r.session, r.request, r.status, r.result, r.accepted_at, r.finished_at, {parked}"


def _record(row: Row) -> RunRecord:
    id, session, request, status, result, accepted_at, finished_at, parked = row
    return RunRecord(id, session, request, status, result, accepted_at, finished_at, bool(parked))


def _look_up(db: Database, columns: str, source: str, keys: Sequence[Row]) -> list[list[Row]]:
    """For each key its rows, sorted. The source gets each key's position as its first column, `i`."""
    found: list[list[Row]] = [[] for _ in keys]
    for position, *row in sorted(db.select(f"given.i, {columns}", source, [(i, *key) for i, key in enumerate(keys)])):
        found[position].append(row)
    return found
