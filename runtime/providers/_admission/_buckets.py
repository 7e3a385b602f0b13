"""Token buckets, for the limits that are configured or that a server's headers state."""

from __future__ import annotations

import math

from runtime.providers._settings import RateSettings
from runtime.providers._wire import Measure, Quota

_REQUEST_BURST = 0.5  # seconds' worth: servers enforce a limit per minute second by second, and requests bunch up
_ROUNDING = 1e-9


class Bucket:
    """A token bucket, which starts full. An amount above its capacity goes when it is full, and leaves it in debt."""

    def __init__(self, rate: float, capacity: float) -> None:
        self.rate = rate
        self.capacity = capacity
        self._level = capacity
        self._at = -math.inf

    def level(self, now: float) -> float:
        return min(self.capacity, self._level + (now - self._at) * self.rate)

    def delay(self, amount: float, now: float) -> float:
        missing = min(amount, self.capacity) - self.level(now)
        return missing / self.rate if missing > _ROUNDING else 0.0

    def take(self, amount: float, now: float) -> None:
        """A negative amount gives back."""
        self.set(self.level(now) - amount, now)

    def set(self, level: float, now: float) -> None:
        self._level, self._at = level, now


Amounts = dict[Measure, float]


def amounts(requests: int, input_tokens: int, output_tokens: int) -> Amounts:
    return {
        "requests": requests,
        "tokens": input_tokens + output_tokens,
        "input-tokens": input_tokens,
        "output-tokens": output_tokens,
    }


class Allowance:
    """The buckets of one key, provider or model."""

    def __init__(self) -> None:
        self._buckets: dict[Measure, Bucket] = {}

    def configure(self, limits: RateSettings, now: float) -> None:
        """What was spent stays spent."""
        before, self._buckets = self._buckets, {}
        if per_minute := limits.requests_per_minute:
            self._buckets["requests"] = Bucket(per_minute / 60, max(1.0, per_minute / 60 * _REQUEST_BURST))
        if per_minute := limits.tokens_per_minute:
            self._buckets["tokens"] = Bucket(per_minute / 60, per_minute)
        for measure in before.keys() & self._buckets.keys():
            self._buckets[measure].set(before[measure].level(now), now)

    def adopt(self, quota: Quota, spent_since: float, now: float) -> None:
        """Believe the server, less what we have sent since the request that it was answering."""
        used = quota.limit - quota.remaining
        reset = quota.reset if used and quota.reset else 0.0
        rate = used / reset if reset else 0.0
        if reset <= 60:  # resets are rounded up, so a small use would suggest a refill that takes hours
            rate = max(rate, quota.limit / 60)
        bucket = self._buckets[quota.measure] = Bucket(rate, quota.limit)
        bucket.set(max(quota.remaining - spent_since, -quota.limit), now)

    def delay(self, wanted: Amounts, now: float) -> float:
        if not self._buckets:
            return 0.0
        return max(bucket.delay(wanted[measure], now) for measure, bucket in self._buckets.items())

    def take(self, wanted: Amounts, now: float) -> None:
        for measure, bucket in self._buckets.items():
            bucket.take(wanted[measure], now)
