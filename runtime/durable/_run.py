"""A run: a coordinator and the processes that it starts, from acceptance to a result."""

from __future__ import annotations

import asyncio
import json
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from actors import Actor, Ref
from actors.lowlevel import log
from runtime import journal
from runtime._signals import Condition
from runtime._values import Failure, FinalStatus, failure_of, json_of
from runtime.durable._entries import Decided, QuestionClosed
from runtime.durable._environment import Environment
from runtime.durable._origin import Origin
from runtime.durable._process import Process
from runtime.durable._run_state import OWN_STREAM, Noted, RunState, next_seq_after
from runtime.durable._store import Store
from runtime.errors import BeamtreeError
from runtime.journal import Park, Put, RunRecord, Unpark, Waiter, Write
from supervisors import DynamicSupervisor

P = TypeVar("P", bound=Process)

DIVERGED = "diverged/"  # the prefix that marks parked runs to wake when the code may have changed


class RunHolder(Protocol):
    """What a run needs of its directory."""

    coordinator_class: type[Actor]
    on_move: Callable[[Any, int | None], object]

    def remove(self, run: Any, how: str | None) -> None: ...
    def note_unparked(self) -> None: ...
    def note_waiting(self, run: Any) -> None: ...


class _Root(Process):
    """The process of a run's coordinator."""

    run: Run[Any]
    state: RunState

    def stop(self, status: FinalStatus, error: Failure) -> None:
        if not self.ended:
            self.run.abort(error)

    def _crashed(self, reason: str) -> None:
        if self.run.ready:  # else its stream's length is not known yet
            super()._crashed(reason)


