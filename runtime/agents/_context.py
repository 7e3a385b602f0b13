"""The context of an agent's program and of its built-in tools."""

from __future__ import annotations

import asyncio
from collections.abc import Container, Iterator, Mapping, Sequence, Set
from copy import deepcopy
from typing import Any, Literal

from actors import Ref
from registry import Key
from runtime import calls
from runtime._attachment import Attachment
from runtime._values import Failure, failure_of
from runtime.agents._entries import Called, Requested, Unanswered, Warned
from runtime.agents._file_use import Versions
from runtime.agents._history import History
from runtime.agents._process import AgentProcess
from runtime.agents._run import AgentRun
from runtime.agents._sent import Digests, bytes_of, digest_of, keep_messages, sent_blob
from runtime.agents._store import entries_for
from runtime.agents._view import PLAIN, View, task_message
from runtime.calls import CallContext, Caller, ModelCall, Spend, closing_call
from runtime.durable import Entry
from runtime.errors import BeamtreeError
from runtime.events import Event, EventType
from runtime.journal import Keep, Write
from runtime.model import Message, Reply, Request, ToolCall, Usage
from runtime.providers import MessagesRefused
from runtime.subsumption import SubsumptionLayer, why_ignored
from runtime.tools import Tool, ToolResult

_internal_call = calls.chain(
    calls.model_suppression, calls.model_middleware, calls.budget, calls.model_events, last=calls.send
)


