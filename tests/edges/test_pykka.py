import asyncio
import contextvars
import threading

import pykka
import pytest

from actors import KILLED, NORMAL, SHUTDOWN, ActorDied, MailboxFull, PykkaActor, Refusal, StartFailed, threaded
from actors.lowlevel import process_of
from registry import Key, Registry
from supervisors import ChildSpec, DynamicSupervisor, start_child, supervise, terminate_child

KEY = Key("app", "legacy", 0)
tenant = contextvars.ContextVar("tenant", default="nobody")


class Legacy(pykka.ThreadingActor):
    """Knows nothing of beamtree."""

    def __init__(self, events):
        super().__init__()
        self._events = events
        self._home = threading.get_ident()
        self.total = 0

    def on_start(self):
        self._events.append("start")

    def on_stop(self):
        self._events.append("stop")

    def on_failure(self, kind, error, traceback):
        self._events.append(f"failure {kind.__name__}")

    def on_receive(self, message):
        return ("got", message)

    def add(self, n):
        assert threading.get_ident() == self._home
        self.total += n
        return self.total

    def run(self, function):
        return function(self)

    def throw(self, error):
        raise error


class Gate:
    """Holds an actor's thread inside a handler."""

    def __init__(self):
        self.entered, self.opened = threading.Event(), threading.Event()

    def __call__(self, actor):
        self.entered.set()
        assert self.opened.wait(30)

    async def hold(self, proxy):
        future = proxy.run(self)
        assert await asyncio.to_thread(self.entered.wait, 30)
        return future


@pytest.fixture
def events():
    return []


@pytest.fixture
def registry():
    return Registry()


@pytest.fixture
def gate():
    gate = Gate()
    yield gate
    gate.opened.set()


@pytest.fixture
async def root(registry):
    async with supervise(DynamicSupervisor.spec(Key("app", "root", 0)), registry) as root:
        yield root


@pytest.fixture
def start(root, events):
    async def start(cls=Legacy, **options):
        ref = await start_child(root, ChildSpec(cls, KEY, (events,), **options))
        return ref, (await ref.call(PykkaActor.pykka_ref)).proxy()

    return start


async def get(future):
    return await asyncio.to_thread(future.get, timeout=30)


def test_it_takes_calls_and_casts_on_one_thread_and_leaves_nothing_behind(run, events):
    async def main():
        async with supervise(ChildSpec(Legacy, KEY, (events,))) as ref:
            await ref.cast(Legacy.add, 1)
            assert await ref.call(threaded(Legacy.add), 2) == 3
            assert await ref.call(Legacy.on_receive, "hi") == ("got", "hi")
            return await ref.call(Legacy.run, lambda actor: threading.current_thread())

    thread = run(main())
    assert thread is not threading.current_thread()
    assert not thread.is_alive()
    assert events == ["start", "stop"]
    assert pykka.ActorRegistry.get_by_class(Legacy) == []


async def test_proxies_and_pykkas_registry_reach_the_same_state(start):
    ref, proxy = await start()
    proxy.total = 10  # This blocks, so it shows that a proxy does not depend on the event loop.
    assert await ref.call(Legacy.add, 1) == 11
    assert await get(proxy.add(n=1)) == 12
    assert await get(proxy.total) == 12
    [found] = pykka.ActorRegistry.get_by_class(Legacy)
    assert await get(found.ask("hi", block=False)) == ("got", "hi")


async def test_a_subclass_answers_to_its_base_class(start, registry):
    class Doubling(Legacy):
        def add(self, n):
            return super().add(2 * n)

    await start(Doubling)
    assert await registry.via(KEY, Legacy).call(Legacy.add, 2) == 4


@pytest.mark.parametrize("error", [ValueError("bad"), StopIteration(), SystemExit(3), asyncio.CancelledError()])
async def test_any_exception_in_a_call_restarts_this_actor_alone(start, registry, events, error):
    bystander = type("Bystander", (pykka.ThreadingActor,), {}).start()
    try:
        ref, _ = await start()
        await ref.cast(Legacy.add, 5)
        with pytest.raises(ActorDied) as died:
            await ref.call(Legacy.throw, error)
        assert died.value.reason.exception is error
        assert await registry.via(KEY, Legacy).call(Legacy.add, 1) == 1
        assert events == ["start", f"failure {type(error).__name__}", "start"]
        assert bystander.is_alive()
    finally:
        bystander.stop()


