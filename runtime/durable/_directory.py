"""The runs and sessions that a runtime has in memory. The journal has all the rest."""

from __future__ import annotations

import asyncio
import math
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, Generic, TypeVar

from actors import Actor
from runtime._signals import Condition, Latch, unawaited
from runtime._values import Failure
from runtime.durable._environment import Environment
from runtime.durable._run import DIVERGED, Run
from runtime.durable._session import EVICTED, Session
from runtime.durable._store import Store
from runtime.errors import BeamtreeError, UsageError
from runtime.journal import Lease, Notify, OpenedSession, RunRecord, Wake
from runtime.replicas import Elsewhere

T = TypeVar("T")
R = TypeVar("R", bound=Run[Any])

MOST_WAITING = 256  # runs that stay in memory while they only wait; the oldest of any more are parked
_ADOPT = "adopt"  # the topic of a notice that a run needs its session's owner


class Directory(Generic[R]):
    """The table of runs and sessions in memory. It outlives every actor. A subclass says what its runs and stores are.

    Attributes:
        owner: The name under which this runtime holds leases.
        waking: Sessions that wait for the waker to start them.
        waiting: Runs that have been in a long wait since they were last looked at, oldest first.
        parked: How many runs are parked, once `counted`.
        place: For a runtime that takes no session itself. Names the replica for one that nobody has, or for a new one.
        on_adopt: Called with the id of each run that it adopts.
        on_remove: Called with the id of each run that leaves memory, and whether that has ended.
        on_parking: Called by each `count_parked`.
        on_move: Called with a run that leaves memory with no result; or that is being loaded, with the `next_seq`
            that the journal has, and before its `stored_seq` changes.
        on_due: Called with the session of each parked run that is due, and is left for another runtime to wake.
        held: Sessions that take no new run for now, each with the moment when it does again.
        lacking: Sessions that may need what only another replica offers, each with any needs beyond its runs'.
    """

    coordinator_class: type[Actor]
    session_idle = 30.0

    def __init__(self, environment: Environment) -> None:
        self.environment = environment
        self.owner = environment.replicas.own.name
        self.runs: dict[str, R] = {}
        self.sessions: dict[str, Session] = {}
        self.waking: OrderedDict[str, Session] = OrderedDict()
        self.waiting: dict[R, None] = {}
        self._leaving: set[R] = set()
        self.parked = 0
        self.place: Callable[[str | None], str | None] | None = None
        self.on_adopt: Callable[[str], object] | None = None
        self.on_remove: Callable[[str, bool], object] | None = None
        self.on_parking: Callable[[int, float], object] | None = None
        self.on_move: Callable[[Any, int | None], object] = lambda *_: None
        self.on_due: Callable[[str], object] | None = None
        self.counted = False
        self.held: dict[str, Latch] = {}
        self._closed: set[str] = set()
        self.next_due = math.inf
        self.waking_grew, self.waiting_grew, self.due_sooner = Condition(), Condition(), Condition()
        self.lacking: dict[str, set[str]] = {}
        self.handover_due = Condition()
        self._background: set[asyncio.Future[None]] = set()
        environment.replicas.watches.local = self.runs
        environment.replicas.notices.listen(_ADOPT, self._adopt_as_asked)

    def new_run(self, id: str, session: str) -> R:
        raise NotImplementedError

    def open_store(self, opened: OpenedSession, on_lost: Callable[[BaseException], None]) -> Store:
        return Store(self.environment, opened, on_lost)

    def is_awaited(self, id: str) -> bool:
        """Whether somebody here wants the run's result, so that it is woken when due even if nothing else is."""
        return False

    def is_full(self) -> bool:
        """Whether it has as many runs at work as it may."""
        return False

    def has_backlog(self) -> bool:
        """Whether its runs have work queued that no limit holds back, so that more runs would only wait behind it."""
        return self.environment.journal.has_backlog()

    def session(self, name: str, *, urgent: bool = False) -> Session:
        """The session, which is woken if it is not in memory: ahead of the others, if that is `urgent`."""
        if (session := self.sessions.get(name)) is None:
            session = self.sessions[name] = Session(self, name)
            if name not in self._closed:
                self.waking[name] = session
                self.waking_grew.notify()
        if urgent and name in self.waking:
            self.waking.move_to_end(name, last=False)
        return session

    def open_along(self, name: str, committed: asyncio.Future[None]) -> None:
        """Take a new session's lease in the write to disk of a commit that has just been queued, and wake it after.

        Should the commit fail, the session closes again, and so gives up its lease.
        """
        # In a burst the session waits in line, and is smaller with no lease. A cluster's worker asks its head first.
        if committed.done() or self.has_backlog() or self.environment.wait_confirmed:
            return
        opening = unawaited(self.environment.journal.open_session(name, self.owner))

        def wake(_: object) -> None:
            self.session(name).opening = opening

        committed.add_done_callback(wake)

    @asynccontextmanager
    async def holding(self, name: str) -> AsyncIterator[None]:
        """Put a session in `held`, once nobody else has."""
        while earlier := self.held.get(name):
            await earlier.wait()
        self.held[name] = Latch()
        try:
            yield
        finally:
            self.held.pop(name).set()

    @asynccontextmanager
    async def closed(self, name: str) -> AsyncIterator[Lease]:
        """Stop a session and drop its runs from memory, as a crash would, and take its lease. Nothing wakes it.

        Afterwards, whoever has asked for it meanwhile asks again. Raises Elsewhere.
        """
        journal = self.environment.journal
        self._closed.add(name)
        try:
            if session := self.sessions.get(name):
                session.evict()
                while self.sessions.get(name) is session:
                    await session.changed.wait()
            # No value's name starts with the prefix, so none is read.
            if (opened := await journal.fail_fast.open_session(name, self.owner, prefix="#")) is None:
                raise Elsewhere(name)
            try:
                yield opened.lease
            finally:
                asyncio.ensure_future(journal.release(opened.lease, was_empty=True)).cancel()  # it goes through anyway
        finally:
            self._closed.remove(name)
            if session := self.sessions.get(name):
                session.evict()

    async def record(self, id: str, *, wait_for_storage: bool = False) -> RunRecord:
        """A run's record in the journal. Raises "unknown_run" or "result_evicted"."""
        journal = self.environment.journal if wait_for_storage else self.environment.journal.fail_fast
        if record := await journal.run(id):
            return record
        if status := await journal.evicted(id):
            why = f"run {id!r} ended as {status}, and its result was forgotten, or was removed for size"
            raise BeamtreeError("result_evicted", f"{why}; to keep results for longer, raise journal.max_size")
        raise UsageError("unknown_run", f"the journal holds no run {id!r}; `runs` lists those that it does")

    async def adopt_unless_elsewhere(self, record: RunRecord, *, wait_for_storage: bool = False) -> R | None:
        """Adopt a run. Returns None if its session is another replica's."""
        other = await self.other_owner(record.session, wait_for_storage=wait_for_storage)
        return None if other or self.place else self.adopt(record.id, record.session)

    async def other_owner(self, session: str, *, wait_for_storage: bool = False) -> str | None:
        """The other replica that has a session or, if none has and this one takes none, one that would take it."""
        environment, awake = self.environment, self.sessions.get(session)
        if not environment.replicas.shared or (awake and awake.store):
            return None
        owner = await (environment.journal if wait_for_storage else environment.journal.fail_fast).owner(session)
        if owner is None and self.place:
            return self.place(session)
        if owner is None and environment.drain.begun:
            return environment.replicas.successor()
        return None if owner == self.owner else owner

    async def check_here(self, session: str) -> None:
        """Raise Elsewhere unless this runtime has the session, or may take it."""
        if (other := await self.other_owner(session)) or self.place:
            raise Elsewhere(session, other)

    def ask_to_adopt(self, replica: str, id: str, session: str) -> Notify:
        """The write that has another replica adopt a run. Should it miss that, it finds the run as it renews."""
        return Notify(replica, _ADOPT, (id, session))

    def _adopt_as_asked(self, id: str, session: str) -> None:
        self.adopt(id, session)
        if self.is_full():
            self.environment.replicas.update(full=True)

    async def _pass_on(self, session: str, runs: Iterable[str]) -> None:
        """Have whoever has the session by now adopt these runs."""
        if other := await self.other_owner(session, wait_for_storage=True):
            await self.environment.journal.commit(None, *(self.ask_to_adopt(other, id, session) for id in runs))
        elif not self.environment.drain.begun:
            for id in runs:
                self.adopt(id, session)

    def note_lacking(self, session: str, *needs: str) -> None:
        if self.environment.replicas.shared and session in self.sessions:
            self.lacking.setdefault(session, set()).update(needs)
            self.handover_due.notify()

    def in_background(self, work: Coroutine[None, None, None]) -> None:
        self._background.add(task := unawaited(work))
        task.add_done_callback(self._background.discard)

    async def act(self, id: str, action: Callable[[R], Awaitable[T]], *, until_true: bool = False) -> T | None:
        """Wake a run and act on it. None if it has finished. A fenced action had no effect, and is repeated.

        Raises Elsewhere.
        """
        while True:
            if (run := self.runs.get(id)) is None:
                if (record := await self.record(id)).finished_at is not None:
                    return None
                await self.check_here(record.session)
                run = self.adopt(id, record.session)
            if run.session in self.waking:
                self.session(run.session, urgent=True)
            while not (run.ready or run.left):
                await run.wait_for_change()
            with _unless_fenced():
                if run.ready and ((outcome := await action(run)) or not until_true):
                    return outcome

    async def act_on_session(self, name: str, action: Callable[[Any], Awaitable[T]]) -> T:
        """Wake a session and act on its store, as `act` does."""
        if self.environment.replicas.others or self.place:
            await self.check_here(name)
        session = self.session(name, urgent=True)
        session.users += 1
        session.named = session.keep_awake = True
        session.review()
        try:
            while not session.fault:
                with _unless_fenced():
                    if session.store and not session.store.lost:
                        return await action(session.store)
                if not session.fault:  # else it may have closed during the action, and will not change again
                    await session.changed.wait()
            if session.fault.kind != EVICTED:
                raise session.fault
            while self.sessions.get(name) is session:
                await session.changed.wait()
        finally:
            session.users -= 1
            session.review()
        return await self.act_on_session(name, action)

    def make_room(self, most: int) -> bool:
        """Whether fewer than `most` runs are at work, once one that only waits has been parked if need be."""
        return len(self.runs) - len(self._leaving) < most or any(map(self.park, list(self.waiting)))

    def park(self, run: R) -> bool:
        if parked := run.park():
            del self.waiting[run]
            self._leaving.add(run)
        return parked

    def adopt(self, id: str, session: str) -> R:
        """Bring an accepted run into memory, unless it is there, and wake its session."""
        if (run := self.runs.get(id)) is None:
            run = self.runs[id] = self.new_run(id, session)
        awake = self.session(session)
        if self.on_adopt and id not in awake.runs:
            self.on_adopt(id)
        awake.add(run)
        return run

    def remove(self, run: Any, how: str | None) -> None:
        """Drop a run that has left memory. `how` is as in `Run.leave`."""
        self._leaving.discard(run)
        self.waiting.pop(self.runs.pop(run.id), None)
        if (session := self.sessions.get(run.session)) and session.runs.pop(run.id, None):
            session.named |= run.in_named_session
            session.keep_awake = session.named and run.wake_at is None
            session.review()
        if run.wake_at is not None:
            self.count_parked(1, run.wake_at)
        if how in (None, "parked"):
            self.environment.replicas.watches.review(run.id)
        if self.on_remove:
            self.on_remove(run.id, how not in (None, "parked"))

    async def wake_diverged(self) -> None:
        """Have the parked runs that diverged try the code as it is now."""
        if marks := await self.environment.journal.values("", DIVERGED):
            await self.environment.journal.commit(None, *(Wake(name.removeprefix(DIVERGED)) for name in marks))
            self.count_parked(0, 0.0)

    def note_unparked(self) -> None:
        self.count_parked(-1, math.inf)

    def count_parked(self, change: int, wake_at: float) -> None:
        """Keep `parked` and `next_due` up to date until the waker next asks the journal."""
        self.parked = max(self.parked + change, 0)
        if wake_at < self.next_due:
            self.next_due = wake_at
            self.due_sooner.notify()
        if self.on_parking:
            self.on_parking(change, wake_at)

    def note_waiting(self, run: Any) -> None:
        self.waiting[run] = None
        if len(self.waiting) == 1 or len(self.waiting) > MOST_WAITING:
            self.waiting_grew.notify()

    def session_closed(self, session: Session) -> None:
        """Start a closed session again if it is needed. Otherwise drop it, and pass on, fail or drop its runs."""
        if self.sessions.get(session.name) is not session:  # evicted between its supervisor's death and its own
            return
        if session.needed and not session.fault:
            self.waking[session.name] = session
            self.waking_grew.notify()
            return
        del self.sessions[session.name]
        self.waking.pop(session.name, None)
        self.lacking.pop(session.name, None)
        if session.runs and (session.successor or isinstance(session.fault, Elsewhere)):
            self.in_background(self._pass_on(session.name, list(session.runs)))
        for run in list(session.runs.values()):
            if session.fault and session.fault.kind == "crashed":
                finish = run.failure(Failure(kind="crashed", message=session.fault.message))
                committed = asyncio.ensure_future(self.environment.journal.commit(None, finish, *run.release_queued()))
                committed.add_done_callback(lambda done, run=run: run.leave(None if done.exception() else "failed"))  # type: ignore[misc]
            else:
                run.leave()


@contextmanager
def _unless_fenced() -> Iterator[None]:
    try:
        yield
    except BeamtreeError as error:
        if error.kind != "fenced":
            raise
