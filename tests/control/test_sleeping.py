"""What has left memory, by parking or by a restart, is in view and wakes when it should."""

import asyncio
import re

import pytest

from runtime import Limits
from runtime.control import operations as ops
from runtime.testing import hang
from tests.control.harness import respond, serving
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("deployment")

# A lease this long means that nothing is found by looking again a little later.
AT_ONCE = {"limits": Limits(session_idle=0), "lease": 3000}


async def park(live, **options):
    await live.perform(ops.Submit("work", role="mailer", session="s", id="r", **options))
    await live.actor("s/mailer/0", parked=True)


async def test_dump_shows_a_standing_suppression_after_a_restart(tmp_path):
    async with serving(tmp_path) as live:
        await live.perform(ops.Suppress("s", "writer", "a freeze"))
        await live.perform(ops.Suppress("released", "writer"))
        await live.perform(ops.Release("released", "writer"))
    async with serving(tmp_path, **AT_ONCE) as live:

        async def only_that_session_is_awake():
            rows = (await live.perform(ops.Dump(role="_state")))["actors"]
            return [(row["session"], "a freeze" in str(row)) for row in rows] == [("s", True)]

        await until(only_that_session_is_awake)


async def test_dump_and_the_metrics_count_a_run_as_it_is_parked_and_woken(tmp_path):
    def counted(runs):
        async def look():
            tree, metrics = await live.perform(ops.Dump()), await live.perform(ops.Metrics())
            in_metrics = sum(map(float, re.findall(r"^beamtree_runs_parked\S* (.*)", metrics["text"], re.M)))
            return tree["parked_runs"] == in_metrics == runs

        return until(look)

    async with serving(tmp_path, **AT_ONCE) as live:
        await park(live)
        await counted(1)
        await live.perform(ops.Cancel("r"))
        await counted(0)


async def test_a_deadline_wakes_a_parked_run_that_nobody_waits_for(tmp_path):
    async def timed_out():
        return (await live.perform(ops.Show("r")))["status"] == "timed_out"

    async with serving(tmp_path, **AT_ONCE) as live:
        await live.perform(ops.Submit("work", role="mailer", session="s", id="r", timeout=1))
        await until(timed_out)


@pytest.mark.parametrize("topic", [{}, {"session": "s"}, {"run": "r"}], ids=["all", "session", "run"])
async def test_a_follower_hears_of_an_approval_that_was_parked_before_a_restart(tmp_path, topic):
    async with serving(tmp_path, **AT_ONCE) as live:
        await park(live)
    wanted = ops.Events(**topic, types=["approval_requested", "run_finished"])
    async with serving(tmp_path, **AT_ONCE) as live, live.client.follow(wanted) as feed:
        assert (await anext(feed))["data"]["name"] == "send_mail"
        await live.perform(ops.Approve("r"))
        assert (await anext(feed))["type"] == "run_finished"


@pytest.mark.parametrize(
    ("operations", "status"),
    [
        ([ops.Approve("r")], "completed"),
        ([ops.Cancel("r")], "cancelled"),
        ([ops.Suppress("s", "mailer")], "suppressed"),
        ([ops.Steer("r", "hello"), ops.Send("hello", "s"), ops.Deny("r")], "completed"),
        ([ops.Kill("s/mailer/0"), ops.Restart("s/mailer/0"), ops.Approve("r")], "completed"),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0].name,
)
async def test_a_run_that_was_parked_before_a_restart_can_be_looked_at_and_acted_on(tmp_path, operations, status):
    async with serving(tmp_path, **AT_ONCE) as live:
        await park(live)
    async with serving(tmp_path, **AT_ONCE) as live:
        waiting = asyncio.create_task(live.perform(ops.Wait("r")))
        assert "approval of send_mail" in (await live.perform(ops.Why("s/mailer/0")))["cause"]
        assert (await live.perform(ops.Inspect("s/mailer/0")))["actor"]["parked"]
        for operation in operations:
            await live.actor("s/mailer/0", parked=True)
            await live.perform(operation)
        assert (await waiting)["status"] == status


async def test_an_unfinished_run_resumes_unasked_after_a_restart(tmp_path):
    async def answered():
        return (await live.perform(ops.Show("r")))["output"] == "answer to hello"

    async with serving(tmp_path, script=[hang(after="So ")]) as live:
        await live.perform(ops.Submit("hello", role="writer", session="s", id="r"))
        await live.actor("s/writer/0", status="streaming")
    async with serving(tmp_path, script=respond, **AT_ONCE) as live:
        await until(answered)
