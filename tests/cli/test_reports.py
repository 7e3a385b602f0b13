"""Plans and specialists' reports need structured replies, so a scripted model in an embedded runtime makes them."""

import asyncio

import pytest

from runtime import Runtime, Team
from runtime.cli._dump import dump_lines
from runtime.control import operations as ops
from runtime.testing import ScriptedModel, hang, tool_call
from tests.support.cli import Project, eventually

PLAN = {
    "steps": [
        {"id": 1, "role": "researcher", "task": "Find the figures", "needs": []},
        {"id": 2, "role": "writer", "task": "Write them up", "needs": [1]},
    ]
}


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def findings(title):
    return {
        "analysis": "It <b>depends</b>.",
        "recommendations": [{"title": title, "priority": 7}],
        "synergies_with_other_domains": [],
        "conflicts_with_other_domains": [],
        "confidence_level": 0.6,
        "requires_cross_consultation": False,
    }


async def test_a_plan_is_shown_as_a_tree_when_made_and_afterwards(project):
    async with Runtime(project.config, model=ScriptedModel([PLAN, "figures", "text", "The report."])):
        with project.start("run", "Report", "--plan", "--id", "planned") as process:
            finished = await asyncio.to_thread(process.wait)
    steps = ["1. researcher  Find the figures", "└─ 2. writer  Write them up"]
    assert (finished.status, finished.out) == (0, "The report.\n")
    assert finished.err.splitlines() == ["plan:", *(f"  {step}" for step in steps)]
    with project.start("show", "planned") as process:
        assert "\n".join(steps) in process.wait().out
    with project.start("show", "planned", "--markdown") as process:
        assert "| 2 | writer | 1 | Write them up |" in process.wait().out


def test_a_members_later_turns_are_told_apart(project):
    async def consult():
        model = ScriptedModel(lambda request: findings("Wait") | {"requires_cross_consultation": True})
        async with Runtime(project.config, model=model) as rt:
            await rt.run("Move?", team=Team(roles=["critic", "writer"], policy="resolve", rounds=2, consult=1), id="r")

    asyncio.run(consult())
    rows = [line.split(" | ")[0] for line in project.run("show", "r", "--markdown").out.splitlines()]
    assert [row.removeprefix("| critic/0").strip() for row in rows if row.startswith("| critic/0")] == [
        "",
        "consultation 1",
        "round 2",
        "round 2, consultation 1",
    ]


@pytest.mark.parametrize("fence", ["{}", "```json\n{}\n```"])
async def test_chat_narrates_a_delegation_in_place_of_its_json(project, fence):
    asked = fence.format('{"needs_delegation": true, "subtasks": [{"role": "critic", "task": "Judge it"}]}')

    def talk():
        with project.terminal("chat") as terminal:
            terminal.type("Is it good?\n")
            terminal.wait_for('{"good": true}')
            terminal.type("\x04")
            assert terminal.wait() == 0
            return terminal.screen

    async with Runtime(project.config, model=ScriptedModel([asked, "Fine.", '{"good": true}'])):
        screen = await asyncio.to_thread(talk)
    assert ("Judge it" in screen, "needs_delegation" in screen, "```" in screen) == (True, False, False)


def test_specialists_reports_are_exported(project):
    def reply(request):
        return findings("Wait" if "critic" in request.system.split(".")[0] else "Go [now](x)")

    async def consult():
        async with Runtime(project.config, model=ScriptedModel(reply)) as rt:
            await rt.run("Move?", team=Team(roles=["critic", "writer"], policy="resolve"), id="panel")

    asyncio.run(consult())
    shown = [line.split() for line in project.run("show", "panel").out.splitlines()]
    assert ["critic", "completed"] in shown
    assert ["critic", "60%", "Wait"] in shown
    markdown = project.run("show", "panel", "--markdown").out
    assert "## Report of writer\n\nIt \\<b\\>depends\\</b\\>." in markdown
    assert "- Recommends (priority 7): Go \\[now\\](x)" in markdown
    assert "[now](x)" not in markdown
    assert len(project.run("show", "panel", "--json").json["notes"]["round1/reports"]) == 2


async def test_watching_an_embedded_runtime_shows_its_todos(project):
    todos = [{"content": "Read it", "status": "completed"}, {"content": "Sum it up", "status": "in_progress"}]
    async with Runtime(project.config, model=ScriptedModel([tool_call("write_todos", todos=todos), hang()])) as rt:
        with project.terminal("dump", "--watch", "--prompts") as terminal:
            await asyncio.to_thread(terminal.wait_for, "_root")
            run = await rt.submit("Study it", role="planner")
            await asyncio.to_thread(eventually, lambda: "[x] Read it" in terminal.screen)
            assert "[>] Sum it up" in terminal.screen
        await run.cancel()


def test_a_dump_that_lacks_a_silent_workers_actors_says_so_first():
    tree = {"actors": [], "providers": [], "blocked": None, "offline": False, "unanswered": ["worker-2"]}
    assert "No answer from worker-2" in next(dump_lines(tree, ops.Dump(stuck=True)))
