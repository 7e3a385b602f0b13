"""MCP servers, as real processes over stdio and HTTP."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from structlog.testing import capture_logs

from runtime import Role, Runtime
from runtime._keys import system_key
from runtime.errors import BeamtreeError, UsageError
from runtime.testing import ScriptedModel, tool_call
from runtime.tools import McpSettings, ToolResult
from runtime.tools._tool import VALID_NAME
from tests.support.forks import python
from tests.support.processes import is_running
from tests.support.waiting import until
from tests.tools.harness import CONTEXT, pids_in, running

SERVER = [sys.executable, str(Path(__file__).parents[1] / "support" / "mcp_server.py")]
THREE = ToolResult("3")


def stdio(**options):
    return {"desk": McpSettings(command=SERVER, **options)}


def snapshot(bench):
    return bench.registry.snapshot(system_key("mcp.desk"))


@contextmanager
def http_server(port=0):
    with socket.create_server(("127.0.0.1", port)) as listener:
        port, fd = listener.getsockname()[1], listener.fileno()
        process = subprocess.Popen([*SERVER, "--http", str(fd)], pass_fds=[fd])
    with process:
        try:
            yield port
        finally:
            process.kill()


async def test_a_stdio_server_is_a_source_of_tools(monkeypatch):
    monkeypatch.setenv("SHARED", "shared-secret")
    monkeypatch.setenv("PRIVATE", "ours")
    settings = stdio(env={"MODE": "test"}, pass_env="SHARED", idempotent=["add", "p*"], approval="die", timeout="1m")
    async with running(settings) as bench:
        tools = await bench.toolbox.resolve(["desk.*", "desk.add"])
        add = tools["desk_add"]
        assert (add.schema.description, add.schema.parameters["required"]) == ("Add two numbers.", ["a", "b"])
        assert [name for name in tools if tools[name].idempotent] == ["desk_add", "desk_pid", "desk_picture"]
        assert ([name for name in tools if tools[name].approval], add.timeout) == (["desk_die"], 60)

        assert not any(tool.serial for tool in tools.values())
        for serial, expected in [(True, list(tools)), (["n*", "die"], ["desk_note", "desk_die"])]:
            await bench.toolbox.reconfigure({"desk": McpSettings(**settings["desk"].model_dump() | {"serial": serial})})
            assert [tool.name for tool in (await bench.toolbox.resolve(["desk.*"])).values() if tool.serial] == expected

        assert all(VALID_NAME.fullmatch(name) for name in tools)
        odd = [await bench.toolbox.run(tool, "", CONTEXT) for tool in list(tools.values())[-3:]]
        assert [result.text for result in odd] == ["dotted", "plain", "long"]

        sums = await asyncio.gather(*(bench.call("desk.add", a=n, b=1) for n in range(50)))
        assert [int(result.text) for result in sums] == list(range(1, 51))
        assert (await bench.call("desk.add", a="one", b=2)).is_error
        assert "should be an object" in add.check("[]")
        assert (await bench.call("desk.picture")).text == "A dot.\n[image/png image, not shown]"

        seen = [(await bench.call("desk.variable", name=name)).text for name in ("MODE", "SHARED", "PRIVATE")]
        assert seen == ["test", "shared-secret", "unset"]
        refusal = await bench.call("desk.refuse", why="bad key shared-secret")
        assert (refusal.is_error, refusal.text.endswith("bad key [hidden]")) == (True, True)

        for spec, remedy in [("desk.ad", "did you mean 'add'"), ("dsek.*", "did you mean 'desk'")]:
            with pytest.raises(UsageError, match=remedy):
                await bench.toolbox.resolve([spec])
        pid = snapshot(bench).extras["pid"]
        assert is_running(pid)
    assert not is_running(pid)


@pytest.mark.slow
async def test_a_death_in_mid_call_gives_an_error_no_replay_and_a_restart(tmp_path):
    async with running(stdio(idempotent=True)) as bench:
        result = await bench.call("desk.die", effects=str(tmp_path / "effects"))
        assert result.is_error
        assert "outcome unknown: MCP server 'desk' went away in mid-call" in result.text
        assert "exited with status 3" in result.text
        assert await bench.call("desk.add", a=1, b=2) == THREE
        assert (snapshot(bench).restarts, (tmp_path / "effects").read_text()) == (1, "effect\n")


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["dies while idle", "its actor is killed", "hangs"])
async def test_a_server_is_restarted_when_it(fault):
    async with running(stdio()) as bench:
        pid = int((await bench.call("desk.pid")).text)
        if fault == "dies while idle":
            os.kill(pid, signal.SIGKILL)
        elif fault == "its actor is killed":
            call = asyncio.create_task(bench.call("desk.hang"))
            await bench.call("desk.pid")
            bench.registry.lookup(system_key("mcp.desk")).kill()
            assert "outcome unknown" in (await call).text
        else:
            await bench.toolbox.reconfigure(stdio(timeout=0.1, start_timeout=0.1))
            os.kill(pid, signal.SIGSTOP)
            assert "timed out" in (await bench.call("desk.pid")).text
            await until(lambda: not is_running(pid))
            await bench.toolbox.reconfigure(stdio())
        await until(lambda: snapshot(bench).restarts and snapshot(bench).status == "idle")
        assert not is_running(pid)
        assert await bench.call("desk.add", a=1, b=2) == THREE


@pytest.mark.slow
async def test_a_reload_restarts_only_the_servers_that_need_it():
    async with running() as bench:
        await bench.toolbox.reconfigure(stdio())
        (held,) = (await bench.toolbox.resolve(["desk.pid"])).values()
        first = await bench.toolbox.run(held, "", CONTEXT)

        await bench.toolbox.reconfigure(stdio(timeout=0.1))
        assert "outcome unknown: it timed out after 0.1 s" in (await bench.call("desk.hang")).text
        assert await bench.toolbox.run(held, "", CONTEXT) == first

        await bench.toolbox.reconfigure(stdio(approval="dei"))
        with pytest.raises(UsageError, match=r"mcp.desk.approval: .* did you mean 'die'"):
            await bench.toolbox.resolve(["desk.*"])

        await bench.toolbox.reconfigure(stdio(env={"A": "b"}))
        assert int((await bench.toolbox.run(held, "", CONTEXT)).text) != int(first.text)
        assert not is_running(int(first.text))

        await bench.toolbox.reconfigure({})
        assert snapshot(bench) is None
        assert "was not run: MCP server 'desk' is no longer" in (await bench.toolbox.run(held, "", CONTEXT)).text


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"command": "no-such-program"}, "No such file or directory: 'no-such-program'"),
        ({"command": ["python", "-m", "no_such_server"]}, "exited with status 1: .*No module named no_such_server"),
        ({"command": ["sh", "-c", "echo banner; cat >/dev/null"], "start_timeout": 0.2}, "not answer within 0.2 s"),
        ({"command": ["sh", "-c", "echo bad $KEY >&2; exit 2"], "env": {"KEY": "s3cret-key"}}, r"2: bad \[hidden\]"),
        ({"command": "cat", "pass_env": "NEVER_SET"}, "the environment variable NEVER_SET is not set"),
    ],
)
async def test_a_server_that_cannot_start_fails_only_its_users_with_the_cause(settings, cause):
    async with running({"desk": McpSettings(**settings)}) as bench:
        with pytest.raises(BeamtreeError, match=f"MCP server 'desk' is unavailable: .*{cause}") as caught:
            await bench.toolbox.resolve(["desk.*"])
        assert caught.value.kind == "mcp_unavailable"
        await until(lambda: snapshot(bench).restarts)
        assert await bench.call("operator:add", a=1, b=2) == THREE


@pytest.mark.slow
async def test_a_server_starts_in_the_configs_folder_and_is_used_once_it_can_start(tmp_path):
    async with running({"desk": McpSettings(command=[sys.executable, "late.py"])}, tmp_path) as bench:
        with pytest.raises(BeamtreeError, match=r"late\.py"):
            await bench.toolbox.resolve(["desk.*"])
        (tmp_path / "late.py").symlink_to(SERVER[1])
        await until(lambda: snapshot(bench).status == "idle")
        assert await bench.call("desk.add", a=1, b=2) == THREE


@pytest.mark.slow
async def test_an_http_server_gets_its_headers_and_may_die_and_come_back(monkeypatch, tmp_path):
    monkeypatch.setenv("DESK_KEY", "s3cret-key\n")
    monkeypatch.setenv("DESK_TEAM", "blue")
    with http_server() as port:
        url = f"http://127.0.0.1:{port}"
        desk = McpSettings(url=f"{url}/mcp", api_key_env="DESK_KEY", headers_env={"X-Team": "DESK_TEAM"})
        async with running({"desk": desk, "astray": McpSettings(url=f"{url}/wrong")}) as bench:
            assert (await bench.call("desk.header", name="authorization")).text == "Bearer s3cret-key"
            assert (await bench.call("desk.header", name="x-team")).text == "blue"
            with pytest.raises(BeamtreeError, match="HTTP 404"):
                await bench.toolbox.resolve(["astray.*"])

            assert "outcome unknown" in (await bench.call("desk.die", effects=str(tmp_path / "effects"))).text
            down = await bench.call("desk.add", a=1, b=2)
            assert down.text.startswith("desk_add was not run: MCP server 'desk' is unavailable: ConnectError")
            with http_server(port):
                await until(lambda: snapshot(bench).status == "idle")
                assert await bench.call("desk.add", a=1, b=2) == THREE
            assert "was not run" in (await bench.call("desk.add", a=1, b=2)).text
    assert (tmp_path / "effects").read_text() == "effect\n"


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
async def test_a_stubborn_server_and_its_children_never_outlive_us(tmp_path, pytestconfig, ending):
    script = f"""
