"""One tool's schema that an API refuses fails every request of its role, so schemas are put in a form that all take."""

from __future__ import annotations

import json
from typing import Any

_NAMED_SCHEMAS = ("properties", "$defs", "definitions", "patternProperties")
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_ALTERNATIVES = ("anyOf", "oneOf", "allOf")
_NOT_AT_THE_TOP = (*_ALTERNATIVES, "enum", "not")


def portable_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """It may allow more than the original, against which the arguments are still validated."""
    top: dict[str, Any] = {"type": "object", "properties": {}, **schema}
    if rules := {keyword: top.pop(keyword) for keyword in _NOT_AT_THE_TOP if keyword in top}:
        for keyword in _ALTERNATIVES:
            for variant in rules.get(keyword) or ():
                if isinstance(variant, dict):
                    top["properties"] = variant.get("properties", {}) | top["properties"]
        top["description"] = f"{top.get('description', '')}\nThe arguments must also fit: {json.dumps(rules)}".strip()
    mended: dict[str, Any] = _mended(top)
    return mended


def _mended(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_mended(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    mended = {}
    for keyword, value in schema.items():
        if keyword in _NAMED_SCHEMAS and isinstance(value, dict):
            mended[keyword] = {name: _mended(each) for name, each in value.items()}
        elif keyword in _SCHEMAS:
            mended[keyword] = _mended(value)
        elif _is_json(value):  # a default of infinity is not
            mended[keyword] = value
    if (kind := schema.get("type")) == "array" or (isinstance(kind, list) and "array" in kind):
        mended.setdefault("items", {})  # OpenAI insists, even for a tuple
    return mended


def _is_json(value: object) -> bool:
    try:
        json.dumps(value, allow_nan=False)
    except ValueError:
        return False
    return True
