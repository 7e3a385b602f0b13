import asyncio
import random

from runtime.journal import Accept, Add, Append, Finish, Put
from tests.journal.rig import running
from tests.support.waiting import until

DICE = random.Random(0)


def bulk(size):
    return DICE.randbytes(size // 2).hex()  # which PostgreSQL cannot compress


async def live_through(journal, name, size=10):
    lease = (await journal.open_session(name, "me")).lease
    await journal.commit(lease, Accept(name, name, ""), Append(name, "t", 0, bulk(size)))
    await journal.commit(lease, Put(name, "turn", bulk(size)), Finish(name, "completed", ""))
    await journal.release(lease)


async def protected_things(journal):
    """The oldest things in the journal, which must stay all the same. Returns a check that they have."""
    await journal.commit(None, Accept("unfinished", "busy", ""), Append("unfinished", "t", 0, ""), Add("", "day", 1))
    await live_through(journal, "busy")
    await journal.commit((await journal.open_session("held", "me")).lease, Put("held", "x", "1"))

    async def check():
        assert [run.id for run in await journal.runs(session="busy")] == ["unfinished"]
        assert [len(await journal.entries(run)) for run in ("unfinished", "busy")] == [1, 0]
        assert [list(await journal.values(name)) for name in ("busy", "held", "")] == [["turn"], ["x"], ["day"]]

    return check


async def gone(journal, name):
    return not (await journal.run(name) or await journal.entries(name) or await journal.values(name))


async def test_old_runs_and_idle_sessions_go_without_being_asked(place):
    async with running(place, max_age="50ms") as rig:
        check = await protected_things(rig.journal)
        await rig.journal.commit(None, Put("never opened", "x", "1"))
        await asyncio.gather(*(live_through(rig.journal, str(n)) for n in range(120)))
        for name in "never opened", *map(str, range(120)):
            await until(lambda name=name: gone(rig.journal, name))
        await check()


async def test_past_the_size_the_oldest_go_and_the_newest_stay(place):
    async with running(place, max_size="2MB") as rig:
        check = await protected_things(rig.journal)
        for wave in range(20):
            await asyncio.gather(*(live_through(rig.journal, f"{wave}.{n}", 10_000) for n in range(20)))
        await until(lambda: 1_000_000 < rig.describe()["size"] < 2_000_000)
        await until(lambda: gone(rig.journal, "10.0"))
        assert all([await rig.journal.run(f"19.{n}") and await rig.journal.values(f"19.{n}") for n in range(20)])
        await check()


async def test_the_file_stays_within_the_size_and_shrinks_when_that_is_lowered(folder):
    async with running(folder, max_size="5MB") as rig:
        for wave in range(30):
            await asyncio.gather(*(live_through(rig.journal, f"{wave}.{n}", 10_000) for n in range(20)))
    assert 4_000_000 < folder.file.stat().st_size < 5_500_000
    async with running(folder, max_size="1MB") as rig:
        await until(lambda: rig.sql("PRAGMA page_count")[0][0] * 4096 <= 1_000_000)
        assert await rig.journal.run("29.19")
    assert folder.file.stat().st_size <= 1_000_000


async def test_a_lease_from_before_a_session_was_removed_stays_stale(place):
    async with running(place, max_age="10ms") as rig:
        old = (await rig.journal.open_session("s", "me")).lease
        await rig.journal.commit(old, Put("s", "x", "1"))
        await rig.journal.release(old)
        await until(lambda: gone(rig.journal, "s"))
        assert (await rig.journal.open_session("s", "me")).lease.epoch > old.epoch
