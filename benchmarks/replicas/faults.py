"""The faults. Each one strikes the replica that is in the middle of a tool call, which is held open for it."""

import asyncio
import itertools
import random
import signal
from contextlib import asynccontextmanager

from benchmarks.replicas.fleet import REPLICAS
from tests.support.ray import stat_of

_HOLDING = 10


class Faults:
    def __init__(self, fleet, clients, seed, lease, patience):
        self._fleet = fleet
        self._clients = clients
        self._record = fleet.history.record
        self._chance = random.Random(f"{seed}/faults")
        self._lease = lease
        self._patience = patience
        self._numbers = itertools.count()

    async def round(self, *, short):
        """Drains and restarts with no other fault near them, then each other fault, then two at once."""
        self._record("calm_began")
        for _ in range(1 if short else REPLICAS):
            await self._strike(self.drain)
        self._record("calm_ended")
        single = [self.kill, self.short_pause, self.long_pause, self.link_down, self.answers_dropped, self.database]
        for fault in self._chance.sample(single, len(single)):
            await self._strike(fault)
        if not short:
            await self._strike(self._chance.choice([self.pause_and_kill, self.pause_and_database, self.cut_and_drain]))

    # Each gets the victim's number, and `struck`, to call once the fault is in force.

    async def drain(self, victim, struck):
        drained = self._fleet.ask(process := self._fleet.serving[victim], "drain")
        await self._clients.submit(f"drain.{next(self._numbers)}", "clerk", first=process)
        await asyncio.sleep(0.2)  # other requests go on arriving too
        taken_over = struck()
        await drained
        await self._fleet.stop(victim)
        await asyncio.gather(taken_over(), self._fleet.start(victim))

    async def kill(self, victim, struck):
        await self._fleet.kill(victim)
        await asyncio.gather(struck()(), self._fleet.start(victim))

    async def short_pause(self, victim, struck):
        async with self._paused(victim):
            struck()
            await asyncio.sleep(self._lease * self._chance.uniform(0.2, 0.6))

    async def long_pause(self, victim, struck):
        async with self._paused(victim):
            await struck()()

    async def link_down(self, victim, struck):
        with self._fleet.namespaces[victim].link_down():
            await struck()()

    async def answers_dropped(self, victim, struck):
        with self._fleet.namespaces[victim].answers_dropped():
            await struck()()

    async def database(self, victim, struck):
        await asyncio.to_thread(self._fleet.database.stop, self._chance.choice(["fast", "immediate"]))
        struck()
        await asyncio.sleep(self._lease * self._chance.uniform(0, 1.5))
        await asyncio.to_thread(self._fleet.database.start)

    async def pause_and_kill(self, victim, struck):
        async with self._paused(victim):
            await self.kill((victim + 1) % REPLICAS, struck)

    async def pause_and_database(self, victim, struck):
        async with self._paused(victim):
            await self.database(victim, lambda: None)
            await struck()()

    async def cut_and_drain(self, victim, struck):
        with self._fleet.namespaces[victim].link_down():
            taken_over, other = struck(), (victim + 1) % REPLICAS
            await self._fleet.ask(self._fleet.serving[other], "drain")
            await self._fleet.stop(other)
            await asyncio.gather(taken_over(), self._fleet.start(other))

    async def _strike(self, fault):
        """Returns once the interrupted run has ended and every replica answers again. Raises TimeoutError."""
        async with asyncio.timeout(self._patience):
            await self._interrupt(fault)
            for process in list(self._fleet.serving.values()):
                while "value" not in (await asyncio.shield(self._fleet.ask(process, "ready")) or ()):
                    await asyncio.sleep(0.1)

    async def _interrupt(self, fault):
        run, name = await self._hold()
        since = len(self._fleet.history.events())
        await asyncio.sleep(self._chance.uniform(0, self._lease / 3))  # anywhere between two renewals
        [victim] = [number for number, process in self._fleet.serving.items() if process.name == name]

        def struck():
            """Lets the tool end. Returns a wait for another replica to take the run up, which nobody asks it to."""
            self._record("fault", fault=fault.__name__, process=name, run=run)
            (self._fleet.folder / run).touch()
            return lambda: self._seen(lambda call: call["strand"] == run and call["process"] != name, since)

        async with asyncio.TaskGroup() as group:
            if fault != self.drain:
                group.create_task(self._clients.spend())
                await asyncio.sleep(self._chance.uniform(0, 0.15))  # some of those calls are out, or hold reservations
            await fault(victim, struck)
        await self._clients.result(run)

    async def _hold(self):
        """A run that is in its tool, and the name of its replica."""
        await self._clients.submit(run := f"held.{next(self._numbers)}", "holder")
        try:
            async with asyncio.timeout(self._lease + _HOLDING):
                return run, (await self._seen(lambda call: call["strand"] == run and call["call"] == "tool"))["process"]
        except TimeoutError:  # a replica that loses its lease just before a tool begins leaves the tool uncalled
            (self._fleet.folder / run).touch()
            return await self._hold()

    async def _seen(self, wanted, since=0):
        """The first call that is wanted, once it has begun."""
        while True:
            events = self._fleet.history.events()
            if call := next((each for each in events[since:] if each["kind"] == "began" and wanted(each)), None):
                return call
            since = len(events)
            await asyncio.sleep(0.02)

    @asynccontextmanager
    async def _paused(self, victim):
        process = self._fleet.serving[victim]
        process.child.send_signal(signal.SIGSTOP)
        while stat_of(process.child.pid)[0] != "T":
            await asyncio.sleep(0.001)
        self._record("paused", process=process.name)
        yield
        process.child.send_signal(signal.SIGCONT)
        self._record("resumed", process=process.name)
