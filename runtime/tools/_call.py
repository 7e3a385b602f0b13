"""One call of a tool: its deadline, and whether it has begun."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import copy_context
from functools import partial
from time import monotonic
from typing import Any, Protocol

from actors import Refusal
from runtime.tools._context import ToolContext
from runtime.tools._result import ToolResult

BeforeStart = Callable[[], Awaitable[None]]
MayBegin = Callable[[], Awaitable[bool]]

_GIVEN_UP = "its caller has given up"


class Runnable(Protocol):
    """A tool, or the function of a step."""

    @property
    def name(self) -> str: ...
    @property
    def function(self) -> Callable[..., object]: ...
    @property
    def is_async(self) -> bool: ...
    @property
    def timeout(self) -> float | None: ...
    @property
    def isolate(self) -> str | None: ...


class NotRun(Refusal):
    """Raised by what runs a tool, with the reason, when the call certainly had no effect."""


class Interrupted(Refusal):
    """Raised by what runs a tool, with the reason, when the call began and nobody saw it end."""


class Withdrawn(Exception):
    """Carries what `before_start` raised past the handlers of the tool's own failures."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Call:
    """One call of a tool, on its way to a result.

    The tool's timeout bounds the wait for a worker, and then afresh the work: a queue never cuts the work short.
    """

    queues_without_limit = False

    def __init__(
        self,
        tool: Runnable,
        invoke: partial[Any],
        context: ToolContext,
        before_start: BeforeStart | None,
        may_begin: MayBegin | None,
    ) -> None:
        self.tool = tool
        self.context = context
        self.invoke = invoke
        self.variables = copy_context()
        self.deadline = asyncio.timeout(None)
        self.began: float | None = None
        self.over = False
        self.thread: int | None = None
        self._waiting = ""
        self._before_start = before_start
        self._may_begin = may_begin
        self._caller = asyncio.current_task()
        self._earlier_cancels = self._cancels()

    def wait_for(self, what: str, seconds: float | None) -> None:
        self._allow(seconds)
        self.began = None
        self._waiting = f"it waited {seconds or 0:g} s for {what}"

    async def announce(self) -> None:
        """Runs `before_start`, once, with no deadline. Await it in the caller's task when the call has its place."""
        before_start, self._before_start = self._before_start, None
        if before_start is not None:
            self._allow(None)
            try:
                await before_start()
            except Exception as error:
                raise Withdrawn(error) from None

    async def begin(self) -> None:
        """Await this just before the first step that can have an effect, and nothing between the two.

        Raises NotRun if it is too late.
        """
        if self._may_begin and not await self._may_begin():
            raise NotRun(_GIVEN_UP)
        self._allow(self.tool.timeout)
        self.began = monotonic()

    def timed_out(self) -> ToolResult:
        return self.interrupted(self._waiting if self.began is None else f"it timed out after {self.tool.timeout:g} s")

    def interrupted(self, why: str) -> ToolResult:
        report = ToolResult.not_run if self.began is None else ToolResult.outcome_unknown
        return report(self.tool.name, why)

    def describe(self) -> dict[str, object]:
        """For the snapshot of the worker that has it."""
        age = 0.0 if (began := self.began) is None else monotonic() - began
        facts: dict[str, object] = {"tool": self.tool.name, "age": round(age, 1), "caller": str(self.context.key)}
        if thread := self.thread:
            facts["thread"] = thread
        if self.over:
            return facts | {
                "status": "zombie",
                "waiting_on": f"tool {self.tool.name}, abandoned but running for {age:.0f} s",
                "abandoned": True,
                "run": self.context.run,
            }
        return facts | {"waiting_on": f"tool {self.tool.name}"}

    def _cancels(self) -> int:
        return self._caller.cancelling() if self._caller else 0

    def _allow(self, seconds: float | None) -> None:
        # A cancel counts from when it is asked for: the caller may hear of it only after a worker has had its turn.
        if self.over or self.deadline.expired() or self._cancels() > self._earlier_cancels:
            raise NotRun(_GIVEN_UP)
        self.deadline.reschedule(None if seconds is None else asyncio.get_running_loop().time() + seconds)
