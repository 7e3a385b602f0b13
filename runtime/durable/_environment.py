"""What every durable process of one runtime works with."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from registry import Registry
from runtime._clock import Clock
from runtime._signals import Condition
from runtime.durable._slots import Slots
from runtime.journal import Journal
from runtime.replicas import Replicas


class Drain:
    """The work that an orderly stop waits for, each piece by its task or its commit. Once `begun`, no more begins."""

    def __init__(self) -> None:
        self.begun = False
        self._under_way: dict[object, str] = {}
        self._emptied = Condition()

    def enter(self, task: object, session: str) -> None:
        self._under_way[task] = session

    def sessions(self) -> set[str]:
        """The sessions that have work under way."""
        return set(self._under_way.values())

    def leave(self, task: object) -> None:
        self._under_way.pop(task, None)
        if not self._under_way:
            self._emptied.notify()

    async def finish(self) -> None:
        self.begun = True
        while self._under_way:
            await self._emptied.wait()


@dataclass(frozen=True, slots=True, kw_only=True)
class Environment:
    """The services that all the processes of a runtime share."""

    registry: Registry
    journal: Journal
    clock: Clock
    replicas: Replicas
    drain: Drain = field(default_factory=Drain)
    slots: Slots = field(default_factory=Slots)
    wait_confirmed: Callable[[], Awaitable[None]] | None = None
    """For a runtime that another may give up for dead. Returns once it is known that this has not happened."""
