"""The Unix socket and its client."""

import asyncio
import logging
import os
import resource
import socket
import stat
import subprocess
import sys
import threading
from contextlib import closing, suppress
from pathlib import Path

import pytest

from runtime import Runtime
from runtime.control import Client, _client, _socket
from runtime.control import operations as ops
from runtime.control._http import _listeners
from runtime.errors import BeamtreeError
from tests.control.harness import serving
from tests.support.waiting import until


async def pid_in(state_dir):
    async with Client(state_dir) as client:
        return (await client.perform(ops.Health()))["pid"]


def imported_by(code):
    listing = "import sys; print(*{name.partition('.')[0] for name in sys.modules})"
    return set(subprocess.check_output([sys.executable, "-c", f"{code}\n{listing}"], text=True).split())


async def test_only_its_owner_can_open_the_socket_and_it_goes_with_the_runtime(tmp_path):
    threads = set(threading.enumerate())
    umask = os.umask(0)
    try:
        async with Runtime(state_dir=tmp_path):
            assert stat.S_IMODE((tmp_path / "control.sock").stat().st_mode) == 0o600
    finally:
        os.umask(umask)
    assert not (tmp_path / "control.sock").exists()
    assert not [t for t in set(threading.enumerate()) - threads if t.name in ("beamtree-control", "beamtree-watchdog")]


@pytest.mark.parametrize("descriptors", ["/proc/self/fd", "/no/such/folder"])
async def test_a_state_folder_may_be_too_long_for_a_socket_address(tmp_path, monkeypatch, descriptors):
    monkeypatch.setattr(_socket, "_DESCRIPTORS", Path(descriptors))
    state_dir = tmp_path / ("é" * 100) / ("x" * 200)
    async with Runtime(state_dir=state_dir):
        assert (state_dir / "control.sock").is_socket()
        assert await pid_in(state_dir) == os.getpid()


async def test_a_stale_socket_means_no_daemon_and_is_replaced(tmp_path):
    with socket.socket(socket.AF_UNIX) as left, _socket.socket_address(tmp_path) as address:
        left.bind(address)
    for folder in (tmp_path, tmp_path / "missing" / ("x" * 200)):
        with pytest.raises(BeamtreeError, match="beamtree serve") as raised:
            await pid_in(folder)
        assert raised.value.kind == "no_daemon"
    async with Runtime(state_dir=tmp_path):
        assert await pid_in(tmp_path) == os.getpid()


async def test_a_daemon_that_never_answers_is_given_up_on(tmp_path, monkeypatch):
    monkeypatch.setattr(_client, "_ANSWER_TIMEOUT", 0.05)
    with socket.socket(socket.AF_UNIX) as silent, _socket.socket_address(tmp_path) as address:
        silent.bind(address)
        silent.listen()
        with pytest.raises(BeamtreeError) as raised:
            await pid_in(tmp_path)
    assert raised.value.kind == "not_answering"


@pytest.mark.usefixtures("deployment")
async def test_those_who_wait_are_told_when_the_runtime_goes_away(tmp_path):
    client = Client(tmp_path)
    async with serving(tmp_path) as live:
        await client.__aenter__()
        await live.perform(ops.Submit("hang", role="writer", id="r"))
        waiting = asyncio.create_task(client.perform(ops.Wait("r")))
        await client.perform(ops.Health())
    for operation in (waiting, client.perform(ops.Health())):
        with pytest.raises(BeamtreeError) as raised:
            await operation
        assert raised.value.kind == "daemon_gone"
    await client.__aexit__()


@pytest.mark.usefixtures("deployment")
async def test_over_a_thousand_waits_share_one_connection(live):
    await live.perform(ops.Submit("hang", role="writer", id="r"))
    descriptors = len(list(Path("/dev/fd").iterdir()))
    waits = asyncio.gather(*(live.perform(ops.Wait("r")) for _ in range(1200)))
    await asyncio.sleep(0)
    await live.perform(ops.Health())
    assert len(list(Path("/dev/fd").iterdir())) <= descriptors
    await live.perform(ops.Cancel("r"))
    assert [result["status"] for result in await waits] == ["cancelled"] * 1200


@pytest.mark.usefixtures("deployment")
async def test_a_long_task_and_its_answer_pass_unchanged(live):
    task = 'naïve "line"\r\n\U0001f600\x00' + "x" * 15_000
    await live.perform(ops.Submit(task * 20, role="hanger", id="r"))
    assert (await live.perform(ops.Show("r")))["task"] == task * 20


def test_the_client_imports_only_the_standard_library():
    added = imported_by("from runtime.control import Client, operations") - imported_by("")
    assert added - sys.stdlib_module_names == {"runtime"}


def test_a_runtime_without_a_socket_does_not_import_aiohttp():
    code = "import asyncio, runtime\nasync def main():\n async with runtime.Runtime(): pass\nasyncio.run(main())"
    assert "aiohttp" not in imported_by(code)


async def answers(state_dir):
    with suppress(BeamtreeError):
        return await pid_in(state_dir)


async def test_a_deleted_socket_comes_back_and_open_connections_stay(tmp_path, monkeypatch):
    monkeypatch.setattr(_listeners.Listener, "_check_every", 0.01)
    async with Runtime(state_dir=tmp_path), Client(tmp_path) as connected:
        for _ in range(2):
            (tmp_path / "control.sock").unlink()
            assert await until(lambda: answers(tmp_path)) == os.getpid()
        assert stat.S_IMODE((tmp_path / "control.sock").stat().st_mode) == 0o600
        assert (await connected.perform(ops.Health()))["pid"] == os.getpid()
    assert not (tmp_path / "control.sock").exists()


async def test_a_successors_socket_is_left_alone_for_as_long_as_it_listens(tmp_path):
    first = _listeners.UnixListener(tmp_path)
    (tmp_path / "control.sock").unlink()
    with closing(first), closing(_listeners.UnixListener(tmp_path)) as successor:
        theirs = (tmp_path / "control.sock").stat().st_ino
        for _ in range(3):
            first._restore()
        first.close()
        assert (tmp_path / "control.sock").stat().st_ino == theirs
        successor.socket.accept()[0].close()  # the first one's look at it


async def test_out_of_descriptors_it_says_so_once_and_recovers(tmp_path, monkeypatch, caplog):
    attempts, accept = [], _listeners.Listener._accept
    monkeypatch.setattr(_listeners, "_RETRY_SECONDS", 0.001)
    monkeypatch.setattr(_listeners.Listener, "_accept", lambda self: attempts.append(1) or accept(self))

    async def tried_often():
        return len(attempts) > 20

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    async with Runtime(state_dir=tmp_path):
        assert await pid_in(tmp_path)
        with socket.socket(socket.AF_UNIX) as waiting, _socket.socket_address(tmp_path) as address:
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
            try:
                waiting.connect(address)
                await until(tried_often)
            finally:
                resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        assert await pid_in(tmp_path) == os.getpid()
    [line] = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
    assert "control.cannot_accept" in line
    assert "Too many open files" in line
