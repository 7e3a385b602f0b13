"""Writes to sessions' values: texts, counters and bounded lists."""

from __future__ import annotations

import json
import math
from collections import defaultdict

from runtime.errors import BeamtreeError
from runtime.journal._blobs import keep
from runtime.journal._database import Database, PrefixEnd
from runtime.journal._writes import Add, Keep, Push, Put, Swap

_DIGITS = 20  # an item's name starts with its place in the order: nanoseconds, but never less than the last one's


def swap(db: Database, swaps: list[Swap]) -> None:
    """Sorted, so that writers lock rows in one order."""
    for each in sorted(swaps, key=lambda each: (each.session, each.name)):
        row = each.new, each.session, each.name
        if each.old is None:
            sql = "INSERT INTO session_values (value, session, name) VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
            swapped = db.execute(sql, *row)
        else:
            sql = "UPDATE session_values SET value = ? WHERE session = ? AND name = ? AND value = ?"
            swapped = db.execute(sql, *row, each.old)
        if not swapped:
            raise BeamtreeError("changed", f"another writer has changed {each.name!r} since this one read it")


def set_values(db: Database, writes: list[Put | Add]) -> None:
    """Only a name's last Put counts, and the Adds after it. Sorted, so that writers lock rows in one order."""
    texts: dict[tuple[str, str], str | None] = {}
    amounts: dict[tuple[str, str], float] = {}
    for write in writes:
        key = write.session, write.name
        if isinstance(write, Put):
            texts[key] = write.value
            amounts.pop(key, None)
        elif math.isfinite(write.amount):
            amounts[key] = amounts.get(key, 0.0) + write.amount
        else:
            raise ValueError(f"counter {write.name!r} cannot add {write.amount}")
    db.change(
        """DELETE FROM session_values WHERE (session, name) IN (SELECT session, name FROM ROWS(session, name))""",
        sorted(key for key, text in texts.items() if text is None),
    )
    db.change(
        """INSERT INTO session_values (session, name, value) ROWS
        ON CONFLICT (session, name) DO UPDATE SET value = excluded.value, amount = NULL""",
        sorted((*key, text) for key, text in texts.items() if text is not None),
    )
    db.change(
        """INSERT INTO session_values (session, name, amount) ROWS
        ON CONFLICT (session, name)
        DO UPDATE SET value = NULL, amount = coalesce(session_values.amount, 0) + excluded.amount""",
        sorted((*key, amount) for key, amount in amounts.items()),
    )


def push(db: Database, pushes: list[Push]) -> None:
    """A list changes inside the transaction, so that its writers need no lease or retry."""
    lists: defaultdict[tuple[str, str], list[Push]] = defaultdict(list)
    for each in pushes:
        lists[each.session, each.prefix].append(each)
    # A row for each list, whose lock makes PostgreSQL's other clients wait their turn.
    db.change(
        "INSERT INTO session_values (session, name, value) ROWS ON CONFLICT (session, name) DO UPDATE SET value = ''",
        sorted((session, f"lock/{prefix}", "") for session, prefix in lists),
    )
    wanted = [(each.run, each.report) for each in pushes]
    source = "ROWS(run, name) CROSS JOIN run_blobs b WHERE b.run = given.run AND b.name = given.name"
    done = {(run, name) for run, name in db.select("b.run, b.name", source, wanted)}
    for (session, prefix), group in lists.items():
        new = {(each.run, each.report): each for each in group if (each.run, each.report) not in done}
        _push_onto(db, session, prefix, list(new.values()))


def _push_onto(db: Database, session: str, prefix: str, pushes: list[Push]) -> None:
    sql = "SELECT name, value FROM session_values WHERE session = ? AND name BETWEEN ? AND ? ORDER BY name"
    stored = {name: json.loads(value) for name, value in db.query(sql, session, prefix, PrefixEnd(prefix))}
    names = {text: name for name, text in stored.items()}  # format 1 could store a text twice; the newest counts
    items = {name: text for name, text in stored.items() if names[text] == name}
    last = int(next(reversed(items)).removeprefix(prefix)[:_DIGITS]) if items else 0
    size, reports = sum(map(len, names)), []
    for place, each in enumerate(pushes, max(int(db.now * 1e9), last + 1)):
        if each.text in names:
            size -= len(items.pop(names[each.text]))
        names[each.text] = name = f"{prefix}{place:0{_DIGITS}}"
        items[name], size, dropped = each.text, size + len(each.text), []
        while size > each.most_chars:
            dropped.append(text := items.pop(next(iter(items))))
            size -= len(text)
            del names[text]
        reports.append(Keep(each.run, each.report, json.dumps(dropped).encode()))
    db.change(
        "DELETE FROM session_values WHERE (session, name) IN (SELECT session, name FROM ROWS(session, name))",
        [(session, name) for name in stored if name not in items],
    )
    db.change(
        "INSERT INTO session_values (session, name, value) ROWS",
        [(session, name, json.dumps(text)) for name, text in items.items() if name not in stored],
    )
    keep(db, reports)
