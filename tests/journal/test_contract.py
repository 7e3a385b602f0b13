"""What every journal promises, wherever it is kept."""

import asyncio
import random
import time

import pytest

from runtime.journal import Accept, Add, Append, Finish, Put, Swap
from tests.journal.rig import failure, outcomes, refused, running
from tests.support.waiting import until

AWKWARD = [
    "",
    "\0",
    "a\0b",
    "\ud800",
    "\ud83d\ude00",
    "😀",
    "\uffff",
    "\uffff000041",
    "\U0010ffff",
    "é'\"\\?%_$1",
]


async def test_a_run_is_kept_from_acceptance_to_result(journal):
    before = time.time() - 1
    await journal.commit(None, Accept("r", "s", "request"))
    run = await journal.run("r")
    assert (run.id, run.session, run.request, run.status, run.result) == ("r", "s", "request", "running", None)
    assert run.finished_at is None
    await journal.commit(None, Finish("r", "completed", "result"))
    run = await journal.run("r")
    assert (run.status, run.result) == ("completed", "result")
    assert before < run.accepted_at <= run.finished_at < time.time() + 1
    assert await journal.runs() == [run]
    assert await journal.run("other") is None


async def test_of_two_swaps_from_one_value_the_second_fails_with_all_of_its_commit(journal):
    for old, new in ((None, "a"), ("a", "b")):
        first, second = (journal.commit(None, Accept(new + n, "s", ""), Swap("", "v", old, new + n)) for n in ("", "2"))
        await first
        with refused("changed"):
            await second
        assert await journal.value("", "v") == new
    assert [run.id for run in await journal.runs()] == ["b", "a"]


async def test_runs_are_listed_newest_first(journal):
    await asyncio.gather(*(journal.commit(None, Accept(id, id[0], "")) for id in ["b2", "a9", "b1", "a1"]))
    await journal.commit(None, Finish("b1", "failed", None))

    async def ids(**filters):
        return [run.id for run in await journal.runs(**filters)]

    assert await ids() == ["a1", "b1", "a9", "b2"]
    assert await ids(session="b") == ["b1", "b2"]
    assert await ids(unfinished=True, limit=2) == ["a1", "a9"]
    assert await ids(limit=0) == []


async def test_entries_come_back_by_task_and_seq(journal):
    steps = [("t", 10), ("t/1", 0), ("t", 2), ("", 0)]
    await journal.commit(None, Accept("r", "s", ""), *(Append("r", task, seq, f"{task}{seq}") for task, seq in steps))
    assert [entry.data for entry in await journal.entries("r")] == ["0", "t2", "t10", "t/10"]
    assert [(entry.run, entry.task, entry.seq) for entry in await journal.entries("r", "t")] == [
        ("r", "t", 2),
        ("r", "t", 10),
    ]
    assert await journal.entries("other") == []


async def test_values_are_read_by_literal_prefix_and_in_order(journal):
    names = ["a/2", "a/1", "A/3", "a", "a%", "b", "a/\U0010ffff!"]
    await journal.commit(None, *(Put("s", name, name) for name in names), Put("other", "a/0", "x"))
    assert list(await journal.values("s", "a/")) == ["a/1", "a/2", "a/\U0010ffff!"]
    assert await journal.values("s", "a%") == {"a%": "a%"}
    assert list(await journal.values("s")) == sorted(names)
    await journal.commit(None, Put("s", "a", None), Put("s", "b", "new"))
    assert [await journal.value("s", name) for name in "ab"] == [None, "new"]


async def test_grouped_puts_and_adds_end_as_if_made_one_by_one(journal):
    dice, expected = random.Random(1), {}
    for _ in range(15):
        for _ in range(dice.randrange(40)):
            name = dice.choice("abcdef")
            if dice.random() < 0.6:
                last = journal.commit(None, Add("", name, amount := dice.choice([1, 0.25, -2])))
                expected[name] = amount + (so_far if isinstance(so_far := expected.get(name), int | float) else 0)
            else:
                last = journal.commit(None, Put("", name, text := dice.choice([None, "x", "y"])))
                expected[name] = text
        assert await journal.values("") == {
            name: each if isinstance(each, str) else f"{each:g}" for name, each in expected.items() if each is not None
        }
    await last


