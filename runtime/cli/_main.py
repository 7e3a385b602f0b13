"""Runs one command, and turns whatever ends it into an exit status and at most a few lines."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

from runtime._lazy import import_late

from ._arguments import parse
from ._exit import CommandError, Status, command_error
from ._paths import Paths
from ._terminal import one_line, results_apart, tell


def main(arguments: Sequence[str]) -> int:
    try:
        return _run(arguments)
    except (KeyboardInterrupt, asyncio.CancelledError):
        return Status.INTERRUPTED
    except BrokenPipeError:
        return Status.BROKEN_PIPE
    except Exception as error:
        if (ending := command_error(error)) is None:
            raise
        return _report(ending)


def _run(arguments: Sequence[str]) -> Status:
    options = parse(arguments)
    module, name = options.pop("command")
    paths = Paths(options.pop("config"), options.pop("state_dir"), options.pop("pid", None))
    command = getattr(import_late(f"runtime.cli.{module}"), name)
    with results_apart():
        status: Status | None = asyncio.run(command(paths, **options))
    return status or Status.DONE


def _report(ending: CommandError) -> Status:
    tell(*(f"beamtree: {one_line(problem)}" for problem in ending.problems))
    return ending.status
