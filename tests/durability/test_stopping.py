"""The whole product, stopped in good order and otherwise."""

import pytest

from benchmarks.chaos import __main__ as chaos
from benchmarks.goals import Goals
from tests.support.faultline import answer
from tests.support.waiting import until_blocking


@pytest.mark.slow
def test_sigterm_lets_model_calls_and_tools_finish_and_the_next_daemon_does_only_the_rest(desk):
    runs = {"in-tool": ("--role", "holder"), "team": ("--team", "desk"), "delegation": ("--role", "lead")}

    def submit(id):
        assert desk.run("run", id, *runs[id], "--id", id, "--detach").status == 0

    with desk.daemon() as daemon:
        submit("in-tool")
        until_blocking(desk.effects)
        desk.service.control(latency=1)
        submit("team")
        submit("delegation")
        until_blocking(lambda: desk.service.stats()["requests"] >= 5)
        daemon.popen.terminate()
        daemon.wait_log("daemon.draining")
        desk.write("go", "")
        assert daemon.wait().status == 0
    assert {run["status"] for run in desk.run("runs", "--json").json["runs"]} == {"running"}

    desk.service.control(latency=0)
    with desk.daemon():
        until_blocking(lambda: {run["status"] for run in desk.run("runs", "--json").json["runs"]} == {"completed"})
        assert desk.run("show", "delegation", "--json").json["output"] == answer("delegation")
    requests = [request["body"] for request in desk.service.requests()]
    assert len(requests) == len(set(map(chaos.step_of, requests))) == 2 + 7 + 6
    assert "outcome unknown" not in str(requests)
    assert list(desk.effects().values()) == [1] * 5


@pytest.mark.slow
async def test_kill_9_under_load_loses_no_run_and_repeats_no_effect_reply_or_child():
    await chaos.measure(goals := Goals(), kills=5)
    assert goals.figures["chaos"]["runs_interrupted"] > 0
    assert goals.finish() == 0, goals.goals
