"""The user's code that each replica runs. It notes each call's start and end, and each effect, in the history.

A message is `[sender, n]`, and a run's answer gives the receipt that it got for each effect, or null if it got none.
"""

import asyncio
import os
import random
import secrets
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from pydantic import BaseModel

from benchmarks.replicas import model
from benchmarks.replicas.history import History
from registry import Key
from runtime import (
    Context,
    DurableActor,
    Limits,
    OutcomeUnknown,
    ProviderSettings,
    Role,
    Runtime,
    Schedule,
    ToolContext,
    tool,
)

LEDGERS = 3
COLLECTOR = "collector"
REPORTS = 2  # the messages that each order sends to the collector
IDLE = 0.5  # so short that sessions are often released, and runs parked


@cache
def _history():
    return History(".")


@contextmanager
def _call(ctx, strand):
    about = {"process": os.environ["REPLICA"], "session": ctx.session, "strand": strand, "call": "tool"}
    _history().record("began", **about)
    yield
    _history().record("ended", **about)


async def charge(name: str, ctx: ToolContext) -> str:
    """Must not happen twice. The sleeps leave room for a fault on either side of it."""
    with _call(ctx, name):
        await asyncio.sleep(random.uniform(0, 0.05))
        _history().record("effect", name=name, receipt=(receipt := f"receipt-{secrets.token_hex(4)}"))
        await asyncio.sleep(random.uniform(0, 0.05))
    return receipt


@tool(idempotent=True)
async def look_up(name: str, ctx: ToolContext) -> None:
    with _call(ctx, name):
        await asyncio.sleep(random.uniform(0, 0.02))


async def pay(ctx: ToolContext) -> str:
    """Pay the customer."""
    return await charge(ctx.run, ctx)


@tool(approval=True)
async def refund(ctx: ToolContext) -> str:
    """Refund the customer."""
    return await charge(ctx.run, ctx)


async def hold(ctx: ToolContext) -> str:
    """Pay once there is a file with the run's name, so that a fault is sure to find this call under way."""
    with _call(ctx, ctx.run):
        while not Path(ctx.run).exists():
            await asyncio.sleep(0.02)
        _history().record("effect", name=ctx.run, receipt=(receipt := f"receipt-{secrets.token_hex(4)}"))
    return receipt


async def _charged(ctx, name):
    try:
        return {name: await ctx.step(charge, name)}
    except OutcomeUnknown:
        return {name: None}


async def order(task: str, ctx: Context) -> dict[str, str | None]:
    async def branch(part):
        await ctx.step(look_up, name := f"{ctx.run}/{part}")
        return await _charged(ctx, name)

    first, second = await asyncio.gather(branch("a"), branch("b"))
    await ctx.sleep(float(task))
    third = await branch(await ctx.receive("part"))
    for n in range(REPORTS):
        await ctx.send(COLLECTOR, [ctx.run, n], "mail")
    return first | second | third


async def collect(task: str, ctx: Context) -> list[tuple[str, int]]:
    """Lives through every fault, and answers with all that it was sent."""
    mail = []
    while (message := await ctx.receive("mail")) is not None:
        mail.append(message)
    return mail


async def tick(task: str, ctx: Context) -> dict[str, str | None]:
    return await _charged(ctx, ctx.run)


class Lines(BaseModel):
    lines: list[tuple[str, int]] = []


class Ledger(DurableActor[Lines]):
    async def add(self, sender: str, n: int) -> int:
        """Returns the line's position. The next ledger gets a copy, and this one another, by a timer."""
        self.state.lines.append((sender, n))
        await _charged(self.ctx, f"{sender}/{n}")
        self.cast(ledger(self.key.index + 1), Ledger.note, f"{sender}/copy", n)
        self.send_after(n % 4 * IDLE, Ledger.note, f"{sender}/timer/{n}", 0)
        return len(self.state.lines) - 1

    async def note(self, sender: str, n: int) -> None:
        self.state.lines.append((sender, n))

    async def read(self) -> list[tuple[str, int]]:
        return self.state.lines


def ledger(number):
    return Key(f"books-{number % LEDGERS}", "ledger", number % LEDGERS)


def runtime(day_limit):
    """Only the model "paid" costs anything, 1 for each call. So other work goes on when the day's budget is spent."""
    prices = {"free": 0, "paid": 1_000_000 / model.TOKENS}
    provider = ProviderSettings(
        base_url=f"http://127.0.0.1:{model.PORT}/v1",
        headers={"x-process": os.environ["REPLICA"]},
        models={name: {"input_price": 0, "output_price": price} for name, price in prices.items()},
    )
    agents = {"clerk": [pay], "refunder": [refund], "holder": [hold], "spender": []}
    bodies = {"order": order, "collector": collect, "tick": tick}
    return Runtime(
        "beamtree.toml",
        model="fake/free",
        providers={"fake": provider},
        roles={name: Role(tools=tools, max_output_tokens=model.TOKENS) for name, tools in agents.items()}
        | {name: Role(body=body) for name, body in bodies.items()},
        actors={"ledger": Ledger},
        schedules={"tick": Schedule(every="1s", role="tick", task="Tick.", overlap="allow", missed="all")},
        limits=Limits(cost_per_day=day_limit, session_idle=IDLE),
    )
