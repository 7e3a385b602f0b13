"""Which runs are retries and forks of which, and the blobs that they inherit."""

from __future__ import annotations

from runtime.journal._database import Database
from runtime.journal._errors import unknown_run
from runtime.journal._writes import Derive

_MOST_LISTED = 1000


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
