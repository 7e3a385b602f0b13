"""The agents of one run. They belong to the run: a parent or a coordinator that crashes finds them again by id."""

from __future__ import annotations

import asyncio
import json
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Literal

from runtime.agents import _steps as steps
from runtime.agents._assignment import Assignment, FinalStatus, Outcome
from runtime.agents._budget import UNLIMITED, Budget, Spend, allowances
from runtime.agents._equipment import source_of_tools
from runtime.agents._history import History
from runtime.agents._past import NOTES, Past
from runtime.agents._role import Role
from runtime.agents._roster import Roster
from runtime.agents._services import Catalog
from runtime.agents._task import MAX_INBOX, AgentTask
from runtime.errors import BeamtreeError
from runtime.events import Event, EventType
from runtime.journal import Append, Write
from runtime.model import Failure, Usage
from runtime.subsumption import SuppressionInfo

Halt = Literal["cancelled", "timed_out"]
_WHY_STOPPED = {"timed_out": "the team's deadline passed", "cancelled": "its answer was no longer needed"}


class Crew:
    def __init__(self, run: str, roster: Roster, catalog: Catalog, past: Past) -> None:
        self.run = run
        self.roster = roster
        self.services = roster.services
        self.store = roster.store
        self.session = roster.store.name
        self.catalog = catalog
        self.limits = catalog.limits
        self.search_path = catalog.search_path
        self.tasks: dict[str, AgentTask] = {}
        self.children: defaultdict[str | None, list[AgentTask]] = defaultdict(list)
        self.agents_left = self.limits.agents_per_run
        self.call_ids: set[str] = set()
        self.stored_aside = past.stored_aside
        self.halted: Halt | None = None
        self.halt_cause: Failure | None = None
        self.on_halt: Callable[[], object] | None = None
        self._notes = past.notes
        self._notes_written = past.notes_written
        self._by_work: dict[tuple[object, ...], AgentTask] = {}

        for each in past.tasks:
            self._enlist(AgentTask(self, each.history, written=each.written, started_at=each.first_at))
        self.allowed = allowances(self.limits)
        self.budgeted = any(limit != UNLIMITED for limit in self.allowed.values())
        usage, calls = self.usage, sum(task.history.model_calls for task in self.tasks.values())
        self.budget = Budget("run", Spend(calls, usage.tokens, usage.cost))
        if halt := self.note("halted"):
            self._halt(*json.loads(halt))

    @property
    def roles(self) -> Mapping[str, Role]:
        return self.catalog.roles

    @property
    def usage(self) -> Usage:
        return sum((task.history.usage for task in self.tasks.values()), Usage())

    # Agents

    async def ask(self, assignment: Assignment) -> Outcome:
        """Have an agent do it, unless one has. Cancelling this wait leaves the agent working."""
        if task := self.tasks.get(assignment.id):
            unstored = {"output": assignment.output, "teammates": assignment.teammates}
            task.assignment = task.assignment.model_copy(update=unstored)
        return await self.outcome_of(task or self.add(assignment))

    async def stop(self, assignment: Assignment, status: FinalStatus) -> Outcome:
        """End a task, with its subagents. One that has finished keeps its outcome; one not begun never begins."""
        task = self.tasks.get(assignment.id) or self.add(assignment)
        task.fail(status, _WHY_STOPPED.get(status, status))
        return await self.outcome_of(task)

    def add(self, assignment: Assignment) -> AgentTask:
        key = self.roster.take_key(assignment.role, assignment.index)
        first = next(iter(self.tasks.values()), None)
        turns = first.history.started.after_turn if first else self.store.conversation.last
        after_turn = 0 if assignment.delegated else turns
        started = steps.Started(assignment=assignment, index=key.index, after_turn=after_turn)
        task = AgentTask(self, History(started), written=0, started_at=time.time())
        task.write(started)
        self._enlist(task, has_key=True)
        if task.leads:
            for text in json.loads(self.note("steered") or "[]"):
                task.steer(text)
        if self.halt_cause:
            task.fail(self.halt_cause.kind, self.halt_cause.message)
        return task

    def start(self, task: AgentTask) -> None:
        self.roster.staff(task)

    async def outcome_of(self, task: AgentTask) -> Outcome:
        self.start(task)
        await task.closed.wait()
        assert task.history.outcome is not None
        return task.history.outcome

    def outcome(self, id: str) -> Outcome | None:
        return task.history.outcome if (task := self.tasks.get(id)) else None

    async def steer(self, text: str) -> int:
        """Tell the agents that lead now, and those that will. Returns how many, at least, will read it."""
        hearing = [task for task in self.tasks.values() if task.leads and task.can_hear]
        if self.tasks and not hearing:
            return 0
        if len(said := [*json.loads(self.note("steered") or "[]"), text]) > MAX_INBOX:
            raise BeamtreeError("busy", f"a run takes at most {MAX_INBOX} further messages; start another")
        await asyncio.gather(*(task.steer(text) for task in hearing), self.record("steered", json.dumps(said)))
        return len(hearing) or 1

    def same_task(self, assignment: Assignment) -> AgentTask | None:
        """An agent of this run that does, or did, the very same work."""
        task = self._by_work.get(self._work_of(assignment))
        return task if task and (task.history.outcome is None or task.history.outcome.status == "completed") else None

    def suppression(self, outcome: Outcome) -> SuppressionInfo | None:
        return self.tasks[outcome.id].suppression()

    def halt(self, status: Halt, why: str) -> asyncio.Future[None]:
        """End every task, now and to come. The first halt stands."""
        if not self.halted:
            committed = self.record("halted", json.dumps([status, why]))
            self._halt(status, why)
            if self.on_halt:
                self.on_halt()
            return committed
        return self.store.commit()

    async def dismiss(self) -> None:
        """End whatever still works, and wait until every agent is gone."""
        leaving = [task for task in self.tasks.values() if not task.closed.is_set]
        for task in leaving:
            task.fail("cancelled", "its run ended first")
            self.start(task)
        for task in leaving:
            await task.closed.wait()

    def forget(self) -> None:
        """For a run that has ended. Tasks refer back to their crew, and collecting cycles is dear."""
        for table in (self.tasks, self.children, self._by_work):
            table.clear()

    def _halt(self, status: Halt, why: str) -> None:
        self.halted, self.halt_cause = status, Failure(kind=status, message=why)
        for task in reversed(self.tasks.values()):  # children first, so that each is told the real cause
            task.fail(status, why)

    def _enlist(self, task: AgentTask, *, has_key: bool = False) -> None:
        assignment = task.assignment
        self.tasks[task.id] = task
        self.children[assignment.parent].append(task)
        self.call_ids |= task.history.call_ids
        self.agents_left -= assignment.delegated
        if assignment.delegated and (role := self.roles.get(assignment.role)) and role.cacheable:
            self._by_work[self._work_of(assignment)] = task
        if task.history.outcome:
            task.closed.set()
        elif not has_key:
            task.key = self.roster.take_key(assignment.role, task.key.index)

    def _work_of(self, assignment: Assignment) -> tuple[object, ...]:
        """What makes two tasks the same: the words, and the model and tools that each would inherit."""
        role, parent = self.roles[assignment.role], self.tasks.get(assignment.parent or "")
        models = role.model or (parent and parent.models)
        tools = parent and role.tools is None and source_of_tools(parent)
        return assignment.role, assignment.task, assignment.context, assignment.only_tools, models, tools

    # The coordinator's own state

    def note(self, name: str) -> str | None:
        return self._notes.get(name)

    def record(self, name: str, value: str, *also: Write) -> asyncio.Future[None]:
        """Keep JSON with the run, for a replay to find and for `show`. It is queued at once, ahead of what follows."""
        committed = self.store.commit(Append(self.run, NOTES, self._notes_written, json.dumps([name, value])), *also)
        self._notes_written += 1
        self._notes[name] = value
        return committed

    def recall(self, name: str) -> str | None:
        return self.store.values.get(f"kept/{name}")

    async def remember(self, name: str, value: str) -> None:
        """Keep JSON with the session."""
        await self.store.commit(self.store.put(f"kept/{name}", value))

    async def end_turn(self, name: str) -> None:
        """Count the session's suppressions down, once for each name."""
        if self.note(note := f"turn_ended/{name}") is None:
            await self.record(note, "true", *self.store.end_turn(self.run))

    def emit(self, type: EventType, data: Mapping[str, object]) -> None:
        self.services.bus.publish_nowait(Event(type, self.session, self.run, data=data))
