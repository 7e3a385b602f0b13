"""The `Operations` of the runtime that holds a state folder, through its socket.

    async with Client(state_dir) as daemon:
        tree = await daemon.perform(Dump())

Only the standard library is imported, so that `dump` starts fast. All operations share one HTTP request, one line
each way for each, so a batch with thousands of runs in flight needs one descriptor. Each `follow` and `trace` has a
connection of its own, so that a slow reader holds up nothing else.
"""

from __future__ import annotations

import asyncio
import json
import weakref
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

from runtime._requests import Request, Requests
from runtime.control._socket import MAX_IN_FLIGHT, MAX_MESSAGE, SOCKET_NAME, pid_of, socket_address, sockets_in
from runtime.control.operations import Health

if TYPE_CHECKING:
    from runtime.control.answers import Condition, Event, Handled
    from runtime.control.operations import A, Events, Operation, Trace

_ANSWER_TIMEOUT = 10.0
_WAIT_FOR_ALL = 0.5
_FRAMING = 24  # bytes, for a request's number and its chunk
_ABSENT = ("no_daemon", "daemon_gone")


class Client:
    """A connection to the runtime that holds a state folder.

    Entering raises "no_daemon" if nothing listens. Operations raise "daemon_gone" once it has gone away.

    Of several replicas in the folder it reaches the readiest, or the one with that `pid`, and stays with it.
    """

    def __init__(self, state_dir: Path, *, pid: int | None = None) -> None:
        self._not_ready: dict[int | None, str] = {}
        self._state_dir = state_dir
        self._pid = pid
        self._socket = SOCKET_NAME
        self._is_chosen = False
        self._connections: weakref.WeakSet[asyncio.WriteTransport] = weakref.WeakSet()
        self._room = asyncio.Semaphore(MAX_IN_FLIGHT)

    def _each(self) -> list[Self]:
        """A client for each runtime that this one might reach. Some of those may have gone."""
        clients = []
        for name in sockets_in(self._state_dir):
            if self._pid is None or pid_of(name) in (None, self._pid):
                clients.append(client := type(self)(self._state_dir, pid=self._pid))
                client._socket, client._is_chosen = name, True
        return clients

    async def __aenter__(self) -> Self:
        while True:
            has_others = not self._is_chosen and await self._choose()
            try:
                reader, self._writer = await self._open("/api/pipe")
                break
            except Exception as error:
                if not (has_others and _is_absent(error)):
                    raise
        self._requests = Requests(self._withdraw, self._gone)
        self._receiver = asyncio.create_task(self._receive(reader))
        try:
            if self._pid not in (None, pid_of(self._socket)) and (await self.perform(Health()))["pid"] != self._pid:
                raise self._absent()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._writer.transport.abort()
        await self._receiver

    async def _choose(self) -> bool:
        """Returns whether there was a choice. One that is paused is waited for only if no other answers."""
        if not (clients := self._each()):
            raise self._absent()
        self._socket = clients[0]._socket
        if len(clients) == 1:
            return False
        checks = {asyncio.create_task(client._health()): client for client in clients}
        try:
            _, silent = await asyncio.wait(checks, timeout=_WAIT_FOR_ALL)
            while not (answered := [each for each in checks if each.done() and not each.exception()]) and silent:
                _, silent = await asyncio.wait(silent, return_when=asyncio.FIRST_COMPLETED)
            reasons = dict.fromkeys(silent, "it is slow to answer, or paused")
        finally:
            for check in checks:
                check.cancel()
            failures = await asyncio.gather(*checks, return_exceptions=True)
        if not answered:
            raise next((x for x in failures if isinstance(x, Exception) and not _is_absent(x)), self._absent())
        best = min(answered, key=lambda check: _rank(check.result()))
        reasons |= {each: reason for each in answered if (reason := each.result()["reason"])}
        self._not_ready = {pid_of(checks[each]._socket): reason for each, reason in reasons.items() if each is not best}
        self._socket = checks[best]._socket
        return True

    async def _health(self) -> Condition:
        async with self:
            try:
                async with asyncio.timeout(_ANSWER_TIMEOUT):
                    return await self.perform(Health())
            except TimeoutError:
                raise self._silent() from None

    async def perform(self, operation: Operation[A]) -> A:
        line = f"{operation.name} {_arguments(operation)}"
        if len(line) + _FRAMING > MAX_MESSAGE:
            raise _error("too_large", f"the request is over {MAX_MESSAGE >> 20} MiB; send less at once", usage=True)
        async with self._room:
            with self._requests.open(None) as request:
                self._writer.write(_chunk(f"{request.number} {line}"))
                return cast("A", await request.wait())

    def follow(self, events: Events) -> AbstractAsyncContextManager[AsyncIterator[Event]]:
        return self._stream("/api/follow", events)

    def trace(self, trace: Trace) -> AbstractAsyncContextManager[AsyncIterator[Handled]]:
        return self._stream("/api/trace", trace)

    @asynccontextmanager
    async def _stream(self, path: str, wanted: Events | Trace) -> AsyncIterator[AsyncIterator[Any]]:
        reader, writer = await self._open(path, _chunk(_arguments(wanted)) + b"0\r\n\r\n")
        try:
            yield self._events(reader)
        finally:
            writer.transport.abort()

    def _withdraw(self, request: Request[None]) -> None:
        if not self._writer.is_closing():
            self._writer.write(_chunk(str(request.number)))

    async def _receive(self, reader: asyncio.StreamReader) -> None:
        with closing(self._requests), suppress(OSError, EOFError):  # each request reports the loss
            async for line in _lines(reader):
                reply = json.loads(line)
                self._requests.answer(reply["n"], _error(**reply["error"]) if "error" in reply else reply["answer"])

    async def _events(self, reader: asyncio.StreamReader) -> AsyncIterator[Any]:
        try:
            async for line in _lines(reader):
                if line.startswith(b"data:"):
                    yield json.loads(line[5:])
        except (OSError, EOFError):
            raise self._gone() from None

    async def _open(self, path: str, body: bytes = b"") -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        try:
            with socket_address(self._state_dir, self._socket) as address:
                reader, writer = await asyncio.open_unix_connection(address)
        except (FileNotFoundError, NotADirectoryError, ConnectionRefusedError):
            raise self._absent() from None
        except OSError as error:
            raise _error(
                "no_access", f"cannot open the socket in {self._state_dir}: {error.strerror}; run as the daemon's user"
            ) from None
        try:
            if writer.get_extra_info("peername") is None:  # asyncio takes a full backlog for a connection
                raise self._silent()
            writer.write(
                f"POST {path} HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n".encode() + body
            )
            self._connections.add(writer.transport)
            await self._read_headers(reader)
        except BaseException:
            writer.transport.abort()
            raise
        return reader, writer

    async def _read_headers(self, reader: asyncio.StreamReader) -> None:
        try:
            async with asyncio.timeout(_ANSWER_TIMEOUT):
                head = await reader.readuntil(b"\r\n\r\n")
                if not head.startswith(b"HTTP/1.1 200"):
                    raise _error(**json.loads(await reader.readline())["error"])
        except TimeoutError:
            raise self._silent() from None
        except (OSError, EOFError):
            raise self._gone() from None

    def _silent(self) -> Exception:
        return _error(
            "not_answering",
            f"the daemon in {self._state_dir} did not answer in {_ANSWER_TIMEOUT:.0f} s; "
            "see whether it is suspended, or in native code that holds the GIL",
        )

    def _absent(self) -> Exception:
        if self._pid is not None:
            return _error("no_daemon", f"no runtime in {self._state_dir} has the pid {self._pid}; `dump` lists them")
        return _error(
            "no_daemon", f"no daemon holds {self._state_dir}; start one with `beamtree serve`, or check --state-dir"
        )

    def _gone(self) -> Exception:
        return _error(
            "daemon_gone", f"the daemon in {self._state_dir} went away; accepted runs resume when it is started again"
        )


