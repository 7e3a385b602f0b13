"""The listening sockets, and the cap on connections."""

from __future__ import annotations

import asyncio
import fcntl
import logging
import math
import os
import socket
from collections.abc import Callable, MutableSet
from contextlib import suppress
from pathlib import Path
from typing import cast
from urllib.parse import quote

from aiohttp import web

from actors.lowlevel import log
from runtime._descriptors import identity, keep_from_forks
from runtime.control._http import _wire
from runtime.control._socket import SOCKET_NAME, new_replica_socket, pid_of, socket_address, sockets_in
from runtime.errors import BeamtreeError, UsageError

_LINGER = 1.0
_RETRY_SECONDS = 0.1
_LOG_SECONDS = 60.0
_ACCEPTS_A_TURN = 100


class Listener:
    """A listening socket. It accepts by itself, because asyncio logs every failure, and hides sockets from us."""

    _check_every = 5.0  # seconds

    def __init__(self, listening: socket.socket) -> None:
        self.socket = listening
        self._logged_at = -math.inf

    async def serve(self, protocol: Callable[[], asyncio.Protocol]) -> None:
        """Accept connections until cancelled."""
        loop = asyncio.get_running_loop()
        check_at = loop.time() + self._check_every
        while True:
            if loop.time() >= check_at:
                self._restore()
                check_at = loop.time() + self._check_every
            if not await self._wait_for_connection():
                continue
            accepted = self._accept()
            connecting = (loop.connect_accepted_socket(protocol, each) for each in accepted)
            await asyncio.gather(*connecting, return_exceptions=True)  # a peer may have left already
            if not accepted:
                await asyncio.sleep(_RETRY_SECONDS)

    def close(self) -> None:
        self.socket.close()

    def _restore(self) -> None:
        """Called now and then, in case nobody can connect."""

    async def _wait_for_connection(self) -> bool:
        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self.socket, ready.set)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._check_every):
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

    def __init__(self, state_dir: Path, name: str = SOCKET_NAME) -> None:
        self._path = state_dir.absolute() / name
        self._pid = os.getpid()
        self._last_seen: tuple[int, int] | None = None
        try:
            state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            _remove_stale_sockets(state_dir)
            super().__init__(self._listen())
        except OSError as error:
            raise UsageError(
                "no_socket", f"cannot make {state_dir / name}: {error.strerror}; choose another state folder"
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
        folder, name = self._path.parent, self._path.name
        if _is_listening(folder, name):
            raise UsageError("already_running", f"another runtime holds {folder}; stop it, or use another")
        # Under its own name, a socket that does not listen yet would be taken for a dead runtime's.
        unfinished = folder / f".{new_replica_socket()}"
        listening = socket.socket(socket.AF_UNIX)
        keep_from_forks(listening)
        try:
            with socket_address(folder, unfinished.name) as address:
                listening.bind(address)
            unfinished.chmod(0o600)  # nobody can connect before we listen
            listening.listen()
            listening.setblocking(False)
            file = identity(unfinished)
            unfinished.replace(self._path)
        except BaseException:
            listening.close()
            with suppress(OSError):
                unfinished.unlink()
            raise
        self._file = file
        return listening


class ReplicaListener(UnixListener):
    """One of several sockets in a state folder. It takes the link `control.sock` whenever that leads to nobody."""

    _check_every = 1.0  # a replica is killed far more often than a socket's file is deleted

    def __init__(self, state_dir: Path) -> None:
        super().__init__(state_dir, new_replica_socket())
        self._mend_link()

    def close(self) -> None:
        is_ours = self.socket.fileno() != -1 and os.getpid() == self._pid
        super().close()
        if is_ours:
            self._mend_link()

    def _restore(self) -> None:
        super()._restore()
        self._mend_link()

    def _mend_link(self) -> None:
        """Several may do this at once, since any live socket will do."""
        folder = self._path.parent
        with suppress(OSError):
            if _is_listening(folder, SOCKET_NAME):
                return
            _remove_stale_sockets(folder)
            if live := [name for name in sockets_in(folder) if name != SOCKET_NAME]:
                (link := folder / f".{new_replica_socket()}").symlink_to(live[0])
                link.replace(folder / SOCKET_NAME)
            else:
                (folder / SOCKET_NAME).unlink()


def _remove_stale_sockets(folder: Path) -> None:
    """Those of replicas that were killed. No name is used twice."""
    for name in sockets_in(folder):
        if pid_of(name) is not None and not _is_listening(folder, name):
            (folder / name).unlink(missing_ok=True)


def _is_listening(folder: Path, name: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe, socket_address(folder, name) as address:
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


class SharedPort:
    """A port that the replicas in a state folder all ask for. One serves it, and another takes it when that one goes.

    SO_REUSEPORT would also let in a runtime on another database, and send requests to a process that is paused.
    """

    def __init__(self, state_dir: Path, host: str, port: int) -> None:
        self._address = host, port
        self._listener: Listener | None = None
        path = state_dir / f"http-{quote(host, safe='')}-{port}.lock"
        try:
            self._lock = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "rb")
        except OSError as error:
            raise UsageError(
                "no_socket", f"cannot make {path}: {error.strerror}; choose another state folder"
            ) from None
        keep_from_forks(self._lock)
        try:
            self._take()
        except BaseException:
            self.close()
            raise
        if self._listener is None:
            log(logging.INFO, "control.port_shared", host=host, port=port)

    async def serve(self, protocol: Callable[[], asyncio.Protocol]) -> None:
        failures = 0
        while self._listener is None:
            await asyncio.sleep(_RETRY_SECONDS)
            try:
                self._take()
            except UsageError as error:
                failures += 1
                if failures == 2:  # a process that dies may free the lock a moment before the port
                    log(logging.ERROR, "control.cannot_listen", cause=error.message)
        await self._listener.serve(protocol)

    def close(self) -> None:
        if self._listener:
            self._listener.close()
        self._lock.close()

    def _take(self) -> None:
        with suppress(BlockingIOError):
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._listener = tcp_listener(*self._address)


class ConnectionLimit(asyncio.Protocol):
    """A protocol that hands a new connection to aiohttp, or answers 429 if there are `limit` already."""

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
