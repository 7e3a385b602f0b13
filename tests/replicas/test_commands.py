"""The commands, on daemons that share a state folder."""

import json
import signal
import subprocess
from contextlib import ExitStack

import pytest

from tests.support.cli import Project
from tests.support.waiting import until_blocking

CODE = """
import pathlib
from runtime import Context

def pay(task: str) -> None:
    with pathlib.Path("payments").open("a") as file:
        print(task, file=file)

async def order(task: str, ctx: Context) -> str:
    await ctx.step(pay, task)
    return f"{task}: {await ctx.receive(prompt='Which size?')}"
"""


@pytest.mark.postgres
@pytest.mark.timeout(180)
def test_the_commands_carry_on_through_another_replica_and_say_which_they_reached(tmp_path, url):
    project = Project(tmp_path)
    project.write("orders.py", CODE)
    project.configure(None, '[journal]\nurl_env = "JOURNAL_URL"\nlease = 2\n[roles.order]\nbody = "orders:order"')
    project.config.write_text(project.config.read_text().replace("[runtime]", "[runtime]\ndrain = 1"))

    def reached():
        tree = project.run("dump", "--json").json
        return next(each["pid"] for each in tree["replicas"] if each["name"] == tree["replica"])

    def asking():
        return [each["id"] for each in project.run("runs", "--status", "waiting", "--json").json["runs"]]

    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        patch.setenv("JOURNAL_URL", url)
        started = [stack.enter_context(project.start("serve")) for _ in range(4)]
        daemons = {each.wait_log("daemon.ready")["pid"]: each.popen for each in started}
        reloaded = project.run("reload").out.splitlines()
        assert sorted(reloaded) == sorted(f"pid {pid}: reloaded the config" for pid in daemons)

        run = stack.enter_context(project.start("run", "hat", "--role", "order"))
        batch = stack.enter_context(project.start("batch", project.write("tasks", "cap\nbag\n"), "--role", "order"))
        chat = stack.enter_context(project.start("chat", "--role", "order", stdin=subprocess.PIPE))
        chat.popen.stdin.write(b"tie\n")
        chat.popen.stdin.flush()
        until_blocking(lambda: len(asking()) == 4)

        with project.start("dump", "--watch", "--json") as watch:
            until_blocking(lambda: watch.out)
            (killed := daemons.pop(reached())).kill()
            until_blocking(lambda: len({json.loads(line)["replica"] for line in watch.out.split("\n")[:-1]}) == 2)
        until_blocking(lambda: not list(project.state_dir.glob(f"control-{killed.pid}-*")))
        assert project.run("dump", "--pid", killed.pid).status == 3
        until_blocking(lambda: chat.err.count("Which size?") == 2)

        (paused := daemons.pop(reached())).send_signal(signal.SIGSTOP)
        assert f"pid {paused.pid} is not ready" in project.run("dump").err
        until_blocking(lambda: chat.err.count("Which size?") == 3)
        paused.kill()

        stopped = project.run("stop", "--pid", drained := reached())
        assert stopped.out == f"pid {drained}: the daemon has stopped\n"
        assert "not reached" in stopped.err
        assert daemons.pop(drained).wait() == 0
        until_blocking(lambda: chat.err.count("Which size?") == 4)

        chat.popen.stdin.write(b"small\n")
        chat.popen.stdin.close()
        assert chat.wait().out == "tie: small\n"
        for id in asking():
            assert project.run("send", "large", "--run", id).status == 0
        assert run.wait().out == "hat: large\n"
        assert [each["output"] for each in batch.wait().json_lines] == ["cap: large", "bag: large"]
        assert sorted((tmp_path / "payments").read_text().split()) == ["bag", "cap", "hat", "tie"]

        [last] = daemons
        assert project.run("stop").out == f"pid {last}: the daemon has stopped\n"
        project.configure()
        assert "had its journal in postgresql://" in project.run("runs").err
