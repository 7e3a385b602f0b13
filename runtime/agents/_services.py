"""What every agent of one runtime works with."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from registry import Registry
from runtime._signals import Pulse
from runtime.agents._budget import Purse
from runtime.agents._limits import Limits
from runtime.agents._role import Role
from runtime.events import EventBus
from runtime.journal import Journal
from runtime.providers import Providers
from runtime.tools import Toolbox


@dataclass(frozen=True, slots=True)
class Catalog:
    """The settings that a reload replaces. A run keeps those that it began with."""

    roles: Mapping[str, Role]
    limits: Limits
    model: tuple[str, ...]
    search_path: Path | None = None
    instructions: str = ""


class Drain:
    """Knows which steps are under way, each by the task that takes it. Once it has begun, no other step does."""

    def __init__(self) -> None:
        self.begun = False
        self._under_way: set[object] = set()
        self._quiet = Pulse()

    def enter(self, step: object) -> None:
        self._under_way.add(step)

    def leave(self, step: object) -> None:
        self._under_way.discard(step)
        if not self._under_way:
            self._quiet.notify()

    async def finish(self) -> None:
        self.begun = True
        while self._under_way:
            await self._quiet.wait()


@dataclass(frozen=True, slots=True)
class Services:
    registry: Registry
    journal: Journal
    providers: Providers
    toolbox: Toolbox
    bus: EventBus
    day: Purse
    drain: Drain = field(default_factory=Drain)
