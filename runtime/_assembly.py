"""Puts a runtime's parts together, and runs them as one supervision tree."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

from actors import Ref, StartFailed
from registry import Registry
from runtime._collector import collecting_less_often
from runtime._keys import system_key
from runtime.agents import Catalog, DayBudget, Purse, Services, with_built_in_roles
from runtime.config import Config
from runtime.control import LocalOperations, Operations, control_spec, tracing
from runtime.errors import BeamtreeError
from runtime.events import EventBus
from runtime.journal import Journal, open_journal
from runtime.providers import Admission, Providers
from runtime.sessions import Sessions
from runtime.tools import Toolbox
from supervisors import ChildSpec, DynamicSupervisor, Supervisor, supervise

CHILDREN = system_key("children")
LOCAL_MODEL = ("local",)


@dataclass(frozen=True, slots=True)
class Parts:
    """What a cluster or a test gives a runtime. It makes its own for each that is None."""

    journal: Journal | None = None
    admission: Admission | None = None
    day: Purse | None = None
    front: Callable[[LocalOperations], Operations] | None = None
    """What the control API serves in place of this process's own operations."""


@dataclass(frozen=True, slots=True)
class Tree:
    root: Ref[Supervisor]
    services: Services
    sessions: Sessions
    operations: LocalOperations

    async def reconfigure(self, config: Config) -> None:
        await self.services.providers.reconfigure(config.providers)
        await self.services.toolbox.reconfigure(config.mcp)
        self.sessions.reconfigure(_catalog(config), config.teams)


@asynccontextmanager
async def running_tree(
    current: Callable[[], Config], registry: Registry, bus: EventBus, *, resume: bool, parts: Parts
) -> AsyncIterator[Tree]:
    """Children stop in reverse order, so the control API answers until the very end."""
    config = current()
    async with AsyncExitStack() as stack:
        stack.enter_context(collecting_less_often())
        stack.callback(bus.close)
        stack.enter_context(tracing(bus))
        journal, storage = parts.journal, list[ChildSpec[Any]]()
        if journal is None:
            owned = await stack.enter_async_context(open_journal(config.journal, config.runtime.state_dir, registry))
            journal, storage = owned, [owned.child_spec()]
        providers = Providers(config.providers, registry, parts.admission)
        toolbox = Toolbox(config.mcp, registry, config.folder)
        services = Services(registry, journal, providers, toolbox, bus, parts.day or DayBudget(journal))
        sessions = Sessions(services, _catalog(config), config.teams)
        operations = LocalOperations(
            registry=registry,
            sessions=sessions,
            providers=providers,
            bus=bus,
            config=current,
            temporary=not resume,
        )
        served = parts.front(operations) if parts.front else operations
        children = [
            control_spec(served, config.runtime.state_dir, config.http),
            *storage,
            providers.child_spec(),
            toolbox.child_spec(),
            DynamicSupervisor.spec(CHILDREN),
            sessions.child_spec(lease=config.journal.lease, resume=resume),
        ]

        def release_waiters(*_: object) -> None:
            sessions.close()
            bus.close()

        try:
            spec = Supervisor.spec(system_key("root"), children, max_restarts=20, on_exit=release_waiters)
            root = await stack.enter_async_context(supervise(spec, registry))
        except StartFailed as error:
            raise _cause_of(error) from None
        stack.callback(sessions.begin_drain)
        yield Tree(root, services, sessions, operations)


def _catalog(config: Config) -> Catalog:
    return Catalog(with_built_in_roles(config.roles), config.limits, config.runtime.model or LOCAL_MODEL, config.folder)


def _cause_of(error: StartFailed) -> Exception:
    """The error that names the remedy, such as a port in use, from under the supervisors that passed it up."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, BeamtreeError):
        cause = cause.__cause__
    return cause or error
