"""Plain OTP, with no model in sight: a supervised bank account that survives a bug in its own code."""

import asyncio
import logging

from actors import Actor, ActorDied, Refusal
from registry import Key, Registry
from supervisors import Backoff, ChildSpec, Supervisor, TaskSupervisor, map_tasks, supervise

LEDGER = Key("bank", "ledger")
ACCOUNT = Key("bank", "account")
CLERKS = Key("bank", "clerks")


class InsufficientFunds(Refusal):
    """The caller's mistake, so the account lives on."""


class Ledger(Actor):
    """Holds what must outlast a crash, and does too little to have one."""

    def __init__(self) -> None:
        self.entries: list[int] = []

    async def record(self, amount: int) -> None:
        self.entries.append(amount)

    async def total(self) -> int:
        return sum(self.entries)


class Account(Actor):
    async def init(self) -> None:
        self.ledger = Registry.current().via(LEDGER, Ledger)
        self.balance = await self.ledger.call(Ledger.total)

    async def add(self, amount: int) -> int:
        if self.balance + amount < 0:
            raise InsufficientFunds(f"the balance is only {self.balance}")
        await self.ledger.call(Ledger.record, amount)
        self.balance += amount
        return self.balance

    async def share(self, ways: int) -> int:
        return self.balance // ways


async def main() -> None:
    registry = Registry()
    children = [ChildSpec(Ledger, LEDGER), ChildSpec(Account, ACCOUNT, backoff=Backoff()), TaskSupervisor.spec(CLERKS)]
    async with supervise(Supervisor.spec(Key("bank", "root"), children, strategy="rest_for_one"), registry):
        account = registry.via(ACCOUNT, Account)

        async def deposit(amount: int) -> int:
            return await account.call(Account.add, amount)

        async for result in map_tasks(registry.via(CLERKS, TaskSupervisor), deposit, [10, 20, 30], limit=2):
            print(f"deposited {result.item}: balance {result.value}")

        try:
            await account.call(Account.add, -100)
        except InsufficientFunds as refusal:
            print(f"refused: {refusal}")

        try:
            await account.call(Account.share, 0)
        except ActorDied as death:
            print(f"crashed: {death}")

        print(f"after the restart, a third is {await account.call(Account.share, 3)}")
        for actor in registry.snapshots():
            print(f"{actor.key}: {actor.status}, {actor.restarts} restarts")


if __name__ == "__main__":
    logging.basicConfig(format="%(levelname)s %(message)s")
    asyncio.run(main())
