"""Operations, answers, failures and event streams as HTTP carries them."""

from __future__ import annotations

import asyncio
import codecs
import json
from collections.abc import AsyncIterator, Awaitable, Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any, TypeVar

from aiohttp import web
from pydantic import TypeAdapter, ValidationError

from runtime._settings import suggest
from runtime.control._slices import SLICE, pause_between_slices
from runtime.control.answers import Json
from runtime.control.operations import Operation
from runtime.errors import BeamtreeError, UsageError

T = TypeVar("T")

KEEP_ALIVE = 15.0  # proxies close a stream that is silent for long
BODY_TIMEOUT = 30.0
RETRY_AFTER = "1"
OPERATION_FAILED = "control.operation_failed"

_OPERATIONS = {kind.name: kind for kind in Operation.__subclasses__()}
_STATUSES = {
    "unauthorized": 401,
    "forbidden": 403,
    "wrong_method": 405,
    "slow_request": 408,
    "too_large": 413,
    "busy": 429,
    "queue_full": 429,
    "internal": 500,
    "draining": 503,
    "loop_blocked": 503,
    "owner_silent": 503,
    "owner_unknown": 503,
    "restarting": 503,
    "stopped": 503,
    "storage_unavailable": 503,
}
_encoder = json.JSONEncoder(separators=(",", ":"), default=str)


def operation_named(name: str) -> type[Operation[Any]]:
    if name not in _OPERATIONS:
        raise UsageError("unknown_operation", f"there is no operation {name[:80]!r}; {suggest(name[:80], _OPERATIONS)}")
    return _OPERATIONS[name]


def parse(kind: type[T], source: bytes | Json) -> T:
    """Validate a JSON body or a query. The parser refuses nesting past 200 levels, and text that is not Unicode."""
    adapter = _adapter(kind)  # type: ignore[arg-type]  # a class is hashable
    try:
        if isinstance(source, dict):
            parsed: T = adapter.validate_python(source)
        else:
            parsed = adapter.validate_json(
                source.removeprefix(codecs.BOM_UTF8).strip() or b"{}", strict=is_dataclass(kind)
            )
    except ValidationError as error:
        raise UsageError("bad_request", _explain(error, kind)) from None
    return parsed


def _explain(error: ValidationError, kind: type) -> str:
    """A misspelt name comes first, since it is also why the right one is missing."""
    problems = error.errors(include_url=False, include_input=False)
    problem = next((each for each in problems if each["type"] == "unexpected_keyword_argument"), problems[0])
    place = ".".join(map(str, problem["loc"]))[:80] or "the body"
    if problem["type"] == "unexpected_keyword_argument":
        return f"there is no argument {place!r}; {suggest(place, (field.name for field in fields(kind)))}"
    if problem["type"] == "missing":
        return f"{place} is missing; add it"
    return f"{place}: {problem['msg'].replace('Input should', 'it must')}"


@cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


async def read_body(request: web.Request) -> bytes:
    too_large = UsageError(
        "too_large", f"the body is over {request.client_max_size} bytes; send less, or raise http.max_body"
    )
    if (request.content_length or 0) > request.client_max_size:
        raise too_large
    try:
        async with asyncio.timeout(BODY_TIMEOUT):
            return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except web.RequestPayloadError:
        raise UsageError("bad_request", "the body is not framed as its headers say") from None
    except TimeoutError:
        raise UsageError("slow_request", f"the body did not arrive within {BODY_TIMEOUT:.0f} s") from None


def encode(value: object) -> bytes:
    return _encoder.encode(value).encode()


def long_list_in(answer: Mapping[str, Any]) -> str | None:
    return next((name for name, value in answer.items() if isinstance(value, list) and len(value) > SLICE), None)


async def encode_gradually(answer: Mapping[str, Any]) -> AsyncIterator[bytes]:
    """The answer's JSON in pieces, using up its long list.

    Encoding 100,000 rows in one call would hold the GIL throughout, and so would freeing them together.
    """
    if (name := long_list_in(answer)) is None:
        yield encode(answer)
        return
    rows = answer[name]
    yield encode({**{field: value for field, value in answer.items() if field != name}, name: []}).removesuffix(b"]}")
    while rows:
        piece = encode(rows[:SLICE])[1:-1]
        del rows[:SLICE]
        yield piece + (b"," if rows else b"]}")
        await pause_between_slices()


def failure_json(error: BeamtreeError) -> Json:
    return {"kind": error.kind, "message": error.message, "usage": isinstance(error, UsageError)}


def failure_status(error: BeamtreeError) -> int:
    if error.kind.startswith("unknown_"):
        return 404
    return _STATUSES.get(error.kind, 400 if isinstance(error, UsageError) else 409)


def json_response(body: object, status: int = 200) -> web.Response:
    response = web.Response(body=encode(body) + b"\n", status=status, content_type="application/json")
    if status in (429, 503):
        response.headers["Retry-After"] = RETRY_AFTER
    elif status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


async def open_stream(request: web.Request, content_type: str) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": content_type, "X-Accel-Buffering": "no"})
    await response.prepare(request)
    return response


class EventStream:
    """Server-sent events. Sending waits for the reader, so nothing is buffered here."""

    def __init__(self, response: web.StreamResponse) -> None:
        self.response = response

    @classmethod
    async def open(cls, request: web.Request) -> EventStream:
        return cls(await open_stream(request, "text/event-stream"))

    async def send(self, data: bytes, id: int | None = None) -> None:
        await self.response.write(b"data: %b\n\n" % data if id is None else b"id: %d\ndata: %b\n\n" % (id, data))

    async def comment(self, text: str) -> None:
        """Escaped as in a JSON string, so that no text can end the line."""
        await self.response.write(b": %b\n\n" % encode(text)[1:-1])

    async def keeping_alive(self, work: Awaitable[T]) -> T:
        """Await `work`, with a comment now and then to show that we are still here."""
        comments = asyncio.create_task(self._keep_alive())
        try:
            return await work
        finally:
            comments.cancel()
            await asyncio.gather(comments, return_exceptions=True)

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(KEEP_ALIVE)
            await self.comment("waiting")
