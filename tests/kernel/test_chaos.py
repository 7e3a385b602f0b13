"""Faults that overlap. No rule waits for the last one's effects: time passes only when a rule says so."""

import asyncio
import itertools
import logging
import threading
from collections import Counter, defaultdict
from contextlib import ExitStack

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from actors import Actor, ActorError, Refusal, StartFailed
from registry import Key, Registry
from runtime.testing import virtual_time
from supervisors import (
    Backoff,
    BaseSupervisor,
    ChildError,
    ChildSpec,
    DynamicSupervisor,
    RestartBudget,
    Supervisor,
    recycle_child,
    restart_child,
    start_child,
    supervise,
    terminate_child,
)

CAPACITY = 2
PARENTS = {"a": "fixed", "b": "fixed", "c": "fixed", "d": "pool", "e": "pool", "fixed": "root", "pool": "root"}
workers = st.sampled_from("abcde")
anyone = st.sampled_from(list(PARENTS))
options = st.fixed_dictionaries(
    {
        "restart": st.sampled_from(["permanent", "permanent", "transient", "temporary"]),
        "shutdown": st.sampled_from([5.0, 0.5, "brutal_kill"]),
        "overflow": st.sampled_from(["block", "block", "drop_oldest", "drop_newest"]),
        "backoff": st.sampled_from([None, Backoff(0.5, 2, jitter=0)]),
        "budget": st.sampled_from([None, RestartBudget(2, 10)]),
    }
)
habits = st.tuples(st.booleans(), st.sampled_from([0, 1]), st.sampled_from([0, 1]))
acts = st.sampled_from(["reply", "reply", "sleep", "defer", "refuse", "crash", "deferred crash", "stop", "ask", "link"])


def key(role):
    return Key("chaos", role)


class No(Refusal):
    pass


class Worker(Actor):
    def __init__(self, world, role, trap_exit, init_time, terminate_time):
        self.world, self.role, self.trap_exit = world, role, trap_exit
        self.init_time, self.terminate_time = init_time, terminate_time

    async def init(self):
        self.world.resources += 1
        self.exit_stack.callback(self.release)
        self.send_every(0.7, Worker.tick)
        self.send_after(1000, Worker.tick)
        self.start_task(asyncio.Event().wait())
        await asyncio.sleep(self.init_time)
        if self.world.failing_inits[self.role] > 0:
            self.world.failing_inits[self.role] -= 1
            raise ValueError("init")

    def release(self):
        self.world.resources -= 1

    async def terminate(self, reason):
        await asyncio.sleep(self.terminate_time)

    async def tick(self):
        self.world.check_bounds()

    async def handle(self, sender, number, act, peer):
        self.world.handled[sender].append(number)
        self.world.check_bounds()
        if act == "sleep":
            await asyncio.sleep(1)
        elif act in ("defer", "deferred crash"):
            return self.defer(self.slowly(number, crash=act != "defer"))
        elif act == "refuse":
            raise No
        elif act == "crash":
            raise ValueError("handler")
        elif act == "stop":
            self.stop()
        elif act == "ask":
            await self.world.via(peer).call(Worker.handle, ("asked", number), number, "sleep", None)
        elif act == "link" and (other := self.world.registry.lookup(key(peer))):
            self.link(other)
            self.monitor(other)
        return number

    async def slowly(self, number, crash):
        await asyncio.sleep(1)
        if crash:
            raise ValueError("deferred")
        return number


