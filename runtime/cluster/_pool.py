"""The workers that are ready, and which of them gets what. It outlives the actors that stand for them."""

from __future__ import annotations

import asyncio
from collections import Counter, OrderedDict
from dataclasses import dataclass
from typing import TYPE_CHECKING

from registry import Key
from runtime._assembly import Tree
from runtime._keys import RUNTIME_SESSION
from runtime.cluster._link import Link
from runtime.cluster._protocol import Identity, Topic, ToWorker
from runtime.cluster._setup import Setup
from runtime.errors import BeamtreeError

if TYPE_CHECKING:
    from runtime.cluster._process import Process

_QUIET_AFTER = 2.0
_TRIES_TO_START = 3
_REMEMBERED = 20_000
_LONGEST_NAME = 200


def member_key(number: int) -> Key:
    return Key(RUNTIME_SESSION, "_worker", number)


@dataclass(eq=False, slots=True)
class Peer:
    """One incarnation of a worker."""

    number: int
    process: Process
    link: Link
    identity: Identity | None = None
    load: int = 0
    silence: float = 0.0

    @property
    def name(self) -> str:
        return f"worker-{self.number}"

    @property
    def quiet(self) -> bool:
        """It is paused, blocked or cut off, though not yet for long enough to be given up."""
        return self.silence >= _QUIET_AFTER


class Recent:
    """Where the latest sessions or runs were sent. The journal knows the rest."""

    def __init__(self) -> None:
        self._peers: OrderedDict[str, Peer] = OrderedDict()

    def get(self, name: str) -> Peer | None:
        return self._peers.get(name)

    def put(self, name: str, peer: Peer) -> None:
        if len(name) <= _LONGEST_NAME:  # else the worker will refuse it
            self._peers[name] = peer
            self._peers.move_to_end(name)
        if len(self._peers) > _REMEMBERED:
            self._peers.popitem(last=False)


class Pool:
    """Use it on the head's loop. Only `ready` may be read from other threads."""

    def __init__(self, tree: Tree, setup: Setup) -> None:
        self.tree = tree
        self.setup = setup
        self.ready: dict[str, Peer] = {}
        """By the name on their leases. Replaced, and never changed."""
        self.lost: asyncio.Queue[Peer] = asyncio.Queue()
        self.sessions = Recent()
        self.runs = Recent()
        self.watched: Counter[Topic] = Counter()
        self.start_failure: BeamtreeError | None = None
        self._failed_starts: Counter[int] = Counter()
        self._changed = asyncio.Event()
        self._closed = False
        self._progress = tree.services.bus.progress
        self._progress.on_follow = self._follow
        self._progress.may_miss = True  # a worker may die between a commit and its word of it

    def __contains__(self, peer: Peer | None) -> bool:
        return bool(peer and peer.identity and peer.identity.owner in self.ready)

    def add(self, peer: Peer) -> None:
        assert peer.identity
        self.ready = {**self.ready, peer.identity.owner: peer}
        for topic in self.watched:
            peer.link.cast(ToWorker.watch, topic, True)
        for run in self._progress.followers:
            peer.link.cast(ToWorker.follow, run, True)
        self._notify()

    def remove(self, peer: Peer) -> None:
        self.ready = {owner: other for owner, other in self.ready.items() if other is not peer}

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

    async def place(self, session: str | None, owner: str | None = None, run: str | None = None) -> Peer:
        """The worker that has the session, or was last sent it or the run, or else has least to do."""
        await self.wait_any()
        known = self.ready.get(owner or ""), self.sessions.get(session or ""), self.runs.get(run or "")
        if (peer := next((each for each in known if each in self), None)) is None:
            peer = min(self.ready.values(), key=lambda each: (each.quiet, each.load))
            peer.load += 1  # until its next heartbeat says
        if run and self.runs.get(run) not in self:
            self.runs.put(run, peer)
        if session:
            self.sessions.put(session, peer)
        return peer

    def watch(self, topic: Topic, change: int) -> None:
        before = self.watched[topic]
        self.watched[topic] = after = before + change
        if not after:
            del self.watched[topic]
        if bool(before) != bool(after):
            for peer in self.ready.values():
                peer.link.cast(ToWorker.watch, topic, bool(after))

    def _follow(self, run: str, wanted: bool) -> None:
        for task, draft in list(self._progress.drafts(run).items()):  # no more of them will come
            self._progress.end_draft(run, task, draft)
        for peer in self.ready.values():
            peer.link.cast(ToWorker.follow, run, wanted)

    def _notify(self) -> None:
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()
