"""Offers a real daemon ten times the work that it can carry.

    python -m benchmarks.overload [--short]

What it can carry is measured first: the runs a second that it completes, through a provider that takes a few calls at
a time, with `active_runs` always in hand. The flood then comes on a fixed schedule, whatever the daemon answers.
"""

import argparse
import asyncio
import sys
import time
from collections import Counter
from statistics import median, quantiles

from benchmarks.goals import Goals
from runtime import BeamtreeError
from runtime.control import operations as ops
from tests.durability.rig import complete, footprint, temporary_desk
from tests.support.faultline import answer

ACTIVE_RUNS = 100
TICK = 0.02
PATIENCE = 120
CONFIG = f"[limits]\nactive_runs = {ACTIVE_RUNS}\n[journal]\nmax_size = '2MB'"


async def capacity(client, seconds):
    async def keep_one_in_hand():
        runs = 0
        while time.monotonic() < started + seconds:
            await complete(client, "Work.", role="filer")
            runs += 1
        return runs

    await complete(client, "Warm up.", role="filer")
    started = time.monotonic()
    runs = await asyncio.gather(*(keep_one_in_hand() for _ in range(ACTIVE_RUNS)))
    return sum(runs) / (time.monotonic() - started)


class Flood:
    def __init__(self, client):
        self.client = client
        self.offered = 0
        self.ends = Counter()
        self.refusal_seconds = []

    async def pour(self, per_second, seconds, daemon):
        """Returns the daemon's memory, tick by tick."""
        memory, started = [], time.monotonic()
        async with asyncio.timeout(seconds + PATIENCE), asyncio.TaskGroup() as group:
            while (elapsed := time.monotonic() - started) < seconds:
                while self.offered < elapsed * per_second:
                    self.offered += 1
                    group.create_task(self.offer(f"run-{self.offered}"))
                memory.append(footprint(daemon)["memory_mb"])
                await asyncio.sleep(TICK)
        return memory

    async def offer(self, id):
        started = time.monotonic()
        try:
            await self.client.perform(ops.Submit(id, role="filer", id=id))
        except BeamtreeError as error:
            self.ends["refused" if error.kind == "busy" else "wrong"] += 1
            self.refusal_seconds.append(time.monotonic() - started)
        else:
            result = await self.client.perform(ops.Wait(id))
            self.ends["completed" if result["output"] == answer(id) else "wrong"] += 1


async def measure(desk, seconds, goals):
    async with desk.serving() as (daemon, client):
        carried = await capacity(client, seconds / 4)
        flood, started = Flood(client), time.monotonic()
        memory = await flood.pour(10 * carried, seconds, daemon)
        done = flood.ends["completed"] / (time.monotonic() - started)
    quarter = len(memory) // 4
    second, last = median(memory[quarter : 2 * quarter]), median(memory[-quarter:])
    goals.note("overload.runs_per_second", carried=carried, offered=flood.offered / seconds, completed=done)
    goals.note("overload.runs", **flood.ends)
    goals.note("overload.memory_mb", second_quarter=second, last_quarter=last, peak=max(memory))
    goals.note("overload.refusal_ms", median=1000 * median(flood.refusal_seconds))
    goals.at_most("overload.refusal_ms.p99", 1000 * quantiles(flood.refusal_seconds, n=100)[-1], 100)
    goals.at_most("overload.memory_growth", last / second, 1.05)
    goals.at_most("overload.runs_neither_completed_nor_refused", flood.ends["wrong"], 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--short", dest="seconds", action="store_const", const=12, help="12 seconds")
    parser.add_argument("--concurrency", type=int, default=20, help="calls that the provider takes at a time")
    options, goals = parser.parse_args(), Goals()
    with temporary_desk(CONFIG, {"max_concurrent": options.concurrency}, tool_rounds=1, latency=0.2) as desk:
        asyncio.run(measure(desk, options.seconds, goals))
    return goals.finish()


if __name__ == "__main__":
    sys.exit(main())
