"""An operating-system process as a supervised child.

ChildSpec(ProcessActor, key, (Command(["redis-server", "--port", "7000"]),))
"""

from __future__ import annotations

import asyncio
import signal
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from actors._actor import Actor
from actors._exits import NORMAL, SHUTDOWN, Reason, Stop
from actors._process_group import Command, ProcessGroup, open_process
from actors._ref import Ref

_STOP_SECONDS = 5.0


class ProcessActor(Actor):
    """An actor that runs a program. It lives as long as that does, and takes all that the program started with it.

    Exit status 0 is a normal exit, and any other a crash with ProcessExited. A shutdown sends SIGTERM, and SIGKILL
    when the child's `shutdown` time is up. A subclass adds handlers that use `self.process`.
    """

    trap_exit = True
    process: ProcessGroup
    __watcher: asyncio.Task[None] | None = None

    def __init__(self, command: Command) -> None:
        self.command = command

    async def init(self) -> None:
        self.watch(await self.exit_stack.enter_async_context(open_process(self.command)))

    def watch(self, process: ProcessGroup) -> None:
        """Tie this actor's life to a process that is open on its exit stack. For a subclass that starts its own."""
        self.process = process
        self.__watcher = self.start_task(self._end_with_process())

    async def _end_with_process(self) -> None:
        ended = await self.process.wait()
        raise ended if ended.status else Stop(NORMAL)

    async def handle_exit(self, sender: Ref[Any] | None, reason: Reason) -> None:
        if reason != NORMAL:  # Exits are trapped only so that a shutdown can begin with SIGTERM.
            raise Stop(reason)

    async def terminate(self, reason: Reason) -> None:
        if self.__watcher is None:
            return
        self.__watcher.cancel()
        self.process.send_signal(signal.SIGTERM)
        with suppress(TimeoutError):
            async with asyncio.timeout(None if reason is SHUTDOWN else _STOP_SECONDS):  # A supervisor keeps its own.
                await self.process.wait()

    def describe(self) -> Mapping[str, object]:
        return {} if self.__watcher is None else {"pid": self.process.pid, "program": self.process.command.program}
