"""The wall time of a turn through a replica that does not own its session, against one through the owner.

Two processes share a PostgreSQL. They take turns in the same session, so both see the same history and the same noise.
"""

import argparse
import asyncio
import os
import statistics
import sys
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path

from benchmarks.goals import Goals
from benchmarks.replicas.pipes import Process, serve
from runtime import ProviderSettings, Role, Runtime
from runtime.testing import ScriptedModel
from tests.support.faultline import Faultline
from tests.support.postgres import postgres_server

MODELS = {"in_process": "scripted", "over_http": "fake/model"}
PAIRS = 10  # of turns in a session
_REST = 0.02  # before each turn, so that it does not queue behind what the last one left to do


class Turns:
    def __init__(self, rt):
        self._rt = rt

    async def turn(self, session, model):
        began = time.perf_counter()
        run = await self._rt.submit("Hello.", role="desk", session=session, model=model, on_busy="queue")
        result = await run.result()
        return time.perf_counter() - began, result.output


class Signature:
    """Makes each answer the name of the process that ran the turn."""

    async def model(self, ctx, request, next):
        await next(request)
        return os.environ["REPLICA"]


async def replica(base_url):
    options = {"providers": {"fake": ProviderSettings(base_url=base_url)}, "middleware": [Signature()]}
    async with Runtime("beamtree.toml", model=ScriptedModel(lambda _: "Hi."), roles={"desk": Role()}, **options) as rt:
        await serve(Turns(rt))


async def session_times(session, model, owner, other):
    """The seconds of its turns through each, and how many of them ran anywhere but on the owner."""
    times, strays = {owner: [], other: []}, 0
    for process in [owner, *[owner, other, other, owner] * (PAIRS // 2)]:
        await asyncio.sleep(_REST)
        if "value" not in (outcome := await process.ask("turn", session=session, model=model) or {}):
            raise RuntimeError(f"a turn through {process.name} failed: {outcome or 'the process ended'}")
        seconds, ran_on = outcome["value"]
        times[process].append(seconds)
        strays += ran_on != owner.name
    return times[owner][1:], times[other], strays  # the first turn opens the session


async def compare(goals, name, processes, sessions):
    own, other, strays = [], [], 0
    for number in range(-2, sessions):  # each process warms up as an owner
        found = await session_times(f"{name}{number}", MODELS[name], *processes[:: 1 if number % 2 else -1])
        if number >= 0:
            own, other, strays = own + found[0], other + found[1], strays + found[2]
    for through, times in (("owner", own), ("other", other)):
        slow = statistics.quantiles(times, n=20)[-1]
        goals.note(f"latency.{name}.{through}", median_ms=statistics.median(times) * 1000, p95_ms=slow * 1000)
    goals.at_most(f"latency.{name}.turns_that_left_the_owner", strays, 0)
    goals.at_most(f"latency.{name}.ratio", statistics.median(other) / statistics.median(own), 2)


async def measure(sessions):
    async with AsyncExitStack() as stack:
        folder, goals, processes = Path(stack.enter_context(tempfile.TemporaryDirectory())), Goals(), []
        database, service = stack.enter_context(postgres_server()), stack.enter_context(Faultline(chunks=1))
        (folder / "beamtree.toml").write_text('[journal]\nurl_env = "JOURNAL_URL"')
        for name in "ab":
            command = __spec__.name, "--serve", service.openai_url
            processes.append(await Process.start(name, *command, folder=folder, url=database.url()))
            stack.push_async_callback(processes[-1].kill)
        for name in MODELS:
            await compare(goals, name, processes, sessions)
        return goals.finish()


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.replicas.latency", description=__doc__)
    parser.add_argument("--sessions", type=int, default=20, help=f"each has {PAIRS} turns through each process")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    return asyncio.run(replica(options.serve) if options.serve else measure(options.sessions))


if __name__ == "__main__":
    sys.exit(main())
