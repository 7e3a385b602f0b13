"""The faults. A seed picks some kinds, and each goes on by itself, so they overlap."""

import asyncio
from contextlib import suppress

from actors import ActorError
from runtime import BeamtreeError
from runtime._runtime import tree_of
from runtime.control import operations

from .application import config_of
from .process import ConnectionLost

# Where a process can die, each with the most such points that it passes first.
_POINTS = {"write": 20, "acknowledgement": 20, "turn": 300, "call": 2, "effect": 2, "model call": 4, "answer": 6}


async def die(world):
    process = await world.any_process(started=False)
    for point, most in world.random.sample(sorted(_POINTS.items()), 2):
        process.traps[point] = [world.random.randint(1, most), lambda point=point: process.kill(f"at a {point}")]
    with suppress(TimeoutError):
        await asyncio.wait_for(process.ended.wait(), world.random.uniform(0, 5))
    if not process.is_held:  # let it come back, and find its sessions taken
        process.kill("as it waits")


async def lose_acknowledgement(world):
    process = await world.any_process()
    point = world.random.choice(["lost acknowledgement", "failed write", "lost notice"])
    process.traps[point] = [world.random.randint(1, 10), lambda: world.fault(point, f"{process.name} has a {point}")]


async def kill_actor(world):
    async def kill(rt):
        actors = rt.registry.select()
        keys = sorted(actors, key=str)
        key = world.random.choice([x for x in keys if x.session != "_runtime"] * 3 + keys)
        world.fault("actor killed", f"{key} is killed")
        world.running_process.was_attacked = True
        actors[key].kill()

    await _try(world, kill)


async def command(world):
    async def perform(rt):
        key = str(world.random.choice(sorted(rt.registry.select(), key=str)))
        operation = world.random.choice([operations.Kill, operations.Restart, operations.Restart])(key)
        world.fault("operator's command", f"an operator sends {operation}")
        world.running_process.was_attacked = True
        await tree_of(rt).operations.perform(operation)

    await _try(world, perform)


async def take_storage_away(world):
    world.fault("storage away", f"storage is away for {(seconds := _duration(world))} s")
    world.storage.outages += 1
    try:
        await asyncio.sleep(seconds)
    finally:
        world.storage.outages -= 1
    await asyncio.sleep(seconds)


async def cut_off(world):
    """Storage refuses one process, or says nothing to it."""
    process, how = await world.any_process(), world.random.choice(["is_cut_off", "is_silenced"])
    await _until_at_work(world, process)
    await _for_a_while(world, "cut off", process, how, process.name)


async def pause(world):
    """As SIGSTOP."""
    process = await world.any_process()
    await _until_at_work(world, process)
    await _for_a_while(world, "pause", process.loop, "paused", process.name)


async def fail_provider(world):
    world.model.share_of_faults = world.random.choice([0.2, 0.5, 1])
    try:
        await asyncio.sleep(_duration(world))
    finally:
        world.model.share_of_faults = 0
    await asyncio.sleep(3)


async def reload(world):
    world.fault("reload", "the config is reloaded")
    await _try(world, lambda rt: rt.reload(config_of(world)))
    await asyncio.sleep(2)


async def deploy(world):
    world.version = world.random.randint(1, 3)
    world.fault("new code", f"version {world.version} is deployed")
    await asyncio.sleep(5)


async def drain(world):
    process = await world.any_process()
    world.fault("drain", f"{process.name} is told to stop")
    process.stop()
    await process.ended.wait()
    await asyncio.sleep(3)


async def jump_clock(world):
    process = await world.any_process()
    process.loop.skew = world.random.choice([-40, -3, 0, 3, 40])
    world.fault("clock jump", f"the clock of {process.name} is now {process.loop.skew} s fast")


OTHERS = [
    *(lose_acknowledgement, kill_actor, command, take_storage_away, cut_off, pause),
    *(fail_provider, reload, deploy, drain, jump_clock),
]


async def keep_making(world, fault, mean_pause):
    while not world.healed:  # on Python 3.11, `wait_for` can swallow the cancel
        await asyncio.sleep(world.random.expovariate(1 / mean_pause))
        await fault(world)


async def _until_at_work(world, process):
    """A process mostly waits, and is then hard to harm."""
    reached = asyncio.Event()
    process.traps[world.random.choice(["batch", "call", "effect", "model call"])] = [
        world.random.randint(1, 3),
        reached.set,
    ]
    with suppress(TimeoutError):
        await asyncio.wait_for(reached.wait(), 2)


def _duration(world):
    return world.random.choice([0.05, 0.5, 2, world.lease * 1.5, world.lease * 2.5])


async def _for_a_while(world, kind, target, flag, name):
    world.fault(kind, f"{name} {flag.replace('_', ' ')} for {(seconds := _duration(world))} s")
    setattr(target, flag, True)
    try:
        await asyncio.sleep(seconds)
    finally:
        setattr(target, flag, False)
    await asyncio.sleep(seconds)


async def _try(world, action):
    with suppress(ConnectionLost, BeamtreeError, ActorError):
        await world.try_once(action)
