"""`show --steps` and `export`, with and without a daemon, and on a journal of format 1."""

import asyncio
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from runtime import Role, Runtime
from runtime.config import Config
from runtime.control._offline import OfflineOperations
from runtime.control.operations import Export
from runtime.testing import Recording, ScriptedModel, tool_call
from tests.compatibility import stored
from tests.support.cli import Project

ODD = "\x1b[2J<b>é\n0:9  12:00:00  result"


async def fetch():
    return ODD + "x" * 100_000 + "END"


ROLES = {"w": Role(prompt="Fetch it.", tools=[fetch])}


def runtime(project):
    return Runtime(model=ScriptedModel([tool_call("fetch"), ODD]), roles=ROLES, state_dir=project.state_dir)


@pytest.fixture
def project(tmp_path):
    async def work():
        async with runtime(project) as rt:
            await rt.run(ODD, role="w", id="r")

    project = Project(tmp_path)
    asyncio.run(work())
    return project


def test_show_prints_all_of_every_step_as_text(project):
    shown = project.run("show", "r", "--steps").out
    assert "\x1b" not in shown
    assert "\n0:9" not in shown
    assert "x" * 100_000 + "END" in shown
    assert "request: as in 0:1, up to its message 1" in shown
    assert shown.count("system: Fetch it.") == 1
    assert project.run("show", "r", "--requests").out.count("system: Fetch it.") == 2
    [step] = project.run("show", "r", "--step", "0:4", "--json").json["steps"]
    assert (step["text"], step["request"]["messages"][0]["text"]) == (ODD, ODD)
    for bad in (["r", "--step", "0:99"], ["nope", "--steps"], ["r", "--steps", "--mermaid"]):
        refused = project.run("show", *bad)
        assert (refused.status, refused.err.count("\n")) == (2, 1)


def test_an_export_is_ascii_and_replays(project):
    printed = project.run("export", "r").out
    assert project.run("export", "r", "--output", "run.json").status == 0
    assert (project.folder / "run.json").read_text("ascii") == printed
    assert "\x1b" not in printed
    assert asyncio.run(Recording.load(project.folder / "run.json").replay(Runtime(roles=ROLES))).output == ODD
    assert project.run("export", "r", "--output", "no/such/folder.json").status == 2


@pytest.mark.slow
def test_a_daemon_gives_what_its_journal_does(project):
    commands = [("show", "r", "--steps", "--json"), ("export", "r")]
    offline = [project.run(*each).json for each in commands]
    with project.daemon():
        assert [project.run(*each).json for each in commands] == offline


@pytest.mark.postgres
async def test_on_postgresql_with_a_runtime_and_without(database, tmp_path):
    model = ScriptedModel(["Hello.", tool_call("fetch"), "Done."])
    async with Runtime(Config(journal=database.settings()), model=model, roles=ROLES) as rt:
        await rt.run("Hi", role="w", session="s")
        run = await rt.submit("Fetch", role="w", session="s")
        await run.result()
        steps = await run.steps()
    offline = Recording(await OfflineOperations(database.settings(), tmp_path).perform(Export(run.id)))
    assert [each.request for each in offline.steps if each.kind == "model"] == model.requests[1:]
    assert (offline.steps, steps[2].result) == (steps, await fetch())


@pytest.mark.slow
async def test_a_command_is_not_started_by_a_replay(tmp_path):
    roles = {"legacy": Role(command=["sh", "-c", "echo ran >> effects; echo done"], cwd=tmp_path)}
    async with Runtime(model=ScriptedModel([]), roles=roles) as rt:
        result = await rt.run("go", role="legacy")
        recording = Recording(await rt._tree.operations.perform(Export(result.id)))
    assert (await recording.replay(Runtime(roles=roles))).output == result.output
    assert (tmp_path / "effects").read_text() == "ran\n"


@pytest.mark.slow
def test_a_format_1_run_shows_what_it_has_and_says_what_it_lacks(tmp_path):
    project = Project(tmp_path)
    project.state_dir.mkdir()
    with closing(sqlite3.connect(project.state_dir / "journal.sqlite3")) as db:
        db.executescript(Path(stored.__file__).with_name("journal-v1.sql").read_text())
        ids = [id for [id] in db.execute("SELECT id FROM runs")]
    answers = {id: project.run("show", id, "--steps", "--json").json for id in ids}
    assert "journal format 1" in project.run("show", "finished", "--steps").out

    steps = [step for answer in answers.values() for step in answer["steps"]]
    assert {"task", "model", "tool", "approval", "message", "compaction", "crash"} <= {each["kind"] for each in steps}
    assert not any(each["changes"] for each in steps)
    assert {len(answer["lacks"]) for answer in answers.values()} <= {0, 1}
    assert [answer["usage"] for answer in answers.values()] == [
        project.run("show", id, "--json").json["usage"] for id in ids
    ]

    async def migrated():
        rt, _, _ = stored.runtime(project.state_dir, first_life=False)
        async with rt:
            return await (await rt.attach("finished")).steps()

    before = Recording(project.run("export", "finished").json)
    assert asyncio.run(migrated()) == before.steps
    assert before.steps.lacks
