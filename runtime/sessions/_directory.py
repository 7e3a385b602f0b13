"""The runs that a runtime has in memory, and who waits for their results."""

from __future__ import annotations

import asyncio
import json
from collections import deque
from collections.abc import Awaitable, Callable, Container, Iterable, Mapping
from typing import Any
from weakref import WeakValueDictionary

from actors import Actor
from registry import Registry
from runtime._result import Result
from runtime._signals import Condition
from runtime.agents import OutputFormat, RunSettings, SessionStore
from runtime.calls import Services
from runtime.coordination import DEFAULT_TEAM, Team
from runtime.durable import Directory
from runtime.journal import ACTOR_RUN, OpenedSession
from runtime.sessions._coordinator import RunCoordinator
from runtime.sessions._events import run_finished
from runtime.sessions._request import DEFAULT, RunRequest
from runtime.sessions._run import Configuration, Post, TaskRun
from runtime.subsumption import split_target

_CONFIGURATIONS_KEPT = 1000
_MOST_ANNOUNCED = 10_000
_SPARE_UNSTORED = 1000

DEAD_LETTERS = "dead_letters/"  # the runtime-wide list of durable actors' latest
DURABLE_ACTORS: dict[Registry, Callable[[], Any]] = {}  # gives those of each runtime that is running


class Ending(Condition):
    """A run's result, for as long as somebody holds this. It is notified whenever the run leaves memory.

    `changes` counts the times that another replica may have changed the run, so that a reader can tell if it must read
    again.
    """

    __slots__ = ("__weakref__", "changes", "result")

    def __init__(self) -> None:
        super().__init__()
        self.result: Result | None = None
        self.changes = 0

    def mark_stale(self, _ended: bool) -> None:
        self.changes += 1
        self.notify()


