"""What each contender is given: workflows whose steps add one, each on disk before the next begins."""

import asyncio
import json
import time

STEPS = 11
AT_ONCE = {"alone": (1, 30), "crowd": (500, 1)}  # with how many times that is done


async def measure(workflow):
    """Print the CPU, in ms and of all threads, for a whole workflow and for each step after the first.

    `await workflow(steps)` runs one to its end, and gives its count.
    """

    async def cost(steps, at_once, times):
        began = time.process_time()
        for _ in range(times):
            counts = await asyncio.gather(*(workflow(steps) for _ in range(at_once)))
            assert counts == [steps] * at_once
        return 1000 * (time.process_time() - began) / (at_once * times)

    for steps in (1, STEPS):
        await cost(steps, 5, 1)
    figures = {}
    for name, shape in AT_ONCE.items():
        short, long = await cost(1, *shape), await cost(STEPS, *shape)
        figures |= {f"{name}_step_ms": (long - short) / (STEPS - 1), f"{name}_workflow_ms": long}
    print(json.dumps(figures))


def check_durability(pragma):
    """A peer's SQLite must sync its write-ahead log at every commit, as beamtree's always does."""
    assert (found := (pragma("journal_mode"), pragma("synchronous"))) == ("wal", 2), found
