"""The listening sockets, and the cap on connections."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Iterator, MutableSet
from contextlib import contextmanager
from pathlib import Path
from typing import cast

from aiohttp import web

from runtime.control._http import _wire
from runtime.control._socket import SOCKET_NAME, socket_address
from runtime.errors import BeamtreeError, UsageError

_LINGER = 1.0


@contextmanager
def unix_listener(state_dir: Path) -> Iterator[socket.socket]:
    path = state_dir / SOCKET_NAME
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            with socket_address(state_dir) as address:
                if _is_listening(address):
                    raise UsageError("already_running", f"another runtime holds {state_dir}; stop it, or use another")
                path.unlink(missing_ok=True)  # left by a runtime that was killed
                listener.bind(address)
            path.chmod(0o600)  # nobody can connect before we listen
            listener.listen()
        except OSError as error:
            raise UsageError(
                "no_socket", f"cannot make {path}: {error.strerror}; choose another state folder"
            ) from None
        try:
            yield listener
        finally:
            path.unlink(missing_ok=True)


def _is_listening(address: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(address)
        except OSError as error:
            return isinstance(error, BlockingIOError)  # a full backlog
        return True


def tcp_listener(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise UsageError("no_socket", f"cannot listen on {host}:{port}: {cause}; choose another address") from None


class Door(asyncio.Protocol):
    """Hands a new connection to aiohttp, or answers 429 if there are `limit` already."""

    def __init__(self, server: web.Server, limit: int, transports: MutableSet[asyncio.Transport]) -> None:
        self._server = server
        self._limit = limit
        self._transports = transports

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        transport = cast("asyncio.Transport", transport)
        self._transports.add(transport)
        if len(self._server.connections) < self._limit:
            handler = self._server()
            transport.set_protocol(handler)
            handler.connection_made(transport)
        else:
            transport.write(self._refusal())
            transport.write_eof()
            # Closing with the request unread would send a reset, which can overtake the answer.
            asyncio.get_running_loop().call_later(_LINGER, transport.abort)

    def _refusal(self) -> bytes:
        busy = BeamtreeError("busy", f"{self._limit} connections are open, which is the limit; try again shortly")
        body = _wire.encode({"error": _wire.failure_json(busy)}) + b"\n"
        head = (
            "HTTP/1.1 429 Too Many Requests\r\nContent-Type: application/json\r\nConnection: close\r\n"
            f"Retry-After: {_wire.RETRY_AFTER}\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        return head.encode() + body
