"""The actors that the config names. They start in order with the runtime, stop in reverse, and follow a reload."""

from __future__ import annotations

import asyncio
import traceback
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from actors import StartFailed, Stop
from registry import Registry
from runtime._keys import ACTORS
from runtime.config import ActorSettings, Config, actor_specs, durable_classes
from runtime.control import users_line
from runtime.errors import BeamtreeError
from supervisors import ChildError, ChildSpec, Supervisor, delete_child, start_child, terminate_child
from supervisors.lowlevel import SUPERVISOR_DEFAULTS, reorder_children, restore_child


@dataclass(frozen=True, slots=True)
class _NamedActor:
    settings: ActorSettings
    spec: ChildSpec[Any]


class Application:
    """The actors that the config names, and their changes on a reload. Raises ConfigError for a bad one."""

    def __init__(self, config: Config, registry: Registry) -> None:
        self.entries = _entries(config)
        self.durable = durable_classes(config)
        self._supervisor = registry.via(ACTORS, ApplicationSupervisor)
        self._reloading = asyncio.Lock()

    def child_spec(self) -> ChildSpec[ApplicationSupervisor]:
        """It is significant, so an actor that escalates takes the runtime down."""
        options = SUPERVISOR_DEFAULTS | {"restart": "transient", "significant": True}
        return ChildSpec(ApplicationSupervisor, ACTORS, (self,), **options)

    @asynccontextmanager
    async def reconfiguring(self, config: Config) -> AsyncIterator[None]:
        """Stop the actors that are gone or changed, and start the new ones. The others are left alone.

        If one does not start ("actor_failed"), or the block raises, the old ones are put back.
        """
        async with self._reloading, AsyncExitStack() as undo:
            old, new = self.entries, await asyncio.to_thread(_entries, config) if config.actors else {}
            # By settings, since a function's ChildSpec may hold fresh objects each time.
            same = {name: old[name] for name in old if name in new and old[name].settings == new[name].settings}
            undo.push_async_callback(self._adopt, old)
            self.entries = same  # what a supervisor that is killed meanwhile starts with
            for name in reversed([name for name in old if name not in same]):
                undo.push_async_callback(self._put_back, old[name].spec)
                await self._remove(old[name].spec)
            for name in [name for name in new if name not in same]:
                undo.push_async_callback(self._remove, new[name].spec)
                await self._start(name, new[name].spec)
            await self._adopt(new | same)
            yield
            self.durable = durable_classes(config)
            undo.pop_all()

    async def _adopt(self, entries: dict[str, _NamedActor]) -> None:
        self.entries = entries
        await reorder_children(self._supervisor, [entry.spec.key for entry in entries.values()])

    async def _start(self, name: str, spec: ChildSpec[Any]) -> None:
        try:
            await start_child(self._supervisor, spec)
        except (StartFailed, ChildError) as error:
            if not (isinstance(error, ChildError) and error.kind == "ignored"):
                raise _start_failure(name, error) from error

    async def _put_back(self, spec: ChildSpec[Any]) -> None:
        await self._remove(spec)
        await restore_child(self._supervisor, spec)

    async def _remove(self, spec: ChildSpec[Any]) -> None:
        with suppress(ChildError):  # a temporary one is forgotten as it ends
            await terminate_child(self._supervisor, spec.key)
            await delete_child(self._supervisor, spec.key)


class ApplicationSupervisor(Supervisor):
    """Their supervisor. It reads the list at each start, since a reload may have changed it."""

    def __init__(self, application: Application) -> None:
        self._entries = application.entries
        super().__init__([entry.spec for entry in self._entries.values()])

    async def init(self) -> None:
        try:
            await super().init()
        except Stop as stop:
            if not isinstance(error := stop.reason.exception, StartFailed | ChildError):
                raise
            raise _start_failure(_culprit(self._entries, error), error) from None


def _entries(config: Config) -> dict[str, _NamedActor]:
    return {name: _NamedActor(config.actors[name], spec) for name, spec in actor_specs(config).items()}


def _culprit(entries: Mapping[str, _NamedActor], error: StartFailed | ChildError) -> str:
    about = error.name if isinstance(error, StartFailed) else str(error)
    return next((name for name, entry in entries.items() if f"{about} ".startswith(f"{entry.spec.key} ")), about)


def _start_failure(name: str, error: Exception) -> BeamtreeError:
    """It names the innermost actor that failed, and the user's line: no crash report is written for a first start."""
    cause: BaseException | None = error
    innermost = error
    while isinstance(cause, StartFailed | ChildError):
        innermost, cause = cause, cause.__cause__
    frames = traceback.extract_tb(cause.__traceback__) if cause else []
    line = users_line([f"{frame.filename}:{frame.lineno} in {frame.name}" for frame in frames])
    is_clash = isinstance(innermost, ChildError) and innermost.kind == "already_started"
    more = "; give each actor a key of its own" if is_clash else f", at {line}" if line else ""
    failure = BeamtreeError("actor_failed", f"actors.{name}: {innermost}{more}")
    failure.__cause__ = error
    return failure
