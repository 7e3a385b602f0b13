"""A run's life in the journal: acceptance, entries, its end, rewinding, and its retries and forks.

A session's runs arrived in the order of their rows, whichever runtime accepted them.
"""

from __future__ import annotations

from runtime.errors import BeamtreeError
from runtime.journal._accounts import claim_sessions
from runtime.journal._blobs import remove_unused
from runtime.journal._database import Database, Duplicate, MissingReference
from runtime.journal._errors import quoted, unknown_run
from runtime.journal._evictions import refuse_evicted
from runtime.journal._parking import AWAKE, NEVER, remove_waiters
from runtime.journal._records import ACTOR_RUN
from runtime.journal._writes import Accept, Append, Derive, Finish, Rewind

_MOST_LISTED = 1000


def accept(db: Database, accepts: list[Accept]) -> None:
    try:
        db.change(
            "INSERT INTO runs (id, session, status, accepted_at, request, chosen_id, account, target) ROWS",
            [(x.run, x.session, "running", db.now, x.request, int(x.chosen_id), x.account, x.target) for x in accepts],
        )
    except Duplicate:
        names = quoted(each.run for each in accepts)
        raise BeamtreeError("run_exists", f"run {names} exists already; attach to it, or choose another id") from None
    refuse_evicted(db, [each.run for each in accepts])  # afterwards, to see an eviction that the insert waited for
    if chosen := [each for each in accepts if each.chosen_session or each.account is not None]:
        claim_sessions(db, chosen)
    _refuse_crowded(db, accepts)


def _refuse_crowded(db: Database, accepts: list[Accept]) -> None:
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


def append(db: Database, appends: list[Append]) -> None:
    try:
        db.change(
            "INSERT INTO entries (run, task, seq, at, data) ROWS",
            [(each.run, each.task, each.seq, each.at or db.now, each.data) for each in appends],
        )
    except Duplicate:
        names = quoted(each.task for each in appends)
        raise BeamtreeError("fenced", f"another writer has journalled this step of task {names} already") from None
    except MissingReference:
        raise unknown_run(each.run for each in appends) from None


def finish(db: Database, finishes: list[Finish]) -> None:
    # `IS TRUE`, here and elsewhere, keeps SQLite's planner from searching by that condition instead of by key.
    finished = db.change(
        f"""UPDATE runs SET status = given.status, result = given.result, finished_at = given.at, wake_at = {AWAKE},
            error_kind = given.error_kind
        FROM ROWS(id, status, result, error_kind, at)
        WHERE runs.id = given.id AND (runs.finished_at IS NULL) IS TRUE""",
        [(each.run, each.status, each.result, each.error_kind, db.now) for each in finishes],
    )
    if finished < len(finishes):
        ids = {each.run for each in finishes}
        if len(db.select("id", "runs WHERE id IN (ROWS)", [(id,) for id in ids])) < len(ids):
            raise unknown_run(ids)
        raise BeamtreeError("fenced", f"run {quoted(ids)} has finished already")
    remove_waiters(db, [each.run for each in finishes])


def rewind(db: Database, writes: list[Rewind]) -> None:
    """Empty runs that go on, so that their histories need not grow with their age."""
    last = {each.run: each for each in writes}
    if not (runs := [(run,) for run in sorted(last)]):
        return
    reopen = (
        "UPDATE runs SET status = 'running', result = NULL, error_kind = NULL, finished_at = NULL WHERE id IN (ROWS)"
    )
    if db.change(reopen, runs) < len(runs):
        raise unknown_run(last)
    blobs = db.select("blob", "run_blobs WHERE run IN (ROWS)", runs)
    db.change("DELETE FROM entries WHERE run IN (ROWS)", runs)
    if blobs:
        db.change("DELETE FROM run_blobs WHERE run IN (ROWS)", runs)
        remove_unused(db, (number for [number] in blobs))
    oldest = db.select(
        "run, at",
        """(SELECT r.id AS run, (SELECT min(at) FROM messages WHERE run = r.id) AS at
        FROM runs r WHERE r.id IN (ROWS)) AS oldest""",
        runs,
    )
    for each in (last[run] for run, at in oldest if at is not None and at < last[run].ids_since):
        db.execute(
            f"""DELETE FROM messages WHERE run = ? AND at < ? AND at < (
                SELECT at FROM messages WHERE run = ? AND at < {NEVER} ORDER BY at DESC LIMIT 1 OFFSET ?)""",
            each.run,
            each.ids_since,
            each.run,
            max(each.ids_kept - 1, 0),
        )


def derive(db: Database, writes: list[Derive]) -> None:
    """The lock keeps the origin, and so its references to blobs, until the new ones are committed."""
    for each in writes:
        if not (found := db.query(f"SELECT session FROM runs s WHERE id = ? {db.FOR_SHARE}", each.origin)):
            raise unknown_run([each.origin])
        lineage = "UPDATE runs SET origin_run = ?, origin_kind = ?, origin_step = ? WHERE id = ?"
        db.execute(lineage, each.origin, each.kind, each.step, each.run)
        db.execute(
            """INSERT INTO run_blobs (run, name, blob)
            SELECT r.id, b.name, b.blob FROM runs r, run_blobs b WHERE r.id = ? AND b.run = ?""",
            each.run,
            each.origin,
        )
        for name in each.shared:
            held = f"SELECT blob FROM session_blobs s WHERE session = ? AND name = ? {db.FOR_SHARE}"
            for [blob] in db.query(held, found[0][0], name):
                share = "INSERT INTO session_blobs (session, name, blob) SELECT session, ?, ? FROM runs WHERE id = ?"
                db.execute(f"{share} ON CONFLICT DO NOTHING", name, blob, each.run)


def derived(db: Database, run: str) -> list[Derive]:
    """The retry and the forks that were made of a run, oldest first; at most the first 1,000."""
    sql = "SELECT id, origin_kind, origin_run, origin_step FROM runs WHERE origin_run = ? ORDER BY n LIMIT ?"
    return [Derive(*row) for row in db.query(sql, run, _MOST_LISTED)] if db.format > 1 else []
