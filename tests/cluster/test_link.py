"""Both real ends of a link, joined in memory. None of this needs Ray."""

import asyncio
import random
from functools import partial

import pytest

from runtime.cluster import _link
from runtime.cluster._exchange import WorkerEndpoint, exchange_batches
from runtime.cluster._link import Link, LinkClosed
from runtime.cluster._reporter import Reporter
from runtime.errors import BeamtreeError, UsageError
from runtime.events import Event, EventBus
from runtime.journal import relayed_journal
from tests.cluster.rig import joined

pytestmark = pytest.mark.virtual_time


class Far:
    def __init__(self):
        self.heard = []

    def note(self, what):
        self.heard.append(what)

    publish = note

    async def double(self, n):
        return 2 * n

    async def fail(self, error):
        raise error

    async def hang(self):
        try:
            await asyncio.Event().wait()
        finally:
            self.heard.append("ended")


async def test_a_thousand_calls_cross_in_one_batch():
    near = Link(None)
    async with joined(near, Link(Far())) as calls:
        assert await asyncio.gather(*(near.call(Far.double, n) for n in range(1000))) == list(range(0, 2000, 2))
    assert len(list(filter(None, calls))) == 1


async def test_a_workers_question_its_answer_and_the_news_before_it_cost_one_call():
    worker, head = Link(None), Far()
    async with joined(Link(head), worker) as calls:
        for n in range(100):
            worker.cast(Far.note, n)
            await asyncio.sleep(0.01)
            assert await worker.call(Far.double, n) == 2 * n
    assert (len(calls), head.heard) == (1 + 100, list(range(100)))


async def test_a_call_that_takes_long_holds_up_neither_the_answers_beside_it_nor_the_heads_own_calls():
    head, worker = Link(Far()), Link(Far())
    async with joined(head, worker), asyncio.timeout(0.1):
        hanging = asyncio.create_task(worker.call(Far.hang))
        assert (await worker.call(Far.double, 1), await head.call(Far.double, 2)) == (2, 4)
        hanging.cancel()
        head.close()


async def test_commits_made_at_slightly_different_times_share_a_call():
    class Head:
        async def run_batch(self, batch):
            return [None] * len(batch.operations)

    async def run(turns):
        for _ in range(20):
            for _ in range(turns):
                await asyncio.sleep(0)
            await journal.commit(None)

    worker = Link(None)
    relay = relayed_journal(partial(worker.call, Head.run_batch), worker.wait_until_due)
    async with joined(Link(Head()), worker) as calls, relay as journal:
        await asyncio.gather(*map(run, (0, 5, 10)))
    assert len(calls) == 1 + 20


async def test_a_call_that_overtakes_the_one_before_it_is_delivered_after_it():
    head, far = Link(None), Far()
    endpoint, batches = WorkerEndpoint(worker := Link(far)), []
    for n in range(2):
        head.cast(Far.note, n)
        batches.append(head.take())
    held = asyncio.create_task(endpoint.exchange(1, batches[1]))
    await asyncio.sleep(1)
    assert (await endpoint.exchange(0, batches[0]), far.heard, held.done()) == (b"", [0, 1], False)
    worker.cast(Far.note, "back")
    Link(far).deliver(await held)
    assert far.heard == [0, 1, "back"]


@pytest.mark.parametrize("seed", range(5))
async def test_order_is_kept_both_ways_however_the_calls_are_delayed(seed):
    chance, ends = random.Random(seed), (Far(), Far())
    head, worker = map(Link, ends)
    endpoint = WorkerEndpoint(worker)

    async def exchange(number, batch):
        await asyncio.sleep(chance.choice((0, 0.001, 0.1)))
        reply = await endpoint.exchange(number, batch)
        await asyncio.sleep(chance.choice((0, 0.001, 0.1)))
        return reply

    async def talk(link):
        for n in range(100):
            link.cast(Far.note, n)
            await asyncio.sleep(chance.random() / 20)
        await link.call(Far.double, 1)

    carrier = asyncio.create_task(exchange_batches(head, exchange))
    await asyncio.gather(talk(head), talk(worker))
    carrier.cancel()
    await asyncio.wait([carrier])
    assert [end.heard for end in ends] == [list(range(100))] * 2


