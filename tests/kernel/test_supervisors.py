"""What goes beyond OTP. What OTP itself does is checked by tests/conformance."""

import abc
import asyncio
import gc
import itertools
import weakref
from dataclasses import replace

import pytest
import structlog

from actors import NOPROC, SHUTDOWN, Actor, ActorDied, CallTimeout, Reason, StartFailed, Stop
from registry import Key
from supervisors import (
    Backoff,
    ChildError,
    ChildSpec,
    DynamicSupervisor,
    RestartBudget,
    Supervisor,
    TooManyRestarts,
    count_children,
    recycle_child,
    start_child,
    supervise,
    terminate_child,
    which_children,
)
from tests.kernel.cast import Puppet, Trapper, forever, key, now, settle, spawn, spec

pytestmark = pytest.mark.virtual_time

STEADY = Backoff(initial=1, maximum=8, jitter=0)
KINDS = {
    "dynamic": DynamicSupervisor.spec(key("sup")),
    **{name: Supervisor.spec(key("sup"), strategy=name) for name in ("one_for_one", "one_for_all", "rest_for_one")},
}


def failing_from_the_second_start(starts):
    def init(_):
        starts.append(now())
        if len(starts) > 1:
            raise ValueError("still broken")

    return init


@pytest.mark.parametrize("kind", ["dynamic", "one_for_one"])
async def test_slow_starts_and_shutdowns_do_not_hold_each_other_up(kind):
    slow = {"cls": Trapper, "init": lambda _: asyncio.sleep(1), "terminate": lambda _: asyncio.sleep(1)}
    async with supervise(KINDS[kind]) as sup:
        began = now()
        refs = await asyncio.gather(*(spawn(sup, f"a{n}", **slow) for n in range(1500)))
        await asyncio.gather(*(terminate_child(sup, ref) for ref in refs))
        assert now() - began == pytest.approx(2)
        assert (await count_children(sup)).specs == 0


@pytest.mark.parametrize("kind", KINDS)
async def test_backoff_grows_and_a_spent_budget_drops_that_child_alone(kind, registry, reports):
    starts, exits = [], []
    options = {"backoff": STEADY, "budget": RestartBudget(5, 100), "on_exit": lambda *told: exits.append(told[1])}
    async with supervise(KINDS[kind], registry) as sup:
        await start_child(sup, spec("b"))
        (await start_child(sup, spec("a", init=failing_from_the_second_start(starts), **options))).kill()
        await asyncio.sleep(0.5)
        assert [each.restarting for each in await which_children(sup)] == [kind == "one_for_all", True]
        assert now() - starts[0] == pytest.approx(0.5)
        await asyncio.sleep(60)
        assert [b - a for a, b in itertools.pairwise(starts)] == pytest.approx([1, 2, 4, 8, 8])
        assert exits == [True] * 5 + [False]
        assert reports[-1]["action"] == "dropped"
        assert list(registry.select(session="s")) == [key("sup"), key("b")]
        assert key("a") not in registry


async def test_backoff_starts_over_after_a_long_life_and_jitter_spreads_restarts(root, registry):
    starts = []
    for n in range(20):
        await start_child(root, spec(f"a{n}", backoff=Backoff(1, 8, jitter=0.5), init=lambda _: starts.append(now())))
    for _ in range(2):
        starts.clear()
        began = now()
        for ref in registry.select(session="s").values():
            ref.kill()
        await asyncio.sleep(10)
        assert len(set(starts)) > 10
        assert all(0.5 <= start - began <= 1.001 for start in starts)


async def test_a_key_stays_reserved_through_a_backoff_and_via_waits(root, registry):
    (await start_child(root, spec("a", backoff=STEADY))).kill()
    await settle()
    snapshot, via = registry.snapshot(key("a")), registry.via(key("a"), Puppet)
    assert (snapshot.status, snapshot.last_exit, registry.lookup(key("a"))) == ("restarting", "killed", None)
    assert registry.next_index("s", "a") == 1
    with pytest.raises(ChildError, match="already registered"):
        await start_child(root, spec("a"))
    with pytest.raises(CallTimeout):
        await via.call(Puppet.note, 1, timeout=0.5)
    assert await via.call(Puppet.note, 1) == 1


