"""A run's entries as steps: a pure fold, so a step is the same live, later and in another process."""

from __future__ import annotations

from itertools import takewhile
from typing import Any

from runtime import agents, durable, journal
from runtime._values import json_of
from runtime.calls import Intended, Returned
from runtime.model import Failure, Reply, ToolCall, Usage
from runtime.steps._step import Kind, Status, Step
from runtime.streams import number_of

_FORMAT_1 = (
    "Its model calls were recorded in journal format 1, which kept no system prompt, tools or summaries' requests, "
    "so their requests cannot be shown."
)
_NO_CONVERSATION = "An earlier version did not record the session's turns that it saw, so its requests cannot be shown."
_NO_INTERNAL_CALLS = "An earlier version did not record the requests of its summaries and probes."


class RunSteps:
    """A run's steps, as far as it has been given the run's entries, in order.

    Attributes:
        position: The `seq` of the entry that comes next.
        number: Of the last entry's event.
        steps: By id.
        changed: For each step's id, the number of the last entry that changed it, in that order.
        ended: For each step's id, the number of the entry that ended it; for a message, of the one that read it.
        lacks: What the entries do not hold, in words.
    """

    def __init__(self, session: str) -> None:
        self.session = session
        self.position = 0
        self.number = number_of(-1)
        self.streams: dict[str, AgentSteps] = {}
        self.steps: dict[str, Step] = {}
        self.changed: dict[str, int] = {}
        self.ended: dict[str, int] = {}
        self.lacks: dict[str, None] = {}

    @property
    def usage(self) -> Usage:
        return sum((stream.usage for stream in self.streams.values()), Usage())

    def add(self, row: journal.Entry) -> None:
        if row.seq > self.position:
            self.lacks["Some of its entries are no longer in the journal."] = None
        self.position, self.number = row.seq + 1, number_of(row.seq)
        if (stream := self.streams.get(row.task)) is None:
            stream = self.streams[row.task] = AgentSteps(self, row.task)
        try:
            stream.add(row)
        except (ValueError, LookupError):
            stream.is_damaged = True
            self.lacks[f"Agent {row.task} has entries that cannot be read; a backup may have them."] = None

    def end(self) -> None:
        """Close the steps that are open, now that the run has finished."""
        self.number = number_of(self.position)
        for stream in self.streams.values():
            stream.abandon()

    def since(self, after: int) -> list[Step]:
        """The steps that entries after that number have changed, in the order of their last changes."""
        ids = takewhile(lambda id: self.changed[id] > after, reversed(self.changed))
        return [self.steps[id] for id in ids][::-1]

    @property
    def needs_a_person(self) -> bool:
        return any(stream.asks for stream in self.streams.values())


