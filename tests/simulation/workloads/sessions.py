"""Several runs in one session or account: turns, steers, suppression and budgets."""

import asyncio

from runtime import Limits, Team

from ..application import QUEUED
from ..runs import check_answer, finish, submit
from .agents import start


async def turns(world):
    """More are sent than the queue holds."""
    session, jobs, endings = world.new_name("chat"), [], []
    for _ in range(QUEUED + 2):
        script = world.random.choice([["look"], ["pay"], ["refund"]])
        jobs.append(await start(world, script=script, session=session, on_busy="queue"))
        [[unfinished]] = world.storage.query(
            "SELECT count(*) FROM runs WHERE session = ? AND finished_at IS NULL", session
        )
        world.require(unfinished <= QUEUED + 1, "bounds", f"{session} has {unfinished} unfinished runs")
        endings.append(asyncio.ensure_future(finish(world, jobs[-1])))
    completed = []
    for job, result in zip(jobs, await asyncio.gather(*endings), strict=True):
        check_answer(world, job, result)
        if result.status == "completed":
            completed.append(f"job {job}")
            seen = [each for each in world.model.heard[result.output] if each in completed]
            world.require(seen == completed, "turns", f"{job} saw {seen}, and not {completed}")


async def steers(world):
    """Each enters the conversation once: in the run at work, or as a turn of its own."""
    session = world.new_name("chat")
    first = await start(world, script=["look", "look"], session=session)
    names = [world.new_name("steer") for _ in range(2)]
    for name in names:
        await world.pause()
        await submit(world, name, f"also {name}", role="clerk", session=session, on_busy="steer")
    results = await asyncio.gather(*(finish(world, id) for id in [first, *names]))
    last = await start(world, script=["look"], session=session, on_busy="queue")
    results.append(await finish(world, last))
    if all(each.status == "completed" for each in results):
        heard = sorted(each for each in world.model.heard[results[-1].output] if each.startswith("also"))
        world.require(heard == sorted(f"also {x}" for x in names), "turns", f"{session} has the steers {heard}")


async def interrupt(world):
    session = world.new_name("chat")
    first = await start(world, session=session)
    await world.pause()
    second = await start(world, session=session, on_busy="interrupt")
    await asyncio.gather(finish(world, first, may_end_with=["cancelled"]), finish(world, second))


async def operator_suppresses(world):
    session = world.new_name("paused")
    await finish(world, await start(world, script=["look"], session=session))
    await world.request(lambda rt: rt.suppress(session, "clerk", "not now"), f"suppresses in {session}")
    await world.pause()
    job = await start(world, session=session)
    result = await finish(world, job, may_end_with=["suppressed"])
    world.require(result.error and not world.model.billed[job], "suppression", f"{job} worked while suppressed")


async def boss_suppresses(world):
    job = world.new_name("layers")
    world.model.suppressors.add(f"{job}.boss")
    members = [{"role": role, "subtask": f"job {job}.{role}"} for role in ("boss", "clerk")]
    await submit(world, job, f"job {job}", team=Team(roles=members, order="layered"))
    boss, clerk = (await finish(world, job, may_end_with=["no_answer"])).members or (None, None)
    if boss and boss.status == "completed":
        held = clerk.status == "suppressed" and not world.model.billed[f"{job}.clerk"]
        world.require(held, "suppression", f"the clerk of {job} is {clerk.status}")


async def budget(world):
    """Runs side by side ask for more calls than there are."""
    name, most = world.new_name("budget"), world.random.randint(2, 7)
    if world.random.random() < 0.5:
        options = {"account": name, "limits": Limits(steps_per_day=most)}
    else:
        options = {"session": name, "limits": Limits(steps_per_session=most)}
    jobs = [await start(world, script=["look", "pay"], **options) for _ in range(3)]
    await asyncio.gather(*(finish(world, job, may_end_with=["budget_exceeded"]) for job in jobs))
    billed = sum(world.model.billed[job] for job in jobs)
    world.require(billed <= most, "budgets", f"{name} allows {most} calls, and was billed {billed}")
