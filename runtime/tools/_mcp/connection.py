"""One connection to one server, through the official SDK."""

from __future__ import annotations

import asyncio
import json
import logging
import os
import sys
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx2
import mcp
from mcp import types
from mcp.client import MCPMessage, SendNext
from mcp.client.stdio import get_default_environment
from mcp.shared.exceptions import ConnectionClosedError, MCPError

from actors import Command, ProcessExited
from actors.lowlevel import log
from runtime.tools._call import Interrupted, NotRun
from runtime.tools._mcp.http import Http, collect_statuses, status_line
from runtime.tools._mcp.listing import Listed, read_entry
from runtime.tools._mcp.results import converted
from runtime.tools._mcp.settings import McpSettings, most_calls
from runtime.tools._mcp.stdio import Stdio
from runtime.tools._result import ToolResult, explain

_MAX_TOOLS = 10_000
_MAX_MESSAGE_BYTES = 64 * 2**20
_MAX_CAUSE_CHARS = 600
_SHORTEST_SECRET = 8
_PROBE_SECONDS = 2.0
_NEVER_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout)
_GAVE_UP_WAITING = (408, 499)  # what gateways answer while the tool may be at work


class Connection:
    """One session with a server.

    `doubt` is called when the server may have gone or changed its tools; `list_tools` then tells which.
    """

    _client: mcp.Client

    def __init__(self, name: str, settings: McpSettings, folder: Path | None, doubt: Callable[[], None]) -> None:
        self._name = name
        self._settings = settings
        self._folder = folder
        self.doubt = doubt
        self._secrets: list[str] = []
        self._stdio: Stdio | None = None
        self._ending: ProcessExited | str | None = None
        self._calls = 0
        self._http: Http | None = None

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        """Enter and leave in one task, as the SDK requires."""
        if url := self._settings.url:
            self._keep_secret([url, urlsplit(url).query, urlsplit(url).password or ""])
            patience, most = self._settings.start_timeout, most_calls(self._settings) or 0
            self._http = Http(url, self._headers(), patience, _MAX_MESSAGE_BYTES, most)
            transport = self._http.streams()
        else:
            self._stdio = Stdio(self._command(), _MAX_MESSAGE_BYTES, self._log_output, self._log_dropped, self._ended)
            transport = self._stdio.streams()
        # The model only reads the result, so one that misses its own output schema is still worth having.
        self._client = mcp.Client(
            transport,
            message_handler=self._notified,
            middleware=[_make_acceptable],
            cache=None,
            validate_tool_results=False,
        )
        async with self._client:
            yield

    async def hang_up(self) -> None:
        """Give a server of our own the chance to exit cleanly."""
        if self._stdio:
            await self._stdio.hang_up()

    @property
    def pid(self) -> int | None:
        return self._stdio.process.pid if self._stdio and self._stdio.process else None

    async def list_tools(self) -> list[Listed]:
        tools: list[Listed] = []
        cursor = None
        while len(tools) <= _MAX_TOOLS:
            page = await self._client.list_tools(cursor=cursor)
            tools += (Listed(each.name, parameters=each.input_schema, **each.meta or {}) for each in page.tools)
            if not (cursor := page.next_cursor):
                return tools
        raise ValueError(f"it lists more than {_MAX_TOOLS:,} tools")

    async def check_session(self) -> None:
        """Doubts a server that no longer knows our session, as after a restart.

        Servers say so with any status, and after a 500 nobody can tell whether a call ran. So a ping goes first.
        """
        if self._http and self._http.has_session:
            await self._is_lost()

    async def call(self, tool: str, arguments: dict[str, Any]) -> ToolResult:
        """Raises NotRun if the server never took the request, and Interrupted if its answer never came."""
        self._calls += 1
        try:
            with collect_statuses() as statuses:
                result = await self._client.call_tool(tool, arguments)
        except ConnectionClosedError as error:
            self.doubt()
            # With a status, the server had the call, and it is the attempt to resume its answer that failed.
            cause = self.explain(error, with_output=self._calls == 1)  # else another call may have printed it
            if not statuses and isinstance(error.__cause__, _NEVER_SENT):
                raise NotRun(f"MCP server {self._name!r} is unreachable ({cause})") from None
            raise Interrupted(f"MCP server {self._name!r} went away in mid-call ({cause})") from None
        except MCPError as error:
            return await self._answered_with(error, statuses)
        given = converted(result)
        return replace(given, text=self._redact(given.text)) if given.is_error else given

    async def _answered_with(self, error: MCPError, statuses: list[int]) -> ToolResult:
        said = error.message
        if (status := statuses[-1] if statuses else 0) >= 400:
            said += f" ({status_line(status)})"
        if error.data is not None:
            said += f"; data: {json.dumps(error.data, ensure_ascii=False)}"
        said = self._redact(said)
        lost = status >= 400 and status != HTTPStatus.TOO_MANY_REQUESTS and await self._is_lost()
        if status >= 500 or status in _GAVE_UP_WAITING:
            raise Interrupted(f"MCP server {self._name!r} failed: {said}")
        if lost and len(statuses) == 1:  # it refuses whatever we ask, so this refusal is not the tool's
            raise NotRun(f"MCP server {self._name!r} refused the request: {said}")
        return ToolResult(f"MCP server {self._name!r} answered with an error: {said}", is_error=True)

    async def _is_lost(self) -> bool:
        """Whether even harmless requests fail, which puts the server in doubt. One that is only busy is not lost."""
        with collect_statuses() as statuses:
            try:
                async with asyncio.timeout(_PROBE_SECONDS):
                    if self._http and self._http.has_session:
                        with suppress(MCPError):  # not every server knows ping
                            await self._client.session.send_ping()
                            return False
                    await self._client.list_tools()
                    return False
            except TimeoutError:
                return False
            except Exception:  # also of a client that has been closed meanwhile
                if HTTPStatus.TOO_MANY_REQUESTS in statuses:
                    return False
        self.doubt()
        return True

    def explain(self, error: BaseException, with_output: bool = True) -> str:
        """The cause of a failure in one line, with what the server last said and without any key."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(self._ending, ProcessExited) and not with_output:
            cause = str(ProcessExited(self._ending.program, self._ending.status, ()))
        elif self._ending:
            cause = str(self._ending)
        elif isinstance(error, MCPError | ValueError | TimeoutError) and not error.__cause__:
            cause = str(error)
        else:
            cause = explain(error.__cause__ or error)
        if isinstance(error, TimeoutError) and self._stdio and self._stdio.process and self._stdio.process.stderr:
            cause += f"; its last output: {self._stdio.process.stderr[-1]}"
        if self._http and self._http.last_error:
            cause += f" ({self._http.last_error})"
        cause = " ".join(self._redact(cause).split())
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
        return Command(settings.command, env=env, cwd=cwd, pipes=True)

    def _log_output(self, line: str) -> None:
        log(logging.DEBUG, "mcp.output", server=self._name, line=self._redact(line)[:_MAX_CAUSE_CHARS])

    def _log_dropped(self, lines: int, size: int) -> None:
        log(logging.WARNING, "mcp.output_dropped", server=self._name, lines=lines, bytes=size)

    def _ended(self, how: ProcessExited | str) -> None:
        self._ending = how
        self.doubt()

    def _headers(self) -> dict[str, str]:
        headers = {header: self._variable(name) for header, name in self._settings.headers_env.items()}
        if self._settings.api_key_env:
            headers["Authorization"] = f"Bearer {self._variable(self._settings.api_key_env)}"
        return headers

    def _variable(self, name: str) -> str:
        if not (value := os.environ.get(name, "").strip()):
            raise ValueError(f"the environment variable {name} is not set")
        self._keep_secret([value])
        return value

    def _keep_secret(self, values: Iterable[str]) -> None:
        for value in values:
            if len(value) >= _SHORTEST_SECRET:
                self._secrets += {value, json.dumps(value, ensure_ascii=False)[1:-1]}  # also as JSON spells it

    def _redact(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[hidden]")
        return text


async def _make_acceptable(message: MCPMessage[Any], call_next: SendNext) -> dict[str, Any]:
    """The SDK refuses a whole answer for one flaw, so it gets each tool as we read it."""
    answer = await call_next(message)
    if message.method == "tools/list" and isinstance(entries := answer.get("tools"), list):
        return {**answer, "tools": [_for_sdk(read_entry(entry)) for entry in entries]}
    if message.method == "tools/call" and "structuredContent" in answer:
        return {**answer, "content": answer.get("content") or []}
    return answer


def _for_sdk(tool: Listed) -> dict[str, Any]:
    return {
        "name": tool.name,
        "inputSchema": tool.parameters,
        "_meta": {"description": tool.description, "fault": tool.fault},
    }
