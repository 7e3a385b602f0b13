"""The reads that come in pages: the query for each, and the records that its rows become."""

from __future__ import annotations

from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any

from runtime.errors import BeamtreeError
from runtime.journal._batch import (
    GetBlob,
    GetEntries,
    GetFound,
    GetLarge,
    GetParked,
    GetRun,
    GetRuns,
    GetUnfinished,
    GetValue,
    GetValues,
    Large,
    PagedRead,
)
from runtime.journal._blobs import FORMAT_1_OUTPUTS
from runtime.journal._database import Beyond, Database, Row, Undecodable
from runtime.journal._pages import Listing, Page, Query
from runtime.journal._parking import passed
from runtime.journal._records import Entry, Found, Origin, Parked, RunRecord

_ENTRIES = Listing("entries", ("run", "task", "seq"), ("at",), ("data",), "task, seq")
_VALUES = Listing("session_values", ("session", "name"), ("amount",), ("value",), "name")
_BLOBS = Listing("blobs", ("hash",), (), ("data",), "hash")
_OF_RUN = "(SELECT blob FROM run_blobs WHERE run = ? AND name = ?)"
_OF_SESSION = "(SELECT blob FROM session_blobs WHERE session = ? AND name = ?)"
_RUN_FACTS = ("session", "status", "accepted_at", "finished_at")
_RUNS = Listing("runs", ("n", "id"), (*_RUN_FACTS, "wake_at >= 0"), ("request", "result"), "n")
_FORMAT_1_RUNS = _RUNS._replace(others=(*_RUN_FACTS, "FALSE"))
_ORIGIN = ("origin_run", "origin_kind", "origin_step")


def query_for(db: Database, read: PagedRead) -> Query:
    runs = _RUNS if db.format > 1 else _FORMAT_1_RUNS
    match read:
        case GetRun(id):
            return Query(runs, "id = ?", (id,))
        case GetValues(session, prefix, None):
            return Query(_VALUES, "session = ? AND name BETWEEN ? AND ?", (session, prefix, Beyond(prefix)))
        case GetValues(session, prefix, (_, name, *_)):
            return Query(_VALUES, "session = ? AND name > ? AND name <= ?", (session, name, Beyond(prefix)), alone=True)
        case GetUnfinished(session, after):
            condition = "session = ? AND finished_at IS NULL AND wake_at <= ?"
            if after is None:
                return Query(runs, condition, (session, passed(db)))
            return Query(runs, f"{condition} AND n > ?", (session, passed(db), after[0]), alone=True)
        case GetValue(session, name):
            return Query(_VALUES, "session = ? AND name = ?", (session, name))
        case GetBlob(run, name, None):
            return Query(_BLOBS, f"n = {_OF_RUN}", (run, name))
        case GetBlob(run, name, session):
            return Query(_BLOBS, f"n = coalesce({_OF_RUN}, {_OF_SESSION})", (run, name, session, name))
        case GetEntries():
            return _entries_query(db, read)
        case GetRuns():
            return _runs_query(runs, read)
        case GetFound(numbers, after):
            others = (*runs.others, *(_ORIGIN if db.format > 1 else ["NULL"] * len(_ORIGIN)))
            left = [n for n in numbers if after is None or n < after[0]]
            condition = f"n IN ({', '.join('?' * len(left)) or 'NULL'})"
            return Query(runs._replace(others=others, order="n DESC"), condition, left, alone=True)
        case GetParked():
            return _parked_query(db, read)
    raise TypeError(f"{read!r} is not a read")


def read_on(read: PagedRead, page: Page) -> Generator[PagedRead | GetLarge, Any, list[Any]]:
    """From a read's first page to all its records. It yields each further read, and is sent the answer."""
    records: list[Any] = []
    while True:
        fetched: dict[Large, object] = {}
        for missing in page.missing():
            fetched |= yield missing
        if fetched:
            page.fill(fetched)
        rows = page.complete_rows()
        records += map(_RECORDS[type(read)], rows)
        if not page.more:
            return records
        if page.rows and not isinstance(read, GetRun | GetValue | GetBlob):
            read = replace(read, after=tuple(page.rows[-1][:3]))
            if isinstance(read, GetRuns | GetParked) and read.limit is not None:
                read = replace(read, limit=read.limit - len(rows))
        page = yield read


