import asyncio
import itertools
import os
import random
import signal
import sqlite3
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from runtime.control import operations as ops
from runtime.control._offline import OfflineOperations
from runtime.journal import Accept, Add, Append, EraseRuns, JournalReader, JournalSettings, Keep, Put, _scrubbing
from tests.erasure.desk import found_in
from tests.journal.rig import Place, failure, refused, running
from tests.support.forks import run_python
from tests.support.waiting import until


@pytest.fixture
def place(tmp_path):
    return Place(tmp_path)


async def erase_one(journal, run="s3cr3t"):
    await journal.commit(None, Accept(run, "s", "{}"), Append(run, "0", 0, run * 5000))
    await journal.commit(None, EraseRuns((run,)))


async def test_copies_that_moving_rows_left_within_pages_go(place, any_size):
    chance, runs = random.Random(1), [f"<{n % 2}:{n}>" for n in range(100)]
    async with running(place) as rig:
        await rig.journal.commit(None, *(Accept(run, "s", "{}") for run in runs))
        entries = [Append(run := chance.choice(runs), "0", n, run * chance.randrange(80)) for n in range(2000)]
        await rig.journal.commit(None, *entries)
        await rig.journal.commit(None, EraseRuns(tuple(runs[::2])))
        await rig.journal.scrub()
        assert found_in(place.folder, "<0:") == []
        assert rig.sql("SELECT count(*) FROM entries") == [(sum(each.run in runs[1::2] for each in entries),)]
    assert stat.S_IMODE(place.file.stat().st_mode) == 0o600
    assert place.sql("SELECT * FROM pragma_auto_vacuum, pragma_journal_mode") == [(2, "wal")]


async def test_commits_go_on_while_a_large_journal_is_copied_and_each_is_kept_once(place, large, monkeypatch):
    loop, numbers = asyncio.get_running_loop(), itertools.count()

    async def work():
        run = f"r{next(numbers)}"
        writes = Accept(run, "s", "{}"), Keep(run, "blob", run.encode()), Add("s", "count", 1)
        # The second fails within their batch, which is then taken apart.
        found = await asyncio.gather(*(failure(rig.journal.commit(None, *writes)) for _ in range(2)))
        assert found == [None, "run_exists"]

    def with_work_before(function):
        def wrapped(*args):
            if not rig.journal._store._lock.locked():
                asyncio.run_coroutine_threadsafe(work(), loop).result(20)
            return function(*args)

        return wrapped

    monkeypatch.setattr(_scrubbing, "sync", with_work_before(_scrubbing.sync))
    async with running(place) as rig:
        await erase_one(rig.journal)
        await rig.journal.scrub()
        await work()
    count = next(numbers)
    assert count > 3
    async with running(place) as rig:
        assert await rig.journal.value("s", "count") == str(count)
        assert [await rig.journal.blob(f"r{n}", "blob") for n in range(count)] == [b"r%d" % n for n in range(count)]
    assert found_in(place.folder, "s3cr3t") == []


async def test_an_erasure_during_the_copy_gets_a_pass_of_its_own(place, large, monkeypatch):
    copied, go_on, repeat_on = threading.Event(), threading.Event(), _scrubbing._Backlog.repeat_on

    def held(*args):
        copied.set()
        go_on.wait(20)
        repeat_on(*args)

    monkeypatch.setattr(_scrubbing._Backlog, "repeat_on", held)
    async with running(place) as rig:
        await erase_one(rig.journal, "first")
        first = asyncio.ensure_future(rig.journal.scrub())
        await until(copied.is_set)
        await erase_one(rig.journal)
        go_on.set()
        await asyncio.gather(first, rig.journal.scrub())
        assert found_in(place.folder, "s3cr3t") == []


async def test_a_reader_in_the_way_is_reported_and_a_later_try_succeeds(place, any_size, monkeypatch):
    monkeypatch.setattr(_scrubbing, "_PAUSES", 1)
    async with running(place) as rig:
        await erase_one(rig.journal)
        with closing(sqlite3.connect(place.file)) as reader:
            reader.execute("BEGIN")
            reader.execute("SELECT count(*) FROM runs").fetchall()
            with refused("not_scrubbed", "another program has .* open; close it"):
                await rig.journal.scrub()
            await rig.journal.commit(None, Accept("later", "s", "{}"))
        await rig.journal.scrub()
        assert found_in(place.folder, "s3cr3t") == []
        assert await rig.journal.run("later")


