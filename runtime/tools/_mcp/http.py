"""MCP's streamable HTTP transport: the SDK's own, with an eye on the statuses, which its errors leave out."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from typing import Any

import httpx2
from mcp.client.streamable_http import MCP_SESSION_ID, streamable_http_client

_FAREWELL_SECONDS = 2.0
_SPARE_CONNECTIONS = 200  # for notifications, and for cancelled calls that a server leaves open
_LOOPBACK = ("all://127.0.0.1", "all://localhost", "all://[::1]")

# The SDK posts each request in a copy of its sender's context.
_statuses: ContextVar[list[int]] = ContextVar("statuses")


class Http:
    """The HTTP transport to one server. `last_error` tells a bad key from a bad path; None after a success."""

    def __init__(
        self, url: str, headers: dict[str, str], connect_timeout: float, max_message_bytes: int, most_calls: int
    ) -> None:
        self.last_error: str | None = None
        self.has_session = False
        self._url = url
        self._headers = headers
        self._connect_timeout = connect_timeout
        self._max_message_bytes = max_message_bytes
        self._limits = httpx2.Limits(max_connections=most_calls + _SPARE_CONNECTIONS, max_keepalive_connections=20)

    @asynccontextmanager
    async def streams(self) -> AsyncIterator[Any]:
        client = await asyncio.to_thread(  # loading the certificates blocks
            httpx2.AsyncClient,
            headers=self._headers,
            mounts=dict.fromkeys(_LOOPBACK),  # a proxy cannot reach these, and must not be given their keys
            # Each call has its own deadline. None waits for a connection here, where a cancel could not reach it.
            timeout=httpx2.Timeout(None, connect=self._connect_timeout, pool=0),
            limits=self._limits,
            event_hooks={"request": [_bound_farewell], "response": [self._note]},
        )
        transport = streamable_http_client(
            self._url, http_client=client, max_sse_event_size=self._max_message_bytes, keep_open_on_network_error=True
        )
        async with client, transport as streams:
            yield streams

    async def _note(self, response: httpx2.Response) -> None:
        if response.request.method == "POST":
            self.has_session |= MCP_SESSION_ID in response.request.headers
            self.last_error = status_line(response.status_code) if response.is_error else None
            if not response.is_redirect:
                _statuses.get([]).append(response.status_code)


@contextmanager
def collect_statuses() -> Iterator[list[int]]:
    """Of the requests that this task makes within the block, in order. Over stdio there are none."""
    statuses: list[int] = []
    token = _statuses.set(statuses)
    try:
        yield statuses
    finally:
        _statuses.reset(token)


def status_line(status: int) -> str:
    return f"HTTP {status} {httpx2.codes.get_reason_phrase(status)}".strip()


async def _bound_farewell(request: httpx2.Request) -> None:
    """The request that ends a session has no caller's deadline over it, and may go to a server that hangs."""
    if request.method == "DELETE":
        request.extensions["timeout"] = httpx2.Timeout(_FAREWELL_SECONDS).as_dict()
