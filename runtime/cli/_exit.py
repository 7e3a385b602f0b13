"""How a command ends."""

from __future__ import annotations

from enum import IntEnum

_NO_DAEMON = ("no_daemon", "daemon_gone", "stopped", "not_answering", "no_access")


class Status(IntEnum):
    """A command's exit status."""

    DONE = 0
    FAILED = 1
    USAGE = 2
    NO_DAEMON = 3
    INTERRUPTED = 130
    BROKEN_PIPE = 141


class CommandError(Exception):
    """Ends the command with one line, of cause and remedy, for each problem."""

    def __init__(self, status: Status, *problems: str) -> None:
        super().__init__(*problems)
        self.status = status
        self.problems = problems


def kind_of(error: BaseException) -> str | None:
    """A BeamtreeError's kind. That class is imported late, because it brings in the kernel."""
    from runtime.errors import BeamtreeError

    return error.kind if isinstance(error, BeamtreeError) else None


class ignoring:
    """As `contextlib.suppress`, for BeamtreeErrors of these kinds; with none given, of any kind."""

    def __init__(self, *kinds: str) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        kind = kind_of(error) if isinstance(error, Exception) else None
        return kind is not None and (kind in self._kinds or not self._kinds)


def command_error(error: BaseException) -> CommandError | None:
    """How `error` ends a command; None if it is a bug, which deserves its traceback."""
    if isinstance(error, CommandError):
        return error
    if isinstance(error, OSError):
        where = f"{error.filename}: " if error.filename else ""
        return CommandError(Status.FAILED, f"{where}{error.strerror or error}")
    from runtime.errors import BeamtreeError, UsageError

    if isinstance(error, UsageError):
        # A config's problems are a line each, also when a daemon passes them on.
        problems = error.message.split("\n") if error.kind == "bad_config" else [error.message]
        return CommandError(Status.USAGE, *problems)
    if isinstance(error, BeamtreeError):
        return CommandError(Status.NO_DAEMON if error.kind in _NO_DAEMON else Status.FAILED, error.message)
    return None
