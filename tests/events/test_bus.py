import asyncio
import json
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime.errors import BeamtreeError, UsageError
from runtime.events import Event, EventBus


def text(n, run="r", session="s"):
    return Event("text", session=session, run=run, data={"text": n})


async def read_all(subscription):
    """Texts as themselves, a gap as minus what it lost, any other event as its type."""
    return [
        -event.data["lost"] if event.type == "gap" else event.data.get("text", event.type)
        async for event in subscription
    ]


async def is_waiting(task):
    for _ in range(5):
        await asyncio.sleep(0)
    return not task.done()


def test_an_event_survives_json():
    event = Event("tool_started", "s", "r", "s/a/0", "t", 2, {"name": "x"})
    assert Event(**json.loads(json.dumps(event.to_json()))) == event


async def test_a_subscription_gets_only_what_matches_its_filter():
    bus = EventBus()
    everything, of_session, of_run = bus.subscribe(), bus.subscribe(session="a"), bus.subscribe(run="2")
    of_both, of_type = bus.subscribe(session="b", run="2"), bus.subscribe(types="compacted")
    for event in text(1, "1", "a"), text(2, "2", "a"), text(3, "3", "b"), Event("compacted"):
        await bus.publish(event)
    bus.close()
    assert await read_all(everything) == [1, 2, 3, "compacted"]
    assert await read_all(of_session) == [1, 2]
    assert await read_all(of_run) == [2]
    assert await read_all(of_both) == []
    assert await read_all(of_type) == ["compacted"]


@pytest.mark.parametrize(("strategy", "kept"), [("drop_oldest", [-3, 4, 5]), ("drop_newest", [1, 2, -3])])
async def test_a_gap_stands_where_events_were_lost_and_the_end_of_the_run_is_never_lost(strategy, kept):
    bus = EventBus()
    subscription = bus.subscribe(run="r", max_queue=2, drop_strategy=strategy)
    for n in range(1, 6):
        await bus.publish(text(n))
    await bus.publish(Event("run_finished", run="r"))
    await bus.publish(text(6))
    assert await read_all(subscription) == [*kept, "run_finished"]


@given(st.sampled_from(["drop_oldest", "drop_newest"]), st.integers(1, 4), st.lists(st.booleans(), max_size=60))
def test_events_and_gaps_account_for_every_event_in_order(strategy, max_queue, publishes):
    async def scenario():
        bus, published, seen = EventBus(), 0, 0
        subscription = bus.subscribe(max_queue=max_queue, drop_strategy=strategy)

        def after(event):
            assert event.type == "gap" or event.data["text"] == seen
            return seen + event.data.get("lost", 1)

        for publish in publishes:
            if publish:
                bus.publish_nowait(text(published))
                published += 1
            elif seen < published:
                seen = after(await anext(subscription))
        bus.close()
        held = 0
        async for event in subscription:
            seen, held = after(event), held + (event.type != "gap")
        assert seen == published
        assert held <= max_queue

    asyncio.run(scenario())


async def test_a_relayed_gap_that_is_dropped_counts_in_full():
    bus = EventBus()
    subscription = bus.subscribe(types=["text"], max_queue=1)
    bus.publish_nowait(Event("gap", data={"lost": 7}))
    bus.publish_nowait(text(1))
    bus.close()
    assert await read_all(subscription) == [-7, 1]


async def test_a_run_subscription_ends_with_its_run_whatever_types_it_takes():
    bus = EventBus()
    reader = asyncio.create_task(read_all(bus.subscribe(run="r", types=["text"])))
    await bus.publish(text(1))
    await bus.publish(Event("run_finished", run="other"))
    assert await is_waiting(reader)
    await bus.publish(Event("run_finished", run="r"))
    assert await reader == [1]


