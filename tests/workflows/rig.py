"""A workflow that is killed and resumed, on virtual time."""

import asyncio
from contextlib import asynccontextmanager

from runtime import Role
from runtime.testing import ScriptedModel
from tests.support.faults import FaultyJournal, runtime_on


@asynccontextmanager
async def life(journal, body, model=None, *, roles=None, **options):
    """One life of a runtime whose role "flow" has that body. It ends as by kill -9."""
    roles = {"flow": body if isinstance(body, Role) else Role(body=body), **(roles or {})}
    async with runtime_on(FaultyJournal(journal), roles=roles, model=model or ScriptedModel([]), **options) as rt:
        yield rt


async def start(rt, task="go", **options):
    return await rt.submit(task, **({"role": "flow"} if "team" not in options else {}), id="r", session="s", **options)


async def settled(run, seconds=1):
    await asyncio.sleep(seconds)
    return await run.report()


def is_parked(rt):
    return not rt.tree.sessions.directory.runs and rt.tree.sessions.directory.parked == 1
