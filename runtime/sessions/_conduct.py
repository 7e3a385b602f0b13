"""Sees one run through, from wherever it stands to its result."""

from __future__ import annotations

import asyncio
import logging
import time

from actors.lowlevel import log
from runtime.agents import SPENT, AgentTask, Assignment, Crew, Roster, Turn, find_role, summary_briefing, today
from runtime.coordination import TeamOutcome, as_begun, coordinate, planned_roles, run_plan
from runtime.errors import BeamtreeError, UsageError
from runtime.journal import Add, Finish, Put, Write
from runtime.model import Failure, Message
from runtime.sessions._board import Board, LiveRun
from runtime.sessions._on_show import mark
from runtime.sessions._request import RunRequest
from runtime.sessions._result import Result

ROOT = "0"
_TEAM = "team"
_GRACE = 5.0  # for a team to list its members after a halt, should a user's own policy hang


async def see_through(run: LiveRun, roster: Roster, board: Board) -> None:
    crew = await run.crew_on(roster)
    outcome = await _within_deadline(run, crew, board)
    await crew.dismiss()
    writes: list[Write] = []
    root = crew.tasks.get(ROOT) if run.request.role and not run.request.plan else None
    if root and (outcome.status != "suppressed" or root.history.replies):
        writes += crew.store.end_turn(run.id)
    result = _result(run, crew, outcome)
    writes += _remember_turn(run, crew, result, root)
    writes += _charge_time(run, crew)
    if run.request.session:
        writes += mark(crew.store)
    board.conclude(run, result, crew.store.commit(Finish(run.id, result.status, result.model_dump_json()), *writes))


async def _within_deadline(run: LiveRun, crew: Crew, board: Board) -> TeamOutcome:
    loop = asyncio.get_running_loop()
    seconds, limit = await _time_allowed(run, crew)
    timer = None
    if limit:
        why = f"the run passed its time limit of {max(seconds, 0):.4g} s; raise {limit}"
        if (left := run.accepted_at + seconds - time.time()) > 0:
            timer = loop.call_later(left, crew.halt, "timed_out", why)
        elif (root := crew.tasks.get(ROOT)) and root.history.answer:  # answered, but the process died before the end
            timer = loop.call_later(_GRACE, crew.halt, "timed_out", why)
        else:
            crew.halt("timed_out", why)
    try:
        async with asyncio.timeout(_GRACE if crew.halted else None) as grace:
            crew.on_halt = lambda: grace.reschedule(loop.time() + _GRACE)
            await _wait_for_config(run, crew, board)
            return await _work(run, crew)
    except BeamtreeError as error:
        return TeamOutcome(status="failed", error=Failure(kind=error.kind, message=error.message))
    except (Exception, asyncio.CancelledError) as error:
        # A fault in one run, as in its team's own policy, must not end the session's others.
        if (this_task := asyncio.current_task()) and this_task.cancelling():
            raise
        if not grace.expired():
            log(logging.ERROR, "run.crashed", run=run.id, exc_info=error)
        return TeamOutcome(status="failed", error=Failure(kind="crashed", message=f"the run crashed: {error!r}"))
    finally:
        crew.on_halt = None
        if timer:
            timer.cancel()


async def _wait_for_config(run: LiveRun, crew: Crew, board: Board) -> None:
    """A start with a role or a key missing must not cost the runs that were accepted before it."""
    while not (run.checked or crew.halted):
        run.catalog = crew.catalog = board.catalog_for(run.request)
        run.teams = board.teams
        try:
            board.check(_as_begun(run, crew))
            _check_work_in_hand(run, crew)
        except UsageError as error:
            if run.lacks != error.message:
                log(logging.WARNING, "run.waiting_for_config", run=run.id, cause=error.message)
            run.lacks = error.message
            await board.slots[run.session].changed.wait()
        else:
            run.checked, run.lacks = True, None


def _check_work_in_hand(run: LiveRun, crew: Crew) -> None:
    """The request names only the first agents. Subagents and a plan's steps need their roles and keys too."""
    for name in planned_roles(crew) if run.request.plan else ():
        role = find_role(crew.roles, name)
        if role.model and not role.body:
            crew.services.providers.check(role.model)
    for task in crew.tasks.values():
        if not (task.history.outcome or find_role(crew.roles, task.key.role).body):
            crew.services.providers.check(task.models)


