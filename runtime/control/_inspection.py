"""`inspect` and `trace`: the inside of one actor."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any

from actors import ActorDied
from registry import Handled, Key, Registry
from runtime._keys import is_system_key
from runtime.control import answers
from runtime.control._arguments import find_actor, parse_key, unknown_actor
from runtime.control._main_loop import MainLoop
from runtime.control._rows import row_of
from runtime.control.operations import Dump, Inspect, Trace
from runtime.errors import BeamtreeError, UsageError

MOST_TRACED = 10_000
LONGEST_TRACE = 3600.0


def inspection(registry: Registry, asked: Inspect, blockage: answers.Blockage | None) -> answers.Inspection:
    key = parse_key(asked.key)
    values = _shows_values(key, asked.prompts)
    if (found := registry.inspect(key, values=values)) is None:
        raise unknown_actor(asked.key)
    return {
        "actor": row_of(found.snapshot, Dump(prompts=asked.prompts), blockage),
        "values": values,
        "state": dict(found.state),
        "messages": [_message(each) for each in found.messages],
        "links": _texts(found.links),
        "monitors": _texts(found.monitors),
        "monitored_by": _texts(found.monitored_by),
        "groups": list(found.groups),
        "timers": list(found.timers),
        "tasks": list(found.tasks),
    }


def parked_inspection(row: answers.Actor, asked: Inspect) -> answers.Inspection:
    """An agent that has left memory has only its row."""
    return {
        "actor": row, "values": asked.prompts, "state": {}, "messages": [], "links": [], "monitors": [],
        "monitored_by": [], "groups": [], "timers": [], "tasks": [],
    }  # fmt: skip


@asynccontextmanager
async def traced(registry: Registry, loop: MainLoop, asked: Trace) -> AsyncIterator[AsyncIterator[answers.Handled]]:
    """For a reader on any thread. `count` bounds what waits for a slow one."""
    if not (1 <= asked.count <= MOST_TRACED and 0 < asked.seconds <= LONGEST_TRACE):
        limits = f"1 to {MOST_TRACED:,} messages, and lasts up to {LONGEST_TRACE:,.0f} seconds"
        raise UsageError("bad_request", f"a trace takes {limits}; not {asked.count} and {asked.seconds:g}")
    key, here = find_actor(registry, asked.key).key, asyncio.get_running_loop()
    ready: asyncio.Queue[answers.Handled | None] = asyncio.Queue()
    copier: asyncio.Task[None] | None = None

    def hand_over(item: answers.Handled | None) -> None:
        with suppress(RuntimeError):  # the reader's loop has closed
            here.call_soon_threadsafe(ready.put_nowait, item)

    async def copy(messages: Any) -> None:
        try:
            async with aclosing(messages):
                async for each in messages:
                    hand_over(_handled(each))
        finally:
            hand_over(None)

    async def begin() -> None:
        nonlocal copier
        values = _shows_values(key, asked.prompts)
        try:
            messages = registry.trace(key, count=asked.count, seconds=asked.seconds, values=values)
        except ActorDied:
            raise BeamtreeError("not_running", f"{key} is down, so it handles no messages; `why` says more") from None
        copier = asyncio.create_task(copy(messages))
        await asyncio.sleep(0)  # a trace begins with its first step

    async def read() -> AsyncIterator[answers.Handled]:
        while item := await ready.get():
            yield item

    try:
        await loop.run(begin)
        yield read()
    finally:
        loop.call_soon(lambda: copier and copier.cancel())


def _shows_values(key: Key, prompts: bool) -> bool:
    """The runtime's own actors hold API keys and database URLs."""
    return prompts and not is_system_key(key)


def _message(message: Any) -> answers.Message:
    caller = message.caller and str(message.caller)
    return {"kind": message.kind, "handler": message.handler, "args": list(message.args), "caller": caller}


def _handled(each: Handled) -> answers.Handled:
    seconds = round(each.seconds, 6)
    return {**_message(each.message), "at": each.at, "seconds": seconds, "outcome": each.outcome, "result": each.result}


def _texts(keys: Iterable[Key]) -> list[str]:
    return [str(key) for key in keys]
