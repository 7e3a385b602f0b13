"""The journal in a state folder, and what can befall one."""

import asyncio
import os
import pwd
import resource
import sqlite3
import stat
import sys
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from runtime.journal import Accept, Add, Append, Finish, Put, read_journal
from runtime.journal._sqlite import Sqlite
from tests.journal.rig import Place, refused, running
from tests.support.waiting import until

WRITER = """
import asyncio, itertools, pathlib, sys
from runtime.journal import Accept, Append
from tests.journal.rig import Place, running

async def main():
    async with running(Place(pathlib.Path(sys.argv[1])), lease="1h") as rig:
        lease = (await rig.journal.open_session("s", "doomed")).lease
        await rig.journal.commit(lease, Accept("r", "s", ""))
        for n in itertools.count():
            await rig.journal.commit(lease, Append("r", "a", n, ""), Append("r", "b", n, ""))
            print(n, flush=True)

asyncio.run(main())
"""


async def test_after_kill_9_the_lock_and_leases_are_gone_and_every_acknowledged_commit_is_whole(folder):
    writer = await asyncio.create_subprocess_exec(
        sys.executable, "-c", WRITER, folder.folder, stdout=asyncio.subprocess.PIPE, cwd=Path(__file__).parents[2]
    )
    try:
        await writer.stdout.readuntil(b"\n20\n")
        with refused("state_locked", "another runtime holds.*stop it"):
            await open_and_close(folder)
    finally:
        writer.kill()
        acknowledged = int([20, *(await writer.communicate())[0].split()][-1]) + 1
    async with running(folder) as rig:
        assert await rig.journal.orphans("heir") == ["s"]
        assert await rig.journal.open_session("s", "heir")
        assert len(await rig.journal.entries("r", "a")) == len(await rig.journal.entries("r", "b")) >= acknowledged


async def test_a_second_runtime_in_the_same_process_is_kept_out_too(folder):
    async with running(folder):
        with refused("state_locked", str(folder.folder)):
            await open_and_close(folder)
    await open_and_close(folder)


async def test_only_the_owner_can_read_the_state_folder(tmp_path):
    place = Place(tmp_path / "odd ?#%20 näme")
    async with running(place) as rig:
        await rig.journal.commit(None, Put("s", "x", "1"))
        modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in place.folder.iterdir()}
    assert modes == dict.fromkeys(["lock", "journal.sqlite3", "journal.sqlite3-wal", "journal.sqlite3-shm"], 0o600)
    assert stat.S_IMODE(place.folder.stat().st_mode) == 0o700


async def test_a_state_folder_that_is_a_file_is_named(folder):
    folder.folder.write_text("")
    with refused("storage_unavailable", "not a folder"):
        await open_and_close(folder)


def another_programs(data):
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute("CREATE TABLE recipes (name)")
        return connection.serialize()


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"not a database\n" * 100,
        lambda data: data[:1],
        lambda data: data[: len(data) // 2],
        lambda data: data[:12288] + b"\xff" * 40_000 + data[52288:],
        another_programs,
    ],
    ids=["text", "one byte", "half", "middle", "another program's"],
)
async def test_a_corrupt_journal_is_named_and_left_as_it_is(folder, damage):
    await fill(folder)
    folder.file.write_bytes(damaged := damage(folder.file.read_bytes()))
    with refused("journal_corrupt", f"{folder.file} is corrupt.*restore a backup"):
        await open_and_close(folder)
    assert folder.file.read_bytes() == damaged


async def test_a_log_whose_journal_was_emptied_is_not_thrown_away(folder):
    await fill(folder)
    folder.file.write_bytes(b"")
    (log := Path(f"{folder.file}-wal")).write_bytes(b"the last commits")
    with refused("journal_corrupt", "cut short"):
        await open_and_close(folder)
    assert log.read_bytes() == b"the last commits"


async def test_damage_found_while_running_stops_all_writing(folder):
    await fill(folder)
    async with running(folder) as rig:
        await rig.journal.commit(None, Put("", "x", "still in the log"))
        [[page]] = rig.sql("SELECT rootpage FROM sqlite_master WHERE name = 'entries'")
        # From another process: closing the file here would drop SQLite's locks on it.
        script = f"f = open({str(folder.file)!r}, 'r+b'); f.seek({(page - 1) * 4096}); f.write(bytes(4096)); f.close()"
        await (await asyncio.create_subprocess_exec(sys.executable, "-c", script)).wait()
        damaged_at = folder.file.stat().st_mtime_ns
        rig.sql("DELETE FROM receipts")  # a write by somebody else makes SQLite forget its cache
        with refused("storage_unavailable", "is corrupt"):
            await rig.journal.fail_fast.entries("r")
        with refused("storage_unavailable", "is corrupt"):
            await rig.journal.commit(None, Accept("new", "s", ""))
        assert (await rig.journal.fail_fast.run("r")).id == "r"
    assert folder.file.stat().st_mtime_ns == damaged_at


