"""Single agents: tools, approvals, delegation, messages, cancels, retries, forks and streams."""

import asyncio
from itertools import pairwise

from runtime import BeamtreeError

from ..application import DEPTH, STEPS_PER_AGENT
from ..model import LONG
from ..runs import cancel_then_retry, check_answer, finish, on_run, submit

_ROUNDS = ["pay", "pay", "both", "look", "refund", "fail", "pay_twice", "append"]


def write_script(world, job, *, depth=1):
    """Also those of its subagents, to that depth."""
    kinds = _ROUNDS + ["delegate"] * 2 * (depth > 0)
    script = world.model.scripts[job] = world.random.choices(kinds, k=world.random.randint(0, 3))
    for n, kind in enumerate(script):
        for child in "ab" * (kind == "delegate"):
            write_script(world, f"{job}.{n}.{child}", depth=depth - 1)


async def start(world, prefix="agent", *, script=None, **options):
    job = world.new_name(prefix)
    write_script(world, job)
    if script:
        world.model.scripts[job] = script
    await submit(world, job, f"job {job}", role="clerk", **{"session": f"s-{job}", **options})
    return job


async def agent(world):
    job = await start(world)
    check_answer(world, job, result := await finish(world, job))
    lines = (await world.request(lambda rt: rt.files(result.session))).get("log", "").split()
    world.require(len(lines) == len(set(lines)), "repeats", f"a line was appended twice: {lines}")
    if result.status == "completed":
        wanted = {f"{job}.{n}" for n, kind in enumerate(world.model.scripts[job]) if kind == "append"}
        world.require(wanted <= set(lines), "lost work", f"{job} appended {wanted}, and its file has {lines}")


async def messages(world):
    """More are sent than the mailbox holds."""
    job, acknowledged = await start(world, script=["look", "pay", "look", "refund", "look"]), []
    ending = asyncio.ensure_future(finish(world, job))
    for n in range(7):
        text = f"note {job}.{n}"
        try:
            await on_run(world, job, lambda run, text=text: run.send(text, id=text, timeout=2), f"sends {text}")
        except BeamtreeError as error:
            world.require(error.kind == "not_working", "errors", f"{text} was refused with {error!r}")
            break
        acknowledged.append(text)
    check_answer(world, job, result := await ending)
    if result.status == "completed":
        read = [each for each in world.model.heard[result.output] if each.startswith("note")]
        world.require(read == acknowledged, "messages", f"{job} was sent {acknowledged}, and read {read}")


async def cancel_and_retry(world):
    job = await start(world)
    check_answer(world, job, await cancel_then_retry(world, job))


async def overflow(world):
    """Its conversation passes the model's window, more than once."""
    job = await start(world, LONG, script=["pay", "look", "both", "pay_twice", "pay"])
    check_answer(world, job, await finish(world, job))


async def fork(world):
    """Its operator denies whatever would be repeated."""
    job = await start(world, script=["look", "pay", "both"])
    if (await finish(world, job)).status == "completed":
        steps = await on_run(world, job, lambda run: run.steps())
        step, id = world.random.choice([each for each in steps if each.kind == "model"]), f"fork-{job}"
        world.denied |= {f"{job}.1", f"{job}.2-a", f"{job}.2-b"}
        world.forked.add(job)
        await on_run(world, job, lambda run: run.fork(step.id, id=id), f"forks {job} at {step.id}")
        check_answer(world, job, await finish(world, id))


async def endless(world):
    """A model that never stops calling tools, or delegating, meets a bound."""
    if world.random.random() < 0.5:
        job = await start(world, script=["forever"])
        result = await finish(world, job, may_end_with=["step_limit"])
        steps = await on_run(world, job, lambda run: run.steps())
        replies = sum(each.kind == "tool" for each in steps)
        world.require(result.error and replies <= STEPS_PER_AGENT, "bounds", f"{job} made {replies} tool rounds")
        return
    name = job = world.new_name("deep")
    for _ in range(DEPTH + 2):
        world.model.scripts[name] = ["delegate"]
        name += ".0.a"
    await submit(world, job, f"job {job}", role="clerk")
    await finish(world, job)
    depths = [each.depth for each in (await on_run(world, job, lambda run: run.report())).agents]
    world.require(max(depths) <= DEPTH, "bounds", f"{job} has agents at depths {depths}")


async def deadline(world):
    job = await start(world, timeout=world.random.choice([0.1, 1, 5]))
    check_answer(world, job, await finish(world, job, may_end_with=["timed_out"]))


async def stream(world):
    """A reader that comes back after each break has what one that reads afterwards has."""
    job = await start(world)

    async def read(run, into):
        async for event in run.events(after=into[-1][0] if into else 0):
            if event.seq is not None:
                into.append((event.seq, event.type, event.task))

    async def read_all():
        events = []
        while not events or events[-1][1] != "run_finished":
            await on_run(world, job, lambda run: read(run, events))
        return events

    live, _ = await asyncio.gather(read_all(), finish(world, job))
    world.require(all(a[0] < b[0] for a, b in pairwise(live)), "streams", f"{job} has events out of order: {live}")
    world.require(live == (later := await read_all()), "streams", f"{job} gave {live} live, and later {later}")


async def forget(world):
    """At the end, the journal must have no "secret"."""
    job = await start(world, "secret")
    await world.pause()
    await world.request(lambda rt: rt.forget(f"s-{job}"), f"forgets {job}")
