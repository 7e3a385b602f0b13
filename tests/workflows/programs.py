"""Random workflows, and the check that a crash at any write changes nothing that they saw or did.

`python -m tests.workflows.programs 300` checks that many.
"""

import asyncio
import itertools
import logging
import random
import sys
from collections import Counter
from contextlib import suppress
from contextvars import ContextVar

from runtime import Context, OutcomeUnknown, Role, Runtime, UsageError, tool
from runtime.testing import crash_points

LEAVES = ("effect", "effect", "effect", "idempotent", "failing", "sleep", "timer", "receive", "now", "ask")
NODES = ("sequence", "branch", "gather", "group", "race", "cancelling_race", "pool", "timeout")
MESSAGES = 3

place = ContextVar("place")
"""Where in its program a step is. It is no argument, so that many calls are equal."""


def draw(rng, depth=3):
    if depth == 0 or (depth < 3 and rng.random() < 0.3):
        return rng.choice(LEAVES), rng.randrange(2), []
    return rng.choice(NODES), rng.randrange(1, 4), [draw(rng, depth - 1) for _ in range(rng.randrange(2, 4))]


class World:
    """What outlives a crash. Every value that it gives is new, and every delay is drawn afresh."""

    def __init__(self, program, rng):
        self.program, self.rng = program, rng
        self.effects, self.passes, self.values = Counter(), [], itertools.count()

    async def pause(self):
        await asyncio.sleep(self.rng.choice((0, 0, 0.1, 0.2, 0.5)))

    async def effect(self, argument: int) -> int:
        self.effects[place.get()] += 1
        await self.pause()
        return next(self.values)

    async def failing(self, argument: int):
        raise KeyError(await self.effect(argument))

    @tool(idempotent=True)
    async def idempotent(self, argument: int) -> int:
        await self.pause()
        return next(self.values)

    async def child(self, task, ctx: Context):
        place.set(task)
        with suppress(OutcomeUnknown):
            return await ctx.step(self.effect, 0)

    async def flow(self, task, ctx: Context):
        self.passes.append(seen := [])
        await Interpreter(self, ctx, seen).run(self.program, "")

    def runtime(self):
        return Runtime(roles={"flow": Role(body=self.flow), "child": Role(body=self.child)})

    async def drive(self, rt):
        run = await rt.submit("go", role="flow", id="r")
        with suppress(UsageError):  # it has finished
            for n in range(MESSAGES):
                await self.pause()
                await run.send(f"message {n}", topic=f"topic {n % 2}", id=str(n))
        return await run.result()


class Interpreter:
    def __init__(self, world, ctx, seen):
        self.world, self.ctx, self.seen = world, ctx, seen

    async def run(self, node, path):
        kind, n, parts = node
        place.set(path)
        try:
            value = await (getattr(self, kind)(n, parts, path) if parts else self.leaf(kind, n, path))
        except (OutcomeUnknown, TimeoutError, KeyError) as error:
            value = repr(error)
        self.seen.append((path, value))
        return value

    def leaf(self, kind, n, path):
        ctx = self.ctx
        return {
            "sleep": lambda: ctx.sleep(0.2 * n),
            "timer": lambda: asyncio.sleep(0.2 * n),
            "receive": lambda: ctx.receive(f"topic {n}", prompt="Well?" if n else None, timeout=0.6),
            "now": ctx.now,
            "ask": lambda: ctx.ask("child", f"child of {path}"),
        }.get(kind, lambda: ctx.step(getattr(self.world, kind), n))()

    def each(self, parts, path):
        return (self.run(part, f"{path}.{n}") for n, part in enumerate(parts))

    async def sequence(self, n, parts, path):
        return [await each for each in self.each(parts, path)]

    async def branch(self, n, parts, path):
        chosen = await self.ctx.step(self.world.idempotent, n) % len(parts)
        return await self.run(parts[chosen], f"{path}.{chosen}")

    async def gather(self, n, parts, path):
        return await asyncio.gather(*self.each(parts, path))

    async def group(self, n, parts, path):
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(each) for each in self.each(parts, path)]
        return [task.result() for task in tasks]

    async def race(self, n, parts, path, cancels=False):
        tasks = [asyncio.create_task(each) for each in self.each(parts, path)]
        done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        self.seen.append((path, [tasks.index(task) for task in (*done, *pending)]))  # in the sets' own order
        for task in pending if cancels else ():
            task.cancel()
        await asyncio.wait(tasks)
        return next(iter(done)).result()

    async def cancelling_race(self, n, parts, path):
        return await self.race(n, parts, path, cancels=True)

    async def pool(self, n, parts, path):
        jobs, done = asyncio.Queue(), []
        for number, part in enumerate([*parts, parts[-1]]):
            jobs.put_nowait((part, f"{path}.{number}"))

        async def worker(name):
            while not jobs.empty():
                done.append((name, await self.run(*jobs.get_nowait())))

        await asyncio.gather(*map(worker, "ab"))
        return done

    async def timeout(self, n, parts, path):
        async with asyncio.timeout(0.25 * n):
            return await self.sequence(n, parts, path)


async def check(seed):
    """Returns how many crashes that program went through."""
    program, crashes = draw(random.Random(seed)), 0
    for point in crash_points():
        world = World(program, rng := random.Random(f"{seed} {point}"))
        result = await point.run(world.runtime, world.drive, downtime=rng.choice((0, 0, 0.3, 5)), timeout=600)
        crashes, about, last = crashes + point.crashed, (seed, point), world.passes[-1]
        assert result.status == "completed", (about, result.error)
        assert max(world.effects.values(), default=1) == 1, about
        assert all(seen == last[: len(seen)] for seen in world.passes), about
        received = [value for _, value in last if isinstance(value, str) and value.startswith("message")]
        for topic in range(2):
            got = list(dict.fromkeys(int(each[-1]) for each in received if int(each[-1]) % 2 == topic))
            assert got == list(range(topic, MESSAGES, 2))[: len(got)], about
    return crashes


async def main(programs):
    crashes = sum([await check(seed) for seed in range(programs)])
    sys.stdout.write(f"{programs} programs, {crashes} crashes\n")


if __name__ == "__main__":
    logging.disable()  # each crash is logged
    asyncio.run(main(int(sys.argv[1])))
