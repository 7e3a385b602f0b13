"""The listening sockets, and the cap on connections."""

from __future__ import annotations

import asyncio
import logging
import math
import os
import socket
from collections.abc import Callable, MutableSet
from contextlib import suppress
from pathlib import Path
from typing import cast

from aiohttp import web

from actors.lowlevel import log
from runtime._descriptors import identity, keep_from_forks
from runtime.control._http import _wire
from runtime.control._socket import SOCKET_NAME, socket_address
from runtime.errors import BeamtreeError, UsageError

_LINGER = 1.0
_CHECK_SECONDS = 1.0
_RETRY_SECONDS = 0.1
_LOG_SECONDS = 60.0
_ACCEPTS_A_TURN = 100


class Listener:
    """A listening socket. It accepts by itself, because asyncio logs every failure, and hides sockets from us."""

    def __init__(self, listening: socket.socket) -> None:
        self.socket = listening
        self._logged_at = -math.inf

    async def serve(self, protocol: Callable[[], asyncio.Protocol]) -> None:
        """Accept connections until cancelled."""
        loop = asyncio.get_running_loop()
        while True:
            if not await self._wait_for_connection():
                self._restore()
                continue
            accepted = self._accept()
            connecting = (loop.connect_accepted_socket(protocol, each) for each in accepted)
            await asyncio.gather(*connecting, return_exceptions=True)  # a peer may have left already
            if not accepted:
                await asyncio.sleep(_RETRY_SECONDS)

    def close(self) -> None:
        self.socket.close()

    def _restore(self) -> None:
        """Called while nobody connects, in case nobody can."""

    async def _wait_for_connection(self) -> bool:
        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self.socket, ready.set)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_CHECK_SECONDS):
                    await ready.wait()
        finally:
            loop.remove_reader(self.socket)
        return ready.is_set()

    def _accept(self) -> list[socket.socket]:
        accepted = []
        try:
            for _ in range(_ACCEPTS_A_TURN):
                accepted.append(self.socket.accept()[0])
                keep_from_forks(accepted[-1])
        except (BlockingIOError, ConnectionAbortedError):
            pass
        except OSError as error:
            if (now := asyncio.get_running_loop().time()) - self._logged_at >= _LOG_SECONDS:
                self._logged_at = now
                remedy = "connections wait until files are closed; raise the limit on open files (ulimit -n)"
                log(logging.ERROR, "control.cannot_accept", cause=error.strerror, remedy=remedy)
        return accepted


class UnixListener(Listener):
    """The socket in the state folder. If its file is deleted, it makes another."""

    def __init__(self, state_dir: Path) -> None:
        self._path = state_dir.absolute() / SOCKET_NAME
        self._pid = os.getpid()
        self._last_seen: tuple[int, int] | None = None
        try:
            state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            super().__init__(self._listen())
        except OSError as error:
            raise UsageError(
                "no_socket", f"cannot make {state_dir / SOCKET_NAME}: {error.strerror}; choose another state folder"
            ) from None

    def close(self) -> None:
        # Only while the socket is open can no other file have its file's identity.
        if self.socket.fileno() != -1 and os.getpid() == self._pid and identity(self._path) == self._file:
            self._path.unlink(missing_ok=True)
        super().close()

    def _restore(self) -> None:
        found, before = identity(self._path), self._last_seen
        self._last_seen = found
        # A file that has only just appeared may be a successor's, which is about to listen.
        if found == self._file or found not in (None, before):
            return
        with suppress(OSError, UsageError):  # as when the folder is gone too; it is tried again
            old, self.socket = self.socket, self._listen()
            old.close()
            log(logging.WARNING, "control.socket_restored", path=str(self._path))

    def _listen(self) -> socket.socket:
        folder = self._path.parent
        listening = socket.socket(socket.AF_UNIX)
        keep_from_forks(listening)
        try:
            with socket_address(folder) as address:
                if self._path.exists() or self._path.is_symlink():
                    if _is_listening(address):
                        raise UsageError("already_running", f"another runtime holds {folder}; stop it, or use another")
                    self._path.unlink(missing_ok=True)  # left by a runtime that was killed
                listening.bind(address)
            self._path.chmod(0o600)  # nobody can connect before we listen
            listening.listen()
            listening.setblocking(False)
        except BaseException:
            listening.close()
            raise
        self._file = identity(self._path)
        return listening


def _is_listening(address: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(address)
        except OSError as error:
            return isinstance(error, BlockingIOError)  # a full backlog
        return True


def tcp_listener(host: str, port: int) -> Listener:
    try:
        listening = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise UsageError("no_socket", f"cannot listen on {host}:{port}: {cause}; choose another address") from None
    keep_from_forks(listening)
    listening.setblocking(False)
    return Listener(listening)


class ConnectionLimit(asyncio.Protocol):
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
