"""The order in which a session's runs arrived, which is that of their rows, whichever runtime accepted them."""

from __future__ import annotations

from runtime.errors import BeamtreeError
from runtime.journal._database import Database
from runtime.journal._records import ACTOR_RUN
from runtime.journal._writes import Accept


def refuse_crowded(db: Database, accepts: list[Accept]) -> None:
    """Call it once the runs are inserted, with their sessions' rows locked since before that."""
    for each in accepts:
        if each.most_ahead is not None and len(ahead := ahead_of(db, each.run)) > each.most_ahead:
            raise BeamtreeError("busy", f"session {each.session!r} is busy with run {next(iter(ahead))}")


def ahead_of(db: Database, run: str) -> dict[str, bool]:
    """The unfinished runs that its session accepted before it, oldest first, and whether each is parked.

    Durable actors' runs, which never finish, are left out.
    """
    rows = db.query(
        f"""SELECT r.n, r.id, r.wake_at >= 0 FROM runs own CROSS JOIN runs r
        WHERE own.id = ? AND r.session = own.session AND r.finished_at IS NULL AND (r.n < own.n) IS TRUE
            AND substr(r.id, 1, {len(ACTOR_RUN)}) <> ?""",
        run,
        ACTOR_RUN,
    )
    return {id: bool(parked) for _, id, parked in sorted(map(tuple, rows))}
