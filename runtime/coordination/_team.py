"""A team as the user declares it: who is in it, and how their answers become one."""

from __future__ import annotations

import inspect
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import reduce
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from runtime._settings import Duration, Names, Settings, one_or_many, suggest
from runtime.errors import UsageError
from runtime.tools import SearchPath, import_object

Strategy = Literal["hybrid", "priority_based", "consensus_based"]

POLICIES = ("merge", "best_of", "quorum", "first", "all", "resolve")
DEFAULT_JUDGE = "critic"
DEFAULT_FORMATTER = "synthesizer"
MAX_SPECIALISTS = 64  # each one's schema names all the others
_POLICY_OF = {
    "synthesizer": "merge",
    "judge": "best_of",
    "score": "best_of",
    "quorum": "quorum",
    "agree": "quorum",
    "weighted": "quorum",
    "strategy": "resolve",
    "consult": "resolve",
    "arbiter": "resolve",
}


def _function(value: object) -> object:
    if callable(value) or (isinstance(value, str) and ":" in value):
        return value
    raise ValueError(f'{value!r} is neither a function nor "module:function"')


def _policy(value: object) -> object:
    if isinstance(value, str) and ":" not in value:
        return _one_of(value, POLICIES, "policy")
    return _function(value)


def _one_of(value: object, known: Collection[str], what: str) -> str:
    name = str(value).strip().lower()
    if name not in known:
        raise ValueError(f"there is no {what} {value!r}; {suggest(name, known)}")
    return name


def import_path(function: object) -> str:
    """As "module:name", with the name in angle brackets if importing it would not give this function."""
    if isinstance(function, str):
        return function
    module, name = getattr(function, "__module__", ""), getattr(function, "__qualname__", "")
    found: object = reduce(lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module))
    return f"{module}:{name}" if found == function else f"{module}:<{name or type(function).__name__}>"


_AS_IMPORT_PATH = PlainSerializer(import_path, return_type=str, when_used="json")
Function = Annotated[str | Callable[..., Any], PlainValidator(_function), _AS_IMPORT_PATH]


class Member(Settings):
    """A seat in a team. `prompt` is added to its role's, `model` replaces its role's, and `subtask` is its task.

    The policy waits for one that is `required`, and the run fails if it gives no answer. A quorum must include it.
    """

    role: str
    prompt: str = ""
    model: Names = ()
    subtask: str = ""
    required: bool = False

    @model_validator(mode="before")
    @classmethod
    def _from_a_name(cls, value: object) -> object:
        return {"role": value} if isinstance(value, str) else value


