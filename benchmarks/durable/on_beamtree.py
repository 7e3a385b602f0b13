"""beamtree with a state folder and its defaults. Its steps are `plain` or `idempotent`, as the argument says."""

import asyncio
import sys

from benchmarks.durable.job import measure
from runtime import Context, Role, Runtime, tool


async def add_one(count: int) -> int:
    return count + 1


async def main(step):
    async def counting(task: str, ctx: Context) -> str:
        count = 0
        for _ in range(int(task)):
            count = await ctx.step(step, count)
        return str(count)

    async def workflow(steps):
        return int(await rt.ask("counter", str(steps)))

    async with Runtime(state_dir="state", roles={"counter": Role(body=counting)}) as rt:
        await measure(workflow)


if __name__ == "__main__":
    asyncio.run(main({"plain": add_one, "idempotent": tool(add_one, idempotent=True)}[sys.argv[1]]))
