"""A role whose agent is another program."""

import asyncio
import os
import sys

import pytest
from pydantic import BaseModel, ValidationError

from runtime import Attachment, Limits, Role, Runtime, Team
from runtime.config import ConfigError
from runtime.errors import UsageError
from runtime.providers import ProviderSettings
from runtime.testing import ScriptedModel, fault, tool_call
from tests.support.agents import Gate, dumped, results_in, task_of
from tests.support.cli import Project
from tests.support.deployments import deployed
from tests.support.media import png
from tests.support.processes import is_running, survivors
from tests.support.waiting import until, until_blocking

# Asks the model about its task, and then about each answer but "done". A socket is much quicker to import than an SDK.
CLIENT = r"""
import os, socket, sys
address, path = os.environ["OPENAI_BASE_URL"].removeprefix("http://").split("/", 1)
said = sys.stdin.read().strip().replace("\n", " ")
while True:
    body = '{"model": "any", "messages": [{"role": "user", "content": "%s"}]}' % said
    head = f"POST /{path}/chat/completions HTTP/1.0\r\nhost: {address}\r\ncontent-length: {len(body)}\r\n"
    with socket.create_connection(address.split(":")) as server:
        server.sendall(f"{head}authorization: Bearer {os.environ['OPENAI_API_KEY']}\r\n\r\n{body}".encode())
        said = server.makefile().read().partition('"content":"')[2].partition('"')[0]
    if not said.startswith("again"):
        sys.exit(print(said))
"""


def shell(script, **options):
    return Role(command=["sh", "-c", script], **options)


def client(**options):
    return Role(command=[sys.executable, "-SI", "-c", CLIENT], **options)


async def outcome(role, task="Hello", *, limits=None, runtime=None, **options):
    async with Runtime(roles={"legacy": role}, limits=limits, **runtime or {}) as rt:
        return await rt.run(task, role="legacy", **options)


async def agents_when(rt, condition):
    async def agents_as_expected():
        rows = [row for row in await dumped(rt) if "task_id" in row]
        return condition(rows) and rows

    return await until(agents_as_expected)


async def test_the_task_is_on_stdin_and_the_answer_on_stdout(deployment, faultline):
    roles = {"echo": shell("cat; echo; echo noise >&2"), "asks": client(model="main/m")}
    task = "é \0 $(date)\n" * 30_000 + "end"  # more than a pipe holds
    async with deployed(providers={"main": ProviderSettings(**faultline.provider())}, roles=roles) as rt:
        assert await rt.ask("echo", task) == task
        result = await rt.run("Hello", role="asks")
    assert (result.output[:6], result.usage.output_tokens) == ("w0 w1 ", 50)


async def test_a_program_need_not_read_its_task_and_bytes_that_are_no_text_stay_visible():
    assert (await outcome(shell(r"printf 'caf\351\n'"), "x" * 500_000)).output == r"caf\xe9"