async def test_via_outlasts_failed_restarts_and_keeps_its_order(root, registry):
    log, attempts = [], itertools.count()

    async def init(_):
        await asyncio.sleep(0.1)
        if next(attempts) in (1, 2):
            raise ValueError

    (await start_child(root, spec("a", log, init=init))).kill()
    via = registry.via(key("a"), Puppet)
    await asyncio.gather(via.cast(Puppet.note, 1), via.call(Puppet.note, 2), via.call(Puppet.note, 3))
    assert (log, registry.snapshot(key("a")).restarts) == ([1, 2, 3], 3)


@pytest.mark.parametrize("kind", KINDS)
async def test_terminating_a_child_in_backoff_frees_its_key_and_its_siblings(kind, registry):
    exits = []
    async with supervise(KINDS[kind], registry) as sup:
        ref = await start_child(sup, spec("a", backoff=STEADY, on_exit=lambda *told: exits.append(told[1])))
        await start_child(sup, spec("b"))
        ref.kill()
        waiting = asyncio.create_task(registry.via(key("a"), Puppet).call(Puppet.note, 1))
        await settle()
        await terminate_child(sup, key("a"))
        with pytest.raises(ActorDied) as died:
            await waiting
        await asyncio.sleep(5)
        assert (died.value.reason, exits) == (NOPROC, [True, False])
        assert set(registry.select(session="s")) == {key("sup"), key("b")}


@pytest.mark.parametrize("kind", KINDS)
async def test_recycling_restarts_in_order_and_costs_no_budget(kind, registry):
    log = []
    async with supervise(KINDS[kind], registry) as sup:
        await start_child(sup, spec("a", log, cls=Trapper, restart="transient", backoff=STEADY))
        await start_child(sup, spec("b"))
        for _ in range(5):
            assert await recycle_child(sup, key("a")) is registry.lookup(key("a"))
        assert log == ["terminate shutdown"] * 5
        assert registry.snapshot(key("b")).restarts == (0 if kind in ("dynamic", "one_for_one") else 5)
        with pytest.raises(ChildError, match="temporary"):
            await recycle_child(sup, await spawn(sup, "c"))


async def test_a_cancelled_recycle_still_brings_the_child_back(root, registry):
    await start_child(root, spec("a", cls=Trapper, terminate=lambda _: asyncio.sleep(1)))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(recycle_child(root, key("a")), 0.5)
    await asyncio.sleep(1)
    assert (await terminate_child(root, registry.lookup(key("a")))) is None


async def test_a_killed_subtree_comes_back_without_tripping_over_its_own_keys(registry):
    leaf = spec("leaf", cls=Trapper, terminate=lambda _: asyncio.sleep(1))
    middle = Supervisor.spec(key("middle"), [Supervisor.spec(key("inner"), [leaf])])
    async with supervise(Supervisor.spec(key("top"), [middle], max_restarts=1), registry):
        old = registry.lookup(key("leaf"))
        registry.lookup(key("middle")).kill()
        await asyncio.sleep(2)
        assert registry.lookup(key("leaf")) not in (None, old)


async def test_a_sibling_that_waits_for_the_restart_does_not_hold_it_up(registry):
    tree = Supervisor.spec(key("top"), [spec("a"), spec("b", cls=Trapper)], strategy="rest_for_one")
    a = registry.via(key("a"), Puppet)
    async with supervise(tree, registry):
        began = now()
        with pytest.raises(ActorDied, match="wait cycle s/b/0 -> s/top/0 -> s/b/0"):
            await registry.lookup(key("b")).call(Puppet.do, lambda _: a.kill() or a.call(Puppet.note, 1))
        assert (await a.call(Puppet.note, 2), now() - began) == (2, 0)


async def test_a_key_registered_in_init_is_reachable_during_a_restart(root, registry):
    async def init(me):
        registry.register(key("leader"), me.ref)
        await asyncio.sleep(1)

    (await start_child(root, spec("a", init=init))).kill()
    await settle()
    assert await registry.via(key("leader"), Puppet).call(Puppet.note, 1) == 1


@pytest.mark.parametrize(("shutdown", "reason", "took"), [(5, "shutdown", 2), (1, "killed", 1.1)])
async def test_a_shutdown_lets_a_cancelled_handler_unwind_within_its_time(root, shutdown, reason, took):
    async def handler(_):
        try:
            await forever()
        finally:
            await asyncio.sleep(2)

    ref = await spawn(root, shutdown=shutdown)
    await ref.cast(Puppet.do, handler)
    await settle()
    began = now()
    await terminate_child(root, ref)
    assert (str(await ref.wait()), now() - began) == (reason, pytest.approx(took))
    await asyncio.sleep(2)


