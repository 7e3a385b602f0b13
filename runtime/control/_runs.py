"""Lists of runs, from a running runtime's journal or offline."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import fields
from typing import cast

from runtime.control._slices import in_slices
from runtime.control.answers import RunList, RunSummary, Waiting
from runtime.control.operations import Runs
from runtime.sessions import TEAM, Filters, Match, ReadStanding, Result, Searchable, find_runs, request_of, target_of


async def search_for(
    wanted: Runs, journal: Searchable, now: float, standing: ReadStanding
) -> tuple[list[Match], str | None]:
    filters = Filters(**{each.name: getattr(wanted, each.name) for each in fields(Filters)})
    return await find_runs(journal, filters, wanted.limit, wanted.cursor, now, standing)


async def list_runs(wanted: Runs, matches: Iterable[Match], cursor: str | None) -> RunList:
    runs = [_summary(match, wanted.prompts) async for match in in_slices(matches)]
    return {"runs": runs} if cursor is None else {"runs": runs, "next": cursor}


def waiting_in(result: Result, *, prompts: bool, arguments: bool) -> list[Waiting]:
    """What it needs from a person, with or without its questions' prompts and its calls' arguments."""
    entries = [cast("Waiting", each.model_dump(mode="json")) for each in result.waiting_for]
    for each in entries:
        if each["kind"] == "question" and not prompts:
            each["prompt"], each["message"] = None, "a question"
        elif each["kind"] != "question" and not arguments:
            each["call"], each["instead"] = _by_name(each["call"]), _by_name(each["instead"])
            each["message"] = f"at {each['call']}"
    return entries


def _by_name(call: str | None) -> str | None:
    return call and f"{call.partition('(')[0]}(…)"


def _summary(match: Match, prompts: bool) -> RunSummary:
    record, standing, origin = match
    request = request_of(record)
    result = standing.model_dump(mode="json", include={"error", "usage"})
    target = target_of(request)
    role = None if target.startswith(TEAM) else target
    summary: RunSummary = {
        "id": record.id,
        "session": record.session,
        "status": standing.status,
        "role": role,
        "team": None if role else target.removeprefix(TEAM) or "(defined in code)",
        "account": request.get("account"),
        "accepted_at": record.accepted_at,
        "finished_at": record.finished_at,
        "error": result.get("error"),
        "usage": result.get("usage"),
        "waiting_for": waiting_in(standing, prompts=prompts, arguments=prompts),
        "origin": {"run": origin.run, "kind": origin.kind, "step": origin.step} if origin else None,
    }
    if prompts:
        summary["task"] = request["task"]
    return summary
