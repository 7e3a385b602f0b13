"""What a run came to, and the report of how it got there."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

from runtime._attachment import Attachment
from runtime._result import Result, Status
from runtime._values import Value, failure_of
from runtime.agents import History, Todo, fold_run
from runtime.durable import RunState, unreadable
from runtime.errors import BeamtreeError
from runtime.journal import ACTOR_RUN, Derive, Entry, RunRecord
from runtime.model import Failure, ToolCall, Usage
from runtime.sessions._queue import place_in, places_in, unread_by
from runtime.sessions._request import DEFAULT, PLANNER, TEAM

_NO_QUEUE: Mapping[str, str] = {}


class AgentReport(Value):
    """One agent in a `Report`."""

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
    steps: int = 0
    open_steps: tuple[str, ...] = ()
    changed_calls: tuple[ToolCall, ...] = ()
    """The calls and steps that an operator approved with other arguments."""
    approvals: tuple[str, ...] = ()
    """The ids of its calls among the run's `approvals`."""


class Rerun(Value):
    """A link between a run and its retry or its fork. `run` is the one at the other end, and `step` a fork's cut.

    `guarded` are the tools and steps that need approval, since another run of the lineage has called them.
    """

    kind: Literal["retry", "fork"]
    run: str
    step: str | None = None
    guarded: tuple[str, ...] = ()


class Report(Result):
    """A run's result, with how it got there.

    Attributes:
        agents: In the order in which they started.
        notes: What the coordinator recorded, such as a plan.
        attachments: References to those of its task, and of the messages that it was sent.
    """

    task: str
    accepted_at: float
    finished_at: float | None
    agents: tuple[AgentReport, ...]
    notes: dict[str, Any]
    attachments: tuple[Attachment, ...] = ()
    origin: Rerun | None = None
    """The run that it is a retry or a fork of."""
    reruns: tuple[Rerun, ...] = ()
    """Its own retry and forks."""


def unfinished_result(
    id: str, session: str, histories: Iterable[History], queue: Mapping[str, str] = _NO_QUEUE
) -> Result:
    """The result of a run that has not finished. `queue` has its session's values, or those of the queue."""
    usage, approvals, waiting, mailboxes, warnings = Usage(), [], [], [], list[str]()
    for history in histories:
        usage += history.usage
        approvals += history.calls_to_approve()
        waiting += history.waiting_for()
        warnings += history.warnings
        mailboxes += [] if history.finished else [history.unread]
    status: Status = "waiting" if approvals or waiting else "running"
    needs: dict[str, object] = {"approvals": tuple(approvals), "waiting_for": tuple(waiting)}
    if warnings:
        needs["warnings"] = tuple(dict.fromkeys(warnings))
    if approvals:
        needs["unread"] = unread_by(mailboxes, {} if id.startswith(ACTOR_RUN) else places_in(queue))
    elif place := place_in(queue, id):
        needs |= {"behind": place.waits_for, "joined": place.joined}
    return Result.model_validate({"id": id, "session": session, "status": status, "usage": usage, **needs})


def result_of(record: RunRecord, entries: Sequence[Entry] = (), queue: Mapping[str, str] = _NO_QUEUE) -> Result:
    """A stored run as it stands. A part that cannot be read is the result's `error`, and spoils no list of runs."""
    try:
        if record.result is None:
            return unfinished_result(record.id, record.session, fold_run(entries)[1], queue)
        return Result.model_validate_json(record.result)
    except (BeamtreeError, ValueError) as fault:
        error = fault if isinstance(fault, BeamtreeError) else unreadable(record.id, "the result", fault)
        status: Status = "running" if record.finished_at is None else "failed"
        return Result(id=record.id, session=record.session, status=status, error=failure_of(error))


def request_of(record: RunRecord) -> dict[str, Any]:
    """A stored request as JSON. It is not validated, since the code that it names may have gone."""
    with suppress(ValueError):
        if isinstance(request := json.loads(record.request), dict):
            return {"task": "", **request}
    return {"task": ""}


def target_of(request: Mapping[str, Any]) -> str:
    """`RunRequest.target`, of a stored request that may no longer be valid."""
    lead, team = request.get("role") or (request.get("plan") and PLANNER), request.get("team") or DEFAULT
    return str(lead) if lead else TEAM + (team if isinstance(team, str) else "")


def report_of(
    record: RunRecord, entries: Sequence[Entry], queue: Mapping[str, str] = _NO_QUEUE, derived: Sequence[Derive] = ()
) -> Report:
    try:
        own, histories = fold_run(entries)
        result = result_of(record) if record.result else unfinished_result(record.id, record.session, histories, queue)
    except BeamtreeError as error:
        own, histories, result = RunState(), [], result_of(record, entries)
        result = result.model_copy(update={"warnings": (*result.warnings, error.message)})
    request, sent = request_of(record), (each for history in histories for each in history.attachments)
    return Report(
        **vars(result),
        task=request["task"],
        origin=request.get("origin"),
        reruns=tuple(Rerun.model_validate({"kind": x.kind, "run": x.run, "step": x.step}) for x in derived),
        attachments=(*request.get("attachments", ()), *dict.fromkeys(sent)),
        accepted_at=record.accepted_at,
        finished_at=record.finished_at,
        agents=tuple(_agent_report(record.session, history) for history in histories),
        notes={name: json.loads(value) for name, value in own.notes.items()}
        | ({"steered": [each.text for each in own.messages]} if own.messages else {}),
    )


def _agent_report(session: str, history: History) -> AgentReport:
    assignment, outcome, steps = history.started.assignment, history.outcome, history.steps
    return AgentReport(
        id=assignment.id,
        role=assignment.role,
        key=outcome.key if outcome else history.started.key_in(session),
        parent=assignment.parent,
        depth=assignment.depth,
        task=assignment.task,
        tags=assignment.tags,
        status=outcome.status if outcome else "waiting" if history.questions else "running",
        output=outcome.output if outcome else None,
        error=outcome.error if outcome else None,
        usage=history.usage,
        started_at=history.first_at,
        finished_at=history.last_at if outcome else None,
        progressed_at=history.last_at,
        todos=history.todos,
        open_calls=() if outcome else _open_calls(history),
        changed_calls=tuple(history.changed.approved) if history.changed else (),
        approvals=tuple(call.id for call in history.calls_to_approve()),
        last_crash=history.last_crash or None,
        steps=steps.count if steps is not None else 0,
        open_steps=tuple(each.call for each in steps.open_records() if each.type != "timer")
        if steps and not outcome
        else (),
    )


def _open_calls(history: History) -> tuple[ToolCall, ...]:
    of_a_program = history.exchanges.open_calls() if history.exchanges else ()
    return *(history.as_run(call) for _, call in history.open_calls()), *of_a_program
