"""Runtimes whose journal injects a fault at a chosen commit, and runtimes on virtual time."""

import asyncio
from contextlib import asynccontextmanager, suppress

from actors import ActorDied
from registry import Key, Registry
from runtime._assembly import Parts
from runtime._clock import Clock
from runtime._runtime import HostedRuntime
from runtime.journal import JournalSettings, open_journal
from supervisors import supervise

NOON = 1_800_014_400.0  # of a UTC day


def virtual_clock(start=NOON):
    """For a test marked `looptime`."""
    loop = asyncio.get_running_loop()
    return Clock(lambda: start + loop.time())


def virtual_runtime(config=None, *, clock=None, **options):
    return HostedRuntime(config, parts=Parts(clock=clock or virtual_clock(), threaded=False), **options)


@asynccontextmanager
async def storage():
    """A journal in memory, on virtual time, that outlives the runtimes that use it."""
    registry = Registry()
    opening = open_journal(JournalSettings(), None, registry, now=virtual_clock().now, threaded=False)
    async with opening as journal, supervise(journal.child_spec(), registry):
        yield journal


class FaultyJournal:
    """Passes everything on to a journal, and calls `fault(self)` once the commit numbered `at` is queued."""

    def __init__(self, journal, at=None, fault=None):
        self.commits = 0
        self.dead = asyncio.Event()
        self._journal = journal
        self._at = at
        self._fault = fault
        self._owners = set()

    @property
    def fail_fast(self):
        return self

    @property
    def struck(self):
        return self._at is not None and self.commits >= self._at

    def die(self):
        """As after kill -9: nothing more is written, and nothing is answered."""
        self.dead.set()

    def commit(self, lease, *writes):
        if not self.dead.is_set():
            committed = self._journal.commit(lease, *writes)
            self.commits += 1
            if self.commits == self._at:
                self._fault(self)
        return asyncio.Future() if self.dead.is_set() else committed

    async def open_session(self, session, owner, **options):
        self._owners.add(owner)
        return await self.__getattr__("open_session")(session, owner, **options)

    async def end_leases(self):
        for owner in self._owners:
            await self._journal.expire(owner)

    def __getattr__(self, name):
        return (lambda *_, **__: asyncio.Future()) if self.dead.is_set() else getattr(self._journal, name)


@asynccontextmanager
async def runtime_on(journal, *, clock=None, **options):
    """Leaving the block kills the runtime, and frees its sessions for the next."""
    with suppress(ActorDied):
        async with HostedRuntime(parts=Parts(journal=journal, clock=clock or virtual_clock()), **options) as rt:
            try:
                yield rt
            finally:
                journal.die()
                rt.registry.lookup(Key("_runtime", "_root")).kill()
    await journal.end_leases()


def kill(rt, role):
    """Kill every actor that has the role."""
    for victim in rt.registry.select(role=role).values():
        victim.kill()
