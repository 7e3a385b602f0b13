"""The journal's promises, as the user of a whole runtime meets them."""

import asyncio
import shutil
import sqlite3
from contextlib import closing
from datetime import datetime
from pathlib import Path

import pytest

from runtime import Role, Runtime, Schedule, ToolContext, tool
from runtime.config import Config
from runtime.testing import ScriptedModel, hang, tool_call
from tests.journal.rig import refused
from tests.support.agents import results_in, task_of
from tests.support.cli import Project
from tests.support.waiting import until

OUTPUTS, OUTPUT_CHARS = 12, 15_000_000


@pytest.mark.slow
async def test_a_run_with_huge_tool_outputs_holds_up_no_other_after_a_restart(durable):
    exported = []

    async def export(part: int) -> str:
        exported.append(part)
        return f"{part:02}" * (OUTPUT_CHARS // 2)

    def runtime(last_reply):
        def respond(request):
            if task_of(request) != "Export.":
                return "Small."
            return tool_call("export", part=done) if (done := len(results_in(request))) < OUTPUTS else last_reply

        config, model = Config(journal={"url": durable.url}), ScriptedModel(respond)
        return Runtime(config, state_dir=durable.folder, model=model, roles={"big": Role(tools=[tool(export)])}), model

    rt, model = runtime(hang())
    async with rt:
        await rt.submit("Export.", role="big", id="big", session="s")
        await until(lambda: len(model.requests) > OUTPUTS)
        await rt.drain(0)
    rt, model = runtime("Exported.")
    async with rt:
        others = await asyncio.gather(*(rt.ask("writer", "Hello.", session=session) for session in ("s", "other")))
        assert others == ["Small."] * 2
        assert (await (await rt.attach("big")).result()).output == "Exported."
    assert exported == list(range(OUTPUTS))
    assert durable.sql("SELECT count(*) FROM blobs WHERE length(data) > 1000000") == [(OUTPUTS,)]


@pytest.mark.parametrize("replaced", [False, True])
async def test_a_runtime_whose_state_folder_is_gone_accepts_no_work(folder, replaced):
    async with Runtime(state_dir=folder.folder, model=ScriptedModel(lambda request: "Done.")) as rt:
        await rt.ask("writer", "Before.")
        copy = shutil.copytree(folder.folder, folder.folder.with_name("copy"), ignore=shutil.ignore_patterns("*.sock"))
        shutil.rmtree(folder.folder)
        if replaced:
            copy.rename(folder.folder)
        with refused("storage_unavailable", "deleted, moved or replaced"):
            await rt.submit("After.", role="writer")


def test_commands_that_only_read_leave_format_1_as_it_is(tmp_path):
    project = Project(tmp_path)
    project.state_dir.mkdir()
    file = project.state_dir / "journal.sqlite3"
    with closing(sqlite3.connect(file)) as db:
        db.executescript((Path(__file__).parents[1] / "compatibility" / "journal-v1-killed.sql").read_text())
    before = file.read_bytes()

    runs = {run["id"]: run["status"] for run in project.run("runs", "--json").json["runs"]}
    assert (len(runs), runs["to-deny"], runs["team"]) == (8, "waiting", "running")
    assert "plan-done answered in first" in project.run("show", "plan", "--json").out
    rows = {row["key"]: row for row in project.run("dump", "--offline", "--json").json["actors"]}
    assert "approval" in rows["to-deny/clerk/0"]["waiting_on"]
    assert (file.read_bytes() == before, list(project.state_dir.iterdir())) == (True, [file])


@pytest.mark.postgres
async def test_runtimes_on_one_database_fire_a_schedule_once_between_them(database):
    began = []

    async def note(task: str, context: ToolContext):
        began.append(context.run)

    schedule = Schedule(every=1, role="clerk", task="Go.", overlap="allow", missed="all")
    config = Config(journal={"url": database.url}, roles={"clerk": Role(body=note)}, schedules={"tick": schedule})
    async with Runtime(config), Runtime(config), Runtime(config):
        await until(lambda: len(began) >= 3)
    async with Runtime(config):
        await until(lambda: len(began) >= 5)
    seconds = sorted(datetime.fromisoformat(id.removeprefix("tick@")).timestamp() for id in began)
    assert seconds == [seconds[0] + n for n in range(len(began))]
