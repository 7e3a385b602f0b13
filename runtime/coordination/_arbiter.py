"""What an arbiter is asked, and how its reply is read. It matches by meaning, and decides nothing."""

from __future__ import annotations

import json
from collections.abc import Sequence

from runtime.agents import OutputFormat
from runtime.coordination._aggregate import Conflict, most_severe, plain
from runtime.coordination._analysis import ReportAnalysis
from runtime.coordination._json_replies import ModelWritten, Schema, read_strictly, record, several
from runtime.coordination._matching import Dispute, Matching

PROMPT = (
    "Do not do the task, and do not say who is right. Specialists have given the numbered recommendations and "
    "objections that you were shown. Put each objection into a conflict; objections between the same two "
    "specialists about the same matter are one conflict. For each conflict, list the recommendations of those two that "
    "cannot both be followed. Then list each group of recommendations that give the same advice in other words. "
    'Reply with only a JSON object: {"conflicts": [{"objections": [1], "recommendations": [1, 4]}], "same_advice": []}.'
)


class _Subject(ModelWritten):
    objections: tuple[int, ...]
    recommendations: tuple[int, ...]


class _ArbiterReply(ModelWritten):
    conflicts: tuple[_Subject, ...]
    same_advice: tuple[tuple[int, ...], ...] = ()


class Arbitration:
    """One question to an arbiter. `objections` are the conflicts that specialists state with others who reported."""

    def __init__(self, analysis: ReportAnalysis) -> None:
        self._analysis = analysis
        self._advice = [item for items in analysis.recommendations.values() for item in items]
        self.objections = [
            (report.specialist_name, link)
            for report in analysis.reports
            for link in report.conflicts_with_other_domains
            if link.domain in analysis.recommendations
        ]

    @property
    def material(self) -> str:
        advice = (f"{n}. {item.specialist}: {_quoted(item.title)}" for n, item in enumerate(self._advice, 1))
        objections = (
            f"{n}. {name} against {link.domain}: {_quoted(link.description)}"
            for n, (name, link) in enumerate(self.objections, 1)
        )
        return "\n".join(["Recommendations:", *advice, "", "Objections:", *objections])

    @property
    def output(self) -> OutputFormat:
        objections, advice = len(self.objections), len(self._advice)
        subject = record(objections=_numbers(objections, least=1), recommendations=_numbers(advice, least=0))
        schema = record(
            conflicts=several(subject, least=1, most=objections),
            same_advice=several(_numbers(advice, least=min(2, advice)), most=advice // 2),
        )
        return OutputFormat(schema, self.read)

    def read(self, text: str) -> Matching:
        """The matching in the arbiter's reply. Raises ValueError in words for the model."""
        reply = read_strictly(_ArbiterReply, text)
        placed = {number for subject in reply.conflicts for number in subject.objections}
        _check("objection", sorted(placed), len(self.objections))
        if left := set(range(1, len(self.objections) + 1)) - placed:
            raise ValueError(f"objection {min(left)} is in no conflict; put it into one")
        reported = self._analysis.recommendations.keys()
        one_sided = [each for each in self._analysis.matching.disputes if not set(each.conflict.between) <= reported]
        disputes = [self._dispute(subject) for subject in dict.fromkeys(reply.conflicts) if subject.objections]
        return Matching([*disputes, *one_sided], self._synonyms(reply.same_advice, disputes))

    def _dispute(self, subject: _Subject) -> Dispute:
        _check("recommendation", subject.recommendations, len(self._advice))
        stated = [self.objections[n - 1] for n in sorted(set(subject.objections))]
        pair = stated[0][0], stated[0][1].domain
        if any({name, link.domain} != set(pair) for name, link in stated):
            raise ValueError(f"objections {list(subject.objections)} are not between the same two; keep them apart")
        at_stake = tuple(self._advice[n - 1] for n in sorted(set(subject.recommendations)))
        if other := next((item for item in at_stake if item.specialist not in pair), None):
            raise ValueError(f"the conflict of {pair[0]} and {pair[1]} lists a recommendation of {other.specialist}")
        said = {name: "; ".join(link.description for who, link in stated if who == name) for name, _ in stated}
        return Dispute(Conflict(between=pair, descriptions=said, severity=most_severe(x for _, x in stated)), at_stake)

    def _synonyms(self, groups: Sequence[Sequence[int]], disputes: Sequence[Dispute]) -> dict[str, str]:
        synonyms: dict[str, str] = {}
        for group in filter(None, groups):
            _check("recommendation", group, len(self._advice))
            titles = {plain(self._advice[n - 1].title) for n in group}
            joined = {synonyms.get(title, title) for title in titles}
            titles |= {title for title, first in synonyms.items() if first in joined}
            synonyms |= dict.fromkeys(titles, min(titles))
        for dispute in disputes:
            advice = {(each.specialist, plain(each.title)) for each in dispute.at_stake}
            for name, title in advice:
                same = (x for who, x in advice if who != name and x != title)
                if any(synonyms.get(other, other) == synonyms.get(title, title) for other in same):
                    raise ValueError(f"{title!r} is both in conflict with another recommendation and the same advice")
        return synonyms


def _numbers(highest: int, *, least: int) -> Schema:
    return several({"type": "integer", "minimum": 1, "maximum": max(highest, 1)}, least=least, most=highest)


def _check(what: str, numbers: Sequence[int], highest: int) -> None:
    if wrong := [number for number in numbers if not 1 <= number <= highest]:
        raise ValueError(f"there is no {what} {wrong[0]}; they are numbered from 1 to {highest}")


def _quoted(words: str) -> str:
    """The words on one line, so that they cannot pass for another item."""
    return json.dumps(words, ensure_ascii=False)
