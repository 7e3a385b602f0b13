"""Tool arguments, made up from the tool's schema."""

from __future__ import annotations

import math
from typing import Any


def example(schema: Any, root: dict[str, Any], word: str, depth: int = 0) -> Any:
    """Build a small value that fits a JSON schema."""
    if not isinstance(schema, dict) or depth > 12:
        return None

    def sub(child: Any) -> Any:
        return example(child, root, word, depth + 1)

    if "$ref" in schema:
        target = root
        for part in schema["$ref"].split("/")[1:]:
            target = target[part]
        return sub(target)
    if "const" in schema or "enum" in schema:
        return schema["const"] if "const" in schema else schema["enum"][0]
    if choices := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        return None if depth > 3 and {"type": "null"} in choices else sub(choices[0])
    kind = schema.get("type", "object" if "properties" in schema or depth == 0 else "string")
    kind = kind[0] if isinstance(kind, list) else kind
    if kind == "object":
        return {k: sub(schema.get("properties", {}).get(k, {})) for k in schema.get("required", [])}
    if kind == "array":
        if "prefixItems" in schema:
            return [sub(item) for item in schema["prefixItems"]]
        size = schema.get("minItems") or min(int(depth <= 3), schema.get("maxItems", 1))
        return [sub(schema.get("items", {})) for _ in range(min(size, 1000))]
    if kind in ("integer", "number"):
        step = 1 if kind == "integer" else 1e-6
        low = max(schema.get("minimum", -math.inf), schema.get("exclusiveMinimum", -math.inf) + step)
        high = min(schema.get("maximum", math.inf), schema.get("exclusiveMaximum", math.inf) - step)
        return (int if kind == "integer" else float)(min(max(1, low), high))
    if kind == "string":
        return word.ljust(min(schema.get("minLength", 0), 100_000), "x")[: schema.get("maxLength")]
    return True if kind == "boolean" else None
