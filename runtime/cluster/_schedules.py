"""The head fires the schedules, and workers run them."""

from __future__ import annotations

from collections.abc import Sequence

from runtime.cluster._link import LinkClosed
from runtime.cluster._pool import Pool
from runtime.cluster._protocol import ToWorker
from runtime.cluster._router import Router
from runtime.control import operations as ops
from runtime.errors import BeamtreeError
from runtime.journal import Write
from runtime.sessions import RunRequest


class WorkerRunner:
    """A schedule's `Runner` on the head. The schedule tries again after any refusal, so this does not."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    async def submit(self, request: RunRequest, *, along: Sequence[Write]) -> None:
        pool, session = self._pool, request.session
        if pool.tree.sessions.draining:
            raise BeamtreeError("draining", "the runtime is stopping; the run starts once it is back")
        if not pool.ready:
            raise BeamtreeError("busy", "no worker is up; `dump` shows what they wait for")
        owner = await pool.tree.services.journal.fail_fast.owner(session) if session else None
        peer = await pool.place(session, owner)
        try:
            await peer.link.call(ToWorker.submit, request, along)
        except LinkClosed:
            raise BeamtreeError("worker_lost", f"{peer.name} was lost; another will be asked") from None

    async def cancel(self, id: str) -> None:
        await Router(self._pool).perform(ops.Cancel(id))
