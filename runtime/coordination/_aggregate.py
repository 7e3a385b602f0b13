"""What a set of reports adds up to. Nothing here depends on the order in which they came."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import get_args

from runtime._values import Value
from runtime.coordination._reports import DomainConflict, LinkT, Severity, SpecialistReport
from runtime.subsumption import SubsumptionLayer

TOP = 5

_WORD = re.compile(r"\w+")
_PUNCTUATION = ".,;:!?()*`'\"\u2018\u2019\u201c\u201d\u3002"
_EMPTY = frozenset(("an", "the", "it", "this"))
_STEM = 5  # "working" and "worker" differ, "promotion" and "promoted" do not
_FILLER = frozenset(
    re.split(
        r"\s",
        "a an and are as at be but by can could for from has have in is it its less may more no not of on or should "
        "than that the their this to too vs will with would you your",
    )
)


class Standing(Value):
    """What decides between two specialists: layer, then their role's priority, then confidence, then name."""

    name: str
    layer: SubsumptionLayer
    priority: int
    confidence: float

    @property
    def order(self) -> tuple[int, int, float, str]:
        return -self.layer, -self.priority, -self.confidence, self.name


class Ranked(Value):
    """A recommendation, with the specialist who gave it."""

    specialist: str
    title: str
    priority: int


class SharedSubject(Value):
    """One subject between two specialists. `descriptions` has the words of each side that reported it."""

    between: tuple[str, str]
    descriptions: dict[str, str]

    @property
    def description(self) -> str:
        return " / ".join({plain(words): words for words in self.descriptions.values()}.values())


class Conflict(SharedSubject):
    severity: Severity


class Synergy(SharedSubject):
    strength: float


class Aggregate(Value):
    """A set of reports, summed up.

    `specialists` is in order of standing; the rest have the most severe, strongest or most urgent first. `absent`
    gave no report. `top_recommendations` are as the specialists gave them, before any conflict is settled.
    """

    specialists: tuple[Standing, ...]
    absent: tuple[str, ...]
    conflicts: tuple[Conflict, ...]
    synergies: tuple[Synergy, ...]
    top_recommendations: tuple[Ranked, ...]


def aggregate(reports: Iterable[SpecialistReport], ranks: Mapping[str, tuple[int, int]]) -> Aggregate:
    """Sum reports up. `ranks` has the level and priority of each specialist's role, also of those who gave none."""
    by_name = {report.specialist_name: report for report in reports}
    standings = sorted((_standing(report, *ranks[name]) for name, report in by_name.items()), key=lambda s: s.order)
    ordered = [by_name[standing.name] for standing in standings]
    conflicts = [
        Conflict(between=pair, descriptions=said, severity=most_severe(links))
        for pair, said, links in _subjects(ordered, lambda report: report.conflicts_with_other_domains)
    ]
    synergies = [
        Synergy(between=pair, descriptions=said, strength=max(link.strength for link in links))
        for pair, said, links in _subjects(ordered, lambda report: report.synergies_with_other_domains)
    ]
    ranked = sorted((item for report in ordered for item in ranked_of(report)), key=lambda item: -item.priority)
    return Aggregate(
        specialists=tuple(standings),
        absent=tuple(sorted(ranks.keys() - by_name.keys())),
        conflicts=tuple(sorted(conflicts, key=lambda conflict: -severity_rank(conflict.severity))),
        synergies=tuple(sorted(synergies, key=lambda synergy: -synergy.strength)),
        top_recommendations=top(ranked, lambda item: plain(item.title)),
    )


def ranked_of(report: SpecialistReport) -> list[Ranked]:
    items = sorted(report.recommendations, key=lambda item: -item.priority)
    return [Ranked(specialist=report.specialist_name, title=item.title, priority=item.priority) for item in items]


def severity_rank(severity: Severity) -> int:
    return get_args(Severity).index(severity)


def most_severe(links: Iterable[DomainConflict]) -> Severity:
    return max((link.severity for link in links), key=severity_rank)


