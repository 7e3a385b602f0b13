"""Whole runtimes that fire schedules, on virtual time."""

import asyncio
import sys
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from structlog.testing import capture_logs

from registry import Registry
from runtime import BeamtreeError, Limits, Role, Schedule, ToolContext, UsageError
from runtime._clock import Clock
from runtime.config import Config
from runtime.control import operations as ops
from runtime.journal import JournalSettings, Put, open_journal
from runtime.schedules import _driver
from runtime.testing import ScriptedModel
from supervisors import supervise
from tests.support.agents import dumped
from tests.support.faults import NOON, FaultyJournal, kill, runtime_on

pytestmark = pytest.mark.virtual_time

HOUR, DAY = 3600, 86_400


class World:
    """A journal, a date and a role, which outlive the runtimes. It starts at 12:00:30 UTC on 15 January 2027."""

    def __init__(self):
        self._time = asyncio.get_running_loop().time
        self._offset = NOON + 30 - self._time()
        self.began = []  # (run id, time), at each start of the body

    def now(self):
        return self._offset + self._time()

    def jump(self, seconds):
        """While no runtime is up."""
        self._offset += seconds

    async def work(self, task: str, context: ToolContext):
        self.began.append((context.run, round(self.now())))
        await asyncio.sleep(float(task))
        return "done"

    def config(self, schedules, **more):
        return Config(roles={"clerk": Role(body=self.work)}, schedules=schedules, journal={"lease": 9 * DAY}, **more)

    def runtime(self, schedule=None, *, journal=None, limits=None, **options):
        config = self.config({"job": schedule} if schedule else {}, limits=limits or Limits())
        return runtime_on(journal or FaultyJournal(self.journal), clock=Clock(self.now), config=config, **options)

    async def fired(self):
        """The runs in the journal, oldest first, as "DDTHH:MM"."""
        return [short(run.id) for run in reversed(await self.journal.runs()) if run.id.startswith("job@")]

    def starts(self):
        """The instant of each firing, and the minute at which it began."""
        return [(short(id)[3:], f"{datetime.fromtimestamp(at, UTC):%H:%M}") for id, at in self.began]


def short(id):
    return id[12:20]


def job(seconds=0, **options):
    return Schedule(role="clerk", task=str(seconds), **options)


async def shown(rt):
    [row] = (await rt.tree.operations.perform(ops.Schedules()))["schedules"]
    return row


async def fire(rt, name="job"):
    return await rt.tree.operations.perform(ops.Fire(name))


@asynccontextmanager
async def new_world(**settings):
    world, registry = World(), Registry()
    opening = open_journal(JournalSettings(lease=9 * DAY, **settings), None, registry, now=world.now, threaded=False)
    async with opening as world.journal, supervise(world.journal.child_spec(), registry):
        yield world


@pytest.fixture(autouse=True)
def rare_looks(monkeypatch):
    """Days pass quickly; and a firing that relied on the look each minute would be seen to be late."""
    monkeypatch.setattr(_driver, "_LONGEST_SLEEP", DAY)
    monkeypatch.setattr("runtime.journal._actor._SWEEP_SECONDS", HOUR)


@pytest.mark.parametrize(
    ("zone", "cron", "day", "times"),
    [
        ("Europe/Paris", "30 2 * * *", "03-27", ["02:30+01:00", "03:00+02:00", "02:30+02:00"]),
        ("Europe/Paris", "30 2 * * *", "10-30", ["02:30+02:00", "02:30+02:00", "02:30+01:00"]),
        ("America/New_York", "30 2 * * *", "03-13", ["02:30-05:00", "03:00-04:00", "02:30-04:00"]),
        ("America/New_York", "30 1 * * *", "11-06", ["01:30-04:00", "01:30-04:00", "01:30-05:00"]),
        ("Australia/Lord_Howe", "15 2 * * *", "10-02", ["02:15+10:30", "02:30+11:00", "02:15+11:00"]),
        ("Australia/Lord_Howe", "45 1 * * *", "04-03", ["01:45+11:00", "01:45+11:00", "01:45+10:30"]),
    ],
)
async def test_a_nightly_run_begins_once_a_night_across_a_change_of_the_clocks(zone, cron, day, times):
    async with new_world() as world:
        world.jump(datetime.fromisoformat(f"2027-{day}").replace(tzinfo=ZoneInfo(zone)).timestamp() - world.now())
        async with world.runtime(job(cron=cron, timezone=zone)):
            await asyncio.sleep(2.5 * DAY)
    local = [datetime.fromtimestamp(at, ZoneInfo(zone)).isoformat(timespec="minutes") for _, at in world.began]
    assert [each[11:] for each in local] == times
    assert all(id == f"job@{datetime.fromtimestamp(at, UTC):%Y-%m-%dT%H:%M:%SZ}" for id, at in world.began)


