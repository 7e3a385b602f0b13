"""A run of a task: its request, the config that it needs, and its result."""

from __future__ import annotations

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from actors.lowlevel import log, real_work
from registry import Key
from runtime import coordination, journal
from runtime._attachment import references
from runtime._result import Result, Unread
from runtime._values import Failure, FinalStatus, json_of, storable
from runtime.agents import (
    GIVEN_FILES,
    Agent,
    AgentContext,
    AgentProcess,
    AgentRun,
    Body,
    OutputFormat,
    RunSettings,
    check_variables,
    find_role,
    models_to_check,
    run_command,
)
from runtime.calls import Access, Services, split_limits
from runtime.coordination import CoordinatorContext, Team, as_begun
from runtime.durable import RunHolder, RunState, unreadable
from runtime.errors import UsageError
from runtime.journal import ACCOUNT, ACTOR_RUN, Finish, RunRecord, Wake
from runtime.model import ToolCall
from runtime.providers import import_alone
from runtime.sessions._queue import ANSWER, QUEUE, place_in, places_in, put_place, unread_by
from runtime.sessions._request import RunRequest
from runtime.tools import Tool, ToolResult

ROOT = "0"
BEGAN, INTERRUPTED_BY = "began", "interrupted_by"  # notes of a run that was queued, and of one that was interrupted


@dataclass(frozen=True, slots=True)
class Configuration:
    """The roles, limits and teams from one load of the config."""

    settings: RunSettings
    teams: Mapping[str, Team]
    _bodies: dict[str, Body] = field(default_factory=dict, init=False)

    def body_of(self, role: str) -> Body | None:
        """The role's body or command, if it has one. Raises UsageError if that cannot be imported."""
        found = None if role in self._bodies else self.settings.roles.get(role)
        if found and (body := run_command if found.command else found.body):
            self._bodies[role] = Body(role, body, self.settings.search_path)
        return self._bodies.get(role)

    def importable_body(self, role: str) -> Body | None:
        """As `body_of`, but None for one that cannot be imported. Its agent's failure will say why."""
        with suppress(UsageError):
            return self.body_of(role)
        return None


Post = Callable[[Key | str, object, str | None, str], Awaitable[None]]
"""Delivers a message: to whom, what, its topic and its id."""


class _TaskRunHolder(RunHolder, Protocol):
    """What a run needs of its directory."""

    post: Post
    runs: dict[str, TaskRun]

    def configuration(self, at: float | None = None) -> Configuration: ...
    def adopt(self, id: str, session: str) -> TaskRun: ...
    def wake_queued(self, id: str, session: str) -> None: ...
    def note_lacking(self, session: str, *needs: str) -> None: ...
    async def awake(self, id: str, session: str) -> TaskRun | None: ...
    def unflag_approvals(self, session: str) -> None: ...
    async def flag_approvals(self, session: str) -> None: ...


