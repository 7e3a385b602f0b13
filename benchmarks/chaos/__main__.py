"""kill -9 for a real daemon, 200 times, under agents, teams, delegation, workflows, durable actors and a schedule.

    python -m benchmarks.chaos [--short]

The provider never fails here, so a request that comes twice is the daemon's doing. Nobody waits for a run or submits an
accepted one again, since that would wake it: the daemon must resume by itself. In every other life, a
program that embeds the runtime and calls the durable actors takes the daemon's place.
"""

import argparse
import asyncio
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

from benchmarks.chaos import durable, shop
from benchmarks.goals import Goals
from runtime import BeamtreeError
from runtime.agents import fold_run
from runtime.control import Client
from runtime.control import operations as ops
from runtime.journal import JournalSettings, read_journal
from tests.durability.rig import temporary_desk
from tests.support.faultline import answer

IN_FLIGHT = 24
PATIENCE = 60
KILLED_WHILE_STARTING = 0.1
MOST_REQUESTS_IN_A_LIFE = 80
SHOP = {"program": ["shop.py"]}
AGENTS_OF = {
    ("role", "sender"): ["sender"],
    ("role", "filer"): ["filer"],
    ("team", "desk"): ["courier", "filer", "plain", "sender"],
    ("role", "lead"): ["lead", "manager", "sender"],
    ("role", "order"): ["order", "plain"],
}


