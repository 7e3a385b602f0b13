"""MCP's stdio transport, over a guarded process group.

The SDK's own leaves the server running if we are killed, and says nothing when an idle server dies.
"""

from __future__ import annotations

import asyncio
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from time import thread_time
from typing import Any

import anyio
from anyio.abc import ObjectReceiveStream, ObjectSendStream
from mcp import types
from mcp.shared.message import SessionMessage

from actors import Command, ProcessExited, ProcessGroup, open_process
from actors.lowlevel import Output, rest_after

_GRACE_SECONDS = 1.0
_READ_BYTES = 2**16
_CHATTER = ("notifications/message", "notifications/progress")  # nothing listens for these


class Stdio:
    """A server's process, with one JSON message on each line of its stdin and stdout."""

    def __init__(
        self,
        command: Command,
        max_message_bytes: int,
        on_output: Callable[[str], None],
        on_dropped: Callable[[int, int], None],
        on_end: Callable[[ProcessExited | str], None],
    ) -> None:
        self.process: ProcessGroup | None = None
        self._command = command
        self._max_message_bytes = max_message_bytes
        self._on_output = on_output
        self._on_dropped = on_dropped
        self._on_end = on_end

    @asynccontextmanager
    async def streams(self) -> AsyncIterator[Any]:
        deliver, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
        send, outgoing = anyio.create_memory_object_stream[SessionMessage]()
        with deliver, incoming, send, outgoing:
            async with open_process(self._command, on_stderr=self._on_output, on_dropped=self._on_dropped) as process:
                self.process = process
                async with anyio.create_task_group() as pumps:
                    pumps.start_soon(self._read_until_end, process, deliver)
                    pumps.start_soon(self._write, process, outgoing)
                    yield incoming, send
                    pumps.cancel_scope.cancel()

    async def hang_up(self) -> None:
        """Close its stdin, then send SIGTERM, as the protocol asks. Leaving `streams` kills whatever is left."""
        if process := self.process:
            for ask_to_exit in (process.stdin.close, lambda: process.send_signal(signal.SIGTERM)):
                ask_to_exit()
                with anyio.move_on_after(_GRACE_SECONDS):
                    await process.wait()

    async def _read_until_end(self, process: ProcessGroup, deliver: ObjectSendStream[Any]) -> None:
        """Either end may come alone: a server can close its stdout, or leave it with a daemon that it started."""
        reading, exiting = asyncio.create_task(self._read(process, deliver)), asyncio.create_task(process.wait())
        try:
            await asyncio.wait([reading, exiting], return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait([reading, exiting], timeout=_GRACE_SECONDS)
            self._on_end(exiting.result() if exiting.done() else reading.result())
        finally:
            reading.cancel()
            exiting.cancel()
        await deliver.aclose()

    async def _read(self, process: ProcessGroup, deliver: ObjectSendStream[Any]) -> str:
        """Returns why there is no more to read."""
        stray, unfinished = Output(self._on_output, self._on_dropped), bytearray()
        try:
            with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError, OSError):
                # The last line may have no newline.
                while data := await process.stdout.read(_READ_BYTES) or b"\n" * bool(unfinished):
                    whole, newline, rest = data.rpartition(b"\n")
                    if len(unfinished) + len(data.partition(b"\n")[0]) > self._max_message_bytes:
                        return f"it sent a message of more than {self._max_message_bytes:,} bytes"
                    if newline:
                        await _deliver(bytes(unfinished) + whole, stray, deliver)
                        unfinished.clear()
                    unfinished += rest
            return "it closed its stdout"
        finally:
            stray.flush()

    async def _write(self, process: ProcessGroup, outgoing: ObjectReceiveStream[SessionMessage]) -> None:
        async for item in outgoing:
            if not process.stdin.is_closing():  # else the reader is about to report the end
                process.stdin.write(item.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")
                with suppress(OSError):
                    await process.stdin.drain()


async def _deliver(lines: bytes, stray: Output, deliver: ObjectSendStream[Any]) -> None:
    """Banners, prints and chatter count as output, which gets only its share of the loop."""
    began = thread_time()
    messages, others = [], []
    for line in lines.split(b"\n") if b"{" in lines else [lines]:
        if message := _parse(line):
            messages.append(message)
        else:
            others.append(line)
    if others:
        stray.feed(b"\n".join(others) + b"\n")
    rest = rest_after(thread_time() - began) * sum(map(len, others)) / (len(lines) + 1)
    for message in messages:
        await deliver.send(message)
    if others:
        await asyncio.sleep(rest)


def _parse(line: bytes) -> SessionMessage | None:
    if b"{" not in line:
        return None
    try:
        message = types.jsonrpc_message_adapter.validate_json(line.decode("utf-8-sig", errors="replace"), by_name=False)
    except ValueError:
        return None
    return None if getattr(message, "method", None) in _CHATTER else SessionMessage(message)
