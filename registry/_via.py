"""The stable address of whoever holds a key."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar, TypeVarTuple

from actors import NOPROC, NORMAL, Actor, ActorDied, CallTimeout, Reason, Ref
from actors.lowlevel import (
    CALL_TIMEOUT,
    RUNNING,
    STOP_TIMEOUT,
    Node,
    Process,
    actor_class,
    current,
    refuse_cycle,
    send_blocking,
)
from registry._key import Key
from registry._table import Table, Waker

A_co = TypeVar("A_co", bound=Actor, covariant=True)
R = TypeVar("R")
Ts = TypeVarTuple("Ts")


class Via(Generic[A_co]):
    """An address by key. It has the methods of a Ref, and looks the key up afresh for each.

    `call` and `cast` wait out a restart, within their timeout. A message that has reached an actor is never sent
    again: if that actor then dies, the caller gets ActorDied.
    """

    __slots__ = ("_cls", "_node", "_table", "key")

    def __init__(self, node: Node, table: Table, key: Key, cls: type[A_co]) -> None:
        self._node = node
        self._table = table
        self._cls = cls
        self.key = key

    def __repr__(self) -> str:
        return f"<Via {self.key}>"

    @property
    def alive(self) -> bool:
        holder = self._table.get(self.key)
        return holder is not None and holder.alive

    async def call(
        self, handler: Callable[[A_co, *Ts], Awaitable[R]], /, *args: *Ts, timeout: float | None = CALL_TIMEOUT
    ) -> R:
        holder = self._table.get(self.key)
        if holder is None or not self._ready(holder):
            holder, timeout = await self._wait_out_restart(timeout)
        if holder is None:
            raise ActorDied(str(self.key), NOPROC)
        return await self._checked(holder).call(handler, *args, timeout=timeout)

    async def cast(
        self, handler: Callable[[A_co, *Ts], Awaitable[object]], /, *args: *Ts, timeout: float | None = CALL_TIMEOUT
    ) -> None:
        holder = self._table.get(self.key)
        if holder is None or (not self._ready(holder) and holder is not current.get()):
            holder, timeout = await self._wait_out_restart(timeout)
        if holder is None:
            self._node.dead_letter(str(self.key), handler, "not running")
        else:
            await self._checked(holder).cast(handler, *args, timeout=timeout)

    def cast_nowait(self, handler: Callable[[A_co, *Ts], Awaitable[object]], /, *args: *Ts) -> None:
        """It cannot wait, so between two incarnations the message becomes a dead letter."""
        holder = self._table.get(self.key)
        if holder is None:
            self._node.dead_letter(str(self.key), handler, "not running")
        else:
            self._checked(holder).cast_nowait(handler, *args)

    def call_blocking(
        self, handler: Callable[[A_co, *Ts], Awaitable[R]], /, *args: *Ts, timeout: float | None = CALL_TIMEOUT
    ) -> R:
        """`call` for another thread, such as a blocking tool's. On the actors' own thread it raises RuntimeError."""
        return send_blocking(self._node, str(self.key), lambda: self.call(handler, *args, timeout=timeout), timeout)

    def cast_blocking(
        self, handler: Callable[[A_co, *Ts], Awaitable[object]], /, *args: *Ts, timeout: float | None = CALL_TIMEOUT
    ) -> None:
        """`cast` for another thread."""
        send_blocking(self._node, str(self.key), lambda: self.cast(handler, *args, timeout=timeout), timeout)

    def exit(self, reason: Reason) -> None:
        if (holder := self._table.get(self.key)) is not None:
            holder.ref.exit(reason)

    def kill(self) -> None:
        if (holder := self._table.get(self.key)) is not None:
            holder.ref.kill()

    async def stop(self, reason: Reason = NORMAL, *, timeout: float | None = STOP_TIMEOUT) -> Reason:
        holder = self._table.get(self.key)
        return NOPROC if holder is None else await holder.ref.stop(reason, timeout=timeout)

    async def wait(self, *, timeout: float | None = None) -> Reason:
        """Wait for the end of the present incarnation. NOPROC if nobody holds the key."""
        holder = self._table.get(self.key)
        return NOPROC if holder is None else await holder.ref.wait(timeout=timeout)

    def _checked(self, holder: Process) -> Ref[Any]:
        if holder.cls is not self._cls and not issubclass(holder.cls, actor_class(self._cls)):
            raise TypeError(f"{self.key} is a {holder.cls.__name__}, not a {self._cls.__name__}")
        return holder.ref

    async def _wait_out_restart(self, timeout: float | None) -> tuple[Process | None, float | None]:
        """The holder once it is ready, and what is left of the timeout."""
        if self._table.get(self.key) is None and (wake := self._table.wakers.get(self._cls)):
            timeout = await self._wake(wake, timeout)
        while (holder := self._table.get(self.key)) is not None and not self._ready(holder):
            if holder.alive:
                refuse_cycle(holder)
            elif holder.parent is not None:
                refuse_cycle(holder.parent)  # Only its supervisor can bring it back.
            began = self._node.loop.time()
            await self._table.wait_for_change(self.key, holder, timeout)
            if timeout is not None:
                timeout -= self._node.loop.time() - began
        return holder, timeout

    async def _wake(self, wake: Waker, timeout: float | None) -> float | None:
        began = self._node.loop.time()
        try:
            async with asyncio.timeout(timeout):
                await wake(self.key)
        except TimeoutError:
            raise CallTimeout(f"timed out waiting for {self.key} to be woken") from None
        return None if timeout is None else timeout - (self._node.loop.time() - began)

    def _ready(self, holder: Process) -> bool:
        if holder.reason is not None:
            return False
        # A restart may fail and be tried again, and would take its queued messages with it.
        return holder.state == RUNNING or not holder.starter.restarts or holder.key != self.key
