"""Anthropic Messages."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Collection

from runtime.model import Attachment, Message, Reply, Request, ToolCall, Usage
from runtime.providers._model_limits import default_cap
from runtime.providers._wire import Fault
from runtime.providers._wires._dialect import (
    Decoder,
    Dialect,
    Json,
    Stop,
    Target,
    arguments_object,
    base64_of,
    cache_premium,
    count,
    is_image,
    output_cap,
    own_blocks,
    portable_name,
    schema_in_words,
)
from runtime.providers._wires._errors import stream_fault
from runtime.providers._wires._fragments import distinct, new_characters, one_calls_arguments

_LEAST_THINKING = 1024
_CACHE = {"type": "ephemeral"}
_CACHEABLE_CHARACTERS = 2048
_THINKING = ("thinking", "redacted_thinking")
_STOPS: dict[str, Stop] = {"max_tokens": "length", "pause_turn": "length", "refusal": "refused"}
_DELTA_FIELDS = {
    "text_delta": "text",
    "input_json_delta": "partial_json",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
}


def encode(request: Request, target: Target) -> Json:
    schema = request.output_schema
    if schema is not None and (schema := _supported(schema)) is None:
        request = schema_in_words(request)
    turns, extra = _turns(request, target), target.settings.extra_body
    budget = count(extra, "thinking", "budget_tokens") if extra else 0
    cap = output_cap(request, target) or count(extra, "max_tokens") or default_cap(target.settings)  # it is required
    body: Json = {"messages": turns, "max_tokens": cap}
    if request.system:
        body["system"] = request.system
    if target.prompt_cache:
        body["cache_control"] = _CACHE  # for this conversation's next step
        if len(request.system) >= _CACHEABLE_CHARACTERS:  # for other agents of the same role
            cache = _CACHE | (extra.get("cache_control") or {})  # a shorter ttl may not come before a longer one
            body["system"] = [{"type": "text", "text": request.system, "cache_control": cache}]
    if request.tools:
        body["tools"] = [
            {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
            for tool in request.tools
        ]
    elif target.vendors:
        body |= _past_tools(request)
    if request.temperature is not None and not target.vendors:  # only compatible servers still take it
        body["temperature"] = request.temperature
    if schema is not None:
        body["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
    if budget:  # adaptive thinking has neither rule, and some models refuse to have it disabled
        budget = budget if budget < cap else cap // 2  # it must be below the cap, which a token limit may have lowered
        thinks = budget >= _LEAST_THINKING and not _continues_a_turn_without_thinking(turns)
        body["thinking"] = {**extra["thinking"], "budget_tokens": budget} if thinks else {"type": "disabled"}
    return body


def _past_tools(request: Request) -> Json:
    """The API may refuse tool calls in a history if no tools are defined. So they are, and none may be called."""
    names = sorted({portable_name(call.name) for message in request.messages for call in message.tool_calls})
    tools = [{"name": name, "input_schema": {"type": "object"}} for name in names]
    return {"tools": tools, "tool_choice": {"type": "none"}} if tools else {}


def _turns(request: Request, target: Target) -> list[Json]:
    """Roles alternate, so the results of parallel calls share one user turn."""
    turns: list[Json] = []
    for message in request.messages:
        role = "assistant" if message.role == "assistant" else "user"
        blocks = _blocks(message, target)
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        elif blocks:
            turns.append({"role": role, "content": blocks})
    if not turns or turns[-1]["role"] == "assistant":  # some models refuse to extend their own turn
        turns.append({"role": "user", "content": [{"type": "text", "text": "Continue."}]})
    return turns


def _blocks(message: Message, target: Target) -> list[Json]:
    if message.role == "tool":
        result: Json = {"type": "tool_result", "tool_use_id": message.call_id, "content": message.text}
        if message.attachments:
            result["content"] = [{"type": "text", "text": message.text}, *map(_attached, message.attachments)]
        return [result | {"is_error": True} if message.is_error else result]
    blocks: list[Json] = [{"type": "text", "text": message.text}] if message.text.strip() else []
    if message.attachments:
        blocks[:0] = map(_attached, message.attachments)  # these models do better with the question last
    blocks += [
        {"type": "tool_use", "id": c.id, "name": portable_name(c.name), "input": arguments_object(c)}
        for c in message.tool_calls
    ]
    if not (blocks and message.reasoning):
        return blocks
    blocks = own_blocks(message, target, *_THINKING) + blocks
    layouts = own_blocks(message, target, "layout")
    return _laid_out(blocks, message.text, layouts[0]["parts"]) if len(layouts) == 1 else blocks


def _attached(attachment: Attachment) -> Json:
    source = {"type": "base64", "media_type": attachment.media_type, "data": base64_of(attachment)}
    if is_image(attachment):
        return {"type": "image", "source": source}
    return {"type": "document", "source": source} | ({"title": attachment.name} if attachment.name else {})


def _layout(blocks: Collection[Json]) -> list[Json]:
    """Thinking must go back where it stood. Only if that was not at the front is there anything to note."""
    thinks = [block["type"] in _THINKING for block in blocks]
    if thinks == sorted(thinks, reverse=True):
        return []
    return [{"type": "layout", "parts": [len(b["text"]) if b["type"] == "text" else b["type"] for b in blocks]}]


def _laid_out(blocks: list[Json], text: str, parts: list[str | int]) -> list[Json]:
    """`parts` has the type of each block or, for text, its length."""
    if sum(part for part in parts if isinstance(part, int)) != len(text):
        return blocks  # the turn has been edited
    rest, ordered = [block for block in blocks if block["type"] != "text"], []
    for part in parts:
        if isinstance(part, int):
            piece, text = text[:part], text[part:]
            ordered += [{"type": "text", "text": piece}] if piece.strip() else []
        elif block := next((block for block in rest if block["type"] == part), None):
            rest.remove(block)
            ordered.append(block)
    return ordered + rest


def _continues_a_turn_without_thinking(turns: list[Json]) -> bool:
    """After a fallback, the tool loop under way was begun by another model, and the API would refuse it."""
    start = len(turns) - 1
    while start >= 2 and turns[start]["content"][0]["type"] == "tool_result":
        start -= 2
    return start + 1 < len(turns) and turns[start + 1]["content"][0]["type"] not in _THINKING


def _supported(schema: Json) -> Json | None:
    """The API takes a subset of JSON Schema; the SDK moves the rest into descriptions. None if that will not do."""
    from anthropic import transform_schema

    try:
        return None if _has_a_mapping(schema) else transform_schema(schema)
    except (ValueError, TypeError, AssertionError):
        return None


def _has_a_mapping(node: object) -> bool:
    """The SDK closes every object, so a `dict[str, int]` could only ever be empty."""
    if not isinstance(node, dict):
        return isinstance(node, list) and any(map(_has_a_mapping, node))
    if node.get("type") == "object" and node.get("additionalProperties", "properties" not in node) is not False:
        return True
    return any(map(_has_a_mapping, node.values()))


class MessagesDecoder(Decoder):
    """Assembles a reply from Messages' events."""

    def __init__(self, target: Target, request_body: Json) -> None:
        super().__init__(target, request_body)
        self._blocks: dict[int, Json] = {}
        self._deltas: defaultdict[tuple[int, str], list[str]] = defaultdict(list)
        self._usage: Json = {}
        self._stop: str | None = None

    def feed(self, event: Json) -> str:
        match event.get("type"):
            case "content_block_delta":
                if name := _DELTA_FIELDS.get(event["delta"]["type"]):
                    piece: str = event["delta"][name]
                    self._deltas[event["index"], name].append(piece)
                    return piece if name == "text" else ""
            case "content_block_start":
                self._blocks[event["index"]] = event["content_block"]
                return event["content_block"].get("text") or ""
            case "message_start":
                self._usage = event["message"].get("usage") or {}
            case "message_delta":
                self._stop = event["delta"].get("stop_reason") or self._stop
                self._usage |= {name: total for name, total in (event.get("usage") or {}).items() if total}
            case "message_stop":
                self.ended = True
                for (index, name), pieces in self._deltas.items():
                    block = self._blocks[index]
                    if name != "partial_json":
                        block[name] = (block.get(name) or "") + "".join(pieces)
                    elif any(pieces):
                        block[name] = one_calls_arguments(pieces)
                self._deltas.clear()
            case kind if kind == "error" or event.get("error"):
                raise stream_fault(event)
        return ""

    def text(self) -> str:
        return "".join("".join(pieces) for (_, name), pieces in self._deltas.items() if name == "text")

    def unspoken(self) -> tuple[int, int]:
        deltas = self._deltas.items()
        calls = sum(new_characters(pieces) for (_, name), pieces in deltas if name == "partial_json")
        return calls, sum(sum(map(len, pieces)) for (_, name), pieces in deltas if name == "thinking")

    def reply(self) -> Reply | None:
        if not (self.ended and self._stop):
            return None
        if self._stop == "schema_enforcement_failed":
            raise Fault("bad_reply", "the model could not keep to the schema; simplify the schema")
        if self._stop == "model_context_window_exceeded":
            raise Fault("context_overflow", "the context window filled up during the reply; shorten the conversation")
        blocks = self._blocks.values()
        text = "".join(block["text"] for block in blocks if block["type"] == "text")
        calls = distinct([_call(block) for block in blocks if block["type"] == "tool_use"])
        thinking = [block for block in blocks if block["type"] in _THINKING]
        thinking += thinking and _layout(blocks)
        return self._reply(text, calls, thinking, _STOPS.get(self._stop, "end"), self._counted())

    @property
    def is_paused(self) -> bool:
        return self._stop == "pause_turn"

    def continuation(self) -> Json | None:
        if not self.is_paused:
            return None
        body, content = self.request_body, [_as_sent(block) for block in self._blocks.values()]
        return {**body, "messages": [*body["messages"], {"role": "assistant", "content": content}]}

    def _counted(self) -> Usage:
        read, written = count(self._usage, "cache_read_input_tokens"), count(self._usage, "cache_creation_input_tokens")
        return Usage(
            input_tokens=count(self._usage, "input_tokens") + read + written,
            output_tokens=count(self._usage, "output_tokens"),
            cached_tokens=read,
            cost=cache_premium(self.target, self._usage, "cache_creation_input_tokens"),
        )


def _call(block: Json) -> ToolCall:
    arguments = block.get("partial_json") or json.dumps(block.get("input") or {})
    return ToolCall(id=block.get("id") or "", name=block["name"], arguments=arguments)


def _as_sent(block: Json) -> Json:
    whole = {name: value for name, value in block.items() if name != "partial_json"}
    return {**whole, "input": json.loads(block["partial_json"])} if block.get("partial_json") else whole


MESSAGES = Dialect("anthropic", "/v1/messages", encode, MessagesDecoder, {"cache_control": None, "temperature": None})
