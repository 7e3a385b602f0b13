"""Output schemas in the subset of JSON Schema that OpenAI's strict mode takes."""

from __future__ import annotations

from typing import Any

_OUTSIDE = {"allOf", "oneOf", "not", "if", "prefixItems", "patternProperties", "uniqueItems", "dependentRequired"}


def closed_schema(schema: dict[str, Any]) -> dict[str, Any] | None:
    """The schema with every property required and no others allowed, so that what fits it fits the original.

    None if that would leave out answers that matter, as for a `dict` or an `Any` field.
    """
    try:
        return _closed(schema) if schema.get("type") == "object" else None
    except (ValueError, AttributeError, TypeError):
        return None


def _closed(node: dict[str, Any]) -> dict[str, Any]:
    if node.keys() & _OUTSIDE or not node.keys() & {"type", "$ref", "anyOf", "enum", "const"}:
        raise ValueError
    if "$ref" in node:  # it may have no siblings
        return {"$ref": node["$ref"]}
    closed = {name: value for name, value in node.items() if name != "default"}
    for name in node.keys() & {"properties", "$defs", "definitions"}:
        closed[name] = {key: _closed(each) for key, each in node[name].items()}
    if "anyOf" in node:
        closed["anyOf"] = [_closed(each) for each in node["anyOf"]]
    types = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
    if "array" in types:
        closed["items"] = _closed(node.get("items", {}))
    if "object" in types:
        if node.get("additionalProperties", "properties" not in node) is not False:
            raise ValueError
        closed |= {"required": list(node.get("properties", ())), "additionalProperties": False}
    return closed