async def test_a_class_that_cannot_be_made_fails_its_own_start_only(root):
    class Abstract(Puppet, abc.ABC):
        @abc.abstractmethod
        def missing(self): ...

    with pytest.raises(StartFailed, match="abstract"):
        await spawn(root, cls=Abstract)
    assert (await count_children(root)).specs == 0


async def test_a_broken_log_does_not_stop_a_restart(root, registry, reports, caplog):
    structlog.configure(processors=[lambda *_: 1 / 0])
    (await start_child(root, spec("a"))).kill()
    assert await registry.via(key("a"), Puppet).call(Puppet.note, 1) == 1
    assert "actor.crashed" in caplog.text


async def test_a_child_killed_before_its_task_has_run_is_restarted(root, registry):
    (await start_child(root, ChildSpec(Actor, key("a")))).kill()
    await settle()
    assert (registry.snapshot(key("a")).status, registry.snapshot(key("a")).restarts) == ("idle", 1)


async def test_concurrent_starts_each_get_a_free_index(root, registry):
    refs = await asyncio.gather(*(start_child(root, spec("a"), free_index=True) for _ in range(5)))
    assert [registry.key_of(ref).index for ref in refs] == [0, 1, 2, 3, 4]


async def test_an_init_that_hangs_fails_the_start(root, registry):
    with pytest.raises(StartFailed, match="start_timeout"):
        await spawn(root, init=forever)
    assert key("a") not in registry


async def test_a_broken_on_exit_does_not_hurt_the_supervisor(root, registry, reports):
    (await start_child(root, spec("a", on_exit=lambda *_: 1 / 0))).kill()
    assert await registry.via(key("a"), Puppet).call(Puppet.note, 1) == 1
    assert "supervisor.on_exit_failed" in [each["event"] for each in reports]


async def test_the_host_hears_that_the_root_gave_up(registry):
    async def host():
        async with supervise(Supervisor.spec(key("top"), [spec("a")], max_restarts=0), registry) as root:
            registry.lookup(key("a")).kill()
            assert await root.wait() == SHUTDOWN

    with pytest.raises(ActorDied, match="over 0 restarts in 5 s; the last was s/a/0, killed") as died:
        await host()
    assert isinstance(died.value.reason.exception, TooManyRestarts)


async def test_a_failed_tree_names_the_child_and_its_error():
    tree = Supervisor.spec(key("top"), [Supervisor.spec(key("inner"), [spec("a", init=lambda _: 1 / 0)])])
    with pytest.raises(StartFailed, match=r"s/a/0 failed to start \(error: ZeroDivisionError"):
        async with supervise(tree):
            pass


async def test_cancelling_the_start_of_a_tree_shuts_down_what_had_started(registry):
    log = []
    tree = Supervisor.spec(key("top"), [spec("a", log, cls=Trapper), spec("b", init=forever)])
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(1), supervise(tree, registry):
            pass
    assert (log, list(registry.snapshots())) == (["terminate shutdown"], [])


