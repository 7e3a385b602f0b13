"""`before_start` comes after every wait and before every effect, wherever the tool runs."""

import asyncio
import json
import threading
from pathlib import Path

import pytest

from actors import NOPROC, ActorDied
from runtime._keys import system_key
from runtime.tools import ToolResult, tool
from runtime.tools._call import NotRun
from runtime.tools._threads import ThreadPool
from tests.support.waiting import until
from tests.tools.harness import CONTEXT, running
from tests.tools.test_mcp import stdio

NOTED = ToolResult("noted")


def note(effects: Path):
    with effects.open("a") as file:
        file.write("effect\n")
    return "noted"


async def note_async(effects: Path):
    return note(effects)


def workers(bench):
    found = bench.actors("_tool_thread") + bench.actors("_tool_process") + bench.actors("_mcp.desk")
    return [(bench.registry.lookup(each.key), each.extras.get("pid")) for each in found]


@pytest.mark.parametrize(
    "spec",
    [
        note_async,
        note,
        tool(note, isolate="process"),
        pytest.param("desk.note", marks=pytest.mark.slow),
    ],
    ids=["async", "thread", "process", "mcp"],
)
async def test_the_caller_has_the_last_word_before_an_effect(spec, tmp_path):
    effects = tmp_path / "effects"
    effects.touch()
    heard = []

    async def listen():
        await asyncio.sleep(0)
        heard.append((asyncio.current_task(), effects.read_text(), workers(bench)))

    def call(before_start):
        return bench.call(spec, before_start, effects=str(effects))

    async with running(stdio() if spec == "desk.note" else None) as bench:
        assert await call(listen) == NOTED
        hired = workers(bench)
        assert heard == [(asyncio.current_task(), "", hired)]

        for error in [OSError("disk full"), TimeoutError(), NotRun("ours"), ActorDied("journal", NOPROC)]:

            async def fail(error=error):
                raise error

            with pytest.raises(type(error)) as caught:
                await call(fail)
            assert (caught.value, error.__context__) == (error, None)

        async def cancel_inside():
            task.cancel()
            await asyncio.Event().wait()

        async def cancel_at_the_end():
            task.cancel()

        for before_start in [cancel_inside, cancel_at_the_end]:
            await asyncio.wait([task := asyncio.create_task(call(before_start))])
            assert task.cancelled()

        async def never():
            return False

        (found,) = (await bench.toolbox.resolve([spec])).values()
        refused = await bench.toolbox.run(found, json.dumps({"effects": str(effects)}), CONTEXT, None, never)
        assert refused.text.endswith("was not run: its caller has given up")

        assert await call(None) == NOTED
        assert (effects.read_text(), workers(bench)) == ("effect\n" * 2, hired)


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_cancel_that_comes_just_after_it_still_keeps_the_tool_from_beginning(bench, is_async):
    ran = []

    async def late():
        ran.append(1)

    async def cancel_soon():
        asyncio.get_running_loop().call_soon(task.cancel)

    spec = late if is_async else tool(lambda: ran.append(1), name="late")
    await asyncio.wait([task := asyncio.create_task(bench.call(spec, cancel_soon))])
    assert await bench.call(tool(lambda: ran, name="after")) == ToolResult("[]")
    assert task.cancelled()


@pytest.mark.parametrize("function", [note, note_async])
async def test_its_time_is_not_the_tools(bench, tmp_path, function):
    await bench.call(function, effects=str(tmp_path / "warm"))
    quick = tool(function, timeout=0.3)
    assert await bench.call(quick, lambda: asyncio.sleep(0.4), effects=str(tmp_path / "effects")) == NOTED


async def test_a_call_that_is_invalid_or_only_queued_is_not_announced(bench):
    async def never():
        pytest.fail("announced")

    assert "invalid arguments" in (await bench.call(note, never)).text
    gate = threading.Event()
    blocker = tool(lambda: gate.wait(), name="blocker")
    blockers = asyncio.gather(*(bench.call(blocker) for _ in range(ThreadPool.size)))
    try:
        await until(lambda: bench.actors("_tool_threads")[0].extras["busy"] == ThreadPool.size)
        assert "for a free worker" in (await bench.call(tool(note, timeout=0.05), never, effects="")).text
    finally:
        gate.set()
        await blockers


@pytest.mark.parametrize("victim", ["tool_thread", "tool_threads"])
async def test_a_call_that_loses_its_worker_meanwhile_was_not_run(bench, tmp_path, victim):
    async def kill():
        (ref := bench.registry.lookup(system_key(victim))).kill()
        await ref.wait()

    assert "note was not run" in (await bench.call(note, kill, effects=str(tmp_path / "effects"))).text
    assert not (tmp_path / "effects").exists()
