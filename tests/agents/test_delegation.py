import asyncio
import itertools
import json
from collections import Counter

import pytest

from runtime import Limits, ProviderSettings, Role, Runtime, Team
from runtime.testing import ScriptedModel, crash, fault, hang, tool_call
from tests.support.agents import Gate, agents_in, assert_valid, results_in, task_of, tools_in
from tests.support.waiting import until


def delegate(description, role="researcher", **more):
    return tool_call("task", description=description, subagent_type=role, **more)


def in_parallel(*descriptions, role="researcher"):
    return tool_call("parallel_tasks", tasks=[{"description": each, "subagent_type": role} for each in descriptions])


def as_json(*descriptions, role="researcher"):
    return json.dumps({"needs_delegation": True, "subtasks": [{"role": role, "task": each} for each in descriptions]})


def scripted(**first_replies):
    """Each task named gets that reply, and then answers with its results. Any other is answered at once."""

    def respond(request):
        task = task_of(request)
        if results := results_in(request):
            return " | ".join(results)
        reply = first_replies.get(task, f"did {task}")
        return reply(request) if callable(reply) else reply

    return ScriptedModel(respond)


def request_for(model, task):
    return next(request for request in model.requests if task_of(request) == task)


async def test_a_simple_question_starts_no_subagent():
    async with Runtime(model=scripted()) as rt:
        run = await rt.submit("hello", role="coordinator")
        assert (await run.result()).output == "did hello"
        assert len((await run.report()).agents) == 1


async def test_the_schema_offers_only_the_allowed_roles_each_described():
    model = scripted()
    roles = {"lead": Role(can_delegate=True, level=10, delegates=["critic", "writer", "planner"])}
    async with Runtime(model=model, roles=roles) as rt:
        await rt.ask("lead", "a")
        await rt.ask("writer", "b")
    lead, writer = model.requests
    choice = lead.tools[0].parameters["properties"]["subagent_type"]
    assert choice["enum"] == ["critic", "writer"]  # the planner is on a higher layer
    assert "critic: Finds errors" in choice["description"]
    assert json.dumps(choice) in json.dumps(lead.tools[1].parameters)
    assert tools_in(lead) == ["task", "parallel_tasks", "write_todos", "read_todos", "mark_todo_completed"]
    assert tools_in(writer) == []


@pytest.mark.parametrize("reply", [in_parallel("a", "b"), as_json("a", "b"), f"```json\n{as_json('a', 'b')}\n```"])
async def test_tools_and_json_are_one_mechanism(reply):
    model = scripted(root=reply)
    async with Runtime(model=model) as rt:
        await rt.ask("coordinator", "earlier", session="s")
        answer = await rt.ask("coordinator", "root", session="s")
    assert answer == "Task 1 (researcher):\ndid a\n\nTask 2 (researcher):\ndid b"
    assert [message.text for message in request_for(model, "a").messages] == ["a"]
    assert_valid(model.requests)


async def test_a_subagent_inherits_model_and_tools_and_a_caller_can_only_narrow_them():
    async def read(): ...
    async def write(): ...

    calls = [delegate("all"), delegate("some", tools=["read"]), delegate("none", "bare"), delegate("x", tools=["rm"])]
    model = scripted(root=calls)
    roles = {"lead": Role(can_delegate=True, model="own", tools=[read, write]), "bare": Role(tools=[])}
    async with Runtime(model=ScriptedModel([]), providers={"own": ProviderSettings(wire=model)}, roles=roles) as rt:
        answer = await rt.ask("lead", "root")
    assert [tools_in(request_for(model, task)) for task in ("all", "some", "none")] == [["read", "write"], ["read"], []]
    assert "researcher has no tool 'rm'" in answer


