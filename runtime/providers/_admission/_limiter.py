"""All that is known about one provider, and the rules that follow from it. No I/O, and no clock of its own."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from runtime.providers._admission._adaptive_rate import AdaptiveRate
from runtime.providers._admission._breaker import Breaker
from runtime.providers._admission._buckets import Allowance, Amounts, amounts
from runtime.providers._admission._protocol import Denial, Outcome, Permit, ProviderSnapshot, Ticket
from runtime.providers._settings import ModelSettings, ProviderSettings
from runtime.providers._wire import OUTAGES, Quota

# A provider that has never worked, nor said that it is down, is more likely misconfigured: calls wait less for it.
WAIT_IF_NEVER_REACHED, WAIT_IF_NEVER_WORKED = 5.0, 60.0
OUT_OF_MONEY_FOR = 30.0  # seconds for which calls with a fallback do not try again
_BRIEF_HOLD = 1.0  # seconds; a stated limit that holds a call for longer is as good as a 429
_PROOF_LEVEL, _PROOF_SECONDS = 64, 2.0  # any server takes a small or a short burst


@dataclass
class Account:
    """What the providers that use one key share."""

    rate: AdaptiveRate
    allowance: Allowance = field(default_factory=Allowance)
    pause_cause: str = ""


@dataclass(slots=True)
class _Model:
    max_concurrent: float = math.inf
    in_flight: int = 0
    breaker: Breaker = field(default_factory=Breaker)
    failing_since: float = -math.inf
    last_fault: str = ""
    configured: Allowance = field(default_factory=Allowance)
    stated: Allowance = field(default_factory=Allowance)  # by the server's headers
    spent: Amounts = field(default_factory=lambda: amounts(0, 0, 0))  # running totals, replaced and never changed
    stated_after: float = 0  # the number of the request whose headers those were


@dataclass(frozen=True, slots=True)
class _Grant:
    at: float
    spent: Amounts


@dataclass(frozen=True, slots=True)
class Outage:
    """The provider takes no requests for a model, and has not served one `since`. It will not before `until`."""

    kind: str
    since: float
    until: float
    cause: str

    def explain(self, now: float) -> str:
        if self.kind == "rate_limited":
            return f"rate-limited for another {self.until - now:.5g} s ({self.cause}); wait, or add a fallback model"
        if self.kind == "circuit_open":
            lasted = f"failing for {now - self.since:.0f} s"
            return f"{lasted}, so its circuit is open ({self.cause}); wait, or add a fallback"
        return self.cause


class Limiter:
    def __init__(self, name: str, settings: ProviderSettings, account: Account, concurrency: int, now: float) -> None:
        self.name = name
        self._allowance = Allowance()
        self._models: dict[str, _Model] = {}
        self._grants: dict[str, _Grant] = {}
        self._reached = settings.api == "local"  # its supervisor knows that it is there
        self._genuine = False  # it has worked, or said that it is down
        self._last_heard = Breaker()  # of the model whose request ended last
        self._no_money: tuple[float, str] = (-math.inf, "")
        self._proven_level = 0  # the most in flight at a success, since the last 429
        self._served_since = math.inf  # the first of those successes
        self._requests = 0
        self._faults: Counter[str] = Counter()
        self._last_error: str | None = None
        self._last_error_session = ""
        self.configure(settings, account, concurrency, now)

    def configure(self, settings: ProviderSettings, account: Account, concurrency: int, now: float) -> None:
        self.settings, self.account, self._concurrency = settings, account, concurrency
        self._allowance.configure(settings, now)
        account.rate.trust((settings.requests_per_minute or 0) / 60)
        for name in self._models.keys() | settings.models.keys():
            limits, model = settings.models.get(name) or ModelSettings(), self._model(name)
            model.max_concurrent = limits.max_concurrent or math.inf
            model.configured.configure(limits, now)

    @property
    def in_flight(self) -> int:
        return len(self._grants)

    def breaker(self, ticket: Ticket) -> Breaker:
        return self._model(ticket.model).breaker

    def outage(self, ticket: Ticket, now: float) -> Outage | None:
        model, rate = self._model(ticket.model), self.account.rate
        if model.breaker.delay(now):
            kind = "circuit_open" if self._reached else "unreachable"
            return Outage(kind, model.failing_since, max(now, rate.paused_until), model.last_fault)
        if now < rate.paused_until:
            since = now if rate.limited_since is None else rate.limited_since
            return Outage("rate_limited", since, rate.paused_until, self.account.pause_cause)
        # While a request is unanswered, its reservation may be all that makes the quota look spent.
        if model.stated_after and (not model.in_flight or model.stated_after == model.spent["requests"]):
            held = model.stated.delay(_wanted(ticket), now)
            if held > _BRIEF_HOLD:
                return Outage("rate_limited", now, now + held, "its headers say that the quota is spent")
        return None

    def denial(self, ticket: Ticket, arrived: float, outage: Outage | None, now: float) -> Denial | None:
        """Why this ticket should wait no longer, if so."""
        if ticket.has_fallback and now < self._no_money[0]:
            return Denial("out_of_money", self._no_money[1], final=True)
        if outage is None:
            return None
        final = outage.until >= max(outage.since, arrived - ticket.age) + self._longest_wait(ticket, outage)
        if not final and outage.until < arrived + ticket.patience:
            return None
        return Denial(outage.kind, outage.explain(now), final)

    def delay(self, ticket: Ticket, now: float) -> float:
        """Seconds until the key and the provider have room; infinite if that takes the end of a request."""
        if self.free_places() <= 0:
            return math.inf
        if len(self._grants) >= self.account.rate.ceiling(now):
            return 1.0  # the ceiling rises with time
        wanted, account = _wanted(ticket), self.account
        return max(account.rate.delay(now), account.allowance.delay(wanted, now), self._allowance.delay(wanted, now))

    def free_places(self) -> int:
        return self._concurrency - len(self._grants)

    def below_proven_level(self, now: float) -> bool:
        proven = self._proven_level >= _PROOF_LEVEL and now >= self._served_since + _PROOF_SECONDS
        return proven and len(self._grants) < self._proven_level

    def model_delay(self, ticket: Ticket, now: float) -> float:
        """The same for the ticket's model."""
        model, wanted = self._model(ticket.model), _wanted(ticket)
        if model.in_flight >= model.max_concurrent:
            return math.inf
        return max(model.breaker.delay(now), model.configured.delay(wanted, now), model.stated.delay(wanted, now))

    def grant(self, ticket: Ticket, now: float) -> Permit:
        model, wanted = self._model(ticket.model), _wanted(ticket)
        for allowance in (self.account.allowance, self._allowance, model.configured, model.stated):
            allowance.take(wanted, now)
        model.in_flight += 1
        model.spent = {measure: total + wanted[measure] for measure, total in model.spent.items()}
        self._grants[ticket.id] = _Grant(now, model.spent)
        self._requests += 1
        self.account.rate.sent(now)
        model.breaker.sent(ticket.id, now)
        return Permit(in_outage=self._expected_back and model.breaker.opened_at is not None)

    def observe(self, ticket: Ticket, quotas: Sequence[Quota], now: float) -> None:
        model, grant = self._model(ticket.model), self._grants.get(ticket.id)
        if grant and grant.spent["requests"] > model.stated_after:
            model.stated_after = grant.spent["requests"]
            for quota in quotas:
                model.stated.adopt(quota, model.spent[quota.measure] - grant.spent[quota.measure], now)

    def settle(self, ticket: Ticket, outcome: Outcome, now: float) -> None:
        if (grant := self._grants.pop(ticket.id, None)) is None:
            return
        model = self._model(ticket.model)
        model.in_flight -= 1
        if outcome.kind != "cancelled":  # nobody knows what that one used, so its estimate stands
            extra = amounts(0, outcome.input_tokens - ticket.input_tokens, outcome.output_tokens - ticket.output_tokens)
            for allowance in (self.account.allowance, self._allowance, model.configured):
                allowance.take(extra, now)
            if grant.spent["requests"] > model.stated_after:  # no headers have taken it into account
                model.stated.take(extra, now)
            self._last_heard = model.breaker
        if outcome.kind == "ok":
            self._succeeded(model, grant, now)
        elif outcome.kind != "cancelled":
            self._failed(ticket, grant, outcome, now)
        model.breaker.withdrawn(ticket.id, now)

    def forget(self, session: str) -> None:
        """A server's error may quote the request."""
        if self._last_error_session == session:
            self._last_error, self._last_error_session = None, ""

    def snapshot(self, queued: int, now: float) -> ProviderSnapshot:
        rate = self.account.rate
        rates = (self.settings.requests_per_minute, round(60 * rate.per_second) if rate.learned else None)
        # A circuit that is ready for a probe, with nobody to make one, says nothing about the provider today.
        holding = (model.breaker for model in list(self._models.values()) if model.breaker.delay(now))
        return ProviderSnapshot(
            name=self.name,
            breaker=next(holding, self._last_heard).state(now),
            in_flight=len(self._grants),
            queued=queued,
            paused_for=round(max(0.0, rate.paused_until - now), 3),
            concurrency=int(min(self._concurrency, rate.ceiling(now))),
            requests_per_minute=min(filter(None, rates), default=None),
            requests=self._requests,
            faults=dict(self._faults),
            last_error=self._last_error,
        )

    def _succeeded(self, model: _Model, grant: _Grant, now: float) -> None:
        self._reached = self._genuine = True
        self._proven_level = max(self._proven_level, len(self._grants))
        self._served_since = min(self._served_since, now)
        self._no_money = (-math.inf, "")
        self.account.rate.succeeded()
        model.breaker.succeeded(grant.at, now)

    def _failed(self, ticket: Ticket, grant: _Grant, outcome: Outcome, now: float) -> None:
        self._faults[outcome.kind] += 1
        self._last_error, self._last_error_session = outcome.message, ticket.session
        self._reached |= outcome.kind != "unreachable"
        self._genuine |= outcome.down
        if outcome.kind == "rate_limited" or outcome.retry_after:
            self.account.pause_cause = outcome.message
        if outcome.kind == "rate_limited":
            self._proven_level, self._served_since = 0, math.inf
            self.account.rate.refused(grant.at, outcome.retry_after, len(self._grants), now)
        elif outcome.retry_after:
            self.account.rate.pause(outcome.retry_after, now)
        if outcome.kind == "out_of_money":
            self._no_money = (now + OUT_OF_MONEY_FOR, outcome.message)
        if outcome.kind in OUTAGES:
            model = self._model(ticket.model)
            model.last_fault = outcome.message
            if model.breaker.opened_at is None:
                model.failing_since = now if self._reached else grant.at
            model.breaker.failed(ticket.id, grant.at, now, never_reached=not self._reached)

    @property
    def _expected_back(self) -> bool:
        return self._genuine or "max_wait" in self.settings.model_fields_set

    def _longest_wait(self, ticket: Ticket, outage: Outage) -> float:
        limited = outage.kind == "rate_limited" or self.account.rate.limited_since is not None
        if self._expected_back or limited or self.breaker(ticket).probing:  # a probe may be a long success
            return self.settings.max_wait
        return min(self.settings.max_wait, WAIT_IF_NEVER_WORKED if self._reached else WAIT_IF_NEVER_REACHED)

    def _model(self, name: str) -> _Model:
        return self._models.get(name) or self._models.setdefault(name, _Model())


def _wanted(ticket: Ticket) -> Amounts:
    return amounts(1, ticket.input_tokens, ticket.output_tokens)
