"""Admission within one process: a supervised dispatcher serves each provider's queue."""

from __future__ import annotations

import asyncio
import logging
import math
import resource
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from actors import Actor, Reason
from actors.lowlevel import log
from registry import Key
from runtime._keys import system_key
from runtime.providers._admission._adaptive_rate import AdaptiveRate
from runtime.providers._admission._limiter import KeyLimits, Limiter
from runtime.providers._admission._protocol import Denial, Outcome, Permit, ProviderSnapshot, Ticket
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


class Dispatchers:
    """An `Admission`."""

    def __init__(self) -> None:
        self._queues: dict[str, WaitQueue] = {}
        self._keys: dict[tuple[str, str], KeyLimits] = {}
        self._now: Callable[[], float] = time.monotonic  # the loop's clock, once there is a loop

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

    def dismiss_all(self) -> None:
        for queue in self._queues.values():
            queue.dismiss(_STOPPED)

    def configure(self, name: str, settings: ProviderSettings) -> None:
        """Add a provider, or change it. The limits learned for a key stay with that key."""
        self._now = asyncio.get_running_loop().time
        key = self._keys.setdefault(key_identity(name, settings), KeyLimits(AdaptiveRate(gentle=settings.wire is None)))
        if (queue := self._queues.get(name)) is None:
            self._queues[name] = WaitQueue(Limiter(name, settings, key, _concurrency(settings), self._now()))
        else:
            queue.limiter.configure(settings, key, _concurrency(settings), self._now())
            queue.resume_all()
        self._limit_keys()

    def remove(self, name: str) -> None:
        if (queue := self._queues.pop(name, None)) is not None:
            queue.dismiss(_STOPPED)
            self._limit_keys()

    async def acquire(self, ticket: Ticket, waiting: Callable[[str], None]) -> Permit | Denial:
        queue = self._queues.get(ticket.provider)
        return _STOPPED if queue is None else await queue.join(ticket, waiting)

    def observe(self, ticket: Ticket, quotas: Sequence[Quota]) -> None:
        if (queue := self._queues.get(ticket.provider)) is not None:
            queue.limiter.observe(ticket, quotas, self._now())
            queue.resume(ticket.key)

    def settle(self, ticket: Ticket, outcome: Outcome) -> None:
        if (queue := self._queues.get(ticket.provider)) is None:
            return
        breaker = queue.limiter.breaker(ticket, self._now())
        was_open = breaker.opened_at is not None
        queue.limiter.settle(ticket, outcome, self._now())
        queue.leave(ticket)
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
        for key in self._keys.values():
            stated = [
                limiter.settings.key_limits
                for limiter in limiters
                if limiter.key_limits is key and limiter.settings.key_limits
            ]
            lowest = {
                name: min(filter(None, (getattr(limits, name) for limits in stated)), default=None)
                for name in RateSettings.model_fields
            }
            key.allowance.configure(RateSettings(**lowest), self._now())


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
