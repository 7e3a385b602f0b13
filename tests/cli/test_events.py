"""`events --after`."""

import pytest

from tests.support.waiting import until_blocking


def test_a_runs_events_are_listed_from_a_number_with_no_daemon(project):
    project.run("run", "hi", "--role", "clerk", "--id", "r")
    events = project.run("events", "--run", "r", "--after", 0, "--json").json_lines
    numbered = [each for each in events if each["seq"]]
    assert [each["type"] for each in numbered[-3:]] == ["model_finished", "agent_finished", "run_finished"]

    page = project.run("events", "--run", "r", "--after", numbered[2]["seq"], "--limit", 2)
    assert [line.split()[1] for line in page.out.splitlines()] == ["tool_started", "tool_finished"]
    assert f"seq={numbered[4]['seq']}" in page.out
    assert f"--after {numbered[4]['seq']}" in page.err
    assert "reason=removed" in project.run("events", "--run", "other", "--after", 0).out
    refused = project.run("events", "--after", 0)
    assert (refused.status, "need a run" in refused.err) == (2, True)


@pytest.mark.slow
def test_a_run_is_followed_from_its_start(served):
    served.run("run", "hi", "--role", "clerk", "--id", "from-start", "--detach")
    events = served.run("events", "--run", "from-start", "--after", 0, "--follow", "--json").json_lines
    assert (events[0]["type"], events[-1]["type"]) == ("run_accepted", "run_finished")


@pytest.mark.slow
def test_a_reader_goes_on_from_its_last_number_after_the_daemon_is_killed(project):
    with project.daemon() as daemon:
        project.run("run", "hi", "--role", "waiter", "--id", "r", "--detach")
        with project.start("events", "--run", "r", "--after", 0, "--follow", "--json") as reader:
            until_blocking(lambda: "tool_started" in reader.out)
            daemon.popen.kill()
            before = [each for each in reader.wait().json_lines if each["seq"]]
    project.write("go", "")
    with project.daemon():
        rest = project.run("events", "--run", "r", "--after", before[-1]["seq"], "--follow", "--json").json_lines
    everything = project.run("events", "--run", "r", "--after", 0, "--json").json_lines
    assert before + [each for each in rest if each["seq"]] == [each for each in everything if each["seq"]]
    assert rest[-1]["data"]["status"] == "completed"