@pytest.mark.parametrize(
    ("missed", "days", "skipped"),
    [("skip", [16, 24], (17, 23)), ("latest", [16, 23, 24], (17, 22)), ("all", range(16, 25), None)],
)
async def test_after_a_week_of_downtime(missed, days, skipped):
    schedule = job(60, cron="0 2 * * *", missed=missed)
    async with new_world() as world:
        async with world.runtime(schedule):
            await asyncio.sleep(DAY)
        world.jump(7 * DAY)
        async with world.runtime(schedule) as rt:
            await asyncio.sleep(DAY)
            row = await shown(rt)
        assert await world.fired() == [f"{day}T02:00" for day in days]
    assert all(later - earlier >= 60 for (_, earlier), (_, later) in zip(world.began, world.began[1:], strict=False))
    ids = [f"job@2027-01-{day}T02:00:00Z" for day in skipped or ()]
    assert row["skipped"] == (skipped and {"first": ids[0], "last": ids[1], "why": "missed"})
    assert (row["last"]["status"], row["next_local"]) == ("completed", "2027-01-25 02:00:00+00:00")


async def test_making_up_for_all_is_bounded_and_says_what_it_left_out():
    schedule = job(every="1m", missed="all", overlap="allow")
    async with new_world() as world:
        async with world.runtime(schedule):
            pass
        world.jump(7 * DAY)
        with capture_logs() as logs:
            async with world.runtime(schedule):
                await asyncio.sleep(10)
        fired = await world.fired()
    assert (len(fired), fired[0], fired[-1]) == (100, "22T10:21", "22T12:00")
    [skip] = [each for each in logs if each["event"] == "schedule.skipped"]
    assert (short(skip["first"]), short(skip["last"])) == ("15T12:01", "22T10:20")


async def test_a_skip_is_logged_even_if_the_runtime_dies_as_it_records_it():
    schedule = job(every="1h", missed="skip")
    async with new_world() as world:
        async with world.runtime(schedule):
            pass
        world.jump(HOUR)
        with capture_logs() as logs:
            async with world.runtime(schedule, journal=(journal := FaultyJournal(world.journal, 1, FaultyJournal.die))):
                await journal.dead.wait()
            for _ in range(2):
                async with world.runtime(schedule):
                    await asyncio.sleep(1)
    assert [short(each["last"]) for each in logs if each["event"] == "schedule.skipped"] == ["15T13:00"]


@pytest.mark.parametrize(
    ("overlap", "starts", "last", "queued"),
    [
        ("skip", [("12:10", "12:10"), ("12:40", "12:40")], "completed", 0),
        ("queue", [("12:10", "12:10"), ("12:20", "12:35")], "completed", 2),
        ("cancel", [(f"12:{n}0", f"12:{n}0") for n in range(1, 5)], "cancelled", 0),
        ("allow", [(f"12:{n}0", f"12:{n}0") for n in range(1, 5)], "completed", 0),
    ],
)
async def test_a_firing_while_the_last_run_is_unfinished(overlap, starts, last, queued):
    async with new_world() as world, world.runtime(job(25 * 60, every="10m", overlap=overlap)) as rt:
        await asyncio.sleep(41 * 60)
        row = await shown(rt)
    assert world.starts() == starts
    assert (row["last"]["status"], len(row["queued"])) == (last, queued)
    assert len(row["running"]) == (3 if overlap == "allow" else 1)
    assert (row["skipped"] or {}).get("why") == ("overlap" if overlap == "skip" else None)


async def test_a_queue_is_bounded_and_drops_its_oldest():
    async with new_world() as world, world.runtime(job(HOUR, every=1, overlap="queue")) as rt:
        await asyncio.sleep(103.5)
        row = await shown(rt)
    assert (len(row["queued"]), row["queued"][0]) == (100, "job@2027-01-15T12:00:34Z")
    assert row["skipped"]["why"] == "queue_full"


async def test_a_firing_that_is_made_up_for_waits_for_the_run_that_the_downtime_interrupted():
    schedule = job(600, every="1h")
    async with new_world() as world:
        async with world.runtime(schedule):
            await asyncio.sleep(HOUR)
        world.jump(1.5 * HOUR)
        async with world.runtime(schedule):
            await asyncio.sleep(1500)
    assert world.starts() == [("13:00", "13:00"), ("13:00", "14:30"), ("14:00", "14:40")]


