"""Anthropic Messages, as a server."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import jiter

from runtime.foreign._protocols._content import attachments_of, text_of, with_text
from runtime.foreign._protocols._protocol import (
    OVERFLOW,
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
from runtime.providers import serialise

_STOPS = {"end": "end_turn", "tool_calls": "tool_use", "length": "max_tokens", "refused": "refusal"}
_STREAMED = {"text": ("text",), "thinking": ("thinking", "signature")}  # the fields of a block that come as deltas


class MessagesProtocol(Protocol):
    name, api, path = "messages", "anthropic", "/messages"

    def error(self, kind: str, message: str) -> Json:
        if kind == OVERFLOW:
            kind, message = "invalid_request_error", f"prompt is too long: {message}"
        return {"type": "error", "error": {"type": kind, "message": message}}

    # Requests

    def _read(self, body: Json) -> ParsedBody:
        sources = [source for turn in listed(body["messages"]) for source in _sources(turn)]
        output_format = (body.get("output_config") or {}).get("format") or body.get("output_format") or {}
        request = Request(
            messages=tuple([each.message for each in sources]),
            system=text_of(body.get("system")),
            tools=tuple([tool_schema(each, "input_schema") for each in body.get("tools") or ()]),
            max_output_tokens=positive(body.get("max_tokens")),
            temperature=body.get("temperature"),
            output_schema=output_format.get("schema"),
        )
        thinking = positive((body.get("thinking") or {}).get("budget_tokens") or None)
        return ParsedBody(body, request, sources, thinking=thinking or 0)

    def _items(self, message: Message) -> list[Json]:
        return [self._turn(message)] if message.text.strip() or message.tool_calls or message.role == "tool" else []

    def _turn(self, message: Message, model: str = PROGRAM) -> Json:
        turn: Json = self._encode(message, model=model)["messages"][0]
        return turn

    def _with_text(self, items: list[Json], text: str) -> list[Json]:
        [turn] = items
        if result := next((block for block in _blocks(turn) if block["type"] == "tool_result"), None):
            return [turn | {"content": [result | {"content": with_text(result.get("content"), text, "text")}]}]
        return [turn | {"content": with_text(turn["content"], text, "text")}]

    def _with_conversation(self, body: Json, items: list[Json], system: str | None) -> Json:
        """The results of parallel calls must share one turn."""
        turns = []
        for _, group in groupby(items, lambda turn: turn["role"]):
            first, *more = same = list(group)
            turns.append(first | {"content": [x for turn in same for x in _blocks(turn)]} if more else first)
        if system is not None:
            body = updated(body, system=with_text(body.get("system"), system, "text") or None)
        return body | {"messages": turns}

    def _with_format(self, body: Json, encoded: Json) -> Json:
        config = updated(body.get("output_config") or {}, format=encoded.get("output_config", {}).get("format"))
        return updated(body, output_config=config or None, output_format=None)

    # Replies

    def assemble(self, events: list[Json], reply: Reply) -> Json:
        whole: Json = {}
        blocks: dict[int, Json] = {}
        pieces: defaultdict[tuple[int, str], list[Any]] = defaultdict(list)
        for event in events:
            match event.pop("type", None):
                case "content_block_delta":
                    for name, piece in event["delta"].items():
                        if name != "type" and piece is not None:
                            pieces[event["index"], name].append(piece)
                case "content_block_start":
                    blocks[event["index"]] = event["content_block"]
                case "message_start":
                    whole = event["message"]
                case "message_delta":
                    counted = {name: n for name, n in (event.pop("usage", None) or {}).items() if n is not None}
                    whole |= event.pop("delta") | event | {"usage": (whole.get("usage") or {}) | counted}
        arguments = {call.id: call.arguments for call in reply.message.tool_calls}
        for (index, name), parts in pieces.items():
            if (block := blocks.get(index)) is None:
                continue
            if name == "partial_json":
                block["input"] = _input(arguments.get(block.get("id", "")) or "".join(parts)) or block.get("input", {})
            elif name == "citation":
                block["citations"] = [*(block.get("citations") or ()), *parts]
            elif all(isinstance(part, str) for part in parts):
                block[name] = (block.get(name) or "") + "".join(parts)
            else:
                block[name] = parts[-1]
        return whole | {"content": [*(whole.get("content") or ()), *blocks.values()]}

    def write(self, reply: Reply, body: Json) -> Json:
        said, usage = reply.message, reply.usage
        return {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": reply.model,
            "content": self._turn(said, reply.model)["content"] if said.text.strip() or said.tool_calls else [],
            "stop_reason": _STOPS[reply.stop],
            "stop_sequence": None,
            "usage": {
                "input_tokens": usage.input_tokens - usage.cached_tokens,
                "output_tokens": usage.output_tokens,
                "cache_read_input_tokens": usage.cached_tokens,
            },
        }

    def _events(self, whole: Json) -> Iterator[Json]:
        stop = {name: whole.get(name) for name in ("stop_reason", "stop_sequence")}
        usage = whole.get("usage") or {}
        opening: Json = {"content": [], "usage": usage | {"output_tokens": 0}}
        yield {"type": "message_start", "message": whole | dict.fromkeys(stop) | opening}
        for index, block in enumerate(whole["content"]):
            names = [name for name in _STREAMED.get(block["type"], ()) if name in block]
            deltas = [{"type": f"{name}_delta", name: block[name]} for name in names]
            start = block | dict.fromkeys(names, "")
            if "input" in block:
                start["input"] = {}
                deltas.append({"type": "input_json_delta", "partial_json": serialise(block["input"]).decode()})
            yield {"type": "content_block_start", "index": index, "content_block": start}
            yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
            yield {"type": "content_block_stop", "index": index}
        stop |= {name: whole[name] for name in ("stop_details", "container") if name in whole}
        yield {"type": "message_delta", "delta": stop, "usage": {"output_tokens": 0} | usage}
        yield {"type": "message_stop"}


def _blocks(turn: Json) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content := turn["content"], str) else listed(content)


def _sources(turn: Json) -> Iterator[MessageSource]:
    """Each result is a message, and so is the rest of its turn."""
    blocks = _blocks(turn)
    if turn["role"] == "assistant":
        calls = [_call(block) for block in blocks if block["type"] == "tool_use"]
        others = [Reasoning(model=PROGRAM, block=x) for x in blocks if x["type"] not in ("text", "tool_use")]
        said = Message(role="assistant", text=text_of(blocks), tool_calls=tuple(calls), reasoning=tuple(others))
        yield MessageSource(said, [turn])
        return
    rest = []
    for block in blocks:
        if block["type"] == "tool_result":
            yield MessageSource(_result(block), [turn | {"content": [block]}])
        else:
            rest.append(block)
    if rest or not blocks:
        message = Message(role="user", text=text_of(rest), attachments=attachments_of(rest))
        yield MessageSource(message, [turn if len(rest) == len(blocks) else turn | {"content": rest}])


def _call(block: Json) -> ToolCall:
    return ToolCall(id=block["id"], name=block["name"], arguments=serialise(block.get("input") or {}).decode())


def _result(block: Json) -> Message:
    content, is_error = block.get("content"), bool(block.get("is_error"))
    text, attachments = text_of(content), attachments_of(content)
    return Message(role="tool", call_id=block["tool_use_id"], text=text, attachments=attachments, is_error=is_error)


def _input(text: str) -> Any:
    """As much of it as came, as the SDKs read a call that the output cap has cut."""
    try:
        return jiter.from_json(text.encode(), partial_mode=True)
    except ValueError:
        return None