class Run(Generic[P]):
    """A run that is in memory. Its processes belong to it, so a parent that crashes finds them again by id.

    Attributes:
        open: Its processes that have not closed.
        questions: The process that asks each open question, by id.
        halted: How all its processes are to end, once it has been cancelled or has timed out.
        fresh: It was accepted just now, so there is nothing to read back.
        ready: It has been read back under its session's present lease, and has not begun to leave.
        left: It has left memory: with a result, parked, or because it is another runtime's.
        stored_seq: As `next_seq`, but by the commits that are durable. None until it is loaded.
        next_seq: Of its next entry. One count serves all its processes, so it gives the order of their commits.
        wake_at: Set once it is parked.
        asks_again: Its open questions are announced again, as after a restart. Only being woken is no reason to.
        fault: Why it left memory unfinished, if it cannot be read back and must not fail.
        origin: Set if it is a retry or a fork.
        lacks: What it needs from the config before it can go on, and `lacks_kind` the kind of that error.
        wanted_deps: Its code has asked for deps, and there are none.
        changed: Notified when it becomes ready, is halted or leaves, a process closes, or a mailbox is read.
        step_watchers: Called whenever durable code has committed steps.
        receipts: The recipient and id of each message that is being delivered.
    """

    # So that a subclass's own attributes stay few enough for Python to share their keys.
    __slots__ = (
        "__dict__",
        "__weakref__",
        "_holder",
        "_workers",
        "active_at",
        "changed",
        "environment",
        "fresh",
        "halted",
        "id",
        "left",
        "next_seq",
        "open",
        "processes",
        "questions",
        "ready",
        "root",
        "session",
        "store",
        "stored_seq",
        "wake_at",
    )  # fmt: skip

    process_class: ClassVar[type[Actor]]
    coordinator_class: ClassVar[type[Actor] | None] = None
    max_crashes = max_interruptions = 5
    max_history, cleanup_time = 100_000, 10.0
    step_watchers: tuple[Callable[[], None], ...] = ()
    receipts: frozenset[tuple[str, str]] = frozenset()
    _long_waits = 0
    in_named_session = False
    asks_again: bool | None = None
    lacks: str | None = None
    lacks_kind = ""
    wanted_deps = False
    fault: Failure | None = None
    origin: Origin | None = None
    store: Store
    root: _Root

    def __init__(self, environment: Environment, holder: RunHolder, id: str, session: str) -> None:
        self.environment = environment
        self.id = id
        self.session = session
        self.fresh = self.ready = self.left = False
        self.halted: tuple[FinalStatus, Failure] | None = None
        self.processes: dict[str, P] = {}
        self.open: dict[P, None] = {}
        self.questions: dict[str, P] = {}
        self.changed = Condition()
        self.active_at = 0.0
        self.next_seq = 0
        self.stored_seq: int | None = None
        self.wake_at: float | None = None
        self._holder = holder

    @property
    def id_for_code(self) -> str:
        """Its id as durable code knows it, which a replay of copied steps must find unchanged."""
        return self.origin.first if self.origin else self.id

    @property
    def id_for_effects(self) -> str:
        """Its id in idempotency keys and messages' ids, which a retry must not change."""
        return self.origin.retried or self.id if self.origin else self.id

    @property
    def is_wrapping_up(self) -> bool:
        """Whether all its processes have ended, so that its result, or its next process, is a moment away."""
        return (
            (self.ready or (hasattr(self, "root") and bool(self.root.ended)))
            and not self.lacks
            and all(each.ended for each in self.open)
        )

    @property
    def waits_long(self) -> bool:
        """Whether some of it waits for a person, a message or a later moment, so it may be worth parking."""
        return bool(self.questions or self._long_waits)

    @property
    def diverged(self) -> bool:
        return any(x.kind == "diverged" for each in set(self.questions.values()) for x in each.state.waiting_for())

    async def wait_for_change(self) -> None:
        """Wait for `changed`. Raises its `fault`, since waking it again would only meet that again."""
        await self.changed.wait()
        if self.fault:
            raise BeamtreeError(self.fault.kind, self.fault.message)

    # What a subclass supplies

    def restore(self, record: RunRecord | None, rows: list[journal.Entry]) -> RunState:
        """Fold the rows, and `add` each process. A fresh run has no record."""
        raise NotImplementedError

    def failure(self, error: Failure) -> Write:
        """The write that ends the run when its program cannot."""
        raise NotImplementedError

    def readers(self, topic: str | None = None) -> tuple[list[P], bool]:
        """Who gets a message to the run now, and whether it is kept for processes that start later."""
        raise NotImplementedError

    def release_queued(self) -> Sequence[Write]:
        """Wake the runs that are queued behind it. Returns the writes that must go with its `Finish`."""
        return ()

    def needs(self) -> set[str]:
        """What a replica must offer to go on with it now."""
        return set()

    def flag_approvals(self) -> None:
        """Called when a message has come that may bear on what it asks a person."""

    def on_commit(self) -> None:
        """Called when one of its commits is durable."""

    # Loading

    def start(self, store: Store, workers: Ref[DynamicSupervisor], coordinators: Ref[DynamicSupervisor]) -> None:
        """Start its coordinator. Called again whenever the session's subtree has restarted."""
        if getattr(self, "store", None) is not store:
            self.store, self.ready, self.halted, self.wake_at = store, False, None, None
            self.processes, self.open, self.questions = {}, {}, {}
            self.root = _Root(self, store, OWN_STREAM, store.take_key("_run"), RunState(), None)
        self._workers = workers
        for process in [each for each in self.open if each.ended]:
            self.launch(process)
        if not self.left:
            self.root.start(coordinators, self.coordinator_class or self._holder.coordinator_class)

    async def load(self) -> None:
        """Read it back from the journal. It is then `ready`, unless it has finished or cannot be read."""
        record, rows, stored = None, list[journal.Entry](), self.environment.journal
        try:
            if not self.fresh:
                record, rows = await asyncio.gather(stored.run(self.id), stored.entries(self.id))
                if record is None or record.finished_at is not None:
                    return self.root.end("gone", self.commit())
                if self.asks_again is None:
                    self.asks_again = not record.parked
                if record.parked:
                    self.commit(Unpark(self.id), self.store.count_parked(-1))
                    self._holder.note_unparked()
            self.fresh = False
            self.next_seq = next_seq_after(rows)
            self._holder.on_move(self, self.next_seq)
            self.stored_seq = self.next_seq
            self.root.state = self.restore(record, rows)
            if record and record.parked and self.diverged:
                self.commit(Put("", DIVERGED + self.id, None))
        except BeamtreeError as error:
            if error.kind == "journal_closed":
                raise
            return self.abort(failure_of(error))
        self.ready, self.root.state.crashes = True, 0
        if halted := self.root.state.notes.get("halted"):
            self._halt(*json.loads(halted))
        self.changed.notify()
        return None

    def add(self, process: P) -> None:
        self.processes[process.id] = process
        if process.parent:
            process.parent.children.append(process)
        if not process.closed:
            self.store.processes[process.key] = process
            self.open[process] = None
            for id in process.state.questions:
                self.note_question(id, process)

    def launch(self, process: P) -> None:
        process.start(self._workers, self.actor_class(process))

    def actor_class(self, process: P) -> type[Actor]:
        return self.process_class

    # Writing

    def commit(self, *writes: Write) -> asyncio.Future[None]:
        """Queue the writes now. Should the journal refuse them, the run fails."""
        self.active_at = self.environment.clock.now() if self.waits_long else 0.0
        committed = self.store.commit(*writes)
        committed.add_done_callback(partial(self._check, reaches=self.next_seq if self.ready else None))
        return committed

    def record(self, name: str, value: str, *also: Write) -> asyncio.Future[None]:
        """Set one of its notes."""
        return self.root.append(Noted(name=name, value=value), *also)

    def _check(self, committed: asyncio.Future[None], concluding: bool = False, reaches: int | None = None) -> None:
        """Abort the run if the journal refused a commit, since memory is then ahead of it. Its session goes on."""
        error = None if committed.cancelled() else committed.exception()
        if isinstance(error, BeamtreeError) and (self.ready or concluding):
            self.abort(failure_of(error))
        elif error is None:
            self.stored_seq = reaches or self.stored_seq
            self.on_commit()

    def note_question(self, id: str, process: P) -> None:
        self.questions[id] = process
        self.active_at = self.environment.clock.now()
        self._holder.note_waiting(self)

    def close_question(self, id: str) -> list[Write]:
        """The writes that close it, if it is open."""
        if (process := self.questions.pop(id, None)) is None:
            return []
        process.on_question_closed(id)
        return [process.write(QuestionClosed(call_id=id))]

    @contextmanager
    def long_wait(self, is_long: bool = True) -> Iterator[None]:
        """A block in which some of its code sleeps or waits for a message, so that the run may be parked."""
        self._long_waits += is_long
        if is_long:
            self.active_at = self.environment.clock.now()
            self._holder.note_waiting(self)
        try:
            yield
        finally:
            self._long_waits -= is_long

    def answer(self, answer: Decided, *also: Write) -> asyncio.Future[None]:
        process = self.questions.pop(answer.call_id)
        if process.activity:
            process.activity.wake(answer.call_id)
        return process.append(answer, *also)

    # Ending

    def halt(self, status: FinalStatus, why: str) -> asyncio.Future[None]:
        """End every process, now and to come, and leave the coordinator to sum up. The first halt stands."""
        if self.halted or not self.ready:
            return self.store.commit()
        committed = self.record("halted", json.dumps([status, why]))
        self._halt(status, why)
        return committed

    def _halt(self, status: FinalStatus, why: str) -> None:
        self.halted = status, Failure(kind=status, message=why)
        self.stop_all(*self.halted)
        self.changed.notify()

    def stop_all(self, status: FinalStatus, error: Failure) -> None:
        for process in reversed(list(self.open)):  # children first, so that each is told the real cause
            process.stop(status, error)

    def conclude(self, status: FinalStatus, *writes: Write, last_resort: bool = False) -> None:
        """Commit its `Finish`. The run leaves once that is durable, even if the coordinator has died by then."""
        self.ready = False
        committed = self.store.commit(*writes, *self.release_queued())
        if not last_resort:
            committed.add_done_callback(partial(self._check, concluding=True))
        self.root.finish(status, committed)

    def abort(self, error: Failure) -> None:
        """Fail the run at once, without its coordinator."""
        if not self.store.lost:
            log(logging.ERROR, "run.aborted", run=self.id, kind=error.kind, cause=error.message)
            self.ready = False
            self.stop_all("failed", error)
            self.conclude("failed", self.failure(error), last_resort=True)

    def park(self) -> bool:
        """Leave memory, if the run does nothing but wait, until it is used or a timer of its is due."""
        if not (self.ready and self.waits_long):
            return False
        due = math.inf
        everyone: list[Process] = [self.root, *self.open]
        for process in everyone:
            if process.parent and not (process.is_launched or process.ended):
                continue  # its parent waits for an operator, and has not asked for it since the run was read back
            if process.ended or process.has_senders or not process.activity:
                return False
            if (at := process.activity.wakes_at()) is None:
                return False
            due = min(due, at)
        shown = everyone[1:] or everyone  # the coordinator of a queued run is all that there is to see of it
        park = Park(self.id, due if due < math.inf else None, tuple(_waiter(each) for each in shown if each.activity))
        marks = [Put("", DIVERGED + self.id, "true")] if self.diverged else []
        self.ready, self.wake_at = False, due
        committed = self.commit(park, *marks, self.store.count_parked(1, (each.key for each in shown)))
        for process in everyone:
            process.end("parked", committed)
        return True

    def process_closed(self, process: P) -> None:
        if process.store is not self.store or self.left:
            return
        self.open.pop(process, None)
        self.root.state.crashes = 0
        for id in process.state.questions:
            self.questions.pop(id, None)
        self.changed.notify()
        if self.root.closed and not self.open:
            self.leave(self.root.ended)

    def leave(self, how: str | None = None) -> None:
        """Leave memory. `how` is the `ended` of its coordinator, if it had one."""
        if not self.left:
            self.left, self.ready = True, False
            self._holder.remove(self, how)
            self.changed.notify()
            for process in self.processes.values():  # they refer to each other, and collecting cycles is slow
                process.children.clear()
            self.processes.clear()
            if hasattr(self, "root") and self.root.closed:
                del self.root.run


def _waiter(process: Process) -> Waiter:
    assert process.activity is not None
    facts = {**process.activity.describe(), "capacity": process.capacity}
    facts.setdefault("mailbox", len(process.state.unread))
    facts["at"] = process.store.environment.clock.now()
    since = min((each.since for each in process.state.questions.values()), default=None)
    return Waiter(str(process.key), process.key.role, since, json_of(facts))
