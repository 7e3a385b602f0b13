"""A specialist's report: what a model is asked for, and what is accepted from it."""

from __future__ import annotations

import json
from collections.abc import Collection
from datetime import datetime
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import BeforeValidator, Field, StringConstraints

from runtime._values import Value
from runtime.agents import Doubtful, check_keys, object_in
from runtime.coordination._json_replies import (
    FRACTION,
    Confidence,
    ModelWritten,
    Schema,
    one_of,
    read,
    record,
    several,
    text,
)

Severity = Literal["low", "medium", "high"]
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]

MAX_ITEMS = 20


class Recommendation(Value):
    title: Text
    priority: int = Field(ge=1, le=10, description="1 to 10, higher first")


class DomainSynergy(ModelWritten):
    domain: Text
    description: Text
    strength: float = Field(default=0.5, ge=0, le=1)


class DomainConflict(Value):
    domain: Text
    description: Text
    severity: Annotated[Severity, BeforeValidator(lambda value: str(value).strip().lower())]


class Findings(ModelWritten):
    """The part of a report that the specialist writes."""

    analysis: Text
    recommendations: tuple[Recommendation, ...] = Field(default=(), max_length=MAX_ITEMS)
    synergies_with_other_domains: tuple[DomainSynergy, ...] = Field(default=(), max_length=MAX_ITEMS)
    conflicts_with_other_domains: tuple[DomainConflict, ...] = Field(default=(), max_length=MAX_ITEMS)
    confidence_level: Confidence = 0.8
    requires_cross_consultation: bool = False
    metadata: dict[str, Any] = Field(default_factory=dict)


class SpecialistReport(Findings):
    """Findings, with who reported them, when and on what. That comes from the runtime, never from the model."""

    # With no bound, since a link to a role that repeats has become one to each of its members.
    synergies_with_other_domains: tuple[DomainSynergy, ...] = ()
    conflicts_with_other_domains: tuple[DomainConflict, ...] = ()
    specialist_name: str
    timestamp: datetime
    user_query: str


LinkT = TypeVar("LinkT", DomainSynergy, DomainConflict)


def read_findings(reply: str, name: str, team: Collection[str]) -> Findings:
    """The findings in a reply that `check_findings` has passed."""
    return with_team_spelling(read(Findings, reply), name, team)


def check_findings(reply: str, team: Collection[str]) -> None:
    """Raises ValueError in words for the model."""
    findings, given = read(Findings, reply), json.loads(object_in(reply))
    signature = SpecialistReport.model_fields.keys() - Findings.model_fields.keys()
    check_keys(findings, {"metadata": None} | {key: value for key, value in given.items() if key not in signature})
    check_domains(findings, team)


def check_domains(findings: Findings, team: Collection[str]) -> None:
    """Raises Doubtful for a domain that is outside the team, but may be meant for one of its members."""
    from difflib import get_close_matches

    members = {member.casefold(): member for member in team}
    domains = [link.domain for link in findings.conflicts_with_other_domains]
    domains += (link.domain for link in findings.synergies_with_other_domains)
    for domain in (each[:100] for each in domains if not _members_meant(each, team)):
        named = [member for member in members if member.partition("/")[0] in domain.casefold().split()]
        if close := named or get_close_matches(domain.casefold(), members):
            meant = " or ".join(repr(members[each]) for each in close[:3])
            raise Doubtful(f"{domain!r} is not a specialist of this team; did you mean {meant}?")


def with_team_spelling(findings: Findings, name: str, team: Collection[str]) -> Findings:
    """The findings of `name`, with each member's domain spelt as the team spells it. Other domains stay as they are."""

    def links(stated: tuple[LinkT, ...]) -> tuple[LinkT, ...]:
        meant = ((link, domain) for link in stated for domain in _members_meant(link.domain, team) or [link.domain])
        return tuple(link.model_copy(update={"domain": domain}) for link, domain in meant if domain != name)

    return findings.model_copy(
        update={
            "synergies_with_other_domains": links(findings.synergies_with_other_domains),
            "conflicts_with_other_domains": links(findings.conflicts_with_other_domains),
        }
    )


def _members_meant(domain: str, team: Collection[str]) -> list[str]:
    """The members that a domain names. A role that repeats stands for each of its members."""
    if member := member_named(domain, team):
        return [member]
    return [member for member in team if member_named(domain, [member.partition("/")[0]])]


def member_named(name: str, team: Collection[str]) -> str | None:
    if name in team:
        return name
    return next((member for member in team if member.casefold() == name.strip().removeprefix("@").casefold()), None)


def as_report(findings: Findings, name: str, query: str, at: datetime) -> SpecialistReport:
    return SpecialistReport(**dict(findings), specialist_name=name, timestamp=at, user_query=query)


def findings_schema(others: Collection[str]) -> Schema:
    """The schema for the model. It is tighter than what is accepted, or a small model would go on until cut off."""
    link = {"domain": one_of(others) if others else text(50), "description": text(200)}
    priority = {"type": "integer", "minimum": 1, "maximum": 10}
    return record(
        analysis=text(1000),
        recommendations=several(record(title=text(150), priority=priority), least=1, most=5),
        synergies_with_other_domains=several(record(**link, strength=FRACTION), most=min(len(others), 5)),
        conflicts_with_other_domains=several(
            record(**link, severity=one_of(get_args(Severity))), most=min(len(others) + 2, MAX_ITEMS) if others else 0
        ),
        confidence_level=FRACTION,
        requires_cross_consultation={"type": "boolean"},
    )


def findings_prompt(name: str, others: Collection[str]) -> str:
    return (
        f"You report as the specialist {name}. The other domains are: {', '.join(others) or 'none'}.\n"
        "Reply with only a JSON object: analysis (a few sentences); recommendations (each a title and a priority "
        "from 1 to 10, higher first); synergies_with_other_domains (each a domain, a description and a strength from "
        "0 to 1); conflicts_with_other_domains (each a domain, a description and a severity: low, medium or high); "
        "confidence_level (0 to 1); requires_cross_consultation (true or false)."
    )
