"""Long turns, casts in a cycle, and work that callers share."""

import asyncio
import itertools
import time
from types import SimpleNamespace

import pytest

from actors import Actor, ActorDied, CallTimeout, Deadlock, Overloaded
from actors.lowlevel import process_of
from supervisors import ChildSpec, DynamicSupervisor, start_child, supervise
from tests.kernel.cast import Puppet, forever, key, settle, spawn


@pytest.mark.parametrize("shape", ["one backlog", "many actors", "calls in a row"])
async def test_slow_messages_leave_the_loop_a_turn(shape, monkeypatch):
    spent, seen = [], []

    def clock():  # Each message takes 10 ms by the kernel's clock, and no time to run.
        return began + 0.01 * len(spent)

    def watch():
        seen.append(len(spent))
        if len(spent) < 200:
            asyncio.get_running_loop().call_soon(watch)

    async with supervise(DynamicSupervisor.spec()) as root:
        refs = [await start_child(root, ChildSpec(Puppet)) for _ in range(200 if shape == "many actors" else 1)]
        began = time.monotonic()
        monkeypatch.setattr("actors._process.monotonic", clock)
        monkeypatch.setattr("actors._node.time", SimpleNamespace(monotonic=clock, time=time.time))
        await asyncio.sleep(0)
        watch()
        for ref in itertools.islice(itertools.cycle(refs), 200):
            await (ref.call if shape == "calls in a row" else ref.cast)(Puppet.do, spent.append)
        while seen[-1] < 200:
            await asyncio.sleep(0)
    assert max(after - before for before, after in itertools.pairwise(seen)) <= 2


class Echo(Actor):
    handled = peak = 0

    async def item(self, other, copies):
        self.handled += 1
        self.peak = max(self.peak, len(process_of(self.ref).queue or ()))
        await asyncio.sleep(0)
        for _ in range(copies):
            await other.cast(Echo.item, self.ref, 0, timeout=None)

    async def item_from_a_task(self, other, copies):
        self.start_task(self.item(other, copies))

    async def figures(self):
        return self.handled, self.peak


@pytest.mark.virtual_time
class TestCastsInACycle:
    @pytest.mark.parametrize("copies", [1, 3])
    @pytest.mark.parametrize("actors", [1, 2])
    async def test_overload_slows_the_producer_and_loses_nothing(self, root, actors, copies):
        refs = [await start_child(root, ChildSpec(Echo, capacity=10, restart="temporary")) for _ in range(actors)]

        async def produce(ref, other):
            for _ in range(300):
                await ref.cast(Echo.item, other, copies)

        await asyncio.gather(*map(produce, refs, reversed(refs)))
        await settle()
        for ref in refs:
            handled, peak = await ref.call(Echo.figures)
            assert handled == 300 * (1 + copies)
            assert peak <= 10 * (1 + copies) * actors

    async def test_a_snapshot_counts_the_messages_in_the_reserve(self, root, registry):
        async def flood(me):
            me.send_after(0, Puppet.note, "a signal takes no slot")
            for _ in range(50):
                await me.ref.cast(Puppet.note, "more")
            await forever()

        await (await spawn(root, capacity=10)).cast(Puppet.do, flood)
        await settle()
        assert (registry.snapshot(key("a")).mailbox, registry.snapshot(key("a")).capacity) == (50, 10)

    async def test_an_endless_flood_is_refused_with_a_remedy_that_works(self, root):
        flooder, patient = [await start_child(root, ChildSpec(Echo, capacity=5, restart="temporary")) for _ in "ab"]
        with pytest.raises(ActorDied, match=r"Deadlock: .* send from self.start_task") as died:
            await flooder.call(Echo.item, flooder, 2000)
        assert isinstance(died.value.reason.exception, Deadlock)
        await patient.call(Echo.item_from_a_task, patient, 2000)
        await settle()
        assert await patient.call(Echo.figures) == (2001, 5)


@pytest.mark.virtual_time
class TestSharedWork:
    @pytest.mark.parametrize("start", [lambda me: me.start_task, lambda _: asyncio.ensure_future])
    async def test_one_caller_giving_up_spares_the_others(self, root, start):
        ref = await spawn(root)
        work = await ref.call(Puppet.do, lambda me: start(me)(asyncio.sleep(1, "value")))
        calls = [ref.call(Puppet.later, lambda: work, timeout=seconds) for seconds in (0.1, 5, 0.2)]
        first, second, third = await asyncio.gather(*calls, return_exceptions=True)
        assert (type(first), second, type(third)) == (CallTimeout, "value", CallTimeout)
        assert "waiting for deferred work" in str(first)

    async def test_a_task_of_the_actor_outlasts_all_its_callers(self, root):
        ref = await spawn(root)
        work = await ref.call(Puppet.do, lambda me: me.start_task(asyncio.sleep(1, "value")))
        with pytest.raises(CallTimeout):
            await ref.call(Puppet.later, lambda: work, timeout=0.1)
        assert await ref.call(Puppet.later, lambda: work) == "value"

    @pytest.mark.parametrize("timeouts", [[1], [1, 1], [1, 2]])
    async def test_other_work_is_cancelled_with_its_last_caller(self, root, timeouts):
        ref, work = await spawn(root), asyncio.create_task(forever())
        await asyncio.gather(
            *(ref.call(Puppet.later, lambda: work, timeout=t) for t in timeouts), return_exceptions=True
        )
        await settle()
        assert (work.cancelled(), ref.alive) == (True, True)

    async def test_a_caller_over_the_cap_spares_it_too(self, root):
        ref = await spawn(root, init=lambda me: setattr(me, "max_deferred", 1))
        work = asyncio.create_task(asyncio.sleep(1, "value"))
        calls = [ref.call(Puppet.later, lambda: work) for _ in range(2)]
        first, second = await asyncio.gather(*calls, return_exceptions=True)
        assert (first, type(second)) == ("value", Overloaded)
