"""What a link may know of whoever makes a call, and how links are joined."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar

from registry import Key
from runtime._attachment import Attachment
from runtime._values import Failure
from runtime.calls._budget import Budgets, Reservable, Spend
from runtime.calls._limits import Limits
from runtime.durable import Entry, Environment, ProcessContext
from runtime.errors import BeamtreeError, UsageError
from runtime.events import Event, EventBus, EventType
from runtime.journal import Write
from runtime.model import Reply, Request, ToolCall
from runtime.providers import Providers
from runtime.tools import Endpoint, Tool, Toolbox, ToolResult

if TYPE_CHECKING:
    from runtime.durable import Operation

C = TypeVar("C")
R = TypeVar("R")


@dataclass(frozen=True, slots=True, kw_only=True)
class Services(Environment):
    """What a runtime gives all its calls, beyond what any durable process has."""

    providers: Providers
    toolbox: Toolbox
    bus: EventBus
    day: Reservable
    deps: object = None
    on_step: Callable[[Caller, Operation], None] | None = None
    """Is given each call that durable code makes. A test's may change how it is performed."""


class Links(Protocol):
    """The user's middleware, as a link of each chain."""

    def model(self, caller: Caller, call: Any, next: Any) -> Awaitable[Reply]: ...
    def tool(self, caller: Caller, use: Any, next: Any) -> Awaitable[ToolResult]: ...


class Access(Protocol):
    """What lets one run of the user's code make model calls of its own, through the chain."""

    endpoint: Endpoint

    def client(self, sdk: Literal["openai", "anthropic"]) -> Any: ...

    def close(self) -> None:
        """End its calls. Raises the error for which the code was cancelled, if it was."""


class Caller(ProcessContext[Any]):
    """The context of a process that calls models and tools."""

    services: Services
    limits: Limits
    budgets: Budgets
    validators: dict[str, Callable[[str], object]] | None = None
    """By call that waits for approval, the check of other arguments for it."""
    middleware: Links | None = None
    failure: Exception | None = None
    """What a tool call's middleware raised. The process ends with it, once its other calls that have begun do."""

    @property
    def replies(self) -> int:
        """How many it has had."""
        raise NotImplementedError

    async def record_request(self, request: Request, reply: Reply, call: Any = None) -> None:
        """Commit a request that has left the middleware, with its usage. Of the reply's words, nothing is kept."""
        raise NotImplementedError

    async def record_failure(self, call: Any, error: BeamtreeError) -> None:
        """Commit a model call's request that no provider answered."""
        raise NotImplementedError

    def begin_call(self, call: Any) -> None:
        """Until `end_call`, its process records the request if it crashes or ends."""
        raise NotImplementedError

    def end_call(self, call: Any) -> None:
        raise NotImplementedError

    def abandon_call(self, call: Any, error: BaseException) -> None:
        """Record, without waiting, a request whose task was cancelled or has crashed."""
        raise NotImplementedError

    def event(self, type: EventType, **data: object) -> Event:
        raise NotImplementedError

    @property
    def account(self) -> str | None:
        raise NotImplementedError

    def kept_back(self) -> Spend:
        """What its calls must leave in the budgets for others."""
        raise NotImplementedError

    def suppressed(self) -> Failure | None:
        raise NotImplementedError

    def obey_tokens(self, text: str, *, whole: bool) -> tuple[str, list[Write | Entry]]:
        """The text without its suppression tokens, and what stores their effect, which needs a `whole` reply."""
        raise NotImplementedError

    async def run_durable_tool(self, tool: Tool, call: ToolCall) -> ToolResult:
        raise NotImplementedError

    async def post(self, to: Key | str, message: object, topic: str | None, id: str) -> None:
        """Deliver a message, unless one with that id has been."""
        raise NotImplementedError

    def open_access(self, scope: str, body: asyncio.Task[Any] | None = None) -> Access:
        """For a body, which runs in that task, or else for the call or step `scope`. Any thread may call this."""
        raise NotImplementedError

    def data(self) -> dict[str, Any]:
        """A copy of its run's."""
        raise NotImplementedError

    def attachments(self) -> tuple[Attachment, ...]:
        """References to those that it was given."""
        raise NotImplementedError

    def deps(self) -> object:
        if self.services.deps is None:
            self.run.wanted_deps = True
            raise UsageError("no_deps", 'the runtime has no deps; pass Runtime(deps=), or set [runtime] deps = "m:f"')
        return self.services.deps

    async def may_begin(self) -> bool:
        """The journal fences an intent, but a cancel or a pause may come after it."""
        await self.wait_confirmed()
        return self.alive

    async def publish(self, type: EventType, **data: object) -> None:
        await self.services.bus.publish(self.event(type, **data))

    def publish_nowait(self, type: EventType, **data: object) -> None:
        self.services.bus.publish_nowait(self.event(type, **data), lossless=True)


def chain(
    *links: Callable[..., Awaitable[R]], last: Callable[[Any, C], Awaitable[R]]
) -> Callable[[Any, C], Awaitable[R]]:
    """The links, outermost first, around `last`."""
    for link in reversed(links):
        last = partial(link, next=last)
    return last
