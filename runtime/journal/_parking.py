"""Parked runs: those that only wait, and have left memory.

A run's `wake_at` is AWAKE, a time, or NEVER. So one range of an index holds the unfinished runs that need an
owner now, however many others are parked.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from runtime.journal._database import Database
from runtime.journal._errors import unknown_run
from runtime.journal._records import DueRuns
from runtime.journal._writes import Park, Unpark, Wake

AWAKE = -1.0
NEVER = 1e18
_MOST_DUE = 1000
_CLOCK_STEP = 0.0001  # the database's time is rounded to this


def due_by(db: Database) -> float:
    """A run needs an owner if its `wake_at` is no later than this."""
    return db.now + _CLOCK_STEP


def set_parking(db: Database, writes: list[Park | Unpark]) -> None:
    """Only a run's last write counts. A run that has finished cannot be parked."""
    last: dict[str, Park | Unpark] = {}
    for write in writes:
        last.pop(write.run, None)
        last[write.run] = write
    remove_waiters(db, list(last))
    db.change(
        """UPDATE runs SET wake_at = given.wake_at FROM ROWS(id, wake_at)
        WHERE runs.id = given.id AND (runs.finished_at IS NULL AND runs.wake_at <> given.wake_at) IS TRUE""",
        [(run, _wake_at(write)) for run, write in last.items()],
    )
    parks = [write for write in last.values() if isinstance(write, Park)]
    found = db.select("id, session, finished_at", "runs WHERE id IN (ROWS)", [(each.run,) for each in parks])
    if len(found) < len(parks):
        raise unknown_run(each.run for each in parks)
    sessions = {run: session for run, session, finished_at in found if finished_at is None}
    db.change(
        "INSERT INTO waiters (run, session, key, role, since, data) ROWS",
        [
            (park.run, sessions[park.run], each.key, each.role, each.since, each.data)
            for park in parks
            if park.run in sessions
            for each in park.waiters
        ],
    )
    # Retention does not look at a pinned session, and unpins it when it removes one of its runs.
    db.change(
        """INSERT INTO sessions (session, epoch, expires_at, last_used_at, pinned) ROWS
        ON CONFLICT (session) DO UPDATE SET pinned = 1 WHERE sessions.pinned = 0""",
        [(session, 0, 0.0, db.now, 1) for session in sorted(set(sessions.values()))],
    )


def wake(db: Database, writes: list[Wake]) -> None:
    db.change(
        "UPDATE runs SET wake_at = 0 WHERE id IN (ROWS) AND (wake_at > 0) IS TRUE", [(each.run,) for each in writes]
    )


def remove_waiters(db: Database, runs: list[str]) -> None:
    db.change("DELETE FROM waiters WHERE run IN (ROWS)", [(run,) for run in runs])


def count_waiters(db: Database, prefixes: Sequence[str]) -> list[int]:
    """For each prefix, how many waiters' `data` begins with it. This reads them all."""
    counts = ", ".join(f"count(*) FILTER (WHERE substr(data, 1, {len(each)}) = ?)" for each in prefixes)
    return list(db.query(f"SELECT {counts} FROM waiters", *prefixes)[0])


def _wake_at(write: Park | Unpark) -> float:
    if isinstance(write, Unpark):
        return AWAKE
    if write.wake_at is None:
        return NEVER
    if math.isnan(write.wake_at):
        raise ValueError(f"run {write.run!r} cannot wake at {write.wake_at}")
    return float(min(max(write.wake_at, 0), NEVER))


def due(db: Database, owner: str, now: float) -> DueRuns:
    """The parked runs whose `wake_at` is `now` or earlier, in sessions with no live owner other than `owner`."""
    parked = "FROM runs r WHERE r.finished_at IS NULL AND r.wake_at"
    in_order = "ORDER BY r.finished_at, r.wake_at"  # as the index has them
    now = float(max(now, 0))
    runs = db.query(
        f"""SELECT r.id, r.session {parked} BETWEEN 0 AND ? AND NOT EXISTS (
            SELECT 1 FROM sessions s WHERE s.session = r.session AND s.owner <> ? AND s.expires_at > ?)
        {in_order} LIMIT {_MOST_DUE}""",
        now,
        owner,
        db.now,
    )
    [[next_at, count]] = db.query(
        f"""SELECT (SELECT r.wake_at {parked} > ? {in_order} LIMIT 1), (SELECT count(*) {parked} >= 0)""",
        now,
    )
    return DueRuns([(run, session) for run, session in runs], None if next_at == NEVER else next_at, count)