async def test_cancelling_the_shutdown_kills_what_is_left(registry):
    tree = Supervisor.spec(key("top"), [spec("a", cls=Trapper, terminate=forever, shutdown="infinity")])
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(1), supervise(tree, registry):
            pass
    await settle()
    assert list(registry.snapshots()) == []


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ChildSpec(Puppet()), "the class, not an instance"),
        (lambda: ChildSpec(Puppet, "a"), "must be a Key"),
        (lambda: ChildSpec(Puppet, args="a"), "must be a tuple"),
        (lambda: ChildSpec(Puppet, restrat="x"), "no option 'restrat'"),
        (lambda: ChildSpec(Puppet, restart="always"), "permanent, transient or temporary, not 'always'"),
        (lambda: ChildSpec(Puppet, shutdown=None), "brutal_kill or infinity"),
        (lambda: replace(ChildSpec(Puppet), capacity=0), "capacity must be"),
        (lambda: ChildSpec(Puppet, backoff=1), "a Backoff"),
        (lambda: ChildSpec(Puppet, on_exit=forever), "not an async one"),
        (lambda: ChildSpec(Puppet, significant=True), "transient or temporary for a significant child"),
        (lambda: Supervisor.spec(None, [Puppet]), "must be a ChildSpec"),
        (lambda: Supervisor.spec(None, [spec("a"), spec("a")]), "two children are called s/a/0"),
        (lambda: Supervisor.spec(strategy="one_for_two"), "strategy must be"),
        (lambda: DynamicSupervisor.spec(max_seconds=0), "max_seconds must be"),
        (lambda: Stop("normal"), "must be a Reason"),
        (lambda: Reason("done"), "kind must be"),
        (lambda: Backoff(initial=60), "initial <= maximum"),
        (lambda: Key("s", "a/b"), "without '/'"),
        (lambda: Key.parse("s/a"), "session/role/index"),
    ],
)
def test_bad_options_are_refused_at_the_door(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


async def test_only_a_spec_can_be_supervised():
    with pytest.raises(TypeError, match="must be a ChildSpec"):
        async with supervise(Puppet):
            pass


@pytest.mark.parametrize(("init_takes", "ends_at", "log"), [(1000, 10, []), (5, 25, ["terminate shutdown"])])
async def test_an_endless_shutdown_keeps_the_start_timeout_for_init_alone(root, init_takes, ends_at, log):
    seen, began = [], now()
    slow = {"init": lambda me: me.sleep(init_takes), "terminate": lambda me: me.sleep(20)}
    start = asyncio.create_task(spawn(root, "a", seen, cls=Trapper, shutdown="infinity", start_timeout=10, **slow))
    await settle()
    async with asyncio.timeout(100):
        await terminate_child(root, key("a"))
    await asyncio.gather(start, return_exceptions=True)
    assert (round(now() - began), seen) == (ends_at, log)


async def test_a_stopped_supervisor_frees_its_childrens_arguments_though_a_ref_is_kept(root, registry):
    arguments = [lambda _: None]
    held = weakref.ref(arguments[0])
    sup = await start_child(root, Supervisor.spec(key("sup"), restart="temporary"))
    child = await spawn(sup, restart="permanent", init=arguments.pop())
    await sup.stop()
    await settle()
    assert not child.alive
    assert held() is None


@pytest.mark.parametrize("ending", ["stop", "kill"])
async def test_a_tree_that_has_ended_is_freed_without_the_garbage_collector(root, registry, ending):
    async def own_things(me):
        me.start_task(forever())
        me.send_every(1, Puppet.note, "tick")
        me.monitor(root)
        me.exit_stack.callback(me.log.clear)

    async def live_and_end():
        children = [spec("a", init=own_things), DynamicSupervisor.spec(key("pool")), spec("b", cls=Trapper)]
        sup = await start_child(root, Supervisor.spec(key("sup"), children, restart="temporary"))
        busy = await spawn(registry.lookup(key("pool")), "busy")
        await busy.call(Puppet.later, settle)
        await busy.cast(Puppet.do, forever)
        await asyncio.sleep(2)
        await sup.stop() if ending == "stop" else sup.kill()
        await asyncio.sleep(100)  # Until every deadline has passed.

    await live_and_end()  # The first crash report imports modules.
    gc.collect()
    gc.disable()
    try:
        await live_and_end()
        assert gc.collect() == 0
    finally:
        gc.enable()


async def test_a_dead_actor_is_still_known_by_the_ref_that_somebody_holds(root):
    class Listener(Trapper):
        async def handle_exit(self, sender, reason):
            self.log.append(sender)

    log = []
    dead, listener = await spawn(root, "a"), await spawn(root, "b", log, cls=Listener)
    await dead.stop()
    await listener.call(Puppet.do, lambda me: me.link(dead))
    await settle()
    assert log == [dead]


async def test_cancelling_the_start_of_a_tree_does_not_wait_for_a_nested_start(registry):
    log, now = [], asyncio.get_running_loop().time
    inner = Supervisor.spec(key("inner"), [spec("a", log, cls=Trapper), spec("b", init=forever, start_timeout=None)])
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(1) as deadline, supervise(Supervisor.spec(key("top"), [inner]), registry):
            pass
    assert (log, list(registry.snapshots())) == (["terminate shutdown"], [])
    assert now() - deadline.when() < 1
