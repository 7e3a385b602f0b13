import asyncio
import subprocess
import sys
import weakref
from contextlib import suppress
from itertools import pairwise

import pytest

from actors import KILLED, NORMAL, SHUTDOWN, ActorDied, Reason, StartFailed, Stop
from supervisors import start_link, terminate_child
from tests.kernel.cast import Puppet, Trapper, forever, key, now, settle, spawn, spec

pytestmark = pytest.mark.virtual_time


def holding_a_resource(me):
    async def release():
        await asyncio.sleep(1)
        me.log.append("released")

    me.exit_stack.push_async_callback(release)


ENDINGS = {
    "stop": lambda root, ref: ref.stop(),
    "crash": lambda root, ref: ref.cast(Puppet.fail, ValueError()),
    "kill": lambda root, ref: ref.cast(Puppet.do, lambda me: me.ref.kill()),
    "shutdown": terminate_child,
}


@pytest.mark.parametrize("ending", ENDINGS)
async def test_the_exit_stack_is_unwound_before_the_exit_is_reported(root, ending):
    log = []
    ref = await spawn(root, "a", log, init=holding_a_resource)
    await ENDINGS[ending](root, ref)
    await ref.wait()
    assert log[-1] == "released"
    assert len(log) == (2 if ending in ("stop", "crash") else 1)


async def test_a_failed_init_unwinds_the_exit_stack_and_skips_terminate(root):
    def init(me):
        holding_a_resource(me)
        raise ValueError("no")

    log = []
    with pytest.raises(StartFailed, match=r"s/a/0 failed to start \(error: ValueError: no"):
        await spawn(root, "a", log, init=init)
    assert log == ["released"]


async def test_the_exit_stack_sees_the_crash_and_outlasts_a_broken_callback(root, reports):
    seen = []

    def init(me):
        me.exit_stack.callback(seen.append, "last")
        me.exit_stack.push_async_callback(forever)
        me.exit_stack.push(lambda kind, error, _: seen.append(kind))

    ref = await spawn(root, init=init)
    await ref.cast(Puppet.fail, ValueError())
    assert (await ref.wait()).detail == "ValueError"
    await settle()
    assert seen == [ValueError, "last"]


async def test_a_failing_terminate_becomes_the_reason_but_does_not_hide_a_crash(root):
    stopped, crashed = [await spawn(root, role, terminate=lambda _: 1 / 0) for role in "ab"]
    await crashed.cast(Puppet.fail, KeyError())
    assert isinstance((await stopped.stop()).exception, ZeroDivisionError)
    assert isinstance((await crashed.wait()).exception, KeyError)


async def test_stop_replies_first_and_leaves_the_queue_unhandled(root):
    log = []
    ref = await spawn(root, "a", log)
    calls = [ref.call(Puppet.do, lambda me: me.stop(Reason("shutdown", "idle")) or "bye"), ref.call(Puppet.note, 1)]
    reply, unhandled = await asyncio.gather(*calls, return_exceptions=True)
    assert (reply, str(unhandled.reason), log) == ("bye", "shutdown: idle", ["terminate shutdown: idle"])


async def test_tasks_end_before_the_exit_stack_unwinds(root):
    async def work(me):
        try:
            await forever()
        finally:
            await asyncio.sleep(2)
            me.log.append("task ended")

    log = []
    ref = await spawn(root, "a", log, init=holding_a_resource)
    await ref.call(Puppet.do, lambda me: me.start_task(work(me)) and None)
    await settle()
    await ref.stop()
    assert log == ["terminate normal", "task ended", "released"]


@pytest.mark.parametrize(("error", "reason"), [(ValueError("x"), "error: ValueError: x"), (Stop(), "normal")])
async def test_a_task_that_raises_interrupts_the_running_handler(root, error, reason):
    async def handler(me):
        me.start_task(me.fail(error))
        await forever()

    log = []
    ref = await spawn(root, "a", log, terminate=lambda me: asyncio.sleep(1))
    with pytest.raises(ActorDied):
        await ref.call(Puppet.do, handler)
    assert (log, str(await ref.wait())) == ([f"terminate {reason}"], reason)


