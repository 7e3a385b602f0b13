"""The operator of the workflows, and the checks of workflows, durable actors and the schedule."""

import json
import re
import shutil
import time
from collections import Counter, defaultdict
from datetime import datetime
from pathlib import Path

from benchmarks.chaos import shop
from runtime.control import operations as ops

CONFIG = """
[roles.order]
body = "shop:order"
[roles.collector]
body = "shop:collect"
[roles.tick]
body = "shop:tick"

[actors]
counter.start = "shop:Counter"
account.start = "shop:Account"

[schedules.tick]
every = "1s"
role = "tick"
task = "Tick."
overlap = "allow"
missed = "all"
"""


class DurableCode:
    def __init__(self, desk):
        self.folder = desk.folder
        shutil.copy(Path(shop.__file__), desk.folder)
        self.decisions = Counter()
        self.diverged = set()
        self.states = {}
        self.first_up = self.last_up = None

    def charges(self):
        """The receipts under each name."""
        receipts = defaultdict(list)
        for name, receipt in shop.lines_of(self.folder / "charges"):
            receipts[name].append(receipt)
        return receipts

    def replies(self):
        """The counter's, by the id of each call that was begun."""
        replies = defaultdict(set)
        for caller in range(shop.CALLERS):
            for id, reply in shop.lines_of(self.folder / f"calls-{caller}"):
                replies[id].update({reply} - {None})
        return replies

    async def begin(self, client):
        await client.perform(ops.Submit("Collect.", role="collector", id=shop.COLLECTOR))
        self.first_up = time.time()

    async def attend(self, client, runs):
        """Answer each question, and settle each unknown outcome by looking at the charges."""
        for run, waiting in ((row["id"], each) for row in runs for each in row["waiting_for"]):
            if waiting["kind"] == "question":
                await client.perform(ops.Send(run=run, value="c", question=waiting["id"], id="answer"))
            elif waiting["kind"] == "diverged":
                self.diverged.add(run)
            elif receipts := self.charges().get(re.search(r"charge:[\w@:-]+", waiting["call"])[0]):
                await client.perform(ops.Resolve(run, "result", receipts[0], waiting["id"]))
                self.decisions["results_supplied"] += 1
            else:
                await client.perform(ops.Resolve(run, "retry", step=waiting["id"]))
                self.decisions["steps_retried"] += 1

    async def read_actors(self, client):
        """Returns whether every transfer has arrived."""
        for key in (shop.COUNTER, *map(shop.account, range(shop.ACCOUNTS))):
            state = (await client.perform(ops.Inspect(str(key), prompts=True)))["state"]
            self.states[key] = Counter({name: int(value) for name, value in state.items()})
        return sum(state["credits"] for state in self.states.values()) >= len(self.replies())

    def judge(self, goals, orders, runs):
        """`orders` are the ids of those that were accepted."""
        outputs = {run.id: json.loads(run.result)["output"] for run in runs if run.status == "completed"}
        self._judge_workflows(goals, orders, outputs)
        self._judge_actors(goals)
        self._judge_schedule(goals, outputs)

    def _judge_workflows(self, goals, orders, outputs):
        charges, made = self.charges(), Counter()
        for name, receipts in charges.items():
            made[name.rpartition(":")[0]] += len(receipts)
        expected = [f"charge:{id}:{part}" for id in orders for part in "abc"]
        seen = [each for id in orders for each in json.loads(outputs.get(id, "{}")).items()]
        collected = Counter(json.loads(outputs.get(shop.COLLECTOR, "[]")))
        goals.note("chaos.workflows", runs=len(orders), effects=sum(map(made.__getitem__, expected)), **self.decisions)
        goals.at_most("chaos.workflows.effects_repeated", sum(made[name] > 1 for name in expected), 0)
        goals.at_most("chaos.workflows.effects_missing", sum(not made[name] for name in expected), 0)
        goals.at_most("chaos.workflows.wrong_results", sum(charges[name][:1] != [value] for name, value in seen), 0)
        goals.at_most("chaos.workflows.diverged", len(self.diverged), 0)
        goals.at_most("chaos.workflows.messages_not_once", sum(collected[id] != 1 for id in orders), 0)

    def _judge_actors(self, goals):
        replies, owed = self.replies(), Counter()
        for payer, payee, amount in map(shop.transfer_of, replies):
            owed.update({payer: -amount, payee: amount})
        balances = [self.states[shop.account(number)]["balance"] for number in range(shop.ACCOUNTS)]
        counts = Counter(reply for each in replies.values() for reply in each)
        wrong_replies = sum(len(each) != 1 or counts[min(each)] != 1 for each in replies.values())
        goals.note("chaos.actors", ids=len(replies), counter=(count := self.states[shop.COUNTER]["count"]))
        goals.at_most("chaos.actors.counter_off_by", abs(count - len(replies)), 0)
        goals.at_most("chaos.actors.ids_without_a_reply_of_their_own", wrong_replies, 0)
        goals.at_most("chaos.actors.sum_off_by", abs(sum(balances)), 0)
        goals.at_most("chaos.actors.wrong_balances", sum(each != owed[n] for n, each in enumerate(balances)), 0)

    def _judge_schedule(self, goals, outputs):
        effects = Counter()
        for name, receipts in self.charges().items():
            if found := re.fullmatch(r"charge:tick@(.*):tick:0", name):
                effects[_second_of(found[1])] += len(receipts)
        completed = {_second_of(id.removeprefix("tick@")) for id in outputs if id.startswith("tick@")}
        due = range(int(self.first_up) + 1, int(self.last_up) + 1)
        goals.note("chaos.schedule", firings=len(due))
        goals.at_most("chaos.schedule.firings_repeated", sum(times > 1 for times in effects.values()), 0)
        goals.at_most("chaos.schedule.firings_missing", sum(not (effects[at] and at in completed) for at in due), 0)

    async def has_caught_up(self, client):
        """Whether the schedule has finished every firing up to `last_up`."""
        runs = (await client.perform(ops.Runs(limit=1000)))["runs"]
        ticks = {_second_of(run["id"].removeprefix("tick@")): run for run in runs if run["id"].startswith("tick@")}
        has_reached = max(ticks, default=0) >= self.last_up
        return has_reached and all(run["finished_at"] for at, run in ticks.items() if at <= self.last_up)


def _second_of(instant):
    return int(datetime.fromisoformat(instant).timestamp())
