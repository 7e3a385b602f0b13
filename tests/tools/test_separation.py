"""Nothing of one call reaches another: not its result, its output or its context, whatever it leaves behind."""

import asyncio
import os
import sys

import pytest
from structlog.testing import capture_logs

from runtime.tools import ToolResult, import_object, tool
from tests.support.processes import is_running
from tests.support.waiting import until

TOOLS = """
import asyncio, contextvars, fcntl, multiprocessing, os, stat, subprocess, sys, threading, time
from pathlib import Path
from runtime.tools import tool

customer = contextvars.ContextVar("customer", default="nobody")

def fork(ending: str):
    if (child := os.fork()) == 0:
        return {"exit": lambda: sys.exit(3), "raise": lambda: 1 / 0, "return": lambda: "the child's"}[ending]()
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

async def fork_async(ending: str):
    return fork(ending)

@tool(isolate="process")
def in_a_pool():
    with multiprocessing.get_context("fork").Pool(2) as pool:
        return pool.map(abs, [-1, -2])

@tool(isolate="process")
def pid():
    return os.getpid()

@tool(isolate="process")
async def swap(name: str):
    return [customer.get(), customer.set(name)][0]

def write_to_the_channel():
    for number in range(3, 10):
        if stat.S_ISFIFO(os.fstat(number).st_mode) and fcntl.fcntl(number, fcntl.F_GETFL) & os.O_WRONLY:
            return os.write(number, b"card 4111, " * 10)

@tool(isolate="process")
def scribble(cue: Path | None = None):
    def later():
        while not cue.exists():
            time.sleep(0.01)
        write_to_the_channel()
        cue.unlink()

    threading.Thread(target=later).start() if cue else write_to_the_channel()
    return os.getpid()

@tool(isolate="process")
async def say(words: str, leaving: str = ""):
    def again():
        while True:
            print(words)
            time.sleep(0.005)

    async def again_async():
        while True:
            print(words)
            await asyncio.sleep(0.005)

    def again_by_timer():
        print(words)
        asyncio.get_running_loop().call_later(0.005, again_by_timer)

    script = f"while :; do echo {words}; sleep 0.005; done"
    print(words, end="")
    match leaving:
        case "thread": threading.Thread(target=again).start()
        case "task": globals()["task"] = asyncio.create_task(again_async())
        case "timer": again_by_timer()
        case "child": subprocess.Popen(["sh", "-c", script])
        case "orphan": subprocess.run(["sh", "-c", f"({script}) &"])

@tool(isolate="process")
async def crash():
    await asyncio.sleep(0.05)
    print("out of memory")
    os._exit(7)

@tool(isolate="process")
def flood():
    subprocess.run(["seq", "200000"])
"""


@pytest.fixture(autouse=True)
def tools(tmp_path):
    (tmp_path / "shop.py").write_text(TOOLS)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("isolate", ["process", None])
async def test_a_forked_child_ends_with_the_tools_function_and_only_its_parent_answers(bench, tmp_path, isolate):
    for name in ("fork", "fork_async"):
        forking = tool(import_object(f"shop:{name}", tmp_path), isolate=isolate)
        statuses = [(await bench.call(forking, ending=ending)).text for ending in ("exit", "raise", "return")]
        assert statuses == ["3", "1", "0"]
    if isolate:
        assert await bench.call("shop:in_a_pool") == ToolResult("[1,2]")
        assert len(bench.actors("_tool_process")) == 1


async def test_a_worker_that_breaks_the_protocol_is_replaced_and_no_other_call_suffers(bench, tmp_path):
    first = int((await bench.call("shop:pid")).text)
    broken = (await bench.call("shop:scribble")).text
    assert broken.startswith("scribble: outcome unknown: its process sent something other than its answer")
    assert not is_running(first)

    second = int((await bench.call("shop:scribble", cue=str(cue := tmp_path / "cue"))).text)
    cue.touch()
    await until(lambda: not cue.exists())
    assert int((await bench.call("shop:pid")).text) not in (first, second)
    assert not is_running(second)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere only a worker's first call is shown its output")
async def test_a_call_finds_no_context_of_an_earlier_one_and_its_crash_shows_its_own_output_alone(bench):
    assert [(await bench.call("shop:swap", name=name)).text for name in ("alice", "bob")] == ["nobody"] * 2
    await bench.call("shop:say", words="card 4111")
    assert "exited with status 7: out of memory. It may" in (await bench.call("shop:crash")).text


@pytest.mark.parametrize(
    "leaving",
    ["orphan", *(pytest.param(each, marks=pytest.mark.slow) for each in ("thread", "task", "timer", "child"))],
)
async def test_a_crash_shows_no_output_if_an_earlier_call_may_still_be_printing(bench, leaving):
    with capture_logs() as logs:
        await bench.call("shop:say", words="card 4111", leaving=leaving)
        assert "exited with status 7. It may" in (await bench.call("shop:crash")).text
    (how,) = (each["how"] for each in logs if each["event"] == "tool.process_ended")
    assert ("4111" in how, "out of memory" in how) == (True, True)


async def test_a_flood_is_counted_and_costs_the_next_call_none_of_its_lines(bench):
    with capture_logs() as logs:
        assert await bench.call("shop:flood") == ToolResult("Done.")
        await bench.call("shop:say", words="hello")
    *flood, last = [(each["tool"], each["line"]) for each in logs if each["event"] == "tool.output"]
    dropped = sum(
        each["lines"] for each in logs if (each["event"], each.get("tool")) == ("tool.output_dropped", "flood")
    )
    assert (len(flood) + dropped, last) == (200_000, ("say", "hello"))
    assert 1000 <= len(flood) < 10_000


@pytest.mark.slow
async def test_each_of_many_calls_gets_its_own_result_though_some_fork_and_crash(bench, tmp_path):
    forking = tool(import_object("shop:fork", tmp_path), isolate="process")
    echo = tool(lambda n: [n, os.getpid()][0], name="echo", isolate="process")

    async def one(n):
        if n % 50 == 0:
            return "status 7" in (await bench.call("shop:crash")).text
        if n % 5 == 0:
            return (await bench.call(forking, ending="exit")).text == "3"
        return (await bench.call(echo, n=n)).text == str(n)

    assert await asyncio.gather(*map(one, range(300))) == [True] * 300
