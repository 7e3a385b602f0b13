import asyncio
import time
from collections import defaultdict
from contextlib import aclosing

import pytest
import uvloop

from actors import ActorDied
from actors.lowlevel import process_of
from registry import Key, Registry
from supervisors import Backoff, ChildSpec, DynamicSupervisor, run_task, start_child, start_task, supervise
from tests.kernel.cast import No, Puppet, forever, key, settle, spawn, spec

virtual = pytest.mark.virtual_time


async def healthy():
    await forever()


async def hung():
    await forever()


def functions(stack):
    return {line.rpartition(" in ")[2] for line in stack} & {"healthy", "hung"}


@virtual
async def test_actors_and_tasks_without_a_key_are_listed_on_request(root, registry):
    ref = await start_child(root, ChildSpec(Puppet, backoff=Backoff(5, jitter=0)))
    await start_task(root, hung)
    await (await spawn(root)).cast(Puppet.do, lambda _: ref.call(Puppet.sleep, 1))
    await settle()
    assert [each.key for each in registry.snapshots()] == [Key("test", "root"), key("a")]
    actor, task = registry.snapshots(session="_unnamed", unnamed=True)
    assert (registry.snapshot(key("a")).waits_for, registry.snapshot(actor.key).handler) == (actor.key, "Puppet.sleep")
    assert (task.extras["function"], functions(registry.stack(task.key))) == ("hung", {"hung"})
    ref.kill()
    await asyncio.sleep(1)
    assert [each.status for each in registry.snapshots(role="Puppet", unnamed=True)] == ["restarting"]
    await asyncio.sleep(5)
    assert [each.status for each in registry.snapshots(role="Puppet", unnamed=True)] == ["idle"]


@virtual
@pytest.mark.parametrize(
    ("stuck", "status"),
    [
        (lambda _: hung(), "running"),
        (lambda me: me.defer(hung()), "waiting"),
        (lambda me: me.defer(me.start_task(hung())), "waiting"),
        (lambda me: asyncio.wait_for(me.start_task(hung()), None), "running"),
    ],
)
async def test_the_cause_of_a_stuck_actor_leaves_out_its_healthy_task(root, registry, stuck, status):
    ref = await spawn(root, init=lambda me: me.start_task(healthy()))
    await ref.cast(Puppet.do, stuck)
    await settle()
    assert functions(registry.stack(key("a"))) == {"healthy", "hung"}
    assert functions(registry.stack(key("a"), only_cause=True)) == {"hung"}
    seen = registry.snapshot(key("a"))
    assert (seen.status, seen.deferred, seen.deferred_for is None) == (status, status == "waiting", status != "waiting")
    assert seen.waiting_on == ("the deferred reply of Puppet.do" if status == "waiting" else None)


@virtual
async def test_a_task_s_call_is_an_edge_while_it_holds_its_actor_up(root, registry):
    a, b, c = [await spawn(root, role) for role in "abc"]
    await a.call(Puppet.do, lambda me: me.start_task(b.call(Puppet.sleep, 3)))
    await settle()
    assert registry.snapshot(key("a")).calls == (key("b"),)
    await a.cast(Puppet.do, lambda _: asyncio.wait_for(c.call(Puppet.sleep, 1), 5))
    await settle()
    assert key("b") not in registry.snapshot(key("a")).calls
    assert key("c") in (registry.snapshot(key("a")).waits_for, *registry.snapshot(key("a")).calls)
    await asyncio.sleep(4)
    assert (registry.snapshot(key("a")).calls, process_of(a).owned.waits) == ((), {})


@virtual
async def test_a_wait_for_run_task_leads_to_the_task(root, registry):
    await (await spawn(root)).cast(Puppet.do, lambda _: run_task(root, hung))
    await settle()
    assert registry.snapshot(registry.snapshot(key("a")).waits_for).extras["function"] == "hung"


@virtual
async def test_inspect_shows_the_inside_and_hides_values_unless_asked(root, registry):
    b, c = await spawn(root, "b"), await spawn(root, "c")

    def init(me):
        me.password = "hunter2"
        me.link(b), me.monitor(c), me.send_every(9, Puppet.note, 1), me.start_task(healthy())
        registry.join("room", me.ref)

    a = await spawn(root, init=init)
    await a.cast(Puppet.sleep, 1)
    await a.cast(Puppet.note, "hunter3")
    await b.cast(Puppet.do, lambda me: me.monitor(a) and a.call(Puppet.note, "x" * 10_000))
    await settle()
    hidden, shown = await asyncio.to_thread(registry.inspect, key("a")), registry.inspect(key("a"), values=True)
    assert "hunter" not in repr(hidden)
    assert (hidden.state["password"], shown.state["password"]) == ("<str>", "'hunter2'")
    assert [(each.kind, each.handler, each.args, each.caller) for each in hidden.messages] == [
        ("cast", "Puppet.note", ("<str>",), None),
        ("call", "Puppet.note", ("<str>",), key("b")),
    ]
    assert len(shown.messages[1].args[0]) == 200
    assert hidden.links == (key("b"), Key("test", "root"))
    assert (hidden.monitors, hidden.monitored_by) == ((key("c"),), (key("b"),))
    assert (hidden.groups, hidden.timers, hidden.tasks) == (("room",), ("Puppet.note",), ("healthy",))
    assert registry.inspect(key("nobody")) is None