class CommandClient(Client):
    """A client as the commands use it, which know of the several replicas in a folder. It is not public."""

    @property
    def socket(self) -> str:
        """The name of the one that it reaches, once it is entered."""
        return self._socket

    @property
    def pid(self) -> int | None:
        """Of the replica that it reaches. None for a runtime that has the folder to itself."""
        return pid_of(self._socket)

    @property
    def not_ready(self) -> dict[int | None, str]:
        """By pid, why each of the folder's other replicas was not ready at entry, if it was not."""
        return self._not_ready

    def each(self) -> list[Self]:
        return self._each()

    def disconnect(self) -> None:
        """All that is in flight raises "daemon_gone". Nothing that it began is undone."""
        for connection in list(self._connections):
            connection.abort()


def _rank(health: Condition) -> tuple[bool, ...]:
    """The lowest is the best replica to use."""
    return health["temporary"], not health["alive"], health["reason"] == "draining", not health["ready"]


def _is_absent(error: BaseException | None) -> bool:
    return getattr(error, "kind", None) in _ABSENT


def _arguments(operation: Operation[Any] | Trace) -> str:
    """Defaults are left out, so that a daemon that is older than this client refuses only what it cannot do."""
    kind = type(operation)
    return json.dumps({name: value for name, value in vars(operation).items() if value != getattr(kind, name, ...)})


def _chunk(line: str) -> bytes:
    return f"{len(line) + 1:x}\r\n{line}\n\r\n".encode("ascii")


async def _lines(reader: asyncio.StreamReader) -> AsyncIterator[bytes]:
    """The lines of a chunked body. Raises EOFError if it is cut short."""
    begun: list[bytes] = []
    while size := int(await reader.readuntil(b"\r\n"), 16):
        *ends, rest = (await reader.readexactly(size + 2))[:-2].split(b"\n")
        for end in ends:
            yield b"".join([*begun, end])
            begun.clear()
        begun.append(rest)


def _error(kind: str, message: str, usage: bool = False) -> Exception:
    from runtime.errors import BeamtreeError, UsageError  # these bring in the kernel, which success does not need

    return (UsageError if usage else BeamtreeError)(kind, message)