class AgentSteps:
    """The steps of one agent, or of the coordinator.

    Attributes:
        entries: Those that could be read, from which requests are put together.
        calls: For each model step's id, the place in `entries` of the one that names its request.
        before: For each of those, the one before it that had the same purpose.
        replies: For each model step's id, the entry that holds its reply.
        asks: The approvals and questions that are open, by id.
    """

    def __init__(self, fold: RunSteps, id: str) -> None:
        self.id = id
        self.key: str | None = None
        self.entries: list[durable.Entry] = []
        self.calls: dict[str, int] = {}
        self.before: dict[str, Step | None] = {}
        self.replies: dict[str, agents.Called] = {}
        self.asks: dict[str, Step] = {}
        self.exchanges = agents.Exchanges()
        self.is_damaged = False
        self.usage = Usage()
        self._fold = fold
        self._place = -1
        self._at = self._ready_at = 0.0
        self._task: Step | None = None
        self._asked_for: dict[str, tuple[ToolCall, Step]] = {}  # the last reply's calls
        self._tools: dict[str, Step] = {}  # those that have begun, by call id
        self._code: dict[tuple[str, str], Step] = {}  # durable code's latest, by scope and id
        self._attempts: list[Step] = []  # that have left the middleware, and whose call has no reply yet
        self._last_calls: dict[str, Step] = {}  # by purpose
        self._unread: list[Step] = []
        self._replies_of: dict[int | None, Step] = {}  # by exchange

    def add(self, row: journal.Entry) -> None:
        self._place, self._at = self._place + 1, row.at
        self.entries.append(entry := agents.parse_row(row))
        self._apply(entry)
        # No entry marks the start of a model call: it follows the last thing that the agent itself did.
        if not isinstance(entry, durable.Received | durable.QuestionFlagged | agents.Condensed):
            self._ready_at = row.at

    def abandon(self) -> None:
        for step in (self._task, *self.asks.values(), *self._tools.values(), *self._code.values()):
            if step and step.status == "open":
                self._change(step).status = "unknown"
        self.asks.clear()

    def _apply(self, entry: durable.Entry) -> None:
        match entry:
            case durable.StepChanged():
                self._stepped(entry)
            case agents.Started():
                self._started(entry)
            case agents.Compacted():
                details = {"kept": entry.kept, "of_mailbox": entry.of_mailbox, "warning": entry.warning}
                self._summed_up("compaction", entry, details)
            case agents.Summarised():
                self._summed_up("summary", entry, {})
            case agents.Attempted():
                self._attempted(entry)
            case agents.Replied(reply=reply):
                step = _with_reply(self._answered(entry, "answer", reply.usage), reply)
                self._asked_for = {call.id: (call, step) for call in reply.message.tool_calls}
            case _ if isinstance(entry, agents.ProgramEntry):
                self._of_program(entry)
            case agents.Condensed():
                step = self._answered(entry, "summary", entry.usage, entry.request)
                step.name, step.text = entry.model, entry.summary
            case agents.Probed():
                self._answered(entry, "probe", entry.usage).name = entry.model
            case Intended():
                tool = self._tool(entry.call_id)
                tool.arguments = entry.arguments or tool.arguments
                tool.details["attempts"] += 1
            case Returned():
                self._returned(entry)
            case durable.Question():
                self._asked(entry)
            case durable.Decided():
                self._decided(entry)
            case durable.QuestionClosed(call_id=id) if id in self.asks:
                self._end(self.asks.pop(id))
            case durable.Received():
                self._received(entry)
            case durable.InboxRead():
                self._read([each for each in self._unread if each.name is None or self.key is None])
            case agents.Finished(outcome=outcome):
                status: Status = "done" if outcome.status == "completed" else "failed"
                text = outcome.output or outcome.partial or ""
                details = {"summary": outcome.summary, "warning": outcome.warning}
                self._new("result", name=outcome.status, status=status, text=text, error=outcome.error, details=details)
                if self._task:
                    self._end(self._task, status)
                self.abandon()
            case durable.Kept():
                self._kept(entry.run)
            case _:
                if told := _simple_step(entry):
                    self._new(told[0], **told[1])

    def _new(self, kind: Kind, **fields: Any) -> Step:
        is_open = fields.get("status") == "open"
        fields = {"at": self._at, "ended_at": None if is_open else self._at, **fields}
        id, seq = f"{self.id}:{self._place}", self._fold.number
        step = self._fold.steps[id] = Step(id=id, agent=self.id, key=self.key, seq=seq, kind=kind, **fields)
        if step.usage:
            self.usage += step.usage
        self._fold.ended[id] = seq
        return self._change(step)

    def _change(self, step: Step) -> Step:
        self._fold.changed.pop(step.id, None)
        self._fold.changed[step.id] = self._fold.number
        return step

    def _end(self, step: Step, status: Status = "done") -> Step:
        step.status, step.ended_at = status, self._at
        self._fold.ended[step.id] = self._fold.number
        return self._change(step)

    def _kept(self, run: str) -> None:
        """Mark the steps so far as copies, which another run has paid for."""
        for step in filter(None, (self._fold.steps.get(f"{self.id}:{place}") for place in range(self._place))):
            self._change(step).details.setdefault("kept_from", run)
            step.usage = None
        self.usage = Usage()

    def _started(self, started: agents.Started) -> None:
        given = started.assignment
        self.key = started.key_in(self._fold.session)
        details = given.model_dump(include={"depth", "parent", "context", "prompt", "continues"})
        fields = {"name": given.role, "text": given.task, "attachments": given.attachments or (), "details": details}
        parent = self._fold.streams.get(given.parent or "")
        self._task = self._new("task", status="open", parent=parent and parent._cause_of(given), **fields)

    def _cause_of(self, child: agents.Assignment) -> str | None:
        """The step that started a child: a call that delegated, or an `ask`, whose place is part of the child's id."""
        if call := self._tools.get(child.tags.get("call", "")):
            return call.id
        for part in child.id.removeprefix(f"{self.id}/").split("."):
            step = self._fold.steps.get(f"{self.id}:{int(part) - 1}") if part.isdecimal() else None
            if step and step.kind == "step" and step.name == "ask":
                return step.id
        return self._task.id if self._task else None

    # Model calls

    def _called(self, entry: agents.Called, purpose: str, **fields: Any) -> Step:
        step = self._new("model", at=self._ready_at, details={"purpose": purpose}, **fields)
        if entry.is_recorded:
            step.details["answered_by"] = "middleware"
        elif isinstance(entry, agents.Replied) and entry.is_of_body:
            step.details["answered_by"] = "body"
        elif lack := self._lack(entry):
            self._fold.lacks[lack] = None
        else:
            self.calls[step.id] = len(self.entries) - 1
            self.before[step.id], self._last_calls[purpose] = self._last_calls.get(purpose), step
        return step

    def _lack(self, entry: agents.Called) -> str | None:
        if entry.sent is None:
            return None if isinstance(entry, agents.ProgramAnswered) else _FORMAT_1
        if entry.messages or entry.view or isinstance(entry, agents.Requested):
            return None
        if isinstance(entry, agents.Condensed | agents.Probed):
            return _NO_INTERNAL_CALLS
        return _NO_CONVERSATION if isinstance(first := self.entries[0], agents.Started) and first.after_turn else None

    def _attempted(self, entry: agents.Attempted) -> None:
        if isinstance(entry, agents.Requested):
            step = self._called(entry, entry.purpose, usage=entry.usage)
            self._attempts += [] if self._tools else [step]
        else:
            assert isinstance(entry, agents.Unanswered)
            status = "unknown" if entry.was_cut_short else "failed"
            step = self._called(entry, entry.purpose, status=status, error=entry.error)
            step.details |= entry.refusal or {}  # type: ignore[arg-type]
        step.name, step.call_id = entry.model, entry.call or None
        if self._tools:  # a tool's own call. Which of several made it is not recorded
            tool, *others = self._tools.values()
            step.parent = tool.parent if others else tool.id

    def _answered(self, entry: agents.Called, purpose: str, usage: Usage, request: str = "") -> Step:
        """The step of a reply. What a middleware returned joins the last request that it made, which has the usage."""
        own = [each for each in self._attempts if _is_attempt_of(each, purpose, request)] if entry.is_recorded else []
        if own:
            self._attempts = [each for each in self._attempts if not _is_attempt_of(each, purpose, request)]
            step = self._end(own[-1])
            step.seq, step.details["purpose"] = self._fold.changed[step.id], purpose
        else:
            step = self._called(entry, purpose, usage=Usage() if entry.is_recorded else usage)
        self.replies[step.id] = entry
        return step

    def _summed_up(self, kind: Kind, entry: agents.Compacted | agents.Summarised, details: dict[str, Any]) -> None:
        status = "done" if entry.summary else "failed"
        self._new(kind, status=status, text=entry.summary, usage=entry.usage, details=details)

    # Tools and durable code

    def _tool(self, id: str) -> Step:
        if id in self._tools:
            return self._change(self._tools[id])
        call, reply = self._asked_for[id]
        fields = {"name": call.name, "call_id": id, "arguments": call.arguments, "details": {"attempts": 0}}
        step = self._tools[id] = self._new("tool", status="open", parent=reply.id, **fields)
        return step

    def _returned(self, entry: Returned) -> None:
        message = entry.message
        step = self._end(self._tool(message.call_id or ""), "failed" if message.is_error else "done")
        step.result, step.attachments = message.text, message.attachments
        del self._tools[message.call_id or ""]
        for id in [id for id, ask in self.asks.items() if step.call_id in (id, ask.details.get("scope"))]:
            self._end(self.asks.pop(id), "unknown")

    def _stepped(self, entry: durable.StepChanged) -> None:
        step = self._code.get((entry.scope, entry.id))
        if step is None or (step.status != "open" and entry.status != "cleared"):
            call, type = (step.text, step.details["type"]) if step else (entry.call, entry.type)
            within = self._tools.get(entry.scope)
            step = self._code[entry.scope, entry.id] = self._new(
                "step",
                status="open",
                name=(entry.call or call).partition("(")[0],
                text=entry.whole_call or entry.call or call,
                call_id=entry.id,
                parent=within and within.id,
                details={"type": entry.type or type, "scope": entry.scope, "until": entry.until, "topic": entry.topic},
            )
        if entry.status == "cleared":
            self._end(step, "unknown")
        elif entry.status == "ended":
            self._end(step, "failed" if entry.error else "done").result = entry.value
            if entry.error:
                step.error = Failure(kind=entry.error.class_name, message=entry.error.text)
            if step.details["type"] == "receive" and entry.value is not None:
                self._read([each for each in self._unread if each.name == step.details["topic"]][:1])

    # A foreign program, whose conversations may run side by side

    def _of_program(self, entry: agents.ProgramEntry) -> None:
        self.exchanges.apply(entry, self._at)
        match entry:
            case agents.ProgramAnswered(reply=reply):
                exchange = self.exchanges[entry.exchange]
                self._ready_at = exchange.at
                step = _with_reply(self._answered(entry, "answer", reply.usage, entry.call), reply)
                self._replies_of[entry.exchange] = step
                if step.id in self.before and exchange.asked.parent in self._replies_of:
                    self.before[step.id] = self._replies_of[exchange.asked.parent]
            case agents.ProgramCalled(call_id=id):
                asker = self._replies_of[entry.exchange]
                arguments = next((x["arguments"] for x in asker.details["tool_calls"] if x["id"] == id), None)
                fields = {"name": entry.name, "call_id": id, "arguments": arguments, "details": {"attempts": 1}}
                self._tools[f"{entry.exchange}/{id}"] = self._new("tool", status="open", parent=asker.id, **fields)
            case agents.ProgramReturned(message=message):
                status: Status = "unknown" if not entry.is_known else "failed" if message.is_error else "done"
                self._end(self._tools.pop(f"{entry.exchange}/{message.call_id}"), status).result = message.text

    # People and messages

    def _asked(self, entry: durable.Question) -> None:
        if entry.call_id in self.asks:  # again, after a restart
            return
        details: dict[str, Any] = {"scope": entry.scope}
        if about := entry.about:
            details |= about.model_dump(include={"kind", "deadline", "call", "instead"})
            step = self._new("question", status="open", name=about.topic, text=about.message, details=details)
        elif entry.name:
            step = self._new("approval", status="open", name=entry.name, arguments=entry.arguments, details=details)
        else:
            call, reply = self._asked_for[entry.call_id]
            fields = {"name": call.name, "arguments": entry.arguments or call.arguments, "parent": reply.id}
            step = self._new("approval", status="open", details=details, **fields)
        step.call_id = entry.call_id
        self.asks[entry.call_id] = step

    def _decided(self, entry: durable.Decided) -> None:
        step = self._end(self.asks.pop(entry.call_id))
        step.text = entry.reason
        step.details |= {"approved": entry.approved, "arguments": entry.arguments}
        if asked := self._asked_for.get(entry.call_id):
            arguments = entry.arguments or step.arguments
            self._asked_for[entry.call_id] = asked[0].model_copy(update={"arguments": arguments}), asked[1]

    def _received(self, entry: durable.Received) -> None:
        details = {"is_json": entry.is_json, "read": False, "run": entry.run}
        step = self._new("message", name=entry.topic, text=entry.text, attachments=entry.attachments, details=details)
        self._unread.append(step)
        if question := self.asks.pop(entry.question or "", None):
            self._end(question).result, step.parent = entry.text, question.id

    def _read(self, messages: list[Step]) -> None:
        for step in messages:
            self._change(step).details["read"] = True
            self._fold.ended[step.id] = self._fold.number
        self._unread = [each for each in self._unread if not each.details["read"]]


