"""Resumes one run with nothing around it that could act: no dispatcher, pool, MCP server, schedule or other actor."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, cast

from actors.lowlevel import current
from registry import Key, Registry
from runtime._assembly import run_settings
from runtime._clock import Clock
from runtime._keys import is_system_key
from runtime.calls import DayBudget, Services
from runtime.config import Config, durable_classes
from runtime.deploys._findings import Finding, is_remote, judge
from runtime.deploys._stored import DryJournal, JournalSource, StoredRun
from runtime.durable import Question, QuestionClosed
from runtime.durable_actors import DurableActors
from runtime.events import EventBus
from runtime.journal import ACTOR_RUN, Journal
from runtime.providers import Providers
from runtime.replicas import Replicas
from runtime.sessions import Sessions
from runtime.testing import virtual_time
from runtime.tools import Tool, Toolbox, import_object
from supervisors import supervise

_MOMENT = 0.01  # virtual time moves only when nothing else can, so the run has settled once this has passed
_LONG = 86_400.0


class NeedsDeps(Exception):
    """The run's code reads `ctx.deps`, which the config names and nobody has opened."""


async def _never(*_: object) -> NoReturn:
    await asyncio.Event().wait()
    raise AssertionError


class _IdleToolbox(Toolbox):
    """A toolbox that knows the tools that need no server, and begins no tool, step or prompt function."""

    async def resolve(self, specs: Sequence[Any]) -> dict[str, Tool]:
        self.check(specs)
        return await super().resolve([each for each in specs if not is_remote(each)])

    async def perform(self, call: object) -> NoReturn:
        await _never()


class _NoSending(DurableActors):
    async def send(self, delivery: object) -> NoReturn:
        await _never()


class _UnconfirmedLease:
    """A lease that is never confirmed. Every kind of work first asks for that, so none begins.

    Let through are the opening of the session, and a durable actor that takes up its first message.
    """

    def __init__(self, run: str) -> None:
        self._actor = Key.parse(run.removeprefix(ACTOR_RUN)) if run.startswith(ACTOR_RUN) else None

    async def wait_confirmed(self) -> None:
        key = process.key if (process := current.get()) else None
        if key and key == self._actor:
            self._actor = None
        elif not (isinstance(key, Key) and is_system_key(key)):
            await _never()


def _as_if_unasked(stored: StoredRun) -> StoredRun:
    """Code is not replayed while a question on an unknown outcome is open. Without it, it goes there and asks again."""
    entries = list(stored.entries)
    for row in (each for each in stored.entries if '"outcome_unknown"' in each.data):
        with suppress(ValueError):  # another kind of entry, or damage that resuming reports
            if (asked := Question.model_validate_json(row.data)).about and asked.about.kind == "outcome_unknown":
                closed = QuestionClosed(call_id=asked.call_id).model_dump_json()
                entries.append(replace(row, seq=max(each.seq for each in entries) + 1, data=closed))
    return replace(stored, entries=entries)


class DryRuns:
    """A config's roles and tools, for resuming runs with no effect. Raises UsageError for a bad config."""

    def __init__(self, config: Config, source: JournalSource, deps: object, *, prompts: bool) -> None:
        self.deps = deps
        self._config = config
        self._source = source
        self._prompts = prompts
        # Middleware may act, and a replay does not need it: what it decided of a call is recorded.
        self._settings = replace(run_settings(config), middleware=None)
        self._classes = durable_classes(config)
        unused = Registry()
        self._providers = Providers(config.providers, unused, load=partial(import_object, search_path=config.folder))
        self._toolbox = _IdleToolbox(config.mcp, unused, config.folder)

    async def resume(self, stored: StoredRun, now: float) -> Finding | None:
        """What stands in the run's way, if anything. It needs an event loop to itself. Raises NeedsDeps."""
        with virtual_time(now):
            dry, clock, registry = DryJournal(_as_if_unasked(stored), self._source), Clock(), Registry()
            journal = cast("Journal", dry)
            services = Services(
                registry=registry,
                journal=journal,
                clock=clock,
                replicas=Replicas(journal, clock),
                providers=self._providers,
                toolbox=self._toolbox,
                bus=EventBus(),
                day=DayBudget(journal, clock),
                deps=self.deps,
                wait_confirmed=_UnconfirmedLease(stored.record.id).wait_confirmed,
            )
            sessions = Sessions(services, self._settings, self._config.teams)
            directory = sessions.directory
            directory.post, directory.session_idle = _never, _LONG
            directory.new_actor_run = _NoSending(directory, lambda: self._classes).new_run
            async with supervise(sessions.child_spec(lease=_LONG, resume=False), registry):
                run = directory.adopt(stored.record.id, stored.record.session)
                await asyncio.sleep(_MOMENT)
                finding = await judge(stored, run, dry.dead_letters, prompts=self._prompts)
                sessions.begin_drain()
        if run.wanted_deps and self._config.runtime.deps and self.deps is None:
            raise NeedsDeps
        return finding
