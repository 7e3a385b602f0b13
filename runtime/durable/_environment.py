"""What every durable process of one runtime works with."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from registry import Registry
from runtime._clock import Clock
from runtime._signals import Condition
from runtime.durable._slots import Slots
from runtime.journal import Journal


class Drain:
    """The work that an orderly stop waits for, each piece by the task that does it. Once `begun`, no more begins."""

    def __init__(self) -> None:
        self.begun = False
        self._under_way: set[object] = set()
        self._quiet = Condition()

    def enter(self, task: object) -> None:
        self._under_way.add(task)

    def leave(self, task: object) -> None:
        self._under_way.discard(task)
        if not self._under_way:
            self._quiet.notify()

    async def finish(self) -> None:
        self.begun = True
        while self._under_way:
            await self._quiet.wait()


class LeaseTerm:
    """Until when this process's leases are sure to last. After a pause, it may not have heard that they are lost."""

    def __init__(self) -> None:
        self._until = math.inf
        self._renewed = Condition()

    def extend(self, until: float) -> None:
        """Call it once the sessions that have passed to others are marked as lost."""
        self._until = until
        self._renewed.notify()

    async def wait_current(self, clock: Clock) -> None:
        """Returns without yielding, unless a renewal is overdue."""
        while clock.now() >= self._until:
            await self._renewed.wait()


@dataclass(frozen=True, slots=True, kw_only=True)
class Environment:
    registry: Registry
    journal: Journal
    clock: Clock
    drain: Drain = field(default_factory=Drain)
    slots: Slots = field(default_factory=Slots)
    lease_term: LeaseTerm = field(default_factory=LeaseTerm)
    wait_confirmed: Callable[[], Awaitable[None]] | None = None
    """For a runtime that another may give up for dead. Returns once it is known that this has not happened."""
