"""Chat Completions, as a server."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from itertools import takewhile

from runtime.foreign._protocols._content import attachments_of, joined, text_of, with_text
from runtime.foreign._protocols._deltas import add, finished
from runtime.foreign._protocols._protocol import (
    ONE_LINE,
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
from runtime.model import Message, Reply, Request, ToolCall
from runtime.providers import parse_json, serialise

_FINISH = {"end": "stop", "tool_calls": "tool_calls", "length": "length", "refused": "content_filter"}
_PADDING = "obfuscation"


class ChatProtocol(Protocol):
    name, api, path = "chat", "openai-chat", "/chat/completions"

    # Requests

    def _read(self, body: Json) -> ParsedBody:
        items = listed(body["messages"])
        opening = _opening(items)
        sources = [MessageSource(_message(item), [item]) for item in items[len(opening) :]]
        cap, choices = positive(body.get("max_completion_tokens") or body.get("max_tokens")), positive(body.get("n"))
        if not isinstance(body.get("stream_options") or {}, dict):
            raise TypeError
        request = Request(
            messages=tuple([each.message for each in sources]),
            system=joined(text_of(each.get("content")) for each in opening),
            tools=tuple([tool_schema(_inner(each), "parameters") for each in body.get("tools") or ()]),
            max_output_tokens=cap and cap * (choices or 1),
            temperature=body.get("temperature"),
            output_schema=((body.get("response_format") or {}).get("json_schema") or {}).get("schema"),
        )
        return ParsedBody(body, request, sources, choices or 1)

    def _items(self, message: Message) -> list[Json]:
        return listed(self._encode(message)["messages"])

    def _with_text(self, items: list[Json], text: str) -> list[Json]:
        return [item | {"content": with_text(item.get("content"), text, "text")} for item in items]

    def _with_conversation(self, body: Json, items: list[Json], system: str | None) -> Json:
        opening = _opening(body["messages"])
        if system is not None:
            opening = self._with_text(opening[:1] or [{"role": "system"}], system) if system else []
        return body | {"messages": opening + items}

    def _with_format(self, body: Json, encoded: Json) -> Json:
        return updated(body, response_format=encoded.get("response_format"))

    # Replies

    def assemble(self, events: list[Json], reply: Reply) -> Json:
        whole: Json = {}
        choices: dict[int, Json] = {}
        before: Json = {}
        for event in events:
            for piece in event.pop("choices", None) or ():
                if (choice := choices.get(index := piece.get("index") or 0)) is None:
                    message = {"role": "assistant", "content": None}
                    choice = choices[index] = {"index": index, "message": message, "finish_reason": None}
                add(choice["message"], piece.pop("delta", None) or {})
                for name, value in piece.items():
                    if name == "logprobs":
                        add(choice, {name: value})
                    elif value and name != "message":
                        choice[name] = value
            event.pop(_PADDING, None)
            if event == before:  # as nearly all are
                continue
            before = event
            for name, value in event.items():
                if type(value) is dict and type(held := whole.get(name)) is dict:
                    held |= value
                elif value or name not in whole:
                    whole[name] = value
        ordered = [finished(choices[index]) for index in sorted(choices)]
        for choice in ordered:
            choice["finish_reason"] = choice["finish_reason"] or _FINISH[reply.stop]
            _finish_calls(choice["message"], reply.message.tool_calls if len(ordered) == 1 else ())
        return whole | {"object": "chat.completion", "choices": ordered}

    def first_choice(self, whole: Json) -> Message:
        return _message(whole["choices"][0]["message"])

    def write(self, reply: Reply, body: Json) -> Json:
        said, usage = reply.message, reply.usage
        message: Json = {"role": "assistant", "content": said.text or (None if said.tool_calls else "")}
        if said.tool_calls:
            message = self._encode(said, model=reply.model)["messages"][0] | message
            for written, call in zip(message["tool_calls"], said.tool_calls, strict=True):
                written["function"] = {"name": call.name, "arguments": call.arguments}
        return {
            "id": new_id("chatcmpl-"),
            "object": "chat.completion",
            "created": int(time.time()),
            "model": reply.model,
            "choices": [{"index": 0, "message": message, "finish_reason": _FINISH[reply.stop]}],
            "usage": {
                "prompt_tokens": usage.input_tokens,
                "completion_tokens": usage.output_tokens,
                "total_tokens": usage.tokens,
                "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            },
        }

    def stream(self, events: Iterable[bytes], body: Json) -> bytes:
        """A program that did not ask for the usage may not expect its event, which has no choices."""
        events = list(events)
        if not (body.get("stream_options") or {}).get("include_usage"):
            last = parse_json(events[-1])
            events = events[:-1] if last.get("usage") and not last.get("choices") else events
        lines = b"\0".join([*events, b"[DONE]"]).translate(ONE_LINE)  # no JSON holds that byte
        return b"data: %b\n\n" % lines.replace(b"\0", b"\n\ndata: ")

    def _events(self, whole: Json) -> Iterator[Json]:
        head = updated(whole, object="chat.completion.chunk", usage=None)
        for choice in whole["choices"]:
            delta = choice["message"]
            if calls := delta.get("tool_calls"):
                delta = delta | {"tool_calls": [call | {"index": index} for index, call in enumerate(calls)]}
            yield head | {"choices": [{"index": choice["index"], "delta": delta, "finish_reason": None}]}
            yield head | {"choices": [updated(choice, message=None, delta={})]}
        if whole.get("usage"):
            yield head | {"choices": [], "usage": whole["usage"]}


def _opening(items: list[Json]) -> list[Json]:
    return list(takewhile(lambda item: item["role"] in ("system", "developer"), items))


def _inner(item: Json) -> Json:
    """A tool or a call has its fields under its type's name."""
    inner: Json = item.get(item.get("type") or "function") or item
    return inner


def _message(item: Json) -> Message:
    role, content = item["role"], item.get("content")
    text, attachments = text_of(content), attachments_of(content)
    if role == "assistant":
        return Message(role=role, text=text, tool_calls=tuple([_call(each) for each in item.get("tool_calls") or ()]))
    if role == "tool":
        return Message(role=role, text=text, call_id=item.get("tool_call_id"), attachments=attachments)
    return Message(role="user", text=text, attachments=attachments)


def _call(call: Json) -> ToolCall:
    inner = _inner(call)
    arguments = inner.get("arguments") or inner.get("input") or "{}"
    text = arguments if isinstance(arguments, str) else serialise(arguments).decode()
    return ToolCall(id=call.get("id") or "", name=inner["name"], arguments=text)


def _finish_calls(message: Json, calls: tuple[ToolCall, ...]) -> None:
    """Servers send a call's fragments in many ways, so `calls`, as the provider's code has read them, hold."""
    pieces = [updated(each, index=None) for each in message.get("tool_calls") or ()]
    if calls:
        others = [each for each in pieces if "function" not in each and each.get("type") not in (None, "function")]
        by_id = {each.get("id"): each for each in pieces}
        pieces = [
            by_id.get(call.id, {})
            | {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in calls
        ] + others
    if pieces:
        message["tool_calls"] = pieces
