"""The `Operations` of the runtime that holds a state folder, through its socket.

    async with Client(state_dir) as daemon:
        tree = await daemon.perform(Dump())

Only the standard library is imported, so that `dump` starts fast. All operations share one HTTP request, one line
each way for each, so a batch with thousands of runs in flight needs one descriptor. Each `follow` and `trace` has a
connection of its own, so that a slow reader holds up nothing else.
"""

from __future__ import annotations

import asyncio
import itertools
import json
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

from runtime.control._socket import MAX_IN_FLIGHT, MAX_MESSAGE, socket_address

if TYPE_CHECKING:
    from runtime.control.answers import Event, Handled, Json
    from runtime.control.operations import A, Events, Operation, Trace

_GREETING_TIMEOUT = 10.0


class Client:
    """Entering raises "no_daemon" if nothing listens. Operations raise "daemon_gone" once it has gone away."""

    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[Json | None]] = {}
        self._room = asyncio.Semaphore(MAX_IN_FLIGHT)

    async def __aenter__(self) -> Self:
        reader, self._writer = await self._open("/api/pipe")
        self._receiver = asyncio.create_task(self._receive(reader))
        return self

    async def __aexit__(self, *_: object) -> None:
        self._writer.transport.abort()
        await self._receiver

    async def perform(self, operation: Operation[A]) -> A:
        number = next(self._numbers)
        request = _chunk(f"{number} {operation.name} {_arguments(operation)}")
        if len(request) > MAX_MESSAGE:
            raise _error("too_large", f"the request is over {MAX_MESSAGE >> 20} MiB; send less at once", usage=True)
        async with self._room:
            reply = await self._exchange(number, request)
        if reply is None:
            raise self._gone()
        if "error" in reply:
            raise _error(**reply["error"])
        return cast("A", reply["answer"])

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

    async def _exchange(self, number: int, request: bytes) -> Json | None:
        if self._receiver.done():
            return None
        reply: asyncio.Future[Json | None] = asyncio.get_running_loop().create_future()
        self._waiting[number] = reply
        self._writer.write(request)
        try:
            return await reply
        finally:
            del self._waiting[number]
            if reply.cancelled() and not self._writer.is_closing():
                self._writer.write(_chunk(str(number)))

    async def _receive(self, reader: asyncio.StreamReader) -> None:
        try:
            async for line in _lines(reader):
                reply = json.loads(line)
                if (waiter := self._waiting.get(reply["n"])) and not waiter.done():
                    waiter.set_result(reply)
        except (OSError, EOFError):
            pass  # each waiter reports it
        finally:
            for waiter in self._waiting.values():
                if not waiter.done():
                    waiter.set_result(None)

    async def _events(self, reader: asyncio.StreamReader) -> AsyncIterator[Any]:
        try:
            async for line in _lines(reader):
                if line.startswith(b"data:"):
                    yield json.loads(line[5:])
        except (OSError, EOFError):
            raise self._gone() from None

    async def _open(self, path: str, body: bytes = b"") -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        try:
            with socket_address(self._state_dir) as address:
                reader, writer = await asyncio.open_unix_connection(address)
        except (FileNotFoundError, NotADirectoryError, ConnectionRefusedError):
            raise _error(
                "no_daemon", f"no daemon holds {self._state_dir}; start one with `beamtree serve`, or check --state-dir"
            ) from None
        except OSError as error:
            raise _error(
                "no_access", f"cannot open the socket in {self._state_dir}: {error.strerror}; run as the daemon's user"
            ) from None
        try:
            writer.write(
                f"POST {path} HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n".encode() + body
            )
            await self._greeting(reader)
        except BaseException:
            writer.transport.abort()
            raise
        return reader, writer

    async def _greeting(self, reader: asyncio.StreamReader) -> None:
        try:
            async with asyncio.timeout(_GREETING_TIMEOUT):
                head = await reader.readuntil(b"\r\n\r\n")
                if not head.startswith(b"HTTP/1.1 200"):
                    raise _error(**json.loads(await reader.readline())["error"])
        except TimeoutError:
            raise _error(
                "not_answering",
                f"the daemon in {self._state_dir} did not answer in {_GREETING_TIMEOUT:.0f} s; "
                "see whether it is suspended, or in native code that holds the GIL",
            ) from None
        except (OSError, EOFError):
            raise self._gone() from None

    def _gone(self) -> Exception:
        return _error(
            "daemon_gone", f"the daemon in {self._state_dir} went away; accepted runs resume when it is started again"
        )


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
