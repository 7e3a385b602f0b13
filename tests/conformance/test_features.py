"""Each program here has a twin in features.exs. features.json holds what the twins noted on BEAM."""

import asyncio
import itertools
import json
from asyncio import sleep
from pathlib import Path

import pytest

from actors import Actor, ActorDied, CallTimeout, Stop
from examples.state_machine import Door
from registry import Key, Registry
from supervisors import (
    ChildError,
    ChildSpec,
    DynamicSupervisor,
    Supervisor,
    TaskSupervisor,
    async_task,
    count_children,
    restart_child,
    start_child,
    supervise,
    task_spec,
    terminate_child,
    which_children,
)
from tests.conformance.replay import on_virtual_time

RECORDED = json.loads(Path(__file__).with_name("features.json").read_text())


class Puppet(Actor):
    def __init__(self, note, init=None):
        self.note, self.first = note, init

    async def init(self):
        if self.first:
            await self.do(self.first)

    async def do(self, action):
        result = action(self)
        return await result if asyncio.iscoroutine(result) else result

    async def say(self, what, after=0):
        if after:
            await sleep(after)
        self.note(what)

    async def keep_caller(self):
        return self.reply_later(lambda reply: setattr(self, "reply", reply))

    async def terminate(self, reason):
        self.note(f"terminate {reason.kind}")


async def fail(*_, after=0):
    await sleep(after)
    raise RuntimeError("no")


async def outcome(work):
    try:
        return await work
    except ActorDied as died:
        return f"exit {died.reason.kind}"
    except CallTimeout:
        return "exit timeout"


def shown(result):
    return "running" if result is None else f"ok {result.value}" if result.ok else f"exit {result.reason.kind}"