def _as_begun(run: LiveRun, crew: Crew) -> RunRequest:
    """The request, with a named team as it was then: seats and rounds cannot be replayed against another."""
    if (stored := crew.note(_TEAM)) is None:
        return run.request
    return run.request.model_copy(update={"team": as_begun(stored, run.teams.get(run.request.team_name or ""))})


async def _work(run: LiveRun, crew: Crew) -> TeamOutcome:
    request = run.request
    if request.lead is None:
        request = _as_begun(run, crew)
        team = request.find_team(run.teams)
        if request.team_name:
            crew.record(_TEAM, team.model_dump_json(exclude_defaults=True))
        return await coordinate(team, request.task, crew)
    if request.plan:
        return await run_plan(request.task, crew, request.lead)
    outcome = await crew.ask(Assignment(id=ROOT, role=request.lead, task=request.task, output=run.output))
    outcome = crew.tasks[ROOT].heeded_outcome() or outcome
    warnings = (outcome.warning,) if outcome.warning else ()
    return TeamOutcome(
        status=outcome.status, output=outcome.output or outcome.partial, error=outcome.error, warnings=warnings
    )


def _result(run: LiveRun, crew: Crew, outcome: TeamOutcome) -> Result:
    status = crew.halted or outcome.status
    whole = status == "completed"
    return Result(
        id=run.id,
        session=run.session,
        status=status,
        output=(outcome.output or "") if whole else None,
        partial=None if whole else outcome.output,
        error=crew.halt_cause or outcome.error,
        usage=crew.usage,
        members=outcome.members,
        warnings=outcome.warnings,
    )


def _remember_turn(run: LiveRun, crew: Crew, result: Result, root: AgentTask | None) -> list[Put]:
    """A run that failed is remembered only if it called tools, since what they did stays done."""
    history = root.history if root else None
    if result.output is None and not crew.call_ids:
        return []
    # One agent's summary of the earlier turns saves every later run from making its own.
    compacted = next((task.history for task in crew.children.get(None, ()) if task.history.summary), None)
    opening = (*summary_briefing(compacted.summary if compacted else None), Message(role="user", text=run.request.task))
    said = Message(role="assistant", text=result.output or _no_text(result, crew))
    turn = Turn(brief=(*opening, said), sums_up=compacted.started.after_turn if compacted else 0)
    if history and (len(history.messages) > 1 or history.call_ids):
        work = history.closed_messages()
        if history.answer and history.answer.message.text:
            work = work[:-1]  # `said` takes its place: an answer that was suppressed or cut off is not remembered
        turn = turn.model_copy(update={"role": run.request.role, "full": (*opening, *work, said)})
    changes = crew.store.conversation.add(turn, most=crew.limits.turns_per_session)
    return [Put(run.session, name, value) for name, value in changes.items()]


def _no_text(result: Result, crew: Crew) -> str:
    tools = " Tools were called, and what they did stays done." if crew.call_ids else ""
    return f"[This turn ended, {result.status}, with no answer.{tools}]"


async def _time_allowed(run: LiveRun, crew: Crew) -> tuple[float, str]:
    """Seconds from its acceptance, and the limit that says so; no name if there is none."""
    limits, journal = crew.limits, crew.services.journal
    allowed = {"its timeout": run.request.timeout, "limits.time_per_run": limits.time_per_run}
    for name, most, session, counter in _time_counters(crew):
        allowed[name] = most - float(await journal.value(session, counter) or 0)
    return min(((seconds, name) for name, seconds in allowed.items() if seconds is not None), default=(0.0, ""))


def _charge_time(run: LiveRun, crew: Crew) -> list[Add]:
    return [Add(session, counter, time.time() - run.accepted_at) for _, _, session, counter in _time_counters(crew)]


def _time_counters(crew: Crew) -> list[tuple[str, float, str, str]]:
    limits, counters = crew.limits, []
    if limits.time_per_session is not None:
        counters.append(("limits.time_per_session", limits.time_per_session, crew.session, f"{SPENT}seconds"))
    if limits.time_per_day is not None:
        counters.append(("limits.time_per_day", limits.time_per_day, "", f"{today()}seconds"))
    return counters
