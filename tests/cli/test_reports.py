"""Plans and specialists' reports need structured replies, so a scripted model in an embedded runtime makes them."""

import asyncio

import pytest

from actors import Actor
from registry import Key
from runtime import Limits, Role, Runtime, Team, tool
from runtime.cli._dump import dump_lines
from runtime.control import answers
from runtime.control import operations as ops
from runtime.testing import ScriptedModel, hang, tool_call
from supervisors import ChildSpec
from tests.support.cli import Project
from tests.support.waiting import until_blocking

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


@pytest.mark.slow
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
            terminal.wait_for("> ", times=2)  # the terminal drops a Ctrl-D that is typed before readline takes over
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
            await asyncio.to_thread(until_blocking, lambda: "[x] Read it" in terminal.screen)
            assert "[>] Sum it up" in terminal.screen
        await run.cancel()


def test_a_dump_that_lacks_a_silent_workers_actors_says_so_first():
    tree = {"actors": [], "providers": [], "blocked": None, "offline": False, "unanswered": ["worker-2"]}
    assert "No answer from worker-2" in next(dump_lines(tree, ops.Dump(stuck=True)))


async def test_a_parked_run_is_marked_in_dump_why_and_inspect_and_keeps_its_mailbox_offline(project):
    async def pay() -> str:
        return "paid"

    async def command(*arguments):
        return (await asyncio.to_thread(project.run, *arguments)).out

    script = [tool_call("task", description="Pay it", subagent_type="cashier"), tool_call("pay"), "Hello"]
    roles = {"cashier": Role(tools=[tool(pay, approval=True)], mailbox=7)}
    async with Runtime(project.config, model=ScriptedModel(script), roles=roles, limits=Limits(active_runs=1)) as rt:
        with rt.events(["approval_requested"]) as events:
            await rt.submit("Settle up", role="coordinator", session="s", id="r")
            await anext(events)
        await rt.send(Key("s", "cashier"), "Hurry")
        await rt.ask("writer", "This needs the only place")
        await asyncio.to_thread(until_blocking, lambda: "parked" in project.run("dump", "--run", "r").out)
        lead, cashier, flag, _, summary, *_ = (await command("dump", "--run", "r")).splitlines()
        assert lead.startswith("s/coordinator/0  delegating  parked  subagent s/cashier/0")
        assert cashier.startswith("└─ s/cashier/0  waiting  parked  approval of pay")
        assert "mailbox 1/7" in cashier
        assert "1 unread message" in flag
        assert summary == "Parked runs only wait, and have left memory: 1 in all, with 2 agents listed."
        cause = (await command("why", "r")).splitlines()[0]
        assert (cause.startswith("s/cashier/0 waits on approval of pay"), "has left memory" in cause) == (True, True)
        assert (await command("inspect", "s/cashier/0")).startswith("s/cashier/0  waiting  parked")
    assert "mailbox 1/7" in await command("dump", "--offline")


async def test_an_offline_dump_reads_a_roles_capacity_though_its_tools_are_broken(project):
    project.configure(more="drain = 0\n[roles.writer]\nmailbox = 3")
    async with Runtime(project.config, model=ScriptedModel([hang()])) as rt:
        with rt.events(["model_started"]) as events:
            await rt.submit("Write", role="writer", session="s")
            await anext(events)
        await rt.send(Key("s", "writer"), "Hurry")
    project.configure(more='[roles.writer]\nmailbox = 3\ntools = ["gone:tool"]')
    assert "mailbox 1/3" in (await asyncio.to_thread(project.run, "dump", "--offline")).out


class Shouter(Actor):
    text = "\x1b[2J"

    async def init(self):
        self.__dict__[self.text] = self

    def describe(self):
        return {self.text: self.text}

    def __repr__(self):
        return self.text


class Describer(Actor):
    def __init__(self, facts):
        self.facts = facts

    def describe(self):
        return self.facts

    async def hang(self):
        await asyncio.Event().wait()


@pytest.mark.parametrize("value", [0, "\x1b[2J", [{"content": 1}]])
async def test_whatever_names_describe_uses_the_actor_is_listed_found_stuck_and_explained(project, value):
    facts = dict.fromkeys({*answers.Actor.__annotations__, "suppressions"} - {"status", "waiting_on"}, value)
    async with Runtime(project.config) as rt:
        await (await rt.start_child(ChildSpec(Describer, Key("app", "pool"), (facts,)))).cast(Describer.hang)
        for command, expected in (
            (["dump", "--stuck", "--stuck-after", "0"], "STUCK  in Describer.hang"),
            (["why", "app/pool/0"], "app/pool/0 is handling Describer.hang"),
            (["inspect", "app/pool/0"], f"  idle = {value}".replace("\x1b", "\\x1b")),
        ):
            out = (await asyncio.to_thread(project.run, *command, "--prompts")).out
            assert (expected in out, "\x1b" in out) == (True, False), out


async def test_inspect_and_top_show_escape_codes_as_text(project):
    async with Runtime(project.config) as rt:
        (await rt.start_child(ChildSpec(Shouter, key := Key(Shouter.text, "a")))).kill()
        await rt.registry.via(key, Shouter).call(Shouter.init)
        for command, times in ((["inspect", key, "--prompts"], 5), (["dump", "--top", "restarts"], 1)):
            out = (await asyncio.to_thread(project.run, *command)).out
            assert (out.count("\\x1b[2J"), "\x1b" in out) == (times, False)
