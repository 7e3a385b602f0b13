"""Admission within one process: a supervised dispatcher serves each provider's queue."""

from __future__ import annotations

import asyncio
import hashlib
import logging
import math
import resource
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from actors import Actor, Reason
from actors.lowlevel import log
from registry import Key
from runtime._keys import system_key
from runtime._signals import Latch
from runtime.providers._admission._adaptive_rate import LONGEST_PAUSE, AdaptiveRate
from runtime.providers._admission._limiter import KeyLimits, Limiter
from runtime.providers._admission._protocol import Denial, Permit, ProviderSnapshot, Ticket, TicketOutcome
from runtime.providers._admission._share import WHOLE, Share
from runtime.providers._admission._wait_queue import SHORTEST_SLEEP, WaitQueue
from runtime.providers._endpoint import key_identity
from runtime.providers._settings import ProviderSettings, RateSettings
from runtime.providers._wire import Quota
from supervisors import ChildSpec, RestartBudget

DEFAULT_CONCURRENCY = 1000
_STOPPED = Denial("not_running", "its dispatcher has stopped", final=True)


class Dispatcher(Actor):
    """Grants permits as limits allow. Callers make their own requests, so no stream passes through it."""

    def __init__(self, queue: WaitQueue) -> None:
        self._queue = queue

    async def init(self) -> None:
        self._queue.open()
        self.exit_stack.callback(setattr, self._queue, "served", False)
        self.start_task(self._serve())

    def describe(self) -> Mapping[str, object]:
        return {"provider": self._queue.limiter.name, "queued": len(self._queue)}

    async def _serve(self) -> None:
        loop, changed = asyncio.get_running_loop(), self._queue.changed
        while True:
            changed.clear()
            delay = self._queue.serve(loop.time())
            alarm = loop.call_later(max(delay, SHORTEST_SLEEP), changed.set) if delay < math.inf else None
            try:
                await changed.wait()
            finally:
                if alarm:
                    alarm.cancel()


class _Scopes(NamedTuple):
    """The names by which other processes know a provider and its key."""

    provider: str
    key: str


