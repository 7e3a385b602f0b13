"""Handlers that raise, actors that are killed, and a runtime that dies at each write in turn."""

import asyncio
import itertools

import pytest

from registry import Key
from runtime import BeamtreeError, Limits, Runtime
from runtime.control import operations as ops
from runtime.durable_actors import _program
from runtime.testing import crash_points
from tests.durable_actors import shop
from tests.durable_actors.shop import Account, Cart, Tally
from tests.support.faults import FaultyJournal, kill, runtime_on, storage

pytestmark = pytest.mark.virtual_time

ALICE, SHOP = Key("alice", "cart"), Key("shop", "cart")


async def test_a_crash_rolls_everything_back_and_the_next_try_reuses_the_steps(start):
    shop.failures_left.update(tea=4, jam=4)  # more than the limit together
    async with start() as rt:
        cart = rt.actor(ALICE, Cart)
        assert await asyncio.gather(cart.call(Cart.buy, "tea"), cart.call(Cart.buy, "jam")) == [1, 1]
        await asyncio.sleep(5)
        assert sorted(await cart.call(Cart.items)) == ["jam", "receipt for jam", "receipt for tea", "tea"]
        assert await rt.actor(SHOP, Cart).call(Cart.items) == ["sold tea", "sold jam"]
    assert shop.effects == {"tea": 1, "jam": 1}


async def test_a_message_that_keeps_crashing_is_a_dead_letter_and_the_next_is_handled(start):
    shop.failures_left["tea"] = 100
    async with start() as rt:
        cart = rt.actor(ALICE, Cart)
        failed, added = await asyncio.gather(
            cart.call(Cart.buy, "tea", id="a"), cart.call(Cart.add, "jam"), return_exceptions=True
        )
        assert (failed.kind, added, shop.failures_left["tea"]) == ("dead_letter", 1, 94)
    async with start() as rt:
        with pytest.raises(BeamtreeError, match=r"crashed 6 times.*cannot buy tea"):
            await rt.actor(ALICE, Cart).call(Cart.buy, "tea", id="a")
        [letter] = (await rt.tree.operations.perform(ops.DeadLetters()))["dead_letters"]
        assert (letter["to"], letter["handler"]) == ("alice/cart/0", "buy")
        [kept] = (await rt.tree.operations.perform(ops.Inspect("alice/cart/0", prompts=True)))["dead_letters"]
        assert kept.startswith('buy("tea") at 2027')
        await asyncio.sleep(5)
        assert await rt.actor(ALICE, Cart).call(Cart.items) == ["jam"]
        assert await rt.actor(SHOP, Cart).call(Cart.items) == []


async def test_a_state_that_could_not_be_read_back_is_not_stored(start):
    async with start() as rt:
        cart = rt.actor(ALICE, Cart)
        await cart.call(Cart.add, "tea")
        with pytest.raises(BeamtreeError, match="the state of Cart cannot be stored"):
            await cart.call(Cart.spoil)
        assert await cart.call(Cart.items) == ["tea"]


async def test_a_cancel_gives_up_the_message_in_hand_and_keeps_the_actor(start):
    async with start() as rt:
        cart = rt.actor(ALICE, Cart)
        await cart.call(Cart.add, "tea")
        napping = asyncio.create_task(cart.call(Cart.nap, 1e6, timeout=None))
        await asyncio.sleep(100)
        for _ in range(2):  # the second finds it idle
            await (await rt.attach(f"_actor:{ALICE}")).cancel()
        with pytest.raises(BeamtreeError, match="an operator cancelled it"):
            await napping
        assert await cart.call(Cart.items) == ["tea"]


async def test_a_step_that_a_kill_cut_short_waits_for_an_operator(start):
    async with start() as rt:
        buying = asyncio.create_task(rt.actor(ALICE, Cart).call(Cart.buy, "tea", timeout=None))
        await asyncio.sleep(0.05)
        await rt.tree.operations.perform(ops.Kill("alice/cart/0"))
        await asyncio.sleep(100)
        run = await rt.attach(f"_actor:{ALICE}")
        assert [each.kind for each in (await run.report()).waiting_for] == ["outcome_unknown"]
        await run.resolve("result", 7)
        assert (await buying, shop.effects) == (7, {"tea": 1})
        assert await rt.actor(ALICE, Cart).call(Cart.items) == ["tea"]  # though its handler has run three times


async def work(rt):
    """All that a client would send again after an outage, with the same ids."""
    a, b = (rt.actor(Key(name, "account"), Account) for name in "ab")
    cart, patient = rt.actor(ALICE, Cart), {"timeout": None}
    replies = [
        await a.call(Account.transfer, "b", 1, id="1", **patient),
        await a.cast(Account.transfer_later, 5, "b", 3, id="2", **patient),
        await cart.call(Cart.look, "tea", id="3", **patient),
        await a.call(Account.transfer, "b", 2, id="4", **patient),
        await cart.call(Cart.close, id="5", **patient),
        await cart.call(Cart.add, "jam", id="6", **patient),
    ]
    await asyncio.sleep(30)
    return (
        replies,
        [await each.call(Account.read, **patient) for each in (a, b)],
        await cart.call(Cart.items, **patient),
    )


def assert_done_once(outcome):
    replies, (a, b), items = outcome
    assert replies == [99, None, "TEA", 97, 1, 1]
    assert (a.amount, b.amount, b.seen, items) == (94, 106, [1, 2, 3], ["jam"])


@pytest.fixture
def options(monkeypatch):
    monkeypatch.setattr(_program, "_MOST_ENTRIES", 8)  # so that renewals are among the writes
    return {"actors": shop.ACTORS, "limits": Limits(session_idle=2)}


async def test_a_transfer_is_made_once_whichever_write_the_runtime_dies_at():
    async def transfer(rt):
        reply = await rt.actor(Key("a", "account"), Account).call(Account.transfer, "b", 1, id="1")
        await asyncio.sleep(1)
        return reply, (await rt.actor(Key("b", "account"), Account).call(Account.read)).seen

    for point in crash_points():
        assert await point.run(lambda: Runtime(actors=shop.ACTORS), transfer) == (99, [1])
    assert point.write > 8


@pytest.mark.slow
async def test_the_runtime_may_die_at_any_write(options):
    for point in crash_points():
        assert_done_once(await point.run(lambda: Runtime(**options), work))
    assert point.write > 30


@pytest.mark.slow
@pytest.mark.parametrize("roles", [("account", "cart"), ("_run",), ("_state",)], ids="+".join)
async def test_any_actor_may_be_killed_at_any_write(options, roles):
    for at in itertools.count(1):
        async with storage() as stored:
            loop = asyncio.get_running_loop()
            journal = FaultyJournal(stored, at, lambda _: [loop.call_soon(kill, rt, role) for role in roles])  # noqa: B023
            async with runtime_on(journal, **options) as rt:
                assert_done_once(await work(rt))
        if not journal.struck:
            break
    assert at > 30


async def test_a_lost_lease_neither_drops_nor_repeats_a_message_without_an_id(options):
    for at in range(1, 9):
        async with storage() as stored:
            expiries = []
            journal = FaultyJournal(stored, at, lambda j: expiries.append(asyncio.create_task(j.end_leases())))  # noqa: B023
            async with runtime_on(journal, **options) as rt:
                tally = rt.actor(Key("s", "tally"), Tally)
                assert [await tally.call(Tally.bump) for _ in range(4)] == [1, 2, 3, 4]
