"""Agents: supervised actors that work on one task each, and carry on from the journal after a crash."""

from runtime.agents._assignment import Assignment, FinalStatus, Outcome, OutputFormat, folded, unfenced
from runtime.agents._budget import SPENT, Claim, DayBudget, Purse, Spend, today
from runtime.agents._conversation import Turn, summary_briefing, turn_name
from runtime.agents._crew import Crew
from runtime.agents._history import History
from runtime.agents._incarnation import AgentContext
from runtime.agents._limits import Limits
from runtime.agents._past import Past
from runtime.agents._role import BUILT_IN_ROLES, Role, RoleName, delegates_of, find_role, with_built_in_roles
from runtime.agents._roster import Roster
from runtime.agents._services import Catalog, Services
from runtime.agents._steps import Todo
from runtime.agents._store import SessionStore
from runtime.agents._task import AgentTask

__all__ = [
    "BUILT_IN_ROLES",
    "SPENT",
    "AgentContext",
    "AgentTask",
    "Assignment",
    "Catalog",
    "Claim",
    "Crew",
    "DayBudget",
    "FinalStatus",
    "History",
    "Limits",
    "Outcome",
    "OutputFormat",
    "Past",
    "Purse",
    "Role",
    "RoleName",
    "Roster",
    "Services",
    "SessionStore",
    "Spend",
    "Todo",
    "Turn",
    "delegates_of",
    "find_role",
    "folded",
    "summary_briefing",
    "today",
    "turn_name",
    "unfenced",
    "with_built_in_roles",
]
