"""A task on a team, round by round.

This runs again from the top after a crash. Every assignment's id derives from its round and seat, so each
agent is found again, and nobody works twice.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial

from runtime._values import Value
from runtime.agents import Assignment, OutputFormat
from runtime.coordination._context import CoordinatorContext
from runtime.coordination._gather import Gathered, Seat, gather
from runtime.coordination._outcome import (
    MemberResult,
    TeamOutcome,
    absences,
    answered,
    clip,
    disclosed,
    failed,
    joined,
    no_answer,
    why_absent,
)
from runtime.coordination._policies import VOTE_PROMPT, VOTE_SCHEMA, PolicyError, Vote, best_scored, new_tally
from runtime.coordination._resolve_round import ResolveRound
from runtime.coordination._structured import read, record
from runtime.coordination._team import Team, seats, with_functions
from runtime.errors import UsageError
from runtime.model import Failure

MEMBERS_SHARE = 0.8  # of the deadline, when a judge or synthesizer needs the rest
MAX_RECAP = 20_000  # characters; every member is sent it, so unbounded it would grow with the square of the team


class _Choice(Value):
    best: int


async def coordinate(context: CoordinatorContext, team: Team, task: str) -> TeamOutcome:
    """Run `task` on `team`. Members' failures, the deadline and faults in the user's functions are all outcomes."""
    search_path = context.run.settings.search_path
    try:
        team.check(context.run.roles, search_path)  # the config may have changed since the run was accepted
    except UsageError as error:
        return failed(error.kind, error.message)
    started_at = await context.step("started_at", float, context.now)
    return disclosed(await _Rounds(context, with_functions(team, search_path), task, started_at).run())


class _Rounds:
    def __init__(self, context: CoordinatorContext, team: Team, task: str, started_at: float) -> None:
        self._team = team
        self._task = task
        self._context = context
        self._started_at = datetime.fromtimestamp(started_at, UTC)
        start = min(started_at, context.now())
        self._deadline = start + team.deadline
        self._members_deadline = start + team.deadline * (MEMBERS_SHARE if team.closer else 1)
        self._headcount = Counter(member.role for member in team.roles)

    async def run(self) -> TeamOutcome:
        recap = ""
        last_answer: TeamOutcome | None = None
        for number in range(1, self._team.rounds + 1):
            name = f"round{number}"
            outcome, timed_out = await self._round(name, recap)
            await self._context.end_turn(name)
            if self._context.run.halted:
                return outcome
            if outcome.status == "completed":
                last_answer = outcome
            elif last_answer and outcome.error and outcome.output is None and outcome.status != "suppressed":
                outcome = _warned(last_answer, f"this is an earlier answer: in round {number}, {outcome.error.message}")
            if timed_out and number < self._team.rounds:
                return _warned(outcome, f"the deadline passed in round {number} of {self._team.rounds}")
            recap = clip(outcome.output or joined(outcome.members), MAX_RECAP)
        return outcome

    async def _round(self, name: str, recap: str) -> tuple[TeamOutcome, bool]:
        team, everyone = self._team, self._seats(name, recap)
        ask = partial(gather, self._context, until=self._members_deadline, layered=team.order == "layered")
        if team.policy == "resolve":
            gathered = await ResolveRound(team, self._task, self._context, name, self._started_at, ask).run(everyone)
        else:
            gathered = await ask(f"{name}/closing", everyone, tally=partial(new_tally, team))
        outcome = await self._decide(name, gathered)
        if gathered.timed_out and outcome.error and outcome.error.kind != "policy_failed":
            error = Failure(kind="timed_out", message=f"the team's deadline passed; {outcome.error.message}")
            outcome = outcome.model_copy(update={"status": "timed_out", "error": error})
        return outcome.model_copy(update={"members": tuple(gathered.members)}), gathered.timed_out

    def _seats(self, name: str, recap: str) -> list[Seat]:
        levels = {role: self._context.run.roles[role].level for role in self._headcount}
        vote = OutputFormat(VOTE_SCHEMA, partial(read, Vote)) if self._team.weighted else None
        recap = recap and f"The team's last round came to this. Improve on it.\n\n{recap}"
        part_of = "\n\n".join(filter(None, [f"Your task is one part of this larger one:\n\n{self._task}", recap]))
        return [
            Seat(
                member.role if self._headcount[member.role] == 1 else f"{member.role}/{index}",
                Assignment(
                    id=f"{name}.{member.role}.{index}",
                    role=member.role,
                    index=index,
                    task=member.subtask or self._task,
                    prompt=f"{member.prompt}\n\n{VOTE_PROMPT}".strip() if vote else member.prompt,
                    context=part_of if member.subtask else recap,
                    model=member.model,
                    output=vote,
                    teammates=levels,
                ),
            )
            for member, index in seats(self._team)
        ]

    async def _decide(self, name: str, gathered: Gathered) -> TeamOutcome:
        members, verdict = gathered.members, gathered.verdict
        completed = [member for member in members if member.status == "completed"]
        answers = [member for member in completed if member.output]
        if not completed:
            return no_answer([member for member in members if member.status != "cancelled"] or members)
        if verdict:
            return verdict
        if not answers:
            return answered("", *absences(members))  # a reply may have been nothing but tokens
        if self._team.policy == "all":
            return _all(members)
        outcome = await (self._best_of if self._team.policy == "best_of" else self._merge)(name, answers)
        return _warned(outcome, *absences(members))

    async def _merge(self, name: str, answers: Sequence[MemberResult]) -> TeamOutcome:
        if not self._team.synthesizer:
            return answered(joined(answers))
        prompt = "Your colleagues have answered the task below. Merge their answers into one."
        merged = await self._last_word(f"{name}.synthesizer", self._team.synthesizer, prompt, joined(answers))
        if merged.output:
            return answered(merged.output)
        why = f"the answers are joined, not merged: the synthesizer gave no answer ({why_absent(merged)})"
        return answered(joined(answers), why)

    async def _best_of(self, name: str, answers: Sequence[MemberResult]) -> TeamOutcome:
        if callable(self._team.score):
            try:
                return answered(best_scored(answers, self._team.score).output or "")
            except PolicyError as error:
                return failed(error.kind, error.message)
        candidates = list(dict.fromkeys(member.output or "" for member in answers))
        if len(candidates) == 1 or not self._team.closer:
            return answered(candidates[0])
        schema = record(best={"type": "integer", "minimum": 1, "maximum": len(candidates)})
        judged = await self._last_word(
            f"{name}.judge",
            self._team.closer,
            'Choose the best of these answers to the task. Reply with only a JSON object: {"best": its number}.',
            "\n\n".join(f"## Answer {number}\n\n{text}" for number, text in enumerate(candidates, 1)),
            OutputFormat(schema, partial(_chosen, candidates)),
        )
        if judged.output:
            return answered(_chosen(candidates, judged.output))
        why = f"this is the answer of {answers[0].name}, unjudged: the judge gave no answer ({why_absent(judged)})"
        return answered(candidates[0], why)

    async def _last_word(
        self, id: str, role: str, prompt: str, answers: str, output: OutputFormat | None = None
    ) -> MemberResult:
        assignment = Assignment(
            id=id,
            role=role,
            index=self._headcount[role],
            task=self._task,
            prompt=prompt,
            context=answers,
            output=output,
            may_delegate=False,
        )
        gathered = await gather(self._context, f"{id}/closing", [Seat(role, assignment)], until=self._deadline)
        return gathered.members[0]


def _all(members: Sequence[MemberResult]) -> TeamOutcome:
    """Every answer. A suppression is a decision of the team's, so it alone does not fail the round."""
    output, warnings = joined(members), absences(members)
    if all(member.status in ("completed", "suppressed") for member in members):
        return answered(output, *warnings)
    return _warned(failed("incomplete", warnings[0], output), *warnings)


def _chosen(candidates: Sequence[str], reply: str) -> str:
    best = read(_Choice, reply).best
    if not 1 <= best <= len(candidates):
        raise ValueError(f"best must be from 1 to {len(candidates)}, not {best}")
    return candidates[best - 1]


def _warned(outcome: TeamOutcome, *warnings: str) -> TeamOutcome:
    return outcome.model_copy(update={"warnings": (*outcome.warnings, *warnings)})
