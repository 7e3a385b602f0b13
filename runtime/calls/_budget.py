"""Budgets. A model call reserves the most it could spend and settles after, so parallel calls cannot overshoot.

While its request is out, the journal's counters hold an estimate. So a process that dies is charged for what it may
have sent, and for nothing that only waited.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Literal, NamedTuple, Protocol, get_args

from runtime._signals import Condition
from runtime.calls._limits import Limits
from runtime.durable import Store
from runtime.errors import BeamtreeError
from runtime.journal import Add
from runtime.model import Usage

Scope = Literal["run", "session", "day"]
SPENT = "spent/"
LEAST_OUTPUT = 256  # a call with less room than this would only be cut off


class Spend(NamedTuple):
    """An amount in each of the measures that budgets count."""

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


class AccountLimit(NamedTuple):
    """What one run lets its account spend in a day."""

    name: str
    limit: Spend


@lru_cache(maxsize=256)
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

    @property
    def if_lost(self) -> Spend:
        """What a request counts for if its process dies. A cap of our own choosing could be a whole budget."""
        return replace(self, output_tokens=self.least_output).most

    def lowered_to(self, room: Spend) -> Claim:
        """This claim with the largest output cap that fits, or else with its least."""
        fits = min(self.output_tokens, room.tokens - self.input_tokens)
        if self.output_price:
            fits = min(fits, (room.cost - self.input_tokens * self.input_price) / self.output_price)
        return replace(self, output_tokens=max(int(fits), self.least_output))


class Reservation(Protocol):
    """One call's share of one budget."""

    claim: Claim

    async def charge(self) -> None:
        """Before a request is sent. From now on, the claim's `if_lost` is spent if its holder dies.

        Raises "reservation_lost" if the call must reserve again.
        """

    def refund(self) -> None:
        """Undo `charge`, since the request was refused and the call waits again."""

    def settle(self, spent: Spend) -> None:
        """End it, with what the call really spent."""


class Reservable(Protocol):
    """The day's budgets, the runtime's and the accounts', which keep their own counters. A cluster shares them."""

    async def reserve(self, claim: Claim, limit: Spend, account: AccountLimit | None = None) -> Reservation:
        """Wait until the claim fits. With nothing in flight, lower it, or raise "budget_exceeded"."""


class Counters(NamedTuple):
    """Where a budget's spending is stored."""

    writes: Callable[[Spend], list[Add]]
    commit: Callable[..., asyncio.Future[None]]


class Budget:
    """What one run, session or day has spent and reserved. Calls that do not fit yet wait in order."""

    def __init__(self, scope: Scope, spent: Spend, account: str | None = None) -> None:
        self.spent = spent
        self._account = account
        self._scope = scope
        self.reserved = Spend()
        self._line = asyncio.Lock()
        self.settled = Condition()

    async def reserve(self, claim: Claim, limit: Spend, counters: Counters | None = None) -> Reservation:
        async with self._line:
            while self.reserved.steps and claim.most.plus(self.reserved).exceeds(limit.minus(self.spent)):
                await self.settled.wait()
            claim = self.fit(claim, limit)
            self.reserved = self.reserved.plus(claim.most)
            return _LocalReservation(self, claim, counters)

    def fit(self, claim: Claim, limit: Spend) -> Claim:
        """Lowered to what is not spent. Raises "budget_exceeded"."""
        room = limit.minus(self.spent)
        claim = claim.lowered_to(room)
        if measure := claim.most.exceeds(room):
            whose = "" if self._account is None else f" for account {self._account!r}"
            raise BeamtreeError(
                "budget_exceeded",
                f"the next step does not fit the {self._scope}'s budget{whose}, with "
                f"{getattr(self.spent, measure):,.10g} {measure} spent; raise limits.{measure}_per_{self._scope}",
            )
        return claim

    def release(self, claim: Claim, spent: Spend) -> None:
        self.reserved = self.reserved.minus(claim.most)
        self.spent = self.spent.plus(spent)
        self.settled.notify()


class _LocalReservation:
    """A `Reservation` in a budget that this process keeps."""

    def __init__(self, budget: Budget, claim: Claim, counters: Counters | None) -> None:
        self.claim = claim
        self._budget = budget
        self._counters = counters
        self._written: list[Add] = []

    async def charge(self) -> None:
        if committed := self._store(self.claim.if_lost):
            await committed

    def refund(self) -> None:
        self._store(Spend())

    def settle(self, spent: Spend) -> None:
        self._store(spent)
        self._budget.release(self.claim, spent)

    def _store(self, amount: Spend) -> asyncio.Future[None] | None:
        """Make the counters hold this amount for the call, in place of the one before."""
        if self._counters is None:
            return None
        before, self._written = self._written, self._counters.writes(amount) if any(amount) else []
        undone = (Add(each.session, each.name, -each.amount) for each in before)
        return None if before == self._written else self._counters.commit(*undone, *self._written)


class Budgets:
    """Those that one run spends from."""

    def __init__(
        self, limits: Limits, spent: Spend, session: Budget, day: Reservable, account: AccountLimit | None = None
    ) -> None:
        self.allowed = allowances(limits)
        self._account = account
        self.limited = account is not None or any(limit != UNLIMITED for limit in self.allowed.values())
        self.cap_output = self.limited and any(min(limit.tokens, limit.cost) < math.inf for limit in self.limits())
        self._run, self._session, self._day = Budget("run", spent), session, day

    def limits(self) -> list[Spend]:
        return [*self.allowed.values(), *([self._account.limit] if self._account else ())]

    @property
    def has_limit(self) -> bool:
        """Where `limited` is also true of an account that is only counted."""
        return any(limit != UNLIMITED for limit in self.limits())

    def reservers(self, kept_back: Spend, store: Store) -> Iterator[Callable[[Claim], Awaitable[Reservation]]]:
        """For each that has a limit. Always in this order, so that two calls never hold what the other waits for."""
        run, session, day = self.allowed.values()
        if run != UNLIMITED:
            yield partial(self._run.reserve, limit=run.minus(kept_back))
        if session != UNLIMITED:
            stored = Counters(lambda spent: spent.counted(session, store.session, SPENT), store.commit)
            yield partial(self._session.reserve, limit=session.minus(kept_back), counters=stored)
        if day != UNLIMITED or self._account:
            account = self._account and AccountLimit(self._account.name, self._account.limit.minus(kept_back))
            yield partial(self._day.reserve, limit=day.minus(kept_back), account=account)

    def afford_a_call(self, kept_back: Spend, *, one_was_refused: bool) -> bool:
        """The day's spending may be kept by another runtime, so its end is known only from a refusal."""
        least = kept_back.plus(Spend(1, 2 * LEAST_OUTPUT, 1e-6))
        return not (
            least.exceeds(self.allowed["run"].minus(self._run.spent))
            or least.exceeds(self.allowed["session"].minus(self._session.spent))
            or (one_was_refused and self.allowed["day"] != UNLIMITED)
            or (one_was_refused and self._account is not None and self._account.limit != UNLIMITED)
        )


def closing_call(last: Usage) -> Spend:
    """What a caller needs to read its subagents' results and answer, judged by its last call."""
    return Spend(1, 2 * last.tokens + 2 * LEAST_OUTPUT, 3 * last.cost)
