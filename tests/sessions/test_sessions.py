import asyncio
import gc
from functools import partial

import pytest

from registry import Key
from runtime import BeamtreeError, Limits, Role, Team, UsageError, tool
from runtime.agents import AgentRun
from runtime.testing import ScriptedModel, hang, tool_call
from tests.support.agents import Gate, assert_valid, dumped, results_in, task_of
from tests.support.deployments import deployed
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("deployment")


def echo():
    return ScriptedModel(lambda request: " ".join(message.text for message in request.messages[::2]))


def awake(rt):
    return {each.key.session for each in rt.registry.snapshots()} - {"_runtime"}


async def test_a_session_keeps_its_conversation_across_runs_and_restarts(tmp_path):
    async with deployed(state_dir=tmp_path, model=echo()) as rt:
        assert await rt.ask("writer", "one", session="s") == "one"
        assert await rt.ask("critic", "two", session="s") == "one two"
        assert await rt.ask("writer", "apart") == "apart"
    async with deployed(state_dir=tmp_path, model=echo(), limits=Limits(turns_per_session=2)) as rt:
        assert await rt.ask("writer", "three", session="s") == "one two three"
        assert await rt.ask("writer", "four", session="s") == "two three four"


async def test_only_the_role_that_called_the_tools_is_shown_the_calls():
    model = ScriptedModel([tool_call("look"), "found", "mine", "theirs"])
    async with deployed(model=model, roles={"w": Role(tools=[tool(lambda: "secret", name="look")])}) as rt:
        for role in ("w", "w", "critic"):
            await rt.ask(role, "go", session="s")
    assert (results_in(model.requests[2]), results_in(model.requests[3])) == (["secret"], [])


async def test_a_cancelled_turn_tells_the_next_what_ran_and_what_did_not():
    gate = Gate()
    tools = [tool(gate, name="begun"), tool(lambda: None, name="parked", approval=True)]
    model = ScriptedModel([[tool_call("begun"), tool_call("parked")], "ok"])
    async with deployed(model=model, roles={"w": Role(tools=tools)}) as rt:
        run = await rt.submit("go", role="w", session="s")
        await gate.reached()
        await run.cancel()
        await rt.ask("w", "what happened?", session="s")
    begun, parked = results_in(model.requests[1])
    assert "outcome unknown" in begun
    assert "was not run" in parked
    assert_valid(model.requests)


@pytest.mark.one_process
@pytest.mark.slow
async def test_idle_sessions_hibernate_leave_nothing_and_wake_intact():
    async with deployed(model=echo(), limits=Limits(session_idle=0.01)) as rt:
        await rt.ask("writer", "warm-up")
        await until(lambda: not rt._tree.sessions.directory.sessions)
        tasks = len(asyncio.all_tasks())
        await asyncio.gather(*(rt.ask("writer", f"hello{n}", session=f"s{n}") for n in range(200)))
        await until(lambda: not awake(rt) and len(asyncio.all_tasks()) <= tasks)
        gc.collect()
        assert not [
            each for each in gc.get_objects() if isinstance(each, AgentRun) and each.environment is rt._tree.services
        ]
        assert await rt.ask("writer", "again", session="s7") == "hello7 again"


async def test_a_run_that_arrives_while_its_session_closes_is_not_lost():
    async with deployed(model=ScriptedModel(task_of), limits=Limits(session_idle=0)) as rt:
        for turns in range(40):
            assert await rt.ask("writer", f"task {turns}", session="s") == f"task {turns}"
            for _ in range(turns):
                await asyncio.sleep(0)


async def test_runs_of_one_session_work_side_by_side_under_their_own_keys():
    model = ScriptedModel(lambda _: hang())
    async with deployed(model=model) as rt:
        first, _ = [await rt.submit("go", role="writer", session="s") for _ in range(2)]
        await until(lambda: len(model.requests) == 2)
        assert sorted(row["key"] for row in await dumped(rt, role="writer")) == ["s/writer/0", "s/writer/1"]
        await first.cancel()
        assert sorted(row["key"] for row in await dumped(rt, role="writer")) == ["s/writer/1"]


async def test_an_id_names_one_run_however_often_it_is_submitted():
    model = ScriptedModel(["once"])
    async with deployed(model=model) as rt:
        results = await asyncio.gather(*(rt.run("go", role="writer", id="r") for _ in range(5)))
        results.append(await rt.run("something else", role="nobody", id="r"))
        run = await rt.attach("r")
        assert [event.type async for event in run.events()] == ["run_finished"]
        results.append(await run.cancel())
    assert {result.output for result in results} == {"once"}


@pytest.mark.one_process
async def test_a_run_goes_ahead_even_if_its_submitter_gives_up():
    model = ScriptedModel(["done"])
    async with deployed(model=model) as rt:
        submitting = asyncio.create_task(rt.submit("go", role="writer"))
        await asyncio.sleep(0)
        submitting.cancel()
        await until(lambda: model.requests)
    assert task_of(model.requests[0]) == "go"


async def test_past_the_bound_on_runs_the_answer_is_busy():
    async with deployed(model=(model := ScriptedModel([hang(), "ok"])), limits=Limits(active_runs=1)) as rt:
        submit = partial(rt.submit, "go", role="writer", session="s")  # on one worker, since each has its own bound
        first = await submit()
        await until(lambda: model.requests)
        with pytest.raises(BeamtreeError) as refused:
            await submit()
        await first.cancel()
        assert (await submit()).id != first.id
    assert refused.value.kind == "busy"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"task": " \n"}, "the task is empty"),
        ({"task": "x" * 1_000_001}, "limits.task_chars"),
        ({"task": "bad \udcff"}, "is not text"),
        ({"task": 7}, "a task is text or a pydantic model, not int"),
        ({"role": "critik"}, "did you mean 'critic'"),
        ({"team": "nobody"}, "there is no team 'nobody'"),
        ({"role": "critic", "team": Team(roles=["critic"])}, "choose one"),
        ({"session": "_runtime"}, "the runtime's own"),
        ({"id": ""}, "1 to 200 characters"),
        ({"model": "nowhere/m"}, "known provider"),
        ({"sesion": "s"}, "did you mean 'session'"),
        ({"timeout": "soon"}, "not a duration"),
    ],
)
async def test_a_request_that_could_only_fail_is_refused(arguments, message):
    async with deployed(model=echo()) as rt:
        with pytest.raises(UsageError, match=message):
            await rt.submit(**{"task": "go"} | arguments)
        assert await rt.runs() == []


async def test_a_session_whose_stored_state_is_unreadable_fails_its_runs_alone(monkeypatch):
    from runtime.durable import _session
    from runtime.journal import Put
    from supervisors import RestartBudget

    monkeypatch.setattr(_session, "_BUDGET", RestartBudget(1, 60))
    async with deployed(model=echo()) as rt:
        await rt._tree.services.journal.commit(None, Put("bad", "turn/1", "not JSON"))
        result = await rt.run("go", role="writer", session="bad")
        assert await rt.ask("writer", "fine", session="good") == "fine"
        assert Key("bad", "_session") not in rt.registry
    assert (result.status, result.error.kind) == ("failed", "crashed")
