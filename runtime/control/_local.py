"""The operations of the runtime in this process.

Those that only observe run on the caller's own thread, so they answer while the event loop is frozen. Those that act
are handed to the loop.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self, cast

from registry import Registry
from runtime._keys import APP_SESSION, is_system_key
from runtime.config import Config
from runtime.control import _events, answers
from runtime.control import operations as ops
from runtime.control._actions import Actions
from runtime.control._actor import CONTROL
from runtime.control._arguments import check_amounts, parse_key
from runtime.control._health import HealthCheck
from runtime.control._inspection import traced
from runtime.control._main_loop import MainLoop
from runtime.control._observer import Observer
from runtime.control._owners import Owners
from runtime.control._reload import Reloader
from runtime.control._runs import list_runs, search_for
from runtime.control._why import through_queue
from runtime.errors import UsageError
from runtime.events import EventBus
from runtime.providers import Providers
from runtime.schedules import Scheduler
from runtime.sessions import Match, Sessions

if TYPE_CHECKING:
    from runtime._erasure import Erasure
    from runtime.control._steps import StepReaders

_POLL_EVERY = 0.05


class LocalOperations:
    """The `Operations` of this process. Build it on the loop. The control actor enters it, which runs the watchdog.

    Attributes:
        loop: The runtime's loop, for callers on other threads.
        observer: Its view of the actors in this process.
        on_stop: Called on the loop for a `Stop`. Without it, stopping is left to the host.
        on_reload: Awaited on the loop for a `Reload`. It raises UsageError for a bad file.
    """

    def __init__(
        self,
        *,
        registry: Registry,
        sessions: Sessions,
        scheduler: Scheduler,
        providers: Providers,
        bus: EventBus,
        config: Callable[[], Config],
        temporary: bool = False,
        shows_parked: bool = True,
        shared: bool = False,
    ) -> None:
        self.on_stop: Callable[[], object] | None = None
        self.on_reload: Callable[[], Awaitable[object]] | None = None
        self._registry = registry
        self._sessions = sessions
        self._scheduler = scheduler
        self._bus = bus
        self._config = config
        self._shows_parked = shows_parked
        self._shared = shared  # with other replicas than its own workers
        self._directory = sessions.directory
        self.loop = loop = MainLoop(registry)
        self.observer = Observer(loop, registry, sessions, providers, bus, shows_parked=shows_parked)
        self._health = HealthCheck(loop, registry, sessions, config, temporary=temporary, shared=shared)
        self._actions = Actions(registry, sessions, scheduler)
        self._owners = Owners(loop, self._directory, self._health.probe, self._answer_here)
        self._reloader = Reloader(config().path)
        self._watching = ExitStack()
        bus.listen(lambda event: self._forget(event.session or ""), ["session_forgotten"])

    def __enter__(self) -> Self:
        self._watching.enter_context(self.loop.watchdog.watching())
        self._watching.callback(self._health.probe.close)
        return self

    def __exit__(self, *_: object) -> None:
        self._watching.close()

    async def perform(self, operation: ops.Operation[ops.A]) -> ops.A:
        check_amounts(operation)
        return cast("ops.A", await self._perform(operation))

    async def _perform(self, operation: ops.Operation[Any]) -> object:
        match operation:
            case ops.Dump() if self._shared and self._shows_parked:
                return await self._owners.dump(operation)
            case ops.Why() | ops.Inspect() if self._shows_parked:
                return await self._at_owner(operation)
            case ops.Kill() | ops.Restart():
                return await self._at_owner(operation)
            case ops.Dump() | ops.Why() | ops.Inspect():  # a cluster's head asks each of its workers
                return await self._answer_here(operation)
            case ops.Events(after=int()):
                journal = self._directory.environment.journal.fail_fast
                return await self.loop.run_once_started(partial(_events.since, operation, journal))
            case ops.Events():
                return _events.latest(operation, self._bus.recent())
            case ops.DeadLetters():
                return await self.observer.dead_letters()
            case ops.Models():
                return self._models()
            case ops.Health():
                return await self._health.check()
            case ops.Metrics():
                return await self.observer.metrics()
            case ops.Runs():
                return await list_runs(operation, *await self.loop.run_once_started(partial(self._runs, operation)))
            case ops.Steps() | ops.Export():
                return await self.loop.run_once_started(lambda: self._steps.answer(operation))
            case ops.Forget(session):
                return {"message": await self.loop.run_once_started(lambda: self.erasure.forget(session))}
            case ops.Stop():
                return await self.loop.run_once_started(self._stop)
            case ops.Reload():
                return await self.loop.run_once_started(self._reload)
        act = partial(self._actions.do, operation)
        return await self.loop.run_once_started(act, wait_if_blocked=isinstance(operation, ops.Wait))

    async def _answer_here(self, operation: ops.Operation[Any]) -> Any:
        match operation:
            case ops.Dump():
                return await self.observer.dump(operation)
            case ops.Why():
                return await through_queue(await self.observer.why(operation), operation, self._answer_here)
            case ops.Inspect():
                return await self.observer.inspect(operation)
            case ops.Kill(key) if self._may_hold_up_the_start(key):
                return await self.loop.run(partial(self._actions.do, operation))
        return await self.loop.run_once_started(partial(self._actions.do, operation))

    async def _at_owner(self, operation: ops.Why | ops.Inspect | ops.Kill | ops.Restart) -> Any:
        is_here = not self._shared or self.owns_actor(operation.key)
        return await (self._answer_here(operation) if is_here else self._owners.answer(operation))

    async def wait_answered(self, seconds: float) -> None:
        """After a drain: until no client waits for what other replicas now do, or for that long."""
        replicas = self._directory.environment.replicas
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                idle_polls = 0 if self._unanswered() else 2
                while idle_polls < 2 and replicas.successor():  # a request may be between two operations
                    await asyncio.sleep(_POLL_EVERY)
                    idle_polls = 0 if self._unanswered() else idle_polls + 1

    def _unanswered(self) -> bool:
        return (control := self._registry.snapshot(CONTROL)) is not None and "unanswered" in control.extras

    def _may_hold_up_the_start(self, key: str) -> bool:
        """A kill of a user's actor that hangs in its first `init` cannot wait for the start, as other commands do."""
        actor = self._registry.snapshot(parse_key(key)) if self.loop.is_starting() else None
        return actor is not None and actor.status == "starting" and not is_system_key(actor.key)

    @asynccontextmanager
    async def follow(self, events: ops.Events) -> AsyncIterator[AsyncIterator[answers.Event]]:
        kind = _events.LiveFeed if events.after is None else _events.ResumedFeed
        feed = kind(events, self._bus, self._sessions, self.loop)
        try:
            await feed.open()
            yield feed
        finally:
            feed.close()

    @asynccontextmanager
    async def trace(self, trace: ops.Trace) -> AsyncIterator[AsyncIterator[answers.Handled]]:
        if self._shared and not self.observer.has_actor(trace.key):
            await self._owners.refuse_trace(trace.key)
        async with traced(self._registry, self.loop, trace) as messages:
            yield messages

    @cached_property
    def erasure(self) -> Erasure:
        """Use it on the loop."""
        from runtime._erasure import Erasure

        return Erasure(self._sessions, self._scheduler)

    @cached_property
    def _steps(self) -> StepReaders:
        from runtime.control._steps import StepReaders

        return StepReaders(self._directory.environment.journal.fail_fast)

    def _forget(self, session: str) -> None:
        """Drop what this process remembers of a session that has been erased. Call it on the loop."""
        self.erasure.drop_from_memory(session)
        self.observer.agent_events.forget_session(session)
        if "_steps" in vars(self):
            self._steps.clear()

    def owns_actor(self, key: str) -> bool:
        """Whether it is listed here, or is named in the config and has ended."""
        return self.observer.has_actor(key) or any(key == f"{APP_SESSION}/{name}/0" for name in self._config().actors)

    async def _runs(self, wanted: ops.Runs) -> tuple[list[Match], str | None]:
        journal, now = self._directory.environment.journal.fail_fast, self._directory.environment.clock.now()
        return await search_for(wanted, journal, now, lambda record: self._sessions.result(record.id))

    def _models(self) -> answers.ModelList:
        roles, teams = self._sessions.roles.items(), self._directory.configuration().teams.items()
        models: list[answers.Model] = [{"name": n, "kind": "role", "description": r.description} for n, r in roles]
        for name, team in teams:
            members = ", ".join(dict.fromkeys(member.role for member in team.roles))
            models.append({"name": name, "kind": "team", "description": members})
        return {"models": models, "default_model": list(self._config().runtime.model)}

    async def _stop(self) -> answers.Done:
        if self.on_stop is None:
            raise UsageError("embedded", "this runtime is embedded in another program; stop that program")
        self.on_stop()
        return {"message": "stopping"}

    async def _reload(self) -> answers.Done:
        return {"message": await self._reloader.reload(self.on_reload)}
