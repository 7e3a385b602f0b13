"""A function with a schema and the options for running it."""

from __future__ import annotations

import functools
import inspect
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import timedelta
from types import MethodType
from typing import Any, Generic, Literal, TypedDict, Unpack, overload

from pydantic_core import CoreSchema, core_schema
from typing_extensions import ParamSpec, TypeVar

from runtime._settings import parse_duration
from runtime.errors import UsageError
from runtime.model import ToolSchema
from runtime.tools._signature import InvalidArguments, Signature, underlying

P = ParamSpec("P", default=...)
R = TypeVar("R", default=Any)

DEFAULT_TIMEOUT = 300.0
VALID_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")  # what every model API accepts


@dataclass(frozen=True, eq=False)
class Tool(Generic[P, R]):
    """A function that a model may call, made by `tool`. Calling it yourself skips validation, timeout and isolation."""

    function: Callable[P, R]
    name: str
    description: str
    signature: Signature = field(repr=False)
    parameters: dict[str, Any] | None = field(default=None, repr=False)
    """The JSON schema that the model is shown, if that is not the signature's."""
    idempotent: bool = False
    timeout: float | None = DEFAULT_TIMEOUT
    isolate: Literal["process"] | None = None
    approval: bool = False
    serial: bool = False
    timeout_is_set: bool = False

    def __post_init__(self) -> None:
        vars(self).update(__wrapped__=self.function, __name__=self.name, __doc__=self.description)

    @functools.cached_property
    def schema(self) -> ToolSchema:
        parameters = self.signature.schema if self.parameters is None else self.parameters
        return ToolSchema(name=self.name, description=self.description, parameters=parameters)

    @property
    def is_async(self) -> bool:
        return self.signature.is_async

    def check(self, arguments: str) -> str | None:
        """Why this JSON text is no valid call, in words for the model; None if it is one."""
        try:
            self.signature.validate(arguments)
        except InvalidArguments as problem:
            return f"{self.name} was not run: invalid arguments: {problem}"
        return None

    @staticmethod
    def inside(function: Callable[..., Any]) -> Tool | None:
        inner = underlying(inspect.unwrap(underlying(function), stop=lambda wrapped: isinstance(wrapped, Tool)))
        return inner if isinstance(inner, Tool) else None

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Tool[..., R]:
        """Lets `@tool` decorate a method: each instance has a tool without the `self` parameter."""
        if instance is None or not hasattr(self.function, "__get__"):
            return self
        method = self.function.__get__(instance, owner)
        signature = Signature(method, self.name) if isinstance(method, MethodType) else self.signature
        return replace(self, function=method, signature=signature, parameters=None)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: object, handler: object) -> CoreSchema:
        return core_schema.is_instance_schema(cls)


class _Options(TypedDict, total=False):
    """The keyword options of `tool`."""

    name: str
    description: str
    idempotent: bool
    timeout: float | str | timedelta | None
    isolate: Literal["process"] | None
    approval: bool
    serial: bool


@overload
def tool(function: Callable[P, R], /, **options: Unpack[_Options]) -> Tool[P, R]: ...
@overload
def tool(**options: Unpack[_Options]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Unpack[_Options]) -> Any:
    """Give a function options as a tool: `@tool`, `@tool(timeout="10s")` or `tool(function, approval=True)`.

    Args:
        name: What the model calls it; by default the function's name.
        description: What the model reads about it; by default the docstring.
        idempotent: A call that a crash interrupted may be run again.
        timeout: Seconds or a duration such as "10s", 5 minutes by default; None for no limit.
        isolate: "process" runs it in another process, which a timeout or a cancel kills.
        approval: Each call waits for an operator's `approve` or `deny`.
        serial: The calls of serial tools in one reply run one at a time, in the model's order.

    Raises:
        UsageError: An option is wrong, or a parameter cannot be described in JSON.
    """
    if function is None:
        return functools.partial(tool, **options)
    if not callable(function):
        raise UsageError("bad_tool", f"a tool is a function, not {function!r}; options go by keyword: tool(name=...)")
    made = _with_options(function, options)
    _ = made.schema  # a parameter that JSON cannot describe is refused now, and not at the first call
    return made


def built_in_tool(**options: Unpack[_Options]) -> Callable[[Callable[P, R]], Tool[P, R]]:
    """`tool` for our own. Their schemas are made at first use, since most programs use few of them."""
    return functools.partial(_with_options, options=options)


def _with_options(function: Callable[..., Any], options: _Options) -> Any:
    name = options.get("name") or name_of(function)
    _check_options(name, options)
    base = function if isinstance(function, Tool) else _plain_tool(function, name)
    if base.signature.is_durable and (options.get("isolate") or not base.is_async):
        why = (
            "takes a Context, so it must be async and not isolated; run such work with ctx.step, or take a ToolContext"
        )
        raise UsageError("bad_tool", f"tool {name!r} {why}")
    return replace(
        base,
        name=name,
        description=options.get("description", base.description),
        idempotent=options.get("idempotent", base.idempotent),
        timeout=_seconds(name, options.get("timeout", base.timeout)),
        isolate=options.get("isolate", base.isolate),
        approval=options.get("approval", base.approval),
        serial=options.get("serial", base.serial),
        timeout_is_set=base.timeout_is_set or "timeout" in options,
    )


def _plain_tool(function: Callable[..., Any], name: str) -> Tool:
    signature = Signature(function, name)
    if inner := Tool.inside(function):  # a tool must not shed its approval or isolation under a partial or a decorator
        return replace(inner, function=function, name=name, signature=signature, parameters=None)
    return Tool(function, name, signature.description, signature)


def name_of(function: Callable[..., Any]) -> str:
    inner = underlying(function)
    return getattr(function, "__name__", None) or getattr(inner, "__name__", type(inner).__name__)


def _check_options(name: str, options: _Options) -> None:
    def refuse(problem: str) -> UsageError:
        return UsageError("bad_tool", f"tool {name!r}: {problem}")

    if not (isinstance(name, str) and VALID_NAME.fullmatch(name)):
        raise refuse("a name has 1 to 64 ASCII letters, digits, '_' or '-'; give one with tool(..., name=...)")
    if unknown := sorted(options.keys() - _Options.__optional_keys__):
        raise refuse(f"unknown option {unknown[0]!r}; choose from {', '.join(sorted(_Options.__optional_keys__))}")
    if options.get("isolate") not in (None, "process"):
        raise refuse(f'isolate is "process" or None, not {options["isolate"]!r}')
    for option, kind in (("idempotent", bool), ("approval", bool), ("serial", bool), ("description", str)):
        if not isinstance(value := options.get(option, kind()), kind):
            raise refuse(f"{option} is a {kind.__name__}, not {value!r}")


def _seconds(name: str, timeout: object) -> float | None:
    if timeout is None:
        return None
    try:
        seconds = parse_duration(timeout)
    except ValueError as error:
        raise UsageError("bad_tool", f"tool {name!r}: timeout {error}") from None
    if not 0 < seconds < math.inf:
        raise UsageError("bad_tool", f"tool {name!r}: timeout is above 0, or None for no limit, not {timeout!r}")
    return seconds
