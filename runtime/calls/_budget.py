"""Budgets. A model call reserves the most it could spend and settles after, so parallel calls cannot overshoot."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal, NamedTuple, Protocol, get_args

from runtime._clock import Clock
from runtime._signals import Condition
from runtime.calls._limits import Limits
from runtime.errors import BeamtreeError
from runtime.journal import Add, Journal, Put
from runtime.model import Usage

Scope = Literal["run", "session", "day"]
SPENT = "spent/"
LEAST_OUTPUT = 256  # a call with less room than this would only be cut off
_DAYS_KEPT = 7  # of past counters, for a clock that was wrong and is put right


class Spend(NamedTuple):
    steps: float = 0
    tokens: float = 0
    cost: float = 0

    @classmethod
    def stored(cls, counters: Mapping[str, str], prefix: str) -> Spend:
        return cls(*(float(counters.get(prefix + measure, 0)) for measure in cls._fields))

    def plus(self, other: Spend) -> Spend:
        return Spend(self.steps + other.steps, self.tokens + other.tokens, self.cost + other.cost)

    def minus(self, other: Spend) -> Spend:
        return Spend(self.steps - other.steps, self.tokens - other.tokens, self.cost - other.cost)

    def exceeds(self, room: Spend) -> str | None:
        """The first measure that does not fit."""
        return next((name for name, own, most in zip(self._fields, self, room, strict=True) if own > most + 1e-9), None)

    def counted(self, limit: Spend, session: str, prefix: str) -> list[Add]:
        """The journal writes for this spend. Only a measure that has a limit is counted."""
        measures = zip(self._fields, self, limit, strict=True)
        return [Add(session, prefix + name, amount) for name, amount, most in measures if most < math.inf]


UNLIMITED = Spend(math.inf, math.inf, math.inf)


@lru_cache(maxsize=16)
def allowances(limits: Limits) -> Mapping[Scope, Spend]:
    return {
        scope: Spend(*(getattr(limits, f"{measure}_per_{scope}") or math.inf for measure in Spend._fields))
        for scope in get_args(Scope)
    }


@dataclass(frozen=True, slots=True)
class Claim:
    """What one call could spend. Its output cap may be lowered as far as `least_output`. Prices are per token."""

    input_tokens: int
    output_tokens: int
    least_output: int
    input_price: float = 0.0
    output_price: float = 0.0

    @property
    def most(self) -> Spend:
        cost = self.input_tokens * self.input_price + self.output_tokens * self.output_price
        return Spend(1, self.input_tokens + self.output_tokens, cost)

    def lowered_to(self, room: Spend) -> Claim:
        """This claim with the largest output cap that fits, or else with its least."""
        fits = min(self.output_tokens, room.tokens - self.input_tokens)
        if self.output_price:
            fits = min(fits, (room.cost - self.input_tokens * self.input_price) / self.output_price)
        return replace(self, output_tokens=max(int(fits), self.least_output))


class Reservable(Protocol):
    """A budget as its spenders see it. A cluster shares the day's among its workers."""

    async def reserve(self, claim: Claim, limit: Spend) -> Claim:
        """Wait until the claim fits. With nothing in flight, lower it, or raise "budget_exceeded"."""

    def settle(self, claim: Claim, spent: Spend) -> None:
        """Give back a claim that `reserve` returned."""


class Budget:
    def __init__(self, scope: Scope, spent: Spend) -> None:
        self.spent = spent
        self._scope = scope
        self._reserved = Spend()
        self._line = asyncio.Lock()
        self._settled = Condition()

    async def reserve(self, claim: Claim, limit: Spend) -> Claim:
        async with self._line:
            while self._reserved.steps and claim.most.plus(self._reserved).exceeds(limit.minus(self.spent)):
                await self._settled.wait()
            room = limit.minus(self.spent)
            claim = claim.lowered_to(room)
            if measure := claim.most.exceeds(room):
                raise BeamtreeError(
                    "budget_exceeded",
                    f"the next step does not fit the {self._scope}'s budget, with {getattr(self.spent, measure):,.10g} "
                    f"{measure} spent; raise limits.{measure}_per_{self._scope}",
                )
            self._reserved = self._reserved.plus(claim.most)
            return claim

    def settle(self, claim: Claim, spent: Spend) -> None:
        self._reserved = self._reserved.minus(claim.most)
        self.spent = self.spent.plus(spent)
        self._settled.notify()


def day_prefix(moment: float) -> str:
    """Of the counters of that moment's UTC day."""
    return time.strftime(f"{SPENT}%Y-%m-%d/", time.gmtime(moment))


class DayBudget:
    """Starts each UTC day from the journal's counters. A call in flight at midnight is charged to the new day."""

    def __init__(self, journal: Journal, clock: Clock) -> None:
        self._journal = journal
        self._clock = clock
        self._day = ""
        self._budget = Budget("day", Spend())

    async def reserve(self, claim: Claim, limit: Spend) -> Claim:
        if (day := day_prefix(now := self._clock.now())) != self._day:
            counters = await self._journal.values("", SPENT)
            if day > self._day:
                self._day, self._budget.spent = day, Spend.stored(counters, day)
                if past := [Put("", name, None) for name in counters if name < day_prefix(now - _DAYS_KEPT * 86_400)]:
                    await self._journal.commit(None, *past)
        return await self._budget.reserve(claim, limit)

    def settle(self, claim: Claim, spent: Spend) -> None:
        self._budget.settle(claim, spent)


class Budgets:
    """Those that one run spends from."""

    def __init__(self, limits: Limits, spent: Spend, session: Budget, day: Reservable) -> None:
        self.allowed = allowances(limits)
        self.limited = any(limit != UNLIMITED for limit in self.allowed.values())
        self.cap_output = any(min(limit.tokens, limit.cost) < math.inf for limit in self.allowed.values())
        self._run, self._session, self._day = Budget("run", spent), session, day

    def with_limits(self, kept_back: Spend) -> Iterator[tuple[Reservable, Spend]]:
        """Always in this order, so that two calls never each hold what the other waits for."""
        limited = zip((self._run, self._session, self._day), self.allowed.values(), strict=True)
        return ((budget, limit.minus(kept_back)) for budget, limit in limited if limit != UNLIMITED)

    def counters(self, spent: Spend, session: str, now: float) -> list[Add]:
        daily = spent.counted(self.allowed["day"], "", day_prefix(now))
        return spent.counted(self.allowed["session"], session, SPENT) + daily if any(spent) else []

    def afford_a_call(self, kept_back: Spend, *, one_was_refused: bool) -> bool:
        """The day's spending may be kept by another runtime, so its end is known only from a refusal."""
        least = kept_back.plus(Spend(1, 2 * LEAST_OUTPUT, 1e-6))
        return not (
            least.exceeds(self.allowed["run"].minus(self._run.spent))
            or least.exceeds(self.allowed["session"].minus(self._session.spent))
            or (one_was_refused and self.allowed["day"] != UNLIMITED)
        )


def closing_call(last: Usage) -> Spend:
    """What a caller needs to read its subagents' results and answer, judged by its last call."""
    return Spend(1, 2 * last.tokens + 2 * LEAST_OUTPUT, 3 * last.cost)
