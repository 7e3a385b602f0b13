"""Keeps a caller's id taken for a day after its run's end, when the run itself had to go for size, or was forgotten.

Otherwise a caller who retries by id would pay for the work again. Only the id's hash and the final status stay.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence

from runtime.errors import BeamtreeError
from runtime.journal._database import Database

_TAKEN_FOR = 86400
_EXPIRED_PER_STEP = 1000
_GENERATED_ID = re.compile(r"r-[a-z2-7]{12}")


def keep_ids_taken(db: Database, ids: list[str]) -> None:
    """Call it before these runs are removed."""
    runs = db.select("id, chosen_id, status, finished_at", "runs WHERE id IN (ROWS)", [(id,) for id in ids])
    db.change(
        """INSERT INTO evictions (hash, status, finished_at) ROWS
        ON CONFLICT (hash) DO UPDATE SET status = excluded.status, finished_at = excluded.finished_at""",
        sorted(
            (hash_of_id(id), status, float(finished_at))
            for id, chosen, status, finished_at in runs
            if (not _GENERATED_ID.fullmatch(id) if chosen is None else chosen)  # format 1 did not record it
            and finished_at is not None
            and finished_at > db.now - _TAKEN_FOR
        ),
    )


def remove_expired(db: Database) -> bool:
    """Remove some of those whose day is over. Returns whether there may be more."""
    expired = f"SELECT hash FROM evictions WHERE finished_at <= ? LIMIT {_EXPIRED_PER_STEP}"
    return db.execute(f"DELETE FROM evictions WHERE hash IN ({expired})", db.now - _TAKEN_FOR) == _EXPIRED_PER_STEP


def refuse_evicted(db: Database, ids: list[str]) -> None:
    """The message leaves the id out, since a commit's failure is stored and the id may have been forgotten."""
    for status in evicted(db, [(id,) for id in ids]):
        if status is not None:
            raise BeamtreeError(
                "result_evicted",
                f"the run with this id ended as {status}, and its result was removed to keep the journal within its "
                "size, or was forgotten; to run it again, choose another id; "
                "to keep results for longer, raise journal.max_size",
            )


def evicted(db: Database, ids: Sequence[tuple[str]]) -> list[str | None]:
    """The final status of a run that was removed for size, while its id stays taken."""
    hashes = [hash_of_id(id) for [id] in ids]
    rows = db.select("hash, status, finished_at", "evictions WHERE hash IN (ROWS)", [(each,) for each in hashes])
    taken = {digest: status for digest, status, finished_at in rows if finished_at > db.now - _TAKEN_FOR}
    return [taken.get(each) for each in hashes]


def hash_of_id(id: str) -> str:
    """What stands for a run in a row that may outlast its erasure."""
    return hashlib.sha256(id.encode(errors="surrogatepass")).hexdigest()[:32]
