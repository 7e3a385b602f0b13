"""Watching actors as they work: the messages of one, and the CPU and the crashes of all."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from actors import Actor, Reason, Refusal
from actors.lowlevel import Alarm, Handler, Node, Process, handler_name, metered
from registry._inspection import MessageInfo, show
from registry._key import Key
from registry._snapshots import label_of


@dataclass(frozen=True, slots=True)
class Handled:
    """One message of a trace."""

    message: MessageInfo
    at: float
    """When it was begun, in seconds since the epoch."""
    seconds: float
    outcome: Literal["returned", "deferred", "refused", "raised"]
    result: str
    """The reply or the exception, as text."""


@dataclass(frozen=True, slots=True)
class Usage:
    """What an actor, with its tasks, has used of the event loop's thread, in seconds."""

    cpu: float
    held: float
    """By the clock, so a handler that blocks without computing counts too."""


@dataclass(frozen=True, slots=True)
class Crash:
    """What a crash report says."""

    key: Key
    cls: type
    reason: Reason
    handler: str | None
    action: str
    supervisor: Key | None


def crash_of(process: Process, action: str) -> Crash:
    handler = handler_name(process.handler) if process.handler else None
    supervisor = label_of(process.parent) if process.parent else None
    return Crash(label_of(process), process.cls, process.exit_reason, handler, action, supervisor)


class _Trace:
    """The record of one actor's messages. It stops by itself after `count`, even if its reader stalls."""

    def __init__(self, process: Process, count: int, seconds: float, values: bool) -> None:
        self.events: asyncio.Queue[Handled | None] = asyncio.Queue()
        self._process = process
        self._left = count
        self._values = values
        self._alarm = Alarm(process.node, seconds, self.stop)
        process.trace(self)
        process.watch(self)

    def stop(self) -> None:
        if self._left:
            self._left = 0
            self._alarm.cancel()
            self._process.untrace(self)
            self._process.unwatch(self)
            self.events.put_nowait(None)

    def notify(self, reason: Reason) -> None:
        self.stop()

    def wrap(self, handler: Handler, is_signal: bool) -> Handler:
        process, values = self._process, self._values

        async def traced(actor: Actor, *args: object) -> Any:
            call, at, began = process.call, time.time(), time.monotonic()
            shown = () if is_signal else tuple(show(each, values) for each in args)  # Before they can be changed.
            caller = label_of(call.sender) if call and call.sender else None

            def record(outcome: Any, result: object) -> None:
                kind: Any = "signal" if is_signal else "call" if call else "cast"
                message = MessageInfo(kind, handler_name(process.handler), shown, caller)
                self._record(Handled(message, at, time.monotonic() - began, outcome, show(result, values)))

            try:
                reply = await handler(actor, *args)
            except BaseException as error:
                record("refused" if isinstance(error, Refusal) else "raised", error)
                raise
            record("deferred" if call and process.call is None else "returned", reply)
            return reply

        return traced

    def _record(self, event: Handled) -> None:
        if self._left:
            self.events.put_nowait(event)
            if self._left == 1:
                self.stop()
            else:
                self._left -= 1


async def trace(process: Process, count: int, seconds: float, values: bool) -> AsyncGenerator[Handled, None]:
    tracer = _Trace(process, count, seconds, values)
    try:
        while event := await tracer.events.get():
            yield event
    finally:
        tracer.stop()


@contextmanager
def measure(node: Node) -> Iterator[Mapping[Key, Usage]]:
    totals: dict[Key, Usage] = {}
    result: dict[Key, Usage] = {}

    def charge(process: Process, cpu: float, held: float) -> None:
        key = label_of(process)
        before = totals.get(key)
        totals[key] = Usage(before.cpu + cpu, before.held + held) if before else Usage(cpu, held)

    try:
        with metered(node, charge):
            yield result
    finally:
        result.update(totals.copy())  # A step that is under way on the loop's thread must not change the result.
