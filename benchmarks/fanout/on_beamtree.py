"""beamtree with its defaults and a durable journal. Each subagent is a run with a session of its own."""

import asyncio
from contextlib import asynccontextmanager

from benchmarks.fanout import job
from runtime import ProviderSettings, Role, Runtime

idle = {"stream_idle": job.OPTIONS.stream_idle} if job.OPTIONS.stream_idle else {}
runtime = Runtime(
    state_dir="state",
    model=f"main/{job.MODEL}",
    providers={"main": ProviderSettings(base_url=job.URL, **idle)},
    roles={"worker": Role(tools=[job.lookup])},
)


async def read_streams(events):
    async for _ in events:
        job.counts["events"] += 1


@asynccontextmanager
async def streaming():
    async with runtime:
        with runtime.events(["text"]) as events:
            reader = asyncio.create_task(read_streams(events))
            yield
            reader.cancel()


async def subagent(prompt):
    return (await runtime.run(prompt, role="worker")).output


job.main(subagent, around=streaming())
