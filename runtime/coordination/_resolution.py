"""Settling conflicts between specialists, and finding who should talk to whom."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from runtime._values import Value
from runtime.coordination._aggregate import Aggregate, Conflict, Ranked, Standing, keywords, ranked_of, top
from runtime.coordination._reports import SpecialistReport
from runtime.coordination._team import Strategy

STRONG_SYNERGY = 0.7


class Resolution(Value):
    """`winner` has the higher standing. `preferred` is its recommendation at stake, and `yielded` the other side's.

    By "priority" that one is dropped; by "sequence" it comes afterwards; by "compromise" both stay.
    """

    conflict: Conflict
    method: Literal["priority", "compromise", "sequence", "unopposed"]
    winner: str
    loser: str
    preferred: Ranked | None
    yielded: Ranked | None
    decision: str
    rationale: str


class Consultation(Value):
    trigger_specialist: str
    reason: str
    recommended_consultants: tuple[str, ...]


def resolve(reports: Iterable[SpecialistReport], summary: Aggregate, strategy: Strategy) -> list[Resolution]:
    by_name = {report.specialist_name: report for report in reports}
    standings = {standing.name: standing for standing in summary.specialists}
    shared = {frozenset(synergy.between): synergy for synergy in reversed(summary.synergies)}  # the strongest stays

    def settle(conflict: Conflict) -> Resolution:
        sides = sorted((standings[name] for name in conflict.between if name in standings), key=lambda s: s.order)
        winner = sides[0].name
        loser = next(name for name in conflict.between if name != winner)
        preferred, yielded = _at_stake(by_name[winner], conflict), _at_stake(by_name.get(loser), conflict)
        ours, theirs = _advice(winner, preferred), _advice(loser, yielded)
        method: Literal["priority", "compromise", "sequence", "unopposed"]
        if len(sides) == 1:
            method, decision, rationale = "unopposed", f"Follow {ours}", f"{loser} gave no report"
        elif strategy == "priority_based" or (strategy == "hybrid" and conflict.severity == "high"):
            method, decision, rationale = "priority", f"Follow {ours}, not {theirs}", _why_ahead(*sides)
        elif synergy := shared.get(frozenset(conflict.between)):
            method, decision = "compromise", f"Combine {ours} with {theirs}"
            rationale = f"they share a synergy of strength {synergy.strength:g}: {synergy.description}"
        else:
            method, decision = "sequence", f"First {ours}, then {theirs}"
            rationale = f"they share no synergy, and {_why_ahead(*sides)}"
        return Resolution(
            conflict=conflict,
            method=method,
            winner=winner,
            loser=loser,
            preferred=preferred,
            yielded=yielded,
            decision=decision,
            rationale=rationale,
        )

    return [settle(conflict) for conflict in summary.conflicts]


def final_recommendations(
    reports: Iterable[SpecialistReport], summary: Aggregate, resolutions: Sequence[Resolution]
) -> tuple[Ranked, ...]:
    """The top few once conflicts are settled: none that was overruled, and no loser's ahead of what it lost to."""
    by_name = {report.specialist_name: report for report in reports}
    overruled = {resolution.yielded for resolution in resolutions if resolution.method == "priority"}
    defeats = [resolution for resolution in resolutions if resolution.method in ("priority", "sequence")]
    urgency: dict[Ranked, int] = {}
    for standing in summary.specialists:  # winners come before those they beat, and the sort below is stable
        lost_to = (defeat.preferred for defeat in defeats if defeat.loser == standing.name)
        ceiling = min((urgency[item] for item in lost_to if item), default=10)
        urgency |= {item: min(item.priority, ceiling) for item in ranked_of(by_name[standing.name])}
    return top(item for item in sorted(urgency, key=lambda item: -urgency[item]) if item not in overruled)


def consultations(reports: Iterable[SpecialistReport], summary: Aggregate) -> list[Consultation]:
    """One for each request, each conflict, and each synergy stronger than 0.7."""
    asking = {report.specialist_name for report in reports if report.requires_cross_consultation}
    return [
        Consultation(trigger_specialist=name, reason=reason, recommended_consultants=others)
        for name, reason, others in _triggers(asking, summary)
    ]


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


def _at_stake(report: SpecialistReport | None, conflict: Conflict) -> Ranked | None:
    """The recommendation that shares the most words with the conflict, else the specialist's most urgent."""
    words = keywords(conflict.description)
    return max(ranked_of(report) if report else (), key=lambda item: len(keywords(item.title) & words), default=None)


def _advice(name: str, item: Ranked | None) -> str:
    return f'"{item.title}" ({name})' if item else f"the advice of {name}"


def _why_ahead(winner: Standing, loser: Standing) -> str:
    if winner.layer != loser.layer:
        return f"{winner.name} is on a higher layer than {loser.name} ({winner.layer.name} over {loser.layer.name})"
    if winner.priority != loser.priority:
        return f"{winner.name} has a higher priority than {loser.name} ({winner.priority} over {loser.priority})"
    if winner.confidence != loser.confidence:
        return f"{winner.name} is more confident than {loser.name} ({winner.confidence:g} over {loser.confidence:g})"
    return f"{winner.name} and {loser.name} are equal in layer, priority and confidence, so their names decide"