async def test_the_error_strategy_raises_after_what_fitted_and_spares_the_publisher():
    bus = EventBus()
    subscription = bus.subscribe(max_queue=1, drop_strategy="error")
    for n in range(3):
        await bus.publish(text(n))
    assert (await anext(subscription)).data == {"text": 0}
    with pytest.raises(BeamtreeError, match="more than 1 events behind"):
        await anext(subscription)
    assert not bus.wants("text", "s", "r")


async def test_block_holds_publishers_in_order_without_holding_up_other_subscribers():
    bus = EventBus()
    slow, other = bus.subscribe(max_queue=1, drop_strategy="block"), bus.subscribe()
    first, second, third = (asyncio.create_task(bus.publish(text(n))) for n in (1, 2, 3))
    assert [await is_waiting(each) for each in (first, second, third)] == [False, True, True]
    assert [(await anext(other)).data["text"] for _ in range(3)] == [1, 2, 3]
    await anext(slow)
    assert [await is_waiting(each) for each in (second, third)] == [False, True]
    third.cancel()
    bus.close()
    assert await read_all(slow) == [2, 3]


async def test_leaving_a_blocking_subscription_frees_its_publishers():
    bus = EventBus()
    async with bus.subscribe(max_queue=1, drop_strategy="block") as subscription:
        await bus.publish(text(1))
        publisher = asyncio.create_task(bus.publish(text(2)))
        assert await is_waiting(publisher)
    await publisher
    assert await read_all(subscription) == []


async def test_block_is_bounded_even_for_publishers_that_cannot_wait():
    bus = EventBus()
    subscription = bus.subscribe(max_queue=1, drop_strategy="block")
    for n in range(1500):
        bus.publish_nowait(text(n))
    bus.close()
    assert await read_all(subscription) == [*range(1001), -499]


async def test_a_cancelled_read_loses_nothing():
    bus = EventBus()
    subscription = bus.subscribe()
    reader = asyncio.ensure_future(anext(subscription))
    assert await is_waiting(reader)
    bus.publish_nowait(text(1))
    reader.cancel()
    bus.close()
    assert await read_all(subscription) == [1]


def test_text_is_wanted_only_while_somebody_would_get_it():
    bus = EventBus()
    bus.subscribe(types=["compacted"])
    with bus.subscribe(run="r"):
        assert bus.wants("text", "s", "r")
        assert not bus.wants("text", "s", "other")
    assert not bus.wants("text", "s", "r")
    remove = bus.listen(print, ["text"])
    assert bus.wants("text", "s", "r")
    remove()
    assert not bus.wants("text", "s", "r")


def test_a_failing_listener_harms_neither_the_publisher_nor_the_next_listener():
    bus, heard = EventBus(), []
    bus.listen(lambda event: 1 / 0)
    bus.listen(heard.append, ["compacted"])
    bus.publish_nowait(text(1))
    bus.publish_nowait(event := Event("compacted"))
    assert heard == [event]


def test_recent_events_are_bounded_leave_out_text_and_can_be_read_from_another_thread():
    bus, done = EventBus(), threading.Event()

    def publish():
        for n in range(20_000):
            bus.publish_nowait(Event("compacted", key=f"s/a/{n % 2}", depth=n))
            bus.publish_nowait(text(n))
        done.set()

    threading.Thread(target=publish).start()
    while not done.is_set():
        assert len(bus.recent()) <= 1000
    assert [event.depth for event in bus.recent("s/a/1")] == list(range(19_001, 20_000, 2))


async def test_subscribing_to_a_closed_bus_ends_at_once():
    bus = EventBus()
    bus.close()
    assert await read_all(bus.subscribe()) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"types": ["tool_startd"]}, "did you mean 'tool_started'"),
        ({"max_queue": 0}, "1 or more"),
        ({"drop_strategy": "oldest"}, "did you mean 'drop_oldest'"),
    ],
)
def test_a_bad_subscription_is_refused_with_the_remedy(options, message):
    with pytest.raises(UsageError, match=message):
        EventBus().subscribe(**options)
