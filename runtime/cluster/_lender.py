"""What the head does for one worker. It remembers each permit and reservation, to take them back if the worker dies."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from actors.lowlevel import log
from runtime.calls import Claim, Services, Spend
from runtime.cluster._link import Link
from runtime.cluster._protocol import ToWorker
from runtime.events import Event
from runtime.journal import Answer, Batch, OwnedJournal
from runtime.providers import Denial, Outcome, Permit, ProviderSnapshot, Quota, Ticket


class Lender:
    """Serves `ToHead` on its `link`."""

    def __init__(self, worker: str, services: Services, note_load: Callable[[int], None]) -> None:
        self.link = Link(self)
        self.resignation: str | None = None
        self._worker = worker
        self._services = services
        self._note_load = note_load
        self._tickets: dict[str, Ticket] = {}
        self._claims: dict[int, Claim] = {}

    def close(self) -> None:
        self.link.close()
        for ticket in list(self._tickets):
            self.settle(ticket, Outcome("cancelled"))
        for number in list(self._claims):
            self.spend(number, Spend())

    async def pulse(self, runs: int) -> list[ProviderSnapshot]:
        self.link.runs = runs
        self._note_load(runs)
        return self._services.providers.snapshot()

    def resign(self, why: str) -> None:
        self.resignation = why

    async def run_batch(self, batch: Batch) -> Answer:
        return await cast("OwnedJournal", self._services.journal).run_batch(batch)

    async def acquire(self, ticket: Ticket) -> Permit | Denial:
        self._tickets[ticket.id] = ticket
        providers = self._services.providers
        return await providers.admit(ticket, lambda what: self.link.cast(ToWorker.waiting, ticket.id, what))

    def observe(self, ticket: str, quotas: Sequence[Quota]) -> None:
        self._services.providers.admission.observe(self._tickets[ticket], quotas)

    def settle(self, ticket: str, outcome: Outcome) -> None:
        if held := self._tickets.pop(ticket, None):  # else it was cancelled before it was asked for here
            self._services.providers.admission.settle(held, outcome)

    async def reserve(self, number: int, claim: Claim, limit: Spend) -> Claim:
        granted = self._claims[number] = await self._services.day.reserve(claim, limit)
        return granted

    def spend(self, number: int, spent: Spend) -> None:
        if claim := self._claims.pop(number, None):
            self._services.day.settle(claim, spent)

    def publish(self, event: tuple[Any, ...]) -> None:
        type, session, run, key, task, depth, data, at = event
        data = {**data, "worker": self._worker}
        self._services.bus.publish_nowait(Event(type, session, run, key, task, depth, data, at))

    def log(self, level: int, event: str, fields: Mapping[str, object]) -> None:
        log(level, event, **{**fields, "worker": self._worker})
