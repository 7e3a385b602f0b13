import asyncio
import pickle
import weakref
from functools import partial

import pytest

from actors import KILLED, NOPROC, Actor, ActorDied, CallTimeout, Deadlock, MailboxFull, Overloaded, Reason, StartFailed
from registry import Registry
from supervisors import ChildError, ChildSpec, start_child
from tests.kernel.cast import No, Puppet, forever, key, now, settle, spawn, spec

pytestmark = pytest.mark.virtual_time


async def busy(root, log=None, **options):
    """An actor that is in a handler for the next second."""
    ref = await spawn(root, "a", log, **options)
    await ref.cast(Puppet.sleep, 1)
    await settle()
    return ref


async def test_a_message_runs_the_subclass_override(root):
    class Loud(Puppet):
        async def note(self, what):
            return what.upper()

    assert await (await spawn(root, cls=Loud)).call(Puppet.note, "hi") == "HI"


async def test_a_refusal_reaches_the_caller_and_the_actor_lives(root, registry):
    ref = await spawn(root)
    with pytest.raises(No):
        await ref.call(Puppet.fail, No("busy"))
    await ref.cast(Puppet.fail, No("busy"))
    assert await ref.call(Puppet.note, 1) == 1
    assert [(each.handler, each.why) for each in registry.dead_letters()] == [("Puppet.fail", "refused (No: busy)")]


@pytest.mark.parametrize("error", [ValueError("x"), SystemExit(3), asyncio.CancelledError(), TimeoutError()])
async def test_any_other_exception_crashes_that_actor_alone(root, error):
    ref = await spawn(root)
    with pytest.raises(ActorDied) as died:
        await ref.call(Puppet.fail, error)
    assert (died.value.reason.kind, died.value.reason.exception) == ("error", error)
    assert root.alive


async def test_death_answers_queued_and_blocked_callers_and_keeps_casts_as_dead_letters(root, registry):
    ref = await busy(root, capacity=2)
    waits = [asyncio.create_task(send(Puppet.note, 1)) for send in (ref.call, ref.cast, ref.call, ref.cast)]
    await settle()
    ref.kill()
    outcomes = await asyncio.gather(*waits, return_exceptions=True)
    assert [outcome and outcome.reason for outcome in outcomes] == [KILLED, None, KILLED, None]
    assert [each.why for each in registry.dead_letters()] == ["exited (killed)"] * 2
    with pytest.raises(ActorDied) as died:
        await ref.call(Puppet.note, 1)
    assert died.value.reason == NOPROC


async def test_dead_letters_are_bounded(root, registry):
    ref = await spawn(root)
    await ref.stop()
    for _ in range(1500):
        ref.cast_nowait(Puppet.note, 1)
    assert len(registry.dead_letters()) == 1000


async def test_blocked_senders_get_in_in_order_and_one_that_gives_up_sends_nothing(root):
    log = []
    ref = await busy(root, log, capacity=1)
    sends = [asyncio.create_task(ref.cast(Puppet.note, n, timeout=0.5 if n == 2 else 5)) for n in range(6)]
    await settle()
    sends[4].cancel()
    with pytest.raises(MailboxFull, match="s/a/0"):
        ref.cast_nowait(Puppet.note, "jumped")
    await ref.call(Puppet.note, "last")
    assert log == [0, 1, 3, 5, "last"]
    assert isinstance(sends[2].exception(), CallTimeout)


async def test_one_deadline_covers_the_wait_for_room_and_for_the_reply(root):
    ref = await busy(root, capacity=1)
    await ref.cast(Puppet.note, 1)
    began = now()
    with pytest.raises(CallTimeout, match=r"s/a/0 \(Puppet.sleep\), which is in Puppet.sleep"):
        await ref.call(Puppet.sleep, 1.5, timeout=2)
    assert now() - began == pytest.approx(2)


async def test_each_call_times_out_at_its_own_deadline(root):
    ref = await spawn(root)

    async def waited(timeout):
        began = now()
        with pytest.raises(CallTimeout):
            await ref.call(Puppet.later, forever, timeout=timeout)
        return now() - began

    timeouts = [(n * 37 % 200 + 1) / 10 for n in range(200)]
    assert await asyncio.gather(*map(waited, timeouts)) == pytest.approx(timeouts)


@pytest.mark.parametrize(("overflow", "kept"), [("drop_oldest", [3, 4]), ("drop_newest", [0, 1])])
async def test_dropping_policies_count_what_they_drop_and_spare_signals(root, registry, overflow, kept):
    log = []
    ref = await busy(root, log, capacity=2, overflow=overflow, init=lambda me: setattr(me, "trap_exit", True))
    ref.exit(Reason("error", "x"))
    for n in range(5):
        await ref.cast(Puppet.note, n)
    assert (registry.snapshot(key("a")).dropped, registry.snapshot(key("a")).mailbox) == (3, 2)
    await asyncio.sleep(2)
    assert log == ["exit error: x", *kept]


