"""The sum of Chat Completions' deltas, whatever fields they have."""

from __future__ import annotations

from typing import Any

from runtime.foreign._protocols._protocol import Json

_LABELS = frozenset({"role", "id", "type", "name", "format", "channel"})  # some servers repeat them in each delta


class _Text(list[str]):
    """The pieces of a text. To join them as they come would take quadratic time."""


def add(whole: Json, delta: Json) -> None:
    """Texts and lists grow, and so does an element of a list that has an index."""
    for name, value in delta.items():
        held, kind = whole.get(name), type(value)
        if kind is str and type(held) is _Text:
            held.append(value)
        elif kind is str and type(held) is str and name not in _LABELS:
            whole[name] = _Text((held, value))
        elif kind is str and type(held) is list:  # content that is first parts, and then text
            _extend(held, _as_parts(value))
        elif kind is dict and type(held) is dict:
            add(held, value)
        elif kind is list and (value or held is None):
            whole[name] = _extend(held if type(held) is list else _as_parts(finished(held)), value)
        elif value or held is None:
            whole[name] = value


def finished(value: Any) -> Any:
    """What `add` has built, as JSON."""
    if type(value) is dict:
        return {name: finished(each) for name, each in value.items()}
    if type(value) is list:
        return [finished(each) for each in value]
    return "".join(value) if type(value) is _Text else value


def _as_parts(text: object) -> list[Any]:
    return [{"type": "text", "text": text}] if text else []


def _extend(whole: list[Any], elements: list[Any]) -> list[Any]:
    for element in elements:
        if same := type(element) is dict and _begun(whole, element):
            add(same, element)
        else:
            whole.append(element)
    return whole


def _begun(whole: list[Any], element: Json) -> Json | None:
    """The element that this one carries on: by its index, or as the next piece of a part such as "text"."""
    kind = element.get("type")
    if "index" in element:
        at_index = (each for each in reversed(whole) if type(each) is dict and each.get("index") == element["index"])
        return next((each for each in at_index if not kind or each.get("type") in (kind, None, "")), None)
    last = whole[-1] if whole and type(whole[-1]) is dict else {}
    return last if kind in ("text", "thinking") and last.get("type") == kind else None
