"""Writes a journal that holds every kind of entry, value, note and row, as `kill -9` leaves it.

python -m tests.compatibility.write_v2 > tests/compatibility/journal-v2.sql

Never write it again once it is released: what a later version adds goes into a fixture of its own.
"""

import asyncio
import multiprocessing
import os
import signal
import sqlite3
import tempfile
from contextlib import closing, suppress
from pathlib import Path
from unittest import mock

from registry import Key
from runtime import Limits, Team
from runtime.control import Client
from runtime.control.operations import Fire
from runtime.journal import Accept, Finish, OwnedJournal, Rewind
from runtime.testing import crash
from tests.compatibility.shop import BEGINNING, Cart, Shop, SoldOut, clock_at
from tests.support.media import image, pdf
from tests.support.waiting import until

ACME = {
    "account": "acme",
    "limits": Limits(tokens_per_day=10**5, tokens_per_session=10**5, time_per_day="20h", time_per_session="20h"),
}


def submitter(rt):
    async def submit(id, role=None, task=None, **options):
        return await rt.submit(task or f"job-{id}", role=role, id=id, **{"session": id} | options)

    return submit


async def waiting(run):
    """Until it needs a person."""
    while (await run.report()).status != "waiting":
        await asyncio.sleep(0.01)
    return run


async def finish_some(shop):
    rt, submit = shop.rt, submitter(shop.rt)
    given = {"files": {"given.txt": "given"}, "attachments": [pdf()], "data": {"customer": "Ann"}}
    history = [("user", "Hello."), ("assistant", "Good day.")]
    for id, role, options in [
        ("keep", "keeper", {**given, **ACME, "instructions": "Be brief."}),
        ("history", "writer", {"history": history, "session": None}),
        ("note", "clerk", {}),
        ("overflow", "clerk", {"session": "note"}),
        ("gossip", "clerk", {}),
        ("empty", "writer", {}),
        ("reordering", "reordering", {}),
        ("forgotten", "writer", {}),
        ("layers", None, {"team": Team(roles=["boss", "critic"], order="layered"), "task": "job-boss"}),
    ]:
        assert (result := await (await submit(id, role, **options)).result()).status == "completed", result
    await rt.forget("forgotten")


async def leave_agents_at_work(shop):
    submit = submitter(shop.rt)
    await submit("lead", "lead")
    await submit("coach", "coach", "job-coach-stalls")
    await submit("plan", plan=True)
    await submit("panel", team="panel")
    await submit("tool-hangs", "clerk")
    await submit("transfer", "clerk")
    await submit("user", "clerk")
    await submit("foreign", "foreign")
    await (await waiting(await submit("amended", "clerk"))).approve(arguments={"what": "amended-hangs"})
    await waiting(await submit("asks", "clerk"))
    await submit("queued", "clerk", session="asks", on_busy="queue", files={"late.txt": "late"})

    await submit("replaced", "writer", "job-replaced-stalls", session="mail")
    await until(lambda: "job-replaced-stalls" in shop.held)
    mail = await submit("mail", "keeper", "job-mail-stalls", on_busy="interrupt", data={"customer": "Bob"})
    await submit("timed", "writer", "job-timed-stalls", **ACME)
    await until(lambda: "job-mail-stalls" in shop.held)
    await mail.send("One.", id="one", attachments=[image("sent")])

    failed = await submit("fails", "clerk", "job-fails-stalls")
    await failed.result()
    await failed.retry()
    original = await submit("original", "clerk")
    await original.result()
    answer = [step for step in await original.steps() if step.kind == "model"][-1]
    await original.fork(answer.id, id="fork", message="Another go.")

    await submit("host", "writer")
    await until(lambda: "job-host" in shop.calls)
    steer = await submit("steer", "writer", "Steered.", session="host", on_busy="steer")
    while not (await steer.report()).joined:
        await asyncio.sleep(0.01)
    shop.go_on.set()


async def leave_workflows_at_work(shop):
    rt, submit = shop.rt, submitter(shop.rt)
    question = await waiting(await submit("question", "question"))
    await question.send("once", topic="hook", id="hook-1")
    await submit("order", "order")
    await submit("step-hangs", "payment", "step-hangs")
    await waiting(await submit("step-asks", "payment", "step-asks"))

    for id, role, task in [
        ("unknown", "payment", "unknown-hangs"),
        ("again", "payment", "again-hangs"),
        ("diverged", "changing", "diverged"),
        ("reconciled", "changing", "reconciled"),
    ]:
        run = await submit(id, role, task)
        await until(lambda task=task: task in shop.effects)
        await asyncio.sleep(0.05)
        shop.changed.add(task)
        await crash(rt.registry, f"{id}/{role}/0")
        await waiting(run)
    await (await rt.attach("reconciled")).resolve("reuse")
    await (await rt.attach("again")).resolve("retry")

    charge = await waiting(await submit("charge", "charge"))
    await charge.approve()
    await charge.result()
    await charge.retry()

    booking = await submit("booking", "booking")
    await until(lambda: "booking" in shop.effects)
    await asyncio.sleep(0.05)
    shop.cancelling = asyncio.create_task(booking.cancel())


async def leave_actors_at_work(shop, folder):
    ann, bob, eve = (shop.rt.actor(Key(name, "cart", 0), Cart) for name in ("ann", "bob", "eve"))
    await ann.call(Cart.add, "tea", id="click-1")
    with suppress(SoldOut):
        await ann.call(Cart.add, "caviar", id="click-2")
    await ann.cast(Cart.add, "caviar")
    await ann.call(Cart.add_later, "milk")
    await ann.call(Cart.give, "bob", "jam")
    await ann.call(Cart.give, "cy", "bread")
    await bob.cast(Cart.buy)
    await bob.cast(Cart.add, "salt")
    await eve.cast(Cart.review)
    async with Client(Path(folder)) as daemon:
        await daemon.perform(Fire("hourly"))
        await asyncio.sleep(0.01)
        await daemon.perform(Fire("hourly"))


def is_too_late(write, shop):
    """The kill comes before these, to leave a message in an outbox, a steer's answer, and an actor to be renewed."""
    late = [(Accept, "_actor:cy/cart/0"), (Finish, "steer")]
    late += [(Rewind, "_actor:eve/cart/0")] if "job-review" in shop.calls else []
    return (type(write), getattr(write, "run", None)) in late


async def work_until_killed(folder):
    def commit(self, lease, *writes, real=OwnedJournal.commit):
        return asyncio.Future() if any(is_too_late(each, shop) for each in writes) else real(self, lease, *writes)

    shop = Shop(folder, "first")
    with mock.patch.object(OwnedJournal, "commit", commit):
        async with shop.rt:
            await finish_some(shop)
            await leave_agents_at_work(shop)
            await leave_workflows_at_work(shop)
            await leave_actors_at_work(shop, folder)
            await asyncio.sleep(3)  # for all to reach their places, and those that wait to be parked
            os.kill(os.getpid(), signal.SIGKILL)


def first_life(folder):
    with clock_at(BEGINNING):
        asyncio.run(asyncio.wait_for(work_until_killed(folder), 30))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        process = multiprocessing.get_context("fork").Process(target=first_life, args=(folder,))
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        with closing(sqlite3.connect(Path(folder, "journal.sqlite3"))) as db:
            print(f"PRAGMA auto_vacuum = {db.execute('PRAGMA auto_vacuum').fetchone()[0]};")
            text = "\n".join(db.iterdump()).replace(f"{Path(__file__).parents[2]}/", "")
            print(text.replace(f"'{os.uname().nodename}-", "'host-"))
