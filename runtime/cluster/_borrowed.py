"""A worker's stand-ins for what the head owns. `_lender` is the other side."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from runtime.calls import Claim, Spend
from runtime.cluster._link import Link
from runtime.cluster._protocol import ToHead
from runtime.providers import Denial, Outcome, Permit, ProviderSnapshot, Quota, Ticket


class BorrowedAdmission:
    """An `Admission`. A request costs one round trip, and its stream none."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._waiting: dict[str, Callable[[str], None]] = {}
        self.providers: list[ProviderSnapshot] = []

    async def acquire(self, ticket: Ticket, waiting: Callable[[str], None]) -> Permit | Denial:
        self._waiting[ticket.id] = waiting
        try:
            return await self._link.call(ToHead.acquire, ticket)
        finally:
            del self._waiting[ticket.id]

    def tell(self, ticket: str, what: str) -> None:
        if waiting := self._waiting.get(ticket):
            waiting(what)

    def observe(self, ticket: Ticket, quotas: Sequence[Quota]) -> None:
        self._link.cast(ToHead.observe, ticket.id, quotas)

    def settle(self, ticket: Ticket, outcome: Outcome) -> None:
        self._link.cast(ToHead.settle, ticket.id, outcome)

    def snapshot(self) -> list[ProviderSnapshot]:
        return self.providers


class BorrowedPurse:
    """A `Purse`. Reservations are numbered, so that one granted just as its caller gave up can be given back."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._numbers = itertools.count()
        self._held: dict[Claim, list[int]] = {}  # equal claims are interchangeable

    async def reserve(self, claim: Claim, limit: Spend) -> Claim:
        number = next(self._numbers)
        try:
            granted = await self._link.call(ToHead.reserve, number, claim, limit)
        except BaseException:
            self._link.cast(ToHead.spend, number, Spend())
            raise
        self._held.setdefault(granted, []).append(number)
        return granted

    def settle(self, claim: Claim, spent: Spend) -> None:
        self._link.cast(ToHead.spend, self._held[claim].pop(), spent)
        if not self._held[claim]:
            del self._held[claim]
