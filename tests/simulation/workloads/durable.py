"""Users' own durable code: workflows and durable actors."""

import asyncio
import json
from contextlib import suppress

from registry import Key
from runtime import BeamtreeError

from ..application import Account
from ..runs import decide, excuses, finish, on_run, submit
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
        handlers = [Account.add, Account.transfer, Account.remind, Account.withdraw] * 2 + [Account.poison]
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