def _entries_query(db: Database, read: GetEntries) -> Query:
    first, last = ("", Beyond("")) if read.task is None else (read.task, read.task)
    outputs = f"substr(task, 1, {len(FORMAT_1_OUTPUTS)}) <> '{FORMAT_1_OUTPUTS}'"
    of_run = "run = ?" if db.format > 1 else f"{outputs} AND run = ?"
    if read.after is None:
        return Query(_ENTRIES, f"{of_run} AND task BETWEEN ? AND ? AND seq >= ?", (read.run, first, last, read.since))
    condition = f"{of_run} AND (task, seq) > (?, ?) AND task <= ? AND seq >= ?"
    return Query(_ENTRIES, condition, (*read.after, last, read.since), alone=True)


def _runs_query(runs: Listing, read: GetRuns) -> Query:
    given = {"session = ?": read.session, "n < ?": read.after and read.after[0]}
    given = {condition: value for condition, value in given.items() if value is not None}
    condition = " AND ".join([*given, "finished_at IS NULL" if read.unfinished else "TRUE"])
    condition += " AND wake_at < 0" if read.unparked else ""
    return Query(runs._replace(order="n DESC"), condition, list(given.values()), read.limit, alone=True)


def _parked_query(db: Database, read: GetParked) -> Query:
    listing = Listing("waiters", ("n", "run", "key"), ("session", "role", db.IN_FULL.format("since")), ("data",), "n")
    filters = {"key": read.key, "run": read.run, "session": read.session, "role": read.role}
    given = {column: value for column, value in filters.items() if value is not None}
    # Only the narrowest filter may choose the index: a session may hold every parked run.
    conditions = [f"({column} = ?) IS TRUE" if n else f"{column} = ?" for n, column in enumerate(given)]
    parameters: Row = tuple(given.values())
    if read.asking is not None:  # through their own index, since any number of others may only sleep
        narrowed = " AND ".join(["since IS NOT NULL", *(f"({column} = ?) IS TRUE" for column in given)])
        asking = f"run IN (SELECT run FROM waiters WHERE {narrowed} ORDER BY since LIMIT {int(read.asking)})"
        conditions, parameters = [asking, *(f"({column} = ?) IS TRUE" for column in given)], (*parameters, *parameters)
    after = "n > ?" if read.asking is None else "(n > ?) IS TRUE"
    parameters = (*parameters, read.after[0] if read.after else 0)
    return Query(listing, " AND ".join([*conditions, after]), parameters, read.limit, alone=True)


def _listed_run(row: Row) -> RunRecord:
    _, id, session, status, accepted_at, finished_at, parked, request, result = row
    return RunRecord(id, session, _or_empty(request), status, _or_empty(result), accepted_at, finished_at, bool(parked))


def _found(row: Row) -> Found:
    *facts, origin, kind, step, request, result = row
    return Found(row[0], _listed_run([*facts, request, result]), Origin(origin, kind, step) if origin else None)


def _run(row: Row) -> RunRecord:
    _check(row, "run", row[1])
    return _listed_run(row)


def _entry(row: Row) -> Entry:
    run, task, seq, at, data = row
    _check(row, "an entry of run", run)
    return Entry(run, task, seq, data, at)


def _value(row: Row) -> tuple[str, str]:
    session, name, amount, text = row
    _check(row, "a value of session", session)
    return name, f"{amount:.15g}" if text is None else text


def _parked(row: Row) -> Parked:
    _, run, key, session, role, since, data = row
    return Parked(run, session, key, role, None if since is None else float(since), _or_empty(data))


def _check(row: Row, what: str, name: str) -> None:
    if Undecodable in map(type, row):
        message = f"{what} {name!r} is damaged in the journal: its text is not UTF-8; restore a backup to get it back"
        raise BeamtreeError("unreadable", message)


def _or_empty(text: Any) -> Any:
    """One run's damage must not hide the others in a list. Empty text is not JSON, so nobody takes it for whole."""
    return "" if type(text) is Undecodable else text


_RECORDS: dict[type, Callable[[Row], object]] = {
    GetRun: _run,
    GetRuns: _listed_run,
    GetFound: _found,
    GetUnfinished: _listed_run,
    GetEntries: _entry,
    GetValues: _value,
    GetValue: _value,
    GetParked: _parked,
    GetBlob: lambda row: row[1],
}
