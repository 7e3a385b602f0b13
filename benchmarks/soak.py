"""Twenty minutes of mixed work for a real daemon, while its provider fails and its actors are killed.

    python -m benchmarks.soak [--short]

A plateau is the median of the last quarter of the samples over that of the second quarter.
"""

import argparse
import asyncio
import itertools
import json
import random
import re
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from statistics import median

from benchmarks.goals import Goals
from runtime import BeamtreeError
from runtime.control import operations as ops
from tests.durability.rig import census, complete, cpu_seconds, temporary_desk
from tests.support import faultline

MAX_SIZE = 2_000_000
PATIENCE = 120
SESSION_IDLE = 2
SAMPLES = 240
SETTLES_IN = 600  # seconds; in a shorter run the journal and the caches are still filling
MCP_SERVER = Path(faultline.__file__).parents[1] / "mcp_server.py"
FAULTS = {"p500": 0.02, "p529": 0.01, "p_reset": 0.02, "p_error": 0.02, "p_truncate": 0.02, "p_stall": 0.01}
OUR_DOING = re.compile(
    r'"reason": "(killed|shutdown \(over \d+ restarts [^"]*, killed\))"'
)  # a kill, or its escalation
PLATEAUS = {
    "memory_mb": 1.05, "python_blocks": 1.05, "tasks": 1.25, "threads": 1.25, "descriptors": 1.25, "journal_mb": 1.1,
}  # fmt: skip
CONFIG = f"""
[roles.adder]
tools = ["sums.add"]
[mcp.sums]
command = {json.dumps([sys.executable, str(MCP_SERVER)])}
[teams.race]
roles = ["courier", "filer", "lead"]
policy = "first"
[limits]
session_idle = {SESSION_IDLE}
turns_per_session = 20
[journal]
max_size = {MAX_SIZE}
"""
VICTIMS = {
    "agent": (12, lambda actor: "run" in actor),
    "session": (10, lambda actor: actor["role"] in ("_session", "_state", "_agents", "_coordinator")),
    "dispatcher": (3, lambda actor: actor["role"].startswith("_dispatcher")),
    "journal": (3, lambda actor: actor["role"] == "_journal"),
    "tool_worker": (1, lambda actor: actor["role"] in ("_tool_thread", "_tool_process")),
    "all_sessions": (0.5, lambda actor: actor["role"] in ("_sessions", "_resumer")),
    "mcp": (0.3, lambda actor: actor["role"].startswith("_mcp.")),
}


class Soak:
    def __init__(self, client, seed):
        self.client = client
        self.random = random.Random(seed)
        self.ends = Counter()
        self.kills = Counter()
        self.wrong = 0

    async def offer(self, per_second, runs):
        for number in itertools.count():
            runs.create_task(self.execute_run(number))
            await asyncio.sleep(self.random.expovariate(per_second))

    def choose(self, number):
        """What to submit, and what its user does next."""
        return self.random.choice(
            [
                ({"role": "sender"}, None),
                ({"role": "adder"}, None),
                ({"role": self.random.choice(["cruncher", "exporter"])}, None),
                ({"role": "lead"}, None),
                ({"team": "desk"}, None),
                ({"team": "race"}, None),
                ({"role": "sender", "session": f"chat-{number // 100}-{number % 5}"}, None),
                ({"role": "plain", "session": "for-ever"}, None),
                ({"role": "cashier"}, self.decide),
                ({"role": "sender"}, self.steer),
                (self.random.choice([{"role": "lead"}, {"team": "desk"}]), self.cancel),
            ]
        )

    async def execute_run(self, number):
        id, task = f"run-{number}", f"Task {number}."
        options, act = self.choose(number)
        try:
            async with asyncio.timeout(PATIENCE):
                await self.client.perform(ops.Submit(task, id=id, **options))
                waiting = asyncio.create_task(self.client.perform(ops.Wait(id)))
                expected = await act(id, task) if act else {task}
                result = await waiting
        except (TimeoutError, BeamtreeError) as error:
            self.ends["unfinished"] += 1
            print(f"{id} {options} {act and act.__name__}: {error!r}", file=sys.stderr)
            return
        self.ends[result["status"]] += 1
        if result["status"] == "completed":
            right = "team" in options or result["output"] in map(faultline.answer, expected)
        else:
            right = result["status"] == "cancelled" and act == self.cancel
        if not right:
            self.wrong += 1
            print(f"{id} {options} {act and act.__name__}: {result}", file=sys.stderr)

    async def decide(self, id, task):
        while (await self.client.perform(ops.Wait(id, timeout=0.5)))["status"] == "running":
            pass
        await self.client.perform(self.random.choice([ops.Approve, ops.Deny])(id))
        return {task}

    async def steer(self, id, task):
        await asyncio.sleep(self.random.uniform(0, 0.4))
        try:
            await self.client.perform(ops.Steer(id, text := f"More on {id}."))
        except BeamtreeError as error:
            if error.kind != "not_working":
                raise
            return {task}
        return {text}

    async def cancel(self, id, task):
        await asyncio.sleep(self.random.uniform(0, 1))
        await self.client.perform(ops.Cancel(id))
        return {task}

    async def kill(self, per_second):
        while True:
            await asyncio.sleep(self.random.expovariate(per_second))
            [kind] = self.random.choices(list(VICTIMS), [weight for weight, _ in VICTIMS.values()])
            actors = (await self.client.perform(ops.Dump()))["actors"]
            if victims := list(filter(VICTIMS[kind][1], actors)):
                with suppress(BeamtreeError):  # it ended first
                    await self.client.perform(ops.Kill(self.random.choice(victims)["key"]))
                    self.kills[kind] += 1


