"""A task on a team, round by round.

This runs again from the top after a crash. Every assignment's id derives from its round and seat, so each
agent is found again, and nobody works twice.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from runtime.agents import Assignment, OutputFormat
from runtime.coordination._context import CoordinatorContext
from runtime.coordination._gather import Gathered, Seat, gather, gather_one
from runtime.coordination._judging import Judging
from runtime.coordination._outcome import (
    MemberResult,
    TeamOutcome,
    absences,
    answered,
    empty_answers,
    failed,
    finished_work,
    joined,
    no_answer,
    why_absent,
    with_notes_shown,
)
from runtime.coordination._policies import (
    VOTE_FORMAT,
    VOTE_PROMPT,
    Everyone,
    PolicyError,
    Tally,
    best_scored,
    missing_required,
    new_tally,
)
from runtime.coordination._recap import recap_of
from runtime.coordination._team import Team, formatter_of, picks_an_answer, seats, with_functions
from runtime.errors import UsageError
from runtime.model import Failure

if TYPE_CHECKING:
    from runtime.coordination._resolve_round import ResolveRound

MEMBERS_SHARE = 0.8  # of the deadline, when a judge, a synthesizer or an arbiter needs the rest


async def coordinate(
    context: CoordinatorContext, team: Team, task: str, output: OutputFormat | None = None
) -> TeamOutcome:
    """Run `task` on `team`. Members' failures, the deadline and faults in the user's functions are all outcomes."""
    search_path = context.run.settings.search_path
    try:
        team.check(context.run.roles, search_path)  # the config may have changed since the run was accepted
    except UsageError as error:
        return failed(error.kind, error.message)
    context.deadline_is_set = "deadline" in team.model_fields_set
    started_at = await context.step("started_at", float, context.now)
    outcome = await _Rounds(context, with_functions(team, search_path), task, output, started_at).run()
    return with_notes_shown(outcome, is_json=output is not None)


class _Rounds:
    """All the rounds of one team on one task."""

    def __init__(
        self, context: CoordinatorContext, team: Team, task: str, output: OutputFormat | None, started_at: float
    ) -> None:
        self._team = team
        self._task = task
        self._output = output
        self._context = context
        start = min(started_at, context.now())
        self._deadline = start + team.deadline
        is_followed = team.closer or (output and formatter_of(team))
        self._members_deadline = start + team.deadline * (MEMBERS_SHARE if is_followed else 1)
        self._headcount = Counter(member.role for member in team.roles)
        # By seat: the agent that last sat in it, and the last answer that came from it.
        self._latest: dict[str, str] = {}
        self._answers: dict[str, MemberResult] = {}
        self._started_at = datetime.fromtimestamp(started_at, UTC)

    @cached_property
    def _resolving(self) -> ResolveRound:
        from runtime.coordination._resolve_round import ResolveRound  # other policies need none of its modules

        arbiter = partial(self._ask_role, self._team.arbiter) if self._team.arbiter else None
        return ResolveRound(self._team, self._task, self._context, self._started_at, self._ask_members, arbiter)

    async def run(self) -> TeamOutcome:
        recap, cuts, last_answer = "", list[str](), None
        for number in range(1, self._team.rounds + 1):
            name = f"{self._context.prefix}round{number}"
            outcome, gathered = await self._round(name, recap)
            await self._context.end_turn(name)
            if outcome.status == "completed" and not self._context.run.halted:
                last_answer = outcome
            elif last_answer and outcome.error and self._may_fall_back(outcome, gathered, last_answer):
                earlier = f"this is an earlier answer: in round {number}, {outcome.error.message}"
                outcome = last_answer.with_notes(earlier).with_warnings(*absences(gathered.attempts))
            else:
                outcome = _unfinished(outcome, gathered, last_answer)
            if self._context.run.halted or number == self._team.rounds:
                break
            if gathered.timed_out:
                outcome = outcome.with_notes(f"the deadline passed in round {number} of {self._team.rounds}")
                break
            recap, cut = await recap_of(self._context, self._team, self._ask_role, f"{name}.recap", outcome)
            cuts += cut
        return (await self._formatted(outcome)).with_warnings(*cuts)

    async def _formatted(self, outcome: TeamOutcome) -> TeamOutcome:
        """The outcome with an output that fits the format, or else a failure that keeps the text."""
        team, output, text = self._team, self._output, with_notes_shown(outcome).output
        if output is None or outcome.status != "completed" or self._context.run.halted:
            return outcome
        # What a member or the synthesizer wrote in the format has been checked, and is not doubted again.
        if outcome.output and (picks_an_answer(team) or not output.fault_in(outcome.output)):
            return outcome
        why = "it is empty"
        if (role := formatter_of(team)) and outcome.output:
            prompt = "Your team has answered the task below. Put its answer into the form asked for, and add nothing."
            id = f"{self._context.prefix}formatter"
            written = await self._ask_role(role, id, prompt=prompt, context=text, output=output)
            if written.output:
                return outcome.model_copy(update={"output": written.output})
            why = written.error.message if written.error else why_absent(written)
        error = Failure(kind="invalid_output", message=f"the team's answer was not put into its format: {why}")
        return outcome.model_copy(update={"status": "failed", "error": error})

    def _may_fall_back(self, outcome: TeamOutcome, gathered: Gathered, earlier: TeamOutcome) -> bool:
        """Whether an earlier answer may stand: not after a change of mind, or a required member's suppression."""
        if self._context.run.halted or outcome.status == "suppressed":
            return False
        return not any(
            (now.output and now.output != then.output) or (member.required and now.status == "suppressed")
            for member, now, then in zip(self._team.roles, gathered.attempts, earlier.members, strict=True)
        )

    async def _round(self, name: str, recap: str) -> tuple[TeamOutcome, Gathered]:
        team, everyone = self._team, self._seats(name, recap)
        if team.policy == "resolve":
            gathered = await self._resolving.run(name, everyone)
        else:
            tally = partial(new_tally, team, is_json=self._output is not None and picks_an_answer(team))
            gathered = await self._ask_members(f"{name}/closing", everyone, tally)
        members = gathered.members
        if not (outcome := missing_required(team, members)):
            outcome = await self._decide(name, gathered)
            if gathered.timed_out and outcome.error and outcome.error.kind != "policy_failed":
                error = Failure(kind="timed_out", message=f"the team's deadline passed; {outcome.error.message}")
                outcome = outcome.model_copy(update={"status": "timed_out", "error": error})
        stands = [
            f"{attempt.name} gave no answer in round {name.rpartition('round')[2]} ({why_absent(attempt)}), "
            "so its earlier one stands"
            for attempt, member in zip(gathered.attempts, members, strict=True)
            if member.output and not attempt.output
        ]
        # A vote or a race gives one member's words, which programs compare, so nothing is written under them.
        is_verbatim = outcome.status == "completed" and (callable(team.policy) or team.policy in ("first", "quorum"))
        told = outcome.with_warnings if is_verbatim else outcome.with_notes
        outcome = told(*absences(members), *stands).with_warnings(*empty_answers(members))
        return outcome.model_copy(update={"members": tuple(members)}), gathered

    async def _ask_members(self, name: str, asked: Sequence[Seat], tally: Callable[[], Tally] = Everyone) -> Gathered:
        """Ask the seats. Each takes up its work so far, and leaves its last answer standing if it gives none."""
        asked = [
            replace(
                seat,
                assignment=seat.assignment.model_copy(update={"continues": self._latest[seat.name]}),
                earlier=self._answers.get(seat.name),
            )
            if seat.name in self._latest
            else seat
            for seat in asked
        ]
        layered = self._team.order == "layered"
        gathered = await gather(self._context, name, asked, until=self._members_deadline, layered=layered, tally=tally)
        self._latest |= {seat.name: seat.assignment.id for seat in asked}
        self._answers |= {member.name: member for member in gathered.members if member.output}
        return gathered

    async def _ask_role(self, role: str, id: str, **fields: Any) -> MemberResult:
        index = self._headcount[role]
        assignment = Assignment(id=id, role=role, index=index, task=self._task, may_delegate=False, **fields)
        return await gather_one(self._context, role, assignment, until=self._deadline)

    def _seats(self, name: str, recap: str) -> list[Seat]:
        levels = {role: self._context.run.roles[role].level for role in self._headcount}
        vote: OutputFormat | None = VOTE_FORMAT if self._team.weighted else None
        output = self._output if picks_an_answer(self._team) else vote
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
                    output=output,
                    teammates=levels,
                ),
                member.required,
            )
            for member, index in seats(self._team)
        ]

    async def _decide(self, name: str, gathered: Gathered) -> TeamOutcome:
        members, attempts = gathered.members, gathered.attempts
        answers = [member for member in members if member.output]
        if not any(member.status == "completed" for member in attempts):
            return no_answer([member for member in attempts if member.status != "cancelled"] or attempts)
        if gathered.verdict:
            return gathered.verdict
        if not answers:
            return answered("")  # a reply may have been nothing but tokens
        if self._team.policy == "all":
            return _all(members)
        if self._team.policy == "first":  # only answers of earlier rounds are left
            return answered(answers[0].output or "")
        return await (self._best_of(name, answers) if self._team.policy == "best_of" else self._merge(name, members))

    async def _merge(self, name: str, members: Sequence[MemberResult]) -> TeamOutcome:
        if not self._team.synthesizer:
            return answered(joined(members))
        merged = await self._ask_role(
            self._team.synthesizer,
            f"{name}.synthesizer",
            prompt="Your colleagues have answered the task below. Merge their answers into one.",
            context=with_notes_shown(answered(joined(members), *absences(members))).output,
            output=self._output,
        )
        if merged.output:
            return answered(merged.output)
        why = f"the answers are joined, not merged: the synthesizer gave no answer ({why_absent(merged)})"
        return answered(joined(members), why)

    async def _best_of(self, name: str, answers: Sequence[MemberResult]) -> TeamOutcome:
        if not callable(self._team.score):
            ask = partial(self._ask_role, str(self._team.closer))
            return await Judging(self._context, ask, answers).run(f"{name}.judge")
        try:
            return answered(best_scored(answers, self._team.score).output or "")
        except PolicyError as error:
            return failed(error.kind, error.message)


def _all(members: Sequence[MemberResult]) -> TeamOutcome:
    """Every answer. A suppression is a decision of the team's, so it alone does not fail the round."""
    if all(member.status in ("completed", "suppressed") for member in members):
        return answered(joined(members))
    return failed("incomplete", absences(members)[0])


def _unfinished(outcome: TeamOutcome, gathered: Gathered, last_answer: TeamOutcome | None) -> TeamOutcome:
    """The outcome with all finished work as its output, since it is not whole."""
    replaced = (x for x, member in zip(gathered.attempts, gathered.members, strict=True) if x.id != member.id)
    work = finished_work([*gathered.members, *replaced])
    merged = (each.output for each in (outcome, last_answer) if each and each.output != joined(each.members))
    parts = [*(text for text in merged if text and text not in work), work]
    return outcome.model_copy(update={"output": "\n\n".join(filter(None, parts)) or None})
