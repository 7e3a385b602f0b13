"""The configured MCP servers: finding their tools, calling them, and following a reload."""

from __future__ import annotations

import asyncio
import importlib.util
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from registry import Via
from runtime._settings import suggest
from runtime.errors import BeamtreeError, UsageError
from runtime.tools._call import Call, NotRun
from runtime.tools._mcp.listing import Listed
from runtime.tools._mcp.server import Server
from runtime.tools._mcp.settings import McpSettings
from runtime.tools._mcp.tools import RemoteFunction, tools_of
from runtime.tools._result import ToolResult, result_of
from runtime.tools._tool import Tool
from supervisors import Supervisor, delete_child, start_child, terminate_child


class Servers:
    """The MCP servers of one runtime, by name, with the tools that each last listed."""

    def __init__(self, settings: Mapping[str, McpSettings], folder: Path | None) -> None:
        _require_sdk(settings)
        self.by_name = {name: Server(name, each, folder) for name, each in settings.items()}
        self._folder = folder
        self._tools: dict[str, tuple[list[Listed], dict[str, Tool]]] = {}
        self._reconfiguring = asyncio.Lock()

    def locate(self, spec: str) -> tuple[Server, str]:
        """The server of a "server.tool", and the pattern for its tools. A server's name may hold dots."""
        if names := [name for name in self.by_name if f"{spec}.".startswith(f"{name}.")]:
            name = max(names, key=len)
            return self.by_name[name], spec[len(name) + 1 :] or "*"
        server, _, _ = spec.partition(".")
        remedy = f"MCP server {server!r} is unknown; {suggest(server, self.by_name)}"
        raise UsageError("unknown_tool", f'tool {spec!r} is neither "module:function" nor "server.tool": {remedy}')

    async def find(self, spec: str) -> list[Tool]:
        server, pattern = self.locate(spec)
        listing = server.listing if server.listing is not None else await _first_listing(server)
        if (cached := self._tools.get(server.name)) is None or cached[0] is not listing:
            cached = self._tools[server.name] = listing, tools_of(server.name, server.settings, listing)
        tools = cached[1]
        found = [tools[pattern]] if pattern in tools else [tools[name] for name in tools if fnmatchcase(name, pattern)]
        if not found and pattern != "*" and not any(fnmatchcase(each.name, pattern) for each in listing):
            problem = f"MCP server {server.name!r} has no tool {pattern!r}; {suggest(pattern, tools)}"
            raise UsageError("unknown_tool", problem)
        return found

    async def call(self, function: RemoteFunction, call: Call) -> ToolResult:
        """Calls wait for their place here, where one that is cancelled or stopped is known not to have begun."""
        places = self._server_for(function, call).places
        call.wait_for(f"a place at MCP server {function.server!r}", call.tool.timeout)
        async with places:
            try:
                return await self._send(function, call)
            except NotRun:  # no replay: the server never took it
                return await self._send(function, call)

    async def _send(self, function: RemoteFunction, call: Call) -> ToolResult:
        server = self._server_for(function, call)
        await (await server.connected()).check_session()
        await server.connected()
        await call.announce()
        server = self._server_for(function, call)  # a restart or a reload may have come meanwhile
        connection = await server.connected()
        await call.begin()
        try:
            return result_of(await connection.call(function.name, call.invoke.keywords))
        finally:
            if call.deadline.expired() and server.connection is connection:
                connection.doubt()  # if the whole server hangs, and not just this call, it is restarted

    def _server_for(self, function: RemoteFunction, call: Call) -> Server:
        """Also bounds the call's wait for it."""
        if (server := self.by_name.get(function.server)) is None:
            raise NotRun(f"MCP server {function.server!r} is no longer configured")
        call.wait_for(f"MCP server {server.name!r} to start", server.patience)
        return server

    async def reconfigure(self, settings: Mapping[str, McpSettings], supervisor: Via[Supervisor]) -> None:
        _require_sdk(settings)
        async with self._reconfiguring:
            old = self.by_name
            self.by_name = {name: self._reuse(old.get(name), name, each) for name, each in settings.items()}
            self._tools.clear()
            for name, server in old.items():
                if self.by_name.get(name) is not server:
                    await terminate_child(supervisor, server.key)
                    await delete_child(supervisor, server.key)
            for name, server in self.by_name.items():
                if old.get(name) is not server:
                    await start_child(supervisor, server.child_spec())

    def _reuse(self, server: Server | None, name: str, settings: McpSettings) -> Server:
        if server and _how_to_reach(server.settings) == _how_to_reach(settings):
            server.settings = settings
            return server
        return Server(name, settings, self._folder)


async def _first_listing(server: Server) -> list[Listed]:
    try:
        async with asyncio.timeout(server.patience):
            await server.connected()
    except NotRun as failure:
        raise BeamtreeError("mcp_unavailable", str(failure)) from None
    except TimeoutError:
        raise BeamtreeError("mcp_unavailable", f"MCP server {server.name!r} has not started") from None
    return server.listing or []


def _how_to_reach(settings: McpSettings) -> dict[str, object]:
    return settings.model_dump(exclude={"timeout", "start_timeout", "idempotent", "approval", "serial"})


def _require_sdk(settings: Mapping[str, McpSettings]) -> None:
    if settings and importlib.util.find_spec("mcp") is None:
        raise UsageError("missing_extra", "MCP servers need the mcp extra: pip install 'beamtree[mcp]'")
