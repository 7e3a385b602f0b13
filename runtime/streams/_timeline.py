"""A run's entries as numbered events: a pure fold, so an event is the same live, later and in another process.

Unlike the fold in `steps`, it keeps only what is open, so that following a long run takes little memory.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, groupby
from typing import Any, cast

from runtime import agents, durable, journal
from runtime.calls import Intended, Returned
from runtime.events import Event, EventType
from runtime.journal import RunRecord
from runtime.model import Reply, ToolCall
from runtime.sessions import request_of, result_of, run_accepted, run_finished, target_of

ACCEPTED = 1
"""The number of `run_accepted`. Each entry has the next, whether or not it is an event, and `run_finished` the last."""

_TypeAndData = tuple[EventType, dict[str, Any]]


def in_order(rows: Sequence[journal.Entry]) -> list[journal.Entry]:
    """All of a run's entries, in the order of their commits and numbered so.

    Older versions counted `seq` for each stream. A run may begin with such entries, and those are ordered by time.
    """
    ordered = sorted(rows, key=lambda row: row.seq)
    older = next((n + 1 for n in reversed(range(len(ordered))) if ordered[n].seq < n), 0)
    timed: list[tuple[float, journal.Entry]] = []
    for _, group in groupby(sorted(ordered[:older], key=lambda row: row.task), key=lambda row: row.task):
        stream = list(group)
        timed += zip(accumulate((row.at for row in stream), max), stream, strict=True)  # a clock may step back
    timed.sort(key=lambda each: (each[0], len(each[1].task)))  # a parent's id is shorter than its child's
    return [*(replace(row, seq=n) for n, (_, row) in enumerate(timed)), *ordered[older:]]


def number_of(position: int) -> int:
    """The number of the event of the entry with that `seq`."""
    return ACCEPTED + 1 + position


@dataclass(slots=True)
class _OpenQuestion:
    scope: str | None
    asked: Event
    flagged: Event | None = None


@dataclass(slots=True)
class AgentProgress:
    """As much of an agent's history as its events need.

    Attributes:
        length: Of its stream.
        replied: The length of its stream at its last reply.
        calls: Those of its last reply that have no result.
        steps: The names of the steps that have begun and not ended.
        asks: Its open approvals and questions.
        changed: The arguments that an operator gave calls that have yet to finish.
    """

    assignment: agents.Assignment
    key: str
    length: int = 0
    replied: int = 0
    calls: dict[str, ToolCall] = field(default_factory=dict)
    steps: dict[str, str] = field(default_factory=dict)
    asks: dict[str, _OpenQuestion] = field(default_factory=dict)
    changed: dict[str, str] = field(default_factory=dict)

    def started(self, name: str, id: str) -> _TypeAndData:
        changes = {"arguments": self.changed[id]} if id in self.changed else {}
        return "tool_started", {"name": name, "call_id": id, **changes}

    def finished(self, name: str, id: str, is_error: bool) -> _TypeAndData:
        self.changed.pop(id, None)
        return "tool_finished", {"name": name, "call_id": id, "is_error": is_error}


class Timeline:
    """Turns a run's entries into events. Give it them in order.

    Attributes:
        position: The `seq` of the entry that comes next.
        agents: Those that are at work, by id.
        replying: Those for which a model's reply may come next.
    """

    def __init__(self, record: RunRecord) -> None:
        self.record = record
        self.position = 0
        self.agents: dict[str, AgentProgress] = {}
        self.replying: dict[str, AgentProgress] = {}
        self._keys: dict[str | None, str] = {}

    def accepted(self) -> Event:
        record, target = self.record, target_of(request_of(self.record))
        return replace(run_accepted(record.id, record.session, target, record.accepted_at), seq=ACCEPTED)

    def finished(self, record: RunRecord) -> Event:
        """The last event. Ask for it once it has had all the entries of a run that has ended."""
        assert record.finished_at is not None
        event = run_finished(result_of(record), record.accepted_at, record.finished_at)
        return replace(event, seq=number_of(self.position))

    def pending(self) -> Iterator[Event]:
        """The events of the approvals and questions that are open."""
        asks = (ask for agent in self.agents.values() for ask in agent.asks.values())
        return (event for ask in asks for event in (ask.asked, ask.flagged) if event)

    def event(self, type: EventType, data: dict[str, Any], agent: AgentProgress | None = None, **when: Any) -> Event:
        key, agent_id, depth = (agent.key, agent.assignment.id, agent.assignment.depth) if agent else (None, None, 0)
        return Event(type, self.record.session, self.record.id, key, agent_id, depth, data, **when)

    def add(self, row: journal.Entry) -> tuple[Event | None, Reply | None]:
        """An entry's event, and the model's reply if it is one. Raises ValueError or LookupError if it is damaged."""
        self.position = row.seq + 1
        when: dict[str, Any] = {"at": row.at, "seq": number_of(row.seq)}
        if row.task == durable.OWN_STREAM:
            told = _of_coordinator(durable.parse_own_entry(row.data))
            return told and self.event(*told, **when), None
        if agent := self.agents.get(row.task):
            agent.length += 1
        entry = agents.parse_entry(row.data)
        agent = self._enter(entry) if isinstance(entry, agents.Started) else self.agents[row.task]
        if isinstance(entry, durable.Announced):
            return self.event(cast("EventType", entry.type), entry.data, **when), None
        told = self._apply(agent, entry)
        event = told and self.event(*told, agent, **when)
        if event and isinstance(entry, durable.Question):
            agent.asks[entry.call_id] = _OpenQuestion(entry.scope, event)
        elif isinstance(entry, durable.QuestionFlagged):
            agent.asks[entry.call_id].flagged = event
        return event, entry.reply if event and isinstance(entry, agents.Replied) else None

    def _enter(self, started: agents.Started) -> AgentProgress:
        id = started.assignment.id
        key = self._keys[id] = started.key_in(self.record.session)
        agent = self.agents[id] = self.replying[id] = AgentProgress(started.assignment, key, length=1)
        return agent

    def _apply(self, agent: AgentProgress, entry: durable.Entry) -> _TypeAndData | None:
        given = agent.assignment
        match entry:
            case durable.StepChanged():
                if not entry.scope:  # a workflow
                    self.replying.pop(given.id, None)
                return _of_step(agent, entry)
            case agents.Started():
                return "agent_started", given.event_data(self._keys.get(given.parent), resumed=False)
            case agents.Replied(reply=reply):
                agent.replied, agent.calls = agent.length, {call.id: call for call in reply.message.tool_calls}
                self.replying.pop(given.id, None)
                return None if entry.is_of_body else _of_reply(reply)
            case agents.ProgramAnswered(reply=reply):
                return _of_reply(reply)
            case agents.ProgramCalled(name=name, call_id=id):
                return agent.started(name, id)
            case agents.ProgramReturned(name=name, message=message):
                return agent.finished(name, message.call_id or "", message.is_error)
            case agents.Corrected() | durable.InboxRead():
                self.replying[given.id] = agent
            case Intended(call_id=id):
                return agent.started(agent.calls[id].name, id)
            case Returned(message=message):
                call = agent.calls.pop(message.call_id or "")
                agent.asks = {id: ask for id, ask in agent.asks.items() if call.id not in (id, ask.scope)}
                if not agent.calls:
                    self.replying[given.id] = agent
                return agent.finished(call.name, call.id, message.is_error)
            case agents.Planned(todos=todos):
                return "todos", {"todos": [todo.model_dump() for todo in todos]}
            case agents.Compacted(summary=summary) if summary:
                return "compacted", {}
            case durable.Crashed():
                return "agent_crashed", {"reason": entry.reason, "restarting": entry.restarting}
            case agents.Finished(outcome=outcome):
                del self.agents[given.id]
                self.replying.pop(given.id, None)
                return "agent_finished", outcome.event_data()
        return _of_question(agent, entry)


def _of_reply(reply: Reply) -> _TypeAndData:
    usage = reply.usage.model_dump()
    return "model_finished", {"model": reply.model, "stop": reply.stop, "usage": usage, "error": None}


def _of_question(agent: AgentProgress, entry: durable.Entry) -> _TypeAndData | None:
    match entry:
        case durable.Question(about=durable.Waiting() as about):
            return "question_asked", about.model_dump()
        case durable.Question(call_id=id):
            call = entry if entry.name else agent.calls[id]
            return "approval_requested", {
                "name": call.name,
                "call_id": id,
                "arguments": entry.arguments or call.arguments,
            }
        case durable.QuestionFlagged(call_id=id):
            return "approval_flagged", {
                "name": agent.asks[id].asked.data["name"],
                "call_id": id,
                "unread": entry.unread,
            }
        case durable.Decided(call_id=id):
            agent.asks.pop(id, None)
            if entry.arguments:
                agent.changed[id] = entry.arguments
            return "approval_decided", entry.model_dump(exclude={"kind"}, exclude_none=True)
        case durable.QuestionClosed(call_id=id) | durable.Received(question=str(id)) if id in agent.asks:
            del agent.asks[id]
            return "question_closed", {"id": id}
    return None


def _of_step(agent: AgentProgress, step: durable.StepChanged) -> _TypeAndData | None:
    """The event of a step of durable code, if that calls a function. An idempotent one has no entry until its end."""
    if step.type in ("effect", "idempotent") and step.call != "now()":
        agent.steps[step.id] = step.function
    if step.id not in agent.steps or step.status == "cleared":
        return None
    if step.status == "began":
        return agent.started(agent.steps[step.id], step.id)
    return agent.finished(agent.steps.pop(step.id), step.id, step.error is not None)


def _of_coordinator(entry: durable.Entry) -> _TypeAndData | None:
    if isinstance(entry, durable.Announced):
        return cast("EventType", entry.type), entry.data
    if isinstance(entry, durable.Noted) and entry.value.startswith('{"planner":'):
        return "plan", json.loads(entry.value)
    return None
