"""Which specialists should talk to each other, and the objections that they gave up."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from runtime._values import Value
from runtime.coordination._aggregate import Aggregate, most_severe, mostly_shared, plain, severity_rank
from runtime.coordination._reports import DomainConflict, Severity, SpecialistReport

STRONG_SYNERGY = 0.7


class Consultation(Value):
    trigger_specialist: str
    reason: str
    recommended_consultants: tuple[str, ...]


class Withdrawal(Value):
    """An objection of an earlier report that the specialist's present one lacks, or has only at `lowered_to`."""

    specialist: str
    objection: DomainConflict
    lowered_to: Severity | None


def consultations(reports: Iterable[SpecialistReport], summary: Aggregate) -> list[Consultation]:
    """One for each request, each conflict, and each synergy stronger than 0.7."""
    asking = {report.specialist_name for report in reports if report.requires_cross_consultation}
    return [
        Consultation(trigger_specialist=name, reason=reason, recommended_consultants=others)
        for name, reason, others in _triggers(asking, summary)
    ]


def withdrawals(earlier: Iterable[SpecialistReport], reports: Sequence[SpecialistReport]) -> list[Withdrawal]:
    """The objections given up. One still stands if another to the same domain shares most of its words."""
    present = {report.specialist_name: report.conflicts_with_other_domains for report in reports}
    stated = [(report.specialist_name, link) for report in earlier for link in report.conflicts_with_other_domains]
    withdrawn: dict[tuple[str, str, str], Withdrawal] = {}
    for name, link in sorted(stated, key=lambda each: (-severity_rank(each[1].severity), each[0])):
        if name in present:
            still = [
                x for x in present[name] if x.domain == link.domain and mostly_shared(x.description, link.description)
            ]
            severity = most_severe(still) if still else None
            if severity is None or severity_rank(severity) < severity_rank(link.severity):
                withdrawal = Withdrawal(specialist=name, objection=link, lowered_to=severity)
                withdrawn.setdefault((name, link.domain, plain(link.description)), withdrawal)
    return list(withdrawn.values())


def _triggers(asking: set[str], summary: Aggregate) -> Iterator[tuple[str, str, tuple[str, ...]]]:
    names = [standing.name for standing in summary.specialists]
    for name in filter(asking.__contains__, names):
        linked = {
            end for link in (*summary.conflicts, *summary.synergies) if name in link.between for end in link.between
        }
        others = [other for other in names if other != name]
        yield name, "asked for a consultation", tuple([other for other in others if other in linked] or others)
    strong = [synergy for synergy in summary.synergies if synergy.strength > STRONG_SYNERGY]
    for kind, links in (("conflict", summary.conflicts), ("strong synergy", strong)):
        for link in links:
            reporter = next(iter(link.descriptions))
            yield reporter, f"{kind}: {link.description}", tuple(end for end in link.between if end != reporter)
