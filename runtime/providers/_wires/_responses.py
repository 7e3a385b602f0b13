"""OpenAI Responses, used without server-side state: the journal holds the conversation."""

from __future__ import annotations

from collections.abc import Iterator

from runtime.model import Attachment, Message, Reply, Request, ToolCall, Usage
from runtime.providers._wires._dialect import (
    Decoder,
    Dialect,
    Json,
    Stop,
    Target,
    arguments_text,
    cache_premium,
    count,
    data_url,
    inline_file,
    is_image,
    output_cap,
    own_blocks,
    portable_name,
    schema_format,
    with_tools_usable,
)
from runtime.providers._wires._errors import stream_fault
from runtime.providers._wires._fragments import distinct

_CHAT_NAMES = {
    "reasoning_effort": ("reasoning", "effort"),
    "verbosity": ("text", "verbosity"),
    "max_tokens": ("max_output_tokens", None),
    "max_completion_tokens": ("max_output_tokens", None),
}


def encode(request: Request, target: Target) -> Json:
    request = with_tools_usable(request, target)
    items = [item for message in request.messages for item in _items(message, target)]
    body: Json = {"input": items, "store": False, "include": ["reasoning.encrypted_content"]}
    if request.system:
        body["instructions"] = request.system
    if request.tools:
        body["tools"] = [{"type": "function", **tool.model_dump(), "strict": False} for tool in request.tools]
    if cap := output_cap(request, target):
        body["max_output_tokens"] = cap
    if request.temperature is not None:
        body["temperature"] = request.temperature
    if request.output_schema is not None:
        body["text"] = {"format": {"type": "json_schema", **schema_format(request.output_schema, target)}}
    return body


def _items(message: Message, target: Target) -> Iterator[Json]:
    if message.role == "tool":
        yield {"type": "function_call_output", "call_id": message.call_id, "output": _content(message)}
        return
    yield from own_blocks(message, target, "reasoning")
    if message.text.strip():
        phases = own_blocks(message, target, "message") or [{}]
        yield {**phases[-1], "type": "message", "role": message.role, "content": _content(message)}
    for call in message.tool_calls:
        name, arguments = portable_name(call.name), arguments_text(call)
        yield {"type": "function_call", "call_id": call.id, "name": name, "arguments": arguments}


def _content(message: Message) -> str | list[Json]:
    if not message.attachments:
        return message.text
    return [{"type": "input_text", "text": message.text}, *map(_part, message.attachments)]


def _part(attachment: Attachment) -> Json:
    if is_image(attachment):
        return {"type": "input_image", "image_url": data_url(attachment), "detail": "auto"}
    return {"type": "input_file", **inline_file(attachment)}


def from_chat(extra: Json) -> Json:
    """An `extra_body` that was written for Chat Completions, with its parameters under their names here."""
    moved = {name: value for name, value in extra.items() if name not in _CHAT_NAMES}
    for name in extra.keys() & _CHAT_NAMES:
        outer, inner = _CHAT_NAMES[name]
        moved[outer] = {**moved.get(outer, {}), inner: extra[name]} if inner else extra[name]
    return moved


def _fill_in_reasoning(body: Json) -> bool:
    """DeepSeek, while thinking, wants a reasoning item at the start of each of the model's turns."""
    items: list[Json] = []
    in_turn = False
    for item in body["input"]:
        by_model = item["type"] in ("reasoning", "function_call") or item.get("role") == "assistant"
        if by_model and not in_turn and item["type"] != "reasoning":
            items.append({"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": " "}]})
        items.append(item)
        in_turn = by_model
    lacked, body["input"] = len(items) > len(body["input"]), items
    return lacked


class ResponsesDecoder(Decoder):
    """Assembles a reply from Responses' events."""

    def __init__(self, target: Target, request_body: Json) -> None:
        super().__init__(target, request_body)
        self._text: list[str] = []
        self._items: list[Json] = []
        self._arguments = self._reasoning = 0  # characters
        self._refused = False
        self._stop: Stop = "end"
        self._response: Json = {}

    def feed(self, event: Json) -> str:
        match event.get("type"):
            case "response.output_text.delta" | "response.refusal.delta" as kind:
                self._refused |= kind == "response.refusal.delta"
                text: str = event["delta"]
                self._text.append(text)
                return text
            case "response.function_call_arguments.delta":
                self._arguments += len(event.get("delta") or "")
            case "response.reasoning_text.delta" | "response.reasoning_summary_text.delta":
                self._reasoning += len(event.get("delta") or "")
            case "response.output_item.done":  # only here is a reasoning item's encrypted content whole
                self._items.append(event["item"])
            case "response.completed" | "response.incomplete" as kind:
                self._response, self.ended = event["response"], True
                if (status := self._response.get("status")) in ("failed", "cancelled"):
                    raise stream_fault(self._response)
                if kind == "response.incomplete" or status == "incomplete":
                    reason = (self._response.get("incomplete_details") or {}).get("reason")
                    self._stop = "refused" if reason == "content_filter" else "length"
            case "response.failed":
                raise stream_fault(event["response"])
            case kind if kind == "error" or event.get("error"):
                raise stream_fault(event)
        return ""

    def text(self) -> str:
        return "".join(self._text)

    def unspoken(self) -> tuple[int, int]:
        return self._arguments, self._reasoning

    def reply(self) -> Reply | None:
        if not self.ended:
            return None
        items = self._items or self._response.get("output") or []
        calls = [
            ToolCall(id=item.get("call_id") or "", name=item["name"], arguments=item.get("arguments") or "{}")
            for item in items
            if item["type"] == "function_call"
        ]
        # An item with neither is only an id, which a server that stores nothing would not know again.
        blocks = [i for i in items if i["type"] == "reasoning" and (i.get("encrypted_content") or i.get("content"))]
        blocks += [{"type": "message", "phase": item["phase"]} for item in items if item.get("phase")]
        usage = Usage(
            input_tokens=count(self._response, "usage", "input_tokens"),
            output_tokens=count(self._response, "usage", "output_tokens"),
            cached_tokens=count(self._response, "usage", "input_tokens_details", "cached_tokens"),
            cost=cache_premium(self.target, self._response, "usage", "input_tokens_details", "cache_write_tokens"),
        )
        cap = self.request_body.get("max_output_tokens")
        if cap and usage.output_tokens >= cap and not self.target.vendors:  # ollama calls even this "completed"
            self._stop = "length"
        text = self.text() or _text_in(items)
        if blocks and not calls:  # commentary that came before the answer is no part of it
            text = _text_in([item for item in items if item.get("phase") == "final_answer"]) or text
        return self._reply(text, distinct(calls), blocks, "refused" if self._refused else self._stop, usage)


def _text_in(items: list[Json]) -> str:
    parts = [part for item in items if item["type"] == "message" for part in item.get("content") or ()]
    return "".join(part.get("text") or "" for part in parts)


RESPONSES = Dialect(
    "openai",
    "/responses",
    encode,
    ResponsesDecoder,
    {"include": None, "temperature": None},
    {"reasoning_text": _fill_in_reasoning},
)
