"""Keeps the journal within its age and size, a small step at a time.

The oldest go first: finished runs, with their entries, and sessions that nobody holds and that have no run left,
with their values. An unfinished run and its session's values stay, whatever that does to the size.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from runtime.journal._commits import ROW_BYTES
from runtime.journal._database import Database

_STEP_ITEMS = 50
_STEP_BYTES = 2_000_000
_MEASURE_EVERY = 1 / 32  # of the limit, in bytes written
_TRIM_TO = 0.9  # of the limit, which leaves room for what is written between two measurements
_DAY = 86400
_RECEIPTS_KEPT_FOR = 30 * _DAY


class _Candidate(NamedTuple):
    at: float
    is_session: bool
    name: str
    size: int


class Retention:
    def __init__(self, max_age: float, max_size: int) -> None:
        self.max_age = max_age
        self.max_size = max_size
        self.due = True
        self.size: int | None = None
        """As last measured."""
        self._unmeasured = 0
        self._excess = 0

    def wrote(self, size: int) -> None:
        self._unmeasured += size
        if self._unmeasured > self.max_size * _MEASURE_EVERY:
            self.due = True

    def step(self, db: Database) -> None:
        """Remove a little, in the caller's transaction. Afterwards `due` says whether to go on."""
        self.due = False
        if self._excess <= 0:
            self.size, self._unmeasured = db.used_bytes(), 0
            self._excess = self.size - int(self.max_size * _TRIM_TO)
        cutoff = db.now - self.max_age
        doomed = self._choose(_oldest(db, math.inf if self._excess > 0 else cutoff), cutoff)
        if doomed:
            _remove(db, doomed)
            self.due = True
        else:
            self._excess = 0
            db.execute("DELETE FROM receipts WHERE at < ?", db.now - _RECEIPTS_KEPT_FOR)
            self.due = db.shrink(self.max_size)

    def _choose(self, candidates: list[_Candidate], cutoff: float) -> list[_Candidate]:
        doomed, freed = [], 0
        for candidate in candidates:
            if freed >= _STEP_BYTES or (candidate.at >= cutoff and freed >= self._excess):
                break
            doomed.append(candidate)
            freed += candidate.size
        self._excess -= freed
        return doomed


def _oldest(db: Database, before: float) -> list[_Candidate]:
    size = db.SIZE_OF
    runs = db.select(
        "at, id, size",
        f"""(SELECT r.finished_at AS at, r.id, {ROW_BYTES} + {size}(r.request) + coalesce({size}(r.result), 0)
                + (SELECT coalesce(sum({ROW_BYTES} + {size}(data)), 0) FROM entries WHERE run = r.id) AS size
            FROM runs r WHERE r.finished_at < (ROWS) ORDER BY r.finished_at LIMIT {_STEP_ITEMS}) AS oldest""",
        [(before,)],
    )
    if len(runs) == _STEP_ITEMS:  # later sessions can wait for a later step, which keeps this search short
        before = max(at for at, _, _ in runs) + 0.001
    sessions = db.select(
        "at, session, size",
        f"""(SELECT used_at AS at, session, {ROW_BYTES} + (
                SELECT coalesce(sum({ROW_BYTES} + coalesce({size}(value), 0)), 0)
                FROM session_values v WHERE v.session = sessions.session) AS size
            FROM sessions WHERE used_at < (ROWS) AND {_idle(db.now)}
            ORDER BY used_at LIMIT {_STEP_ITEMS}) AS oldest""",
        [(before,)],
    )
    found = [_Candidate(at, False, name, size) for at, name, size in runs]
    found += [_Candidate(at, True, name, size) for at, name, size in sessions]
    return sorted(found)[:_STEP_ITEMS]


def _remove(db: Database, doomed: list[_Candidate]) -> None:
    db.change("DELETE FROM runs WHERE id IN (ROWS)", [(each.name,) for each in doomed if not each.is_session])
    sessions = [(each.name,) for each in doomed if each.is_session]
    # Asked again, because another PostgreSQL client may have opened one meanwhile.
    db.change(f"DELETE FROM sessions WHERE session IN (ROWS) AND {_idle(db.now)}", sessions)
    db.change(
        """DELETE FROM session_values WHERE session IN (ROWS)
        AND NOT EXISTS (SELECT 1 FROM sessions WHERE sessions.session = session_values.session)""",
        sessions,
    )


def _idle(now: float) -> str:
    """The condition for removing a session. A lease that ran out before yesterday no longer protects it."""
    abandoned = int(now // _DAY - 1) * _DAY
    return f"""session <> '' AND (owner IS NULL OR expires_at < {abandoned})
        AND NOT EXISTS (SELECT 1 FROM runs WHERE runs.session = sessions.session)"""
