import asyncio
import time

from runtime.journal import Accept, DueRuns, Finish, Park, ParkedWaiter, Put, Unpark, Waiter, read_journal
from tests.journal.rig import outcomes, refused, running
from tests.support.waiting import until


def park(run, session="s", wake_at=None, since=5.5):
    return Park(run, wake_at, (Waiter(f"{session}/clerk/{run}", "clerk", since, "{}"),))


async def test_waiters_are_found_by_each_filter_longest_parked_first(journal):
    await journal.commit(None, Accept("a", "s", ""), Accept("b", "s", ""), Accept("c", "t", ""))
    team = Park("a", None, (Waiter("s/lead/0", "lead", None, "[1]"), Waiter("s/clerk/a", "clerk", 1.25, "[2]")))
    await journal.commit(None, park("c", "t"), team, park("b"))

    async def keys(**filters):
        return [each.key for each in await journal.parked(**filters)]

    assert await keys() == ["t/clerk/c", "s/lead/0", "s/clerk/a", "s/clerk/b"]
    assert await keys(session="s", role="clerk") == ["s/clerk/a", "s/clerk/b"]
    assert await keys(run="a", limit=1) == ["s/lead/0"]
    assert await keys(key="s/lead/0", session="t") == []
    assert await journal.parked(key="s/clerk/a") == [ParkedWaiter("a", "s", "s/clerk/a", "clerk", 1.25, "[2]")]
    assert await journal.due("me", time.time()) == DueRuns([], None, 3)


async def test_runs_that_ask_are_found_whole_among_sleepers_and_waiters_are_counted_by_prefix(journal):
    await journal.commit(None, *(Accept(run, "s", "") for run in "abc"))
    team = Park("b", None, (Waiter("s/lead/0", "lead", None, "%_1"), Waiter("s/clerk/b", "clerk", 1.25, "%_2")))
    await journal.commit(None, park("a", since=None), park("c"), team)

    async def keys(**filters):
        return [each.key for each in await journal.parked(**filters)]

    assert await keys(asking=9) == ["s/clerk/c", "s/lead/0", "s/clerk/b"]
    assert await keys(asking=1) == ["s/lead/0", "s/clerk/b"]
    assert await keys(asking=9, session="s", role="clerk", limit=1) == ["s/clerk/c"]
    assert await journal.count_waiters(("{", "%_", "%_2", "x")) == [2, 2, 1, 0]


async def test_the_last_word_on_a_run_counts_and_finishing_unparks(journal):
    await journal.commit(None, *(Accept(run, "s", "") for run in "abcde"), park("a"), park("e"))
    writes = [park("a", since=9.0), park("b"), Unpark("b"), Unpark("c"), park("c"), Finish("d", "failed", None)]
    writes += [park("d"), Finish("e", "completed", ""), Unpark("nobody"), park("nobody else")]
    assert await outcomes(journal.commit(None, each) for each in writes) == [None] * 9 + ["unknown_run"]
    assert [(each.run, each.since) for each in await journal.parked()] == [("a", 9.0), ("c", 5.5)]
    assert {run.id for run in await journal.runs() if run.parked is True} == {"a", "c"}
    with refused("unstorable", "cannot wake at nan"):
        await journal.commit(None, park("a", wake_at=float("nan")))


async def test_a_parked_run_needs_an_owner_only_once_its_time_has_come(journal):
    now = time.time()
    wakes = {"never": None, "later": now + 900, "soon": now + 500, "due": now - 1, "theirs": now - 2}
    for run, wake_at in wakes.items():
        await journal.commit(None, Accept(run, run, ""), park(run, run, wake_at, since=None))
    await journal.open_session("theirs", "them")
    assert await journal.orphans("me") == ["due"]
    assert await journal.due("me", now) == DueRuns([("due", "due")], now + 500, 5)
    assert [run for run, _ in (await journal.due("them", now + 500)).runs] == ["theirs", "due", "soon"]
    assert (await journal.due("me", now + 900)).next_at is None
    assert (await journal.open_session("later", "me")).unfinished == []
    assert [run.parked for run in (await journal.open_session("due", "me")).unfinished] == [True]
    await journal.commit(None, Unpark("never"))
    assert await journal.orphans("me") == ["never", "due"]


async def test_parking_outlives_the_runtime_and_can_be_read_without_one(durable):
    async with running(durable) as rig:
        await rig.journal.commit(None, Accept("r", "s", ""), park("r"))
    with read_journal(durable.settings(), durable.folder) as reader:
        assert await reader.parked(session="s") == [ParkedWaiter("r", "s", "s/clerk/r", "clerk", 5.5, "{}")]
        assert (await reader.run("r")).parked


async def test_a_session_stays_while_its_run_is_parked_and_goes_after_it(place):
    async def is_gone(session):
        return not await journal.values(session)

    async with running(place, max_age="20ms") as rig:
        journal = rig.journal
        await journal.commit(None, Accept("r", "s", ""), Put("s", "x", "1"), park("r"), Put("other", "x", "1"))
        await until(lambda: is_gone("other"))
        assert not await is_gone("s")
        await journal.commit(None, Finish("r", "completed", ""))
        await until(lambda: is_gone("s"))


async def test_at_most_a_thousand_are_due_at_once(journal):
    await asyncio.gather(*(journal.commit(None, Accept(str(n), "s", ""), park(str(n), "s", n)) for n in range(1001)))
    due = await journal.due("me", 2000)
    assert (due.runs, due.parked) == ([(str(n), "s") for n in range(1000)], 1001)
