"""The program of a run's coordinator: from wherever the run stands to its result."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from functools import partial
from typing import cast

from actors.lowlevel import log
from runtime._result import Result
from runtime._values import Failure, FinalStatus
from runtime.agents import AgentProcess, Assignment, Turn, summary_briefing, warnings_of
from runtime.calls import SPENT
from runtime.coordination import CoordinatorContext, TeamOutcome, coordinate, failed, run_plan
from runtime.durable import Children, Coordinator
from runtime.errors import BeamtreeError
from runtime.journal import Add, Put, Share, Write, day_prefix, session_taken, spending_prefix
from runtime.model import Message
from runtime.sessions._daily_time import give_back, holding_time
from runtime.sessions._later_messages import answers_to, finished_calls, steers_read_by
from runtime.sessions._queue import place_in
from runtime.sessions._run import ROOT, TaskRun

_GRACE = 5.0  # for an agent that answered in time, in a process that died before the run's end


class _Context(CoordinatorContext):
    def describe(self) -> Mapping[str, object]:
        """A queued run has no agent, so its coordinator stands for it, in memory or parked."""
        facts = super().describe()
        if facts["status"] != "in_queue" or not (place := place_in(self.run.store.values, self.run.id)):
            return facts
        return {**facts, "type": RunCoordinator.__name__, "run": self.run.id, "behind": place.waits_for}


class RunCoordinator(Coordinator):
    """After a crash it replays its run from the top, and finds the agents again."""

    context_class = _Context
    _run: TaskRun

    async def main(self, context: CoordinatorContext) -> None:
        run = self._run
        if not run.may_use_session():
            return run.conclude(
                "failed", run.failure(Failure(kind="session_taken", message=session_taken(run.session)))
            )
        if run.request.on_busy:
            from runtime.sessions._on_busy import wait_for_turn  # most runs have no use for it

            if answer := await wait_for_turn(context, run):
                return run.conclude(cast("FinalStatus", answer.status), run.finish(answer))
        never_began = run.halted and run.is_queued
        outcome = failed("cancelled", "") if never_began else await _within_deadline(context, run)
        run.stop_all("cancelled", Failure(kind="cancelled", message="its run ended first"))
        with Children(context, list(run.open)) as leaving:
            await leaving.join()
        context.check_alive()
        writes: list[Write] = []
        root = run.processes.get(ROOT) if run.request.role and not run.request.plan else None
        if root and (outcome.status != "suppressed" or root.history.replies):
            writes += run.store.end_turn(run.root)
        status, error = run.halted or (outcome.status, outcome.error)
        whole = status == "completed"
        finish = run.finish(
            Result(
                id=run.id,
                session=run.session,
                status=status,
                output=(outcome.output or "") if whole else None,
                partial=None if whole else _partial(run, outcome),
                error=error,
                usage=run.usage,
                members=outcome.members,
                warnings=tuple(dict.fromkeys(_warnings(context, run, outcome))),
            )
        )
        took = 0.0 if never_began else max(context.now() - run.began_at, 0.0)
        writes += (Add(session, counter, took) for _, _, session, counter in _time_counters(run))
        if (account := run.settings.account) is not None:
            writes.append(Add("", f"{spending_prefix(context.now(), account)}seconds", took))
        writes += give_back(context)
        writes += run.store.mark_use() if run.in_named_session else ()
        run.conclude(status, finish, *_remember_turn(run, root), *writes)
        return None

    def describe(self) -> Mapping[str, object]:
        facts = super().describe()
        if facts["waits_for"]:
            waiting_on = str(facts["waiting_on"]).removeprefix("sub")
            facts = {**facts, "status": "coordinating", "waiting_on": waiting_on}
        return {**facts, "coordinates": self._run.id}


async def _within_deadline(context: CoordinatorContext, run: TaskRun) -> TeamOutcome:
    seconds, limit = await _time_allowed(context, run)
    moment = run.began_at + seconds if limit else None
    time_out = partial(
        run.halt, "timed_out", f"the run passed its time limit of {max(seconds, 0):.4g} s; raise {limit}"
    )
    has_answered = bool((root := run.processes.get(ROOT)) and root.history.answer)
    if moment is not None and moment <= context.now():
        moment = context.now() + _GRACE
        if not has_answered:
            time_out()
    try:
        with context.deadline(moment, time_out):
            async with holding_time(context, run, _GRACE * has_answered):
                await run.put_files(context)
                await run.wait_for_config(context)
                return await _work(context, run)
    except BeamtreeError as error:
        return failed(error.kind, error.message)
    except Exception as error:  # it would only happen again
        context.check_alive()
        log(logging.ERROR, "run.crashed", run=run.id, exc_info=error)
        return failed("crashed", f"the run crashed: {error!r}")


async def _work(context: CoordinatorContext, run: TaskRun) -> TeamOutcome:
    request = run.request
    if not (run.output and run.output.schema == request.output_schema):
        run.output = request.output_format(run.settings.search_path)
    if request.lead is None:
        team = run.team(context)
        if request.team_name:
            await context.record("team", team.model_dump(mode="json", exclude_defaults=True))
        return await coordinate(context, team, request.task, run.output)
    if request.plan:
        return await run_plan(context, request.task, request.lead, run.output)
    await context.ask(Assignment(id=ROOT, role=request.lead, task=request.task, output=run.output))
    outcome = run.processes[ROOT].visible_outcome()
    return TeamOutcome(status=outcome.status, output=outcome.output or outcome.partial, error=outcome.error)


def _warnings(context: CoordinatorContext, run: TaskRun, outcome: TeamOutcome) -> Iterator[str]:
    yield from outcome.warnings
    yield from context.warnings_of_tools()
    yield from run.file_warnings()
    yield from warnings_of(run.processes.values())
    if run.halted or outcome.status != "completed":  # else the model was told, and has answered with that in mind
        for name in run.environment.toolbox.still_running(run.id):
            cause = f"tool {name} was still at work when the run ended, since a thread cannot be stopped"
            yield f"{cause}; it may yet take effect, and `dump` lists it until it returns"
    if (asked := run.request.depth) is not None and asked > run.limits.depth:
        yield f"a depth of {asked} was asked for, and the run kept to {run.limits.depth}; raise limits.depth"
    for name, most in (run.request.limits or {}).items():
        if not name.endswith("_per_day") and most > (kept := getattr(run.limits, name)):
            yield f"{name} of {most:,} was asked for, and the run kept to {kept:,}; raise the runtime's limits.{name}"


def _partial(run: TaskRun, outcome: TeamOutcome) -> str | None:
    """The program's own account, unless it ended before it could give one."""
    if outcome.output or outcome.members or outcome.status == "suppressed":
        return outcome.output
    return "\n\n".join(filter(None, (x.finished_work() for x in run.processes.values() if x.parent is None))) or None