@virtual
async def test_inspect_names_queued_signals_by_the_handlers_that_they_will_run(root, registry):
    dead = await spawn(root, "b")
    await dead.stop()

    def handler(me):
        me.monitor(dead), me.send_after(0, Puppet.note, 1), me.continue_with(Puppet.sleep, 1)
        return forever()

    await (await spawn(root)).cast(Puppet.do, handler)
    await settle()
    queued = [each.handler for each in registry.inspect(key("a")).messages]
    assert queued == ["Puppet.sleep", "Puppet.handle_down", "Puppet.note"]


async def collect(trace):
    return [each async for each in trace]


@virtual
async def test_a_trace_tells_how_each_message_went_until_the_actor_ends(root, registry):
    ref = await spawn(root, init=lambda me: me.send_after(1, Puppet.note, "tick"))
    traces = [asyncio.create_task(collect(registry.trace(key("a"), values=values))) for values in (True, False)]
    await asyncio.sleep(2)
    assert await ref.call(Puppet.note, "secret") == "secret"
    assert await ref.call(Puppet.later, lambda: asyncio.sleep(1, 5)) == 5
    await ref.cast(Puppet.fail, No())
    await ref.cast(Puppet.fail, ValueError("secret"))
    shown, hidden = await asyncio.gather(*traces)
    assert [(each.message.kind, each.message.handler, each.outcome) for each in hidden] == [
        ("signal", "Puppet.note", "returned"),
        ("call", "Puppet.note", "returned"),
        ("call", "Puppet.later", "deferred"),
        ("cast", "Puppet.fail", "refused"),
        ("cast", "Puppet.fail", "raised"),
    ]
    assert (shown[1].message.args, shown[1].result, "secret" in repr(hidden)) == (("'secret'",), "'secret'", False)
    with pytest.raises(ActorDied):
        registry.trace(key("a"))


@virtual
@pytest.mark.parametrize(("limits", "more"), [({"count": 3}, 2), ({"seconds": 2.5}, 1)])
async def test_a_trace_stops_by_itself_even_if_its_reader_stalls(root, registry, limits, more):
    ref = await spawn(root, init=lambda me: me.send_every(1, Puppet.note, "tick"))
    async with aclosing(registry.trace(key("a"), **limits)) as trace:
        await anext(trace)
        await asyncio.sleep(10)
        assert process_of(ref).handlers is Puppet._handlers_
        assert len(await collect(trace)) == more


@pytest.mark.parametrize("new_loop", [asyncio.new_event_loop, uvloop.new_event_loop])
def test_cpu_goes_to_the_actor_whose_handler_or_task_used_it(new_loop):
    async def burn(_=None):
        until = time.thread_time() + 0.02
        while time.thread_time() < until:
            pass

    async def after_a_wait():
        await asyncio.sleep(0.001)
        await burn()

    async def main():
        registry = Registry()
        async with supervise(DynamicSupervisor.spec(), registry) as root:
            a, b, c = [await start_child(root, spec(role)) for role in "abc"]
            await a.call(Puppet.do, burn)
            with registry.measure() as whole:
                with registry.measure() as part:
                    await a.call(Puppet.do, burn)
                await b.call(Puppet.later, after_a_wait)
                await c.call(Puppet.do, lambda _: time.sleep(0.02))
            assert "call_soon" not in vars(asyncio.get_running_loop())
        return whole, part

    with asyncio.Runner(loop_factory=new_loop) as runner:
        whole, part = runner.run(main())
    assert (list(part), [whole[key(role)].cpu >= 0.02 for role in "abc"]) == ([key("a")], [True, True, False])
    assert whole[key("a")].cpu < 0.04
    assert whole[key("c")].held >= 0.02


@virtual
async def test_listeners_hear_each_crash_and_cannot_harm_the_supervisor(root, registry, reports):
    heard, error = [], ValueError()
    registry.on_crash(lambda _: 1 / 0)
    remove = registry.on_crash(heard.append)
    await (await spawn(root, restart="permanent")).cast(Puppet.fail, error)
    await settle()
    remove()
    registry.lookup(key("a")).kill()
    await settle()
    [crash] = heard
    assert (crash.key, crash.reason.exception, crash.handler) == (key("a"), error, "Puppet.fail")
    assert (crash.action, crash.supervisor) == ("restarted", Key("test", "root"))
    assert registry.snapshot(key("a")).restarts == 2


@virtual
async def test_a_restart_begins_with_no_value_and_in_no_group(root, registry):
    ref = await spawn(root, restart="permanent")
    registry.set_value(key("a"), 1)
    registry.join(("room", 1), ref)
    ref.kill()
    await settle()
    assert (registry.lookup(key("a")).alive, registry.value(key("a")), registry.groups()) == (True, None, [])


@virtual
async def test_a_broadcast_to_a_group_reaches_each_member_once_and_reports_the_full(root, registry):
    log = []
    full, free, _ = [await spawn(root, role, log, capacity=1) for role in "abc"]
    for ref in (full, free, free):
        registry.join("room", ref)
    await full.cast(Puppet.do, forever)
    await full.cast(Puppet.note, "filler")
    delivery = registry.broadcast(Puppet, Puppet.note, "hi", group="room")
    await settle()
    assert (delivery.delivered, delivery.full, log) == ((key("b"),), (key("a"),), ["hi"])


async def test_only_the_start_of_a_large_collection_is_read(root, registry):
    read = []

    class Item:
        def __repr__(self):
            read.append(self)
            return "item"

    def init(me):
        me.cache, me.buffer = defaultdict(int, {n: Item() for n in range(5000)}), bytes(10**6)

    await spawn(root, init=init)
    state = registry.inspect(key("a"), values=True).state
    assert (state["cache"], len(read)) == ("<defaultdict of 5,000: {0: item, 1: item, 2: item, 3: item, ...}>", 4)
    assert state["buffer"].endswith("... (1,000,000 bytes)")
