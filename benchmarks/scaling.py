"""How the cost grows with sessions, steps, subtasks and a team's size.

    python -m benchmarks.scaling [--short] [sessions] [steps] [subtasks] [team]

Steps use a model in the same process, so that no request is serialised. The others call faultline.
"""

import argparse
import asyncio
import random
import sqlite3
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

from benchmarks.goals import Goals
from runtime import ProviderSettings, Role, Runtime
from runtime.control import operations as ops
from runtime.model import Message, Reply, ToolCall, Usage
from runtime.testing import ScriptedModel, tool_call
from tests.durability.rig import census, complete, cpu_seconds, temporary_desk
from tests.support.faultline import answer

IN_FLIGHT = 100
WAVES = 4
LINEAR = 1.25  # the most that the cost of one may grow, when there are ten times as many


async def sessions(goals, scale):
    """Each wave talks to new sessions, and is measured once they have all hibernated."""
    count = 10_000 // scale
    with temporary_desk("[limits]\nsession_idle = 1") as desk:
        async with desk.serving() as (daemon, client):
            waves = []
            for wave in range(WAVES):
                await greet(client, iter(range(wave * count // WAVES, (wave + 1) * count // WAVES)))
                while any(each["session"] != "_runtime" for each in (await client.perform(ops.Dump()))["actors"]):
                    await asyncio.sleep(0.5)
                waves.append(await census(daemon, client))
                goals.note(f"sessions.idle_{(wave + 1) * count // WAVES}", **waves[-1])
            desk.service.control(record=1)
            intact = [await wakes_intact(desk, client, n) for n in random.Random(0).sample(range(count), count // 50)]
    goals.at_most("sessions.memory_growth_in_second_half", waves[-1]["memory_mb"] / waves[1]["memory_mb"], 1.05)
    goals.at_most("sessions.tasks_added", waves[-1]["tasks"] - waves[0]["tasks"], 0)
    goals.at_most("sessions.descriptors_added", waves[-1]["descriptors"] - waves[0]["descriptors"], IN_FLIGHT)
    goals.at_most("sessions.woken_wrong", intact.count(False), 0)


async def greet(client, numbers):
    async def in_turn():
        for number in numbers:
            await complete(client, f"I am {number}.", role="plain", session=f"user-{number}")

    await asyncio.gather(*(in_turn() for _ in range(IN_FLIGHT)))


async def wakes_intact(desk, client, number):
    await complete(client, "Who am I?", role="plain", session=f"user-{number}")
    said = [message["content"] for message in desk.service.requests()[-1]["body"]["messages"]]
    return said == ["plain", f"I am {number}.", answer(f"I am {number}."), "Who am I?"]


async def lookup(page: int) -> str:
    return f"Page {page}. " * 100


class Reader:
    """A model that reads as many pages as its task says. It does not look at the rest of the request."""

    async def send(self, model, request, listener):
        steps, step = int(request.messages[0].text), len(request.messages) // 2 + 1
        calls = (ToolCall(id=f"call_{step}", name="lookup", arguments=f'{{"page":{1000 + step}}}'),) * (step < steps)
        message = Message(role="assistant", text="" if calls else "Read.", tool_calls=calls)
        return Reply(message=message, stop="tool_calls" if calls else "end", usage=Usage(), model=model)


async def steps(goals, scale):
    """The same number of steps in all, in short conversations and in long ones. The best of three of each."""
    costs = {20: [], 200: []}
    for _ in range(3):
        for length, found in costs.items():
            found.append(await cost_per_step(length, max(2000 // scale, 200)))
    (short_cpu, short_bytes), (long_cpu, long_bytes) = (min(found) for found in costs.values())
    goals.note("steps.cpu_ms_per_step", at_20=1000 * short_cpu, at_200=1000 * long_cpu)
    goals.note("steps.journal_bytes_per_step", at_20=short_bytes, at_200=long_bytes)
    goals.at_most("steps.cpu_per_step_growth", long_cpu / short_cpu, LINEAR)
    goals.at_most("steps.journal_per_step_growth", long_bytes / short_bytes, LINEAR)


async def cost_per_step(length, total):
    with tempfile.TemporaryDirectory() as folder:
        async with Runtime(state_dir=folder, model=Reader(), roles={"reader": Role(tools=[lookup])}) as rt:
            await rt.ask("reader", "2")
            cpu, size = time.process_time(), used_bytes(folder)
            for number in range(total // length):
                assert await rt.ask("reader", str(length), session=f"reader-{number}") == "Read."
            return (time.process_time() - cpu) / total, (used_bytes(folder) - size) / total


def used_bytes(folder):
    with closing(sqlite3.connect(Path(folder, "journal.sqlite3"))) as journal:
        sql = "SELECT (page_count - freelist_count) * page_size"
        return journal.execute(f"{sql} FROM pragma_page_count, pragma_freelist_count, pragma_page_size").fetchone()[0]


async def subtasks(goals, scale):
    """From the lead's delegation to its results. The lead's own calls take no time, so they hide nothing."""
    with temporary_desk(latency=0.5, chunk_delay=0.01) as desk:
        providers = {"main": ProviderSettings(**desk.service.provider())}
        roles = {"lead": Role(can_delegate=True), "helper": Role(model="main/m")}
        model = ScriptedModel(delegate)
        async with Runtime(state_dir=desk.state_dir, model=model, providers=providers, roles=roles) as rt:
            seconds = {1: [], 5: []}
            for count in (1, 5) * 3:
                started = time.monotonic()
                output = await rt.ask("lead", str(count))
                seconds[count].append(time.monotonic() - started)
                assert all(answer(f"Part {n}.") in output for n in range(count))
    one, five = map(median, seconds.values())
    goals.note("subtasks.seconds", one=one, five=five)
    goals.at_most("subtasks.five_over_one", five / one, 1.3)


def delegate(request):
    if (last := request.messages[-1]).role == "tool":
        return last.text
    parts = [{"description": f"Part {n}.", "subagent_type": "helper"} for n in range(int(last.text))]
    return tool_call("parallel_tasks", tasks=parts)


async def team(goals, scale):
    """The same number of members in all, in small teams and in one large one. The best of three of each."""
    large = max(1000 // scale, 200)
    sizes = {large // 10: [], large: []}
    teams = "".join(f"[teams.of_{size}]\nroles = {['plain'] * size}\npolicy = 'all'\n" for size in sizes)
    with temporary_desk(teams) as desk:
        async with desk.serving() as (daemon, client):
            await complete(client, "Warm up.", team=f"of_{large}")
            for _ in range(3):
                for size, found in sizes.items():
                    cpu, started = cpu_seconds(daemon), time.monotonic()
                    for _ in range(large // size):
                        assert len((await complete(client, "Vote.", team=f"of_{size}"))["members"]) == size
                    found.append({"cpu": cpu_seconds(daemon) - cpu, "wall": time.monotonic() - started})
    for clock in ("cpu", "wall"):
        each = {f"of_{size}": 1000 * min(one[clock] for one in found) / large for size, found in sizes.items()}
        goals.note(f"team.{clock}_ms_per_member", **each)
        goals.at_most(f"team.{clock}_per_member_growth", each[f"of_{large}"] / each[f"of_{large // 10}"], LINEAR)


PARTS = {part.__name__: part for part in (sessions, steps, subtasks, team)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--short", dest="scale", action="store_const", const=5, default=1, help="a fifth of the size")
    options, goals = parser.parse_args(), Goals()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"no part is called {min(unknown)}; choose from {', '.join(PARTS)}")
    for name in options.parts:
        asyncio.run(PARTS[name](goals, options.scale))
    return goals.finish()


if __name__ == "__main__":
    sys.exit(main())
