"""The workloads on plain asyncio: a Task and an unbounded Queue per actor, a Future per call, no timeouts."""

import asyncio

from benchmarks.actors.measure import RING_SIZE, Bench


class Actor:
    def __init__(self):
        self.inbox = asyncio.Queue()
        self.task = asyncio.create_task(self.run())

    async def run(self):
        while True:
            message, reply = await self.inbox.get()
            result = await self.handle(message)
            if reply is not None:
                reply.set_result(result)

    def cast(self, message):
        self.inbox.put_nowait((message, None))

    def call(self, message):
        reply = asyncio.get_running_loop().create_future()
        self.inbox.put_nowait((message, reply))
        return reply


class Counter(Actor):
    count = 0

    async def handle(self, message):
        if message == "inc":
            self.count += 1
        return self.count


class Node(Actor):
    next = done = None

    async def handle(self, hops):
        if hops:
            self.next.cast(hops - 1)
        else:
            self.done.set()


async def stop(actors):
    for actor in actors:
        actor.task.cancel()
    await asyncio.wait([actor.task for actor in actors])


async def population(bench):
    with bench.spawning():
        actors = {("session", "worker", i): Counter() for i in range(bench.actors)}
        await asyncio.sleep(0)  # Every task reaches its first get().
    with bench.timed("stop_all_cpu_ms", 1):
        await stop(actors.values())


async def messaging(bench):
    n, actor = bench.messages, Counter()
    with bench.timed("call_cpu_us", n):
        for _ in range(n):
            await actor.call("get")
    with bench.timed("cast_cpu_us", 5 * n):
        for _ in range(5 * n):
            actor.cast("inc")
        assert await actor.call("get") == 5 * n
    nodes, done = [Node() for _ in range(RING_SIZE)], asyncio.Event()
    for i, node in enumerate(nodes):
        node.next, node.done = nodes[(i + 1) % RING_SIZE], done
    await asyncio.sleep(0)
    with bench.timed("ring_cpu_us", n):
        nodes[0].cast(n)
        await done.wait()
    await stop([actor, *nodes])


async def main():
    bench = Bench("asyncio")
    for workload in (population, messaging):
        for _ in bench.rounds:
            await workload(bench)
    bench.report()


if __name__ == "__main__":
    asyncio.run(main())
