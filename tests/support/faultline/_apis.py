"""The wire protocols, and the reply that a request earns."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from ._config import Config
from ._conversation import Invalid, Json, Reply, Step, answer_chunks, blocks, digest, dumps, validate
from ._example import example


class OpenAI:
    """The Chat Completions wire protocol."""

    def steps(self, request: Json) -> Iterator[Step]:
        for message in request["messages"]:
            if message["role"] == "tool":
                yield "result", message["tool_call_id"]
            elif message["role"] == "user":
                yield "user", "".join(part.get("text", "") for part in blocks(message["content"]))
            elif message["role"] in ("assistant", "system", "developer"):
                yield "calls", [call["id"] for call in message.get("tool_calls") or []]
            else:
                raise Invalid(f"unknown role: {message['role']}")

    def tools(self, request: Json) -> Json:
        offered = [] if request.get("tool_choice") == "none" else request.get("tools") or []
        return {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in offered}

    def error(self, status: int, message: str, code: str | None = None) -> Json:
        kind = "server_error" if status >= 500 else "requests" if status == 429 else "invalid_request_error"
        code = "rate_limit_exceeded" if status == 429 else code
        return {"error": {"message": message, "type": kind, "param": None, "code": code}}

    def event(self, data: Json) -> str:
        return f"data: {dumps(data)}\n\n"

    def whole(self, reply: Reply) -> Json:
        text, sent, made = "".join(reply.pieces), reply.input_tokens, len(reply.pieces)
        message: Json = {"role": "assistant", "content": None if reply.tool else text}
        if reply.tool:
            function = {"name": reply.tool, "arguments": text}
            message["tool_calls"] = [{"id": f"call_{reply.id}", "type": "function", "function": function}]
        choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if reply.tool else "stop"}
        usage = {"prompt_tokens": sent, "completion_tokens": made, "total_tokens": sent + made}
        head = {"id": f"chatcmpl-{reply.id}", "object": "chat.completion", "created": 1_700_000_000}
        return {**head, "model": reply.request["model"], "choices": [choice], "usage": usage}

    def stream(self, reply: Reply) -> tuple[list[str], list[str], list[str]]:
        """The opening, content and closing events."""
        base = {**self.whole(reply), "object": "chat.completion.chunk"}
        (choice,), usage = base.pop("choices"), base.pop("usage")

        def chunk(delta: Json, finish: str | None = None) -> str:
            return self.event({**base, "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]})

        first: Json = {"role": "assistant", "content": None if reply.tool else ""}
        if reply.tool:
            call = choice["message"]["tool_calls"][0]
            first["tool_calls"] = [{**call, "index": 0, "function": {"name": reply.tool, "arguments": ""}}]
            middle = [chunk({"tool_calls": [{"index": 0, "function": {"arguments": p}}]}) for p in reply.pieces]
        else:
            middle = [chunk({"content": piece}) for piece in reply.pieces]
        closing = [chunk({}, choice["finish_reason"])]
        if (reply.request.get("stream_options") or {}).get("include_usage"):
            closing.append(self.event({**base, "choices": [], "usage": usage}))
        return [chunk(first)], middle, [*closing, "data: [DONE]\n\n"]


class Anthropic:
    """The Messages wire protocol."""

    def steps(self, request: Json) -> Iterator[Step]:
        if not isinstance(request.get("max_tokens"), int):
            raise Invalid("max_tokens: field required")
        for message in request["messages"]:
            content = blocks(message["content"])
            if message["role"] == "assistant":
                yield "calls", [block["id"] for block in content if block["type"] == "tool_use"]
            elif message["role"] == "user":
                for block in content:
                    yield ("result", block["tool_use_id"]) if block["type"] == "tool_result" else ("other", None)
                if text := "".join(block["text"] for block in content if block["type"] == "text"):
                    yield "user", text
            else:
                raise Invalid(f"unknown role: {message['role']}")

    def tools(self, request: Json) -> Json:
        offered = [] if request.get("tool_choice") == {"type": "none"} else request.get("tools") or []
        return {tool["name"]: tool.get("input_schema") or {} for tool in offered}

    def error(self, status: int, message: str, code: str | None = None) -> Json:
        kinds = {400: "invalid_request_error", 429: "rate_limit_error", 529: "overloaded_error"}
        return {"type": "error", "error": {"type": kinds.get(status, "api_error"), "message": message}}

    def event(self, data: Json) -> str:
        return f"event: {data['type']}\ndata: {dumps(data)}\n\n"

    def whole(self, reply: Reply) -> Json:
        text = "".join(reply.pieces)
        block: Json = {"type": "text", "text": text}
        if reply.tool:
            block = {"type": "tool_use", "id": f"toolu_{reply.id}", "name": reply.tool, "input": json.loads(text)}
        head = {"id": f"msg_{reply.id}", "type": "message", "role": "assistant", "model": reply.request["model"]}
        stop = {"stop_reason": "tool_use" if reply.tool else "end_turn", "stop_sequence": None}
        usage = {"input_tokens": reply.input_tokens, "output_tokens": len(reply.pieces)}
        return {**head, "content": [block], **stop, "usage": usage}

    def stream(self, reply: Reply) -> tuple[list[str], list[str], list[str]]:
        """The opening, content and closing events."""

        def event(kind: str, **data: Any) -> str:
            return self.event({"type": kind, **data})

        whole = self.whole(reply)
        start: Json = {**whole, "content": [], "stop_reason": None, "usage": {**whole["usage"], "output_tokens": 1}}
        empty = {**whole["content"][0], **({"input": {}} if reply.tool else {"text": ""})}
        kind, key = ("input_json_delta", "partial_json") if reply.tool else ("text_delta", "text")
        stop = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
        opening = [event("message_start", message=start), event("content_block_start", index=0, content_block=empty)]
        middle = [event("content_block_delta", index=0, delta={"type": kind, key: p}) for p in reply.pieces]
        closing = [event("content_block_stop", index=0), event("message_delta", delta=stop, usage=whole["usage"])]
        return [*opening, event("ping")], middle, [*closing, event("message_stop")]


Api = OpenAI | Anthropic
ROUTES: dict[str, Api] = {"/v1/chat/completions": OpenAI(), "/v1/messages": Anthropic()}


def plan(api: Api, body: bytes, config: Config) -> tuple[Reply, str]:
    """Validate a request. Return its reply and a key that names this step of this conversation."""
    try:
        request = json.loads(body)
        if not request["messages"] or not isinstance(request["model"], str):
            raise Invalid("model and messages are required")
        if not isinstance(request.get("stream_options") or {}, dict):
            raise Invalid("stream_options must be an object")
        steps, tools = list(api.steps(request)), api.tools(request)
        validate(steps)
        context = dumps([request.get(key) for key in ("system", "tools", "messages")])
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
