"""The refusal of what durable code may do only in a step."""

from __future__ import annotations

import asyncio

from runtime.errors import UsageError


class CodeLoop(asyncio.AbstractEventLoop):
    """The base of the loop that durable code runs on."""


def running_durable_code() -> bool:
    return isinstance(asyncio._get_running_loop(), CodeLoop)


def outside_a_step(what: str) -> UsageError:
    why = f"durable code may not {what}, since a replay would do it again; put that in a function, for ctx.step"
    return UsageError("outside_step", why)
