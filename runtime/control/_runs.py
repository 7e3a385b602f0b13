"""Lists of runs, from a live journal or a dead one."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable
from typing import Any

from runtime.control._pace import SLICE, give_way
from runtime.control.answers import RunList, RunSummary
from runtime.control.operations import Operation, Runs
from runtime.errors import UsageError
from runtime.journal import RunRecord

MAX_LIMIT = 10_000


def check_amounts(operation: Operation[Any]) -> None:
    for name, value in vars(operation).items():
        if isinstance(value, int | float) and not value >= 0:
            raise UsageError("bad_request", f"{name} must be 0 or more, not {value}")
    if getattr(operation, "limit", 0) > MAX_LIMIT:
        raise UsageError("bad_request", f"limit must be at most {MAX_LIMIT}; narrow the list with a filter")


async def list_runs(wanted: Runs, read: Callable[..., Awaitable[list[RunRecord]]]) -> RunList:
    records = await read(session=wanted.session, unfinished=wanted.unfinished, limit=wanted.limit)
    runs = []
    for count, record in enumerate(records, start=1):
        runs.append(_summary(record, wanted.prompts))
        if count % SLICE == 0:
            await give_way()
    return {"runs": runs}


def _summary(record: RunRecord, prompts: bool) -> RunSummary:
    request, result = json.loads(record.request), json.loads(record.result or "{}")
    role = request.get("role") or ("planner" if request.get("plan") else None)
    team = request.get("team", "default")
    summary: RunSummary = {
        "id": record.id,
        "session": record.session,
        "status": record.status,
        "role": role,
        "team": None if role else team if isinstance(team, str) else "(defined in code)",
        "accepted_at": record.accepted_at,
        "finished_at": record.finished_at,
        "error": result.get("error"),
        "usage": result.get("usage"),
    }
    if prompts:
        summary["task"] = request["task"]
    return summary
