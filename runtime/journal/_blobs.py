"""Blobs: bytes that are stored once, by their SHA-256, for as long as something refers to them.

On PostgreSQL a writer holds a shared lock on each blob that it will refer to, and whoever removes a blob first
takes an exclusive one. So the remover sees the new reference, or else the writer sees that the blob is gone.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable

from runtime.journal._database import Database, MissingReference, PrefixEnd
from runtime.journal._errors import unknown_run
from runtime.journal._writes import Keep, Share

FORMAT_1_OUTPUTS = "#output/"
"""In format 1, a large tool output was an entry whose task was this and its digest."""


def keep(db: Database, keeps: list[Keep]) -> None:
    named = {(each.run, each.name): each.data for each in keeps}
    hashes = {data: hashlib.sha256(data).hexdigest() for data in set(named.values())}
    numbers = _store(db, {digest: data for data, digest in hashes.items()})
    rows = [(run, name, numbers[hashes[data]]) for (run, name), data in named.items()]
    insert = "INSERT INTO run_blobs (run, name, blob) ROWS ON CONFLICT (run, name) DO "
    try:
        if db.change(insert + "NOTHING", rows) == len(rows):
            return
    except MissingReference:
        raise unknown_run(run for run, _ in named) from None
    replaced = db.select(
        "b.blob",
        """ROWS(run, name, blob) CROSS JOIN run_blobs b
        WHERE b.run = given.run AND b.name = given.name AND b.blob <> given.blob""",
        rows,
    )
    if replaced:
        db.change(insert + "UPDATE SET blob = excluded.blob", rows)
        remove_unused(db, (number for [number] in replaced))


def share(db: Database, shares: list[Share]) -> None:
    """No blob is locked: the run's own reference keeps it until this one is committed."""
    last = {(each.session, each.name): each.run for each in shares}
    given = db.select(
        "given.session, b.name, b.blob",
        "ROWS(session, name, run) CROSS JOIN run_blobs b WHERE b.run = given.run AND b.name = given.name",
        sorted((*key, run) for key, run in last.items() if run is not None),
    )
    db.change("INSERT INTO session_blobs (session, name, blob) ROWS ON CONFLICT DO NOTHING", [*map(tuple, given)])
    taken = sorted(key for key, run in last.items() if run is None)
    held = "session_blobs WHERE (session, name) IN (SELECT session, name FROM ROWS(session, name))"
    if numbers := db.select("blob", held, taken):
        db.change(f"DELETE FROM {held}", taken)
        remove_unused(db, (number for [number] in numbers))


def remove_unused(db: Database, numbers: Iterable[int]) -> int:
    """Remove those of these blobs that nothing refers to. Returns their size."""
    rows = [(number,) for number in sorted(set(numbers))]
    db.select("n", f"(SELECT n FROM blobs s WHERE n IN (ROWS) ORDER BY n {db.FOR_UPDATE}) AS locked", rows)
    unused = db.select(
        f"n, {db.SIZE_OF}(data)",
        """blobs WHERE n IN (ROWS) AND NOT EXISTS (SELECT 1 FROM run_blobs WHERE blob = blobs.n)
        AND NOT EXISTS (SELECT 1 FROM session_blobs WHERE blob = blobs.n)""",
        rows,
    )
    db.change("DELETE FROM blobs WHERE n IN (ROWS)", [(number,) for number, _ in unused])
    return sum(size for _, size in unused)


def move_outputs_to_blobs(db: Database) -> None:
    """The migration of format 1's large outputs, with one in memory at a time. One that is damaged stays an entry."""
    outputs = db.query(
        "SELECT run, task, seq FROM entries WHERE task BETWEEN ? AND ? ORDER BY run, task, seq",
        FORMAT_1_OUTPUTS,
        PrefixEnd(FORMAT_1_OUTPUTS),
        lenient=True,
    )
    for run, task, seq in outputs:
        entry = "FROM entries WHERE run = ? AND task = ? AND seq = ?"
        try:
            text = json.loads(db.query(f"SELECT data {entry}", run, task, seq, lenient=True)[0][0])
        except (ValueError, IndexError):
            continue
        if isinstance(text, str):
            db.execute(f"DELETE {entry}", run, task, seq)  # first, so that the blob can take its pages
            keep(db, [Keep(run, task.removeprefix(FORMAT_1_OUTPUTS), text.encode(errors="replace"))])


def _store(db: Database, by_hash: dict[str, bytes]) -> dict[str, int]:
    """Returns each blob's number. Only those that are new travel to the database."""
    numbers: dict[str, int] = {}
    missing = sorted(by_hash)
    while missing:
        source = f"(SELECT hash, n FROM blobs WHERE hash IN (ROWS) ORDER BY n {db.FOR_SHARE}) AS locked"
        numbers.update((digest, n) for digest, n in db.select("hash, n", source, [(each,) for each in missing]))
        missing = [digest for digest in missing if digest not in numbers]
        db.change(
            "INSERT INTO blobs (hash, data) ROWS ON CONFLICT (hash) DO NOTHING",
            [(digest, by_hash[digest]) for digest in missing],
        )
    return numbers
