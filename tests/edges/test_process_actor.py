import asyncio
import itertools
import os
import signal
import subprocess

import pytest

from actors import KILLED, NORMAL, SHUTDOWN, Command, ProcessActor, ProcessExited, StartFailed
from registry import Key, Registry
from supervisors import ChildSpec, DynamicSupervisor, start_child, supervise, terminate_child
from tests.support.processes import descendants, survivors

KEY = Key("app", "program", 0)


class Shell(ProcessActor):
    def __init__(self, script):
        super().__init__(Command(["sh", "-c", script], pipes=True))

    async def read(self):
        return (await self.process.stdout.readline()).decode().strip()

    async def write(self, line):
        self.process.stdin.write(f"{line}\n".encode())


@pytest.fixture
def registry():
    return Registry()


@pytest.fixture
async def root(registry):
    async with supervise(DynamicSupervisor.spec(Key("app", "root", 0)), registry) as root:
        yield root


async def test_a_program_that_dies_takes_its_group_along_and_is_restarted(root, registry):
    ref = await start_child(root, ChildSpec(Shell, KEY, ("sleep 600 & echo $!; wait",)))
    grandchild = int(await ref.call(Shell.read))
    os.kill(first := registry.snapshot(KEY).extras["pid"], signal.SIGKILL)
    assert str(await ref.wait()) == "error: ProcessExited: sh was killed by SIGKILL"
    assert survivors(grandchild) == []
    assert int(await registry.via(KEY, Shell).call(Shell.read)) != grandchild
    snapshot = registry.snapshot(KEY)
    assert snapshot.restarts == 1
    assert snapshot.extras["pid"] != first


async def test_the_exit_reason_holds_the_status_and_the_last_of_stderr(root):
    script = "read line; echo $line >&2; exit 7"
    ref = await start_child(root, ChildSpec(Shell, KEY, (script,), restart="temporary"))
    await ref.cast(Shell.write, "port in use")
    error = (await ref.wait()).exception
    assert isinstance(error, ProcessExited)
    assert (error.status, error.stderr) == (7, ("port in use",))


async def test_status_zero_is_a_normal_exit(root):
    ref = await start_child(root, ChildSpec(ProcessActor, KEY, (Command(["true"]),), restart="transient"))
    assert await ref.wait() == NORMAL


async def test_a_missing_program_fails_the_start(root):
    with pytest.raises(StartFailed, match=r"FileNotFoundError.*no-such-program"):
        await start_child(root, ChildSpec(ProcessActor, KEY, (Command(["no-such-program"]),)))


async def test_a_shutdown_lets_the_program_finish(root, tmp_path, caplog):
    script = f"trap 'echo saved > {tmp_path}/state; exit 1' TERM; echo; while :; do sleep 0.01; done"
    ref = await start_child(root, ChildSpec(Shell, KEY, (script,)))
    await ref.call(Shell.read)
    await terminate_child(root, KEY)
    assert await ref.wait() == SHUTDOWN
    assert (tmp_path / "state").read_text() == "saved\n"
    assert caplog.records == []


@pytest.mark.parametrize("shutdown", [0.05, "brutal_kill"])
def test_a_group_that_ignores_sigterm_is_killed(run, shutdown):
    async def main():
        script = "trap '' TERM; sleep 600 & echo $$ $!; wait"
        async with supervise(ChildSpec(Shell, KEY, (script,), shutdown=shutdown)) as ref:
            family = map(int, (await ref.call(Shell.read)).split())
        return await ref.wait(), family

    reason, family = run(main())
    assert reason == KILLED
    assert survivors(*family) == []


async def test_a_kill_at_any_moment_of_the_start_leaves_no_process(root, registry, monkeypatch):
    started, popen = [], subprocess.Popen

    def noting(argv, **options):
        process = popen(argv, **options)
        started.extend([process] * (argv[0] != "ps"))
        return process

    monkeypatch.setattr(subprocess, "Popen", noting)
    spec = ChildSpec(Shell, KEY, ("sleep 600",), restart="temporary")
    for moment, turns in itertools.product(("guarded", "running"), range(0, 8, 2)):
        started.clear()
        starting = asyncio.create_task(start_child(root, spec))
        while not (started and (moment == "guarded" or descendants(started[0].pid)[1:])):
            await asyncio.sleep(0)
        ref = registry.lookup(KEY)
        for _ in range(turns):
            await asyncio.sleep(0)
        family = descendants(started[0].pid)
        ref.kill()
        await asyncio.gather(starting, ref.wait(), return_exceptions=True)
        assert [process.wait(10) for process in started] == [-signal.SIGKILL]
        assert survivors(*family, within=0) == []
