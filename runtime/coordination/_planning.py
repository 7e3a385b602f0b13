"""Planning mode: a model writes a plan, its steps run as their inputs become ready, and their results are reported.

Like `coordinate`, this runs again from the top after a crash, and finds each agent again by its id. What is left of
`agents_per_run` after a plan's own steps is shared evenly among those that delegate, so that no plan's size depends
on which branch was faster. The settings may be edited before a replay, so who plans is read back, not decided again.
"""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Any

from runtime.agents import Assignment, OutputFormat, delegates_of, folded
from runtime.coordination._context import CoordinatorContext
from runtime.coordination._gather import gather_one
from runtime.coordination._outcome import (
    MemberResult,
    TeamOutcome,
    absences,
    answered,
    as_member,
    as_team,
    empty_answers,
    failed,
    finished_work,
    joined,
    why_absent,
    with_notes_shown,
)
from runtime.coordination._plan import PlanStep, plan_prompt, plan_schema, read_plan
from runtime.events import Event
from runtime.model import Failure

MAX_STEPS = 12
_FEWEST_TO_PLAN = 3  # agents: two steps, and the one that reports on them


async def run_plan(
    context: CoordinatorContext, task: str, role: str, output: OutputFormat | None = None
) -> TeamOutcome:
    """Have `role` plan `task`, and carry the plan out. It is one turn of the session."""
    planner = Assignment(id="plan", role=role, task=task, may_delegate=False, output=output)
    outcome = await _Planning(context, planner, context.run.limits.agents_per_run, ancestors=()).run()
    if outcome.status != "suppressed":
        await context.end_turn("plan")
    return with_notes_shown(outcome, is_json=output is not None)


def planned_roles(context: CoordinatorContext) -> set[str]:
    """The roles of the steps of every plan that the run has made."""
    return {step["role"] for id in context.run.processes for step in _listed_steps(context, id)}


def _listed_steps(context: CoordinatorContext, planner: str) -> list[dict[str, Any]]:
    return plan["steps"] if (plan := context.recorded(planner, dict[str, Any])) else []


