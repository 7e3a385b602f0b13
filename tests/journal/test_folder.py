"""A state folder whose files are deleted, moved or replaced under a runtime."""

import asyncio
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from runtime.journal import Accept, Append, Put, read_journal
from tests.journal.rig import failure, refused, running
from tests.support.waiting import until


def replace_file(place):
    with closing(sqlite3.connect(place.file)) as source, closing(sqlite3.connect(place.folder / "copy")) as copy:
        source.backup(copy)
    (place.folder / "copy").replace(place.file)


def replace_folder(place):
    shutil.copytree(place.folder.rename(place.folder.with_name("old")), place.folder)


@pytest.mark.parametrize(
    "mishap",
    [lambda place: shutil.rmtree(place.folder), lambda place: place.file.unlink(), replace_file, replace_folder],
)
async def test_no_commit_is_acknowledged_once_the_file_is_not_in_its_place(folder, mishap):
    async with running(folder) as rig:
        await rig.journal.commit(None, Accept("r", "s", ""))
        mishap(folder)
        with refused("storage_unavailable", "deleted, moved or replaced.*move it back, or restart"):
            await rig.journal.commit(None, Accept("new", "s", ""))
        assert (await rig.journal.fail_fast.run("r")).id == "r"
        step = rig.journal.commit(None, Append("r", "t", 0, ""))
        await rig.kill_actor()
        assert await failure(rig.journal.commit(None, Accept("new", "s", ""))) == "storage_unavailable"
    assert await failure(step) == "journal_closed"
    async with running(folder) as rig:
        assert (await rig.journal.run("new"), await rig.journal.entries("r")) == (None, [])


async def test_a_file_deleted_in_the_middle_of_a_commit_refuses_that_commit(folder):
    async with running(folder, threaded=False) as rig:
        rig.journal._store.db._connection.set_trace_callback(lambda sql: sql == "COMMIT" and folder.file.unlink())
        with refused("storage_unavailable", "deleted"):
            await rig.journal.commit(None, Accept("r", "s", ""))


async def test_work_goes_on_when_the_folder_is_moved_back(folder):
    async with running(folder) as rig:
        await rig.journal.commit(None, Accept("r", "s", ""))
        aside = folder.folder.rename(folder.folder.with_name("aside"))
        step = rig.journal.commit(None, Append("r", "t", 0, "step"))
        await until(lambda: rig.describe()["trouble"])
        aside.rename(folder.folder)
        await step
    with read_journal(folder.settings(), folder.folder) as reader:
        assert [entry.data for entry in await reader.entries("r")] == ["step"]


async def test_the_end_of_a_runtime_whose_folder_was_deleted_leaves_its_successor_alone(folder):
    first = running(folder)
    await (await first.__aenter__()).journal.commit(None, Put("s", "x", "first"))
    shutil.rmtree(folder.folder)
    async with running(folder) as second:
        await second.journal.commit(None, Put("s", "x", "second"))
        files = set(folder.folder.iterdir())
        await first.__aexit__(None, None, None)
        assert set(folder.folder.iterdir()) == files
        assert folder.sql("SELECT value FROM session_values") == [("second",)]


async def test_a_deleted_log_loses_nothing(folder, tmp_path):
    async with running(folder) as rig:
        await rig.journal.commit(None, Put("s", "before", "1"))
        Path(f"{folder.file}-wal").unlink()
        await rig.journal.commit(None, Put("s", "after", "1"))
        await rig.journal.commit(None, Put("s", "later", "1"))
        await (await asyncio.create_subprocess_exec("cp", "-R", folder.folder, tmp_path / "as after a crash")).wait()
    with read_journal(folder.settings(), tmp_path / "as after a crash") as reader:
        assert list(await reader.values("s")) == ["after", "before", "later"]


async def test_a_deleted_lock_file_lets_no_second_runtime_in(folder):
    async with running(folder) as rig:
        (folder.folder / "lock").unlink()
        with refused("state_locked"):
            async with running(folder):
                pass
        await rig.journal.commit(None, Accept("r", "s", ""))
