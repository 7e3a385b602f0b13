"""The workloads on beamtree. Every actor is supervised and registered, and has the default options."""

import asyncio
import gc
import logging

from actors import Actor
from benchmarks.actors.measure import RING_SIZE, Bench
from registry import Key, Registry
from supervisors import ChildSpec, DynamicSupervisor, start_child, supervise

RESTARTS = 500


class Counter(Actor):
    count = 0

    async def get(self):
        return self.count

    async def inc(self):
        self.count += 1

    async def crash(self):
        raise RuntimeError("crash")


class Initialised(Counter):
    def __init__(self):
        self.count = None

    async def init(self):
        self.count = 0


class Node(Actor):
    async def wire(self, following, done):
        self.next, self.done = following, done

    async def token(self, hops):
        if hops:
            await self.next.cast(Node.token, hops - 1)
        else:
            self.done.set()


def supervisor(registry=None):
    return supervise(DynamicSupervisor.spec(Key("session", "supervisor"), max_restarts=1_000_000), registry)


async def populate(root, indexes, cls=Counter):
    for index in indexes:
        await start_child(root, ChildSpec(cls, Key("session", "worker", index)))


async def population(bench):
    async with supervisor() as root:
        with bench.spawning():
            await populate(root, range(bench.actors))
        with bench.timed("stop_all_cpu_ms", 1):
            await root.stop()
    async with supervisor() as root:
        gc.collect()
        with bench.timed("spawn_init_cpu_us", bench.actors):
            await populate(root, range(bench.actors), Initialised)


async def messaging(bench):
    n, registry, key = bench.messages, Registry(), Key("session", "counter")
    async with supervisor(registry) as root:
        counter = await start_child(root, ChildSpec(Initialised, key))
        with bench.timed("call_cpu_us", n):
            for _ in range(n):
                await counter.call(Counter.get)
        with bench.timed("cast_cpu_us", 5 * n):
            for _ in range(5 * n):
                await counter.cast(Counter.inc)
            assert await counter.call(Counter.get) == 5 * n
        nodes = [await start_child(root, ChildSpec(Node, Key("session", "node", i))) for i in range(RING_SIZE)]
        done = asyncio.Event()
        for i, node in enumerate(nodes):
            await node.call(Node.wire, nodes[(i + 1) % RING_SIZE], done)
        with bench.timed("ring_cpu_us", n):
            await nodes[0].cast(Node.token, n)
            await done.wait()
        with bench.timed("restart_cpu_us", RESTARTS):
            for _ in range(RESTARTS):
                doomed = registry.lookup(key)
                await doomed.cast(Counter.crash)
                await doomed.wait()
                assert await registry.via(key, Counter).call(Counter.get) == 0


async def main():
    logging.getLogger("beamtree").setLevel(logging.CRITICAL)
    bench = Bench("beamtree")
    for workload in (population, messaging):
        for _ in bench.rounds:
            await workload(bench)
    bench.report()


if __name__ == "__main__":
    asyncio.run(main())
