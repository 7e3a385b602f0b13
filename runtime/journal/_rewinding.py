"""Emptying a run that goes on, so that its history need not grow with its age."""

from __future__ import annotations

from runtime.journal._blobs import remove_unused
from runtime.journal._database import Database
from runtime.journal._errors import unknown_run
from runtime.journal._parking import NEVER
from runtime.journal._writes import Rewind


def rewind(db: Database, writes: list[Rewind]) -> None:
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
