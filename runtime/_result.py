"""What a run, or an `ask` within one, comes to."""

from __future__ import annotations

from typing import Literal, Self

from runtime._values import FinalStatus, Value
from runtime.coordination import MemberResult, TeamOutcome
from runtime.durable import Waiting
from runtime.errors import BeamtreeError
from runtime.model import Failure, ToolCall, Usage

Status = FinalStatus | Literal["running", "waiting"]


class Unread(Value):
    """A message that a run has yet to read. `text` is its start; `run` is set if it was submitted as a run."""

    text: str
    run: str | None = None


class Result(Value):
    """A run as it stands.

    Attributes:
        status: "waiting" means that it needs a person, for the calls in `approvals` or the reasons in `waiting_for`.
        output: The whole answer, if the run completed.
        partial: What there was of an answer, if it did not.
        members: How each member of a team ended.
        warnings: What the output lacks, such as a member that failed, and what was left out of a conversation.
        unread: With `approvals`, what has been sent to it or queued behind it, which may withdraw the request.
        behind: The run that it waits for, while it is in its session's queue.
        joined: The run that was given its task as a steer. Once that has read it and ended, this is its result.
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
    unread: tuple[Unread, ...] = ()
    behind: str | None = None
    joined: str | None = None

    @property
    def finished(self) -> bool:
        return self.status not in ("running", "waiting")


def as_result(outcome: TeamOutcome, id: str, session: str, usage: Usage) -> Result:
    """Only an outcome that completed has an `output`. The text of any other is `partial`."""
    text = (
        {"output": outcome.output or ""}
        if outcome.status == "completed"
        else {"output": None, "partial": outcome.output}
    )
    return Result(id=id, session=session, usage=usage, **vars(outcome) | text)


class RunFailed(BeamtreeError):
    """`ask` got no answer. `result` has the run's id, its usage, and what there was of an answer."""

    def __init__(self, result: Result) -> None:
        assert result.error is not None
        super().__init__(result.error.kind, result.error.message)
        self.result = result

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        return type(self), (self.result,)
