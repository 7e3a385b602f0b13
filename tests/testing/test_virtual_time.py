import asyncio
import os
import socket
import threading
import time
from contextlib import ExitStack, closing
from datetime import UTC, datetime

import pytest
import uvloop

from runtime import Limits, ProviderSettings, Role, Runtime, tool
from runtime.errors import UsageError
from runtime.testing import ScriptedModel, tool_call, virtual_time

DAY = 86_400


def clerk(work, **options):
    """A runtime whose clerk calls one tool, and answers with its result."""
    model = ScriptedModel([tool_call(work.__name__), lambda request: request.messages[-1].text])
    return Runtime(model=model, roles={"clerk": Role(tools=[tool(work, **options)])})


def pid() -> int:
    """Its process."""
    return os.getpid()


@pytest.mark.parametrize("on_disk", [False, True])
async def test_days_pass_in_a_few_turns_of_the_loop_and_the_runtime_reads_the_date(on_disk, tmp_path):
    start, loop = datetime(2031, 3, 1, tzinfo=UTC), asyncio.get_running_loop()
    with virtual_time(start):
        async with Runtime(model=ScriptedModel(["Hello."]), state_dir=tmp_path if on_disk else None) as rt:
            timers, call_at = [], loop.call_at
            loop.call_at = lambda *args, **options: timers.append(args) or call_at(*args, **options)
            await asyncio.sleep(2 * DAY)
            assert len(timers) < 100
            with rt.events(["run_accepted"]) as events:
                assert await rt.ask("writer", "Hi.") == "Hello."
                assert (await anext(events)).at == pytest.approx(start.timestamp() + 2 * DAY, abs=60, rel=0)


async def test_a_daily_budget_is_back_the_next_day():
    with virtual_time(datetime(2031, 3, 1, 12, tzinfo=UTC)):
        async with Runtime(model=ScriptedModel(lambda _: "ok"), limits=Limits(steps_per_day=1)) as rt:
            statuses = []
            for hours in (0, 11, 2):
                await asyncio.sleep(hours * 3600)
                statuses.append((await rt.run("Go.", role="writer")).status)
    assert statuses == ["completed", "failed", "completed"]


def blocking() -> str:
    """Works on a thread."""
    time.sleep(0.02)
    return "done"


async def in_executor() -> str:
    """Works on asyncio's threads."""
    return await asyncio.to_thread(blocking)


async def in_subprocess() -> str:
    """Waits for a program."""
    await (await asyncio.create_subprocess_exec("sleep", "0.02")).wait()
    return "done"


async def sleeping() -> str:
    """Only waits."""
    await asyncio.sleep(200)
    return "done"


@pytest.mark.parametrize("work", [blocking, in_executor, in_subprocess, sleeping])
async def test_time_does_not_skip_past_real_work(work):
    with virtual_time():
        async with clerk(work) as rt:
            assert await rt.ask("clerk", "Go.") == "done"


async def test_time_does_not_skip_past_a_tool_that_waits_for_a_server():
    async def fetch() -> str:
        """Asks the server."""
        reader, writer = await asyncio.open_connection(sock=ours)
        with closing(writer):
            return (await reader.read(4)).decode()

    ours, theirs = socket.socketpair()
    with virtual_time(), theirs:
        async with clerk(fetch) as rt:
            threading.Timer(0.1, theirs.send, [b"done"]).start()
            assert await rt.ask("clerk", "Go.") == "done"


async def test_time_does_not_skip_past_an_isolated_tool():
    with virtual_time():
        async with clerk(pid, isolate="process") as rt:
            assert int(await rt.ask("clerk", "Go.")) != os.getpid()


async def test_time_does_not_skip_past_a_model_over_http_and_skips_again_afterwards(faultline):
    with virtual_time():
        async with Runtime(
            providers={"main": ProviderSettings(**faultline.provider("openai-chat"))}, model="main/m"
        ) as rt:
            assert (await rt.run("Hi.", role="writer")).status == "completed"
            await asyncio.sleep(DAY)
    assert len(faultline.requests()) == 1


async def test_a_thread_that_hangs_still_times_out():
    def hanging() -> None:
        """Waits for the test."""
        over.wait()

    over = threading.Event()
    with virtual_time():
        async with clerk(hanging, timeout=0.05) as rt:
            assert "timed out" in await rt.ask("clerk", "Go.")
            over.set()


async def test_afterwards_the_loop_goes_on_from_there_in_real_time():
    loop = asyncio.get_running_loop()
    with virtual_time():
        began = loop.time()
        await asyncio.sleep(1000 * DAY)
        assert loop.time() - began == 1000 * DAY
    real = time.monotonic()
    await asyncio.sleep(0.01)
    assert time.monotonic() - real > 0.009
    assert loop.time() - began > 1000 * DAY


def test_it_says_what_it_needs():
    async def enter(*starts):
        with ExitStack() as stack:
            for start in starts:
                stack.enter_context(virtual_time(start))

    with pytest.raises(UsageError, match="in an async function"), virtual_time():
        pass
    with pytest.raises(UsageError, match="not one of uvloop"):
        uvloop.run(enter(None))
    with pytest.raises(UsageError, match="already"):
        asyncio.run(enter(None, None))
    with pytest.raises(UsageError, match="no time zone"):
        asyncio.run(enter(datetime(2031, 3, 1)))
