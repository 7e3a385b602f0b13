"""The routes, and the reply that a request earns."""

from __future__ import annotations

import json

from ._chat import Chat
from ._config import Config
from ._conversation import Invalid, Reply, answer_chunks, digest, dumps, validate
from ._example import example
from ._messages import Messages
from ._responses import Responses

Api = Chat | Messages | Responses
ROUTES: dict[str, Api] = {"/v1/chat/completions": Chat(), "/v1/messages": Messages(), "/v1/responses": Responses()}


def plan(api: Api, body: bytes, config: Config) -> tuple[Reply, str]:
    """Validate a request. Return its reply and a key that names this step of this conversation."""
    try:
        request = json.loads(body)
        if not request[api.context[-1]] or not isinstance(request["model"], str):
            raise Invalid(f"model and {api.context[-1]} are required")
        if not isinstance(request.get("stream_options") or {}, dict):
            raise Invalid("stream_options must be an object")
        steps, tools = list(api.steps(request)), api.tools(request)
        validate(steps)
        context = dumps([request.get(key) for key in api.context])
        if 0 < (limit := config.context_chars) < len(context):
            raise Invalid(f"prompt is too long: {len(context)} characters > {limit} maximum", "context_length_exceeded")
        prompt = next((text for kind, text in reversed(steps) if kind == "user"), "")
        results = sum(kind == "result" for kind, _ in steps)
        wanted = config.tool or next(iter(tools), None)
        if tool := (wanted if wanted in tools and results < config.tool_rounds else None):
            arguments = dumps(example(tools[tool], tools[tool], digest(prompt)))
            pieces = [arguments[: len(arguments) // 2], arguments[len(arguments) // 2 :]]
        else:
            pieces = answer_chunks(prompt, config.chunks)
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise Invalid(f"malformed request: {error!r}") from error
    return Reply(digest(context), request, pieces, tool, len(context) // 4), f"{digest(prompt)}/{results}"
