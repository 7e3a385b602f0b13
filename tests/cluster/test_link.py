"""Both real ends of a link, joined in memory. None of this needs Ray."""

import asyncio

import pytest

from runtime.cluster import _link
from runtime.cluster._link import Link, LinkClosed
from runtime.cluster._reporter import Reporter
from runtime.errors import BeamtreeError, UsageError
from runtime.events import Event, EventBus
from tests.cluster.rig import joined

pytestmark = pytest.mark.looptime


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


async def test_a_thousand_calls_cross_in_one_batch_each_way():
    near = Link(None)
    async with joined(near, Link(Far())) as batches:
        assert await asyncio.gather(*(near.call(Far.double, n) for n in range(1000))) == list(range(0, 2000, 2))
    assert len(batches) == 2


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


async def reported(link):
    head = Far()
    Link(head).deliver(await link.take())
    return [(type, run, data) for type, _, run, _, _, _, data, _ in head.heard]


async def test_only_text_that_somebody_reads_crosses():
    link, bus = Link(None), EventBus()
    reporter = Reporter(link, bus)
    assert not bus.wants("text")
    reporter.watch((None, "read"), True)
    for run in ("read", "unread"):
        bus.publish_nowait(Event("text", "s", run))
    reporter.watch((None, "read"), False)
    bus.publish_nowait(Event("run_finished", "s", "unread"))
    assert await reported(link) == [("text", "read", {}), ("run_finished", "unread", {})]
    assert not bus.wants("text")


async def test_text_for_a_head_that_is_behind_becomes_a_gap_and_the_ending_is_kept(monkeypatch):
    monkeypatch.setattr(_link, "_CROWDED", 2)
    link, bus = Link(None), EventBus()
    Reporter(link, bus).watch((None, None), True)
    for type in ["text"] * 5 + ["run_finished"]:
        bus.publish_nowait(Event(type, "s", "r"))
    assert await reported(link) == [*[("text", "r", {})] * 2, ("gap", "r", {"lost": 3}), ("run_finished", "r", {})]
