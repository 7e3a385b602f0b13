"""Anthropic Messages."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from ._conversation import Invalid, Json, Reply, Step, blocks, dumps


class Messages:
    context = ("system", "tools", "messages")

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
