"""Sessions move: after a death, in a drain, and to the replica that has what they need."""

import asyncio
import logging
from random import Random

import pytest

from registry import Key
from runtime import BeamtreeError, Context, Limits, Role, UsageError
from runtime.durable_actors._records import ActorMessage
from runtime.journal import Mail
from runtime.testing import ScriptedModel, tool_call
from tests.replicas.rig import Link, fleet_on, name_of, owner_of, replicas_of, take_session
from tests.replicas.shop import Cart, Shop, now, start
from tests.support.agents import waiting
from tests.support.waiting import until

CART = Key("s", "cart")


@pytest.fixture
def shop():
    return Shop()


async def test_the_others_take_up_a_dead_replicas_runs_timers_and_actors_unasked(virtual_fleet, shop):
    a, b = await start(virtual_fleet, shop, "a", "b")
    await a.submit("slow", role="clerk", session="tool", id="tool")
    await a.submit("100", role="nap", id="nap")
    await a.actor(CART, Cart).call(Cart.add_later, "timer", 5)
    await asyncio.sleep(1)
    await virtual_fleet.kill(a)
    died = now()
    await until(lambda: any(name == "b" for name, _ in shop.requests))
    assert virtual_fleet.lease * 2 / 3 <= now() - died <= virtual_fleet.lease * 4 / 3
    await asyncio.sleep(100)
    assert sorted(shop.effects) == [("a", "before"), ("a", "slow"), ("b", "after")]
    assert [run.id for run in await b.runs(unfinished=True)] == [f"_actor:{CART}"]
    assert await b.actor(CART, Cart).call(Cart.add, "x") == ["timer", "x"]


async def test_requests_for_a_dead_owner_are_accepted_or_wait_for_the_next(virtual_fleet, shop):
    a, b = await start(virtual_fleet, shop, "a", "b")
    run = await a.submit("1", role="collect", session="s")
    await a.actor(CART, Cart).call(Cart.add, "tea")
    await virtual_fleet.kill(a)
    died = now()
    turn = await b.submit("hi", role="clerk", session="s")
    assert now() - died < 0.01
    await b.send(run.id, "x", topic="item", timeout=30)
    assert await b.actor(CART, Cart).call(Cart.add, "jam") == ["tea", "jam"]
    assert [(await each.result()).output for each in (turn, await b.attach(run.id))] == ["b: hi", "x"]


async def test_a_replica_that_comes_back_does_not_answer_from_its_old_memory(virtual_fleet, shop):
    a = await virtual_fleet.start(**shop.options("a"), link=(link := Link(Random(0))))
    b = await virtual_fleet.start(**shop.options("b"))
    await a.ask("clerk", "hi", session="s")
    link.up.clear()
    await asyncio.sleep(20)
    run = await b.submit("1", role="collect", session="s")
    link.up.set()
    await a.send(Key("s", "collect"), "x", topic="item")
    assert (await run.result()).output == "x"


@pytest.mark.parametrize(("role", "task"), [("clerk", "slow"), ("collect", "1"), ("nap", "5")])
async def test_a_session_lost_to_another_replica_is_logged_as_no_error(virtual_fleet, shop, caplog, role, task):
    caplog.set_level(logging.INFO, "beamtree")
    a = await virtual_fleet.start(**shop.options("a"), link=(link := Link(Random(0))))
    b = await virtual_fleet.start(**shop.options("b"))
    await take_session(a, "s")
    await a.submit(task, role=role, session="s")
    await asyncio.sleep(1)
    link.up.clear()
    await asyncio.sleep(25)
    link.up.set()
    await until(lambda: "s" not in a.tree.sessions.directory.sessions)
    assert await owner_of(b, "s") != name_of(a)
    assert caplog.text.count("event='session.lease_lost' session='s'") == 1
    assert [each.message for each in caplog.records if each.levelno > logging.INFO] == []


def die_before_replying(fleet, rt):
    """It does as it is asked, and its reply is the first write that is lost."""
    journal = rt.tree.services.journal
    commit = journal.commit

    def dying(lease, *writes):
        if any(isinstance(write, Mail) for write in writes):
            journal.die()
        return commit(lease, *writes)

    journal.commit = dying


