"""Keeps the journal within its age and size, a small step at a time.

The oldest go first: finished runs, with all they own, and sessions that nobody holds and that have no run left,
with their values. An unfinished run and its session's values stay, whatever that does to the size.
"""

from __future__ import annotations

import logging
import math
from typing import NamedTuple

from actors.lowlevel import log
from runtime.journal._accounts import remove_old_spending
from runtime.journal._blobs import remove_unused
from runtime.journal._commits import ROW_BYTES
from runtime.journal._database import Database
from runtime.journal._evictions import keep_ids_taken, remove_expired
from runtime.journal._reservations import remove_abandoned

_STEP_ITEMS = 50
_STEP_BYTES = 2_000_000
_MEASURE_EVERY = 1 / 32  # of the limit, in bytes written
_TRIM_TO = 0.9  # of the limit, which leaves room for what is written between two measurements
_DAY = 86400
_RECEIPTS_KEPT_FOR = 30 * _DAY
_LOG_SECONDS = 60


class _Candidate(NamedTuple):
    """A finished run or an idle session that could be removed, with when it was last used."""

    at: float
    is_session: bool
    name: str
    size: int
    blob_size: int = 0
    """The part of `size` that is in blobs which nothing else refers to."""


class Retention:
    """The limits on a journal's age and size, and the removal that keeps to them."""

    def __init__(self, max_age: float, max_size: int, spending_max_age: float) -> None:
        self.spending_max_age = spending_max_age
        self.max_age = max_age
        self.max_size = max_size
        self.due = True
        self.size: int | None = None
        """As last measured."""
        self._unmeasured = 0
        self._excess = 0
        self._unlogged = 0
        self._logged_at = -math.inf

    def wrote(self, size: int) -> None:
        self._unmeasured += size
        if self._unmeasured > self.max_size * _MEASURE_EVERY:
            self.due = True

    def step(self, db: Database) -> int:
        """Remove a little, in the caller's transaction. Afterwards `due` says whether to go on.

        Returns how many runs and sessions went for size, before their time.
        """
        self.due = False
        if self._excess <= 0:
            limit = int(self.max_size * _TRIM_TO)
            self.size, self._unmeasured = db.used_bytes(limit), 0
            self._excess = self.size - limit
        cutoff = db.now - self.max_age
        chosen = self._choose(_oldest(db, math.inf if self._excess > 0 else cutoff), cutoff)
        if chosen:
            keep_ids_taken(db, [each.name for each in chosen if each.at >= cutoff and not each.is_session])
            self._excess -= _remove(db, chosen) - sum(each.blob_size for each in chosen)
            self.due = True
        else:
            self._excess = 0
            db.execute("DELETE FROM receipts WHERE at < ?", db.now - _RECEIPTS_KEPT_FOR)
            remove_abandoned(db)
            self.due = remove_expired(db) or remove_old_spending(db, self.spending_max_age) or db.shrink(self.max_size)
        return sum(each.at >= cutoff for each in chosen)

    def log_evictions(self, count: int, now: float) -> None:
        """One line a minute at most, with the count since the last."""
        self._unlogged += count
        if self._unlogged and abs(now - self._logged_at) >= _LOG_SECONDS:
            remedy = "raise journal.max_size to keep finished runs and idle sessions until journal.max_age"
            log(logging.WARNING, "journal.evicted", removed=self._unlogged, max_size=self.max_size, remedy=remedy)
            self._unlogged, self._logged_at = 0, now

    def _choose(self, candidates: list[_Candidate], cutoff: float) -> list[_Candidate]:
        chosen, freed = [], 0
        for candidate in candidates:
            if freed >= _STEP_BYTES or (candidate.at >= cutoff and freed >= self._excess):
                break
            chosen.append(candidate)
            freed += candidate.size
        self._excess -= freed
        return chosen


