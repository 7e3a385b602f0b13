"""Replay scenarios that were recorded on BEAM, on virtual time: python replay.py FILE.jsonl...

README.md, beside this file, describes the format. Only beamtree's public API is used.
"""

import argparse
import asyncio
import json
import logging
import sys
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from actors import Actor, ActorDied, CallTimeout, Ignore, Reason, StartFailed, Stop
from registry import Key, KeyTaken, Registry
from runtime.testing import virtual_time
from supervisors import (
    ChildError,
    ChildSpec,
    DynamicSupervisor,
    Supervisor,
    count_children,
    delete_child,
    restart_child,
    start_child,
    start_link,
    supervise,
    terminate_child,
)

PATIENCE = 120  # Virtual seconds for one step to settle.


class Raised(Exception):
    """What the `raise` command raises."""


def parse_reason(text):
    if text == "timeout":
        return Reason.of(CallTimeout())
    kind, _, detail = text.partition(":")
    return Reason(kind, detail)


def show_reason(reason):
    if isinstance(reason.exception, Raised):
        return f"error:{reason.exception}"
    if isinstance(reason.exception, CallTimeout):
        return "timeout"
    if isinstance(reason.exception, ActorDied):
        return show_reason(reason.exception.reason)
    return f"{reason.kind}:{reason.detail}" if reason.detail else reason.kind


def key(name):
    return Key("scenario", name)


class Book:
    """One scenario's bookkeeping."""

    def __init__(self):
        self.registry = Registry()
        self.driver = self.watcher = None
        self.log = []
        self.starts = Counter()
        self.labels = {}
        self.latest = {}
        self.dynamic = set()
        self.hung = set()

    def born(self, id, ref):
        self.starts[id] += 1
        self.labels[ref] = f"{id}.{self.starts[id]}"
        self.note(ref, "init")
        return self.starts[id]

    def started(self, id, ref):
        self.latest[id] = ref
        self.watcher.watch(ref)

    def note(self, ref, event):
        self.log.append((self.labels[ref], event))

    def target(self, id):
        return self.registry.via(key(id[1:]), Worker) if id.startswith("@") else self.latest[id]

    def child_spec(self, spec, under_static=True):
        options = {
            "id": spec["id"],
            "restart": spec.get("restart", "permanent"),
            "significant": under_static and spec.get("significant", False),  # Nothing else on BEAM reads it.
        }
        shutdown = spec.get("shutdown", "infinity" if "strategy" in spec else 5000)
        options["shutdown"] = shutdown if isinstance(shutdown, str) else shutdown / 1000
        if "strategy" not in spec:
            return ChildSpec(Worker, key(spec["name"]) if "name" in spec else None, (self, spec), **options)
        options |= {"max_restarts": spec.get("max_restarts", 3), "max_seconds": spec.get("max_seconds", 60)}
        if spec["strategy"] == "dynamic":
            made = LoggedDynamicSupervisor.spec(max_children=spec.get("max_children"), **options)
        else:
            children = map(self.child_spec, spec.get("children", []))
            auto_shutdown = spec.get("auto_shutdown", "never")
            made = LoggedSupervisor.spec(
                None, children, strategy=spec["strategy"], auto_shutdown=auto_shutdown, **options
            )
        return replace(made, args=(self, spec["id"], *made.args))


class Participant(Actor):
    async def ping(self):
        return True


class Logged(Participant):
    def __init__(self, book, id, *args):
        super().__init__(*args)
        self.book, self.id = book, id

    async def init(self):
        self.book.born(self.id, self.ref)
        await super().init()
        self.book.started(self.id, self.ref)
        if isinstance(self, DynamicSupervisor):
            self.book.dynamic.add(self.ref)


class LoggedSupervisor(Logged, Supervisor):
    pass


class LoggedDynamicSupervisor(Logged, DynamicSupervisor):
    pass