async def test_any_string_is_stored_as_it_is(journal):
    for text in AWKWARD:
        session = f"s{text}"
        lease = (await journal.open_session(session, text)).lease
        writes = Accept(text, session, text), Append(text, text, 0, text), Put(session, text, text)
        await journal.commit(lease, *writes, Finish(text, text, text))
        [run] = await journal.runs(session=session)
        assert {run.id, run.request, run.status, run.result, (await journal.run(text)).result} == {text}
        assert [(entry.task, entry.data) for entry in await journal.entries(text)] == [(text, text)]
        assert await journal.values(session, text) == {text: text}
        assert await journal.renew(text) == {session}


@pytest.mark.parametrize(
    ("write", "kind"),
    [
        (Accept("done", "s", ""), "run_exists"),
        (Append("done", "t", 0, "again"), "fenced"),
        (Append("missing", "t", 0, ""), "unknown_run"),
        (Finish("done", "cancelled", None), "fenced"),
        (Finish("missing", "failed", None), "unknown_run"),
        (Append("done", "t", 2**70, ""), "unstorable"),
        (Append("done", "t", 1, None), "unstorable"),
        (Put("s", "x", object()), "unstorable"),
        (Add("s", "x", float("nan")), "unstorable"),
        ("not a write", "unstorable"),
    ],
)
async def test_a_failing_commit_leaves_nothing_and_fails_alone(journal, write, kind):
    await journal.commit(None, Accept("done", "s", ""), Append("done", "t", 0, "first"), Finish("done", "ok", "1"))
    commits = [journal.commit(None, Add("s", "count", 1), *[write] * (n == 6)) for n in range(10)]
    assert await outcomes(commits) == [None] * 6 + [kind] + [None] * 3
    assert await journal.values("s") == {"count": "9"}
    assert [entry.data for entry in await journal.entries("done")] == ["first"]
    assert (await journal.run("done")).status == "ok"


async def test_of_two_rival_commits_in_one_group_the_first_wins(journal):
    rivals = [Accept("r", "s", "1"), Accept("r", "s", "2"), Finish("r", "completed", "1"), Finish("r", "failed", "2")]
    assert await outcomes(journal.commit(None, write) for write in rivals) == [None, "run_exists", None, "fenced"]
    run = await journal.run("r")
    assert (run.request, run.result) == ("1", "1")


async def test_a_commit_goes_through_though_its_caller_is_cancelled(journal):
    async def caller():
        await journal.commit(None, Put("s", "x", "1"))

    task = asyncio.create_task(caller())
    await asyncio.sleep(0)
    task.cancel()
    assert await journal.value("s", "x") == "1"
    assert task.cancelled()


async def test_thousands_of_callers_at_once_each_get_their_own_answer(journal):
    async def life(n):
        lease = (await journal.open_session(f"s{n}", "me")).lease
        await journal.commit(lease, Accept(f"r{n}", f"s{n}", str(n)), Append(f"r{n}", "t", 0, str(n)), Add("", "n", 1))
        return (await journal.run(f"r{n}")).request, (await journal.entries(f"r{n}"))[0].data

    assert await asyncio.gather(*map(life, range(1203))) == [(str(n), str(n)) for n in range(1203)]
    assert await journal.value("", "n") == "1203"


async def test_opening_a_session_brings_its_values_and_unfinished_runs(journal):
    runs = [Accept(id, "s", "") for id in ("z", "done", "a")]
    await journal.commit(None, *runs, Finish("done", "ok", ""), Put("s", "hot/1", "1"), Put("s", "cold/1", "2"))
    opened = await journal.open_session("s", "me", prefix="hot/")
    assert opened.values == {"hot/1": "1"}
    assert [run.id for run in opened.unfinished] == ["z", "a"]


