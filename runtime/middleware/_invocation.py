"""One call's way through the user's middleware. Whatever a middleware passes on, returns or swallows is checked."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from runtime.calls import Caller
from runtime.errors import UsageError
from runtime.middleware._api import MiddlewareContext

C = TypeVar("C")
R = TypeVar("R")

MAX_ATTEMPTS = 20


class Hook(NamedTuple):
    """A middleware's `model` or `tool`."""

    name: str
    function: Callable[..., Awaitable[object]]
    streams: bool


class Invocation(Generic[C, R]):
    """One call on its way through the middleware. An attempt is a call of the innermost `next`.

    Attributes:
        stop: An error of the runtime's own, such as a drain. It is raised whatever a middleware makes of it.
    """

    def __init__(self, hooks: Sequence[Hook], context: MiddlewareContext) -> None:
        self.caller: Caller = context.caller
        self.hooks = hooks
        self.attempts = 0
        self.stop: Exception | None = None
        self.owner = asyncio.current_task()
        self._context = context
        self._is_over = False
        self._tasks: set[asyncio.Task[Any]] = set()

    # What a subclass supplies. The first two raise TypeError or ValueError.

    def passed_on(self, value: object, given: C) -> C:
        raise NotImplementedError

    def returned(self, value: object) -> R:
        raise NotImplementedError

    async def attempt(self, call: C) -> R:
        raise NotImplementedError

    async def run(self, call: C) -> R:
        try:
            with self.caller.waiting("working", f"middleware {', '.join(hook.name for hook in self.hooks)}"):
                result = await self._enter(0, call)
        except Exception:
            if self.stop is None:
                raise
        finally:
            self._is_over = True
            for task in self._tasks:  # nothing may begin once the result is recorded
                task.cancel()
            if self._tasks:
                await asyncio.wait(self._tasks)
        self.caller.check_alive()
        if self.stop:
            raise self.stop
        return result

    async def _enter(self, position: int, call: C) -> R:
        hook = self.hooks[position]
        result = await hook.function(self._context, call, partial(self._next, position, call))
        return _checked(hook, "returned", self.returned, result)

    async def _next(self, position: int, given: C, value: object) -> R:
        hook = self.hooks[position]
        self.caller.check_alive()
        if self.stop:
            raise self.stop
        if self._is_over:
            raise misuse(hook, "called next after it had returned; await it first")
        call = _checked(hook, "passed on", partial(self.passed_on, given=given), value)
        if position + 1 < len(self.hooks):
            return await self._enter(position + 1, call)
        if self.attempts >= MAX_ATTEMPTS:
            raise misuse(hook, f"called next more than {MAX_ATTEMPTS} times for one call; give its loop an end")
        self.attempts += 1
        if (task := asyncio.current_task()) is None or task is self.owner:
            return await self.attempt(call)
        self._tasks.add(task)
        try:
            return await self.attempt(call)
        finally:
            self._tasks.discard(task)
            self.caller.end_work()  # else a drain would wait for this task for ever


def misuse(hook: Hook, what: str) -> UsageError:
    return UsageError("bad_middleware", f"{hook.name} {what}")


def _checked(hook: Hook, did: str, check: Callable[[object], R], value: object) -> R:
    try:
        return check(value)
    except (TypeError, ValueError) as problem:
        raise misuse(hook, f"{did} {problem}") from None