async def test_an_approval_whose_reply_is_lost_does_not_approve_the_next_call(virtual_fleet, shop):
    a, b, _ = await start(virtual_fleet, shop, "a", "b", "c")
    run = await b.attach((await a.submit("refund twice", role="clerk", session="s")).id)
    await waiting(run)
    die_before_replying(virtual_fleet, a)
    await run.approve()
    await asyncio.sleep(60)
    assert (await run.report()).status == "waiting"
    assert [amount for _, amount in shop.effects] in ([1], [])  # it may have died with the intent on record


async def test_a_message_or_an_actors_call_whose_reply_is_lost_takes_effect_once(virtual_fleet, shop):
    a, b, c = await start(virtual_fleet, shop, "a", "b", "c")
    run = await c.attach((await a.submit("2", role="collect", session="other")).id)
    await b.actor(CART, Cart).call(Cart.add, "tea")
    await asyncio.sleep(0.1)
    for rt in (a, b):
        die_before_replying(virtual_fleet, rt)
    sent = run.send("x", topic="item", timeout=None)
    assert (await asyncio.gather(c.actor(CART, Cart).call(Cart.add, "jam", timeout=None), sent))[0] == ["tea", "jam"]
    await run.send("y", topic="item")
    assert (await run.result()).output == "x,y"


async def test_an_actors_call_takes_effect_once_though_its_caller_had_yet_to_hear_of_the_owner(virtual_fleet, shop):
    a = await virtual_fleet.start(**shop.options("a"), link=(link := Link(Random(0))))
    await asyncio.sleep(1)
    link.up.clear()
    b = await virtual_fleet.start(**shop.options("b"), link=Link(Random(1)))
    await b.actor(CART, Cart).call(Cart.add, "tea")
    await asyncio.sleep(0.5)
    die_before_replying(virtual_fleet, b)
    assert not replicas_of(a).others
    added = asyncio.ensure_future(a.actor(CART, Cart).call(Cart.add, "jam", timeout=None))
    await asyncio.sleep(0.1)
    link.up.set()
    assert await added == ["tea", "jam"]


async def test_a_cancel_whose_reply_is_lost_costs_a_durable_actor_one_message(virtual_fleet, shop):
    a, b = await start(virtual_fleet, shop, "a", "b")
    for item in ("tea", "jam"):
        await a.actor(CART, Cart).cast(Cart.add_slowly, item, 100)
    await asyncio.sleep(1)
    die_before_replying(virtual_fleet, a)
    await b.tree.sessions.cancel(f"_actor:{CART}")
    assert await b.actor(CART, Cart).call(Cart.add, "bun", timeout=None) == ["jam", "bun"]


async def test_a_drain_hands_each_session_over_as_soon_as_it_is_quiet_and_refuses_nothing(fleet, shop):
    a, b = await start(fleet, shop, "a", "b")
    busy = await a.submit("slow", role="clerk", session="busy")
    asking = await a.submit("refund twice", role="clerk", session="asking")
    await a.ask("clerk", "hello", session="idle")
    call = asyncio.ensure_future(a.actor(CART, Cart).call(Cart.add_slowly, "tea", 0.5, timeout=None))
    await asyncio.gather(shop.gate.reached(), waiting(asking), a.actor(CART, Cart).cast(Cart.add, "jam"))

    drained = asyncio.ensure_future(a.drain(600))
    await until(lambda: list(a.tree.sessions.directory.sessions) == ["busy"])
    assert await call == "b"
    assert await a.ask("clerk", "again", session="idle") == "b: again"
    assert await a.ask("clerk", "new") == "b: new"
    assert await a.actor(Key("new", "cart"), Cart).call(Cart.where) == "b"
    await asking.approve()
    await until(lambda: ("b", 1) in shop.effects)
    behind = await a.submit("behind", role="clerk", session="busy", on_busy="queue")
    assert (await owner_of(b, "busy"), drained.done()) == (name_of(a), False)

    shop.gate.open()
    assert await drained
    assert [(await run.result()).output for run in (busy, behind)] == ["b: slow", "b: behind"]
    assert shop.effects.count(("a", "slow")) == 1
    assert shop.requests[-1][1].messages[-3].text == "slow done"
    await fleet.stop(a)
    await until(lambda: not replicas_of(b).others)


