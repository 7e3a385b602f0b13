"""Waiting for state that has no event of its own, by looking again and again."""

import asyncio
import inspect
import time
from collections.abc import Callable
from typing import Any

PATIENCE = 60.0
"""Seconds for anything that must happen. It is less than pytest-timeout's, whose failure names no cause."""


async def until(look: Callable[[], Any], within: float = PATIENCE) -> Any:
    """What `look` gives, once that is true. It may be async. `within` is on the loop's clock, real or virtual."""
    __tracebackhide__ = True
    now, seen = asyncio.get_running_loop().time, "no answer"
    began = now()
    try:
        async with asyncio.timeout(within) as deadline:
            while not (seen := await given if inspect.isawaitable(given := look()) else given):
                await asyncio.sleep(_pause(now() - began))
    except TimeoutError:
        if deadline.expired():
            raise _failure(look, within, seen) from None
        raise
    return seen


def until_blocking(look: Callable[[], Any], within: float = PATIENCE) -> Any:
    """As `until`, for a test that has no event loop."""
    __tracebackhide__ = True
    began = time.monotonic()
    while not (seen := look()):
        if (waited := time.monotonic() - began) > within:
            raise _failure(look, within, seen)
        time.sleep(_pause(waited))
    return seen


def _pause(waited: float) -> float:
    """Short at first, and then longer, so that a long wait leaves the CPU to what it waits for."""
    return min(max(waited / 10, 0.002), 0.05)


def _failure(look: Callable[[], Any], within: float, seen: object) -> AssertionError:
    is_lambda = getattr(look, "__name__", "") == "<lambda>"
    wanted = inspect.getsource(look).strip() if is_lambda else look.__name__ if inspect.isfunction(look) else look
    return AssertionError(f"waited {within:g} s for `{wanted}`, and last saw {seen!r}")
