"""The little that changes in a request which somebody else wrote: the model, the output cap and the streaming."""

from __future__ import annotations

from runtime.providers._model_limits import CAP_FIELDS
from runtime.providers._verbatim import VerbatimRequest
from runtime.providers._wires._dialect import Json, Target, cap_in, output_cap
from runtime.providers._wires._responses import from_chat


def our_parameters(request: VerbatimRequest, target: Target) -> Json:
    """Those that we add, which a server may not know. A stream must say what it used, and a cap needs a name."""
    body, ours = request.body, Json()
    if request.api == "openai-chat":
        ours["stream_options"] = {**(body.get("stream_options") or {}), "include_usage": True}
    if (cap := _cap(request, target)) and not cap_in(body):
        chat_name = "max_completion_tokens" if target.vendors else "max_tokens"
        ours[{"openai-responses": "max_output_tokens", "anthropic": "max_tokens"}.get(request.api, chat_name)] = cap
    return ours


def body_to_send(request: VerbatimRequest, ours: Json, target: Target, api: str) -> tuple[Json, Json]:
    """The config's additions, and the body. `api` is the provider's."""
    body = {**request.body, **ours, "model": target.model, "stream": True}
    if cap := _cap(request, target):
        body |= {name: cap for name in CAP_FIELDS if body.get(name)}
        if api == "local" and request.api == "openai-chat":  # it ignores the newer name
            body["max_tokens"] = cap
    extra = target.settings.extra_body
    return from_chat(extra) if (api, request.api) == ("openai-chat", "openai-responses") else extra, body


def as_read(request: VerbatimRequest, body: Json) -> Json:
    """The body for a decoder, which takes all the choices of a stream for one reply."""
    return body if request.choices == 1 else {"max_tokens": cap_in(body) * request.choices}


def _cap(request: VerbatimRequest, target: Target) -> int | None:
    if request.choices > 1 and request.max_output_tokens:
        each = max(request.max_output_tokens // request.choices, 1)
        request = request.model_copy(update={"max_output_tokens": each})
    return output_cap(request, target)
