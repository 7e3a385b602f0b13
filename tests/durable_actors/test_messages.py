"""Calls, casts, ids, timers, and messages between actors."""

import asyncio
from datetime import date

import pytest

from actors import CallTimeout
from registry import Key
from runtime import BeamtreeError, DurableActor, Limits, UsageError
from runtime.control.operations import DeadLetters, Dump
from runtime.durable_actors import _outbox, _process
from tests.durable_actors.shop import Account, Cart, Count, Item, SoldOut, Tally

pytestmark = pytest.mark.virtual_time

ALICE, BOB, SHOP = (Key(name, "cart") for name in ("alice", "bob", "shop"))


async def test_each_key_has_its_own_state_which_outlives_the_runtime(start):
    async with start() as rt:
        assert [await rt.actor(ALICE, Cart).call(Cart.add, each) for each in ("tea", "jam")] == [1, 2]
        assert await rt.actor(Key("alice", "cart", 7), Cart).call(Cart.add, "ham") == 1
    async with start() as rt:
        assert await rt.actor(ALICE, Cart).call(Cart.items) == ["tea", "jam"]
        assert await rt.actor(Key("alice", "cart", 7), Cart).call(Cart.items) == ["ham"]


async def test_arguments_and_replies_have_their_annotated_types(start):
    async with start() as rt:
        later = await rt.actor(ALICE, Cart).call(Cart.postpone, Item(name="tea", by=date(2027, 1, 1)), 1, 2)
    assert later == Item(name="tea", by=date(2027, 1, 4))


async def test_messages_are_handled_in_the_order_of_their_sending(start):
    async with start() as rt:
        cart, items = rt.actor(ALICE, Cart), [str(n) for n in range(40)]
        await asyncio.gather(*(cart.cast(Cart.add, each, id=each) for each in items))
        assert await cart.call(Cart.items) == items


async def test_a_repeated_id_takes_effect_once_and_gets_the_first_reply(start):
    async with start() as rt:
        cart = rt.actor(ALICE, Cart)
        assert await asyncio.gather(*(cart.call(Cart.add, "tea", id="a") for _ in range(3))) == [1, 1, 1]
        await cart.cast(Cart.add, "jam", id="b")
    async with start() as rt:
        cart = rt.actor(ALICE, Cart)
        assert [await cart.call(Cart.add, "ham", id=id) for id in "abc"] == [1, 2, 3]
        with pytest.raises(UsageError, match="used for a message to add"):
            await cart.call(Cart.items, id="a")
        assert await rt.actor(BOB, Cart).call(Cart.add, "tea", id="b") == 1


async def test_a_refusal_is_a_reply_and_that_of_a_cast_is_a_dead_letter(start):
    async with start() as rt:
        cart = rt.actor(ALICE, Cart)
        for _ in range(2):
            with pytest.raises(SoldOut, match="no tea") as refused:
                await cart.call(Cart.refuse, "tea", id="a")
            assert refused.value.item == "tea"
        await cart.cast(Cart.refuse, "jam")
        assert await cart.call(Cart.items) == ["wished for tea", "wished for jam"]
        letters = (await rt.tree.operations.perform(DeadLetters()))["dead_letters"]
        assert [each["reason"] for each in letters] == ["refused (SoldOut: no jam)"]


async def test_a_full_mailbox_holds_senders_back_and_one_that_gives_up_has_sent_nothing(start):
    async with start() as rt:
        cart = rt.actor(ALICE, Cart)
        await cart.cast(Cart.nap, 100)
        for n in range(4):
            await cart.cast(Cart.add, str(n))
        with pytest.raises(CallTimeout, match="alice/cart/0 did not answer in 5 s"):
            await cart.cast(Cart.add, "too late", timeout=5)
        await cart.cast(Cart.add, "patient", timeout=None)
        assert await cart.call(Cart.items) == ["nap", "0", "1", "2", "3", "patient"]


