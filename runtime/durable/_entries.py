"""The entries that any process's stream may hold, and their fold. A field may be added, but never changed."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from pydantic import Field

from runtime._attachment import Attachment
from runtime._values import Value
from runtime.durable._steps import Cancelling, Entry, Reconciled, StepChanged, StepLogs, StepRecord


class Received(Entry):
    """A message. It takes a slot of the mailbox until durable code receives it or, with no topic, the next `InboxRead`.

    `question` is the one that it answers. Should that be withdrawn first, an `exact` answer goes with it.
    `run` is the queued run whose task this is, and which does that itself if the message is never read.
    """

    kind: Literal["steered"] = "steered"
    text: str
    is_json: bool = False
    topic: str | None = None
    question: str | None = None
    exact: bool = False
    attachments: tuple[Attachment, ...] = Field(default=(), exclude_if=operator.not_)
    run: str | None = Field(default=None, exclude_if=operator.not_)


class InboxRead(Entry):
    """The process has read its messages that have no topic, which frees their slots."""

    kind: Literal["heard"] = "heard"


class Waiting(Value):
    """One reason why a run needs a person.

    Attributes:
        kind: `Run.send` answers a "question". `Run.resolve` decides the other two.
        key: Of the agent that waits.
        message: The prompt, or what happened.
        deadline: When a question times out, in Unix time.
        call: The recorded call whose outcome is unknown, or that the code no longer makes.
        instead: The call that the code now makes.
        result_schema: The JSON schema of a result that an operator may supply.
    """

    kind: Literal["question", "outcome_unknown", "diverged"]
    id: str
    key: str
    message: str
    topic: str | None = None
    prompt: str | None = None
    deadline: float | None = None
    call: str | None = None
    instead: str | None = None
    result_schema: dict[str, Any] | None = None


class Question(Entry):
    """The process asks a person about the call with this id, which is unique in its run.

    Without `about`, it asks for approval: of a model's call, with any `arguments` that a middleware gave it, or of the
    step with this `name` and `arguments`. A decision on a divergence covers the records in `steps`, and `name` is then
    that of the new call. For an unknown outcome they are the effects of the code's cleaning up.
    """

    kind: Literal["parked"] = "parked"
    call_id: str
    scope: str | None = None
    about: Waiting | None = None
    name: str | None = None
    arguments: str = ""
    steps: tuple[str, ...] = ()
    takes_result: bool = Field(default=True, exclude_if=bool)


class QuestionClosed(Entry):
    """A question no longer needs an answer."""

    kind: Literal["question_closed"] = "question_closed"
    call_id: str


class QuestionFlagged(Entry):
    """The run has so many `unread` messages, any of which may withdraw what this question asks."""

    kind: Literal["question_flagged"] = "question_flagged"
    call_id: str
    unread: int


class OpenQuestion(NamedTuple):
    """A question that has no answer yet. `unread` is as in `QuestionFlagged`."""

    question: Question
    since: float
    unread: int = 0


class Decided(Entry):
    """A decision on an approval, with any changed `arguments`. It takes no slot, so no mailbox can lock it out.

    The fold adds the `question` that it answers.
    """

    kind: Literal["decided"] = "decided"
    call_id: str
    approved: bool
    reason: str = ""
    arguments: str | None = Field(default=None, exclude_if=lambda value: value is None)
    question: Question | None = Field(default=None, exclude=True)


class Crashed(Entry):
    """The process's actor crashed. Unless it is `restarting`, that ends the process."""

    kind: Literal["crashed"] = "crashed"
    reason: str
    restarting: bool = True


class Announced(Entry):
    """An event of the run's, for a change that is stored with its session and so has no other entry."""

    kind: Literal["announced"] = "announced"
    type: str
    data: dict[str, Any]


class Resumed(Entry):
    """Work begins again after the process was read back from the journal."""

    kind: Literal["resumed"] = "resumed"


