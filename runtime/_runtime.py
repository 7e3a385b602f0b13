"""The runtime as a program embeds it."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from datetime import date
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, Self, TypedDict, TypeVar, Unpack, overload

from pydantic import BaseModel, ValidationError

from actors import Actor, ActorDied, Ref
from registry import Key, Registry
from runtime._assembly import CHILDREN, LOCAL_MODEL, Parts, Tree, running_tree
from runtime._attachment import Attachment
from runtime._on_busy import OnBusy
from runtime._result import RunFailed
from runtime._run import Run, RunFilters, RunPage, filters_of
from runtime._settings import suggest
from runtime.agents import Limits, OutputFormat, Role, task_text
from runtime.calls import Spending
from runtime.config import (
    ActorSettings,
    ActorSource,
    Config,
    given_settings,
    with_given,
    with_host_defaults,
)
from runtime.control import operations
from runtime.coordination import Team, import_path
from runtime.durable import outside_a_step, running_durable_code
from runtime.errors import BeamtreeError, UsageError
from runtime.events import DropStrategy, EventBus, Subscription
from runtime.model import Failure, Message, Reply, Request
from runtime.providers import CallObserver, ProviderSettings, Wire
from runtime.schedules import Schedule
from runtime.sessions import Ending, Result, RunRequest, find_runs
from runtime.tools import McpSettings
from supervisors import ChildSpec, DynamicSupervisor, start_child

if TYPE_CHECKING:
    from runtime.durable_actors import DurableActor, DurableVia
    from runtime.sessions import Transcript

A = TypeVar("A", bound=Actor)
D = TypeVar("D", bound="DurableActor[Any]")
M = TypeVar("M", bound=BaseModel)

_IN_PROCESS = "scripted"


class _RunOptions(TypedDict, total=False):
    session: str | None
    id: str | None
    model: str | None
    depth: int | None
    timeout: float | str | None
    on_busy: OnBusy | None
    files: Mapping[str, str] | None
    data: Mapping[str, Any] | BaseModel | None
    instructions: str
    history: Sequence[
        tuple[Literal["user", "assistant"], str] | tuple[Literal["user"], str, Sequence[Attachment]] | Message
    ]
    attachments: Sequence[Attachment]
    account: str | None
    limits: Limits | None


class Runtime:
    """Agents, and the host's own actors, under one supervision tree.

        async with Runtime(state_dir="state", roles={"triage": Role(prompt="Sort tickets.", tools=[lookup])}) as rt:
            print(await rt.ask("triage", "Ticket 7 has come in."))

    With a state folder it is durable, resumes unfinished runs, and answers `beamtree dump`; without one its journal
    is in memory. It installs no signal handlers and sets up no logging. The other arguments add to `config`, a TOML
    file, and win over it. With `resume=False`, an unfinished run is taken up only when its session is used,
    and no schedule fires.

    `actors` start with it, in order, as app/NAME/0. Entering raises BeamtreeError, "actor_failed", if one does not.
    A DurableActor class among them starts on demand instead, for any session and index.

    `deps` is any object, which tools, bodies, prompt functions and middleware get as `ctx.deps`. It is never stored.
    `middleware` goes round every agent's model and tool calls, the first outermost, inside any that `config` names.
    """

    def __init__(
        self,
        config: Config | str | os.PathLike[str] | None = None,
        *,
        state_dir: str | os.PathLike[str] | None = None,
        model: str | Sequence[str] | Wire | None = None,
        providers: Mapping[str, ProviderSettings] | None = None,
        roles: Mapping[str, Role] | None = None,
        teams: Mapping[str, Team] | None = None,
        mcp: Mapping[str, McpSettings] | None = None,
        actors: Mapping[str, ActorSource | ActorSettings] | None = None,
        limits: Limits | None = None,
        resume: bool = True,
        schedules: Mapping[str, Schedule] | None = None,
        deps: object = None,
        middleware: Sequence[object] = (),
    ) -> None:
        if model is not None and not isinstance(model, Sequence):
            providers, model = {**(providers or {}), _IN_PROCESS: ProviderSettings(wire=model)}, _IN_PROCESS
        folder = None if state_dir is None else Path(state_dir).expanduser().absolute()
        own = {"state_dir": folder, "model": model, "middleware": middleware}
        self._given = given_settings(
            runtime={name: value for name, value in own.items() if value is not None},
            providers=providers or {},
            roles=roles or {},
            teams=teams or {},
            mcp=mcp or {},
            actors=actors or {},
            schedules=schedules or {},
            limits=limits or {},
        )
        self._config = with_given(config, self._given)
        self._resume = resume
        self._deps = deps
        self._parts = Parts()
        self._bus = EventBus()
        self._stack: AsyncExitStack | None = None
        self._running: Tree | None = None
        self.registry = Registry()

    # Starting and stopping

    async def __aenter__(self) -> Self:
        if self._stack is not None:
            raise UsageError("already_started", "a Runtime can be entered only once; make a new one")
        self._stack = AsyncExitStack()
        parts = replace(self._parts, deps=self._deps)
        tree = running_tree(lambda: self._config, self.registry, self._bus, resume=self._resume, parts=parts)
        self._running = await self._stack.enter_async_context(tree)
        if self._config.path:
            self._running.operations.on_reload = self.reload
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """Leaving a durable runtime normally drains it. Raises ActorDied if the root supervisor has died."""
        assert self._stack is not None
        try:
            if kind is None and self._durable and self._running and self._running.root.alive:
                await self.drain()
        finally:
            self._running = None
            await self._stack.__aexit__(kind, error, traceback)

    async def drain(self, seconds: float | None = None) -> bool:
        """Refuse new runs, and let the steps under way finish. Returns whether they all did in time."""
        tree, loop = self._tree, asyncio.get_running_loop()
        if seconds is None:
            seconds = 0 if tree.sessions.draining else self._config.runtime.drain
        deadline = loop.time() + seconds
        finished = await tree.sessions.drain(seconds)
        await tree.operations.wait_answered(deadline - loop.time())
        return finished

    async def wait_stopped(self) -> None:
        """Return when an operator runs `beamtree stop`. Raises ActorDied if the root supervisor dies first."""
        tree = self._tree
        death = asyncio.ensure_future(tree.root.wait())
        tree.operations.on_stop = death.cancel
        try:
            await asyncio.wait([death])
        finally:
            tree.operations.on_stop = None
            death.cancel()
        if not death.cancelled() and self._running:
            raise ActorDied(tree.root.name, death.result())

    async def reload(self, config: Config | str | os.PathLike[str] | None = None) -> None:
        """Take new roles, teams, limits, providers, MCP servers, actors and schedules; by default from the same file.

        Runs under way keep their roles and limits. A bad config raises UsageError, and an actor that does not start
        BeamtreeError; the old config then stays.
        """
        old = self._config
        new = await asyncio.to_thread(with_given, config or old.path or old, self._given)
        runtime = new.runtime.model_copy(update={"state_dir": old.runtime.state_dir, "deps": old.runtime.deps})
        new = new.model_copy(update={"runtime": runtime, "journal": old.journal, "http": old.http})
        await self._tree.reconfigure(new)
        self._config = new

    # Actors

    async def start_child(self, spec: ChildSpec[A]) -> Ref[A]:
        """Supervise an actor of the host's. Unless it has a budget, it is dropped after 10 restarts in 5 seconds.

        It then stays in `dump`, and the runtime is not ready, until it is started again. With
        `exhausted="escalate"` the runtime stops instead.
        """
        children = self._tree.services.registry.via(CHILDREN, DynamicSupervisor)
        return await start_child(children, with_host_defaults(spec))

    def actor(self, key: Key, cls: type[D]) -> DurableVia[D]:
        """The address of a durable actor. The key's role is its name in `actors`. Raises UsageError."""
        from runtime.durable_actors import DurableVia

        return DurableVia(self._tree.durable_actors(), key, cls)

    # Runs

    async def submit(
        self,
        task: str | BaseModel,
        *,
        role: str | None = None,
        team: str | Team | None = None,
        plan: bool = False,
        output: type[BaseModel] | None = None,
        **options: Unpack[_RunOptions],
    ) -> Run:
        """Start a run, and return once it is in the journal. With no role or team, the default team gets it.

        `files`, texts by path, go into its session. `on_busy` says what to do if that has an unfinished run. An `id`
        that the journal holds gives that run. Raises UsageError, or BeamtreeError: "busy", "draining" or
        "storage_unavailable".
        """
        if unknown := options.keys() - _RunOptions.__optional_keys__:
            remedy = suggest(min(unknown), _RunOptions.__optional_keys__)
            raise UsageError("bad_request", f"a run has no option {min(unknown)!r}; {remedy}")
        form = OutputFormat.of(output) if output else None
        path = import_path(output) if output and not import_path(output).endswith(">") else None
        chosen = {"role": role, "team": team, "output_schema": form and form.schema, "output_class": path}
        given = {name: value for name, value in chosen.items() if value is not None}  # the request keeps a set of these
        request = RunRequest.of(
            task=task_text(task) if isinstance(task, BaseModel) else task, plan=plan, **given, **options
        )
        if self._durable and isinstance(team, Team):
            team.to_json()  # refuses a function that a restart could not find again
        accepted, ending = await self._tree.sessions.submit(request, form)
        return self._handle(accepted.id, accepted.session, ending, accepted)

    async def run(
        self,
        task: str | BaseModel,
        *,
        role: str | None = None,
        team: str | Team | None = None,
        plan: bool = False,
        output: type[BaseModel] | None = None,
        **options: Unpack[_RunOptions],
    ) -> Result:
        """`submit`, then wait for the result. Cancelling the wait leaves the run working."""
        return await (await self.submit(task, role=role, team=team, plan=plan, output=output, **options)).result()

    @overload
    async def ask(self, role: str, task: str | BaseModel, **options: Unpack[_RunOptions]) -> str: ...
    @overload
    async def ask(self, role: str, task: str | BaseModel, *, output: type[M], **options: Unpack[_RunOptions]) -> M: ...
    async def ask(
        self, role: str, task: str | BaseModel, *, output: type[M] | None = None, **options: Unpack[_RunOptions]
    ) -> str | M:
        """One role's whole answer, as text or as an `output` model. Raises RunFailed if the run gives none."""
        result = await self.run(task, role=role, output=output, **options)
        if result.output is None:
            raise RunFailed(result)
        try:
            return output.model_validate_json(result.output) if output else result.output
        except ValidationError as error:  # it finished in a process that had only its schema
            why = Failure(kind="invalid_output", message=f"the stored answer is no {error.title}; ask with a new id")
            raise RunFailed(result.model_copy(update={"error": why})) from error

    async def attach(self, id: str, *, account: str | None = None) -> Run:
        """A run that the journal holds, finished or not; with `account`, only one of its runs. Raises UsageError."""
        if account is not None:
            await self._tree.sessions.check_run_owner(id, account)
        ending = self._tree.sessions.directory.ending(id)
        result = await self._tree.sessions.result(id)
        return self._handle(id, result.session, ending, result)

    async def runs(
        self,
        *,
        session: str | None = None,
        unfinished: bool = False,
        limit: int = 100,
        cursor: str | None = None,
        **filters: Unpack[RunFilters],
    ) -> RunPage:
        """The runs that pass all the filters, newest first. For more, give the list's `next` as `cursor`."""
        wanted, sessions = filters_of(session, unfinished, filters), self._tree.sessions
        journal, now = self._tree.services.journal.fail_fast, self._tree.services.clock.now()
        standing = (lambda record: sessions.result(record.id)) if wanted.status else None
        matches, cursor = await find_runs(journal, wanted, limit, cursor, now, standing)
        ending = sessions.directory.ending
        return RunPage((self._handle(x.id, x.session, ending(x.id), result) for x, result, _ in matches), cursor)

    async def send(
        self,
        to: Key | str,
        text: object,
        *,
        topic: str | None = None,
        id: str | None = None,
        timeout: float | None = 5.0,
        attachments: Sequence[Attachment] = (),
    ) -> None:
        """Give a message to the agent at a key, or to the run with an id, and return once it is in the journal.

        For `Context.receive` it may have a `topic`, and be any JSON data.

        It waits for room in the mailbox, and raises `actors.CallTimeout` after `timeout` seconds. One `id` is
        delivered once, so it is safe to send again. Raises UsageError: "not_working" if nobody can read it.
        """
        await self._tree.sessions.messages.send(to, text, id, timeout, topic=topic, attachments=attachments)

    def events(
        self,
        types: Iterable[str] | None = None,
        *,
        session: str | None = None,
        run: str | None = None,
        max_queue: int = 1000,
        drop_strategy: DropStrategy = "drop_oldest",
    ) -> Subscription:
        """Events from this moment on: `with rt.events() as events: async for event in events: ...`."""
        return self._bus.subscribe(
            session=session, run=run, types=types, max_queue=max_queue, drop_strategy=drop_strategy
        )

    async def suppress(self, session: str, target: str, reason: str, *, turns: int = 3) -> None:
        """Pause "role" or "role/index" for some of a session's turns, as an operator."""
        await self._tree.sessions.commands.suppress(session, target, reason, turns)

    async def release(self, session: str, target: str) -> None:
        """End a pause that `suppress` or an agent began."""
        await self._tree.sessions.commands.release(session, target)

    async def transcript(
        self, session: str, *, limit: int = 1000, attachments: bool = False, account: str | None = None
    ) -> Transcript:
        """The latest turns of a session's conversation, as its user would see them, with any that is under way.

        With `attachments`, those come with their bytes. With `account`, another's session raises UsageError.
        """
        if account is not None:
            await self._tree.sessions.check_session_owner(session, account)
        transcript = await self._tree.sessions.shared_state.transcript(session, limit, attachments=attachments)
        if account is not None:  # another may have begun the session meanwhile
            await self._tree.sessions.check_session_owner(session, account)
        return transcript

    async def forget(self, session: str, *, account: str | None = None) -> None:
        """Cancel a session's unfinished runs, and erase it and its forks. Cancelling the wait does not stop that.

        It is safe to call again, as one should after a crash or a BeamtreeError. With `account`, another's session
        raises UsageError.
        """
        if account is not None:
            await self._tree.sessions.check_session_owner(session, account)
        await self._tree.operations.perform(operations.Forget(session))

    # Files and memory

    async def files(self, session: str) -> dict[str, str]:
        """The text of each of a session's files, by path."""
        return (await self._tree.sessions.shared_state.files(session)).texts()

    async def memory(self, role: str, session: str | None = None) -> dict[str, str]:
        """A role's notes by id, oldest first: those that all sessions share, or those that it keeps within one."""
        return await self._tree.sessions.shared_state.notes(role, session)

    async def delete_note(self, role: str, id: str, *, session: str | None = None) -> None:
        """Delete a note, for the agents that start from now on. Raises UsageError: "unknown_note"."""
        await self._tree.sessions.shared_state.delete_note(role, id, session)

    # Accounts

    async def spending(
        self, account: str | None = None, *, days: int = 30, until: date | None = None
    ) -> list[Spending]:
        """What one account or each has spent on the UTC days up to `until`, or today; the latest day first."""
        return await self._tree.sessions.spending(account, days, until)

    # Models

    async def complete(
        self,
        request: str | Request,
        *,
        model: str | Sequence[str] | None = None,
        session: str = "",
        account: str | None = None,
        timeout: float | None = None,
        observer: CallObserver | None = None,
    ) -> Reply:
        """One model call through the dispatcher, with no agent, journal or budget. Check the reply's `stop`."""
        if isinstance(request, str):
            request = Request(messages=(Message(role="user", text=request),))
        models = model or self._config.runtime.model or LOCAL_MODEL
        providers = self._tree.services.providers
        return await providers.complete(
            models, request, session=session, account=account, timeout=timeout, observer=observer
        )

    @property
    def _durable(self) -> bool:
        return bool(self._config.runtime.state_dir or self._config.journal.url or self._config.journal.url_env)

    @property
    def _tree(self) -> Tree:
        if self._running is None:
            raise UsageError("not_running", "the runtime is not running; use it inside `async with Runtime() as rt:`")
        if running_durable_code():
            raise outside_a_step("use the Runtime")
        if not self._running.root.alive:
            raise BeamtreeError("stopped", "the root supervisor has died; leave the `async with` to see why")
        return self._running

    def _handle(self, id: str, session: str, ending: Ending, standing: Result) -> Run:
        if standing.finished:
            ending.result = standing
        return Run(id, session, ending, self._tree.sessions, self._bus)


class HostedRuntime(Runtime):
    """A Runtime as the daemon, a cluster and tests use it: built from given parts, with its tree in view."""

    def __init__(self, config: Config | None = None, *, parts: Parts | None = None, **options: Any) -> None:
        super().__init__(config, **options)
        self._parts = parts or Parts()

    @property
    def tree(self) -> Tree:
        return self._tree

    @property
    def config(self) -> Config:
        return self._config


def config_of(rt: Runtime) -> Config:
    return rt._config


def deps_of(rt: Runtime) -> object:
    return rt._deps


def tree_of(rt: Runtime) -> Tree:
    return rt._tree


def replace_parts(rt: Runtime, config: Config, parts: Parts) -> None:
    """Have a user's own Runtime, which is not yet entered, start as a HostedRuntime would."""
    rt._config, rt._parts = config, parts