async def test_timers_fire_in_order_across_a_restart_unless_cancelled_or_replaced(start):
    async with start() as rt:
        cart = rt.actor(ALICE, Cart)
        await cart.call(Cart.add_later, "20m", "second")
        await cart.call(Cart.add_later, 600, "first")
        await cart.call(Cart.never_mind, await cart.call(Cart.add_later, 700, "cancelled"))
        await cart.call(Cart.add_later, 800, "replaced", "name")
        await cart.call(Cart.add_later, 1300, "third", "name")
    async with start() as rt:
        await asyncio.sleep(590)
        assert await rt.actor(ALICE, Cart).call(Cart.items) == []
        await asyncio.sleep(800)
    async with start() as rt:
        notes = (await (await rt.attach(f"_actor:{ALICE}")).report()).notes
        assert '["first","second","third"]' in notes["state"]["data"]  # with no call to wake it


async def test_a_cancelled_timer_is_not_handled_even_from_the_mailbox(start):
    async with start() as rt:
        cart = rt.actor(ALICE, Cart)
        await cart.call(Cart.add_later, 1, "late", "name")
        await cart.cast(Cart.nap, 2)
        await cart.cast(Cart.never_mind, "name")
        await asyncio.sleep(5)
        assert await cart.call(Cart.items) == ["nap"]


async def test_a_handlers_messages_arrive_in_order_however_long_the_receiver_is_full(start, monkeypatch):
    monkeypatch.setattr(_process, "_HEADROOM", 10)
    async with start() as rt:
        items = [str(n) for n in range(150)]
        await rt.actor(BOB, Cart).cast(Cart.nap, 100)
        await rt.actor(ALICE, Cart).call(Cart.forward, "bob", items)
        await rt.actor(ALICE, Cart).call(Cart.forward, "alice", ["to itself"])
        assert await rt.actor(ALICE, Cart).call(Cart.items) == ["to itself"]
        await asyncio.sleep(50)
        [row] = (await rt.tree.operations.perform(Dump(stuck=True, role="cart", session="alice")))["actors"]
        assert (row["waiting_on"], row["outbox"]) == ("room at bob/cart/0", 50)
        await asyncio.sleep(200)
        assert await rt.actor(BOB, Cart).call(Cart.items) == ["nap", *items]


async def test_actors_with_full_mailboxes_that_send_to_each_other_do_not_deadlock(start):
    async with start() as rt:
        a, b = (rt.actor(Key(name, "account"), Account) for name in "ab")
        await asyncio.gather(*(x.call(Account.transfer, to, n) for n in range(40) for x, to in ((a, "b"), (b, "a"))))
        await asyncio.sleep(1)
        for account in (a, b):
            balance = await account.call(Account.read)
            assert (balance.amount, balance.seen) == (100, list(range(40)))


class Ring(DurableActor[Count]):
    """Each message goes round the sessions "0" to `size` - 1, and the first counts it."""

    mailbox = 1

    async def begin(self, messages: int, size: int) -> None:
        for _ in range(messages):
            self.cast(Key("1", "ring"), Ring.pass_on, size)

    async def pass_on(self, size: int) -> None:
        if place := int(self.key.session):
            self.cast(Key(str((place + 1) % size), "ring"), Ring.pass_on, size)
        else:
            self.state.value += 1

    async def count(self) -> int:
        return self.state.value


@pytest.mark.parametrize("size", [2, 3])
async def test_actors_whose_full_outboxes_wait_for_each_other_do_not_deadlock(start, monkeypatch, size):
    monkeypatch.setattr(_process, "_HEADROOM", 1)
    monkeypatch.setattr(_process, "_FULL_OUTBOX", 2)
    monkeypatch.setattr(_outbox, "_BATCH", 1)
    async with start(actors={"ring": Ring}) as rt:
        await rt.actor(Key("0", "ring"), Ring).call(Ring.begin, 20, size)
        await asyncio.sleep(60)
        assert await rt.actor(Key("0", "ring"), Ring).call(Ring.count) == 20


async def test_each_message_may_ask_agents_on_a_budget_of_its_own(start):
    async with start(limits=Limits(steps_per_run=2, agents_per_run=1, time_per_run=1)) as rt:
        for task in ("tea", "jam", "ham"):
            assert await rt.actor(ALICE, Cart).call(Cart.consult, task) == f"about {task}"
            await asyncio.sleep(2)


async def test_a_handler_may_call_another_actor_only_in_a_step(start):
    async with start() as rt:
        with pytest.raises(BeamtreeError, match=r"put that in a function, for ctx\.step"):
            await rt.actor(ALICE, Cart).call(Cart.call_directly)
        assert await rt.actor(ALICE, Cart).call(Cart.call_in_a_step) == "[1]"


