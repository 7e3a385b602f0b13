"""What waiting costs: runs that wait for approval, and a producer that waits for room in an agent's mailbox.

    python -m benchmarks.waiting [--runs 100000] [--only apart|together|producer]

The runs are made twice: `apart`, each in a session of its own, and `together`, in ten sessions. The process that
accepts them is compared with itself after a warm-up, and a restart with one on a journal that has only the warm-up.
A restart is ready once it has finished a new run. The producer's own pace is measured first, against a mailbox that
has room, and the agent is then made a hundred times slower. Memory is the resident set, so this needs Linux.
"""

import argparse
import asyncio
import itertools
import multiprocessing
import random
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

from benchmarks.actors.measure import rss
from benchmarks.goals import Goals
from registry import Key
from runtime import Limits, Role, Runtime, tool
from runtime.control import Client
from runtime.control import operations as ops
from runtime.testing import ScriptedModel, hang, tool_call

SESSIONS = {"apart": None, "together": 10}
IN_HAND = 200  # runs on their way to the approval at a time
WARM_UP = 1000
RESTARTS = 5
WOKEN = 200
IDLE = 1.0  # `session_idle`, so that the last runs need not be given 30 s to leave memory

MAILBOX = 10
SPEED_UP = 100
MESSAGE_CHARS = 1000
SECONDS = 30
READER = Key("s", "reader", 0)


class ForgetfulModel(ScriptedModel):
    """Keeps no record of its requests, which would count as the runtime's memory."""

    async def send(self, model, request, listener):
        self.requests.clear()
        return await super().send(model, request, listener)


def megabytes():
    return rss() / 1e6


def in_new_process(work, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_run, work, *args).result()


def _run(work, *args):
    return asyncio.run(work(*args))


# Runs that wait for approval


async def pay(order: str) -> str:
    return f"Paid {order}."


def cashier(request):
    last = request.messages[-1]
    return last.text if last.role == "tool" or not request.tools else tool_call("pay", order=last.text)


def desk(folder):
    roles = {"cashier": Role(tools=[tool(pay, approval=True)])}
    return Runtime(state_dir=folder, model=ForgetfulModel(cashier), roles=roles, limits=Limits(session_idle=IDLE))


async def leave_waiting(rt, ids, sessions):
    room = asyncio.Semaphore(IN_HAND)

    async def note_requests(requests):
        async for _ in requests:
            room.release()

    with rt.events(["approval_requested"]) as requests:
        async with asyncio.TaskGroup() as group:
            noting = group.create_task(note_requests(requests))
            for n, id in enumerate(ids):
                await room.acquire()
                group.create_task(rt.submit(id, role="cashier", id=id, session=sessions and f"s{n % sessions}"))
            for _ in range(IN_HAND):
                await room.acquire()
            noting.cancel()
    await wait_asleep(rt)


async def wait_asleep(rt):
    while rt.registry.select(role="_session"):
        await asyncio.sleep(0.1)


async def approve(rt, id):
    """Whether the run then ends as it should."""
    run = await rt.attach(id)
    await run.approve()
    return (await run.result()).output == f"Paid {id}."


async def accept(folder, runs, sessions):
    async with desk(folder) as rt:
        await leave_waiting(rt, warm_up := [f"warm-up-{n}" for n in range(WARM_UP)], sessions)
        for start in range(0, WARM_UP, IN_HAND):
            await asyncio.gather(*(approve(rt, id) for id in warm_up[start : start + IN_HAND]))
        await wait_asleep(rt)
        before, began = megabytes(), time.perf_counter()
        await leave_waiting(rt, (f"order-{n}" for n in range(runs)), sessions)
        return {"before_mb": before, "after_mb": megabytes(), "seconds": time.perf_counter() - began}


async def restart(folder, launched, ids):
    began = time.monotonic()
    async with desk(folder) as rt:
        await rt.ask("writer", "Are you there?")
        ready = time.monotonic()
        figures = {"from_launch_ms": 1000 * (ready - launched), "from_imported_ms": 1000 * (ready - began)}
        if ids is None:
            return figures
        await asyncio.sleep(6)  # the lease is renewed, and due runs are looked for, every 5 s
        memory, seconds, wrong = megabytes(), [], 0
        for id in ids:
            began = time.perf_counter()
            wrong += not await approve(rt, id)
            seconds.append(time.perf_counter() - began)
        async with Client(folder) as client:
            began = time.perf_counter()
            await client.perform(ops.Dump())
            dump = time.perf_counter() - began
        return {"mb": memory, "wrong": wrong, "wake": seconds, "dump": dump}


def measure_accepting(name, folder, runs, goals):
    empty, full = folder / f"{name}-empty", folder / name
    in_new_process(accept, empty, 0, SESSIONS[name])
    accepted = in_new_process(accept, full, runs, SESSIONS[name])
    goals.note(f"{name}.accepting", **accepted, journal_mb=(full / "journal.sqlite3").stat().st_size / 1e6)
    goals.at_most(f"{name}.accepting.extra_mb", accepted["after_mb"] - accepted["before_mb"], 30)


