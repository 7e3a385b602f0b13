"""OpenAI Responses, without stored state."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count, groupby
from typing import Any

from ._chat import Chat
from ._conversation import Invalid, Json, Reply, Step, blocks, dumps


class Responses:
    context = ("instructions", "tools", "input")
    error = Chat.error

    def steps(self, request: Json) -> Iterator[Step]:
        items = request["input"]
        items = [{"role": "user", "content": items}] if isinstance(items, str) else items
        for kind, group in groupby(items, lambda item: item.get("type", "message")):
            if kind == "function_call":
                yield "calls", [item["call_id"] for item in group]
            elif kind == "function_call_output":
                yield from (("result", item["call_id"]) for item in group)
            elif kind == "message":
                for item in group:
                    text = "".join(part.get("text", "") for part in blocks(item["content"]))
                    yield ("user", text) if item["role"] == "user" else ("other", None)
            elif kind != "reasoning":
                raise Invalid(f"unknown item type: {kind}")

    def tools(self, request: Json) -> Json:
        offered = [] if request.get("tool_choice") == "none" else request.get("tools") or []
        return {tool["name"]: tool.get("parameters") or {} for tool in offered}

    def event(self, data: Json) -> str:
        if "type" not in data:  # in a stream, an error is flat
            data = {**data["error"], "type": "error", "code": data["error"]["type"], "sequence_number": 0}
        return f"event: {data['type']}\ndata: {dumps(data)}\n\n"

    def whole(self, reply: Reply) -> Json:
        text, sent, made = "".join(reply.pieces), reply.input_tokens, len(reply.pieces)
        if reply.tool:
            item: Json = {"type": "function_call", "call_id": f"call_{reply.id}", "name": reply.tool, "arguments": text}
        else:
            content = [{"type": "output_text", "text": text, "annotations": []}]
            item = {"type": "message", "role": "assistant", "content": content}
        return {
            "id": f"resp_{reply.id}",
            "object": "response",
            "created_at": 1_700_000_000,
            "model": reply.request["model"],
            "status": "completed",
            "output": [{"id": f"item_{reply.id}", "status": "completed", **item}],
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "usage": {
                "input_tokens": sent,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": made,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": sent + made,
            },
        }

    def stream(self, reply: Reply) -> tuple[list[str], list[str], list[str]]:
        """The opening, content and closing events."""
        numbers = count()

        def event(kind: str, **data: Any) -> str:
            return self.event({"type": f"response.{kind}", "sequence_number": next(numbers), **data})

        whole = self.whole(reply)
        (item,) = whole["output"]
        place = {"item_id": item["id"], "output_index": 0}
        empty = {**item, "status": "in_progress", **({"arguments": ""} if reply.tool else {"content": []})}
        opening = [
            event("created", response={**whole, "status": "in_progress", "output": [], "usage": None}),
            event("output_item.added", output_index=0, item=empty),
        ]
        if reply.tool:
            middle = [event("function_call_arguments.delta", **place, delta=piece) for piece in reply.pieces]
        else:
            opening.append(
                event("content_part.added", **place, content_index=0, part={**item["content"][0], "text": ""})
            )
            middle = [event("output_text.delta", **place, content_index=0, delta=p, logprobs=[]) for p in reply.pieces]
        return (
            opening,
            middle,
            [event("output_item.done", output_index=0, item=item), event("completed", response=whole)],
        )
