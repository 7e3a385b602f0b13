"""The entries that any process's stream may hold, and their fold. A field may be added, but never changed."""

from __future__ import annotations

from typing import Literal

from runtime._values import Value


class Entry(Value):
    kind: str


class Received(Entry):
    """A message. It takes a slot of the mailbox until the next `InboxRead`."""

    kind: Literal["steered"] = "steered"
    text: str


class InboxRead(Entry):
    kind: Literal["heard"] = "heard"


class Question(Entry):
    """The process asks a person about the call with this id, which is unique in its run."""

    kind: Literal["parked"] = "parked"
    call_id: str


class Answer(Entry):
    """The reply to a `Question`. It takes no slot, so a full mailbox cannot lock it out."""

    kind: Literal["decided"] = "decided"
    call_id: str
    approved: bool
    reason: str = ""


class Crashed(Entry):
    kind: Literal["crashed"] = "crashed"
    reason: str


class Resumed(Entry):
    """Work begins again after the process was read back from the journal."""

    kind: Literal["resumed"] = "resumed"


class State:
    """A process's stream, folded. A program subclasses it for entries of its own."""

    __slots__ = (
        "answers", "crashes", "finished", "first_at", "interruptions", "last_at", "last_crash", "length", "questions",
        "unread",
    )  # fmt: skip

    def __init__(self) -> None:
        self.length = 0
        self.first_at = self.last_at = 0.0
        self.finished = False
        self.unread: list[str] = []
        self.questions: dict[str, float] = {}
        """Those that are open, each with when it was asked."""
        self.answers: dict[str, Answer] = {}
        self.last_crash = ""
        self.crashes = self.interruptions = 0
        """Since the last progress. A subclass says what counts as that."""

    def add(self, entry: Entry, at: float) -> None:
        self.first_at, self.last_at = self.first_at or at, at
        self.length += 1
        self.apply(entry)

    def apply(self, entry: Entry) -> None:
        match entry:
            case Received(text=text):
                self.unread.append(text)
            case InboxRead():
                self.unread.clear()
            case Question(call_id=id):
                self.questions[id] = self.last_at
            case Answer(call_id=id):
                self.questions.pop(id, None)
                self.answers[id] = entry
            case Crashed(reason=reason):
                self.crashes += 1
                self.last_crash = reason
            case Resumed():
                self.interruptions += 1
