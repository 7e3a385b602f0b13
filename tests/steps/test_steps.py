"""What each kind of step holds, and how the `Steps` operation gives them."""

import asyncio
import json

import pytest

from registry import Key
from runtime import Context, Role, Runtime, tool
from runtime.control.operations import Steps
from runtime.errors import UsageError
from runtime.testing import ScriptedModel, crash, hang, tool_call
from tests.support.agents import Gate, perform, results_in
from tests.support.deployments import deployed
from tests.support.waiting import until


@tool(approval=True)
async def pay(amount: int):
    await asyncio.sleep(3)
    return f"paid {amount}"


async def dig():
    return "x" * 240_000 + "END"


def of_kind(steps, kind):
    return [step for step in steps if step.kind == kind]


async def waiting(run):
    async for _ in run.events(["approval_requested", "question_asked"], after=0):
        return


@pytest.mark.virtual_time
async def test_tool_calls_have_their_arguments_results_times_and_approvals():
    model = ScriptedModel([tool_call("pay", amount=9000), tool_call("pay", amount=5), "Done."], delay=2)
    async with Runtime(model=model, roles={"clerk": Role(tools=[pay])}) as rt:
        run = await rt.submit("t" * 900, role="clerk")
        await waiting(run)
        assert [step.status for step in await run.steps()] == ["open", "done", "open"]
        await asyncio.sleep(60)
        await run.approve(arguments={"amount": 10})
        await asyncio.sleep(1)
        await run.steer("Be careful")
        await asyncio.sleep(60)
        await run.deny(reason="once is enough")
        await run.result()
        steps = await run.steps()

    kinds = ["task", "model", "approval", "tool", "message", "model", "approval", "tool", "model", "result"]
    assert [step.kind for step in steps if step.kind != "resume"] == kinds
    assert (steps[0].id, steps[0].text, steps[0].status, steps[-1].text) == ("0:0", "t" * 900, "done", "Done.")
    (changed, denied), (paid, refused) = of_kind(steps, "approval"), of_kind(steps, "tool")
    assert (json.loads(changed.arguments), changed.details["approved"]) == ({"amount": 9000}, True)
    assert json.loads(changed.details["arguments"]) == json.loads(paid.arguments) == {"amount": 10}
    assert (paid.result, paid.parent) == ("paid 10", steps[1].id)
    assert [round(step.seconds) for step in (steps[1], changed, paid)] == [2, 60, 3]
    assert (denied.text, denied.details["approved"]) == ("once is enough", False)
    assert (refused.status, refused.details["attempts"]) == ("failed", 0)
    assert [(each.text, each.details["read"]) for each in of_kind(steps, "message")] == [("Be careful", True)]


async def lookup(order: int):
    if order < 0:
        raise KeyError("no such order")
    return {"order": order}


async def flow(task: str, ctx: Context):
    await ctx.step(lookup, 7)
    with pytest.raises(KeyError):
        await ctx.step(lookup, -1)
    return await ctx.ask("writer", await ctx.receive("tone", prompt="Which tone?"))


async def test_a_workflows_steps_questions_and_children(deployment):
    async with deployed(model=ScriptedModel(["Dear you"]), roles={"flow": Role(body=flow), "writer": Role()}) as rt:
        run = await rt.submit("go", role="flow")
        await waiting(run)
        await run.send("warm", topic="tone")
        await run.result()
        steps = await run.steps()

    found, missing, _, ask = of_kind(steps, "step")
    assert (found.text, found.result) == ("lookup(7)", '{"order":7}')
    assert (missing.status, missing.error.kind) == ("failed", "KeyError")
    assert [(x.text, x.result, x.status) for x in of_kind(steps, "question")] == [("Which tone?", "warm", "done")]
    assert [(x.text, x.parent) for x in of_kind(steps, "task")] == [("go", None), ("warm", ask.id)]
    assert [x.request and x.request.messages[0].text for x in of_kind(steps, "model")] == ["warm", None]


@pytest.mark.virtual_time
async def test_a_crash_is_a_step_and_a_tool_that_a_cancel_interrupts_has_an_unknown_outcome():
    gate = Gate()

    async def slow():
        await gate()

    model = ScriptedModel([hang(), tool_call("slow")])
    async with Runtime(model=model, roles={"w": Role(tools=[slow])}) as rt:
        run = await rt.submit("go", role="w", session="s")
        await until(lambda: model.requests)
        await crash(rt.registry, Key("s", "w", 0))
        await gate.reached()
        await run.cancel()
        steps = await run.steps()
    assert [(step.kind, step.status) for step in steps if step.key] == [
        ("task", "failed"), ("model", "unknown"), ("crash", "failed"),
        ("model", "done"), ("tool", "unknown"), ("result", "failed"),
    ]  # fmt: skip


