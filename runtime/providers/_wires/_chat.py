"""OpenAI Chat Completions, and the habits of the servers that imitate it."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass, field

from runtime.model import Message, Reply, Request, ToolCall, Usage
from runtime.providers._wire import Fault
from runtime.providers._wires._dialect import (
    Decoder,
    Dialect,
    Json,
    Stop,
    Target,
    arguments_text,
    cache_premium,
    count,
    output_cap,
    own_blocks,
    portable_id,
    portable_name,
    with_tools_usable,
)
from runtime.providers._wires._errors import stream_fault

_STOPS: dict[str, Stop] = {  # gateways pass on the words of whichever vendor is behind them
    **dict.fromkeys(("length", "model_length", "max_tokens", "max_output_tokens"), "length"),
    **dict.fromkeys(("model_context_window_exceeded", "repetition"), "length"),
    **dict.fromkeys(("content_filter", "refusal", "safety", "recitation", "sensitive"), "refused"),
    **dict.fromkeys(("prohibited_content", "blocklist", "spii", "content_filtered"), "refused"),
}
_ABORTED = ("error", "abort", "aborted", "cancelled", "timeout", "network_error", "insufficient_system_resource")
_GARBLED = ("function_call_filter", "malformed_function_call")
_DETAIL_WORDS = {"reasoning.text": "text", "reasoning.summary": "summary"}
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}


def encode(request: Request, target: Target) -> Json:
    request = with_tools_usable(request, target)
    messages = [{"role": "system", "content": request.system}] if request.system else []
    messages += [_message(message, target) for message in request.messages if not _is_silence(message)]
    body: Json = {"messages": messages, "stream_options": {"include_usage": True}}
    if request.tools:
        body["tools"] = [
            {"type": "function", "function": {"name": t.name, "description": t.description, "parameters": t.parameters}}
            for t in request.tools
        ]
    if cap := output_cap(request, target):
        # Compatible servers may ignore the newer name without a word.
        body["max_completion_tokens" if target.vendors else "max_tokens"] = cap
    if request.temperature is not None:
        body["temperature"] = request.temperature
    if request.output_schema is not None:
        schema = {"name": "output", "schema": request.output_schema}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    return body


def _is_silence(message: Message) -> bool:
    """An empty reply, which some servers refuse to be given back."""
    return message.role == "assistant" and not (message.text or message.tool_calls)


def _message(message: Message, target: Target) -> Json:
    if message.role == "tool":
        return {"role": "tool", "tool_call_id": portable_id(message.call_id), "content": message.text}
    encoded: Json = {"role": message.role, "content": message.text}
    if message.tool_calls:
        encoded["tool_calls"] = calls = [_call(call) for call in message.tool_calls]
        for block in own_blocks(message, target, "reasoning_content", "reasoning_details", "extra_content"):
            if block["type"] != "extra_content":
                encoded[block["type"]] = block["value"]
            elif block["call"] < len(calls):
                calls[block["call"]]["extra_content"] = block["value"]
    return encoded


def _call(call: ToolCall) -> Json:
    function = {"name": portable_name(call.name), "arguments": arguments_text(call)}
    return {"id": portable_id(call.id), "type": "function", "function": function}


def _fill_in_reasoning(body: Json) -> bool:
    """DeepSeek and Kimi, while thinking."""
    lacking = [each for each in body["messages"] if each["role"] == "assistant" and "reasoning_content" not in each]
    for message in lacking:
        message["reasoning_content"] = " "
    return bool(lacking)


def _fill_in_signatures(body: Json) -> bool:
    """Gemini signs the first call of each turn."""
    firsts = [message["tool_calls"][0] for message in body["messages"] if "tool_calls" in message]
    lacking = [call for call in firsts if "extra_content" not in call]
    for call in lacking:
        call["extra_content"] = _UNSIGNED
    return bool(lacking)


@dataclass(slots=True)
class _PartialCall:
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    extra_content: object = None  # where some servers put a call's thought signature


class ChatDecoder(Decoder):
    def __init__(self, target: Target, request_body: Json) -> None:
        super().__init__(target, request_body)
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._details: tuple[Json, ...] = ()
        self._calls: list[_PartialCall] = []
        self._call_at: dict[int | None, _PartialCall] = {}
        self._finish: str | None = None
        self._refused = False
        self._usage: object = None

    def feed(self, event: Json) -> str:
        if event.get("error"):
            raise stream_fault(event)
        self._usage = event.get("usage") or self._usage
        if not (choices := event.get("choices")):
            return ""
        self._finish = choices[0].get("finish_reason") or self._finish
        delta = choices[0].get("delta") or {}
        for part in delta.get("tool_calls") or ():
            self._add_to_call(part)
        if thought := delta.get("reasoning_content"):
            self._reasoning.append(thought)
        if "reasoning_details" in delta:
            self._add_details(delta["reasoning_details"] or ())
        text = delta.get("content") or ""
        if type(text) is list:
            text = "".join(part["text"] for part in text if part.get("type") == "text")
        if refusal := delta.get("refusal"):
            self._refused, text = True, text + refusal
        self._text.append(text)
        return text

    def _add_to_call(self, part: Json) -> None:
        function = part.get("function") or {}
        call_id, name, arguments = part.get("id"), function.get("name"), function.get("arguments")
        call = self._call_at.get(part.get("index"))
        if call is None or _starts_another(call, call_id, name, arguments):
            call = self._call_at[part.get("index")] = _PartialCall()
            self._calls.append(call)
        call.id = call.id or call_id or ""
        call.name = call.name or name or ""
        call.extra_content = part.get("extra_content") or call.extra_content
        if arguments:
            call.arguments.append(arguments if isinstance(arguments, str) else json.dumps(arguments))

    def _add_details(self, pieces: Iterable[Json]) -> None:
        """OpenRouter streams a block in pieces, and its signature holds only for the whole."""
        for piece in pieces:
            last = self._details[-1] if self._details else {}
            words = _DETAIL_WORDS.get(piece.get("type", ""))
            same = all(last.get(name) == piece.get(name) for name in ("type", "index")) and not last.get("signature")
            if words and same:
                whole = (last.get(words) or "") + (piece.get(words) or "")
                last.update({name: value for name, value in piece.items() if value}, **{words: whole})
            else:
                self._details += (piece,)

    def reply(self) -> Reply | None:
        if self._finish is None:
            return None
        finish = self._finish.lower().partition(":")[0]  # Gemini adds a cause
        if finish in _ABORTED:
            raise Fault("broken_stream", f"the server gave up on the reply ({finish})")
        if finish in _GARBLED:
            raise Fault("bad_reply", f"the server could not read the model's tool call ({self._finish})")
        calls = [ToolCall(id=c.id, name=c.name, arguments="".join(c.arguments) or "{}") for c in self._calls]
        read, written = count(self._usage, "prompt_tokens"), count(self._usage, "completion_tokens")
        usage = Usage(
            input_tokens=read,
            output_tokens=max(written, count(self._usage, "total_tokens") - read),  # some count thinking only there
            cost=cache_premium(self.target, self._usage, "prompt_tokens_details", "cache_write_tokens"),
            cached_tokens=count(self._usage, "prompt_tokens_details", "cached_tokens"),
        )
        stop = "refused" if self._refused else _STOPS.get(finish, "end")
        return self._reply("".join(self._text), calls, self._blocks(), stop, usage)

    def _blocks(self) -> list[Json]:
        blocks: list[Json] = [
            {"type": "extra_content", "call": position, "value": call.extra_content}
            for position, call in enumerate(self._calls)
            if call.extra_content
        ]
        if self._calls and self._reasoning:  # servers want it back only within a tool loop
            blocks.append({"type": "reasoning_content", "value": "".join(self._reasoning)})
        if self._calls and self._details:
            ids = {call.id: portable_id(call.id) for call in self._calls}  # a signature names its call
            details = [{**each, "id": ids[each["id"]]} if each.get("id") in ids else each for each in self._details]
            blocks.append({"type": "reasoning_details", "value": details})
        return blocks


def _starts_another(call: _PartialCall, call_id: str | None, name: str | None, arguments: object) -> bool:
    """Some servers give all calls one index, or none; others repeat the id and the name in every fragment."""
    if not (name and call.name):
        return False
    if name != call.name or (call_id and call.id and call_id != call.id):
        return True
    closed = bool(call.arguments) and call.arguments[-1].rstrip().endswith("}")
    return closed and str(arguments).lstrip().startswith("{")


CHAT = Dialect(
    "openai",
    "/chat/completions",
    encode,
    ChatDecoder,
    {"max_tokens": "max_completion_tokens", "stream_options": None, "temperature": None},
    {"reasoning_content": _fill_in_reasoning, "thought_signature": _fill_in_signatures},
)