class Dispatchers:
    """The queue and the limits of every provider in this process, as an `Admission`.

    A scope names a provider or a key alike in each process that has it, and holds no secret. An account's key has its
    provider's scope, a slash and its ticket's `key`. The local model has none, since each process runs its own.

    Attributes:
        on_use: Hears that `scopes` may have changed.
        on_pause: Hears of each Retry-After: its key's scope, and the seconds.
        held_until: No call gets a permit before it is set.
    """

    def __init__(self) -> None:
        self._queues: dict[str, WaitQueue] = {}
        self._keys: dict[str, KeyLimits] = {}
        self._now: Callable[[], float] = time.monotonic  # the loop's clock, once there is a loop
        self._scopes: dict[str, _Scopes] = {}
        self._key_shares: dict[str, Share] = {}
        self._used_at: dict[str, float] = {}
        self.on_use: Callable[[], None] = lambda: None
        self.on_pause: Callable[[str, float], None] = lambda *_: None
        self.held_until: Latch | None = None

    @staticmethod
    def key(provider: str) -> Key:
        return system_key(f"dispatcher-{provider}")

    def __contains__(self, provider: str) -> bool:
        return provider in self._queues

    def child_spec(self, provider: str, supervised: Callable[[], bool]) -> ChildSpec[Dispatcher]:
        """`supervised` says whether its supervisor is alive."""
        queue = self._queues[provider]
        on_exit = partial(_exited, queue, supervised)
        return ChildSpec(Dispatcher, self.key(provider), (queue,), budget=RestartBudget(100, 5), on_exit=on_exit)

    def is_busy(self, provider: str) -> bool:
        queue = self._queues.get(provider)
        return queue is not None and bool(len(queue) or queue.limiter.in_flight)

    def has_backlog(self) -> bool:
        return any(queue.is_catching_up(self._now()) for queue in self._queues.values())

    def dismiss_all(self) -> None:
        for queue in self._queues.values():
            queue.dismiss(_STOPPED)

    def configure(self, name: str, settings: ProviderSettings) -> None:
        """Add a provider, or change it. The limits learned for a key stay with that key."""
        self._now = asyncio.get_running_loop().time
        key_scope = _digest(key_identity(name, settings))
        key = self._keys.setdefault(key_scope, KeyLimits(AdaptiveRate(gentle=settings.wire is None)))
        self._scopes[name] = _Scopes(_digest((name, key_scope)), key_scope)
        if settings.api == "local" and settings.wire is None:
            del self._scopes[name]
        if (queue := self._queues.get(name)) is None:
            self._queues[name] = WaitQueue(Limiter(name, settings, key, _concurrency(settings), self._now()))
        else:
            queue.limiter.configure(settings, key, _concurrency(settings), self._now())
            queue.resume_all()
        self._limit_keys()
        self.on_use()

    def remove(self, name: str) -> None:
        if (queue := self._queues.pop(name, None)) is not None:
            queue.dismiss(_STOPPED)
            self._scopes.pop(name, None)
            self._used_at.pop(name, None)
            self._limit_keys()
            self.on_use()

    def scopes(self, used_within: float | None = None) -> tuple[str, ...]:
        """Of all the providers and their own keys; or of those with a call under way, or begun in so many seconds."""
        if used_within is not None:
            since = self._now() - used_within
            self._used_at = {name: at for name, at in self._used_at.items() if at > since or self.is_busy(name)}
        wanted = (each for name, each in self._scopes.items() if used_within is None or name in self._used_at)
        return tuple(sorted({scope for each in wanted for scope in each}))

    def divide(self, share_of: Callable[[str], Share]) -> None:
        """Keep to a share of each scope's configured limits."""
        shares = {each.key: share_of(each.key) for each in self._scopes.values()}
        if keys_changed := shares != self._key_shares:
            self._key_shares = shares
            self._limit_keys()
        for name, queue in self._queues.items():
            share = share_of(self._scopes[name].provider) if name in self._scopes else WHOLE
            if keys_changed or share != queue.limiter.share:
                queue.limiter.divide(share, self._now())
                queue.resume_all()

    def pause(self, pauses: Mapping[str, float], cause: str) -> None:
        """Pause keys, by scope, for the seconds that a server has told another process. `on_pause` does not hear."""
        for paused, seconds in pauses.items():
            scope, _, account_key = paused.partition("/")
            for name, scopes in self._scopes.items():
                if scope == (scopes.provider if account_key else scopes.key):
                    queue, now = self._queues[name], self._now()
                    queue.limiter.limits_of(account_key, now).pause(seconds, cause, now)
                    queue.resume(account_key)

    async def acquire(self, ticket: Ticket, waiting: Callable[[str], None]) -> Permit | Denial:
        was_unused, self._used_at[ticket.provider] = ticket.provider not in self._used_at, self._now()
        if was_unused:
            self.on_use()
        if self.held_until:
            await self.held_until.wait()
        queue = self._queues.get(ticket.provider)
        return _STOPPED if queue is None else await queue.join(ticket, waiting)

    def observe(self, ticket: Ticket, quotas: Sequence[Quota]) -> None:
        if (queue := self._queues.get(ticket.provider)) is not None:
            queue.limiter.observe(ticket, quotas, self._now())
            queue.resume(ticket.key)

    def settle(self, ticket: Ticket, outcome: TicketOutcome) -> None:
        if (queue := self._queues.get(ticket.provider)) is None:
            return
        breaker = queue.limiter.breaker(ticket, self._now())
        was_open = breaker.opened_at is not None
        queue.limiter.settle(ticket, outcome, self._now())
        queue.leave(ticket)
        if outcome.retry_after and (scopes := self._scopes.get(ticket.provider)):
            scope = f"{scopes.provider}/{ticket.key}" if ticket.key else scopes.key
            self.on_pause(scope, min(outcome.retry_after, LONGEST_PAUSE))
        if was_open == (breaker.opened_at is not None):
            return
        whose = {"provider": ticket.provider, "model": ticket.model} | (
            {"account": ticket.account} if ticket.key else {}
        )
        if was_open:
            log(logging.INFO, "provider.circuit_closed", **whose)
        else:
            log(logging.WARNING, "provider.circuit_opened", **whose, error=outcome.message)

    def forget(self, session: str) -> None:
        for queue in self._queues.values():
            queue.limiter.forget(session)

    def snapshot(self) -> list[ProviderSnapshot]:
        return [
            queue.limiter.snapshot(len(queue), self._now(), queue.keys_held) for queue in list(self._queues.values())
        ]

    def _limit_keys(self) -> None:
        """If providers on one key disagree about its limits, the lowest hold."""
        limiters = [queue.limiter for queue in self._queues.values()]
        for scope, key in self._keys.items():
            stated = [
                limiter.settings.key_limits
                for limiter in limiters
                if limiter.key_limits is key and limiter.settings.key_limits
            ]
            lowest = {
                name: min(filter(None, (getattr(limits, name) for limits in stated)), default=None)
                for name in RateSettings.model_fields
            }
            key.allowance.configure(self._key_shares.get(scope, WHOLE).of_rates(RateSettings(**lowest)), self._now())


def _digest(parts: tuple[str, str]) -> str:
    """An address may have a token in it."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _exited(queue: WaitQueue, supervised: Callable[[], bool], reason: Reason, restarting: bool) -> None:
    """If it only went down with its supervisor, the calls wait for that supervisor's successor."""
    if not (restarting or reason.clean) and supervised():
        queue.dismiss(_STOPPED)


def _concurrency(settings: ProviderSettings) -> int:
    if settings.max_concurrent:
        return settings.max_concurrent
    if settings.wire:
        return DEFAULT_CONCURRENCY * 100  # no sockets to run out of
    if settings.api == "local":
        return settings.local.parallel
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return DEFAULT_CONCURRENCY if descriptors < 0 else min(DEFAULT_CONCURRENCY, descriptors // 2)
