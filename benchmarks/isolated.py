"""Isolated tools: what many calls cost and leave behind, and what a tool's flood of output costs the event loop."""

import argparse
import asyncio
import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.goals import Goals
from runtime import Role, Runtime, tool
from runtime.testing import ScriptedModel, tool_call


@tool(isolate="process")
def echo(text: str):
    return text


@tool(isolate="process")
def flood(text: str):
    subprocess.run(["timeout", "3", "yes", "."])
    return text


def respond(request):
    last = request.messages[-1]
    return last.text if last.role == "tool" else tool_call(request.tools[0].name, text=last.text)


def runtime():
    return Runtime(model=ScriptedModel(respond), roles={"echo": Role(tools=[echo]), "flood": Role(tools=[flood])})


def cpu(who):
    usage = resource.getrusage(who)
    return usage.ru_utime + usage.ru_stime


def descriptors():
    return len(list(Path("/dev/fd").iterdir()))


def has_children():
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return False
    return True


async def many_calls(goals, calls, at_once):
    async def caller(rt, tasks):
        return sum([await rt.ask("echo", task) != task for task in tasks])

    held, ours, theirs = descriptors(), cpu(resource.RUSAGE_SELF), cpu(resource.RUSAGE_CHILDREN)
    async with runtime() as rt:
        tasks = iter([json.dumps(n) for n in range(calls)])
        wrong = sum(await asyncio.gather(*(caller(rt, tasks) for _ in range(at_once))))
    ours, theirs = cpu(resource.RUSAGE_SELF) - ours, cpu(resource.RUSAGE_CHILDREN) - theirs
    goals.note(f"{calls:,} calls, {at_once} at once", runtime_cpu_s=ours, workers_cpu_s=theirs)
    goals.at_most("wrong results", wrong, 0)
    goals.at_most("descriptors left", descriptors() - held, 0)
    goals.at_most("a process or zombie left", has_children(), 0)


async def output(goals):
    async with runtime() as rt:
        await rt.ask("echo", "warm")
        began, used = time.monotonic(), time.process_time()
        await rt.ask("flood", "go")
        goals.at_most(
            "share of a core that a flood takes", (time.process_time() - used) / (time.monotonic() - began), 0.15
        )


async def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.isolated", description=__doc__)
    parser.add_argument("--calls", type=int, default=2000)
    parser.add_argument("--at-once", type=int, default=200)
    options, goals = parser.parse_args(), Goals()
    await many_calls(goals, options.calls, options.at_once)
    await output(goals)
    return goals.finish()


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