async def test_subagents_keep_large_tool_output_from_the_lead(faultline):
    """Measured at the server: two subagents each read 50,000 tokens, against one agent that reads both."""

    async def read():
        return "word " * 40_000

    leading = scripted(root=in_parallel("first", "second"))

    class Relayed:
        """Decides as scripted, but sends each of the lead's requests to the server too."""

        async def send(self, model, request, listener):
            await rt.complete(request.model_copy(update={"system": "LEAD " + request.system}), model="main/m")
            return await leading.send(model, request, listener)

    providers = {"main": faultline.provider("openai-chat"), "lead": ProviderSettings(wire=Relayed())}
    roles = {"researcher": Role(model="main/m", tools=[read]), "coordinator": Role(model="lead")}
    async with Runtime(providers=providers, roles=roles, limits=Limits(tool_output_chars=300_000)) as rt:
        faultline.control(tool_rounds=1, tool="read")
        await rt.ask("coordinator", "root")
        faultline.control(tool_rounds=2)
        await rt.ask("researcher", "both")
    bodies = [json.dumps(request) for request in faultline.requests()]
    assert max(map(len, bodies)) > 400_000
    assert max(len(body) for body in bodies if "LEAD" in body) < 0.05 * max(map(len, bodies))


async def test_a_long_reply_is_summarised_and_the_whole_stays_readable():
    long = "finding " * 600

    def respond(request):
        if request.system.startswith("Summarise"):
            return "the gist"
        match task_of(request), results_in(request):
            case "root", []:
                return delegate("dig")
            case "root", [summary]:
                return tool_call("read_output", handle=summary.split('"')[1])
            case "root", [summary, whole]:
                return json.dumps([summary.splitlines()[0], whole])
        return long

    async with Runtime(model=ScriptedModel(respond)) as rt:
        assert json.loads(await rt.ask("coordinator", "root")) == ["the gist", long]


@pytest.mark.parametrize("word", ["w ", "averyveryverylongword "])
async def test_a_summary_that_stays_too_long_is_cut_and_says_so(word):
    model = ScriptedModel(lambda r: results_in(r)[0] if results_in(r) else delegate("dig") if r.tools else word * 900)
    async with Runtime(model=model) as rt:
        shown = await rt.ask("coordinator", "root")
    assert len(shown.split()) <= 500
    assert len(shown) <= 4000
    assert "[Cut." in shown


async def test_siblings_that_fail_or_time_out_come_back_as_typed_errors():
    model = scripted(
        root=[delegate("ok"), delegate("bad"), delegate("slow", "timed")], bad=fault("bad_request"), slow=hang()
    )
    async with Runtime(model=model, roles={"timed": Role(timeout=0.05)}) as rt:
        ok, bad, slow = (await rt.ask("coordinator", "root")).split(" | ")
    assert ok == "did ok"
    assert bad.startswith("Error (bad_request)")
    assert slow.startswith("Error (timed_out)")


@pytest.mark.parametrize(("cacheable", "times"), [(True, 1), (False, 3)])
async def test_identical_subtasks_are_done_once_if_the_role_is_cacheable(cacheable, times):
    model = scripted(root=[in_parallel("same", "same"), delegate("same")])
    async with Runtime(model=model, roles={"researcher": Role(cacheable=cacheable)}) as rt:
        assert (await rt.ask("coordinator", "root")).count("did same") == 3
    assert sum(task_of(request) == "same" for request in model.requests) == times


async def test_cacheable_subagents_that_ask_for_each_other_do_not_deadlock():
    model = scripted(root=in_parallel("a", "b", role="peer"), a=delegate("b", "peer"), b=delegate("a", "peer"))
    async with Runtime(model=model, roles={"peer": Role(cacheable=True, can_delegate=True)}) as rt:
        assert "repeats your own or an ancestor's" in await rt.ask("coordinator", "root")


