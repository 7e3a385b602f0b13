"""What a run came to, and the report of how it got there."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from runtime._values import Value
from runtime.agents import FinalStatus, History, Past, Todo
from runtime.coordination import MemberResult
from runtime.journal import Entry, RunRecord
from runtime.model import Failure, ToolCall, Usage

Status = FinalStatus | Literal["running", "waiting"]


class Result(Value):
    """A run as it stands.

    Attributes:
        status: "waiting" means that the tool calls in `approvals` wait for an operator.
        output: The whole answer, if the run completed.
        partial: What there was of an answer, if it did not.
        members: How each member of a team ended.
        warnings: What a team's output lacks, such as a member that failed.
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

    @property
    def finished(self) -> bool:
        return self.status not in ("running", "waiting")


class AgentReport(Value):
    id: str
    role: str
    key: str
    parent: str | None
    depth: int
    task: str
    tags: dict[str, str]
    status: Status
    output: str | None
    error: Failure | None
    usage: Usage
    started_at: float
    finished_at: float | None
    progressed_at: float
    todos: tuple[Todo, ...]
    open_calls: tuple[ToolCall, ...]
    last_crash: str | None


class Report(Result):
    """`agents` are in the order they started. `notes` are what the coordinator recorded, such as a plan."""

    task: str
    accepted_at: float
    finished_at: float | None
    agents: tuple[AgentReport, ...]
    notes: dict[str, Any]


def standing(id: str, session: str, histories: Iterable[History]) -> Result:
    """The result of a run that has not finished."""
    usage, approvals = Usage(), []
    for history in histories:
        usage += history.usage
        approvals += history.parked_calls()
    status: Status = "waiting" if approvals else "running"
    return Result(id=id, session=session, status=status, usage=usage, approvals=tuple(approvals))


def report_of(record: RunRecord, entries: Sequence[Entry]) -> Report:
    past = Past.replay(entries)
    if record.result is None:
        result = standing(record.id, record.session, (task.history for task in past.tasks))
    else:
        result = Result.model_validate_json(record.result)
    return Report(
        **vars(result),
        task=json.loads(record.request)["task"],
        accepted_at=record.accepted_at,
        finished_at=record.finished_at,
        agents=tuple(_agent_report(record.session, task.history, task.first_at, task.last_at) for task in past.tasks),
        notes={name: json.loads(value) for name, value in past.notes.items()},
    )


def _agent_report(session: str, history: History, first_at: float, last_at: float) -> AgentReport:
    assignment, outcome = history.started.assignment, history.outcome
    return AgentReport(
        id=assignment.id,
        role=assignment.role,
        key=outcome.key if outcome else f"{session}/{assignment.role}/{history.started.index}",
        parent=assignment.parent,
        depth=assignment.depth,
        task=assignment.task,
        tags=assignment.tags,
        status=outcome.status if outcome else "waiting" if history.parked else "running",
        output=outcome.output if outcome else None,
        error=outcome.error if outcome else None,
        usage=history.usage,
        started_at=first_at,
        finished_at=last_at if outcome else None,
        progressed_at=last_at,
        todos=history.todos,
        open_calls=() if outcome else tuple(call for _, call in history.open_calls()),
        last_crash=history.last_crash or None,
    )
