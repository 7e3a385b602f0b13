import asyncio
import itertools
from contextlib import aclosing, closing

import pytest

from actors import NORMAL, ActorDied
from supervisors import count_children, map_tasks, run_task, start_task
from tests.kernel.cast import Puppet, forever, key, now, settle

pytestmark = pytest.mark.looptime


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