async def test_past_the_depth_that_a_run_sets_the_model_reads_a_refusal():
    model = scripted(root=delegate("one", "coordinator"), one=delegate("two"))
    async with Runtime(model=model) as rt:
        assert "you are at the depth limit of 1" in await rt.ask("coordinator", "root", depth=1)
    assert tools_in(request_for(model, "one")) == []


async def test_past_the_budget_the_model_reads_a_refusal_and_the_run_goes_on():
    async with Runtime(model=scripted(root=delegate("dig")), limits=Limits(steps_per_run=2)) as rt:
        assert "budget has no room" in await rt.ask("coordinator", "root")


@pytest.mark.parametrize("form", [in_parallel, as_json])
@pytest.mark.parametrize("novel", [True, False])
async def test_a_model_that_always_delegates_ends_at_the_caps_with_a_completed_run(form, novel):
    numbers = itertools.count() if novel else itertools.cycle([0, 1])
    model = ScriptedModel(lambda _: form(f"part {next(numbers)}", f"part {next(numbers)}", role="coordinator"))
    providers = {"p": ProviderSettings(wire=model, max_concurrent=1)}
    async with Runtime(model="p", providers=providers, limits=Limits(agents_per_run=20)) as rt:
        run = await rt.submit("root", role="coordinator")
        result, report = await run.result(), await run.report()
    assert result.status == "completed"
    assert "gave no answer of its own" in result.output
    assert result.warnings
    assert len(report.agents) == 21
    assert max(agent.depth for agent in report.agents) == (3 if novel else 2)


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ('{"needs_delegation": true, "subtasks": [', "invalid arguments"),
        ('{"needs_delegation": true, "subtasks": [{"role": "critic"}]}', "description"),
        (as_json("x", role="resercher"), "did you mean 'researcher'"),
    ],
)
async def test_bad_delegation_goes_back_with_the_reason_a_bounded_number_of_times(reply, reason):
    model = ScriptedModel(lambda _: reply)
    async with Runtime(model=model, limits=Limits(repairs=2)) as rt:
        assert (await rt.run("root", role="coordinator")).error.kind == "bad_delegation"
    assert len(model.requests) == 3
    assert reason in results_in(model.requests[1])[0]


async def test_cancelling_the_root_of_a_deep_tree_leaves_nothing_behind(faultline):
    faultline.control(p_stall=1)
    model = scripted(
        root=in_parallel("a", "b", role="coordinator"),
        a=delegate("c", "coordinator"),
        b=delegate("c", "coordinator"),
        c=in_parallel("x", "y"),
    )
    setup = {"providers": {"main": faultline.provider("openai-chat")}, "roles": {"researcher": Role(model="main/m")}}
    async with Runtime(model=model, **setup) as rt:
        run = await rt.submit("root", role="coordinator")
        await until(lambda: faultline.stats()["open_streams"] == 4)
        assert len(agents_in(rt)) == 9
        assert (await run.cancel()).status == "cancelled"
        assert agents_in(rt) == []
        await until(lambda: faultline.stats()["open_streams"] == 0)
        assert Counter(agent.status for agent in (await run.report()).agents) == {"cancelled": 9}
    assert (len(model.requests), faultline.stats()["requests"]) == (5, 4)


@pytest.mark.parametrize("death", ["s/coordinator/0", "s/_coordinator/0", "process"])
async def test_a_killed_parent_finds_its_children_again(tmp_path, death):
    gate = Gate()

    async def slowly(request):
        await gate()
        return "did slow"

    model = scripted(root=in_parallel("quick", "slow"), slow=slowly)
    async with Runtime(state_dir=tmp_path, model=model) as rt:
        run = await rt.submit("root", role="coordinator", session="s", id="r")
        await anext(run.events(["agent_finished"]))
        await gate.reached()
        if death == "process":
            await rt.drain(0)
        else:
            await crash(rt.registry, death)
            await asyncio.sleep(0)
            gate.open()
            await run.result()
    gate.open()
    async with Runtime(state_dir=tmp_path, model=model) as rt:
        run = await rt.attach("r")
        result, report = await run.result(), await run.report()
    assert result.output == "Task 1 (researcher):\ndid quick\n\nTask 2 (researcher):\ndid slow"
    assert len(report.agents) == 3
    asked = Counter(task_of(request) for request in model.requests)
    assert asked == {"root": 2, "quick": 1, "slow": 2 if death == "process" else 1}


