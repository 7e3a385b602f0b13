"""MCP's stdio transport, over a guarded process group.

The SDK's own leaves the server running if we are killed, and says nothing when an idle server dies.
"""

from __future__ import annotations

import asyncio
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
from anyio.abc import ObjectReceiveStream, ObjectSendStream
from mcp import types
from mcp.shared.message import SessionMessage

from actors import Command, ProcessGroup, open_process

_GRACE_SECONDS = 1.0


class Stdio:
    def __init__(self, command: Command, on_output: Callable[[str], None], on_end: Callable[[str], None]) -> None:
        self.process: ProcessGroup | None = None
        self._command = command
        self._on_output = on_output
        self._on_end = on_end

    @asynccontextmanager
    async def streams(self) -> AsyncIterator[Any]:
        deliver, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
        send, outgoing = anyio.create_memory_object_stream[SessionMessage]()
        with deliver, incoming, send, outgoing:
            async with open_process(self._command, on_stderr=self._on_output) as process:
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
            self._on_end(str(exiting.result()) if exiting.done() else reading.result())
        finally:
            reading.cancel()
            exiting.cancel()
        await deliver.aclose()

    async def _read(self, process: ProcessGroup, deliver: ObjectSendStream[Any]) -> str:
        """Returns why there is no more to read."""
        with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError, OSError):
            try:
                while line := await process.stdout.readline():
                    if message := self._parse(line.decode("utf-8-sig", errors="replace")):
                        await deliver.send(message)
            except ValueError:
                return f"it sent a message of more than {self._command.read_limit:,} bytes"
        return "it closed its stdout"

    def _parse(self, line: str) -> SessionMessage | None:
        try:
            return SessionMessage(types.jsonrpc_message_adapter.validate_json(line, by_name=False))
        except ValueError:
            self._on_output(line.strip())  # a banner, or a stray print
            return None

    async def _write(self, process: ProcessGroup, outgoing: ObjectReceiveStream[SessionMessage]) -> None:
        async for item in outgoing:
            if not process.stdin.is_closing():  # else the reader is about to report the end
                process.stdin.write(item.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")
                with suppress(OSError):
                    await process.stdin.drain()
