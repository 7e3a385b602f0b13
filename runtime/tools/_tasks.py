"""Async tools run on the event loop, each in a task of its own."""

from __future__ import annotations

import asyncio
import inspect

from actors.lowlevel import current, real_work
from runtime.tools._call import Call, Interrupted, NotRun
from runtime.tools._invoke import Unfinished, finish, invoke
from runtime.tools._result import ToolResult

_CLEANUP_SECONDS = 1.0


async def run_in_task(call: Call, work: Unfinished | None = None) -> ToolResult:
    """Apart from its caller, a tool cannot hold it up by swallowing a cancellation, nor hand it one of its own.

    The calling actor owns the task, so that it is shown in that actor's stack, or as its zombie. `work` is what a
    thread has begun; without it, the call begins in the task.
    """
    owner, running = current.get(), _begin(call) if work is None else finish(work)
    task = owner.ensure_owned().start_task(running) if owner else asyncio.create_task(running)
    task.set_name(f"tool {call.tool.name}")
    try:
        with real_work(if_connected=True):
            await asyncio.wait([task])
    except asyncio.CancelledError:
        task.cancel()
        await asyncio.wait([task], timeout=_CLEANUP_SECONDS)
        raise
    finally:
        if task.done() and inspect.iscoroutine(work):
            work.close()  # a task that is cancelled before its first step never starts it
    if owner and not owner.alive:
        raise asyncio.CancelledError
    if task.cancelled():
        raise Interrupted("something that it waited for was cancelled")
    return task.result()


async def _begin(call: Call) -> ToolResult:
    try:
        await call.begin()
    except NotRun as why:  # raised from a task, it would crash the actor that owns it
        return ToolResult.not_run(call.tool.name, str(why))
    outcome = invoke(call.invoke)
    return outcome if isinstance(outcome, ToolResult) else await finish(outcome)