@pytest.mark.parametrize("overlap", ["skip", "queue", "cancel", "allow"])
async def test_a_crash_at_any_commit_loses_no_firing_and_repeats_none(overlap):
    schedule = job(1 if overlap == "skip" else 70, every="1m", overlap=overlap, missed="all")
    for at in range(2, 1000):
        async with new_world() as world:
            journal, end = FaultyJournal(world.journal, at, FaultyJournal.die), world.now() + 125
            async with world.runtime(schedule, journal=journal):
                await asyncio.wait([death := asyncio.ensure_future(journal.dead.wait())], timeout=125)
                death.cancel()
            async with world.runtime(schedule) as rt:
                await asyncio.sleep(end + 10 - world.now())
                queued = [short(id) for id in (await shown(rt))["queued"]]
            assert await world.fired() + queued == ["15T12:01", "15T12:02"], at
        if not journal.struck:
            break
    assert 8 < at < 100


async def test_a_firing_does_not_come_again_once_retention_has_freed_its_id():
    """Even with the clock set back to before it, and a crash straight after its run was accepted."""
    schedule = job(cron="0 13 15 1 *")
    async with new_world(max_age=HOUR) as world:
        journal = FaultyJournal(world.journal, 3, FaultyJournal.die)
        async with world.runtime(schedule, journal=journal):
            await journal.dead.wait()
        assert (await world.fired(), world.began) == (["15T13:00"], [])
        async with world.runtime(schedule):
            await asyncio.sleep(2.25 * HOUR)
        assert await world.fired() == []
        world.jump(-2.5 * HOUR)
        async with world.runtime(schedule) as rt:
            await asyncio.sleep(HOUR)
            assert (await shown(rt))["last"]["status"] == "completed"
    assert len(world.began) == 1


async def test_runtimes_that_share_a_journal_fire_each_instant_once():
    schedule = job(5, every="1m", overlap="allow")
    async with new_world() as world, world.runtime(schedule), world.runtime(schedule), world.runtime(schedule):
        await asyncio.sleep(300)
    assert world.starts() == [(f"12:0{n}", f"12:0{n}") for n in range(1, 6)]


async def test_a_runtime_that_lacks_the_schedule_takes_nothing_from_one_that_is_firing_it():
    async with new_world() as world, world.runtime(job(100, every="1m", overlap="queue")):
        await asyncio.sleep(95)
        async with world.runtime():
            await asyncio.sleep(40)
    assert world.starts() == [("12:01", "12:01"), ("12:02", "12:02")]


async def test_a_run_that_has_a_firings_id_already_stands_for_it():
    async with new_world() as world, world.runtime(job(every="1m")) as rt:
        await rt.run("0", role="clerk", id="job@2027-01-15T12:01:00Z")
        await asyncio.sleep(100)
    assert world.starts() == [("12:01", "12:00"), ("12:02", "12:02")]


async def test_it_goes_on_when_its_actors_are_killed():
    async with new_world() as world, world.runtime(job(every="1m")) as rt:
        for role in ("_schedule.job", "_schedules"):
            await asyncio.sleep(45)
            kill(rt, role)
        await asyncio.sleep(70)
        [row] = await dumped(rt, role="_schedule.job")
    assert [due for due, _ in world.starts()] == ["12:01", "12:02", "12:03"]
    assert (row["status"], row["stuck"], row["next_at"]) == ("idle", False, NOON + 240)


@pytest.mark.parametrize(("missed", "fired"), [("latest", ["12:02"]), ("all", ["12:01", "12:02"])])
async def test_a_firing_that_is_refused_shows_as_stuck_and_starts_once_there_is_room(missed, fired):
    async with new_world() as world, world.runtime(job(every="1m", missed=missed), limits=Limits(active_runs=1)) as rt:
        await rt.submit("100", role="clerk", id="in-the-way")
        await asyncio.sleep(60)
        assert (await shown(rt))["trouble"]["kind"] == "busy"
        [row] = [each for each in await dumped(rt, stuck=True) if each["role"] == "_schedule.job"]
        assert "raise limits.active_runs" in row["waiting_on"]
        with pytest.raises(BeamtreeError, match="12:01:00Z is queued already, and waits since 1 runs are at work"):
            await fire(rt)
        await asyncio.sleep(80)
        row = await shown(rt)
    assert [due for due, _ in world.starts()[1:]] == fired
    assert (row["trouble"], bool(row["skipped"])) == (None, missed == "latest")


async def test_a_firing_during_a_drain_starts_with_the_next_runtime():
    schedule = job(every="1h", missed="skip")
    async with new_world() as world:
        async with world.runtime(schedule) as rt:
            await rt.drain()
            await asyncio.sleep(HOUR + 60)
        async with world.runtime(schedule):
            await asyncio.sleep(1)
    assert world.starts() == [("13:00", "13:01")]


class AbsentJournal(FaultyJournal):
    away = False

    def commit(self, lease, *writes):
        if self.away:
            raise BeamtreeError("storage_unavailable", "the disk is full")
        return super().commit(lease, *writes)