import asyncio, signal
from runtime.tools import McpSettings
from tests.support.processes import is_running
from tests.tools.harness import running

async def main():
    async with running({{"desk": McpSettings(command={SERVER!r})}}) as bench:
        await bench.call("desk.dig_in", marker={str(tmp_path / "pids")!r})

signal.signal(signal.SIGINT, signal.default_int_handler)
asyncio.run(main())
"""
    with python("-c", script, cwd=pytestconfig.rootpath) as host:
        try:
            pids = await pids_in(tmp_path / "pids")
            assert all(map(is_running, pids))
        finally:
            host.send_signal(ending)
    await until(lambda: not any(map(is_running, pids)))


@pytest.mark.slow
async def test_the_reference_time_server_works(tmp_path):
    """It is installed apart, since it pins its own version of the SDK."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-cache"]
    subprocess.run([*install, "--python", tmp_path / "bin" / "python", "mcp-server-time"], check=True)
    command = ["bin/mcp-server-time", "--local-timezone", "UTC"]
    async with running({"time": McpSettings(command=command)}, tmp_path) as bench:
        assert list(await bench.toolbox.resolve(["time.*"])) == ["time_get_current_time", "time_convert_time"]
        noon = await bench.call("time.convert_time", source_timezone="UTC", time="12:00", target_timezone="Asia/Tokyo")
        assert "T21:00:00+09:00" in json.loads(noon.text)["target"]["datetime"]
        assert (await bench.call("time.get_current_time", timezone="Mars/Olympus")).is_error


