"""What every agent of one runtime works with."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from registry import Registry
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
    """Counts the steps under way. Once it has begun, no other step does."""

    def __init__(self) -> None:
        self.begun = False
        self._under_way = 0
        self._quiet = asyncio.Event()

    @contextmanager
    def step(self) -> Iterator[None]:
        self._under_way += 1
        try:
            yield
        finally:
            self._under_way -= 1
            if self.begun and not self._under_way:
                self._quiet.set()

    async def finish(self) -> None:
        self.begun = True
        if self._under_way:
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
