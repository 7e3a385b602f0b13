"""Workflows on real workers, one of which is killed."""

import asyncio
import json
import os
import signal
from functools import partial

import pytest

from runtime.control import operations as ops
from tests.cluster.rig import configure, serving
from tests.support import workflows
from tests.support.faultline import answer
from tests.support.waiting import until

pytestmark = [pytest.mark.ray, pytest.mark.timeout(180)]

AMOUNTS = range(1, 9)


@pytest.mark.parametrize(("journal", "idle"), [("sqlite", 0), ("postgres", 60)], ids=["parked", "in memory, postgres"])
async def test_workflows_step_ask_sleep_and_send_across_workers_through_kills(
    project, faultline, journal, idle, request
):
    database = request.getfixturevalue("database") if journal == "postgres" else None
    configure(
        project, faultline, database=database, more=f"{workflows.install(project)}\n[limits]\nsession_idle = {idle}"
    )
    async with serving(project) as served:
        perform = served.client.perform

        async def all_are(status):
            rows = (await served.dump(role="refund"))["actors"]
            return [row["status"] for row in rows] == [status] * len(AMOUNTS)

        await perform(ops.Submit(str(2 * len(AMOUNTS)), role="collector", id="ledger"))
        tasks = {f"r{amount}": json.dumps([str(project.folder), amount, "ledger"]) for amount in AMOUNTS}
        await asyncio.gather(*(perform(ops.Submit(task, role="refund", id=id)) for id, task in tasks.items()))
        await until(partial(all_are, "waiting"))
        workers = await served.workers()
        started = (await perform(ops.Events(types=["agent_started"])))["events"]
        assert {event["data"]["worker"] for event in started} == set(workers)

        os.kill(workers["worker-1"], signal.SIGKILL)
        await asyncio.gather(*(perform(ops.Send("yes", run=id, topic="manager", id="ok")) for id in tasks))
        await until(partial(all_are, "sleeping"))
        os.kill(workers["worker-2"], signal.SIGKILL)

        async def all_ended():  # waiting for a run might be what wakes it
            return not (await perform(ops.Runs(unfinished=True)))["runs"]

        await until(all_ended)
        outputs = [(await perform(ops.Show(id)))["output"] for id in tasks]
        assert outputs == [answer(f"Judge {amount}") for amount in AMOUNTS]
        ledger = json.loads((await perform(ops.Show("ledger")))["output"])
        assert sorted(ledger) == sorted([*AMOUNTS, *(-amount for amount in AMOUNTS)])
        assert sorted(workflows.paid(project.folder)) == list(AMOUNTS)