async def test_a_dropped_call_tells_its_caller(root):
    ref = await busy(root, capacity=1, overflow="drop_oldest")
    call = asyncio.create_task(ref.call(Puppet.note, 1))
    await settle()
    ref.cast_nowait(Puppet.note, 2)
    with pytest.raises(MailboxFull):
        await call


async def test_a_busy_pair_of_actors_does_not_starve_the_loop(root):
    async def again(me):
        await me.ref.cast(Puppet.do, again)

    spinner, other = await spawn(root, "a"), await spawn(root, "b")
    await spinner.cast(Puppet.do, again)
    turned = []
    asyncio.get_running_loop().call_soon(turned.append, True)
    for _ in range(1000):
        await other.call(Puppet.note, 1)
    spinner.kill()
    assert turned


async def test_another_thread_is_told_to_use_a_portal(root):
    ref = await spawn(root)
    with pytest.raises(RuntimeError, match="portal"):
        await asyncio.to_thread(ref.cast_nowait, Puppet.note, 1)


@pytest.mark.parametrize(
    "error", [ActorDied("a", KILLED), StartFailed("a", KILLED), Deadlock(("a", "a")), ChildError("running", "why")]
)
def test_errors_survive_pickling(error):
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


async def cycle_of(work):
    try:
        await work
    except Deadlock as deadlock:
        return deadlock.cycle


class TestWaitCycles:
    async def test_a_ring_of_calls_is_refused_at_once_and_named(self, root):
        a, b, c = [await spawn(root, role) for role in "abc"]

        def ask(ref, action):
            return lambda _: ref.call(Puppet.do, action)

        cycle = await a.call(Puppet.do, ask(b, ask(c, lambda _: cycle_of(a.call(Puppet.note, 1)))))
        assert cycle == ("s/c/0", "s/a/0", "s/b/0", "s/c/0")

    @pytest.mark.parametrize("wait", [lambda ref: ref.call(Puppet.note, 1), lambda ref: ref.stop(), lambda r: r.wait()])
    async def test_waiting_for_oneself_is_refused(self, root, wait):
        ref = await spawn(root)
        assert await ref.call(Puppet.do, lambda _: cycle_of(wait(ref))) == ("s/a/0", "s/a/0")

    async def test_a_blocked_cast_is_an_edge(self, root):
        a, b = await spawn(root, "a"), await spawn(root, "b", capacity=1)

        async def call_back(_):
            await asyncio.sleep(1)
            return await cycle_of(a.call(Puppet.note, 1))

        async def flood(_):
            for n in range(3):
                await b.cast(Puppet.note, n)

        cycle = asyncio.create_task(b.call(Puppet.do, call_back))
        await settle()
        await a.cast(Puppet.do, flood)
        assert await cycle == ("s/b/0", "s/a/0", "s/b/0")

    async def test_a_deferred_reply_that_calls_its_waiting_caller_is_refused(self, root):
        a, b = await spawn(root, "a"), await spawn(root, "b")
        cycle = await a.call(Puppet.do, lambda _: b.call(Puppet.later, lambda: cycle_of(a.call(Puppet.note, 1))))
        assert cycle == ("s/b/0", "s/a/0", "s/b/0")

    async def test_an_init_that_calls_the_actor_that_is_starting_it_is_refused(self, root):
        a, cycles = await spawn(root, "a"), []

        async def call_back(_):
            cycles.append(await cycle_of(a.call(Puppet.note, 1)))

        await a.call(Puppet.do, lambda _: start_child(root, spec("b", init=call_back)))
        assert cycles == [("s/b/0", "s/a/0", "s/b/0")]

    async def test_a_call_from_a_task_is_no_cycle(self, root):
        a, b = await spawn(root, "a"), await spawn(root, "b")
        ask_b = partial(b.call, Puppet.do, lambda _: a.call(Puppet.note, "free"))
        assert await a.call(Puppet.later, ask_b) == "free"

    async def test_an_actor_that_owes_a_deferred_reply_may_call_its_caller(self, root):
        a, b = await spawn(root, "a"), await spawn(root, "b")
        await a.cast(Puppet.do, lambda _: b.call(Puppet.later, partial(asyncio.sleep, 1)))
        await settle()
        assert await b.call(Puppet.do, lambda _: a.call(Puppet.note, "in time")) == "in time"