class Kept(Entry):
    """The entries before it are copies of those of another `run`. Limits and spending count from here."""

    kind: Literal["kept"] = "kept"
    run: str
    at: float


class Dropped(Entry):
    """Holds the place of an entry that a copy left out, since ids derive from places in a stream."""

    kind: Literal["dropped"] = "dropped"


class ProcessState:
    """A process's stream, folded. A program subclasses it for entries of its own."""

    __slots__ = (
        "answers",
        "crashes",
        "finished",
        "first_at",
        "interruptions",
        "kept_at",
        "last_at",
        "last_crash",
        "length",
        "questions",
        "restarts",
        "steers",
        "steps",
        "unread",
    )  # fmt: skip

    def __init__(self) -> None:
        self.length = 0
        self.first_at = self.last_at = self.kept_at = 0.0
        self.finished = False
        self.unread: list[Received] = []
        self.steers: tuple[Received, ...] = ()
        """The messages that it has had from queued runs, read or not."""
        self.questions: dict[str, OpenQuestion] = {}
        """The open questions, by id."""
        self.steps: StepLogs | None = None
        """None until it runs durable code."""
        self.answers: dict[str, Decided] = {}
        self.last_crash = ""
        self.restarts = 0
        self.crashes = self.interruptions = 0
        """The counts since the last progress. A subclass says what counts as that."""

    @property
    def began_at(self) -> float:
        """When it began in this run. For a copy, that is when it was copied."""
        return self.kept_at or self.first_at

    def own_steps(self) -> StepLogs:
        if self.steps is None:
            self.steps = StepLogs()
        return self.steps

    def waiting_for(self) -> list[Waiting]:
        return [] if self.finished else [x.question.about for x in self.questions.values() if x.question.about]

    def undecided(self, scope: str | None, kind: str) -> Iterator[Question]:
        for question, *_ in list(self.questions.values()):
            if question.scope == scope and question.about and question.about.kind == kind:
                yield question

    def inbox(self) -> list[str]:
        """The texts that an `InboxRead` would take."""
        return [each.text for each in self.unread if each.topic is None]

    def add(self, entry: Entry, at: float) -> None:
        self.first_at, self.last_at = self.first_at or at, at
        self.length += 1
        self.apply(entry)

    def apply(self, entry: Entry) -> None:
        match entry:
            case StepChanged():
                self._stepped(self.own_steps().apply(entry, self.length))
            case Received():
                self.unread.append(entry)
                self.steers += (entry,) if entry.run else ()
                self.questions.pop(entry.question or "", None)
            case InboxRead():
                self.unread[:] = [each for each in self.unread if each.topic is not None]
            case Question(call_id=id):
                self.questions[id] = OpenQuestion(
                    entry, self.questions[id].since if id in self.questions else self.last_at
                )
            case QuestionFlagged(call_id=id):
                self.questions[id] = self.questions[id]._replace(unread=entry.unread)
            case QuestionClosed(call_id=id):
                self.questions.pop(id, None)
            case Reconciled():
                self.own_steps()[entry.scope].reconcile(entry)
            case Cancelling():
                self.own_steps().cancelling = entry, self.length
            case Decided(call_id=id):
                asked = self.questions.pop(id, None)
                self.answers[id] = entry.model_copy(update={"question": asked and asked.question})
            case Crashed(reason=reason):
                self.crashes += 1
                self.restarts += entry.restarting
                self.last_crash = reason
            case Resumed():
                self.interruptions += 1
            case Kept():
                self.kept_at, self.crashes, self.interruptions = entry.at, 0, 0

    def _stepped(self, record: StepRecord) -> None:
        if record.status == "ended":
            self.crashes = self.interruptions = 0
        if record.type != "receive" or record.status == "began":
            return
        for n, message in enumerate(self.unread):
            if record.value is not None and message.topic == record.topic and message.question in (None, record.id):
                del self.unread[n]
                return
            if message.question == record.id:
                self.unread[n : n + 1] = [] if message.exact else [message.model_copy(update={"question": None})]
                return
