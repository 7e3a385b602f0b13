"""A run as it was asked for. It is stored, so a field may be added but never changed."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, NonNegativeInt, ValidationError
from pydantic_core import from_json, to_json

from runtime._attachment import Attachment, blob_name, references
from runtime._on_busy import OnBusy
from runtime._settings import Duration, Settings, suggest
from runtime._values import Value
from runtime.agents import (
    Limits,
    OutputFormat,
    Role,
    RunSettings,
    check_name,
    check_size,
    check_text,
    check_variables,
    find_role,
    models_to_check,
    task_text,
)
from runtime.calls import RunLimits, check_attachments, keep_attachments, split_limits
from runtime.coordination import Team, formatter_of
from runtime.durable import Origin
from runtime.errors import UsageError
from runtime.journal import Share, Write
from runtime.model import Message
from runtime.tools import SearchPath, import_object

PLANNER = "planner"
DEFAULT = "default"
TEAM = "team/"  # starts the target of a run that a team gets, as no role's name can
_DATA_BYTES = 100_000
_INSTRUCTION_CHARS = 1_000_000
_HISTORY_CHARS, _HISTORY_MESSAGES = 16_000_000, 100_000


def _as_json(data: object) -> object:
    """A copy of a run's data, as a restart would read it back."""
    if data is None:
        return None
    if not isinstance(data, Mapping | BaseModel):
        raise ValueError(f'it must be a JSON object, such as {{"tenant": "acme"}}, not {type(data).__name__}')
    try:
        text = to_json(dict(data) if isinstance(data, Mapping) else data, inf_nan_mode="constants")
        if len(text) > _DATA_BYTES:
            raise ValueError(f"it has {len(text):,} bytes, and may have {_DATA_BYTES:,}")
        return from_json(b"[[[[%b]]]]" % text, allow_inf_nan=False)[0][0][0][0] or None  # it is stored inside others
    except ValueError as error:
        raise ValueError(f"{error}; give it plain ids and settings, and keep the rest in deps") from None


RunData = Annotated[dict[str, Any] | None, BeforeValidator(_as_json)]


def _as_messages(history: object) -> list[Message]:
    remedy = 'give a list of ("user" or "assistant", text) pairs'
    if not isinstance(history, list | tuple):
        raise ValueError(f"{remedy}, not {type(history).__name__}")
    messages = []
    for number, turn in enumerate(history, 1):
        match turn:
            case Message(role="user" | "assistant", tool_calls=()):
                messages.append(turn)
            case ["user" | "assistant" as role, str(text)]:
                messages.append(Message(role=role, text=text))
            case ["user" | "assistant" as role, str(text), [*attached]] if all(type(x) is Attachment for x in attached):
                messages.append(Message(role=role, text=text, attachments=tuple(attached)))
            case _:
                raise ValueError(f"turn {number} is not a user's or an assistant's text; {remedy}")
    return messages


class RoleChange(Value):
    """What a fork has in the place of a role's own."""

    prompt: str | None = None
    model: str | None = None

    def applied_to(self, role: Role) -> Role:
        prompt = {} if self.prompt is None else {"prompt": self.prompt, "prompt_function": None}
        return role.model_copy(update={**prompt, "model": (self.model,) if self.model else role.model})


