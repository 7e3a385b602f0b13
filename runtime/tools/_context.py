"""What a tool may know about the call it serves."""

from __future__ import annotations

from dataclasses import dataclass

from registry import Key
from runtime.errors import UsageError


@dataclass(frozen=True)
class ToolContext:
    """Given to a parameter annotated with this class, which the model never sees.

    `run` and `call_id` stay the same when a call is repeated after a crash, so they make an idempotency key.
    """

    session: str
    run: str
    key: Key
    call_id: str

    async def send(self, to: Key | str, message: object, topic: str | None = None) -> None:
        """As `Runtime.send`, waiting for room. A call that is repeated after a crash does not send it again."""
        raise UsageError("isolated", "a tool in another process cannot send a message; return it to one that can")


class DurableContext(ToolContext):
    """The base of `Context`. A function that takes one is durable code."""
