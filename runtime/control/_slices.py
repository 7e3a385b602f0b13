"""Long jobs are done in slices, so that they never hold up the agents for long."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

T = TypeVar("T")

SLICE = 250  # rows: a few milliseconds of work


async def pause_between_slices() -> None:
    """Really sleep: a thread that only yields takes the GIL back at every system call that the main loop makes."""
    await asyncio.sleep(0.001)


async def in_slices(items: Iterable[T]) -> AsyncIterator[T]:
    """The items, with a pause after each slice. A list may grow meanwhile."""
    for count, item in enumerate(items, start=1):
        yield item
        if count % SLICE == 0:
            await pause_between_slices()
