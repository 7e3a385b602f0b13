"""Blobs, message ids and ids that stay taken: what goes with a run, and what stays after it."""

import asyncio
import logging
import random
import threading

import pytest

from runtime.journal import Accept, Delivered, Finish, Keep, Put, Share
from tests.journal.rig import Place, failure, refused, running
from tests.support.faults import virtual_clock
from tests.support.waiting import until

DICE = random.Random(0)


async def is_gone(journal, run):
    return await journal.run(run) is None


async def test_equal_bytes_are_stored_once_and_go_with_the_last_run(durable):
    data = bytes(range(256))
    async with running(durable, max_age="20ms") as rig:
        journal = rig.journal
        await asyncio.gather(*(journal.commit(None, Accept(r, "s", ""), Keep(r, "x", data)) for r in "ab"))
        await journal.commit(None, Keep("a", "x", data), Keep("a", "own", b"first"))
        await journal.commit(None, Keep("a", "own", b""))
        assert [await journal.blob("a", name) for name in ("x", "own", "other")] == [data, b"", None]
        assert durable.sql("SELECT count(*) FROM blobs") == [(2,)]
        assert await failure(journal.commit(None, Keep("nobody", "x", b"lost"))) == "unknown_run"
        for run, left in ("a", 1), ("b", 0):
            assert await journal.blob(run, "x") == data
            await journal.commit(None, Finish(run, "completed", ""))
            await until(lambda run=run: is_gone(journal, run))
            assert durable.sql("SELECT count(*) FROM blobs") == [(left,)]


async def test_a_blob_that_a_session_shares_outlasts_its_run_and_goes_when_it_is_let_go(durable):
    async with running(durable, max_age="20ms") as rig:
        journal, lease = rig.journal, (await rig.journal.open_session("s", "me")).lease
        keeps = [Keep("r", name, name.encode()) for name in "xyz"]
        shares = [Share("s", name, "r") for name in ("x", "y", "y", "unknown")]
        await journal.commit(lease, Accept("r", "s", ""), *keeps, *shares, Finish("r", "completed", ""))
        await until(lambda: is_gone(journal, "r"))
        assert [await journal.blob("next", name, "s") for name in "xyz"] == [b"x", b"y", None]
        assert await journal.blob("next", "x", "other") is None
        await journal.commit(lease, Share("s", "x", None))
        assert durable.sql("SELECT count(*) FROM blobs") == [(1,)]
        await journal.release(lease)

        async def is_empty():
            return durable.sql("SELECT count(*) FROM blobs") == [(0,)]

        await until(is_empty)


async def test_blobs_of_sessions_count_towards_the_size_and_only_the_oldest_go(place):
    async with running(place, max_size="1MB") as rig:
        for name in map(str, range(12)):
            blob = Keep(name, "x", DICE.randbytes(150_000)), Share(name, "x", name)
            ended = Put(name, "turn", "{}"), Finish(name, "completed", "")
            await rig.journal.commit(None, Accept(name, name, ""), *blob, *ended)

        async def is_trimmed():
            return await rig.journal.blob("", "x", "5") is None

        await until(is_trimmed)
        assert await rig.journal.blob("", "x", "9")


async def test_a_message_id_is_known_for_as_long_as_its_run(place):
    async with running(place, max_age="20ms") as rig:
        journal, write = rig.journal, Delivered("r", "s", "clerk", "m1")
        await journal.commit(None, Accept("r", "s", ""), write, write)
        await journal.commit(None, write)
        asked = [("s", "clerk", "m1"), ("s", "clerk", "m2"), ("s", "other", "m1"), ("t", "clerk", "m1")]
        assert await asyncio.gather(*(journal.delivered(*each) for each in asked)) == [True, False, False, False]
        await journal.commit(None, Finish("r", "completed", ""))
        await until(lambda: is_gone(journal, "r"))
        assert not await journal.delivered(*asked[0])


async def fill(journal):
    for n in range(12):
        run = f"run {n}"
        accept = Accept(run, "s", "", chosen_id=n != 1)
        await journal.commit(None, accept, Keep(run, "x", DICE.randbytes(150_000)), Finish(run, "failed", ""))


async def test_a_chosen_id_stays_taken_when_its_run_goes_for_size(place, caplog):
    caplog.set_level(logging.WARNING)
    async with running(place, max_size="1MB") as rig:
        journal = rig.journal
        await fill(journal)
        await until(lambda: is_gone(journal, "run 5"))
        assert await journal.blob("run 9", "x")
        assert [await journal.evicted(f"run {n}") for n in (0, 1, 11)] == ["failed", None, None]
        with refused("result_evicted", "ended as failed.*removed.*size.*another id.*max_size"):
            await journal.commit(None, Accept("run 0", "s", "", chosen_id=True))
        await journal.commit(None, Accept("run 1", "s", ""))
    assert caplog.text.count("journal.evicted") == 1


async def test_an_id_is_free_at_once_when_its_run_goes_for_age(place):
    async with running(place, max_age="10ms") as rig:
        await rig.journal.commit(None, Accept("r", "s", "", chosen_id=True), Finish("r", "completed", ""))
        await until(lambda: is_gone(rig.journal, "r"))
        await rig.journal.commit(None, Accept("r", "s", "", chosen_id=True))


@pytest.mark.virtual_time
async def test_without_a_thread_a_day_passes_on_virtual_time(tmp_path, monkeypatch):
    monkeypatch.setattr(threading.Thread, "start", lambda _: pytest.fail("a thread was started"))
    clock, place = virtual_clock(start=0).now, Place(tmp_path)
    async with running(place, now=clock, threaded=False, max_size="1MB") as rig:
        await asyncio.sleep(100)
        await fill(rig.journal)
        assert (await rig.journal.run("run 11")).finished_at == 100
        await rig.kill_actor()
        await asyncio.sleep(86_399)
        assert await rig.journal.evicted("run 0") == "failed"
        assert rig.describe()["trouble"] is None
        await asyncio.sleep(62)
        await rig.journal.commit(None, Accept("run 0", "s", ""))
        assert place.sql("SELECT count(*) FROM evictions") == [(0,)]


@pytest.mark.postgres
async def test_a_blob_that_one_runtime_keeps_is_never_lost_to_anothers_retention(database):
    async def work(name):
        async with running(database, max_age="1ms") as rig:
            for n in range(25):
                run = f"{name}{n}"
                await rig.journal.commit(None, Accept(run, run, ""), Keep(run, "x", b"shared"))
                assert await rig.journal.blob(run, "x") == b"shared"
                await rig.journal.commit(None, Finish(run, "completed", ""))
                await asyncio.sleep(DICE.random() / 100)
            await until(lambda: is_gone(rig.journal, run))

    await asyncio.gather(*map(work, "abc"))
    assert database.sql("SELECT count(*) FROM blobs") == [(0,)]
