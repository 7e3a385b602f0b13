"""`beamtree schedules`, with and without a daemon."""

import pytest

from tests.support.waiting import until_blocking

SCHEDULES = """
[schedules.leap]
cron = "0 2 29 2 *"
timezone = "Asia/Tokyo"
role = "broken"
task = "Go."

[schedules.tick]
every = "1s"
role = "echo"
task = "Go."
"""


@pytest.fixture
def project(project):
    project.config.write_text(project.config.read_text() + SCHEDULES)
    return project


def test_with_no_daemon_they_are_listed_and_nothing_fires(project):
    assert "2 schedules" in project.run("check").out
    listed = project.run("schedules")
    assert "leap  At 02:00 on February 29 (Asia/Tokyo)  role broken  overlap skip, missed latest" in listed.out
    assert "-02-29 02:00:00+09:00, in " in listed.out
    assert "no daemon is running" in listed.err
    assert not project.state_dir.exists()
    assert project.run("schedules", "--fire", "leap").status == 3


@pytest.mark.slow
def test_a_daemon_fires_them_and_their_outcomes_outlast_it(project):
    def last(name):
        return next(
            each["last"] for each in project.run("schedules", "--json").json["schedules"] if each["name"] == name
        )

    with project.daemon():
        assert project.run("schedules", "--fire", "leap").out.startswith("started run leap@")
        wrong = project.run("schedules", "--fire", "lep")
        assert (wrong.status, "did you mean 'leap'?" in wrong.err) == (2, True)
        assert until_blocking(lambda: last("tick"))["status"] == "completed"
        assert project.run("show", last("tick")["run"], "--json").json["output"] == "Go."
        dump = project.run("dump", "--role", "_schedule.leap").out
        assert "_runtime/_schedule.leap/0" in dump
        assert "next 20" in dump
        until_blocking(lambda: last("leap"))
    assert "no_luck: it was not to be" in project.run("schedules").out