class Chaos(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        logging.getLogger("beamtree").disabled = True
        self.loop = asyncio.new_event_loop()
        self.stack = ExitStack()
        self.loop.call_soon(self.stack.enter_context, virtual_time())
        self.loop.run_until_complete(asyncio.sleep(0))
        self.problems = []
        self.loop.set_exception_handler(lambda _, context: self.problems.append(context))
        self.threads = set(threading.enumerate())
        self.registry = Registry()
        self.resources = 0
        self.failing_inits = Counter()
        self.handled = defaultdict(list)
        self.numbers = itertools.count()
        self.clients = []
        self.last_told = {}
        self.closing = asyncio.Event()
        self.host = None

    def via(self, role, cls=Worker):
        return self.registry.via(key(role), cls)

    def spec(self, role, habit, chosen):
        token = next(self.numbers)

        def on_exit(reason, restarting):
            self.last_told[token] = restarting

        return ChildSpec(Worker, key(role), (self, role, *habit), capacity=CAPACITY, on_exit=on_exit, **chosen)

    def supervisor_exited(self, reason, restarting):
        if reason.kind == "error" and not any(word in reason.detail for word in ("ValueError", "ChildError")):
            self.problems.append(reason)

    def check_bounds(self):
        for ref in self.registry.select(session="chaos").values():
            process = ref._process  # A snapshot clamps its count, so it could not show an overflow.
            if sum(message[2] is not False for message in process.queue or ()) > process.capacity:
                self.problems.append(f"{ref} is over its capacity")

    def client(self, work, *expected):
        async def run():
            try:
                await work()
            except (ActorError, *expected):
                return

        self.clients.append(self.loop.create_task(run()))

    @initialize(
        strategy=st.sampled_from(["one_for_one", "one_for_all", "rest_for_one"]),
        children=st.tuples(*[st.tuples(habits, options)] * 3),
        max_restarts=st.sampled_from([1, 20]),
        head_start=st.sampled_from([0, 4, 4]),
    )
    def plant(self, strategy, children, max_restarts, head_start):
        specs = [self.spec(role, *child) for role, child in zip("abc", children, strict=True)]
        shared = {"max_restarts": max_restarts, "on_exit": self.supervisor_exited}
        fixed = Supervisor.spec(key("fixed"), specs, strategy=strategy, **shared)
        tree = Supervisor.spec(key("root"), [DynamicSupervisor.spec(key("pool"), **shared), fixed], max_restarts=20)

        async def host():
            async with supervise(tree, self.registry):
                await self.closing.wait()

        self.client(host, StartFailed)
        self.host = self.clients.pop()
        self.wait(head_start)

    @rule(role=workers, script=st.lists(st.tuples(st.booleans(), acts, workers), min_size=1, max_size=5), n=st.data())
    def send(self, role, script, n):
        timeout = n.draw(st.sampled_from([None, 0.5, 5]))
        sender = next(self.numbers)

        async def work():
            for is_call, act, peer in script:
                number = next(self.numbers)
                if is_call:
                    assert (
                        await self.via(role).call(Worker.handle, sender, number, act, peer, timeout=timeout) == number
                    )
                    assert number in self.handled[sender]
                else:
                    await self.via(role).cast(Worker.handle, sender, number, act, peer, timeout=timeout)

        self.client(work, No)

    @rule(role=workers, callers=st.integers(2, 6))
    def crowd(self, role, callers):
        for number in itertools.islice(self.numbers, callers):
            self.client(lambda n=number: self.via(role).call(Worker.handle, n, n, "sleep", None, timeout=None))

    @rule(role=anyone)
    def kill(self, role):
        self.loop.call_soon(self.via(role).kill)

    @rule(role=workers, turns=st.integers(1, 6))
    def kill_the_supervisor_mid_restart(self, role, turns):
        self.kill(role)
        self.turn(turns)
        self.kill(PARENTS[role])

    @rule(role=anyone)
    def stop(self, role):
        self.client(self.via(role).stop)

    @rule(role=workers, times=st.integers(1, 3))
    def break_init(self, role, times):
        self.failing_inits[role] = times

    @rule(role=workers, habit=habits, chosen=options)
    def add(self, role, habit, chosen):
        parent, spec = self.via(PARENTS[role], BaseSupervisor), self.spec(role, habit, chosen)
        self.client(lambda: start_child(parent, spec), ChildError, StartFailed)

    @rule(role=anyone, request=st.sampled_from([terminate_child, restart_child, recycle_child]))
    def ask_supervisor(self, role, request):
        self.client(lambda: request(self.via(PARENTS[role], BaseSupervisor), key(role)), ChildError, StartFailed)

    @rule(which=st.integers(0, 10))
    def cancel_a_caller(self, which):
        if waiting := [task for task in self.clients if not task.done()]:
            waiting[which % len(waiting)].cancel()

    @rule(turns=st.integers(1, 4))
    def turn(self, turns):
        for _ in range(turns):
            self.loop.call_soon(self.loop.stop)
            self.loop.run_forever()

    @rule(seconds=st.sampled_from([0.001, 0.5, 1, 3]))
    def wait(self, seconds):
        self.loop.run_until_complete(asyncio.sleep(seconds))

    @invariant()
    def holds(self):
        self.check_bounds()
        assert self.problems == []
        assert all(numbers == sorted(set(numbers)) for numbers in self.handled.values())

    def teardown(self):
        try:
            if self.host is not None:
                self.finish()
        finally:
            logging.getLogger("beamtree").disabled = False
            self.stack.close()
            self.loop.close()

    def finish(self):
        if len(self.clients) % 2:  # Half of the runs shut down in the thick of it.
            self.wait(90)
            assert all(task.done() for task in self.clients), "a caller was never answered"
            assert {each.status for each in self.registry.snapshots()} <= {"idle"}
        self.closing.set()
        self.wait(90)
        self.holds()
        assert asyncio.all_tasks(self.loop) == set()
        assert [
            task.exception() for task in [self.host, *self.clients] if not task.cancelled() and task.exception()
        ] == []
        assert (list(self.registry.snapshots()), self.resources) == ([], 0)
        assert True not in self.last_told.values(), "on_exit promised a restart that never came"
        assert [timer for timer in self.loop._scheduled if not timer.cancelled()] == []
        assert set(threading.enumerate()) <= self.threads


TestChaos = Chaos.TestCase
TestChaos.settings = settings(max_examples=120, stateful_step_count=40)
