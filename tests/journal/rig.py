"""A journal under a real supervisor, and ways to look at it."""

import asyncio
import sqlite3
import time
from contextlib import asynccontextmanager, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from registry import Key, Registry
from runtime.errors import BeamtreeError
from runtime.journal import JournalSettings, OwnedJournal, open_journal
from supervisors import Supervisor, supervise
from tests.support.waiting import until


@dataclass
class Place:
    folder: Path | None
    url: str | None = None

    @property
    def file(self):
        return self.folder / "journal.sqlite3"

    def settings(self, **given):
        return JournalSettings(url=self.url, **given)

    def sql(self, statement):
        if self.url is None:
            with closing(sqlite3.connect(self.file, isolation_level=None)) as connection:
                return connection.execute(statement).fetchall()
        import psycopg

        with psycopg.connect(self.url, autocommit=True, options="-c search_path=beamtree") as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []


@dataclass
class Rig:
    place: Place
    journal: OwnedJournal
    registry: Registry

    def describe(self):
        return self.registry.snapshot(self.journal.child_spec().key).extras

    async def kill_actor(self):
        ref = await until(lambda: self.registry.lookup(self.journal.child_spec().key))
        ref.kill()
        await ref.wait()

    def sql(self, statement):
        return self.place.sql(statement)


@asynccontextmanager
async def running(place, now=time.time, threaded=True, **settings):
    registry = Registry()
    async with open_journal(place.settings(**settings), place.folder, registry, now=now, threaded=threaded) as journal:
        tree = Supervisor.spec(Key("test", "root", 0), [journal.child_spec()], max_restarts=100)
        async with supervise(tree, registry):
            yield Rig(place, journal, registry)


async def failure(awaitable):
    """The kind of its error, or None."""
    try:
        await awaitable
    except BeamtreeError as error:
        return error.kind
    return None


async def outcomes(awaitables):
    return await asyncio.gather(*map(failure, awaitables))


@contextmanager
def refused(kind, message=None):
    with pytest.raises(BeamtreeError, match=message) as raised:
        yield
    assert raised.value.kind == kind