async def test_timers_and_actors_are_bounded(start):
    async with start(limits=Limits(waiting_runs=1)) as rt:
        with pytest.raises(BeamtreeError, match="at most 1,000 timers"):
            await rt.actor(ALICE, Cart).call(Cart.hoard, 1001)
        await asyncio.sleep(1)
        with pytest.raises(BeamtreeError, match=r"raise limits\.waiting_runs"):
            await rt.actor(BOB, Cart).call(Cart.items)


async def test_a_handler_may_ask_a_person(start):
    async with start() as rt:
        call = asyncio.create_task(rt.actor(ALICE, Cart).call(Cart.confirm, timeout=None))
        await asyncio.sleep(100)
        assert [each.prompt for each in (await rt.tree.sessions.result(f"_actor:{ALICE}")).waiting_for] == ["Really?"]
        await rt.send(ALICE, "yes", topic="owner")
        assert await call == "yes"
        with pytest.raises(UsageError) as refused:
            await rt.send(ALICE, "no handler could read this", topic="owner")
        assert refused.value.kind == "not_working"


async def test_an_actor_that_ends_itself_starts_afresh_and_still_knows_its_ids(start):
    async with start() as rt:
        cart = rt.actor(ALICE, Cart)
        await cart.call(Cart.add, "tea", id="a")
        await cart.call(Cart.add_later, 10, "never")
        assert await cart.call(Cart.close) == 1
        await asyncio.sleep(20)
        assert await rt.runs(unfinished=True) == []
        assert await cart.call(Cart.add, "tea", id="a") == 1
        assert await cart.call(Cart.items) == []
        replies = await asyncio.gather(cart.call(Cart.add, "x"), cart.call(Cart.close), cart.call(Cart.add, "y"))
        assert replies == [1, 1, 1]


async def test_a_drain_finishes_the_step_and_leaves_the_rest_to_the_next_start(start):
    async with start() as rt:
        cart = rt.actor(ALICE, Cart)
        await cart.cast(Cart.buy, "tea")
        waiting = asyncio.create_task(cart.call(Cart.buy, "jam", id="a", timeout=None))
        await asyncio.sleep(0.05)
        assert await rt.drain()
        with pytest.raises(BeamtreeError, match="nothing was sent"):
            await cart.cast(Cart.add, "ham")
    with pytest.raises(BeamtreeError, match="the runtime stopped before alice/cart/0 answered"):
        await waiting
    async with start() as rt:
        assert await rt.actor(ALICE, Cart).call(Cart.buy, "jam", id="a") == 1
        await asyncio.sleep(1)
        assert await rt.actor(SHOP, Cart).call(Cart.items) == ["sold tea", "sold jam"]


@pytest.mark.parametrize(
    ("send", "said"),
    [
        (lambda rt: rt.actor(Key("s", "crat"), Cart), "no durable actor 'crat'.*'cart'"),
        (lambda rt: rt.actor("s/cart/0", Cart), "address is a Key"),
        (lambda rt: rt.actor(Key("_s", "cart"), Cart), "the runtime's own"),
        (lambda rt: rt.actor(ALICE, Tally), "is a Cart, not a Tally"),
        (lambda rt: rt.actor(ALICE, Cart).call(Tally.bump), "Tally.bump is no handler of Cart"),
        (lambda rt: rt.actor(ALICE, Cart).call(Cart.add), "missing a required argument: 'item'"),
        (lambda rt: rt.actor(ALICE, Cart).call(Cart.add, 7), "argument 1 of Cart.add cannot be stored"),
        (lambda rt: rt.actor(ALICE, Cart).call(Cart.add, "\ud800"), "argument 1 of Cart.add cannot be stored"),
        (lambda rt: rt.actor(ALICE, Cart).call(Cart.add, "x" * 1_000_001), "raise limits.task_chars"),
        (lambda rt: rt.actor(ALICE, Cart).call(Cart.add, "x", id=7), "an id is text"),
        (lambda rt: rt.submit("task", id=f"_actor:{ALICE}"), "reserved"),
    ],
)
async def test_a_mistake_is_refused_before_anything_is_stored(start, send, said):
    async with start() as rt:
        with pytest.raises(UsageError, match=said):
            await send(rt)
        assert await rt.runs() == []
