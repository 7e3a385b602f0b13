"""What every durable process of one runtime works with."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from registry import Registry
from runtime._clock import Clock
from runtime._signals import Condition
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


@dataclass(frozen=True, slots=True, kw_only=True)
class Environment:
    registry: Registry
    journal: Journal
    clock: Clock
    drain: Drain = field(default_factory=Drain)
    wait_confirmed: Callable[[], Awaitable[None]] | None = None
    """For a runtime that another may give up for dead. Returns once it is known that this has not happened."""
