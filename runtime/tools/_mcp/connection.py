"""One connection to one server, through the official SDK."""

from __future__ import annotations

import asyncio
import json
import logging
import os
import sys
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx2
import mcp
from mcp import types
from mcp.client.stdio import get_default_environment
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from actors import Command
from actors.lowlevel import log
from runtime.model import ToolSchema
from runtime.tools._call import NotRun, OutcomeUnknown
from runtime.tools._mcp.settings import McpSettings
from runtime.tools._mcp.stdio import Stdio
from runtime.tools._result import ToolResult, explain
from runtime.tools._schema import portable_schema

_MAX_TOOLS = 10_000
_MAX_MESSAGE_BYTES = 64 * 2**20
_MAX_CAUSE_CHARS = 600
_SHORTEST_SECRET = 8
_FAREWELL_SECONDS = 2.0
_LOOPBACK = ("all://127.0.0.1", "all://localhost", "all://[::1]")


class Connection:
    """`doubt` is called when the server may have gone or changed its tools; `list_tools` then tells which."""

    _client: mcp.Client

    def __init__(self, name: str, settings: McpSettings, folder: Path | None, doubt: Callable[[], None]) -> None:
        self._name = name
        self._settings = settings
        self._folder = folder
        self.doubt = doubt
        self._secrets: list[str] = []
        self._stdio: Stdio | None = None
        self._ending: str | None = None
        self._http_error: str | None = None

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        """Enter and leave in one task, as the SDK requires."""
        if self._settings.url:
            transport = self._http(self._settings.url)
        else:
            self._stdio = Stdio(self._command(), self._log_output, self._ended)
            transport = self._stdio.streams()
        # The model only reads the result, so one that misses its own output schema is still worth having.
        self._client = mcp.Client(transport, message_handler=self._notified, cache=None, validate_tool_results=False)
        async with self._client:
            yield

    async def hang_up(self) -> None:
        """Give a server of our own the chance to exit cleanly."""
        if self._stdio:
            await self._stdio.hang_up()

    @property
    def pid(self) -> int | None:
        return self._stdio.process.pid if self._stdio and self._stdio.process else None

    async def list_tools(self) -> list[ToolSchema]:
        tools: list[ToolSchema] = []
        cursor = None
        while len(tools) <= _MAX_TOOLS:
            page = await self._client.list_tools(cursor=cursor)
            tools += map(_schema_of, page.tools)
            if not (cursor := page.next_cursor):
                return tools
        raise ValueError(f"it lists more than {_MAX_TOOLS:,} tools")

    async def call(self, tool: str, arguments: dict[str, Any]) -> ToolResult:
        """Raises NotRun if the request never reached the server, and OutcomeUnknown if its answer never came."""
        try:
            result = await self._client.call_tool(tool, arguments)
        except (ConnectionClosedError, SessionNotFoundError) as error:
            self.doubt()
            unsent = isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout)
            if unsent or isinstance(error, SessionNotFoundError):
                raise NotRun(f"MCP server {self._name!r} is unreachable ({self.explain(error)})") from None
            raise OutcomeUnknown(f"MCP server {self._name!r} went away in mid-call ({self.explain(error)})") from None
        except MCPError as error:
            return ToolResult(f"MCP server {self._name!r} answered with an error: {self.explain(error)}", is_error=True)
        text = _text_of(result)
        return ToolResult(self._redact(text) if result.is_error else text, result.is_error)

    def explain(self, error: BaseException) -> str:
        """The cause of a failure in one line, with what the server last said and without any key."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if self._ending:
            cause = self._ending
        elif isinstance(error, MCPError | ValueError | TimeoutError) and not error.__cause__:
            cause = str(error)
        else:
            cause = explain(error.__cause__ or error)
        if isinstance(error, TimeoutError) and self._stdio and self._stdio.process and self._stdio.process.stderr:
            cause += f"; its last output: {self._stdio.process.stderr[-1]}"
        cause = " ".join(self._redact(f"{cause} ({self._http_error})" if self._http_error else cause).split())
        half = _MAX_CAUSE_CHARS // 2  # a traceback's point is at its end
        return cause if len(cause) <= _MAX_CAUSE_CHARS else f"{cause[:half]} ... {cause[-half:]}"

    async def _notified(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self.doubt()

    def _command(self) -> Command:
        settings = self._settings
        self._keep_secret(settings.env.values())
        env = get_default_environment()  # a few harmless variables, so that our API keys stay ours
        # Last on the path: a service rarely has its own virtual environment activated.
        env["PATH"] = os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])
        env |= settings.env | {name: self._variable(name) for name in settings.pass_env}
        cwd = Path(self._folder or "", settings.cwd or "")
        return Command(settings.command, env=env, cwd=cwd, pipes=True, read_limit=_MAX_MESSAGE_BYTES)

    def _log_output(self, line: str) -> None:
        log(logging.DEBUG, "mcp.output", server=self._name, line=self._redact(line)[:_MAX_CAUSE_CHARS])

    def _ended(self, how: str) -> None:
        self._ending = how
        self.doubt()

    @asynccontextmanager
    async def _http(self, url: str) -> AsyncIterator[Any]:
        headers = {header: self._variable(name) for header, name in self._settings.headers_env.items()}
        if self._settings.api_key_env:
            headers["Authorization"] = f"Bearer {self._variable(self._settings.api_key_env)}"
        self._keep_secret([url, urlsplit(url).query, urlsplit(url).password or ""])
        client = await asyncio.to_thread(  # loading the certificates blocks
            httpx2.AsyncClient,
            headers=headers,
            mounts=dict.fromkeys(_LOOPBACK),  # a proxy cannot reach these, and must not be given their keys
            timeout=httpx2.Timeout(None, connect=self._settings.start_timeout),  # each call has its own deadline
            event_hooks={"request": [_bound_farewell], "response": [self._note_status]},
        )
        transport = streamable_http_client(
            url, http_client=client, max_sse_event_size=_MAX_MESSAGE_BYTES, keep_open_on_network_error=True
        )
        async with client, transport as streams:
            yield streams

    async def _note_status(self, response: httpx2.Response) -> None:
        """The SDK's errors leave out the status, which is what tells a bad key from a bad path."""
        if response.request.method == "POST":
            self._http_error = f"HTTP {response.status_code} {response.reason_phrase}" if response.is_error else None

    def _variable(self, name: str) -> str:
        if not (value := os.environ.get(name, "").strip()):
            raise ValueError(f"the environment variable {name} is not set")
        self._keep_secret([value])
        return value

    def _keep_secret(self, values: Iterable[str]) -> None:
        self._secrets += (value for value in values if len(value) >= _SHORTEST_SECRET)

    def _redact(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[hidden]")
        return text


async def _bound_farewell(request: httpx2.Request) -> None:
    """The request that ends a session has no caller's deadline over it, and may go to a server that hangs."""
    if request.method == "DELETE":
        request.extensions["timeout"] = httpx2.Timeout(_FAREWELL_SECONDS).as_dict()


def _schema_of(tool: types.Tool) -> ToolSchema:
    parameters = portable_schema(tool.input_schema)
    return ToolSchema(name=tool.name, description=tool.description or tool.title or "", parameters=parameters)


def _text_of(result: types.CallToolResult) -> str:
    if not result.content and result.structured_content is not None:
        return json.dumps(result.structured_content, ensure_ascii=False)
    return "\n".join(map(_block_text, result.content)) or ("It failed." if result.is_error else "Done.")


def _block_text(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent(text=text) | types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.ResourceLink():
            return f"[{block.name}: {block.uri}]"
        case types.EmbeddedResource():
            return f"[binary resource {block.resource.uri}, not shown]"
        case _:
            return f"[{block.mime_type} {block.type}, not shown]"
