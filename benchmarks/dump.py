"""What `dump` costs: the command's time from start to exit, and how long it holds up a large runtime's event loop.

    python -m benchmarks.dump [--actors 100000] [--agents 0] [--rounds 20]

Prints JSON, and exits 1 if a target is missed. The figures need a quiet machine; those by CPU time need it less.
"""

import argparse
import asyncio
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from actors import Actor
from registry import Key
from runtime import Runtime
from runtime.agents import Limits
from runtime.providers import ProviderSettings
from runtime.testing import ScriptedModel, hang
from supervisors import ChildSpec

MOST_TIMES_BARE_PYTHON = 15
LONGEST_STALL_MS = 50


class Idle(Actor):
    pass


def dump_command(state_dir: Path, *flags: str) -> list[str]:
    return [sys.executable, "-m", "runtime", "dump", "--state-dir", str(state_dir), *flags]


def timed(command: list[str]) -> tuple[float, float]:
    """Milliseconds by the clock, and of CPU."""

    def children_cpu() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    began, spent = time.perf_counter(), children_cpu()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return 1000 * (time.perf_counter() - began), 1000 * (children_cpu() - spent)


async def start_up(state_dir: Path, rounds: int) -> dict[str, dict[str, float]]:
    commands = {
        "bare_python": [sys.executable, "-c", "pass"],
        "dump": dump_command(state_dir),
        "dump_json": dump_command(state_dir, "--json"),
    }
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in commands}
    async with Runtime(state_dir=state_dir):
        for _ in range(rounds):  # in turn, so that each meets the same machine
            for name, command in commands.items():
                samples[name].append(await asyncio.to_thread(timed, command))
    medians = {
        name: [statistics.median(column) for column in zip(*rows, strict=True)] for name, rows in samples.items()
    }
    bare_wall, bare_cpu = medians["bare_python"]
    return {
        name: {"ms": wall, "cpu_ms": cpu, "times_bare": wall / bare_wall, "times_bare_cpu": cpu / bare_cpu}
        for name, (wall, cpu) in medians.items()
    }


async def longest_stall(work: Callable[[], Awaitable[object]]) -> dict[str, float]:
    """The longest gap between the turns of a task that wants the loop every millisecond, while `work` goes on."""
    longest = longest_cpu = 0.0
    began = time.perf_counter()
    working = asyncio.ensure_future(work())
    while not working.done():
        wall, cpu = time.perf_counter(), time.process_time()
        await asyncio.sleep(0.001)
        longest = max(longest, time.perf_counter() - wall)
        longest_cpu = max(longest_cpu, time.process_time() - cpu)
    await working
    return {"stall_ms": 1000 * longest, "stall_cpu_ms": 1000 * longest_cpu, "seconds": time.perf_counter() - began}


async def populate(rt: Runtime, model: ScriptedModel, actors: int, agents: int) -> None:
    for index in range(actors):
        await rt.start_child(ChildSpec(Idle, Key(f"s{index // 10}", "idle", index % 10)))
    for index in range(agents):
        await rt.submit("work", role="writer", session=f"s{index // 10}")
    while len(model.requests) < agents:
        await asyncio.sleep(0.1)


async def stalls(state_dir: Path, actors: int, agents: int) -> dict[str, dict[str, float]]:
    output = state_dir / "dump.json"

    def dump() -> None:
        with output.open("wb") as file:
            subprocess.run(dump_command(state_dir, "--json"), check=True, stdout=file)

    async def in_one_go() -> None:
        """The obvious way, for comparison: all the snapshots, then one json.dumps."""
        json.dumps([[str(each.key), each.status, each.mailbox, each.restarts] for each in rt.registry.snapshots()])

    model = ScriptedModel(lambda request: hang())
    providers = {"silent": ProviderSettings(wire=model, max_concurrent=agents + 1, stream_idle="1h")}
    limits = Limits(active_runs=agents + 1)
    async with Runtime(state_dir=state_dir, model="silent/m", providers=providers, limits=limits) as rt:
        await populate(rt, model, actors, agents)
        figures = {
            "at_rest": await longest_stall(lambda: asyncio.sleep(2)),
            "dump": await longest_stall(lambda: asyncio.to_thread(dump)),
            "in_one_go": await longest_stall(in_one_go),
        }
        await rt.drain(0)
    figures["dump"]["rows"] = len(json.loads(output.read_bytes())["actors"])
    assert figures["dump"]["rows"] > actors + agents
    return figures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--actors", type=int, default=100_000, help="idle actors in the large runtime")
    parser.add_argument("--agents", type=int, default=0, help="agents in a model call, besides")
    parser.add_argument("--rounds", type=int, default=20, help="timings of each command")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        small = asyncio.run(start_up(Path(folder, "small"), options.rounds))
        large = asyncio.run(stalls(Path(folder, "large"), options.actors, options.agents))
    met = small["dump"]["times_bare"] <= MOST_TIMES_BARE_PYTHON and large["dump"]["stall_ms"] < LONGEST_STALL_MS
    for figures in (*small.values(), *large.values()):
        figures.update({name: round(value, 1) for name, value in figures.items()})
    print(json.dumps({"start_up": small, "large_runtime": large, "targets_met": met}, indent=2))
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
