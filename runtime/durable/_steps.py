"""The entries that durable code leaves in its process's stream, and their fold."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from runtime._recorded import Raised
from runtime._values import Failure, FinalStatus, Value

StepType = Literal["idempotent", "effect", "resumable", "sleep", "timer", "receive"]
"""An "effect" that a crash interrupts has an unknown outcome. A "resumable" one, such as a child, is found again."""
StepStatus = Literal["began", "ended", "cleared"]
"""One that is "cleared" begins afresh if it is asked for."""


def name_in(id: str) -> str:
    """The name in a step's id, which is a name, a hash and a number."""
    return id.rsplit("-", 2)[0]


class Entry(Value):
    """One item of a stream. Its `kind` is stored, and never changes."""

    kind: str


class StepChanged(Entry):
    """A change in one step of the code named `scope`. Only a step's first entry need have `type` and `call`.

    If `call` is cut, `whole_call` is for those who read the run's steps. No replay keeps it in memory.
    """

    kind: Literal["step"] = "step"
    scope: str
    id: str
    status: StepStatus
    at: float
    type: StepType | None = None
    call: str = ""
    whole_call: str = Field(default="", exclude_if=operator.not_)
    until: float | None = None
    topic: str | None = None
    value: str | None = None
    error: Raised | None = None

    @property
    def function(self) -> str:
        """The name in its `call`."""
        return self.call.partition("(")[0]


class Reconciled(Entry):
    """An operator's decision on code that diverged.

    The `reused` records answer calls with that `name`, whatever their arguments. The `waived` ones no longer hold new
    effects up. With `allowed`, calls with that name may run while records of other names are not yet asked for.

    A supplied result is for a call that came `before` a recorded effect. Code that asks for that effect first, as code
    that is rolled back does, has no such call, and its later ones must not get the result.
    """

    kind: Literal["reconciled"] = "reconciled"
    scope: str
    name: str | None = None
    reused: tuple[str, ...] = ()
    waived: tuple[str, ...] = ()
    allowed: bool = False
    before: str | None = Field(default=None, exclude_if=operator.not_)


class Cancelling(Entry):
    """The process is to end with this status, once its code has cleaned up."""

    kind: Literal["cancelling"] = "cancelling"
    status: FinalStatus
    error: Failure


@dataclass(slots=True, eq=False)
class StepRecord:
    """One step as it stands. `began` and `ended` are positions in the stream, and `at` is when it last changed.

    An operator cleared one that is `to_retry`. It is `overruled` if they then chose results for calls with its name.
    """

    id: str
    type: StepType
    call: str
    began: int
    status: StepStatus = "began"
    at: float = 0.0
    until: float | None = None
    topic: str | None = None
    ended: int = 0
    value: str | None = None
    error: Raised | None = None
    reused_by: str | None = None
    before: str | None = None
    waived: bool = False
    to_retry: bool = False
    overruled: bool = False

    @property
    def has_effect(self) -> bool:
        """Whether code that no longer asks for it would act twice, or lose a message."""
        if self.type == "receive":
            return self.value is not None
        return self.type in ("effect", "resumable") and self.status != "cleared"

    @property
    def is_pause(self) -> bool:
        return self.type in ("sleep", "receive")


class StepLog:
    """The steps of one piece of code, in the order of their first entries. `open` are those that began and go on.

    `unreached` are the recorded effects that its latest replay has yet to ask for.
    """

    __slots__ = ("allowed", "chars", "first_at", "open", "records", "unreached", "whole_call_chars")

    def __init__(self) -> None:
        self.records: dict[str, StepRecord] = {}
        self.open: dict[str, StepRecord] = {}
        self.unreached: dict[str, StepRecord] = {}
        self.allowed = frozenset[str]()
        self.first_at = 0.0
        self.chars = self.whole_call_chars = 0

    def reconcile(self, decision: Reconciled) -> None:
        for id in decision.reused:
            self.records[id].reused_by, self.records[id].before = decision.name, decision.before
        for id, record in self.records.items() if decision.reused else ():
            record.overruled |= record.to_retry and name_in(id) == decision.name
        for id in decision.waived:
            self.records[id].waived = True
        if decision.allowed and decision.name:
            self.allowed |= {decision.name}


class StepLogs(dict[str, StepLog]):
    """A process's steps, by scope.

    Attributes:
        count: Of all the steps that it has made.
        pauses: The start and end of each sleep and receive that is over. Default timeouts leave them out.
        cancelling: With its position in the stream.
    """

    __slots__ = ("cancelling", "count", "pauses")

    def __init__(self) -> None:
        self.count = 0
        self.pauses: list[tuple[float, float]] = []
        self.cancelling: tuple[Cancelling, int] | None = None

    def __missing__(self, scope: str) -> StepLog:
        return self.setdefault(scope, StepLog())

    def open_records(self) -> list[StepRecord]:
        return [record for log in list(self.values()) for record in list(log.open.values())]

    def apply(self, step: StepChanged, position: int) -> StepRecord:
        log = self[step.scope]
        log.first_at = log.first_at or step.at
        log.chars += len(step.call) + len(step.value or "") + (len(step.error.text) if step.error else 0)
        log.whole_call_chars += len(step.whole_call)
        if (record := log.records.get(step.id)) is None:
            assert step.type is not None
            record = log.records[step.id] = StepRecord(step.id, step.type, step.call, position)
            self.count += 1
        if log.open.pop(step.id, None) and record.is_pause:
            self.pauses.append((record.at, step.at))
        record.to_retry, record.overruled = (record.status, step.status) == ("ended", "cleared"), False
        record.status, record.at, record.value, record.error = step.status, step.at, step.value, step.error
        if step.status == "began":
            record.type, record.began = step.type or record.type, position
            record.until, record.topic = step.until, step.topic
            log.open[step.id] = record
        else:
            record.ended = position
        return record
