"""The class that users subclass."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, ClassVar, Generic, Self, TypeVar, TypeVarTuple, get_args, get_origin

from pydantic import BaseModel, ValidationError

from registry import Key, Registry
from runtime._settings import parse_duration
from runtime.agents import check_size
from runtime.durable import MAILBOX
from runtime.durable_actors._address import DurableVia
from runtime.durable_actors._handlers import first_problem, handler_for, handlers_of
from runtime.durable_actors._records import ActorMessage, Outgoing
from runtime.errors import UsageError
from runtime.sessions import DURABLE_ACTORS
from runtime.workflows import Context

S = TypeVar("S", bound=BaseModel)
Ts = TypeVarTuple("Ts")

_LARGEST_MAILBOX = 10_000
_LONGEST_NAME = 200


@dataclass(slots=True)
class Effects:
    """What one run of a handler asks for. None of it happens before its commit.

    Attributes:
        timers: By name, the seconds and the message of each that is set, and None for each that is cancelled.
    """

    stamp: str
    most_chars: int
    class_at: Callable[[Key], type]
    sent: list[Outgoing] = field(default_factory=list)
    timers: dict[str, tuple[float, ActorMessage] | None] = field(default_factory=dict)
    ends: bool = False


class DurableActor(Generic[S]):
    """State that survives `kill -9`, and public `async` methods that handle one message at a time.

        class Cart(DurableActor[CartState]):
            async def add(self, item: str) -> int:
                self.state.items.append(item)
                return len(self.state.items)

    A handler is durable code, so its effects belong in steps of `ctx`. What it does to `state`, and the messages and
    timers that it makes, are committed together once it returns or raises a Refusal. Any other exception undoes them,
    and the message is tried again. Each try has a new instance, so only `state` lasts.
    """

    mailbox: ClassVar[int] = MAILBOX
    """How many messages may be unhandled before callers wait."""
    state_version: ClassVar[int] = 1
    """Raise it when the state's model changes in a way that needs `migrate`."""
    keep_ids: ClassVar[float | str | timedelta] = "1d"
    """How long a message's id and its reply are remembered. The latest 1,000 are, whatever their age."""

    key: Key
    state: S
    ctx: Context
    _effects_: Effects

    @classmethod
    def at(cls, key: Key) -> DurableVia[Self]:
        """`Runtime.actor`, for code that the runtime runs: a tool, a step, or one of the config's actors."""
        try:
            actors = DURABLE_ACTORS[Registry.current()]
        except (RuntimeError, KeyError):
            why = f"{cls.__name__}.at works only in code that a runtime runs; here, use rt.actor(key, {cls.__name__})"
            raise UsageError("not_running", why) from None
        return DurableVia(actors(), key, cls)

    @classmethod
    def migrate(cls, stored: dict[str, Any], version: int) -> dict[str, Any]:
        """Turn the JSON of a state with an earlier `state_version` into that of the present model."""
        return stored

    def cast(self, to: Key, handler: Callable[[Any, *Ts], Awaitable[object]], /, *args: *Ts) -> None:
        """Send a durable actor a message, which arrives exactly once, and after those that this one sent it before."""
        effects = self._effects_
        message = handler_for(effects.class_at(to), handler).message(args, effects.most_chars)
        effects.sent.append(Outgoing(to=str(to), message=message))

    def send_after(
        self,
        delay: float | str | timedelta,
        handler: Callable[[Self, *Ts], Awaitable[object]],
        /,
        *args: *Ts,
        name: str | None = None,
    ) -> str:
        """Send this actor a message later, in place of any timer with that `name`. Returns the timer's name."""
        effects, seconds = self._effects_, _seconds("a timer's delay", delay)
        name = f"{effects.stamp}/{len(effects.timers)}" if name is None else name
        _check_timer_name(name)
        effects.timers[name] = seconds, handler_for(type(self), handler).message(args, effects.most_chars, timer=name)
        return name

    def cancel_timer(self, name: str) -> None:
        """Its message is never handled, even if it is in the mailbox already. An unknown name does nothing."""
        _check_timer_name(name)
        self._effects_.timers[name] = None

    def end(self) -> None:
        """Delete the state and the timers as this handler returns. Any later message starts the actor afresh."""
        self._effects_.ends = True


def state_model(cls: type) -> type[BaseModel]:
    for base in (each for parent in cls.__mro__ for each in vars(parent).get("__orig_bases__", ())):
        if isinstance(origin := get_origin(base), type) and issubclass(origin, DurableActor):
            for model in get_args(base):
                if isinstance(model, type) and issubclass(model, BaseModel):
                    return model
    remedy = f"write class {cls.__name__}(DurableActor[State]), where State is a pydantic model"
    raise UsageError("bad_config", f"{cls.__name__} names no model for its state; {remedy}")


def check_class(cls: Any) -> None:
    """Raises UsageError for a class that could only fail."""
    name, model = cls.__name__, state_model(cls)
    try:
        model()
    except ValidationError as error:
        why = f"{name} cannot start with {model.__name__}() ({first_problem(error)}); give each field a default"
        raise UsageError("bad_config", why) from None
    if cls.__init__ is not object.__init__:
        raise UsageError("bad_config", f"{name} has an __init__, but only its state lasts; put defaults in its model")
    if taken := handlers_of(cls).keys() & {*vars(DurableActor), *DurableActor.__annotations__}:
        raise UsageError("bad_config", f"{name}.{min(taken)} hides a part of DurableActor; rename that handler")
    if type(cls.mailbox) is not int or not 1 <= cls.mailbox <= _LARGEST_MAILBOX:
        raise UsageError("bad_config", f"{name}.mailbox must be 1 to {_LARGEST_MAILBOX:,}, not {cls.mailbox!r}")
    if type(cls.state_version) is not int:
        raise UsageError("bad_config", f"{name}.state_version must be a whole number, not {cls.state_version!r}")
    _seconds(f"{name}.keep_ids", cls.keep_ids)


def _check_timer_name(name: object) -> None:
    if not isinstance(name, str):
        raise UsageError("bad_request", f"a timer's name is text, as `send_after` returns it; not {name!r:.40}")
    check_size("timer's name", name, _LONGEST_NAME)


def _seconds(what: str, duration: object) -> float:
    try:
        if 0 <= (seconds := parse_duration(duration)) < math.inf:
            return seconds
    except ValueError:
        pass
    raise UsageError("bad_request", f'{what} must be seconds from 0, or a duration such as "2h"; not {duration!r:.40}')
