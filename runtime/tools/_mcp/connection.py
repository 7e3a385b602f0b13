"""One connection to one server, through the official SDK."""

from __future__ import annotations

import asyncio
import json
import os
import sys
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx2
import mcp
import structlog
from mcp import types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from runtime.model import ToolSchema
from runtime.tools._mcp import guard
from runtime.tools._mcp.settings import McpSettings
from runtime.tools._result import MAX_RESULT_CHARS, NotRun, OutcomeUnknown, ToolResult, explain

log = structlog.get_logger("beamtree.tools")

_MAX_TOOLS = 10_000
_MAX_LINE = 1_000
_STDERR_LINES = 3
_SHORTEST_SECRET = 8


class Connection:
    """`on_change` is called when the server may have gone or changed its tools; `list_tools` then tells which."""

    _client: mcp.Client

    def __init__(self, name: str, settings: McpSettings, on_change: Callable[[], None]) -> None:
        self._name = name
        self._settings = settings
        self._on_change = on_change
        self._secrets: list[str] = []
        self._stderr: deque[str] = deque(maxlen=_STDERR_LINES)
        self._ending: str | None = None
        self._http_error: str | None = None

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        """Enter and leave in one task, as the SDK requires."""
        transport = self._http(self._settings.url) if self._settings.url else self._stdio()
        # The model only reads the result, so one that misses its own output schema is still worth having.
        self._client = mcp.Client(transport, message_handler=self._notified, cache=None, validate_tool_results=False)
        async with self._client:
            yield

    async def list_tools(self) -> list[ToolSchema]:
        if self._ending:
            raise ConnectionError(self._ending)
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
            self._on_change()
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
        gone = isinstance(error, ConnectionClosedError | ConnectionError)
        if gone and self._ending:
            cause = self._ending
        elif isinstance(error, MCPError | ValueError | TimeoutError) and not error.__cause__:
            cause = str(error)
        else:
            cause = explain(error.__cause__ or error)
        notes = [self._http_error] if self._http_error else []
        if self._stderr and (gone or isinstance(error, TimeoutError)):
            notes.append(f"its last output: {' | '.join(self._stderr)}")
        return " ".join(self._redact("; ".join([cause, *notes])).split())

    async def _notified(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._on_change()

    @asynccontextmanager
    async def _stdio(self) -> AsyncIterator[Any]:
        settings = self._settings
        env = {**settings.env, **{name: self._variable(name) for name in settings.pass_env}}
        self._keep_secret(env.values())
        # Last on the path: a service rarely has its own virtual environment activated.
        env.setdefault("PATH", os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)]))
        arguments = ["-I", "-S", guard.__file__, str(os.getpid()), *settings.command]
        server = mcp.StdioServerParameters(command=sys.executable, args=arguments, env=env, cwd=settings.cwd)
        reader, writer = os.pipe()
        with open(reader, "rb", buffering=0) as stderr, open(writer, "w") as errlog:
            loop = asyncio.get_running_loop()
            pipe, _ = await loop.connect_read_pipe(lambda: _Lines(self._heard), stderr)
            try:
                async with mcp.stdio_client(server, errlog) as streams:
                    errlog.close()
                    yield streams
            finally:
                pipe.close()

    def _heard(self, line: str | None) -> None:
        """The SDK says nothing when an idle server dies; its stderr does."""
        if line is None or line.startswith(guard.LAST_WORDS):
            self._ending = self._ending or (line or "it exited").removeprefix(guard.LAST_WORDS)
            self._on_change()
        elif line := self._redact(line)[:_MAX_LINE]:
            self._stderr.append(line)
            log.debug("mcp.stderr", server=self._name, line=line)

    @asynccontextmanager
    async def _http(self, url: str) -> AsyncIterator[Any]:
        headers = {header: self._variable(name) for header, name in self._settings.headers_env.items()}
        if self._settings.api_key_env:
            headers["Authorization"] = f"Bearer {self._variable(self._settings.api_key_env)}"
        self._keep_secret([url, urlsplit(url).query, urlsplit(url).password or ""])
        client = await asyncio.to_thread(  # loading the certificates blocks
            httpx2.AsyncClient,
            headers=headers,
            timeout=httpx2.Timeout(None, connect=self._settings.start_timeout),  # each call has its own deadline
            event_hooks={"response": [self._note_status]},
        )
        transport = streamable_http_client(
            url, http_client=client, max_sse_event_size=4 * MAX_RESULT_CHARS, keep_open_on_network_error=True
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


class _Lines(asyncio.Protocol):
    """Passes on each line of a pipe, then None."""

    def __init__(self, deliver: Callable[[str | None], None]) -> None:
        self._deliver = deliver
        self._unfinished = b""

    def data_received(self, data: bytes) -> None:
        *lines, rest = (self._unfinished + data).split(b"\n")
        self._unfinished = rest[: 16 * _MAX_LINE]
        for line in lines:
            self._deliver(line.decode(errors="replace").strip())

    def eof_received(self) -> None:
        self._deliver(None)


def _schema_of(tool: types.Tool) -> ToolSchema:
    parameters = {"type": "object", "properties": {}, **tool.input_schema}  # OpenAI insists on both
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
