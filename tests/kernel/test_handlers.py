"""Continuations, later replies and idle timeouts, where they go beyond what is recorded on BEAM."""

import asyncio

import pytest

from actors import Actor, ActorDied, CallTimeout, Overloaded
from tests.kernel.cast import No, Puppet, Trapper, key, now, settle, spawn

pytestmark = pytest.mark.virtual_time


async def test_continuations_keep_their_order_and_need_no_slot(root):
    def init(me):
        me.ref.cast_nowait(Puppet.note, "message")
        for n in range(3):
            me.continue_with(Puppet.note, n)

    log = []
    await (await spawn(root, "a", log, init=init, capacity=1)).call(Puppet.note, "last")
    assert log == [0, 1, 2, "message", "last"]


async def test_a_refusal_in_a_continuation_crashes_under_its_own_name(root, reports):
    ref = await spawn(root, init=lambda me: me.continue_with(Puppet.fail, No("not ready")))
    assert isinstance((await ref.wait()).exception, No)
    await settle()
    assert [each["handler"] for each in reports] == ["Puppet.fail"]


async def test_the_caller_is_known_for_calls_from_actors_and_their_tasks(root):
    a, b, seen = await spawn(root, "a"), await spawn(root, "b"), []

    def ask():
        return b.call(Puppet.do, Puppet.caller)

    assert (await ask(), await a.call(Puppet.do, lambda _: ask()), await a.call(Puppet.later, ask)) == (None, a, a)
    await a.call(Puppet.do, lambda _: b.cast(Puppet.do, lambda me: seen.append(me.caller())))
    with pytest.raises(ActorDied, match="belongs in a handler"):
        await b.call(Puppet.do, lambda me: me.defer(me.do(Puppet.caller)))
    assert seen == [None]


async def test_a_later_reply_is_bounded_and_a_caller_that_gives_up_frees_its_place(root, registry):
    ref, kept = await spawn(root, init=lambda me: setattr(me, "max_deferred", 1)), []

    def ask(timeout):
        return ref.call(Puppet.do, lambda me: me.reply_later(kept.append), timeout=timeout)

    outcomes = await asyncio.gather(ask(1), ask(1), return_exceptions=True)
    assert [type(each) for each in outcomes] == [CallTimeout, Overloaded]
    assert (kept[0].wanted, kept[0].send(1), registry.snapshot(key("a")).deferred) == (False, False, 0)
    call = asyncio.create_task(ask(5))
    await settle()
    with pytest.raises(TypeError, match="Refusal"):
        kept[1].refuse(ValueError())
    with pytest.raises(RuntimeError, match="portal"):
        await asyncio.to_thread(kept[1].send, 1)
    assert kept[1].refuse(No())
    with pytest.raises(No):
        await call


async def test_an_actor_that_owes_a_later_reply_may_wait_for_its_caller_and_answer_in_terminate(root):
    kept = []
    a, b = await spawn(root, "a"), await spawn(root, "b", cls=Trapper, terminate=lambda _: kept[0].send("bye"))
    asking = asyncio.create_task(a.call(Puppet.do, lambda _: b.call(Puppet.do, lambda me: me.reply_later(kept.append))))
    await settle()
    assert kept[0].caller is a
    with pytest.raises(ActorDied, match="CallTimeout"):
        await b.call(Puppet.do, lambda _: a.call(Puppet.note, 1, timeout=1))
    assert await asking == "bye"


async def test_an_idle_timeout_repeats_until_it_is_replaced_or_cancelled(root):
    began, fired = now(), []
    ref = await spawn(root, init=lambda me: me.send_when_idle(1, Puppet.do, lambda _: fired.append(now() - began)))
    await asyncio.sleep(2.5)
    timer = await ref.call(Puppet.do, lambda me: me.send_when_idle(10, Puppet.do, lambda _: fired.append("second")))
    await asyncio.sleep(11)
    timer.cancel()
    await asyncio.sleep(100)
    assert fired == [pytest.approx(1), pytest.approx(2), "second"]


async def test_another_class_s_method_is_refused_and_a_plain_function_is_not(root, registry, reports):
    class Account(Actor):
        async def empty(self):
            self.log.append("ran")

    async def plain(me):
        return me.log

    ref = await spawn(root)
    with pytest.raises(TypeError, match=r"Account\.empty is not a method of Puppet"):
        await ref.call(Account.empty)
    await ref.cast(Account.empty)
    assert await ref.call(plain) == []
    assert ([each["event"] for each in reports], len(registry.dead_letters())) == (["actor.wrong_handler"], 1)


async def test_a_refusal_from_the_keeper_of_a_reply_reaches_the_caller(root, registry):
    kept = []

    def keep(reply):
        kept.append(reply)
        raise No("the line is full")

    with pytest.raises(No, match="the line is full"):
        await (await spawn(root)).call(Puppet.do, lambda me: me.reply_later(keep))
    assert (kept[0].wanted, registry.snapshot(key("a")).deferred, registry.dead_letters()) == (False, 0, [])


@pytest.mark.parametrize("handler", [lambda me: me.handle_exit, lambda _: Puppet.describe], ids=["bound", "not async"])
@pytest.mark.parametrize(
    "send", [Actor.continue_with, lambda me, *m: me.send_after(0, *m), lambda me, *m: me.send_when_idle(0, *m)]
)
async def test_a_bad_handler_for_oneself_is_reported_with_the_remedy(root, send, handler):
    ref = await spawn(root, init=lambda me: send(me, handler(me)))
    assert "a message is an `async def` method" in str(await ref.wait())
