"""Lets another process call a model that lives in this one, where the test can look at its requests."""

import asyncio
import pickle
import tempfile
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial

from runtime.providers import Fault


@dataclass(frozen=True)
class RemoteWire:
    path: str

    async def send(self, model, request, listener):
        reader, writer = await asyncio.open_unix_connection(self.path)
        try:
            _write(writer, (model, request))
            while isinstance(answer := await _read(reader), str):
                await listener.text(answer)
        finally:
            writer.close()
        if isinstance(answer, dict):
            raise Fault(**answer)
        return answer


@asynccontextmanager
async def served(wire):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a socket's path must be short
        path = f"{folder}/wire"
        async with await asyncio.start_unix_server(partial(_serve, wire), path, backlog=1024):
            yield RemoteWire(path)


class _Listener:
    def __init__(self, writer):
        self._writer = writer

    async def text(self, chunk):
        _write(self._writer, chunk)


async def _serve(wire, reader, writer):
    async def answer():
        try:
            _write(writer, await wire.send(*request, _Listener(writer)))
        except Fault as fault:
            fields = ("kind", "message", "retry_after", "retry", "down", "blame")
            _write(writer, {name: getattr(fault, name) for name in fields})

    try:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            request = await _read(reader)
            async with asyncio.TaskGroup() as group:
                answering = group.create_task(answer())
                with suppress(ConnectionError):
                    await reader.read()  # until the caller hangs up
                answering.cancel()
    finally:
        writer.close()


def _write(writer, value):
    data = pickle.dumps(value)
    writer.write(len(data).to_bytes(4) + data)


async def _read(reader):
    return pickle.loads(await reader.readexactly(int.from_bytes(await reader.readexactly(4))))
