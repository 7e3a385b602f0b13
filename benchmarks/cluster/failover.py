"""`--failover`: two heads on one PostgreSQL, both under load, and one of them is lost.

Each has a private Ray with one worker, and the default lease. The pause is from the signal until the other head has
finished the last run that the lost one had accepted. Nobody waits for those runs or sends them again meanwhile.
"""

from __future__ import annotations

import asyncio
import json
import os
import signal
import sys
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from runtime.control import Client
from runtime.control import operations as ops
from runtime.journal import JournalSettings
from tests.support.cli import Project
from tests.support.faultline import Faultline, answer
from tests.support.postgres import postgres_server
from tests.support.ray import end_all, family_of

FAULTS = {"killed": signal.SIGKILL, "paused": signal.SIGSTOP}
LEASE = JournalSettings().lease
GOAL = LEASE + 10
USERS = 50  # of each head
MODEL_SECONDS = 0.5
LOAD_SECONDS = 7.0
PATIENCE = 120.0

TOOL = '''
import runtime

async def pay(context: runtime.ToolContext) -> str:
    """Not idempotent."""
    with open({effects!r}, "a") as file:
        file.write(context.run + "\\n")
    return "paid"
'''


class Head:
    def __init__(self, pid: int, client: Client) -> None:
        self.pid, self.client = pid, client
        self.unfinished: set[str] = set()
        self.finished = 0

    async def keep_busy(self) -> None:
        async def user() -> None:
            while True:
                id = uuid.uuid4().hex
                await self.client.perform(ops.Submit(id, role="clerk", id=id))
                self.unfinished.add(id)
                check(await self.client.perform(ops.Wait(id)))
                self.unfinished.remove(id)
                self.finished += 1

        async with asyncio.TaskGroup() as group:
            for _ in range(USERS):
                group.create_task(user())

    async def see_finished(self, id: str) -> None:
        """By looking, since waiting for a run may be what resumes it."""
        while (result := await self.client.perform(ops.Show(id)))["status"] == "running":
            await asyncio.sleep(0.1)
        check(result)


def check(result: dict) -> None:
    assert (result["status"], result["output"]) == ("completed", answer(result["id"])), result


@asynccontextmanager
async def head_in(folder: Path, service: Faultline, database: str) -> AsyncIterator[Head]:
    folder.mkdir()
    project = Project(folder)
    project.write("desk.py", TOOL.format(effects=str(folder.with_name("effects"))))
    project.configure(service, f'[roles.clerk]\ntools = ["desk:pay"]\n[journal]\nurl = {json.dumps(database)}')
    with project.daemon("serve", "--workers", 1) as daemon:
        family = family_of(daemon.popen.pid)
        try:
            async with Client(project.state_dir) as client:
                yield Head(daemon.popen.pid, client)
        finally:
            end_all(family)


async def failover(fault: str, service: Faultline, database: str, folder: Path) -> dict:
    async with (
        head_in(folder / "lost", service, database) as lost,
        head_in(folder / "other", service, database) as other,
        asyncio.timeout(PATIENCE),
        asyncio.TaskGroup() as group,
    ):
        loads = [group.create_task(each.keep_busy()) for each in (lost, other)]
        await asyncio.sleep(LOAD_SECONDS)
        loads[0].cancel()
        os.kill(lost.pid, FAULTS[fault])
        began, before = time.monotonic(), other.finished
        for id in list(lost.unfinished):
            await other.see_finished(id)
        pause, meanwhile = time.monotonic() - began, other.finished - before
        loads[1].cancel()
        while (await other.client.perform(ops.Runs(unfinished=True)))["runs"]:  # also those whose answer was lost
            await asyncio.sleep(0.1)
    effects = Counter((folder / "effects").read_text().split())
    return {
        "fault": fault,
        "pause_s": round(pause, 1),
        "runs_taken_over": len(lost.unfinished),
        "other_runs_meanwhile": meanwhile,
        "repeated_effects": effects.total() - len(effects),
    }


def report_failovers(faults: list[str]) -> int:
    rows = []
    with postgres_server() as postgres, Faultline(tool_rounds=1, latency=MODEL_SECONDS, lifetime=3600) as service:
        for fault in faults:
            with tempfile.TemporaryDirectory() as folder:
                rows.append(row := asyncio.run(failover(fault, service, postgres.new_database(), Path(folder))))
            print(f"{fault}: {row['runs_taken_over']} runs after {row['pause_s']} s; goal {GOAL:g} s", file=sys.stderr)
    print(json.dumps({"lease_s": LEASE, "goal_s": GOAL, "cores": os.cpu_count(), "results": rows}, indent=2))
    return int(any(x["pause_s"] > GOAL or x["repeated_effects"] or not x["runs_taken_over"] for x in rows))