async def soak(desk, options, goals):
    async with desk.serving() as (daemon, client):
        await asyncio.gather(*(complete(client, "Warm up.", role=role) for role in ("adder", "cruncher")))
        soak, samples, started = Soak(client, options.seed), [], time.monotonic()
        async with asyncio.TaskGroup() as group:
            drivers = [group.create_task(soak.offer(options.rate, group)), group.create_task(soak.kill(options.kills))]
            while time.monotonic() - started < options.seconds:
                await asyncio.sleep(options.seconds / SAMPLES)
                samples.append(await census(daemon, client) | {"journal_mb": desk.journal_bytes() / 1e6})
            for driver in drivers:
                driver.cancel()
        await asyncio.sleep(SESSION_IDLE + 1)
        left = [actor for actor in (await client.perform(ops.Dump()))["actors"] if actor["session"] != "_runtime"]
        goals.note("soak.at_rest", **await census(daemon, client), cores=cpu_seconds(daemon) / options.seconds)
        log = daemon.err
    if options.log:
        options.log.write_text(log)
    errors = [line for line in log.splitlines() if '"level": "error"' in line and not OUR_DOING.search(line)]
    stats = desk.service.stats()
    goals.note("soak.runs", **soak.ends)
    goals.note("soak.kills", **soak.kills)
    goals.note("soak.provider", requests=stats["requests"], **stats["faults"])
    goals.at_most("soak.runs_without_a_final_state", soak.ends["unfinished"], 0)
    goals.at_most("soak.wrong_results", soak.wrong, 0)
    goals.at_most("soak.effects_repeated", sum(n > 1 for (_, role), n in desk.effects().items() if role != "filer"), 0)
    goals.at_most("soak.invalid_conversations", stats["invalid"], 0)
    goals.at_most("soak.errors_logged_besides_the_kills", len(errors), 0)
    goals.at_most("soak.actors_left", len(left), 0)
    goals.at_most("soak.streams_left_open", stats["open_streams"], 0)
    judge_plateaus(samples, goals, settled=options.seconds >= SETTLES_IN)


def judge_plateaus(samples, goals, *, settled):
    size = len(samples) // 4
    for name, limit in PLATEAUS.items():
        quarters = [median(sample[name] for sample in samples[n * size : (n + 1) * size]) for n in range(4)]
        goals.note(f"soak.{name}", **{f"quarter_{n}": value for n, value in enumerate(quarters, 1)})
        if settled:
            goals.at_most(f"soak.{name}.plateau", quarters[3] / quarters[1], limit)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=1200)
    parser.add_argument("--short", dest="seconds", action="store_const", const=60, help="one minute; no plateaus")
    parser.add_argument("--rate", type=float, default=5, help="runs a second")
    parser.add_argument("--kills", type=float, default=2, help="kills a second")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log", type=Path, help="keep the daemon's log in this file")
    options, goals = parser.parse_args(), Goals()
    service = {"seed": options.seed, "tool_rounds": 1, "latency": 0.2, **FAULTS}
    with temporary_desk(CONFIG, {"stream_idle": 2}, **service) as desk:
        asyncio.run(soak(desk, options, goals))
    return goals.finish()


if __name__ == "__main__":
    sys.exit(main())
