"""Teams: one task fanned out to several agents, and their answers made one."""

from runtime.coordination._outcome import MemberResult, TeamOutcome
from runtime.coordination._team import DEFAULT_TEAM, Member, Team

__all__ = ["DEFAULT_TEAM", "Member", "MemberResult", "Team", "TeamOutcome"]
