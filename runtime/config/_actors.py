"""`[actors.NAME]`: an actor of the user's that starts with the runtime, and the ChildSpec that it comes to."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeVar

from pydantic import BeforeValidator, NonNegativeInt, PlainValidator, PositiveInt, model_validator

from actors import Actor
from registry import Key
from runtime._keys import APP_SESSION
from runtime._settings import Duration, Settings, name_of, parse_duration
from runtime.errors import UsageError
from runtime.tools import import_object
from supervisors import Backoff, BaseSupervisor, ChildSpec, RestartBudget
from supervisors.lowlevel import SUPERVISOR_DEFAULTS

if TYPE_CHECKING:
    from runtime.durable_actors import DurableActor

A = TypeVar("A", bound=Actor)

ActorSource = str | Callable[..., Any] | ChildSpec[Any]
"""An Actor or DurableActor class, a function that returns a ChildSpec, the "module:name" of one, or a ChildSpec."""

_BUDGET = RestartBudget(max_restarts=10, max_seconds=5.0)
_WHAT_STARTS = "an Actor class, or a plain function that returns a ChildSpec"
_A_TASK = "for an async function f, name one that returns task_spec(f, restart='permanent')"


class _BackoffSettings(Settings):
    initial: Duration = Backoff().initial
    maximum: Duration = Backoff().maximum
    factor: float = Backoff().factor
    jitter: float = Backoff().jitter

    @model_validator(mode="after")
    def _check(self) -> Self:
        Backoff(**vars(self))
        return self


class _BudgetSettings(Settings):
    max_restarts: NonNegativeInt = _BUDGET.max_restarts
    max_seconds: Duration = _BUDGET.max_seconds

    @model_validator(mode="after")
    def _check(self) -> Self:
        RestartBudget(**vars(self))
        return self


def _source(value: object) -> object:
    if not (isinstance(value, str | ChildSpec) or callable(value)):
        raise ValueError(f'it must be the "module:name" of {_WHAT_STARTS}')
    return value


def _duration_or(*words: str) -> PlainValidator:
    def parse(value: object) -> object:
        if value in words:
            return value
        try:
            if (seconds := parse_duration(value)) >= 0:
                return seconds
        except ValueError:
            pass
        raise ValueError(f'it must be a duration, such as "30s", or {" or ".join(words)}')

    return PlainValidator(parse)


def _switched(value: object) -> object:
    if isinstance(value, str | int | float) and not isinstance(value, bool):
        raise ValueError('it must be false, or a table such as {initial = "1s", maximum = "1m"}')
    return {} if value is True else None if value is False else value


def _table_of_budget(value: object) -> object:
    if isinstance(value, str | int | float):
        raise ValueError('it must be a table such as {max_restarts = 10, max_seconds = "5s"}')
    return value


def _list_of_one(value: object) -> object:
    return value if isinstance(value, list | tuple) else (value,)


class ActorSettings(Settings):
    """One `[actors.NAME]` table. `args` go to the class or the function.

    An option that is not set is left as the function's ChildSpec has it.
    """

    start: Annotated[Any, PlainValidator(_source)]
    args: Annotated[tuple[Any, ...], BeforeValidator(_list_of_one)] = ()
    restart: Literal["permanent", "transient", "temporary"] | None = None
    shutdown: Annotated[float | str | None, _duration_or("brutal_kill", "infinity")] = None
    start_timeout: Annotated[float | str | None, _duration_or("infinity")] = None
    capacity: PositiveInt | None = None
    overflow: Literal["block", "drop_oldest", "drop_newest"] | None = None
    backoff: Annotated[_BackoffSettings | None, BeforeValidator(_switched)] = None
    budget: Annotated[_BudgetSettings | None, BeforeValidator(_table_of_budget)] = None
    exhausted: Literal["forget", "keep", "escalate"] | None = None

    @model_validator(mode="before")
    @classmethod
    def _start_alone(cls, value: object) -> object:
        return value if isinstance(value, dict | cls) else {"start": value}

    def durable_class(self, folder: Path | None) -> type[DurableActor[Any]] | None:
        """Its class, if that is a DurableActor, which starts on demand. This imports the module. Raises UsageError."""
        start = import_object(self.start, folder) if isinstance(self.start, str) else self.start
        if "runtime.durable_actors" not in sys.modules:  # so no class can be one
            return None
        from runtime.durable_actors import DurableActor, check_class

        if not (isinstance(start, type) and issubclass(start, DurableActor)):
            return None
        if options := self.model_fields_set - {"start"}:
            raise _bad(f"{start.__name__} is a DurableActor, which takes only `start`; remove `{min(options)}`")
        check_class(start)
        return start

    def child_spec(self, name: str, folder: Path | None) -> ChildSpec[Any]:
        """This imports the module, and calls the function if `start` is one. Raises UsageError."""
        spec = self._described(folder)
        options: dict[str, Any] = {"key": spec.key or Key(APP_SESSION, name), "id": None}
        options |= {option: value for option, value in self if value is not None and option not in ("start", "args")}
        options["budget"] = RestartBudget(**vars(self.budget)) if self.budget else spec.budget
        if "backoff" in self.model_fields_set:
            options["backoff"] = self.backoff and Backoff(**vars(self.backoff))
        else:
            options["backoff"] = spec.backoff or Backoff()
        if self.start_timeout == "infinity":
            options["start_timeout"] = None
        if spec.significant:
            raise _bad("its ChildSpec is significant, which needs a Supervisor of your own; return that one's spec")
        if (key := options["key"]).session.startswith("_") or key.role.startswith("_"):
            raise _bad(f"sessions and roles that start with '_' are the runtime's own; give it a key other than {key}")
        return with_host_defaults(replace(spec, **options))

    def _described(self, folder: Path | None) -> ChildSpec[Any]:
        start = import_object(self.start, folder) if isinstance(self.start, str) else self.start
        label = repr(self.start) if isinstance(self.start, str) else getattr(start, "__qualname__", "it")
        if isinstance(start, ChildSpec):
            return replace(start, args=self.args) if self.args else start
        if inspect.iscoroutinefunction(start) or not callable(start):
            raise _bad(f"{label} is not {_WHAT_STARTS}" + (f"; {_A_TASK}" if callable(start) else ""))
        if not isinstance(start, type):
            _check_arguments(start, self.args, label)
            return _returned_by(start, self.args, label)
        usual = SUPERVISOR_DEFAULTS if issubclass(start, BaseSupervisor) else {}
        try:
            spec: ChildSpec[Any] = ChildSpec(start, None, self.args, **usual)
        except TypeError:
            raise _bad(f"{label} is a class, but no subclass of actors.Actor; make it one") from None
        _check_arguments(start, self.args, label)
        return spec


def with_host_defaults(spec: ChildSpec[A]) -> ChildSpec[A]:
    """Its crashes count against nobody else's budget, and it stays in view if it runs out of restarts."""
    return replace(spec, budget=spec.budget or _BUDGET, exhausted=spec.exhausted or "keep")


def _returned_by(function: Callable[..., object], args: tuple[Any, ...], label: str) -> ChildSpec[Any]:
    try:
        spec = function(*args)
    except (Exception, SystemExit) as error:
        raise _bad(f"{label} raised {type(error).__name__}: {' '.join(str(error).split())}") from error
    if not isinstance(spec, ChildSpec):
        raise _bad(f"{label} returned a {type(spec).__name__}; it must return a ChildSpec, such as ChildSpec(Worker)")
    return spec


def _check_arguments(start: Callable[..., object], args: tuple[Any, ...], label: str) -> None:
    try:
        inspect.signature(start).bind(*args)
    except TypeError as error:
        raise _bad(f"{label} does not take {len(args)} args ({error}); correct `args`") from None
    except ValueError:  # it has no signature to check
        pass


def _bad(message: str) -> UsageError:
    return UsageError("bad_config", message)


ActorName = Annotated[str, name_of("an actor")]
