"""Searches runs a slice at a time, newest first, so that commits go on between slices however rare a match is.

One index, for the narrowest filter, gives a slice its runs. The other filters are then tried on each of them.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence

from runtime.journal._database import Database, Row
from runtime.journal._records import Search

_SLICE_BYTES = 400_000  # for all the searches of a batch, though each gets at least one run
_RUN_BYTES = 500  # the least that a run counts for
_ASKS = "EXISTS (SELECT 1 FROM waiters WHERE run = runs.id AND (since IS NOT NULL) IS TRUE)"

_Condition = tuple[str, Row]
Slice = tuple[list[int], int | None]
"""The numbers of the runs that match, and the `before` of the next slice if there is one."""


def slices(db: Database, searches: Sequence[tuple[Search, int, int]]) -> list[Slice]:
    return [_slice(db, *each, allowance=_SLICE_BYTES // len(searches)) for each in searches]


def _slice(db: Database, search: Search, before: int, limit: int, *, allowance: int) -> Slice:
    if db.format == 1 and (search.account or search.origin):
        return [], None
    is_labelled = not (search.target or search.error_kind) or _is_labelled(db)
    (narrowest, key), *others = list(_indexed(search, is_labelled)) or [("TRUE", ())]
    others += _unindexed(db, search, is_labelled)
    most = allowance // _RUN_BYTES + 1 if others else limit
    source = f"(SELECT n FROM runs WHERE {narrowest} AND n < ? ORDER BY n DESC LIMIT ?) AS listed"
    numbers = _numbers(db, source, *key, before, most)
    last = numbers[-1] if len(numbers) == most else None
    if others and numbers:
        # In SQLite, the columns after the request and the result are reached only by way of those.
        if search.text or search.target or search.error_kind or search.account or search.waiting is not None:
            last = _last_within(db, numbers, allowance) or last
        tried = [n for n in numbers if n >= (last or 0)]
        conditions = " AND ".join(f"({sql})" for sql, _ in others)
        values = (each for _, values in others for each in values)
        # CASE, so that the planner neither searches by these conditions nor tries them on runs beyond the slice.
        source = f"runs WHERE CASE WHEN {conditions} THEN TRUE END AND {db.AMONG}"
        numbers = _numbers(db, source, *values, json.dumps(tried))
    return (numbers[:limit], numbers[limit - 1]) if len(numbers) > limit else (numbers, last)


def _numbers(db: Database, source: str, *parameters: object) -> list[int]:
    return sorted((n for [n] in db.select_where("n", source, *parameters)), reverse=True)


def _last_within(db: Database, numbers: list[int], allowance: int) -> int | None:
    """The run with which their texts pass the allowance, if they do. It reads no further."""
    size = " + ".join(f"coalesce({db.LENGTH_OF.format(each)}, 0)" for each in ("request", "result"))
    totals = f"SELECT n, sum({size}) OVER (ORDER BY n DESC ROWS UNBOUNDED PRECEDING) AS total FROM runs"
    sql = f"SELECT n FROM ({totals} WHERE {db.AMONG}) AS summed WHERE total > ? LIMIT 1"
    return next((n for [n] in db.query(sql, json.dumps(numbers), allowance)), None)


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
