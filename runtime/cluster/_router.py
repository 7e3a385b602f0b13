"""Takes an operation to the worker that has its session, and to the next one if that worker is lost.

The head could submit and wait as any replica does. But every run needs both, and the head is one process for many
workers, so they do it. The choice is only a guess: a worker passes on what is another replica's.
"""

from __future__ import annotations

import asyncio
import secrets
from contextlib import suppress
from dataclasses import replace
from typing import Any

from registry import Key
from runtime.cluster._link import LinkClosed
from runtime.cluster._merge import for_worker, session_of
from runtime.cluster._pool import WorkerHandle, WorkerPool
from runtime.cluster._protocol import ToWorker
from runtime.control import check_amounts, unknown_actor
from runtime.control import operations as ops
from runtime.errors import BeamtreeError

_WAIT_FOR_A_WORKER = 30.0
_PAUSE = 0.1


class Router:
    """The way from the head to a worker for `Submit`, `Wait`, `Kill` and `Restart`. Use it on the head's loop."""

    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool
        self._sessions = pool.tree.sessions

    async def perform(self, operation: ops.Operation[Any]) -> Any:
        check_amounts(operation)
        if isinstance(operation, ops.Wait) and operation.timeout is not None:
            with suppress(TimeoutError):
                async with asyncio.timeout(operation.timeout):
                    return await self._send(ops.Wait(operation.id))
            return (await self._sessions.result(operation.id)).model_dump(mode="json")
        if isinstance(operation, ops.Submit) and operation.id is None:  # with an id, it is safe to send again
            operation = replace(operation, id=f"r-{secrets.token_hex(8)}")
        return await self._send(operation)

    async def announce(self, run: str, session: str) -> None:
        """Have a parked run ask again for its approvals."""
        owner = await self._pool.tree.services.journal.owner(session)
        await self._pool.wait_any()
        with suppress(LinkClosed):  # if it was awake by then, it asks as it resumes
            await self._pool.place(session, owner).link.call(ToWorker.announce, run, session)

    async def _send(self, operation: ops.Operation[Any]) -> Any:
        while not self._needs_no_worker(operation):
            worker = await self._choose(operation)
            try:
                return await self._ask(worker, operation)
            except LinkClosed:
                if not _is_repeatable(operation):
                    effect = "this may or may not have taken effect; look, and try again"
                    raise BeamtreeError("worker_lost", f"{worker.name} was lost, and {effect}") from None
            except BeamtreeError as error:
                if not self._is_moving(error.kind, worker):
                    raise
            await asyncio.sleep(_PAUSE)
        return await self._pool.tree.operations.perform(operation)

    def _needs_no_worker(self, operation: ops.Operation[Any]) -> bool:
        """While no worker can take new work, the head passes it to other replicas and waits for it, or refuses it."""
        if isinstance(operation, ops.Submit) and self._sessions.draining:
            return True
        return _is_repeatable(operation) and not self._pool.ready and self._pool.replicas.successor() is not None

    def _is_moving(self, refusal: str, worker: WorkerHandle) -> bool:
        """A worker that stops while the daemon goes on is about to be replaced, even if the pool has yet to hear."""
        if refusal in ("stopped", "draining"):
            return worker not in self._pool or not self._sessions.draining
        return refusal == "not_running" and worker not in self._pool

    async def _ask(self, worker: WorkerHandle, operation: ops.Operation[Any]) -> Any:
        if worker.is_silent and not _is_repeatable(operation):
            silence = f"{worker.name} has been silent for {worker.silent_for:g} s"
            raise BeamtreeError("loop_blocked", f"{silence}; nothing was done. Try again once it is back or replaced")
        answer = await worker.link.call(ToWorker.perform, for_worker(operation, worker.name))
        if isinstance(operation, ops.Submit) and self._pool.sessions.get(answer["session"]) is None:
            self._pool.sessions.put(answer["session"], worker)
        return answer

    async def _choose(self, operation: ops.Operation[Any]) -> WorkerHandle:
        pool = self._pool
        if worker := pool.runs.where(vars(operation).get("id")):
            return worker
        session, owner = await self._find(operation)
        try:
            async with asyncio.timeout(None if isinstance(operation, ops.Wait) else _WAIT_FOR_A_WORKER):
                await pool.wait_any()
        except TimeoutError:
            raise BeamtreeError("busy", "no worker is up; `dump` shows what they wait for") from None
        if session and session.startswith("_") and isinstance(operation, ops.Kill | ops.Restart):
            return self._named(session, operation.key)
        if session is None and isinstance(operation, ops.Submit):  # one that is sent twice at once goes to one worker
            session = f"_new/{operation.id}"
        return pool.place(session, owner)

    async def _find(self, operation: ops.Operation[Any]) -> tuple[str | None, str | None]:
        """Its session and that session's owner. A name that is wrong is left for a worker to refuse."""
        session: str | None = None
        journal = self._pool.tree.services.journal
        journal = journal if isinstance(operation, ops.Wait) else journal.fail_fast
        try:
            match operation:
                case ops.Submit() if isinstance(operation.session, str):
                    session = operation.session
                case ops.Kill(key) | ops.Restart(key):
                    session = Key.parse(key).session
                case ops.Wait(id) if record := await journal.run(id):
                    session = record.session
            return session, await journal.owner(session) if session else None
        except BeamtreeError as error:
            if error.kind != "unstorable":
                raise
        except ValueError:
            pass
        return None, None

    def _named(self, session: str, key: str) -> WorkerHandle:
        for worker in self._pool.ready.values():
            if session == session_of(worker.name):
                return worker
        raise unknown_actor(key)


def _is_repeatable(operation: ops.Operation[Any]) -> bool:
    return isinstance(operation, ops.Submit | ops.Wait)
