"""Blocking tools: a bounded pool that a stuck thread can neither starve nor hide in."""

import asyncio
import contextvars
import subprocess
import sys
import threading

import pytest

from runtime._keys import system_key
from runtime.tools import ToolResult, _pool, tool
from runtime.tools._threads import MAX_STUCK_PER_TOOL, ThreadPool
from tests.support.waiting import until

request_id = contextvars.ContextVar("request_id")


@pytest.fixture
def gate():
    gate = threading.Event()
    yield gate
    gate.set()


def ping():
    return "pong"


def pool(bench):
    return bench.actors("_tool_threads")[0].extras


@pytest.mark.virtual_time
async def test_threads_start_on_demand_are_reused_and_end_when_idle(bench):
    assert bench.actors("_tool_thread") == []
    where = tool(lambda: threading.get_ident(), name="where")
    (ident,) = {int((await bench.call(where)).text) for _ in range(3)}
    assert ident != threading.get_ident()
    await asyncio.sleep(2 * _pool.IDLE_SECONDS + 1)
    assert bench.actors("_tool_thread") == []
    assert ident not in [thread.ident for thread in threading.enumerate()]
    assert await bench.call(ping) == ToolResult("pong")


async def test_context_variables_reach_the_thread_and_do_not_stay_on_it(bench):
    def swap():
        before = request_id.get()
        request_id.set("the tool's")
        return before

    for value in "ab":
        request_id.set(value)
        assert (await bench.call(swap)).text == value


async def test_a_thousand_calls_at_once_share_a_bounded_pool(bench, gate):
    def echo(n: int):
        gate.wait()
        return n

    calls = asyncio.gather(*(bench.call(echo, n=n) for n in range(1000)))
    await until(lambda: (pool(bench)["busy"], pool(bench)["queued"]) == (ThreadPool.size, 1000 - ThreadPool.size))
    gate.set()
    assert [int(result.text) for result in await calls] == list(range(1000))
    assert len(bench.actors("_tool_thread")) == ThreadPool.size


async def test_a_call_that_never_got_a_thread_was_not_run_and_never_will_be(bench, gate):
    ran = []
    blocker = tool(lambda: gate.wait(), name="blocker")
    blockers = asyncio.gather(*(bench.call(blocker) for _ in range(ThreadPool.size)))
    await until(lambda: pool(bench)["busy"] == ThreadPool.size)
    result = await bench.call(tool(lambda: ran.append(1), name="late", timeout=0.05))
    assert result == ToolResult("late was not run: it waited 0.05 s for a free worker", is_error=True)
    gate.set()
    await blockers
    await bench.call(ping)
    assert ran == []


async def test_a_thread_that_outlives_its_timeout_is_shown_until_it_ends(bench, gate):
    await bench.call(ping)
    result = await bench.call(tool(lambda: gate.wait(), name="stuck", timeout=0.3))
    assert result.text.startswith("stuck: outcome unknown: it timed out after 0.3 s")
    (zombie,) = bench.actors("_tool_thread")
    assert (zombie.status, zombie.extras["tool"], zombie.extras["caller"]) == ("zombie", "stuck", "s1/worker/0")
    assert zombie.extras["age"] >= 0.3
    gate.set()
    await until(lambda: not bench.actors("_tool_thread"))


async def test_stuck_threads_starve_no_other_tool_and_are_bounded(bench, gate):
    entered = []

    def stuck():
        entered.append(1)
        gate.wait()

    calls = [asyncio.create_task(bench.call(stuck)) for _ in range(ThreadPool.size)]
    await until(lambda: len(entered) == ThreadPool.size >= MAX_STUCK_PER_TOOL)
    for call in calls:
        call.cancel()
    await asyncio.wait(calls)
    assert all(call.cancelled() for call in calls)
    assert await bench.call(ping) == ToolResult("pong")
    assert (await bench.call(stuck)).text.startswith("stuck was not run: 64 earlier calls of it are still running")
    gate.set()
    await until(lambda: len(bench.actors("_tool_thread")) == 1)
    assert await bench.call(stuck) == ToolResult("Done.")


@pytest.mark.parametrize("victim", ["tool_thread", "tool_threads"])
async def test_killing_a_worker_or_the_pool_fails_only_the_calls_under_way(bench, gate, victim):
    began = threading.Event()
    call = asyncio.create_task(bench.call(tool(lambda: (began.set(), gate.wait()), name="slow")))
    await until(began.is_set)
    bench.registry.lookup(system_key(victim)).kill()
    assert "outcome unknown" in (await asyncio.wait_for(call, 3.9)).text  # a supervisor would wait 4 s for the thread
    gate.set()
    assert await bench.call(ping) == ToolResult("pong")


def test_a_stuck_thread_does_not_keep_the_process_from_exiting(pytestconfig):
    script = """
import asyncio, threading
from runtime.tools import tool
from tests.tools.harness import running

async def main():
    async with running() as bench:
        print((await bench.call(tool(lambda: threading.Event().wait(), name="stuck", timeout=0.5))).text)

asyncio.run(main())
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=pytestconfig.rootpath, capture_output=True, timeout=60)
    assert (done.returncode, b"outcome unknown" in done.stdout, b"Traceback" in done.stderr) == (0, True, False)
