"""The entries of an agent's stream, beside those of every process. A field may be added, but never changed."""

from __future__ import annotations

import operator
from functools import cache
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from runtime import journal
from runtime._values import Failure, Value
from runtime.agents._assignment import Assignment, Outcome
from runtime.agents._file_use import FileEntry
from runtime.agents._sent import Part
from runtime.calls import Intended, Returned
from runtime.durable import (
    OWN_STREAM,
    Announced,
    Cancelling,
    Crashed,
    Decided,
    Dropped,
    Entry,
    InboxRead,
    Kept,
    Question,
    QuestionClosed,
    QuestionFlagged,
    Received,
    Reconciled,
    Resumed,
    StepChanged,
    parse_own_entry,
)
from runtime.model import Message, Reply, Usage

BODY = "body"
"""The `model` of a reply that is the result of a role's body."""


class Todo(Value):
    id: int | str
    content: str
    status: Literal["pending", "in_progress", "completed"] = "pending"
    summary: str = ""


class Started(Entry):
    """An agent's first entry. `after_turn` is the last turn of the session's conversation that this agent sees."""

    kind: Literal["started"] = "started"
    assignment: Assignment
    index: int
    after_turn: int

    def key_in(self, session: str) -> str:
        return f"{session}/{self.assignment.role}/{self.index}"


class Called(Entry):
    """A model call. `sent` names the run's blob that holds its request, but for the messages and the cap.

    Its `messages` are listed as `_sent` describes, unless they follow from the history and the blob named `view`.
    With `is_recorded` it went through middleware: its requests and usage are in the `Requested` entries before it.
    """

    sent: str | None = None
    messages: tuple[Part, ...] = Field(default=(), exclude_if=operator.not_)
    view: str | None = Field(default=None, exclude_if=operator.not_)
    max_output_tokens: int | None = None
    is_recorded: bool = Field(default=False, exclude_if=operator.not_)


class Attempted(Called):
    """One request. Those that a middleware makes for one model call have the same `call`."""

    model: str
    purpose: Literal["answer", "summary", "probe"] = "answer"
    call: str = Field(default="", exclude_if=operator.not_)


class Requested(Attempted):
    """A request that left the middleware and was answered."""

    kind: Literal["requested"] = "requested"
    usage: Usage


class Unanswered(Attempted):
    """A request that failed, after all its retries and fallbacks. `refusal` is as in `MessagesRefused`.

    With `was_cut_short` it did not fail by itself: its caller stopped waiting for it.
    """

    kind: Literal["unanswered"] = "unanswered"
    error: Failure
    was_cut_short: bool = Field(default=False, exclude_if=operator.not_)
    refusal: dict[Literal["longest", "filtered"], bool] | None = Field(default=None, exclude_if=operator.not_)


class Replied(Called):
    """A reply to the agent's own request. With `had_tokens`, suppression tokens were taken out of its text."""

    kind: Literal["replied"] = "replied"
    reply: Reply
    had_tokens: bool = False

    @property
    def is_of_body(self) -> bool:
        return self.reply.model == BODY


class Corrected(Entry):
    """What the runtime said as it sent the last reply back. With `doubt`, that may have had no fault."""

    kind: Literal["corrected"] = "corrected"
    text: str
    doubt: bool = False


class RefusedSubtask(Value):
    role: str
    task: str
    why: str


class Refused(Entry):
    """The subtasks of one call for which no subagent was started."""

    kind: Literal["refused"] = "refused"
    subtasks: tuple[RefusedSubtask, ...]


class Planned(Entry):
    """The agent's whole list of things to do."""

    kind: Literal["planned"] = "planned"
    todos: tuple[Todo, ...]


class Condensed(Called):
    """One call on the way to a summary. `request` is a hash of what was asked. If `summary` is empty, it failed."""

    kind: Literal["condensed"] = "condensed"
    request: str
    summary: str
    usage: Usage
    model: str | None = None


