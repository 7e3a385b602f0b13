"""Keeps runs within a `time_per_day`, however many go side by side: their account's, and that of replicas together.

Nobody knows how long a run will take. So it holds the time that it has used and a little more, in a counter beside the
day's `seconds`, and holds more before it goes on. It adds before it reads, so of two that race, one sees both. The hold
is the run's, and goes with it to whichever replica takes it up.
"""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import NamedTuple

from runtime.calls import SECONDS_HELD
from runtime.coordination import CoordinatorContext
from runtime.journal import Add, day_prefix, spending_prefix
from runtime.sessions._run import TaskRun

_HELD = "time_held"  # the run's note of its counters, and its amount in each
_FIRST_SECONDS, _LEAST_SECONDS = 1.0, 0.01
_AHEAD = 1 / 4  # of the time used
_DAY = 86_400


class _Held(NamedTuple):
    counters: list[str]
    seconds: float


def holding_time(context: CoordinatorContext, run: TaskRun, grace: float) -> AbstractAsyncContextManager[None]:
    """Times the run out once the day has no more, but not within `grace` seconds."""
    return _holding(context, run, grace) if not run.halted and _limits(run) else nullcontext()


def give_back(context: CoordinatorContext) -> list[Add]:
    """The writes that end the run's hold."""
    held = context.recorded(_HELD, _Held)
    return [Add("", counter, -held.seconds) for counter in held.counters] if held else []


@asynccontextmanager
async def _holding(context: CoordinatorContext, run: TaskRun, grace: float) -> AsyncIterator[None]:
    def time_out(limit: str) -> None:
        used = max(context.now() - run.began_at, 0.0)
        run.halt("timed_out", f"the run passed its time limit of {used:.4g} s; raise {limit}")

    async def keep_holding(until: float | str) -> None:
        while not isinstance(until, str):
            await context.wait_until_woken(_HELD, until)
            until = await _hold_more(context, run)
        time_out(until)

    until = await _hold_more(context, run)
    if isinstance(until, str) and not grace:
        time_out(until)
    branch = context.start_branch(keep_holding(context.now() + grace if isinstance(until, str) else until))
    try:
        yield
    finally:
        branch.cancel()


def _limits(run: TaskRun) -> list[tuple[str, str, float]]:
    """The name of each, the prefix of its counters, and its seconds."""
    limits, clock = [], run.environment.clock
    if (daily := run.settings.account_limits) and daily.time_per_day:
        today = spending_prefix(clock.now(), run.settings.account)
        limits.append(("the account's limits.time_per_day", today, daily.time_per_day))
    if run.limits.time_per_day and run.environment.replicas.shared:
        limits.append(("limits.time_per_day", day_prefix(clock.now()), run.limits.time_per_day))
    return limits


async def _hold_more(context: CoordinatorContext, run: TaskRun) -> float | str:
    """The moment until which the run may go on, or else the name of the limit that stops it."""
    now = context.now()
    used, limits = max(now - run.began_at, 0.0), _limits(run)
    counters, ahead = [today + SECONDS_HELD for _, today, _ in limits], max(_FIRST_SECONDS, used * _AHEAD)
    tomorrow = (now // _DAY + 1) * _DAY + _LEAST_SECONDS  # a run is charged to the day on which it ends
    while True:
        held = (Add("", counter, used + ahead) for counter in counters)
        await context.record(_HELD, (counters, used + ahead), *give_back(context), *held)
        excess, limit = max([(await _taken(run, today) - most, name) for name, today, most in limits], default=(0, ""))
        if excess <= 1e-6:
            return min(now + ahead, tomorrow)
        ahead = max(ahead - excess, ahead / 4)  # the excess may be that of others, who are asking for less too
        if ahead < _LEAST_SECONDS:
            return limit


async def _taken(run: TaskRun, today: str) -> float:
    counters = await run.environment.journal.values("", f"{today}seconds")
    return sum(float(counters.get(today + name, 0)) for name in ("seconds", SECONDS_HELD))
