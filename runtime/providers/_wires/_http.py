"""One request to an HTTP provider, and its stream."""

from __future__ import annotations

import asyncio
import json
import re
import time
from contextlib import suppress
from functools import cache
from pkgutil import resolve_name

from pydantic_core import to_json

from actors.lowlevel import real_work
from runtime.errors import BeamtreeError
from runtime.model import Reply, Request
from runtime.providers._endpoint import ProviderEndpoint
from runtime.providers._model_limits import DEFAULT_CAP
from runtime.providers._renewable_key import KeySource, Load, RenewableKey
from runtime.providers._settings import ModelSettings, ProviderSettings, renews_key
from runtime.providers._tokens import estimate_message, estimate_tokens
from runtime.providers._verbatim import Api, VerbatimReply, VerbatimRequest
from runtime.providers._wire import Fault, Listener
from runtime.providers._wires._dialect import Dialect, Json, Target, cap_in
from runtime.providers._wires._errors import allowed_cap, names_a_parameter, names_attachments
from runtime.providers._wires._headers import quotas
from runtime.providers._wires._quirks import ServerQuirks
from runtime.providers._wires._response import Response
from runtime.providers._wires._sdk import GivenSdk, Headers, Sdk, describe, name_of
from runtime.providers._wires._sse import EventStream
from runtime.providers._wires._verbatim import as_read, body_to_send, our_parameters

# By name, so that a runtime loads only those that it speaks.
_DIALECTS = {
    "openai-chat": "_chat:CHAT",
    "local": "_chat:CHAT",
    "openai-responses": "_responses:RESPONSES",
    "anthropic": "_messages:MESSAGES",
}
_CONTINUATIONS = 8
_LINGER = 1.0  # seconds for the body to end after its last event, so that the connection can be used again
_MESSAGE_LENGTH = 400
_BASE64 = re.compile(r"[A-Za-z0-9+/]{100,}=*")
_KEY_SOURCES = ("client", "headers_env")


@cache
def _dialect_of(api: str) -> Dialect:
    dialect: Dialect = resolve_name(f"{__package__}.{_DIALECTS[api]}")
    return dialect


def encode(api: Api, request: Request, model: str) -> Json:
    """The request in that protocol's plain form, with the reasoning that `model` wrote."""
    return _dialect_of(api).encode(request, Target(model, model, ModelSettings(), vendors=True, prompt_cache=False))