class Worker(Participant):
    def __init__(self, book, spec):
        self.book, self.spec = book, spec
        self.count = 0
        self.monitors = {}

    async def init(self):
        incarnation = self.book.born(self.spec["id"], self.ref)
        self.trap_exit = self.spec.get("trap", False)
        match self.spec.get("init", [])[incarnation - 1 : incarnation]:
            case [] | ["ok"]:
                self.book.started(self.spec["id"], self.ref)
            case ["ignore"]:
                raise Ignore
            case [reason]:
                raise Stop(parse_reason(reason))

    async def terminate(self, reason):
        self.book.note(self.ref, f"terminate {show_reason(reason)}")
        linger = self.spec.get("linger") if show_reason(reason) == "shutdown" else None
        if linger == "forever":
            self.book.hung.add(self.ref)
            await asyncio.Event().wait()
        elif linger:
            await asyncio.sleep(linger / 1000)

    async def handle_exit(self, sender, reason):
        self.book.note(self.ref, f"got_exit {self.book.labels.get(sender, 'outside')} {show_reason(reason)}")

    async def handle_down(self, monitor, reason):
        self.book.note(self.ref, f"got_down {self.book.labels[monitor.ref]} {show_reason(reason)}")

    async def run(self, command):
        match command:
            case ["incr"]:
                self.count += 1
                return self.count
            case ["stop", reason]:
                raise Stop(parse_reason(reason))
            case ["raise", what]:
                raise Raised(what)
            case ["sleep", ms]:
                await asyncio.sleep(ms / 1000)
            case ["link", id]:
                self.link(self.book.latest[id])
            case ["unlink", id]:
                self.unlink(self.book.latest[id])
            case ["monitor", id]:
                self.monitors[id] = self.monitor(self.book.latest[id])
            case ["demonitor", id]:
                self.monitors[id].cancel()
            case ["register", name]:
                try:
                    self.book.registry.register(key(name), self.ref)
                except KeyTaken:
                    return {"error": "already_registered"}
            case ["unregister", name]:
                self.book.registry.unregister(key(name), self.ref)
            case _:
                raise ValueError(f"unknown command {command}")
        return "ok"


class Watcher(Actor):
    """The outside monitor."""

    def __init__(self, book):
        self.book, book.watcher = book, self
        self.watched = set()

    def watch(self, ref):
        # Not a message: the monitor has to be in place before anything else runs.
        self.watched.add(ref)
        self.monitor(ref)

    async def handle_down(self, monitor, reason):
        self.watched.remove(monitor.ref)
        self.book.note(monitor.ref, f"down {show_reason(reason)}")


class Driver(Actor):
    trap_exit = True

    def __init__(self, book):
        self.book = book

    async def init(self):
        await start_link(ChildSpec(Watcher, args=(self.book,)))

    async def result_of(self, step):
        try:
            return await self.perform(step)
        except CallTimeout:
            return {"error": "timeout"}
        except (ActorDied, StartFailed) as error:
            return {"error": show_reason(error.reason)}
        except ChildError as error:
            kind = "bad_combination" if error.kind == "invalid" else error.kind
            return "ignore" if kind == "ignored" else {"error": kind}

    async def perform(self, step):
        book = self.book
        match step:
            case ["start", spec]:
                await start_link(book.child_spec(spec, under_static=False))
            case ["call", id, command, *ms]:
                return await book.target(id).call(Worker.run, command, timeout=ms[0] / 1000 if ms else 5)
            case ["cast", id, command]:
                await book.target(id).cast(Worker.run, command)
            case ["stop", id, reason]:
                was_alive = book.latest[id].alive
                ended = await book.latest[id].stop(parse_reason(reason), timeout=None)
                if not was_alive or show_reason(ended) != reason:
                    return {"error": show_reason(ended)}
            case ["parent_exit", id, reason]:
                send_exit(book.latest[id], reason)
            case ["start_child", sup, spec]:
                await start_child(book.latest[sup], book.child_spec(spec, book.latest[sup] not in book.dynamic))
            case ["terminate_child", sup, id]:
                await terminate_child(book.latest[sup], book.latest[id] if book.latest[sup] in book.dynamic else id)
            case ["restart_child", sup, id]:
                await restart_child(book.latest[sup], id)
            case ["delete_child", sup, id]:
                await delete_child(book.latest[sup], id)
            case ["count_children", sup]:
                return asdict(await count_children(book.latest[sup]))
            case ["whereis", name]:
                return book.labels.get(book.registry.lookup(key(name)))
            case ["sleep", ms]:
                await asyncio.sleep(ms / 1000)
            case _:
                raise ValueError(f"unknown step {step}")
        return "ok"