@pytest.mark.parametrize("missed", ["latest", "skip"])
async def test_a_firing_while_storage_is_away_is_missed_and_not_forgotten(missed):
    async with new_world() as world:
        journal = AbsentJournal(world.journal)
        async with world.runtime(job(every="1h", missed=missed), journal=journal) as rt:
            journal.away = True
            await asyncio.sleep(HOUR + 270)
            assert (await shown(rt))["trouble"]["message"] == "the disk is full"
            journal.away = False
            await asyncio.sleep(20)
            skipped = (await shown(rt))["skipped"]
    assert (world.starts(), bool(skipped)) == (([("13:00", "13:05")], False) if missed == "latest" else ([], True))


async def test_a_reload_adds_changes_and_removes_and_none_of_these_catches_up():
    async with new_world() as world, world.runtime() as rt:

        async def reload_and_wait(schedule, minutes):
            await rt.reload(world.config({"job": schedule} if schedule else {}))
            await asyncio.sleep(minutes * 60)

        await reload_and_wait(None, 15)
        await reload_and_wait(job(every="10m", missed="all"), 10)
        await reload_and_wait(job(1, every="10m", missed="all"), 9)
        await reload_and_wait(job(cron="32,37 * * * *", missed="all"), 10)
        await reload_and_wait(None, 50)
        assert await dumped(rt, role="_schedule.job") == []
        await reload_and_wait(job(cron="32,37 * * * *", missed="all"), 10)
        assert await world.fired() == ["15T12:20", "15T12:30", "15T12:37", "15T13:37"]
        assert '"task":"1"' in (await world.journal.run("job@2027-01-15T12:30:00Z")).request


@pytest.mark.parametrize(("between", "fired"), [("removed", 0), ("changed", 0), ("damaged", 0), ("temporary", 2)])
async def test_what_is_owed_after_a_start_with_another_config(between, fired):
    schedule = job(every="1h", missed="all")
    async with new_world() as world:
        async with world.runtime(schedule):
            pass
        world.jump(HOUR)
        other = {"changed": job(every="1d"), "temporary": job(every=1)}.get(between)
        async with world.runtime(other, resume=between in ("removed", "changed")):
            await asyncio.sleep(5)
        if between == "damaged":
            await world.journal.commit(None, Put("", "schedule/job", "{"))
        world.jump(HOUR)
        async with world.runtime(schedule):
            await asyncio.sleep(5)
    assert len(world.began) == fired


async def test_firing_by_hand_keeps_the_overlap_rule_and_the_timetable():
    async with new_world() as world, world.runtime(job(10, every="1m")) as rt:
        first = await fire(rt)
        assert (first["id"], first["started"]) == ("job@2027-01-15T12:00:30.001Z", True)
        with pytest.raises(UsageError, match=f"while run {first['id']} is unfinished"):
            await fire(rt)
        with pytest.raises(UsageError, match="did you mean 'job'"):
            await fire(rt, "jab")
        await asyncio.sleep(35)
    assert world.starts() == [("12:00", "12:00"), ("12:01", "12:01")]


@pytest.mark.parametrize(("overlap", "started"), [("allow", 3), ("cancel", 3), ("queue", 1)])
async def test_firings_by_hand_at_one_moment_each_get_a_run(overlap, started):
    async with new_world() as world, world.runtime(job(10, every="1d", overlap=overlap)) as rt:
        answers = await asyncio.gather(fire(rt), fire(rt), fire(rt))
        await asyncio.sleep(35)
        assert {run.id for run in await world.journal.runs()} == {each["id"] for each in answers}
    assert len({each["id"] for each in answers}) == 3
    assert sum(each["started"] for each in answers) == started


async def test_a_temporary_runtime_cannot_be_made_to_fire():
    async with new_world() as world, world.runtime(job(every=1), resume=False) as rt:
        with pytest.raises(UsageError, match="beamtree serve"):
            await fire(rt)


async def test_a_teams_runs_keep_to_their_session_and_the_last_error_is_shown():
    schedule = Schedule(every="1m", team="pair", task="Go.", session="log", timeout=5)
    options = {"teams": {"pair": {"roles": ["writer", "critic"]}}, "model": ScriptedModel(lambda _: "ok", delay=9)}
    async with new_world() as world, world.runtime(schedules={"job": schedule}, **options) as rt:
        await asyncio.sleep(100)
        assert [run.session for run in await rt.runs()] == ["log", "log"]
        last = (await shown(rt))["last"]
    assert (short(last["run"]), last["status"], last["error"]["kind"]) == ("15T12:02", "timed_out", "timed_out")


async def test_a_runtime_without_schedules_loads_none_of_their_rules(monkeypatch):
    for name in ("cronsim", "runtime.schedules._timing", "runtime.schedules._driver"):
        monkeypatch.setitem(sys.modules, name, None)  # importing it now fails
    async with new_world() as world, world.runtime() as rt:
        await rt.reload(world.config({}))
        assert await dumped(rt, role="_schedules") == []
