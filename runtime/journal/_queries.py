"""The reads that come in pages: the query for each, and the records that its rows become.

`after` is the start of the last row that the read has had, or None for its first page.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from runtime.errors import BeamtreeError
from runtime.journal._batch import After
from runtime.journal._blobs import FORMAT_1_OUTPUTS
from runtime.journal._database import Database, PrefixEnd, Row, Undecodable
from runtime.journal._pages import Listing, Query
from runtime.journal._parking import due_by
from runtime.journal._records import Entry, FoundRun, Origin, ParkedWaiter, RunRecord

_ENTRIES = Listing("entries", ("run", "task", "seq"), ("at",), ("data",), "task, seq")
_VALUES = Listing("session_values", ("session", "name"), ("amount",), ("value",), "name")
_BLOBS = Listing("blobs", ("hash",), (), ("data",), "hash")
_OF_RUN = "(SELECT blob FROM run_blobs WHERE run = ? AND name = ?)"
_OF_SESSION = "(SELECT blob FROM session_blobs WHERE session = ? AND name = ?)"
_RUN_FACTS = ("session", "status", "accepted_at", "finished_at")
_RUNS = Listing("runs", ("n", "id"), (*_RUN_FACTS, "wake_at >= 0"), ("request", "result"), "n")
_FORMAT_1_RUNS = _RUNS._replace(others=(*_RUN_FACTS, "FALSE"))
_ORIGIN = ("origin_run", "origin_kind", "origin_step")


def run(db: Database, after: After, id: str) -> Query[RunRecord]:
    """The run, unless it was never accepted or retention has removed it."""
    return Query(_run, _runs(db), "id = ?", (id,), one_row=True)


def runs(
    db: Database,
    after: After,
    *,
    session: str | None = None,
    unfinished: bool = False,
    unparked: bool = False,
    limit: int | None = None,
) -> Query[RunRecord]:
    """Runs, newest first."""
    given = {"session = ?": session, "n < ?": after and after[0]}
    given = {condition: value for condition, value in given.items() if value is not None}
    condition = " AND ".join([*given, "finished_at IS NULL" if unfinished else "TRUE"])
    condition += " AND wake_at < 0" if unparked and db.format > 1 else ""
    return Query(_listed_run, _runs(db)._replace(order="n DESC"), condition, list(given.values()), limit, alone=True)


def needing_owner(db: Database, after: After, session: str) -> Query[RunRecord]:
    """A session's unfinished runs, oldest first, but for those parked and not due."""
    condition = "session = ? AND finished_at IS NULL AND wake_at <= ?"
    if after is None:
        return Query(_listed_run, _RUNS, condition, (session, due_by(db)))
    return Query(_listed_run, _RUNS, f"{condition} AND n > ?", (session, due_by(db), after[0]), alone=True)


def found(db: Database, after: After, numbers: Sequence[int]) -> Query[FoundRun]:
    """The runs with these numbers, newest first."""
    others = (*_runs(db).others, *(_ORIGIN if db.format > 1 else ["NULL"] * len(_ORIGIN)))
    left = [n for n in numbers if after is None or n < after[0]]
    condition = f"n IN ({', '.join('?' * len(left)) or 'NULL'})"
    return Query(_found, _RUNS._replace(others=others, order="n DESC"), condition, left, alone=True)


def entries(db: Database, after: After, run: str, task: str | None = None, *, since: int = 0) -> Query[Entry]:
    """A run's entries, by task, and by `seq` within a task. None has a `seq` below `since`."""
    first, last = ("", PrefixEnd("")) if task is None else (task, task)
    outputs = f"substr(task, 1, {len(FORMAT_1_OUTPUTS)}) <> '{FORMAT_1_OUTPUTS}'"
    of_run = "run = ?" if db.format > 1 else f"{outputs} AND run = ?"
    if after is None:
        return Query(_entry, _ENTRIES, f"{of_run} AND task BETWEEN ? AND ? AND seq >= ?", (run, first, last, since))
    condition = f"{of_run} AND (task, seq) > (?, ?) AND task <= ? AND seq >= ?"
    return Query(_entry, _ENTRIES, condition, (*after, last, since), alone=True)


def values(db: Database, after: After, session: str, prefix: str = "") -> Query[tuple[str, str]]:
    """A session's values, in order of name. A counter reads as its number, such as "3" or "0.25"."""
    if after is None:
        return Query(
            _named_value, _VALUES, "session = ? AND name BETWEEN ? AND ?", (session, prefix, PrefixEnd(prefix))
        )
    condition = "session = ? AND name > ? AND name <= ?"
    return Query(_named_value, _VALUES, condition, (session, after[1], PrefixEnd(prefix)), alone=True)


