import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from actors import Actor
from registry import Key, KeyTaken, Registry
from supervisors import ChildSpec, DynamicSupervisor, start_child, supervise, terminate_child
from tests.conformance.replay import on_virtual_time
from tests.kernel.cast import Puppet, forever, key, settle, spawn

pytestmark = pytest.mark.virtual_time


@given(st.text(min_size=1), st.text(min_size=1).filter(lambda role: "/" not in role), st.integers(0))
def test_a_key_survives_being_written_out(session, role, index):
    assert Key.parse(str(Key(session, role, index))) == Key(session, role, index)


@given(st.lists(st.none() | st.integers(0, 8), max_size=60))
def test_the_next_index_is_always_the_lowest_free_one(steps):
    async def run():
        registry, taken = Registry(), set()
        async with supervise(DynamicSupervisor.spec(), registry) as root:
            for step in steps:
                index = registry.next_index("s", "a") if step is None else step
                assert step is not None or index == min(set(range(len(taken) + 1)) - taken)
                if index in taken:
                    await terminate_child(root, key("a", index))
                else:
                    await start_child(root, ChildSpec(Actor, key("a", index)))
                taken ^= {index}

    on_virtual_time(run())


async def test_select_finds_by_session_by_role_or_by_both(root, registry):
    a0, a1, b0, other = keys = [key("a"), key("a", 1), key("b"), Key("t", "a")]
    for each in keys:
        await start_child(root, ChildSpec(Puppet, each, restart="temporary"))
    assert set(registry.select(session="s")) == {a0, a1, b0}
    assert set(registry.select(role="a")) == {a0, a1, other}
    registry.lookup(a0).kill()
    assert set(registry.select(session="s", role="a")) == {a1}
    assert registry.select(session="nobody") == {}


async def test_further_keys_are_unique_and_freed_at_death(root, registry):
    a, b = await spawn(root, "a"), await spawn(root, "b")
    registry.register(key("leader"), a)
    with pytest.raises(KeyTaken):
        registry.register(key("leader"), b)
    await a.stop()
    registry.register(key("leader"), b)
    assert registry.lookup(key("leader")) is b


async def test_via_refuses_the_wrong_class_without_hurting_the_holder(root, registry):
    with pytest.raises(TypeError, match="is a TaskSupervisor, not a Puppet"):
        await registry.via(Key("test", "root"), Puppet).call(Puppet.note, 1)


async def test_two_registries_do_not_meet(root, registry):
    other = Registry()
    async with supervise(DynamicSupervisor.spec(), other) as second:
        refs = [await spawn(each) for each in (root, second)]
        assert [await ref.call(Puppet.do, lambda _: Registry.current()) for ref in refs] == [registry, other]


async def test_a_broadcast_passes_a_full_mailbox_and_reports_it(root, registry):
    log = []
    full, _, down = [await spawn(root, role, log, capacity=1) for role in "abc"]
    await start_child(root, ChildSpec(Actor, key("other")))
    await full.cast(Puppet.do, forever)
    await full.cast(Puppet.note, "filler")
    down.kill()
    delivery = registry.broadcast(Puppet, Puppet.note, "hi", session="s")
    await settle()
    assert (delivery.delivered, delivery.full, delivery.down) == ((key("b"),), (key("a"),), (key("c"),))
    assert log == ["hi"]


async def test_a_snapshot_shows_what_a_stuck_actor_waits_on(root, registry):
    a, b = await spawn(root, "a"), await spawn(root, "b")
    await a.cast(Puppet.do, lambda _: b.call(Puppet.sleep, 3))
    await a.cast(Puppet.note, 1)
    await settle()
    seen = registry.snapshot(key("a"))
    assert (seen.status, seen.handler, seen.mailbox, seen.capacity) == ("waiting", "Puppet.do", 1, 1000)
    assert (seen.waiting_on, seen.waits_for, seen.parent) == ("s/b/0 (Puppet.sleep)", key("b"), Key("test", "root"))
    assert any(line.endswith("in Puppet.sleep") for line in registry.stack(key("b")))


async def test_describe_adds_to_a_snapshot_and_cannot_break_it(root, registry):
    ref = await spawn(root, init=lambda me: setattr(me, "describe", lambda: {"status": "thinking", "tokens": 3}))
    assert (registry.snapshot(key("a")).status, registry.snapshot(key("a")).extras) == ("thinking", {"tokens": 3})
    await ref.call(Puppet.do, lambda me: setattr(me, "describe", lambda: 1 / 0))
    assert "ZeroDivisionError" in registry.snapshot(key("a")).extras["describe_error"]


async def test_another_thread_sees_who_froze_the_loop_and_where(root, registry):
    def look():
        return registry.running().key, registry.stack(key("a")), [each.status for each in registry.snapshots()]

    def hog_the_loop(_):
        with ThreadPoolExecutor() as pool:
            return pool.submit(look).result()

    culprit, stack, statuses = await (await spawn(root)).call(Puppet.do, hog_the_loop)
    assert (culprit, statuses) == (key("a"), ["idle", "running"])
    assert any(line.endswith("hog_the_loop") for line in stack)


async def test_snapshots_from_another_thread_survive_churn(root, registry):
    done = threading.Event()

    def look():
        while not done.is_set():
            for snapshot in registry.snapshots():
                assert 0 <= snapshot.mailbox <= snapshot.capacity
                registry.stack(snapshot.key)
            registry.running()

    with ThreadPoolExecutor() as pool:
        looking = pool.submit(look)
        try:
            for _ in range(5):
                refs = await asyncio.gather(*(spawn(root, f"a{n}") for n in range(100)))
                await asyncio.gather(*(ref.stop() for ref in refs))
        finally:
            done.set()
        assert looking.result() is None


def test_text_is_not_a_key(registry):
    with pytest.raises(TypeError, match=r"Key\.parse"):
        registry.lookup("s/a/0")