class Compacted(Called):
    """A summary, which stands for all but the task, what was read from the mailbox, and the last `kept` messages.

    With `of_mailbox`, it stands for the first so many messages that were read. If it is empty, the attempt failed.
    `reminder` is shown after it. Only format 1, which has no `Condensed`, counts the call's `usage` here.
    """

    kind: Literal["compacted"] = "compacted"
    summary: str
    kept: int
    usage: Usage | None = None
    reminder: str = ""
    of_mailbox: int = 0
    warning: str | None = None


class Probed(Called):
    """A request that only found out whether the server takes a history."""

    kind: Literal["probed"] = "probed"
    usage: Usage
    model: str | None = None


class Omitted(Entry):
    """Parts of the history that are no longer sent."""

    kind: Literal["omitted"] = "omitted"
    parts: tuple[str, ...]
    warning: str


class Summarised(Called):
    """One attempt to shorten the answer for the parent. `usage` is as in `Compacted`."""

    kind: Literal["summarised"] = "summarised"
    summary: str
    usage: Usage | None = None


class Warned(Entry):
    """Something that the run's result must say."""

    kind: Literal["warned"] = "warned"
    text: str


class Finished(Entry):
    """An agent's last entry."""

    kind: Literal["finished"] = "finished"
    outcome: Outcome


class ProgramAsked(Entry):
    """A foreign program's request, committed before it is sent, since nothing else tells of its tools' results.

    Attributes:
        frame: The hash of its body without the messages.
        items: Its messages, listed as `_sent` describes. Slices are of its parent's.
        parent: The exchange whose reply it follows.
        echo: Where that reply begins among its items.
        extends: Its prompt and tools are those of the program's request before.
        within: For an opening, the exchanges whose tools were running. It may be a subagent's.
    """

    kind: Literal["program_asked"] = "program_asked"
    protocol: str
    frame: str
    items: tuple[Part, ...]
    parent: int | None = None
    echo: int = 0
    extends: bool = False
    within: tuple[int, ...] = ()


class ProgramAnswered(Called):
    """The reply to a program's request. `body` is its hash as the program gets it; `call` is as in `Attempted`."""

    kind: Literal["program_answered"] = "program_answered"
    exchange: int
    reply: Reply
    body: str
    call: str = Field(default="", exclude_if=operator.not_)


class ProgramCalled(Entry):
    """A tool call that the program is about to be given, and so may run."""

    kind: Literal["program_called"] = "program_called"
    exchange: int
    call_id: str
    name: str


class ProgramReturned(Entry):
    """The start of a call's result, as a later request told it. Unless `is_known`, the result is our own."""

    kind: Literal["program_returned"] = "program_returned"
    exchange: int
    name: str
    message: Message
    is_known: bool = True


class ProgramRejoined(Entry):
    """A restarted program took up a conversation, while the tools of other exchanges were running than before."""

    kind: Literal["program_rejoined"] = "program_rejoined"
    exchange: int
    within: tuple[int, ...]


ProgramEntry = ProgramAsked | ProgramAnswered | ProgramCalled | ProgramReturned | ProgramRejoined

_AgentEntry = (
    Started | Replied | Corrected | Question | Decided | Intended | Returned | Probed | Omitted
    | Received | InboxRead | Planned | Condensed | Compacted | Summarised | Warned | Crashed | Resumed | Finished
    | Refused | FileEntry | StepChanged | Reconciled | Cancelling | QuestionClosed | QuestionFlagged | Announced
    | Requested | Unanswered | Kept | Dropped | ProgramEntry
)  # fmt: skip


@cache
def _adapter() -> TypeAdapter[Entry]:
    return TypeAdapter(Annotated[_AgentEntry, Field(discriminator="kind")])


def parse_entry(data: str) -> Entry:
    return _adapter().validate_json(data)


def parse_row(row: journal.Entry) -> Entry:
    """The entry of an agent, or of its run's coordinator. Raises ValueError."""
    return parse_own_entry(row.data) if row.task == OWN_STREAM else parse_entry(row.data)
