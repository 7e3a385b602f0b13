"""The job that every contender runs: many subagents, each one tool round and a streamed answer.

A contender is a process. It warms up, says so on stdout, waits for a line on stdin, runs the job, and prints JSON.
"""

import argparse
import asyncio
import json
import os
import random
import re
import sys
import time
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

from tests.support.faultline import answer

parser = argparse.ArgumentParser()
parser.add_argument("url")
parser.add_argument("subagents", type=int)
parser.add_argument("--glue", action="store_true", help="add hand-tuned limits and retries, for the storm")
parser.add_argument("--stream-idle", type=float)
parser.add_argument("--ramp", type=float, default=0.0, help="spread the starts over this many seconds")
parser.add_argument("--repeat", type=int, default=1, help="answers that each subagent streams, one after another")
parser.add_argument("--rest", type=float, help="run one subagent at a time, with this many seconds after each")
OPTIONS = parser.parse_args()
URL = OPTIONS.url
MODEL = "gpt-4o-2024-08-06"  # some libraries refuse a name that they do not know
LOOKUP = {
    "type": "function",
    "function": {
        "name": "lookup",
        "description": "Look up a key.",
        "parameters": {"type": "object", "properties": {"key": {"type": "string"}}, "required": ["key"]},
    },
}
counts = Counter()
_slots = asyncio.Semaphore(8)


async def lookup(key: str) -> str:
    """Look up a key."""
    counts["tool_calls"] += 1
    return f"value of {key}"


async def _with_glue(subagent, prompt):
    """Tuned by someone who knows the storm's limit of 50 requests a second."""
    for attempt in range(6):
        try:
            async with _slots, asyncio.timeout(5):
                return await subagent(prompt)
        except Exception:
            await asyncio.sleep(random.uniform(0, 0.5 * 2**attempt))
    return None


async def scored(subagent, prompt):
    if OPTIONS.ramp:
        await asyncio.sleep(OPTIONS.ramp * random.random())
    for _ in range(OPTIONS.repeat):
        text = await (_with_glue(subagent, prompt) if OPTIONS.glue else subagent(prompt))
        counts["right"] += text == answer(prompt)
    return text


async def _watch_lag(lags):
    while True:
        began = time.perf_counter()
        await asyncio.sleep(0.01)
        lags.append(time.perf_counter() - began - 0.01)


async def _one_at_a_time(subagent, prompts):
    for prompt in prompts:
        await scored(subagent, prompt)
        await asyncio.sleep(OPTIONS.rest)


def main(subagent, fan_out=None, around=None):
    """`fan_out` replaces asyncio.gather, and `around` is entered for the whole of the process."""

    async def gather(prompts):
        await asyncio.gather(*(scored(subagent, prompt) for prompt in prompts))

    async def measure():
        async with around or nullcontext():
            await (fan_out or gather)(["warm-up"])  # lazy imports are not charged to the job
            first_answer = time.process_time()
            assert counts["right"], "the first answer was wrong"
            print(flush=True)
            await asyncio.to_thread(sys.stdin.readline)
            counts.clear()
            lags = [0.0]
            prompts = [f"task {n}" for n in range(OPTIONS.subagents)]
            wall, cpu = time.perf_counter(), time.process_time()
            if OPTIONS.rest is None:
                watching = asyncio.create_task(_watch_lag(lags))
                await (fan_out or gather)(prompts)
                watching.cancel()
            else:  # watching the lag would cost more than the job
                await _one_at_a_time(subagent, prompts)
            figures = {
                "first_answer_cpu_ms": first_answer * 1000,
                "wall_s": time.perf_counter() - wall,
                "cpu_ms_each": (time.process_time() - cpu) * 1000 / OPTIONS.subagents,
                "peak_mb": int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024,
                "lag_ms": sorted(lags)[len(lags) * 99 // 100] * 1000,
            }
            print(json.dumps(figures | counts), flush=True)
            os._exit(0)  # some libraries take long to close

    asyncio.run(measure())
