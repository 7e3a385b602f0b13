import os
import socket
import subprocess
import sys

import pytest

from tests.support.cli import Project


def assert_one_line(finished, status, *words):
    assert (finished.status, finished.out) == (status, "")
    assert finished.err.startswith("beamtree: ")
    assert finished.err.count("\n") == 1
    assert all(word in finished.err for word in words), finished.err


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["run", "hi", "--role", "critik"], 2, ["'critik'", "did you mean 'critic'?"]),
        (["run", "hi", "--team", "limpng"], 2, ["did you mean 'limping'?"]),
        (["run", "hi", "--model", "mian/m"], 2, ["did you mean 'main'?"]),
        (["run", " \n"], 2, ["the task is empty", "say what to do"]),
        (["run", "caf\udce9"], 2, ["not UTF-8"]),
        (["run", "two", "words"], 2, ["put quotes around"]),
        (["run", "hi", "--jsno"], 2, ["did you mean --json?"]),
        (["run", "hi", "--role", "a", "--team", "b"], 2, ["not allowed with"]),
        (["run", "hi", "--timeout", "soon"], 2, ["not a duration"]),
        (["run", "hi", "--detach"], 3, ["no daemon", "beamtree serve"]),
        (["run", "--", "-x", "--json"], 2, ["--json comes after `--`"]),
        (["dump"], 3, ["no daemon", "beamtree serve", "dump --offline"]),
        (["kill", "s/critic/0"], 3, ["no daemon"]),
        (["cancel", "r"], 3, ["no daemon", "cancel --offline"]),
        (["cancel", "r", "--offline"], 2, ["no journal"]),
        (["stop"], 3, ["no daemon"]),
        (["dmup"], 2, ["did you mean 'dump'?"]),
        (["--config", "beamtree.toml", "dump"], 2, ["options go after the command's name"]),
        (["dump", "--config", "other.toml"], 2, ["other.toml", "no such file"]),
        (["serve", "--http", "nonsense"], 2, ["host:port"]),
        (["serve", "--model", "mian/m"], 2, ["did you mean 'main'?"]),
        (["batch", "absent.txt"], 2, ["absent.txt", "No such file"]),
        (["suppress", "critic"], 2, ["add --session"]),
        (["init"], 2, ["exists already"]),
    ],
    ids=lambda value: ascii(value) if isinstance(value, list) and value[0].islower() else "",
)
def test_a_mistake_gets_one_line_of_cause_and_remedy(project, arguments, status, words):
    assert_one_line(project.run(*arguments), status, *words)


def test_a_missing_key_variable_is_named_and_only_warned_of_by_check(project, service):
    project.configure(service, api_key_env="ABSENT_LLM_KEY")
    assert_one_line(project.run("run", "hi"), 2, "ABSENT_LLM_KEY", "export it")
    checked = project.run("check")
    assert (checked.status, "warning" in checked.err, "ABSENT_LLM_KEY" in checked.err) == (0, True, True)


def test_a_key_that_the_daemon_lacks_is_not_blamed_on_the_callers_shell(served):
    finished = served.run("run", "hi", "--model", "anthropic/m")
    assert_one_line(finished, 2, "ANTHROPIC_API_KEY", "export it for the process that holds")


def test_an_unreachable_endpoint_fails_the_work_and_is_named(project, service):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        project.configure(service, base_url=f"http://{address}/v1", max_attempts=1)
        assert_one_line(project.run("run", "hi"), 1, address, "check base_url")


def test_a_second_daemon_on_one_state_folder_is_refused_and_the_first_lives(served):
    assert_one_line(served.run("serve"), 2, "holds the state folder", "stop it")
    assert served.run("dump").status == 0


def test_a_daemon_does_not_hide_a_misspelt_config_or_key(served):
    ran = served.run("run", "hi", "--config", "absent.toml", "--state-dir", "state")
    assert_one_line(ran, 2, "absent.toml", "no such file")
    assert_one_line(served.run("events", "--key", "desk/triage"), 2, "is not a key")


def test_closed_standard_streams_are_taken_for_empty_ones(served):
    def closing(redirections, *arguments):
        shell = ["sh", "-c", f'exec "$0" -m runtime "$@" {redirections}', sys.executable]
        return subprocess.run([*shell, *arguments], cwd=served.folder, capture_output=True, text=True)

    assert closing(">&- 2>&-", "dump").returncode == 0
    assert closing("<&-", "run", "-").stderr.startswith("beamtree: the task is empty")


def test_check_prints_each_problem_on_its_own_line(project):
    project.config.write_text('[limits]\ndepht = 1\n[teams.t]\nroles = ["critik"]')
    checked = project.run("check")
    assert checked.status == 2
    assert checked.err.splitlines() == [
        "beamtree: beamtree.toml: limits.depht: unknown key; did you mean 'depth'?",
        "beamtree: beamtree.toml: teams.t.roles: there is no role 'critik'; did you mean 'critic'?",
    ]


def test_a_users_own_actors_module_is_named(tmp_path):
    project = Project(tmp_path)
    shadow = project.write("actors.py", "raise SystemExit('imported')")
    with project.start("dump", imports=None) as process:
        assert_one_line(process.wait(), 2, str(shadow), "rename it")


def test_a_reader_that_has_gone_ends_the_command_quietly(served):
    reader, writer = os.pipe()
    os.close(reader)
    with served.start("dump", stdout=writer) as process:
        os.close(writer)
        finished = process.wait()
    assert (finished.status, finished.err) == (141, "")


def test_dump_loads_no_heavy_library_even_with_a_config_file(served):
    script = "import sys; from runtime.__main__ import main; main(); print(*sys.modules, file=sys.stderr)"
    ran = subprocess.run([sys.executable, "-c", script, "dump"], cwd=served.folder, capture_output=True, text=True)
    assert "_root" in ran.stdout
    assert not {"pydantic", "aiohttp", "openai", "anthropic", "rich", "structlog", "actors"} & {*ran.stderr.split()}
