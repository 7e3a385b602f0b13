"""`schedules`: list them, with or without a daemon, or fire one now."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import cast

from runtime.control import answers
from runtime.control import operations as ops

from ._exit import ignoring
from ._layout import count, duration, facts, failure, status
from ._paths import Paths
from ._terminal import note, one_line, out, out_json, styled

_WHY_SKIPPED = {
    "missed": "it could not start on time",
    "overlap": "an earlier run was unfinished",
    "queue_full": "too many firings were queued",
}


async def schedules(paths: Paths, fire: str | None, json: bool) -> None:
    if fire is not None:
        async with paths.daemon() as daemon:
            fired = await daemon.perform(ops.Fire(fire))
        return out_json(fired) if json else out(one_line(fired["message"]))
    answer = await _list(paths)
    if json:
        return out_json(answer)
    if not answer["schedules"]:
        return note("there are no schedules; add a [schedules.NAME] to the config")
    if not answer["firing"]:
        note("no daemon is running, so none of these fires; start one with `beamtree serve`")
    return out(*(line for schedule in answer["schedules"] for line in _lines(schedule)))


async def _list(paths: Paths) -> answers.ScheduleList:
    with ignoring("no_daemon", "daemon_gone"):
        async with paths.daemon() as daemon:
            return await daemon.perform(ops.Schedules())
    from runtime.journal import read_journal
    from runtime.schedules import read_schedules

    config, journal = paths.load_config(), None
    with ExitStack() as stack:
        with ignoring("no_journal"):
            journal = stack.enter_context(read_journal(config.journal, paths.state_dir))
        return cast("answers.ScheduleList", await read_schedules(config.schedules, journal))


def _lines(schedule: answers.Schedule) -> Iterator[str]:
    who = f"role {schedule['role']}" if schedule["role"] else f"team {schedule['team'] or 'default'}"
    rules = f"overlap {schedule['overlap']}, missed {schedule['missed']}"
    yield facts(styled(one_line(schedule["name"]), bold=True), schedule["when"], one_line(who), styled(rules, dim=True))
    yield f"  next     {schedule['next_local']}, in {duration(max(schedule['next_at'] - time.time(), 0))}"
    if last := schedule["last"]:
        ago = styled(f"{duration(max(time.time() - last['finished_at'], 0))} ago", dim=True)
        yield f"  last     {facts(one_line(last['run']), status(last['status']), ago, failure(last, 200))}"
    elif not schedule["running"]:
        yield "  last     none yet"
    yield from (f"  running  {one_line(id)}" for id in schedule["running"])
    if queued := schedule["queued"]:
        yield f"  queued   {one_line(queued[0])}" + (f" and {count(len(queued) - 1, 'other')}" if queued[1:] else "")
    if skip := schedule["skipped"]:
        ids = " to ".join(dict.fromkeys((skip["first"], skip["last"])))
        yield f"  skipped  {one_line(ids)}: {_WHY_SKIPPED[skip['why']]}"
    if trouble := schedule["trouble"]:
        yield f"  delayed  {styled(one_line(trouble['message']), 'red')}"
