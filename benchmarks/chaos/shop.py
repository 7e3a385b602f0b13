"""A user's durable code, which is copied beside the config. Each effect is a line in a file.

Run as a program, it embeds the runtime in place of the daemon, and calls the durable actors until it is killed.
"""

import asyncio
import json
import random
import secrets
import sys
import time
from pathlib import Path

from pydantic import BaseModel

from actors import CallTimeout
from registry import Key
from runtime import Context, DurableActor, Runtime, tool

ACCOUNTS = 5
CALLERS = 3
COUNTER = Key("shop", "counter", 0)
COLLECTOR = "collector"


def append(path, *fields):
    with Path(path).open("a") as file:
        file.write(json.dumps(fields) + "\n")


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()] if Path(path).exists() else []


def charge(name: str) -> str:
    """Must not happen twice. The pauses leave room for a kill on either side of it."""
    time.sleep(random.uniform(0, 0.02))
    append("charges", name, receipt := secrets.token_hex(4))
    time.sleep(random.uniform(0, 0.02))
    return receipt


@tool(idempotent=True)
async def look_up() -> str:
    """Different each time, so that a replay which lost its result takes another path."""
    await asyncio.sleep(random.uniform(0, 0.01))
    return secrets.token_hex(4)


async def order(task: str, ctx: Context) -> dict[str, str]:
    """Its answer is the receipt that it was given for each charge."""
    receipts = {}

    async def branch(part):
        name = f"charge:{ctx.run}:{part}:{await ctx.step(look_up)}"
        receipts[name] = await ctx.step(charge, name)

    await asyncio.gather(branch("a"), branch("b"))
    await ctx.ask("plain", task)
    await ctx.sleep(0.02)
    await branch(await ctx.receive("part", prompt="Which part is next?"))
    await ctx.send(COLLECTOR, ctx.run, "orders")
    return receipts


async def collect(task: str, ctx: Context) -> list[str]:
    """Lives through every kill, and answers with all that the orders sent it."""
    orders = []
    while (id := await ctx.receive("orders")) is not None:
        orders.append(id)
    return orders


async def tick(task: str, ctx: Context) -> str:
    return await ctx.step(charge, f"charge:{ctx.run}:tick:0")


class Count(BaseModel):
    count: int = 0


class Counter(DurableActor[Count]):
    async def add(self) -> int:
        self.state.count += 1
        await self.ctx.step(look_up)  # a kill here must undo the line above
        return self.state.count


class Books(BaseModel):
    balance: int = 0
    credits: int = 0


class Account(DurableActor[Books]):
    async def pay(self, to: int, amount: int) -> None:
        self.state.balance -= amount
        if amount % 2:
            self.send_after(0.05, Account.forward, to, amount)
        else:
            await self.forward(to, amount)

    async def forward(self, to: int, amount: int) -> None:
        self.cast(account(to), Account.credit, amount)

    async def credit(self, amount: int) -> None:
        self.state.balance += amount
        self.state.credits += 1


def account(number):
    return Key(f"bank-{number % 2}", "account", number)


def transfer_of(id):
    """(from, to, amount)"""
    chance = random.Random(id)
    return *chance.sample(range(ACCOUNTS), 2), chance.randrange(1, 1000)


async def call_actors(rt, caller, *, once):
    """Each id is noted before it is used. The last two from before a kill go again, answered or not."""
    log = f"calls-{caller}"
    number = max(len({id for id, _ in lines_of(log)}) - 2, 0)
    last = number + 2
    while not once or number < last:
        append(log, id := f"{caller}-{number}", None)
        payer, payee, amount = transfer_of(id)
        try:
            await rt.actor(account(payer), Account).cast(Account.pay, payee, amount, id=id)
            append(log, id, await rt.actor(COUNTER, Counter).call(Counter.add, id=id))
        except CallTimeout:
            continue
        number += 1


async def main(once):
    async with Runtime("beamtree.toml") as rt:
        print(json.dumps({"event": "daemon.ready"}), file=sys.stderr, flush=True)
        await asyncio.gather(*(call_actors(rt, caller, once=once) for caller in range(CALLERS)))


if __name__ == "__main__":
    import shop  # the config's classes are that module's, not this one's

    asyncio.run(shop.main(once="--once" in sys.argv))
