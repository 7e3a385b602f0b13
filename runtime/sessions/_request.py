"""A run as it was asked for. It is stored, so a field may be added but never changed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import NonNegativeInt, ValidationError

from runtime._settings import Duration, Settings, suggest
from runtime.agents import Catalog, find_role
from runtime.coordination import Team
from runtime.errors import UsageError
from runtime.model import Message

MAX_NAME_CHARS = 200
PLANNER = "planner"
DEFAULT = "default"


class RunRequest(Settings):
    """With no `role`, `team` or `plan`, the default team gets the task.

    `history` starts a fresh session's conversation, and `instructions` follow the role's prompt.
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
    history: tuple[Message, ...] = ()
    instructions: str = ""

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

    def check(self, catalog: Catalog, teams: Mapping[str, Team]) -> set[str]:
        """Raises UsageError for a request that could only fail. Returns the models that its first agents use."""
        check_text("task", self.task, catalog.limits.task_chars)
        for what, name in (("session", self.session), ("id", self.id)):
            if name is not None:
                check_name(what, name)
        if self.team is not None and self.lead:
            raise UsageError("bad_request", "a team cannot be combined with a role or with planning; choose one")
        if self.output_schema and (self.plan or not self.role):
            raise UsageError("bad_request", "an output model is for one role's answer; name the role")
        if self.history and self.session:
            raise UsageError("bad_request", "a named session keeps its own conversation; leave out the history")
        if self.lead:
            roles, models = [self.lead], set()
        else:
            team = self.find_team(teams)
            team.check(catalog.roles, catalog.search_path)
            roles, models = [member.role for member in team.roles if not member.model], set(team.models)
            roles += [team.closer] if team.closer else []
        default = (self.model,) if self.model else catalog.model
        for role in (find_role(catalog.roles, name) for name in set(roles)):
            models.update(() if role.body else role.model or default)
        return models

    def to_json(self) -> str:
        return self.model_dump_json(exclude_defaults=True, exclude={"id", "history"})


def check_text(what: str, text: str, most: int) -> None:
    if not text.strip():
        raise UsageError(f"empty_{what}", f"the {what} is empty; say what the agents should do")
    if len(text) > most:
        raise UsageError(
            "too_large", f"the {what} has {len(text):,} characters; shorten it, or raise limits.task_chars"
        )
    if not text.isascii():
        _check_encoding(what, text)


def check_name(what: str, name: str) -> None:
    if not name.strip() or len(name) > MAX_NAME_CHARS:
        raise UsageError("bad_request", f"a run's {what} has 1 to {MAX_NAME_CHARS} characters, not {name[:40]!r}")
    if what == "session" and name.startswith("_"):
        raise UsageError("bad_request", f"sessions that start with '_' are the runtime's own; rename {name!r}")
    _check_encoding(what, name)


def _check_encoding(what: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UsageError("bad_request", f"character {error.start} of the {what} is not text; use UTF-8") from None
