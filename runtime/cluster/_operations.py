"""The operations of a whole cluster.

The head answers most as any replica does. Those that show actors ask every worker, and wait for none that is silent.
The `Router` takes a few to one worker.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Any, Self, TypeVar, cast

from runtime._keys import RUNTIME_SESSION
from runtime.cluster._link import LinkClosed
from runtime.cluster._merge import for_worker, label_as_head, merge, relabel, relabel_inspection, session_of
from runtime.cluster._pool import WorkerHandle, WorkerPool
from runtime.cluster._router import Router
from runtime.control import LocalOperations, answers, through_queue
from runtime.control import operations as ops
from runtime.errors import BeamtreeError, UsageError

T = TypeVar("T")

_MERGED = (ops.Dump, ops.DeadLetters, ops.Metrics)
_CHECK_EVERY = 0.5
_QUERY_TIMEOUT = 30.0


class ClusterOperations:
    """The `Operations` of a cluster. Build it on the head's loop. It has workers to ask once its `pool` is set."""

    def __init__(self, local: LocalOperations) -> None:
        self._local = local
        self._loop = local.loop
        self.pool: asyncio.Future[WorkerPool] = asyncio.get_running_loop().create_future()
        self.started = False

    def __enter__(self) -> Self:
        self._local.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._local.__exit__()

    async def perform(self, operation: ops.Operation[ops.A]) -> ops.A:
        answer: object
        if isinstance(operation, _MERGED):
            parts = await _query_all(self._workers(vars(operation).get("session")), operation)
            answer = merge(operation, await self._local.perform(operation), parts)  # by now it knows who is silent
        elif isinstance(operation, ops.Why):
            answer = await through_queue(await self._why(operation), operation, self.perform)
        elif isinstance(operation, ops.Inspect):
            answer = await self._inspect(operation)
        elif isinstance(operation, ops.Health):
            answer = await self._health()
        elif self._is_the_heads_own(operation):
            answer = await self._local.perform(operation)
        else:
            answer = await self._loop.run(
                partial(self._route, operation), wait_if_blocked=isinstance(operation, ops.Wait)
            )
        return cast("ops.A", answer)

    @asynccontextmanager
    async def follow(self, events: ops.Events) -> AsyncIterator[AsyncIterator[answers.Event]]:
        """A run is watched even if its text is not wanted, so that its ending cannot be missed."""
        topic = (None, events.run) if events.run else (events.session, None)
        watchers = int(events.after is None and bool(events.run or not events.types or "text" in events.types))
        pool = await self._loop.run(partial(asyncio.shield, self.pool), wait_if_blocked=True)
        self._loop.call_soon(partial(pool.watch, topic, watchers))
        try:
            async with self._local.follow(events) as feed:
                yield feed
        finally:
            self._loop.call_soon(partial(pool.watch, topic, -watchers))

    def trace(self, trace: ops.Trace) -> AbstractAsyncContextManager[AsyncIterator[answers.Handled]]:
        if not self._local.observer.has_actor(trace.key):
            why = "only the head's actors can be traced, and `inspect` reaches a worker's"
            raise UsageError("unknown_actor", f"no actor on the head has the key {trace.key}; {why}")
        return self._local.trace(trace)

    def _is_the_heads_own(self, operation: ops.Operation[Any]) -> bool:
        """The config's actors run on the head."""
        if isinstance(operation, ops.Kill | ops.Restart):
            return operation.key.startswith(f"{RUNTIME_SESSION}/") or self._local.owns_actor(operation.key)
        return not isinstance(operation, ops.Submit | ops.Wait)

    async def _inspect(self, asked: ops.Inspect) -> answers.Inspection:
        for worker, found in (await _query_all(self._workers(asked.key.partition("/")[0]), asked)).items():
            if found:
                return relabel_inspection(found, worker)
        found = await self._local.perform(asked)
        label_as_head(found["actor"])
        return found

    async def _route(self, operation: ops.Operation[Any]) -> object:
        return await Router(await asyncio.shield(self.pool)).perform(operation)

    def _workers(self, session: str | None = None) -> list[WorkerHandle]:
        """Those that may have the session."""
        anywhere = session is None or not session.startswith("_")
        ready = self.pool.result().ready.values() if self.pool.done() else ()
        return [worker for worker in ready if anywhere or session == session_of(worker.name)]

    async def _why(self, asked: ops.Why) -> answers.Explanation:
        refusals: list[UsageError] = []
        parts = await _query_all(workers := self._workers(asked.key.partition("/")[0]), asked, refusals)
        for worker, found in parts.items():
            if found:
                cause = self._local.observer.cause_here(found)
                return {**found, "cause": cause, "chain": [relabel(row, worker) for row in found["chain"]]}
        try:
            found = await self._local.perform(asked)
        except UsageError as error:
            if error.kind == "unknown_actor" and (silent := [worker.name for worker in workers if worker.is_silent]):
                cause = f"{asked.key} may be on {' or '.join(silent)}, which is paused or cut off"
                raise BeamtreeError("loop_blocked", f"{cause}; its sessions move after journal.lease") from None
            # The worker that has the session may know why there is no such actor.
            better = (each for each in refusals if each.message != error.message and not asked.key.startswith("_"))
            raise next(better, error) from None
        for row in found["chain"]:
            label_as_head(row)
        return found

    async def _health(self) -> answers.Condition:
        health = await self._local.perform(ops.Health())
        health["temporary"] = False
        if health["ready"] and not (self.started and any(not worker.is_silent for worker in self._workers())):
            health["ready"], health["reason"] = False, "no worker answers" if self.started else "starting"
        return health


async def _query_all(
    workers: list[WorkerHandle], operation: ops.Operation[T], refusals: list[UsageError] | None = None
) -> dict[WorkerHandle, T | None]:
    queries = (_query(worker, operation, refusals) for worker in workers)
    return dict(zip(workers, await asyncio.gather(*queries), strict=True))


async def _query(worker: WorkerHandle, operation: ops.Operation[T], refusals: list[UsageError] | None) -> T | None:
    """None if it has no answer. A worker whose loop is blocked is silent too, but still answers, so it is asked."""
    query = asyncio.ensure_future(worker.process.query(for_worker(operation, worker.name)))
    try:
        for waits in range(int(_QUERY_TIMEOUT / _CHECK_EVERY)):
            await asyncio.wait([query], timeout=_CHECK_EVERY)
            if query.done():
                return query.result()
            if waits and worker.is_silent:
                break
    except UsageError as refusal:
        if refusals is not None:
            refusals.append(refusal)
    except (LinkClosed, BeamtreeError):
        pass
    finally:
        query.cancel()
    return None
