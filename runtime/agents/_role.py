"""Roles: what kind of agent to start."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, WrapValidator, model_validator

from runtime._settings import Duration, Names, Objects, Settings, Words, name_of, one_or_many, suggest
from runtime.durable import MAILBOX
from runtime.errors import UsageError
from runtime.subsumption import SubsumptionLayer

ToolSpec = str | Callable[..., Any]

_OF_A_COMMAND = ("cwd", "env", "pass_env")
_NOT_OF_A_COMMAND = (
    "prompt",
    "prompt_function",
    "tools",
    "temperature",
    "can_delegate",
    "delegates",
    "files",
    "memory",
)
_ENDPOINTS_OWN = ("OPENAI_BASE_URL", "OPENAI_API_KEY", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY")


def _check_memory(value: object, validate: Callable[[object], object]) -> object:
    try:
        return validate(value)
    except ValidationError:
        raise ValueError(f'{value!r} is not a kind of memory; write true, false or "session"') from None


def _check_prompt(value: object, validate: Callable[[object], object]) -> object:
    try:
        return validate(value)
    except ValidationError:
        raise ValueError('it must be text, in quotes; for a function, write prompt_function = "module:name"') from None


class Role(Settings):
    """A kind of agent. With no `model` or `tools` a subagent has its parent's; `tools=[]` gives it none.

    `prompt` may be a function of a ToolContext, which a config names as `prompt_function`.

    A `body`, an async function of the task, takes the place of the model loop. After a crash it runs from the top;
    one that takes a `Context` is a workflow, and repeats none of its steps.

    A `command` is another program in that place, which reads the task from stdin and writes its answer to stdout. It
    has the runtime's environment without the runtime's keys, unless they are in `pass_env`; `env` is added to that.
    """

    description: str = ""
    prompt: Annotated[str | Callable[..., str | Awaitable[str]], WrapValidator(_check_prompt)] = ""
    model: Names = ()
    tools: Annotated[tuple[ToolSpec, ...] | None, BeforeValidator(one_or_many)] = None
    can_delegate: bool = False
    delegates: Names | None = None
    level: int = Field(default=5, ge=0)
    priority: int = 0
    cacheable: bool = False
    max_output_tokens: int | None = Field(default=None, gt=0)
    temperature: float | None = Field(default=None, ge=0)
    timeout: Duration | None = None
    files: bool = False
    attachments: bool = True
    memory: Annotated[bool | Literal["session"], WrapValidator(_check_memory)] = False
    mailbox: int = Field(default=MAILBOX, ge=1, le=10_000)
    body: str | Callable[..., Awaitable[object]] | None = None
    prompt_function: str | None = None
    middleware: Objects = ()
    command: Words | None = None
    cwd: Path | None = None
    env: dict[str, str] | None = Field(default=None, repr=False)
    pass_env: Names = ()
    recovery: Literal["continue", "replay"] = "continue"
    idempotent_tools: Names = ()

    @model_validator(mode="after")
    def _has_one_prompt(self) -> Self:
        if self.prompt and self.prompt_function:
            raise ValueError("it has both a prompt and a prompt_function; keep one")
        return self

    @model_validator(mode="after")
    def _fits_its_command(self) -> Self:
        if self.command is None:
            if misplaced := [name for name in _OF_A_COMMAND if getattr(self, name)]:
                raise ValueError(f"`{misplaced[0]}` has no effect without a `command`; add one, or remove it")
            return self
        if self.body:
            raise ValueError("it has both a body and a command; keep one")
        given = {**vars(self), "temperature": self.temperature is not None}
        if unused := [name for name in _NOT_OF_A_COMMAND if given[name]]:
            raise ValueError(f"`{unused[0]}` has no effect beside a `command`, whose program decides that; remove it")
        env = self.env or {}
        if taken := [name for name in (*env, *self.pass_env) if name in _ENDPOINTS_OWN]:
            raise ValueError(f"{taken[0]} leads the command to the runtime; remove it, and set the role's `model`")
        if not (self.command and self.command[0]):
            raise ValueError('`command` must name a program, such as ["node", "agent.js"]')
        if "\0" in "".join((*self.command, *env, *env.values())):
            raise ValueError("neither `command` nor `env` can hold a NUL character")
        if odd := [name for name in env if not name or "=" in name]:
            raise ValueError(f"{odd[0].partition('=')[0]!r} in `env` is not a bare name; give its value apart")
        return self


def is_code(role: Role) -> bool:
    """Whether a body or a command takes the place of its model loop."""
    return bool(role.body or role.command)


def models_to_check(role: Role, models: tuple[str, ...]) -> tuple[str, ...]:
    """Of an agent's models, those that must be usable before it starts. A command may well call no model."""
    return () if role.body or (role.command and not role.model and models == ("local",)) else models


RoleName = Annotated[str, name_of("a role")]

BUILT_IN_ROLES: Mapping[str, Role] = MappingProxyType(
    {
        "researcher": Role(
            description="Finds the facts that bear on a question.",
            prompt="You are a researcher. State the facts that bear on the task, and say which are uncertain.",
        ),
        "analyzer": Role(
            description="Works out causes, patterns and trade-offs.",
            prompt="You are an analyst. Work out the main causes, patterns and trade-offs, then draw a conclusion.",
        ),
        "writer": Role(
            description="Writes clear, finished text.",
            prompt="You are a writer. Produce clear, finished text that does what the task asks.",
        ),
        "critic": Role(
            description="Finds errors, risks and gaps.",
            prompt="You are a critic. Name the most important risks, errors and gaps in the matter at hand.",
        ),
        "synthesizer": Role(
            description="Merges several answers into one.",
            prompt="You merge your colleagues' answers into one answer to the task. Keep only what matters.",
        ),
        "planner": Role(
            description="Breaks a large task into steps and sees them through.",
            prompt="You are a planner. Break a large task into steps, see that each is done, and report the result.",
            can_delegate=True,
            level=20,
        ),
        "coordinator": Role(
            description="Shares a task among specialists and combines their results.",
            prompt="You lead a team of specialists, and you are responsible for the final answer.",
            can_delegate=True,
            level=10,
        ),
    }
)


def with_built_in_roles(roles: Mapping[str, Role]) -> dict[str, Role]:
    """All roles by name. A role named like a built-in one changes only the fields that it sets."""
    merged = dict(roles)
    for name, built_in in BUILT_IN_ROLES.items():
        own = roles.get(name)
        changes = {field: getattr(own, field) for field in own.model_fields_set} if own else {}
        merged[name] = built_in.model_copy(update=changes)
    return merged


def find_role(roles: Mapping[str, Role], name: str) -> Role:
    if name not in roles:
        raise UsageError("unknown_role", f"there is no role {name!r}; {suggest(name, roles)}")
    return roles[name]


def delegates_of(name: str, level: int, roles: Mapping[str, Role]) -> dict[str, Role]:
    """The roles that an agent of that role and level may hand work to: none on a higher layer than its own.

    The exception is the built-in planner, for the coordinator. Tools given to the planner are not the coordinator's
    to use unless its `delegates` say so.
    """
    layer, listed = SubsumptionLayer.of(level), roles[name].delegates if name in roles else None

    def allowed(other: str) -> bool:
        role = roles[other]
        if (name, other) == ("coordinator", "planner") and role.level == BUILT_IN_ROLES[other].level:
            return SubsumptionLayer.of(role.level) <= layer or bool(listed) or not (role.tools or is_code(role))
        return SubsumptionLayer.of(role.level) <= layer

    return {other: roles[other] for other in (roles if listed is None else listed) if other in roles and allowed(other)}
