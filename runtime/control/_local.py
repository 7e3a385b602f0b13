"""The operations of the runtime in this process.

Those that look only read, on the caller's own thread, so they answer while the event loop is frozen. Those that act
are handed to the loop.
"""

from __future__ import annotations

import asyncio
import json
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from actors import ActorError
from registry import Registry, Snapshot
from registry.lowlevel import node_of
from runtime._keys import APP_SESSION, is_system_key, system_key
from runtime.config import Config
from runtime.control import _events, answers
from runtime.control import operations as ops
from runtime.control._actions import ROOT, Actions, find_actor, parse_key
from runtime.control._actor import CONTROL
from runtime.control._inside import inspection, parked_inspection, traced
from runtime.control._main_loop import MainLoop
from runtime.control._meters import Meters
from runtime.control._owners import Owners
from runtime.control._readiness import Contact
from runtime.control._reload import Reloader
from runtime.control._rows import is_wanted, needing_person, paced, parked_row, plain, row_of
from runtime.control._runs import check_amounts, list_runs, search_for, waiting_in
from runtime.control._top import add_shares, measure_shares, top_of
from runtime.control._waits import MOST_PARKED, PREFIXES, WAITS, to_list
from runtime.control._watchdog import Watchdog, describe_blockage
from runtime.control._why import cause_of, chain_from, find_subject, stack_of, through_queue
from runtime.errors import BeamtreeError, UsageError
from runtime.events import EventBus
from runtime.journal import Journal, Parked
from runtime.providers import Providers
from runtime.schedules import Scheduler
from runtime.sessions import ACTOR_RUN, DEAD_LETTERS, Match, Sessions

if TYPE_CHECKING:
    from runtime._erasure import Erasure
    from runtime.control._past import PastRuns

T = TypeVar("T")

_EVENTS_EXPLAINED = 12
_START_POLL = 0.05
_PARKED_WITHIN = 1.0
_QUIET = 0.05


