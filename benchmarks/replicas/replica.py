"""One replica: a program that embeds the runtime, as a web app's worker would, and uses only its public API."""

import asyncio
import sys

import structlog

from benchmarks.replicas import shop
from benchmarks.replicas.pipes import serve
from runtime import Limits


class Operations:
    def __init__(self, rt):
        self._rt = rt

    async def ready(self):
        await self._rt.runs(limit=1)

    async def drain(self):
        return await self._rt.drain()

    async def submit(self, run, task, limits=None, **options):
        return (await self._rt.submit(task, id=run, limits=limits and Limits(**limits), **options)).id

    async def result(self, run):
        return _ending(await (await self._rt.attach(run)).result())

    async def cancel(self, run):
        return _ending(await (await self._rt.attach(run)).cancel())

    async def retry(self, run):
        return (await (await self._rt.attach(run)).retry()).id

    async def approval(self, run):
        async for event in (await self._rt.attach(run)).events(["approval_requested"], after=0):
            return event.data["call_id"]
        return None

    async def decide(self, run, call, approve):
        handle = await self._rt.attach(run)
        await (handle.approve if approve else handle.deny)(call)

    async def events(self, run):
        return [event.type async for event in (await self._rt.attach(run)).events(after=0)]

    async def send(self, run, message, topic, id):
        await self._rt.send(run, message, topic=topic, id=id, timeout=None)

    async def call(self, ledger, sender, n):
        return await self._ledger(ledger).call(shop.Ledger.add, sender, n, id=f"{sender}/{n}", timeout=None)

    async def cast(self, ledger, sender, n):
        await self._ledger(ledger).cast(shop.Ledger.add, sender, n, id=f"{sender}/{n}", timeout=None)

    async def note(self, ledger, sender, wait):
        via = self._ledger(ledger)
        await (via.call if wait else via.cast)(shop.Ledger.note, sender, 0, timeout=None)

    async def read(self, ledger):
        return await self._ledger(ledger).call(shop.Ledger.read, timeout=None)

    async def forget(self, session):
        await self._rt.forget(session)

    async def transcript(self, session):
        return [turn.run for turn in (await self._rt.transcript(session)).turns]

    async def firings(self):
        return [run.id for run in await self._rt.runs(role="tick", limit=1000)]

    def _ledger(self, number):
        return self._rt.actor(shop.ledger(number), shop.Ledger)


def _ending(result):
    return {"status": result.status, "output": result.output, "error": result.error and result.error.kind}


async def main(day_limit):
    processors = structlog.processors
    structlog.configure(
        [processors.add_log_level, processors.TimeStamper(), processors.format_exc_info, processors.JSONRenderer()],
        logger_factory=structlog.PrintLoggerFactory(sys.stderr),
    )
    async with shop.runtime(float(day_limit)) as rt:
        await serve(Operations(rt))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