def top(ranked: Iterable[Ranked], advice: Callable[[Ranked], str]) -> tuple[Ranked, ...]:
    """The first few, with each piece of `advice` once."""
    distinct: dict[str, Ranked] = {}
    for item in ranked:
        distinct.setdefault(advice(item), item)
    return tuple(distinct.values())[:TOP]


def keywords(text: str) -> set[str]:
    return {word[:_STEM] for word in _WORD.findall(text.casefold()) if word not in _FILLER}


def mostly_shared(one: str, other: str) -> bool:
    """Whether over half of the shorter text's keywords are in the other."""
    ours, theirs = keywords(one), keywords(other)
    return 2 * len(ours & theirs) > min(len(ours), len(theirs)) or plain(one) == plain(other)


def closest(description: str, items: Iterable[Ranked]) -> Ranked | None:
    """The first that the description quotes, else that shares the most words with it. None if none shares any."""
    said, words = f" {plain(description)} ", keywords(description)
    stems = words | {word[: _STEM - 1] for word in words}  # so that "shipping" finds "ship"

    def closeness(item: Ranked) -> tuple[bool, int]:
        return f" {plain(item.title)} " in said, len(keywords(item.title) & stems)

    best = max(items, key=closeness, default=None)
    return best if best and any(closeness(best)) else None


def _standing(report: SpecialistReport, level: int, priority: int) -> Standing:
    layer = SubsumptionLayer.of(level)
    return Standing(name=report.specialist_name, layer=layer, priority=priority, confidence=report.confidence_level)


def plain(text: str) -> str:
    """The text without case, extra spacing, the punctuation around words, and words such as "the"."""
    words = (word.strip(_PUNCTUATION) for word in unicodedata.normalize("NFKC", text).casefold().split())
    return " ".join(word for word in words if word and word not in _EMPTY) or text


def _subjects(
    reports: Sequence[SpecialistReport], links_of: Callable[[SpecialistReport], Iterable[LinkT]]
) -> Iterator[tuple[tuple[str, str], dict[str, str], list[LinkT]]]:
    """For each pair and subject: the pair, each side's description, and all the links that are about it."""
    stated: dict[tuple[str, str], dict[str, list[LinkT]]] = defaultdict(dict)
    advice = {report.specialist_name: ranked_of(report) for report in reports}
    for report in reports:
        for link in links_of(report):
            stated[report.specialist_name, link.domain].setdefault(plain(link.description), []).append(link)
    while stated:
        one, other = next(iter(stated))
        ours, theirs = stated.pop((one, other)), stated.pop((other, one), {})
        for our, their in _matched(list(ours), list(theirs), [advice[one], advice.get(other, [])]):
            sides = {one: ours.get(our, []), other: theirs.get(their, [])}
            said = {name: links[0].description for name, links in sides.items() if links}
            yield (one, other), said, sides[one] + sides[other]


def _matched(ours: list[str], theirs: list[str], advice: Sequence[Sequence[Ranked]]) -> list[tuple[str, str]]:
    """Pair up two sides' descriptions of the same subjects, with "" where only one side has one.

    Two models seldom use the same words. If each side names one thing, it is taken to be the same thing; otherwise
    those that share the most words go together. Two that point to different `advice` of one side stay apart.
    """
    if not theirs:
        return [(our, "") for our in ours]
    words = {description: keywords(description) for description in ours + theirs}
    about = {description: [closest(description, side) for side in advice] for description in words}

    def may_be_one(our: str, their: str) -> bool:
        differ = any(one and other and one != other for one, other in zip(about[our], about[their], strict=True))
        return not differ and (len(ours) == len(theirs) == 1 or our == their or bool(words[our] & words[their]))

    close = [(our, their) for our in ours for their in theirs if may_be_one(our, their)]
    partner: dict[str, str] = {}
    for our, their in sorted(close, key=lambda pair: (pair[0] != pair[1], -len(words[pair[0]] & words[pair[1]]))):
        if our not in partner and their not in partner.values():
            partner[our] = their
    alone = [("", their) for their in theirs if their not in partner.values()]
    return [(our, partner.get(our, "")) for our in ours] + alone
