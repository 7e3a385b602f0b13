"""What the runtime's durable actors stand on."""

import asyncio
import itertools
from functools import partial

import pytest

from actors import SHUTDOWN, Actor, ActorDied, CallTimeout, Deadlock, MailboxFull, Reason
from actors.lowlevel import Alarm, Node, process_of
from registry.lowlevel import table_of
from supervisors import ChildSpec, count_children, start_child
from supervisors.lowlevel import ChildHandle
from tests.kernel.cast import Puppet, Trapper, key, settle, spawn, spec

pytestmark = pytest.mark.virtual_time


class Keeper(Actor):
    """Keeps each message, and its slot, until it is read."""

    async def init(self):
        self.unread = []

    async def keep(self, what):
        self.unread.append(what)
        process_of(self.ref).hold(len(self.unread))

    async def read(self):
        self.unread.pop(0)
        process_of(self.ref).hold(len(self.unread))

    async def keep_from_itself(self):
        await self.ref.cast(Keeper.keep, "mine")


async def full_keeper(root):
    ref = await start_child(root, ChildSpec(Keeper, key("keeper"), capacity=2, restart="temporary"))
    for n in range(2):
        await ref.call(Keeper.keep, n)
    return ref, process_of(ref)


async def test_held_slots_count_and_each_read_admits_one_sender(root, registry):
    ref, process = await full_keeper(root)
    with pytest.raises(MailboxFull):
        ref.cast_nowait(Keeper.keep, "no")
    sends = [asyncio.create_task(ref.cast(Keeper.keep, n)) for n in (2, 3)]
    await settle()
    assert (registry.snapshot(key("keeper")).mailbox, [each.done() for each in sends]) == (2, [False, False])
    process.post(Keeper.read)
    await settle()
    assert (process.actor.unread, [each.done() for each in sends]) == ([1, 2], [True, False])
    with pytest.raises(CallTimeout):
        await sends[1]


async def test_a_held_mailbox_has_no_reserve_for_a_cycle(root):
    ref, process = await full_keeper(root)
    process.post(Keeper.keep_from_itself)
    assert isinstance((await ref.wait()).exception, Deadlock)


@pytest.mark.parametrize("send", ["call", "cast"])
async def test_a_full_holder_that_awaits_the_sender_s_end_refuses_it(root, registry, send):
    ref, process = await full_keeper(root)
    middle, sender = await spawn(root, "middle"), await spawn(root, "sender")
    process.ensure_owned().awaited[lambda: [process_of(middle)]] = None
    process_of(middle).ensure_owned().awaited[lambda: [process_of(sender)]] = None
    assert registry.snapshot(key("keeper")).waits_for == key("middle")
    with pytest.raises(ActorDied, match=r"s/sender/0 -> s/keeper/0 -> s/middle/0 -> s/sender/0; .* raise its capacity"):
        await sender.call(Puppet.do, lambda _: getattr(ref, send)(Keeper.keep, 3))


async def test_a_via_wakes_an_actor_that_has_left_memory_within_its_timeout(root, registry):
    async def wake(woken):
        await asyncio.sleep(1)
        await spawn(root, woken.role)

    table_of(registry).wakers[Puppet] = wake
    with pytest.raises(CallTimeout, match="to be woken"):
        await registry.via(key("a"), Puppet).call(Puppet.note, 1, timeout=0.5)
    assert await registry.via(key("a"), Puppet).call(Puppet.note, 1) == 1


@pytest.mark.parametrize("reason", [SHUTDOWN, Reason("shutdown", "idle")])
async def test_a_handle_retries_a_failed_start_and_stops_its_child_with_a_reason(root, registry, reason):
    handle, exits, log, divisors = ChildHandle(), [], [], [1, 0]

    def on_exit(supervisor, why, restarting):
        exits.append((why.kind, restarting))
        if not restarting:
            handle.exited(supervisor)

    handle.start(root, spec("a", log, cls=Trapper, init=lambda _: 1 / divisors.pop(), on_exit=partial(on_exit, root)))
    await settle()
    assert (handle.supervised, registry.snapshot(key("a")).restarts) == (True, 1)
    handle.stop(reason)
    await settle()
    assert (exits, log) == ([("error", True), ("shutdown", False)], [f"terminate {reason}"])
    assert (handle.supervised, (await count_children(root)).specs) == (False, 0)


@pytest.mark.parametrize("delays", [*itertools.permutations([1, 2, 3]), (1, 2, 2), (2, 2, 1)])
async def test_alarms_go_off_on_time_in_whatever_order_they_were_set(delays):
    node, fired = Node(), []
    node.attach()
    began = node.loop.time()
    for number, delay in enumerate(delays):
        Alarm(node, delay, lambda number=number: fired.append((round(node.loop.time() - began), number)))
    await asyncio.sleep(4)
    assert fired == sorted((delay, number) for number, delay in enumerate(delays))
