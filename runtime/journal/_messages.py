"""The ids of the messages that have been delivered, so that none is delivered twice."""

from __future__ import annotations

from collections.abc import Sequence

from runtime.journal._database import Database, MissingReference
from runtime.journal._errors import unknown_run
from runtime.journal._parking import NEVER
from runtime.journal._writes import Delivered


def note_delivered(db: Database, writes: list[Delivered]) -> None:
    last: dict[tuple[str, str, str], Delivered] = {}
    for each in writes:  # a statement can change a row only once
        if each.reply is not None or (each.session, each.recipient, each.id) not in last:
            last[each.session, each.recipient, each.id] = each
    try:
        db.change(
            """INSERT INTO messages (session, recipient, id, run, state, at, body) ROWS
            ON CONFLICT (session, recipient, id) DO UPDATE SET body = excluded.body, at = excluded.at
            WHERE excluded.body <> '' """,
            [(*name, x.run, "read", NEVER if x.lasting else db.now, x.reply or "") for name, x in last.items()],
        )
    except MissingReference:
        raise unknown_run(each.run for each in writes) from None


def replies(db: Database, messages: Sequence[tuple[str, str, str]]) -> list[str | None]:
    """The reply to a message, by its session, recipient and id: "" if it has none, and None if it was not delivered."""
    rows = db.select(
        "given.i, m.body",
        """ROWS(i, session, recipient, id) CROSS JOIN messages m
        WHERE m.session = given.session AND m.recipient = given.recipient AND m.id = given.id""",
        [(i, *each) for i, each in enumerate(messages)],
    )
    found = {i: reply or "" for i, reply in rows}
    return [found.get(i) for i in range(len(messages))]
