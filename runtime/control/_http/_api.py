"""The routes of the control API. docs/reference/http-api.md describes them."""

from __future__ import annotations

from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import Any, TypeVar

from aiohttp import web

from runtime.control._http import _wire
from runtime.control._http._pipe import Pipe
from runtime.control.answers import Json
from runtime.control.operations import Events, Health, Metrics, Operations, Trace
from runtime.errors import UsageError

T = TypeVar("T")


class Api:
    """The handlers of the routes under /api, the probes and the metrics."""

    def __init__(self, operations: Operations) -> None:
        self._operations = operations

    async def perform(self, request: web.Request) -> web.StreamResponse:
        kind = _wire.operation_named(request.match_info["name"])
        if request.method != "POST" and not kind.reads:
            raise web.HTTPMethodNotAllowed(request.method, ["POST"])
        answer = await self._operations.perform(await _arguments(request, kind))
        if _wire.long_list_in(answer) is None:
            return _wire.json_response(answer)
        response = await _wire.open_stream(request, "application/json")
        async for piece in _wire.encode_gradually(answer):
            await response.write(piece)
        await response.write_eof(b"\n")
        return response

    async def pipe(self, request: web.Request) -> web.StreamResponse:
        return await Pipe(self._operations).serve(request)

    async def follow(self, request: web.Request) -> web.StreamResponse:
        wanted = await _arguments(request, Events)
        if last := request.headers.get("Last-Event-ID"):  # it wins, since a client comes back to its first address
            if not (last.isascii() and last.isdecimal() and len(last) < 20):
                raise UsageError("bad_request", f"Last-Event-ID must be the id of an event, not {last[:80]!r}")
            wanted = replace(wanted, after=int(last))
        return await _stream(request, self._operations.follow(wanted))

    async def trace(self, request: web.Request) -> web.StreamResponse:
        return await _stream(request, self._operations.trace(await _arguments(request, Trace)))

    async def metrics(self, _: web.Request) -> web.Response:
        text = (await self._operations.perform(Metrics()))["text"]
        return web.Response(body=text.encode(), headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})

    async def alive(self, _: web.Request) -> web.Response:
        return _probe((await self._operations.perform(Health()))["alive"])

    async def ready(self, _: web.Request) -> web.Response:
        return _probe((await self._operations.perform(Health()))["ready"])


async def _arguments(request: web.Request, kind: type[T]) -> T:
    if request.method == "POST":
        if request.query:
            raise UsageError("bad_request", "a POST takes its arguments as a JSON body; move them out of the query")
        return _wire.parse(kind, await _wire.read_body(request))
    query: Json = dict(request.query)
    for key in query.keys() & {"types", "status"}:
        query[key] = [name.strip() for names in request.query.getall(key) for name in names.split(",") if name]
    return _wire.parse(kind, query)


async def _stream(
    request: web.Request, source: AbstractAsyncContextManager[AsyncIterator[Mapping[str, Any]]]
) -> web.StreamResponse:
    async with source as events:
        stream = await _wire.EventStream.open(request)
        await stream.keeping_alive(_forward(events, stream))
    return stream.response


async def _forward(events: AsyncIterator[Mapping[str, Any]], stream: _wire.EventStream) -> None:
    async for event in events:
        await stream.send(_wire.encode(event), event.get("seq"))


def _probe(ok: bool) -> web.Response:
    """Yes or no and nothing more, since probes carry no token."""
    return _wire.json_response({"ok": ok}, 200 if ok else 503)