async def test_the_last_replica_refuses_while_it_drains_and_its_successor_need_not_wait(fleet, shop):
    a, b = await start(fleet, shop, "a", "b")
    run = await a.submit("refund twice", role="clerk", session="s")
    await waiting(run)
    await asyncio.gather(a.drain(), b.drain())
    await until(lambda: not (replicas_of(a).successor() or replicas_of(b).successor()))
    with pytest.raises(BeamtreeError) as refused:
        await a.submit("hi", role="clerk")
    assert refused.value.kind == "draining"
    await asyncio.gather(fleet.stop(a), fleet.stop(b))
    [c] = await start(fleet, shop, "c")
    began = now()
    await (await c.attach(run.id)).approve()
    await until(lambda: shop.effects == [("c", 1)])
    assert not fleet.is_virtual or now() - began < 0.1


async def test_a_run_goes_to_the_replica_that_has_its_role(fleet, shop):
    old = await fleet.start(**shop.options("old", without=["extra", "cart"]))
    with pytest.raises(UsageError, match="no role 'extra'"):
        await old.submit("hi", role="extra")
    new = await fleet.start(**shop.options("new"))
    assert await old.ask("extra", "anywhere") == "new: anywhere"
    for session, rt in (("t", old), ("u", new)):
        assert await old.ask("clerk", "hello", session=session) == "old: hello"
        assert await rt.ask("extra", "moved", session=session) == "new: moved"
    await old.ask("clerk", "hello", session="s")
    assert await new.actor(CART, Cart).call(Cart.where) == "new"
    with pytest.raises(UsageError, match="no role 'absent'"):
        await old.submit("hi", role="absent")


async def test_a_replica_that_lacks_a_class_passes_on_a_message_for_a_session_that_it_does_not_have(fleet, shop):
    old = await fleet.start(**shop.options("old", without=["cart"]))
    await fleet.start(**shop.options("new"))
    for _ in ("nobody has the session", "the other has it"):
        await old.tree.durable_actors().request(CART, ActorMessage(handler="where", waits=True), 20)


async def test_a_plan_goes_to_a_replica_that_has_the_roles_of_its_steps(virtual_fleet, shop):
    steps = [
        {"id": "a", "role": "clerk", "task": "slow", "needs": []},
        {"id": "b", "role": "extra", "task": "more", "needs": ["a"]},
    ]
    first = await virtual_fleet.start(
        **shop.options("first") | {"model": ScriptedModel([{"steps": steps}, tool_call("slow")])}
    )
    old = await virtual_fleet.start(**shop.options("old", without=["extra"]))
    run = await old.attach((await first.submit("go", plan=True)).id)
    await shop.gate.reached()
    await virtual_fleet.kill(first)
    await asyncio.sleep(30)
    shop.gate.open()
    await virtual_fleet.start(**shop.options("new"))
    async with asyncio.timeout(60):
        assert (await run.result()).output.startswith("new: ")


async def test_an_orphan_that_only_a_later_replica_can_run_waits_for_that_one(virtual_fleet, shop):
    a = await virtual_fleet.start(**shop.options("a"))
    b = await virtual_fleet.start(**shop.options("b", without=["nap", "cart"]))
    run = await b.attach((await a.submit("5", role="nap")).id)
    await a.actor(CART, Cart).call(Cart.add_later, "timer", 5)
    await virtual_fleet.kill(a)
    await asyncio.sleep(25)
    assert await owner_of(b, run.session) == await owner_of(b, "s") == name_of(b)
    c = await virtual_fleet.start(**shop.options("c"))
    began = now()
    assert (await run.result()).output == "after"
    await until(lambda: not b.tree.sessions.directory.sessions)
    assert now() - began < 1
    assert await c.actor(CART, Cart).call(Cart.add, "x") == ["timer", "x"]
    assert shop.effects == [("a", "before"), ("c", "after")]


