"""Puts a runtime's parts together, and runs them as one supervision tree."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from actors import Ref, StartFailed
from actors.lowlevel import virtual_clock
from registry import Crash, Registry
from runtime._application import Application
from runtime._clock import Clock
from runtime._collector import collecting_less_often
from runtime._deps import open_deps
from runtime._keys import is_system_key, system_key
from runtime._shared_limits import SharedLimits
from runtime.agents import Agent, RunSettings, with_built_in_roles
from runtime.calls import Caller, DayBudget, Links, Reservable, Services, SharedDayBudget
from runtime.config import Config, secret_variables
from runtime.control import LocalOperations, Operations, control_spec, tracing
from runtime.errors import BeamtreeError
from runtime.events import Change, Event, EventBus
from runtime.journal import Journal, JournalSettings, open_journal
from runtime.providers import Admission, Providers
from runtime.replicas import Replicas
from runtime.schedules import Scheduler
from runtime.sessions import DURABLE_ACTORS, TEAM, Sessions
from runtime.tools import Toolbox, import_object
from supervisors import ChildSpec, DynamicSupervisor, Supervisor, supervise

if TYPE_CHECKING:
    from runtime.durable import Operation
    from runtime.durable_actors import DurableActors

CHILDREN = system_key("children")
LOCAL_MODEL = ("local",)
_VIRTUAL_LEASE = 86_400.0


@dataclass(frozen=True, slots=True)
class Parts:
    """What a host, a cluster or a test gives a runtime. It makes its own for each that is None."""

    journal: Journal | None = None
    admission: Admission | None = None
    day: Reservable | None = None
    wait_confirmed: Callable[[], Awaitable[None]] | None = None
    front: Callable[[LocalOperations], Operations] | None = None
    """What the control API serves in place of this process's own operations."""
    clock: Clock | None = None
    place: Callable[[str | None], str | None] | None = None
    """Makes it a cluster's head, which takes no session itself. See `Directory.place`."""
    head: str | None = None
    """Makes it a worker of that head. Its first heartbeat says so, or the head would take it for a peer."""
    shares_journal: bool = True
    """Whether other runtimes may be using `journal`."""
    deps: object = None
    new_providers: Callable[..., Providers] = Providers
    new_toolbox: Callable[..., Toolbox] = Toolbox
    on_step: Callable[[Caller, Operation], None] | None = None


@dataclass(frozen=True, slots=True)
class Tree:
    """A running runtime: its root supervisor, and the services under it."""

    root: Ref[Supervisor]
    services: Services
    sessions: Sessions
    operations: LocalOperations
    application: Application
    scheduler: Scheduler
    durable_actors: Callable[[], DurableActors]
    """They are imported when first used."""

    async def reconfigure(self, config: Config) -> None:
        settings = run_settings(config)  # first, since making a middleware may fail
        async with self.application.reconfiguring(config):
            await self.services.providers.reconfigure(config.providers)
            await self.services.toolbox.reconfigure(config.mcp)
            self.sessions.directory.configure(settings, config.teams)
            await self.scheduler.configure(config.schedules)
        _offer(self.sessions, self.application)


