"""A run whose processes are agents."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Mapping, Sized
from typing import Any

from registry import Key
from runtime import journal
from runtime._attachment import Attachment
from runtime.agents._assignment import Assignment
from runtime.agents._body import Body
from runtime.agents._entries import Planned, Started
from runtime.agents._file_use import AnswerReused
from runtime.agents._history import History, fold_run
from runtime.agents._process import AgentProcess, RunSettings
from runtime.agents._role import Role
from runtime.agents._store import SessionStore
from runtime.calls import Access, AccountLimit, Budgets, Limits, Services, Spend, allowances
from runtime.durable import InboxRead, QuestionFlagged, Run, RunState
from runtime.model import ToolCall, Usage
from runtime.tools import Tool, ToolResult

GIVEN_FILES = "given_files"


class AgentRun(Run[AgentProcess]):
    """A run's agents and budgets, and the reuse of work that an agent of a cacheable role has done."""

    environment: Services
    store: SessionStore
    settings: RunSettings
    attachments: tuple[Attachment, ...] = ()  # references to those of its task
    forgets_calls = False  # it outlives its history, so `call_ids` cannot tell whether an id is new

    @property
    def roles(self) -> Mapping[str, Role]:
        return self.settings.roles

    @property
    def limits(self) -> Limits:
        return self.settings.limits

    @property
    def usage(self) -> Usage:
        return sum((agent.history.usage for agent in self.processes.values()), Usage())

    # What a subclass supplies: durable code may ask teams and send to other runs, which are above this layer.

    def body_of(self, role: str, *, replayed: bool = False) -> Body | None:
        raise NotImplementedError

    async def run_durable_body(self, context: Any, role: str) -> object:
        raise NotImplementedError

    async def run_durable_tool(self, context: Any, tool: Tool, call: ToolCall) -> ToolResult:
        raise NotImplementedError

    async def prepare_access(self) -> None:
        """Import what `open_access` needs, off the event loop."""
        raise NotImplementedError

    def open_access(self, context: Any, scope: str, body: asyncio.Task[Any] | None) -> Access:
        raise NotImplementedError

    async def post(self, to: Key | str, message: object, topic: str | None, id: str) -> None:
        raise NotImplementedError

    def unread(self) -> Sized:
        """The messages sent to it, and the runs queued behind it. Any of them may withdraw a request for approval."""
        raise NotImplementedError

    def flag_approvals(self) -> None:
        """Tell whoever decides on its approvals how many messages it has yet to read."""
        if self.ready and self.questions and (unread := len(self.unread())):
            for agent in dict.fromkeys(self.questions.values()):
                for call in agent.history.calls_to_approve():
                    if agent.state.questions[call.id].unread != unread:
                        agent.append(QuestionFlagged(call_id=call.id, unread=unread))
                    flagged = agent.event("approval_flagged", name=call.name, call_id=call.id, unread=unread)
                    self.environment.bus.publish_nowait(flagged, lossless=True)

    def on_commit(self) -> None:
        self.environment.bus.progress.note(self.id, "commit")

    def room_for_input(self, model: str, role: Role) -> int | None:
        """Tokens that a request of that role may take, if the model's window is known."""
        settings = self.environment.providers.model_settings(model)
        if (window := settings.context_window) is None:
            return None
        return window - min(role.max_output_tokens or settings.max_output_tokens or 0, window // 2)

    @property
    def given_files(self) -> list[str]:
        """The paths of the files that came with its task."""
        recorded = self.root.state.notes.get(GIVEN_FILES)
        return json.loads(recorded) if recorded else []

    def restore_agents(self, rows: list[journal.Entry]) -> RunState:
        own, histories = fold_run(rows)
        self.add_agents(histories)
        return own

    def add_agents(self, histories: list[History]) -> None:
        self.delegated = 0
        self.call_ids: set[str] = set()
        self._by_work: dict[tuple[object, ...], AgentProcess] = {}
        for history in sorted(histories, key=lambda each: each.started.assignment.depth):  # parents first
            role, index = history.started.assignment.role, history.started.index
            key = Key(self.session, role, index) if history.outcome else self.store.take_key(role, index, resuming=True)
            self._register(key, history)

    def new_agent(self, key: Key, history: History, parent: AgentProcess | None) -> AgentProcess:
        return AgentProcess(self, self.store, key, history, parent)

    def open_budgets(self) -> None:
        """Set its limits from its settings. Call it before any agent starts."""
        usage = self.usage
        self.max_crashes, self.max_interruptions = self.limits.crashes_per_step, self.limits.interruptions_per_step
        self.max_history, self.cleanup_time = self.limits.history_steps, self.limits.cleanup_time
        spent = Spend(sum(agent.history.model_calls for agent in self.processes.values()), usage.tokens, usage.cost)
        name, daily = self.settings.account, self.settings.account_limits
        account = None if name is None else AccountLimit(name, allowances(daily or Limits())["day"])
        self.budgets = Budgets(self.limits, spent, self.store.budget, self.environment.day, account)

    def agent(self, assignment: Assignment) -> AgentProcess:
        """The agent with the assignment's id, which is made if there is none. It starts once it is waited for."""
        agent = self.processes.get(assignment.id) or self._create(assignment)
        if assignment.output or assignment.teammates:  # they are not stored
            unstored = {"output": assignment.output, "teammates": assignment.teammates}
            agent.assignment = agent.assignment.model_copy(update=unstored)
        return agent

    def same_work(self, assignment: Assignment) -> AgentProcess | None:
        """An agent of this run that does, or did, the very same work, on the files as they are now."""
        agent = self._by_work.get(self._work_of(assignment))
        if not agent or (agent.ended and agent.outcome.status != "completed") or self._read_stale_files(agent):
            return None
        asker = self.processes.get(assignment.parent or "")
        if asker and not asker.ended and asker is not agent.parent and _may_be_cached(asker):
            asker.append(AnswerReused(agent=agent.id))
        return agent

    def _read_stale_files(self, agent: AgentProcess) -> bool:
        """Whether a file has changed since it was read by the agent, or by any whose answer that was given."""
        pending, visited, read = [agent], {agent}, set[tuple[str, str | None]]()
        while pending:
            each = pending.pop()
            sources = set(each.children)
            if use := each.history.files:
                read.update(use.first_read.items())
                sources.update(self.processes[id] for id in use.reused)
            pending += sources - visited
            visited |= sources
        return any(self.store.files.version(path) != version for path, version in read)

    def _create(self, assignment: Assignment) -> AgentProcess:
        if assignment.attachments is None and (inherited := self._inherited(assignment)):
            assignment = assignment.model_copy(update={"attachments": inherited})
        key = self.store.take_key(assignment.role, assignment.index)
        first = next(iter(self.processes.values()), None)
        turns = first.history.started.after_turn if first else self.store.conversation.last
        started = Started(assignment=assignment, index=key.index, after_turn=0 if assignment.delegated else turns)
        agent, own = self._register(key, History(started)), self.root.state
        told = own.messages if agent.leads else []
        earlier = self.processes.get(assignment.continues or "")
        todos = [Planned(todos=earlier.history.todos)] if earlier and earlier.history.todos else []
        self.commit(
            *map(agent.write, [started, *told, *todos]), *([self.root.write(InboxRead())] if own.unread else [])
        )
        self.root.hold_unread()
        self.changed.notify()
        if self.halted:
            agent.stop(*self.halted)
        return agent

    def _inherited(self, assignment: Assignment) -> tuple[Attachment, ...]:
        """The attachments of an agent that is given none. Below a parent that has ended, it reads messages itself."""
        if (parent := self.processes.get(assignment.parent or "")) is None:
            return self.attachments
        return parent.assignment.attachments or () if parent.ended else parent.attachments

    def _register(self, key: Key, history: History) -> AgentProcess:
        assignment = history.started.assignment
        self.add(agent := self.new_agent(key, history, self.processes.get(assignment.parent or "")))
        self.call_ids.update(history.call_ids)
        self.delegated += assignment.delegated
        if assignment.delegated and agent.role.cacheable and not assignment.for_code:
            self._by_work[self._work_of(assignment)] = agent
        return agent

    def _work_of(self, assignment: Assignment) -> tuple[object, ...]:
        """What makes two assignments the same: the words, and the model, tools and middleware that each inherits."""
        role, parent = self.roles[assignment.role], self.processes.get(assignment.parent or "")
        models = role.model or (parent and parent.models)
        tools = parent and role.tools is None and parent.source_of_tools()
        attached = assignment.attachments or self._inherited(assignment)
        above = [each.key.role for each in parent.lineage()] if parent else []
        middleware = self.settings.middleware and self.settings.middleware([*reversed(above), assignment.role])
        inherited = models, tools, attached, middleware
        return assignment.role, assignment.task, assignment.context, assignment.only_tools, *inherited


def _may_be_cached(agent: AgentProcess) -> bool:
    """Whether its answer may be reused, or one that is built on it."""
    return any(each.role.cacheable for each in agent.lineage())
