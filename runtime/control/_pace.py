"""Long jobs are done in slices, so that they never hold up the agents for long."""

import asyncio

SLICE = 250  # rows: a few milliseconds of work


async def give_way() -> None:
    """Really sleep: a thread that only yields takes the GIL back at every system call that the main loop makes."""
    await asyncio.sleep(0.001)
