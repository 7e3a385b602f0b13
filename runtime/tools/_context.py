"""What a tool may know about the call it serves."""

from __future__ import annotations

from dataclasses import dataclass

from registry import Key


@dataclass(frozen=True)
class ToolContext:
    """Given to a parameter annotated with this class, which the model never sees.

    `run` and `call_id` stay the same when a call is repeated after a crash, so they make an idempotency key.
    """

    session: str
    run: str
    key: Key
    call_id: str
