"""An agent's state, as a pure fold of its stream.

`messages` is a valid conversation at every instant: a reply that calls tools joins it only together with all their
results, and a message from the mailbox waits until no call is open.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType

from runtime import journal
from runtime._attachment import Attachment
from runtime.agents import _entries as entries
from runtime.agents._assignment import Outcome
from runtime.agents._conversation import NO_PARTS, names_a_handle
from runtime.agents._exchanges import PROGRAM, Exchanges
from runtime.agents._file_use import AnswerReused, FileRead, FileRefused, FileUse, FileWritten
from runtime.agents._sent import digests_of
from runtime.calls import Intended, Returned
from runtime.durable import (
    Decided,
    Entry,
    InboxRead,
    Kept,
    ProcessState,
    Question,
    Received,
    Reconciled,
    RunState,
    StepChanged,
    fold_streams,
)
from runtime.model import Message, Reply, ToolCall, Usage
from runtime.subsumption import quotes_a_token
from runtime.tools import ToolResult

_SHOWN_CHARS = 2000
_NO_PIECES: Mapping[str, str] = MappingProxyType({})


@dataclass(slots=True)
class ChangedCalls:
    """An agent's calls whose arguments are not those that its model or its code gave.

    Attributes:
        approved: The calls and steps that an operator changed, as they were approved.
        arguments: By open call, those that a middleware gave it. The model goes on seeing its own.
    """

    approved: list[ToolCall] = field(default_factory=list)
    arguments: dict[str, str] = field(default_factory=dict)
    _notes: dict[str, str] = field(default_factory=dict)

    def approve(self, call: ToolCall, scope: str | None) -> None:
        """Note a call as an operator changed it. If it is a step of a durable tool, `scope` is that tool's call."""
        self.approved.append(call)
        self.arguments.pop(call.id, None)
        shown = call.arguments if len(call.arguments) <= _SHOWN_CHARS else f"{call.arguments[:_SHOWN_CHARS]}..."
        note = f"\n\n[An operator changed the arguments before approving: {call.name}({shown})]"
        if answered_by := call.id if scope is None else scope:
            self._notes[answered_by] = self._notes.get(answered_by, "") + note

    def close(self, result: Message) -> Message:
        """The result as the model reads it: with a note of any change, or the model might make up the difference."""
        self.arguments.pop(id := result.call_id or "", None)
        note = self._notes.pop(id, None)
        return result.model_copy(update={"text": result.text + note}) if note else result


