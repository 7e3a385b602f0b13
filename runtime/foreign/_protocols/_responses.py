"""OpenAI Responses, as a server."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby, takewhile

from runtime.foreign._protocols._content import attachments_of, joined, text_of, with_text
from runtime.foreign._protocols._protocol import (
    PROGRAM,
    Json,
    MessageSource,
    ParsedBody,
    Protocol,
    listed,
    new_id,
    positive,
    tool_schema,
    updated,
)
from runtime.model import Message, Reasoning, Reply, Request, ToolCall

_INCOMPLETE = {"length": "max_output_tokens", "refused": "content_filter"}
_OURS = "resp_beamtree_"  # begins the id of a reply that no server knows
_CALLS = ("function_call", "custom_tool_call")
_AT_FIRST: dict[str, Json] = {"message": {"content": []}, "function_call": {"arguments": ""}}
_ECHOED = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "previous_response_id": None}


class ResponsesProtocol(Protocol):
    name, api, path = "responses", "openai-responses", "/responses"

    # Requests

    def _read(self, body: Json) -> ParsedBody:
        items = input_of(body)
        opening, sources = _opening(items), list[MessageSource]()
        for by_model, group in groupby(items[len(opening) :], _is_by_model):
            same = list(group)
            sources += [_turn(same)] if by_model else [MessageSource(_message(item), [item]) for item in same]
        request = Request(
            messages=tuple([each.message for each in sources]),
            system=joined([text_of(body.get("instructions")), *(text_of(each["content"]) for each in opening)]),
            tools=tuple([tool_schema(each, "parameters") for each in body.get("tools") or ()]),
            max_output_tokens=positive(body.get("max_output_tokens")),
            temperature=body.get("temperature"),
            output_schema=((body.get("text") or {}).get("format") or {}).get("schema"),
        )
        return ParsedBody(body, request, sources)

    def spelled_out(self, reading: ParsedBody, whole_body: Callable[[], Json]) -> ParsedBody:
        if not (previous := reading.body.get("previous_response_id")):
            return reading
        return replace(self.read(whole_body()), short=None if str(previous).startswith(_OURS) else reading.body)

    def _items(self, message: Message) -> list[Json]:
        return listed(self._encode(message)["input"])

    def _with_text(self, items: list[Json], text: str) -> list[Json]:
        if _is_result(item := items[0]):
            return [item | {"output": with_text(item.get("output"), text, "input_text")}]
        first = next((item for item in items if "role" in item), None)
        if first is None:
            reasoning = list(takewhile(lambda item: item.get("type") == "reasoning", items))
            return [*reasoning, {"role": "assistant", "content": text}, *items[len(reasoning) :]]
        content = with_text(first["content"], text, "output_text" if first["role"] == "assistant" else "input_text")
        return [x | {"content": content} if x is first else x for x in items if x is first or "role" not in x]

    def _with_conversation(self, body: Json, items: list[Json], system: str | None) -> Json:
        if system is None:
            return body | {"input": _opening(input_of(body)) + items}
        return updated(body, input=items, instructions=system or None)

    def _with_format(self, body: Json, encoded: Json) -> Json:
        return updated(body, text=updated(body.get("text") or {}, format=encoded.get("text", {}).get("format")) or None)

    # Replies

    def assemble(self, events: list[Json], reply: Reply) -> Json:
        """Some servers leave the output out of the last event."""
        ends = ("response.completed", "response.incomplete")
        whole: Json = next(event["response"] for event in reversed(events) if event.get("type") in ends)
        if whole.get("output"):
            return whole
        done = [event["item"] for event in events if event.get("type") == "response.output_item.done"]
        return whole | {"output": done or _output(reply)}

    def write(self, reply: Reply, body: Json) -> Json:
        usage, reason = reply.usage, _INCOMPLETE.get(reply.stop)
        return {
            "id": new_id(_OURS),
            "object": "response",
            "created_at": int(time.time()),
            "model": reply.model,
            "status": "incomplete" if reason else "completed",
            "incomplete_details": reason and {"reason": reason},
            "error": None,
            "output": _output(reply),
            **{name: body.get(name, default) for name, default in _ECHOED.items()},
            "usage": {
                "input_tokens": usage.input_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.output_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": usage.tokens,
            },
        }

    def _events(self, whole: Json) -> Iterator[Json]:
        begun: Json = whole | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
        end = "incomplete" if whole.get("status") == "incomplete" else "completed"
        events = [
            ("created", {"response": begun}),
            *(event for index, item in enumerate(whole["output"]) for event in _item_events(index, item)),
            (end, {"response": whole}),
        ]
        for number, (name, fields) in enumerate(events):
            yield {"type": f"response.{name}", "sequence_number": number, **fields}


def input_of(body: Json) -> list[Json]:
    given = body.get("input") or []
    return [{"role": "user", "content": given}] if isinstance(given, str) else listed(given)


def _opening(items: list[Json]) -> list[Json]:
    return list(takewhile(lambda item: item.get("role") in ("system", "developer") and "content" in item, items))


def _is_result(item: Json) -> bool:
    return "call_id" in item and str(item.get("type")).endswith("_output")


def _is_by_model(item: Json) -> bool:
    return item.get("role", "assistant") == "assistant" and not _is_result(item)


def _message(item: Json) -> Message:
    content = item.get("output") if _is_result(item) else item.get("content")
    content = [content] if isinstance(content, dict) else content  # a screenshot
    text, attachments = text_of(content), attachments_of(content)
    if _is_result(item):
        return Message(role="tool", call_id=item["call_id"], text=text, attachments=attachments)
    return Message(role="user", text=text, attachments=attachments)


def _turn(items: list[Json]) -> MessageSource:
    calls = [
        ToolCall(id=item["call_id"], name=item["name"], arguments=item.get("arguments") or item.get("input") or "{}")
        for item in items
        if item.get("type") in _CALLS
    ]
    others = [Reasoning(model=PROGRAM, block=x) for x in items if "role" not in x and x.get("type") not in _CALLS]
    text = joined(text_of(item["content"]) for item in items if "role" in item)
    return MessageSource(Message(role="assistant", text=text, tool_calls=tuple(calls), reasoning=tuple(others)), items)


def _output(reply: Reply) -> list[Json]:
    said = reply.message
    items = [each.block for each in said.reasoning if each.block.get("type") == "reasoning"]
    if said.text or not said.tool_calls:
        part = {"type": "output_text", "text": said.text, "annotations": []}
        message = {"type": "message", "role": "assistant", "content": [part]}
        items.append({**message, "id": new_id("msg_"), "status": "completed"})
    for call in said.tool_calls:
        fields = {"call_id": call.id, "name": call.name, "arguments": call.arguments}
        items.append({"type": "function_call", **fields, "id": new_id("fc_"), "status": "completed"})
    return items


def _item_events(index: int, item: Json) -> Iterator[tuple[str, Json]]:
    where = {"output_index": index, "item_id": item.get("id")}
    yield "output_item.added", {"output_index": index, "item": item | _AT_FIRST.get(item["type"], {})}
    if item["type"] == "function_call":
        arguments = item.get("arguments") or ""
        yield "function_call_arguments.delta", where | {"delta": arguments}
        yield "function_call_arguments.done", where | {"name": item["name"], "arguments": arguments}
    for place, part in enumerate(item.get("content") or () if item["type"] == "message" else ()):
        at, field = where | {"content_index": place}, {"output_text": "text", "refusal": "refusal"}.get(part["type"])
        yield "content_part.added", at | {"part": part | {field: ""} if field else part}
        if field:
            yield f"{part['type']}.delta", at | {"delta": part[field], "logprobs": []}
            yield f"{part['type']}.done", at | {field: part[field], "logprobs": []}
        yield "content_part.done", at | {"part": part}
    yield "output_item.done", {"output_index": index, "item": item}
