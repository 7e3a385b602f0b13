"""Keeps an account's runs within its `time_per_day`, however many go side by side.

Nobody knows how long a run will take. So it holds the time that it has used and a little more, in a counter beside the
account's `seconds`, and holds more before it goes on. It adds before it reads, so of two that race, one sees both.
"""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from runtime.calls import SECONDS_HELD
from runtime.coordination import CoordinatorContext
from runtime.journal import Add, spending_prefix
from runtime.sessions._run import TaskRun

_HELD = "time_held"  # the run's note of its counter, and its amount there
_FIRST_SECONDS, _LEAST_SECONDS = 1.0, 0.01
_AHEAD = 1 / 4  # of the time used


@asynccontextmanager
async def holding_time(context: CoordinatorContext, run: TaskRun, most: float, grace: float) -> AsyncIterator[None]:
    """Times the run out once the account has no more, but not within `grace` seconds."""

    def time_out() -> None:
        used = max(context.now() - run.began_at, 0.0)
        run.halt("timed_out", f"the run passed its time limit of {used:.4g} s; raise the account's limits.time_per_day")

    async def keep_holding(until: float | None) -> None:
        while until is not None:
            await context.wait_until_woken(_HELD, until)
            until = await _hold_more(context, run, most)
        time_out()

    until = await _hold_more(context, run, most)
    if until is None and not grace:
        time_out()
    branch = context.start_branch(keep_holding(until or context.now() + grace))
    try:
        yield
    finally:
        branch.cancel()


def give_back(context: CoordinatorContext) -> list[Add]:
    """The write that ends the run's hold."""
    held = context.recorded(_HELD, tuple[str, float])
    return [Add("", held[0], -held[1])] if held else []


async def _hold_more(context: CoordinatorContext, run: TaskRun, most: float) -> float | None:
    """The moment until which the run may go on; None if it may not."""
    now = context.now()
    used, today = max(now - run.began_at, 0.0), spending_prefix(now, run.settings.account)
    counter, ahead = today + SECONDS_HELD, max(_FIRST_SECONDS, used * _AHEAD)
    while ahead >= _LEAST_SECONDS:
        await context.record(_HELD, (counter, used + ahead), *give_back(context), Add("", counter, used + ahead))
        counters = await run.environment.journal.values("", f"{today}seconds")
        excess = sum(float(counters.get(name, 0)) for name in (f"{today}seconds", counter)) - most
        if excess <= 1e-6:
            return now + ahead
        ahead = max(ahead - excess, ahead / 4)  # the excess may be that of others, who are asking for less too
    return None
