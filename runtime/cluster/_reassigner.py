"""Gives a worker to every unfinished run, and to every session that is kept awake."""

from __future__ import annotations

import asyncio

from actors import Actor
from runtime.cluster._pool import WorkerHandle, WorkerPool
from runtime.cluster._protocol import ToWorker
from runtime.durable import SUBMITTER_FIRST, marked_sessions
from runtime.sessions import result_of, run_finished


class Reassigner(Actor):
    """The actor that gives ownerless sessions to workers. Should it miss a lost worker, its leases still expire."""

    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool
        self._journal = pool.tree.services.journal
        self._to_wake: set[str] = set()
        self._others: set[str] = set()
        self._heartbeat_came = asyncio.Event()

    async def init(self) -> None:
        listeners = self._pool.replicas.on_heartbeat
        listeners.append(listener := lambda _: self._heartbeat_came.set())
        self.exit_stack.callback(listeners.remove, listener)
        self._pool.tree.sessions.directory.on_due = self._resume
        self.start_task(self._handle_lost_workers())
        self.start_task(self._place_orphans())

    async def _handle_lost_workers(self) -> None:
        while True:
            worker = await self._pool.lost.get()
            self.start_task(self._end(worker))
            if worker.identity:
                self.start_task(self._take_over_from(worker.identity.owner))

    async def _end(self, worker: WorkerHandle) -> None:
        """At once: a call of its must not begin, or go on, after the run has heard that its outcome is unknown."""
        await worker.process.kill()
        if worker.identity:  # it may have opened sessions since it was given up
            await self._journal.expire(worker.identity.owner)

    async def _take_over_from(self, owner: str) -> None:
        await self._journal.expire(owner)
        await self._announce_missed_endings()

    async def _place_orphans(self) -> None:
        """After each of the head's heartbeats, which come when a replica joins, leaves or dies.

        After an outage, when every lease has run out though the workers are well, a heartbeat gives them time to renew.
        """
        pool, sessions = self._pool, self._pool.tree.sessions
        await self._find_marked()
        while not sessions.draining:
            self._heartbeat_came.clear()
            gone, self._others = self._others - pool.replicas.others.keys(), set(pool.replicas.others)
            age = 0.0 if gone else min(SUBMITTER_FIRST, pool.tree.services.clock.now() - pool.replicas.own.started_at)
            for session in await self._journal.orphans(sessions.directory.owner, age):
                self._resume(session)
            if gone:
                await self._find_marked()
            await self._wake_marked()
            await self._heartbeat_came.wait()

    async def _find_marked(self) -> None:
        """A replica that has gone may have kept sessions awake, or have had other code."""
        await self._pool.tree.sessions.directory.wake_diverged()
        self._to_wake |= await marked_sessions(self._pool.tree.services)

    async def _wake_marked(self) -> None:
        """One whose lease another replica holds, which may be dead, is tried again."""
        sessions = list(self._to_wake)
        for session, owner in zip(sessions, await asyncio.gather(*map(self._journal.owner, sessions)), strict=True):
            if (owner is None or owner in self._pool.ready) and self._resume(session, owner, named=True):
                self._to_wake.discard(session)

    def _resume(self, session: str, owner: str | None = None, *, named: bool = False) -> bool:
        if possible := bool(self._pool.ready) and not self._pool.tree.sessions.draining:
            self._pool.place(session, owner).link.cast(ToWorker.resume, session, named)
        return possible

    async def _announce_missed_endings(self) -> None:
        """A worker may die between a run's last commit and its event, for which a follower would wait for ever."""
        followed = [run for _, run in self._pool.watched if run]
        for record in await asyncio.gather(*map(self._journal.run, followed)):
            if record and record.result and record.finished_at:
                finished = run_finished(result_of(record), record.accepted_at, record.finished_at)
                self._pool.tree.services.bus.publish_nowait(finished)
