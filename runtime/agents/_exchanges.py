"""The fold of a foreign program's entries. An exchange is one request with its reply, and is known by its place."""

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

PROGRAM = "#program"
"""The scope of the questions and decisions about a program's conversations."""


@dataclass(slots=True)
class Exchange:
    """`called` has the name of each call that may have begun, and `returned` whether its result is known."""

    asked: ProgramAsked
    at: float
    within: tuple[int, ...]
    answered: ProgramAnswered | None = None
    called: dict[str, str] = field(default_factory=dict)
    returned: dict[str, bool] = field(default_factory=dict)


class Exchanges(list[Exchange]):
    """Those of one agent.

    Attributes:
        first: Those before it led to an answer that was sent back, and are not resumed.
        forgotten: Those that an operator said are not to be taken up.
        reused: Those that an operator said are to be taken up, each with the name of the difference to overlook.
    """

    def __init__(self) -> None:
        self.first = self.replies = 0
        self.forgotten: set[int] = set()
        self.reused: set[tuple[int, str | None]] = set()

    def apply(self, entry: ProgramEntry | Reconciled, at: float) -> None:
        match entry:
            case ProgramAsked():
                self.append(Exchange(entry, at, entry.within))
            case ProgramAnswered():
                self[entry.exchange].answered = entry
                self.replies += 1
            case ProgramCalled():
                self[entry.exchange].called[entry.call_id] = entry.name
            case ProgramReturned():
                self[entry.exchange].returned[entry.message.call_id or ""] = entry.is_known
            case ProgramRejoined():
                self[entry.exchange].within = entry.within
            case Reconciled():
                self.forgotten.update(map(int, entry.waived))
                self.reused.update((int(each), entry.name) for each in entry.reused)
