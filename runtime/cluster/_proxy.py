"""A worker's actor in the head's tree. The two live and die together, so its supervisor supervises the worker."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Coroutine, Mapping
from contextlib import suppress
from typing import Any

from actors import Actor, Reason
from actors.lowlevel import log
from runtime.cluster._exchange import exchange_batches
from runtime.cluster._head_service import HeadService
from runtime.cluster._link import LinkClosed
from runtime.cluster._pool import WorkerHandle, WorkerPool, proxy_key
from runtime.cluster._process import STOP_SECONDS, WorkerProcess
from runtime.cluster._protocol import ToWorker, heartbeat_interval
from runtime.control import operations as ops
from runtime.errors import BeamtreeError
from supervisors import Backoff, ChildSpec, RestartBudget

START_SECONDS = 120.0


def proxy_spec(pool: WorkerPool, number: int, cpus: int) -> ChildSpec[WorkerProxy]:
    """The backoff keeps it within its budget, so a worker is replaced however often it dies."""
    return ChildSpec(
        WorkerProxy,
        proxy_key(number),
        (pool, number, cpus),
        shutdown="infinity",
        backoff=Backoff(initial=0.2),
        budget=RestartBudget(10, 1.0),
    )


class WorkerProxy(Actor):
    """The actor that stands for one worker. It starts at once, and adds the worker to the pool when that is up."""

    trap_exit = True

    def __init__(self, pool: WorkerPool, number: int, cpus: int) -> None:
        self._pool = pool
        self._lease = pool.setup.config.journal.lease
        self._interval = heartbeat_interval(self._lease)
        self._blockage: str | None = None
        self._waiting_on = "Ray, to find a node with a free CPU"
        self._service = HeadService(f"worker-{number}", pool.tree, self._note_load)
        self._worker = WorkerHandle(number, WorkerProcess(cpus=cpus), self._service.link, self._service.runs)

    async def init(self) -> None:
        self.exit_stack.callback(self._remove_from_pool)
        self._start_until_lost(self._join())

    async def terminate(self, reason: Reason) -> None:
        """The link stays up meanwhile, so that the worker can finish its steps and release its sessions."""
        if reason.clean and self._worker in self._pool:
            self._pool.remove(self._worker)
            drain = 0 if self._pool.tree.sessions.draining else self._pool.setup.config.runtime.drain
            try:
                await self._worker.process.stop(drain + STOP_SECONDS)
            finally:
                await self._worker.process.kill()

    def describe(self) -> Mapping[str, object]:
        worker = self._worker
        if worker.identity is None:
            return {"worker": worker.name, "status": "starting", "waiting_on": self._waiting_on}
        facts = {"worker": worker.name, "host": worker.identity.host, "pid": worker.identity.pid, "runs": worker.load}
        if worker.is_silent:
            waiting_on = f"its process, which is paused, blocked or cut off; it is replaced after {self._lease:g} s"
            return facts | {"status": "silent", "waiting_on": waiting_on, "idle": worker.silent_for}
        return facts | {"status": "idle"}

    def _remove_from_pool(self) -> None:
        self._pool.remove(self._worker)
        self._service.close()
        self._pool.lost.put_nowait(self._worker)

    def _start_until_lost(self, work: Coroutine[Any, Any, None]) -> None:
        self.start_task(self._until_lost(work))

    async def _until_lost(self, work: Coroutine[Any, Any, None]) -> None:
        try:
            await work
        except LinkClosed as closed:
            self._give_up(BeamtreeError("worker_lost", f"{self._worker.name} is gone: {closed}"))
        except BeamtreeError as error:
            self._give_up(error)

    def _give_up(self, error: BeamtreeError) -> None:
        if self._worker.identity is None:
            why = f"{self._worker.name} could not start: {error.message}"
            self._pool.fail(self._worker.number, type(error)(error.kind, why))
        self._service.close()
        self.stop(Reason.of(type(error)(error.kind, error.message)))

    async def _join(self) -> None:
        worker, pool = self._worker, self._pool
        await worker.process.wait_placed()
        self._waiting_on = "its runtime, to start"
        self._start_until_lost(exchange_batches(worker.link, self._exchange))
        try:
            async with asyncio.timeout(START_SECONDS):
                identity = await worker.link.call(ToWorker.start, setup := pool.setup, pool.replicas.own.name)
                while setup is not pool.setup:
                    await worker.link.call(ToWorker.reload, setup := pool.setup)
        except TimeoutError:
            raise BeamtreeError("worker_lost", f"it was not up in {START_SECONDS:g} s; check its node") from None
        worker.identity = identity
        if not pool.tree.sessions.draining:
            pool.add(worker)
        log(logging.INFO, "cluster.worker_ready", worker=worker.name, host=identity.host, pid=identity.pid)
        await self._monitor()

    async def _exchange(self, number: int, batch: bytes) -> bytes:
        reply = await self._worker.process.exchange(number, batch)
        self._worker.silent_for, self._blockage = 0.0, None
        return reply

    def _note_load(self, runs: int) -> None:
        self._worker.load = runs

    async def _monitor(self) -> None:
        """Ray does not notice a paused worker. Time is counted in intervals, so the head's own pause does not count."""
        unlisted = 0.0
        while self._worker.silent_for < self._lease:
            await asyncio.sleep(self._interval)
            self._worker.silent_for += self._interval
            unlisted = 0 if self._pool.is_listed(self._worker) else unlisted + self._interval
            if unlisted > self._lease:
                raise BeamtreeError("worker_lost", f"{self._worker.name} cannot reach the journal, though the head can")
            if why := self._service.why_stopped:
                raise BeamtreeError("worker_lost", f"{self._worker.name} has stopped: {why}")
            if self._interval <= self._lease - self._worker.silent_for < 3 * self._interval:
                self.start_task(self._ask_what_blocks())
        silent = f"{self._worker.name} was silent for journal.lease, {self._lease:g} s"
        raise BeamtreeError("worker_lost", f"{silent}: {self._blockage}" if self._blockage else silent)

    async def _ask_what_blocks(self) -> None:
        """Its own log comes by way of its loop, and is about to be lost."""
        with suppress(LinkClosed, BeamtreeError):
            health = await self._worker.process.query(ops.Health())
            self._blockage = None if health["alive"] else health["reason"]
