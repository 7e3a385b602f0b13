"""Checks of an operation's arguments: its amounts, and the key of an actor. They work from any thread."""

from __future__ import annotations

from typing import Any

from registry import Key, Registry, Snapshot
from runtime.control.operations import Operation
from runtime.errors import UsageError

_MAX_LIMIT = 10_000


def check_amounts(operation: Operation[Any]) -> None:
    for name, value in vars(operation).items():
        if name != "value" and isinstance(value, int | float) and not value >= 0:
            raise UsageError("bad_request", f"{name} must be 0 or more, not {value}")
    if getattr(operation, "limit", 0) > _MAX_LIMIT:
        raise UsageError("bad_request", f"limit must be at most {_MAX_LIMIT}; narrow the list with a filter")


def unknown_actor(key: str) -> UsageError:
    return UsageError("unknown_actor", f"no actor has the key {key}; it may have finished. `dump` lists them")


def parse_key(text: str) -> Key:
    try:
        return Key.parse(text)
    except ValueError as error:
        raise UsageError("bad_request", str(error)) from None


def find_actor(registry: Registry, text: str) -> Snapshot:
    key = parse_key(text)
    found = registry.snapshot(key) or next((zombie for zombie in registry.zombies() if zombie.key == key), None)
    if found is None:
        raise unknown_actor(text)
    return found
