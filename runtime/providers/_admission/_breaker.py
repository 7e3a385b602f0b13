"""The circuit breaker. Each model has its own, since one can be overloaded while its fallback next door is well.

closed     --  a run of faults, when at least half of recent requests failed  -->  open
open       --  the cool-down passes, and one request goes as a probe          -->  half_open
half_open  --  the probe succeeds                                             -->  closed
half_open  --  the probe fails: the cool-down doubles                         -->  open
half_open  --  the probe is cancelled, hangs or proves nothing                -->  the next request probes
"""

from __future__ import annotations

from collections import deque
from typing import Literal

RUN_OF_FAULTS = 5
FIRST_COOL_DOWN, LONGEST_COOL_DOWN = 1.0, 10.0
PROBE_LEASE = 30.0
_RECENT_SECONDS, _RECENT_REQUESTS = 10.0, 20


class Breaker:
    """A circuit that opens when requests keep failing, then lets one probe through at a time until one succeeds."""

    def __init__(self) -> None:
        self.opened_at: float | None = None
        self._changed_at = float("-inf")
        self._recent: deque[tuple[float, bool]] = deque(maxlen=_RECENT_REQUESTS)  # (when, failed)
        self._run = 0
        self._cool_down = FIRST_COOL_DOWN
        self._next_probe = 0.0
        self._probe: str | None = None

    @property
    def probing(self) -> bool:
        return self._probe is not None

    def state(self, now: float) -> Literal["closed", "open", "half_open"]:
        if self.opened_at is None:
            return "closed"
        return "half_open" if self._probe or now >= self._next_probe else "open"

    def delay(self, now: float) -> float:
        return 0.0 if self.opened_at is None else max(0.0, self._next_probe - now)

    def sent(self, request: str, now: float) -> None:
        if self.opened_at is not None:
            self._probe, self._next_probe = request, now + PROBE_LEASE

    def succeeded(self, sent_at: float, now: float) -> None:
        if self.opened_at is None:
            self._run = 0
            self._recent.append((now, False))
        elif sent_at > self._changed_at:  # a stream from before the outage says nothing about new requests
            self.opened_at, self._probe, self._changed_at = None, None, now
            self._run, self._cool_down = 0, FIRST_COOL_DOWN
            self._recent.clear()

    def failed(self, request: str, sent_at: float, now: float, *, never_reached: bool = False) -> None:
        """A server that was `never_reached` gets no benefit of the doubt, and frequent probes."""
        if request == self._probe:
            self._cool_down = FIRST_COOL_DOWN if never_reached else min(2 * self._cool_down, LONGEST_COOL_DOWN)
            self._probe, self._next_probe = None, now + self._cool_down
        elif self.opened_at is None and sent_at >= self._changed_at:
            self._run += 1
            self._recent.append((now, True))
            recent = [failed for when, failed in self._recent if when >= now - _RECENT_SECONDS]
            if never_reached or (self._run >= RUN_OF_FAULTS and 2 * sum(recent) >= len(recent)):
                self.opened_at = self._changed_at = now
                self._next_probe = now + self._cool_down

    def withdrawn(self, request: str, now: float) -> None:
        """The request ended without a verdict on the server's health."""
        if request == self._probe:
            self._probe, self._next_probe = None, now
