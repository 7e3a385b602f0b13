"""One seed, from the first start to the last check."""

import asyncio

from . import faults, oracles
from .workloads import WORKLOADS
from .world import World

NAMES = [each.__name__ for each in (*WORKLOADS, *faults.OTHERS)]
_LONGEST_STORM = 300
_TIME_TO_RECOVER = 400
_WORLDS = []  # freeing one would run the `finally` blocks of its killed processes


def simulate(seed, only=(), replicas=None):
    """The same seed gives the same outcome, line for line. Call it in a process that then ends with `os._exit`.

    Workloads or faults that `only` names take the place of those that the seed draws.
    """
    _WORLDS.append(world := World(seed, replicas))
    world.run(_main(world, only))
    return world.outcome


def warm_up():
    """Do the imports and build the schemas that each fork would else do again."""
    _WORLDS.append(world := World(0))
    world.run(_try_each_workload(world))


async def _try_each_workload(world):
    world.schedule = {"overlap": "allow"}
    _WORLDS.append(asyncio.create_task(world.keep_one_running()))
    await asyncio.gather(*(workload(world) for workload in WORKLOADS))


async def _main(world, only):
    random = world.random
    kinds = _named(faults.OTHERS, only) or random.sample(faults.OTHERS, random.randint(0, 6))
    workloads = _named(WORKLOADS, only) or random.sample(WORKLOADS, random.randint(1, 5))
    if random.random() < 0.2:
        overlap, missed = random.choice(["skip", "queue", "allow", "cancel"]), random.choice(["latest", "skip", "all"])
        world.schedule = {"overlap": overlap, "missed": missed}
    drawn = ", ".join(each.__name__ for each in (*workloads, *kinds))
    world.note(
        f"{world.replicas} replicas, lease {world.lease} s, idle {world.session_idle} s, {world.schedule}: {drawn}"
    )

    async with asyncio.TaskGroup() as group:
        lasting = [group.create_task(world.keep_one_running()) for _ in range(world.replicas)]
        lasting.append(group.create_task(oracles.keep_dumping(world)))
        storm = [group.create_task(faults.keep_making(world, each, random.choice([0.5, 2, 6]))) for each in kinds]
        storm.append(group.create_task(faults.keep_making(world, faults.die, random.choice([0.001, 0.001, 0.05, 0.5]))))
        clients = [group.create_task(_client(world, workloads)) for _ in range(random.randint(1, 3))]

        deaths = random.randint(5, 50)
        while world.outcome.counts["fault: death"] < deaths and world.now < _LONGEST_STORM:
            await asyncio.sleep(1)
        _heal(world, storm)

        checks = group.create_task(_check(world, clients))
        if not (await asyncio.wait([checks], timeout=_TIME_TO_RECOVER))[0]:
            await oracles.explain_standstill(world)
        for task in lasting:
            task.cancel()


def _named(functions, names):
    return [each for each in functions if each.__name__ in names]


async def _client(world, workloads):
    while not world.healed:
        workload = world.random.choice(workloads)
        world.at_work[asyncio.current_task()] = workload.__name__
        await workload(world)
        del world.at_work[asyncio.current_task()]
        world.count(f"workload: {workload.__name__}")


def _heal(world, storm):
    world.note("the faults end")
    world.healed = True
    for task in storm:
        task.cancel()
    for process in world.processes:
        process.traps.clear()


async def _check(world, clients):
    await asyncio.wait(clients)
    if world.schedule:
        await oracles.check_schedule(world)
    await oracles.check_end(world)
    if not world.schedule:
        await oracles.check_idle(world)
