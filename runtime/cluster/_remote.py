"""A worker's stand-ins for what the head owns. `_head_service` is the other side."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from runtime.calls import AccountLimit, Claim, Reservation, Spend
from runtime.cluster._link import Link
from runtime.cluster._protocol import ToHead
from runtime.providers import Denial, Permit, ProviderSnapshot, Quota, Ticket, TicketOutcome


class RemoteAdmission:
    """The head's `Admission`, from a worker. A request costs one round trip, and its stream none."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._waiting: dict[str, Callable[[str], None]] = {}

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

    def settle(self, ticket: Ticket, outcome: TicketOutcome) -> None:
        self._link.cast(ToHead.settle, ticket.id, outcome)

    def snapshot(self) -> list[ProviderSnapshot]:
        """The head shows them."""
        return []


class RemoteBudget:
    """The day's budgets. Reservations are numbered, so that one granted as its caller gave up can be given back."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._numbers = itertools.count()

    async def reserve(self, claim: Claim, limit: Spend, account: AccountLimit | None = None) -> Reservation:
        number = next(self._numbers)
        try:
            granted = await self._link.call(ToHead.reserve, number, claim, limit, account)
            return _RemoteReservation(self._link, number, granted)
        except BaseException:
            self._link.cast(ToHead.spend, number, Spend())
            raise


class _RemoteReservation:
    """A reservation that the head holds under a number."""

    def __init__(self, link: Link, number: int, claim: Claim) -> None:
        self.claim = claim
        self._link = link
        self._number = number

    async def charge(self) -> None:
        await self._link.call(ToHead.charge, self._number)

    def refund(self) -> None:
        self._link.cast(ToHead.refund, self._number)

    def settle(self, spent: Spend) -> None:
        self._link.cast(ToHead.spend, self._number, spent)
