"""Tasks that take their first step at once, rather than a turn of the loop later: 3.12's `eager_start`."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable, Coroutine
from contextvars import Context, copy_context
from typing import Any

if sys.version_info >= (3, 12):

    def start_eagerly(
        loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, None], name: str
    ) -> asyncio.Task[None]:
        return asyncio.Task(work, loop=loop, name=name, context=copy_context(), eager_start=True)

else:

    class _StandIn:
        """A new task hands its first step to its loop. This poses as the loop for that moment, and keeps the step."""

        __slots__ = ("context", "step")

        def get_debug(self) -> bool:
            return False

        def call_soon(self, step: Callable[[], None], *, context: Context) -> None:
            self.step, self.context = step, context

    def start_eagerly(
        loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, None], name: str
    ) -> asyncio.Task[None]:
        stand_in = _StandIn()
        task = asyncio.Task(work, loop=stand_in, name=name)  # type: ignore[arg-type]
        super(asyncio.Task, task).__init__(loop=loop)
        starter = asyncio.current_task(loop)
        assert starter is not None
        asyncio._leave_task(loop, starter)
        try:
            stand_in.context.run(stand_in.step)
        finally:
            asyncio._enter_task(loop, starter)
        return task
