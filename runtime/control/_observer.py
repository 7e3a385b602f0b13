"""The operations that show the runtime as it is. They read snapshots, so they answer while the loop is blocked."""

from __future__ import annotations

import json
import time
from collections.abc import Awaitable, Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any, TypeVar, cast

from registry import Registry
from registry.lowlevel import node_of
from runtime.control import _events, answers
from runtime.control import operations as ops
from runtime.control._arguments import find_actor, parse_key
from runtime.control._health import replica_names
from runtime.control._inspection import inspection, parked_inspection
from runtime.control._main_loop import MainLoop
from runtime.control._meters import Meters
from runtime.control._rows import (
    MOST_PARKED,
    WAIT_PREFIXES,
    WAITS,
    is_wanted,
    needing_person,
    parked_row,
    parked_to_list,
    plain,
    row_of,
)
from runtime.control._runs import waiting_in
from runtime.control._slices import in_slices
from runtime.control._top import add_shares, measure_shares, top_of
from runtime.control._why import cause_of, chain_from, find_subject, stack_of
from runtime.errors import UsageError
from runtime.events import EventBus
from runtime.journal import ParkedWaiter
from runtime.providers import Providers
from runtime.sessions import ACTOR_RUN, DEAD_LETTERS, Sessions

T = TypeVar("T")

_EVENTS_EXPLAINED = 12


class Observer:
    """A view of this process's actors, for any thread. With `shows_parked`, it adds what only the journal has."""

    def __init__(
        self,
        loop: MainLoop,
        registry: Registry,
        sessions: Sessions,
        providers: Providers,
        bus: EventBus,
        *,
        shows_parked: bool,
    ) -> None:
        self.agent_events = _events.AgentEvents()
        self._loop = loop
        self._registry = registry
        self._sessions = sessions
        self._directory = sessions.directory
        self._journal = sessions.directory.environment.journal.fail_fast
        self._providers = providers
        self._bus = bus
        self._shows_parked = shows_parked
        self._meters = Meters()
        self._parked_waits: dict[str, int] = {}  # as last counted
        bus.listen(self._meters.record, Meters.TYPES)
        bus.listen(self.agent_events.record, _events.AgentEvents.TYPES)
        sessions.directory.on_parked = self.agent_events.forget

    def has_actor(self, key: str) -> bool:
        """Whether a dump lists that key in this process's memory. Raises UsageError if it is no key."""
        return self._registry.snapshot(parse_key(key)) is not None

    def cause_here(self, found: answers.Explanation) -> str:
        """The cause of another process's explanation, given that the providers' queues are in this one."""
        return cause_of(found["chain"][-1], found["stack"], self._provider_rows(), found["blocked"])

    async def dump(self, wanted: ops.Dump) -> answers.Tree:
        shares = await measure_shares(self._registry) if wanted.top == "cpu" else None
        blockage = self._loop.watchdog.blockage()
        snapshots = in_slices(self._registry.snapshots(session=wanted.session, role=wanted.role, unnamed=True))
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
        find = partial(self._journal.parked, session=wanted.session, role=wanted.role, run=wanted.run)

        async def read() -> list[ParkedWaiter]:
            first = await find(key=key, limit=MOST_PARKED)
            if len(first) == MOST_PARKED:  # those that need a person may be behind any number that sleep
                return parked_to_list(await find(asking=MOST_PARKED, limit=MOST_PARKED), first, wanted)
            asking = {each.run for each in first if each.since is not None}
            return parked_to_list((each for each in first if each.run in asking), first, wanted)

        waiters = await self._about_parked(read) or ()
        return [parked_row(each, wanted, self._directory.environment.clock.now()) for each in waiters]

    async def _about_parked(self, read: Callable[[], Awaitable[list[T]]]) -> list[T] | None:
        """Parked runs are in the journal, so this is None while the loop is blocked or storage is away."""
        directory = self._directory
        may_be_some = directory.parked or directory.environment.replicas.shared or not directory.counted
        return await self._loop.try_run(read) if self._shows_parked and may_be_some else []

    async def why(self, asked: ops.Why) -> answers.Explanation:
        blockage = self._loop.watchdog.blockage()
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
        events = sorted([*self.agent_events.of(keys), *crashes], key=lambda event: event.at)[-_EVENTS_EXPLAINED:]
        return {
            "chain": chain,
            "cause": cause_of(chain[-1], stack, self._provider_rows(), blockage),
            "stack": stack,
            "events": [_events.as_json(event, prompts=asked.prompts) for event in events],
            "waiting_for": [] if blockage else await self._needs_of(chain[-1], asked.prompts),
            "blocked": blockage,
        }

    async def _needs_of(self, agent: answers.Actor, prompts: bool) -> list[answers.Waiting]:
        if not (agent.get("waits_for_person") and "run" in agent):
            return []
        result = await self._loop.try_run(partial(self._sessions.result, agent["run"]))
        needs = waiting_in(result, prompts=prompts, arguments=True) if result else []
        return [each for each in needs if each["key"] == agent["key"]]

    async def inspect(self, asked: ops.Inspect) -> answers.Inspection:
        shown = ops.Dump(prompts=asked.prompts)
        if not self.has_actor(asked.key) and (parked := await self._parked(shown, key=asked.key)):
            found = parked_inspection(parked[0], asked)
        else:
            found = inspection(self._registry, asked, self._loop.watchdog.blockage())
        if found["actor"].get("run") == (run := ACTOR_RUN + asked.key):
            from runtime.durable_actors import contents_of

            entries = await self._loop.try_run(partial(self._journal.entries, run))
            contents = contents_of(entries or (), asked.prompts)
            return cast("answers.Inspection", {**found, **contents, "tasks": []})
        return found

    def _provider_rows(self) -> list[answers.Json]:
        return [plain(asdict(provider)) for provider in self._providers.snapshot()]

    async def dead_letters(self) -> answers.DeadLetterList:
        held = self._registry.dead_letters()
        letters: list[Any] = [{"to": x.to, "handler": x.handler, "reason": x.why, "at": x.at} for x in held]
        read = partial(self._journal.values, "", DEAD_LETTERS)
        stored = await self._loop.try_run(read) if self._shows_parked else None
        for letter in (json.loads(json.loads(each)) for each in (stored or {}).values()):
            letters.append({name: letter[name] for name in ("to", "handler", "reason", "at")})
        return {"dead_letters": sorted(letters, key=lambda letter: letter["at"])}

    async def metrics(self) -> answers.Exposition:
        from runtime.control._metrics import exposition  # its library takes a megabyte

        count = partial(self._journal.count_waiters, WAIT_PREFIXES)
        if (counts := await self._about_parked(count)) is not None:
            self._parked_waits = dict(zip(WAITS, counts, strict=False))
        blockage = self._loop.watchdog.blockage()
        text = await exposition(
            self._meters,
            in_slices(self._registry.snapshots(unnamed=True)),
            self._provider_rows(),
            parked_runs=self._directory.parked if self._shows_parked else 0,
            parked_waits=self._parked_waits,
            replicas=len(replica_names(self._directory.environment.replicas)),
            lag=self._loop.watchdog.lag,
            blocked=blockage["seconds"] if blockage else 0,
        )
        return {"text": text}
