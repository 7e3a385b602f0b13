"""Workflows that sleep and durable actors that are idle: their memory, and what it costs to wake one."""

import asyncio
import random
import time
from statistics import median

from pydantic import BaseModel

from actors.lowlevel import process_of
from benchmarks.waiting import IN_HAND, WARM_UP, megabytes, wait_asleep
from registry import Key
from runtime import Context, DurableActor, Limits, Role, Runtime

WOKEN = 200
IDLE = 0.1  # `session_idle`, so that few are in memory at once, and the warm-up leaves little free memory to fill


async def add_one(count: int) -> int:
    return count + 1


async def sleeper(task: str, ctx: Context) -> str:
    await ctx.step(add_one, 0)
    await ctx.sleep("2d")
    return task


async def counter(task: str, ctx: Context) -> str:
    count = 0
    for _ in range(int(task)):
        count = await ctx.step(add_one, count)
    await ctx.receive()
    return str(count)


class Total(BaseModel):
    amount: int = 0


class Account(DurableActor[Total]):
    async def add(self, amount: int) -> int:
        self.state.amount += amount
        return self.state.amount


def runtime_in(folder):
    roles = {"sleeper": Role(body=sleeper), "counter": Role(body=counter)}
    return Runtime(state_dir=folder, roles=roles, actors={"account": Account}, limits=Limits(session_idle=IDLE))


class Workflows:
    @staticmethod
    async def make(rt, number):
        await rt.submit("Sleep.", role="sleeper", id=f"run-{number}")

    @staticmethod
    async def is_intact(rt, number):
        report = await (await rt.attach(f"run-{number}")).report()
        return (report.status, report.agents[0].steps) == ("running", 2)


class Actors:
    @staticmethod
    async def make(rt, number):
        await rt.actor(Key(f"s{number}", "account"), Account).call(Account.add, number, timeout=None)

    @staticmethod
    async def is_intact(rt, number):
        return await rt.actor(Key(f"s{number}", "account"), Account).call(Account.add, 1) == number + 1


async def _leave_resting(rt, kind, numbers):
    """A few hundred at a time, as they would come over days."""
    waker = process_of(rt.registry.lookup(Key("_runtime", "_resumer"))).actor  # it counts the sessions in line too
    for start in range(0, len(numbers), IN_HAND):
        await asyncio.gather(*(kind.make(rt, number) for number in numbers[start : start + IN_HAND]))
        while waker.describe()["sessions"] > IN_HAND:
            await asyncio.sleep(0.01)
    await wait_asleep(rt)


async def memory(folder, kind, count):
    async with runtime_in(folder) as rt:
        await _leave_resting(rt, kind, range(-WARM_UP, 0))
        before = megabytes()
        await _leave_resting(rt, kind, range(count))
        extra = megabytes() - before
        intact = [await kind.is_intact(rt, n) for n in random.Random(0).sample(range(count), min(WOKEN, count))]
    return {"before_mb": before, "extra_mb": extra, "wrong": intact.count(False)}


async def waking(folder, lengths, rounds):
    """For each length of history, the median ms of CPU from a message for a parked run to its result."""
    costs = {steps: [] for steps in lengths}
    async with runtime_in(folder) as rt:
        runs = [(steps, await rt.submit(str(steps), role="counter")) for _ in range(rounds) for steps in lengths]
        await asyncio.sleep(IDLE)
        await wait_asleep(rt)
        for steps, run in runs:
            began = time.process_time()
            await run.send("Go on.")
            assert (await run.result()).output == str(steps)
            costs[steps].append(1000 * (time.process_time() - began))
            await wait_asleep(rt)
    return [median(costs[steps]) for steps in lengths]
