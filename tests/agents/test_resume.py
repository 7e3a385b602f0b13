import asyncio
from collections import Counter

import pytest

from registry import Key
from runtime import BeamtreeError, Limits, ProviderSettings, Role, Runtime, Team, tool
from runtime.config import Config
from runtime.testing import ScriptedModel, crash, hang, tool_call
from tests.support.agents import Gate, results_in, take, task_of
from tests.support.waiting import until


class Mailer:
    def __init__(self):
        self.sent = Counter()

    async def send(self, to: str):
        self.sent[to] += 1
        await asyncio.sleep(0)
        return "sent"


@pytest.mark.parametrize(
    ("idempotent", "runs", "told"), [(False, 1, "outcome unknown"), (True, 2, "Done.")], ids=["effect", "idempotent"]
)
@pytest.mark.parametrize("depth", ["agent", "session", "process"])
async def test_an_interrupted_call_is_repeated_only_if_it_is_idempotent(tmp_path, depth, idempotent, runs, told):
    gate = Gate()
    model = ScriptedModel([tool_call("hold"), lambda request: results_in(request)[0]])
    setup = {
        "state_dir": tmp_path,
        "model": model,
        "roles": {"w": Role(tools=[tool(gate, name="hold", idempotent=idempotent)])},
    }
    async with Runtime(**setup) as rt:
        run = await rt.submit("go", role="w", session="s", id="r")
        await gate.reached()
        if depth == "process":
            await rt.drain(0)
        else:
            await crash(rt.registry, "s/w/0" if depth == "agent" else "s/_session/0")
            gate.open()
            await run.result()
    gate.open()
    async with Runtime(**setup) as rt:
        result = await (await rt.attach("r")).result()
    assert told in result.output
    assert (gate.arrivals, len(model.requests)) == (runs, 2)


async def test_unfinished_runs_resume_unasked_only_where_that_is_wanted(tmp_path):
    model = ScriptedModel([hang(), "done"])
    async with Runtime(state_dir=tmp_path, model=model) as rt:
        waiting = asyncio.create_task((await rt.submit("go", role="writer", id="r")).result())
        await until(lambda: model.requests)
        await rt.drain(0)
    with pytest.raises(BeamtreeError, match="attach to it after a restart"):
        await waiting
    async with Runtime(state_dir=tmp_path, model=ScriptedModel(["other"]), resume=False) as rt:
        assert await rt.ask("writer", "something else") == "other"
        assert (await (await rt.attach("r")).report()).status == "running"
    rt = Runtime(state_dir=tmp_path, model=model)
    with rt.events(["run_finished"]) as events:
        async with rt:
            assert [(event.run, event.data["status"]) for event in await take(events)] == [("r", "completed")]


async def test_a_task_that_always_crashes_its_agent_fails_alone_with_its_cause():
    def respond(request):
        return ZeroDivisionError("poison") if "poison" in request.system else "fine"

    model = ScriptedModel(respond)
    roles = {"bad": Role(prompt="poison")}
    async with Runtime(model=model, roles=roles, limits=Limits(crashes_per_step=2)) as rt:
        result = await rt.run("go", team=Team(roles=["bad", "writer"], policy="all"), session="s")
        assert await rt.ask("writer", "still there?", session="s") == "fine"
        assert rt.registry.snapshot(Key("s", "_session")).restarts == 0
    bad, good = result.members
    assert (bad.status, bad.error.kind, good.output) == ("failed", "crashed", "fine")
    assert "ZeroDivisionError: poison" in bad.error.message
    assert sum("poison" in request.system for request in model.requests) == 3


async def test_a_step_that_keeps_taking_the_process_down_is_given_up(tmp_path):
    model = ScriptedModel(lambda request: hang())
    setup = {"state_dir": tmp_path, "model": model, "limits": Limits(interruptions_per_step=2)}
    for life in range(1, 4):
        async with Runtime(**setup) as rt:
            await rt.submit("go", role="writer", id="r")
            await until(lambda life=life: len(model.requests) == life)
            await rt.drain(0)
    async with Runtime(**setup) as rt:
        assert (await rt.run("go", id="r")).error.kind == "interrupted"


async def test_a_tool_that_swallows_its_kill_cannot_write():
    released = asyncio.Event()
    gate = Gate()

    async def stubborn():
        try:
            await gate()
        except asyncio.CancelledError:
            await released.wait()
        return "from the dead"

    model = ScriptedModel([tool_call("stubborn"), lambda request: results_in(request)[0]])
    async with Runtime(model=model, roles={"w": Role(tools=[stubborn])}) as rt:
        run = await rt.submit("go", role="w", session="s")
        await gate.reached()
        rt.registry.lookup(Key("s", "w")).kill()
        released.set()
        assert "outcome unknown" in (await run.result()).output


@pytest.mark.parametrize(("approved", "told"), [(True, "sent"), (False, "an operator denied it: not today")])
async def test_approval_parks_the_run_across_restarts(tmp_path, approved, told):
    mailer = Mailer()
    model = ScriptedModel([tool_call("send", to="boss"), lambda request: results_in(request)[0]])
    setup = {"state_dir": tmp_path, "model": model, "roles": {"w": Role(tools=[tool(mailer.send, approval=True)])}}
    async with Runtime(**setup) as rt:
        await anext((await rt.submit("go", role="w", id="r")).events(["approval_requested"]))
    async with Runtime(**setup, resume=False) as rt:
        run = await rt.attach("r")
        parked = await run.report()
        assert (parked.status, [call.arguments for call in parked.approvals]) == ("waiting", ['{"to":"boss"}'])
        assert not mailer.sent
        await (run.approve() if approved else run.deny(reason="not today"))
        assert (await run.result()).output.endswith(told)
    assert mailer.sent["boss"] == approved


