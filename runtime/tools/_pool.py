"""A bounded pool of supervised workers, which grows with demand and shrinks when idle."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, ClassVar

from actors import SHUTDOWN, ActorDied, Ref, Refusal, Timer
from registry import Via
from runtime.tools._call import Call, NotRun
from runtime.tools._invoke import Unfinished
from runtime.tools._result import ToolResult
from supervisors import ChildSpec, DynamicSupervisor, start_child

IDLE_SECONDS = 60.0


class WorkerUnfit(NotRun):
    """Raised by `_load` when earlier calls have broken the worker. The call goes to another."""


class _Turn:
    """One call's claim on a worker. The pool says when that is ready, and holds it until the caller says to go."""

    def __init__(self) -> None:
        self.ready = asyncio.Event()
        self.go = asyncio.Event()


async def run_in_pool(pool: Via[Any], call: Call) -> ToolResult | Unfinished:
    """The request waits in a task of its own, which leaves the caller's free to announce the call."""
    turn = _Turn()

    def ended(request: asyncio.Task[Any]) -> None:
        turn.ready.set()
        if not request.cancelled():
            request.exception()  # a caller that has left has no use for it

    request = asyncio.create_task(pool.call(Pool.run, call, turn, timeout=None))
    request.add_done_callback(ended)
    try:
        await turn.ready.wait()
        if not request.done():
            await call.announce()
            turn.go.set()
        return await request
    finally:
        request.cancel()


class Pool(DynamicSupervisor):
    """A supervisor of workers that each serve one call at a time. One whose work ends badly is never used again."""

    size: ClassVar[int]
    worker: ClassVar[ChildSpec[Any]]

    async def init(self) -> None:
        self._slots = asyncio.Semaphore(self.size)
        self._idle: deque[tuple[Ref[Any], float]] = deque()
        self._reaper: Timer | None = None
        self._calls = self._busy = 0

    def describe(self) -> Mapping[str, object]:
        return {**super().describe(), "size": self.size, "busy": self._busy, "queued": self._calls - self._busy}

    async def run(self, call: Call, turn: _Turn) -> ToolResult | Unfinished:
        return self.defer(self._queue(call, turn))

    def _check(self, call: Call) -> None:
        """Raise NotRun to refuse a call whose turn has come."""

    async def _load(self, worker: Ref[Any], call: Call) -> None:
        """Do what must come before the work, and has no effect. The worker may be given another call instead."""

    async def _work(self, worker: Ref[Any], call: Call) -> ToolResult | Unfinished:
        raise NotImplementedError

    async def _dismiss(self, worker: Ref[Any], call: Call) -> None:
        """The call's slot is free once this returns."""
        raise NotImplementedError

    async def _queue(self, call: Call, turn: _Turn) -> ToolResult | Unfinished:
        self._calls += 1
        try:
            async with self._slots:
                self._check(call)
                while True:
                    with suppress(WorkerUnfit):
                        return await self._serve(await self._hire(), call, turn)
        finally:
            self._calls -= 1

    async def _serve(self, worker: Ref[Any], call: Call, turn: _Turn) -> ToolResult | Unfinished:
        self._busy += 1
        try:
            await self._load(worker, call)
            turn.ready.set()
            await turn.go.wait()
            outcome = await self._work(worker, call)
        except ActorDied as death:
            return call.interrupted(f"its worker ended ({death.reason})")
        except (asyncio.CancelledError, Refusal):
            if turn.ready.is_set() and call.began is None:
                self._rest(worker)  # it was only waiting for the caller
            else:
                await self._dismiss(worker, call)
            raise
        finally:
            self._busy -= 1
        self._rest(worker)
        return outcome

    async def _hire(self) -> Ref[Any]:
        while True:
            while self._idle:
                worker, _ = self._idle.pop()  # the warmest, so that the others can expire
                if worker.alive:
                    return worker
            # In a task of its own, so that a worker still joins the pool if this call is cancelled meanwhile.
            if failure := await asyncio.shield(self.start_task(self._grow())):
                raise NotRun(failure)

    async def _grow(self) -> str | None:
        try:
            self._rest(await start_child(self.ref, self.worker, free_index=True))
        except (Refusal, ActorDied) as error:
            return str(error)
        return None

    def _rest(self, worker: Ref[Any]) -> None:
        self._idle.append((worker, asyncio.get_running_loop().time()))
        self._reaper = self._reaper or self.send_after(IDLE_SECONDS, Pool._shrink)

    async def _shrink(self) -> None:
        now = asyncio.get_running_loop().time()
        while self._idle and now - self._idle[0][1] >= IDLE_SECONDS:
            self._idle.popleft()[0].exit(SHUTDOWN)
        self._reaper = self.send_after(IDLE_SECONDS, Pool._shrink) if self._idle else None