class LocalOperations:
    """Build it on the runtime's loop. The watchdog runs while it is entered, which the control actor sees to.

    Attributes:
        loop: The runtime's loop, for callers on other threads.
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
        self._providers = providers
        self._bus = bus
        self._config = config
        self._temporary = temporary
        self._shows_parked = shows_parked
        self._shared = shared  # with other replicas than its own workers
        self._directory = sessions.directory
        self._actions = Actions(registry, sessions, scheduler)
        self._replicas = (environment := sessions.directory.environment).replicas
        self._contact = Contact(self._replicas, environment.journal, environment.clock)
        self._owners = Owners(self._directory, self._contact, self._answer_here, self._on_loop, self._stored)
        self._reloader = Reloader(config().path)
        self._watchdog = Watchdog(registry)
        self.loop = MainLoop(self._watchdog)
        self._watching = ExitStack()
        self._started = time.monotonic()
        self._meters = Meters()
        self._parked_waits: dict[str, int] = {}  # as last counted
        self._trails = _events.Trails()
        bus.listen(self._meters.record, Meters.TYPES)
        bus.listen(self._trails.record, _events.Trails.TYPES)
        sessions.directory.on_parked = self._trails.forget
        self._scheduler = scheduler
        bus.listen(lambda event: self.forget_here(event.session or ""), ["session_forgotten"])

    def __enter__(self) -> Self:
        self._watching.enter_context(self._watchdog.watching())
        self._watching.callback(self._contact.close)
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
                return await self._on_loop(partial(_events.since, operation, journal))
            case ops.Events():
                return _events.latest(operation, self._bus.recent())
            case ops.DeadLetters():
                return await self._dead_letters()
            case ops.Models():
                return self._models()
            case ops.Health():
                return await self._health()
            case ops.Metrics():
                return await self._metrics()
            case ops.Runs():
                return await list_runs(operation, *await self._on_loop(partial(self._runs, operation)))
            case ops.Steps() | ops.Export():
                return await self._on_loop(lambda: self._past.answer(operation))
            case ops.Forget(session):
                return {"message": await self._on_loop(lambda: self.erasure.forget(session))}
            case ops.Stop():
                return await self._on_loop(self._stop)
            case ops.Reload():
                return await self._on_loop(self._reload)
        return await self._on_loop(partial(self._actions.do, operation), patient=isinstance(operation, ops.Wait))

    async def _answer_here(self, operation: ops.Operation[Any]) -> Any:
        match operation:
            case ops.Dump():
                return await self._dump(operation)
            case ops.Why():
                return await through_queue(await self._why(operation), operation, self._answer_here)
            case ops.Inspect():
                return await self._inspect(operation)
            case ops.Kill(key) if self._may_hold_up_the_start(key):
                return await self.loop.run(partial(self._actions.do, operation))
        return await self._on_loop(partial(self._actions.do, operation))

    async def _at_owner(self, operation: ops.Why | ops.Inspect | ops.Kill | ops.Restart) -> Any:
        is_here = not self._shared or self.keeps_actor(operation.key)
        return await (self._answer_here(operation) if is_here else self._owners.answer(operation))

    async def wait_answered(self, seconds: float) -> None:
        """After a drain: until no client waits for what other replicas now do, or for that long."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                quiet = 0 if self._unanswered() else 2
                while quiet < 2 and self._replicas.successor():  # a request may be between two operations
                    await asyncio.sleep(_QUIET)
                    quiet = 0 if self._unanswered() else quiet + 1

    def _unanswered(self) -> bool:
        return (control := self._registry.snapshot(CONTROL)) is not None and "unanswered" in control.extras

    async def _on_loop(self, work: Callable[[], Awaitable[T]], *, patient: bool = False) -> T:
        async def once_started() -> T:
            while self._is_starting():  # the socket opens first
                await asyncio.sleep(_START_POLL)
            try:
                return await work()
            except ActorError as error:
                raise BeamtreeError("restarting", f"{error}; try again") from None

        return await self.loop.run(once_started, patient=patient)

    def _is_starting(self) -> bool:
        root = self._registry.snapshot(ROOT)
        return root is not None and root.status == "starting"

    def _may_hold_up_the_start(self, key: str) -> bool:
        """A kill of a user's actor that hangs in its first `init` cannot wait for the start, as other commands do."""
        actor = self._registry.snapshot(parse_key(key)) if self._is_starting() else None
        return actor is not None and actor.status == "starting" and not is_system_key(actor.key)

    @asynccontextmanager
    async def follow(self, events: ops.Events) -> AsyncIterator[AsyncIterator[answers.Event]]:
        kind = _events.Feed if events.after is None else _events.ResumedFeed
        feed = kind(events, self._bus, self._sessions, self.loop)
        try:
            await feed.open()
            yield feed
        finally:
            feed.close()

    @asynccontextmanager
    async def trace(self, trace: ops.Trace) -> AsyncIterator[AsyncIterator[answers.Handled]]:
        if self._shared and not self.has_actor(trace.key):
            await self._owners.refuse_trace(trace.key)
        async with traced(self._registry, self.loop, trace) as messages:
            yield messages

    @cached_property
    def erasure(self) -> Erasure:
        """Use it on the loop."""
        from runtime._erasure import Erasure

        return Erasure(self._sessions, self._scheduler)

    @cached_property
    def _past(self) -> PastRuns:
        from runtime.control._past import PastRuns

        return PastRuns(self._directory.environment.journal.fail_fast)

    def forget_here(self, session: str) -> None:
        """Drop what this process remembers of a session that has been erased. Call it on the loop."""
        self.erasure.drop_from_memory(session)
        self._trails.forget_session(session)
        if "_past" in vars(self):
            self._past.clear()

    def has_actor(self, key: str) -> bool:
        """Whether a dump lists that key in this process's memory. Raises UsageError if it is no key."""
        return self._registry.snapshot(parse_key(key)) is not None

    def keeps_actor(self, key: str) -> bool:
        """Whether it is listed here, or is named in the config and has ended."""
        return self.has_actor(key) or any(key == f"{APP_SESSION}/{name}/0" for name in self._config().actors)

    def cause_here(self, found: answers.Explanation) -> str:
        """The cause of another process's explanation, given that the providers' queues are in this one."""
        return cause_of(found["chain"][-1], found["stack"], self._provider_rows(), found["blocked"])

    async def _dump(self, wanted: ops.Dump) -> answers.Tree:
        shares = await measure_shares(self._registry) if wanted.top == "cpu" else None
        blockage = self._watchdog.blockage()
        snapshots = paced(self._registry.snapshots(session=wanted.session, role=wanted.role, unnamed=True))
        unfiltered = replace(wanted, stuck=False)
        rows = [row async for each in snapshots if is_wanted(row := row_of(each, wanted, blockage), unfiltered)]
        listed = {(row["key"], row.get("run")) for row in rows}
        parked = await self._parked(wanted)
        rows += [row for row in parked if is_wanted(row, unfiltered) and (row["key"], row["run"]) not in listed]
        actors = [row for row in rows if row["stuck"]] if wanted.stuck else rows
        if shares is not None:
            add_shares(actors, shares)
        return {
            "actors": top_of(actors, wanted.top) if wanted.top else actors,
            "providers": self._provider_rows(),
            "blocked": blockage,
            "offline": False,
            "at": time.time(),
            "parked_runs": self._directory.parked,
            "needing_person": needing_person(rows),
            "restarts": node_of(self._registry).restarts,
        }

    async def _parked(self, wanted: ops.Dump, key: str | None = None) -> list[answers.Actor]:
        environment = self._directory.environment
        find = partial(environment.journal.fail_fast.parked, session=wanted.session, role=wanted.role, run=wanted.run)

        async def read() -> list[Parked]:
            first = await find(key=key, limit=MOST_PARKED)
            if len(first) == MOST_PARKED:  # those that need a person may be behind any number that sleep
                return to_list(await find(asking=MOST_PARKED, limit=MOST_PARKED), first, wanted)
            asking = {each.run for each in first if each.since is not None}
            return to_list((each for each in first if each.run in asking), first, wanted)

        return [parked_row(each, wanted, environment.clock.now()) for each in await self._about_parked(read) or ()]

    async def _about_parked(self, read: Callable[[], Awaitable[list[T]]]) -> list[T] | None:
        """They are in the journal, so this is None while the loop is blocked or storage is away."""
        directory = self._directory
        if not (
            self._shows_parked and (directory.parked or directory.environment.replicas.shared or not directory.counted)
        ):
            return []
        if not self._watchdog.blockage():
            with suppress(BeamtreeError, TimeoutError):
                async with asyncio.timeout(_PARKED_WITHIN):
                    return await self._on_loop(read)
        return None

    async def _why(self, asked: ops.Why) -> answers.Explanation:
        blockage = self._watchdog.blockage()
        as_row = partial(row_of, wanted=ops.Dump(prompts=asked.prompts), blockage=blockage)

        def awaited(key: str) -> answers.Actor | None:
            try:
                return as_row(find_actor(self._registry, key))
            except UsageError:  # it has just ended
                return None

        shown = ops.Dump(prompts=asked.prompts)
        if not self.has_actor(asked.key) and (parked := await self._parked(shown, key=asked.key)):
            rows = {row["key"]: row for row in await self._parked(replace(shown, run=parked[0]["run"]))}
            chain = await chain_from(parked[0], rows.get)
        else:
            chain = await chain_from(as_row(find_subject(self._registry, asked.key)), awaited)
        stack = stack_of(chain[-1], self._registry)
        keys = {row["key"] for row in chain}
        crashes = [each for each in self._bus.recent() if each.type == "actor_crashed" and each.key in keys]
        events = sorted([*self._trails.of(keys), *crashes], key=lambda event: event.at)[-_EVENTS_EXPLAINED:]
        return {
            "chain": chain,
            "cause": cause_of(chain[-1], stack, self._provider_rows(), blockage),
            "stack": stack,
            "events": [_events.as_json(event, prompts=asked.prompts) for event in events],
            "waiting_for": [] if blockage else await self._needs_of(chain[-1], asked.prompts),
            "blocked": blockage,
        }

    async def _needs_of(self, agent: answers.Actor, prompts: bool) -> list[answers.Waiting]:
        if agent.get("waits_for_person") and "run" in agent:
            with suppress(BeamtreeError, TimeoutError):
                async with asyncio.timeout(_PARKED_WITHIN):
                    result = await self._on_loop(partial(self._sessions.result, agent["run"]))
                return [
                    each for each in waiting_in(result, prompts=prompts, arguments=True) if each["key"] == agent["key"]
                ]
        return []

    async def _inspect(self, asked: ops.Inspect) -> answers.Inspection:
        shown = ops.Dump(prompts=asked.prompts)
        if not self.has_actor(asked.key) and (parked := await self._parked(shown, key=asked.key)):
            found = parked_inspection(parked[0], asked)
        else:
            found = inspection(self._registry, asked, self._watchdog.blockage())
        if found["actor"].get("run") == (run := ACTOR_RUN + asked.key):
            from runtime.durable_actors import contents_of

            contents = contents_of(await self._stored(lambda journal: journal.entries(run)) or (), asked.prompts)
            return cast("answers.Inspection", {**found, **contents, "tasks": []})
        return found

    async def _runs(self, wanted: ops.Runs) -> tuple[list[Match], str | None]:
        journal, now = self._directory.environment.journal.fail_fast, self._directory.environment.clock.now()
        return await search_for(wanted, journal, now, lambda record: self._sessions.result(record.id))

    def _provider_rows(self) -> list[answers.Json]:
        return [plain(asdict(provider)) for provider in self._providers.snapshot()]

    async def _dead_letters(self) -> answers.DeadLetterList:
        held = self._registry.dead_letters()
        letters: list[Any] = [{"to": x.to, "handler": x.handler, "reason": x.why, "at": x.at} for x in held]
        stored = await self._stored(lambda journal: journal.values("", DEAD_LETTERS)) if self._shows_parked else None
        for letter in (json.loads(json.loads(each)) for each in (stored or {}).values()):
            letters.append({name: letter[name] for name in ("to", "handler", "reason", "at")})
        return {"dead_letters": sorted(letters, key=lambda letter: letter["at"])}

    async def _stored(self, read: Callable[[Journal], Awaitable[T]]) -> T | None:
        """None while the loop is blocked or storage is away."""
        if not self._watchdog.blockage():
            with suppress(BeamtreeError, TimeoutError):
                async with asyncio.timeout(_PARKED_WITHIN):
                    return await self._on_loop(partial(read, self._directory.environment.journal.fail_fast))
        return None

    def _models(self) -> answers.ModelList:
        roles, teams = self._sessions.roles.items(), self._directory.configuration().teams.items()
        models: list[answers.Model] = [{"name": n, "kind": "role", "description": r.description} for n, r in roles]
        for name, team in teams:
            members = ", ".join(dict.fromkeys(member.role for member in team.roles))
            models.append({"name": name, "kind": "team", "description": members})
        return {"models": models, "default_model": list(self._config().runtime.model)}

    async def _health(self) -> answers.Condition:
        frozen = self._watchdog.frozen()
        dropped = self._registry.dropped()
        reason = describe_blockage(frozen) if frozen else await self._why_not_ready() or _describe_dropped(dropped)
        control, path = self._registry.snapshot(CONTROL), self._config().path
        condition: answers.Condition = {
            "alive": frozen is None,
            "ready": reason is None,
            "reason": reason,
            "dropped": [str(each.key) for each in dropped],
            "temporary": self._temporary,
            "pid": os.getpid(),
            "uptime": round(time.monotonic() - self._started, 1),
            "url": plain(control.extras.get("url")) if control else None,
            "config": str(path) if path else None,
        }
        if self._shared:
            condition["replica"], condition["replicas"] = self._replicas.own.name, self._replica_names()
        return condition

    def _replica_names(self) -> list[str]:
        others = (each.name for each in self._replicas.others.values() if each.head in (None, each.name))
        return [self._replicas.own.name, *others]

    async def _why_not_ready(self) -> str | None:
        if self._is_starting():
            return "starting"
        if self._sessions.draining:
            return "draining"
        contact = await self._contact.trouble() if self._shared else None
        journal = self._registry.snapshot(system_key("journal"))
        return str(trouble) if journal and (trouble := journal.extras.get("trouble")) else contact

    async def _metrics(self) -> answers.Exposition:
        from runtime.control._metrics import exposition  # its library takes a megabyte

        count = partial(self._directory.environment.journal.fail_fast.count_waiters, PREFIXES)
        if (counts := await self._about_parked(count)) is not None:
            self._parked_waits = dict(zip(WAITS, counts, strict=False))
        blockage = self._watchdog.blockage()
        text = await exposition(
            self._meters,
            paced(self._registry.snapshots(unnamed=True)),
            self._provider_rows(),
            parked_runs=self._directory.parked if self._shows_parked else 0,
            parked_waits=self._parked_waits,
            replicas=len(self._replica_names()),
            lag=self._watchdog.lag,
            blocked=blockage["seconds"] if blockage else 0,
        )
        return {"text": text}

    async def _stop(self) -> answers.Done:
        if self.on_stop is None:
            raise UsageError("embedded", "this runtime is embedded in another program; stop that program")
        self.on_stop()
        return {"message": "stopping"}

    async def _reload(self) -> answers.Done:
        return {"message": await self._reloader.reload(self.on_reload)}


def _describe_dropped(dropped: list[Snapshot]) -> str | None:
    if not dropped:
        return None
    more = f" and {len(dropped) - 1} more" if len(dropped) > 1 else ""
    return f"{dropped[0].key}{more} ran out of restarts ({dropped[0].last_exit}); `restart` starts it again"
