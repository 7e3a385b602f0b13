"""Several runtimes on one journal, in this process: on virtual time in memory, or on real time in PostgreSQL."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from actors import ActorDied
from registry import Key
from runtime._assembly import Parts
from runtime._clock import Clock
from runtime._runtime import HostedRuntime
from runtime.config import Config
from runtime.journal import JournalSettings, relayed_journal
from runtime.testing import virtual_time
from tests.support.faults import NOON, FaultyJournal, storage
from tests.support.waiting import until


class Link:
    """A way to the journal that takes a random time, and on which nothing passes while it is not `up`."""

    def __init__(self, random):
        self.up = asyncio.Event()
        self.up.set()
        self._random = random

    def to(self, journal):
        async def send(batch):
            await self._pass()
            answer = await journal.run_batch(batch)
            await self._pass()
            return answer

        def listen(name, hear):
            later = asyncio.get_running_loop().call_later
            return journal.listen(name, lambda notices: self.up.is_set() and later(self._delay(), hear, notices))

        return relayed_journal(send, listen=listen)

    async def _pass(self):
        await asyncio.sleep(self._delay())
        await self.up.wait()

    def _delay(self):
        return self._random.choice([0, 0.001, 0.003, 0.02])


class Fleet:
    """Each replica has a task of its own, so they can be stopped in any order."""

    def __init__(self, settings, stack, journal=None):
        self.lease = settings.lease
        self.is_virtual = journal is not None
        self._settings, self._stack, self._journal = settings, stack, journal
        self._lives = {}

    async def start(self, config=None, *, skew=0, link=None, **options):
        """A runtime, once it and the others know of each other. Its clock is `skew` seconds fast.

        In memory, it may reach the journal through a `Link`.
        """
        journal = await self._stack.enter_async_context(link.to(self._journal)) if link else self._journal
        config = (config or Config()).model_copy(update={"journal": self._settings})
        wall = Clock().wall
        parts = Parts(journal=journal and FaultyJournal(journal), clock=Clock(lambda: wall() + skew))
        rt, stop, started = HostedRuntime(config, parts=parts, **options), asyncio.Event(), asyncio.Event()

        async def live():
            with suppress(ActorDied):
                async with rt:
                    started.set()
                    await stop.wait()

        life = asyncio.create_task(live())
        self._stack.push_async_callback(asyncio.wait, [life])
        self._stack.callback(life.cancel)  # in case this start is cancelled
        await until(lambda: started.is_set() or life.done())
        if life.done():
            life.result()
        self._lives[rt] = life, stop
        self._stack.push_async_callback(self.kill, rt)
        names = {name_of(each) for each in self._lives}
        await until(lambda: link or all(names <= {name_of(x), *replicas_of(x).others} for x in self._lives))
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

    def query(self, sql):
        """The rows of a journal in memory."""
        return self._journal._store.db.query(sql)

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
async def fleet_in_memory(start=NOON):
    settings = JournalSettings(lease=15)
    with virtual_time(start):
        async with storage(settings) as journal, AsyncExitStack() as stack:
            yield Fleet(settings, stack, journal)


@asynccontextmanager
async def fleet_on(url, lease):
    async with AsyncExitStack() as stack:
        yield Fleet(JournalSettings(url=url, lease=lease), stack)


async def take_session(rt, session):
    """Before its first run, which any replica that has a heartbeat just then may take up."""
    await rt.tree.sessions.directory.act_on_session(session, lambda _: asyncio.sleep(0))
