"""The loopback port of one incarnation of one agent. A task of the agent's actor serves it, so it ends with that.

No table of tokens is shared, so a token can reach nothing but its own agent. A response is written only once the whole
reply is in the journal.
"""

from __future__ import annotations

import asyncio
import logging
import secrets
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from aiohttp import web

from runtime._values import TOKEN_PREFIX
from runtime.errors import BeamtreeError, UsageError
from runtime.foreign._program import BodyOrError, EndpointRequest, Program
from runtime.foreign._protocols import PROTOCOLS, Protocol
from runtime.foreign._retries import EndpointCall
from runtime.providers import parse_json, serialise

MAX_BODY = 64 << 20  # more than any provider takes
KEEP_ALIVE = 15.0  # seconds between the blanks that a request is sent while it waits

_HOST = "127.0.0.1"
_BACKLOG = 1024
_PASSED_ON = ("anthropic-beta", "openai-beta")
_STATUSES = {"bad_token": 401, "not_found": 404, "not_working": 410, "too_large": 413, "busy": 429}
_FINAL = {"x-should-retry": "false"}
_SILENT = logging.Logger(__name__, logging.CRITICAL)  # aiohttp would quote a malformed header, token and all


class EndpointServer:
    """An agent's HTTP server. It listens from its construction, which raises OSError if it cannot.

    `find` gives the program at a path's prefix.
    """

    def __init__(self, find: Callable[[str], Program | None]) -> None:
        self._find = find
        self._socket = socket.create_server((_HOST, 0), backlog=_BACKLOG)
        self.url = f"http://{_HOST}:{self._socket.getsockname()[1]}"
        self.token = TOKEN_PREFIX + secrets.token_hex(20)

    async def serve(self) -> None:
        """Until it is cancelled."""
        loop = asyncio.get_running_loop()
        new_request = partial(web.BaseRequest, loop=loop, client_max_size=MAX_BODY)
        handlers = web.Server(
            self._handle, request_factory=new_request, handler_cancellation=True, access_log=None, logger=_SILENT
        )
        server = await loop.create_server(handlers, sock=self._socket, backlog=_BACKLOG, start_serving=False)
        try:
            await server.start_serving()
            await asyncio.Future()
        finally:
            server.close()
            for connection in handlers.connections:
                if connection.transport:
                    connection.transport.abort()

    def close(self) -> None:
        self._socket.close()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        prefix, _, path = request.path.partition("/v1")
        protocol = PROTOCOLS.get(path.removeprefix("/v1"))  # libraries differ on who adds it
        try:
            self._check_token(request)
            if protocol is None or request.method != "POST" or (program := self._find(prefix)) is None:
                served = ", ".join(f"/v1{path}" for path in PROTOCOLS)
                raise UsageError("not_found", f"this endpoint serves only POST to {served}")
            asked = await _read(request, protocol, self.token)
            call = program.call(asked)
        except BeamtreeError as error:
            return _refusal(protocol or PROTOCOLS["/messages"], error)
        call.waiters += 1
        try:
            return await _respond(request, protocol, call, streams=bool(asked.body.get("stream")))
        finally:
            call.waiters -= 1

    def _check_token(self, request: web.BaseRequest) -> None:
        headers, token = request.headers, self.token.encode()
        keys = (headers.get("authorization", "").removeprefix("Bearer "), headers.get("x-api-key", ""))
        if not any(secrets.compare_digest(key.encode(errors="replace"), token) for key in keys):
            raise UsageError("bad_token", "the API key is not this agent's token; a restart gives the agent a new one")


async def _read(request: web.BaseRequest, protocol: Protocol, token: str) -> EndpointRequest:
    if request.headers.get("expect", "").lower() == "100-continue" and request.transport:  # as curl's and .NET's do
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    try:
        content = (await request.read()).replace(token.encode(), b"[token]")  # a tool may print its environment
        body = parse_json(content)
    except web.HTTPRequestEntityTooLarge:
        raise UsageError("too_large", f"the request has more than {MAX_BODY >> 20} MB; send less") from None
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, dict):
        raise UsageError("bad_request", "the request's body is not a JSON object")
    given, count = request.headers, request.headers.get("x-stainless-retry-count", "")[:9]
    headers = {name: ",".join(given.getall(name)) for name in _PASSED_ON if name in given}
    if not all(value.isascii() and value.isprintable() for value in headers.values()):
        raise UsageError("bad_request", "a header of the request is not plain ASCII")
    return EndpointRequest(protocol, content, body, headers, int(count) if count.isdecimal() else 0)


async def _respond(
    request: web.BaseRequest, protocol: Protocol, call: EndpointCall[BodyOrError], *, streams: bool
) -> web.StreamResponse:
    """A call may queue for longer than an SDK would wait in silence. Neither JSON nor a stream minds a blank line."""
    content_type = "text/event-stream" if streams else "application/json"
    begun: web.StreamResponse | None = None
    with suppress(ConnectionError):
        while not (await asyncio.wait([call.result], timeout=KEEP_ALIVE))[0]:
            if begun is None:
                await (begun := web.StreamResponse(headers={"content-type": content_type})).prepare(request)
            await begun.write(b"\n")
        ended = call.result.cancelled() or call.result.exception()
        result = UsageError("not_working", "the agent has ended") if ended else call.result.result()
        if isinstance(result, bytes):
            call.is_sent = True
            if begun is None:
                return web.Response(body=result, content_type=content_type)
            await begun.write_eof(result)
            return begun
        if begun is None:
            call.is_sent = True
            return _refusal(protocol, result)
    if request.transport:  # it is too late for a status, so the SDK's retry gets that
        request.transport.abort()
    return begun or web.Response(status=500)


def _refusal(protocol: Protocol, error: BeamtreeError) -> web.Response:
    body, status = serialise(protocol.error(error.kind, error.message)), _STATUSES.get(error.kind, 400)
    return web.Response(status=status, body=body, content_type="application/json", headers=_FINAL)
