import json
import select
import signal
import subprocess

import pytest

from tests.cli.conftest import ROLES, furnish
from tests.support.faultline import answer
from tests.support.waiting import PATIENCE, until_blocking


def test_results_come_in_input_order_and_a_bad_line_fails_alone(served, tmp_path):
    lines = [
        {"task": "slow", "role": "waiter", "timeout": 0.2},
        {"task": "b", "role": "critik"},
        {"task": "c", "id": 3},
    ]
    (tmp_path / "tasks").write_text("\n".join([*map(json.dumps, lines), "", '{"task": ', "last"]))
    finished = served.run("batch", tmp_path / "tasks", "--role", "clerk")
    results = finished.json_lines
    assert [(each["line"], each["status"], each["output"]) for each in results] == [
        (1, "timed_out", None),
        (2, "failed", None),
        (3, "completed", answer("c")),
        (5, "failed", None),
        (6, "completed", answer("last")),
    ]
    assert (results[1]["error"]["kind"], results[2]["id"], results[3]["error"]["kind"]) == (
        "unknown_role",
        "3",
        "bad_line",
    )
    assert finished.status == 1
    assert "line 2: there is no role 'critik'" in finished.err
    assert "5 lines: 2 failed, 2 completed, 1 timed out" in finished.err


def test_the_summary_tells_how_many_results_are_old(served, tmp_path):
    (tmp_path / "tasks").write_text("a\nb\n")
    assert "already held" not in served.run("batch", tmp_path / "tasks", "--role", "echo").err
    (tmp_path / "tasks").write_text("a\nnew\nb\n")
    assert "the journal already held 2 results" in served.run("batch", tmp_path / "tasks", "--role", "echo").err


def test_a_terminal_gets_a_progress_bar(served, tmp_path):
    (tmp_path / "tasks").write_text('{"task": "a", "role": "waiter"}\n{"task": "b", "role": "echo"}')
    with served.terminal("batch", tmp_path / "tasks") as terminal:
        terminal.wait_for("1/2")
        served.write("go", "")
        assert terminal.wait() == 0
        assert "2 lines: 2 completed" in terminal.screen


def test_a_mistake_in_the_options_is_told_once(served, tmp_path):
    (tmp_path / "tasks").write_text("a\nb\n")
    finished = served.run("batch", tmp_path / "tasks", "--role", "critik")
    assert (finished.status, finished.out, finished.err.count("\n")) == (2, "", 1)


def test_an_edited_file_redoes_only_what_changed(project, service):
    project.write("tasks", "a\nb\na\n")
    before = project.run("batch", "tasks", "--role", "critic").json_lines
    assert len({each["session"] for each in before}) == service.stats()["requests"] == 3
    project.write("tasks", "new\na\nb\na\n")
    after = project.run("batch", "tasks", "--role", "critic")
    assert [each["output"] for each in after.json_lines] == [answer(task) for task in ("new", "a", "b", "a")]
    assert (after.status, service.stats()["requests"]) == (0, 4)


def test_another_default_model_redoes_the_lines_and_a_new_fallback_does_not(project, service):
    project.write("tasks", "a\n")
    config, requests = project.config.read_text(), []
    for model in ('"main/m"', '["main/m", "main/spare"]', '"main/better"'):
        project.config.write_text(config.replace('"main/m"', model))
        assert project.run("batch", "tasks", "--role", "critic").status == 0
        requests.append(service.stats()["requests"])
    assert requests == [1, 1, 2]


def test_a_failed_line_runs_again_only_when_asked(served, service, tmp_path):
    def statuses(*options):
        return [each["status"] for each in served.run("batch", tmp_path / "tasks", *options).json_lines]

    (tmp_path / "tasks").write_text('{"task": "a", "role": "waiter"}')
    assert statuses("--timeout", "50ms") == ["timed_out"]
    served.write("go", "")
    assert statuses() == ["timed_out"]
    assert statuses("--retry-failed") == ["completed"]
    service.control(reset=True)
    assert statuses() == statuses("--retry-failed") == ["completed"]
    assert service.stats()["requests"] == 0


def test_a_busy_runtime_slows_the_batch_and_keeps_a_sessions_order(project, service):
    project.configure(service, ROLES + "[limits]\nactive_runs = 3")
    project.write("tasks", "\n".join(f"task {number}" for number in range(10)))
    finished = project.run("batch", "tasks", "--role", "echo", "--session", "one")
    assert [each["output"] for each in finished.json_lines] == [f"task {number}" for number in range(10)]
    runs = project.run("runs", "--prompts", "--json").json["runs"]
    assert [run["task"] for run in reversed(runs)] == [f"task {number}" for number in range(10)]


@pytest.mark.slow
def test_a_thousand_lines_are_in_flight_at_once(served, tmp_path):
    (tmp_path / "tasks").write_text("\n".join(map(str, range(1000))))
    with served.start("batch", tmp_path / "tasks", "--role", "mailer") as process:
        until_blocking(lambda: process.err.count("asks to call") == 1000)


@pytest.mark.slow
def test_a_reader_that_stalls_holds_up_no_agent(project):
    project.write("tasks", "x" * 200_000 + '\n{"task": "go", "role": "idler", "id": "behind"}')
    with project.start("batch", "tasks", "--role", "echo", stdout=subprocess.PIPE) as process:
        assert select.select([process.popen.stdout], [], [], PATIENCE)[0]
        project.write("go", "")
        until_blocking(lambda: project.run("show", "behind").out.endswith("\ngo\n"))
        outputs = [json.loads(line)["output"] for line in process.popen.stdout]
    assert outputs == ["x" * 200_000, "go"]


@pytest.mark.slow
def test_an_interrupted_batch_does_only_what_is_left_the_next_time(project, service):
    project.write("tasks", 'a\nb\n{"task": "c", "role": "mailer", "id": "parked"}\nd\n')
    with project.start("batch", "tasks", "--role", "clerk") as process:
        until_blocking(lambda: process.out.count("\n") == 2 and "approve parked" in process.err)
        process.popen.send_signal(signal.SIGINT)
        assert process.wait().status == 130
    assert [each["line"] for each in process.wait().json_lines] == [1, 2], "a tool's print() got among the results"
    assert process.err.endswith("stopped after 2 of 4 lines; the same command does the rest\n")
    project.write("tasks", "a\nb\nd\n")
    with project.start("batch", "tasks", "--role", "clerk") as process:
        again = process.wait()
    assert [each["output"] for each in again.json_lines] == [answer(task) for task in "abd"]
    assert (project.folder / "calls").read_text().count("\n") == 3
    assert service.stats()["requests"] == 3 * 2 + 1


@pytest.mark.slow
@pytest.mark.parametrize(("api", "seed"), [("openai-chat", 1), ("anthropic", 2)])
def test_every_task_gets_through_a_storm_untuned(tmp_path, faultline, api, seed):
    faults = {"p500": 0.05, "p529": 0.05, "p_reset": 0.03, "p_truncate": 0.02, "p_stall": 0.01}
    faultline.control(seed=seed, tool_rounds=1, latency=0.1, rps=50, record=0, **faults)
    project = furnish(tmp_path, faultline, api=api, stream_idle="2s")
    tasks = [f"Look up city number {number}" for number in range(200)]
    project.write("tasks", "\n".join(tasks))
    with project.start("batch", "tasks", "--role", "clerk") as process:
        finished = process.wait()
    assert [each["output"] for each in finished.json_lines] == [answer(task) for task in tasks]
    assert (project.folder / "calls").read_text().count("\n") == 200
    stats = faultline.stats()
    assert stats["invalid"] == 0
    assert stats["requests"] <= 560
