"""How a command reaches the journal whether or not a daemon is running."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TypeVar

from runtime.control import Operation, Operations

from ._exit import ignoring, kind_of
from ._paths import Paths
from ._terminal import note

A = TypeVar("A")


async def read(paths: Paths, operation: Operation[A]) -> A:
    with ignoring("no_daemon", "daemon_gone", "loop_blocked"):
        async with paths.daemon() as daemon:
            return await daemon.perform(operation)
    async with paths.offline() as journal:
        return await journal.perform(operation)


@asynccontextmanager
async def daemon_or_idle_runtime(paths: Paths, check: Operation[object]) -> AsyncIterator[Operations]:
    """The daemon, or else a runtime that takes no step, since a run may be what brought the daemon down.

    Before that starts, the journal must answer `check`, or a wrong state folder would be given a journal.
    """
    async with AsyncExitStack() as stack:
        try:
            runtime: Operations = await stack.enter_async_context(paths.daemon())
        except Exception as error:
            if kind_of(error) != "no_daemon":
                raise
            from runtime.daemon import host_for_command

            async with paths.offline() as journal:
                await journal.perform(check)
            host = host_for_command(paths.load_config(), paths.state_dir, note, works=False)
            runtime = await stack.enter_async_context(host)
        yield runtime
