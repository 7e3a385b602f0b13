"""All that is known about one provider, and the rules that follow from it. No I/O, and no clock of its own."""

from __future__ import annotations

import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from runtime.providers._admission._adaptive_rate import AdaptiveRate
from runtime.providers._admission._breaker import Breaker
from runtime.providers._admission._buckets import Allowance, Amounts, amounts
from runtime.providers._admission._cause import Cause
from runtime.providers._admission._protocol import Denial, Permit, ProviderSnapshot, Ticket, TicketOutcome
from runtime.providers._admission._share import WHOLE, Share
from runtime.providers._settings import ModelSettings, ProviderSettings, RateSettings
from runtime.providers._wire import OUTAGES, Quota

# A provider that has never worked, nor said that it is down, is more likely misconfigured: calls wait less for it.
WAIT_IF_NEVER_REACHED, WAIT_IF_NEVER_WORKED = 5.0, 60.0
OUT_OF_MONEY_FOR = 30.0  # seconds for which calls with a fallback do not try again
MOST_KEYS = 10_000  # of accounts
_BRIEF_HOLD = 1.0  # seconds; a stated limit that holds a call for longer is as good as a 429
_SAME_PAUSE = 0.01
_PROOF_LEVEL, _PROOF_SECONDS = 64, 2.0  # any server takes a small or a short burst


@dataclass
class KeyLimits:
    """What the providers that use one key share."""

    rate: AdaptiveRate
    allowance: Allowance = field(default_factory=Allowance)
    pause_cause: Cause = field(default_factory=Cause)

    def pause(self, seconds: float, cause: str, now: float) -> None:
        """For what the server has told another process."""
        if now + seconds > self.rate.paused_until + _SAME_PAUSE:
            self.rate.pause(seconds, now)
            self.pause_cause = Cause(cause)


@dataclass(slots=True)
class _Model:
    """A model's configured limits, which hold over all keys."""

    max_concurrent: float = math.inf
    in_flight: int = 0
    configured: Allowance = field(default_factory=Allowance)


@dataclass(slots=True)
class _ModelAtKey:
    """What the server has said of one model, to one key."""

    in_flight: int = 0
    breaker: Breaker = field(default_factory=Breaker)
    failing_since: float = -math.inf
    last_fault: Cause = field(default_factory=Cause)
    stated: Allowance = field(default_factory=Allowance)  # by the server's headers
    spent: Amounts = field(default_factory=lambda: amounts(0, 0, 0))  # running totals, replaced and never changed
    stated_after: float = 0  # the number of the request whose headers those were


@dataclass(slots=True)
class _Key:
    """The provider's own key or an account's. What the server says to one has no bearing on another."""

    limits: KeyLimits
    in_flight: int = 0
    no_money: tuple[float, Cause] | None = None
    models: defaultdict[str, _ModelAtKey] = field(default_factory=lambda: defaultdict(_ModelAtKey))


@dataclass(frozen=True, slots=True)
class _Grant:
    """A permit that is out: when it was given, and its key's running totals then."""

    at: float
    spent: Amounts
    key: _Key


@dataclass(slots=True)
class _Error:
    """The latest fault of one model."""

    at: float
    message: str
    session: str
    key: str
    recovered: bool = False


@dataclass(frozen=True, slots=True)
class Outage:
    """The provider takes no requests for a model, and has not served one `since`. It will not before `until`."""

    kind: str
    since: float
    until: float
    cause: Cause

    def explain(self, ticket: Ticket, now: float) -> str:
        cause = self.cause.told_to(ticket)
        if self.kind == "rate_limited":
            return f"rate-limited for another {self.until - now:.5g} s ({cause}); wait, or add a fallback model"
        if self.kind == "circuit_open":
            lasted = f"failing for {now - self.since:.0f} s"
            return f"{lasted}, so its circuit is open ({cause}); wait, or add a fallback"
        return cause


class Delays(NamedTuple):
    """Seconds until each limit has room for a ticket; infinite if that takes the end of a request."""

    provider: float
    model: float
    key: float
    key_on_model: float


