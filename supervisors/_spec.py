"""A child, described as plain data."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import KW_ONLY, dataclass
from inspect import iscoroutinefunction
from typing import Any, Generic, Literal, TypeAlias, TypedDict, TypeVar, Unpack

from actors import Actor, Reason
from actors.lowlevel import DEFAULT_CAPACITY, Overflow, actor_class
from registry import Key
from supervisors._restarts import Backoff, RestartBudget

A_co = TypeVar("A_co", bound=Actor, covariant=True)

_set = object.__setattr__

Restart: TypeAlias = Literal["permanent", "transient", "temporary"]
Exhausted: TypeAlias = Literal["forget", "keep", "escalate"]
Shutdown: TypeAlias = float | Literal["brutal_kill", "infinity"]


class ChildOptions(TypedDict, total=False):
    """The keyword options of ChildSpec."""

    id: Hashable
    restart: Restart
    shutdown: Shutdown
    start_timeout: float | None
    significant: bool
    capacity: int
    overflow: Overflow
    backoff: Backoff | None
    budget: RestartBudget | None
    exhausted: Exhausted | None
    on_exit: Callable[[Reason, bool], object] | None


@dataclass(frozen=True, init=False)
class ChildSpec(Generic[A_co]):
    """How to start, restart and stop one child. For a supervisor, use its class's `spec` method."""

    cls: type[A_co]
    key: Key | None = None
    """Taken before `init` runs, and kept across restarts. A child without one is not in the registry."""
    args: tuple[Any, ...] = ()
    _: KW_ONLY
    id: Hashable = None
    """What a Supervisor knows the child by. The default is its key."""
    restart: Restart = "permanent"
    shutdown: Shutdown = 5.0
    """Seconds between the request to shut down and the kill."""
    start_timeout: float | None = 60.0
    """Seconds for `init`, after which the start fails."""
    significant: bool = False
    capacity: int = DEFAULT_CAPACITY
    overflow: Overflow = "block"
    backoff: Backoff | None = None
    budget: RestartBudget | None = None
    """Counted instead of the supervisor's own. When it runs out, this child alone is dropped."""
    exhausted: Exhausted | None = None
    """When its `budget` runs out: `forget` it; `keep` it listed as dropped, for `restart_child`; or `escalate`.

    A supervisor takes None for `forget`, and a Runtime takes it for `keep`.
    """
    on_exit: Callable[[Reason, bool], object] | None = None
    """Called with (reason, restarting) after each end, and each failed restart. The last call says False.

    It is not called for a start that was asked for and failed: the one who asked gets the exception.
    """

    def __init__(
        self, cls: type[A_co], key: Key | None = None, args: tuple[Any, ...] = (), **options: Unpack[ChildOptions]
    ) -> None:
        # By hand, so that options left at their defaults cost nothing: there is a spec for every child started.
        if not _is_actor_class(cls) and not _is_actor_class(cls := actor_class(cls)):
            raise TypeError(f"a child must be a subclass of Actor (the class, not an instance), not {cls!r}")
        if not (key is None or isinstance(key, Key)):
            raise TypeError(f"key must be a Key(session, role, index) or None, not {key!r}")
        if not isinstance(args, tuple):
            raise TypeError(f"args must be a tuple, such as (value,), not a {type(args).__name__}")
        _set(self, "cls", cls)
        _set(self, "key", key)
        if args:
            _set(self, "args", args)
        if options:
            for name, value in options.items():
                if name not in ChildOptions.__annotations__:
                    raise TypeError(f"ChildSpec has no option {name!r}, only {', '.join(ChildOptions.__annotations__)}")
                _set(self, name, value)
            self._check_options()

    def _check_options(self) -> None:
        if self.restart not in ("permanent", "transient", "temporary"):
            raise bad_option("restart", "permanent, transient or temporary", self.restart)
        if not (self.shutdown in ("brutal_kill", "infinity") or _is_seconds(self.shutdown)):
            raise bad_option("shutdown", "seconds, brutal_kill or infinity", self.shutdown)
        if not (self.start_timeout is None or _is_seconds(self.start_timeout)):
            raise bad_option("start_timeout", "seconds or None", self.start_timeout)
        if not (isinstance(self.capacity, int) and self.capacity > 0):
            raise bad_option("capacity", "a whole number from 1", self.capacity)
        if self.overflow not in ("block", "drop_oldest", "drop_newest"):
            raise bad_option("overflow", "block, drop_oldest or drop_newest", self.overflow)
        if not isinstance(self.backoff, Backoff | None):
            raise bad_option("backoff", "a Backoff or None", self.backoff)
        if not isinstance(self.budget, RestartBudget | None):
            raise bad_option("budget", "a RestartBudget or None", self.budget)
        if self.exhausted not in ("forget", "keep", "escalate", None):
            raise bad_option("exhausted", "forget, keep or escalate", self.exhausted)
        if self.on_exit is not None and (not callable(self.on_exit) or iscoroutinefunction(self.on_exit)):
            raise bad_option("on_exit", "a plain function, not an async one, or None", self.on_exit)
        hash(self.id)  # Fail here rather than in the supervisor.
        if self.significant and self.restart == "permanent":
            raise bad_option("restart", "transient or temporary for a significant child", self.restart)


# A supervisor needs no limits of its own, since each of its children has them.
SUPERVISOR_DEFAULTS: ChildOptions = {"shutdown": "infinity", "start_timeout": None}


def not_a_spec(value: object) -> TypeError:
    return TypeError(f"a child must be a ChildSpec, such as ChildSpec(Worker, key), not {value!r}")


def bad_option(name: str, accepted: str, value: object) -> ValueError:
    return ValueError(f"{name} must be {accepted}, not {value!r}")


def _is_actor_class(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Actor)


def _is_seconds(value: object) -> bool:
    return isinstance(value, (float, int)) and value >= 0