async def test_a_waiter_hears_of_a_parked_run_that_another_replica_wakes_and_ends(virtual_fleet, shop):
    a, b = await start(virtual_fleet, shop, "a", "b", limits=Limits(session_idle=1))
    run = await a.submit("1", role="collect")
    result = asyncio.ensure_future(run.result())
    await asyncio.sleep(61.3)
    assert await owner_of(a, run.session) is None
    await b.send(run.id, "x", topic="item")
    sent = now()
    assert (await result).output == "x"
    assert (shop.effects, now() - sent < 0.01) == ([("b", "x")], True)


@pytest.mark.postgres
async def test_no_session_moves_when_the_database_was_away_for_longer_than_the_lease(postgres, url, shop):
    async with fleet_on(url, lease=4) as fleet:
        replicas = await start(fleet, shop, "a", "b", "c")
        runs = [await rt.submit("slow", role="clerk", session=f"s{n}") for n, rt in enumerate(replicas)]
        await shop.gate.reached(3)
        await asyncio.to_thread(postgres.stop, "immediate")
        await asyncio.sleep(fleet.lease)
        await asyncio.to_thread(postgres.start)
        terms = [replicas_of(rt).lease_term.wait_current(rt.tree.services.clock) for rt in replicas]
        await asyncio.gather(*terms)
        assert await replicas[0].ask("clerk", "hi", session="s1") == "b: hi"
        shop.gate.open()
        assert [(await run.result()).output for run in runs] == ["a: slow", "b: slow", "c: slow"]
        assert {request.messages[-1].text for _, request in shop.requests[-3:]} == {"slow done"}


async def test_a_run_that_diverged_on_old_code_goes_on_once_the_old_replica_has_gone(virtual_fleet, shop):
    def version(name, amount):
        async def pay(amount: int) -> str:
            shop.effects.append((name, amount))
            return "paid"

        async def flow(task: str, ctx: Context) -> str:
            await ctx.step(pay, amount)
            await ctx.sleep(100)
            return await ctx.step(pay, 0)

        return {"roles": {"flow": Role(body=flow)}, "limits": Limits(session_idle=1)}

    first, old = await virtual_fleet.start(**version("new", 2)), await virtual_fleet.start(**version("old", 1))
    run = await old.attach((await first.submit("go", role="flow")).id)
    await until(lambda: shop.effects)
    await first.drain()
    assert (await waiting(run)).waiting_for[0].kind == "diverged"
    await virtual_fleet.stop(first)
    await asyncio.sleep(10)
    await old.suppress(run.session, "researcher", "so that the old replica keeps the session")
    new = await virtual_fleet.start(**version("new", 2))
    await asyncio.sleep(20)
    assert (await run.report()).status == "waiting"
    await virtual_fleet.stop(old)
    assert (await (await new.attach(run.id)).result()).output == "paid"
    assert shop.effects == [("new", 2), ("new", 0)]


async def test_a_suppressed_session_stays_in_view_when_its_replica_goes(virtual_fleet, shop):
    a, b = await start(virtual_fleet, shop, "a", "b")
    await a.suppress("s", "clerk", "paused")
    await virtual_fleet.stop(a)
    await asyncio.sleep(1)
    assert await owner_of(b, "s") == name_of(b)


async def test_a_new_run_is_left_to_the_replica_that_accepted_it(virtual_fleet, shop):
    a, b = await start(virtual_fleet, shop, "a", "b")
    journal = a.tree.services.journal
    open_session = journal.open_session

    async def after_the_others_heartbeat(*args, **options):
        replicas_of(b).heartbeat_now()
        await asyncio.sleep(0.5)
        return await open_session(*args, **options)

    journal.open_session = after_the_others_heartbeat
    assert await a.ask("clerk", "hi") == "a: hi"
