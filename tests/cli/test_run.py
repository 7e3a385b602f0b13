import signal
import threading
from collections import Counter

import pytest

from runtime.cli import _run, _terminal
from tests.cli.conftest import furnish
from tests.support.cli import Project
from tests.support.faultline import answer
from tests.support.waiting import until_blocking

HOSTILE = "\x1b]0;title\x07\x1b[2J[bold red]x[/] \x9b1m"
AS_TEXT = r"\x1b]0;title\x07\x1b[2J[bold red]x[/] \x9b1m"


def wait_for_tool(project):
    until_blocking((project.folder / "waiting").exists)


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "anthropic"])
def test_the_default_team_answers_on_every_protocol_and_a_pipe_gets_only_that(tmp_path, service, api):
    project = furnish(tmp_path, service, api=api)
    finished = project.run("run", "Why tides?", "--id", "tides")
    report = project.run("show", "tides", "--json").json
    assert sorted(agent["role"] for agent in report["agents"]) == ["analyzer", "critic", "researcher", "synthesizer"]
    assert (finished.status, finished.out, finished.err) == (0, answer("Why tides?") + "\n", "")
    assert (service.stats()["completed"], service.stats()["invalid"]) == (4, 0)


def test_the_starter_config_runs_as_it_is(tmp_path, service, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", service.url)
    project = Project(tmp_path)
    project.config.unlink()
    assert project.run("init").status == project.run("check").status == 0
    finished = project.run("run", "Monorepo?", "--team", "review", "--model", "ollama/m")
    assert (finished.status, finished.out) == (0, answer("Monorepo?") + "\n")


def test_the_state_folder_is_the_options_then_the_variables_then_the_configs(project, monkeypatch):
    def journals():
        return {journal.parent.name for journal in project.folder.glob("*/journal.sqlite3")}

    monkeypatch.setenv("BEAMTREE_STATE_DIR", str(project.folder / "variable"))
    project.run("run", "hi", "--role", "echo", "--state-dir", "option")
    assert journals() == {"option"}
    project.run("run", "hi", "--role", "echo")
    assert journals() == {"option", "variable"}
    monkeypatch.delenv("BEAMTREE_STATE_DIR")
    project.run("run", "hi", "--role", "echo")
    assert journals() == {"option", "variable", "state"}


def test_the_local_models_progress_is_told_and_other_logs_are_not(project):
    project.write(
        "noisy.py",
        "from actors.lowlevel import log\n"
        "async def body(task):\n"
        "    log(30, 'local_model.progress', message='downloading weights: 10%')\n"
        "    log(40, 'actor.crashed', message='noise')\n"
        "    return task\n",
    )
    project.configure(more='[roles.noisy]\nbody = "noisy:body"')
    assert project.run("run", "hi", "--role", "noisy").err == "beamtree: downloading weights: 10%\n"


def test_a_known_id_gives_the_stored_result_at_no_cost(project, service):
    first, again = (project.run("run", "hi", "--role", "critic", "--id", "once", "--json").json for _ in range(2))
    assert first == again
    assert (first["id"], first["status"], first["output"], first["error"]) == ("once", "completed", answer("hi"), None)
    assert first["usage"]["input_tokens"] > 0 < first["usage"]["output_tokens"]
    assert service.stats()["requests"] == 1


def test_a_member_that_failed_is_told_on_stderr(served):
    finished = served.run("run", "hi", "--team", "limping")
    assert finished.status == 0
    assert answer("hi") in finished.out
    assert finished.err.startswith("beamtree: member broken failed: ")
    assert "it was not to be" in finished.err


def test_warnings_are_told_on_stderr_and_by_show(served):
    finished = served.run("run", "hi", "--role", "writer", "--depth", "9", "--id", "too-deep")
    assert "beamtree: warning: a depth of 9 was asked for" in finished.err
    assert all("a depth of 9" in served.run("show", "too-deep", *form).out for form in ([], ["--markdown"]))


def test_a_run_past_its_timeout_fails_and_prints_no_answer(served):
    finished = served.run("run", "hi", "--role", "waiter", "--timeout", "50ms")
    assert (finished.status, finished.out) == (1, "")
    assert "timed out" in finished.err


def test_verbose_indents_each_delegation_and_depth_forbids_it(served, service):
    service.control(tool="task")
    lines = served.run("run", "hi", "--role", "lead", "--verbose").err.splitlines()
    assert [line.split("/")[0] for line in lines] == ["→ lead", "  → critic", "  ← critic", "← lead"]
    assert "critic" not in served.run("run", "hi", "--role", "lead", "--verbose", "--depth", "0").err


def test_chaos_kills_at_least_one_agent_and_none_thrice_and_the_run_completes(served, service):
    service.control(latency=0.3)
    finished = served.run("run", "hi", "--chaos")
    kills = Counter(line.removeprefix("chaos: killed ") for line in finished.err.splitlines())
    assert (finished.status, finished.out) == (0, answer("hi") + "\n")
    assert 1 <= max(kills.values()) <= 2
    crashes = served.run("events", "--json", "--type", "agent_crashed").json_lines
    assert Counter(event["key"] for event in crashes if event["key"] in kills) == kills


def test_a_piped_run_says_once_what_it_has_long_been_waiting_on(served, monkeypatch):
    monkeypatch.setattr(_run, "_LONG_WAIT", 0.03)
    told = []

    def tell(*lines):
        told.extend(lines)
        if any("wait_for_go" in line for line in lines):
            threading.Timer(0.2, (served.folder / "go").touch).start()

    monkeypatch.setattr(_terminal, "tell", tell)
    assert served.run("run", "hi", "--role", "waiter", "--session", "slow").out == answer("hi") + "\n"
    assert told.count("beamtree: still waiting on tool wait_for_go; see `beamtree why slow/waiter/0`") == 1


def test_an_id_that_is_used_again_for_another_task_gives_the_stored_result_and_says_so(served):
    first, same, other = (served.run("run", task, "--role", "echo", "--id", "reused") for task in ("a ", "a ", "b"))
    assert (first.err, same.err, other.out) == ("", "", first.out)
    assert "was given another task" in other.err
    assert "was given another task" in served.run("run", "b", "--role", "echo", "--id", "reused", "--detach").err


def test_ctrl_c_cancels_the_run_quietly(served):
    with served.start("run", "hi", "--role", "waiter", "--session", "interrupted") as process:
        wait_for_tool(served)
        process.popen.send_signal(signal.SIGINT)
        finished = process.wait()
    assert (finished.status, finished.out, finished.err) == (130, "", "")
    assert [run["status"] for run in served.run("runs", "--session", "interrupted", "--json").json["runs"]] == [
        "cancelled"
    ]


@pytest.mark.slow
def test_a_command_carries_on_when_the_command_that_hosted_it_leaves(project):
    project.config.write_text(project.config.read_text().replace("[runtime]", "[runtime]\ndrain = 0"))
    with project.start("run", "first", "--role", "idler") as host:
        until_blocking((project.folder / "first.waiting").exists)
        with project.start("run", "second", "--role", "idler") as guest:
            until_blocking((project.folder / "second.waiting").exists)
            assert project.run("run", "third", "--role", "echo", "--detach").status == 3
            project.write("first", "")
            assert (host.wait().status, host.out) == (0, "first\n")
            project.write("second", "")
            assert (guest.wait().status, guest.out) == (0, "second\n")


@pytest.mark.slow
def test_a_command_with_another_config_waits_rather_than_borrow_the_hosts_roles(project):
    project.write("other.toml", '[runtime]\nstate_dir = "state"\n[roles.parrot]\nbody = "my_tools:echo"')
    with project.start("run", "first", "--role", "idler") as host:
        until_blocking((project.folder / "first.waiting").exists)
        with project.start("run", "polly", "--role", "parrot", "--config", "other.toml") as other:
            until_blocking(lambda: "a command with another config" in other.err)
            project.write("first", "")
            assert (host.wait().status, other.wait().status, other.out) == (0, 0, "polly\n")


def test_a_terminal_gets_the_live_tree_and_then_the_answer_as_text(served):
    with served.terminal("run", "hi", "--role", "waiter", "--session", "live") as terminal:
        terminal.wait_for("tool wait_for_go")
        served.run("kill", "live/waiter/0")
        terminal.wait_for("1 restart")
        served.write("go", "")
        assert terminal.wait() == 0
        assert terminal.screen.rstrip().endswith(answer("hi"))
    with served.terminal("run", HOSTILE, "--role", "echo", "--verbose", "--id", HOSTILE) as terminal:
        assert terminal.wait() == 0
        assert terminal.screen.rstrip().endswith(AS_TEXT)
        assert not any(code in terminal.screen for code in ("\x1b]0", "\x07", "\x1b[2J", "\x9b"))


def test_a_pipe_gets_the_answer_unchanged(served):
    assert served.run("run", HOSTILE, "--role", "echo").out == HOSTILE + "\n"
    assert served.run("run", HOSTILE, "--role", "echo", "--json").json["output"] == HOSTILE


def test_chat_streams_and_ctrl_c_cancels_the_turn_but_not_the_session(served, service):
    service.control(tool="task")
    with served.terminal("chat", "--role", "lead", "--session", "talk") as terminal:
        terminal.type("first\n")
        terminal.wait_for(answer("first"))
        assert "critic/0" in terminal.screen
        service.control(chunk_delay=0.5)
        terminal.type("second\n")
        terminal.wait_for("w0", times=3)
        terminal.popen.send_signal(signal.SIGINT)
        terminal.wait_for("cancelled")
        service.control(chunk_delay=0)
        terminal.wait_for("> ", times=3)
        terminal.type("hird\x01t\x1b[C\n")  # Ctrl-A and an arrow key edit the line
        terminal.wait_for("> ", times=4)
        terminal.type("\x04")
        assert terminal.wait() == 0
        assert terminal.screen.count(answer("third")) == 1
    runs = served.run("runs", "--session", "talk", "--json").json["runs"]
    assert [run["status"] for run in reversed(runs)] == ["completed", "cancelled", "completed"]
