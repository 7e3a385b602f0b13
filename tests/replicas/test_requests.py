"""A replica that does not have a session takes every request for it."""

import asyncio

import pytest

from actors import CallTimeout
from registry import Key
from runtime import Attachment, BeamtreeError, Limits, UsageError
from runtime.sessions import _sessions
from runtime.sessions._queue import places_in
from runtime.streams import _follow
from tests.replicas.rig import name_of, owner_of, replicas_of
from tests.replicas.shop import Cart, Shop, now, start
from tests.support.agents import waiting
from tests.support.media import png
from tests.support.waiting import until

CART = Key("s", "cart")


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
async def pair(fleet, shop, monkeypatch):
    """The first has the session "s", and the second's clock is slow."""
    if not fleet.is_virtual:
        monkeypatch.setattr(_sessions, "_POLL", 600)
        monkeypatch.setattr(_follow, "_POLL", 600)
    a, b = await fleet.start(**shop.options("a")), await fleet.start(**shop.options("b"), skew=-3)
    await a.ask("clerk", "hello", session="s")
    assert await owner_of(b, "s") == name_of(a)
    return a, b


async def test_one_id_submitted_to_all_many_times_at_once_is_one_run(pair):
    runs = await asyncio.gather(*(rt.submit("once", role="clerk", id="r") for rt in pair for _ in range(3)))
    assert len({(run.session, (await run.result()).output) for run in runs}) == 1


async def test_a_turn_runs_in_the_owner_with_its_conversation_and_no_poll(pair, shop, fleet):
    _, b = pair
    began = now()
    assert await b.ask("clerk", "again", session="s") == "a: again"
    assert [each.text for each in shop.requests[-1][1].messages][-3:] == ["hello", "a: hello", "again"]
    assert not fleet.is_virtual or now() - began < 0.01


async def test_queued_turns_keep_their_order_whichever_replica_took_them(pair, shop):
    a, b = pair
    runs = [await a.submit("slow", role="clerk", session="s", on_busy="queue")]
    for n in range(6):
        runs.append(await (b, a)[n % 2].submit(f"turn {n}", role="clerk", session="s", on_busy="queue"))
    assert [(await run.report()).behind for run in runs[1:]] == [run.id for run in runs[:-1]]
    assert list(places_in(await b.tree.services.journal.values("s"))) == [run.id for run in runs[1:]]
    with pytest.raises(BeamtreeError) as refused:
        await b.submit("no", role="clerk", session="s", on_busy="reject")
    assert refused.value.kind == "session_busy"
    shop.gate.open()
    await asyncio.gather(*(run.result() for run in runs))
    turns = (await b.transcript("s")).turns
    assert [turn.run for turn in turns[1:]] == [run.id for run in runs]


async def test_a_steer_joins_and_an_interrupt_cancels_the_owners_run(pair, shop):
    a, b = pair
    first = await a.submit("slow", role="clerk", session="s", on_busy="steer")
    await shop.gate.reached()
    steer = await b.submit("and this", role="clerk", session="s", on_busy="steer")
    shop.gate.open()
    assert (await steer.result()).joined == first.id

    parked = await a.submit("refund twice", role="clerk", session="s")
    await waiting(parked)
    assert await b.ask("clerk", "stop", session="s", on_busy="interrupt") == "a: stop"
    assert (await parked.result()).status == "cancelled"


async def test_files_can_be_read_back_once_the_submit_returns(pair):
    _, b = pair
    await b.submit("slow", role="clerk", session="s", files={"a.txt": "text"})
    assert await b.files("s") == {"a.txt": "text"}


async def test_approve_deny_and_cancel(pair, shop):
    a, b = pair
    run = await b.attach((await a.submit("refund twice", role="clerk", session="s")).id)
    await waiting(run)
    with pytest.raises(UsageError, match="invalid arguments for refund"):
        await run.approve(arguments={"amount": "lots"})
    await run.approve(arguments={"amount": 7})
    await until(lambda: shop.effects)
    await waiting(run)
    await run.deny(reason="enough")
    assert (await run.result()).output == "both refunded"
    assert shop.effects == [("a", 7)]

    other = await b.submit("slow", role="clerk", session="s")
    await shop.gate.reached()
    assert (await other.cancel()).status == "cancelled"
    shop.gate.open()
    assert (await (await other.retry()).result()).output == "a: slow"


async def test_messages_arrive_in_order_and_an_id_once(pair, shop):
    a, b = pair
    run = await a.submit("5", role="collect", session="s")
    for n, rt in enumerate([b, a, b, b]):
        await rt.send(run.id, n, topic="item", id=f"m{n}")
        await b.send(run.id, n, topic="item", id=f"m{n}")
    await b.send(Key("s", "collect"), {"last": True}, topic="item")
    assert (await run.result()).output == "0,1,2,3,{'last': True}"
    with pytest.raises(UsageError) as refused:
        await b.send(run.id, 9, topic="item")
    assert refused.value.kind == "not_working"


