"""A worker's place in the head's tree. The two live and die together, so its supervisor is the worker's."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Coroutine, Mapping
from contextlib import suppress
from typing import Any

from actors import Actor, Reason
from actors.lowlevel import log
from runtime.cluster._exchange import carry
from runtime.cluster._head_service import HeadService
from runtime.cluster._link import LinkClosed
from runtime.cluster._pool import Peer, Pool, member_key
from runtime.cluster._process import STOP_SECONDS, Process
from runtime.cluster._protocol import ToWorker, beat_for
from runtime.control import operations as ops
from runtime.errors import BeamtreeError
from supervisors import Backoff, ChildSpec, RestartBudget

START_SECONDS = 120.0


def member_spec(pool: Pool, number: int, cpus: int) -> ChildSpec[Member]:
    """The backoff keeps it within its budget, so a worker is replaced however often it dies."""
    return ChildSpec(
        Member,
        member_key(number),
        (pool, number, cpus),
        shutdown="infinity",
        backoff=Backoff(initial=0.2),
        budget=RestartBudget(10, 1.0),
    )


class Member(Actor):
    """Starts at once, and joins the pool when its worker is up."""

    trap_exit = True

    def __init__(self, pool: Pool, number: int, cpus: int) -> None:
        self._pool = pool
        self._lease = pool.setup.config.journal.lease
        self._beat = beat_for(self._lease)
        self._blockage: str | None = None
        self._waiting_on = "Ray, to find a node with a free CPU"
        self._service = HeadService(f"worker-{number}", pool.tree, self._note_load)
        self._peer = Peer(number, Process(cpus=cpus), self._service.link, self._service.runs)

    async def init(self) -> None:
        self.exit_stack.callback(self._leave)
        self._work(self._join())

    async def terminate(self, reason: Reason) -> None:
        """The link stays up meanwhile, so that the worker can finish its steps and release its sessions."""
        if reason.clean and self._peer in self._pool:
            self._pool.remove(self._peer)
            drain = 0 if self._pool.tree.sessions.draining else self._pool.setup.config.runtime.drain
            try:
                await self._peer.process.stop(drain + STOP_SECONDS)
            finally:
                await self._peer.process.kill()

    def describe(self) -> Mapping[str, object]:
        peer = self._peer
        if peer.identity is None:
            return {"worker": peer.name, "status": "starting", "waiting_on": self._waiting_on}
        facts = {"worker": peer.name, "host": peer.identity.host, "pid": peer.identity.pid, "runs": peer.load}
        if peer.quiet:
            waiting_on = f"its process, which is paused, blocked or cut off; it is replaced after {self._lease:g} s"
            return facts | {"status": "silent", "waiting_on": waiting_on, "idle": peer.silence}
        return facts | {"status": "idle"}

    def _leave(self) -> None:
        self._pool.remove(self._peer)
        self._service.close()
        self._pool.lost.put_nowait(self._peer)

    def _work(self, work: Coroutine[Any, Any, None]) -> None:
        self.start_task(self._until_lost(work))

    async def _until_lost(self, work: Coroutine[Any, Any, None]) -> None:
        try:
            await work
        except LinkClosed as closed:
            self._give_up(BeamtreeError("worker_lost", f"{self._peer.name} is gone: {closed}"))
        except BeamtreeError as error:
            self._give_up(error)

    def _give_up(self, error: BeamtreeError) -> None:
        if self._peer.identity is None:
            why = f"{self._peer.name} could not start: {error.message}"
            self._pool.fail(self._peer.number, type(error)(error.kind, why))
        self._service.close()
        self.stop(Reason.of(type(error)(error.kind, error.message)))

    async def _join(self) -> None:
        peer, pool = self._peer, self._pool
        await peer.process.wait_placed()
        self._waiting_on = "its runtime, to start"
        self._work(carry(peer.link, self._exchange))
        try:
            async with asyncio.timeout(START_SECONDS):
                identity = await peer.link.call(ToWorker.start, setup := pool.setup, pool.replicas.own.name)
                while setup is not pool.setup:
                    await peer.link.call(ToWorker.reload, setup := pool.setup)
        except TimeoutError:
            raise BeamtreeError("worker_lost", f"it was not up in {START_SECONDS:g} s; check its node") from None
        peer.identity = identity
        if not pool.tree.sessions.draining:
            pool.add(peer)
        log(logging.INFO, "cluster.worker_ready", worker=peer.name, host=identity.host, pid=identity.pid)
        await self._listen()

    async def _exchange(self, number: int, batch: bytes) -> bytes:
        reply = await self._peer.process.exchange(number, batch)
        self._peer.silence, self._blockage = 0.0, None
        return reply

    def _note_load(self, runs: int) -> None:
        self._peer.load = runs

    async def _listen(self) -> None:
        """Ray does not notice a paused worker. Counted in beats, so that a pause of our own is not held against it."""
        unlisted = 0.0
        while self._peer.silence < self._lease:
            await asyncio.sleep(self._beat)
            self._peer.silence += self._beat
            unlisted = 0 if self._pool.is_listed(self._peer) else unlisted + self._beat
            if unlisted > self._lease:
                raise BeamtreeError("worker_lost", f"{self._peer.name} cannot reach the journal, though the head can")
            if why := self._service.resignation:
                raise BeamtreeError("worker_lost", f"{self._peer.name} has stopped: {why}")
            if self._beat <= self._lease - self._peer.silence < 3 * self._beat:
                self.start_task(self._ask_what_blocks())
        silent = f"{self._peer.name} was silent for journal.lease, {self._lease:g} s"
        raise BeamtreeError("worker_lost", f"{silent}: {self._blockage}" if self._blockage else silent)

    async def _ask_what_blocks(self) -> None:
        """Its own log comes by way of its loop, and is about to be lost."""
        with suppress(LinkClosed, BeamtreeError):
            health = await self._peer.process.look(ops.Health())
            self._blockage = None if health["alive"] else health["reason"]
