"""Unfinished runs as a journal has them, read without its lock, and a journal that holds just one of them."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Awaitable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from runtime.errors import BeamtreeError
from runtime.journal import (
    DueRuns,
    Entry,
    Finish,
    JournalReader,
    JournalSettings,
    Keep,
    Lease,
    OpenedSession,
    Park,
    Push,
    Rewind,
    RunRecord,
    Search,
    Write,
    read_consistently,
)
from runtime.sessions import DEAD_LETTERS

_RUNS_AT_ONCE, _CHARS_AT_ONCE = 100, 16_000_000


@dataclass(frozen=True, slots=True)
class StoredRun:
    """An unfinished run as the journal had it at one moment. `damage` says why the rest could not be read."""

    record: RunRecord
    entries: list[Entry]
    values: dict[str, str]
    damage: BeamtreeError | None = None


@dataclass(frozen=True, slots=True)
class JournalSource:
    """The journal that is checked. Its reads block.

    None keeps the journal open, since that would hold up the scrubbing after a `forget`.
    """

    settings: JournalSettings
    state_dir: Path

    async def unfinished(self, before: int) -> tuple[list[StoredRun], int | None]:
        """Some of the runs numbered below `before`, and the `before` of the rest."""
        return await read_consistently(self.settings, self.state_dir, partial(_unfinished, before))

    async def blob(self, run: str, name: str, session: str | None) -> bytes | None:
        return await read_consistently(self.settings, self.state_dir, lambda journal: journal.blob(run, name, session))


async def _unfinished(before: int, journal: JournalReader) -> tuple[list[StoredRun], int | None]:
    runs, chars = list[StoredRun](), 0
    with journal.snapshot():
        found, further = await journal.search(Search(unfinished=True), before, _RUNS_AT_ONCE)
        for number, record, _ in found:
            try:
                run = StoredRun(record, await journal.entries(record.id), await journal.values(record.session))
            except BeamtreeError as error:
                if error.kind != "unreadable":
                    raise
                run = StoredRun(record, [], {}, error)
            runs.append(run)
            chars += sum(len(each.data) for each in run.entries) + sum(map(len, run.values.values()))
            if chars > _CHARS_AT_ONCE:
                return runs, number
    return runs, further


class DryJournal:
    """As much of a `Journal` as resuming one run needs. It stores nothing: a run's memory is ahead of its commits.

    No other run is in it, so a queued run has its turn at once. A commit with which the run would leave memory is
    never answered, so that the run is still there to be judged.
    """

    def __init__(self, stored: StoredRun, source: JournalSource) -> None:
        self.fail_fast = self
        self.dead_letters: list[str] = []
        """The reason for each."""
        self._stored = stored
        self._source = source
        self._blobs: dict[str, bytes] = {}

    def commit(self, lease: Lease | None, *writes: Write) -> Awaitable[None]:
        committed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        for write in writes:
            if isinstance(write, Keep):
                self._blobs[write.name] = write.data
            elif isinstance(write, Push) and write.prefix == DEAD_LETTERS:
                self.dead_letters.append(json.loads(write.text)["reason"])
        if not any(isinstance(write, Finish | Park | Rewind) for write in writes):
            committed.set_result(None)
        return committed

    async def open_session(self, session: str, owner: str) -> OpenedSession:
        return OpenedSession(Lease(session, owner, 1), dict(self._stored.values), [self._stored.record])

    async def run(self, id: str) -> RunRecord | None:
        return self._stored.record if id == self._stored.record.id else None

    async def entries(self, run: str) -> list[Entry]:
        if self._stored.damage:
            raise self._stored.damage
        return self._stored.entries

    async def values(self, session: str, prefix: str = "") -> dict[str, str]:
        values = self._stored.values if session == self._stored.record.session else {}
        return {name: value for name, value in values.items() if name.startswith(prefix)}

    async def value(self, session: str, name: str) -> str | None:
        return (await self.values(session, name)).get(name)

    async def blob(self, run: str, name: str, session: str | None = None) -> bytes | None:
        return self._blobs[name] if name in self._blobs else await self._source.blob(run, name, session)

    async def ahead_of(self, run: str) -> dict[str, bool]:
        return {}

    async def parked(self, **filters: object) -> list[object]:
        return []

    async def due(self, owner: str, now: float) -> DueRuns:
        return DueRuns([], None, 0)

    async def renew(self, owner: str) -> set[str]:
        return {self._stored.record.session}

    async def release(self, lease: Lease, to: str | None, **options: bool) -> None:
        pass
