"""One tool's schema that an API refuses fails every request of its role, so schemas are put in a form that all take."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

_NAMED_SCHEMAS = ("properties", "$defs", "definitions", "patternProperties", "dependentSchemas")
_ONE_SCHEMA = (
    *("items", "contains", "unevaluatedItems", "additionalProperties", "propertyNames", "unevaluatedProperties"),
    *("not", "if", "then", "else", "contentSchema"),
)
_ALTERNATIVES = ("anyOf", "oneOf", "allOf")
_SCHEMA_LISTS = (*_ALTERNATIVES, "prefixItems")
_NOT_AT_THE_TOP = (*_ALTERNATIVES, "enum", "not")
_TYPES = ("string", "number", "integer", "boolean", "array", "object", "null")


def _are_names(value: Any) -> bool:
    return type(value) is list and all(type(each) is str for each in value) and len(set(value)) == len(value)


def _is_type(value: Any) -> bool:
    return value in _TYPES or (_are_names(value) and bool(value) and all(each in _TYPES for each in value))


# What JSON Schema 2020-12 demands of each keyword's value. Its validators take milliseconds a tool, and mend nothing.
_DEMANDS: dict[tuple[str, ...], Callable[[Any], bool]] = {
    ("type",): _is_type,
    ("required",): _are_names,
    ("dependentRequired",): lambda value: type(value) is dict and all(map(_are_names, value.values())),
    _NAMED_SCHEMAS: lambda value: type(value) is dict,
    _SCHEMA_LISTS: lambda value: type(value) is list and bool(value),
    ("enum", "examples"): lambda value: type(value) is list,
    ("title", "description", "format", "pattern", "$schema", "$comment"): lambda value: type(value) is str,
    ("$id",): lambda value: type(value) is str and "#" not in value[:-1],
    ("uniqueItems", "deprecated", "readOnly", "writeOnly"): lambda value: type(value) is bool,
    ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"): lambda value: type(value) in (int, float),
    ("multipleOf",): lambda value: type(value) in (int, float) and value > 0,
    tuple(end + what for end in ("min", "max") for what in ("Length", "Items", "Contains", "Properties")): (
        lambda value: type(value) in (int, float) and value >= 0 and value % 1 == 0
    ),
}
_DEMAND_OF = {keyword: demand for keywords, demand in _DEMANDS.items() for keyword in keywords}


def portable_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """It may allow more than the original, against which the arguments are still validated."""
    top: dict[str, Any] = {"type": "object", "properties": {}, **valid_schema(schema)}
    if rules := {keyword: top.pop(keyword) for keyword in _NOT_AT_THE_TOP if keyword in top}:
        for keyword in _ALTERNATIVES:
            for variant in rules.get(keyword) or ():
                if isinstance(variant, dict):
                    top["properties"] = variant.get("properties", {}) | top["properties"]
        top["description"] = f"{top.get('description', '')}\nThe arguments must also fit: {json.dumps(rules)}".strip()
        return valid_schema(top)  # a reference may have led into what was moved
    return top


def valid_schema(root: dict[str, Any]) -> dict[str, Any]:
    """Without the keywords whose values are wrong, such as `"type": "str"` or a `$ref` that leads nowhere."""

    def mend(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema if isinstance(schema, bool) else {}
        if isinstance(first := schema.get("items"), list):  # a tuple, as drafts before 2020-12 write it
            schema = {**schema, "prefixItems": first, "items": {}}
        mended: dict[str, Any] = {}
        for keyword, value in schema.items():
            if keyword in _DEMAND_OF and not _DEMAND_OF[keyword](value):
                continue
            if keyword in _NAMED_SCHEMAS:
                mended[keyword] = {name: mend(each) for name, each in value.items()}
            elif keyword in _SCHEMA_LISTS:
                mended[keyword] = [mend(each) for each in value]
            elif keyword in _ONE_SCHEMA:
                mended[keyword] = mend(value)
            elif follow(value, root) is not None if keyword == "$ref" else _is_json(value):
                mended[keyword] = value
        if (kind := mended.get("type")) == "array" or (isinstance(kind, list) and "array" in kind):
            mended.setdefault("items", {})  # OpenAI insists, even for a tuple
        return mended

    valid: dict[str, Any] = mend(root)
    return valid


def follow(reference: object, root: dict[str, Any]) -> dict[str, Any] | bool | None:
    """The schema that a `$ref` points to within `root`, if any. Nothing is ever fetched."""
    if not (isinstance(reference, str) and f"{reference}/".startswith("#/")):
        return None
    found: Any = root
    for step in unquote(reference).split("/")[1:]:
        try:
            found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            return None
    return found if isinstance(found, dict | bool) else None


def _is_json(value: object) -> bool:
    """A default of infinity is not."""
    try:
        json.dumps(value, allow_nan=False)
    except ValueError:
        return False
    return True
