"""The daily budgets of a runtime that shares its journal, which then decides what fits.

Calls ask side by side, so that many share a transaction. Those that must wait stand in line here, and only the first
has a place in the journal's line and asks again. So replicas take turns, as accounts do.
"""

from __future__ import annotations

import asyncio
import itertools
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from runtime._clock import Clock
from runtime._signals import Latch, unawaited
from runtime.calls._budget import UNLIMITED, AccountLimit, Budget, Claim, Reservation, Spend
from runtime.journal import Add, Journal, MarkSent, Notify, Reserve, ReserveReply, Unreserve, Write
from runtime.replicas import Replicas

T = TypeVar("T")

_SETTLED = "settled"  # the topic of the notice; its argument is an account, or None for the runtime's budget
_Limits = Mapping[str | None, Spend]


class _BudgetQueue:
    """This replica's calls that wait for room in one budget."""

    def __init__(self) -> None:
        self.turn = asyncio.Lock()
        self.changed = Latch()


class SharedDayBudget:
    """The daily budgets, as a `Reservable` that asks the journal."""

    def __init__(self, journal: Journal, clock: Clock, replicas: Replicas) -> None:
        self._journal = journal
        self._clock = clock
        self._replicas = replicas
        self._numbers = itertools.count()
        self._lines: WeakValueDictionary[str | None, _BudgetQueue] = WeakValueDictionary()
        replicas.notices.listen(_SETTLED, self._wake)
        replicas.on_heartbeat.append(lambda _: self._wake(*self._lines))  # a replica may have died, or the day ended

    async def reserve(self, claim: Claim, limit: Spend, account: AccountLimit | None = None) -> Reservation:
        limits: dict[str | None, Spend] = {account.name: account.limit} if account else {}
        if limit != UNLIMITED or not account:
            limits[None] = limit
        return await self._try(claim, limits, ()) or await self._wait_in_line(claim, limits)

    async def _wait_in_line(self, claim: Claim, limits: _Limits) -> Reservation:
        lines = [self._lines.get(whose) or self._lines.setdefault(whose, _BudgetQueue()) for whose in limits]
        async with lines[0].turn:  # so an account has one call at a time in line for the runtime's budget
            while True:
                if reservation := await self._try(claim, limits, lines):
                    return reservation

    async def _try(self, wanted: Claim, limits: _Limits, lines: Sequence[_BudgetQueue]) -> Reservation | None:
        """It has its turn in the first of the lines, if there are any. None if it must go back to wait in that one."""
        name, claim, heads = self._replicas.own.name, wanted, list(lines[:1])
        reservation = _SharedReservation(self._journal, f"{name}/{next(self._numbers)}", limits, claim)
        with ExitStack() as unless_granted, ExitStack() as turns:
            unless_granted.callback(reservation.settle, Spend())
            while True:
                await self._replicas.lease_term.wait_current(self._clock)
                for line in heads:
                    line.changed = Latch()
                verdict = await reservation.ask(claim, name, len(heads))
                if verdict.full is None:
                    unless_granted.pop_all()
                    return reservation
                if not verdict.may_clear:
                    whose, limit = list(limits.items())[verdict.full]
                    claim = Budget("day", Spend(*verdict.taken), whose).fit(claim, limit)
                    continue
                if not heads or verdict.full < len(heads) - 1:
                    return None
                if verdict.full < len(heads):
                    await heads[-1].changed.wait()
                else:
                    await lines[-1].turn.acquire()
                    turns.callback(lines[-1].turn.release)
                    heads.append(lines[-1])
                claim = wanted

    def _wake(self, *budgets: str | None) -> None:
        for whose in budgets:
            if line := self._lines.get(whose):
                line.changed.set()


class _SharedReservation:
    """A `Reservation` that the journal holds.

    What it must undo depends on the journal's answers. So it hears each, even if its caller has left.
    """

    def __init__(self, journal: Journal, id: str, limits: _Limits, claim: Claim) -> None:
        self.claim = claim
        self._journal = journal
        self._id = id
        self._limits = limits
        self._budgets: tuple[str, ...] = ()
        self._is_stored = False
        self._charged = Spend()
        self._asking: asyncio.Future[Any] | None = None

    async def ask(self, claim: Claim, replica: str, lines: int) -> ReserveReply:
        def hear(verdict: ReserveReply) -> None:
            self._budgets = verdict.budgets
            self._is_stored |= verdict.full is None or (verdict.may_clear and lines > 0)

        # A replica that seems dead may only be paused, and then gets its whole answer.
        is_capped = any(min(limit.tokens, limit.cost) < math.inf for limit in self._limits.values())
        self.claim = replace(claim, least_output=claim.output_tokens) if is_capped else claim
        request = Reserve(self._id, replica, claim.most, self._limits, lines)
        return await self._answer(self._journal.reserve(request), hear)

    async def charge(self) -> None:
        """Raises "reservation_lost"."""

        def hear(_: None) -> None:
            self._charged = self.claim.if_lost

        sent = MarkSent(self._id, self._budgets, sent=True)
        await self._answer(self._journal.commit(None, sent, *self._counting(self.claim.if_lost)), hear)

    def refund(self) -> None:
        self._store(Spend(), MarkSent(self._id, self._budgets, sent=False))

    def settle(self, spent: Spend) -> None:
        if self._asking:
            self._asking.add_done_callback(lambda _: self.settle(spent))
        elif self._is_stored:
            self._store(spent, Unreserve(self._id), *(Notify(None, _SETTLED, (whose,)) for whose in self._limits))

    def _store(self, amount: Spend, *writes: Write) -> None:
        unawaited(self._journal.commit(None, *writes, *self._counting(amount)))
        self._charged = amount

    def _counting(self, amount: Spend) -> list[Add]:
        """Makes the counters hold this for the call. An account's are also its record, and count every measure."""
        change = amount.minus(self._charged)
        return [
            write
            for prefix, (whose, limit) in zip(self._budgets, self._limits.items(), strict=True)
            for write in change.counted(limit if whose is None else Spend(), "", prefix)
            if write.amount
        ]

    def _answer(self, asked: Awaitable[T], hear: Callable[[T], None]) -> Awaitable[T]:
        self._asking = unawaited(asked)
        self._asking.add_done_callback(partial(self._answered, hear))
        return asyncio.shield(self._asking)

    def _answered(self, hear: Callable[[T], None], asked: asyncio.Future[T]) -> None:
        self._asking = None
        if not (asked.cancelled() or asked.exception()):
            hear(asked.result())
