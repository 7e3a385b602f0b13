"""One round of the policy `resolve`: specialists report, perhaps consult each other, and conflicts are settled."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable, Iterable, Sequence
from datetime import datetime
from functools import partial

from runtime.agents import OutputFormat
from runtime.coordination._analysis import PRODUCTS, ReportAnalysis
from runtime.coordination._context import CoordinatorContext
from runtime.coordination._gather import Gathered, Seat, without_answer
from runtime.coordination._outcome import MemberResult, absences, answered, clip, why_absent
from runtime.coordination._reports import Findings, findings_prompt, findings_schema, read_findings, signed
from runtime.coordination._team import Team

MAX_PRECEDENTS = 50  # kept in a session
SHOWN_PRECEDENTS = 5
_PRECEDENT_CHARACTERS = 600
_PRECEDENTS = "kept/resolutions"

Ask = Callable[[str, Sequence[Seat]], Awaitable[Gathered]]


class ResolveRound:
    def __init__(self, team: Team, task: str, context: CoordinatorContext, name: str, at: datetime, ask: Ask) -> None:
        self._team = team
        self._task = task
        self._context = context
        self._name = name
        self._at = at
        self._ask = ask
        self._members: dict[str, MemberResult] = {}
        self._warnings: list[str] = []

    async def run(self, everyone: Sequence[Seat]) -> Gathered:
        precedents = self._precedents()
        seats = [_as_specialist(seat, everyone, precedents) for seat in everyone]
        gathered = await self._ask(f"{self._name}/closing", seats)
        self._members = {member.name: member for member in gathered.members}
        timed_out = gathered.timed_out
        for number in range(1, self._team.consult + 1):
            revising = [] if timed_out else await self._consultation(seats, f"consult{number}")
            if not revising:
                break
            gathered = await self._ask(f"{self._name}.consult{number}/closing", revising)
            await self._take_revisions(gathered.members, f"{self._name}.consult{number}/suppressed")
            timed_out = gathered.timed_out
        analysis, members = self._analysis(), list(self._members.values())
        if not analysis.reports:
            return Gathered(members, timed_out, verdict=None)
        await analysis.record(self._context, self._name, *PRODUCTS)
        await self._remember(analysis)
        return Gathered(members, timed_out, answered(analysis.response, *absences(members), *self._warnings))

    def _analysis(self) -> ReportAnalysis:
        reports = [
            signed(read_findings(member.output, name, self._members), name, self._task, self._at)
            for name, member in self._members.items()
            if member.output
        ]
        roles = {name: self._context.run.roles[member.role] for name, member in self._members.items()}
        ranks = {name: (role.level, role.priority) for name, role in roles.items()}
        return ReportAnalysis(reports, ranks, self._team.strategy)

    async def _consultation(self, seats: Sequence[Seat], stage: str) -> list[Seat]:
        """A seat for each specialist who has someone to consult, with their reports in front of it."""
        analysis = self._analysis()
        await analysis.record(self._context, f"{self._name}.{stage}", "reports", "consultations")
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

    async def _take_revisions(self, revisions: Iterable[MemberResult], note: str) -> None:
        for revision in revisions:
            earlier = self._members[revision.name]
            if revision.status in ("completed", "suppressed"):
                self._members[revision.name] = revision.model_copy(update={"usage": earlier.usage + revision.usage})
            else:
                self._warnings.append(f"{revision.name} did not revise its report ({why_absent(revision)})")

        def suppressed() -> dict[str, str]:  # a revision may have suppressed someone who was not consulted
            whys = {name: self._context.suppression_of(member.id) for name, member in self._members.items()}
            return {name: why for name, why in whys.items() if why}

        for name, why in (await self._context.step(note, dict[str, str], suppressed)).items():
            self._members[name] = without_answer(self._members[name], "suppressed", why)

    async def _remember(self, analysis: ReportAnalysis) -> None:
        """Keep the resolutions for later turns of the session, as [role, role, text]. A replay adds none twice."""
        new = [
            [
                self._members[each.winner].role,
                self._members[each.loser].role,
                clip(f"{each.conflict.description}: {each.decision}, since {each.rationale}", _PRECEDENT_CHARACTERS),
            ]
            for each in analysis.resolutions
            if each.method != "unopposed"
        ]
        if new:
            kept = [each for each in self._precedents() if each not in new] + new
            await self._context.commit(self._context.run.store.put(_PRECEDENTS, json.dumps(kept[-MAX_PRECEDENTS:])))

    def _precedents(self) -> list[list[str]]:
        return list(json.loads(self._context.run.store.values.get(_PRECEDENTS, "[]")))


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
    output = OutputFormat(findings_schema(others), partial(read_findings, name=seat.name, team=names))
    return _extended(seat, findings_prompt(seat.name, others), material, output=output)


def _extended(seat: Seat, prompt: str, material: Sequence[str], **changes: object) -> Seat:
    assignment = seat.assignment
    changes["prompt"] = "\n\n".join(filter(None, [assignment.prompt, prompt]))
    changes["context"] = "\n\n".join(filter(None, [assignment.context, *material]))
    return Seat(seat.name, assignment.model_copy(update=changes))


def _findings_json(report: Findings) -> str:
    return report.model_dump_json(include=Findings.model_fields.keys() - {"metadata"})
