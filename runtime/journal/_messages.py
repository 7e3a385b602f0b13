"""The ids of the messages that have been delivered, so that none is delivered twice."""

from __future__ import annotations

from collections.abc import Sequence

from runtime.journal._batch import GetDelivered
from runtime.journal._database import Dangling, Database
from runtime.journal._errors import unknown_run
from runtime.journal._records import Delivered


def note_delivered(db: Database, writes: list[Delivered]) -> None:
    try:
        db.change(
            """INSERT INTO messages (session, recipient, id, run, state, at) ROWS
            ON CONFLICT (session, recipient, id) DO NOTHING""",
            [(each.session, each.recipient, each.id, each.run, "read", db.now) for each in writes],
        )
    except Dangling:
        raise unknown_run(each.run for each in writes) from None


def get_delivered(db: Database, reads: Sequence[GetDelivered]) -> list[bool]:
    rows = db.select(
        "given.i",
        """ROWS(i, session, recipient, id) CROSS JOIN messages m
        WHERE m.session = given.session AND m.recipient = given.recipient AND m.id = given.id""",
        [(i, each.session, each.recipient, each.id) for i, each in enumerate(reads)],
    )
    found = {i for [i] in rows}
    return [i in found for i in range(len(reads))]