class RunRequest(Settings):
    """A task, and who gets it. With no `role`, `team` or `plan`, that is the default team.

    `history` starts a fresh session's conversation, and `instructions` follow the role's prompt. `files` go into
    the session before any agent starts. `data` is for the user's code, and no model sees it.
    Only a retry or a fork has an `origin`, and only a fork makes `role_changes`.
    Once it is accepted, `on_busy` is None unless it takes turns.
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
    on_busy: OnBusy | None = None
    output_schema: dict[str, Any] | None = None
    output_class: str | None = None
    arrived: float = 0
    history: Annotated[tuple[Message, ...], BeforeValidator(_as_messages)] = ()
    instructions: str = ""
    files: dict[str, str] | None = None
    data: RunData = None
    attachments: tuple[Attachment, ...] = ()
    account: str | None = None
    limits: RunLimits = None
    origin: Origin | None = None
    role_changes: dict[str, RoleChange] | None = None

    @classmethod
    def of(cls, **fields: object) -> RunRequest:
        """As the constructor, but it raises UsageError in the place of pydantic's error."""
        if not isinstance(task := fields.get("task", ""), str):
            task_text(task)  # type: ignore[arg-type]
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            problem = error.errors()[0]
            why = problem["msg"].removeprefix("Value error, ")
            raise UsageError("bad_request", f"{problem['loc'][0]}: {why}") from None

    @property
    def lead(self) -> str | None:
        """The role that gets the task, unless a team does."""
        return self.role or (PLANNER if self.plan else None)

    @property
    def team_name(self) -> str | None:
        """The name of the team that gets the task. None if a role does, or a team that is given in full."""
        if self.lead or isinstance(self.team, Team):
            return None
        return DEFAULT if self.team is None else self.team

    @property
    def target(self) -> str:
        """Who gets the task, as the journal is searched by it."""
        return self.lead or TEAM + (self.team_name or "")

    def needs(self) -> set[str]:
        """What a replica must offer to begin it."""
        if isinstance(self.team, Team):
            return {role for role in (*(member.role for member in self.team.roles), self.team.closer) if role}
        return {self.target}

    def find_team(self, teams: Mapping[str, Team]) -> Team:
        if isinstance(self.team, Team):
            return self.team
        name = self.team_name or ""
        if name not in teams:
            raise UsageError("unknown_team", f"there is no team {name!r}; {suggest(name, teams)}")
        return teams[name]

    def check(self, limits: Limits) -> None:
        """Raises UsageError for a request that could only fail."""
        if self.limits:
            limits = split_limits(limits, self.limits)[0]
            if self.account is None and (daily := [name for name in self.limits if name.endswith("_per_day")]):
                raise UsageError("bad_request", f"limits: a run's {daily[0]} counts against its account; give it one")
        check_text("task", self.task, limits.task_chars, may_be_empty=bool(self.attachments))
        if self.attachments or self.history:
            self._check_attachments(limits)
        check_size("instructions", self.instructions, max(_INSTRUCTION_CHARS, limits.task_chars))
        check_size("history", "".join(message.text for message in self.history), _HISTORY_CHARS)
        if len(self.history) > _HISTORY_MESSAGES:
            raise UsageError("too_large", f"a history has at most {_HISTORY_MESSAGES:,} messages; leave out the oldest")
        for what, name in (("session", self.session), ("id", self.id), ("account", self.account)):
            if name is not None:
                check_name(what, name)
        if self.team is not None and self.lead:
            raise UsageError("bad_request", "a team cannot be combined with a role or with planning; choose one")
        if self.history and self.session:
            raise UsageError("bad_request", "a named session keeps its own conversation; leave out the history")

    def _check_attachments(self, limits: Limits) -> None:
        for attachments in (self.attachments, *(message.attachments for message in self.history)):
            check_attachments(attachments, limits, loaded=self.origin is None)
        if any(message.attachments and message.role == "assistant" for message in self.history):
            raise UsageError("bad_attachment", "an assistant's message cannot hold attachments; put them in a user's")

    def stored_apart(self, run: str, session: str) -> tuple[RunRequest, list[Write]]:
        """The request with references in the place of its attachments, and the writes that store their bytes."""
        earlier = [each for message in self.history for each in message.attachments]
        if not (self.attachments or earlier):
            return self, []
        history = tuple(x.model_copy(update={"attachments": references(x.attachments)}) for x in self.history)
        bare = self.model_copy(update={"attachments": references(self.attachments), "history": history})
        shares = (Share(session, blob_name(each), run) for each in earlier)
        return bare, [*keep_attachments(run, (*self.attachments, *earlier)), *shares]

    def output_format(self, search_path: SearchPath) -> OutputFormat | None:
        """The answer's format: by its class, if that can be imported and is unchanged; else by its schema."""
        with suppress(UsageError, AttributeError):
            found = self.output_class and OutputFormat.of(import_object(self.output_class, search_path))
            if found and found.schema == self.output_schema:
                return found
        return OutputFormat.of_schema(self.output_schema) if self.output_schema else None

    def roles(self, settings: RunSettings) -> Mapping[str, Role]:
        """The roles, with a fork's changes."""
        if not (changes := self.role_changes):
            return settings.roles
        return {name: changes[name].applied_to(x) if name in changes else x for name, x in settings.roles.items()}

    def models(self, settings: RunSettings, teams: Mapping[str, Team]) -> set[str]:
        """The models of its first agents. Raises UsageError for a role, a team or a variable that is missing."""
        if self.lead:
            roles, models = [self.lead], set()
        else:
            team = self.find_team(teams)
            team.check(settings.roles, settings.search_path)
            roles, models = [member.role for member in team.roles if not member.model], set(team.models)
            roles += filter(None, [team.closer, formatter_of(team) if self.output_schema else None])
        default = (self.model,) if self.model else settings.model
        for role in (find_role(self.roles(settings), name) for name in set(roles)):
            check_variables(role)
            models.update(models_to_check(role, role.model or default))
        return models

    def to_json(self) -> str:
        try:
            return self.model_dump_json(exclude_defaults=True, exclude={"id", "history"})
        except ValueError as error:
            raise UsageError("bad_request", f"the request cannot be stored as JSON, in UTF-8: {error}") from None
