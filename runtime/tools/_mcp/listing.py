"""A server's list of tools, read one entry at a time, so that a bad entry costs no other."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from runtime.tools._schema import valid_schema


@dataclass(frozen=True)
class Listed:
    """One tool as its server lists it. `fault` says why it cannot be offered to a model."""

    name: str
    description: str = ""
    parameters: dict[str, Any] = field(default_factory=lambda: {"type": "object"})
    fault: str | None = None


def read_entry(entry: object) -> Listed:
    """Takes only what a call needs: a fault in an output schema, a hint or an icon does not matter."""
    if not (isinstance(entry, dict) and isinstance(name := entry.get("name"), str)):
        return Listed("", fault="it has no name")
    if isinstance(execution := entry.get("execution"), dict) and execution.get("taskSupport") == "required":
        return Listed(name, fault="it runs only as an MCP task (taskSupport: required)")
    schema = entry.get("inputSchema") or {}
    if not isinstance(schema, dict):
        return Listed(name, fault="its inputSchema is not a JSON object")
    parameters = valid_schema(schema)
    if "object" not in parameters.get("type", "object"):
        return Listed(name, fault=f"its inputSchema has the type {parameters['type']}, and arguments are an object")
    words = [each for each in (entry.get("description"), entry.get("title")) if each and isinstance(each, str)]
    return Listed(name, words[0] if words else "", {**parameters, "type": "object"})
