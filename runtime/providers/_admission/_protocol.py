"""Admission decides when a request may go; it never sees the request. Its messages are plain data with no clock
readings in them, so that one authority can serve several processes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from runtime.providers._wire import Quota


@dataclass(frozen=True, slots=True)
class Ticket:
    """What a call shows to get a permit for one request.

    `age` is the seconds since its call began. `patience` is how much longer the caller cares to wait for a provider
    that is down or paused; `has_fallback` says that it has somewhere else to go. It waits for `backoff` seconds
    before it joins the queue, unless the provider is closed, which is wait enough. A `retry` joins at the front.
    `key` stands for the account's own key, and is empty if the request goes out with the provider's.
    """

    id: str
    provider: str
    model: str
    session: str = ""
    layer: int = 1
    input_tokens: int = 0
    output_tokens: int = 0
    age: float = 0.0
    patience: float = float("inf")
    has_fallback: bool = False
    retry: bool = False
    backoff: float = 0.0
    account: str | None = None
    key: str = ""


@dataclass(frozen=True, slots=True)
class Permit:
    """Permission to send one request.

    `in_outage`: the provider is expected back, and this request is a probe of its open circuit.
    """

    in_outage: bool = False


@dataclass(frozen=True, slots=True)
class Denial:
    """A refusal of a ticket. If it is `final`, this call should not ask this provider again."""

    kind: str
    message: str
    final: bool


@dataclass(frozen=True, slots=True)
class TicketOutcome:
    """How a ticket ended: "ok", "cancelled", or the kind of its fault. `down` is as in `Fault`."""

    kind: str
    message: str = ""
    retry_after: float | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    down: bool = False


@dataclass(frozen=True, slots=True)
class ProviderSnapshot:
    """A provider's state, as `dump` shows it.

    `concurrency` and `requests_per_minute` are the limits in force, whether configured or learned.
    `tokens_per_minute` is the configured one. Of what is configured, these are this process's share, which is one of
    `shared_among`.

    Those, `breaker` and `paused_for` are of the provider's own key. `keys_held` counts the accounts' keys whose calls
    wait for a pause, a circuit or a rate of that key's own.

    `last_error` is the latest, however old. `current_error` is the latest that still stands, `current_error_age`
    seconds old: it goes once a later request of the same key to the same model has succeeded.
    """

    name: str
    breaker: Literal["closed", "open", "half_open"]
    in_flight: int
    queued: int
    paused_for: float
    concurrency: int
    requests_per_minute: float | None
    requests: int
    faults: dict[str, int]
    last_error: str | None
    keys_held: int = 0
    current_error: str | None = None
    current_error_age: float | None = None
    tokens_per_minute: float | None = None
    shared_among: int = 1


class Admission(Protocol):
    """Whoever gives out permits: this process's dispatchers, or a cluster's head."""

    async def acquire(self, ticket: Ticket, waiting: Callable[[str], None]) -> Permit | Denial:
        """Wait for the ticket's turn. `waiting` hears why: "backoff", "queue", "rate_limited" or "circuit_open"."""

    def observe(self, ticket: Ticket, quotas: Sequence[Quota]) -> None:
        """Pass on what the response's headers said, without waiting for the stream to end."""

    def settle(self, ticket: Ticket, outcome: TicketOutcome) -> None:
        """End a ticket, be it queued, granted or denied. Every `acquire` is followed by this, even a cancelled one."""

    def snapshot(self) -> list[ProviderSnapshot]:
        """May be called from any thread."""
