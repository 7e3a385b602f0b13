"""The five specialist steps as tools for a lead agent.

Filed reports stay in the run's journal, so the model never has to copy one from tool to tool.
"""

from __future__ import annotations

import json
from datetime import UTC, datetime
from typing import Any

from runtime.agents import AgentContext
from runtime.coordination._conference import PRODUCTS, Conference, Product
from runtime.coordination._reports import (
    DomainConflict,
    DomainSynergy,
    Findings,
    Recommendation,
    SpecialistReport,
    among,
    member_named,
    signed,
)
from runtime.coordination._team import Strategy
from runtime.tools import tool


@tool(idempotent=True)
async def format_specialist_message(
    context: AgentContext,
    specialist_name: str,
    analysis: str,
    recommendations: tuple[Recommendation, ...] = (),
    synergies_with_other_domains: tuple[DomainSynergy, ...] = (),
    conflicts_with_other_domains: tuple[DomainConflict, ...] = (),
    confidence_level: float = 0.8,
    requires_cross_consultation: bool = False,
    metadata: dict[str, Any] | None = None,
) -> str:
    """File one specialist's report, in place of any earlier one. File them all before the other steps.

    Args:
        specialist_name: The specialist's role. Each `domain` is another specialist's role.
        confidence_level: From 0 to 1.
    """
    team = _team(context)
    name = member_named(specialist_name, team)
    findings = Findings(
        analysis=analysis,
        recommendations=recommendations,
        synergies_with_other_domains=synergies_with_other_domains,
        conflicts_with_other_domains=conflicts_with_other_domains,
        confidence_level=confidence_level,
        requires_cross_consultation=requires_cross_consultation,
        metadata=metadata or {},
    )
    report = signed(among(findings, name, team), name, context.assignment.task, datetime.now(UTC))
    await context.crew.record(_note(context, f"report/{name}"), report.model_dump_json())
    return report.model_dump_json(exclude={"user_query"})


@tool(idempotent=True)
async def aggregate_results(context: AgentContext) -> str:
    """Find the conflicts, synergies and top recommendations in the filed reports."""
    return await _step(context, "aggregate")


@tool(idempotent=True)
async def resolve_conflicts(context: AgentContext, strategy: Strategy = "hybrid") -> str:
    """Settle each conflict between the filed reports, with a rationale.

    Args:
        strategy: priority_based follows the higher-ranking specialist; consensus_based seeks a compromise;
            hybrid goes by priority where severity is high, and by consensus otherwise.
    """
    await context.crew.record(_note(context, "strategy"), json.dumps(strategy))
    return await _step(context, "resolutions")


@tool(idempotent=True)
async def detect_cross_consultation(context: AgentContext) -> str:
    """Find which specialists should consult each other, and why."""
    return await _step(context, "consultations")


@tool(idempotent=True)
async def generate_unified_response(context: AgentContext) -> str:
    """Write one Markdown response from the filed reports, with their conflicts resolved."""
    conference = _conference(context)
    await conference.record(context.crew, context.assignment.id, *PRODUCTS)
    return conference.response


async def _step(context: AgentContext, product: Product) -> str:
    conference = _conference(context)
    await conference.record(context.crew, context.assignment.id, product)
    return conference.json(product)


def _conference(context: AgentContext) -> Conference:
    crew = context.crew
    filed = {name: note for name in _team(context) if (note := crew.note(_note(context, f"report/{name}")))}
    if not filed:
        raise ValueError("no report has been filed; call format_specialist_message for each specialist first")
    ranks = {name: (crew.roles[name].level, crew.roles[name].priority) for name in filed}
    strategy = json.loads(crew.note(_note(context, "strategy")) or '"hybrid"')
    return Conference(map(SpecialistReport.model_validate_json, filed.values()), ranks, strategy)


def _team(context: AgentContext) -> tuple[str, ...]:
    """The roles that the lead may delegate to."""
    roles = context.crew.roles
    return roles[context.assignment.role].delegates or tuple(roles)


def _note(context: AgentContext, name: str) -> str:
    return f"{context.assignment.id}/{name}"
