"""Many operations at once over one request, for `Client`.

Each line in is `NUMBER NAME JSON`, or just `NUMBER` to give that one up. Each line out is
`{"n": NUMBER, "answer": ...}` or `{"n": NUMBER, "error": ...}`, in the order in which they finish.
"""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from typing import Any

from aiohttp import StreamReader, web

from runtime.control._http import _wire
from runtime.control._socket import MAX_IN_FLIGHT, MAX_MESSAGE
from runtime.control.operations import Operations

_WRITE_AT = 2**16


class Pipe:
    def __init__(self, operations: Operations) -> None:
        self._operations = operations
        self._working: dict[int, asyncio.Task[None]] = {}
        self._replies: asyncio.Queue[tuple[int, bytes, Mapping[str, Any]]] = asyncio.Queue()
        self._room = asyncio.Semaphore(MAX_IN_FLIGHT + 1)  # a full client can still give one up

    async def serve(self, request: web.Request) -> web.StreamResponse:
        response = await _wire.open_stream(request, "application/x-ndjson")
        try:
            async with asyncio.TaskGroup() as tasks:
                writer = tasks.create_task(self._write(response))
                await self._read(request.content, tasks)
                for task in (writer, *self._working.values()):
                    task.cancel()
        except* ConnectionError:
            pass  # the client has gone, and so has the need to answer
        return response

    async def _read(self, lines: StreamReader, tasks: asyncio.TaskGroup) -> None:
        while line := await lines.readuntil(max_size=MAX_MESSAGE):
            head, _, request = line.partition(b" ")
            number = int(head)
            if request:
                await self._room.acquire()
                self._working[number] = tasks.create_task(self._perform(number, request))
            elif task := self._working.pop(number, None):
                task.cancel()
                self._room.release()

    async def _perform(self, number: int, request: bytes) -> None:
        name, _, arguments = request.partition(b" ")
        try:
            operation = _wire.parse(_wire.operation_named(name.decode()), arguments)
            self._replies.put_nowait((number, b"answer", await self._operations.perform(operation)))
        except Exception as error:
            self._replies.put_nowait((number, b"error", _wire.failure_json(_wire.as_failure(error))))
        finally:
            self._working.pop(number, None)

    async def _write(self, response: web.StreamResponse) -> None:
        """Replies that are ready together go in one write, since each write hands over the GIL."""
        unsent = bytearray()
        while True:
            number, field, body = await self._replies.get()
            unsent += b'{"n":%d,"%b":' % (number, field)
            async for piece in _wire.encode_gradually(body):
                unsent += piece
                if len(unsent) > _WRITE_AT:
                    await _flush(unsent, response)
            unsent += b"}\n"
            self._room.release()
            if self._replies.empty():
                await _flush(unsent, response)


async def _flush(unsent: bytearray, response: web.StreamResponse) -> None:
    await response.write(bytes(unsent))
    unsent.clear()
