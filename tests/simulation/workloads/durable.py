"""Users' own durable code: workflows and durable actors."""

import asyncio
import json
from contextlib import suppress

from registry import Key
from runtime import BeamtreeError

from ..application import RELAYED, Account
from ..runs import cancel_then_retry, decide, excuses, finish, on_run, submit
from .agents import write_script

_STEPS = ["pay", "pay", "edited", "both", "race", "refund", "ask", "question", "receive", "sleep"]


async def workflow(world):
    job, steps = world.new_name("flow"), world.random.choices(_STEPS, k=world.random.randint(1, 5))
    tokens = {f"{job}.{n}": kind for n, kind in enumerate(steps)}
    world.approved |= tokens.keys()
    for token in tokens:
        write_script(world, token, depth=0)
    await submit(world, job, " ".join([job, *steps]), role="flow")
    ending = asyncio.ensure_future(finish(world, job))
    for token in (token for token, kind in tokens.items() if kind == "receive"):
        await world.pause()
        with suppress(BeamtreeError):  # if it has failed
            await on_run(world, job, lambda run, x=token: run.send(x, topic="mail", id=x), f"sends {token}")
    if (result := await ending).status == "completed":
        for (token, kind), value in zip(tokens.items(), json.loads(result.output), strict=True):
            world.require(_is_right(world, kind, token, value), "workflows", f"{kind} {token} gave {value!r}")


def _is_right(world, kind, token, value):
    effects = world.effects
    match kind:
        case "both":
            return value == f"did {token}-a did {token}-b" and effects[f"{token}-a"] == effects[f"{token}-b"] == 1
        case "race":
            return effects[value.removeprefix("did ")] == 1 == effects[f"{token}-a"] + effects[f"{token}-b"]
        case "ask":
            return value in world.model.answers[token] or value.rpartition(": ")[2] in excuses(world)
        case "question":
            return value == f"yes to {token}"
        case "receive":
            return value == token
        case "sleep":
            return float(value.split()[1]) >= 2.99 or world.outcome.counts["fault: clock jump"]
    return value == f"did {token}" and effects[token] == 1


async def retried_workflow(world):
    job, steps = world.new_name("flow"), world.random.choices(["pay", "both", "race", "ask"], k=3)
    await submit(world, job, " ".join([job, *steps]), role="flow")
    if (result := await cancel_then_retry(world, job)).status == "completed":
        for n, (kind, value) in enumerate(zip(steps, json.loads(result.output), strict=True)):
            world.require(_is_right(world, kind, f"{job}.{n}", value), "workflows", f"{job}.{n} gave {value!r}")


async def order(world):
    """A message, a cancel and the workflow's own timeout race."""
    await submit(world, job := world.new_name("order"), job, role="order")
    ending = asyncio.ensure_future(finish(world, job, may_end_with=["cancelled"]))
    for action in world.random.sample([lambda run: run.send("go", topic="mail", id="go"), lambda run: run.cancel()], 2):
        await world.pause()
        with suppress(BeamtreeError):  # if it has ended
            await on_run(world, job, action)
    result = await ending
    made = [f"did {job}-{each}" for each in ("ship", "undo") if world.effects[f"{job}-{each}"]]
    is_right = made == [result.output] if result.status == "completed" else len(made) < 2
    world.require(is_right, "workflows", f"{job} is {result.status}, after {made}")


async def relay(world):
    """One workflow sends another, in another session, more than its mailbox holds."""
    receiver, sender = world.new_name("receiver"), world.new_name("sender")
    await submit(world, receiver, world.random.choice(["0", "3", "40"]), role="receiver")
    await submit(world, sender, receiver, role="sender")
    receiving = asyncio.ensure_future(finish(world, receiver, may_end_with=["cancelled"]))
    if (await finish(world, sender, may_end_with=["step_failed"])).status != "completed":
        await on_run(world, receiver, lambda run: run.cancel())
    if (result := await receiving).status == "completed":
        world.require(json.loads(result.output) == list(range(RELAYED)), "messages", f"{receiver} read {result.output}")
    else:
        world.require(excuses(world), "messages", f"{receiver} met {result.error}")


async def ending_actor(world):
    """It starts afresh after each end, and still knows the ids from before."""
    name = world.new_name("owner")
    for life in "ab":
        entries = [f"{name}.{life}{n}" for n in range(2)]
        for entry in [*entries, f"{name}.a0"]:
            await _ask(world, name, "cast", Account.add, entry, id=entry)
        closed = await _ask(world, name, "call", Account.close, id=life)
        world.require(closed == entries, "actors", f"{name} ended with {closed}, and not {entries}")


async def actors(world):
    """Two accounts, each with a client that sends more than the mailbox holds."""
    names = [world.new_name("owner") for _ in range(2)]
    operators = [asyncio.ensure_future(_operate(world, name)) for name in names]
    sent = await asyncio.gather(_send(world, *names), _send(world, *reversed(names)))
    for name, own, others in zip(names, sent, reversed(sent), strict=True):
        lines = [
            [entry for entry, handler in own if handler is not Account.poison],
            [f"{entry}-due" for entry, handler in own if handler is Account.remind],
            [f"{entry}-in" for entry, handler in others if handler is Account.transfer],
        ]
        wanted = sorted(entry for line in lines for entry in line)
        while len(entries := await _ask(world, name, "call", Account.read)) < len(wanted):
            await asyncio.sleep(2)
        world.require(sorted(entries) == wanted, "actors", f"{name} has {entries}, and not {wanted}")
        for line in lines[::2]:
            world.require([x for x in entries if x in line] == line, "actors", f"{name} has {entries} out of order")
        for entry in (entry for entry, handler in own if handler is Account.withdraw):
            world.require(world.effects[entry] == 1, "actors", f"{entry} was not paid")
    for operator in operators:
        operator.cancel()


async def _send(world, name, other):
    sent = []
    for n in range(world.random.randint(2, 6)):
        handlers = [Account.add, Account.transfer, Account.remind, Account.withdraw, Account.consult] * 2 + [
            Account.poison
        ]
        entry, handler, how = f"{name}.{n}", world.random.choice(handlers), world.random.choice(["call", "cast"])
        try:
            reply = await _ask(world, name, how, handler, entry, *[other] * (handler is Account.transfer), id=entry)
            world.require(how == "cast" or reply[-1] == entry, "actors", f"{entry} got the reply {reply}")
        except BeamtreeError as error:
            world.require(handler is Account.poison, "actors", f"{entry} met {error!r}")
        sent.append((entry, handler))
    return sent


async def _ask(world, name, how, handler, *args, id=None):
    def action(rt):
        return getattr(rt.actor(Key(name, "account"), Account), how)(handler, *args, id=id)

    return await world.request(action, f"{how}s {name}.{handler.__name__}{args}")


async def _operate(world, name):
    async def report(rt):
        return await (await rt.attach(f"_actor:{name}/account/0")).report()

    while True:
        await asyncio.sleep(3)
        await decide(world, await world.request(report, passing=["unknown_run"]))