async def test_a_drain_lets_the_step_finish_and_begins_no_other(tmp_path):
    gate = Gate()
    model = ScriptedModel([tool_call("hold"), lambda request: results_in(request)[0]])
    setup = {"state_dir": tmp_path, "model": model, "roles": {"w": Role(tools=[tool(gate, name="hold")])}}
    async with Runtime(**setup) as rt:
        await rt.submit("go", role="w", id="r")
        await gate.reached()
        draining = asyncio.create_task(rt.drain(60))
        await asyncio.sleep(0)
        with pytest.raises(BeamtreeError) as refused:
            await rt.submit("more", role="w")
        gate.open()
        assert await draining
    assert (refused.value.kind, len(model.requests)) == ("draining", 1)
    async with Runtime(**setup) as rt:
        assert (await rt.run("go", id="r")).output == "Done."


@pytest.mark.parametrize("victim", ["_journal", "_sessions", "_resumer", "_work", "_providers", "_tools", "_control"])
async def test_runs_complete_when_one_of_the_runtimes_own_actors_is_killed(tmp_path, victim):
    gate = Gate()

    async def respond(request):
        await gate()
        return task_of(request)

    async with Runtime(state_dir=tmp_path, model=ScriptedModel(respond)) as rt:
        runs = [await rt.submit(f"task {n}", role="writer") for n in range(3)]
        await gate.reached(3)
        await crash(rt.registry, Key("_runtime", victim))
        gate.open()
        assert [(await run.result()).output for run in runs] == ["task 0", "task 1", "task 2"]
        assert await rt.ask("writer", "new") == "new"


async def test_a_drain_delivers_the_answer_in_flight_and_is_not_held_up_by_a_wait_for_budget(tmp_path):
    gate = Gate()

    async def respond(request):
        await gate()
        return "done"

    setup = {"state_dir": tmp_path, "model": ScriptedModel(respond), "limits": Limits(tokens_per_day=6000)}
    async with Runtime(**setup) as rt:
        first = asyncio.create_task(rt.ask("writer", "go"))
        await gate.reached()
        await rt.submit("go", role="writer", session="s", id="second")
        await until(lambda: (agent := rt.registry.snapshot(Key("s", "writer"))) and agent.status == "budget")
        asyncio.get_running_loop().call_soon(gate.open)
        assert await rt.drain(60)
    assert (await first, gate.arrivals) == ("done", 1)
    async with Runtime(**setup) as rt:
        assert await rt.ask("writer", "go", id="second") == "done"


async def test_a_body_that_is_refused_by_a_drain_resumes_later(tmp_path):
    gate = Gate()

    async def body(task):
        await gate()
        return await rt.ask("writer", task)

    setup = {"state_dir": tmp_path, "model": ScriptedModel(["done"]), "roles": {"w": Role(body=body)}}
    async with Runtime(**setup) as rt:
        await rt.submit("go", role="w", id="r")
        await gate.reached()
        asyncio.get_running_loop().call_soon(gate.open)
    rt = Runtime(**setup, resume=False)
    async with rt:
        assert await rt.ask("w", "go", id="r") == "done"


@pytest.mark.parametrize("gate_by", ["suppression", "drain"])
async def test_a_call_that_is_still_queued_is_never_sent_past_a_gate(gate_by):
    gate = Gate()

    async def respond(request):
        await gate()
        return "done"

    providers = {"p": ProviderSettings(wire=ScriptedModel(respond), max_concurrent=1)}
    async with Runtime(model="p", providers=providers) as rt:
        run = await rt.submit("go", team=Team(roles=["writer"] * 5, policy="all"), session="s")
        await until(lambda: sum(each.status == "queued" for each in rt.registry.snapshots(role="writer")) == 4)
        await gate.reached()
        if gate_by == "drain":
            asyncio.get_running_loop().call_soon(gate.open)
            assert await rt.drain(60)
        else:
            await rt.suppress("s", "writer", "enough")
            gate.open()
            assert (await run.result()).status == "suppressed"
    assert gate.arrivals == 1


@pytest.mark.parametrize("remedy", ["reload", "cancel"])
async def test_a_start_without_a_runs_role_leaves_the_run_waiting(tmp_path, remedy):
    model = ScriptedModel([hang(), "done"])
    async with Runtime(state_dir=tmp_path, model=model, roles={"mine": Role()}) as rt:
        await rt.submit("go", role="mine", session="s", id="r")
        await until(lambda: model.requests)
        await rt.drain(0)
    async with Runtime(state_dir=tmp_path, model=model) as rt:
        (run,) = await rt.runs(unfinished=True)
        await until(lambda: any("no role 'mine'" in str(each.waiting_on) for each in rt.registry.snapshots()))
        if remedy == "reload":
            await rt.reload(Config(roles={"mine": Role()}))
            assert (await run.result()).output == "done"
        else:
            assert (await run.cancel()).status == "cancelled"


async def test_suppression_ends_an_agent_that_is_parked_for_approval():
    model = ScriptedModel([tool_call("send", to="boss")])
    async with Runtime(model=model, roles={"w": Role(tools=[tool(Mailer().send, approval=True)])}) as rt:
        run = await rt.submit("go", role="w", session="s")
        await anext(run.events(["approval_requested"]))
        await rt.suppress("s", "w", "not now")
        assert (await run.result()).status == "suppressed"
