"""The fold of a foreign program's entries."""

from __future__ import annotations

from dataclasses import dataclass, field

from runtime.agents._entries import (
    ProgramAnswered,
    ProgramAsked,
    ProgramCalled,
    ProgramEntry,
    ProgramRejoined,
    ProgramReturned,
)
from runtime.durable import Reconciled
from runtime.model import ToolCall

PROGRAM = "#program"
"""The scope of the questions and decisions about a program's conversations."""


@dataclass(slots=True)
class Exchange:
    """One request with its reply, known by its place among the agent's.

    `called` has the id of each call that may have begun, and `returned` whether its result is known.
    """

    asked: ProgramAsked
    at: float
    within: tuple[int, ...]
    answered: ProgramAnswered | None = None
    called: set[str] = field(default_factory=set)
    returned: dict[str, bool] = field(default_factory=dict)


class Exchanges(list[Exchange]):
    """One agent's exchanges, with an operator's decisions on them.

    Attributes:
        replies: How many count against `limits.steps_per_agent`.
        forgotten: Those that an operator said are not to be taken up.
        reused: Those that an operator said are to be taken up, each with the name of the difference to overlook.
        reuse_by_difference: For each difference that an operator has decided on, by name, whether to reuse the record.
    """

    def __init__(self) -> None:
        self.replies = 0
        self.forgotten: set[int] = set()
        self.reused: set[tuple[int, str | None]] = set()
        self.reuse_by_difference: dict[str | None, bool] = {}

    def open_calls(self) -> list[ToolCall]:
        """The calls that the program has been given, and of whose results no request has told."""
        replies = ((each, each.answered.reply) for each in self if each.answered)
        return [
            x for each, reply in replies for x in reply.message.tool_calls if x.id in each.called - each.returned.keys()
        ]

    def apply(self, entry: ProgramEntry | Reconciled, at: float) -> None:
        match entry:
            case ProgramAsked():
                self.append(Exchange(entry, at, entry.within))
            case ProgramAnswered():
                self[entry.exchange].answered = entry
                self.replies += 1
            case ProgramCalled():
                self[entry.exchange].called.add(entry.call_id)
            case ProgramReturned():
                self[entry.exchange].returned[entry.message.call_id or ""] = entry.is_known
            case ProgramRejoined():
                self[entry.exchange].within = entry.within
            case Reconciled(reused=(), waived=()):
                self.reuse_by_difference[entry.name] = not entry.allowed
            case Reconciled():
                self.forgotten.update(map(int, entry.waived))
                self.reused.update((int(each), entry.name) for each in entry.reused)
