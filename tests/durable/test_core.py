"""The durable core by itself, under a program that knows nothing of models: it adds up the numbers that it is told."""

import asyncio
import itertools
from contextlib import asynccontextmanager, suppress
from typing import Annotated, Literal

import pytest
from pydantic import Field, TypeAdapter

from actors import ActorDied
from registry import Key, Registry
from runtime import durable
from runtime.durable import Crashed, Decided, Entry, InboxRead, Letter, Question, Received
from runtime.journal import Accept, Finish
from runtime.replicas import Replicas
from supervisors import supervise
from tests.support.faults import FaultyJournal, storage, virtual_clock
from tests.support.waiting import until

pytestmark = pytest.mark.virtual_time


class Begun(Entry):
    kind: Literal["begun"] = "begun"


class Ended(Entry):
    kind: Literal["ended"] = "ended"
    status: str


ENTRY = TypeAdapter(
    Annotated[Begun | Ended | Received | InboxRead | Question | Decided | Crashed, Field(discriminator="kind")]
)


class Sum(durable.ProcessState):
    def __init__(self, _first):
        super().__init__()
        self.read, self.status = [], None

    def apply(self, entry):
        if isinstance(entry, InboxRead):
            self.read += self.inbox()
        if isinstance(entry, Ended):
            self.finished, self.status = True, entry.status
        super().apply(entry)


class AdderProcess(durable.Process):
    capacity = 2

    def stop(self, status, error=None):
        if not self.ended:
            self.finish(status, self.append(Ended(status=status)))


class Adder(durable.ProgramActor):
    async def main(self, context):
        state = context.process.state
        while "0" not in state.read:
            await (context.read_inbox() if state.unread else asyncio.sleep(1))
        await context.ask_person(Question(call_id="sign"))
        await context.receive("sign", "a signature")
        context.process.stop("completed")


class Lead(durable.Coordinator):
    async def main(self, context):
        run = context.run
        began = await context.step("began", float, context.now)
        adder = await context.child(run.processes.get("adder") or run.begin())
        total = sum(map(int, adder.state.read))
        run.conclude(adder.state.status, Finish(run.id, adder.state.status, f"{total} {began}"))


class SumRun(durable.Run):
    process_class = Adder

    def restore(self, record, rows):
        own, states = durable.fold_streams(rows, ENTRY.validate_json, Sum)
        for state in states:
            self.enlist(state)
        return own

    def enlist(self, state):
        self.add(
            process := AdderProcess(
                self, self.store, "adder", self.store.take_key("adder", 0, resuming=True), state, None
            )
        )
        return process

    def begin(self):
        (process := self.enlist(Sum(None))).append(Begun())
        return process

    def failure(self, error):
        return Finish(self.id, "failed", error.kind)


class Sums(durable.Directory):
    coordinator_class = Lead

    def new_run(self, id, session):
        return SumRun(self.environment, self, id, session)

    async def tell(self, text):
        async def send(run):
            if "adder" not in run.processes:
                return await asyncio.sleep(0.01)
            return await Letter(Received(text=text), id=text).send(run, run.processes["adder"])

        await self.act("r", send, until_true=True)

    async def sign(self):
        async def answer(run):
            if not run.questions:
                return await asyncio.sleep(1)
            await run.answer(Decided(call_id="sign", approved=True))
            return True

        await self.act("r", answer, until_true=True)
        await until(lambda: not self.runs)


@asynccontextmanager
async def sums(journal):
    clock = virtual_clock()
    environment = durable.Environment(
        registry=Registry(), journal=journal, clock=clock, replicas=Replicas(journal, clock)
    )
    directory = Sums(environment)
    with suppress(ActorDied):
        async with supervise(durable.work_spec(directory, lease=15, resume=True), environment.registry):
            yield directory
            journal.die()
    await journal.end_leases()


async def test_each_message_is_read_once_and_a_step_runs_once_whichever_commit_is_the_last():
    async def work(directory):
        for text in "54320":
            await directory.tell(text)
        await asyncio.sleep(60)
        await directory.sign()

    for fatal in itertools.count(1):
        async with storage() as journal:
            await journal.commit(None, Accept("r", "s", ""))
            began, faulty = virtual_clock().now(), FaultyJournal(journal, fatal, FaultyJournal.die)
            async with sums(faulty) as directory:
                ends = [asyncio.create_task(work(directory)), asyncio.create_task(faulty.dead.wait())]
                await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
                for each in ends:
                    each.cancel()
            await asyncio.sleep(10)
            async with sums(FaultyJournal(journal)) as directory:
                await work(directory)
            total, noted = (await journal.run("r")).result.split()
        assert (int(total), float(noted)) == (14, pytest.approx(began, abs=1))
        if not faulty.struck:
            break
    assert fatal > 12


async def test_a_run_that_only_waits_leaves_no_actor_and_one_that_works_stays():
    async with storage() as journal, sums(FaultyJournal(journal)) as directory:
        await journal.commit(None, Accept("r", "s", ""))
        await directory.tell("1")
        await asyncio.sleep(100)
        assert Key("s", "adder") in directory.environment.registry
        await directory.tell("0")
        await asyncio.sleep(100)
        assert (directory.environment.registry.select(session="s"), directory.runs, directory.parked) == ({}, {}, 1)
        assert [each.key for each in await journal.parked()] == ["s/adder/0"]


async def test_a_process_that_keeps_crashing_ends_as_failed():
    async with storage() as journal, sums(FaultyJournal(journal)) as directory:
        await journal.commit(None, Accept("r", "s", ""))
        kills = 0
        while (await journal.run("r")).result is None:
            if victim := directory.environment.registry.lookup(Key("s", "adder")):
                victim.kill()
                kills += 1
            await asyncio.sleep(6)
        assert ((await journal.run("r")).status, kills) == ("failed", SumRun.max_crashes + 1)
