"""Which replicas are alive. Each keeps a row in the journal, which lasts as a lease does."""

from __future__ import annotations

import asyncio
import math
import os
import random
from collections.abc import Callable, Set

from pydantic import Field

from runtime._clock import Clock
from runtime._signals import Condition, Latch
from runtime._values import Value
from runtime.journal import MEMBERS, MISSED, Journal
from runtime.replicas._notices import Notices

_AS_LETTERS = b"abcdefghijklmnopqrstuvwxyz234567" * 8
_PAST_EXPIRY = 0.01
_LEAST_PAUSE = 0.02
_FIRST_HEARTBEAT = 5.0


def new_name(prefix: str) -> str:
    return f"{prefix}-{os.urandom(12).translate(_AS_LETTERS).decode()}"


class Replica(Value):
    """What a replica says of itself. Other versions read it, so a field may be added, with a default, but not changed.

    Attributes:
        name: On its leases. It is new at each start.
        resumes: It takes up the sessions that others leave.
        offers: The roles, teams and durable actors that it has, each named as a run's `target`.
        limits: The providers and keys of whose configured limits it takes a share, each as a digest.
        schedules: Those that it fires, each with its timing and the moment since when it has had that.
        full: It has as many runs at work as it may.
        sessions: How many it held at the last heartbeat.
        head: In a cluster, the name of its head. The head has its own name here, and takes no session.
    """

    name: str
    host: str
    pid: int
    started_at: float
    resumes: bool = False
    draining: bool = False
    offers: tuple[str, ...] = ()
    limits: tuple[str, ...] = ()
    schedules: dict[str, tuple[str, float]] = Field(default_factory=dict)
    full: bool = False
    sessions: int = 0
    head: str | None = None


class LeaseTerm:
    """The time for which this process's leases are sure to last. After a pause, they may be lost unnoticed."""

    def __init__(self) -> None:
        self._until = math.inf
        self._renewed = Condition()

    def extend(self, until: float) -> None:
        """Call it once the sessions that have passed to others are marked as lost."""
        self._until = until
        self._renewed.notify()

    def is_overdue(self, clock: Clock) -> bool:
        return clock.now() >= self._until

    async def wait_current(self, clock: Clock) -> None:
        """Returns without yielding, unless a renewal is overdue."""
        while self.is_overdue(clock):
            await self._renewed.wait()


class Members:
    """The live replicas. Use it on the runtime's loop; any thread may read `own` and `others`, which are replaced.

    Attributes:
        shared: Other runtimes may use the journal.
        others: The live ones by name, as of the last heartbeat.
        head_drains: This worker's head has told it so, which may be before the head's row says it.
        on_heartbeat: Called after each, with whether the others may have taken this replica for dead before it.
        lapses: How many times that has been so.
    """

    def __init__(self, journal: Journal, clock: Clock, notices: Notices, *, shared: bool) -> None:
        host, pid = os.uname().nodename, os.getpid()
        self.shared = shared
        self.own = Replica(name=new_name(f"{host}-{pid}"), host=host, pid=pid, started_at=clock.now())
        self.others: dict[str, Replica] = {}
        self.head_drains = False
        self._listed = Latch()
        self.on_heartbeat: list[Callable[[bool], object]] = []
        self.lapses = 0
        self.lease_term = LeaseTerm()
        self._journal = journal
        self._clock = clock
        self._due = Latch()
        self._first_expiry = math.inf
        notices.listen(MEMBERS, lambda name: None if name == self.own.name else self.heartbeat_now())
        notices.listen(MISSED, self.heartbeat_now)

    def update(self, **facts: object) -> None:
        """Change what this replica says of itself. The others hear of it at once."""
        if (own := self.own.model_copy(update=facts)) != self.own:
            self.own = own
            self.heartbeat_now()

    @property
    def has_peers(self) -> bool:
        """Whether any other is alive, apart from those of its own cluster."""
        return any(each.head is None or each.head != self.own.head for each in self.others.values())

    def heartbeat_now(self) -> None:
        """Bring the next heartbeat forward."""
        if self.shared:
            self._due.set()

    def successor(self, needs: Set[str] = frozenset()) -> str | None:
        """Another replica that would take a session with those needs; if it can, one with room, under the same head."""
        able = [x for x in self.others.values() if self._takes_sessions(x) and needs <= set(x.offers)]
        able = [x for x in able if not x.full] or able
        return random.choice([x for x in able if x.head and x.head == self.own.head] or able).name if able else None

    def _takes_sessions(self, replica: Replica) -> bool:
        """A head's workers all stop with it, so none of them takes over from another once it drains or has died."""
        head = self.own if replica.head == self.own.name else self.others.get(replica.head or replica.name)
        if head is None or head.draining or (self.head_drains and replica.head == self.own.head):
            return False
        return replica.resumes and not replica.draining

    async def renew(self) -> set[str]:
        """Keep this replica and its leases alive for another period. Returns the sessions that are still its own."""
        if not self.shared:
            return await self._journal.renew(self.own.name)
        self._due, name = Latch(), self.own.name
        facts = self.own.model_dump_json(exclude_defaults=True)
        members, held = await asyncio.gather(self._journal.heartbeat(name, facts), self._journal.renew(name))
        self.others = {
            each.name: Replica.model_validate_json(each.facts).model_copy(update={"sessions": each.sessions})
            for each in members.others
        }
        self._first_expiry = self._clock.now() + min((each.seconds_left for each in members.others), default=math.inf)
        self.lapses += (lapsed := members.lapsed and self._listed.is_set)
        for listener in self.on_heartbeat:
            listener(lapsed)
        self._listed.set()
        return held

    async def wait_listed(self) -> None:
        """Until the first heartbeat, so that the others are known; unless storage is away."""
        if self.shared:
            await self._listed.wait_at_most(_FIRST_HEARTBEAT)

    async def wait_due(self, latest: float) -> None:
        """Until that moment, or until the replicas have changed, or one may have died."""
        await self._due.wait_at_most(max(min(latest, self._first_expiry + _PAST_EXPIRY) - self._clock.now(), 0))
        if self._due.is_set:
            await asyncio.sleep(_LEAST_PAUSE)  # when many start together, one heartbeat hears of them all
