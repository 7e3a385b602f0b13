"""Finds a key's limits from its 429s.

Requests leave at a rate that grows for as long as they have to wait for it: slowly at first, then ever faster. A 429
starts an episode: everybody pauses, and the rate drops to about what the server was just seen to take. The
other 429s of that episode, whose requests were already on their way, only lengthen the pause.

Most servers keep a token bucket, which fills while we pause. So once two episodes have measured the rate, the requests
that a pause held back are made up at twice that rate. A server that refuses this is not asked to again.

A server that limits concurrency, not rate, gives itself away by refusing twice with the same number in flight. That
number then becomes a ceiling, which rises in the same way.

Light traffic never tests the rate, so each stray 429 would lower it for good. A minute without one ends the caution.
"""

from __future__ import annotations

import math
from collections import deque

from runtime.providers._admission._buckets import Bucket
from supervisors import Backoff

FIRST_RATE, FIRST_BURST = 50.0, 32.0
SLOWEST, FASTEST = 0.5, 100_000.0
LONGEST_PAUSE = 3600.0
_FIRST_DOUBLING, _RATE_DOUBLING, _CEILING_DOUBLING = 0.5, 10.0, 20.0  # seconds
_BURST_SECONDS = 0.1
_MARGIN = 0.9
_RAMP_MARGIN = 1.3  # the slow beginning of a steep ramp makes the server look slower than it is
_STEEPEST_DROP = 4  # one stray 429 says little about the limit
_CATCH_UP_JUDGED_AFTER = 3  # pauses: the pause itself, the catching up, and as long again
_CAUTION_LASTS = 60.0
_MEMORY = 10.0  # seconds of traffic from which the server's rate is judged
_BACKOFF = Backoff(0.25, 30.0, jitter=0)  # for a 429 that names no wait; it grows with each episode until a success


def _growth(seconds: float, doubling: float) -> float:
    return float(2 ** min((seconds / doubling) ** 2, 30))


class AdaptiveRate:
    """The rate at which one key's requests leave. With `gentle` false, nothing is paced before the first 429."""

    def __init__(self, *, gentle: bool = True) -> None:
        self.paused_until = -math.inf
        self.limited_since: float | None = None  # the first 429 since the last success
        self.learned = False
        self._base = self._first_rate = FIRST_RATE if gentle else FASTEST
        self._strain = 0.0  # seconds for which the rate has held requests back since it was last set
        self._bucket = Bucket(self._base, max(FIRST_BURST, self._base * _BURST_SECONDS))
        self._sent: deque[float] = deque()
        self._episode_began = -math.inf
        self._default_pause = _BACKOFF.initial
        self._in_flight_then = self._in_flight_now = 0  # the least in flight at the last episode's 429s, and this one's
        self._ceiling: int | None = None
        self._server_refills = True
        self._arrears = 0.0  # requests that the last pause held back, and that are not yet made up
        self._catching_up_until = -math.inf

    @property
    def per_second(self) -> float:
        return self._bucket.rate

    def trust(self, rate: float) -> None:
        """A configured rate need not be felt for, though a 429 still overrules it."""
        self._first_rate = max(self._first_rate, rate)
        if not self.learned and rate > self.per_second:
            self._base, self._strain = rate, 0.0
            self._set_rate(rate)

    def ceiling(self, now: float) -> float:
        if self._ceiling is None:
            return math.inf
        return math.floor(self._ceiling * _growth(now - self._episode_began, _CEILING_DOUBLING))

    def delay(self, now: float) -> float:
        return self.paused_until - now if now < self.paused_until else self._bucket.delay(1, now)

    def sent(self, now: float) -> None:
        if self.learned and now >= self.paused_until + _CAUTION_LASTS:
            self._start_again(now)
        made_up = min(self._arrears, 0.5)
        self._arrears -= made_up
        self._bucket.take(1 - made_up, now)
        self._sent.append(now)
        while self._sent[0] < now - _MEMORY:
            self._sent.popleft()
        if self._bucket.level(now) < self._bucket.capacity / 2:
            self._strain += 1 / self.per_second
            self._set_rate(self._base * _growth(self._strain, _RATE_DOUBLING if self.learned else _FIRST_DOUBLING))

    def succeeded(self) -> None:
        self.limited_since, self._default_pause = None, _BACKOFF.initial

    def pause(self, seconds: float, now: float) -> None:
        """Afterwards requests leave one by one, since the bucket is then all but empty."""
        self.paused_until = max(self.paused_until, now + min(seconds, LONGEST_PAUSE))
        self._bucket.set(min(1.0, seconds * self.per_second), self.paused_until)
        if self.limited_since is None:
            self.limited_since = now

    def refused(self, sent_at: float, retry_after: float | None, others_in_flight: int, now: float) -> None:
        """A request got a 429."""
        begins_episode = sent_at > self._episode_began
        if begins_episode:
            self._episode_began, self._ceiling = now, None
            self._default_pause = _BACKOFF.after(self._default_pause)
            self._in_flight_then, self._in_flight_now = self._in_flight_now, others_in_flight
        self._in_flight_now = min(self._in_flight_now, others_in_flight)
        if 0 < others_in_flight == self._in_flight_then:
            self._ceiling = others_in_flight
        if retry_after is None:
            retry_after = self._default_pause
        if begins_episode:
            self._slow_down(retry_after, now)
        self.pause(retry_after, now)

    def _start_again(self, now: float) -> None:
        self.learned, self._base, self._strain = False, max(self.per_second, self._first_rate), 0.0
        self._server_refills, self._arrears, self._catching_up_until = True, 0.0, -math.inf
        self._set_rate(self._base)
        self._bucket.set(self._bucket.capacity, now)

    def _slow_down(self, pause: float, now: float) -> None:
        rate, too_eager = self.per_second, now < self._catching_up_until
        self._arrears, self._catching_up_until = 0.0, -math.inf
        if too_eager:
            self._server_refills = False
        elif self._ceiling is None:
            seen = len(self._sent) / max(now - self._sent[0] + pause, _BURST_SECONDS) if self._sent else 0.0
            ramped = not self.learned or rate > 2 * self._base
            wanted = min(_MARGIN * rate, (_RAMP_MARGIN if ramped else _MARGIN) * seen)
            rate = max(wanted, min(rate, FIRST_RATE) / _STEEPEST_DROP, SLOWEST)
            if self._server_refills and not ramped:
                self._arrears, self._catching_up_until = rate * pause, now + _CATCH_UP_JUDGED_AFTER * pause
        self.learned, self._base, self._strain = True, rate, 0.0
        self._sent.clear()
        self._set_rate(rate)

    def _set_rate(self, rate: float) -> None:
        self._bucket.rate = rate = min(rate, FASTEST)
        self._bucket.capacity = max(1.5 if self.learned else FIRST_BURST, rate * _BURST_SECONDS)