class _Planning:
    """The planning of one task, with `allowance` agents to start. `ancestors` are the roles and tasks above it."""

    def __init__(
        self, context: CoordinatorContext, planner: Assignment, allowance: int, ancestors: tuple[tuple[str, str], ...]
    ) -> None:
        self._context = context
        self._planner = planner
        self._allowance = allowance - planner.delegated  # its report counts as an agent wherever it does itself
        self._lineage = (*ancestors, (planner.role, folded(planner.task)))
        self._warnings: dict[str, list[str]] = {}  # of nested plans, by step
        self._results: dict[str, asyncio.Future[MemberResult]] = {}

    async def run(self) -> TeamOutcome:
        context, planner = self._context, self._planner
        if not _listed_steps(context, planner.id) and (without_plan := await self._write_plan()):
            return without_plan
        members = await self._carry_out(_listed_steps(context, planner.id))
        outcome = await self._report(members)
        if context.run.halted:
            outcome = outcome.model_copy(update={"output": finished_work(members) or None})
        nested = (f"in {each.name}, {warning}" for each in members for warning in self._warnings.get(each.name, ()))
        return outcome.with_warnings(*empty_answers(members), *nested).model_copy(update={"members": tuple(members)})

    async def _write_plan(self) -> TeamOutcome | None:
        """Record a plan, or else return how the task ended without one."""
        context, planner = self._context, self._planner
        # A run that waited for the role may have been cancelled.
        own, above = context.run.roles.get(planner.role), context.run.processes.get(planner.parent or "")
        level = min((each.level for each in (own, above) if each), default=0)
        roles = {name: role.description for name, role in delegates_of(planner.role, level, context.run.roles).items()}
        if begun := context.run.processes.get(planner.id):
            plans = bool(begun.assignment.prompt)
        else:
            plans = bool(roles) and self._allowance > 0 and planner.depth < context.run.limits.depth
        if not plans:
            return as_team(await self._ask(planner.role, planner))
        most = max(1, min(MAX_STEPS, self._allowance))
        read = partial(read_plan, roles=roles, most=most)
        output = OutputFormat(plan_schema(roles, most), partial(read, strictly=True))
        planned = await context.ask(planner.model_copy(update={"prompt": plan_prompt(roles, most), "output": output}))
        if planned.output is None:
            return as_team(planned)
        try:
            steps = read(planned.output)
        except ValueError as error:
            return failed("bad_plan", f"the plan no longer fits the roles and limits: {error}")
        delegating = self._delegating(steps)
        listed = [{**step.model_dump(mode="json"), "delegates": step in delegating} for step in steps]
        plan = {"planner": planner.id, "depth": planner.depth, "steps": listed}
        await context.record(planner.id, plan)
        context.run.environment.bus.publish_nowait(
            Event("plan", context.run.session, context.run.id, data=plan, at=context.now())
        )
        return None

    def _delegating(self, steps: Sequence[PlanStep]) -> list[PlanStep]:
        """The steps that will plan again. The others do their task themselves."""
        if self._planner.depth + 1 >= self._context.run.limits.depth:
            return []
        roles, left = self._context.run.roles, self._allowance - len(steps)
        new = (step for step in steps if (step.role, folded(step.task)) not in self._lineage)
        able = [step for step in new if roles[step.role].can_delegate]
        return able[: max(left, 0) // _FEWEST_TO_PLAN]

    async def _carry_out(self, listed: Sequence[dict[str, Any]]) -> list[MemberResult]:
        left, delegating = self._allowance - len(listed), sum(each["delegates"] for each in listed)
        steps = [PlanStep.model_validate(each) for each in listed]
        self._results = {step.id: asyncio.Future() for step in steps}

        async def take(place: int, step: PlanStep) -> MemberResult:
            result = await self._step(place, step, left // delegating if listed[place - 1]["delegates"] else None)
            self._results[step.id].set_result(result)
            return result

        return await self._context.gather(*(take(place, step) for place, step in enumerate(steps, 1)))

    async def _step(self, place: int, step: PlanStep, share: int | None) -> MemberResult:
        inputs = [await self._context.wait_for(self._results[need]) for need in dict.fromkeys(step.needs)]
        name, planner = f"step {step.id} ({step.role})", self._planner
        needed = f"The results of the steps that yours needs:\n\n{joined(inputs)}" if inputs else ""
        assignment = Assignment(
            id=f"{planner.id}.{place}",
            role=step.role,
            task=step.task,
            context="\n\n".join(filter(None, [planner.context, needed])),
            parent=planner.id,
            depth=planner.depth + 1,
            delegated=True,
            may_delegate=False,
        )
        if lacking := [each for each in inputs if each.status != "completed"]:
            why = Failure(kind="input_missing", message=f"it needs {lacking[0].name}, which gave no answer")
            [stopped] = await self._context.stop([assignment], "cancelled")
            return as_member(name, stopped).model_copy(update={"error": why})
        if share is None:
            return await self._ask(name, assignment)
        outcome = with_notes_shown(await _Planning(self._context, assignment, share, self._lineage).run())
        self._warnings[name] = list(outcome.warnings)
        own = as_member(name, await self._context.ask(assignment))  # the agent that planned, which has ended
        output, partial = (outcome.output, None) if outcome.status == "completed" else (None, outcome.output)
        return own.model_copy(
            update={"status": outcome.status, "output": output, "partial": partial, "error": outcome.error}
        )

    async def _ask(self, name: str, assignment: Assignment) -> MemberResult:
        return await gather_one(self._context, name, assignment, until=None)

    async def _report(self, members: Sequence[MemberResult]) -> TeamOutcome:
        results, planner = joined(members), self._planner
        if missing := absences(members):
            cause = next(f"{each.name}: {each.error.message}" for each in members if each.error)
            why = f"the plan was not carried out in full; {cause}"
            return failed("incomplete", why, finished_work(members) or None).with_notes(*missing)
        if len(members) == 1 and not planner.output:
            return answered(members[0].output or "")
        changes = {
            "id": f"{planner.id}.report",
            "prompt": "The steps of your plan are done. Answer the task from their results.",
            "context": "\n\n".join(filter(None, [planner.context, results])),
        }
        report = await self._ask(planner.role, planner.model_copy(update=changes))
        if report.output:
            return answered(report.output)
        if planner.output:
            why = report.error.message if report.error else why_absent(report)
            return failed("invalid_output", f"the steps' results were not put into their format: {why}", results)
        return answered(
            results, f"these are the steps' own results: {planner.role} gave no report ({why_absent(report)})"
        )