async def test_cancelling_a_task_is_not_a_crash(root):
    ref = await spawn(root)
    await ref.call(Puppet.do, lambda me: me.start_task(forever()).cancel())
    await settle()
    assert ref.alive


async def test_an_actor_that_swallows_its_kill_is_a_silent_zombie_until_it_ends(root, registry):
    heard, let_go = [], asyncio.Event()
    other = await spawn(root, "b", heard)

    async def stubborn(me):
        with suppress(asyncio.CancelledError):
            await forever()
        other.cast_nowait(Puppet.note, "cast_nowait")
        other.kill()
        for send in (other.call, other.cast):
            with suppress(asyncio.CancelledError):
                await send(Puppet.note, "send")
        await let_go.wait()

    log = []
    ref = await spawn(root, "a", log, restart="permanent", init=holding_a_resource)
    await ref.cast(Puppet.do, stubborn)
    await settle()
    ref.kill()
    assert not ref.alive
    assert await registry.via(key("a"), Puppet).call(Puppet.note, "new", timeout=0.2) == "new"
    assert [each.status for each in registry.snapshots(role="a")] == ["idle", "zombie"]
    await asyncio.sleep(10)
    assert (heard, other.alive, log) == ([], True, ["new", "released"])
    let_go.set()
    await settle()
    assert registry.zombies() == []
    await terminate_child(root, key("a"))


async def test_a_task_that_swallows_its_cancellation_delays_the_exit_only_so_long(root, registry):
    let_go = asyncio.Event()

    async def stubborn():
        with suppress(asyncio.CancelledError):
            await forever()
        await let_go.wait()

    ref = await spawn(root, init=lambda me: me.start_task(stubborn()) and None)
    await settle()
    began = now()
    assert await ref.stop() == NORMAL
    assert (now() - began, [each.key for each in registry.zombies()]) == (pytest.approx(5), [key("a")])
    let_go.set()
    await settle()
    assert registry.zombies() == []


async def test_an_exit_spreads_along_a_chain_longer_than_the_call_stack(root):
    refs = [await spawn(root, f"a{n}") for n in range(sys.getrecursionlimit() + 100)]
    for ref, following in pairwise(refs):
        await ref.call(Puppet.do, lambda me, following=following: me.link(following))
    refs[0].kill()
    assert await refs[-1].wait() == KILLED


async def test_a_ref_keeps_neither_a_dead_actor_s_state_nor_its_arguments(root):
    ref = await spawn(root, init=lambda _: None)
    actor, argument = await ref.call(Puppet.do, lambda me: (weakref.ref(me), weakref.ref(me._init)))
    await ref.stop()
    await settle()
    assert (actor(), argument()) == (None, None)


async def test_timers_fire_in_order_take_no_slot_and_end_with_the_actor(root):
    def init(me):
        me.send_after(2.5, Puppet.note, "once")
        me.send_every(1, Puppet.note, "tick")

    log = []
    ref = await spawn(root, "a", log, init=init, capacity=1)
    await asyncio.sleep(3.5)
    await ref.stop(SHUTDOWN)
    await asyncio.sleep(5)
    assert log == ["tick", "tick", "once", "tick", "terminate shutdown"]


async def test_ticks_do_not_pile_up_behind_a_busy_actor(root):
    log = []
    ref = await spawn(root, "a", log, init=lambda me: me.send_every(1, Puppet.note, "tick"))
    await ref.call(Puppet.sleep, 10.5, timeout=None)
    await settle()
    assert log == ["tick"]


async def test_cancelling_withdraws_a_timer_or_monitor_that_has_already_fired(root):
    other = await spawn(root, "b")

    async def handler(me):
        timer, monitor = me.send_after(1, Puppet.note, "timer"), me.monitor(other)
        other.kill()
        await asyncio.sleep(2)
        timer.cancel()
        monitor.cancel()

    log = []
    await (await spawn(root, "a", log)).call(Puppet.do, handler)
    await settle()
    assert log == []