async def test_a_program_that_opens_the_file_just_before_the_rename_keeps_it_in_place(place, large, monkeypatch):
    async with running(place) as rig:
        await erase_one(rig.journal)
        with closing(sqlite3.connect(place.file, check_same_thread=False)) as other, monkeypatch.context() as patch:
            store = rig.journal._store

            def read_during_the_last_sync(path):
                if store._lock.locked() and store.db.is_unused():
                    other.execute("SELECT count(*) FROM runs").fetchall()

            patch.setattr(_scrubbing, "sync", read_during_the_last_sync)
            with refused("not_scrubbed", "another program has"):
                await rig.journal.scrub()
            await rig.journal.commit(None, Accept("later", "s", "{}"))
            other.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        assert await rig.journal.run("later")


async def test_an_offline_read_that_a_scrub_overtakes_is_made_again(place, any_size, monkeypatch):
    async with running(place) as rig:
        await rig.journal.commit(None, Put("s", "x", "1"))
    values, reads = JournalReader.values, []

    async def rewrite():
        async with running(place) as rig:
            await erase_one(rig.journal)
            await rig.journal.scrub()

    async def overtaken(*args):
        reads.append(found := await values(*args))
        if len(reads) == 1:
            with ThreadPoolExecutor() as pool:
                pool.submit(asyncio.run, rewrite()).result()
        return found

    monkeypatch.setattr(JournalReader, "values", overtaken)
    assert await OfflineOperations(JournalSettings(), place.folder).perform(ops.Files("s")) == {"files": {}}
    assert len(reads) == 2


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
async def test_the_new_file_belongs_to_the_old_ones_owner(place, large):
    async with running(place) as rig:
        await erase_one(rig.journal)
        os.chown(place.file, 1234, 1234)
        await rig.journal.scrub()
    assert (place.file.stat().st_uid, place.file.stat().st_gid) == (1234, 1234)


async def test_a_copy_that_fails_is_removed_and_the_journal_goes_on(place, large, monkeypatch):
    def full(*_):
        raise sqlite3.OperationalError("database or disk is full")

    monkeypatch.setattr(_scrubbing._Backlog, "repeat_on", full)
    async with running(place) as rig:
        await erase_one(rig.journal)
        with refused("not_scrubbed", "disk is full"):
            await rig.journal.scrub()
        await rig.journal.commit(None, Accept("later", "s", "{}"))
        assert list(place.folder.glob("*scrubbed*")) == []


async def test_the_next_start_finishes_what_a_crash_cut_short(place, any_size):
    async with running(place) as rig:
        await erase_one(rig.journal)
    (place.folder / "journal.sqlite3.scrubbed").write_text("half a copy, with s3cr3t")
    async with running(place) as rig:
        await until(lambda: not rig.journal._store.db.unscrubbed)
        assert found_in(place.folder, "s3cr3t") == []


KILLED = """
import asyncio, os, pathlib, signal, sys
from runtime.journal import Add, _scrubbing, _sqlite
from tests.erasure.test_scrubbing import Place, erase_one, running

async def main():
    loop = asyncio.get_running_loop()
    async with running(Place(pathlib.Path(sys.argv[1]))) as rig:
        def work_then_die(*_):
            asyncio.run_coroutine_threadsafe(work(), loop).result()
            setattr(_scrubbing, "sync", sync)
            setattr(eval(sys.argv[2]), sys.argv[3], lambda *_: os.kill(os.getpid(), signal.SIGKILL))

        async def work():
            await rig.journal.commit(None, Add("s", "count", 1))

        await erase_one(rig.journal)
        sync, _scrubbing.sync, _scrubbing._IN_PLACE_BYTES = _scrubbing.sync, work_then_die, 0
        await rig.journal.scrub()

asyncio.run(main())
"""


@pytest.mark.slow
@pytest.mark.parametrize("at", ["_scrubbing._Backlog repeat_on", "pathlib.Path replace", "_sqlite sync"])
async def test_a_kill_during_the_copy_or_on_either_side_of_the_rename_loses_no_commit(place, at):
    child = run_python("-c", KILLED, place.folder, *at.split())
    assert child.returncode == -signal.SIGKILL, child.stderr
    async with running(place) as rig:
        assert await rig.journal.value("s", "count") == "1"
        await until(lambda: not rig.journal._store.db.unscrubbed)
        assert found_in(place.folder, "s3cr3t") == list(place.folder.glob("*scrubbed*")) == []
