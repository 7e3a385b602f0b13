"""The user's side of a simulated process: tools, roles, workflows, durable actors and a schedule.

Each effect has a token, and goes into the world's ledger, which no fault touches.
"""

import asyncio
from contextlib import suppress
from functools import partial

from pydantic import BaseModel

from registry import Key
from runtime import Context, DurableActor, Limits, Role, RunFailed, Schedule, ToolContext, tool
from runtime.config import Config
from runtime.journal import JournalSettings
from runtime.providers import ProviderSettings

MAILBOX = 3
STEPS_PER_AGENT = 9
DEPTH = 2
QUEUED = 3
PERIOD = 7
RELAYED = MAILBOX + 2


class Bug(Exception):
    """One that this application has on purpose."""


async def make_effect(token, ctx):
    process = ctx.deps
    world = process.world
    world.note(f"begins {token}")
    world.under_way[call := (token, world.new_name("call"))] = process
    try:
        process.reach("call")
        await asyncio.sleep(world.random.choice([0, 0.001, 0.05, 0.5]))
        world.effects[token] += 1
        world.note(f"EFFECT {token}")
        world.require(world.effects[token] == 1, "repeats", f"{token} took effect twice")
        process.reach("effect")
        await asyncio.sleep(world.random.choice([0, 0.001, 0.05]))
    finally:
        del world.under_way[call]
    return f"did {token}"


@tool
async def pay(token: str, ctx: ToolContext) -> str:
    """Must not be repeated."""
    return await make_effect(token, ctx)


@tool(approval=True)
async def refund(token: str, ctx: ToolContext) -> str:
    """Needs a person, and must not be repeated."""
    ctx.deps.world.require(token in ctx.deps.world.approved, "approval", f"{token} ran unapproved")
    return await make_effect(token, ctx)


@tool(idempotent=True)
async def look(token: str, ctx: ToolContext) -> str:
    """May be repeated."""
    await asyncio.sleep(ctx.deps.world.random.choice([0, 0.05, 1]))
    return f"saw {token}"


@tool
async def fail(token: str) -> str:
    """Always raises."""
    raise Bug(token)


@tool
async def pay_twice(token: str, ctx: Context) -> str:
    """A durable tool."""
    return f"{await ctx.step(pay, token + '-a')} {await ctx.step(pay, token + '-b')}"


def workflow(version):
    """Its task is a name and its steps. Later versions add a harmless step, and pass `edited` one more argument."""

    async def edited(token: str, ctx: ToolContext, *, version: int = 1) -> str:
        return await make_effect(token, ctx)

    async def do(kind, token, ctx):
        match kind:
            case "pay":
                return await ctx.step(pay, token)
            case "refund":
                return await ctx.step(refund, token)
            case "edited":
                return await ctx.step(partial(edited, version=version), token)
            case "both":
                return " ".join(await asyncio.gather(do("pay", token + "-a", ctx), do("pay", token + "-b", ctx)))
            case "race":
                sides = [asyncio.ensure_future(ctx.step(look, token + side)) for side in ("-a", "-b")]
                [winner, *_], _ = await asyncio.wait(sides, return_when="FIRST_COMPLETED")
                await asyncio.wait(sides)
                return await ctx.step(pay, winner.result().removeprefix("saw "))
            case "ask":
                try:
                    return await ctx.ask("clerk", f"job {token}")
                except RunFailed as error:
                    return f"no answer from {token}: {error.kind}"
            case "question":
                return await ctx.receive("manager", prompt=token)
            case "receive":
                return await ctx.receive("mail")
            case "sleep":
                began = await ctx.now()
                await ctx.sleep(3)
                return f"slept {(await ctx.now() - began).total_seconds()}"

    async def body(task: str, ctx: Context) -> list[str]:
        name, *steps = task.split()
        if version > 1:
            await ctx.step(look, f"version {version}")
        return [await do(kind, f"{name}.{n}", ctx) for n, kind in enumerate(steps)]

    return body


async def order(task: str, ctx: Context) -> str:
    """It ships if it is told to in time, and else undoes its booking."""
    await ctx.step(pay, f"{task}-book")
    try:
        async with asyncio.timeout(2):
            await ctx.receive("mail")
    except asyncio.CancelledError:
        await ctx.step(pay, f"{task}-undo")
        raise
    except TimeoutError:
        return await ctx.step(pay, f"{task}-undo")
    return await ctx.step(pay, f"{task}-ship")


async def sender(task: str, ctx: Context) -> str:
    for n in range(RELAYED):
        await ctx.send(task, n, topic="mail")
    return "sent"


async def receiver(task: str, ctx: Context) -> list[object]:
    await ctx.sleep(float(task))
    return [await ctx.receive("mail") for _ in range(RELAYED)]


async def crash(task: str) -> str:
    raise Bug(task)


async def fire(task: str, ctx: Context) -> str:
    return await ctx.step(pay, ctx.run)


class Entries(BaseModel):
    entries: list[str] = []


class Account(DurableActor[Entries]):
    mailbox = MAILBOX

    async def add(self, entry: str) -> list[str]:
        self.state.entries.append(entry)
        return self.state.entries

    async def transfer(self, entry: str, to: str) -> list[str]:
        self.cast(Key(to, "account"), Account.add, f"{entry}-in")
        return await self.add(entry)

    async def remind(self, entry: str) -> list[str]:
        self.send_after(2, Account.add, f"{entry}-due")
        return await self.add(entry)

    async def withdraw(self, entry: str) -> list[str]:
        await self.ctx.step(pay, entry)
        return await self.add(entry)

    async def consult(self, entry: str) -> list[str]:
        """A handler that has had a child is followed by a renewal of the actor's run."""
        with suppress(RunFailed):
            await self.ctx.ask("worker", f"job {entry}")
        return await self.add(entry)

    async def close(self) -> list[str]:
        self.end()
        return self.state.entries

    async def poison(self, entry: str) -> list[str]:
        await self.add(entry)
        raise Bug(entry)

    async def read(self) -> list[str]:
        return self.state.entries


_TOOLS = [pay, refund, look, fail, pay_twice]
_ROLES = {
    "clerk": Role(tools=_TOOLS, mailbox=MAILBOX, can_delegate=True, delegates=["clerk", "worker"], files=True),
    "worker": Role(tools=_TOOLS, files=True),
    "boss": Role(level=20),
    "broken": Role(body=crash),
    "order": Role(body=order),
    "sender": Role(body=sender),
    "receiver": Role(body=receiver, mailbox=MAILBOX),
    "fire": Role(body=fire),
}
_WORKFLOWS = {version: Role(body=workflow(version), mailbox=MAILBOX) for version in (1, 2, 3)}


def config_of(world):
    provider = ProviderSettings(wire=world.model, stream_idle=2, first_byte=5, max_wait=60, max_concurrent=4)
    return Config(
        runtime={"model": "simulated"},
        journal=JournalSettings(url="postgresql://simulated" if world.storage.shared else None, lease=world.lease),
        providers={"simulated": provider},
        roles={**_ROLES, "flow": _WORKFLOWS[world.version]},
        schedules={"tick": Schedule(every=PERIOD, role="fire", task="go", **world.schedule)} if world.schedule else {},
        limits=Limits(
            session_idle=world.session_idle, steps_per_agent=STEPS_PER_AGENT, depth=DEPTH, queued_per_session=QUEUED
        ),
    )
