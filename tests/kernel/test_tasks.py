import asyncio
import itertools
from contextlib import aclosing, closing, suppress
from functools import partial

import pytest

from actors import KILLED, NORMAL, ActorDied
from supervisors import async_task, count_children, map_tasks, run_task, start_task, terminate_child
from tests.kernel.cast import Puppet, forever, key, now, settle, spawn

pytestmark = pytest.mark.virtual_time


async def nap(seconds):
    await asyncio.sleep(seconds)
    return 12 // seconds


async def test_run_task_returns_the_result(root):
    assert await run_task(root, nap, 3) == 4


@pytest.mark.parametrize("error", [ValueError(), SystemExit(), asyncio.CancelledError()])
async def test_a_failed_task_raises_in_its_caller_alone(root, error):
    with pytest.raises(ActorDied) as died:
        await run_task(root, Puppet().fail, error)
    assert (died.value.reason.exception, root.alive) == (error, True)


async def test_a_task_ends_when_its_caller_gives_up_at_any_point(root):
    for turns in range(1, 8):
        caller = asyncio.create_task(run_task(root, forever))
        for _ in range(turns):
            await asyncio.sleep(0)
        caller.cancel()
        await settle()
        assert (await count_children(root)).specs == 0


async def test_a_transient_task_is_run_again_until_it_succeeds(root, registry):
    delays = [1, 0, 0]
    await start_task(root, lambda: nap(delays.pop()), key=key("job"), restart="transient")
    await settle()
    assert registry.snapshot(key("job")).restarts == 2
    assert await registry.via(key("job"), Puppet).wait() == NORMAL


async def test_a_map_keeps_its_order_and_its_limit_and_reports_each_failure(root):
    began = now()
    results = [each async for each in map_tasks(root, nap, [4, 1, 0, 2, 99], limit=2, timeout=5)]
    assert [(each.item, each.ok, each.value) for each in results] == [
        (4, True, 3),
        (1, True, 12),
        (0, False, None),
        (2, True, 6),
        (99, False, None),
    ]
    assert [type(each.reason.exception) for each in results if not each.ok] == [ZeroDivisionError, TimeoutError]
    assert now() - began == pytest.approx(8)


async def test_an_unordered_map_yields_as_tasks_finish(root):
    assert [each.item async for each in map_tasks(root, nap, [3, 1, 2], ordered=False)] == [1, 2, 3]


async def test_a_map_reads_only_so_far_ahead_and_closing_it_ends_its_tasks(root):
    async def first_is_slow(n):
        await asyncio.sleep(0 if n else 10)

    items = itertools.count()
    async with aclosing(map_tasks(root, first_is_slow, items, limit=4)) as results:
        assert (await anext(results)).item == 0
    assert 1000 <= next(items) <= 1005
    async with aclosing(map_tasks(root, nap, [1, 50, 50])) as results:
        await anext(results)
    await settle()
    assert (await count_children(root)).specs == 0


@pytest.mark.parametrize("run", [start_task, run_task, lambda *args: anext(map_tasks(*args, [1]))])
async def test_a_coroutine_in_place_of_its_function_fails_in_the_caller(root, run):
    with closing(nap(1)) as called, pytest.raises(TypeError, match="rather than `work"):
        await run(root, called)


async def resist(times, then=forever):
    for _ in range(times):
        with suppress(asyncio.CancelledError):
            await forever()
    return await then()


@pytest.mark.parametrize("work", [partial(resist, 3), partial(resist, 1, partial(asyncio.sleep, 0, "late"))])
async def test_a_timeout_holds_against_code_that_resists(root, registry, reports, work):
    began = now()
    with pytest.raises(ActorDied) as died:
        await run_task(root, work, timeout=2)
    assert (type(died.value.reason.exception), now() - began < 3.2) == (TimeoutError, True)
    await asyncio.sleep(10)
    assert (registry.zombies(), [each["handler"] for each in reports]) == ([], ["resist"])


async def flush_for(seconds, log):
    try:
        await forever()
    finally:
        await asyncio.sleep(seconds)
        log.append("flushed")


@pytest.mark.parametrize(("shutdown", "took"), [(30, 7), ("infinity", 7), (2, 2), ("brutal_kill", 0.1)])
async def test_a_task_gets_its_shutdown_time_and_no_more(root, shutdown, took):
    log = []
    ref = await start_task(root, flush_for, 7, log, shutdown=shutdown)
    await settle()
    began = now()
    await terminate_child(root, ref)
    assert now() - began == pytest.approx(took)
    await asyncio.sleep(10)
    assert log == ["flushed"] * (took == 7)


@pytest.mark.parametrize("after", [0, 1])
async def test_a_kill_cuts_a_long_shutdown_short(root, after):
    task = await async_task(root, flush_for, 1000, [], shutdown="infinity")
    await settle()
    ending = asyncio.create_task(task.shutdown())
    await asyncio.sleep(after)
    task.ref.kill()
    assert (await asyncio.wait_for(ending, 1)).reason == KILLED


@pytest.mark.parametrize("where", [lambda me: me.start_task(resist(1)), lambda _: resist(1)])
async def test_code_that_loses_its_cancellation_is_cancelled_again(root, registry, where):
    ref = await spawn(root)
    await ref.cast(Puppet.do, where)
    await settle()
    ref.kill()
    await ref.wait()
    assert len(registry.zombies()) == 1
    await asyncio.sleep(1.1)
    assert registry.zombies() == []


async def test_a_crash_report_names_the_task_s_function(root, reports):
    await start_task(root, nap, 0)
    await settle()
    assert [each["handler"] for each in reports] == ["nap"]


async def test_mapped_tasks_end_with_an_owner_that_keeps_the_generator(root):
    kept = map_tasks(root, nap, [1, 50, 50])

    async def read_one(_):
        await anext(kept)

    ref = await spawn(root)
    await ref.call(Puppet.do, read_one)
    await ref.stop()
    await settle()
    assert (await count_children(root)).specs == 0
    await kept.aclose()


async def test_a_map_yields_while_its_async_input_is_slow_and_passes_on_its_error(root):
    async def items():
        async with asyncio.timeout(100):  # It works only if one task reads every item.
            for item in (1, 2):
                yield item
                await asyncio.sleep(10)
        raise OSError("the input broke")

    began, results = now(), map_tasks(root, nap, items())
    assert [((await anext(results)).value, round(now() - began)) for _ in range(2)] == [(12, 1), (6, 12)]
    with pytest.raises(OSError, match="the input broke"):
        await anext(results)


@pytest.mark.parametrize("count", [0, 5])
async def test_an_async_input_is_read_only_as_needed_and_to_its_end(root, count):
    taken = []

    async def items():
        for item in range(1, count + 1):
            taken.append(now() - began)
            yield item

    began = now()
    assert [each.item async for each in map_tasks(root, nap, items(), limit=2)] == list(range(1, count + 1))
    assert taken == pytest.approx([0, 0, 1, 2, 4][:count])


async def test_a_closed_map_has_let_go_of_its_async_input(root):
    closed = []

    async def items():
        try:
            yield 3
            await forever()
        finally:
            await asyncio.sleep(0.1)
            closed.append(True)

    async with aclosing(items()) as source, aclosing(map_tasks(root, nap, source)) as results:
        assert (await anext(results)).value == 4
    assert closed == [True]