async def test_a_program_gets_the_environment_without_any_of_our_keys(monkeypatch):
    secrets = ["LLM_KEY", "ACME_KEY", "GATE", "OPENAI_API_KEY", "ANTHROPIC_AUTH_TOKEN", "OPENAI_ADMIN_KEY"]
    for name in [*secrets, "SEARCH_KEY"]:
        monkeypatch.setenv(name, f"secret-of-{name}")
    for name, value in {"COPY": "Bearer secret-of-LLM_KEY", "OWN": "its own", "no_proxy": "intranet"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("OPENAI_API_BASE", "http://localhost:1/v1")
    providers = {
        "a": ProviderSettings(api_key_env="LLM_KEY", account_keys_env={"acme": "ACME_KEY"}, headers_env={"X": "GATE"}),
        "b": ProviderSettings(api_key_env="SEARCH_KEY"),
    }
    role = shell("env", env={"MODE": "test"}, pass_env=["SEARCH_KEY"])
    result = await outcome(role, runtime={"providers": providers}, account="acme")
    env = dict(line.partition("=")[::2] for line in result.output.split("\n"))
    assert [name for name, value in env.items() if "secret-of" in value] == ["SEARCH_KEY"]
    assert (env["OWN"], env["MODE"], env["no_proxy"]) == ("its own", "test", "intranet,127.0.0.1")
    assert (env["BEAMTREE_RUN"], env["BEAMTREE_ACCOUNT"]) == (result.id, "acme")
    assert env["OPENAI_API_KEY"] == env["ANTHROPIC_API_KEY"] == "[hidden]"
    assert env["OPENAI_API_BASE"] == env["OPENAI_BASE_URL"] != os.environ["OPENAI_API_BASE"]


async def test_a_run_is_refused_while_a_variable_that_it_needs_is_not_set():
    with pytest.raises(UsageError, match="pass_env names NO_SUCH_VARIABLE, which is not set"):
        await outcome(shell("true", pass_env="NO_SUCH_VARIABLE"))


async def test_a_failure_restarts_the_program_and_then_has_the_end_of_its_stderr_without_the_token(tmp_path):
    script = 'echo "$OPENAI_API_KEY" >> tokens; seq 1000000000000 1000000000500 | xargs -n 9 >&2'
    role = shell(f'{script}; echo "bad key $OPENAI_API_KEY" >&2; exit 3', cwd=tmp_path)
    result = await outcome(role, limits=Limits(crashes_per_step=1), runtime={"state_dir": tmp_path / "state"})
    assert (result.error.kind, result.output) == ("crashed", None)
    assert "sh exited with status 3: ..." in result.error.message
    assert result.error.message.endswith("1000000000500 | bad key [hidden]")
    first, second = (tmp_path / "tokens").read_bytes().split()
    stored = b"".join(each.read_bytes() for each in (tmp_path / "state").iterdir() if each.is_file())
    assert (first != second, b"bad key" in stored, first in stored, second in stored) == (True, True, False, False)


async def test_too_much_output_is_a_failure_and_is_never_cut():
    limits = Limits(command_output_bytes=5)
    assert (await outcome(shell("printf 12345"), limits=limits)).output == "12345"
    result = await outcome(Role(command="yes"), limits=limits)
    assert (result.error.kind, result.output) == ("too_large", None)
    assert "raise limits.command_output_bytes" in result.error.message


class Verdict(BaseModel):
    guilty: bool


async def test_an_answer_is_checked_against_its_schema():
    async with Runtime(roles={"echo": Role(command="cat")}) as rt:
        assert await rt.ask("echo", '{"guilty": true}', output=Verdict) == Verdict(guilty=True)
        assert (await rt.run("Guilty.", role="echo", output=Verdict)).error.kind == "invalid_output"


async def test_what_a_command_cannot_be_given_is_not_dropped_in_silence():
    result = await outcome(Role(command="cat"), attachments=[Attachment(png(), "image/png")], instructions="Be brief.")
    [warning] = result.warnings
    assert warning == "legacy/0 is a command, so it was given the task's text without its attachments and instructions"


async def test_a_provider_s_final_error_ends_the_program_with_no_restart(tmp_path):
    role = Role(command=["sh", "-c", 'echo $$ >> pids; "$@"; sleep 600', "sh", *client().command], cwd=tmp_path)
    result = await outcome(role, runtime={"model": ScriptedModel([fault("out_of_money")])})
    [pid] = (tmp_path / "pids").read_text().split()
    assert (result.error.kind, survivors(int(pid))) == ("out_of_money", [])


@pytest.mark.virtual_time
async def test_virtual_time_does_not_skip_ahead_of_a_program():
    assert (await outcome(Role(command="cat", timeout="1h"))).output == "Hello"


@pytest.mark.parametrize("end", ["completed", "cancelled"])
async def test_a_program_and_its_descendants_end_with_its_run(end, tmp_path):
    script = "setsid sleep 600 & echo $$ $! > new; mv new pids; " + ("echo done" if end == "completed" else "wait")
    async with Runtime(roles={"legacy": shell(script, cwd=tmp_path)}) as rt:
        run = await rt.submit("Hello", role="legacy")
        await until((tmp_path / "pids").exists)
        pids = [int(each) for each in (tmp_path / "pids").read_text().split()]
        if end != "completed":
            await agents_when(rt, lambda rows: rows[0].get("pid") == pids[0])
            await run.cancel()
        assert (await run.result()).status == end
        assert await asyncio.to_thread(survivors, *pids) == []


async def test_a_role_s_timeout_ends_its_program():
    async with Runtime(roles={"legacy": Role(command="sleep 600", timeout=0.05)}, limits=Limits(commands=1)) as rt:
        for _ in range(2):
            assert (await rt.run("Hello", role="legacy")).status == "timed_out"


async def test_no_more_programs_run_at_once_than_the_limit_and_the_rest_take_turns(tmp_path):
    os.mkfifo(tmp_path / "go")
    role = shell('task=$(cat); test "$task" != first || cat go; echo "$task" >> order', cwd=tmp_path)
    async with Runtime(roles={"legacy": role}, limits=Limits(commands=1)) as rt:
        runs = []
        for task in ("first", "cancelled", "second", "third"):
            runs.append(await rt.submit(task, role="legacy"))
            await agents_when(rt, lambda rows: sum("pid" in x or x["status"] == "queued" for x in rows) == len(runs))
        rows = await agents_when(rt, bool)
        assert sum("pid" in row for row in rows) == 1
        assert {row["waiting_on"] for row in rows if "pid" not in row} == {
            "room for its command (limits.commands is 1)"
        }
        await runs[1].cancel()
        await asyncio.to_thread((tmp_path / "go").write_text, "")
        await asyncio.gather(*(run.result() for run in runs))
    assert (tmp_path / "order").read_text().split() == ["first", "second", "third"]


async def test_a_foreign_agent_sits_in_a_team_and_a_higher_layer_suppresses_it():
    """Its first call is under way when the token arrives, and its second is never sent."""
    asked = Gate()

    async def respond(request):
        if "You lead" in request.system:
            await asked.reached()
            return "Stop. [[SUPPRESS:@legacy:too costly]]"
        if request.system:
            return "Native."
        await asked()
        return "again"

    roles = {"legacy": client(), "native": Role(prompt="You help."), "boss": Role(prompt="You lead.", level=20)}
    async with Runtime(model=ScriptedModel(respond), roles=roles) as rt:
        with rt.events(["suppression_created"]) as suppressed:
            run = await rt.submit("Hello", team=Team(roles=["legacy", "native", "boss"]))
            await anext(suppressed)
        [pid] = [row["pid"] for row in await dumped(rt) if "pid" in row]
        asked.open()
        result = await run.result()
        assert await asyncio.to_thread(survivors, pid) == []
    assert {each.role: each.status for each in result.members} == {
        "legacy": "suppressed",
        "native": "completed",
        "boss": "completed",
    }
    assert (asked.arrivals, "Native." in result.output) == (1, True)


async def test_a_suppressed_program_does_not_keep_out_the_one_that_its_suppressor_waits_for():
    asked = Gate()

    async def respond(request):
        if "You lead" not in request.system:
            await asked()
            return "again" if task_of(request) != "again" else "Legacy is done."
        await asked.reached()
        if results_in(request):
            return "[[RELEASE:@legacy]] Go on."
        return ["[[SUPPRESS:@legacy:wait]]", tool_call("task", description="Check", subagent_type="checker")]

    boss = Role(prompt="You lead.", level=20, can_delegate=True)
    roles = {"legacy": client(), "checker": Role(command="cat"), "boss": boss}
    async with Runtime(model=ScriptedModel(respond), roles=roles, limits=Limits(commands=1)) as rt:
        run = await rt.submit("Hello", team=Team(roles=["legacy", "boss"]))
        await agents_when(rt, lambda rows: any(x["role"] == "checker" and x["status"] == "queued" for x in rows))
        asked.open()
        result = await run.result()
    assert (result.status, "Legacy is done." in result.output) == ("completed", True)


async def test_a_drain_waits_for_a_program_at_work_and_starts_no_other(tmp_path):
    os.mkfifo(tmp_path / "go")
    role = shell('task=$(cat); echo "$task" >> began; test "$task" != first || cat go', cwd=tmp_path)
    options = {"state_dir": tmp_path / "state", "roles": {"legacy": role}, "limits": Limits(commands=1)}
    async with Runtime(**options) as rt:
        await rt.submit("first", role="legacy", id="first")
        await until((tmp_path / "began").exists)
        await rt.submit("second", role="legacy", id="second")
        await agents_when(rt, lambda rows: any(row["status"] == "queued" for row in rows))

        async def answer_in_the_drain(drain=rt._tree.services.drain):
            await until(lambda: drain.begun)
            await asyncio.to_thread((tmp_path / "go").write_text, "just in time")

        answering = asyncio.create_task(answer_in_the_drain())
    await answering
    assert (tmp_path / "began").read_text().split() == ["first"]
    async with Runtime(**options) as rt:
        assert [await rt.ask("legacy", id, id=id) for id in ("first", "second")] == ["just in time", ""]
    assert (tmp_path / "began").read_text().split() == ["first", "second"]


async def test_a_program_that_has_gone_since_the_start_fails_with_no_restart(tmp_path):
    (program := tmp_path / "agent").touch(0o755)
    async with Runtime(roles={"legacy": Role(command=[program])}) as rt:
        program.unlink()
        error = (await rt.run("Hello", role="legacy")).error
    assert (error.kind, error.message.startswith(f"{program} cannot be used: No such file")) == ("bad_role", True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"command": "cat", "body": "m:f"}, "both a body and a command"),
        ({"command": "cat", "prompt": "Be brief."}, "`prompt` has no effect beside a `command`"),
        ({"command": "cat", "temperature": 0}, "`temperature` has no effect"),
        ({"command": "cat", "can_delegate": True}, "`can_delegate` has no effect"),
        ({"command": "cat", "env": {"OPENAI_BASE_URL": "x"}}, "OPENAI_BASE_URL leads the command to the runtime"),
        ({"command": "cat", "env": {"A=b": ""}}, "'A' in `env` is not a bare name"),
        ({"command": ["cat", "a\0"]}, "can hold a NUL"),
        ({"command": []}, "must name a program"),
        ({"command": " "}, "must name a program"),
        ({"cwd": "."}, "`cwd` has no effect without a `command`"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(options, message):
    with pytest.raises(ValidationError, match=message):
        Role(**options)


def test_check_finds_every_program_that_could_not_start(tmp_path):
    project = Project(tmp_path)
    project.write("plain.sh", "")
    project.write("good.sh", "").chmod(0o755)
    commands = {"a": '["no-such-program"]', "b": '["cat -n"]', "c": '"./plain.sh"', "d": '"bin/x"', "ok": '"./good.sh"'}
    tables = [f"[roles.{name}]\ncommand = {command}" for name, command in commands.items()]
    project.configure(more="\n".join([*tables, '[roles.e]\ncommand = "cat"\ncwd = "nowhere"']))
    checked = project.run("check")
    assert checked.status == 2
    assert [line.split(": ", 2)[2] for line in checked.err.splitlines()] == [
        "roles.a.command: there is no program 'no-such-program' on the PATH; install it, or give its path",
        "roles.b.command: there is no program 'cat -n' on the PATH; give each argument as an item of its own",
        f"roles.c.command: {tmp_path}/plain.sh is not executable; use chmod +x, or name its interpreter",
        f"roles.d.command: there is no program {tmp_path}/bin/x; mend its path",
        f"roles.e.command: there is no folder {tmp_path}/nowhere to run it in; make it, or mend cwd",
    ]


async def test_a_runtime_refuses_a_program_that_is_missing():
    with pytest.raises(ConfigError, match="there is no program 'no-such-program'"):
        await outcome(Role(command="no-such-program"))


@pytest.mark.slow
def test_a_program_dies_with_the_daemon_and_runs_again_at_the_next_start(tmp_path):
    project = Project(tmp_path)
    project.write("agent.sh", "test -e pids && exec cat; setsid sleep 600 & echo $$ $! > new; mv new pids; wait")
    project.configure(more='[roles.legacy]\ncommand = "sh agent.sh"')
    run = ("run", "Hello", "--role", "legacy", "--id", "only")
    with project.daemon():
        project.run(*run, "--detach")
        until_blocking((tmp_path / "pids").exists)
        pids = [int(each) for each in (tmp_path / "pids").read_text().split()]
        until_blocking(lambda: f"pid {pids[0]}" in project.run("dump").out)
        assert "waits on the command of legacy" in project.run("why", "only").out
        assert all(map(is_running, pids))
    assert survivors(*pids) == []
    assert project.run(*run).out == "Hello\n"
