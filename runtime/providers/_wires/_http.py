"""One request to an HTTP provider, and its stream."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from typing import Any

from pydantic_core import to_json

from runtime.model import Reply, Request
from runtime.providers._endpoint import Endpoint
from runtime.providers._limits import DEFAULT_CAP
from runtime.providers._settings import ModelSettings, ProviderSettings
from runtime.providers._tokens import estimate_message, estimate_tokens
from runtime.providers._wire import Fault, Listener
from runtime.providers._wires._chat import CHAT
from runtime.providers._wires._dialect import Json, Target, cap_in
from runtime.providers._wires._errors import allowed_cap, names_a_parameter
from runtime.providers._wires._headers import quotas
from runtime.providers._wires._lessons import Lessons
from runtime.providers._wires._messages import MESSAGES
from runtime.providers._wires._responses import RESPONSES
from runtime.providers._wires._sdk import Sdk, describe
from runtime.providers._wires._sse import EventStream

_DIALECTS = {"openai-chat": CHAT, "local": CHAT, "openai-responses": RESPONSES, "anthropic": MESSAGES}
_CONTINUATIONS = 8
_LINGER = 1.0  # seconds for the body to end after its last event, so that the connection can be used again
_MESSAGE_LENGTH = 400


class HttpWire:
    def __init__(self, name: str, settings: ProviderSettings, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._name = name
        self._settings = settings
        self._dialect = _DIALECTS[settings.api]
        self._vendors = endpoint.is_vendors
        self._any_model = ModelSettings()
        self._lessons = Lessons(self._dialect)
        self._sdk: Sdk | None = None
        self._sending = 0
        self._retired = False
        self._loading = asyncio.Lock()

    @property
    def ready(self) -> bool:
        return self._sdk is not None

    async def prepare(self) -> Sdk:
        async with self._loading:
            if self._sdk is None:
                try:
                    self._sdk = await asyncio.to_thread(Sdk, self._dialect.sdk, self.endpoint)
                except (OSError, ValueError, ImportError) as error:
                    remedy = "check the proxy and SSL_CERT variables"
                    raise Fault("bad_config", f"no HTTP client ({type(error).__name__}); {remedy}") from None
            return self._sdk

    async def close(self, *, when_idle: bool = False) -> None:
        self._retired |= when_idle
        if self._sdk and not (when_idle and self._sending):
            sdk, self._sdk = self._sdk, None
            await sdk.close()

    async def send(self, model: str, request: Request, listener: Listener) -> Reply:
        sdk = self._sdk or await self.prepare()
        settings = self._settings.models.get(model, self._any_model)
        target = Target(f"{self._name}/{model}", model, settings, self._vendors, self._settings.prompt_cache)
        request = self._lessons.acceptable(request, target)
        body = self._encode(request, target)
        self._sending += 1
        try:
            return _with_usage(await self._turn(sdk, body, target, listener), request)
        except Fault as error:
            fault = error.reworded(self._explain(error))
            if fault.kind == "bad_request":
                if fault.blame == "messages" and names_a_parameter(error.message, body):
                    fault.blame = None
                fault.retry |= self._lessons.learn(error.message, request, body, target)
                fault.allowed_cap = None if fault.retry else _lower_cap(error.message, body, request)
        finally:
            self._sending -= 1
            if self._retired:
                await self.close(when_idle=True)
        raise fault  # outside the handler, so that the unredacted error is not its context

    def _encode(self, request: Request, target: Target) -> Json:
        body = {**self._dialect.encode(request, target), "model": target.model, "stream": True}
        body = _merged(target.settings.extra_body, body)
        self._lessons.amend(body, target)
        return body

    async def _turn(self, sdk: Sdk, body: Json, target: Target, listener: Listener) -> Reply:
        reply: Reply | None = None
        for _ in range(_CONTINUATIONS):
            stream = EventStream(self._dialect.decoder(target, body))
            await self._exchange(sdk, body, stream, listener)
            reply = _joined(reply, stream.reply())
            if (continuation := stream.decoder.continuation()) is None:
                break
            body = continuation
        assert reply
        return reply

    async def _exchange(self, sdk: Sdk, body: Json, stream: EventStream, listener: Listener) -> None:
        response = await sdk.post(self._dialect.path, _serialise(body))
        try:
            states_limits = any(b"ratelimit" in name.lower() for name, _ in response.headers.raw)
            if states_limits and (stated := quotas(dict(response.headers.items()), time.time())):
                listener.quotas(stated)
            chunks: Any = response.aiter_bytes()
            async with aclosing(chunks):
                await _read(chunks, stream, listener, sdk.transport_errors)
        finally:
            await response.aclose()

    def _explain(self, fault: Fault) -> str:
        """One line without the key: where, what, and the remedy."""
        words = self.endpoint.redact(fault.message).split()
        said = "".join(filter(str.isprintable, " ".join(words)[:_MESSAGE_LENGTH])).rstrip(".")
        variable = self.endpoint.key_variable
        remedy = {
            "unreachable": "; check base_url, and that the server is running",
            "bad_key": f"; check the key in {variable}" if variable else "; name the key's variable in api_key_env",
            "out_of_money": "; add credit, or give the role a fallback model",
            "bad_request": "; check the model's name and base_url" if "HTTP 404" in said else "",
        }
        return f"{self.endpoint.address}: {said}{remedy.get(fault.kind, '')}"


async def _read(
    chunks: AsyncIterator[bytes], stream: EventStream, listener: Listener, errors: tuple[type[Exception], ...]
) -> None:
    while not stream.ended:
        try:
            chunk = await anext(chunks, None)
        except errors as error:
            with suppress(Fault):
                stream.reply()
                return  # only what follows the proof of completion was lost
            raise Fault("broken_stream", f"the connection broke in mid-reply ({describe(error)})") from None
        listener.heard()
        if text := stream.feed(b"\n\n" if chunk is None else chunk):  # the last event may lack its blank line
            await listener.text(text)
        if chunk is None:
            return
    with suppress(TimeoutError, *errors):
        async with asyncio.timeout(_LINGER):
            async for _ in chunks:
                pass


def _lower_cap(refusal: str, body: Json, request: Request) -> int | None:
    """The cap to try after a refusal of the one that was sent. With no figure to go by, it is halved."""
    sent = min(cap_in(body), request.max_output_tokens or cap_in(body))  # `extra_body` may hold another
    if (allowed := allowed_cap(refusal, sent)) is None:
        return None
    return allowed or (max(sent // 2, DEFAULT_CAP) if sent > DEFAULT_CAP else None)


def _serialise(body: Json) -> bytes:
    try:
        return to_json(body)
    except ValueError:  # a lone surrogate, as in a file name that is not UTF-8
        return json.dumps(body, ensure_ascii=False).encode(errors="replace")


def _merged(extra: Json, body: Json) -> Json:
    """The user's additions, under ours. Lists such as `tools` are joined, and objects such as `text` are merged."""
    for name, value in extra.items():
        ours = body.setdefault(name, value)
        if ours is not value and isinstance(ours, list) and isinstance(value, list):
            body[name] = ours + value
        elif name != "thinking" and isinstance(ours, dict) and isinstance(value, dict):
            body[name] = value | ours
    return body


def _joined(earlier: Reply | None, reply: Reply) -> Reply:
    if earlier is None:
        return reply
    first, second = earlier.message, reply.message
    message = second.model_copy(
        update={"text": first.text + second.text, "reasoning": first.reasoning + second.reasoning}
    )
    return reply.model_copy(update={"message": message, "usage": earlier.usage + reply.usage})


def _with_usage(reply: Reply, request: Request) -> Reply:
    """Budgets must hold with a server that counts nothing."""
    if reply.usage.tokens:
        return reply
    guess = {"input_tokens": estimate_tokens(request), "output_tokens": estimate_message(reply.message)}
    return reply.model_copy(update={"usage": reply.usage.model_copy(update=guess)})
