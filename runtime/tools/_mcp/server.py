"""An MCP server as its users see it, across restarts, and the actor that keeps it connected."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Mapping
from contextlib import AsyncExitStack, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from actors import Actor, Reason
from actors.lowlevel import log, real_work
from runtime._keys import system_key
from runtime._lazy import import_late
from runtime.tools._call import NotRun
from runtime.tools._mcp.listing import Listed
from runtime.tools._mcp.settings import McpSettings, most_calls
from runtime.tools._result import explain
from supervisors import Backoff, ChildSpec, RestartBudget

if TYPE_CHECKING:
    from runtime.tools._mcp.connection import Connection

_BACKOFF = Backoff(initial=0.1, maximum=10.0)
_NEVER_SPENT = RestartBudget(max_restarts=100, max_seconds=1)  # the backoff allows far fewer
_STOPPED = "it has been stopped"


class Server:
    """One configured server, across its connections.

    Calls go straight to the connection, not through the actor: only so is it known whether one was sent.
    """

    def __init__(self, name: str, settings: McpSettings, folder: Path | None) -> None:
        self.name = name
        self.settings = settings
        self.folder = folder
        self.key = system_key(f"mcp.{name.replace('/', '%2F')}")
        self.listing: list[Listed] | None = None  # the latest, which outlasts an outage
        self.connection: Connection | None = None
        self.failure: str | None = None  # why it cannot start; None while there is reason to wait
        self.places = asyncio.Semaphore(most) if (most := most_calls(settings)) else nullcontext()
        self._changed = asyncio.Event()

    @property
    def patience(self) -> float:
        """The longest that a restart can take before it has either succeeded or failed."""
        return _BACKOFF.maximum + 2 * self.settings.start_timeout

    def child_spec(self) -> ChildSpec[McpServer]:
        return ChildSpec(McpServer, self.key, (self,), backoff=_BACKOFF, budget=_NEVER_SPENT, on_exit=self._exited)

    async def connected(self) -> Connection:
        """Waits out a start or a restart. Once a start has failed, raises NotRun at once, until one succeeds."""
        while self.connection is None:
            if self.failure:
                raise NotRun(f"MCP server {self.name!r} is unavailable: {self.failure}")
            await self._changed.wait()
        return self.connection

    def report(self, connection: Connection | None, failure: str | None = None) -> None:
        self.connection, self.failure = connection, failure
        self._changed.set()
        self._changed.clear()

    def _exited(self, reason: Reason, restarting: bool) -> None:
        self.report(None, self.failure if restarting else _STOPPED)


class McpServer(Actor):
    """The actor that keeps a Server connected. It connects after `init`, so a slow one holds up only its own tools."""

    trap_exit = True

    def __init__(self, server: Server) -> None:
        self._server = server
        self._connection: Connection | None = None
        self._in_doubt = asyncio.Event()
        self._has_worked = False

    async def init(self) -> None:
        if self._server.failure is _STOPPED:
            self._server.report(None)
        self._task = self.start_task(self._run())

    async def terminate(self, reason: Reason) -> None:
        if self._connection and not self._task.done():
            self._server.connection = None
            with real_work():
                await self._connection.hang_up()

    def describe(self) -> Mapping[str, object]:
        server, connection = self._server, self._connection
        facts = {"tools": len(server.listing or ()), "pid": connection and connection.pid, "error": server.failure}
        return facts if server.connection else {**facts, "status": "waiting", "waiting_on": "its server to answer"}

    async def _run(self) -> None:
        server = self._server
        try:
            module = await asyncio.to_thread(import_late, "runtime.tools._mcp.connection")
            self._connection = module.Connection(server.name, server.settings, server.folder, self._doubt)
            assert self._connection
            await self._stay_connected(self._connection)
        except Exception as error:
            cause = self._connection.explain(error) if self._connection else explain(error)
            if not self._has_worked:
                server.report(None, cause)
            self.stop(Reason("error", cause))

    async def _stay_connected(self, connection: Connection) -> None:
        server = self._server
        try:
            async with asyncio.timeout(server.settings.start_timeout) as deadline, AsyncExitStack() as stack:
                with real_work():
                    await stack.enter_async_context(connection.open())
                await self._watch(connection, deadline)
        except TimeoutError:
            raise TimeoutError(
                f"it did not answer within {server.settings.start_timeout:g} s (start_timeout)"
            ) from None

    async def _watch(self, connection: Connection, deadline: asyncio.Timeout) -> None:
        """The newest protocol has no ping, so a server in doubt proves itself by listing its tools."""
        try:
            while True:
                await self._refresh(connection)
                deadline.reschedule(None)
                await self._in_doubt.wait()
                deadline.reschedule(asyncio.get_running_loop().time() + self._server.settings.start_timeout)
        finally:
            self._server.connection = None

    async def _refresh(self, connection: Connection) -> None:
        self._in_doubt.clear()
        with real_work():
            listing = await connection.list_tools()
        for each in listing:
            if each.fault and each not in (self._server.listing or ()):
                log(logging.WARNING, "mcp.tool_left_out", server=self._server.name, tool=each.name, why=each.fault)
        self._server.listing = listing
        if not self._has_worked:
            log(logging.INFO, "mcp.connected", server=self._server.name, tools=len(listing))
        self._has_worked = True
        if not self._in_doubt.is_set():
            self._server.report(connection)

    def _doubt(self) -> None:
        """New calls wait until the server has answered again."""
        if self._server.connection is self._connection:  # a late doubt must not take away our successor's
            self._server.connection = None
        self._in_doubt.set()