@pytest.mark.parametrize(("error", "told"), [(KeyError("k"), KeyError), (SystemExit(), pykka.ActorDeadError)])
async def test_an_exception_under_ask_reaches_the_asker_and_crashes_the_actor(start, registry, error, told):
    ref, proxy = await start()
    with pytest.raises(told):
        await get(proxy.throw(error))
    assert (await ref.wait()).exception is error
    assert await registry.via(KEY, Legacy).call(Legacy.add, 1) == 1
    assert registry.snapshot(KEY).restarts == 1


async def test_a_refusal_leaves_it_alive(start, registry):
    ref, proxy = await start()
    with pytest.raises(Refusal):
        await ref.call(Legacy.throw, Refusal("no"))
    with pytest.raises(Refusal):
        await get(proxy.throw(Refusal("no")))
    proxy.throw.defer(Refusal("no"))
    assert await ref.call(Legacy.add, 1) == 1
    assert [(letter.handler, letter.why) for letter in registry.dead_letters()] == [("throw", "refused (Refusal: no)")]


async def test_a_failed_on_start_or_constructor_fails_the_start(start, registry):
    class Unstartable(pykka.ThreadingActor):
        def on_start(self):
            raise OSError("no disk")

    class Forgetful(pykka.ThreadingActor):
        def __init__(self, events):
            pass

    with pytest.raises(StartFailed, match="OSError: no disk"):
        await start(Unstartable)
    with pytest.raises(StartFailed, match=r"must call super\(\).__init__"):
        await start(Forgetful)
    assert KEY not in registry
    assert pykka.ActorRegistry.get_by_class(Unstartable) == []


async def test_a_failed_on_stop_is_its_exit_reason(start):
    class Untidy(pykka.ThreadingActor):
        def on_stop(self):
            raise OSError("unflushed")

    ref, _ = await start(Untidy, restart="temporary")
    assert str(await ref.stop()) == "error: OSError: unflushed"


async def test_stopping_itself_is_a_normal_exit_after_the_reply(start, events):
    ref, _ = await start(restart="transient")
    assert await ref.call(Legacy.run, lambda actor: actor.stop() or "bye") == "bye"
    assert await ref.wait() == NORMAL
    assert events == ["start", "stop"]


async def test_a_full_inbox_shows_refuses_the_loop_holds_threads_and_still_takes_stop(start, registry, gate):
    ref, proxy = await start(capacity=2, restart="temporary")
    await gate.hold(proxy)
    queued = [proxy.add(1), proxy.add(1)]
    snapshot = registry.snapshot(KEY)
    assert (snapshot.cls.__name__, snapshot.status, snapshot.mailbox, snapshot.capacity) == ("Legacy", "running", 2, 2)
    assert snapshot.extras["on_thread"] == "run"
    with pytest.raises(MailboxFull):
        proxy.add(1)
    stopped = proxy.actor_ref.stop(block=False)
    held = asyncio.create_task(asyncio.to_thread(proxy.add, 1))
    assert not (await asyncio.wait([held], timeout=0.05))[0]
    gate.opened.set()
    assert [await get(future) for future in queued] == [1, 2]
    assert await get(stopped) is True
    with pytest.raises(pykka.ActorDeadError):
        await get(await held)
    assert await ref.wait() == NORMAL


async def test_filling_its_own_inbox_is_an_error_and_not_a_deadlock(start):
    ref, _ = await start(capacity=2)
    with pytest.raises(ActorDied, match="MailboxFull"):
        await ref.call(Legacy.run, lambda actor: [actor.actor_ref.tell(n) for n in range(3)], timeout=2)


