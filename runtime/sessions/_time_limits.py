"""A run's time limits: how long it may take, and the counting of what it took.

An account's `time_per_day`, or that of replicas together, must hold however many runs go side by side. Nobody knows how
long a run will take. So it holds the time that it has used and a little more, in a counter beside the day's `seconds`,
and holds more before it goes on. It adds before it reads, so of two that race, one sees both. The hold is the run's,
and goes with it to whichever replica takes it up.
"""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from functools import partial
from typing import NamedTuple

from runtime.calls import SECONDS_HELD, SPENT
from runtime.coordination import CoordinatorContext
from runtime.journal import Add, day_prefix, spending_prefix
from runtime.sessions._run import TaskRun

_HELD = "time_held"  # the run's note of its counters, and its amount in each
_FIRST_SECONDS, _LEAST_SECONDS = 1.0, 0.01
_AHEAD = 1 / 4  # of the time used
_DAY = 86_400


class _TimeHeld(NamedTuple):
    counters: list[str]
    seconds: float


async def time_allowed(context: CoordinatorContext, run: TaskRun) -> tuple[float, str]:
    """Seconds from the start of its turn, and the limit that says so; no name if there is none."""

    async def spent(session: str, counter: str) -> float:
        return float(await run.environment.journal.value(session, counter) or 0)

    allowed = {"its timeout": run.request.timeout, "limits.time_per_run": run.limits.time_per_run}
    for name, most, session, counter in _counters(run):
        allowed[name] = most - await context.step(f"spent_before/{name}", float, partial(spent, session, counter))
    return min(((seconds, name) for name, seconds in allowed.items() if seconds is not None), default=(0.0, ""))


def _counters(run: TaskRun) -> list[tuple[str, float, str, str]]:
    limits, counters = run.limits, []
    if limits.time_per_session is not None:
        counters.append(("limits.time_per_session", limits.time_per_session, run.session, f"{SPENT}seconds"))
    if limits.time_per_day is not None:
        today = day_prefix(run.environment.clock.now())
        counters.append(("limits.time_per_day", limits.time_per_day, "", f"{today}seconds"))
    return counters


def charge_time(context: CoordinatorContext, run: TaskRun, seconds: float) -> list[Add]:
    """The writes that count a finished run's time against each limit, and end its hold."""
    writes = [Add(session, counter, seconds) for _, _, session, counter in _counters(run)]
    if (account := run.settings.account) is not None:
        writes.append(Add("", f"{spending_prefix(context.now(), account)}seconds", seconds))
    return writes + _give_back(context)


def holding_time(context: CoordinatorContext, run: TaskRun, grace: float) -> AbstractAsyncContextManager[None]:
    """A block within which the run times out once the day has no more time, but not within `grace` seconds."""
    return _holding(context, run, grace) if not run.halted and _daily_limits(run) else nullcontext()


def _give_back(context: CoordinatorContext) -> list[Add]:
    """The writes that end the run's hold."""
    held = context.recorded(_HELD, _TimeHeld)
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


def _daily_limits(run: TaskRun) -> list[tuple[str, str, float]]:
    """For each limit that needs a hold: its name, the prefix of its counters, and its seconds."""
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
    used, limits = max(now - run.began_at, 0.0), _daily_limits(run)
    counters, ahead = [today + SECONDS_HELD for _, today, _ in limits], max(_FIRST_SECONDS, used * _AHEAD)
    tomorrow = (now // _DAY + 1) * _DAY + _LEAST_SECONDS  # a run is charged to the day on which it ends
    while True:
        held = (Add("", counter, used + ahead) for counter in counters)
        await context.record(_HELD, (counters, used + ahead), *_give_back(context), *held)
        excess, limit = max([(await _taken(run, today) - most, name) for name, today, most in limits], default=(0, ""))
        if excess <= 1e-6:
            return min(now + ahead, tomorrow)
        ahead = max(ahead - excess, ahead / 4)  # the excess may be that of others, who are asking for less too
        if ahead < _LEAST_SECONDS:
            return limit


async def _taken(run: TaskRun, today: str) -> float:
    counters = await run.environment.journal.values("", f"{today}seconds")
    return sum(float(counters.get(today + name, 0)) for name in ("seconds", SECONDS_HELD))
