"""A forked child, as a tool may make, keeps nothing of the runtime's and undoes nothing."""

import asyncio
import os
import signal
import socket
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from runtime import Runtime
from runtime.config import Config
from runtime.journal import Put
from tests.journal.rig import running
from tests.support.waiting import until

HOST = """
import asyncio, multiprocessing, pathlib, sys, time
from runtime import Runtime
from runtime.config import Config
from runtime.control import Client, operations
from runtime.daemon._stop_signals import on_stop_signal

def fork():
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
    child.start()
    return child

def fork_and_wait():
    # Until the child is first scheduled, it has its copies of our descriptors.
    context = multiprocessing.get_context("fork")
    runs = context.Event()
    child = context.Process(target=lambda: runs.set() or time.sleep(60))
    child.start()
    runs.wait()
    return child

def fork_and_end():
    child = fork()
    child.terminate()
    child.join(30)
    return child.exitcode

async def main(folder, url):
    heard = []
    on_stop_signal(lambda: heard.append("stop"))
    config = Config(journal={"url": url or None}, http={"enabled": True, "port": 0})
    async with Runtime(config, state_dir=folder) as rt:
        async with Client(pathlib.Path(folder)) as client:
            print((await client.perform(operations.Health()))["url"].rpartition(":")[2], flush=True)
        await asyncio.to_thread(input)
        status = await asyncio.to_thread(fork_and_end)
        await rt.runs()
        print((await asyncio.to_thread(fork_and_wait)).pid, status, len(heard), flush=True)
        await asyncio.Event().wait()

asyncio.run(main(*sys.argv[1:]))
"""

LEAVER = """
import asyncio, os, pathlib, sys
from runtime.journal import Put
from tests.journal.rig import Place, running

async def main(folder, url):
    async with running(Place(pathlib.Path(folder), url or None), threaded=False) as rig:
        await rig.journal.commit(None, Put("s", "x", "first"))
        loop = asyncio.get_running_loop()
        if os.fork():
            await asyncio.Event().wait()
        asyncio._set_running_loop(loop)  # or Python 3.14 would run none of its tasks in a fork
        print(flush=True)
        input()  # and then it leaves through every `finally`, and the interpreter's end

asyncio.run(main(*sys.argv[1:]))
"""


@asynccontextmanager
async def program(code, folder, url):
    """With a socket for its stdin and stdout, which ends only when its forks have ended too."""
    ours, theirs = socket.socketpair()
    with theirs:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-W", "ignore", "-c", code, folder, url or ""),
            stdin=theirs,
            stdout=theirs,
            cwd=Path(__file__).parents[2],
            process_group=0,
        )
    reader, writer = await asyncio.open_connection(sock=ours)
    try:
        yield process, reader, writer
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()
        writer.close()


async def test_a_runtime_restarts_while_a_fork_of_the_last_one_lives(durable, tmp_path):
    folder = tmp_path / "state"
    async with program(HOST, folder, durable.url) as (host, says, hears):
        port = int(await says.readline())
        answer, request = await asyncio.open_connection("127.0.0.1", port)
        request.write(b"GET /healthz HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n")
        await answer.readline()
        hears.write(b"\n")
        child, status, stops_heard = map(int, (await says.readline()).split())
        assert (status, stops_heard) == (-signal.SIGTERM, 0)
        host.kill()
        await host.wait()
        async with asyncio.timeout(20):
            await answer.read()
        request.close()
        if durable.url:
            connections = "SELECT 1 FROM pg_stat_activity WHERE application_name LIKE 'beamtree%'"
            await until(lambda: not durable.sql(connections))
        config = Config(journal={"url": durable.url}, http={"enabled": True, "port": port})
        async with Runtime(config, state_dir=folder):
            os.kill(child, 0)  # it lives


async def test_the_orderly_end_of_a_fork_undoes_nothing_that_came_after_it(durable, tmp_path):
    async with program(LEAVER, tmp_path / "state", durable.url) as (parent, says, hears):
        await says.readline()
        parent.kill()
        await parent.wait()
        async with running(durable) as rig:
            await rig.journal.commit(None, Put("s", "x", "second"))
        hears.write(b"\n")
        await says.read()
    async with running(durable) as rig:
        assert await rig.journal.value("s", "x") == "second"