class AgentContext(Caller):
    """One incarnation of an agent: what its model is shown, and the recording of its model calls."""

    run: AgentRun
    process: AgentProcess
    pid: int | None = None  # of its role's command
    _stored_view: tuple[View, str] | None = None
    _digests: Digests | None = None
    running_tools: Sequence[str] = ()
    """Those of a foreign program, as far as its requests tell."""

    def __init__(self, run: AgentRun, process: AgentProcess, actor: Ref[Any]) -> None:
        super().__init__(run, process, actor)
        self.history = process.history
        self.services, self.limits, self.budgets = run.environment, run.limits, run.budgets
        conversation = run.store.conversation
        self.view = View.of(conversation.turns(self.history.started.after_turn), conversation.omitted)
        self.omitted_before = self.view.omitted
        if process.assignment.continues:
            self.omitted_before = self.omitted_before.union(*(each.history.omitted for each in process.continued()))
        self.prompt = self.memory = ""
        process.open_calls = ()
        if stacks := run.settings.middleware:
            self.middleware = stacks(reversed([each.key.role for each in process.lineage()]))

    def earlier(self, *, verbatim: bool = True) -> list[Message]:
        """All that comes before the task; or, without `verbatim`, all of that which a summary may stand for."""
        return self.view.earlier(self.history, self._continued(), verbatim=verbatim)

    def messages(self, leaving_out: Set[str] = frozenset()) -> tuple[Message, ...]:
        """The messages of its next request."""
        if self.view.text_only == self.process.role.attachments:
            self.view = self.view._replace(text_only=not self.process.role.attachments)
        return self.view.messages(self.history, self._continued(), leaving_out)

    def _continued(self) -> list[tuple[History, Container[str]]]:
        return [(each.history, each.begun) for each in self.process.continued()]

    def attachments(self) -> tuple[Attachment, ...]:
        return self.process.attachments

    def task_message(self) -> Message:
        return task_message(self.history)

    def known_files(self) -> Versions:
        """The version of each file that it last read or wrote, itself or in the earlier work that it sees."""
        earlier = self.run.store.conversation.known_files(self.process.key.role, self.history.started.after_turn)
        for agent in (*reversed(self.process.continued()), self.process):
            earlier = earlier | (agent.known_files() or {})
        return earlier

    def event(self, type: EventType, **data: object) -> Event:
        return self.process.event(type, **data)

    @property
    def account(self) -> str | None:
        return self.run.settings.account

    def kept_back(self) -> Spend:
        return closing_calls(self.process.parent) if self.process.awaited_by and self.process.parent else Spend()

    def suppressed(self) -> Failure | None:
        return self.process.suppressed()

    def obey_tokens(self, text: str, *, whole: bool) -> tuple[str, list[Write | Entry]]:
        agent, store = self.process, self.run.store
        levels, origin = {name: role.level for name, role in self.run.roles.items()}, f"{self.run.id}/{agent.id}"
        parts: list[Write | Entry] = []
        ignored = []
        if whole:
            text, changes = store.suppressions.apply(
                text, inputs=self._inputs(), agent=agent.name, level=agent.level, origin=origin, levels=levels
            )
            parts += [store.announce(changes, self.run.id), *entries_for(changes)] if changes else []
            ignored += [f"@{each.target}: {each.reason}" for each in changes if each.type == "suppression_refused"]
        ignored += why_ignored(text, whole=whole)
        return text, [*parts, *(Warned(text=f"a token of {agent.name} did nothing to {why}") for why in ignored)]

    async def run_durable_tool(self, tool: Tool, call: ToolCall) -> ToolResult:
        return await self.run.run_durable_tool(self, tool, call)

    async def post(self, to: Key | str, message: object, topic: str | None, id: str) -> None:
        await self.run.post(to, message, topic, id)

    def open_access(self, scope: str, body: asyncio.Task[Any] | None = None) -> calls.Access:
        return self.run.open_access(self, scope, body)

    def fail(self, error: BeamtreeError) -> None:
        """End the agent at once, for an error that its own code might swallow."""
        self.process.fail(error)

    def data(self) -> dict[str, Any]:
        return deepcopy(self.run.settings.data or {})

    def _inputs(self) -> Iterator[str]:
        yield from (self.memory, self.run.settings.instructions)
        if self.prompt is not self.process.role.prompt:  # a function's may quote anyone
            yield self.prompt
        for agent in (self.process, *self.process.continued()):
            yield from (agent.history.summary or "", *agent.history.inputs)
        yield from (message.text for message in self.view.conversation(self.history))

    def model_call(self, request: Request, *, is_answer: bool = True) -> ModelCall:
        return ModelCall(request, self.process.models, SubsumptionLayer.of(self.process.level), is_answer)

    async def call_internally(self, request: Request, purpose: Literal["summary", "probe"]) -> tuple[Reply, ModelCall]:
        """A model call whose reply is not the agent's own words. One that a budget cuts is returned as it is."""
        call = self.model_call(request, is_answer=False)
        call.purpose = purpose
        try:
            return await _internal_call(self, call), call
        except BeamtreeError as error:
            if not (call.cut and error.kind == "budget_exceeded"):
                raise
            return call.cut, call

    async def commit_call(self, entry: Called, call: ModelCall) -> None:
        await self.commit(*self.record_of(entry, call))

    def record_of(self, entry: Called, call: ModelCall) -> list[Entry | Write]:
        """A call's entry with what it was sent, which is stored once however many calls share it."""
        if call.is_recorded:
            view, blobs = self._view_of(call)
            entry = entry.model_copy(update={"is_recorded": True, "view": view})
            return [entry, *call.writes, *blobs]
        return [*self._with_request(entry, call.request, call), *call.writes]

    @property
    def replies(self) -> int:
        return self.history.replies

    async def record_request(self, request: Request, reply: Reply, call: ModelCall | None = None) -> None:
        entry = Requested(model=reply.model, usage=reply.usage, **_about(call) if call else {})
        await self.commit(*self._with_request(entry, request, call))

    async def record_failure(self, call: ModelCall, error: BeamtreeError) -> None:
        entry = _unanswered(call, failure_of(error), error.kind == "budget_exceeded")
        if isinstance(error, MessagesRefused):
            entry = entry.model_copy(update={"refusal": {"longest": error.longest, "filtered": error.filtered}})
        await self.commit(*self._with_request(entry, call.request, call))

    def begin_call(self, call: ModelCall) -> None:
        self.process.open_calls += ((self, call),)

    def end_call(self, call: ModelCall) -> None:
        self.process.open_calls = tuple(each for each in self.process.open_calls if each[1] is not call)

    def abandon_call(self, call: ModelCall, error: BaseException) -> None:
        if self.alive:  # else its process knows better why
            self.end_call(call)
            kind = "crashed" if isinstance(error, Exception) else "cancelled"
            why = f"the call ended with {type(error).__name__}"
            self.run.commit(*self.write_cut_short(call, Failure(kind=kind, message=why)))

    def write_cut_short(self, call: ModelCall, error: Failure) -> list[Write]:
        """The writes that record a call as unanswered. They must be committed at once."""
        parts = self._with_request(_unanswered(call, error, True), call.request, call)
        return [self.process.write(each) if isinstance(each, Entry) else each for each in parts]

    def _with_request(self, entry: Called, request: Request, call: ModelCall | None) -> list[Entry | Write]:
        """The entry with what names its request, and the blobs that the run lacks of that."""
        data = bytes_of(request.model_copy(update={"messages": (), "max_output_tokens": None}))
        name, (view, blobs) = sent_blob(digest_of(data)), self._view_of(call)
        fields: dict[str, object] = {"sent": name, "max_output_tokens": request.max_output_tokens}
        if view:
            fields["view"] = view
        if not (call and call.is_from_history) or call.is_recorded:
            self._digests = self._digests or Digests()
            conversation = self.view.conversation(self.history) if view else ()
            fields["messages"], new = self._digests.parts_of(request.messages, conversation, self.history.sent_messages)
            blobs += keep_messages(self.run.id, new, self.run.attachments)
        if name != self.history.sent:
            blobs.append(Keep(self.run.id, name, data))
        return [entry.model_copy(update=fields), *blobs]

    def _view_of(self, call: ModelCall | None) -> tuple[str | None, list[Keep]]:
        """The name of the view's blob, if the call needs one, and the writes that store it the first time."""
        if not (call and call.is_from_history) or (self.view is PLAIN and not self.history.started.after_turn):
            return None, []
        if self._stored_view and self._stored_view[0] is self.view:
            return self._stored_view[1], []
        name, blobs = self.view.stored(self.run.id)
        self._stored_view = self.view, name
        return name, blobs

    def describe(self) -> Mapping[str, object]:
        agent, history, facts = self.process, self.history, super().describe()
        suppression = agent.suppression()
        if self.running_tools and not facts["waits_for_person"]:
            facts = _with_tools(facts, self.running_tools)
        if facts["waits_for_person"] and history.calls_to_approve() and (unread := len(self.run.unread())):
            facts = {**facts, "unread": unread}
        if self.pid:
            facts = {**facts, "pid": self.pid}
        return {
            **facts,
            "status": "suppressed" if suppression else facts["status"],
            "run": self.run.id,
            "task_id": agent.id,
            "parent_key": agent.parent and str(agent.parent.key),
            "depth": agent.assignment.depth,
            "layer": int(SubsumptionLayer.of(agent.level)),
            "tokens": history.usage.tokens,
            "cost": history.usage.cost,
            "tags": [f"{name}={value}" for name, value in agent.assignment.tags.items()],
            "todos": [todo.model_dump() for todo in history.todos],
            "suppression": suppression,
            "task": agent.assignment.task,
        }


class AgentToolContext(CallContext):
    """The type of the context that an agent gives its built-in tools."""

    caller: AgentContext


def _with_tools(facts: Mapping[str, object], names: Sequence[str]) -> Mapping[str, object]:
    """The facts with a foreign program's running tools. It may wait for a model in another conversation meanwhile."""
    tools = f"tool {', '.join(names[:5]):.300}" + (f" and {len(names) - 5} more" if len(names) > 5 else "")
    if facts["status"] == "working":
        return {**facts, "status": "tool", "waiting_on": tools}
    return {**facts, "waiting_on": f"{facts['waiting_on']}, and {tools}"}


def _about(call: ModelCall) -> dict[str, Any]:
    return {"purpose": call.purpose, "call": call.id}


def _unanswered(call: ModelCall, error: Failure, was_cut_short: bool) -> Unanswered:
    return Unanswered(model=call.models[0], error=error, was_cut_short=was_cut_short, **_about(call))


def closing_calls(parent: AgentProcess) -> Spend:
    """What subagents must leave, so that each agent above them can still read their results and answer."""
    total = Spend()
    for agent in (each for each in parent.lineage() if not each.is_code):
        total = total.plus(closing_call(agent.history.last_reply.usage if agent.history.last_reply else Usage()))
    return total
