"""The work. Most clients send a request again, with the same id, until some replica has answered it."""

import asyncio
import itertools
import json
import random
import time
from collections import defaultdict
from datetime import datetime

from benchmarks.replicas import shop

ACCOUNT_LIMIT = 5  # model calls
BURST = 4  # calls at once against the day's budget
_TURNS = 8  # by each of a conversation's two senders


class Clients:
    """`think` is the mean of a client's wait between two pieces of work, in seconds."""

    def __init__(self, fleet, seed, think):
        self._request = fleet.request
        self._try_once = fleet.try_once
        self._record = fleet.history.record
        self._seed = seed
        self._think = think
        self._stopping = asyncio.Event()
        self._runs = {}
        self._promised = defaultdict(set)
        self._bursts = itertools.count()

    async def work(self):
        """Until `stop`; then it finishes what it has begun, and reads everything back."""
        began = time.time()
        await self._request("submit", run=shop.COLLECTOR, session=shop.COLLECTOR, role="collector", task="Collect.")
        kinds = [self.errand, self.approval, self.cancel, self.forget, self.order, self.conversation, self.account]
        kinds += [self.mail, self.mail, *[self.entry] * (shop.LEDGERS + 1), self.one_try, self.one_try]
        await asyncio.gather(*(self._repeat(kind, number) for number, kind in enumerate(kinds)))
        ended = time.time()
        await self.account("account-last", 0, random.Random(self._seed))
        while "failed" not in await self.spend():
            pass
        await asyncio.gather(self._read_collector(), self._read_firings(began, ended))
        await asyncio.gather(*map(self._read_ledger, range(shop.LEDGERS)))
        for run in list(self._runs):
            await self.result(run)

    def stop(self):
        self._stopping.set()

    async def submit(self, run, role, session=None, first=None, **options):
        task = json.dumps({"session": session or run, "run": run, "account": options.get("account")})
        await self._request(
            "submit", run=run, role=role, session=session or run, first=first, **{"task": task} | options
        )
        self._runs[run] = None

    async def result(self, run):
        return (await self._request("result", run=run))["status"]

    async def run(self, run, role, **options):
        await self.submit(run, role, **options)
        return await self.result(run)

    # The kinds of work. Each gets its client's name, a count, and that client's random numbers.

    async def errand(self, client, n, chance):
        await self.submit(run := f"{client}.{n}", "clerk")
        await self._request("events", run=run)

    async def approval(self, client, n, chance):
        await self.submit(run := f"{client}.{n}", "refunder")
        call = await self._request("approval", run=run)
        await asyncio.sleep(chance.uniform(0, 2 * shop.IDLE))
        await self._request("decide", run=run, call=call, approve=n % 3 != 1, final=("not_waiting",))
        await self.result(run)

    async def cancel(self, client, n, chance):
        """Every other run waits for an approval, so its cancel is sure to come in time."""
        await self.submit(run := f"{client}.{n}", "clerk" if n % 2 else "refunder")
        await asyncio.sleep(chance.uniform(0, 0.3))
        if (await self._request("cancel", run=run))["status"] == "cancelled":
            self._runs[retry := await self._request("retry", run=run)] = None
            if not n % 2:
                call = await self._request("approval", run=retry)
                await self._request("decide", run=retry, call=call, approve=True, final=("not_waiting",))
            await self.result(retry)

    async def forget(self, client, n, chance):
        await self.submit(run := f"{client}.{n}", chance.choice(["clerk", "refunder"]))
        del self._runs[run]
        await asyncio.sleep(chance.uniform(0, 0.5))
        await self._request("forget", session=run)
        await self._request("transcript", session=run)

    async def order(self, client, n, chance):
        await self.submit(run := f"{client}.{n}", "order", task=str(chance.uniform(0, 2 * shop.IDLE)))
        await asyncio.sleep(chance.uniform(0, 2 * shop.IDLE))
        await self._request("send", run=run, message="c", topic="part", id="part")
        for report in range(shop.REPORTS):
            self._promise(shop.COLLECTOR, run, report)
        await self.result(run)

    async def conversation(self, client, n, chance):
        async def sender(name, chance):
            for turn in range(_TURNS):
                await self.submit(run := f"{client}.{n}.{name}.{turn}", "clerk", f"{client}.{n}", on_busy="queue")
                await asyncio.sleep(chance.uniform(0, self._think))
                if turn % 4 == 3:
                    await self.result(run)
                if self._stopping.is_set():
                    break

        await asyncio.gather(*(sender(name, random.Random(chance.random())) for name in ("ann", "bo")))

    async def account(self, client, n, chance):
        """A new account asks for more than its budget, all at once."""
        options = {"account": (name := f"{client}.{n}"), "limits": {"steps_per_day": ACCOUNT_LIMIT}}
        await asyncio.gather(*(self.run(f"{name}.{x}", "spender", **options) for x in range(ACCOUNT_LIMIT + 3)))
        await self._wait(chance.uniform(0, 4 * self._think))

    async def spend(self):
        """A burst against the day's budget. Returns the statuses."""
        burst, accounts = next(self._bursts), itertools.cycle([None, "payer"])
        runs = (
            self.run(f"day.{burst}.{x}", "spender", model="fake/paid", account=next(accounts)) for x in range(BURST)
        )
        return await asyncio.gather(*runs)

    async def mail(self, client, n, chance):
        await self._request("send", run=shop.COLLECTOR, message=[client, n], topic="mail", id=f"{client}/{n}")
        self._promise(shop.COLLECTOR, client, n)

    async def entry(self, client, n, chance):
        number = int(client.rpartition("-")[2]) % shop.LEDGERS
        await self._request("cast" if n % 3 else "call", ledger=number, sender=client, n=n)
        self._promise(f"ledger-{number}", client, n)
        self._promise(f"ledger-{number}", f"{client}/timer/{n}", 0)
        self._promise(f"ledger-{(number + 1) % shop.LEDGERS}", f"{client}/copy", n)

    async def one_try(self, client, n, chance):
        """A message with no id, which is never sent again. Only the runtime can keep it from arriving twice."""
        sender = f"{client}/{n}"
        if (number := chance.randrange(shop.LEDGERS + 1)) < shop.LEDGERS:
            mailbox, outcome = (
                f"ledger-{number}",
                await self._try_once("note", ledger=number, sender=sender, wait=n % 2),
            )
        else:
            mailbox = shop.COLLECTOR
            outcome = await self._try_once("send", run=mailbox, message=[sender, 0], topic="mail", id=None)
        if outcome and "value" in outcome:
            self._promise(mailbox, sender, 0)
        elif outcome:
            self._record("refused", mailbox=mailbox, message=[sender, 0])

    async def _repeat(self, kind, number):
        chance = random.Random(f"{self._seed}/{number}")
        for n in itertools.count():
            await kind(f"{kind.__name__}-{number}", n, chance)
            if await self._wait(chance.expovariate(1 / self._think)) and n:
                return

    async def _wait(self, seconds):
        """Returns whether to stop."""
        if not self._stopping.is_set():
            await asyncio.sleep(seconds)
        return self._stopping.is_set()

    def _promise(self, mailbox, sender, n):
        self._record("promised", mailbox=mailbox, message=[sender, n])
        self._promised[mailbox].add((sender, n))

    # Reading back

    async def _read_collector(self):
        await self._request("send", run=shop.COLLECTOR, message=None, topic="mail", id="end")
        output = (await self._request("result", run=shop.COLLECTOR))["output"]
        self._record("mailbox", mailbox=shop.COLLECTOR, messages=json.loads(output or "[]"))

    async def _read_ledger(self, number):
        lines, mailbox = [], f"ledger-{number}"
        try:
            while self._promised[mailbox] - set(map(tuple, lines := await self._request("read", ledger=number))):
                await asyncio.sleep(shop.IDLE)
        finally:
            self._record("mailbox", mailbox=mailbox, messages=lines)

    async def _read_firings(self, began, ended):
        def second_of(run):
            return int(datetime.fromisoformat(run.removeprefix("tick@")).timestamp())

        due, runs = range(int(began) + 2, int(ended)), []
        try:
            while max(map(second_of, runs := await self._request("firings")), default=0) < ended:
                await asyncio.sleep(shop.IDLE)
        finally:
            self._record("firings", due=list(due), fired=[[second_of(run), run] for run in runs])
        self._runs |= dict.fromkeys(runs)
