import asyncio
import contextvars
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, nullcontext

import pytest

from actors import Actor, ActorDied, Refusal, StartFailed
from registry import Key, Registry
from runtime import Runtime
from runtime.testing import ScriptedModel
from supervisors import ChildSpec, Portal, PortalClosed, Supervisor, supervise

KEY = Key("app", "counter", 0)
request_id = contextvars.ContextVar("request_id")


class Counter(Actor):
    total = 0

    async def add(self, n):
        self.total += n
        return self.total

    async def throw(self, error):
        raise error


def tree(**options):
    registry = Registry()
    spec = Supervisor.spec(Key("app", "root", 0), [ChildSpec(Counter, KEY)], **options)
    return Portal(supervise(spec, registry)), registry.via(KEY, Counter)


class Hang:
    def __init__(self):
        self.began, self.ended = threading.Event(), threading.Event()

    async def __call__(self):
        self.began.set()
        try:
            await asyncio.Event().wait()
        finally:
            self.ended.set()


def test_many_threads_call_at_once_and_nothing_is_left_or_installed():
    def process_state():
        return set(threading.enumerate()), [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]

    before = process_state()
    portal, counter = tree()
    with portal, ThreadPoolExecutor(8) as pool:
        totals = pool.map(lambda _: portal.call(counter.call, Counter.add, 1, timeout=30), range(400))
        assert sorted(totals) == list(range(1, 401))
        assert process_state()[1] == before[1]
    assert process_state() == before
    assert not portal.value.alive
    with pytest.raises(PortalClosed, match="not open"):
        portal.call(print)


@pytest.mark.parametrize("error", [Refusal("no"), SystemExit(1), KeyboardInterrupt()])
def test_an_exception_goes_to_its_caller_and_the_portal_lives_on(error):
    def throw():
        raise error

    with Portal(nullcontext()) as portal:
        with pytest.raises(type(error)):
            portal.call(throw)
        assert portal.call(asyncio.sleep, 0, result="alive") == "alive"


def test_a_call_sees_its_callers_context_variables():
    with Portal(nullcontext()) as portal:
        request_id.set("r1")
        assert portal.call(request_id.get) == "r1"


def test_a_failed_start_is_raised_to_the_starter():
    class Broken(Actor):
        async def init(self):
            raise OSError("no disk")

    with pytest.raises(StartFailed, match="no disk"):
        Portal(supervise(ChildSpec(Broken))).start()


def test_the_roots_death_reaches_watchers_waiting_calls_later_calls_and_close():
    portal, counter = tree(max_restarts=0)
    portal.start()
    waiting = portal.submit(Hang())
    portal.call(counter.cast, Counter.throw, ValueError("bug"))
    death = portal.ended.exception(timeout=30)
    assert isinstance(death, ActorDied)
    assert waiting.exception(timeout=30).__cause__ is death
    with pytest.raises(PortalClosed, match="app/root/0 exited"):
        portal.call(print)
    with pytest.raises(ActorDied):
        portal.close()


def test_a_runtime_runs_tasks_and_reports_its_roots_death():
    portal = Portal(Runtime(model=ScriptedModel(["Paris"]))).start()
    assert portal.call(portal.value.run, "Capital of France?", role="writer").output == "Paris"
    [root] = [each.key for each in portal.value.registry.snapshots() if each.parent is None]
    portal.submit(lambda: portal.value.registry.lookup(root).kill())
    assert isinstance(portal.ended.exception(timeout=30), ActorDied)


def test_cancelling_the_future_cancels_the_work():
    with Portal(nullcontext()) as portal:
        future = portal.submit(hang := Hang())
        assert hang.began.wait(30)
        assert future.cancel()
        assert hang.ended.wait(30)


def test_ctrl_c_in_a_call_cancels_the_work():
    async def interrupt_caller():
        await asyncio.sleep(0.05)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        await hang()

    hang = Hang()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with Portal(nullcontext()) as portal:
            with pytest.raises(KeyboardInterrupt):
                portal.call(interrupt_caller)
            assert hang.ended.wait(30)
    finally:
        signal.signal(signal.SIGINT, previous)


def test_calls_in_flight_may_finish_while_the_manager_is_left():
    @asynccontextmanager
    async def draining():
        queue = asyncio.Queue()
        yield queue
        queue.put_nowait("drained")
        await asyncio.sleep(0)

    with Portal(draining()) as portal:
        finishing, hanging = portal.submit(portal.value.get), portal.submit(Hang())
    assert finishing.result(timeout=0) == "drained"
    assert isinstance(hanging.exception(timeout=0), PortalClosed)


def test_every_call_that_races_with_close_is_answered():
    def flood(portal, futures):
        try:
            while len(futures) < 2000:
                futures.append(portal.submit(int))
        except PortalClosed:
            pass

    for _ in range(20):
        futures = []
        with Portal(nullcontext()) as portal:
            (caller := threading.Thread(target=flood, args=(portal, futures))).start()
        caller.join()
        assert all(future.done() and not future.cancelled() for future in futures)


def test_a_call_that_could_only_hang_is_refused():
    with Portal(nullcontext()) as portal:
        with pytest.raises(RuntimeError, match="use `await` here"):
            portal.call(portal.call, print)
        with pytest.raises(TypeError, match="pass a function and its arguments"):
            portal.call(42)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_told_to_start_its_own():
    with Portal(nullcontext()) as portal:
        if (child := os.fork()) == 0:
            try:
                portal.call(int)
            except PortalClosed as error:
                os._exit(0 if "fork" in str(error) else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