class HttpWire:
    """A `Wire` to a server. It loads the SDK at first use, and adapts to what the server refuses."""

    def __init__(
        self, name: str, settings: ProviderSettings, endpoint: ProviderEndpoint, load: Load = resolve_name
    ) -> None:
        self.endpoint = endpoint
        self._name = name
        self._settings = settings
        self._load = load
        self._dialect = _dialect_of(settings.api)
        self._key = RenewableKey(settings, load) if renews_key(settings) else None
        self._any_model = ModelSettings()
        self._quirks = ServerQuirks(self._dialect)
        self._sdk: Sdk | None = None
        self._retired = False
        self._loading = asyncio.Lock()

    @property
    def ready(self) -> bool:
        return self._sdk is not None

    async def prepare(self) -> Sdk:
        async with self._loading:
            if self._sdk is None:
                self._sdk = await asyncio.to_thread(self._load_sdk)
            return self._sdk

    async def close(self, *, for_good: bool = False) -> None:
        """Close the connections, once the requests under way have ended. A later request opens others."""
        self._retired |= for_good
        sdk, self._sdk = self._sdk, None
        if sdk and not sdk.users:
            await sdk.close()

    async def send(self, model: str, request: Request, listener: Listener, key: KeySource | None = None) -> Reply:
        """`key` replaces the provider's own."""
        sdk = self._sdk or await self.prepare()
        sdk.users += 1
        try:
            with real_work():
                return await self._send(sdk, key or self._key, model, request, listener)
        finally:
            sdk.users -= 1
            if self._retired and self._sdk is sdk:
                self._sdk = None
            if self._sdk is not sdk and not sdk.users:
                await sdk.close()

    def _load_sdk(self) -> Sdk:
        if self._settings.client is None:
            try:
                return Sdk(self._dialect.sdk, self.endpoint)
            except (OSError, ValueError, ImportError) as error:
                problem = f"no HTTP client ({type(error).__name__}); check the proxy and SSL_CERT variables"
        else:
            try:
                return GivenSdk(self._dialect.sdk, self._settings.client, self._load)
            except BeamtreeError as error:
                problem = error.message
            except Exception as error:
                problem = f"`client` could not be made ({name_of(error)}); try it by itself"
        raise Fault("bad_config", problem)

    async def _send(self, sdk: Sdk, key: KeySource | None, model: str, request: Request, listener: Listener) -> Reply:
        settings = self._settings.models.get(model, self._any_model)
        target = Target(f"{self._name}/{model}", model, settings, sdk.vendors, self._settings.prompt_cache)
        if isinstance(request, VerbatimRequest):
            return await self._pass_on(sdk, key, target, request, listener)
        target, dialect = self._quirks.adjusted(target), self._quirks.dialect(target)
        request = self._quirks.acceptable(request, target)
        body = _merged(target.settings.extra_body, {**dialect.encode(request, target), "model": model, "stream": True})
        self._quirks.amend(body, target)
        try:
            reply = await self._turn(sdk, key, dialect, body, target, listener)
            self._quirks.succeeded(target)
            return _with_usage(reply, request)
        except Fault as error:
            if error.blame == "messages" and names_a_parameter(error.message, body):
                error.blame = None
            error = _about_attachments(error, request)
            fault = error.reworded(self._explain(error, sdk.endpoint, key))
            if fault.kind == "bad_request":
                fault.retry |= self._quirks.learn(error, request, body, target, dialect)
                fault.allowed_cap = None if fault.retry else _lower_cap(error.message, body, request)
                if not fault.blame and any(each.attachments for each in request.messages):
                    fault.blame = "messages"  # whatever the words, so that the caller tries without them
        raise fault  # outside the handler, so that the unredacted error is not its context

    async def _pass_on(
        self, sdk: Sdk, key: KeySource | None, target: Target, request: VerbatimRequest, listener: Listener
    ) -> Reply:
        """Whoever wrote the request also carries on a turn that the server pauses."""
        dialect, is_local = _dialect_of(request.api), self._settings.api == "local"
        ours = our_parameters(request, target)
        self._quirks.amend_parameters(ours, target, dialect)
        body = _merged(*body_to_send(request, ours, target, self._settings.api))
        path = dialect.path.removeprefix("/v1") if is_local else dialect.path
        stream = EventStream(dialect.decoder(target, as_read(request, body)), events := list[bytes]())
        try:
            response = await self._post(sdk, key, path, serialise(body), self._with_configured(request.headers))
            await _receive(response, stream, listener, sdk)
            reply = _with_usage(stream.reply(), request)
            if stream.overran:  # its events have no end
                return reply
            is_paused = reply.stop == "length" and stream.decoder.is_paused
            return VerbatimReply(**vars(reply) | ({"stop": "end"} if is_paused else {}), events=events)
        except Fault as error:
            error = _about_attachments(error, request)
            fault = error.reworded(self._explain(error, sdk.endpoint, key))
            if fault.kind == "bad_request":
                fault.retry |= self._quirks.learn_parameters(error, ours, target, dialect)
                fault.allowed_cap = None if fault.retry else _lower_cap(error.message, body, request)
        raise fault

    def _with_configured(self, headers: dict[str, str]) -> Headers:
        """Each of these is a list, to which the config may add."""
        configured = {name.lower(): name for name in self.endpoint.headers} if headers else {}
        joined = {}
        for name, value in headers.items():
            known = configured.get(name)
            joined[known or name] = f"{self.endpoint.headers[known]},{value}" if known else value
        return joined

    async def _turn(
        self, sdk: Sdk, key: KeySource | None, dialect: Dialect, body: Json, target: Target, listener: Listener
    ) -> Reply:
        reply: Reply | None = None
        for _ in range(_CONTINUATIONS):
            stream = EventStream(dialect.decoder(target, body))
            await _receive(await self._post(sdk, key, dialect.path, serialise(body)), stream, listener, sdk)
            reply = _joined(reply, stream.reply())
            if stream.overran or (continuation := stream.decoder.continuation()) is None:
                break
            body = continuation
        assert reply
        return reply

    async def _post(
        self, sdk: Sdk, source: KeySource | None, path: str, content: bytes, headers: Headers = None
    ) -> Response:
        """A key that is refused is fetched again, and tried once more if it has changed."""
        if source is None:
            return await sdk.post(path, content, None, headers)
        key = await source.get()
        try:
            return await sdk.post(path, content, key, headers)
        except Fault as fault:
            if fault.kind != "bad_key" or (renewed := await source.get(refused=key)) == key:
                raise
        return await sdk.post(path, content, renewed, headers)

    def _explain(self, fault: Fault, endpoint: ProviderEndpoint, key: KeySource | None) -> str:
        """One line without the key: where, what, and the remedy."""
        words = endpoint.redact(fault.message, key.recent if key else ()).split()
        said = "".join(filter(str.isprintable, " ".join(words)[:_MESSAGE_LENGTH])).rstrip(".")
        sources = (name for name in _KEY_SOURCES if getattr(self._settings, name))
        source = key.name if key else endpoint.key_variable or next(sources, None)
        remedy = {
            "unreachable": "; check base_url, and that the server is running",
            "bad_key": f"; check the key in {source}" if source else "; name the key's variable in api_key_env",
            "out_of_money": "; add credit, or give the role a fallback model",
            "bad_request": "; check the model's name and base_url" if "HTTP 404" in said else "",
        }
        return f"{endpoint.address}: {said}{remedy.get(fault.kind, '')}"