async def test_without_room_new_work_is_refused_and_accepted_work_goes_on_once_there_is(folder):
    async with running(folder) as rig:
        journal = rig.journal
        lease = (await journal.open_session("s", "me")).lease
        await journal.commit(lease, Accept("r", "s", ""))
        with files_limited_to(2_000_000):
            steps = [journal.commit(lease, Append("r", "t", n, "x" * 10**6), Add("s", "n", 1)) for n in range(3)]
            with refused("storage_unavailable", f"{folder.file}.*free space"):
                await journal.commit(lease, Accept("beside", "s", ""))
            steps.append(journal.commit(lease, Finish("r", "completed", "")))
            with refused("storage_unavailable"):
                await journal.fail_fast.open_session("new", "me")
            assert (await journal.fail_fast.run("r")).status == "running"
            assert not any(step.done() for step in steps)
            assert rig.describe()["queued"] == 4
            assert "disk" in rig.describe()["trouble"]
        await asyncio.gather(*steps)
        await journal.commit(lease, Accept("after", "s", ""))
        assert [(run.id, run.status) for run in await journal.runs()] == [("after", "running"), ("r", "completed")]
        assert (await journal.value("s", "n"), rig.describe()["trouble"]) == ("3", None)


async def test_a_journal_can_be_read_with_no_room_at_all(folder):
    await fill(folder)
    with files_limited_to(0), read_journal(folder.settings(), folder.folder) as reader:
        assert len(await reader.entries("r")) == 200


async def test_a_runtime_can_stop_while_there_is_no_room(folder):
    with files_limited_to(2_000_000):
        async with running(folder) as rig:
            await rig.journal.commit(None, Accept("r", "s", ""))
            step = rig.journal.commit(None, Append("r", "t", 0, "x" * 3_000_000))
            await until(lambda: rig.describe()["trouble"])
    with refused("journal_closed"):
        await step
    async with running(folder) as rig:
        assert await rig.journal.orphans("me") == ["s"]


async def test_a_read_only_folder_refuses_new_work_until_it_is_writable_again():
    with unprivileged(), tempfile.TemporaryDirectory() as name:
        place = Place(Path(name))
        async with running(place) as rig:
            await rig.journal.commit(None, Accept("r", "s", ""))
            with read_only(place.folder):
                await rig.kill_actor()  # files that are open stay writable
                step = rig.journal.commit(None, Append("r", "t", 0, "step"))
                with refused("storage_unavailable", "are writable"):
                    await rig.journal.commit(None, Accept("new", "s", ""))
            await step
        with read_only(place.folder):
            with refused("storage_unavailable", "Permission denied"):
                await open_and_close(place)
            with read_journal(place.settings(), place.folder) as reader:
                assert [entry.data for entry in await reader.entries("r")] == ["step"]


async def test_the_work_of_a_run_does_not_grow_with_the_journal():
    async def life(journal, name):
        lease = (await journal.open_session(name, "me")).lease
        await journal.run(name)
        await journal.commit(lease, Accept(name, name, ""), Append(name, "t", 0, ""), Put(name, "x", "1"))
        await asyncio.gather(journal.entries(name, "t"), journal.values(name), journal.owner(name))
        await journal.commit(lease, Put(name, "x", None), Add("", "n", 1), Finish(name, "completed", ""))
        await journal.release(lease)

    async def instructions(rig, names):
        counted = []
        connection = rig.journal._store.db._connection
        connection.set_progress_handler(lambda: counted.append(1), 1)
        await asyncio.gather(*(life(rig.journal, name) for name in names))
        connection.set_progress_handler(None, 1)
        return len(counted)

    async with running(Place(None)) as rig:
        when_empty = await instructions(rig, "abc")
        others = [str(n) for n in range(2000)]
        await asyncio.gather(*(rig.journal.open_session(name, "me") for name in others))
        for write in lambda n: Accept(n, n, ""), lambda n: Append(n, "t", 0, ""), lambda n: Put(n, "x", ""):
            await rig.journal.commit(None, *map(write, others))
        assert await instructions(rig, "xyz") < when_empty * 1.5


async def open_and_close(place):
    async with running(place):
        pass


async def fill(place):
    async with running(place) as rig:
        await rig.journal.commit(None, Accept("r", "s", ""), *(Append("r", "t", n, "x" * 500) for n in range(200)))


@contextmanager
def files_limited_to(size):
    """The system refuses to grow a file past this, as on a full disk. It holds for root too."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextmanager
def unprivileged():
    """Root may write anywhere."""
    user = os.geteuid()
    os.seteuid(user or pwd.getpwnam("nobody").pw_uid)
    try:
        yield
    finally:
        os.seteuid(user)


@contextmanager
def read_only(folder):
    for path in *folder.iterdir(), folder:
        path.chmod(0o500 if path.is_dir() else 0o400)
    try:
        yield
    finally:
        for path in folder, *folder.iterdir():
            path.chmod(0o700 if path.is_dir() else 0o600)


def test_every_connection_syncs_each_commit_through_the_drives_cache(tmp_path):
    """On macOS a plain fsync stops at that cache."""
    (tmp_path / "journal").touch()
    with closing(Sqlite(tmp_path / "journal")) as db:
        db.open()
        for _ in range(2):
            assert [db.query(f"PRAGMA {name}")[0][0] for name in ("synchronous", "fullfsync")] == [2, 1]
            db.disconnect()