def test_the_sdk_is_not_imported_until_a_server_needs_it():
    code = "import sys; from runtime.tools import Toolbox; sys.exit('mcp' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.slow
async def test_a_resumed_agent_waits_for_a_server_that_starts_late_and_a_new_one_does_not(tmp_path):
    ready = tmp_path / "ready"
    command = ["sh", "-c", 'test -e "$0" && exec "$@"', str(ready), *SERVER]
    setup = {
        "state_dir": tmp_path / "state",
        "model": ScriptedModel([tool_call("desk_add", a=1, b=2), lambda request: request.messages[-1].text]),
        "roles": {"clerk": Role(tools=["desk.add"])},
        "mcp": {"desk": McpSettings(command=command, approval=["add"])},
    }
    ready.touch()
    async with Runtime(**setup) as rt:
        await anext((await rt.submit("add", role="clerk", id="r")).events(["approval_requested"]))
    ready.unlink()
    async with Runtime(**setup) as rt:
        assert (await rt.run("new", role="clerk")).error.kind == "mcp_unavailable"
        await until(lambda: any(each.status == "misconfigured" for each in rt.registry.snapshots()))
        await (run := await rt.attach("r")).approve()
        ready.touch()
        assert (await run.result()).output == "3"


@pytest.mark.slow
async def test_a_server_on_this_machine_is_not_reached_through_a_proxy(monkeypatch):
    with socket.socket() as proxy, http_server() as port:
        proxy.bind(("127.0.0.1", 0))  # bound, but not listening
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        async with running({"desk": McpSettings(url=f"http://127.0.0.1:{port}/mcp")}) as bench:
            assert await bench.call("desk.add", a=1, b=2) == THREE


@pytest.mark.slow
async def test_a_dying_servers_last_lines_are_shown_only_to_the_one_call_that_it_had():
    async with running(stdio()) as bench:
        assert "status 3: no disk" in (await bench.call("desk.say", words="no disk", then_die=True)).text
        await bench.call("desk.say", words="card 4111")
        with capture_logs() as logs:
            crash = (await bench.call("desk.say", words="no disk", then_die=True)).text
            await until(lambda: any("no disk" in each.get("reason", "") for each in logs))
    assert ("exited with status 3" in crash, "4111" in crash) == (True, False)


@pytest.mark.slow
async def test_a_servers_flood_on_either_stream_is_dropped_and_counted():
    chatter = json.dumps({"jsonrpc": "2.0", "method": "notifications/message", "params": {"level": "info", "data": ""}})
    flood = f"yes . | head -n 200000 >&2; yes . | head -n 200000; yes '{chatter}' | head -n 2000; exec \"$@\""
    with capture_logs() as logs:
        async with running({"desk": McpSettings(command=["sh", "-c", flood, "sh", *SERVER])}) as bench:
            assert await bench.call("desk.add", a=1, b=2) == THREE
    logged = sum(each["event"] == "mcp.output" for each in logs)
    assert logged + sum(each["lines"] for each in logs if each["event"] == "mcp.output_dropped") == 402_000
    assert logged < 20_000


@pytest.mark.slow
async def test_a_message_past_the_limit_ends_the_connection(monkeypatch):
    monkeypatch.setattr("runtime.tools._mcp.connection._MAX_MESSAGE_BYTES", 100_000)
    async with running({"desk": McpSettings(command=["sh", "-c", "head -c 200000 /dev/zero; sleep 60"])}) as bench:
        with pytest.raises(BeamtreeError, match="a message of more than 100,000 bytes"):
            await bench.toolbox.resolve(["desk.*"])