class Team(Settings):
    """Agents that work on one task. A function may be given as itself or as "module:function".

    Attributes:
        roles: The members. A role may repeat, and each gets the next index.
        policy: One of POLICIES, or `policy(answers, pending) -> str | None`, which is asked as each member ends.
        order: "layered" runs the highest layer first, so that a suppression saves the lower layers' calls.
        deadline: For all rounds together. Members get four fifths of it when another role follows them. The
            default stands still while a member's durable code sleeps or waits for a message.
        rounds: From the second on, members see what the round before came to.
        synthesizer: The role that merges; without one, answers are joined.
        judge: The role that picks the best answer, unless `score(answer) -> float` does.
        quorum: How many must agree; by default more than half of the team.
        agree: `agree(a, b) -> bool`; by default answers agree if they differ only in case and spacing.
        weighted: Members state a confidence from 0 to 1, and that is what their vote counts for.
        strategy: How conflicts between specialists are resolved.
        consult: The most rounds in which specialists see each other's reports and revise their own.
        arbiter: The role that says which recommendations each conflict is about; without one, words are matched.
    """

    roles: Annotated[tuple[Member, ...], BeforeValidator(one_or_many)]
    policy: Annotated[str | Callable[..., Any], PlainValidator(_policy), _AS_IMPORT_PATH] = "merge"
    order: Literal["parallel", "layered"] = "parallel"
    deadline: Annotated[Duration, Field(gt=0)] = 3600.0
    rounds: int = Field(default=1, ge=1, le=100)
    synthesizer: str | None = None
    judge: str | None = None
    score: Function | None = None
    quorum: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    agree: Function | None = None
    weighted: bool = False
    strategy: Annotated[Strategy, BeforeValidator(lambda v: _one_of(v, get_args(Strategy), "strategy"))] = "hybrid"
    consult: int = Field(default=0, ge=0, le=5)
    arbiter: str | None = None

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        if not self.roles:
            raise ValueError("a team needs at least one role")
        for option, policy in _POLICY_OF.items():
            if self.policy != policy and getattr(self, option) != type(self).model_fields[option].default:
                raise ValueError(f'{option} has no effect here; remove it, or set policy = "{policy}"')
        if self.judge and self.score:
            raise ValueError("best_of takes a judge or a score function, not both")
        if self.quorum and self.quorum > len(self.roles):
            raise ValueError(f"a quorum of {self.quorum:g} cannot be reached by {len(self.roles)}; lower it")
        if self.policy == "resolve" and len(self.roles) > MAX_SPECIALISTS:
            raise ValueError(f"resolve takes at most {MAX_SPECIALISTS} specialists, not {len(self.roles)}")
        return self

    @model_serializer(mode="wrap")
    def _with_set_deadline(self, serialize: SerializerFunctionWrapHandler) -> Any:
        """Keep a deadline that is set, even if it is as long as the default: only the default stands still."""
        return serialize(self) | ({"deadline": self.deadline} if "deadline" in self.model_fields_set else {})

    @property
    def models(self) -> tuple[str, ...]:
        """Those that members name for themselves."""
        return tuple(dict.fromkeys(model for member in self.roles for model in member.model))

    @property
    def closer(self) -> str | None:
        """The role that follows the members, if one does: the judge, the synthesizer or the arbiter."""
        if self.policy == "best_of" and not self.score:
            return self.judge or DEFAULT_JUDGE
        return self.synthesizer or self.arbiter

    def check(self, roles: Collection[str], search_path: SearchPath = None) -> None:
        """Raise UsageError if the team names a role that is not in `roles`, or a function that cannot be imported."""
        for role in dict.fromkeys([*(member.role for member in self.roles), self.closer]):
            if role is not None and role not in roles:
                raise UsageError("unknown_role", f"the team names an unknown role {role!r}; {suggest(role, roles)}")
        with_functions(self, search_path)

    def to_json(self) -> str:
        """For `model_validate_json`. Raises UsageError for a function that has no import path, such as a lambda."""
        for option, function in _functions(self):
            if import_path(function).endswith(">"):
                problem = f"the team's {option} function could not be imported after a restart"
                raise UsageError("bad_team", f"{problem}; define it at the top of a module")
        return self.model_dump_json(exclude_defaults=True)


def picks_an_answer(team: Team) -> bool:
    """Whether the team's answer is one member's own words."""
    return team.policy in ("first", "best_of", "quorum") and not team.weighted


def formatter_of(team: Team) -> str | None:
    """The role that writes the team's answer in an output format, unless its members do."""
    return None if picks_an_answer(team) else team.synthesizer or DEFAULT_FORMATTER


def with_functions(team: Team, search_path: SearchPath) -> Team:
    """The team with each "module:function" imported."""
    functions = {}
    for option, given in _functions(team):
        functions[option] = function = import_object(given, search_path) if isinstance(given, str) else given
        if not callable(function) or inspect.iscoroutinefunction(function):
            problem = f"must be a function that is not async, which {import_path(given)!r} is not"
            raise UsageError("bad_team", f"the team's {option} {problem}")
    return team.model_copy(update=functions)


def as_begun(stored: object, now: Team | None) -> Team:
    """A named team as a run began with it. Its functions are code, like tools, so they are those that it has now."""
    team, functions = Team.model_validate(stored), dict(_functions(now)) if now else {}
    return team.model_copy(update={option: functions.get(option, begun) for option, begun in _functions(team)})


def seats(team: Team) -> list[tuple[Member, int]]:
    """Each member, with its number among those of its role."""
    taken: Counter[str] = Counter()
    numbered = []
    for member in team.roles:
        numbered.append((member, taken[member.role]))
        taken[member.role] += 1
    return numbered


def _functions(team: Team) -> Iterator[tuple[str, object]]:
    for option in ("policy", "score", "agree"):
        if (function := getattr(team, option)) not in (None, *POLICIES):
            yield option, function


DEFAULT_TEAM = Team(roles=("researcher", "analyzer", "critic"), synthesizer="synthesizer")