def send_exit(ref, reason):
    if reason == "kill":
        ref.kill()
    else:
        ref.exit(parse_reason(reason))


async def is_quiet(book, ref):
    if not ref.alive:
        return ref not in book.watcher.watched
    with suppress(CallTimeout, ActorDied):
        return ref in book.hung or await ref.call(Participant.ping, timeout=0.005)
    return False


async def settle(book):
    while True:
        await asyncio.sleep(0.001)  # Virtual time moves only once nothing is ready to run.
        logged = len(book.log)
        if all([await is_quiet(book, ref) for ref in list(book.labels)]) and len(book.log) == logged:
            return


async def run_step(book, step):
    async with asyncio.timeout(PATIENCE + (step[1] / 1000 if step[0] == "sleep" else 0)):
        if step[0] == "exit":
            send_exit(book.latest[step[1]], step[2])
            result = "ok"
        else:
            result = await book.driver.call(Driver.result_of, step, timeout=None)
        await settle(book)
    log, book.log = book.log, []
    return {"result": result, "log": log}


def without_nulls(part):
    """To the recorder, an option that is null is one that is absent."""
    if isinstance(part, dict):
        return {name: without_nulls(value) for name, value in part.items() if value is not None}
    return list(map(without_nulls, part)) if isinstance(part, list) else part


async def observe(scenario):
    """What beamtree does with a scenario, in the form that record.exs writes."""
    plan = without_nulls([["start", scenario["tree"]], *scenario["steps"]])
    book = Book()
    async with supervise(ChildSpec(Driver, args=(book,), shutdown="brutal_kill"), book.registry) as book.driver:
        try:
            steps = [await run_step(book, step) for step in plan]
            alive = sorted(label for ref, label in book.labels.items() if ref.alive)
            return {"steps": steps, "final": {"alive": alive, "starts": dict(book.starts)}}
        finally:
            for ref in book.labels:
                ref.kill()
            await asyncio.sleep(1)


def by_incarnation(log):
    events = defaultdict(list)
    for who, event in log:
        events[who].append(event)
    return dict(events)


def milestones(log):
    return [f"{who} {event.split()[0]}" for who, event in log if event.split()[0] in ("init", "terminate")]


def differences(scenario, seen):
    steps = [["start", "..."], *scenario["steps"]]
    for number, (step, expected, got) in enumerate(zip(steps, scenario["expect"], seen["steps"], strict=True)):
        where = f"step {number} {json.dumps(step)}"
        if got["result"] != expected["result"]:
            yield f"{where}: result {got['result']!r}, expected {expected['result']!r}"
        if by_incarnation(got["log"]) != expected.get("events", {}):
            yield f"{where}: events {by_incarnation(got['log'])}, expected {expected.get('events', {})}"
        for chain in expected.get("order", []):
            remaining = iter(milestones(got["log"]))
            if not all(entry in remaining for entry in chain):
                yield f"{where}: order {milestones(got['log'])}, expected {chain}"
    if seen["final"] != scenario["final"]:
        yield f"final: {seen['final']}, expected {scenario['final']}"


def on_virtual_time(work):
    async def main():
        with virtual_time():
            return await work

    return asyncio.run(main())


def replay(scenario):
    """The first way in which beamtree differs from the recording, or None."""
    try:
        return next(differences(scenario, on_virtual_time(observe(scenario))), None)
    except Exception as error:
        return f"did not finish: {error!r}"


def load(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8-sig").splitlines() if line.strip()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", metavar="FILE.jsonl")
    try:
        scenarios = [scenario for path in parser.parse_args().files for scenario in load(path)]
    except (OSError, ValueError) as error:
        parser.error(f"cannot read the scenarios: {error}")
    logging.getLogger("beamtree").setLevel(logging.CRITICAL)
    failed = 0
    for scenario in scenarios:
        if difference := replay(scenario):
            failed += 1
            print(f"FAILED {scenario.get('name')}: {difference}")
    print(f"{len(scenarios) - failed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
