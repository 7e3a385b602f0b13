"""A round of the policy `resolve`: specialists report, perhaps consult each other, and conflicts are settled."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial

from runtime.agents import OutputFormat
from runtime.coordination import _arbiter as arbiter
from runtime.coordination._analysis import PRODUCTS, ReportAnalysis
from runtime.coordination._context import CoordinatorContext
from runtime.coordination._gather import AskRole, Gathered, Seat, without_answer
from runtime.coordination._matching import Matching
from runtime.coordination._outcome import MemberResult, answered, clip, why_absent
from runtime.coordination._policies import missing_required
from runtime.coordination._reports import (
    Findings,
    SpecialistReport,
    as_report,
    check_findings,
    findings_prompt,
    findings_schema,
    read_findings,
)
from runtime.coordination._team import Team

MAX_PRECEDENTS = 50  # kept in a session
SHOWN_PRECEDENTS = 5
_PRECEDENT_CHARACTERS = 600
_PRECEDENTS = "kept/resolutions"

AskMembers = Callable[[str, Sequence[Seat]], Awaitable[Gathered]]


class ResolveRound:
    """Runs the rounds of `resolve`. One serves them all, since an objection may be withdrawn in a later round."""

    def __init__(
        self, team: Team, task: str, context: CoordinatorContext, at: datetime, ask: AskMembers, arbiter: AskRole | None
    ) -> None:
        self._team = team
        self._task = task
        self._context = context
        self._at = at
        self._ask = ask
        self._arbiter = arbiter
        self._members: dict[str, MemberResult] = {}
        self._reports: dict[str, SpecialistReport] = {}  # every one so far, by its agent's id

    async def run(self, name: str, everyone: Sequence[Seat]) -> Gathered:
        precedents = self._precedents()
        seats = [_as_specialist(seat, everyone, precedents) for seat in everyone]
        gathered = await self._ask(f"{name}/closing", seats)
        self._members = {member.name: member for member in gathered.members}
        timed_out, notes = gathered.timed_out, []
        for number in range(1, self._team.consult + 1):
            before = self._analysis()
            if timed_out or not (revising := await self._consultation(before, seats, name, f"consult{number}")):
                break
            revised = await self._ask(f"{name}.consult{number}/closing", revising)
            notes += await self._take_revisions(revised, f"{name}.consult{number}/suppressed")
            timed_out = revised.timed_out
            if list(map(_position, self._analysis().reports)) == list(map(_position, before.reports)):
                break
        members = list(self._members.values())
        attempts = [
            member if attempt.output or member.status == "suppressed" else attempt
            for attempt, member in zip(gathered.attempts, members, strict=True)
        ]
        if not any(each.output for each in attempts) or missing_required(self._team, members):
            return Gathered(members, attempts, timed_out, verdict=None)
        analysis, unmatched = await self._arbitrated(f"{name}.arbiter")
        await analysis.record(self._context, name, *PRODUCTS)
        await self._remember(analysis)
        verdict = answered(analysis.response, *notes).with_warnings(*unmatched, *analysis.warnings)
        return Gathered(members, attempts, timed_out, verdict)

    def _analysis(self, matching: Matching | None = None) -> ReportAnalysis:
        answers = [member for member in self._members.values() if member.output]
        for member in answers:
            if member.id not in self._reports:
                findings = read_findings(member.output or "", member.name, self._members)
                self._reports[member.id] = as_report(findings, member.name, self._task, self._at)
        roles = {name: self._context.run.roles[member.role] for name, member in self._members.items()}
        ranks = {name: (role.level, role.priority) for name, role in roles.items()}
        reports = [self._reports[member.id] for member in answers]
        return ReportAnalysis(reports, ranks, self._team.strategy, list(self._reports.values()), matching)

    async def _arbitrated(self, id: str) -> tuple[ReportAnalysis, list[str]]:
        """The analysis, and a warning if the team's arbiter had no part in it."""
        by_words = self._analysis()
        if not (self._arbiter and (asked := arbiter.Arbitration(by_words)).objections):
            return by_words, []
        said = await self._arbiter(
            id, prompt=arbiter.PROMPT, context=asked.material, verbatim=True, output=asked.output
        )
        if said.output:
            return self._analysis(asked.read(said.output)), []
        return by_words, [f"conflicts were matched by words: the arbiter gave no answer ({why_absent(said)})"]

    async def _consultation(self, analysis: ReportAnalysis, seats: Sequence[Seat], name: str, stage: str) -> list[Seat]:
        """A seat for each specialist who has someone to consult, with their reports in front of it."""
        await analysis.record(self._context, f"{name}.{stage}", "reports", "consultations")
        reports = {report.specialist_name: report for report in analysis.reports}
        reasons: dict[str, dict[str, list[str]]] = {}
        for consultation in analysis.consultations:
            for consultant in filter(reports.__contains__, consultation.recommended_consultants):
                pair = (consultation.trigger_specialist, consultant)
                for one, other in (pair, pair[::-1]):
                    reasons.setdefault(one, {}).setdefault(other, []).append(consultation.reason)

        def revising(seat: Seat) -> Seat:
            material = [f"Your report so far:\n{_findings_json(reports[seat.name])}"]
            material += [
                f"The report of {other} ({'; '.join(why)}):\n{_findings_json(reports[other])}"
                for other, why in reasons[seat.name].items()
            ]
            prompt = "Read your colleagues' reports, then give your own again in full, revised where they convince you."
            return _extended(seat, prompt, material, id=f"{seat.assignment.id}.{stage}")

        return [revising(seat) for seat in seats if seat.name in reasons]

    async def _take_revisions(self, revised: Gathered, note: str) -> list[str]:
        """Put the revised reports in place. Returns a note for each specialist that gave none."""
        notes = []
        for attempt, revision in zip(revised.attempts, revised.members, strict=True):
            usage = self._members[revision.name].usage + attempt.usage
            self._members[revision.name] = revision.model_copy(update={"usage": usage})
            if revision.output and not attempt.output:
                notes.append(f"{attempt.name} did not revise its report ({why_absent(attempt)})")

        def suppressed() -> dict[str, str]:  # a revision may have suppressed someone who was not consulted
            whys = {name: self._context.suppression_of(member.id) for name, member in self._members.items()}
            return {name: why for name, why in whys.items() if why}

        for name, why in (await self._context.step(note, dict[str, str], suppressed)).items():
            self._members[name] = without_answer(self._members[name], "suppressed", why)
        return notes

    async def _remember(self, analysis: ReportAnalysis) -> None:
        """Keep the resolutions for later turns of the session, as [role, role, text]. A replay adds none twice."""
        new = [
            [
                self._members[each.winner].role,
                self._members[each.loser].role,
                clip(f"{each.conflict.description}: {each.decision}, since {each.rationale}", _PRECEDENT_CHARACTERS),
            ]
            for each in analysis.resolutions
            if each.method not in ("unopposed", "moot")
        ]
        if new:
            kept = [each for each in self._precedents() if each not in new] + new
            await self._context.commit(self._context.run.store.put(_PRECEDENTS, json.dumps(kept[-MAX_PRECEDENTS:])))

    def _precedents(self) -> list[list[str]]:
        return list(json.loads(self._context.run.store.values.get(_PRECEDENTS, "[]")))