@pytest.mark.parametrize(("runs", "seconds"), [(4, 0.002), (400, 0.025)])
async def test_a_full_batch_holds_up_the_next_only_if_there_are_many_runs_to_fill_it(runs, seconds):
    link, loop = Link(None), asyncio.get_running_loop()
    link.runs = runs
    for n in range(20):
        link.cast(Far.note, n)
    link.take()
    began = loop.time()
    await link.wait_until_due()
    assert loop.time() - began == pytest.approx(seconds)


async def test_a_steady_trickle_of_casts_keeps_its_order_and_is_batched():
    near, far = Link(None), Far()
    async with joined(near, Link(far)) as batches:
        for n in range(1000):
            near.cast(Far.note, n)
            await asyncio.sleep(0.001)
        await asyncio.sleep(1)
    assert far.heard == list(range(1000))
    assert len(batches) <= 50


@pytest.mark.parametrize(
    ("raised", "kind", "cls"),
    [
        (UsageError("mine", "."), "mine", UsageError),
        (BeamtreeError("busy", "."), "busy", BeamtreeError),
        (KeyError("bug"), "internal", BeamtreeError),
        (asyncio.CancelledError(), "stopped", BeamtreeError),
    ],
)
async def test_a_failure_reaches_its_caller_alone(raised, kind, cls):
    near = Link(None)
    async with joined(near, Link(Far())):
        error, beside = await asyncio.gather(
            near.call(Far.fail, raised), near.call(Far.double, 1), return_exceptions=True
        )
    assert (error.kind, type(error), beside) == (kind, cls, 2)


async def test_a_caller_that_gives_up_cancels_the_handler():
    near, far = Link(None), Far()
    async with joined(near, Link(far)):
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(1):
                await near.call(Far.hang)
        await asyncio.sleep(1)
        assert far.heard == ["ended"]


async def test_closing_answers_those_who_wait_and_ends_what_was_being_served():
    served = Far()
    near, far = Link(served), Link(Far())
    async with joined(near, far):
        ours, theirs = asyncio.create_task(near.call(Far.hang)), asyncio.create_task(far.call(Far.hang))
        await asyncio.sleep(1)
        near.close()
        far.cast(Far.note, "too late")
        for call in (ours, near.call(Far.double, 1)):
            with pytest.raises(LinkClosed):
                await call
        await asyncio.sleep(1)
        assert served.heard == ["ended"]
        theirs.cancel()
        far.close()


def reported(link):
    head = Far()
    Link(head).deliver(link.take())
    return [(type, run, data) for type, _, run, _, _, _, data, _ in head.heard]


async def test_only_text_that_somebody_reads_crosses():
    link, bus = Link(None), EventBus()
    reporter = Reporter(link, bus, ())
    assert not bus.wants("text")
    reporter.watch((None, "read"), True)
    for run in ("read", "unread"):
        bus.publish_nowait(Event("text", "s", run))
    reporter.watch((None, "read"), False)
    bus.publish_nowait(Event("run_finished", "s", "unread"))
    assert reported(link) == [("text", "read", {}), ("run_finished", "unread", {})]
    assert not bus.wants("text")


async def test_text_for_a_head_that_is_behind_becomes_a_gap_and_the_ending_is_kept(monkeypatch):
    monkeypatch.setattr(_link, "_BACKLOGGED", 2)
    link, bus = Link(None), EventBus()
    Reporter(link, bus, ()).watch((None, None), True)
    for type in ["text"] * 5 + ["run_finished"]:
        bus.publish_nowait(Event(type, "s", "r"))
    assert reported(link) == [*[("text", "r", {})] * 2, ("gap", "r", {"lost": 3}), ("run_finished", "r", {})]
