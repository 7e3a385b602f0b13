"""A server that plays back exact responses, for what faultline does not model; and builders for their events."""

import asyncio
import inspect
import json
from dataclasses import dataclass, field

from aiohttp import web


@dataclass
class Canned:
    """`ending` is what follows the body: "close", "drop" (the socket) or "hang"."""

    body: str | bytes = ""
    status: int = 200
    headers: dict = field(default_factory=dict)
    ending: str = "close"


class CannedServer:
    """Answers with `responses` in order; the last one repeats. Each may be a function of the request."""

    def __init__(self, tls=None):
        self.responses, self.bodies, self.headers, self.paths = [], [], [], []
        self._tls = tls

    async def __aenter__(self):
        self._runner = web.ServerRunner(web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, ssl_context=self._tls).start()
        self.url = f"{'https' if self._tls else 'http'}://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    def provider(self, api, *responses, **settings):
        self.responses += responses
        return {"api": api, "base_url": self.url, **settings}

    async def _handle(self, request):
        assert request.content_type == "application/json"
        self.bodies.append(await request.json())
        self.headers.append(request.headers)
        self.paths.append(request.raw_path)
        canned = self.responses[min(len(self.bodies), len(self.responses)) - 1]
        if callable(canned) and inspect.isawaitable(canned := canned(request)):
            canned = await canned
        response = web.StreamResponse(status=canned.status, headers=canned.headers)
        await response.prepare(request)
        await response.write(canned.body if isinstance(canned.body, bytes) else canned.body.encode())
        if canned.ending == "hang":
            await asyncio.Event().wait()
        if canned.ending == "drop":
            await asyncio.sleep(0.05)  # a reset discards what the client has not read
            request.transport.abort()
        return response


def sse(*events, **options):
    return Canned("".join(f"data: {e if isinstance(e, str) else json.dumps(e)}\n\n" for e in events), **options)


def error(status, message="no", headers=None, **fields):
    return Canned(json.dumps({"error": {"message": message, **fields}}), status, headers or {})


def delta(finish=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]}


def fragment(index, id=None, name=None, arguments=None, **extra):
    return delta(tool_calls=[{"index": index, "id": id, "function": {"name": name, "arguments": arguments}, **extra}])


def block(index, start, *deltas):
    """The events of one content block of Messages."""
    middle = [{"type": "content_block_delta", "index": index, "delta": each} for each in deltas]
    opening = {"type": "content_block_start", "index": index, "content_block": start}
    return [opening, *middle, {"type": "content_block_stop", "index": index}]


def text_block(index, text):
    return block(index, {"type": "text", "text": ""}, {"type": "text_delta", "text": text})


def tool_block(index, id, name, *pieces):
    deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
    return block(index, {"type": "tool_use", "id": id, "name": name, "input": {}}, *deltas)


def message(*blocks, stop="end_turn", usage=None, **options):
    start = {"type": "message_start", "message": {"usage": {"input_tokens": 10, "output_tokens": 1, **(usage or {})}}}
    end = {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": 5, "input_tokens": None}}
    return sse(start, *(event for each in blocks for event in each), end, {"type": "message_stop"}, **options)


def response(*items, text="", end="completed", options=None, **fields):
    deltas = [{"type": "response.output_text.delta", "delta": text}] if text else []
    done = [{"type": "response.output_item.done", "item": item} for item in items]
    return sse(*deltas, *done, {"type": f"response.{end}", "response": fields}, **(options or {}))


def says(api, text="hi", **options):
    """A whole, plain reply in that protocol."""
    if api == "anthropic":
        return message(text_block(0, text), **options)
    if api == "openai-responses":
        return response(text=text, options=options)
    return sse(delta(content=text), delta("stop"), "[DONE]", **options)
