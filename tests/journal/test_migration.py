"""From format 1, as a release wrote it, on both databases."""

import asyncio
import hashlib
import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from runtime.errors import UsageError
from runtime.journal import Accept, Append, Finish, _schema, read_journal
from tests.journal.rig import refused, running
from tests.support.waiting import until

SCRIPT = (Path(__file__).parents[1] / "compatibility" / "journal-v1.sql").read_text()
OUTPUT = "naïve \0 \U0001f600 " * 2000


@pytest.fixture
def released():
    """The rows that the journal under test starts with."""
    with closing(sqlite3.connect(":memory:")) as db:
        db.executescript(SCRIPT)
        for run, task, data in [
            ("finished", "#output/abc", json.dumps(OUTPUT)),
            ("team", "#output/abc", json.dumps(OUTPUT)),
            ("team", "#output/half", json.dumps("a \ud83d")),
        ]:
            db.execute("INSERT INTO entries VALUES (?, ?, 0, 1.0, ?)", (run, task, data))
        db.execute("UPDATE sessions SET expires_at = 0")
        db.commit()
        yield db


@pytest.fixture
async def old(durable, released, monkeypatch):
    if durable.url is None:
        durable.folder.mkdir()
        with closing(sqlite3.connect(durable.file)) as copy:
            released.backup(copy)
        return durable
    from runtime.journal._postgres import Postgres

    with monkeypatch.context() as earlier, closing(Postgres(durable.url)) as db:
        earlier.setattr(_schema, "MIGRATIONS", _schema.MIGRATIONS[:1])
        db.open()
        for table in "runs", "entries", "sessions", "session_values", "receipts":
            cursor = released.execute(f"SELECT * FROM {table}")
            skip = table == "runs"  # `n`, which the server gives
            columns = ", ".join(column[0] for column in cursor.description[skip:])
            db.change(f"INSERT INTO {table} ({columns}) ROWS", [row[skip:] for row in cursor])
    return durable


def start(place):
    return running(place, max_age="36500d")


async def contents(place):
    with read_journal(place.settings(), place.folder) as reader:
        runs = await reader.runs()
        assert await reader.parked() == []
        return runs, [await reader.entries(run.id) for run in runs], [await reader.values(run.session) for run in runs]


def stored_format(place):
    return place.sql("SELECT version FROM journal_format")[0][0]


async def test_format_1_is_read_as_it_is_and_migrated_with_nothing_lost(old, released):
    file = old.url or old.file.read_bytes()
    runs, entries, _ = before = await contents(old)
    assert (old.url or old.file.read_bytes(), stored_format(old)) == (file, 1)
    assert [run.id for run in runs] == [id for [id] in released.execute("SELECT id FROM runs ORDER BY n DESC")]
    expected = released.execute("SELECT run, task, seq, data FROM entries WHERE task NOT LIKE '#output/%'")
    assert {(e.run, e.task, e.seq, e.data) for each in entries for e in each} == set(expected)

    async with start(old) as rig:
        assert await rig.journal.blob("team", "abc") == await rig.journal.blob("finished", "abc") == OUTPUT.encode()
        assert await rig.journal.blob("team", "half") == b"a ?"
        for run, task, data in released.execute("SELECT run, task, data FROM entries WHERE task LIKE '#output/%'"):
            assert await rig.journal.blob(run, task[8:]) == json.loads(data).encode(errors="replace")
        assert set(await rig.journal.orphans("me")) == {run.session for run in runs if run.finished_at is None}
    assert (await contents(old), stored_format(old)) == (before, 2)
    digest = hashlib.sha256(OUTPUT.encode()).hexdigest()
    assert old.sql(f"SELECT count(*) FROM blobs WHERE hash = '{digest}'") == [(1,)]


async def test_a_migration_that_fails_at_its_end_leaves_format_1(old, monkeypatch):
    before = await contents(old), old.sql("SELECT count(*) FROM entries")
    first, second = _schema.MIGRATIONS
    monkeypatch.setattr(_schema, "MIGRATIONS", (first, (*second, "DROP TABLE missing")))
    with pytest.raises(UsageError, match="missing"):
        async with start(old):
            pass
    assert (await contents(old), old.sql("SELECT count(*) FROM entries")) == before
    assert stored_format(old) == 1


async def test_an_id_of_format_1_counts_as_chosen_unless_it_looks_generated(old):
    async with running(old, max_age="36500d", max_size="1MB") as rig:
        journal = rig.journal
        ids = [run.id for run in await journal.runs()]
        generated = next(id for id in ids if re.fullmatch("r-[a-z2-7]{12}", id))
        old.sql(f"UPDATE runs SET finished_at = NULL WHERE id = '{generated}'")
        await journal.commit(None, Finish(generated, "completed", ""), Finish("parked", "cancelled", ""))
        noise = hashlib.shake_128().hexdigest(1_000_000)
        await journal.commit(None, Accept("big", "s", ""), Append("big", "t", 0, noise))
        await until(lambda: journal.evicted("parked"))
        assert (await journal.run(generated), await journal.evicted(generated)) == (None, None)


on_postgres = pytest.mark.parametrize("durable", [pytest.param("database", marks=pytest.mark.postgres)], indirect=True)


@on_postgres
async def test_no_migration_beside_an_older_runtime_even_one_without_a_lease(old, postgres):
    import psycopg

    with psycopg.connect(postgres.new_database(), application_name="beamtree"):  # another deployment's
        older = psycopg.connect(old.url, application_name="beamtree")
        with older, refused("journal_in_use", "format 1.*older beamtree is connected.*stop"):
            async with start(old):
                pass
        assert stored_format(old) == 1
        with read_journal(old.settings(), None):
            async with start(old):
                assert stored_format(old) == 2


@on_postgres
async def test_no_migration_while_an_older_runtime_that_is_cut_off_holds_leases(old):
    old.sql("UPDATE sessions SET owner = 'older', expires_at = extract(epoch FROM now()) + 100 WHERE session = 'kept'")
    with refused("journal_in_use", r"holds leases.*wait \d+ s"):
        async with start(old):
            pass
    assert stored_format(old) == 1


@on_postgres
async def test_runtimes_that_upgrade_together_migrate_once(old):
    both = asyncio.Barrier(2)

    async def runtime():
        async with start(old) as rig:
            await both.wait()
            return await rig.journal.blob("team", "abc")

    assert await asyncio.gather(runtime(), runtime()) == [OUTPUT.encode()] * 2


@pytest.mark.postgres
async def test_a_runtime_that_was_cut_off_during_a_later_migration_writes_nothing(database):
    async with running(database) as rig:
        database.sql("UPDATE journal_format SET version = version + 1")
        await rig.kill_actor()
        with refused("storage_unavailable", "changed to format 3"):
            await rig.journal.commit(None, Accept("r", "s", ""))