async def _receive(response: Response, stream: EventStream, listener: Listener, sdk: Sdk) -> None:
    try:
        states_limits = any(b"ratelimit" in name.lower() for name, _ in response.raw_headers)
        if states_limits and (stated := quotas(response.headers(), time.time())):
            listener.quotas(stated)
        await _read(response, stream, listener, sdk.transport_errors)
    finally:
        await response.close()


async def _read(
    response: Response, stream: EventStream, listener: Listener, errors: tuple[type[Exception], ...]
) -> None:
    while not stream.ended:
        try:
            chunk = await response.read()
        except errors as error:
            with suppress(Fault):
                stream.reply()
                return  # only what follows the proof of completion was lost
            raise Fault("broken_stream", f"the connection broke in mid-reply ({describe(error)})") from None
        if text := stream.feed(chunk or b"\n\n"):  # the last event may lack its blank line
            await listener.text(text)
        else:
            listener.heard()
        if not chunk:
            return
    if stream.overran or response.has_arrived():
        return
    with suppress(TimeoutError, *errors):
        async with asyncio.timeout(_LINGER):
            while await response.read():
                pass


def _about_attachments(fault: Fault, request: Request) -> Fault:
    """Without any bytes that the server quotes. If it names attachments, asking this model again is of no use."""
    if not any(each.attachments for each in request.messages):
        return fault
    fault = fault.reworded(_BASE64.sub("[base64]", fault.message[: 100 * _MESSAGE_LENGTH]))
    may_be_refusal = fault.kind in ("bad_request", "server_error", "broken_stream") and fault.blame != "filter"
    if may_be_refusal and names_attachments(fault.message):
        return Fault("bad_request", fault.message, blame="attachments")
    return fault


def _lower_cap(refusal: str, body: Json, request: Request) -> int | None:
    """The cap to try after a refusal of the one that was sent. With no figure to go by, it is halved."""
    sent = min(cap_in(body), request.max_output_tokens or cap_in(body))  # `extra_body` may hold another
    if (allowed := allowed_cap(refusal, sent)) is None:
        return None
    return allowed or (max(sent // 2, DEFAULT_CAP) if sent > DEFAULT_CAP else None)


def serialise(body: Json) -> bytes:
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
    if reply.usage.input_tokens:
        return reply
    written = reply.usage.output_tokens or estimate_message(reply.message)
    guess = {"input_tokens": estimate_tokens(request), "output_tokens": written}
    return reply.model_copy(update={"usage": reply.usage.model_copy(update=guess)})
