"""The control API while a handler holds the event loop."""

import asyncio
import ctypes
import inspect
import logging
import subprocess
import threading
import time
import weakref
from contextlib import ExitStack, contextmanager

import aiohttp
import pytest

from registry import Key, Registry
from runtime.control import Client, _watchdog
from runtime.control import operations as ops
from runtime.errors import BeamtreeError
from supervisors import ChildSpec
from tests.control import harness
from tests.control.harness import Blocker, serving
from tests.support.forks import python
from tests.support.waiting import until

SLEEPER = """\
import asyncio, sys, time
from actors import Actor
from registry import Key
from runtime import Runtime
from supervisors import ChildSpec

class Sleeper(Actor):
    async def nap(self):
        print("asleep", flush=True)
        time.sleep(60)

async def main():
    async with Runtime(state_dir=sys.argv[1]) as rt:
        ref = await rt.start_child(ChildSpec(Sleeper, Key("app", "sleeper")))
        await ref.call(Sleeper.nap, timeout=None)

asyncio.run(main())
"""


@pytest.fixture
def impatient(monkeypatch):
    for name, seconds in (("PING_EVERY", 0.04), ("SAMPLE_EVERY", 0.02), ("BLOCKED_AFTER", 0.3), ("FROZEN_AFTER", 0.3)):
        monkeypatch.setattr(_watchdog, name, seconds)


@contextmanager
def process(*arguments):
    with python(*arguments, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
        try:
            yield child
        finally:
            child.kill()


async def blocked_dump(client):
    async def look():
        tree = await client.perform(ops.Dump(stuck=True))
        return tree["blocked"] and tree

    return await until(look)


@pytest.mark.slow
async def test_dump_names_a_handler_in_time_sleep_and_its_line(tmp_path):
    script = tmp_path / "app.py"
    script.write_text(SLEEPER)
    with process(script, tmp_path) as host:
        assert host.stdout.readline() == b"asleep\n"
        async with Client(tmp_path) as client:
            tree = await blocked_dump(client)
    blocked = tree["blocked"]
    assert (blocked["actor"], blocked["file"], blocked["function"]) == ("app/sleeper/0", str(script), "Sleeper.nap")
    assert SLEEPER.splitlines()[blocked["line"] - 1].strip() == "time.sleep(60)"
    assert [(row["key"], row["status"]) for row in tree["actors"]] == [("app/sleeper/0", "blocking")]


async def test_a_frozen_loop_is_explained_and_refused_actions_never_happen(impatient, tmp_path, caplog):
    entered, release = threading.Event(), threading.Event()

    async def operator(live):
        headers = {"Authorization": f"Bearer {live.token}"}
        async with Client(tmp_path) as client, aiohttp.ClientSession(live.url, headers=headers) as http:
            await blocked_dump(client)
            with pytest.raises(BeamtreeError, match=r"app/blocker/0 has blocked .*harness\.py.*nothing was done"):
                await client.perform(ops.Submit("late", role="writer"))
            assert (await http.post("/api/kill", json={"key": "app/blocker/0"})).status == 503
            assert [(await http.get(probe)).status for probe in ("/healthz", "/readyz")] == [503, 503]
            assert "beamtree_loop_blocked_seconds 0.0" not in await (await http.get("/metrics")).text()
            return await client.perform(ops.Why("app/blocker/0"))

    def from_another_thread(live):
        entered.wait()
        try:
            return asyncio.run(operator(live))
        finally:
            release.set()

    async with serving(tmp_path) as live:
        ref = await live.rt.start_child(ChildSpec(Blocker, Key("app", "blocker")))
        looking = asyncio.get_running_loop().run_in_executor(None, from_another_thread, live)
        await ref.call(Blocker.block, entered, release, timeout=None)
        why = await looking

        # Not the line in threading.py that the wait came to.
        assert "the line that blocks" in inspect.getsource(harness).splitlines()[why["blocked"]["line"] - 1]
        assert why["cause"].startswith("app/blocker/0 has blocked the event loop")
        assert await live.perform(ops.Runs()) == {"runs": []}
        assert ref.alive
        assert (await live.perform(ops.Dump()))["blocked"] is None
        assert (await live.http.get("/healthz")).status == 200
    reports = [r for r in caplog.records if r.levelno == logging.WARNING and "app/blocker/0" in r.getMessage()]
    assert len(reports) == 1


async def test_a_loop_that_is_only_busy_is_not_called_blocked(impatient, tmp_path, monkeypatch):
    reports = []

    async def short_step():
        time.sleep(0.005)

    async with serving(tmp_path):
        monkeypatch.setattr(_watchdog, "log", lambda *_, **fields: reports.append(fields))
        await asyncio.gather(*(short_step() for _ in range(100)))  # all in one turn of the loop
    assert reports == []


async def test_a_pause_of_the_whole_process_is_blamed_on_nobody(impatient, tmp_path, monkeypatch):
    reports = []
    async with serving(tmp_path):
        monkeypatch.setattr(_watchdog, "log", lambda *_, **fields: reports.append(fields))
        time.sleep(0.05)  # seen once
        ctypes.PyDLL(None).usleep(400_000)  # keeps the GIL, as a garbage collection does
        time.sleep(0.01)  # and again
    assert reports == []


async def test_a_task_that_was_running_at_a_ping_is_freed_when_it_ends(monkeypatch):
    monkeypatch.setattr(_watchdog, "PING_EVERY", 0.01)
    monkeypatch.setattr(_watchdog, "SAMPLE_EVERY", 1000)
    watchdog, sampled = _watchdog.Watchdog(Registry()), threading.Event()
    monkeypatch.setattr(watchdog, "_ping", lambda: setattr(watchdog, "_answered", False))
    sample = watchdog._sample
    monkeypatch.setattr(watchdog, "_sample", lambda *seen: (sample(*seen), sampled.set()))

    async def hold_the_loop(stack):
        stack.enter_context(watchdog.watching())
        sampled.wait()

    with ExitStack() as stack:
        task = weakref.ref(asyncio.create_task(hold_the_loop(stack)))
        await task()
        await until(lambda: task() is None)
