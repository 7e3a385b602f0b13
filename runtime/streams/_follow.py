"""Reads a run's entries for an `EventReader`: those that there are, and then each time that there are more.

The past and the present come by the same read, so there is no hole between them. A slow reader only reads later: it
loses nothing, and nothing queues for it. The run itself is never loaded.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable
from typing import Protocol

from runtime import journal
from runtime._signals import Condition
from runtime.errors import BeamtreeError
from runtime.events import Change, Event, Progress
from runtime.journal import RunRecord
from runtime.streams._reader import EventReader

_POLL = 5.0  # for a notice that is missed
_POLLS_PER_SECOND = 500
_ENTRIES_AT_ONCE = 100  # before the loop gets a turn
# A read passes the index entries of its whole run, so those of a long one are spaced out.
_LONG_RUN, _PAUSE_PER_ENTRY = 2000, 2e-6

_Read = tuple[RunRecord, list[journal.Entry]]


class Entries(Protocol):
    """As much of a journal as a reader needs."""

    async def run(self, id: str) -> RunRecord | None: ...
    async def entries(self, run: str, *, since: int) -> list[journal.Entry]: ...


async def follow(
    reader: EventReader, stored: Entries, progress: Progress, resume: Callable[[], object] | None = None
) -> AsyncGenerator[Event, None]:
    """The events until the run ends or is gone, or the runtime stops. `resume` is called if it should be at work."""
    if progress.closed:
        raise BeamtreeError("stopped", f"the runtime has stopped; attach to run {reader.run} after a restart")
    changes: set[Change] = {"end"}
    changed, record = Condition(), None

    def note(change: Change) -> None:
        changes.add(change)
        changed.notify()

    with progress.following(reader.run, note):
        while not progress.closed:
            may_have_ended, has_more = "end" in changes, bool(changes - {"text"})
            changes.clear()
            if has_more:
                try:
                    record, rows = await _read(reader, stored, None if may_have_ended else record)
                except BeamtreeError as error:
                    if error.kind != "journal_closed":
                        yield _gap_for(reader, error)
                    return
                if resume and record.finished_at is None and not record.parked:
                    resume()
                resume = None
                async for event in _paced(reader.committed(record, rows)):
                    yield event
                if record.finished_at is not None:
                    return
            for event in reader.drafted(progress.drafts(reader.run)):
                yield event
            if has_more and reader.position > _LONG_RUN:
                await asyncio.sleep(reader.position * _PAUSE_PER_ENTRY)
            if not changes:
                poll = max(_POLL, len(progress.followers) / _POLLS_PER_SECOND)
                await changed.wait_at_most(poll if progress.may_miss else None)
                changes.update(() if changes else ["end"])


async def events_since(reader: EventReader, stored: Entries, limit: int) -> list[Event]:
    """What is committed now, up to `limit` numbered events."""
    try:
        record, rows = await _read(reader, stored, None)
    except BeamtreeError as error:
        return [_gap_for(reader, error)]
    events, left = [], limit
    async for event in _paced(reader.committed(record, rows)):
        if not left:
            break
        events.append(event)
        left -= event.seq is not None
    return events


async def _read(reader: EventReader, stored: Entries, known: RunRecord | None) -> _Read:
    """The record and the new entries. The record is read first, so that a run that has ended has all its entries."""
    record = known or await _record(reader, stored)
    rows = await entries_from(stored, record, reader.position)
    if record.finished_at is not None:
        await _record(reader, stored)  # retention may have taken it meanwhile
    return record, rows


async def entries_from(stored: Entries, record: RunRecord, position: int) -> list[journal.Entry]:
    """A run's entries from that `seq` on, with none missing that may yet come."""
    rows = await stored.entries(record.id, since=position)
    if rows and (last := max(row.seq for row in rows)) >= position + len(rows):
        # Commits go in between a read's pages. What a second read lacks below `last` is really gone.
        again = await stored.entries(record.id, since=position)
        rows = [row for row in again if row.seq <= last or record.finished_at is not None]
    return rows


async def _record(reader: EventReader, stored: Entries) -> RunRecord:
    if (record := await stored.run(reader.run)) is None or not reader.knows(record):
        raise BeamtreeError("removed", f"the journal no longer holds run {reader.run!r}")
    return record


def _gap_for(reader: EventReader, error: BeamtreeError) -> Event:
    if error.kind not in ("removed", "unreadable"):
        raise error
    return reader.gap(error.kind)


async def _paced(events: Iterable[Event | None]) -> AsyncGenerator[Event, None]:
    entries = 0
    for event in events:
        if event:
            yield event
        elif not (entries := entries + 1) % _ENTRIES_AT_ONCE:
            await asyncio.sleep(0)
