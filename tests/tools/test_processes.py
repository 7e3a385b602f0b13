"""Isolated tools: really killed, bounded in number, and never left behind."""

import asyncio
import os
import subprocess
import sys
import threading

import pytest

from runtime.errors import UsageError
from runtime.tools import ToolResult, import_object, tool
from runtime.tools._processes import ProcessPool
from tests.support.processes import is_running
from tests.support.waiting import until
from tests.tools.harness import pids_in, running

# Named like a standard module, which a worker must not take for it.
RISKY = """
import os, signal, subprocess, sys, threading
from pathlib import Path
from pydantic import BaseModel
from runtime.tools import ToolContext, tool

lock = threading.Lock()

class Point(BaseModel):
    x: int

@tool(isolate="process")
async def where(point: Point, context: ToolContext):
    with lock:
        print("noise")
        return [os.getpid(), point.x, context.call_id, sys.stdin.read()]

@tool(isolate="process")
def spin(marker: Path):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    children = [subprocess.Popen(["sleep", "60"], start_new_session=apart).pid for apart in (False, True)]
    marker.write_text(f"{os.getpid()} {children[0]} {children[1]}\\n")
    while True:
        pass

@tool(isolate="process")
def fail(how: str):
    os.kill(os.getpid(), signal.SIGKILL) if how == "hard" else sys.exit(how)
"""


@pytest.fixture(autouse=True)
def risky(tmp_path):
    (tmp_path / "signal.py").write_text(RISKY)


async def test_a_tool_beside_the_config_runs_in_a_worker_that_is_reused_until_it_dies(bench):
    first = await bench.call("signal:where", point={"x": 1})
    (worker,) = bench.actors("_tool_process")
    assert first == ToolResult(f'[{worker.extras["pid"]},1,"call_1",""]')
    assert await bench.call("signal:fail", how="soft") == ToolResult("SystemExit: soft", is_error=True)
    assert await bench.call("signal:where", point={"x": 1}) == first

    crashed = await bench.call("signal:fail", how="hard")
    assert "outcome unknown" in crashed.text
    assert "SIGKILL" in crashed.text
    assert not (await bench.call("signal:where", point={"x": 1})).is_error


@pytest.mark.parametrize("by", ["timeout", "cancel"])
async def test_a_timeout_or_a_cancel_kills_the_tool_and_its_children(bench, tmp_path, by):
    spin = tool(import_object("signal:spin", tmp_path), timeout=1 if by == "timeout" else None)
    call = asyncio.create_task(bench.call(spin, marker=str(tmp_path / "pids")))
    pids = await pids_in(tmp_path / "pids")
    if by == "cancel":
        assert all(map(is_running, pids))
        call.cancel()
    else:
        assert "outcome unknown: it timed out after 1 s" in (await call).text
    await until(lambda: not any(map(is_running, pids)) and not bench.actors("_tool_process"))


async def test_calls_queue_for_a_bounded_number_of_processes(monkeypatch):
    monkeypatch.setattr(ProcessPool, "size", 2)
    pid = tool(lambda: os.getpid(), name="pid", isolate="process")
    async with running() as bench:
        pids = {int(result.text) for result in await asyncio.gather(*(bench.call(pid) for _ in range(10)))}
    assert len(pids) == 2
    assert not any(map(is_running, pids))


async def test_a_tool_that_a_worker_cannot_load_was_not_run(bench, tmp_path):
    (tmp_path / "signal.py").write_text(f"{RISKY}\nassert not Path({str(tmp_path / 'taken')!r}).exists(), 'port taken'")
    await bench.toolbox.resolve(["signal:fail"])
    (tmp_path / "taken").touch()
    result = await bench.call("signal:fail", how="soft")
    assert result.text == "fail was not run: a worker process could not load it: AssertionError: port taken"


async def test_a_tool_that_cannot_be_sent_is_refused_before_any_call(bench):
    lock = threading.Lock()
    with pytest.raises(UsageError, match=r"cannot be sent to another process.*top-level function"):
        await bench.toolbox.resolve([tool(lambda: lock.locked(), name="f", isolate="process")])


async def test_a_scripts_own_tool_works_without_a_main_guard_and_dies_with_it(tmp_path, pytestconfig):
    (tmp_path / "script.py").write_text("""
from __future__ import annotations
import asyncio, os, time
from pydantic import BaseModel
from runtime.tools import tool
from tests.support.processes import is_running
from tests.tools.harness import running

class Note(BaseModel):
    path: str

@tool(isolate="process")
def linger(note: Note):
    with open(note.path, "w") as file:
        print(os.getpid(), file=file)
    time.sleep(60)

async def main():
    async with running() as bench:
        await bench.call(linger, note={"path": "pid"})

with open("starts", "a") as starts:
    starts.write("x")
asyncio.run(main())
""")
    env = {**os.environ, "PYTHONPATH": str(pytestconfig.rootpath)}
    with subprocess.Popen([sys.executable, "-P", "script.py"], cwd=tmp_path, env=env) as script:
        try:
            (pid,) = await pids_in(tmp_path / "pid")
            assert pid != script.pid
            assert is_running(pid)
        finally:
            script.kill()
    await until(lambda: not is_running(pid))
    assert (tmp_path / "starts").read_text() == "x"
