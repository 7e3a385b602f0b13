"""What the author of a middleware sees."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from functools import cached_property
from itertools import count
from typing import Any, Literal, Self

from pydantic import Field

from runtime._values import json_of
from runtime.calls import Access, Caller, LiveContext
from runtime.errors import UsageError
from runtime.model import Reply, Request, ToolCall
from runtime.tools import InvalidArguments, Tool, ToolResult

Purpose = Literal["answer", "summary", "probe", "tool"]


class MiddlewareContext(LiveContext):
    """A ToolContext that says what the call is for.

    Attributes:
        purpose: "answer" is an agent's own step, "summary" shortens text, "probe" finds out what a server refuses.
    """

    def __init__(self, caller: Caller, call_id: str, purpose: Purpose) -> None:
        super().__init__(caller.run.session, caller.run.id_for_effects, caller.process.key, call_id, caller)
        self.purpose = purpose
        self._sent = count(-1, -1)  # the tool's own messages count up

    @cached_property
    def _access(self) -> Access:
        if self.purpose != "tool":
            why = "a call through the endpoint would pass this middleware again, without end; call `next` instead"
            raise UsageError("bad_middleware", why)
        return self.caller.open_access(f"{self.call_id}/middleware")


class PendingCall(ToolCall):
    """A tool call on its way to the tool.

    Attributes:
        approval: It is to wait for an operator. At first this is the tool's own option.
        tool: With its options. Only one that is `idempotent` runs again when `next` is called again.
    """

    approval: bool
    tool: Tool = Field(exclude=True, repr=False)

    @property
    def values(self) -> dict[str, Any]:
        """The arguments as the tool would get them, defaults included. Empty if it would refuse them."""
        try:
            return self.tool.signature.named_values(self.arguments)
        except InvalidArguments:
            return {}

    def replace(self, *, arguments: Mapping[str, object] | str | None = None, approval: bool | None = None) -> Self:
        """A copy with other `arguments`, a mapping or JSON text, or that needs or does not need `approval`."""
        changes = {"arguments": json_of(dict(arguments)) if isinstance(arguments, Mapping) else arguments}
        return self.model_copy(
            update={name: value for name, value in {**changes, "approval": approval}.items() if value is not None}
        )


class Middleware:
    """Code round every model call or tool call. Override `model`, `tool` or both; any object that has one will do.

    To refuse a call, raise BeamtreeError: the agent fails with its kind. Any other exception is a crash of the agent.
    A call that a crash interrupts passes through again from the top.

    Attributes:
        streams: Readers may see a reply's text before `model` has. Otherwise it is held back until `model` returns.
    """

    streams: bool = False

    async def model(
        self, ctx: MiddlewareContext, request: Request, next: Callable[[Request], Awaitable[Reply]]
    ) -> Reply | str:
        """Each `next` is a model call, which is paid for whatever this returns."""
        return await next(request)

    async def tool(
        self, ctx: MiddlewareContext, call: PendingCall, next: Callable[[PendingCall], Awaitable[ToolResult]]
    ) -> ToolResult | str:
        """`next` waits for any approval, and runs the tool. The model reads what this returns."""
        return await next(call)
