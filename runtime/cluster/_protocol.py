"""What each end of a link may ask of the other. Methods that are `async` are called, and the rest are cast."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from runtime.calls import AccountLimit, Claim, Spend
from runtime.cluster._setup import Setup
from runtime.control import Operation
from runtime.events import Draft
from runtime.journal import Answer, Batch
from runtime.providers import Denial, Permit, Quota, Ticket, TicketOutcome

Topic = tuple[str | None, str | None]
"""A session, or a run, or neither for everything."""

DraftUpdate = tuple[str, Draft | str | None]
"""An agent's id in its run, with its new draft, more text for the one that it has, or None at that one's end."""

_LONGEST_INTERVAL = 0.5
TRUSTED_HEARTBEATS = 4
"""For how many intervals a worker relies on an answered heartbeat. The head gives it up after five, or later."""


@dataclass(frozen=True, slots=True)
class Identity:
    """What a worker says of itself once it has started."""

    owner: str
    """The name on its sessions' leases."""
    host: str
    pid: int


def heartbeat_interval(lease: float) -> float:
    return min(_LONGEST_INTERVAL, lease / 5)


class ToWorker(Protocol):
    """What the head may ask of a worker."""

    async def start(self, setup: Setup, head: str) -> Identity:
        """`head` is the head's name as a replica."""

    async def perform(self, operation: Operation[Any]) -> Any: ...

    async def serve(self, name: str, data: str) -> str:
        """A call between replicas, which from any other would come as mail."""

    async def reload(self, setup: Setup) -> None: ...

    async def drain(self, seconds: float) -> bool:
        """With all the other workers."""

    def hear(self, notices: str) -> None:
        """Those that `ToHead.listen` asked for."""

    def resume(self, session: str, named: bool) -> None:
        """One that is `named` stays awake while it has something for `dump` to show."""

    async def announce(self, run: str, session: str) -> None:
        """Have a parked run ask again for its approvals."""

    def watch(self, topic: Topic, wanted: bool) -> None:
        """Streamed text crosses only while somebody reads it."""

    def follow(self, run: str, wanted: bool) -> None:
        """Whether the head wants `progress` for that run."""

    def waiting(self, ticket: str, what: str) -> None: ...


class ToHead(Protocol):
    """What a worker may ask of the head."""

    async def heartbeat(self, runs: int) -> None:
        """Once in each interval, with how many runs the worker has in memory."""

    def report_stopped(self, why: str) -> None:
        """It will do no more, though its process lives."""

    async def run_batch(self, batch: Batch) -> Answer: ...

    async def listen(self, replica: str) -> None:
        """Pass on the notices of the head's SQLite, until this is cancelled."""

    async def acquire(self, ticket: Ticket) -> Permit | Denial: ...

    def observe(self, ticket: str, quotas: Sequence[Quota]) -> None: ...

    def settle(self, ticket: str, outcome: TicketOutcome) -> None: ...

    async def reserve(self, number: int, claim: Claim, limit: Spend, account: AccountLimit | None) -> Claim: ...

    async def charge(self, number: int) -> None: ...

    def refund(self, number: int) -> None: ...

    def spend(self, number: int, spent: Spend) -> None: ...

    def note_adopted(self, run: str) -> None: ...

    def note_removed(self, run: str, has_ended: bool) -> None: ...

    def count_parked(self, change: int, wake_at: float) -> None: ...

    def publish(self, event: tuple[Any, ...]) -> None:
        """An event's fields, in order: a tuple pickles many times faster."""

    def progress(self, run: str, committed: bool, updates: Sequence[DraftUpdate]) -> None: ...

    def log(self, level: int, event: str, fields: Mapping[str, object]) -> None: ...
