"""The program of a run's coordinator: from wherever the run stands to its result."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from functools import partial
from typing import cast

from actors.lowlevel import log
from runtime import coordination
from runtime._result import as_result
from runtime._values import Failure, FinalStatus
from runtime.agents import Assignment, warnings_of
from runtime.coordination import CoordinatorContext, TeamOutcome, failed
from runtime.durable import Children, Coordinator
from runtime.errors import BeamtreeError
from runtime.journal import Write, session_taken
from runtime.sessions._queue import place_in
from runtime.sessions._run import ROOT, TaskRun
from runtime.sessions._time_limits import charge_time, holding_time, time_allowed
from runtime.sessions._turn import remember_turn

_GRACE = 5.0  # for an agent that answered in time, in a process that died before the run's end


class _QueueAwareContext(CoordinatorContext):
    def describe(self) -> Mapping[str, object]:
        """Its row in `dump`. A queued run has no agent, so its coordinator stands for it, in memory or parked."""
        facts = super().describe()
        if facts["status"] != "in_queue" or not (place := place_in(self.run.store.values, self.run.id)):
            return facts
        return {**facts, "type": RunCoordinator.__name__, "run": self.run.id, "behind": place.waits_for}


class RunCoordinator(Coordinator):
    """The actor that takes a run to its result. After a crash it replays from the top, and finds the agents again."""

    context_class = _QueueAwareContext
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
        outcome = _final(context, run, outcome)
        finish = run.finish(as_result(outcome, run.id, run.session, run.usage))
        took = 0.0 if never_began else max(context.now() - run.began_at, 0.0)
        writes += charge_time(context, run, took)
        writes += run.store.mark_use() if run.in_named_session else ()
        run.conclude(outcome.status, finish, *remember_turn(run, root), *writes)
        return None

    def describe(self) -> Mapping[str, object]:
        facts = super().describe()
        if facts["waits_for"]:
            waiting_on = str(facts["waiting_on"]).removeprefix("sub")
            facts = {**facts, "status": "coordinating", "waiting_on": waiting_on}
        return {**facts, "coordinates": self._run.id}


async def _within_deadline(context: CoordinatorContext, run: TaskRun) -> TeamOutcome:
    seconds, limit = await time_allowed(context, run)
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
        return await coordination.coordinate(context, team, request.task, run.output)
    if request.plan:
        return await coordination.run_plan(context, request.task, request.lead, run.output)
    return await context.ask_alone(Assignment(id=ROOT, role=request.lead, task=request.task, output=run.output))


def _final(context: CoordinatorContext, run: TaskRun, outcome: TeamOutcome) -> TeamOutcome:
    """The outcome as the run's result gives it: with any halt in the place of its status, and with all warnings."""
    status, error = run.halted or (outcome.status, outcome.error)
    output = outcome.output if status == "completed" else _partial(run, outcome)
    warnings = tuple(dict.fromkeys(_warnings(context, run, outcome)))
    return outcome.model_copy(update={"status": status, "error": error, "output": output, "warnings": warnings})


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
    """What there is of an answer: the outcome's own text or, if it ended too soon for that, the agents' work."""
    if outcome.output or outcome.members or outcome.status == "suppressed":
        return outcome.output
    return "\n\n".join(filter(None, (x.finished_work() for x in run.processes.values() if x.parent is None))) or None
