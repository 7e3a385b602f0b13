"""A durable process: a stream of entries, a mailbox, and a place in a supervision tree."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Protocol, Self

from actors import Actor, Reason, Ref
from actors import lowlevel as kernel
from registry import Key
from registry.lowlevel import node_of
from runtime._values import Failure, FinalStatus, failure_of, storable
from runtime.durable._entries import Crashed, ProcessState, Received, Waiting
from runtime.durable._steps import Entry
from runtime.durable._store import Store
from runtime.errors import BeamtreeError
from runtime.journal import Append, Write
from supervisors import Backoff, ChildSpec, DynamicSupervisor, RestartBudget
from supervisors.lowlevel import ChildHandle

MAILBOX = 100
BACKOFF = Backoff(initial=0.05, maximum=5.0)
# A count in a window misses a slow crash loop, so the real bound is on crashes since the last progress.
# This one only keeps a process's crashes from counting against its siblings.
_BUDGET = RestartBudget(max_restarts=1000, max_seconds=1.0)


class Halted(BeamtreeError):
    """Ends a process with a status other than "failed". Only the runtime raises it."""

    def __init__(self, kind: FinalStatus, message: str) -> None:
        super().__init__(kind, message)
        self.status = kind


class ProcessOwner(Protocol):
    """What a process needs of its run."""

    id: str
    max_crashes: int
    next_seq: int

    def commit(self, *writes: Write) -> asyncio.Future[None]: ...
    def process_closed(self, process: Any) -> None: ...


class Activity(Protocol):
    """What the present incarnation of a process is doing."""

    def wake(self, id: str | None = None) -> None: ...
    def wakes_at(self) -> float | None: ...
    def describe(self) -> Mapping[str, object]: ...


class Process:
    """All of a process that outlives its actor's crashes. It lasts as long as its session's lease.

    Attributes:
        actor: Its latest incarnation, which may be dead and about to be restarted.
        awaited: The children that it waits for. One that nobody waits for any more is cancelled with its parent.
        blocked_by: Processes that it waits for, and that are not its children.
        arriving: Its actor has taken a message that is not yet an entry.
        interrupted: It was read back from the journal, and has begun no work since.
        ended: Its final status, or "parked". From then on it writes nothing.
        closed: That end is durable, and its actor has left the registry.
    """

    blocked_by: Sequence[Process] = ()

    def __init__(
        self, run: ProcessOwner, store: Store, id: str, key: Key, state: ProcessState, parent: Self | None
    ) -> None:
        self.run = run
        self.store = store
        self.id = id
        self.key = key
        self.state = state
        self.parent = parent
        self.children: list[Self] = []
        self.awaited: dict[Process, None] = {}
        self.awaited_by: dict[Process, None] = {}
        self.watchers: dict[Callable[[Any], None], None] = {}
        self.actor: kernel.Process | None = None
        self.activity: Activity | None = None
        self.arriving = False
        self.interrupted = state.length > 0
        self.ended: str | None = "finished" if state.finished else None
        self.closed = self._end_is_durable = state.finished
        self._child = ChildHandle()

    def lineage(self) -> Iterator[Self]:
        """This process, its parent, and so on."""
        process: Self | None = self
        while process:
            yield process
            process = process.parent

    @property
    def leads(self) -> bool:
        """Whether no working process but the coordinator is above it."""
        return self.parent is None or self.parent.ended is not None

    def write(self, entry: Entry) -> Append:
        """Apply an entry to the state, and return the write that must be committed at once."""
        entry, data = storable(entry)
        append = Append(self.run.id, self.id, self.run.next_seq, data)
        self.run.next_seq += 1
        self.state.add(entry, self.store.environment.clock.now())
        return append

    def append(self, entry: Entry, *also: Write) -> asyncio.Future[None]:
        return self.run.commit(self.write(entry), *also)

    # The mailbox

    @property
    def capacity(self) -> int:
        return MAILBOX

    @property
    def accepts_messages(self) -> bool:
        return not self.ended

    @property
    def is_full(self) -> bool:
        """Whether its mailbox has no room. Messages that are on their way to the journal count too."""
        return max(self.actor.size if self.actor else 0, len(self.state.unread)) >= self.capacity

    @property
    def has_senders(self) -> bool:
        """Whether somebody waits for it to take a message."""
        return self.arriving or bool(self.actor and (self.actor.blocked or self.actor.queue))

    def receive(self, message: Received) -> Append:
        """As `write`, for a message."""
        write = self.write(message)
        self.hold_unread()
        if self.activity and self.state.steps is not None:
            self.activity.wake()
        return write

    def listens_to(self, topic: str | None) -> bool:
        """Whether its code waits for a message on that topic."""
        waits = self.state.steps.open_records() if self.state.steps else ()
        return any(each.type == "receive" and each.topic == topic for each in waits)

    @property
    def may_yet_receive(self) -> bool:
        """Whether it runs durable code that does more than wait for its children."""
        if not (steps := self.state.steps):
            return False
        is_busy = self.activity is None or self.activity.wakes_at() is None or bool(self.state.questions)
        return is_busy or any(each.is_pause or each.type == "timer" for each in steps.open_records())

    def hold_unread(self) -> None:
        """Have the actor's mailbox count the unread messages, so that it blocks senders and `dump` is true."""
        if self.actor:
            self.actor.hold(len(self.state.unread) + self.arriving)

    # Starting and ending

    def start(self, supervisor: Ref[DynamicSupervisor], actor: type[Actor]) -> None:
        """Give it an actor, unless it has one or has ended."""
        if self.ended:
            self._close_if_done()
        elif not self._child.supervised:
            options: Any = {"start_timeout": None, "backoff": BACKOFF, "budget": _BUDGET, "capacity": self.capacity}
            spec = ChildSpec(actor, self.key, (self.run, self), on_exit=partial(self._exited, supervisor), **options)
            self._child.start(supervisor, spec)

    def stop(self, status: FinalStatus, error: Failure) -> None:
        """End it with no result, unless it has ended. Like an exit signal, this acts at once and takes no slot."""
        raise NotImplementedError

    def fail(self, error: BeamtreeError) -> None:
        """Stop it for an error that its program raised."""
        self.stop(error.status if isinstance(error, Halted) else "failed", failure_of(error))

    def finish(self, status: FinalStatus, committed: asyncio.Future[None]) -> None:
        """End it, once its last entry is queued. Children that nobody else waits for are cancelled."""
        for _ in (each for each in self.state.unread if each.run is None):
            node_of(self.store.environment.registry).dead_letter(str(self.key), "tell", f"unread ({status})")
        self.end(status, committed)
        for child in list(self.awaited):
            self.stop_awaiting(child)
            if not child.awaited_by:
                why = f"its parent {self.key.role}/{self.key.index} ended first"
                child.stop("cancelled", Failure(kind="cancelled", message=why))

    def end(self, how: str, committed: asyncio.Future[None]) -> None:
        self.ended, self._last_commit = how, committed
        committed.add_done_callback(self._committed)
        self._child.stop(Reason("shutdown", how))

    def waits_for(self, other: Process) -> bool:
        """Whether it waits for the other, however indirectly."""
        stack: list[Process] = [self]
        seen = set(stack)
        while stack:
            process = stack.pop()
            stack += (onward := {*process.awaited, *process.blocked_by} - seen)
            seen |= onward
        return other in seen

    def stop_awaiting(self, child: Process) -> None:
        self.awaited.pop(child, None)
        child.awaited_by.pop(self, None)

    def cut_short(self, error: Failure) -> list[Write]:
        """As `write`, for the work under way that would otherwise leave no entry."""
        return []

    def on_crash(self, restarting: bool) -> None:
        """Called when a crash of its actor is in its state."""

    def on_question(self, waiting: Waiting) -> None:
        """Called when it needs a person."""

    def on_question_closed(self, id: str) -> None:
        """Called when that question no longer needs an answer."""

    def on_close(self) -> None:
        """Called once it is `closed`."""

    @property
    def is_launched(self) -> bool:
        return self._child.supervised

    def _exited(self, supervisor: Ref[DynamicSupervisor], reason: Reason, restarting: bool) -> None:
        if self.actor and not self.actor.alive:
            self.activity = None
        if not restarting:
            if self._child.exited(supervisor):
                self.actor, self.interrupted = None, True
                self._close_if_done()
        elif not (self.ended or self.store.lost):
            why = str(reason)[:1000]
            if writes := self.cut_short(Failure(kind="cancelled" if reason.clean else "crashed", message=why)):
                self.run.commit(*writes)
            if not reason.clean:
                self._crashed(why)

    def _crashed(self, reason: str) -> None:
        self.append(Crashed(reason=reason, restarting=self.state.crashes < self.run.max_crashes))
        crashes, reason = self.state.crashes, self.state.last_crash
        self.on_crash(crashes <= self.run.max_crashes)
        if crashes > self.run.max_crashes:
            why = f"{self.key.role}/{self.key.index} crashed {crashes} times in one step, last with {reason}"
            self.stop("failed", Failure(kind="crashed", message=why))

    def _committed(self, committed: asyncio.Future[None]) -> None:
        if committed is self._last_commit:  # unless the lease is lost, a failure of it fails the run
            self._end_is_durable = not (self.store.lost and (committed.cancelled() or committed.exception()))
        self._close_if_done()

    def _close_if_done(self) -> None:
        if self._end_is_durable and not self.closed and not self._child.supervised:
            self.closed = True
            self.store.free_key(self.key)
            self.on_close()
            for watcher in list(self.watchers):
                watcher(self)
            self.run.process_closed(self)
