"""The budgets that start afresh each UTC day, the runtime's and each account's, where it has its journal to itself.

Reservations are then in memory, which spares each call a commit.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import partial
from weakref import WeakValueDictionary

from runtime._clock import Clock
from runtime._signals import unawaited
from runtime.calls._budget import UNLIMITED, AccountLimit, Budget, Claim, Counters, Reservation, Spend
from runtime.journal import Add, Journal, day_prefix, spending_prefix


class _Daily:
    """A budget that starts each UTC day from the journal's counters.

    A call is charged to the latest day that one has begun on.
    """

    def __init__(self, journal: Journal, clock: Clock, prefix_at: Callable[[float], str], budget: Budget) -> None:
        self._journal = journal
        self._clock = clock
        self._prefix_at = prefix_at
        self._day = ""
        self.budget = budget

    async def reserve(self, claim: Claim, limit: Spend) -> Reservation:
        if (day := self._prefix_at(self._clock.now())) != self._day:
            counters = await self._journal.values("", day)
            if day > self._day:
                self._day, self.budget.spent = day, Spend.stored(counters, day)
        return await self.budget.reserve(claim, limit, Counters(partial(self._writes, limit), self._commit))

    def _writes(self, limit: Spend, spent: Spend) -> list[Add]:
        raise NotImplementedError

    def _commit(self, *writes: Add) -> asyncio.Future[None]:
        """Under no session's lease: what a writer sent before it was fenced is spent all the same."""
        return unawaited(self._journal.commit(None, *writes))


class _RuntimeDay(_Daily):
    """The whole runtime's daily budget."""

    def _writes(self, limit: Spend, spent: Spend) -> list[Add]:
        return spent.counted(limit, "", self._day)


class _AccountDay(_Daily):
    """One account's daily budget.

    It counts every measure, limited or not: the counters are also the record of what the account has spent.
    """

    def __init__(self, journal: Journal, clock: Clock, account: str) -> None:
        super().__init__(journal, clock, partial(spending_prefix, account=account), Budget("day", Spend(), account))
        self.turn = asyncio.Lock()

    def _writes(self, limit: Spend, spent: Spend) -> list[Add]:
        return [Add("", self._day + name, amount) for name, amount in zip(Spend._fields, spent, strict=True)]


class DayBudget:
    """The daily budgets, as a `Reservable` that decides in memory.

    An account is in memory only while one of its calls waits for a reservation or holds one. Its next call reads the
    counters again, and a read sees every commit that was queued before it.
    """

    def __init__(self, journal: Journal, clock: Clock) -> None:
        self._new_account = partial(_AccountDay, journal, clock)
        self._runtime = _RuntimeDay(journal, clock, day_prefix, Budget("day", Spend()))
        self._accounts: WeakValueDictionary[str, _AccountDay] = WeakValueDictionary()

    async def reserve(self, claim: Claim, limit: Spend, account: AccountLimit | None = None) -> Reservation:
        if account is None:
            return await self._runtime.reserve(claim, limit)
        day = self._accounts.get(account.name) or self._accounts.setdefault(
            account.name, self._new_account(account.name)
        )
        async with day.turn:  # so an account has one call at a time in line for the runtime's budget
            while day.budget.reserved.steps and self._would_hold_most(day.budget, claim, limit):
                await day.budget.settled.wait()
            own = await day.reserve(claim, account.limit)
            if limit == UNLIMITED:
                return own
            try:
                return _DayReservation(own, await self._runtime.reserve(own.claim, limit))
            except BaseException:
                own.settle(Spend())
                raise

    def _would_hold_most(self, account: Budget, claim: Claim, limit: Spend) -> bool:
        """More of the runtime's budget than it leaves free. Its calls may wait long for a key, and others must not."""
        runtime = self._runtime.budget
        free = limit.minus(runtime.spent).minus(runtime.reserved).minus(claim.most)
        return account.reserved.plus(claim.most).exceeds(free) is not None


class _DayReservation:
    """A call's share of its account's budget and of the runtime's."""

    def __init__(self, account: Reservation, runtime: Reservation) -> None:
        self.claim = runtime.claim
        self._held = account, runtime

    async def charge(self) -> None:
        for each in self._held:
            await each.charge()

    def refund(self) -> None:
        for each in self._held:
            each.refund()

    def settle(self, spent: Spend) -> None:
        for each in self._held:
            each.settle(spent)