class Limiter:
    """One provider's limits, pauses and circuits. It says how long a ticket must wait, and hears how each ended."""

    def __init__(self, name: str, settings: ProviderSettings, key: KeyLimits, concurrency: int, now: float) -> None:
        self.name = name
        self.share = WHOLE
        self._allowance = Allowance()
        self._models: dict[str, _Model] = {}
        self._own_key = _Key(key)
        self._account_keys: OrderedDict[str, _Key] = OrderedDict()
        self._grants: dict[str, _Grant] = {}
        self._reached = settings.api == "local"  # its supervisor knows that it is there
        self._genuine = False  # it has worked, or said that it is down
        self._last_heard = Breaker()  # of the model whose request ended last
        self._proven_level = 0  # the most in flight at a success, since the last 429
        self._served_since = math.inf  # the first of those successes
        self._requests = 0
        self._faults: Counter[str] = Counter()
        self._errors: dict[str, _Error] = {}  # the latest of each model
        self.configure(settings, key, concurrency, now)

    def configure(self, settings: ProviderSettings, key: KeyLimits, concurrency: int, now: float) -> None:
        self.settings, self._own_key.limits, self._concurrency = settings, key, concurrency
        self.divide(self.share, now)

    def divide(self, share: Share, now: float) -> None:
        """Keep to this share of each configured limit. Requests in flight go on, and what was spent stays spent."""
        settings, self.share = self.settings, share
        self._places = share.of_places(self._concurrency) if settings.max_concurrent else self._concurrency
        self._rates = share.of_rates(settings)
        self._allowance.configure(self._rates, now)
        self.key_limits.rate.trust((self._rates.requests_per_minute or 0) / 60)
        for each in self._account_keys.values():
            self._configure_key(each.limits, now)
        for name in self._models.keys() | settings.models.keys():
            limits, model = settings.models.get(name) or ModelSettings(), self._model(name)
            model.max_concurrent = share.of_places(limits.max_concurrent) if limits.max_concurrent else math.inf
            model.configured.configure(share.of_rates(limits), now)

    @property
    def in_flight(self) -> int:
        return len(self._grants)

    @property
    def key_limits(self) -> KeyLimits:
        """Of the provider's own key."""
        return self._own_key.limits

    def limits_of(self, key: str, now: float) -> KeyLimits:
        """`key` is as in a ticket."""
        return self._key(key, now).limits

    def breaker(self, ticket: Ticket, now: float) -> Breaker:
        return self._key(ticket.key, now).models[ticket.model].breaker

    def outage(self, ticket: Ticket, now: float) -> Outage | None:
        key = self._key(ticket.key, now)
        model, rate = key.models[ticket.model], key.limits.rate
        if model.breaker.delay(now):
            kind = "circuit_open" if self._reached else "unreachable"
            return Outage(kind, model.failing_since, max(now, rate.paused_until), model.last_fault)
        if now < rate.paused_until:
            since = now if rate.limited_since is None else rate.limited_since
            return Outage("rate_limited", since, rate.paused_until, key.limits.pause_cause)
        # While a request is unanswered, its reservation may be all that makes the quota look spent.
        if model.stated_after and (not model.in_flight or model.stated_after == model.spent["requests"]):
            held = model.stated.delay(_wanted(ticket), now)
            if held > _BRIEF_HOLD:
                return Outage("rate_limited", now, now + held, Cause("its headers say that the quota is spent"))
        return None

    def denial(self, ticket: Ticket, arrived: float, outage: Outage | None, now: float) -> Denial | None:
        """Why this ticket should wait no longer, if so."""
        if ticket.has_fallback and (no_money := self._key(ticket.key, now).no_money) and now < no_money[0]:
            return Denial("out_of_money", no_money[1].told_to(ticket), final=True)
        if outage is None:
            return None
        final = outage.until >= max(outage.since, arrived - ticket.age) + self._longest_wait(ticket, outage, now)
        if not final and outage.until < arrived + ticket.patience:
            return None
        return Denial(outage.kind, outage.explain(ticket, now), final)

    def delays(self, ticket: Ticket, now: float) -> Delays:
        key, model, wanted = self._key(ticket.key, now), self._model(ticket.model), _wanted(ticket)
        heard, rate = key.models[ticket.model], key.limits.rate
        at_ceiling = key.in_flight >= rate.ceiling(now)  # which rises with time
        return Delays(
            self._allowance.delay(wanted, now) if self.free_places() > 0 else math.inf,
            model.configured.delay(wanted, now) if model.in_flight < model.max_concurrent else math.inf,
            1.0 if at_ceiling else max(rate.delay(now), key.limits.allowance.delay(wanted, now)),
            max(heard.breaker.delay(now), heard.stated.delay(wanted, now)),
        )

    def is_unlimited(self, ticket: Ticket, now: float) -> bool:
        """Whether nothing that was configured, stated or learned holds a ticket back."""
        limits, delays = self.limits_of(ticket.key, now), self.delays(ticket, now)
        on_key = limits.rate.learned or limits.rate.paused_until > now or limits.allowance.delay(_wanted(ticket), now)
        return not (on_key or delays.provider or delays.model or delays.key_on_model)

    def free_places(self) -> int:
        return self._places - len(self._grants)

    def below_proven_level(self, now: float) -> bool:
        proven = self._proven_level >= _PROOF_LEVEL and now >= self._served_since + _PROOF_SECONDS
        return proven and len(self._grants) < self._proven_level

    def grant(self, ticket: Ticket, now: float) -> Permit:
        key, model, wanted = self._key(ticket.key, now), self._model(ticket.model), _wanted(ticket)
        heard = key.models[ticket.model]
        for allowance in (key.limits.allowance, self._allowance, model.configured, heard.stated):
            allowance.take(wanted, now)
        for counted in (key, model, heard):
            counted.in_flight += 1
        heard.spent = {measure: total + wanted[measure] for measure, total in heard.spent.items()}
        self._grants[ticket.id] = _Grant(now, heard.spent, key)
        self._requests += 1
        key.limits.rate.sent(now)
        heard.breaker.sent(ticket.id, now)
        return Permit(in_outage=self._expected_back and heard.breaker.opened_at is not None)

    def observe(self, ticket: Ticket, quotas: Sequence[Quota], now: float) -> None:
        grant = self._grants.get(ticket.id)
        if grant and grant.spent["requests"] > (model := grant.key.models[ticket.model]).stated_after:
            model.stated_after = grant.spent["requests"]
            for quota in quotas:
                model.stated.adopt(quota, model.spent[quota.measure] - grant.spent[quota.measure], now)

    def settle(self, ticket: Ticket, outcome: TicketOutcome, now: float) -> None:
        if (grant := self._grants.pop(ticket.id, None)) is None:
            return
        key, model, heard = grant.key, self._model(ticket.model), grant.key.models[ticket.model]
        for counted in (key, model, heard):
            counted.in_flight -= 1
        if outcome.kind != "cancelled":  # nobody knows what that one used, so its estimate stands
            extra = amounts(0, outcome.input_tokens - ticket.input_tokens, outcome.output_tokens - ticket.output_tokens)
            for allowance in (key.limits.allowance, self._allowance, model.configured):
                allowance.take(extra, now)
            if grant.spent["requests"] > heard.stated_after:  # no headers have taken it into account
                heard.stated.take(extra, now)
            if key is self._own_key:
                self._last_heard = heard.breaker
        if outcome.kind == "ok":
            self._succeeded(heard, grant, now)
            if (error := self._errors.get(ticket.model)) and error.key == ticket.key and error.at <= grant.at:
                error.recovered = True
        elif outcome.kind != "cancelled":
            self._failed(ticket, grant, outcome, now)
        heard.breaker.withdrawn(ticket.id, now)

    def forget(self, session: str) -> None:
        """A server's error may quote the request."""
        self._errors = {model: error for model, error in self._errors.items() if error.session != session}
        for key in (self._own_key, *self._account_keys.values()):
            key.limits.pause_cause.forget(session)
            if key.no_money:
                key.no_money[1].forget(session)
            for model in key.models.values():
                model.last_fault.forget(session)

    def snapshot(self, queued: int, now: float, keys_held: int = 0) -> ProviderSnapshot:
        rate = self.key_limits.rate
        rates = (self._rates.requests_per_minute, round(60 * rate.per_second) if rate.learned else None)
        # A circuit that is ready for a probe, with nobody to make one, says nothing about the provider today.
        holding = (model.breaker for model in list(self._own_key.models.values()) if model.breaker.delay(now))
        errors = sorted(self._errors.copy().values(), key=lambda each: each.at, reverse=True)
        current = next((each for each in errors if not each.recovered), None)
        return ProviderSnapshot(
            name=self.name,
            breaker=next(holding, self._last_heard).state(now),
            in_flight=len(self._grants),
            queued=queued,
            paused_for=round(max(0.0, rate.paused_until - now), 3),
            concurrency=int(min(self._places, rate.ceiling(now))),
            requests_per_minute=min(filter(None, rates), default=None),
            requests=self._requests,
            faults=dict(self._faults),
            last_error=errors[0].message if errors else None,
            keys_held=keys_held,
            current_error=current.message if current else None,
            current_error_age=round(now - current.at, 3) if current else None,
            tokens_per_minute=self._rates.tokens_per_minute,
            shared_among=self.share.among,
        )

    def _succeeded(self, model: _ModelAtKey, grant: _Grant, now: float) -> None:
        self._reached = self._genuine = True
        self._proven_level = max(self._proven_level, len(self._grants))
        self._served_since = min(self._served_since, now)
        grant.key.no_money = None
        grant.key.limits.rate.succeeded()
        model.breaker.succeeded(grant.at, now)

    def _failed(self, ticket: Ticket, grant: _Grant, outcome: TicketOutcome, now: float) -> None:
        key, cause = grant.key, Cause.of(ticket, outcome)
        self._faults[outcome.kind] += 1
        self._errors[ticket.model] = _Error(now, outcome.message, ticket.session, ticket.key)
        self._reached |= outcome.kind != "unreachable"
        self._genuine |= outcome.down
        if outcome.kind == "rate_limited" or outcome.retry_after:
            key.limits.pause_cause = cause
        if outcome.kind == "rate_limited":
            if key is self._own_key:
                self._proven_level, self._served_since = 0, math.inf
            key.limits.rate.refused(grant.at, outcome.retry_after, key.in_flight, now)
        elif outcome.retry_after:
            key.limits.rate.pause(outcome.retry_after, now)
        if outcome.kind == "out_of_money":
            key.no_money = (now + OUT_OF_MONEY_FOR, cause)
        if outcome.kind in OUTAGES:
            model = key.models[ticket.model]
            model.last_fault = cause
            if model.breaker.opened_at is None:
                model.failing_since = now if self._reached else grant.at
            model.breaker.failed(ticket.id, grant.at, now, never_reached=not self._reached)

    @property
    def _expected_back(self) -> bool:
        return self._genuine or "max_wait" in self.settings.model_fields_set

    def _longest_wait(self, ticket: Ticket, outage: Outage, now: float) -> float:
        limited = outage.kind == "rate_limited" or self._key(ticket.key, now).limits.rate.limited_since is not None
        if self._expected_back or limited or self.breaker(ticket, now).probing:  # a probe may be a long success
            return self.settings.max_wait
        return min(self.settings.max_wait, WAIT_IF_NEVER_WORKED if self._reached else WAIT_IF_NEVER_REACHED)

    def _model(self, name: str) -> _Model:
        return self._models.get(name) or self._models.setdefault(name, _Model())

    def _key(self, id: str, now: float) -> _Key:
        """Past `MOST_KEYS`, what was learned of the one longest unused is forgotten."""
        if not id:
            return self._own_key
        if (key := self._account_keys.get(id)) is None:
            key = self._account_keys[id] = _Key(KeyLimits(AdaptiveRate(gentle=self.settings.wire is None)))
            self._configure_key(key.limits, now)
            if len(self._account_keys) > MOST_KEYS:
                self._account_keys.popitem(last=False)
        self._account_keys.move_to_end(id)
        return key

    def _configure_key(self, limits: KeyLimits, now: float) -> None:
        limits.allowance.configure(self.share.of_rates(self.settings.key_limits or RateSettings()), now)
        limits.rate.trust((self._rates.requests_per_minute or 0) / 60)


def _wanted(ticket: Ticket) -> Amounts:
    return amounts(1, ticket.input_tokens, ticket.output_tokens)