class Chaos:
    def __init__(self, desk, seed):
        self.desk = desk
        self.durable = durable.DurableCode(desk)
        self.random = random.Random(seed)
        self.offered = []  # (id, kind) of each run; only the last can be without an acknowledgement
        self.accepted = 0
        self.finished = {}  # id -> (its record, its agents' histories)
        self.committed = set()  # the steps whose replies the journal holds
        self.counts = Counter()
        self.start_seconds = 1.0

    async def live_and_die(self):
        """The moment is counted in requests, so that kills land in mid-work on a machine of any speed."""
        early, share = self.random.random() < KILLED_WHILE_STARTING, self.random.random()
        requests, delay = self.random.randrange(MOST_REQUESTS_IN_A_LIFE), self.random.uniform(0, 0.03)
        started = time.monotonic()
        with self.desk.start(**SHOP if self.counts["kills"] % 2 else {}) as daemon:
            if early:
                await asyncio.sleep(self.start_seconds * (0.5 + share / 2))
            else:
                daemon.wait_log("daemon.ready")
                self.start_seconds = time.monotonic() - started
                feeder = asyncio.create_task(self.feed())
                async with asyncio.timeout(PATIENCE):
                    while self.desk.service.stats()["requests"] < requests:
                        await asyncio.sleep(0.005)
                await asyncio.sleep(delay)
            assert daemon.popen.poll() is None, daemon.err
        if not early:
            await feeder
        self.counts["kills"] += 1
        await self.audit()

    async def feed(self):
        try:
            async with Client(self.desk.state_dir) as client:
                while True:
                    for _ in range(IN_FLIGHT - await self.attend(client)):
                        await self.submit(client)
                    await asyncio.sleep(0.01)
        except BeamtreeError as error:
            if error.kind not in ("daemon_gone", "no_daemon"):
                raise

    async def attend(self, client):
        """Do what the runs need of a person. Returns how many of those that were submitted are unfinished."""
        runs = (await client.perform(ops.Runs(unfinished=True, limit=1000, prompts=True)))["runs"]
        await self.durable.attend(client, runs)
        return sum(run["id"].startswith("run-") for run in runs)

    async def submit(self, client):
        """A run whose acknowledgement was lost goes in again under the same id, as a careful user's would."""
        if len(self.offered) == self.accepted:
            self.offered.append((f"run-{self.accepted}", list(AGENTS_OF)[self.accepted % len(AGENTS_OF)]))
        id, (option, name) = self.offered[-1]
        await client.perform(ops.Submit(task_of(id), id=id, **{option: name}))
        self.accepted += 1

    async def begin(self):
        """From here on there is a journal to audit."""
        async with self.desk.serving() as (daemon, client):
            await self.durable.begin(client)
            daemon.popen.terminate()
            daemon.wait()

    async def recover(self):
        with self.desk.start("--once", **SHOP) as callers:
            assert callers.wait().status == 0, callers.err
        async with self.desk.serving() as (_, client):
            self.durable.last_up = time.time()
            with suppress(TimeoutError):
                async with asyncio.timeout(PATIENCE):
                    while await self.attend(client):
                        await asyncio.sleep(0.05)
            await client.perform(ops.Send(run=shop.COLLECTOR, value=None, topic="orders"))
            await client.perform(ops.Wait(shop.COLLECTOR, PATIENCE))
            with suppress(TimeoutError):
                async with asyncio.timeout(PATIENCE):
                    while not (await self.durable.read_actors(client) and await self.durable.has_caught_up(client)):
                        await self.attend(client)
                        await asyncio.sleep(0.05)
        await self.audit()

    async def audit(self):
        """Compare one life's requests with what the journal held before it, and then read what it added."""
        service = self.desk.service
        asked = Counter(step_of(request["body"]) for request in service.requests())
        self.counts["invalid"] += service.stats()["invalid"]
        service.control(reset=True)
        self.counts["requests"] += asked.total()
        self.counts["asked_again"] += sum(n if step in self.committed else n - 1 for step, n in asked.items())
        with journal_copy(self.desk.state_dir) as journal:
            for id, _ in self.offered:
                if id not in self.finished and (record := await journal.run(id)):
                    self.read_run(record, fold_run(await journal.entries(id))[1])

    def read_run(self, record, histories):
        for history in histories:
            assignment = history.started.assignment
            self.committed.update((assignment.role, assignment.task, n) for n in range(history.replies))
        if record.finished_at is None:
            self.counts["runs_interrupted"] += 1
        else:
            self.finished[record.id] = record, histories

    async def judge(self, goals):
        effects, counts, replies = self.desk.effects(), self.counts, 0
        for id, kind in self.offered[: self.accepted]:
            record, histories = self.finished.get(id, (None, []))
            if record is None or record.status != "completed":
                counts["not_completed"] += 1
                continue
            counts["wrong_agents"] += sorted(each.started.assignment.role for each in histories) != AGENTS_OF[kind]
            for history in histories:
                replies += history.replies
                self.judge_agent(history, effects[id, history.started.assignment.role])
        shown = {name: counts[name] for name in ("kills", "runs_interrupted", "requests", "outcomes_unknown")}
        goals.note("chaos", runs=self.accepted, replies=replies, **shown)
        goals.at_most("chaos.runs_not_completed", counts["not_completed"], 0)
        goals.at_most("chaos.wrong_answers", counts["wrong_answers"], 0)
        goals.at_most("chaos.effects_repeated", sum(n > 1 for (_, role), n in effects.items() if role != "filer"), 0)
        goals.at_most("chaos.effects_missing", counts["effects_missing"], 0)
        goals.at_most("chaos.invalid_conversations", counts["invalid"], 0)
        goals.at_most("chaos.committed_replies_requested_again", counts["asked_again"], 0)
        goals.at_most("chaos.runs_with_an_agent_too_many_or_few", counts["wrong_agents"], 0)
        with journal_copy(self.desk.state_dir) as journal:
            orders = [id for id, kind in self.offered if "order" in kind and await journal.run(id)]
            self.durable.judge(goals, orders, await journal.runs())

    def judge_agent(self, history, effects):
        assignment, counts = history.started.assignment, self.counts
        unknown = any("outcome unknown" in message.text for message in history.messages)
        counts["outcomes_unknown"] += unknown
        counts["wrong_answers"] += assignment.role != "order" and history.outcome.output != answer(assignment.task)
        if assignment.role == "filer" or (assignment.role in ("sender", "courier") and not unknown):
            counts["effects_missing"] += not effects


def task_of(id):
    return f"The task of {id}."


def step_of(request):
    """(role, task, replies so far), which is unique in this load."""
    messages = request["messages"]
    task = [message["content"] for message in messages if message["role"] == "user"][-1]
    return messages[0]["content"].split()[0], task, sum(message["role"] == "assistant" for message in messages)


@contextmanager
def journal_copy(state_dir):
    """So that the next daemon finds the files just as the kill left them."""
    with tempfile.TemporaryDirectory() as folder:
        for path in state_dir.glob("journal.sqlite3*"):
            shutil.copy(path, folder)
        with read_journal(JournalSettings(), Path(folder)) as journal:
            yield journal


async def measure(goals, kills, seed=0):
    with temporary_desk(durable.CONFIG, tool_rounds=1, latency=0.02, record=100_000) as desk:
        chaos = Chaos(desk, seed)
        await chaos.begin()
        for _ in range(kills):
            await chaos.live_and_die()
        await chaos.recover()
        await chaos.judge(goals)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--short", dest="kills", action="store_const", const=8, help="8 kills")
    parser.add_argument("--seed", type=int, default=0)
    options, goals = parser.parse_args(), Goals()
    asyncio.run(measure(goals, options.kills, options.seed))
    return goals.finish()


if __name__ == "__main__":
    sys.exit(main())
