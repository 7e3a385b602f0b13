"""Teams and plans: one task shared among several agents, and their answers made one.

team = Team(roles=["researcher"] * 5, policy="quorum", quorum=3, deadline="2m")
result = await runtime.run("Is 2027 prime? Answer yes or no.", team=team)
"""

from typing import TYPE_CHECKING

from runtime._lazy import lazy_exports
from runtime.coordination._context import NOT_NEEDED, CoordinatorContext
from runtime.coordination._outcome import MemberResult, TeamOutcome, failed
from runtime.coordination._team import DEFAULT_TEAM, Member, Team, as_begun, formatter_of, import_path

if TYPE_CHECKING:
    from runtime.coordination._coordinate import coordinate
    from runtime.coordination._planning import planned_roles, run_plan
    from runtime.coordination._reports import SpecialistReport
    from runtime.coordination._tools import (
        aggregate_results,
        detect_cross_consultation,
        format_specialist_message,
        generate_unified_response,
        resolve_conflicts,
    )
else:  # a program that runs only roles never loads them
    _TOOLS = (
        "aggregate_results detect_cross_consultation format_specialist_message generate_unified_response "
        "resolve_conflicts"
    )
    __getattr__ = lazy_exports(
        __name__,
        {
            "_coordinate": "coordinate",
            "_planning": "planned_roles run_plan",
            "_reports": "SpecialistReport",
            "_tools": _TOOLS,
        },
    )

__all__ = [
    "DEFAULT_TEAM",
    "NOT_NEEDED",
    "CoordinatorContext",
    "Member",
    "MemberResult",
    "SpecialistReport",
    "Team",
    "TeamOutcome",
    "aggregate_results",
    "as_begun",
    "coordinate",
    "detect_cross_consultation",
    "failed",
    "format_specialist_message",
    "formatter_of",
    "generate_unified_response",
    "import_path",
    "planned_roles",
    "resolve_conflicts",
    "run_plan",
]  # fmt: skip