@asynccontextmanager
async def running_tree(
    current: Callable[[], Config], registry: Registry, bus: EventBus, *, resume: bool, parts: Parts
) -> AsyncIterator[Tree]:
    """Children stop in reverse order, so the control API answers until the very end."""
    config, clock = current(), parts.clock or Clock()
    shared = parts.shares_journal if parts.journal is not None else config.journal.postgres_url() is not None
    virtual = virtual_clock() is not None
    settings = for_virtual_time(config.journal) if virtual and not shared else config.journal
    application = Application(config, registry)
    async with AsyncExitStack() as stack:
        stack.enter_context(collecting_less_often())
        stack.callback(bus.close)
        stack.enter_context(tracing(bus))
        stack.callback(registry.on_crash(partial(_publish_crash, bus)))
        journal, storage = parts.journal, list[ChildSpec[Any]]()
        if journal is None:
            folder = config.runtime.state_dir
            opening = open_journal(settings, folder, registry, now=clock.now, threaded=not virtual)
            owned = await stack.enter_async_context(opening)
            journal, storage = owned, [owned.child_spec()]
        deps = parts.deps
        if deps is None and config.runtime.deps and not parts.front:  # a cluster's head runs no tool
            deps = await open_deps(config.runtime.deps, config.folder, stack)
        load = partial(import_object, search_path=config.folder)
        providers = parts.new_providers(config.providers, registry, parts.admission, load=load)
        toolbox = parts.new_toolbox(config.mcp, registry, config.folder)
        replicas = Replicas(journal, clock, shared=shared or parts.place is not None)  # a head has its workers
        replicas.update(head=replicas.own.name if parts.place else parts.head)
        bus.progress.may_miss = replicas.shared
        bus.progress.watch = partial(_watch, replicas)
        if shared and providers.dispatchers:  # a cluster's workers have none
            SharedLimits(providers.dispatchers, replicas, lasting=resume or parts.front is not None)
        day = parts.day or (SharedDayBudget(journal, clock, replicas) if shared else DayBudget(journal, clock))
        services = Services(
            registry=registry,
            journal=journal,
            clock=clock,
            replicas=replicas,
            providers=providers,
            toolbox=toolbox,
            bus=bus,
            day=day,
            deps=deps,
            on_step=parts.on_step,
            wait_confirmed=parts.wait_confirmed,
        )
        sessions = Sessions(services, run_settings(config), config.teams)
        _offer(sessions, application)
        if parts.place:
            sessions.directory.place = parts.place

        @cache
        def durable_actors() -> DurableActors:
            from runtime.durable_actors import DurableActors

            return DurableActors(sessions.directory, lambda: application.durable)

        sessions.directory.new_actor_run = lambda id: durable_actors().new_run(id)
        DURABLE_ACTORS[registry] = durable_actors
        stack.callback(DURABLE_ACTORS.pop, registry, None)
        if not parts.front:  # a cluster's head does so once it has workers to ask
            bus.on_subscribe = sessions.directory.note_subscriber
        if shared and parts.head is None:  # a worker's subscribers are on its head
            from runtime.streams import Relay

            bus.relay = Relay(sessions.directory).add
        scheduler = Scheduler(services, config.schedules, fires=resume or parts.front is not None)
        operations = LocalOperations(
            registry=registry,
            sessions=sessions,
            scheduler=scheduler,
            providers=providers,
            bus=bus,
            config=current,
            temporary=not resume,
            shows_parked=parts.admission is None,  # a cluster's head shows them for all its workers
            shared=shared,
        )
        if replicas.shared:  # the others' calls must find them
            _ = durable_actors(), operations.erasure
        served = parts.front(operations) if parts.front else operations
        children = [
            control_spec(served, config.runtime.state_dir, config.http, shared=shared),
            *storage,
            *replicas.child_specs(),
            providers.child_spec(),
            toolbox.child_spec(),
            application.child_spec(),
            DynamicSupervisor.spec(CHILDREN, restart="transient", significant=True),
            sessions.child_spec(lease=settings.lease, resume=resume),
        ]

        def release_waiters(*_: object) -> None:
            sessions.close()
            if durable_actors.cache_info().currsize:
                durable_actors().close()
            bus.close()

        try:
            spec = Supervisor.spec(
                system_key("root"), children, max_restarts=20, auto_shutdown="any_significant", on_exit=release_waiters
            )
            root = await stack.enter_async_context(supervise(spec, registry))
        except StartFailed as error:
            raise _cause_of(error) from None
        stack.callback(replicas.begin_leaving)
        stack.callback(sessions.begin_drain)
        await replicas.wait_listed()
        if resume:  # a cluster's head starts it once it has workers
            await scheduler.start(root, sessions)
        yield Tree(root, services, sessions, operations, application, scheduler, durable_actors)


def _offer(sessions: Sessions, application: Application) -> None:
    """Tell the other replicas which runs this one can take."""
    teams = (TEAM + name for name in sessions.directory.configuration().teams)
    sessions.directory.environment.replicas.update(offers=(*sessions.roles, *teams, *application.durable))


def _watch(replicas: Replicas, run: str, note: Callable[[Change], None]) -> AbstractContextManager[None]:
    return replicas.watches.watching(run, lambda ended: note("end" if ended else "commit"), every_commit=True)


def for_virtual_time(settings: JournalSettings) -> JournalSettings:
    """A runtime with a journal to itself needs no short lease, and renewing one would be most of a long wait's work."""
    return settings if "lease" in settings.model_fields_set else settings.model_copy(update={"lease": _VIRTUAL_LEASE})


def _publish_crash(bus: EventBus, crash: Crash) -> None:
    """For users' actors. An agent's crash has an event of its own, with its run."""
    if not (is_system_key(crash.key) or issubclass(crash.cls, Agent)):
        data = {
            "class": crash.cls.__name__,
            "reason": str(crash.reason),
            "handler": crash.handler,
            "action": crash.action,
            "supervisor": crash.supervisor and str(crash.supervisor),
        }
        bus.publish_nowait(Event("actor_crashed", crash.key.session, key=str(crash.key), data=data))


def run_settings(config: Config) -> RunSettings:
    roles, model = with_built_in_roles(config.roles), config.runtime.model or LOCAL_MODEL
    return RunSettings(
        roles,
        config.limits,
        model,
        config.folder,
        on_busy=config.runtime.on_busy,
        middleware=_middleware(config),
        secret_variables=secret_variables(config),
    )


def _middleware(config: Config) -> Callable[[Iterable[str]], Links] | None:
    by_role = {name: role.middleware for name, role in config.roles.items() if role.middleware}
    if not (config.runtime.middleware or by_role):
        return None
    from runtime.middleware import Stacks

    return Stacks(config.runtime.middleware, by_role, config.folder).for_roles


def _cause_of(error: StartFailed) -> Exception:
    """The error that names the remedy, such as a port in use, from under the supervisors that passed it up."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, BeamtreeError):
        cause = cause.__cause__
    return cause or error