def _oldest(db: Database, before: float) -> list[_Candidate]:
    size = db.SIZE_OF
    runs = db.select(
        "at, n, id, size, blob_size",
        f"""(SELECT r.finished_at AS at, r.n, r.id,
                {ROW_BYTES} + {size}(r.request) + coalesce({size}(r.result), 0)
                + (SELECT coalesce(sum({ROW_BYTES} + {size}(data)), 0) FROM entries WHERE run = r.id)
                + {ROW_BYTES} * (SELECT count(*) FROM run_blobs WHERE run = r.id)
                + {ROW_BYTES} * (SELECT count(*) FROM messages WHERE run = r.id) AS size,
                (SELECT coalesce(sum((SELECT {size}(data) FROM blobs WHERE n = own.blob)), 0) FROM run_blobs own
                WHERE own.run = r.id AND (SELECT 1 FROM run_blobs other
                    WHERE other.blob = own.blob AND other.run <> r.id LIMIT 1) IS NULL
                    AND (SELECT 1 FROM session_blobs WHERE blob = own.blob LIMIT 1) IS NULL) AS blob_size
            FROM runs r WHERE r.finished_at < (ROWS) ORDER BY r.finished_at LIMIT {_STEP_ITEMS}) AS oldest""",
        [(before,)],
    )
    if len(runs) == _STEP_ITEMS:  # later sessions can wait for a later step, which keeps this search short
        before = max(at for at, *_ in runs) + 0.001
    sessions = db.select(
        "at, session, size, blob_size",
        f"""(SELECT last_used_at AS at, session, {ROW_BYTES} + (
                SELECT coalesce(sum({ROW_BYTES} + coalesce({size}(value), 0)), 0)
                FROM session_values v WHERE v.session = sessions.session) AS size,
                (SELECT coalesce(sum((SELECT {size}(data) FROM blobs WHERE n = own.blob)), 0) FROM session_blobs own
                WHERE own.session = sessions.session AND (SELECT 1 FROM session_blobs other
                    WHERE other.blob = own.blob AND other.session <> own.session LIMIT 1) IS NULL
                    AND (SELECT 1 FROM run_blobs WHERE blob = own.blob LIMIT 1) IS NULL) AS blob_size
            FROM sessions WHERE pinned = 0 AND last_used_at < (ROWS) AND {_idle(db.now)}
            ORDER BY last_used_at LIMIT {_STEP_ITEMS}) AS oldest""",
        [(before,)],
    )
    found = [_Candidate(at, False, name, size + blobs, blobs) for at, _, name, size, blobs in sorted(runs)]
    found += [_Candidate(at, True, name, size + blobs, blobs) for at, name, size, blobs in sessions]
    return sorted(found, key=lambda each: each.at)[:_STEP_ITEMS]


def _remove(db: Database, chosen: list[_Candidate]) -> int:
    """Returns the size of the blobs that went with them."""
    runs = [(each.name,) for each in chosen if not each.is_session]
    sessions = [(each.name,) for each in chosen if each.is_session]
    blobs = db.select("blob", "run_blobs WHERE run IN (ROWS)", runs)
    blobs += db.select("blob", "session_blobs WHERE session IN (ROWS)", sessions)
    db.change(
        """UPDATE sessions SET pinned = 0 WHERE session IN (SELECT session FROM runs WHERE id IN (ROWS))
        AND pinned = 1 AND NOT EXISTS (
            SELECT 1 FROM runs WHERE session = sessions.session AND finished_at IS NULL AND wake_at >= 0)""",
        runs,
    )
    # Asked again, because another PostgreSQL client may have rewound a run or opened a session meanwhile.
    db.change("DELETE FROM runs WHERE id IN (ROWS) AND (finished_at IS NOT NULL) IS TRUE", runs)
    db.change(f"DELETE FROM sessions WHERE session IN (ROWS) AND {_idle(db.now)}", sessions)
    db.change(
        """DELETE FROM session_values WHERE session IN (ROWS)
        AND NOT EXISTS (SELECT 1 FROM sessions WHERE sessions.session = session_values.session)""",
        sessions,
    )
    return remove_unused(db, (number for [number] in blobs))


def _idle(now: float) -> str:
    """The condition for removing a session. A lease that ran out before yesterday no longer protects it."""
    abandoned = int(now // _DAY - 1) * _DAY
    return f"""session <> '' AND (owner IS NULL OR expires_at < {abandoned})
        AND NOT EXISTS (SELECT 1 FROM runs WHERE runs.session = sessions.session)"""