def measure_restarts(name, folder, runs, goals):
    empty, full = folder / f"{name}-empty", folder / name
    starts = {empty: [], full: []}
    for _, state in itertools.product(range(RESTARTS), starts):  # in turn, so that each meets the same machine
        starts[state].append(in_new_process(restart, state, time.monotonic(), None))
    for clock in ("from_launch_ms", "from_imported_ms"):
        without, with_runs = (median(each[clock] for each in starts[state]) for state in (empty, full))
        goals.note(f"{name}.ready.{clock}", empty=without, with_runs=with_runs)
        goals.at_most(f"{name}.ready.{clock}.ratio", with_runs / without, 2)

    chosen = {0, runs - 1, *random.Random(0).sample(range(runs), min(WOKEN, runs))}
    without = in_new_process(restart, empty, time.monotonic(), [])
    woken = in_new_process(restart, full, time.monotonic(), [f"order-{n}" for n in chosen])
    goals.note(f"{name}.restarted", empty_mb=without["mb"], with_runs_mb=woken["mb"], dump_ms=1000 * woken["dump"])
    goals.at_most(f"{name}.restarted.extra_mb", woken["mb"] - without["mb"], 30)
    goals.note(f"{name}.approval_to_result_ms", median=1000 * median(woken["wake"]), most=1000 * max(woken["wake"]))
    goals.at_most(f"{name}.approved_but_not_completed", woken["wrong"], 0)


# A fast producer


async def produce(rt, numbers):
    for n in numbers:
        await rt.send(READER, f"{n} ".ljust(MESSAGE_CHARS, "x"), id=str(n), timeout=None)


async def start_reader(rt):
    run = await rt.submit("Read.", role="reader", session="s")
    while READER not in rt.registry:
        await asyncio.sleep(0.01)
    return run


async def free_pace(folder, messages=2000):
    roles = {"reader": Role(mailbox=messages)}
    async with Runtime(state_dir=folder, model=ForgetfulModel(hang()), roles=roles) as rt:
        run, began = await start_reader(rt), time.perf_counter()
        await produce(rt, range(messages))
        pace = messages / (time.perf_counter() - began)
        await run.cancel()
    return pace


async def slowed_pace(folder, step):
    """The agent reads a whole mailbox in each `step` seconds."""
    read, numbers, memory, full = [], itertools.count(), [], []

    def respond(request):
        said = (part for each in request.messages[1:] if each.role == "user" for part in each.text.split("\n\n"))
        read[:] = (int(part.split()[0]) for part in said)
        return tool_call("note", count=len(read))

    def note(count: int) -> int:
        return count

    roles = {"reader": Role(mailbox=MAILBOX, tools=[note])}
    model, limits = ForgetfulModel(respond, delay=step), Limits(steps_per_agent=10**6)
    async with Runtime(state_dir=folder, model=model, roles=roles, limits=limits) as rt, Client(folder) as client:
        run, began = await start_reader(rt), time.perf_counter()
        producing = asyncio.create_task(produce(rt, numbers))
        while (seconds := time.perf_counter() - began) < SECONDS:
            await asyncio.sleep(0.2)
            [row] = (await client.perform(ops.Dump(role="reader")))["actors"]
            full.append(row["mailbox"] == row["capacity"] == MAILBOX)
            memory.append(megabytes())
        producing.cancel()
        await run.cancel()
    return {"sent": next(numbers) - 1, "read": read, "seconds": seconds, "memory": memory, "full": full}


def measure_producer(folder, goals):
    free = in_new_process(free_pace, folder / "free")
    seen = in_new_process(slowed_pace, folder / "slowed", MAILBOX * SPEED_UP / free)
    sent, read, memory = seen["sent"], seen["read"], seen["memory"]
    quarter = len(memory) // 4
    second, last = median(memory[quarter : 2 * quarter]), median(memory[-quarter:])
    goals.note("producer.per_second", alone=free, sent=sent / seen["seconds"], read=len(read) / seen["seconds"])
    goals.note("producer.memory_mb", second_quarter=second, last_quarter=last, peak=max(memory))
    # A mailbox that the agent has just emptied may not have reached the model yet.
    goals.at_most("producer.sent_but_unread", sent - len(read), 2 * MAILBOX)
    goals.at_most("producer.read_out_of_place", sum(n != place for place, n in enumerate(read)), 0)
    goals.at_most("producer.memory_growth", last / second, 1.05)
    goals.at_most("producer.share_of_dumps_not_full", seen["full"].count(False) / len(seen["full"]), 0.1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=100_000, help="runs that wait for approval")
    parser.add_argument("--only", choices=[*SESSIONS, "producer"])
    options, goals = parser.parse_args(), Goals()
    with tempfile.TemporaryDirectory() as folder:
        for name in SESSIONS:
            if options.only in (None, name):
                measure_accepting(name, Path(folder), options.runs, goals)
                measure_restarts(name, Path(folder), options.runs, goals)
        if options.only in (None, "producer"):
            measure_producer(Path(folder), goals)
    return goals.finish()


if __name__ == "__main__":
    sys.exit(main())