class History(ProcessState):
    """The conversation of one agent, and the counts that bound it.

    Attributes:
        messages: What follows the task.
        read: What came from the mailbox. It outlasts a compaction, since it may withdraw the task.
        attachments: References to those of all messages to it, read or not.
        inputs: What the agent has read and did not write. Of what is compacted, only that which quotes a token.
        answer: The last reply, if it called no tool and nothing has been said since.
        calling: The calls of the last reply by id, until all have results.
        last_round: The results of the last reply's tool calls, if nothing has been said since.
        pieces: The summaries made towards a compaction or a summary that is not yet done, by request.
    """

    # Python shares the keys of instances' dicts only up to 30 attributes. Past that, each takes 1.5 KB.
    __slots__ = (
        "_calling",
        "_from_mailbox",
        "_received",
        "_results",
        "_seen_results",
        "answer",
        "attachments",
        "call_ids",
        "calling",
        "changed",
        "compactions",
        "corrections",
        "doubted",
        "exchanges",
        "failed_delegations",
        "files",
        "had_tokens",
        "inputs",
        "intended",
        "kept_replies",
        "last_reply",
        "last_round",
        "messages",
        "model_calls",
        "omitted",
        "outcome",
        "pieces",
        "probes",
        "read",
        "refused",
        "reminder",
        "replies",
        "saw_handle",
        "sent",
        "sent_messages",
        "stalls",
        "started",
        "summaries",
        "summary",
        "todos",
        "usage",
        "warnings",
        "was_cut_off",
    )  # fmt: skip

    def __init__(self, started: entries.Started) -> None:
        super().__init__()
        self.started = started
        self.messages: list[Message] = []
        self.read: list[str] = []
        self.attachments: tuple[Attachment, ...] = ()
        self._from_mailbox: dict[int, Message] = {}  # those of `messages` that hold it, by identity
        self.summary: str | None = None
        self.reminder = ""
        self.pieces = _NO_PIECES
        self.omitted = NO_PARTS
        self.warnings: list[str] = []
        self.inputs = [started.assignment.task, started.assignment.context]
        self.todos: tuple[entries.Todo, ...] = ()
        self.outcome: Outcome | None = None

        self.last_reply: Reply | None = None
        self.answer: Reply | None = None
        self.last_round: list[tuple[ToolCall, Message]] = []
        self.refused: tuple[entries.RefusedSubtask, ...] = ()
        self.doubted = self.had_tokens = self.was_cut_off = self.saw_handle = False
        self.summaries: list[str] = []
        self.sent: str | None = None
        self.sent_messages: tuple[str, ...] = ()
        self.files: FileUse | None = None
        self.exchanges: Exchanges | None = None

        self.call_ids: list[str] = []
        self.intended: list[str] = []
        self.changed: ChangedCalls | None = None
        self.calling: dict[str, ToolCall] = {}
        self._calling: Message | None = None
        self._results: dict[str, Returned] = {}
        self._seen_results: set[int] = set()
        self._received: tuple[tuple[str, tuple[Attachment, ...]], ...] = ()  # by durable tools, with their calls

        self.usage = Usage()
        self.model_calls = self.replies = self.kept_replies = 0
        # Each of these counts since the last sign of progress, and has a bound.
        self.corrections = self.compactions = self.probes = self.stalls = self.failed_delegations = 0

    def apply(self, entry: Entry) -> None:
        match entry:
            case StepChanged():  # first, since a workflow has thousands
                unread = list(self.unread) if self.attachments and entry.scope in self.calling else ()
                super().apply(entry)
                for message in (each for each in unread if each.attachments and each not in self.unread):
                    self._received += ((entry.scope, message.attachments),)
            case entries.Replied(reply=reply):
                self._count_success(entry, reply.usage)
                self.had_tokens = entry.had_tokens
                self._replied(reply)
            case Intended(call_id=call_id):
                self.intended.append(call_id)
                self._runs_with(call_id, entry.arguments)
                if entry.durable:
                    self.own_steps()[call_id]
            case Returned():
                self._returned(entry)
            case entries.Finished(outcome=outcome):
                self.outcome, self.finished = outcome, True
            case entries.Corrected(text=text):
                self.corrections += 1
                self.doubted |= entry.doubt
                self._add_user_message(text)
            case InboxRead():
                attached = tuple(x for each in self.unread if each.topic is None for x in each.attachments)
                self._add_user_message("\n\n".join(self.inbox()), attached)
                self.read += self.inbox()
                self._from_mailbox[id(self.messages[-1])] = self.messages[-1]
                super().apply(entry)
                self.corrections = self.stalls = 0
                self.was_cut_off = False
            case Received():
                self.attachments += entry.attachments
                super().apply(entry)
            case entries.Planned(todos=todos):
                self.todos = todos
            case entries.Condensed():
                self._count_success(entry, entry.usage)
                self.pieces = {**self.pieces, entry.request: entry.summary}
            case entries.Compacted():
                self._done_condensing(entry)
                self.compactions += 1
                if entry.summary:
                    self._compacted(entry)
            case entries.Probed():
                self.probes += 1
                self._count_success(entry, entry.usage)
            case entries.Omitted():
                self.omitted = self.omitted.union(entry.parts)
                self.warnings.append(entry.warning)
            case entries.Summarised(summary=summary):
                self._done_condensing(entry)
                self.summaries.append(summary)
            case entries.Refused(subtasks=subtasks):
                self.refused += subtasks
            case entries.Warned(text=text):
                self.warnings.append(text)
            case FileRead() | FileWritten() | FileRefused() | AnswerReused():
                self.files = (self.files or FileUse()).add(entry, self.replies)
            case entries.Requested():  # no progress, or a middleware that crashes after it would do so for ever
                self._count(entry, entry.usage)
            case entries.Unanswered():
                self._note_sent(entry)
            case Question(name=None, about=None):
                self._runs_with(entry.call_id, entry.arguments)
                super().apply(entry)
            case Decided(arguments=str(arguments)):
                self._approved_with(self.questions[entry.call_id].question, arguments)
                super().apply(entry)
            case Kept():
                self.usage, self.model_calls, self.kept_replies = Usage(), 0, self.replies
                self.corrections = self.compactions = self.probes = self.stalls = self.failed_delegations = 0
                self.was_cut_off = False
                if self.exchanges:
                    self.exchanges.replies = 0
                super().apply(entry)
            case _ if isinstance(entry, entries.ProgramEntry) or (type(entry) is Reconciled and entry.scope == PROGRAM):
                if self.exchanges is None:
                    self.exchanges = Exchanges()
                self.exchanges.apply(entry, self.last_at)
                if isinstance(entry, entries.ProgramAnswered):
                    self._count_success(entry, entry.reply.usage)
            case _:
                super().apply(entry)

    def open_calls(self) -> list[tuple[int, ToolCall]]:
        """The calls of the last reply that have no result yet, each with its position."""
        return [(position, call) for position, call in enumerate(self.calling.values()) if call.id not in self._results]

    def calls_to_approve(self) -> list[ToolCall]:
        asked = (each.question for each in self.questions.values() if not each.question.about)
        steps = [ToolCall(id=x.call_id, name=x.name, arguments=x.arguments) for x in asked if x.name]
        own = [self.as_run(call) for _, call in self.open_calls() if call.id in self.questions]
        return [] if self.outcome else own + steps

    def as_run(self, call: ToolCall) -> ToolCall:
        """An open call, with any arguments that a middleware gave it when it was asked about or began."""
        arguments = self.changed and self.changed.arguments.get(call.id)
        return call.model_copy(update={"arguments": arguments}) if arguments else call

    def closed_messages(self, begun: Container[str]) -> list[Message]:
        """`messages` for an agent that has ended, with a true result for each call that it left open."""
        if self._calling is None:
            return self.messages
        results = {id: returned.message for id, returned in self._results.items()}
        for _, call in self.open_calls():
            report = ToolResult.outcome_unknown if call.id in begun else ToolResult.not_run
            text = report(call.name, "the task ended first").text
            results[call.id] = Message(role="tool", call_id=call.id, text=text, is_error=True)
        return [*self.messages, self._calling, *(results[call.id] for call in self._calling.tool_calls)]

    def _replied(self, reply: Reply) -> None:
        self.replies += 1
        self.compactions = self.probes = 0
        self.last_reply, self.last_round = reply, []
        if reply.message.tool_calls:
            self._calling, self.was_cut_off = reply.message, False
            self.calling = {call.id: call for call in reply.message.tool_calls}
            self.call_ids += self.calling
        else:
            self.answer = reply
            self.summaries.clear()
            if reply.message.text:
                self.messages.append(reply.message)

    def _runs_with(self, id: str, arguments: str | None) -> None:
        if arguments:
            self.changed = self.changed or ChangedCalls()
            self.changed.arguments[id] = arguments
        elif self.changed:
            self.changed.arguments.pop(id, None)

    def _approved_with(self, question: Question, arguments: str) -> None:
        """Put an operator's arguments in the place of the model's own."""
        id, self.changed = question.call_id, self.changed or ChangedCalls()
        if question.name:
            return self.changed.approve(ToolCall(id=id, name=question.name, arguments=arguments), question.scope)
        assert self._calling is not None
        self.calling[id] = self.calling[id].model_copy(update={"arguments": arguments})
        self._calling = self._calling.model_copy(update={"tool_calls": tuple(self.calling.values())})
        return self.changed.approve(self.calling[id], None)

    def _returned(self, returned: Returned) -> None:
        if self.changed:
            returned = returned.model_copy(update={"message": self.changed.close(returned.message)})
        message = returned.message
        assert self._calling is not None
        assert message.call_id is not None
        self.crashes = self.interruptions = 0
        self.inputs.append(message.text)
        if returned.warning:
            self.warnings.append(returned.warning)
        self.saw_handle |= names_a_handle([message]) if returned.shows_handle is None else returned.shows_handle
        self.questions.pop(message.call_id, None)
        if self.steps:
            self.steps.pop(message.call_id, None)
            for id in [id for id, asked in self.questions.items() if asked.question.scope == message.call_id]:
                del self.questions[id]  # the tool has left the role since it asked
        if received := tuple(x for call, attached in self._received if call == message.call_id for x in attached):
            attachments = tuple(dict.fromkeys(message.attachments + received))
            returned = returned.model_copy(update={"message": message.model_copy(update={"attachments": attachments})})
        self._results[message.call_id] = returned
        if len(self._results) < len(calls := self._calling.tool_calls):
            return
        self.last_round = [(call, self._results[call.id].message) for call in calls]
        seen = {hash((call.name, call.arguments, result.text, result.attachments)) for call, result in self.last_round}
        self.stalls = self.stalls + 1 if seen <= self._seen_results else 0
        self._seen_results |= seen
        self.failed_delegations = (self.failed_delegations + 1) * all(each.in_vain for each in self._results.values())
        self.messages += [self._calling, *(result for _, result in self.last_round)]
        self._calling, self._received = None, ()
        for table in (self.calling, self._results, self.intended, self.answers):
            table.clear()

    def _done_condensing(self, entry: entries.Compacted | entries.Summarised) -> None:
        self.pieces = _NO_PIECES
        if entry.usage:
            self._count_success(entry, entry.usage)

    def _compacted(self, entry: entries.Compacted) -> None:
        self.warnings += filter(None, [entry.warning])
        self.inputs = list(filter(quotes_a_token, self.inputs))
        if entry.of_mailbox:
            self.read[: entry.of_mailbox] = [f"A summary of the messages that followed the task:\n\n{entry.summary}"]
            said = Message(role="user", text="\n\n".join(self.read))
            self.messages = [said, *(each for each in self.messages if id(each) not in self._from_mailbox)]
            self._from_mailbox = {id(said): said}
            self.inputs.append(entry.summary)
        else:
            cut = len(self.messages) - entry.kept
            self.messages[:cut] = [each for each in self.messages[:cut] if id(each) in self._from_mailbox]
            self.summary, self.reminder = entry.summary, entry.reminder
            self._seen_results.clear()  # the model no longer sees them, so asking for one again is progress

    def _add_user_message(self, text: str, attachments: tuple[Attachment, ...] = ()) -> None:
        self.was_cut_off = self.answer is not None and self.answer.stop == "length"
        self.answer, self.last_round, self.failed_delegations = None, [], 0
        self.inputs.append(text)
        self.messages.append(Message(role="user", text=text, attachments=attachments))

    def _count_success(self, call: entries.Called, usage: Usage) -> None:
        if not call.is_recorded:
            self._count(call, usage)
        self.crashes = self.interruptions = 0

    def _count(self, call: entries.Called, usage: Usage) -> None:
        self.usage += usage
        self.model_calls += 1
        self._note_sent(call)

    def _note_sent(self, call: entries.Called) -> None:
        self.sent = call.sent
        if call.messages:
            self.sent_messages = digests_of(call.messages, self.sent_messages)


def fold_run(rows: Iterable[journal.Entry]) -> tuple[RunState, list[History]]:
    """A run's own state, and its agents' in the order in which they started. Raises "unreadable"."""
    own, histories = fold_streams(rows, entries.parse_entry, History)
    return own, sorted(histories, key=lambda each: (each.first_at, each.started.assignment.depth))
