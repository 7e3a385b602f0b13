"""Admission within one process: a supervised dispatcher serves each provider's line."""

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
from runtime.providers._admission._gate import Account, Gate
from runtime.providers._admission._line import Line
from runtime.providers._admission._pace import Pace
from runtime.providers._admission._protocol import Denial, Outcome, Permit, ProviderSnapshot, Ticket
from runtime.providers._endpoint import account_of
from runtime.providers._settings import ProviderSettings, RateSettings
from runtime.providers._wire import Quota
from supervisors import ChildSpec, RestartBudget

DEFAULT_CONCURRENCY = 1000
_SHORTEST_SLEEP = 0.002
_STOPPED = Denial("not_running", "its dispatcher has stopped", final=True)


class Dispatcher(Actor):
    """Grants permits as limits allow. Callers make their own requests, so no stream passes through it."""

    def __init__(self, line: Line) -> None:
        self._line = line

    async def init(self) -> None:
        self._line.open()
        self.exit_stack.callback(setattr, self._line, "served", False)
        self.start_task(self._serve())

    def describe(self) -> Mapping[str, object]:
        return {"provider": self._line.gate.name, "queued": len(self._line)}

    async def _serve(self) -> None:
        loop, changed = asyncio.get_running_loop(), self._line.changed
        while True:
            changed.clear()
            delay = self._line.serve(loop.time())
            alarm = loop.call_later(max(delay, _SHORTEST_SLEEP), changed.set) if delay < math.inf else None
            try:
                await changed.wait()
            finally:
                if alarm:
                    alarm.cancel()


class Dispatchers:
    """An `Admission`."""

    def __init__(self) -> None:
        self._lines: dict[str, Line] = {}
        self._accounts: dict[tuple[str, str], Account] = {}
        self._now: Callable[[], float] = time.monotonic  # the loop's clock, once there is a loop

    @staticmethod
    def key(provider: str) -> Key:
        return system_key(f"dispatcher-{provider}")

    def __contains__(self, provider: str) -> bool:
        return provider in self._lines

    def child_spec(self, provider: str, supervised: Callable[[], bool]) -> ChildSpec[Dispatcher]:
        """`supervised` says whether its supervisor is alive."""
        line = self._lines[provider]
        on_exit = partial(_exited, line, supervised)
        return ChildSpec(Dispatcher, self.key(provider), (line,), budget=RestartBudget(100, 5), on_exit=on_exit)

    def is_busy(self, provider: str) -> bool:
        line = self._lines.get(provider)
        return line is not None and bool(len(line) or line.gate.in_flight)

    def dismiss_all(self) -> None:
        for line in self._lines.values():
            line.dismiss(_STOPPED)

    def configure(self, name: str, settings: ProviderSettings) -> None:
        """Add a provider, or change it. The limits learned for a key stay with that key."""
        self._now = asyncio.get_running_loop().time
        account = self._accounts.setdefault(account_of(name, settings), Account(Pace(gentle=settings.wire is None)))
        if (line := self._lines.get(name)) is None:
            self._lines[name] = Line(Gate(name, settings, account, _concurrency(settings), self._now()))
        else:
            line.gate.configure(settings, account, _concurrency(settings), self._now())
            line.changed.set()
        self._limit_keys()

    def remove(self, name: str) -> None:
        if (line := self._lines.pop(name, None)) is not None:
            line.dismiss(_STOPPED)
            self._limit_keys()

    async def acquire(self, ticket: Ticket, waiting: Callable[[str], None]) -> Permit | Denial:
        line = self._lines.get(ticket.provider)
        return _STOPPED if line is None else await line.join(ticket, waiting)

    def observe(self, ticket: Ticket, quotas: Sequence[Quota]) -> None:
        if (line := self._lines.get(ticket.provider)) is not None:
            line.gate.observe(ticket, quotas, self._now())
            line.changed.set()

    def settle(self, ticket: Ticket, outcome: Outcome) -> None:
        if (line := self._lines.get(ticket.provider)) is None:
            return
        breaker = line.gate.breaker(ticket)
        was_open = breaker.opened_at is not None
        line.gate.settle(ticket, outcome, self._now())
        line.leave(ticket)
        if was_open and breaker.opened_at is None:
            log(logging.INFO, "provider.circuit_closed", provider=ticket.provider, model=ticket.model)
        elif not was_open and breaker.opened_at is not None:
            log(
                logging.WARNING,
                "provider.circuit_opened",
                provider=ticket.provider,
                model=ticket.model,
                error=outcome.message,
            )

    def snapshot(self) -> list[ProviderSnapshot]:
        return [line.gate.snapshot(len(line), self._now()) for line in list(self._lines.values())]

    def _limit_keys(self) -> None:
        """If providers on one key disagree about its limits, the lowest hold."""
        gates = [line.gate for line in self._lines.values()]
        for account in self._accounts.values():
            stated = [
                gate.settings.key_limits for gate in gates if gate.account is account and gate.settings.key_limits
            ]
            lowest = {
                name: min(filter(None, (getattr(limits, name) for limits in stated)), default=None)
                for name in RateSettings.model_fields
            }
            account.allowance.configure(RateSettings(**lowest), self._now())


def _exited(line: Line, supervised: Callable[[], bool], reason: Reason, restarting: bool) -> None:
    """If it only went down with its supervisor, the calls wait for that supervisor's successor."""
    if not (restarting or reason.clean) and supervised():
        line.dismiss(_STOPPED)


def _concurrency(settings: ProviderSettings) -> int:
    if settings.max_concurrent:
        return settings.max_concurrent
    if settings.wire:
        return DEFAULT_CONCURRENCY * 100  # no sockets to run out of
    if settings.api == "local":
        return settings.local.parallel
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return DEFAULT_CONCURRENCY if descriptors < 0 else min(DEFAULT_CONCURRENCY, descriptors // 2)
