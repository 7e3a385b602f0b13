"""OpenAI Chat Completions."""

from __future__ import annotations

from collections.abc import Iterator

from ._conversation import Invalid, Json, Reply, Step, blocks, dumps


class Chat:
    context = ("system", "tools", "messages")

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
