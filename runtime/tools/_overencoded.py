"""Arguments whose JSON is encoded once too often, such as `{"ids": "[1, 2]"}`: a habit that models keep when told."""

from __future__ import annotations

import json
from collections.abc import Container
from typing import Any

import pydantic_core

from runtime.tools._schema import follow

Path = tuple[str | int, ...]

_TYPES = {str: "string", list: "array", dict: "object", type(None): "null"}
_STARTS = ("[", "{", '"', "null")


def decode_strings(arguments: str, schema: dict[str, Any], only: Container[tuple[Path, str]] | None = None) -> str:
    """Replace each string that the schema surely refuses with the list, object or null in it, if that may fit.

    What comes out of a string is not searched in turn. `only` narrows the strings to pairs of a parameter (a path of
    one step, or of none for the whole) and a string. If there is nothing to replace, `arguments` come back as they are.
    """

    def decode(value: Any, path: Path) -> Any:
        if isinstance(value, dict):
            return {name: decode(each, (*path, name)) for name, each in value.items()}
        if isinstance(value, list):
            return [decode(each, (*path, index)) for index, each in enumerate(value)]
        if not isinstance(value, str) or (only is not None and (path[:1], value) not in only):
            return value
        inner = _inside(value)
        certain = inner is not value and not _may_hold(schema, path, value) and _may_hold(schema, path, inner)
        return inner if certain else value

    try:
        given = pydantic_core.from_json(arguments)
        decoded = decode(given, ())
        return arguments if decoded == given else json.dumps(decoded, ensure_ascii=False)
    except Exception:  # no JSON, too deep, or a reference to what is no schema: then nothing is certain
        return arguments


def _inside(text: str) -> object:
    """The list, object or null under any layers of encoding; else the text itself."""
    value: object = text
    try:
        while isinstance(value, str) and value.lstrip().startswith(_STARTS):
            value = pydantic_core.from_json(value, allow_inf_nan=False)
    except ValueError:
        return text
    return text if isinstance(value, str) else value


def _may_hold(root: dict[str, Any], path: Path, value: object) -> bool:
    """False only if no arguments with `value` at `path` fit the schema. It goes by types, and by listed values."""
    known: dict[tuple[int, int], bool] = {}

    def may(schema: Any, depth: int) -> bool:
        if not isinstance(schema, dict):
            return schema is not False
        if (place := (id(schema), depth)) not in known:
            known[place] = True  # for a schema that refers to itself
            known[place] = may_here(schema, depth) and may_combined(schema, depth)
        return known[place]

    def may_here(schema: dict[str, Any], depth: int) -> bool:
        if depth == len(path):
            listed = [schema["const"]] if "const" in schema else schema.get("enum", [value])
            return _has_type(schema, _TYPES[type(value)]) and value in listed
        step = path[depth]
        container = "array" if isinstance(step, int) else "object"
        return _has_type(schema, container) and may(_member(schema, step), depth + 1)

    def may_combined(schema: dict[str, Any], depth: int) -> bool:
        every = [*schema.get("allOf", ()), follow(schema.get("$ref"), root)]
        choices = [schema[keyword] for keyword in ("anyOf", "oneOf") if keyword in schema]
        return all(may(each, depth) for each in every) and all(any(may(c, depth) for c in each) for each in choices)

    return may(root, 0)


def _has_type(schema: dict[str, Any], name: str) -> bool:
    allowed = schema.get("type", name)
    return name in allowed if isinstance(allowed, list) else bool(name == allowed)


def _member(schema: dict[str, Any], step: str | int) -> object:
    if isinstance(step, int):
        first = schema.get("prefixItems", ())
        return first[step] if step < len(first) else schema.get("items")
    others = None if "patternProperties" in schema else schema.get("additionalProperties")
    return schema.get("properties", {}).get(step, others)
