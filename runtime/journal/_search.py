"""Searches runs a slice at a time, newest first, so that commits go on between slices however rare a match is.

One index, for the narrowest filter, gives a slice its runs. The other filters are then tried on each of them.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence

from runtime.journal._batch import GetSlice
from runtime.journal._database import Database, Row
from runtime.journal._records import Search

_SLICE_BYTES = 1_000_000  # for all the searches of a batch, though each gets at least one run
_RUN_BYTES = 500  # what a run counts for, besides its request and its result
_ASKS = "EXISTS (SELECT 1 FROM waiters WHERE run = runs.id AND (since IS NOT NULL) IS TRUE)"

_Condition = tuple[str, Row]
Slice = tuple[list[int], int | None]
"""The numbers of the runs that match, and the `before` of the next slice if there is one."""


def get_slices(db: Database, reads: Sequence[GetSlice]) -> list[Slice]:
    return [_slice(db, each, _SLICE_BYTES // len(reads)) for each in reads]


def _slice(db: Database, read: GetSlice, allowance: int) -> Slice:
    search = read.search
    if db.format == 1 and (search.account or search.origin):
        return [], None
    is_labelled = not (search.target or search.error_kind) or _is_labelled(db)
    (narrowest, key), *others = list(_indexed(search, is_labelled)) or [("TRUE", ())]
    others += _unindexed(db, search, is_labelled)
    most = allowance // _RUN_BYTES + 1 if others else read.limit
    runs = f"runs WHERE n IN (SELECT n FROM runs WHERE {narrowest} AND n < ? ORDER BY n DESC LIMIT ?)"
    of_runs = (*key, read.before, most)
    last = None
    if others:
        # In SQLite, the columns after the request and the result are reached only by way of those.
        reads_far = search.text or search.target or search.error_kind or search.account or search.waiting is not None
        sizes = [f"coalesce({db.LENGTH_OF.format(each)}, 0)" for each in ("request", "result") if reads_far]
        total = f"sum({' + '.join([str(_RUN_BYTES), *sizes])}) OVER (ORDER BY n DESC ROWS UNBOUNDED PRECEDING)"
        sql = f"SELECT n FROM (SELECT n, {total} AS total FROM {runs}) AS summed WHERE total > ? LIMIT 1"
        last = next((n for [n] in db.query(sql, *of_runs, allowance)), None)
    conditions = " AND ".join(f"({sql})" for sql, _ in others) or "TRUE"
    # CASE, so that the planner neither searches by these conditions nor tries them on runs beyond the slice.
    matching = f"SELECT n FROM {runs} AND CASE WHEN n >= ? THEN {conditions} END ORDER BY n DESC LIMIT ?"
    values = (each for _, values in others for each in values)
    found = db.select_where("n", f"({matching}) AS matching", *of_runs, last or 0, *values, read.limit)
    numbers = sorted((n for [n] in found), reverse=True)
    return numbers, numbers[-1] if len(numbers) == read.limit else last


def _is_labelled(db: Database) -> bool:
    """Whether every run has its `target` and `error_kind`. Those that lack them are older than all that have them."""
    return db.format > 1 and db.query("SELECT target FROM runs ORDER BY n LIMIT 1") != [[None]]


def _indexed(search: Search, is_labelled: bool) -> Iterator[_Condition]:
    """The likeliest to be narrow comes first."""
    for column, value in (("origin_run", search.origin), ("session", search.session)):
        if value is not None:
            yield f"{column} = ?", (value,)
    if search.unfinished:
        yield "finished_at IS NULL", ()
    if search.error_kind and is_labelled:
        yield "error_kind = ?", (search.error_kind,)
    if search.account:
        yield "account = ?", (search.account,)
    if search.target and is_labelled:
        yield "target = ?", (search.target,)


def _unindexed(db: Database, search: Search, is_labelled: bool) -> Iterator[_Condition]:
    if search.statuses:
        yield f"status IN ({', '.join('?' * len(search.statuses))})", search.statuses
    if search.since is not None:
        yield "accepted_at >= ?", (search.since,)
    if search.until is not None:
        yield "accepted_at < ?", (search.until,)
    if search.waiting is not None and db.format > 1:
        yield f"wake_at < 0 OR {'' if search.waiting else 'NOT'} {_ASKS}", ()
    if search.target and not is_labelled:
        yield _label_or(db, "target", search.target, db.contains("request", search.target_mark))
    if search.error_kind and not is_labelled:
        mark = f'"kind":{json.dumps(search.error_kind, ensure_ascii=False)}'
        yield _label_or(db, "error_kind", search.error_kind, db.contains("result", mark))
    if text := search.text:
        places = (
            db.contains("id", text),
            db.contains("session", text),
            db.fields_contain("request", ("task",), text),
            db.fields_contain("result", ("output", "partial", "error.message"), text),
        )
        yield " OR ".join(sql for sql, _ in places), [each for _, values in places for each in values]


def _label_or(db: Database, column: str, label: str, otherwise: _Condition) -> _Condition:
    sql, values = otherwise
    if db.format == 1:
        return otherwise
    return f"CASE WHEN target IS NULL THEN {sql} ELSE {column} = ? END", (*values, label)