class TestDeferredReplies:
    async def test_they_run_side_by_side(self, root):
        ref, began = await spawn(root), now()
        calls = [ref.call(Puppet.later, partial(asyncio.sleep, 1, n)) for n in range(50)]
        assert await asyncio.gather(*calls) == list(range(50))
        assert now() - began == pytest.approx(1)

    async def test_a_caller_that_gives_up_cancels_the_work(self, root, registry):
        ref = await spawn(root)
        call = asyncio.create_task(ref.call(Puppet.later, forever))
        await settle()
        assert registry.snapshot(key("a")).tasks == 1
        call.cancel()
        await settle()
        assert (ref.alive, registry.snapshot(key("a")).tasks) == (True, 0)

    async def test_work_for_a_caller_that_has_already_gone_never_starts(self, root):
        log = []
        ref = await busy(root)
        with pytest.raises(CallTimeout):
            await ref.call(Puppet.later, partial(Puppet(log).note, "ran"), timeout=0.1)
        await asyncio.sleep(2)
        assert (log, ref.alive) == ([], True)

    async def test_the_cap_refuses_only_what_is_over_it(self, root):
        ref = await spawn(root, init=lambda me: setattr(me, "max_deferred", 1))
        for n in range(3):
            assert await ref.call(Puppet.later, partial(asyncio.sleep, 0, n)) == n
        await ref.cast(Puppet.later, forever)
        with pytest.raises(Overloaded, match="max_deferred"):
            await ref.call(Puppet.later, forever)

    async def test_a_refusal_spares_the_actor(self, root):
        ref = await spawn(root)
        with pytest.raises(No):
            await ref.call(Puppet.later, partial(Puppet().fail, No()))
        assert await ref.call(Puppet.note, 1) == 1

    @pytest.mark.parametrize("error", [ValueError("x"), SystemExit(1), asyncio.CancelledError()])
    async def test_an_exception_crashes_the_actor_and_answers_every_caller(self, root, error):
        ref = await spawn(root)
        calls = [ref.call(Puppet.later, forever), ref.call(Puppet.later, partial(Puppet().fail, error))]
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
        assert [type(outcome.reason.exception) for outcome in outcomes] == [type(error)] * 2

    async def test_work_may_stop_the_actor_and_still_reply(self, root):
        async def last_words(me):
            me.stop()
            return "bye"

        ref = await spawn(root)
        assert await ref.call(Puppet.do, lambda me: me.defer(last_words(me))) == "bye"
        assert (await ref.wait()).kind == "normal"


async def test_an_idle_actor_lets_go_of_its_last_timer(root):
    payloads = [lambda _: None]
    held = weakref.ref(payloads[0])
    ref = await spawn(root, init=lambda me: me.send_after(1, Puppet.do, payloads.pop()))
    await asyncio.sleep(2)
    assert ref.alive
    assert held() is None


async def test_a_refused_timer_is_a_dead_letter_under_its_own_handler(root, registry):
    await spawn(root, init=lambda me: me.send_after(0, Puppet.fail, No()))
    await settle()
    assert [letter.handler for letter in registry.dead_letters()] == ["Puppet.fail"]


async def test_a_timeout_that_is_not_a_number_is_refused_and_spares_other_deadlines(root):
    ref = await busy(root)
    with pytest.raises(ValueError, match="not nan"):
        await ref.call(Puppet.note, 1, timeout=float("nan"))
    with pytest.raises(CallTimeout):
        await ref.call(Puppet.note, 2, timeout=0.1)


async def test_a_future_can_be_deferred_and_leaves_nothing_behind(root, registry):
    ref = await spawn(root)
    assert await ref.call(Puppet.later, lambda: asyncio.gather(asyncio.sleep(1, "a"))) == ["a"]
    await ref.stop()
    assert registry.zombies() == []


async def test_a_future_that_is_given_as_a_task_ends_with_the_actor_before_its_first_step(root):
    future = asyncio.get_running_loop().create_future()
    ref = await spawn(root)
    await ref.cast(Puppet.do, lambda me: (me.start_task(future), me.ref.kill()))
    await ref.wait()
    assert future.cancelled()


@pytest.mark.parametrize(
    ("message", "remedy"),
    [
        ((Puppet.do, lambda me: me.start_task(forever)), "work(1) rather than work"),
        ((Puppet.do, lambda me: me.defer(forever)), "work(1) rather than work"),
        ((Puppet.do, lambda me: me.monitor(Registry.current().via(key("a"), Puppet))), "registry.lookup(key)"),
        ((Puppet.do, lambda me: me.link(key("a"))), "registry.lookup(key)"),
        (("note", 1), "as in ref.call(Counter.add, 1)"),
        ((Puppet().note, 1), "as in ref.call(Counter.add, 1)"),
        ((Puppet.describe,), "`async def` method"),
    ],
)
async def test_a_common_mistake_crashes_the_actor_with_the_remedy(root, registry, message, remedy):
    with pytest.raises(ActorDied) as died:
        await (await spawn(root)).call(*message)
    assert remedy in str(died.value)
    assert registry.zombies() == []


async def test_a_handlers_own_type_error_gets_no_advice(root):
    with pytest.raises(ActorDied) as died:
        await (await spawn(root)).call(Puppet.fail, TypeError("mine"))
    assert died.value.reason.detail == "TypeError: mine"


async def test_an_init_that_expects_the_arguments_is_told_where_they_go(root):
    class FromOtp(Actor):
        async def init(self, path):
            pass

    with pytest.raises(StartFailed, match="args go to __init__"):
        await start_child(root, ChildSpec(FromOtp, args=("data.db",)))
