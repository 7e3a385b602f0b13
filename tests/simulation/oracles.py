"""The checks that belong to no one client: on dumps throughout, and on all that is left at the end."""

import asyncio
import re
from contextlib import suppress
from datetime import UTC, datetime

from runtime._runtime import tree_of
from runtime.control import operations

from .application import PERIOD
from .process import ConnectionLost
from .runs import finish, on_run
from .scheduler import NOON

_DUMP_SECONDS = 10
_LONGEST_WAIT = 50  # more than a clock can be fast
_INSTANT = re.compile(r"tick@([\d:T-]+Z)")


async def keep_dumping(world):
    """A dump answers whatever is broken, and shows no mailbox past its bound."""

    async def dump(rt):
        process, began = world.running_process, world.now
        if not tree_of(rt).root.alive:
            return
        rows = (await tree_of(rt).operations.perform(operations.Dump()))["actors"]
        took = world.now - began
        is_prompt = took < _DUMP_SECONDS or world.outcome.counts["fault: pause"]
        world.require(is_prompt, "dump", f"{process.name} took {took:.0f} s for a dump")
        world.count("dumps")
        for row in rows:
            if row["role"] in ("clerk", "flow") and row.get("capacity"):
                world.require(row["mailbox"] <= row["capacity"], "bounds", f"a mailbox is overfull: {row}")
            if row["status"] in ("waiting", "sleeping", "receiving", "delegating"):
                world.require(row["waiting_on"], "dump", f"a dump does not say what this waits for: {row}")

    while True:
        await asyncio.sleep(world.random.expovariate(1 / 8))
        with suppress(ConnectionLost):
            await world.request(dump)


async def check_schedule(world):
    """Each instant from the first to the last has one run, or was logged as skipped."""
    ids = [id for [id] in world.storage.query("SELECT id FROM runs WHERE id LIKE 'tick@%'")]
    fired = {_instant(id) for id in ids}
    for line in world.skipped:
        if instants := [_instant(each[0]) for each in _INSTANT.finditer(line)]:
            fired.update(range(min(instants), max(instants) + 1, PERIOD))
    queued = world.storage.query("SELECT value FROM session_values WHERE name LIKE 'schedule%'")
    fired.update(_instant(each[0]) for [value] in queued for each in _INSTANT.finditer(value or ""))
    missing = set(range(min(fired), max(fired), PERIOD)) - fired if fired else ()
    world.require(not missing, "schedules", f"no run and no log line for the firings at {sorted(missing)}")
    for id in ids:
        if (await finish(world, id, may_end_with=["cancelled"])).status == "completed":
            world.require(world.effects[id] == 1, "schedules", f"{id} completed without its effect")


def _instant(id):
    return int(datetime.strptime(id, "tick@%Y-%m-%dT%H:%M:%SZ").replace(tzinfo=UTC).timestamp())


async def check_end(world):
    """Results stay as they were first told, what was forgotten is gone, and nothing is left at work."""
    for id, first in list(world.results.items()):
        now = await on_run(world, id, lambda run: run.result())
        is_same = (now.status, now.output, now.error) == (first.status, first.output, first.error)
        world.require(is_same, "results", f"{id} was {first.status}, and is now {now.status}")
    for row in world.storage.rows_with("secret") if world.outcome.counts["workload: forget"] else ():
        world.fail("erasure", f"the journal has a row that was forgotten: {row}")
    sql = "SELECT id FROM runs WHERE finished_at IS NULL AND id NOT LIKE '_actor:%' AND id NOT LIKE 'tick@%'"
    world.require(not (left := world.storage.query(sql)), "lost work", f"nobody submitted {left}")


async def check_idle(world):
    """With no work left, no session keeps an actor or a lease, unless it has a suppression to show."""

    async def awake(rt):
        return [str(key) for key in rt.registry.select() if not key.session.startswith(("_runtime", "paused"))]

    await asyncio.sleep(world.session_idle + 3 * world.lease + _LONGEST_WAIT)
    for process in [each for each in world.processes if each.rt]:
        with suppress(ConnectionLost):
            world.require(not (left := await process.request(awake)), "bounds", f"{process.name} still has {left}")
    held = world.storage.query(
        "SELECT session FROM sessions WHERE session NOT LIKE 'paused%' AND owner IS NOT NULL AND expires_at > ?",
        NOON + world.now,
    )
    world.require(not held, "bounds", f"{held} still have owners")


async def explain_standstill(world):
    async def dump(rt):
        return (await tree_of(rt).operations.perform(operations.Dump()))["actors"]

    for process in list(world.processes):
        with suppress(Exception):
            for row in await asyncio.wait_for(process.request(dump), _DUMP_SECONDS):
                world.note(f"dump of {process.name}: {row['key']} {row['status']}, on {row['waiting_on']}")
    unfinished = [id for [id] in world.storage.query("SELECT id FROM runs WHERE finished_at IS NULL")]
    world.fail("lost work", f"{list(world.at_work.values())} never ended; the unfinished runs are {unfinished[:20]}")
