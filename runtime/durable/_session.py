"""A session that is awake, and its subtree.

_session (rest_for_one)
├─ _state         holds the lease
├─ _agents        supervises the runs' processes
└─ _coordinator   supervises the runs' coordinators, _run/N
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol

from actors import Actor, Reason, Ref
from actors.lowlevel import log
from runtime._keys import system_key
from runtime._signals import Condition, unawaited
from runtime.durable._environment import Environment
from runtime.durable._process import BACKOFF
from runtime.durable._run import Run
from runtime.durable._store import Store
from runtime.errors import BeamtreeError
from runtime.journal import OpenedSession
from runtime.replicas import Elsewhere
from supervisors import ChildSpec, DynamicSupervisor, RestartBudget, Supervisor, TooManyRestarts
from supervisors.lowlevel import ChildHandle

KEEP_AWAKE_SECONDS = 86_400.0
EVICTED = "evicted"
_BUDGET = RestartBudget(max_restarts=6, max_seconds=60.0)


class SessionHolder(Protocol):
    """What a session needs of its directory."""

    environment: Environment
    owner: str
    session_idle: float

    def open_store(self, opened: OpenedSession, on_lost: Callable[[BaseException], None]) -> Store: ...
    def adopt(self, id: str, session: str) -> Run[Any]: ...
    def session_closed(self, session: Session) -> None: ...


class Session:
    """A session in memory. It outlives its subtree's crashes, and each new `_state` takes a new lease.

    Attributes:
        users: How many requests need it open.
        named: Its user chose its name, and so can come back to it.
        keep_awake: It is likely to be used again soon, so it stays open for a while.
        fault: Why it cannot be opened here.
        successor: The replica that is given its lease when it closes.
        opening: Its first lease, if that was asked for before the session was woken.
    """

    successor: str | None = None
    opening: asyncio.Future[OpenedSession | None] | None = None

    def __init__(self, holder: SessionHolder, name: str) -> None:
        self.holder = holder
        self.name = name
        self.runs: dict[str, Run[Any]] = {}
        self.store: Store | None = None
        self.users = 0
        self.named = self.keep_awake = self._was_opened = False
        self.fault: BeamtreeError | None = None
        self.changed = Condition()
        self._supervisors: tuple[Ref[DynamicSupervisor], Ref[DynamicSupervisor]] | None = None
        self._tree = ChildHandle()
        self._idle: asyncio.TimerHandle | None = None

    @property
    def needed(self) -> bool:
        return bool(self.runs or self.users or not self._was_opened)

    def add(self, run: Run[Any]) -> None:
        if run.id not in self.runs:
            self.runs[run.id] = run
            self.review()
            if self.store and self._supervisors:
                run.start(self.store, *self._supervisors)

    def review(self) -> None:
        """Close now, later or not at all. Call it after any change to what needs the session."""
        if self._idle:
            self._idle.cancel()
        if self.store and not self.needed:
            kept = KEEP_AWAKE_SECONDS * (self.named and self.store.keeps_awake)
            if seconds := max(self.holder.session_idle * self.keep_awake, kept):
                self._idle = asyncio.get_running_loop().call_later(seconds, self._close)
            else:
                self._close()

    def start(self, supervisor: Ref[DynamicSupervisor]) -> None:
        if not self._tree.supervised:
            children: list[ChildSpec[Any]] = [
                ChildSpec(SessionState, system_key("state", self.name), (self,), start_timeout=None),
                DynamicSupervisor.spec(system_key("agents", self.name)),
                ChildSpec(
                    Coordinators, system_key("coordinator", self.name), (self,), shutdown="infinity", start_timeout=None
                ),
            ]
            key, on_exit = system_key("session", self.name), partial(self._exited, supervisor)
            options: Any = {"strategy": "rest_for_one", "backoff": BACKOFF, "budget": _BUDGET, "on_exit": on_exit}
            self._tree.start(supervisor, Supervisor.spec(key, children, **options))

    async def open(self, on_lost: Callable[[BaseException], None]) -> Store | None:
        if wait_confirmed := self.holder.environment.wait_confirmed:
            await wait_confirmed()
        opening, self.opening = self.opening, None
        opened = await (opening or self.holder.environment.journal.open_session(self.name, self.holder.owner))
        self._was_opened = True
        if opened is None:
            self.fault = Elsewhere(self.name)
            self._close()
            return None

        def lost(error: BaseException) -> None:
            self.forget(store)  # at once, since the runs' memory is now ahead of what the journal will ever hold
            on_lost(error)

        store, unfinished = self.holder.open_store(opened, lost), {record.id for record in opened.unfinished}
        for run in self.runs.values():
            run.fresh &= run.id in unfinished  # else another runtime has been at it
        for record in opened.unfinished:
            self.holder.adopt(record.id, self.name)
        self.store = store
        self.start_runs(self._supervisors)
        return store

    def start_runs(self, supervisors: tuple[Ref[DynamicSupervisor], Ref[DynamicSupervisor]] | None) -> None:
        self._supervisors = supervisors
        if self.store and supervisors:
            for run in list(self.runs.values()):
                run.start(self.store, *supervisors)
        self.changed.notify()
        self.review()

    def forget(self, store: Store) -> None:
        store.lose()
        if self.store is store:
            self.store = None
            for run in self.runs.values():
                run.ready = False

    def evict(self, successor: str | None = None) -> None:
        """Close now, whatever needs it. Its runs leave memory as they stand."""
        self.successor = successor
        self.fault = BeamtreeError(EVICTED, f"session {self.name} was closed")
        if self.store:
            self.forget(self.store)
        if self._tree.supervised:
            self._close()
        else:
            self.holder.session_closed(self)
            self.changed.notify()

    def _close(self) -> None:
        self.store = None
        self._tree.stop()

    def _exited(self, supervisor: Ref[DynamicSupervisor], reason: Reason, restarting: bool) -> None:
        if not restarting and self._tree.exited(supervisor):
            if isinstance(reason.exception, TooManyRestarts) and not self.holder.environment.drain.begun:
                self.fault = BeamtreeError("crashed", f"session {self.name} keeps crashing: {reason.exception}")
            self.store = self._supervisors = None
            self.review()
            self.holder.session_closed(self)
            self.changed.notify()


class SessionState(Actor):
    """The actor that holds the lease. It takes that in a task, so that it can be stopped while storage is away."""

    trap_exit = True

    def __init__(self, session: Session) -> None:
        self._session = session
        self._store: Store | None = None

    async def init(self) -> None:
        self.start_task(self._open())

    async def _open(self) -> None:
        self._store = await self._session.open(partial(self._lose_lease, self.ref))

    def _lose_lease(self, ref: Ref[SessionState], error: BaseException) -> None:
        """Losing it to another replica is no crash. The next `_state` takes a new one, or finds the new owner."""
        if not ref.alive:
            return
        if isinstance(error, BeamtreeError) and error.kind == "fenced":
            log(logging.INFO, "session.lease_lost", session=self._session.name, cause=error.message)
            self._store = None  # there is nothing to release
            self.stop(Reason("shutdown", "lease lost"))
        else:
            self.stop(Reason.of(error))

    def _closed_(self) -> None:
        if store := getattr(self, "_store", None):
            self._session.forget(store)

    async def terminate(self, reason: Reason) -> None:
        if self._store and reason.clean:  # nobody waits for it: a lease that is not released ends with its owner
            store, journal, to = self._store, self._store.environment.journal, self._session.successor
            # A named session's retention counts from its release, and another replica may be waiting for it.
            urgent = self._session.named or store.was_empty or store.environment.replicas.shared
            unawaited(journal.release(store.lease, to, was_empty=store.was_empty, urgent=urgent))

    def describe(self) -> Mapping[str, object]:
        return self._store.describe() if self._store else {"waiting_on": "the journal"}


class Coordinators(DynamicSupervisor):
    """The supervisor of a session's coordinators. Its row in `dump` tells what all the runs wait for."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session

    async def init(self) -> None:
        if workers := self._session.holder.environment.registry.lookup(system_key("agents", self._session.name)):
            self._session.start_runs((workers, self.ref))

    def describe(self) -> Mapping[str, object]:
        runs = [run for run in list(self._session.runs.values()) if run.ready]
        if held := next((run for run in runs if run.lacks), None):
            return {"status": "misconfigured", "waiting_on": f"a config for run {held.id}: {held.lacks}"}
        keys = [str(each.key) for run in runs for each in list(run.open) if each.leads and not each.ended]
        if not keys:
            return {"status": "working" if runs else "idle"}
        more = f" and {len(keys) - 1} more" if len(keys) > 1 else ""
        return {"status": "coordinating", "waiting_on": f"agent {keys[0]}{more}", "waits_for": keys[:100]}
