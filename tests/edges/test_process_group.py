import asyncio
import os
import pickle
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from actors import Command, ProcessExited, open_process
from tests.support.processes import is_running, survivors

STUBBORN_FAMILY = "trap '' TERM; (sleep 600 & echo $!; wait) & wait"


def shell(script, **options):
    return Command(["sh", "-c", script], pipes=True, **options)


def test_pipes_carry_bytes_both_ways(run):
    async def main():
        async with open_process(Command(["cat"], pipes=True)) as cat:
            cat.stdin.write(b"x" * 300_000)
            cat.stdin.close()
            return await cat.stdout.read(), (await cat.wait()).status

    assert run(main()) == (b"x" * 300_000, 0)


def test_leaving_the_block_kills_grandchildren_and_leaves_no_thread_or_descriptor(run):
    async def main():
        async with open_process(shell(STUBBORN_FAMILY)) as process:
            process.stdin.write(b"never read" * 100_000)
            grandchild = int(await process.stdout.readline())
            assert is_running(grandchild)
        await asyncio.sleep(0)
        return process.pid, grandchild

    def held():
        return threading.active_count(), len(list(Path("/dev/fd").iterdir()))

    run(main())
    before = held()
    assert survivors(*run(main())) == []
    assert held() == before


def test_a_missing_program_is_an_os_error(run):
    async def main():
        async with open_process(Command(["no-such-program"])):
            pass

    with pytest.raises(FileNotFoundError, match="no-such-program"):
        run(main())


async def test_what_a_program_leaves_behind_ends_with_it():
    async with open_process(shell("sleep 600 & echo $!")) as process:
        orphan = int(await process.stdout.readline())
        await process.wait()
        assert survivors(orphan) == []


async def test_the_exit_holds_a_bounded_printable_tail_of_stderr():
    script = r"seq 50000 >&2; head -c 1000000 /dev/zero | tr '\0' x >&2; printf '\n\033[2Jdisk full' >&2; exit 3"
    async with open_process(shell(script)) as process:
        ended = await process.wait()
    assert ended.status == 3
    assert len(ended.stderr) == 20
    assert ended.stderr[-3:] == ("50000", "x" * 2000, "[2Jdisk full")
    assert str(ended).startswith("sh exited with status 3: 49983 | ")
    assert str(pickle.loads(pickle.dumps(ended))) == str(ended)


def test_a_signal_is_named():
    assert str(ProcessExited("db", -signal.SIGSEGV, [])) == "db was killed by SIGSEGV"


async def test_environment_and_folder_are_as_given(tmp_path):
    command = shell('echo "$ONLY-$HOME"; pwd', env={"ONLY": "secret"}, cwd=tmp_path)
    async with open_process(command) as process:
        assert (await process.stdout.read()).decode().split() == ["secret-", str(tmp_path.resolve())]
    assert "secret" not in repr(command)


def test_a_command_line_in_one_string_is_refused():
    with pytest.raises(ValueError, match="must list a program and its arguments"):
        Command("sleep 1")


OWNER = f"""
import asyncio, os, signal, sys
from actors import Command, open_process

async def main():
    async with open_process(Command(["sh", "-c", {STUBBORN_FAMILY!r}], pipes=True)) as process:
        grandchild = int(await process.stdout.readline())
        process.send_signal(signal.SIGTERM)
        if os.fork() == 0:
            sys.stdin.read()
            os._exit(0)
        print(process.pid, grandchild, flush=True)
        await asyncio.Event().wait()

asyncio.run(main())
"""


def test_the_group_ends_after_kill_9_of_its_owner_even_in_mid_shutdown_and_with_a_fork_alive():
    with subprocess.Popen([sys.executable, "-c", OWNER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        try:
            family = [int(pid) for pid in owner.stdout.readline().split()]
            assert [is_running(pid) for pid in family] == [True, True]
        finally:
            os.kill(owner.pid, signal.SIGKILL)
        assert survivors(*family) == []


async def test_a_bare_argv_and_missing_pipes_are_refused_with_the_remedy():
    with pytest.raises(TypeError, match="such as Command"):
        async with open_process(["cat"]):
            pass
    async with open_process(Command(["cat"])) as cat:
        with pytest.raises(RuntimeError, match="pipes=True"):
            cat.stdin.write(b"x")