@pytest.mark.parametrize(("overflow", "total"), [("drop_oldest", 110), ("drop_newest", 11)])
async def test_the_overflow_policy_covers_proxies(start, registry, gate, overflow, total):
    ref, proxy = await start(capacity=2, overflow=overflow)
    await gate.hold(proxy)
    for n in (1, 10, 100):
        proxy.add.defer(n)
    gate.opened.set()
    assert await ref.call(Legacy.add, 0) == total
    assert registry.snapshot(KEY).dropped == 1


async def test_a_message_that_slips_in_after_death_is_answered(start, monkeypatch):
    ref, proxy = await start(restart="temporary")
    await ref.stop()
    monkeypatch.setattr(proxy.actor_ref, "is_alive", lambda: True)  # As it was a moment before the `put`.
    with pytest.raises(pykka.ActorDeadError):
        proxy.add(1).get(timeout=0)


async def test_its_thread_has_the_actors_context_variables(registry, events):
    tenant.set("acme")
    async with supervise(ChildSpec(Legacy, KEY, (events,)), registry) as ref:
        assert await ref.call(Legacy.run, lambda actor: tenant.get()) == "acme"


async def test_a_stuck_thread_is_dead_to_all_replaced_and_a_zombie_until_it_ends(start, registry, gate, events):
    ref, proxy = await start()
    thread = await ref.call(Legacy.run, lambda actor: threading.current_thread())
    await gate.hold(proxy)
    queued = proxy.add(1)
    ref.kill()
    assert await ref.wait() == KILLED
    with pytest.raises(pykka.ActorDeadError):
        queued.get(timeout=0)
    assert await registry.via(KEY, Legacy).call(Legacy.add, 7) == 7
    assert len(pykka.ActorRegistry.get_by_class(Legacy)) == 1
    assert [zombie.key for zombie in registry.zombies()] == [KEY]
    gate.opened.set()
    await asyncio.to_thread(thread.join)
    async with asyncio.timeout(10):
        while registry.zombies():
            await asyncio.sleep(0)
    assert events == ["start", "start"]


async def test_a_stuck_thread_stays_listed_however_often_it_is_cancelled(start, registry, gate, monkeypatch):
    ref, proxy = await start(restart="temporary")
    [task] = process_of(ref).owned.tasks
    await gate.hold(proxy)
    ref.kill()
    monkeypatch.setattr("actors._process.RECANCEL_AFTER", 0.001)
    while task.cancelling() < 4 and not task.done():
        await asyncio.sleep(0.001)
    assert [zombie.key for zombie in registry.zombies()] == [KEY]
    gate.opened.set()
    await asyncio.wait([task])


async def test_a_method_of_another_pykka_class_is_refused(start):
    class Other(pykka.ThreadingActor):
        def reset(self):
            self.total = -1

    ref, _ = await start()
    with pytest.raises(TypeError, match="reset is not a method of Legacy"):
        await ref.call(Other.reset)
    assert await ref.call(Legacy.add, 1) == 1


async def test_a_shutdown_finishes_what_proxies_have_queued(start, root, gate, events):
    ref, proxy = await start()
    await gate.hold(proxy)
    queued = proxy.add(1)
    asyncio.get_running_loop().call_later(0.02, gate.opened.set)
    await terminate_child(root, KEY)
    assert (queued.get(timeout=0), await ref.wait(), events) == (1, SHUTDOWN, ["start", "stop"])


def test_a_stuck_thread_holds_up_neither_the_shutdown_nor_the_loops_end(events, gate):
    async def main():
        async with supervise(ChildSpec(Legacy, KEY, (events,), shutdown=0.05)) as ref:
            await gate.hold((await ref.call(PykkaActor.pykka_ref)).proxy())
        return await ref.wait()

    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        assert runner.run(main()) == KILLED


async def test_a_broadcast_reaches_it_under_its_own_class(events):
    registry = Registry()
    async with supervise(ChildSpec(Legacy, KEY, (events,)), registry) as ref:
        assert registry.broadcast(Legacy, Legacy.add, 2, role="legacy").delivered == (KEY,)
        assert await ref.call(Legacy.add, 0) == 2
