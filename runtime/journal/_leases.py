"""Who owns each session.

Expiry only lets another owner take a session. What stops the old one is the epoch, which each commit must match,
so safety never rests on a clock.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from runtime.journal import _queries as queries
from runtime.journal._batch import Expire, OpenSession, PagedRead, Release, Renew
from runtime.journal._database import Database
from runtime.journal._pages import Page, Pager
from runtime.journal._parking import NEVER, due_by
from runtime.journal._records import Lease
from runtime.journal._replicas import leave


def opening_reads(opening: OpenSession) -> tuple[PagedRead, PagedRead]:
    """The reads of a session's values and unfinished runs, whose first pages come with its lease."""
    session = opening.session
    return PagedRead(queries.values, (session, opening.prefix), {}), PagedRead(queries.needing_owner, (session,), {})


@dataclass(frozen=True)
class Leases:
    """The changes to leases that last `seconds`."""

    seconds: float

    def open(self, pager: Pager, db: Database, opens: Sequence[OpenSession]) -> list[tuple[Lease, Page, Page] | None]:
        """For each, the lease and the first pages of the session's values and unfinished runs."""
        sessions = [each.session for each in opens]
        if len(set(sessions)) < len(sessions):  # a statement can change a row only once
            half = len(opens) // 2
            return self.open(pager, db, opens[:half]) + self.open(pager, db, opens[half:])
        leases = self._take(db, opens)
        pages = pager.read([read for each in opens for read in opening_reads(each)])
        return [
            (leases[each.session], values, runs) if leases[each.session].owner == each.owner else None
            for each, values, runs in zip(opens, pages[::2], pages[1::2], strict=True)
        ]

    def _take(self, db: Database, opens: Sequence[OpenSession]) -> dict[str, Lease]:
        """Returns each session's lease afterwards, whoever has it."""
        # Epochs start from the time, so that none recurs after retention has removed a session.
        db.change(
            """INSERT INTO sessions (session, owner, epoch, expires_at, last_used_at) ROWS
            ON CONFLICT (session) DO UPDATE SET
                owner = excluded.owner, epoch = sessions.epoch + 1,
                expires_at = excluded.expires_at, last_used_at = excluded.last_used_at
            WHERE sessions.owner IS NULL OR sessions.owner = excluded.owner
                OR sessions.expires_at <= excluded.last_used_at""",
            sorted((each.session, each.owner, int(db.now * 1e6), db.now + self.seconds, db.now) for each in opens),
        )
        rows = db.select(
            "session, owner, epoch", "sessions WHERE session IN (ROWS)", [(each.session,) for each in opens]
        )
        return {row[0]: Lease(*row) for row in rows}

    def renew(self, db: Database, renewals: Sequence[Renew]) -> list[set[str]]:
        held = []
        for each in renewals:
            db.execute("UPDATE sessions SET expires_at = ? WHERE owner = ?", db.now + self.seconds, each.owner)
            held.append({row[0] for row in db.select("session", "sessions WHERE owner IN (ROWS)", [(each.owner,)])})
        return held

    def release(self, db: Database, releases: Sequence[Release]) -> list[None]:
        db.change(
            """UPDATE sessions SET owner = r.name, epoch = given.epoch + 1, expires_at = r.expires_at
            FROM ROWS(session, owner, epoch, successor), replicas r
            WHERE sessions.session = given.session AND (sessions.owner = given.owner) IS TRUE
                AND sessions.epoch = given.epoch AND r.name = given.successor""",
            [(each.lease.session, each.lease.owner, each.lease.epoch, each.to) for each in releases if each.to],
        )
        db.change(
            """UPDATE sessions SET owner = NULL, last_used_at = given.at FROM ROWS(session, owner, epoch, at)
            WHERE sessions.session = given.session AND (sessions.owner = given.owner) IS TRUE
                AND sessions.epoch = given.epoch""",
            [(each.lease.session, each.lease.owner, each.lease.epoch, db.now) for each in releases],
        )
        db.change(
            """DELETE FROM sessions WHERE session IN (ROWS) AND (owner IS NULL) IS TRUE
                AND NOT EXISTS (SELECT 1 FROM runs r WHERE r.session = sessions.session)
                AND NOT EXISTS (SELECT 1 FROM session_values v WHERE v.session = sessions.session)""",
            [(each.lease.session,) for each in releases if each.was_empty],
        )
        return [None] * len(releases)

    def expire(self, db: Database, expiries: Sequence[Expire]) -> list[None]:
        for each in expiries:
            db.execute("UPDATE sessions SET owner = NULL, last_used_at = ? WHERE owner = ?", db.now, each.owner)
            leave(db, each.owner)
        return [None] * len(expiries)


def owners(db: Database, sessions: Sequence[tuple[str]]) -> list[str | None]:
    """A session's live owner."""
    rows = db.select("session, owner, expires_at", "sessions WHERE session IN (ROWS)", sessions)
    live = {session: owner for session, owner, expires_at in rows if expires_at > db.now}
    return [live.get(session) for [session] in sessions]


def owned(db: Database, owner: str) -> list[tuple[str, str]]:
    """The id and session of each unfinished run in the owner's sessions, but for those parked and not due."""
    source = """sessions s CROSS JOIN runs r
        WHERE s.owner = ? AND r.session = s.session AND r.finished_at IS NULL AND r.wake_at <= ?"""
    runs = db.select_where("r.n, r.id, r.session", source, owner, due_by(db))
    return [(run, session) for _, run, session in sorted(runs)]


def orphans(db: Database, owner: str, age: float = 0.0) -> list[str]:
    """The sessions that have unfinished runs and no live owner other than `owner`, longest waiting first.

    A parked run does not count, unless its `wake_at` has passed. Nor does one accepted within `age` seconds.
    """
    source = """runs r WHERE r.finished_at IS NULL AND r.wake_at <= ? AND r.accepted_at <= ? AND NOT EXISTS (
        SELECT 1 FROM sessions s WHERE s.session = r.session AND s.owner <> ? AND s.expires_at > ?)"""
    runs = db.select_where("r.n, r.session", source, due_by(db), db.now - age if age else NEVER, owner, db.now)
    return list(dict.fromkeys(session for _, session in sorted(runs)))


def touch_sessions(db: Database, sessions: Iterable[str]) -> None:
    """Lock these sessions' rows, and mark them as used now. A new row's epoch starts from the time, as in `_take`."""
    db.change(
        """INSERT INTO sessions (session, epoch, expires_at, last_used_at) ROWS
        ON CONFLICT (session) DO UPDATE SET last_used_at = excluded.last_used_at""",
        [(session, int(db.now * 1e6), 0.0, db.now) for session in sorted(sessions)],
    )
