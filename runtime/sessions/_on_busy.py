"""What a run does about the unfinished runs that arrived in its session before it: it waits, steers or interrupts.

The journal says which those are, and only the session's owner acts on that. So the order is the same after a restart,
and whichever runtime accepted the run.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from contextlib import suppress

from runtime._attachment import blob_name
from runtime._result import Result
from runtime.agents import is_code
from runtime.coordination import CoordinatorContext
from runtime.durable import Announced, Letter, Received
from runtime.errors import BeamtreeError
from runtime.events import Event
from runtime.sessions._queue import ANSWER, EXCERPT_CHARS, QUEUE, QueuePlace, place_in, put_place
from runtime.sessions._run import BEGAN, TaskRun

_OWN_FIELDS = {"task", "id", "arrived", "on_busy", "files", "attachments"}  # those in which a steer may differ


async def wait_for_turn(context: CoordinatorContext, run: TaskRun) -> Result | None:
    """Returns once the run may begin, or has been cancelled; or with its result, if another run has answered it."""
    store = run.store
    while not run.has_begun and context.recorded(BEGAN, float) is None:
        run.ahead_changed = False
        ahead = await run.environment.journal.ahead_of(run.id)
        context.check_alive()
        place = place_in(store.values, run.id)
        if answer := store.values.get(ANSWER + run.id):
            return Result.model_validate_json(answer)
        if run.halted and not run.interrupted_by:  # one that is interrupted waits, to be remembered in its place
            run.directory.unflag_approvals(run.session)
            break
        if not ahead:
            if place:
                await context.record(BEGAN, context.now(), put_place(store, run.id, None))
            break
        *_, behind = ahead
        if place is None or place.behind != behind or place.joined not in (None, *ahead):
            place = place or _first_place(run, behind)
            joined = place.joined if place.joined in ahead else None
            # The journal is asked again, since a run that ended before this was written has woken nobody.
            await _move(context, run, place._replace(behind=behind, joined=joined))
        elif not place.settled:
            await _settle(context, run, place, ahead)
        elif not run.ahead_changed:
            run.note_placed()
            what = f"run {place.waits_for}, which {'has its message' if place.joined else 'is ahead of it'}"
            with run.long_wait(), context.waiting("in_queue", what):
                await context.wait_until_woken(BEGAN)
    run.note_placed()
    return None


def _first_place(run: TaskRun, behind: str) -> QueuePlace:
    """A place behind that run. It arrives after that one even if the clock of its own replica is slow."""
    earliest = ahead.arrived + 1e-6 if (ahead := place_in(run.store.values, behind)) else 0.0
    return QueuePlace(behind, max(run.request.arrived, earliest), run.request.task[:EXCERPT_CHARS])


async def _move(context: CoordinatorContext, run: TaskRun, place: QueuePlace, *entries: Announced) -> None:
    context.check_alive()
    await context.commit(put_place(run.store, run.id, place), *entries)


async def _settle(context: CoordinatorContext, run: TaskRun, place: QueuePlace, ahead: dict[str, bool]) -> None:
    for id, parked in ahead.items():
        if not parked:  # another runtime may have accepted it
            run.directory.adopt(id, run.session)
    if QUEUE + (first := next(iter(ahead))) in run.store.values:  # the run before it may have had no owner to tell
        run.directory.wake_queued(first, run.session)
    if run.request.on_busy == "interrupt":
        for id in reversed(ahead):  # the last first, so that none of them begins
            if other := await run.directory.awake(id, run.session):
                await other.interrupt(run.id)
    elif run.request.on_busy == "steer":
        place = place._replace(joined=await _steer(context, run, place, ahead))
    settled = place._replace(settled=True)
    if place.joined:  # its message has flagged any approval
        about = {"run": place.joined}
        await _move(context, run, settled, Announced(type="run_joined", data=about))
        run.environment.bus.publish_nowait(Event("run_joined", run.session, run.id, data=about, at=context.now()))
    else:
        await run.directory.flag_approvals(run.session)
        await _move(context, run, settled)


async def _steer(context: CoordinatorContext, run: TaskRun, place: QueuePlace, ahead: Iterable[str]) -> str | None:
    """Send its task to the run at work, if that can take it. Returns that run's id."""
    if (id := place.joined or await _run_to_steer(run, ahead)) is None:
        return None
    await _move(context, run, place._replace(joined=id))  # first, so that a replay sends it to no other run
    journal, receipt = run.environment.journal, f"steer:{run.id}"
    loaded = [each.with_data(await journal.blob(run.id, blob_name(each))) for each in run.attachments]
    message = Received(text=run.request.task, attachments=run.attachments, run=run.id)
    letter = Letter(message, receipt, waits=False, attachments=loaded)
    try:
        while other := await run.directory.awake(id, run.session):
            if await letter.send(other, other.root, other.readers()[0]):
                return id
    except BeamtreeError as error:
        if error.kind not in ("not_working", "busy"):
            raise
    return id if await journal.delivered(run.session, id, receipt) else None


async def _run_to_steer(run: TaskRun, ahead: Iterable[str]) -> str | None:
    for id in ahead:  # so that steers are read in order of arrival
        while (other := run.directory.runs.get(id)) and not other.is_placed:
            await other.changed.wait()
    unanswered = [id for id in ahead if ANSWER + id not in run.store.values]
    for id in [id for id in reversed(unanswered) if QUEUE + id not in run.store.values] or unanswered[:1]:
        if (other := await run.directory.awake(id, run.session)) and _can_join(run, other):
            return id
    return None


def _can_join(run: TaskRun, other: TaskRun) -> bool:
    """Whether the other run was asked for all that this one was, and will read a message."""
    role = other.roles.get(other.request.role or "")
    if run.halted or run.request.files or (role and is_code(role) and not _is_workflow(other)):
        return False
    own, others = vars(run.request), vars(other.request)
    same_data = json.dumps(own["data"], sort_keys=True) == json.dumps(others["data"], sort_keys=True)  # 1 is not true
    return same_data and all(own[name] == others[name] for name in own.keys() - _OWN_FIELDS)


def _is_workflow(run: TaskRun) -> bool:
    with suppress(BeamtreeError):
        return bool((body := run.body_of(run.request.role or "")) and body.is_durable)
    return False
