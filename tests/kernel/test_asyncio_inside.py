"""A handler is ordinary asyncio code, on every loop. These run on real time, and wait for events."""

import asyncio
from contextvars import ContextVar

import anyio
import pytest
import uvloop

from actors import ActorDied, CallTimeout
from supervisors import DynamicSupervisor, start_link, supervise
from tests.kernel.cast import Puppet, forever, spawn, spec

colour = ContextVar("colour", default="none")


def eager_loop():
    loop = asyncio.new_event_loop()
    loop.set_task_factory(asyncio.eager_task_factory)
    return loop


LOOPS = {"stock": asyncio.new_event_loop, "uvloop": uvloop.new_event_loop}
if hasattr(asyncio, "eager_task_factory"):
    LOOPS["eager"] = eager_loop


def on_each_loop(check):
    @pytest.mark.parametrize("loop", LOOPS)
    def test(loop):
        async def main():
            async with supervise(DynamicSupervisor.spec()) as root:
                await check(await spawn(root, "a"), await spawn(root, "b"))

        with asyncio.Runner(loop_factory=LOOPS[loop], debug=True) as runner:
            runner.run(main())

    return test


@on_each_loop
async def test_starting_an_actor_leaves_each_side_its_own_task_and_context(a, b):
    async def note_task(me):
        colour.set("child")
        me.log.append(asyncio.current_task())

    async def start_one(_):
        tasks, mine = [], asyncio.current_task()
        child = await start_link(spec("child", tasks, init=note_task))
        assert (asyncio.current_task(), colour.get()) == (mine, "none")
        await child.call(Puppet.do, note_task)
        assert tasks[0] is tasks[1] is not mine
        assert tasks[0] in asyncio.all_tasks()
        await child.stop()

    await a.call(Puppet.do, start_one)


@on_each_loop
async def test_a_timeout_interrupts_a_call_and_nothing_else(a, b):
    async def handler(_):
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.005):
                await b.call(Puppet.later, forever)
        with pytest.raises(CallTimeout):
            await b.call(Puppet.later, forever, timeout=0.005)
        return await b.call(Puppet.note, "fine")

    assert [await a.call(Puppet.do, handler) for _ in range(2)] == ["fine", "fine"]


@on_each_loop
async def test_a_task_group_gathers_and_cancels(a, b):
    async def fail():
        async with asyncio.TaskGroup() as group:
            group.create_task(b.call(Puppet.later, forever))
            group.create_task(Puppet().fail(KeyError()))

    async def handler(_):
        with pytest.raises(ExceptionGroup):
            await fail()
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(b.call(Puppet.note, n)) for n in range(3)]
        return [task.result() for task in tasks]

    assert await a.call(Puppet.do, handler) == [0, 1, 2]


@on_each_loop
async def test_a_kill_passes_through_timeouts_and_task_groups(a, b):
    async def handler(_):
        async with asyncio.timeout(60), asyncio.TaskGroup() as group:
            children.append(group.create_task(forever()))
            await b.call(Puppet.do, lambda _: a.kill())

    children = []
    with pytest.raises(ActorDied, match="killed"):
        await a.call(Puppet.do, handler)
    await asyncio.wait(children)
    assert children[0].cancelled()


@on_each_loop
async def test_context_variables_last_across_messages_and_stay_in_their_actor(a, b):
    async def read():
        return colour.get()

    await a.call(Puppet.do, lambda _: colour.set("red"))
    assert [await a.call(Puppet.do, lambda _: read()), await a.call(Puppet.later, read)] == ["red", "red"]
    assert [await b.call(Puppet.do, lambda _: read()), colour.get()] == ["none", "none"]


@on_each_loop
async def test_an_anyio_scope_is_held_across_messages(a, b):
    def enter(me):
        me.scope = anyio.CancelScope().__enter__()

    async def cancel_and_leave(me):
        me.scope.cancel()
        try:
            await anyio.sleep_forever()
        except asyncio.CancelledError as error:
            return me.scope.__exit__(type(error), error, error.__traceback__)

    await a.call(Puppet.do, enter)
    await a.call(Puppet.note, "between")
    assert await a.call(Puppet.do, cancel_and_leave) is True
    assert await a.call(Puppet.note, "after") == "after"


@on_each_loop
async def test_an_anyio_task_group_on_the_exit_stack_ends_with_the_actor(a, b):
    ended = []

    async def background():
        try:
            await forever()
        finally:
            ended.append(True)

    async def enter(me):
        me.group = await me.exit_stack.enter_async_context(anyio.create_task_group())
        me.group.start_soon(background)

    for ref in (a, b):
        await ref.call(Puppet.do, enter)
        await ref.call(Puppet.sleep, 0)
    a.kill()
    await b.call(Puppet.do, lambda me: me.group.start_soon(me.fail, KeyError()) and None)
    assert [(await ref.wait()).kind for ref in (a, b)] == ["killed", "error"]
    assert ended == [True, True]