def value(db: Database, after: After, session: str, name: str) -> Query[str]:
    """One value or counter."""
    return Query(_value, _VALUES, "session = ? AND name = ?", (session, name), one_row=True)


def blob(db: Database, after: After, run: str, name: str, session: str | None = None) -> Query[bytes]:
    """What the run has kept by this name, or else what the session has."""
    if db.format == 1:
        return Query(_format_1_blob, _ENTRIES, "run = ? AND task = ?", (run, FORMAT_1_OUTPUTS + name), one_row=True)
    if session is None:
        return Query(itemgetter(1), _BLOBS, f"n = {_OF_RUN}", (run, name), one_row=True)
    condition = f"n = coalesce({_OF_RUN}, {_OF_SESSION})"
    return Query(itemgetter(1), _BLOBS, condition, (run, name, session, name), one_row=True)


def parked(
    db: Database,
    after: After,
    *,
    session: str | None = None,
    role: str | None = None,
    run: str | None = None,
    key: str | None = None,
    limit: int | None = None,
    asking: int | None = None,
) -> Query[ParkedWaiter] | None:
    """The waiters of parked runs, longest parked first. Format 1 has none.

    With `asking`, only those of the runs in which that many, the longest waiting, wait for a person.
    """
    if db.format == 1:
        return None
    listing = Listing("waiters", ("n", "run", "key"), ("session", "role", db.IN_FULL.format("since")), ("data",), "n")
    filters = {"key": key, "run": run, "session": session, "role": role}
    given = {column: value for column, value in filters.items() if value is not None}
    # Only the narrowest filter may choose the index: a session may hold every parked run.
    conditions = [f"({column} = ?) IS TRUE" if n else f"{column} = ?" for n, column in enumerate(given)]
    parameters: Row = tuple(given.values())
    if asking is not None:  # through their own index, since any number of others may only sleep
        unindexed = [f"({column} = ?) IS TRUE" for column in given]
        narrowed = " AND ".join(["since IS NOT NULL", *unindexed])
        longest = f"run IN (SELECT run FROM waiters WHERE {narrowed} ORDER BY since LIMIT {int(asking)})"
        conditions, parameters = [longest, *unindexed], (*parameters, *parameters)
    conditions.append("n > ?" if asking is None else "(n > ?) IS TRUE")
    return Query(_parked, listing, " AND ".join(conditions), (*parameters, after[0] if after else 0), limit, alone=True)


def _runs(db: Database) -> Listing:
    return _RUNS if db.format > 1 else _FORMAT_1_RUNS


def _listed_run(row: Row) -> RunRecord:
    _, id, session, status, accepted_at, finished_at, parked, request, result = row
    return RunRecord(id, session, _or_empty(request), status, _or_empty(result), accepted_at, finished_at, bool(parked))


def _found(row: Row) -> FoundRun:
    *facts, origin, kind, step, request, result = row
    return FoundRun(row[0], _listed_run([*facts, request, result]), Origin(origin, kind, step) if origin else None)


def _run(row: Row) -> RunRecord:
    _check(row, "run", row[1])
    return _listed_run(row)


def _entry(row: Row) -> Entry:
    run, task, seq, at, data = row
    _check(row, "an entry of run", run)
    return Entry(run, task, seq, data, at)


def _named_value(row: Row) -> tuple[str, str]:
    return row[1], _value(row)


def _value(row: Row) -> str:
    session, _, amount, text = row
    _check(row, "a value of session", session)
    return f"{amount:.15g}" if text is None else text


def _format_1_blob(row: Row) -> bytes:
    text: str = json.loads(_entry(row).data)
    return text.encode(errors="replace")


def _parked(row: Row) -> ParkedWaiter:
    _, run, key, session, role, since, data = row
    return ParkedWaiter(run, session, key, role, None if since is None else float(since), _or_empty(data))


def _check(row: Row, what: str, name: str) -> None:
    if Undecodable in map(type, row):
        message = f"{what} {name!r} is damaged in the journal: its text is not UTF-8; restore a backup to get it back"
        raise BeamtreeError("unreadable", message)


def _or_empty(text: Any) -> Any:
    """One run's damage must not hide the others in a list. Empty text is not JSON, so nobody takes it for whole."""
    return "" if type(text) is Undecodable else text
