"""Sees that every unfinished run has a worker, and so has every session that is kept awake."""

from __future__ import annotations

import asyncio
import json
import logging

from actors import Actor
from actors.lowlevel import log
from runtime.cluster._pool import Peer, Pool
from runtime.cluster._protocol import ToWorker
from runtime.durable import marked_sessions
from runtime.events import Event


class Reassigner(Actor):
    """It only hurries things: should it forget a lost worker, that worker's leases run out by themselves."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._journal = pool.tree.services.journal
        self._to_wake: set[str] = set()

    async def init(self) -> None:
        self.start_task(self._handle_lost_workers())
        self.start_task(self._look_for_orphans())

    async def _handle_lost_workers(self) -> None:
        while True:
            peer = await self._pool.lost.get()
            self.start_task(self._end(peer))
            if peer.identity:
                self.start_task(self._take_over_from(peer.identity.owner))

    async def _end(self, peer: Peer) -> None:
        """At once: a call of its must not begin, or go on, after the run has heard that its outcome is unknown."""
        await peer.process.kill()
        if peer.identity:  # it may have opened sessions since it was given up
            await self._journal.expire(peer.identity.owner)

    async def _take_over_from(self, owner: str) -> None:
        await self._journal.expire(owner)
        await self._announce_missed_endings()
        await self._resume_orphans()
        self._to_wake |= await marked_sessions(self._pool.tree.services)
        await self._wake_marked()

    async def _look_for_orphans(self) -> None:
        await self._pool.tree.sessions.directory.wake_diverged()
        self._to_wake |= await marked_sessions(self._pool.tree.services)
        while True:
            await self._resume_orphans()
            await self._wake_marked()
            await self._pool.tree.sessions.directory.left_due.wait_at_most(self._pool.setup.config.journal.lease / 3)

    async def _wake_marked(self) -> None:
        """One whose lease a worker of the last daemon still holds is tried again."""
        pool, sessions = self._pool, list(self._to_wake)
        if pool.tree.sessions.draining:
            return
        for session, owner in zip(sessions, await asyncio.gather(*map(self._journal.owner, sessions)), strict=True):
            if owner is None or owner in pool.ready:
                self._to_wake.discard(session)
                (await pool.place(session, owner)).link.cast(ToWorker.resume, session, True)

    async def _resume_orphans(self) -> None:
        pool, nobody = self._pool, self._pool.tree.sessions.directory.owner
        if pool.tree.sessions.draining or not await self._journal.orphans(nobody):
            return
        await pool.wait_any()
        # After an outage of the journal every lease has run out, though the workers are well.
        await asyncio.gather(*(self._journal.renew(owner) for owner in pool.ready))
        for session in (orphans := await self._journal.orphans(nobody)):
            (await pool.place(session)).link.cast(ToWorker.resume, session, False)
        log(logging.DEBUG, "cluster.sessions_placed", sessions=len(orphans))

    async def _announce_missed_endings(self) -> None:
        """A worker may die between a run's last commit and its event, for which a follower would wait for ever."""
        followed = [run for _, run in self._pool.watched if run]
        for record in await asyncio.gather(*map(self._journal.run, followed)):
            if record and record.result and record.finished_at:
                result = json.loads(record.result)
                data = {name: result[name] for name in ("status", "error", "usage")}
                data["seconds"] = record.finished_at - record.accepted_at
                self._pool.tree.services.bus.publish_nowait(Event("run_finished", record.session, record.id, data=data))
