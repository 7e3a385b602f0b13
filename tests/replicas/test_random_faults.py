"""Seeded clients use any replica, while others are killed, drained and cut off."""

import asyncio
import itertools
import os
from collections import Counter
from random import Random

import pytest

from registry import Key
from runtime import Limits
from tests.replicas.rig import Link, replicas_of
from tests.replicas.shop import Cart, Shop

COUNT = 12


class World:
    def __init__(self, fleet, seed):
        self.fleet, self.random, self.shop = fleet, Random(seed), Shop()
        self.links, self.users, self.faults = {}, Counter(), Counter()
        self._numbers = itertools.count()

    async def add_replica(self):
        link, limits = Link(self.random), Limits(session_idle=self.random.choice([0.05, 1, 30]))
        options = self.shop.options(f"r{next(self._numbers)}")
        self.links[await self.fleet.start(**options, link=link, limits=limits)] = link

    async def use(self, action):
        """No request is sent twice, so a fault spares the replicas that clients are waiting on."""
        await asyncio.sleep(self.random.choice([0, 0, 0.01, 0.3, 2]))
        rt = self.random.choice(list(self.links))
        self.users[rt] += 1
        try:
            return await action(rt)
        finally:
            self.users[rt] -= 1

    async def make_faults(self):
        while True:
            await asyncio.sleep(self.random.uniform(0, 1))
            rt, kind = self.random.choice(list(self.links)), self.random.choice(["kill", "kill", "drain", "cut"])
            if kind == "drain":
                await rt.drain()
            link = self.links.pop(rt)
            while self.users[rt]:
                await asyncio.sleep(0.001)
            for _ in range(200):  # the worst moment is one at which it serves another's request
                if not replicas_of(rt).calls._serving:
                    await asyncio.sleep(0.005)
            await asyncio.sleep(self.random.uniform(0, 0.03))
            self.faults[kind] += 1
            if kind == "cut":
                link.up.clear()
                await asyncio.sleep(self.random.choice([1, 20]))
                link.up.set()
                self.links[rt] = link
            else:
                await (self.fleet.kill if kind == "kill" else self.fleet.stop)(rt)
                await self.add_replica()

    async def result(self, id):
        async def wait(rt):
            return await (await rt.attach(id)).result()

        return await self.use(wait)


async def take_turns(world, session):
    runs = []
    for n in range(COUNT):
        runs.append(await world.use(lambda rt: rt.submit(f"turn {n}", role="clerk", session=session, on_busy="queue")))  # noqa: B023
    assert [(await world.result(run.id)).status for run in runs] == ["completed"] * COUNT
    messages = (await world.use(lambda rt: rt.transcript(session))).messages
    assert [each.text.rpartition(": ")[2] for each in messages] == [f"turn {n // 2}" for n in range(2 * COUNT)]


async def send_items(world, session):
    run = await world.use(lambda rt: rt.submit(str(COUNT), role="collect", session=session))
    for n in range(COUNT):
        await world.use(lambda rt: rt.send(run.id, f"{session}{n}", topic="item", timeout=None))  # noqa: B023
    wanted = ",".join(f"{session}{n}" for n in range(COUNT))
    while (report := await world.use(lambda rt: rt.tree.sessions.report(run.id))).status == "running":
        pass
    paid = [what for _, what in world.shop.effects if str(what).startswith(session)]
    if report.status == "waiting":
        assert (report.waiting_for[0].kind, paid in ([], [wanted])) == ("outcome_unknown", True)
    else:
        assert (report.output, paid) == (wanted, [wanted])


async def fill_cart(world, session):
    for n in range(COUNT):
        items = await world.use(lambda rt: rt.actor(Key(session, "cart"), Cart).call(Cart.add, str(n), timeout=None))  # noqa: B023
        assert items == [str(each) for each in range(n + 1)]


CLIENTS = [
    (take_turns, "x"),
    (fill_cart, "x"),
    (send_items, "y"),
    (fill_cart, "y"),
    (send_items, "z"),
    (take_turns, "w"),
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", "12"))))
async def test_nothing_is_refused_lost_repeated_or_reordered(virtual_fleet, seed):
    world = World(virtual_fleet, seed)
    for _ in range(3):
        await world.add_replica()
    faults = asyncio.create_task(world.make_faults())
    try:
        async with asyncio.timeout(3000):
            await asyncio.gather(*(client(world, name) for client, name in CLIENTS))
    finally:
        faults.cancel()
        for link in world.links.values():
            link.up.set()
        await asyncio.wait([faults])
    assert faults.cancelled()
    assert world.faults
