"""A scheduled workflow that sleeps, and so has left memory when the next firing comes."""

import asyncio
from datetime import UTC, datetime

import pytest

from runtime import Context, Role, Runtime, Schedule
from runtime.testing import virtual_time


@pytest.mark.parametrize(
    ("overlap", "expected"),
    [
        ("skip", ["open 13", "close 13", "open 15"]),
        ("queue", ["open 13", "close 13", "open 14"]),
        ("cancel", ["open 13", "close 13", "open 14", "close 14", "open 15"]),
    ],
)
async def test_a_sleeping_run_counts_as_unfinished_and_cleans_up_before_the_next_begins(overlap, expected):
    done = []

    async def note(what: str) -> None:
        done.append(what)

    async def shift(task: str, ctx: Context) -> None:
        hour = datetime.fromisoformat(ctx.run.partition("@")[2]).hour
        await ctx.step(note, f"open {hour}")
        try:
            await ctx.sleep("90m")
        finally:
            await ctx.step(note, f"close {hour}")

    schedules = {"shift": Schedule(cron="@hourly", role="shift", task="Go.", overlap=overlap)}
    with virtual_time(datetime(2030, 1, 1, 12, 30, tzinfo=UTC)):
        async with Runtime(roles={"shift": Role(body=shift)}, schedules=schedules) as rt:
            await asyncio.sleep(2.75 * 3600)
            assert rt.registry.select(role="shift") == {}
            assert done == expected
