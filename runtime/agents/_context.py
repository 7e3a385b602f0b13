"""The context of an agent's program and of its built-in tools."""

from __future__ import annotations

from collections.abc import Awaitable, Iterator, Mapping, Sequence, Set
from copy import deepcopy
from typing import Any, Literal

from actors import Ref
from registry import Key
from runtime import calls
from runtime._attachment import Attachment
from runtime._values import Failure, storable
from runtime.agents._conversation import briefing, summary_briefing
from runtime.agents._entries import Called, Requested, Warned
from runtime.agents._file_use import Versions
from runtime.agents._omissions import contents_of, with_notes, without
from runtime.agents._process import AgentProcess
from runtime.agents._run import AgentRun
from runtime.agents._sent import blob_name, digest_of, parts_of
from runtime.agents._store import entries_for
from runtime.calls import CallContext, Caller, ModelCall, Spend, closing_call
from runtime.durable import Entry
from runtime.errors import BeamtreeError
from runtime.events import Event, EventType
from runtime.journal import Keep, Write
from runtime.model import Message, Reply, Request, ToolCall, Usage
from runtime.subsumption import SubsumptionLayer, why_ignored
from runtime.tools import Tool, ToolResult

_call_aside = calls.chain(
    calls.model_suppression, calls.model_middleware, calls.budget, calls.model_events, last=calls.send
)


class AgentContext(Caller):
    run: AgentRun
    process: AgentProcess

    def __init__(self, run: AgentRun, process: AgentProcess, actor: Ref[Any]) -> None:
        super().__init__(run, process, actor)
        self.history = process.history
        self.services, self.limits, self.budgets = run.environment, run.limits, run.budgets
        self.conversation = run.store.conversation.messages(process.key.role, process.history.started.after_turn)
        self.omitted_before = run.store.conversation.omitted
        if process.assignment.continues:
            self.omitted_before = self.omitted_before.union(*(each.history.omitted for each in process.continued()))
        self.prompt = self.memory = ""
        if stacks := run.settings.middleware:
            self.middleware = stacks(reversed([each.key.role for each in process.lineage()]))

    def earlier(self, *, verbatim: bool = True) -> list[Message]:
        """All that comes before the task; or, without `verbatim`, all of that which a summary may stand for."""
        history, assignment = self.history, self.process.assignment
        material = briefing(assignment.context) if verbatim or not assignment.verbatim else []
        if history.summary is None:
            return [*self._earlier_work(), *material]
        summary = summary_briefing(f"{history.summary}\n\n{history.reminder}".rstrip())
        return [*summary, *material] if assignment.verbatim else summary

    def _earlier_work(self) -> list[Message]:
        """The session's conversation, then the work of each agent that this one continues, if that called tools."""
        messages = list(self.conversation)
        for agent in reversed(self.process.continued()):
            if (history := agent.history).call_ids:
                messages = messages if history.summary is None else summary_briefing(history.summary)
                messages += [Message(role="user", text=agent.assignment.task), *history.closed_messages(agent.begun)]
                if messages[-1].role != "assistant":
                    messages.append(Message(role="assistant", text="[This turn ended with no answer.]"))
        return messages

    def messages(self, leaving_out: Set[str] = frozenset()) -> tuple[Message, ...]:
        """Those of its next request."""
        omitted, task = self.history.omitted.union(leaving_out), self.task_message()
        if task.attachments:  # its words are never left out
            [task] = without(omitted.difference(contents_of(task)), [task])
        earlier = without(omitted | self.omitted_before, self.earlier())
        messages = *earlier, task, *without(omitted, self.history.messages)
        if self.process.role.attachments:
            return messages
        return tuple(with_notes(each, each.attachments, "your role is given only text") for each in messages)

    def attachments(self) -> tuple[Attachment, ...]:
        return self.process.attachments

    def task_message(self) -> Message:
        assignment = self.process.assignment
        return Message(role="user", text=assignment.task, attachments=assignment.attachments or ())

    def known_files(self) -> Versions:
        """The version of each file that it last read or wrote, in this task or in the earlier work that it sees."""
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

    def data(self) -> dict[str, Any]:
        return deepcopy(self.run.settings.data or {})

    def _inputs(self) -> Iterator[str]:
        yield from (self.memory, self.run.settings.instructions)
        if self.prompt is not self.process.role.prompt:  # a function's may quote anyone
            yield self.prompt
        for agent in (self.process, *self.process.continued()):
            yield from (agent.history.summary or "", *agent.history.inputs)
        yield from (message.text for message in self.conversation)

    def model_call(self, request: Request, *, is_answer: bool = True) -> ModelCall:
        return ModelCall(request, self.process.models, SubsumptionLayer.of(self.process.level), is_answer)

    async def call_aside(self, request: Request, purpose: Literal["summary", "probe"]) -> tuple[Reply, ModelCall]:
        """A model call whose reply is not the agent's own words. One that a budget cuts is returned as it is."""
        call = self.model_call(request, is_answer=False)
        call.purpose = purpose
        try:
            return await _call_aside(self, call), call
        except BeamtreeError as error:
            if not (call.cut and error.kind == "budget_exceeded"):
                raise
            return call.cut, call

    async def commit_call(self, entry: Called, call: ModelCall) -> None:
        """Commit a call's entry with what it was sent, which is stored once however many calls share it."""
        if call.is_recorded:
            return await self.commit(entry.model_copy(update={"is_recorded": True}), *call.writes)
        return await self._commit_sent(entry, call.request, call.writes)

    @property
    def replies(self) -> int:
        return self.history.replies

    async def record_request(self, request: Request, reply: Reply) -> None:
        parts, writes = parts_of(request.messages, self.history.sent_messages, self.run.id, self.run.attachments)
        await self._commit_sent(Requested(messages=parts, model=reply.model, usage=reply.usage), request, writes)

    def _commit_sent(self, entry: Called, request: Request, writes: Sequence[Write | Entry]) -> Awaitable[None]:
        data = storable(request.model_copy(update={"messages": (), "max_output_tokens": None}))[1].encode()
        name = blob_name(digest_of(data))
        entry = entry.model_copy(update={"sent": name, "max_output_tokens": request.max_output_tokens})
        return self.commit(entry, *writes, *([] if name == self.history.sent else [Keep(self.run.id, name, data)]))

    def describe(self) -> Mapping[str, object]:
        agent, history, facts = self.process, self.history, super().describe()
        suppression = agent.suppression()
        if facts["waits_for_person"] and history.calls_to_approve() and (unread := len(self.run.unread())):
            facts = {**facts, "unread": unread}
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


def closing_calls(parent: AgentProcess) -> Spend:
    """What subagents must leave, so that each agent above them can still read their results and answer."""
    total = Spend()
    for agent in (each for each in parent.lineage() if not each.is_code):
        total = total.plus(closing_call(agent.history.last_reply.usage if agent.history.last_reply else Usage()))
    return total
