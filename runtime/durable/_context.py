"""All that a program may touch. A context lasts for one incarnation of its process."""

from __future__ import annotations

import asyncio
import inspect
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, Generic, Self, TypeVar, cast

from pydantic import TypeAdapter

from actors import Ref
from actors import lowlevel as kernel
from runtime._values import json_of
from runtime.durable._entries import Decided, InboxRead, Question, QuestionClosed, Resumed, Waiting
from runtime.durable._process import Process
from runtime.durable._run import Run
from runtime.durable._steps import Entry
from runtime.errors import BeamtreeError
from runtime.journal import Write

T = TypeVar("T")
P = TypeVar("P", bound=Process)

_adapter = cache(TypeAdapter)
_RANKS = {"delegating": 1, "receiving": 2, "sleeping": 2, "working": 3}


@dataclass(slots=True, eq=False)
class Wait:
    """What a branch of a program waits for, as `dump` shows it. `since` is set if that is a person.

    It `repeats` if it is a call that would be made again after a crash.
    """

    status: str
    what: str
    provider: str | None = None
    since: float | None = None
    repeats: bool = False


class ProcessContext(Generic[P]):
    """A program's access to its stream, its waits and its children.

    A branch is one of the program's tasks. They are counted, since a run is parked only when every one waits.
    """

    prefix = ""
    """What it puts before the name of each note."""
    _nested: set[ProcessContext[Any]] | None = None

    def __init__(self, run: Run[P], process: Process, actor: Ref[Any]) -> None:
        self.run = run
        self.process = process
        self.actor = actor
        self.now = run.environment.clock.now
        self.waits: dict[Wait, None] = {}
        self._ticks = asyncio.get_running_loop().time
        self._progressed_at = self._ticks()
        self._branches = 1
        # Waits that a replay would find as they are, each with the test of whether it still holds, and its end.
        self._durable: dict[Callable[[], bool], float] = {}
        self._wakeups: dict[str, asyncio.Future[None]] = {}
        self._deadline = math.inf

    @property
    def alive(self) -> bool:
        return self.actor.alive and not (self.process.ended or self.process.store.lost)

    def check_alive(self) -> None:
        """Code may swallow its kill. What it returns to must then neither write nor begin anything."""
        if not self.alive:
            raise asyncio.CancelledError

    # The stream

    async def commit(self, *parts: Entry | Write) -> None:
        """Add entries to the stream, in one commit with any other writes."""
        committed = self._queue(parts)
        with self.waiting("journal", "the journal"):
            await committed

    def commit_nowait(self, *parts: Entry | Write) -> None:
        """Queue that commit, and have a drain wait for it. Waiting for a later commit waits for this one too."""
        committed, drain = self._queue(parts), self.run.environment.drain
        drain.enter(committed, self.run.session)
        committed.add_done_callback(drain.leave)

    def _queue(self, parts: Iterable[Entry | Write]) -> asyncio.Future[None]:
        self.check_alive()
        return self.run.commit(*(self.process.write(part) if isinstance(part, Entry) else part for part in parts))

    async def commit_steps(self, entries: Iterable[Entry], *also: Write) -> None:
        """Commit entries of durable code, and tell of the questions that they open and close."""
        self.check_alive()
        process, run, unread = self.process, self.run, len(self.process.state.unread)
        writes, news = list(also), list[Waiting]()
        for entry in entries:
            if isinstance(entry, QuestionClosed):
                writes += run.close_question(entry.call_id)
            elif isinstance(entry, Question) and entry.about:
                is_new = not (asked := process.state.questions.get(entry.call_id)) or asked.question != entry
                writes += [process.write(entry)] if is_new else []
                news += [entry.about] if is_new or run.asks_again is not False else []
                run.note_question(entry.call_id, cast("P", process))
            else:
                writes.append(process.write(entry))
        committed = run.commit(*writes)
        if len(process.state.unread) < unread:
            process.hold_unread()
            run.changed.notify()
        with self.waiting("journal", "the journal"):
            await committed
        for waiting in news:
            process.on_question(waiting)
        for watcher in run.step_watchers:
            watcher()

    async def read_inbox(self) -> None:
        """Take the unread messages that have no topic into the state, which frees their slots."""
        self.check_alive()
        committed = self.process.append(InboxRead())
        self.process.hold_unread()
        self.run.changed.notify()
        with self.waiting("journal", "the journal"):
            await committed

    async def step(self, name: str, type: type[T], compute: Callable[[], T | Awaitable[T]]) -> T:
        """The value of the run's note with this name, which is computed and recorded only if there is none."""
        if self.prefix + name not in self.run.root.state.notes:
            value = compute()
            await self.record(name, await value if inspect.isawaitable(value) else value)
        return cast("T", self.recorded(name, type))

    def recorded(self, name: str, type: type[T]) -> T | None:
        stored = self.run.root.state.notes.get(self.prefix + name)
        return None if stored is None else _adapter(type).validate_json(stored)  # type: ignore[arg-type]

    async def record(self, name: str, value: object, *also: Write) -> None:
        """Set a note, in place of any earlier one."""
        self.check_alive()
        if (text := json_of(value)) != self.run.root.state.notes.get(self.prefix + name) or also:
            with self.waiting("journal", "the journal"):
                await self.run.record(self.prefix + name, text, *also)

    # Work that a drain waits for

    def check_may_work(self) -> None:
        self.check_alive()
        if self.run.environment.drain.begun:
            raise BeamtreeError("draining", "the runtime is stopping")

    async def wait_confirmed(self) -> None:
        """Wait while it is in doubt whether the session is still this runtime's. `alive` then says which."""
        environment = self.run.environment
        await environment.replicas.lease_term.wait_current(environment.clock)
        if environment.wait_confirmed:
            await environment.wait_confirmed()

    async def begin_work(self) -> None:
        """Make a drain wait for this task until `end_work`. Work that may have killed the runtime is counted first."""
        await self.wait_confirmed()
        self.check_may_work()
        self.run.environment.drain.enter(asyncio.current_task(), self.run.session)
        if self.process.interrupted:
            self.process.interrupted = False
            if self.process.state.interruptions >= (most := self.run.max_interruptions):
                why = f"the process or the session died {most} times during one step"
                raise BeamtreeError("interrupted", f"{why}; if a tool takes it down, give that tool isolate='process'")
            await self.commit(Resumed())

    def end_work(self, task: object = None) -> None:
        self.run.environment.drain.leave(task or asyncio.current_task())

    @asynccontextmanager
    async def work(self) -> AsyncIterator[None]:
        try:
            await self.begin_work()
            yield
        finally:
            self.end_work()

    # Waiting

    @contextmanager
    def waiting(self, status: str, what: str, since: float | None = None) -> Iterator[Wait]:
        self.waits[wait := Wait(status, what, since=since)] = None
        try:
            yield wait
        finally:
            del self.waits[wait]
            self.note_progress()

    def note_progress(self) -> None:
        self._progressed_at = self._ticks()

    @contextmanager
    def deadline(self, moment: float | None, action: Callable[[], object]) -> Iterator[None]:
        """Do `action` at that moment, for which a parked run is woken."""
        timer = None if moment is None else self.run.environment.clock.call_at(moment, action)
        self._deadline = math.inf if moment is None else moment
        try:
            yield
        finally:
            if timer:
                timer.cancel()

    async def ask_person(self, question: Question) -> None:
        """Ask for an approval, unless that has been done."""
        if (id := question.call_id) not in self.process.state.questions and id not in self.process.state.answers:
            self.check_alive()
            self.run.note_question(id, cast("P", self.process))
            await self.commit(question)

    async def receive(self, id: str, what: str, checks: Iterable[Callable[[], None]] = ()) -> Decided:
        """The answer to a question. The checks may raise to end the wait, and are made again after each `wake`."""
        state = self.process.state
        while id not in state.answers:
            for check in checks:
                check()
            with self.waiting("waiting", what, state.questions[id].since):
                await self.wait_until_woken(id)
        return state.answers[id]

    async def wait_until_woken(self, id: str, until: float = math.inf, *, may_park: bool = True) -> None:
        """Wait for a `wake` of that id or of all, or until that moment. With `may_park`, as in `wait_for`."""
        self._wakeups[id] = woken = asyncio.get_running_loop().create_future()
        timer = None if until == math.inf else self.run.environment.clock.call_at(until, lambda: _resolve(woken))
        try:
            await (self.wait_for(woken, until) if may_park else woken)
        finally:
            del self._wakeups[id]
            if timer:
                timer.cancel()

    def wake(self, id: str | None = None) -> None:
        for woken in self._wakeups.values() if id is None else filter(None, [self._wakeups.get(id)]):
            _resolve(woken)

    async def wait_for(self, future: asyncio.Future[T], until: float | None = None) -> T:
        """Wait for what a replay would wait for again, so that the run may leave memory meanwhile."""
        self._durable[holds := lambda: not future.done()] = until or math.inf
        try:
            return await future
        finally:
            del self._durable[holds]

    async def gather(self, *branches: Coroutine[Any, Any, T]) -> list[T]:
        """Run branches side by side. The last to end takes the caller's place, so the count of them is always true."""
        left = len(branches)

        def ended(_: object) -> None:
            nonlocal left
            self._branches -= bool(left := left - 1)

        self._branches += max(left - 1, 0)
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(each) for each in branches]
            for task in tasks:
                task.add_done_callback(ended)
        return [task.result() for task in tasks]

    def start_branch(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run one more branch, in a task of the actor's."""
        self._branches += 1
        task = kernel.process_of(self.actor).ensure_owned().start_task(work)
        task.add_done_callback(self._branch_ended)
        return task

    def _branch_ended(self, _: object) -> None:
        self._branches -= 1

    @contextmanager
    def nesting(self, other: ProcessContext[Any]) -> Iterator[None]:
        """A block in which this branch runs a program that has a context of its own."""
        nested = self._nested = self._nested or set()
        nested.add(other)
        try:
            yield
        finally:
            nested.remove(other)

    def wakes_at(self) -> float | None:
        """If every branch is in a wait that a replay would find again, when the first of its timers is due."""
        nested = [at for each in self._nested or () if (at := each.wakes_at()) is not None]
        if len(self._durable) + len(nested) < self._branches or not all(holds() for holds in self._durable):
            return None
        return min(self._deadline, *self._durable.values(), *nested)

    # Children

    async def child(self, process: P) -> P:
        """Start a child, unless it has been, and wait for its end. Cancelling the wait leaves it working."""
        with Children(self, [process]) as children:
            await children.next()
        return process

    def describe(self) -> Mapping[str, object]:
        """Its row in `dump`. Of several waits it shows the likeliest to hang, such as a tool beside an approval."""
        wait = min(list(self.waits), key=lambda each: (_RANKS.get(each.status, 0), bool(each.since)), default=None)
        awaited = [] if wait and wait.status != "delegating" else kernel.process_of(self.actor).awaited()
        keys = sorted(each.name for each in awaited)
        more = f" and {len(keys) - 1} more" if len(keys) > 1 else ""
        facts: dict[str, object] = {
            "status": wait.status if wait else "working",
            "waiting_on": f"subagent {keys[0]}{more}" if keys else wait and wait.what,
            "waits_for": keys,
            "waits_for_person": bool(wait and wait.since),
            "provider": wait and wait.provider,
            "idle": max(self.now() - wait.since, 0.0) if wait and wait.since else self._ticks() - self._progressed_at,
        }
        if repeats := sorted({each.what for each in list(self.waits) if each.repeats}):
            facts["repeats"] = repeats
        if restarts := self.process.state.restarts:  # its supervisor's count begins again when the run is read back
            facts["restarts"] = restarts
        return facts


class Children(Generic[P]):
    """Children that a program waits for. Inside the `with`, each is an edge of the kernel's wait-for graph."""

    def __init__(self, context: ProcessContext[P], processes: Iterable[P] = ()) -> None:
        self._context = context
        self._pending: dict[P, None] = {}
        self._ended: list[P] = []
        self._arrival: asyncio.Future[None] | None = None
        self._edges = kernel.process_of(context.actor).ensure_owned().awaited
        for process in processes:
            self.add(process)

    def __enter__(self) -> Self:
        self._edges[self._actors] = None
        return self

    def __exit__(self, *_: object) -> None:
        del self._edges[self._actors]
        for process in self._pending:
            process.watchers.pop(self._closed, None)

    def __len__(self) -> int:
        return len(self._pending) + len(self._ended)

    def add(self, process: P) -> None:
        waiter = self._context.process
        self._context.check_alive()
        if process in self._pending:
            return
        self._context.run.launch(process)
        if process.closed:
            self._ended.append(process)
            return
        self._pending[process] = process.watchers[self._closed] = None
        if waiter is not self._context.run.root:
            waiter.awaited[process] = process.awaited_by[waiter] = None

    async def next(self, until: float | None = None) -> P | None:
        """The next to end, or None at the moment `until`."""
        if not self._ended:
            arrival = self._arrival = asyncio.get_running_loop().create_future()
            clock = self._context.run.environment.clock
            timer = None if until is None else clock.call_at(until, lambda: _resolve(arrival))
            try:
                await self._context.wait_for(arrival, until)
            finally:
                if timer:
                    timer.cancel()
        self._context.check_alive()
        return self._ended.pop(0) if self._ended else None

    def interrupt(self) -> None:
        """Have `next` return None now."""
        if self._arrival:
            _resolve(self._arrival)

    async def join(self) -> None:
        while self:
            await self.next()

    def _closed(self, process: P) -> None:
        del self._pending[process], process.watchers[self._closed]
        self._context.process.stop_awaiting(process)
        self._ended.append(process)
        self.interrupt()

    def _actors(self) -> list[kernel.Process]:
        return [each.actor for each in list(self._pending) if each.actor and not each.ended]


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
