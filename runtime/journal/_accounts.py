"""Which account a session belongs to, and how long the days' spending is kept.

A session belongs to the account of its first run, or to none if that run had none. An account is recorded as one of
the session's values, so it lasts as long as the conversation does, even when the runs have gone.
"""

from __future__ import annotations

import time

from runtime.errors import BeamtreeError
from runtime.journal._database import Database
from runtime.journal._leases import touch_sessions
from runtime.journal._writes import Accept

ACCOUNT = "account"
"""The name of that value."""

_SPENT, _SPENT_BY_ALL = "spent_by/", "spent/"
_SPENT_BY_ALL_KEPT_FOR = 7 * 86_400  # for a clock that was wrong and is put right
_EXPIRED_PER_STEP = 1000

# A durable actor or an operator's suppression may come before the first task, and neither is anybody's conversation.
_USED_WITH_NO_ACCOUNT = """ROWS(session) WHERE
    EXISTS (SELECT 1 FROM runs r WHERE r.session = given.session AND r.account IS NULL
        AND substr(r.id, 1, 7) <> '_actor:')
    OR EXISTS (SELECT 1 FROM session_values v WHERE v.session = given.session
        AND v.name NOT IN ('parked', 'suppressions') AND substr(v.name, 1, 6) <> 'spent/')"""


def session_taken(session: str) -> str:
    return f"session {session!r} was begun with another account, or with none; give each account sessions of its own"


def claim_sessions(db: Database, accepts: list[Accept]) -> None:
    """Once the runs are inserted. Raises "session_taken" for one whose session is not its account's."""
    claims = {each.session: each.account for each in accepts if each.account is not None}
    touch_sessions(db, claims)  # so that claims take turns with one another, and with opening the session
    named = f"session_values WHERE session IN (ROWS) AND name = '{ACCOUNT}'"
    owners: dict[str, str | None] = dict(db.select("session, value", named, [(each.session,) for each in accepts]))
    unowned = [(session,) for session in claims if session not in owners]
    owners |= {session: None for [session] in db.select("given.session", _USED_WITH_NO_ACCOUNT, unowned)}
    for each in accepts:
        if owners.setdefault(each.session, each.account) != each.account:
            raise BeamtreeError("session_taken", session_taken(each.session))
    db.change(
        "INSERT INTO session_values (session, name, value) ROWS",
        [(session, ACCOUNT, claims[session]) for [session] in unowned],
    )


def day_prefix(moment: float) -> str:
    """Of the counters of the runtime's own budget for that moment's UTC day."""
    return time.strftime(f"{_SPENT_BY_ALL}%Y-%m-%d/", time.gmtime(moment))


def spending_prefix(moment: float, account: str | None = None) -> str:
    """Of the runtime-wide counters for that moment's UTC day: one account's, or all. A measure's name follows it."""
    return time.strftime(f"{_SPENT}%Y-%m-%d/", time.gmtime(moment)) + ("" if account is None else f"{account}/")


def remove_old_spending(db: Database, max_age: float) -> bool:
    """Some counters of the days that ended longer ago than that. Returns whether there may be more."""
    old = f"SELECT name FROM session_values WHERE session = '' AND name > ? AND name < ? LIMIT {_EXPIRED_PER_STEP}"
    sql = f"DELETE FROM session_values WHERE session = '' AND name IN ({old})"
    db.execute(sql, _SPENT_BY_ALL, day_prefix(max(db.now - _SPENT_BY_ALL_KEPT_FOR, 0)))
    return db.execute(sql, _SPENT, spending_prefix(max(db.now - max_age, 0))) == _EXPIRED_PER_STEP
