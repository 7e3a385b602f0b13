"""A schedule as `beamtree schedules` shows it."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any

from runtime.errors import BeamtreeError
from runtime.journal import JournalReader, RunRecord
from runtime.replicas import Replica
from runtime.schedules._claims import ScheduleClaim
from runtime.schedules._settings import STATE_PREFIX, Schedule
from runtime.schedules._state import Rules


async def describe_schedule(
    name: str,
    schedule: Schedule,
    stored: str | None,
    find_run: Callable[[str], Awaitable[RunRecord | None]],
    now: float,
    failure: BeamtreeError | None = None,
    others: Collection[ScheduleClaim] = (),
) -> dict[str, Any]:
    rules = Rules(name, schedule)
    state = rules.read(stored, now, others)
    state = rules.observe(state, [await find_run(id) for id in state.running])
    timing = rules.in_force(state)
    next_at = timing.next(max(state.through, now))
    until = "" if timing == rules.timing else ", while another replica has those times"
    return {
        "name": name,
        "when": timing.in_words() + until,
        **schedule.model_dump(include={"cron", "every", "timezone", "role", "team", "overlap", "missed"}),
        "next_at": next_at,
        "next_local": timing.local(next_at).isoformat(" "),
        **state.model_dump(mode="json", include={"last", "running", "queued", "skipped"}),
        "trouble": failure and {"kind": failure.kind, "message": failure.message},
    }


async def read_schedules(schedules: Mapping[str, Schedule], journal: JournalReader | None) -> dict[str, Any]:
    """The list with no runtime, and perhaps no journal yet."""

    async def find_run(id: str) -> RunRecord | None:
        return await journal.run(id) if journal else None

    stored, now = await journal.values("", STATE_PREFIX) if journal else {}, time.time()
    rows = [
        await describe_schedule(name, schedule, stored.get(STATE_PREFIX + name), find_run, now)
        for name, schedule in schedules.items()
    ]
    others = (Replica.model_validate_json(each.facts) for each in (journal.replicas() if journal else ()))
    return {"schedules": rows, "firing": any(each.resumes or each.head for each in others)}
