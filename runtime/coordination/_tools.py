"""The five tools with which a lead agent handles specialists' reports.

Filed reports stay in the run's journal, so the model never has to copy one from tool to tool.
"""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Any, cast

from runtime._settings import suggest
from runtime.agents import AgentToolContext, Doubtful
from runtime.coordination._analysis import PRODUCTS, Product, ReportAnalysis
from runtime.coordination._reports import (
    DomainConflict,
    DomainSynergy,
    Findings,
    Recommendation,
    SpecialistReport,
    as_report,
    check_domains,
    member_named,
    with_team_spelling,
)
from runtime.coordination._team import Strategy
from runtime.tools import ToolResult, tool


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
) -> str | ToolResult:
    """File one specialist's report, in place of any earlier one. File them all before the other steps.

    Args:
        specialist_name: The specialist's role. Each `domain` is another specialist's role.
        confidence_level: From 0 to 1.
    """
    team = _team(context)
    if (name := member_named(specialist_name, team)) is None:
        raise ValueError(f"{specialist_name[:100]!r} is not a specialist here; {suggest(specialist_name[:100], team)}")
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
    report = as_report(with_team_spelling(findings, name, team), name, task, now)
    if earlier := context.caller.recorded(_note(context, f"report/{name}"), SpecialistReport):
        await context.caller.record(_note(context, "earlier"), [*_earlier(context), earlier])
    await context.caller.record(_note(context, f"report/{name}"), report)
    try:
        check_domains(findings, team)
    except Doubtful as doubt:
        return ToolResult(f"It is filed, but {doubt} If so, file it again.", is_error=True)
    return report.model_dump_json(exclude={"user_query"})


@tool(idempotent=True)
async def aggregate_results(context: AgentToolContext) -> str:
    """Find the conflicts, synergies and top recommendations in the filed reports."""
    return await _product_json(context, "aggregate")


@tool(idempotent=True)
async def resolve_conflicts(context: AgentToolContext, strategy: Strategy = "hybrid") -> str:
    """Settle each conflict between the filed reports, with a rationale.

    Args:
        strategy: priority_based follows the higher-ranking specialist; consensus_based seeks a compromise;
            hybrid goes by priority where severity is high, and by consensus otherwise.
    """
    await context.caller.record(_note(context, "strategy"), strategy)
    return await _product_json(context, "resolutions")


@tool(idempotent=True)
async def detect_cross_consultation(context: AgentToolContext) -> str:
    """Find which specialists should consult each other, and why."""
    return await _product_json(context, "consultations")


@tool(idempotent=True)
async def generate_unified_response(context: AgentToolContext) -> str:
    """Write one Markdown response from the filed reports, with their conflicts resolved."""
    return (await _produce(context, *PRODUCTS)).response


async def _product_json(context: AgentToolContext, product: Product) -> str:
    return (await _produce(context, product)).json(product)


async def _produce(context: AgentToolContext, *products: Product) -> ReportAnalysis:
    analysis, lead = _analysis(context), context.caller.process
    await analysis.record(context.caller, lead.id, *products)
    absent = analysis.aggregate.absent
    warnings = [f"{lead.name} filed no report of {', '.join(absent)}"] if absent else []
    if context.caller.recorded(f"{lead.id}/resolutions", list) is not None:
        warnings += analysis.warnings if "response" in products else analysis.settlement.warnings
    await context.caller.record(_note(context, "warnings"), warnings)
    return analysis


def _analysis(context: AgentToolContext) -> ReportAnalysis:
    """The analysis of the filed reports. It expects one of each role that the lead asked or has in `delegates`."""
    caller, roles = context.caller, context.caller.run.roles
    reports = {name: caller.recorded(_note(context, f"report/{name}"), SpecialistReport) for name in _team(context)}
    if not (filed := {name: report for name, report in reports.items() if report}):
        raise ValueError("no report has been filed; call format_specialist_message for each specialist first")
    expected = {*filed, *(child.key.role for child in caller.process.children), *(caller.process.role.delegates or ())}
    ranks = {name: (roles[name].level, roles[name].priority) for name in expected if name in roles}
    strategy = cast("Strategy", caller.recorded(_note(context, "strategy"), str) or "hybrid")
    return ReportAnalysis(filed.values(), ranks, strategy, _earlier(context))


def _earlier(context: AgentToolContext) -> list[SpecialistReport]:
    """The reports that others were filed in place of."""
    return context.caller.recorded(_note(context, "earlier"), list[SpecialistReport]) or []


def _team(context: AgentToolContext) -> tuple[str, ...]:
    """The roles that the lead may delegate to."""
    roles = context.caller.run.roles
    return roles[context.caller.process.assignment.role].delegates or tuple(roles)


def _note(context: AgentToolContext, name: str) -> str:
    """The name of one of the lead's notes. A member's later rounds go on with what it filed in its first."""
    first = [context.caller.process, *context.caller.process.continued()][-1]
    return f"{first.id}/{name}"
