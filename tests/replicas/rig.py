"""Several runtimes on one journal, in this process: on virtual time in memory, or on real time in PostgreSQL."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from actors import ActorDied
from registry import Key
from runtime._assembly import Parts
from runtime._clock import Clock
from runtime._runtime import HostedRuntime
from runtime.config import Config
from runtime.journal import JournalSettings
from runtime.testing import virtual_time
from tests.support.agents import until
from tests.support.faults import NOON, FaultyJournal, storage


class Fleet:
    """Each replica has a task of its own, so they can be stopped in any order."""

    def __init__(self, settings, stack, journal=None):
        self.lease = settings.lease
        self.is_virtual = journal is not None
        self._settings, self._stack, self._journal = settings, stack, journal
        self._lives = {}

    async def start(self, config=None, *, skew=0, **options):
        """A runtime, once it and the others know of each other. Its clock is `skew` seconds fast."""
        config = (config or Config()).model_copy(update={"journal": self._settings})
        wall = Clock().wall
        parts = Parts(journal=self._journal and FaultyJournal(self._journal), clock=Clock(lambda: wall() + skew))
        rt, stop, started = HostedRuntime(config, parts=parts, **options), asyncio.Event(), asyncio.Event()

        async def live():
            with suppress(ActorDied):
                async with rt:
                    started.set()
                    await stop.wait()

        life = asyncio.create_task(live())
        await until(lambda: started.is_set() or life.done())
        if life.done():
            life.result()
        self._lives[rt] = life, stop
        self._stack.push_async_callback(self.kill, rt)
        names = {name_of(each) for each in self._lives}
        await until(lambda: all(names <= {name_of(x), *replicas_of(x).others} for x in self._lives))
        return rt

    async def stop(self, rt):
        """In good order: it drains, and leaves."""
        await rt.drain()
        await self._end(rt)

    async def kill(self, rt):
        """As kill -9: it writes nothing more, and its leases have to run out."""
        if rt in self._lives:
            if self._journal:
                rt.tree.services.journal.die()
            else:
                rt.tree.services.journal._outbox._closed = True
            rt.registry.lookup(Key("_runtime", "_root")).kill()
            await self._end(rt)

    async def _end(self, rt):
        life, stop = self._lives.pop(rt)
        stop.set()
        await life


def replicas_of(rt):
    return rt.tree.services.replicas


def name_of(rt):
    return replicas_of(rt).own.name


async def owner_of(rt, session):
    return await rt.tree.services.journal.owner(session)


@asynccontextmanager
async def fleet_in_memory():
    settings = JournalSettings(lease=15)
    with virtual_time(NOON):
        async with storage(settings) as journal, AsyncExitStack() as stack:
            yield Fleet(settings, stack, journal)


@asynccontextmanager
async def fleet_on(url, lease):
    async with AsyncExitStack() as stack:
        yield Fleet(JournalSettings(url=url, lease=lease), stack)
