import asyncio
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from actors import Command, ProcessExited, open_process
from tests.support.processes import descendants, is_running, survivors
from tests.support.waiting import until

STUBBORN_FAMILY = "trap '' TERM; (sleep 600 & echo $!; wait) & wait"
# One has a group of its own, and one is a daemon: another session, no parent and no environment.
RUNAWAYS = (
    "timeout 600 sh -c 'echo $$; exec sleep 600' & (env -i setsid sh -c 'echo $$; exec sleep 600' &); read line; exit 3"
)

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere only the group is ended")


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


@on_linux
@pytest.mark.parametrize("ending", ["exit", "block", "SIGKILL", "its group is killed", "its group is stopped"])
def test_descendants_that_leave_the_group_have_ended_by_the_time_the_program_has(run, ending):
    async def main():
        async with open_process(shell(RUNAWAYS)) as process:
            runaways = [int(await process.stdout.readline()) for _ in range(2)]
            assert os.getpgid(process.pid) not in map(os.getpgid, runaways)
            if ending == "exit":
                process.stdin.close()
                assert (await process.wait()).status == 3
            elif ending == "SIGKILL":
                process.send_signal(signal.SIGKILL)
                assert (await process.wait()).status == -signal.SIGKILL
            elif ending != "block":
                os.killpg(os.getpgid(process.pid), signal.SIGKILL if "killed" in ending else signal.SIGSTOP)
        return runaways

    before = descendants(os.getpid())
    assert survivors(*run(main()), within=0) == []
    assert set(descendants(os.getpid())) <= set(before)


@on_linux
@pytest.mark.parametrize("with_its_children", [False, True])
def test_descendants_that_leave_the_group_end_after_kill_9_of_the_owner(with_its_children):
    script = f"""
import asyncio
from actors import Command, open_process

async def main():
    async with open_process(Command(["sh", "-c", {RUNAWAYS + "; sleep 600"!r}], pipes=True)) as process:
        print(process.pid, *[int(await process.stdout.readline()) for _ in range(2)], flush=True)
        await asyncio.Event().wait()

asyncio.run(main())
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as owner:
        try:
            family = [int(pid) for pid in owner.stdout.readline().split()]
            assert [is_running(pid) for pid in family] == [True] * 3
            if with_its_children:  # as Ray does to a worker
                os.kill(descendants(owner.pid)[0], signal.SIGKILL)
        finally:
            owner.kill()
    assert survivors(*family) == []


async def test_the_group_ends_if_the_programs_parent_is_killed():
    async with open_process(shell("sleep 600 & echo $PPID $$ $!; wait")) as process:
        parent, *family = map(int, (await process.stdout.readline()).split())
        os.kill(parent, signal.SIGKILL)
        assert (await process.wait()).status == -signal.SIGKILL
        assert survivors(*family) == []


@on_linux
async def test_orphans_are_reaped_while_the_program_runs():
    async with open_process(shell("(true & echo $!); cat")) as process:
        orphan = Path(f"/proc/{int(await process.stdout.readline())}")
        await until(lambda: not orphan.exists())
        assert is_running(process.pid)


@on_linux
async def test_a_signal_reaches_a_program_that_has_left_its_group():
    async with open_process(Command(["setsid", "sh", "-c", "echo; exec sleep 600"], pipes=True)) as process:
        await process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        assert (await process.wait()).status == -signal.SIGTERM


@on_linux
async def test_a_program_gets_its_arguments_and_environment_exactly_and_nothing_else_of_ours(tmp_path):
    env = {"odd.name": "caf\udce9 $HOME\n", "BIG": "x" * 100_000, "BIGGER": "y" * 130_000}
    async with open_process(Command(["cat", Path("/proc/self/environ")], env=env, pipes=True)) as process:
        assert await process.stdout.read() == b"".join(os.fsencode(f"{k}={v}\0") for k, v in env.items())
    async with open_process(shell("ls /proc/$$/fd; grep SigIgn /proc/$$/status")) as process:
        *descriptors, _, ignored = (await process.stdout.read()).split()
    assert (descriptors, int(ignored, 16) & (2**31 - 1)) == ([b"0", b"1", b"2"], 0)


async def test_a_program_is_found_on_its_own_path_and_each_failure_to_start_has_its_cause(tmp_path):
    (tmp_path / "hello").write_text("#!/bin/sh\nexit 9")
    for command, error, cause in [
        (Command(["./hello"], cwd=tmp_path), PermissionError, "./hello"),
        (Command(["true"], cwd=tmp_path / "gone"), FileNotFoundError, "gone"),
        (Command(["echo", "a\0b"]), ValueError, "null"),
    ]:
        with pytest.raises(error, match=cause):
            async with open_process(command):
                pass
    (tmp_path / "hello").chmod(0o755)
    async with open_process(Command(["hello"], env={"PATH": str(tmp_path)})) as process:
        assert (await process.wait()).status == 9


async def test_the_hosts_default_socket_timeout_does_not_end_a_program():
    socket.setdefaulttimeout(0.001)
    try:
        async with open_process(shell("sleep 0.05; exit 4")) as process:
            assert (await process.wait()).status == 4
    finally:
        socket.setdefaulttimeout(None)


def test_a_flood_is_cut_to_its_first_and_last_lines_and_the_rest_is_counted(run):
    lines, dropped = [], []

    async def main():
        flood = shell("seq 300000 >&2")
        async with open_process(flood, on_stderr=lines.append, on_dropped=lambda *n: dropped.append(n)) as process:
            return await process.wait()

    assert run(main()).stderr == tuple(map(str, range(299_981, 300_001)))
    assert lines[:1000] == list(map(str, range(1, 1001)))
    assert len(lines) < 10_000
    assert len(lines) + sum(count for count, _ in dropped) == 300_000
    printed = sum(len(f"{n}\n") for n in range(1, 300_001))
    assert sum(len(line) + 1 for line in lines) + sum(size for _, size in dropped) == printed


async def test_a_listener_that_does_not_ask_for_drops_hears_every_line():
    lines = []
    async with open_process(shell("seq 20000 >&2"), on_stderr=lines.append) as process:
        await process.wait()
    assert lines == list(map(str, range(1, 20_001)))


async def test_clearing_stderr_parts_one_job_from_the_next():
    lines = []
    async with open_process(shell("printf one >&2; echo; read _; echo two >&2"), on_stderr=lines.append) as process:
        await process.stdout.readline()
        process.clear_stderr()
        assert (lines, process.stderr) == (["one"], ())
        process.stdin.close()
        assert (await process.wait()).stderr == ("two",)