@pytest.mark.virtual_time
async def test_a_large_output_is_whole_unless_texts_are_to_be_cut():
    async with Runtime(model=ScriptedModel([tool_call("dig"), "ok"]), roles={"w": Role(tools=[dig])}) as rt:
        run = await rt.submit("go", role="w")
        await run.result()
        [step] = of_kind(await run.steps(), "tool")
        cuts = [(await perform(rt, Steps(run.id, chars=chars)))["steps"][2] for chars in (5, 200_000)]
        [whole] = (await perform(rt, Steps(run.id, step=step.id)))["steps"]
    assert step.result == whole["result"] == await dig()
    assert [(each["result"], each["cut"]) for each in cuts] == [("x" * n, {"result": 240_003}) for n in (5, 200_000)]


@pytest.mark.virtual_time
async def test_polling_gives_only_what_has_changed_and_adds_up_to_a_fresh_read():
    def respond(request):
        if request.system.startswith("Lead") and not results_in(request):
            return [tool_call("task", subagent_type="w", description=name) for name in "ab"]
        return "done" if results_in(request) else tool_call("pay", amount=1)

    roles = {"lead": Role(prompt="Lead", can_delegate=True), "w": Role(tools=[tool(pay.function, approval=False)])}
    async with Runtime(model=ScriptedModel(respond, delay=1), roles=roles) as rt:
        run, held, cursor, sent = await rt.submit("go", role="lead"), {}, 0, []
        while True:
            page = await perform(rt, Steps(run.id, after=cursor, limit=2))
            assert all(held.get(step["id"]) != step for step in page["steps"])
            held, cursor = held | {step["id"]: step for step in page["steps"]}, page["cursor"]
            sent += page["steps"]
            if page["finished"] and not page["more"]:
                break
            await asyncio.sleep(0 if page["more"] else 0.7)
        fresh = await perform(rt, Steps(run.id))
        finished = [event.seq async for event in run.events(["model_finished"], after=0)]
        child = await perform(rt, Steps(run.id, agent=sent[-3]["agent"]))

    assert sorted(held.values(), key=lambda step: step["seq"]) == fresh["steps"]
    assert any(step["status"] == "open" and step["kind"] == "tool" for step in sent)
    assert [step["seq"] for step in fresh["steps"] if step["kind"] == "model"] == finished
    assert len({step["agent"] for step in child["steps"]}) == 1
    by_id = {step["id"]: step for step in fresh["steps"]}
    assert [by_id[x["parent"]]["name"] for x in fresh["steps"][1:] if x["kind"] == "task"] == ["task", "task"]


async def test_the_changes_of_each_request_add_up_to_it(deployment):
    model = ScriptedModel([tool_call("lookup", order=1), tool_call("lookup", order=2), "ok"])
    async with deployed(model=model, roles={"w": Role(prompt="Look.", tools=[lookup])}) as rt:
        run = await rt.submit("go", role="w")
        await run.result()
        steps = (await perform(rt, Steps(run.id, changes=True, requests=True)))["steps"]
    request = {"messages": []}
    for step in (each for each in steps if each["kind"] == "model"):
        changes, _ = step["changes"], step["changes"].pop("follows")
        kept = request["messages"][: changes.pop("keeps")]
        request |= {**changes, "messages": kept + changes["messages"]}
        assert request == step["request"]
    assert (list(changes), len(changes["messages"]), len(kept)) == (["messages"], 2, 3)


@pytest.mark.virtual_time
async def test_what_is_not_there_is_refused_and_a_forgotten_run_is_not_remembered():
    async with Runtime(model=ScriptedModel(["ok"]), roles={"w": Role()}) as rt:
        run = await rt.submit("go", role="w", session="s")
        await run.result()
        for wanted, kind in [({"step": "0:9"}, "unknown_step"), ({"agent": "9"}, "unknown_agent")]:
            with pytest.raises(UsageError) as refused:
                await perform(rt, Steps(run.id, **wanted))
            assert refused.value.kind == kind
        await rt.forget("s")
        assert not rt._tree.operations._steps._kept
        with pytest.raises(UsageError, match="has no run"):
            await run.steps()