class RunDirectory(Directory[TaskRun]):
    """The runs and sessions in memory, with the configurations that they began with.

    Attributes:
        on_parked: Gets the keys of the agents of each run that is parked.
        announces_all: The next subscriber to all sessions hears of the approvals that are parked.
        announcer: Has one run announce them. A cluster's head sets its own, since it must never take up a run.
    """

    environment: Services
    new_actor_run: Callable[[str], TaskRun]
    post: Post
    coordinator_class: type[Actor] = RunCoordinator

    def __init__(self, services: Services) -> None:
        super().__init__(services)
        self.endings: WeakValueDictionary[str, Ending] = WeakValueDictionary()
        self.on_parked: Callable[[list[str]], object] | None = None
        # A parked run wakes with the settings that it began with, and with any objects that the journal cannot hold.
        self._configurations: deque[tuple[float, Configuration]] = deque(maxlen=_CONFIGURATIONS_KEPT)
        self._unstored: dict[str, tuple[RunRequest | None, OutputFormat | None]] = {}
        self._started_at = services.clock.now()
        self.announces_all = False
        self.announcer: Callable[[str, str], Awaitable[None]] = self.announce

    def configure(self, settings: RunSettings, teams: Mapping[str, Team]) -> None:
        configuration = Configuration(settings, {DEFAULT: DEFAULT_TEAM, **teams})
        if self._configurations:
            self.in_background(self.wake_diverged())
        if self.counted and not (self.parked or self.runs):
            self._configurations.clear()
        self._configurations.append((self.environment.clock.now(), configuration))
        self.session_idle = settings.limits.session_idle
        for run in self.runs.values():
            run.changed.notify()
            for agent in set(run.questions.values()) if run.diverged else ():
                if agent.activity:
                    agent.activity.wake()

    def configuration(self, at: float | None = None) -> Configuration:
        """The configuration in force at a moment, or else the oldest that is kept; by default the latest."""
        earlier = (each for since, each in reversed(self._configurations) if at is None or since <= at)
        return next(earlier, self._configurations[0][1])

    def ending(self, id: str) -> Ending:
        return self.endings.get(id) or self.endings.setdefault(id, Ending())

    def is_awaited(self, id: str) -> bool:
        return id in self.endings

    def is_full(self) -> bool:
        return len(self.runs) - len(self.waiting) >= self.configuration().settings.limits.active_runs

    def has_backlog(self) -> bool:
        dispatchers = self.environment.providers.dispatchers
        return super().has_backlog() or bool(dispatchers and dispatchers.has_backlog())

    def new_run(self, id: str, session: str) -> TaskRun:
        if id.startswith(ACTOR_RUN):
            return self.new_actor_run(id)
        run = TaskRun(self.environment, self, id, session)
        request, run.output = self._unstored.pop(id, (None, None))
        if request:
            run.take(request, run.output)
        return run

    def remove(self, run: TaskRun, how: str | None) -> None:
        super().remove(run, how)
        result = run.result if how else None
        if ending := self.endings.get(run.id):
            ending.result = ending.result or result
            ending.notify()
        if result:
            now = self.environment.clock.now()
            self.environment.bus.publish_nowait(run_finished(result, getattr(run, "accepted_at", now), now))
            return
        self.on_move(run, None)
        if how == "parked":
            self._keep_unstored(run)
            if self.on_parked:
                self.on_parked([str(agent.key) for agent in run.processes.values()])

    def _keep_unstored(self, run: TaskRun) -> None:
        """Keep the objects of a parked run that the journal cannot hold.

        Another replica may end or erase the run unseen. So a replica keeps no request, and the oldest classes go.
        """
        request = None if self.environment.replicas.shared or not isinstance(run.request.team, Team) else run.request
        if request or (run.output and not run.request.output_class):
            self._unstored[run.id] = request, run.output
        if self.environment.replicas.shared and len(self._unstored) > self.parked + _SPARE_UNSTORED:
            del self._unstored[next(iter(self._unstored))]

    def forget_results(self, session: str) -> None:
        """As `forget_runs`, for a session that another replica may have erased."""
        for id, ending in list(self.endings.items()) if self.environment.replicas.shared else ():
            if ending.result and ending.result.session == session:
                del self.endings[id]

    def forget_runs(self, ids: Iterable[str]) -> None:
        """Drop what is held for runs that the journal no longer has. A handle keeps the result that it has."""
        for id in ids:
            self._unstored.pop(id, None)
            if ending := self.endings.pop(id, None):
                ending.notify()
        self.count_parked(0, 0.0)

    def open_store(self, opened: OpenedSession, on_lost: Callable[[BaseException], None]) -> SessionStore:
        return SessionStore(self.environment, opened, on_lost, self._tell_suppressed)

    async def wake_parked(self, session: str, role: str | None, index: int | None) -> None:
        key = None if role is None or index is None else f"{session}/{role}/{index}"
        for waiter in await self.environment.journal.parked(session=session, role=role, key=key):
            # A session may have a great many durable actors, all idle; and a queued run has no agent yet.
            if role or not (waiter.run.startswith(ACTOR_RUN) or waiter.role.startswith("_")):
                self.adopt(waiter.run, session)

    def wake_queued(self, id: str, session: str) -> None:
        """Have a queued run ask again for the runs ahead of it, after the commit that the caller is about to queue."""
        if (run := self.runs.get(id)) is None:
            asyncio.get_running_loop().call_soon(lambda: self.environment.drain.begun or self.adopt(id, session))
        elif run.wake_at is None:
            run.wake_in_queue()
        else:  # it is leaving memory, so the waker must find it due
            self.count_parked(0, 0.0)

    async def flag_approvals(self, session: str) -> None:
        """Flag the approvals of a session whose queue has changed. A parked run is woken, to keep `dump` true."""
        asking = await self.environment.journal.parked(session=session, asking=_MOST_ANNOUNCED)
        for id in dict.fromkeys([*(each.run for each in asking), *self.session(session).runs]):
            may_ask = not id.startswith(ACTOR_RUN) and (id not in self.runs or self.runs[id].questions)
            if may_ask and (run := await self.awake(id, session)):
                run.flag_approvals()

    def unflag_approvals(self, session: str) -> None:
        """Wake the session's parked runs that ask, so that they see that a run has left the queue."""

        async def wake() -> None:
            for waiter in await self.environment.journal.parked(session=session, asking=_MOST_ANNOUNCED):
                self.adopt(waiter.run, session)

        self.in_background(wake())

    async def awake(self, id: str, session: str) -> TaskRun | None:
        """A run of a session that is open here, once it is ready. None if it has finished."""
        while (record := await self.environment.journal.run(id)) and record.finished_at is None:
            await _wait_ready(run := self.adopt(id, session))
            if run.ready:
                return run
        return None

    def _tell_suppressed(self, store: SessionStore, target: str) -> None:
        """Wake the agents that wait, in memory or not, so that they look at their suppressions again."""
        for run in self.session(store.session).runs.values():
            for agent in run.open:
                if agent.activity:
                    agent.activity.wake()
        if store.parked:
            self.in_background(self.wake_parked(store.session, *split_target(target)))

    def note_subscriber(self, session: str | None, run: str | None, types: Container[str]) -> None:
        """Wake parked runs to announce their approvals: the run that it follows, or those from before a restart."""
        if ("approval_requested" in types or "question_asked" in types) and run not in self.runs:
            if session or run or self.announces_all:
                self.in_background(self._announce_parked(session, run))
            self.announces_all &= bool(session or run)

    async def _announce_parked(self, session: str | None, id: str | None) -> None:
        for waiter in await self.environment.journal.parked(session=session, run=id, asking=_MOST_ANNOUNCED):
            is_news = id or json.loads(waiter.data)["at"] < self._started_at
            if is_news and waiter.since is not None and not self.environment.drain.begun:
                await self.announcer(waiter.run, waiter.session)  # one at a time, so that they are parked again as fast

    async def announce(self, id: str, session: str) -> None:
        """Wake a parked run, which asks again for its approvals."""
        if id not in self.runs:
            run = self.adopt(id, session)
            run.asks_again = True
            await _wait_ready(run)


async def _wait_ready(run: TaskRun) -> None:
    """Wait until it has been read back, or has left memory."""
    while not (run.ready or run.left):
        await run.changed.wait()
