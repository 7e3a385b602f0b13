"""What the head does for one worker. It remembers each permit and reservation, to settle them if the worker dies."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from actors.lowlevel import log
from runtime._assembly import Tree
from runtime.calls import AccountLimit, Claim, Reservation, Spend
from runtime.cluster._link import Link
from runtime.cluster._progress import receive_progress
from runtime.cluster._protocol import DraftUpdate, ToWorker
from runtime.events import Event
from runtime.journal import Answer, Batch, OwnedJournal
from runtime.providers import Denial, Permit, Quota, Ticket, TicketOutcome


class HeadService:
    """The head's end of one worker's `link`, which serves `ToHead`. `runs` are those in the worker's memory."""

    def __init__(self, worker: str, tree: Tree, note_load: Callable[[int], None]) -> None:
        self.link = Link(self)
        self.why_stopped: str | None = None
        self.runs: set[str] = set()
        self._worker = worker
        self._services = tree.services
        self._directory = tree.sessions.directory
        self._note_load = note_load
        self._tickets: dict[str, Ticket] = {}
        self._reservations: dict[int, Reservation] = {}
        self._charged: set[int] = set()

    def close(self) -> None:
        self.link.close()
        for run in list(self.runs):
            self.note_removed(run, has_ended=False)
        for ticket in list(self._tickets):
            self.settle(ticket, TicketOutcome("cancelled"))
        for number, reservation in list(self._reservations.items()):
            self.spend(number, reservation.claim.if_lost if number in self._charged else Spend())

    async def heartbeat(self, runs: int) -> None:
        self.link.runs = runs
        self._note_load(runs)

    def report_stopped(self, why: str) -> None:
        self.why_stopped = why

    async def run_batch(self, batch: Batch) -> Answer:
        return await cast("OwnedJournal", self._services.journal).run_batch(batch)

    async def listen(self, replica: str) -> None:
        await self._services.journal.listen(replica, lambda notices: self.link.cast_soon(ToWorker.hear, notices))

    async def acquire(self, ticket: Ticket) -> Permit | Denial:
        self._tickets[ticket.id] = ticket
        providers = self._services.providers
        return await providers.admit(ticket, lambda what: self.link.cast(ToWorker.waiting, ticket.id, what))

    def observe(self, ticket: str, quotas: Sequence[Quota]) -> None:
        self._services.providers.admission.observe(self._tickets[ticket], quotas)

    def settle(self, ticket: str, outcome: TicketOutcome) -> None:
        if held := self._tickets.pop(ticket, None):  # else it was cancelled before it was asked for here
            self._services.providers.admission.settle(held, outcome)

    async def reserve(self, number: int, claim: Claim, limit: Spend, account: AccountLimit | None) -> Claim:
        reservation = self._reservations[number] = await self._services.day.reserve(claim, limit, account)
        return reservation.claim

    async def charge(self, number: int) -> None:
        self._charged.add(number)
        await self._reservations[number].charge()

    def refund(self, number: int) -> None:
        self._charged.discard(number)
        self._reservations[number].refund()

    def spend(self, number: int, spent: Spend) -> None:
        self._charged.discard(number)
        if reservation := self._reservations.pop(number, None):
            reservation.settle(spent)

    def note_adopted(self, run: str) -> None:
        self.runs.add(run)

    def note_removed(self, run: str, has_ended: bool) -> None:
        self.runs.discard(run)
        watches = self._services.replicas.watches
        (watches.note_end if has_ended else watches.review)(run)

    def count_parked(self, change: int, wake_at: float) -> None:
        self._directory.count_parked(change, wake_at)

    def publish(self, event: tuple[Any, ...]) -> None:
        type, session, run, key, task, depth, data, at = event
        data = {**data, "worker": self._worker}
        self._services.bus.publish_nowait(Event(type, session, run, key, task, depth, data, at))

    def progress(self, run: str, committed: bool, updates: Sequence[DraftUpdate]) -> None:
        receive_progress(self._services.bus.progress, run, committed, updates)

    def log(self, level: int, event: str, fields: Mapping[str, object]) -> None:
        log(level, event, **{**fields, "worker": self._worker})
