"""The protocol's own reference server, over HTTP, under a real daemon. It needs npm, and fails without it."""

import os
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.cli import Project
from tests.support.faultline import Faultline
from tests.support.waiting import until_blocking

PACKAGE, VERSION = "@modelcontextprotocol/server-everything", "2026.8.31"

# The server takes a port but no host, and would listen on every interface.
ON_LOOPBACK = """
const { Server } = require("node:net");
const listen = Server.prototype.listen;
Server.prototype.listen = function (port) {
  return listen.call(this, Number(port), "127.0.0.1", () => console.log(`bound to ${this.address().port}.`));
};
"""

ROLES = """
[mcp.everything]
url = "http://127.0.0.1:{port}/mcp"

[roles.clerk]
tools = ["everything.echo", "everything.simulate-research-query"]
"""


@pytest.fixture
def server(tmp_path):
    (folder := tmp_path / "npm").mkdir()
    quietly = ["--no-package-lock", "--ignore-scripts", "--no-audit", "--no-fund", "--loglevel=error"]
    subprocess.run(["npm", "install", "--prefix", folder, *quietly, f"{PACKAGE}@{VERSION}"], check=True)
    (folder / "loopback.cjs").write_text(ON_LOOPBACK)
    command = ["node", "--require", "./loopback.cjs", f"node_modules/{PACKAGE}/dist/index.js", "streamableHttp"]

    @contextmanager
    def serving(port=0):
        log, env = folder / "log", {"PATH": os.environ["PATH"], "PORT": str(port)}
        with log.open("w") as out, subprocess.Popen(command, cwd=folder, env=env, stdout=out) as process:
            try:
                until_blocking(lambda: "bound to" in log.read_text() or process.poll() is not None)
                assert process.poll() is None, "the server did not start"
                yield int(log.read_text().split("bound to ")[1].split(".")[0])
            finally:
                process.kill()

    return serving


@pytest.mark.slow
def test_the_next_call_works_after_it_restarts(server, tmp_path):
    project = Project(tmp_path)
    with Faultline(tool_rounds=1, record=10) as model, ExitStack() as stack:

        def echo():
            assert project.run("run", "Say something", "--role", "clerk").status == 0
            request = model.requests()[-1]["body"]
            assert [each["function"]["name"] for each in request["tools"]] == ["everything_echo"]
            return request["messages"][-1]["content"]

        with server() as port:
            project.configure(model, ROLES.format(port=port))
            daemon = stack.enter_context(project.daemon())
            assert (before := echo()).startswith("Echo: ")
        with server(port):
            assert echo() == before
        assert daemon.wait_log("mcp.tool_left_out")["tool"] == "simulate-research-query"
