"""Wakes the sessions that have work and the runs that are due, and parks the runs that only wait."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Mapping
from typing import Any

from actors import Actor
from runtime._keys import system_key
from runtime._signals import Latch
from runtime.durable._directory import MOST_WAITING, Directory
from runtime.durable._environment import Environment
from runtime.durable._handover import keep_handing_over
from runtime.durable._session import KEEP_AWAKE_SECONDS
from runtime.durable._store import AWAKE_MARK
from runtime.errors import BeamtreeError
from runtime.journal import Put
from supervisors import ChildSpec, DynamicSupervisor, Supervisor

_SESSIONS = system_key("sessions")
_BATCH = 64  # those woken together take each step together, which is cheaper, and share their commits
_LONGEST_WAIT = 0.375  # so 170 start each second, even if it is other work that keeps the loop busy
SUBMITTER_FIRST = 3.0  # a run that is newer is no orphan: the replica that accepted it is about to open its session
_SHORTEST_WAIT = 0.001  # a run that is due sooner is woken now: virtual time would never get there
_BUSY, _SAMPLE = 0.7, 0.02  # a share of the time, over that many seconds


def work_spec(directory: Directory[Any], *, lease: float, resume: bool) -> ChildSpec[Supervisor]:
    children = [DynamicSupervisor.spec(_SESSIONS), ChildSpec(Waker, system_key("resumer"), (directory, lease, resume))]
    return Supervisor.spec(system_key("work"), children, strategy="rest_for_one", max_restarts=10)


class Waker(Actor):
    """The actor that wakes, parks and renews. With `resume`, it also adopts the runs that no live runtime has.

    Its endless loops keep no run or store in a variable, which would hold it in memory after it has left.
    """

    def __init__(self, directory: Directory[Any], lease: float, resume: bool) -> None:
        self._directory = directory
        self._environment = directory.environment
        self._lease = lease
        self._resume = resume
        self._replica_gone = Latch()

    async def init(self) -> None:
        for work in (self._wake_sessions, self._keep_leases, self._wake_due, self._park_waiting, self._wake_marked):
            self.start_task(work())
        if self._environment.replicas.shared:
            self.start_task(keep_handing_over(self._directory))

    def describe(self) -> Mapping[str, object]:
        directory = self._directory
        counts = {"runs": len(directory.runs), "sessions": len(directory.sessions), "waking": len(directory.waking)}
        return {"status": "idle", **counts, "parked_runs": directory.parked}

    async def _wake_sessions(self) -> None:
        """Start sessions in batches. While there is work enough the rest wait, since a run is small until it starts."""
        waking, supervisor = self._directory.waking, self._environment.registry.lookup(_SESSIONS)
        waking.update(self._directory.sessions)
        while supervisor:
            while not waking:
                await self._directory.waking_grew.wait()
            for _ in range(min(_BATCH, len(waking))):
                waking.popitem(last=False)[1].start(supervisor)
            if waking:
                await self._wait_until_less_busy()

    async def _wait_until_less_busy(self) -> None:
        clock = asyncio.get_running_loop().time
        give_up = clock() + _LONGEST_WAIT
        while (began := clock()) < give_up:
            cpu = time.thread_time()
            await asyncio.sleep(_SAMPLE)
            is_busy = time.thread_time() - cpu >= _BUSY * (clock() - began)
            if not (is_busy or self._directory.has_backlog()):
                return

    async def _keep_leases(self) -> None:
        directory, journal, replicas = self._directory, self._environment.journal, self._environment.replicas
        while True:
            if self._environment.wait_confirmed:  # without its head it can do nothing, so the others must take over
                await self._environment.wait_confirmed()
            replicas.update(full=directory.is_full())
            asked_at = self._environment.clock.now()
            others = replicas.others.keys()
            await self._renew()
            if gone := others - replicas.others.keys():
                self._replica_gone.set()
            replicas.lease_term.extend(asked_at + self._lease)
            for id, session in await journal.owned(directory.owner) if replicas.shared else ():
                if id not in directory.runs and session not in directory.held:  # another replica has accepted it
                    directory.adopt(id, session)
            if self._resume and not self._environment.drain.begun:
                age = SUBMITTER_FIRST if replicas.others and not gone else 0.0
                for session in await journal.orphans(directory.owner, age):
                    directory.session(session)
            # From the asking, since calls wait while a renewal that was answered late is already overdue.
            await replicas.wait_due(asked_at + self._lease / 3)

    async def _renew(self) -> None:
        """Renew its leases, and end the sessions whose lease it has lost."""
        held = [session.store for session in self._directory.sessions.values() if session.store]
        still_ours = await self._environment.replicas.renew()
        for store in held:
            if store.session not in still_ours and not store.lost:
                store.lose(BeamtreeError("fenced", f"the lease of {store.session} has passed to another process"))

    async def _wake_due(self) -> None:
        directory, clock = self._directory, self._environment.clock
        while not self._environment.drain.begun:
            directory.next_due = math.inf
            due = await self._environment.journal.due(directory.owner, clock.now() + _SHORTEST_WAIT)
            directory.parked, directory.counted = due.parked, True
            for id, session in due.runs:
                if self._resume or session in directory.sessions or (directory.is_awaited(id) and not directory.place):
                    directory.adopt(id, session)
                elif directory.on_due:
                    directory.on_due(session)
                else:
                    continue
                directory.next_due = clock.now() + 1  # there may be more
            directory.next_due = min(directory.next_due, due.next_at or math.inf, clock.now() + self._lease / 3)
            while (left := directory.next_due - clock.now()) > _SHORTEST_WAIT:
                await directory.due_sooner.wait_at_most(left)

    async def _park_waiting(self) -> None:
        directory, waiting = self._directory, self._directory.waiting
        while True:
            self._park_idle()
            await directory.waiting_grew.wait_at_most(
                min(max(directory.session_idle / 4, 0.02), 1) if waiting else None
            )

    def _park_idle(self) -> None:
        directory, waiting = self._directory, self._directory.waiting
        idle_since = self._environment.clock.now() - directory.session_idle
        for run in list(waiting):
            if not run.waits_long:
                del waiting[run]
            elif len(waiting) > MOST_WAITING or run.active_at <= idle_since:
                directory.park(run)

    async def _wake_marked(self) -> None:
        """Wake marked sessions and diverged runs: at the start, and when a replica that may have had them has gone."""
        directory, has_changed = self._directory, True
        while True:
            self._replica_gone, resumes = Latch(), self._resume and not self._environment.drain.begun
            if resumes and has_changed:
                await directory.wake_diverged()
            for name in sorted(await marked_sessions(self._environment)):
                if resumes:
                    directory.session(name).named = True
            await self._replica_gone.wait_at_most(KEEP_AWAKE_SECONDS)
            has_changed = self._replica_gone.is_set


async def marked_sessions(environment: Environment) -> set[str]:
    """The sessions that were kept awake within the last day, and are to be so again. Older marks are removed."""
    marks, now = await environment.journal.values("", AWAKE_MARK), environment.clock.wall()
    if stale := [Put("", name, None) for name, at in marks.items() if float(at) < now - KEEP_AWAKE_SECONDS]:
        await environment.journal.commit(None, *stale)
    return {name.removeprefix(AWAKE_MARK) for name in marks.keys() - {each.name for each in stale}}
