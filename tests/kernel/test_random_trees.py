"""Overlapping faults on random trees. For more of them: python -m tests.kernel.test_random_trees FIRST LAST"""

import asyncio
import itertools
import logging
import random
import sys
from collections import Counter
from contextlib import suppress

import pytest

from actors import Actor, ActorError, Refusal
from registry import Key, Registry
from registry.lowlevel import node_of, table_of
from supervisors import (
    Backoff,
    BaseSupervisor,
    ChildError,
    ChildSpec,
    DynamicSupervisor,
    RestartBudget,
    Supervisor,
    delete_child,
    recycle_child,
    restart_child,
    start_child,
    supervise,
    task_spec,
    terminate_child,
)
from tests.conformance.replay import on_virtual_time

ACTS = ["reply", "sleep", "defer", "share", "later", "continue", "crash", "stop", "ask", "flood", "link"]


class Worker(Actor):
    def __init__(self, world, key, trap_exit, init_time, terminate_time, release_time):
        self.world, self.key, self.trap_exit = world, key, trap_exit
        self.init_time, self.terminate_time, self.release_time = init_time, terminate_time, release_time
        self.shared = None

    async def init(self):
        world = self.world
        if self.key in world.latest and world.latest[self.key].alive:
            world.problems.append(f"{self.key} runs in two incarnations")
        world.latest[self.key] = self.ref
        world.resources += 1
        self.exit_stack.callback(self.released)
        self.exit_stack.push_async_callback(asyncio.sleep, self.release_time)
        world.registry.join("all", self.ref)
        self.send_when_idle(7, Worker.handle, None, "reply", None)
        await asyncio.sleep(self.init_time)
        if world.failing_inits[self.key] > 0:
            world.failing_inits[self.key] -= 1
            raise ValueError("init")

    def released(self):
        self.world.resources -= 1

    async def terminate(self, reason):
        await asyncio.sleep(self.terminate_time)

    async def handle(self, number, act, peer):
        world = self.world
        if number is not None:
            world.handled[number] += 1
        if not self.ref.alive:
            world.problems.append(f"{self.key} took a message after its death")
        match act:
            case "sleep":
                await asyncio.sleep(1)
            case "defer":
                return self.defer(asyncio.sleep(1, number))
            case "share":
                self.shared = self.shared or self.start_task(asyncio.sleep(2))
                return self.defer(self.shared)
            case "later":
                return self.reply_later(lambda reply: self.send_after(1, Worker.answer, reply, number))
            case "continue":
                self.continue_with(Worker.handle, next(world.numbers), "sleep", None)
            case "crash":
                raise ValueError("handler")
            case "stop":
                self.stop()
            case "ask":
                await world.registry.via(peer, Worker).call(Worker.handle, next(world.numbers), "sleep", None)
            case "flood":
                for _ in range(4):
                    await world.registry.via(peer, Worker).cast(Worker.handle, next(world.numbers), "reply", None)
            case "link" if other := world.registry.lookup(peer):
                self.link(other)
        return number

    async def answer(self, reply, number):
        reply.send(number)


