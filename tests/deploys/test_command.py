"""`beamtree check --runs` and `beamtree runs`, as an operator uses them."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

from runtime import Runtime
from runtime.testing import virtual_time
from tests.support.cli import Project

CODE = """
from runtime import Context

async def charge(amount: int) -> None: ...
async def bill(amount: int) -> None: ...

async def flow(task: str, ctx: Context) -> None:
    await ctx.step(charge, 10)
    await ctx.receive("go", prompt="Go on?")

async def renamed(task: str, ctx: Context) -> None:
    await ctx.step(bill, 10)

async def slower(task: str, ctx: Context) -> None:
    await ctx.sleep("1h")
    await renamed(task, ctx)

async def dearer(task: str, ctx: Context) -> None:
    await ctx.step(charge, 11)
"""


def configure(project, **bodies):
    project.configure(None, "[roles]\n" + "\n".join(f'{role}.body = "billing:{x}"' for role, x in bodies.items()))


def with_waiting_runs(folder, count):
    async def submit():
        with virtual_time():
            async with Runtime(project.config) as rt:
                roles = {count // 4: "a", count // 2: "b", count - 1: "c"}
                await asyncio.gather(*(rt.submit("go", role=roles.get(n, "same"), id=f"r{n}") for n in range(count)))
                await asyncio.sleep(60)

    project = Project(folder)
    project.write("billing.py", CODE)
    configure(project, same="flow", a="flow", b="flow", c="flow")
    asyncio.run(submit())
    return project


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return with_waiting_runs(tmp_path_factory.mktemp("project"), 12)


def test_the_command_tells_each_cause_once_and_its_status_says_whether_to_deploy(project):
    passed = project.run("check", "--runs")
    assert (passed.status, passed.out) == (0, "12 unfinished runs: 12 would resume\n")
    configure(project, same="dearer", a="flow", b="flow")
    failed = project.run("check", "--runs", "--prompts")
    assert failed.status == 1
    assert failed.out.splitlines()[1:] == [
        "  r11",
        "9 runs would diverge: the run recorded charge(10), but its code now calls charge(11)",
        "  r10, r9, r8, r7, r5 and 4 more",
        "12 unfinished runs: 2 would resume, 9 would diverge, 1 would lack something",
    ]
    assert [project.run("check", *more).status for more in (["--json"], ["--runs", "--timeout", "0"])] == [2, 2]


@pytest.mark.slow
def test_a_run_that_cannot_be_told_fails_the_check_unless_that_is_allowed(project):
    configure(project, same="flow", a="slower", b="flow", c="flow")
    strict, lenient = project.run("check", "--runs"), project.run("check", "--runs", "--allow-unknown")
    assert (strict.status, "--allow-unknown" in strict.err, lenient.status) == (1, True, 0)


def test_runs_are_searched_and_paged_with_no_daemon(project):
    filters = "--role", "same", "--status", "waiting", "--status", "failed", "--since", "yesterday", "--text", "R1"
    first = project.run("runs", *filters, "--limit", 1)
    second = project.run("runs", *filters, "--cursor", first.err.split()[-1], "--json").json
    assert ("r10 " in first.out, [run["id"] for run in second["runs"]], "next" in second) == (True, ["r1"], False)
    assert project.run("runs", "--until", "teatime").status == 2


@pytest.mark.slow
def test_three_changes_are_found_among_a_thousand_waiting_runs_beside_the_daemon_and_nothing_is_written(tmp_path):
    def stored():
        with closing(sqlite3.connect(project.state_dir / "journal.sqlite3")) as db:
            return [line for line in db.iterdump() if "receipts" not in line]  # the daemon's own, as it renews leases

    project = with_waiting_runs(tmp_path, 1000)
    with project.daemon():
        configure(project, same="flow", a="renamed", b="dearer")
        before = stored()
        check = project.run("check", "--runs", "--json")
        assert stored() == before
        assert [run["id"] for run in project.run("runs", "--role", "b", "--json").json["runs"]] == ["r500"]
    found = {each["run"]: (each["verdict"], each["why"]) for each in check.json["findings"]}
    assert (check.status, check.json["unfinished"], check.json["resume"]) == (1, 1000, 997)
    assert found["r250"] == ("diverges", "the run recorded charge(…), but its code now calls bill(…)")
    assert found["r500"] == ("diverges", "the run recorded charge(…), but its code now calls it with other arguments")
    assert (found["r999"][0], "'c'" in found["r999"][1]) == ("lacks", True)
