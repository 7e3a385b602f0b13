"""A run as it was asked for. It is stored, so a field may be added but never changed."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic import NonNegativeInt, ValidationError

from runtime._settings import Duration, Settings, suggest
from runtime.agents import Limits, OutputFormat, RunSettings, check_name, check_size, check_text, find_role
from runtime.coordination import Team
from runtime.errors import UsageError
from runtime.model import Message
from runtime.tools import SearchPath, import_object

PLANNER = "planner"
DEFAULT = "default"
_INSTRUCTION_CHARS = 1_000_000
_HISTORY_CHARS, _HISTORY_MESSAGES = 16_000_000, 100_000


class RunRequest(Settings):
    """With no `role`, `team` or `plan`, the default team gets the task.

    `history` starts a fresh session's conversation, and `instructions` follow the role's prompt. `files` go into
    the session before any agent starts.
    """

    task: str
    role: str | None = None
    team: str | Team | None = None
    session: str | None = None
    id: str | None = None
    model: str | None = None
    plan: bool = False
    depth: NonNegativeInt | None = None
    timeout: Duration | None = None
    output_schema: dict[str, Any] | None = None
    output_class: str | None = None
    arrived: float = 0
    history: tuple[Message, ...] = ()
    instructions: str = ""
    files: dict[str, str] | None = None

    @classmethod
    def of(cls, **fields: object) -> RunRequest:
        """Raises UsageError, where the constructor raises pydantic's error."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            problem = error.errors()[0]
            raise UsageError("bad_request", f"{problem['loc'][0]}: {problem['msg']}") from None

    @property
    def lead(self) -> str | None:
        """The role that gets the task, unless a team does."""
        return self.role or (PLANNER if self.plan else None)

    @property
    def team_name(self) -> str | None:
        """None if a role gets the task, or a team that is given in full."""
        if self.lead or isinstance(self.team, Team):
            return None
        return DEFAULT if self.team is None else self.team

    def find_team(self, teams: Mapping[str, Team]) -> Team:
        if isinstance(self.team, Team):
            return self.team
        name = self.team_name or ""
        if name not in teams:
            raise UsageError("unknown_team", f"there is no team {name!r}; {suggest(name, teams)}")
        return teams[name]

    def check(self, limits: Limits) -> None:
        """Raises UsageError for a request that could only fail."""
        check_text("task", self.task, limits.task_chars)
        check_size("instructions", self.instructions, max(_INSTRUCTION_CHARS, limits.task_chars))
        check_size("history", "".join(message.text for message in self.history), _HISTORY_CHARS)
        if len(self.history) > _HISTORY_MESSAGES:
            raise UsageError("too_large", f"a history has at most {_HISTORY_MESSAGES:,} messages; leave out the oldest")
        for what, name in (("session", self.session), ("id", self.id)):
            if name is not None:
                check_name(what, name)
        if self.team is not None and self.lead:
            raise UsageError("bad_request", "a team cannot be combined with a role or with planning; choose one")
        if self.output_schema and (self.plan or not self.role):
            raise UsageError("bad_request", "an output model is for one role's answer; name the role")
        if self.history and self.session:
            raise UsageError("bad_request", "a named session keeps its own conversation; leave out the history")

    def output_format(self, search_path: SearchPath) -> OutputFormat | None:
        """By the answer's class, if that can be imported and is unchanged; else by its schema."""
        with suppress(UsageError, AttributeError):
            found = self.output_class and OutputFormat.of(import_object(self.output_class, search_path))
            if found and found.schema == self.output_schema:
                return found
        return OutputFormat.of_schema(self.output_schema) if self.output_schema else None

    def models(self, settings: RunSettings, teams: Mapping[str, Team]) -> set[str]:
        """Those that its first agents use. Raises UsageError for a role or a team that is missing."""
        if self.lead:
            roles, models = [self.lead], set()
        else:
            team = self.find_team(teams)
            team.check(settings.roles, settings.search_path)
            roles, models = [member.role for member in team.roles if not member.model], set(team.models)
            roles += [team.closer] if team.closer else []
        default = (self.model,) if self.model else settings.model
        for role in (find_role(settings.roles, name) for name in set(roles)):
            models.update(() if role.body else role.model or default)
        return models

    def to_json(self) -> str:
        try:
            return self.model_dump_json(exclude_defaults=True, exclude={"id", "history"})
        except ValueError as error:
            raise UsageError("bad_request", f"the request cannot be stored as JSON, in UTF-8: {error}") from None
