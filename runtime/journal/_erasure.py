"""Removes a session's rows. `_scrubbing` then removes what SQLite's files still hold of them."""

from __future__ import annotations

import json

from runtime.journal._blobs import remove_unused
from runtime.journal._database import Database
from runtime.journal._evictions import keep_ids_taken
from runtime.journal._records import SENDER_CHARS, SENDERS, RelatedRun
from runtime.journal._replicas import notify_watchers
from runtime.journal._writes import EraseReceipts, EraseRuns, EraseSession


def family(db: Database, session: str) -> list[RelatedRun]:
    """A session's runs, oldest first, and then their forks in other sessions, each after its origin."""
    own = db.select("n, id, finished_at", "runs WHERE session IN (ROWS)", [(session,)])
    found = {id: RelatedRun(id, session, finished_at is not None, False) for _, id, finished_at in sorted(own)}
    origins = list(found)
    while origins:
        forks = db.select(
            "n, id, session, finished_at, (SELECT min(n) FROM runs WHERE session = r.session)",
            "runs r WHERE origin_run IN (ROWS)",
            [(id,) for id in origins],
        )
        new = {
            id: RelatedRun(id, its_session, finished_at is not None, n == first)
            for n, id, its_session, finished_at, first in sorted(forks)
            if id not in found
        }
        found |= new
        origins = list(new)
    return list(found.values())


def erase_receipts(db: Database, writes: list[EraseReceipts]) -> None:
    """No index leads from a sender to its receipts, so this reads every id that could name one."""
    runs = {run[-SENDER_CHARS:] for each in writes for run in each.runs}
    sessions = {each.session for each in writes}

    def names_a_sender(recipient: str, id: str) -> bool:
        if recipient.endswith(SENDERS):
            return id.rsplit("/", 2)[0] in sessions
        return any(id[:at] in runs for at, character in enumerate(id) if character == "/")

    rows = db.select_where("n, recipient, id", "messages WHERE id LIKE ?", "%/%")
    db.change("DELETE FROM messages WHERE n IN (ROWS)", [(n,) for n, *name in rows if names_a_sender(*name)])


def erase_runs(db: Database, writes: list[EraseRuns]) -> None:
    ids = [id for each in writes for id in each.runs]
    runs = [(id,) for id in ids]
    keep_ids_taken(db, ids)
    blobs = db.select("blob", "run_blobs WHERE run IN (ROWS)", runs)
    db.change("DELETE FROM runs WHERE id IN (ROWS)", runs)
    remove_unused(db, (number for [number] in blobs))
    db.note_erasure()


def erase_sessions(db: Database, writes: list[EraseSession]) -> None:
    sessions = [(each.session,) for each in writes]
    # Another replica accepts runs without the lease. One that stayed would have lost its account, or be a retry's copy.
    if late := tuple(id for [id] in db.select("id", "runs WHERE session IN (ROWS)", sessions)):
        erase_runs(db, [EraseRuns(late)])
        notify_watchers(db, dict.fromkeys(late, True))
    blobs = db.select("blob", "session_blobs WHERE session IN (ROWS)", sessions)
    db.change("DELETE FROM session_values WHERE session IN (ROWS)", sessions)
    db.change("DELETE FROM sessions WHERE session IN (ROWS)", sessions)
    remove_unused(db, (number for [number] in blobs))
    # Why a client's last commits failed may name any session. One that sends them again acts on the kind alone.
    for client, stored in db.query("SELECT client, failures FROM receipts WHERE failures IS NOT NULL"):
        kinds = json.dumps([each and [each[0], f"the commit failed as {each[0]}"] for each in json.loads(stored)])
        db.execute("UPDATE receipts SET failures = ? WHERE client = ? AND failures = ?", kinds, client, stored)
    db.note_erasure()
