"""Where each protocol keeps a conversation. Items stay the JSON that they are: nothing here translates them."""

from __future__ import annotations

import json
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from runtime.agents import digest_of

Json = dict[str, Any]
Side = Literal["system", "user", "assistant"]

_THINKING = ("thinking", "redacted_thinking", "reasoning")


class ItemCall(NamedTuple):
    """A tool call in a request or a reply."""

    id: str
    name: str
    arguments: str
    type: str

    @property
    def texts(self) -> list[str]:
        """Its arguments that are words."""
        arguments = json.loads(self.arguments)
        values = arguments.values() if isinstance(arguments, dict) else [arguments]
        return [each for each in values if isinstance(each, str) and each]


class ItemResult(NamedTuple):
    """A tool call's result in a request. `raw` is the item or block that holds it."""

    id: str
    text: str
    raw: Json


class ItemContent(NamedTuple):
    """What an item says, however a library spells it. Results are on the user's side, and no part of `text`."""

    side: Side
    text: str = ""
    calls: tuple[ItemCall, ...] = ()
    results: tuple[ItemResult, ...] = ()


class Format:
    """Where one protocol keeps a conversation's parts.

    `key` is the body's field for the items, and `prompt` any field for the system prompt.
    """

    key = "messages"
    prompt = ""

    def read(self, item: Json) -> ItemContent:
        raise NotImplementedError

    def items_of(self, reply: Json, request: Json) -> list[Json]:
        """A reply as the items of a later request."""
        raise NotImplementedError

    def without(self, reply: Json, calls: Container[str]) -> Json:
        raise NotImplementedError

    def error(self, call: ItemCall, text: str) -> Json:
        """The `raw` of a result."""
        raise NotImplementedError

    def answer(self, results: Sequence[Json], rest: Sequence[Json]) -> list[Json]:
        """The items that follow a reply: these results, and then the rest."""
        return [*results, *rest]


class _ChatFormat(Format):
    def read(self, item: Json) -> ItemContent:
        text = text_of(item.get("content"))
        if item.get("role") == "tool":
            return ItemContent("user", results=(ItemResult(str(item.get("tool_call_id")), text, item),))
        calls = (_call(x.get("id"), x.get("function") or x.get("custom")) for x in objects(item.get("tool_calls")))
        return ItemContent(_side(item), text, tuple(calls))

    def items_of(self, reply: Json, request: Json) -> list[Json]:
        message = reply["choices"][0]["message"]
        return [{name: value for name, value in message.items() if value and name != "annotations"}]

    def without(self, reply: Json, calls: Container[str]) -> Json:
        choice = reply["choices"][0]
        kept = [each for each in choice["message"]["tool_calls"] if each["id"] not in calls]
        return {**reply, "choices": [{**choice, "message": {**choice["message"], "tool_calls": kept}}]}

    def error(self, call: ItemCall, text: str) -> Json:
        return {"role": "tool", "tool_call_id": call.id, "content": text}


class _ResponsesFormat(Format):
    key, prompt = "input", "instructions"

    def read(self, item: Json) -> ItemContent:
        kind, id = str(item.get("type") or "message"), item.get("call_id")
        if kind == "message":
            return ItemContent(_side(item), text_of(item.get("content")))
        if kind.endswith("_output"):
            return ItemContent("user", results=(ItemResult(str(id), text_of(item.get("output")), item),))
        if kind.endswith("_response"):
            return ItemContent("user", text_of([item]))
        return ItemContent("assistant", calls=(_call(id, {"name": kind, **item}),) if id else ())

    def items_of(self, reply: Json, request: Json) -> list[Json]:
        items = [_present(each) for each in reply["output"]]
        if request.get("store") is False and not all(x.get("encrypted_content") for x in items if _is_thinking(x)):
            # The server has not kept that reasoning, and it refuses an item whose id is tied to it.
            return [{name: x[name] for name in x if name != "id"} for x in items if not _is_thinking(x)]
        return items

    def without(self, reply: Json, calls: Container[str]) -> Json:
        return {**reply, "output": [each for each in reply["output"] if each.get("call_id") not in calls]}

    def error(self, call: ItemCall, text: str) -> Json:
        return {"type": f"{call.type}_output", "call_id": call.id, "output": text}


class _MessagesFormat(Format):
    prompt = "system"

    def read(self, item: Json) -> ItemContent:
        blocks = objects(content := item.get("content"))
        calls = (_call(x.get("id"), x) for x in blocks if x.get("type") == "tool_use")
        answers = (x for x in blocks if x.get("type") == "tool_result")
        results = (ItemResult(str(x.get("tool_use_id")), text_of(x.get("content")), x) for x in answers)
        said = [x for x in blocks if x.get("type") not in ("tool_use", "tool_result")] if blocks else content
        return ItemContent(_side(item), text_of(said), tuple(calls), tuple(results))

    def items_of(self, reply: Json, request: Json) -> list[Json]:
        blocks = [_present(x) for x in reply["content"] if x.get("type") != "text" or x["text"].strip()]
        return [{"role": "assistant", "content": blocks}]

    def without(self, reply: Json, calls: Container[str]) -> Json:
        return {**reply, "content": [each for each in reply["content"] if each.get("id") not in calls]}

    def error(self, call: ItemCall, text: str) -> Json:
        return {"type": "tool_result", "tool_use_id": call.id, "content": text, "is_error": True}

    def answer(self, results: Sequence[Json], rest: Sequence[Json]) -> list[Json]:
        """All the results of one reply must be in one message."""
        if rest and isinstance(blocks := rest[0].get("content"), list):
            return [{**rest[0], "content": [*results, *blocks]}, *rest[1:]]
        return [{"role": "user", "content": list(results)}, *rest]


FORMATS: Mapping[str, Format] = {"chat": _ChatFormat(), "responses": _ResponsesFormat(), "messages": _MessagesFormat()}


def objects(value: object) -> list[Json]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def text_of(content: object) -> str:
    """The words of a message or a result. Any other part but reasoning stands as its type and hash."""
    if not isinstance(content, list):
        return content if isinstance(content, str) else "" if content is None else canonical(content)
    parts = (unmarked(each) for each in objects(content) if not _is_thinking(each))
    return "\n".join(str(x["text"]) if "text" in x else f"[{x.get('type')} {_hash(x)}]" for x in parts)


def canonical(value: object) -> str:
    return json.dumps(value, sort_keys=True, ensure_ascii=False)


def unmarked(item: Json) -> Json:
    """Without `cache_control`, which programs move from request to request, and of which a request may have few."""
    plain = {name: value for name, value in item.items() if name != "cache_control"}
    if isinstance(blocks := plain.get("content"), list):
        plain["content"] = [unmarked(each) if isinstance(each, dict) else each for each in blocks]
    return plain


def _hash(part: Json) -> str:
    return digest_of(json.dumps(_present(part), sort_keys=True).encode())


def _call(id: object, call: Any) -> ItemCall:
    call = call if isinstance(call, dict) else {}
    arguments = call.get("arguments", call.get("input", call.get("action")))
    with suppress(ValueError, TypeError):
        arguments = json.loads(arguments or "{}")
    return ItemCall(str(id), str(call.get("name")), canonical(arguments), str(call.get("type")))


def _side(item: Json) -> Side:
    role = item.get("role")
    return "system" if role in ("system", "developer") else "assistant" if role == "assistant" else "user"


def _is_thinking(item: Json) -> bool:
    return item.get("type") in _THINKING


def _present(item: Json) -> Json:
    return {name: value for name, value in item.items() if value is not None}
