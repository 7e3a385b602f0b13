"""Each firing happens once, whichever replicas are up and whatever their configs are."""

import asyncio
import random
from datetime import datetime
from itertools import pairwise

import pytest

from runtime import Context, Role, Schedule, UsageError
from runtime.config import Config
from runtime.control import operations as ops
from runtime.journal import Swap
from tests.replicas.rig import name_of, owner_of, take_session
from tests.support.faults import NOON, virtual_clock
from tests.support.waiting import until


class Office:
    """Times are in seconds from noon. A run sleeps for as long as its task says."""

    def __init__(self, fleet):
        self.fleet = fleet
        self.began = []  # (the run's id, when)

    def now(self):
        return virtual_clock().now() - NOON if self.fleet.is_virtual else 0

    async def at(self, moment):
        await asyncio.sleep(moment - self.now())

    async def note(self, run: str) -> None:
        self.began.append((run, self.now()))

    async def work(self, task: str, ctx: Context) -> str:
        await ctx.step(self.note, ctx.run)
        await ctx.sleep(float(task))
        return "done"

    def config(self, every=None, lasts=1, **settings):
        schedules = {"job": Schedule(every=every, role="clerk", task=str(lasts), **settings)} if every else {}
        return Config(roles={"clerk": Role(body=self.work)}, schedules=schedules)

    async def start(self, *args, skew=0, resume=True, **settings):
        return await self.fleet.start(self.config(*args, **settings), skew=skew, resume=resume)

    def fired(self):
        return [instant_of(id) for id, _ in self.began]


def instant_of(id):
    return round(datetime.fromisoformat(id.partition("@")[2]).timestamp() - NOON)


async def state_of(rt):
    return await rt.tree.services.journal.value("", "schedule/job")


@pytest.fixture
def office(virtual_fleet):
    return Office(virtual_fleet)


@pytest.mark.parametrize("overlap", ["skip", "queue", "cancel", "allow"])
async def test_three_replicas_fire_each_instant_once_through_kills_and_drains(office, overlap):
    """One goes at each instant, or just before or after it, while a run of 90 s is unfinished."""
    chance, fleet = random.Random(overlap), office.fleet
    settings = {"every": 60, "lasts": 90, "overlap": overlap, "missed": "skip"}
    replicas = [await office.start(**settings) for _ in range(3)]
    for minute in range(1, 13):
        await office.at(60 * minute + chance.choice([-0.5, 0, 0.01, 5]))
        await (fleet.kill if minute % 3 else fleet.stop)(replicas.pop(chance.randrange(3)))
        replicas.append(await office.start(**settings))
    await office.at(12 * 60 + 50)
    runs = list(reversed(await replicas[0].tree.services.journal.runs()))
    queued = (await replicas[0].tree.scheduler.list())["schedules"][0]["queued"]
    instants = [instant_of(id) for id in (*(run.id for run in runs), *queued)]
    assert instants == list(range(60, 721, 120 if overlap == "skip" else 60))
    assert len(office.began) == len(set(office.fired())) >= len(runs) - 1  # a kill may come between intent and effect
    for run, later in pairwise(runs):
        assert (run.finished_at is not None and run.finished_at <= later.accepted_at) == (overlap != "allow")
        assert (run.status == "cancelled") == (overlap == "cancel")
        if overlap == "queue":
            assert later.accepted_at - run.finished_at < 1


async def test_a_run_that_ends_in_a_replica_without_the_schedule_wakes_it_at_once(fleet):
    office = Office(fleet)
    a, b = await office.start("3650d", 3600, overlap="queue", session="s"), await office.start()
    await take_session(b, "s")
    await b.submit("3600", role="clerk", session="s")
    await until(lambda: office.began)
    (first, _), (second, why_queued) = [await b.tree.scheduler.fire("job") for _ in range(2)]
    assert (why_queued, await owner_of(a, "s")) == ("an earlier firing is unfinished", name_of(b))
    await asyncio.sleep(0.1)
    async with asyncio.timeout(10):
        await (await b.attach(first)).cancel()
        await until(lambda: second in dict(office.began))


async def test_any_replica_fires_by_hand_and_cancels_anothers_run(fleet):
    office = Office(fleet)
    a, b = [await office.start("3650d", 3600, overlap="cancel") for _ in range(2)]
    temporary = await office.start("3650d", resume=False)
    ids = []
    for rt in (a, b, temporary):
        ids.append((await rt.tree.operations.perform(ops.Fire("job")))["id"])
        await until(lambda: ids[-1] in dict(office.began))
    assert [(await (await a.attach(id)).result()).status for id in ids[:2]] == ["cancelled"] * 2
    assert (await temporary.tree.scheduler.list())["firing"]
    with pytest.raises(UsageError, match="did you mean 'job'"):
        await temporary.tree.scheduler.fire("jab")


async def test_a_replicas_start_is_no_downtime_while_another_is_up(office):
    """The new one's clock is ahead, so it is the first to find the instant due."""
    await office.start(60, missed="skip")
    await office.at(59)
    await office.start(60, missed="skip", skew=2)
    await office.at(70)
    assert office.fired() == [60]


async def test_a_replica_that_lacks_a_schedule_leaves_it_to_the_others(office):
    settings = {"every": 60, "missed": "all"}
    old, reloaded = await office.start(**settings), await office.start(**settings)
    await office.at(70)
    await office.start()
    await reloaded.reload(office.config())
    await office.fleet.kill(old)
    await office.at(200)
    await office.start()
    await office.start(**settings)
    await office.at(250)
    assert office.fired() == [60, 120, 180, 240]


async def test_a_schedule_that_no_replica_has_is_forgotten_after_an_hour_or_at_the_last_reload(office):
    old, new = await office.start("1d"), await office.start()
    await office.fleet.stop(old)
    await office.at(3500)
    assert await state_of(new)
    await office.at(3700)
    assert not await state_of(new)
    await new.reload(office.config("1d"))
    assert await state_of(new)
    await new.reload(office.config())
    assert not await state_of(new)


@pytest.mark.parametrize("end", ["stop", "kill"])
async def test_new_times_come_into_force_once_no_replica_has_the_old(office, end):
    old = await office.start(100)
    await office.at(10)
    new, also_new = await office.start(70), await office.start(70)
    journal, swaps = new.tree.services.journal, []
    commit = journal.commit
    journal.commit = lambda *args: (swaps.extend(x for x in args if isinstance(x, Swap)), commit(*args))[1]
    await office.at(95)
    assert not swaps
    assert (await new.tree.scheduler.list())["schedules"][0]["next_at"] == NOON + 100
    await office.at(305)
    await getattr(office.fleet, end)(old)
    await office.at(340)
    await office.start(100)  # a straggler changes nothing
    await office.fleet.stop(also_new)
    await office.at(500)
    first = -NOON % 70
    assert office.fired() == [100, 200, 300, *(at for at in range(int(first), 500, 70) if at > 300)]


async def test_a_deploy_that_spans_the_new_time_and_ends_before_the_old_skips_no_day(office):
    def daily(cron):
        schedules = {"job": Schedule(cron=cron, role="clerk", task="1")}
        return office.config().model_copy(update={"schedules": schedules})

    old = await office.fleet.start(daily("5 12 * * *"))
    await office.fleet.start(daily("2 12 * * *"))
    await office.at(180)
    await office.fleet.stop(old)
    await office.at(400)
    assert office.fired() == [120]