async def test_a_crash_report_says_what_happened_and_what_was_done(root, reports):
    error = ValueError("boom")
    ref = await spawn(root, restart="permanent")
    await ref.cast(Puppet.fail, error)
    await settle()
    assert reports == [
        {
            "event": "actor.crashed",
            "log_level": "error",
            "key": "s/a/0",
            "reason": "error: ValueError: boom",
            "exc_info": error,
            "handler": "Puppet.fail",
            "action": "restarted",
            "supervisor": "test/root/0",
        }
    ]


async def test_a_shutdown_is_reported_only_if_it_had_to_kill(root, reports):
    await terminate_child(root, await spawn(root, "a", cls=Trapper))
    await terminate_child(root, await spawn(root, "b", cls=Trapper, terminate=forever))
    assert [(each["key"], each["reason"], each["handler"]) for each in reports] == [
        ("s/b/0", "killed", "Puppet.terminate")
    ]


def test_with_no_logging_set_up_reports_go_to_stderr_and_imports_stay_light():
    script = """
import asyncio, sys
from actors import Actor
from supervisors import ChildSpec, supervise
assert not {"structlog", "pykka", "pydantic"} & set(sys.modules)

class Broken(Actor):
    async def fail(self):
        raise ValueError("boom")

async def main():
    async with supervise(ChildSpec(Broken)) as ref:
        await ref.cast(Broken.fail)
        await ref.wait()

try:
    asyncio.run(main())
except Exception as error:
    assert "structlog" not in sys.modules
    sys.exit(type(error).__name__)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == ""
    assert all(text in done.stderr for text in ("actor.crashed", "Broken.fail", "Traceback", "ValueError: boom"))
    assert done.stderr.endswith("ActorDied\n")


async def test_a_failed_task_ends_its_actor_even_if_the_handler_will_not_give_way(root):
    freed = asyncio.Event()

    async def stubborn(me):
        me.start_task(me.fail(ValueError("lost")))
        while not freed.is_set():
            with suppress(asyncio.CancelledError):
                await freed.wait()

    ref = await spawn(root)
    with pytest.raises(ActorDied, match="ValueError: lost"):
        await ref.call(Puppet.do, stubborn, timeout=6)
    freed.set()
    await settle()


async def test_a_failed_task_does_not_hurry_terminate(root):
    async def slowly(me):
        await asyncio.sleep(20)
        me.log.append("saved")

    async def busy(me):
        me.start_task(me.fail(ValueError()))
        await forever()

    log = []
    ref = await spawn(root, log=log, terminate=slowly)
    await ref.cast(Puppet.do, busy)
    await ref.wait()
    assert log == ["terminate error: ValueError", "saved"]


async def test_a_dead_actor_cannot_start_a_child_that_nobody_would_stop(root, registry):
    async def start_late():
        with pytest.raises(StartFailed):
            await start_link(spec("orphan"))
        log.append("refused")

    log = []
    ref = await spawn(root, init=lambda me: me.exit_stack.push_async_callback(start_late))
    ref.kill()
    await ref.wait()
    assert log == ["refused"]
    assert key("orphan") not in registry


async def test_a_failed_start_is_reported_only_if_its_starter_has_gone(root, reports):
    async def fail_late(_):
        await asyncio.sleep(2)
        raise ValueError("no database")

    with pytest.raises(StartFailed):
        await spawn(root, "heard", init=fail_late)
    with suppress(TimeoutError):
        async with asyncio.timeout(1):
            await spawn(root, "unheard", init=fail_late)
    await asyncio.sleep(2)
    assert [(report["key"], report["action"]) for report in reports] == [("s/unheard/0", "left stopped")]


async def test_a_task_started_on_an_actor_that_has_ended_is_quietly_cancelled(root, registry):
    errors = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
    ref = await spawn(root)
    actor = await ref.call(Puppet.do, lambda me: me)
    await ref.stop()
    late = actor.start_task(forever())
    await settle()
    assert (late.cancelled(), errors, registry.zombies()) == (True, [], [])