def _with_reply(step: Step, reply: Reply) -> Step:
    step.name, step.text = reply.model, reply.message.text
    calls = [{"id": x.id, "name": x.name, "arguments": x.arguments} for x in reply.message.tool_calls]
    step.details |= {"stop": reply.stop, "tool_calls": calls}
    return step


def _is_attempt_of(step: Step, purpose: str, request: str) -> bool:
    """Whether a request was for that purpose. Earlier versions did not say, so theirs all count."""
    return step.call_id is None or (step.details["purpose"] == purpose and step.call_id.endswith(request))


def _simple_step(entry: durable.Entry) -> tuple[Kind, dict[str, Any]] | None:
    """The step of an entry that stands by itself."""
    match entry:
        case agents.Corrected():
            return "correction", {"text": entry.text}
        case agents.Omitted():
            return "omission", {"text": entry.warning}
        case agents.Warned():
            return "warning", {"text": entry.text}
        case durable.Crashed():
            return "crash", {"status": "failed", "text": entry.reason, "details": {"restarting": entry.restarting}}
        case durable.Resumed():
            return "resume", {}
        case durable.Cancelling():
            return "cancel", {"name": entry.status, "text": entry.error.message}
        case durable.Noted():
            return "note", {"name": entry.name, "result": entry.value}
        case durable.Announced():
            return "note", {"name": entry.type, "result": json_of(entry.data)}
        case agents.Planned():
            return "note", {"name": "todos", "result": json_of(entry.todos)}
        case agents.Refused() | durable.Reconciled():
            return "note", {"name": entry.kind, "result": entry.model_dump_json(exclude={"kind"})}
    return None