def _remember_turn(run: TaskRun, root: AgentProcess | None) -> list[Write]:
    """A run that failed is remembered only if it called tools, since what they did stays done, or was interrupted.

    The steers that it read are then part of its turn, and share its result. Any others take turns of their own.
    """
    result = run.result
    assert result is not None
    if result.output is None and not (run.call_ids or run.interrupted_by):
        return []
    # One agent's summary of the earlier turns saves every later run from making its own.
    leaders = [agent.history for agent in run.processes.values() if agent.parent is None]
    summary = next(filter(None, (each.summary for each in leaders)), None)
    saw = leaders[0].started.after_turn if leaders else run.store.conversation.last
    tools = " Tools were called, and what they did stays done." if run.call_ids else ""
    ended = "was interrupted by a later message" if run.interrupted_by else f"ended, {result.status}"
    no_text = f"[This turn {ended}, with no answer.{tools}]"
    opening = (*summary_briefing(summary), Message(role="user", text=run.request.task, attachments=run.attachments))
    said, full = Message(role="assistant", text=result.output or no_text), tuple[Message, ...]()
    steers = steers_read_by(run, result)
    if root and (len(root.history.messages) > 1 or root.history.call_ids or root.history.read):
        work = root.history.closed_messages(root.begun)
        if root.history.answer and root.history.answer.message.text:
            work = work[:-1]  # `said` takes its place: an answer that was suppressed or cut off is not remembered
        full = (*opening, *work, _with_calls(said, run, but=root))
    if steers:
        opening = (*opening, *(Message(role="user", text=x.text, attachments=x.attachments) for x in steers))
    turn = Turn(
        run=run.id,
        role=run.request.role if full else None,
        brief=(*opening, _with_calls(said, run)),
        full=full,
        sums_up=saw if summary else 0,
        arrived=run.request.arrived,
        shows_handle=any(each.saw_handle for each in leaders),
        omitted=frozenset().union(*(each.omitted for each in leaders)),
        known_files=root and root.known_files(),
    )
    held = run.store.conversation.blob_names()
    changes = run.store.conversation.supersede({run.origin.run, run.origin.retried}, turn) if run.origin else {}
    changes |= run.store.conversation.add(turn, most=run.limits.turns_per_session, saw=saw)
    needed = run.store.conversation.blob_names()
    shares = [Share(run.session, name, run.id if name in needed else None) for name in sorted(held ^ needed)]
    answers = answers_to(steers, run, result)
    return [*(Put(run.session, name, value) for name, value in changes.items()), *shares, *answers]


def _with_calls(said: Message, run: TaskRun, but: AgentProcess | None = None) -> Message:
    """An interrupted turn has no answer to stand for its tool calls, so those that are not shown are told."""
    if run.interrupted_by and (calls := finished_calls(run, but)):
        return Message(role="assistant", text=f"{said.text}\n\n{calls}")
    return said


async def _time_allowed(context: CoordinatorContext, run: TaskRun) -> tuple[float, str]:
    """Seconds from the start of its turn, and the limit that says so; no name if there is none."""

    async def spent(session: str, counter: str) -> float:
        return float(await run.environment.journal.value(session, counter) or 0)

    allowed = {"its timeout": run.request.timeout, "limits.time_per_run": run.limits.time_per_run}
    for name, most, session, counter in _time_counters(run):
        allowed[name] = most - await context.step(f"spent_before/{name}", float, partial(spent, session, counter))
    return min(((seconds, name) for name, seconds in allowed.items() if seconds is not None), default=(0.0, ""))


def _time_counters(run: TaskRun) -> list[tuple[str, float, str, str]]:
    limits, counters = run.limits, []
    if limits.time_per_session is not None:
        counters.append(("limits.time_per_session", limits.time_per_session, run.session, f"{SPENT}seconds"))
    if limits.time_per_day is not None:
        today = day_prefix(run.environment.clock.now())
        counters.append(("limits.time_per_day", limits.time_per_day, "", f"{today}seconds"))
    return counters