async def test_opening_again_fences_the_earlier_lease(journal):
    old, new = await asyncio.gather(journal.open_session("s", "me"), journal.open_session("s", "me"))
    assert new.lease.epoch > old.lease.epoch
    commits = [journal.commit(each.lease, Add("s", "n", 1)) for each in (old, new, old)]
    assert await outcomes(commits) == ["fenced", None, "fenced"]
    await journal.release(old.lease)
    assert (await journal.owner("s"), await journal.value("s", "n")) == ("me", "1")


async def test_a_session_has_one_owner_until_it_is_released(journal):
    first, second = await asyncio.gather(journal.open_session("s", "a"), journal.open_session("s", "b"))
    assert second is None
    last_words = journal.commit(first.lease, Put("s", "x", "1"))
    await journal.release(first.lease)
    await last_words
    assert await journal.owner("s") is None
    assert await failure(journal.commit(first.lease, Put("s", "x", "2"))) == "fenced"
    assert (await journal.open_session("s", "b")).values == {"x": "1"}


async def test_an_expired_owner_loses_only_what_another_has_taken(place):
    async with running(place, lease="10ms") as rig:
        journal = rig.journal
        kept, taken = [(await journal.open_session(name, "paused")).lease for name in ("kept", "taken")]
        await journal.commit(taken, Accept("r", "taken", ""))
        await until(lambda: journal.orphans("other"))
        assert await journal.owner("taken") is None
        assert [run.id for run in (await journal.open_session("taken", "other")).unfinished] == ["r"]
        with refused("fenced", "'taken'"):
            await journal.commit(taken, Append("r", "t", 0, ""))
        await journal.commit(kept, Put("kept", "x", "1"))
        assert await journal.renew("paused") == {"kept"}


async def test_renewing_makes_an_expired_owner_live_again(place):
    async with running(place, lease="10ms") as rig:
        await rig.journal.commit((await rig.journal.open_session("s", "a")).lease, Accept("r", "s", ""))
        await until(lambda: rig.journal.orphans("b"))
        assert await asyncio.gather(rig.journal.renew("a"), rig.journal.owner("s")) == [{"s"}, "a"]


async def test_a_dead_owners_sessions_can_be_taken_at_once(journal):
    leases = {}
    for session, owner in ("2", "dead"), ("1", "dead"), ("theirs", "alive"), ("mine", "me"):
        leases[session] = (await journal.open_session(session, owner)).lease
        await journal.commit(leases[session], Accept(session, session, ""), Accept(f"{session}+", session, ""))
    assert await journal.orphans("me") == ["mine"]
    await journal.expire("dead")
    assert await journal.orphans("me") == ["2", "1", "mine"]
    assert await failure(journal.commit(leases["1"], Finish("1", "ok", ""))) == "fenced"
    assert await journal.renew("dead") == set()


async def test_commits_land_exactly_once_while_the_journals_actor_is_killed_again_and_again(rig):
    async def count(name):
        for _ in range(20):
            await rig.journal.commit(None, Add("s", name, 1))

    work, kills = asyncio.gather(*map(count, "abc")), 0
    while not work.done() and kills < 15:
        await rig.kill_actor()
        await asyncio.sleep(kills % 4 / 1000)
        kills += 1
    await work
    assert kills > 1
    assert await rig.journal.values("s") == dict.fromkeys("abc", "20")


async def test_a_lease_and_new_work_outlast_the_actors_restart(rig):
    lease = (await rig.journal.open_session("s", "me")).lease
    await rig.kill_actor()
    await rig.journal.fail_fast.commit(lease, Accept("r", "s", ""))
    assert await rig.journal.orphans("other") == []


async def test_what_is_queued_at_the_close_is_kept_and_what_comes_later_is_refused(durable):
    async with running(durable) as rig:
        queued = [rig.journal.commit(None, Add("s", "n", 1)) for _ in range(2500)]
    await asyncio.gather(*queued)
    assert await failure(rig.journal.run("r")) == "journal_closed"
    async with running(durable) as rig:
        assert await rig.journal.value("s", "n") == "2500"
