"""OpenAI Chat Completions, and the habits of the servers that imitate it."""

from __future__ import annotations

from collections.abc import Iterable

from runtime.model import Attachment, Message, Reply, Request, ToolCall, Usage
from runtime.providers._think_tags import THINK_TAGS
from runtime.providers._wire import Fault
from runtime.providers._wires._dialect import (
    Decoder,
    Dialect,
    Json,
    Stop,
    Target,
    arguments_text,
    cache_premium,
    cap_in,
    count,
    data_url,
    inline_file,
    is_an_object,
    is_image,
    output_cap,
    own_blocks,
    portable_name,
    schema_format,
    with_tools_usable,
)
from runtime.providers._wires._errors import stream_fault
from runtime.providers._wires._fragments import CallFragments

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
    messages += [_message(message, target) for message in request.messages]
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
        body["response_format"] = {"type": "json_schema", "json_schema": schema_format(request.output_schema, target)}
    return body


def _message(message: Message, target: Target) -> Json:
    if message.role == "tool":
        return {"role": "tool", "tool_call_id": message.call_id, "content": message.text}
    encoded: Json = {"role": message.role, "content": message.text}
    if message.attachments:
        encoded["content"] = [{"type": "text", "text": message.text}, *map(_part, message.attachments)]
    if message.tool_calls:
        text = "".join(block["value"] for block in own_blocks(message, target, THINK_TAGS)) + message.text
        encoded["content"] = text if text.strip() else None  # gateways pass "" on as an empty block, which is refused
        encoded["tool_calls"] = calls = [_call(call) for call in message.tool_calls]
        for block in own_blocks(message, target, "reasoning_content", "reasoning_details", "extra_content"):
            if block["type"] != "extra_content":
                encoded[block["type"]] = block["value"]
            elif block["call"] < len(calls):
                calls[block["call"]]["extra_content"] = block["value"]
    return encoded


def _part(attachment: Attachment) -> Json:
    if is_image(attachment):
        return {"type": "image_url", "image_url": {"url": data_url(attachment)}}
    return {"type": "file", "file": inline_file(attachment)}


def _call(call: ToolCall) -> Json:
    function = {"name": portable_name(call.name), "arguments": arguments_text(call)}
    return {"id": call.id, "type": "function", "function": function}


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


class ChatDecoder(Decoder):
    """Assembles a reply from Chat Completions' chunks."""

    def __init__(self, target: Target, request_body: Json) -> None:
        super().__init__(target, request_body)
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._details: tuple[Json, ...] = ()
        self._other_reasoning = 0  # characters in a field that does not go back
        self._fragments = CallFragments()
        self._finish: str | None = None
        self._refused = False
        self._usage: object = None
        self._usage_at: int | None = None  # how many deltas had come, if it came in an event of its own

    def feed(self, event: Json) -> str:
        if event.get("error"):
            raise stream_fault(event)
        choices = event.get("choices")
        if usage := event.get("usage"):
            alone = not (choices and (self._usage or any((choices[0].get("delta") or {}).values())))
            self._usage, self._usage_at = usage, len(self._text) + bool(choices) if alone else None
        if not choices:
            if "error" in (event.get("object"), event.get("type")):
                raise stream_fault(event)
            return ""
        self._finish = choices[0].get("finish_reason") or self._finish
        delta = choices[0].get("delta") or {}
        if len(delta) != 1 or type(text := delta.get("content")) is not str:  # nearly all have nothing but text
            text = self._take(delta)
        self._text.append(text)
        return text

    def _take(self, delta: Json) -> str:
        """Returns its text."""
        for part in delta.get("tool_calls") or ():
            function = part.get("function") or {}
            name, arguments = function.get("name"), function.get("arguments")
            self._fragments.add(part.get("index"), part.get("id"), name, arguments, part.get("extra_content"))
        if thought := delta.get("reasoning_content"):
            self._reasoning.append(thought)
        if "reasoning_details" in delta:
            self._add_details(delta["reasoning_details"] or ())
        text = delta.get("content") or ""
        if not text:
            self._other_reasoning += len(delta.get("reasoning") or "")
        elif type(text) is list:
            text = "".join(part["text"] for part in text if part.get("type") == "text")
        if refusal := delta.get("refusal"):
            self._refused, text = True, text + refusal
        return text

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

    def text(self) -> str:
        return "".join(self._text)

    def unspoken(self) -> tuple[int, int]:
        return self._fragments.characters(), max(sum(map(len, self._reasoning)), self._other_reasoning)

    def reply(self) -> Reply | None:
        found = self._fragments.calls()
        calls = [call for call, _ in found]
        if (finish := self._finish or self._implied_finish(calls)) is None:
            return None
        finish = finish.lower().partition(":")[0]  # Gemini adds a cause
        if finish in _ABORTED:
            raise Fault("broken_stream", f"the server gave up on the reply ({finish})")
        if finish in _GARBLED:
            raise Fault("bad_reply", f"the server could not read the model's tool call ({self._finish})")
        read, written = count(self._usage, "prompt_tokens"), count(self._usage, "completion_tokens")
        usage = Usage(
            input_tokens=read,
            output_tokens=max(written, count(self._usage, "total_tokens") - read),  # some count thinking only there
            cost=cache_premium(self.target, self._usage, "prompt_tokens_details", "cache_write_tokens"),
            cached_tokens=count(self._usage, "prompt_tokens_details", "cached_tokens"),
        )
        stop = "refused" if self._refused else _STOPS.get(finish, "end")
        return self._reply(self.text(), calls, self._blocks([extra for _, extra in found]), stop, usage)

    def _implied_finish(self, calls: list[ToolCall]) -> str | None:
        """Some servers name no finish reason. A closing event with the usage, and then "[DONE]", prove as much.

        Neither does alone: gateways add "[DONE]" to a stream that broke, and some servers put usage in every event.
        """
        written = count(self._usage, "completion_tokens")
        if not (self.saw_done and written and self._usage_at == len(self._text)):
            return None
        if 0 < cap_in(self.request_body) <= written:
            return "length"
        return "stop" if all(is_an_object(call.arguments) for call in calls) else None

    def _blocks(self, extras: list[object]) -> list[Json]:
        """`extras` has an entry for each call: some servers put its thought signature there."""
        blocks: list[Json] = [
            {"type": "extra_content", "call": position, "value": extra}
            for position, extra in enumerate(extras)
            if extra
        ]
        if extras and self._reasoning:  # servers want it back only within a tool loop
            blocks.append({"type": "reasoning_content", "value": "".join(self._reasoning)})
        if extras and self._details:
            blocks.append({"type": "reasoning_details", "value": list(self._details)})
        return blocks


CHAT = Dialect(
    "openai",
    "/chat/completions",
    encode,
    ChatDecoder,
    {"max_tokens": "max_completion_tokens", "stream_options": None, "temperature": None},
    {"reasoning_content": _fill_in_reasoning, "thought_signature": _fill_in_signatures},
)
