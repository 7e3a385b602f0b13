import json
import os
import signal
import socket
import urllib.request
from pathlib import Path

import pytest

from tests.cli.conftest import ROLES
from tests.cli.test_run import wait_for_tool
from tests.support.cli import Project
from tests.support.faultline import answer
from tests.support.waiting import PATIENCE, until_blocking


@pytest.fixture
def systemd(tmp_path_factory):
    path = str(tmp_path_factory.mktemp("sd") / "notify")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(path)
        listener.settimeout(PATIENCE)
        yield listener, os.environ | {"NOTIFY_SOCKET": path, "WATCHDOG_USEC": "300000"}


def hear(listener, message):
    while listener.recv(4096).decode() != message:
        pass


@pytest.mark.slow
def test_it_starts_with_no_config_tells_systemd_serves_http_and_stops(tmp_path, systemd):
    listener, environment = systemd
    project = Project(tmp_path)
    project.config.unlink()
    state = ("--state-dir", "deep/" * 30)
    with project.daemon(*state, "--http", "127.0.0.1:0", env=environment, imports=None) as daemon:
        for message in ("READY=1", "WATCHDOG=1", "WATCHDOG=1"):
            hear(listener, message)
        ready = daemon.wait_log("daemon.ready")
        token = Path(ready["token_in"]).read_text().strip()
        assert token not in daemon.err
        request = urllib.request.Request(ready["url"] + "/v1/models", headers={"Authorization": f"Bearer {token}"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            assert "critic" in [model["id"] for model in json.load(response)["data"]]
        assert "no config file" in project.run("reload", *state).err
        assert project.run("stop", *state).status == 0
        assert project.run("dump", *state).status == 3
        finished = daemon.wait()
    assert (finished.status, finished.out) == (0, "")
    assert [json.loads(line)["event"] for line in finished.err.splitlines()] == [
        "daemon.ready",
        "daemon.reload_rejected",
        "daemon.draining",
        "daemon.stopped",
    ]


@pytest.mark.slow
def test_sighup_reloads_without_dropping_a_run_and_sigterm_drains(project, service):
    with project.daemon() as daemon:
        project.run("run", "hi", "--role", "waiter", "--id", "long", "--detach")
        wait_for_tool(project)
        project.configure(service, ROLES + '[roles.parrot]\nbody = "my_tools:echo"')
        daemon.popen.send_signal(signal.SIGHUP)
        assert daemon.wait_log("daemon.reloaded")["needs_restart"] == []
        assert project.run("run", "polly", "--role", "parrot").out == "polly\n"

        project.configure(service, "[limits]\ndepht = 1\nstepz = 2")
        daemon.popen.send_signal(signal.SIGHUP)
        assert "limits.depht" in daemon.wait_log("daemon.reload_rejected")["problems"][0]
        rejected = project.run("reload")
        assert (rejected.status, rejected.err.count("beamtree: "), rejected.err.count("\n")) == (2, 2, 2)
        assert project.run("run", "polly", "--role", "parrot").out == "polly\n"

        daemon.popen.terminate()
        daemon.wait_log("daemon.draining")
        refused = project.run("run", "late", "--role", "echo")
        assert (refused.status, "stopping" in refused.err) == (1, True)
        project.write("go", "")
        assert daemon.wait().status == 0
    assert "waiter/0" in project.run("dump", "--offline").out
    (project.folder / "waiting").unlink()
    project.configure(service, ROLES)
    assert project.run("run", "hi", "--id", "long").out == answer("hi") + "\n"
    assert not (project.folder / "waiting").exists(), "the tool's result was not kept"


@pytest.mark.slow
def test_a_repeated_signal_ends_a_daemon_whose_loop_is_blocked(project):
    with project.daemon() as daemon:
        project.run("run", "hi", "--role", "freezer", "--id", "frozen", "--detach")
        daemon.wait_log("loop.blocked")
        until_blocking(lambda: daemon.popen.terminate() or daemon.popen.poll() is not None)
        assert daemon.wait().status == 1
        assert "blocked" in daemon.wait_log("daemon.died")["cause"]
    assert "tool freeze" in project.run("dump", "--offline").out


@pytest.mark.slow
def test_a_run_is_cancelled_offline_without_a_step_of_it_or_of_its_neighbours(project):
    with project.daemon():
        for id in ("doomed", "spared"):
            project.run("run", id, "--role", "waiter", "--session", "shared", "--id", id, "--detach")
        until_blocking(lambda: project.run("dump", "--offline").out.count("tool wait_for_go") == 2)
    (project.folder / "waiting").unlink(missing_ok=True)
    assert project.run("cancel", "doomed", "--offline").out == "cancelled run doomed\n"
    assert not (project.folder / "waiting").exists()
    runs = project.run("runs", "--json").json["runs"]
    assert {run["id"]: run["status"] for run in runs} == {"doomed": "cancelled", "spared": "running"}


@pytest.mark.slow
def test_the_roots_death_is_exit_1_and_the_next_daemon_resumes_the_run(project):
    with project.daemon() as daemon, project.start("run", "go", "--role", "idler") as client:
        until_blocking((project.folder / "go.waiting").exists)
        until_blocking(lambda: project.run("kill", "_runtime/_children/0").status == 3)
        assert daemon.wait().status == 1
        assert "restart" in daemon.wait_log("daemon.died")["cause"]
        assert client.wait().status == 3
    id = client.err.split()[-1]
    project.write("go", "")
    with project.daemon():
        until_blocking(lambda: project.run("show", id, "--json").json["output"] == "go")


HANGS_IN_INIT = """
import asyncio
from actors import Actor

class First(Actor):
    trap_exit = True

    async def terminate(self, reason):
        print("first stopped", flush=True)

class Hung(Actor):
    async def init(self):
        print("hung", flush=True)
        await asyncio.Future()
"""


@pytest.mark.slow
def test_sigterm_ends_a_start_that_hangs_and_stops_what_has_started(tmp_path):
    project = Project(tmp_path)
    project.write("hanging.py", HANGS_IN_INIT)
    project.configure(more='[actors]\nfirst = "hanging:First"\nhung = "hanging:Hung"')
    with project.start() as daemon:
        until_blocking(lambda: "hung" in daemon.err)
        daemon.popen.terminate()
        finished = daemon.wait()
    lines = [json.loads(line)["event"] if line.startswith("{") else line for line in finished.err.splitlines()]
    assert (finished.status, lines) == (0, ["hung", "first stopped", "daemon.start_interrupted", "daemon.stopped"])
