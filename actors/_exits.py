"""Exit reasons, and the exceptions that actors raise and callers catch."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Final, Literal, Self


@dataclass(frozen=True, slots=True)
class Reason:
    """Why an actor ended. `Reason("shutdown", "idle")` is OTP's `{shutdown, idle}`."""

    kind: Literal["normal", "shutdown", "killed", "error", "noproc"]
    detail: str = ""
    exception: BaseException | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if self.kind not in ("normal", "shutdown", "killed", "error", "noproc"):
            raise ValueError(f"kind must be normal, shutdown, killed, error or noproc, not {self.kind!r}")

    @classmethod
    def of(cls, exception: BaseException) -> Reason:
        """The reason of an actor that let `exception` escape."""
        if isinstance(exception, Stop):
            return exception.reason
        return cls("error", summarize(exception), exception)

    @property
    def clean(self) -> bool:
        """Whether a transient child stays down after this exit."""
        return self.kind in ("normal", "shutdown")

    def __str__(self) -> str:
        text = f"{self.kind}: {self.detail}" if self.detail else self.kind
        return text if self.exception is None or self.kind == "error" else f"{text} ({self.exception})"


NORMAL: Final = Reason("normal")
SHUTDOWN: Final = Reason("shutdown")
KILLED: Final = Reason("killed")
NOPROC: Final = Reason("noproc")


def checked(reason: Reason) -> Reason:
    """Fail in the sender, since a bad reason would travel on to the supervisor."""
    if not isinstance(reason, Reason):
        raise TypeError(f"an exit reason must be a Reason, such as Reason('shutdown', 'idle'), not {reason!r}")
    return reason


def summarize(exception: BaseException) -> str:
    try:
        message = str(exception)
    except Exception:  # A broken __str__ must not keep an exit from being reported.
        message = ""
    return f"{type(exception).__name__}: {message}" if message else type(exception).__name__


class Refusal(Exception):
    """Raise a subclass in a handler to refuse one call and live on. The caller gets the exception."""


class Stop(Exception):
    """Raise to end the actor now with `reason`, without replying. In `init` it fails the start."""

    def __init__(self, reason: Reason = NORMAL) -> None:
        super().__init__(reason)
        self.reason = checked(reason)


class Ignore(Stop):
    """Raise in `init` to decline to start. A supervisor does not count it as a failure."""


class ActorError(Exception):
    """A message did not get its answer. Left uncaught in a handler, it crashes that actor too."""


class ActorDied(ActorError):
    """The actor ended before it answered. `reason` is NOPROC if it never got the message."""

    def __init__(self, name: str, reason: Reason) -> None:
        super().__init__(f"{name} is not running" if reason == NOPROC else f"{name} exited ({reason})")
        self.name = name
        self.reason = reason
        self.__cause__ = reason.exception

    def __reduce__(self) -> tuple[type[Self], tuple[str, Reason]]:
        return type(self), (self.name, self.reason)


class CallTimeout(ActorError, TimeoutError):
    """The deadline passed. A message that had reached the mailbox is still handled, and its reply dropped."""


class MailboxFull(ActorError):
    """The message found no room and could not wait, or the overflow policy dropped it."""


class Deadlock(ActorError):
    """Waiting would close a cycle, so the message was not sent. `cycle` names the actors in order."""

    def __init__(self, cycle: tuple[str, ...], remedy: str = "make one of these a cast, or defer the reply") -> None:
        super().__init__(cycle)
        self.cycle = cycle
        self._remedy = remedy

    def __str__(self) -> str:
        return f"wait cycle {' -> '.join(self.cycle)}; {self._remedy}"


class Overloaded(Refusal):
    """The actor already has `max_deferred` replies outstanding."""


class StartFailed(Refusal):
    """`init` did not finish. `reason.exception` is what it raised, if anything."""

    def __init__(self, name: str, reason: Reason) -> None:
        super().__init__(f"{name} failed to start ({reason})")
        self.name = name
        self.reason = reason
        self.__cause__ = reason.exception

    def __reduce__(self) -> tuple[type[Self], tuple[str, Reason]]:
        return type(self), (self.name, self.reason)