def _position(report: SpecialistReport) -> tuple[object, ...]:
    """All that bears on the outcome, in any order. Prose is left out, since a model never repeats it exactly."""
    lists = report.recommendations, report.conflicts_with_other_domains, report.synergies_with_other_domains
    return report.specialist_name, report.confidence_level, report.requires_cross_consultation, *map(set, lists)


def _as_specialist(seat: Seat, everyone: Sequence[Seat], precedents: Sequence[Sequence[str]]) -> Seat:
    names = [each.name for each in everyone]
    others = [name for name in names if name != seat.name]
    roles = {each.assignment.role for each in everyone}
    relevant = [
        f"- {winner} and {loser}: {text}"
        for winner, loser, text in precedents
        if seat.assignment.role in (winner, loser) and {winner, loser} <= roles
    ]
    heading = "Earlier conflicts in this session, and how they were resolved:"
    material = ["\n".join([heading, *relevant[-SHOWN_PRECEDENTS:]])] if relevant else []
    output = OutputFormat(findings_schema(others), partial(check_findings, team=names))
    return _extended(seat, findings_prompt(seat.name, others), material, output=output)


def _extended(seat: Seat, prompt: str, material: Sequence[str], **changes: object) -> Seat:
    assignment = seat.assignment
    changes["prompt"] = "\n\n".join(filter(None, [assignment.prompt, prompt]))
    changes["context"] = "\n\n".join(filter(None, [assignment.context, *material]))
    return replace(seat, assignment=assignment.model_copy(update=changes))


def _findings_json(report: Findings) -> str:
    return report.model_dump_json(include=Findings.model_fields.keys() - {"metadata"})
