"""What the daemon runs, and the usual one: a Runtime in this process."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import Protocol

from runtime._descriptors import allow_many_sockets
from runtime._runtime import HostedRuntime
from runtime.config import Config, HttpSettings
from runtime.control import Operations, exporting_spans

from ._freezing import imports_frozen
from ._logging import log_for_command

_QUIET_DRAIN = 1.0


class Host(Protocol):
    """What the daemon needs of the thing that it runs, besides its `Operations`."""

    async def wait_stopped(self) -> None:
        """Returns when a client asks it to stop, and raises ActorDied if it dies."""

    async def drain(self, seconds: float | None = None) -> bool:
        """Returns whether every step under way finished."""


class OpenHost(Protocol):
    """Starts a Host for as long as it is entered, and gives it with its operations."""

    def __call__(
        self, config: Config, state_dir: Path, *, model: str | None
    ) -> AbstractAsyncContextManager[tuple[Host, Operations]]: ...


@asynccontextmanager
async def open_runtime(
    config: Config, state_dir: Path, *, model: str | None = None, resume: bool = True
) -> AsyncIterator[tuple[Host, Operations]]:
    allow_many_sockets()
    with exporting_spans():
        async with HostedRuntime(config, state_dir=state_dir, model=model, resume=resume) as runtime:
            yield runtime, runtime.tree.operations


@asynccontextmanager
async def host_for_command(
    config: Config, state_dir: Path, note: Callable[[str], None], *, works: bool = True
) -> AsyncIterator[Operations]:
    """A runtime for as long as one command needs it. It resumes nothing unasked, and opens no port.

    Unless it `works`, it is drained from the start, so that no agent calls a model or a tool, and has no actors
    or deps.
    """
    log_for_command(note)
    idle = {"actors": {}, "runtime": config.runtime.model_copy(update={"deps": None})}
    config = config.model_copy(update={"http": HttpSettings(), **({} if works else idle)})
    with imports_frozen():
        async with open_runtime(config, state_dir, resume=False) as (host, operations):
            if not works:
                await host.drain(0)
            try:
                yield operations
            finally:
                # Also after Ctrl-C: a tool call that is cut short is left with an unknown outcome.
                await _drain(host, config.runtime.drain, note)


async def _drain(host: Host, seconds: float, note: Callable[[str], None]) -> None:
    if not await host.drain(min(seconds, _QUIET_DRAIN)) and seconds > _QUIET_DRAIN:
        note(f"letting the steps under way finish, for up to {seconds:g} s; Ctrl-C leaves them")
        await host.drain(seconds - _QUIET_DRAIN)
