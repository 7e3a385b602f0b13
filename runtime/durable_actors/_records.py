"""What a durable actor keeps in the journal. A field may be added, but never changed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from registry import Key
from runtime._recorded import Raised
from runtime._values import Value
from runtime.journal import SENDERS

V = TypeVar("V", bound=Value)

DELETED = "null"


class ActorMessage(Value):
    """A message for a handler. `args` are JSON, `waits` marks a call, and `timer` names the timer that sent it."""

    handler: str
    args: tuple[str, ...] = ()
    id: str | None = None
    waits: bool = False
    timer: str | None = None


class StoredTimer(Value):
    """A message that joins the mailbox at the moment `due`."""

    due: float
    message: ActorMessage


class Outgoing(Value):
    """A message in the outbox, with its receiver's key."""

    to: str
    message: ActorMessage


class StoredDeadLetter(Value):
    """A message that the actor gave up."""

    message: ActorMessage
    reason: str
    at: float


class StoredState(Value):
    """The state as JSON, with the `state_version` of the class that wrote it."""

    version: int
    data: str


class ActorReply(Value):
    """What a handler returned, as JSON, or else its refusal."""

    handler: str
    value: str = "null"
    refused: Raised | None = None


@dataclass(frozen=True, slots=True)
class Delivery:
    """Messages on their way to one actor: a caller's one, or some from the outbox of `sender`, each with its stamp."""

    to: Key
    messages: tuple[ActorMessage, ...]
    sender: str | None = None
    stamps: tuple[str, ...] = ()

    @property
    def receipt(self) -> tuple[str, str] | None:
        """The recipient and the id under which the journal knows whether it has been accepted."""
        if self.sender:
            return senders_of(self.to), self.sender
        return None if self.messages[0].id is None else (callers_of(self.to), self.messages[0].id)


def callers_of(key: Key) -> str:
    return f"{key}#callers"


def senders_of(key: Key) -> str:
    return f"{key}{SENDERS}"


class NoteTable(dict[str, V], Generic[V]):
    """The notes of a run whose names start with a prefix, oldest first."""

    def __init__(self, prefix: str, model: type[V], notes: Mapping[str, str]) -> None:
        self.prefix = prefix
        for name, text in notes.items():
            if name.startswith(prefix) and text != DELETED:
                self[name.removeprefix(prefix)] = model.model_validate_json(text)

    def note(self, name: str) -> tuple[str, str]:
        """The name and the text that store an item, or its absence."""
        return self.prefix + name, self[name].model_dump_json(exclude_defaults=True) if name in self else DELETED


class ActorRecords:
    """All that one actor has stored. A message's name is its stamp, which sorts after every earlier one's."""

    def __init__(self, notes: Mapping[str, str]) -> None:
        self.state = NoteTable("state", StoredState, notes)
        """Its one item has the name ""."""
        self.mailbox = NoteTable("mailbox/", ActorMessage, notes)
        self.timers = NoteTable("timers/", StoredTimer, notes)
        self.outbox = NoteTable("outbox/", Outgoing, notes)
        self.dead_letters = NoteTable("dead_letters/", StoredDeadLetter, notes)

    @property
    def is_blank(self) -> bool:
        """The actor has ended, or has yet to begin."""
        return not (self.state or self.mailbox or self.timers or self.outbox)

    def notes(self) -> list[tuple[str, str]]:
        tables = (self.state, self.mailbox, self.timers, self.outbox, self.dead_letters)
        return [table.note(name) for table in tables for name in table]
