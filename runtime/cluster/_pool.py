"""The workers that are ready, and which of them gets what. It outlives the actors that stand for them."""

from __future__ import annotations

import asyncio
from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from registry import Key
from runtime._assembly import Tree
from runtime._keys import RUNTIME_SESSION
from runtime.cluster._link import Link, LinkClosed
from runtime.cluster._protocol import Identity, Topic, ToWorker
from runtime.cluster._setup import Setup
from runtime.errors import BeamtreeError
from runtime.replicas import replica_lost

if TYPE_CHECKING:
    from runtime.cluster._process import WorkerProcess

_SILENT_AFTER = 2.0
_TRIES_TO_START = 3
_MOST_RECENT = 20_000
_LONGEST_NAME = 200


def proxy_key(number: int) -> Key:
    return Key(RUNTIME_SESSION, "_worker", number)


@dataclass(eq=False, slots=True)
class WorkerHandle:
    """The head's record of one incarnation of a worker."""

    number: int
    process: WorkerProcess
    link: Link
    runs: set[str] = field(default_factory=set)
    """Those in its memory."""
    identity: Identity | None = None
    load: int = 0
    silent_for: float = 0.0
    was_listed: bool = False

    @property
    def name(self) -> str:
        return f"worker-{self.number}"

    @property
    def owner(self) -> str:
        """Its name as a replica, once it has started."""
        return self.identity.owner if self.identity else ""

    @property
    def is_silent(self) -> bool:
        """It is paused, blocked or cut off, though not yet for long enough to be given up."""
        return self.silent_for >= _SILENT_AFTER

    async def serve(self, name: str, data: str) -> str:
        try:
            return await self.link.call(ToWorker.serve, name, data)
        except LinkClosed:
            raise replica_lost(self.owner) from None


class RecentSessions:
    """The workers to which the latest sessions were sent. The journal knows the owners of the rest."""

    def __init__(self) -> None:
        self._workers: OrderedDict[str, WorkerHandle] = OrderedDict()

    def get(self, name: str) -> WorkerHandle | None:
        return self._workers.get(name)

    def put(self, name: str, worker: WorkerHandle) -> None:
        if len(name) <= _LONGEST_NAME:  # else the worker will refuse it
            self._workers[name] = worker
            self._workers.move_to_end(name)
        if len(self._workers) > _MOST_RECENT:
            self._workers.popitem(last=False)


class RunsOnWorkers:
    """The runs in the workers' memory. The head hears of them over its links, so it stores no watch for them."""

    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool

    def __contains__(self, run: object) -> bool:
        return self.where(run) is not None

    def where(self, run: object) -> WorkerHandle | None:
        return next((worker for worker in self._pool.ready.values() if run in worker.runs), None)


class WorkerPool:
    """The workers that are ready. Use it on the head's loop; only `ready` may be read from other threads."""

    def __init__(self, tree: Tree, setup: Setup) -> None:
        self.tree = tree
        self.setup = setup
        self.replicas = tree.services.replicas
        self.ready: dict[str, WorkerHandle] = {}
        """By the name on their leases. Replaced, and never changed."""
        self.lost: asyncio.Queue[WorkerHandle] = asyncio.Queue()
        self.sessions = RecentSessions()
        self.runs = self.replicas.watches.local = RunsOnWorkers(self)
        self.watched: Counter[Topic] = Counter()
        self.start_failure: BeamtreeError | None = None
        self._failed_starts: Counter[int] = Counter()
        self._changed = asyncio.Event()
        self._closed = False
        self._progress = tree.services.bus.progress
        self._progress.on_follow = self._follow

    def __contains__(self, worker: WorkerHandle | None) -> bool:
        return worker is not None and worker.owner in self.ready

    def add(self, worker: WorkerHandle) -> None:
        self.ready = {**self.ready, worker.owner: worker}
        self.replicas.calls.direct[worker.owner] = worker.serve
        for topic in self.watched:
            worker.link.cast(ToWorker.watch, topic, True)
        for run in self._progress.followers:
            worker.link.cast(ToWorker.follow, run, True)
        self.replicas.heartbeat_now()  # sessions may be waiting for a worker, and are looked for after a heartbeat
        self._notify()

    def remove(self, worker: WorkerHandle) -> None:
        self.ready = {owner: other for owner, other in self.ready.items() if other is not worker}
        self.replicas.calls.direct.pop(worker.owner, None)
        for run in worker.runs:
            self.replicas.watches.review(run)

    def is_listed(self, worker: WorkerHandle) -> bool:
        """Whether its heartbeats reach the journal. The head may have yet to read a new worker's first."""
        is_listed = worker.owner in self.replicas.others
        worker.was_listed |= is_listed
        return is_listed or not worker.was_listed

    def fail(self, number: int, error: BeamtreeError) -> None:
        """A worker did not start. Ray may have put it on a node that had just died, so a loss gets further tries."""
        self._failed_starts[number] += 1
        if error.kind != "worker_lost" or self._failed_starts[number] >= _TRIES_TO_START:
            self.start_failure = error
            self._notify()

    def close(self) -> None:
        self._closed = True
        self._notify()

    async def wait_started(self, count: int) -> None:
        """Raises what keeps a worker from starting."""
        while len(self.ready) < count:
            if self.start_failure:
                raise self.start_failure
            await self._changed.wait()

    async def wait_any(self) -> None:
        while self._closed or not self.ready:
            if self._closed:
                raise BeamtreeError("stopped", "the daemon has stopped; accepted runs resume when it is started again")
            await self._changed.wait()

    def place(self, session: str | None, owner: str | None = None) -> WorkerHandle:
        """Of those that are ready, the one that has the session, or was last sent it, or else has least to do."""
        known = self.ready.get(owner or ""), self.sessions.get(session or "")
        if (worker := next((each for each in known if each and each in self and self.is_listed(each)), None)) is None:
            worker = min(self.ready.values(), key=lambda each: (each.is_silent, not self.is_listed(each), each.load))
            worker.load += 1  # until its next heartbeat says
        if session:
            self.sessions.put(session, worker)
        return worker

    def replica_for(self, session: str | None) -> str | None:
        """The one to take a session that nobody has: a worker or, if they cannot, one from outside the cluster."""
        other = self.replicas.successor() if self.tree.sessions.draining or not self.ready else None
        return other or (self.place(session).owner if self.ready else None)

    def watch(self, topic: Topic, change: int) -> None:
        before = self.watched[topic]
        self.watched[topic] = after = before + change
        if not after:
            del self.watched[topic]
        if bool(before) != bool(after):
            for worker in self.ready.values():
                worker.link.cast(ToWorker.watch, topic, bool(after))

    def _follow(self, run: str, wanted: bool) -> None:
        for task, draft in list(self._progress.drafts(run).items()):  # no more of them will come
            self._progress.end_draft(run, task, draft)
        for worker in self.ready.values():
            worker.link.cast(ToWorker.follow, run, wanted)

    def _notify(self) -> None:
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()