async def test_an_attachment_crosses_with_its_bytes(pair, shop):
    _, b = pair
    run, picture = await b.submit("slow", role="clerk", session="s"), Attachment(png(), "image/png")
    await shop.gate.reached()
    await run.steer("look", attachments=[picture])
    shop.gate.open()
    await run.result()
    assert [x.data for each in shop.requests[-1][1].messages for x in each.attachments] == [picture.data]


async def test_a_full_mailbox_holds_the_sender_back_and_a_timeout_withdraws_the_message(pair, shop):
    a, b = pair
    run = await a.submit("slow", role="clerk", session="s")
    await shop.gate.reached()
    for n in range(100):
        await a.send(run.id, f"note {n}")
    with pytest.raises(BeamtreeError, match="100 unread"):
        await (await b.attach(run.id)).steer("one more")
    with pytest.raises(CallTimeout):
        await b.send(run.id, "withdrawn", timeout=0.1)
    await b.suppress("s", "extra", "behind the withdrawal")
    late = asyncio.ensure_future(b.send(run.id, "waited", timeout=None))
    await until(lambda: replicas_of(a).calls._serving)
    shop.gate.open()
    await asyncio.wait([late, asyncio.ensure_future(run.result())])
    assert "withdrawn" not in [each.text for _, request in shop.requests for each in request.messages]


async def test_suppress_and_release(pair):
    a, b = pair
    await b.suppress("s", "clerk", "an operator's pause")
    assert (await a.run("hi", role="clerk", session="s")).status == "suppressed"
    await b.release("s", "clerk")
    assert await a.ask("clerk", "hi", session="s") == "a: hi"
    with pytest.raises(UsageError):
        await b.release("s", "clerk")
    with pytest.raises(UsageError, match="wrong type"):
        await b.suppress("s", "clerk", "no fault of the versions", turns="many")


async def test_a_durable_actor_answers_from_its_owner(pair):
    a, b = pair
    await b.actor(CART, Cart).cast(Cart.add, "tea")
    await a.actor(CART, Cart).cast(Cart.add, "jam")
    assert await b.actor(CART, Cart).call(Cart.add, "bun", id="1") == ["tea", "jam", "bun"]
    assert await a.actor(CART, Cart).call(Cart.add, "bun", id="1") == ["tea", "jam", "bun"]
    assert await b.actor(CART, Cart).call(Cart.where) == "a"


async def test_a_burst_of_messages_to_an_actor_keeps_its_order_and_shares_the_look_for_the_owner(pair, monkeypatch):
    _, b = pair
    directory, looks = b.tree.sessions.directory, []
    look = directory.other_owner
    monkeypatch.setattr(directory, "other_owner", lambda session: looks.append(session) or look(session))
    items = [str(n) for n in range(50)]
    await asyncio.gather(*(b.actor(CART, Cart).cast(Cart.add, item) for item in items))
    assert looks == ["s"]
    assert await b.actor(CART, Cart).call(Cart.add, "last") == [*items, "last"]


async def test_committed_events_come_as_they_are_committed(pair, shop):
    a, b = pair
    run = await a.submit("slow", role="clerk", session="s")
    seen = []
    async for event in (await b.attach(run.id)).events(after=0):
        seen.append(event)
        if event.type == "tool_started":
            shop.gate.open()
    numbered = [(x.seq, x.type) async for x in run.events(after=0) if x.seq]
    assert [(x.seq, x.type) for x in seen if x.seq] == numbered
    assert seen[-1].type == "run_finished"


async def test_forget_erases_the_session_and_every_replica_hears_of_it(pair, shop):
    a, b = pair
    run = await a.submit("slow", role="clerk", session="s")
    await a.actor(CART, Cart).call(Cart.add, "tea")
    await shop.gate.reached()
    with b.events(session="s") as events:
        await b.forget("s")
        assert [event.type async for event in events] == ["session_forgotten"]
    assert (await run.result()).status == "cancelled"
    assert not (await a.transcript("s")).turns
    assert not await b.runs(session="s")
    assert await b.actor(CART, Cart).call(Cart.add, "jam") == ["jam"]


async def test_an_owner_that_is_full_refuses_through_the_others_too(virtual_fleet, shop):
    a, b = await start(virtual_fleet, shop, "a", "b", limits=Limits(active_runs=2))
    await a.submit("slow", role="clerk", session="s")
    await b.submit("slow", role="clerk", session="s")
    await asyncio.sleep(0.1)
    with pytest.raises(BeamtreeError, match=r"limits\.active_runs"):
        await b.submit("slow", role="clerk", session="s")
    shop.gate.open()
    await asyncio.sleep(6)
    assert await b.ask("clerk", "hi", session="s") == "a: hi"
