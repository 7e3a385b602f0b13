"""The five specialist steps as tools for a lead agent.

Filed reports stay in the run's journal, so the model never has to copy one from tool to tool.
"""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Any, cast

from runtime.agents import AgentToolContext
from runtime.coordination._analysis import PRODUCTS, Product, ReportAnalysis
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
    context: AgentToolContext,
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
    task, now = context.caller.process.assignment.task, datetime.fromtimestamp(context.caller.now(), UTC)
    report = signed(among(findings, name, team), name, task, now)
    await context.caller.record(_note(context, f"report/{name}"), report)
    return report.model_dump_json(exclude={"user_query"})


@tool(idempotent=True)
async def aggregate_results(context: AgentToolContext) -> str:
    """Find the conflicts, synergies and top recommendations in the filed reports."""
    return await _step(context, "aggregate")


@tool(idempotent=True)
async def resolve_conflicts(context: AgentToolContext, strategy: Strategy = "hybrid") -> str:
    """Settle each conflict between the filed reports, with a rationale.

    Args:
        strategy: priority_based follows the higher-ranking specialist; consensus_based seeks a compromise;
            hybrid goes by priority where severity is high, and by consensus otherwise.
    """
    await context.caller.record(_note(context, "strategy"), strategy)
    return await _step(context, "resolutions")


@tool(idempotent=True)
async def detect_cross_consultation(context: AgentToolContext) -> str:
    """Find which specialists should consult each other, and why."""
    return await _step(context, "consultations")


@tool(idempotent=True)
async def generate_unified_response(context: AgentToolContext) -> str:
    """Write one Markdown response from the filed reports, with their conflicts resolved."""
    analysis = _analysis(context)
    await analysis.record(context.caller, context.caller.process.id, *PRODUCTS)
    return analysis.response


async def _step(context: AgentToolContext, product: Product) -> str:
    analysis = _analysis(context)
    await analysis.record(context.caller, context.caller.process.id, product)
    return analysis.json(product)


def _analysis(context: AgentToolContext) -> ReportAnalysis:
    caller, roles = context.caller, context.caller.run.roles
    reports = {name: caller.recorded(_note(context, f"report/{name}"), SpecialistReport) for name in _team(context)}
    if not (filed := {name: report for name, report in reports.items() if report}):
        raise ValueError("no report has been filed; call format_specialist_message for each specialist first")
    ranks = {name: (roles[name].level, roles[name].priority) for name in filed}
    strategy = cast("Strategy", caller.recorded(_note(context, "strategy"), str) or "hybrid")
    return ReportAnalysis(filed.values(), ranks, strategy)


def _team(context: AgentToolContext) -> tuple[str, ...]:
    """The roles that the lead may delegate to."""
    roles = context.caller.run.roles
    return roles[context.caller.process.assignment.role].delegates or tuple(roles)


def _note(context: AgentToolContext, name: str) -> str:
    return f"{context.caller.process.id}/{name}"
