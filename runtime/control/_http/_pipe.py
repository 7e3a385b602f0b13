"""Many operations at once over one request, for `Client`.

Each line in is `NUMBER NAME JSON`, or just `NUMBER` to give that one up. Each line out is
`{"n": NUMBER, "answer": ...}` or `{"n": NUMBER, "error": ...}`, in the order in which they finish.
"""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from typing import Any

from aiohttp import StreamReader, web

from runtime._serving import Serving
from runtime.control._http import _wire
from runtime.control._socket import MAX_IN_FLIGHT, MAX_MESSAGE
from runtime.control.operations import Operations
from runtime.errors import BeamtreeError

_WRITE_AT = 2**16


class Pipe:
    """The runtime's end of one client's pipe."""

    def __init__(self, operations: Operations) -> None:
        self._operations = operations
        self._replies: asyncio.Queue[tuple[int, Mapping[str, Any] | BeamtreeError]] = asyncio.Queue()
        self._serving = Serving[int](lambda *reply: self._replies.put_nowait(reply), _wire.OPERATION_FAILED)
        self._room = asyncio.Semaphore(MAX_IN_FLIGHT + 1)  # a full client can still give one up

    async def serve(self, request: web.Request) -> web.StreamResponse:
        response = await _wire.open_stream(request, "application/x-ndjson")
        try:
            async with asyncio.TaskGroup() as tasks:
                writer = tasks.create_task(self._write(response))
                with closing(self._serving):
                    await self._read(request.content)
                writer.cancel()
        except* ConnectionError:
            pass  # the client has gone, and so has the need to answer
        return response

    async def _read(self, lines: StreamReader) -> None:
        while line := await lines.readuntil(max_size=MAX_MESSAGE):
            head, _, request = line.partition(b" ")
            if self._serving.withdraw(number := int(head)):
                self._room.release()
            if request:
                await self._room.acquire()
                route, _, arguments = request.partition(b" ")
                name = route.decode(errors="replace")
                self._serving.start(number, name, partial(self._perform, name, arguments))

    async def _perform(self, name: str, arguments: bytes) -> object:
        return await self._operations.perform(_wire.parse(_wire.operation_named(name), arguments))

    async def _write(self, response: web.StreamResponse) -> None:
        """Replies that are ready together go in one write, since each write hands over the GIL."""
        unsent = bytearray()
        while True:
            number, reply = await self._replies.get()
            field, body = (b"error", _wire.failure_json(reply)) if isinstance(reply, Exception) else (b"answer", reply)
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
