"""A daemon with two workers, and a tool whose effects can be counted."""

from __future__ import annotations

import asyncio
import json
import os
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from runtime.cluster._exchange import WorkerEndpoint, exchange_batches
from runtime.control import Client
from runtime.control import operations as ops
from tests.support.cli import Process, Project
from tests.support.faultline import answer
from tests.support.ray import ENVIRONMENT, ISOLATED, is_isolated
from tests.support.waiting import PATIENCE, until

LEASE = 4
KEY = "sk-key-of-the-cluster-test"

TOOLS = '''
import asyncio, os, time
from pathlib import Path
import runtime

def note(name, run):
    with open(name, "a") as file:
        file.write(f"{{run}} {{os.getpid()}}\\n")

async def pay(context: runtime.ToolContext) -> str:
    """Not idempotent. Runs whose id starts with "held" stay in it while the file `hold` exists."""
    note("{folder}/effects", context.run)
    while context.run.startswith("held") and Path("{folder}/hold").exists():
        await asyncio.sleep(0.05)
    while context.run.startswith("blocking") and Path("{folder}/hold").exists():
        time.sleep(0.05)
    note("{folder}/returns", context.run)
    return "paid"

def pay_on_a_thread(context: runtime.ToolContext) -> str:
    return asyncio.run(pay(context))
'''


@asynccontextmanager
async def joined(head, worker):
    """Two ends of a link, in memory. Yields the batches that have set out, one for each call that Ray would make."""
    calls, endpoint = [], WorkerEndpoint(worker)

    def exchange(number, batch):
        calls.append(batch)
        return endpoint.exchange(number, batch)

    carrier = asyncio.create_task(exchange_batches(head, exchange))
    try:
        yield calls
    finally:
        carrier.cancel()
        await asyncio.wait([carrier])


@dataclass
class Served:
    project: Project
    daemon: Process
    client: Client

    async def submit(self, id, **options):
        return await self.client.perform(ops.Submit(f"task {id}", id=id, **{"role": "clerk", **options}))

    async def run(self, id, **options):
        await self.submit(id, **options)
        return await self.client.perform(ops.Wait(id))

    def start(self, ids):
        return asyncio.gather(*map(self.run, ids))

    async def dump(self, **filters):
        return await self.client.perform(ops.Dump(**filters))

    async def agents(self):
        return {row["run"]: row for row in (await self.dump(role="clerk"))["actors"] if "run" in row}

    async def workers(self):
        """The process of each that is up."""
        rows = (await self.dump(role="_worker"))["actors"]
        return {row["worker"]: row["pid"] for row in rows if row["status"] == "idle" and "pid" in row}

    async def hold_six(self, name):
        """Runs on both workers, in their tool. Returns their ids, and their results to come."""

        async def known_to_be_idle():  # placement goes by each worker's last report
            return [row.get("runs") for row in (await self.dump(role="_worker"))["actors"]] == [0, 0]

        await until(known_to_be_idle)
        self.hold()
        results = self.start(ids := [f"{name}-{n}" for n in range(6)])
        await until(lambda: {run for run, _ in self.noted()} >= set(ids))
        return ids, results

    def noted(self, name="effects"):
        """(run, process) for each call of the tool."""
        file = self.project.folder / name
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [(run, int(pid)) for run, pid in map(str.split, lines)]

    def repeated_effects(self):
        return [run for run, times in Counter(run for run, _ in self.noted()).items() if times > 1]

    def hold(self):
        self.project.write("hold", "")

    def let_go(self):
        (self.project.folder / "hold").unlink()


def all_answered(results):
    return [(each["status"], each["output"]) for each in results] == [
        ("completed", answer(f"task {each['id']}")) for each in results
    ]


def configure(project, service, *, ray=None, database=None, more="", lease=LEASE, **provider):
    service.control(tool_rounds=1)
    project.write("desk.py", TOOLS.format(folder=project.folder))
    sections = ['[roles.clerk]\ntools = ["desk:pay"]', f"[journal]\nlease = {lease}"]
    sections += [f"url = {json.dumps(database)}"] if database else []
    sections += [f'[cluster]\naddress = "{ray.address}"'] if ray else []
    project.configure(service, "\n".join([*sections, more]), api_key_env="CLUSTER_KEY", **provider)


def environment():
    assert is_isolated(), f"Ray probes outside addresses; run this under {ISOLATED}"
    # Ray gives workers uvloop if it is installed. Those of a private Ray do without here, so that both are tested.
    return os.environ | ENVIRONMENT | {"CLUSTER_KEY": KEY, "RAY_USE_UVLOOP": "0"}


@asynccontextmanager
async def serving(project) -> AsyncIterator[Served]:
    with project.daemon("serve", "--workers", 2, env=environment()) as daemon:
        try:
            async with Client(project.state_dir) as client:
                yield Served(project, daemon, client)
        finally:
            (project.folder / "hold").unlink(missing_ok=True)
            daemon.popen.terminate()
            try:
                daemon.popen.wait(PATIENCE)
            finally:
                print(daemon.err[-6000:])
