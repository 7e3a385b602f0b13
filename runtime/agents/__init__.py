"""Agents: supervised actors that work on one task each, and carry on from the journal after a crash."""

from runtime.agents._assignment import Assignment, FinalStatus, Outcome, OutputFormat, unfenced
from runtime.agents._limits import Limits
from runtime.agents._role import BUILT_IN_ROLES, Role, RoleName, find_role, with_built_in_roles

__all__ = ["BUILT_IN_ROLES", "Assignment", "FinalStatus", "Limits", "Outcome", "OutputFormat", "Role", "RoleName", "find_role", "unfenced", "with_built_in_roles"]
