"""Durable actors for these tests. Workers and daemons import them from here."""

import asyncio
from collections import Counter
from datetime import date

from pydantic import BaseModel

from actors import Refusal
from registry import Key
from runtime import DurableActor, tool

effects = Counter()
failures_left = Counter()


async def charge(label: str) -> int:
    effects[label] += 1
    await asyncio.sleep(0.1)
    return effects[label]


@tool(idempotent=True)
async def look_up(label: str) -> str:
    await asyncio.sleep(0.1)
    return label.upper()


class Item(BaseModel):
    name: str
    by: date


class SoldOut(Refusal):
    def __init__(self, item):
        super().__init__(f"no {item}")
        self.item = item


class CartState(BaseModel):
    items: list[str] = []


class Cart(DurableActor[CartState]):
    mailbox = 5

    async def add(self, item: str) -> int:
        self.state.items.append(item)
        return len(self.state.items)

    async def items(self) -> list[str]:
        return self.state.items

    async def postpone(self, item: Item, *days: int) -> Item:
        return Item(name=item.name, by=item.by.replace(day=item.by.day + sum(days)))

    async def refuse(self, item: str) -> None:
        self.state.items.append(f"wished for {item}")
        raise SoldOut(item)

    async def add_later(self, delay: float | str, item: str, name: str | None = None) -> str:
        return self.send_after(delay, Cart.add, item, name=name)

    async def never_mind(self, name: str) -> None:
        self.cancel_timer(name)

    async def buy(self, item: str) -> int:
        self.state.items.append(item)
        self.send_after(1, Cart.add, f"receipt for {item}")
        self.cast(Key("shop", "cart"), Cart.add, f"sold {item}")
        charged = await self.ctx.step(charge, item)
        if failures_left[item]:
            failures_left[item] -= 1
            raise RuntimeError(f"cannot buy {item}")
        return charged

    async def look(self, item: str) -> str:
        self.state.items.append(await self.ctx.step(look_up, item))
        return self.state.items[-1]

    async def nap(self, seconds: float) -> None:
        self.state.items.append("nap")
        await self.ctx.sleep(seconds)

    async def consult(self, task: str) -> str:
        return await self.ctx.ask("writer", task)

    async def confirm(self) -> str:
        return await self.ctx.receive("owner", prompt="Really?")

    async def spoil(self) -> None:
        self.state.items.append(object())

    async def call_directly(self) -> int:
        return await Tally.at(Key("s", "tally")).call(Tally.bump)

    async def call_in_a_step(self) -> str:
        return await self.ctx.step(bump_all, "s")

    async def hoard(self, timers: int) -> None:
        for _ in range(timers):
            self.send_after("1d", Cart.items)

    async def forward(self, session: str, items: list[str]) -> None:
        for item in items:
            self.cast(Key(session, "cart"), Cart.add, item)

    async def close(self) -> int:
        self.end()
        return len(self.state.items)


class Balance(BaseModel):
    amount: int = 100
    seen: list[int] = []


class Account(DurableActor[Balance]):
    mailbox = 10

    async def transfer(self, to: str, amount: int) -> int:
        self.state.amount -= amount
        self.cast(Key(to, "account"), Account.deposit, amount)
        return self.state.amount

    async def transfer_later(self, seconds: float, to: str, amount: int) -> None:
        self.send_after(seconds, Account.transfer, to, amount)

    async def deposit(self, amount: int) -> None:
        self.state.amount += amount
        self.state.seen.append(amount)

    async def read(self) -> Balance:
        return self.state


class Count(BaseModel):
    value: int = 0


class Tally(DurableActor[Count]):
    keep_ids = "1m"

    async def bump(self) -> int:
        self.state.value += 1
        return self.state.value


async def bump_all(task: str) -> str:
    """A body that stands for any tool: it bumps the tally of each session that the task names."""
    return str([await Tally.at(Key(name, "tally")).call(Tally.bump, timeout=60) for name in task.split()])


ACTORS = {"cart": Cart, "account": Account, "tally": Tally}