async def test_a_member_that_only_delegates_fails_and_cannot_win():
    model = ScriptedModel(lambda request: delegate("part") if request.tools else "an answer")
    async with Runtime(model=model) as rt:
        result = await rt.run("root", team=Team(roles=["coordinator", "writer"], policy="all"))
    assert [member.status for member in result.members] == ["failed", "completed"]


async def test_the_answer_of_a_subagent_suppressed_in_mid_call_does_not_reach_its_parent():
    gate = Gate()

    async def slowly(request):
        await gate()
        return "unwanted"

    async with Runtime(model=scripted(root=delegate("slow"), slow=slowly)) as rt:
        run = await rt.submit("root", role="coordinator", session="s")
        await gate.reached()
        await rt.suppress("s", "researcher", "stop that")
        gate.open()
        assert (await run.result()).output == "Error (suppressed): suppressed by operator: stop that"


async def test_steering_a_resumed_run_reaches_only_its_lead(tmp_path):
    model = scripted(root=delegate("slow"), slow=hang())
    async with Runtime(state_dir=tmp_path, model=model) as rt:
        await rt.submit("root", role="coordinator", id="r")
        await until(lambda: len(model.requests) == 2)
        await rt.drain(0)
    async with Runtime(state_dir=tmp_path, model=(later := scripted()), resume=False) as rt:
        run = await rt.attach("r")
        await run.steer("for the lead")
        await run.result()
    assert {task_of(request) for request in later.requests} == {"slow", "for the lead"}
    assert [message.text for message in request_for(later, "slow").messages] == ["slow"]


async def test_tasks_that_inherit_different_tools_are_not_the_same():
    async def look(): ...

    model = scripted(root=[delegate("a", "with"), delegate("b", "without")], a=delegate("same"), b=delegate("same"))
    leads = {"with": Role(can_delegate=True, tools=[look]), "without": Role(can_delegate=True)}
    async with Runtime(model=model, roles={"researcher": Role(cacheable=True), **leads}) as rt:
        await rt.ask("coordinator", "root")
    assert sorted(tools_in(request) for request in model.requests if task_of(request) == "same") == [[], ["look"]]


async def test_saying_only_that_no_delegation_is_needed_is_no_answer():
    model = ScriptedModel(['```json\n{"needs_delegation": false, "subtasks": []}\n```', "Four."])
    async with Runtime(model=model) as rt:
        assert await rt.ask("coordinator", "What is 2 + 2?") == "Four."


async def test_the_coordinator_may_hand_its_very_task_to_the_planner_which_then_has_its_level():
    def respond(request):
        if results := results_in(request):
            return results[0]
        return "[[SUPPRESS:@coordinator:mine]] planned" if "planner." in request.system else delegate("root", "planner")

    async with Runtime(model=(model := ScriptedModel(respond))) as rt:
        result = await rt.run("root", role="coordinator")
    assert result.output == "planned"
    assert "planner/0 (TACTICAL) cannot suppress coordinator" in result.warnings[0]
    assert "planner" not in model.requests[1].tools[0].parameters["properties"]["subagent_type"]["enum"]


@pytest.mark.parametrize("planner", [Role(level=30), Role(tools=["os:getpid"])])
async def test_a_planner_that_was_given_more_authority_is_not_the_coordinators_to_start(planner):
    async with Runtime(model=scripted(root=delegate("x", "planner")), roles={"planner": planner}) as rt:
        assert "you cannot delegate to 'planner'" in await rt.ask("coordinator", "root")
