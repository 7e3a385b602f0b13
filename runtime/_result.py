"""What a run, or an `ask` within one, comes to."""

from __future__ import annotations

from typing import Literal, Self

from runtime._values import FinalStatus, Value
from runtime.coordination import MemberResult
from runtime.durable import Waiting
from runtime.errors import BeamtreeError
from runtime.model import Failure, ToolCall, Usage

Status = FinalStatus | Literal["running", "waiting"]


class Result(Value):
    """A run as it stands.

    Attributes:
        status: "waiting" means that it needs a person, for the calls in `approvals` or the reasons in `waiting_for`.
        output: The whole answer, if the run completed.
        partial: What there was of an answer, if it did not.
        members: How each member of a team ended.
        warnings: What the output lacks, such as a member that failed, and what was left out of a conversation.
    """

    id: str
    session: str
    status: Status
    output: str | None = None
    error: Failure | None = None
    usage: Usage = Usage()
    partial: str | None = None
    members: tuple[MemberResult, ...] = ()
    warnings: tuple[str, ...] = ()
    approvals: tuple[ToolCall, ...] = ()
    waiting_for: tuple[Waiting, ...] = ()

    @property
    def finished(self) -> bool:
        return self.status not in ("running", "waiting")


class RunFailed(BeamtreeError):
    """`ask` got no answer. `result` has the run's id, its usage, and what there was of an answer."""

    def __init__(self, result: Result) -> None:
        assert result.error is not None
        super().__init__(result.error.kind, result.error.message)
        self.result = result

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        return type(self), (self.result,)