class Programs:
    def __init__(self):
        self.log = []
        self.registry = Registry()

    async def run(self, name):
        async with supervise(TaskSupervisor.spec(), self.registry) as self.root:
            await getattr(self, name)()
            return list(self.log)

    def note(self, what):
        self.log.append(json.dumps(what) if isinstance(what, bool) else str(what))

    def spec(self, init=None, **options):
        return ChildSpec(Puppet, args=(self.note, init), **options)

    async def start(self, init=None):
        return await start_child(self.root, self.spec(init, restart="temporary"))

    async def note_counts(self, supervisor):
        counts = await count_children(supervisor)
        self.note(f"{counts.specs} {counts.active}")

    def fails_after_first_start(self):
        starts = itertools.count()
        return self.spec(lambda _: next(starts) and fail(after=0.1), id="a")

    async def continue_runs_before_a_message_sent_in_init(self):
        async def first(me):
            await me.say("first", 0.1)
            me.continue_with(Puppet.say, "second")

        await self.start(lambda me: (me.ref.cast_nowait(Puppet.say, "message"), me.continue_with(Puppet.do, first)))
        self.note("started")
        await sleep(0.3)

    async def continue_runs_after_the_reply_and_before_the_queue(self):
        def handler(me):
            me.ref.cast_nowait(Puppet.say, "message")
            me.continue_with(Puppet.say, "continued", 0.1)
            return "reply"

        self.note(await (await self.start()).call(Puppet.do, handler))
        await sleep(0.3)

    async def a_failed_continue_crashes(self):
        ref = await self.start(lambda me: me.continue_with(Puppet.do, lambda _: fail(after=0.1)))
        self.note(await outcome(ref.call(Puppet.do, lambda _: "answered")))

    async def a_reply_comes_from_a_later_handler_and_only_once(self):
        server, client = await self.start(), await self.start()

        def keep(me):
            self.note(me.caller() is client)
            return me.keep_caller()

        async def ask(_):
            self.note(await server.call(Puppet.do, keep))

        await client.cast(Puppet.do, ask)
        await sleep(0.1)
        self.note(await server.call(Puppet.do, lambda _: "free meanwhile"))
        await server.cast(Puppet.do, lambda me: [me.reply.send(each) for each in ("first", "second")])
        await sleep(0.1)

    async def a_reply_that_is_owed_fails_when_the_server_dies(self):
        server = await self.start()
        asyncio.get_running_loop().call_later(0.1, server.kill)
        self.note(await outcome(server.call(Puppet.keep_caller)))

    async def a_late_reply_harms_nobody(self):
        server = await self.start()
        self.note(await outcome(server.call(Puppet.keep_caller, timeout=0.1)))
        self.note(await server.call(Puppet.do, lambda me: me.reply.send("late") or "alive"))

    async def each_message_puts_off_the_idle_timeout(self):
        def idle(_):
            self.note("idle")
            raise Stop

        ref = await self.start(lambda me: me.send_when_idle(0.6, Puppet.do, idle))
        for message in [(1,), (2,), (3,), ("slow", 0.9)]:
            await sleep(0.3)
            await ref.cast(Puppet.say, *message)
        await sleep(1.2)
        self.note("not yet")
        await sleep(0.6)

    async def members_leave_a_group_when_they_ask_or_die(self):
        registry = self.registry
        a, b, c = refs = [await self.start() for _ in range(3)]
        for ref, name in zip(refs, "abc", strict=True):
            registry.join("room", ref, name)
        self.note("".join(registry.members("room").values()))
        for _ in range(2):
            self.note(registry.leave("room", a))
        b.kill()
        await sleep(0.1)
        self.note("".join(registry.members("room").values()))
        registry.broadcast(Puppet, Puppet.say, "heard", group="room")
        await c.stop()
        registry.join("room", b)
        self.note(len(registry.groups()))

    async def a_value_lasts_as_long_as_its_holder(self):
        registry, key = self.registry, Key("s", "k")
        ref = await self.start(lambda me: registry.register(key, me.ref, "one"))
        self.note(registry.value(key))
        await ref.call(Puppet.do, lambda _: registry.set_value(key, "two"))
        self.note(registry.value(key))
        ref.kill()
        await sleep(0.1)
        self.note(registry.value(key) or "")

    async def a_task_can_be_polled_awaited_and_shut_down(self):
        task = await async_task(self.root, sleep, 0.3, 7)
        self.note(shown(await task.poll(timeout=0.05)))
        self.note(shown(await task.poll(timeout=1)))
        self.note(shown(await (await async_task(self.root, fail)).poll(timeout=1)))
        self.note(await outcome((await async_task(self.root, fail)).result()))
        task = await async_task(self.root, asyncio.Event().wait)
        self.note(await outcome(task.result(timeout=0.05)))
        self.note(task.ref.alive)
        self.note((await task.shutdown()).ok)
        self.note(task.ref.alive)
        task = await async_task(self.root, sleep, 0, 8)
        await sleep(0.1)
        self.note(shown(await task.shutdown()))

    async def a_task_ends_with_its_owner(self):
        owner = await self.start()
        task = await owner.call(Puppet.do, lambda _: async_task(self.root, asyncio.Event().wait))
        owner.kill()
        await sleep(0.1)
        self.note(task.ref.alive)

    async def a_static_task_is_temporary_unless_it_says_otherwise(self):
        async def once():
            self.note("once")
            await fail()

        async def flaky():
            await sleep(0.1)
            self.note("try")
            if self.log.count("try") < 3:
                await fail()

        children = [task_spec(once), task_spec(flaky, id="again", restart="transient")]
        supervisor = await start_child(self.root, Supervisor.spec(None, children))
        await sleep(0.6)
        await self.note_counts(supervisor)

    async def already_started_names_the_child(self):
        supervisor = await start_child(self.root, Supervisor.spec())
        ref = await start_child(supervisor, self.spec(id="a"))
        with pytest.raises(ChildError) as refused:
            await start_child(supervisor, self.spec(id="a"))
        self.note((refused.value.kind, refused.value.ref) == ("already_started", ref))

    async def a_failing_child_is_not_active_and_answers_to_its_last_pid(self):
        supervisor = await start_child(self.root, DynamicSupervisor.spec(max_restarts=1000))
        ref = await start_child(supervisor, self.fails_after_first_start())
        ref.kill()
        await sleep(0.25)
        await self.note_counts(supervisor)
        self.note(await terminate_child(supervisor, ref) or "ok")
        await self.note_counts(supervisor)

    async def terminating_a_failing_child_leaves_its_dependants_down(self):
        children = [self.fails_after_first_start(), self.spec(lambda _: self.note("b starts"), id="b")]
        tree = Supervisor.spec(None, children, strategy="rest_for_one", max_restarts=1000)
        supervisor = await start_child(self.root, tree)
        (await which_children(supervisor))[0].ref.kill()
        await sleep(0.25)
        self.note(await terminate_child(supervisor, "a") or "ok")
        await sleep(0.25)
        await self.note_counts(supervisor)
        await restart_child(supervisor, "b")

    async def a_state_machine_postpones_events_and_times_out(self):
        door = await start_child(self.root, ChildSpec(Door, args=("1234", 0.6, self.note)))

        async def tell(*events, then):
            for event in events:
                await door.cast(Door.tell, event)
            await sleep(then)

        async def ask():
            self.note(await sleep(0.1, await door.call(Door.ask, ("pass", "c"))))

        asking = asyncio.create_task(ask())
        await tell(("pass", "a"), ("code", "0"), ("pass", "b"), then=0.1)
        await tell(("code", "1234"), ("pass", "d"), ("code", "1"), ("code", "1234"), then=0.9)
        await tell("hand", ("pass", "e"), then=0.9)
        await tell(("code", "1234"), then=0.9)
        await asking


@pytest.mark.parametrize("name", RECORDED)
def test_notes_what_its_twin_noted_on_beam(name):
    assert on_virtual_time(Programs().run(name)) == RECORDED[name]