class World:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.registry = Registry()
        self.numbers = itertools.count()
        self.problems, self.clients, self.workers = [], [], []
        self.parents, self.specs, self.latest = {}, {}, {}
        self.handled, self.failing_inits = Counter(), Counter()
        self.resources = 0

    def pick(self, *choices):
        return self.random.choice(choices)

    def plant(self, parent, depth):
        key, pick = Key("tree", "node", next(self.numbers)), self.pick
        options = {
            "restart": pick("permanent", "permanent", "permanent", "transient", "temporary"),
            "backoff": pick(None, None, Backoff(0.5, 2, jitter=0)),
            "budget": pick(None, None, RestartBudget(1, 10)),
            "exhausted": pick("forget", "keep", "keep", "escalate"),
        }
        if depth == 0 or (depth < 3 and self.random.random() < 0.35):
            options |= {"max_restarts": pick(1, 5, 50) if depth else 50, "shutdown": pick("infinity", "infinity", 1)}
            children = [self.plant(key, depth + 1) for _ in range(self.random.randint(1, 4))]
            if depth and self.random.random() < 0.25:
                spec = DynamicSupervisor.spec(key, **options)  # It gets its children from `add`.
            else:
                strategy = pick("one_for_one", "one_for_all", "rest_for_one")
                spec = Supervisor.spec(key, children, strategy=strategy, **options)
        elif self.random.random() < 0.1:
            spec = task_spec(asyncio.sleep, 1000, key=pick(key, None), id=key, **options)
        else:
            self.workers.append(key)
            habits = pick(False, True), pick(0, 0, 1), pick(0, 0.3, 8), pick(0, 0, 0.3, 4.5)
            spec = ChildSpec(Worker, key, (self, key, *habits), capacity=2, shutdown=pick(5, 0.5, 30), **options)
        self.parents[key], self.specs[key] = parent, spec
        return spec

    def client(self, work):
        async def run():
            with suppress(ActorError, Refusal):
                await work()

        self.clients.append(asyncio.create_task(run()))

    async def send(self, target, act, peer, timeout):
        number = next(self.numbers)
        reply = await self.registry.via(target, Worker).call(Worker.handle, number, act, peer, timeout=timeout)
        assert (reply, self.handled[number]) == (None if act == "share" else number, 1)

    def fault(self):
        pick, registry = self.pick, self.registry
        key = pick(*[each for each, parent in self.parents.items() if parent])
        parent = registry.via(self.parents[key], BaseSupervisor)
        match pick("kill", "kill", "kill parent", "stop", "break", "add", "ask", "send", "send", "send", "cancel"):
            case "kill":
                registry.via(key, Actor).kill()
            case "kill parent" if self.parents[parent.key]:
                parent.kill()
            case "stop":
                self.client(lambda: registry.via(key, Actor).stop(timeout=None))
            case "break":
                self.failing_inits[key] = pick(1, 2, 3)
            case "add":
                self.client(lambda: start_child(parent, self.specs[key]))
            case "ask":
                request = pick(terminate_child, restart_child, restart_child, recycle_child, delete_child)
                self.client(lambda: request(parent, key))
            case "send" if self.workers:
                message = pick(*self.workers), pick(*ACTS), pick(*self.workers), pick(None, 0.5, 5)
                self.client(lambda: self.send(*message))
                registry.broadcast(Worker, Worker.handle, None, "reply", None, group="all")
            case "cancel" if self.clients:
                pick(*self.clients).cancel()

    def crashed(self, crash):
        """Only the faults that were thrown may end an actor: no bug in a supervisor, and no clash of keys."""
        error = crash.reason.exception
        if crash.reason.kind == "error" and not isinstance(error, ValueError | ActorError):
            self.problems.append(crash)
        while error is not None:
            if isinstance(error, ChildError) and error.kind == "already_started":
                self.problems.append(crash)
            error = error.__cause__

    async def run(self):
        loop, registry = asyncio.get_running_loop(), self.registry
        loop.set_exception_handler(lambda _, context: self.problems.append(context))
        registry.on_crash(self.crashed)
        with suppress(ActorError):  # The root may give up.
            async with asyncio.timeout(5000), supervise(self.plant(None, 0), registry):
                for _ in range(60):
                    self.fault()
                    for _ in range(self.pick(0, 1, 2, 3)):
                        await asyncio.sleep(0)
                    await asyncio.sleep(self.pick(0, 0, 0, 0.001, 0.2, 1, 3))
                    for each in registry.snapshots(unnamed=True) if self.random.random() < 0.1 else ():
                        assert registry.inspect(each.key) is not None
                if self.pick(False, True):  # The others shut down in the thick of it.
                    await asyncio.sleep(400)
                    assert all(task.done() for task in self.clients), "a caller was never answered"
                    assert {each.status for each in registry.snapshots()} <= {"idle", "running", "dropped"}
        await asyncio.sleep(100)
        assert self.problems == []
        assert asyncio.all_tasks() == {asyncio.current_task()}
        assert [task.exception() for task in self.clients if not task.cancelled() and task.exception()] == []
        assert set(self.handled.values()) <= {1}
        assert (list(registry.snapshots(unnamed=True)), registry.groups(), self.resources) == ([], [], 0)
        assert (node_of(registry).tasks, table_of(registry).down) == ({}, {})
        assert [timer for timer in loop._scheduled if not timer.cancelled()] == []


@pytest.mark.parametrize("seed", range(60))
def test_nothing_hangs_leaks_is_delivered_twice_or_runs_in_two_incarnations(seed, caplog):
    caplog.set_level(logging.CRITICAL, "beamtree")
    on_virtual_time(World(seed).run())


if __name__ == "__main__":
    logging.getLogger("beamtree").disabled = True
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        try:
            on_virtual_time(World(seed).run())
        except Exception as error:
            error.add_note(f"with the seed {seed}")
            raise
