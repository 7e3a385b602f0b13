"""The journal entries of one agent's task. They are stored, so a field may be added but never changed."""

from __future__ import annotations

from functools import cache
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from runtime._values import Value
from runtime.agents._assignment import Assignment, Outcome
from runtime.model import Message, Reply, Usage


class Todo(Value):
    id: int
    content: str
    status: Literal["pending", "in_progress", "completed"] = "pending"
    summary: str = ""


class Started(Value):
    kind: Literal["started"] = "started"
    assignment: Assignment
    index: int
    after_turn: int
    """The last turn of the session's conversation that this agent sees."""


class Replied(Value):
    kind: Literal["replied"] = "replied"
    reply: Reply
    had_tokens: bool = False
    """Suppression tokens were taken out of its text."""


class Corrected(Value):
    """The runtime sent the last reply back."""

    kind: Literal["corrected"] = "corrected"
    text: str


class Parked(Value):
    kind: Literal["parked"] = "parked"
    call_id: str


class Decided(Value):
    kind: Literal["decided"] = "decided"
    call_id: str
    approved: bool
    reason: str = ""


class Intended(Value):
    """Committed before a tool runs. With no `Returned` after it, nobody knows whether the tool ran."""

    kind: Literal["intended"] = "intended"
    call_id: str


class Returned(Value):
    kind: Literal["returned"] = "returned"
    message: Message


class Steered(Value):
    kind: Literal["steered"] = "steered"
    text: str


class Heard(Value):
    """The messages steered in so far join the conversation here."""

    kind: Literal["heard"] = "heard"


class Planned(Value):
    kind: Literal["planned"] = "planned"
    todos: tuple[Todo, ...]


class Compacted(Value):
    """`summary` stands for all but the task and the last `kept` messages. If it is empty, the attempt failed."""

    kind: Literal["compacted"] = "compacted"
    summary: str
    kept: int
    usage: Usage


class Summarised(Value):
    """One attempt to shorten the answer for the parent."""

    kind: Literal["summarised"] = "summarised"
    summary: str
    usage: Usage


class Crashed(Value):
    kind: Literal["crashed"] = "crashed"
    reason: str


class Resumed(Value):
    """A step begins again after the death of the session or the process."""

    kind: Literal["resumed"] = "resumed"


class Finished(Value):
    kind: Literal["finished"] = "finished"
    outcome: Outcome


Step = (
    Started | Replied | Corrected | Parked | Decided | Intended | Returned
    | Steered | Heard | Planned | Compacted | Summarised | Crashed | Resumed | Finished
)  # fmt: skip


@cache
def _adapter() -> TypeAdapter[Step]:
    return TypeAdapter(Annotated[Step, Field(discriminator="kind")])


def parse_step(data: str) -> Step:
    return _adapter().validate_json(data)