class TaskRun(AgentRun):
    """A run that was submitted with a task.

    Attributes:
        checked: This runtime has the roles and models that it needs.
        ahead_changed: The runs ahead of it have changed since it last asked for them.
    """

    process_class = Agent
    request: RunRequest
    accepted_at: float
    ahead_changed = _placed = False

    def __init__(self, services: Services, directory: _TaskRunHolder, id: str, session: str) -> None:
        super().__init__(services, directory, id, session)
        self.output: OutputFormat | None = None
        self.result: Result | None = None
        self.checked = False
        self.directory = directory

    def take(self, request: RunRequest, output: OutputFormat | None) -> None:
        self.request, self.output, self.in_named_session = request, output, request.session is not None
        if request.origin:
            self.origin = request.origin
        if request.attachments:
            self.attachments = references(request.attachments)

    def use(self, configuration: Configuration) -> None:
        """Take its settings from a configuration, with its request's on top."""
        request, settings = self.request, configuration.settings
        if request.limits:
            limits, daily = split_limits(settings.limits, request.limits)
            settings = replace(settings, limits=limits, account_limits=daily)
        if request.account is not None:
            settings = replace(settings, account=request.account)
        if request.depth is not None and request.depth < settings.limits.depth:
            settings = replace(settings, limits=settings.limits.model_copy(update={"depth": request.depth}))
        if request.model or request.instructions or request.data:
            model = (request.model,) if request.model else settings.model
            settings = replace(settings, model=model, instructions=request.instructions, data=request.data)
        if request.role_changes:
            settings = replace(settings, roles=request.roles(settings))
        self.settings, self.teams, self.configuration = settings, configuration.teams, configuration

    def restore(self, record: RunRecord | None, rows: list[journal.Entry]) -> RunState:
        if record and not self.checked:
            if not hasattr(self, "request"):
                try:
                    self.take(RunRequest.model_validate_json(record.request), self.output)
                except ValueError as error:
                    raise unreadable(self.id, "the request", error) from None
            self.accepted_at = record.accepted_at
            self.use(self.directory.configuration(record.accepted_at))
        state = self.restore_agents(rows)
        self.open_budgets()
        return state

    def body_of(self, role: str, *, replayed: bool = False) -> Body | None:
        """The role's body. A run keeps its roles through a reload, but a workflow's next replay is on the new code."""
        body = self.configuration.body_of(role)
        latest = (
            self.directory.configuration().importable_body(role) if replayed or (body and body.is_durable) else None
        )
        return latest if latest and latest.is_durable else body

    async def run_durable_body(self, context: AgentContext, role: str) -> object:
        from runtime.workflows import run_body  # most runtimes have no use for it

        return await run_body(context, role)

    async def run_durable_tool(self, context: AgentContext, tool: Tool, call: ToolCall) -> ToolResult:
        from runtime.workflows import run_tool

        return await run_tool(context, tool, call)

    async def prepare_access(self) -> None:
        with real_work():
            await asyncio.to_thread(import_alone, "runtime.foreign")

    def open_access(self, context: AgentContext, scope: str, body: asyncio.Task[Any] | None) -> Access:
        from runtime.foreign import open_access

        return open_access(context, scope, body)

    async def post(self, to: Key | str, message: object, topic: str | None, id: str) -> None:
        is_to_itself = self.origin and to in (self.id_for_code, self.id_for_effects)
        await self.directory.post(self.id if is_to_itself else to, message, topic, id)

    def readers(self, topic: str | None = None) -> tuple[list[AgentProcess], bool]:
        """The agents that get a message now, and whether it is also kept for agents that start later.

        They are any code that waits on the topic; and the top-level agents, unless such code takes a topic.
        """
        if not self.processes and (place := place_in(self.store.values, self.id)) and place.joined:
            return [], False  # it may never have an agent of its own
        listening = [agent for agent in self.open if agent.accepts_messages and agent.listens_to(topic)]
        if listening and topic is not None:
            return listening, False
        agents = list(dict.fromkeys([*(x for x in self.open if x.leads and x.accepts_messages), *listening]))
        more_will_start = not self.request.role or self.request.plan
        return agents, not self.processes or (bool(agents) and more_will_start)

    # Taking turns

    @property
    def is_queued(self) -> bool:
        return not self.has_begun and QUEUE + self.id in self.store.values

    @property
    def has_begun(self) -> bool:
        """Whether it has started an agent. A retry comes with agents, so there only its place in the queue can tell."""
        return bool(self.processes) and not self.origin

    @property
    def is_placed(self) -> bool:
        """Whether it has begun, or has done what it was to do about the runs ahead of it and only waits."""
        return self.ready and (self._placed or not self.request.on_busy)

    @property
    def is_wrapping_up(self) -> bool:
        return super().is_wrapping_up and not self.is_queued

    @property
    def began_at(self) -> float:
        """The moment from which its time limits count."""
        return float(self.root.state.notes.get(BEGAN, self.accepted_at))

    @property
    def interrupted_by(self) -> str | None:
        recorded = self.root.state.notes.get(INTERRUPTED_BY)
        return json.loads(recorded) if recorded else None

    def note_placed(self) -> None:
        self._placed = True
        self.changed.notify()

    def wake_in_queue(self) -> None:
        self.ahead_changed = True
        if self.ready and self.root.activity:
            self.root.activity.wake(BEGAN)

    def halt(self, status: FinalStatus, why: str) -> asyncio.Future[None]:
        if self.ready and self.request.on_busy:
            self.wake_in_queue()
        return super().halt(status, why)

    def interrupt(self, by: str) -> asyncio.Future[None]:
        """As a cancel, but the session remembers its turn whatever it had done."""
        if not self.halted:
            self.record(INTERRUPTED_BY, json_of(by))
        return self.halt("cancelled", f"run {by} interrupted it")

    def release_queued(self) -> Sequence[journal.Write]:
        if not hasattr(self, "store"):
            return ()
        places, writes = places_in(self.store.values), list[journal.Write]()
        if self.id in places:
            writes += put_place(self.store, self.id, None), self.store.put(ANSWER + self.id, None)
        for id in (id for id, place in places.items() if self.id in (place.behind, place.joined)):
            writes.append(Wake(id))
            self.directory.wake_queued(id, self.session)
        return writes

    def unread(self) -> tuple[Unread, ...]:
        places = {} if self.id.startswith(ACTOR_RUN) else places_in(self.store.values)
        return unread_by((each.state.unread for each in list(self.open)), places)

    def failure(self, error: Failure) -> journal.Write:
        return self.finish(Result(id=self.id, session=self.session, status="failed", error=error, usage=self.usage))

    def finish(self, result: Result) -> Finish:
        self.result, stored = storable(result)
        return Finish(self.id, result.status, stored, result.error.kind if result.error else None)

    def team(self, context: CoordinatorContext) -> Team:
        """Its team. A named one is as it was when the run began, since rounds cannot be replayed on another."""
        stored = context.recorded("team", dict)
        return (
            as_begun(stored, self.teams.get(self.request.team_name or ""))
            if stored
            else self.request.find_team(self.teams)
        )

    async def put_files(self, context: CoordinatorContext) -> None:
        """Put the request's files into the session, once: a replay must not undo what agents have made of them."""
        if not self.request.files:
            return
        if context.recorded(GIVEN_FILES, list) is None:
            context.check_alive()
            texts = self.store.files.admit(self.request.files, self.limits.file_chars_per_session)
            await context.record(GIVEN_FILES, list(texts), *(self.store.put_file(*each) for each in texts.items()))
        self.request = self.request.model_copy(update={"files": None})
        self.changed.notify()

    def may_use_session(self) -> bool:
        """Whether its account owns the session. The journal checks that too, but not for a run that races the first."""
        account = self.request.account
        if account is not None:
            self.store.values.setdefault(ACCOUNT, account)  # the session may have been open before it was claimed
        return self.store.values.get(ACCOUNT) == account

    def file_warnings(self) -> list[str]:
        if not self.given_files or any(agent.can_read_files for agent in self.processes.values()):
            return []
        return ["no agent could read the files that came with the task; give it to a role with files = true"]

    async def wait_for_config(self, context: CoordinatorContext) -> None:
        """Wait until the config has what it needs. A start with a role or a key missing must not fail earlier runs."""
        while not (self.checked or self.halted):
            try:
                self._check_config(context)
                self.checked = True
            except UsageError as error:
                if self.teams is self.directory.configuration().teams:  # else try the latest config first
                    if self.lacks != error.message:
                        self.changed.notify()
                        log(logging.WARNING, "run.waiting_for_config", run=self.id, cause=error.message)
                    self.lacks, self.lacks_kind = error.message, error.kind
                    self.directory.note_lacking(
                        self.session, *(coordination.planned_roles(context) if self.request.plan else ())
                    )
                    with context.waiting("waiting", f"a config: {error.message}"):
                        await self.changed.wait()
                self.use(self.directory.configuration())
                self.open_budgets()
        self.lacks = None

    def needs(self) -> set[str]:
        if self.is_queued:
            return set()
        request = self.request
        if request.team_name and (begun := self.root.state.notes.get("team")):
            request = request.model_copy(update={"team": as_begun(json.loads(begun), None)})
        return request.needs() | {agent.key.role for agent in self.open}

    def _check_config(self, context: CoordinatorContext) -> None:
        """Raise UsageError unless the first agents, those at work and those planned have their roles and keys."""
        request = self.request if self.request.lead else self.request.model_copy(update={"team": self.team(context)})
        chains: list[tuple[str, ...]] = [(model,) for model in request.models(self.settings, self.teams)]
        planned = (
            find_role(self.roles, name) for name in (coordination.planned_roles(context) if request.plan else ())
        )
        chains += [role.model for role in planned if role.model and not role.body]
        for agent in self.open:
            check_variables(role := find_role(self.roles, agent.key.role))
            chains += filter(None, [models_to_check(role, agent.models)])
        for models in chains:
            self.environment.providers.check(models, under_way=True)
        if request.account is not None:
            self.environment.providers.check_account({model for models in chains for model in models}, request.account)
