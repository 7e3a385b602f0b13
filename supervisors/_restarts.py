"""The rules for restarting: how often, and how soon. They take the time as an argument."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class RestartBudget:
    """At most `max_restarts` restarts in any `max_seconds`."""

    max_restarts: int = 3
    max_seconds: float = 5.0

    def __post_init__(self) -> None:
        if not self.max_restarts >= 0:
            raise ValueError(f"max_restarts must be 0 or more, not {self.max_restarts!r}")
        if not self.max_seconds > 0:
            raise ValueError(f"max_seconds must be more than 0, not {self.max_seconds!r}")

    def __str__(self) -> str:
        return f"{self.max_restarts} restarts in {self.max_seconds:g} s"


class RestartWindow:
    """The recent restarts that count against one budget."""

    __slots__ = ("_budget", "_times")

    def __init__(self, budget: RestartBudget) -> None:
        self._budget = budget
        self._times: deque[float] = deque()

    def spend(self, now: float) -> bool:
        """Count a restart, and return whether the budget allows it."""
        self._times.append(now)
        while now - self._times[0] > self._budget.max_seconds:
            self._times.popleft()
        return len(self._times) <= self._budget.max_restarts


@dataclass(frozen=True, slots=True)
class Backoff:
    """Wait `initial` seconds before a restart, and `factor` times longer after each further failure.

    A random part of each wait, up to the fraction `jitter`, is left out. A child that stays up for `maximum`
    seconds begins again at `initial`.
    """

    initial: float = 0.1
    maximum: float = 30.0
    factor: float = 2.0
    jitter: float = 0.25

    def __post_init__(self) -> None:
        if not 0 < self.initial <= self.maximum:
            raise ValueError(f"a backoff needs 0 < initial <= maximum, not {self.initial!r} and {self.maximum!r}")
        if not self.factor >= 1:
            raise ValueError(f"factor must be 1 or more, not {self.factor!r}")
        if not 0 <= self.jitter <= 1:
            raise ValueError(f"jitter must be from 0 to 1, not {self.jitter!r}")

    def after(self, previous: float, uptime: float = 0.0) -> float:
        """The next wait, before jitter. `previous` is the last one, or 0."""
        if not previous or uptime >= self.maximum:
            return self.initial
        return min(self.maximum, previous * self.factor)
