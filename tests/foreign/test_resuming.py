"""A body that makes its own model calls, through crashes, divergence, retries and forks. Its rules have other tests."""

import asyncio
import json
from collections import Counter
from itertools import count

import pytest
from pydantic import BaseModel

from runtime import BeamtreeError, Limits, Role, Runtime, UsageError
from runtime.control import operations as ops
from runtime.foreign import _conversations
from runtime.testing import Recording, ScriptedModel, tool_call
from tests.foreign.clients import post, say
from tests.support.agents import perform, results_in, task_of

STEPS = ["reserve", "charge", "ship"]
TOOLS = [{"type": "function", "function": {"name": name, "parameters": {}}} for name in STEPS]


def clerk(request):
    """Calls each tool in turn, and then tells what they said."""
    results = results_in(request)
    return tool_call(STEPS[len(results)]) if len(results) < len(STEPS) else " | ".join(results)


class Shop:
    """A program whose tool `stops_in` crashes it, once."""

    def __init__(self, stops_in="charge", model=clerk, **role):
        self.stops_in, self.prompt, self.done = stops_in, "You keep a shop.", Counter()
        self.model = ScriptedModel(model)
        self.options = {"roles": {"shop": Role(body=self.body, **role)}, "model": self.model}

    async def body(self, task, ctx):
        messages = [{"role": "system", "content": self.prompt}, {"role": "user", "content": task}]
        while True:
            _, reply = await post(ctx.endpoint, {"model": "any", "messages": messages, "tools": TOOLS})
            messages.append(message := reply["choices"][0]["message"])
            if not message.get("tool_calls"):
                return message["content"]
            for call in message["tool_calls"]:
                result = await self.tool(call["function"]["name"])
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})

    async def tool(self, name):
        self.done[name] += 1
        if name == self.stops_in:
            self.stops_in = None
            await self.stop()
        return f"{name} ok"

    async def stop(self):
        raise RuntimeError("boom")


class HangingShop(Shop):
    def __init__(self, **options):
        super().__init__(**options)
        self.hangs = asyncio.Event()

    async def stop(self):
        self.hangs.set()
        await asyncio.Future()


class ChangingShop(Shop):
    async def stop(self):
        self.prompt = "You keep a secret bakery."
        raise RuntimeError("boom")


@pytest.fixture
def no_patience(monkeypatch):
    monkeypatch.setattr(_conversations, "QUIET", 0)


def check_resumed(shop, result):
    reserve, charge, ship = result.output.split(" | ")
    assert (reserve, ship) == ("reserve ok", "ship ok")
    assert charge.startswith("charge: outcome unknown")
    assert (shop.done, len(shop.model.requests)) == (Counter(STEPS), 4)


async def test_a_crash_repeats_no_tool_and_each_reply_counts_once():
    shop = Shop()
    async with Runtime(**shop.options) as rt:
        run = await rt.submit("order 7", role="shop")
        check_resumed(shop, result := await run.result())
        steps, events = await run.steps(), [event async for event in run.events(after=0)]

    assert (steps.usage, list(steps.lacks)) == (result.usage, [])
    assert result.usage.tokens
    tools = [(each.name, each.status, each.result[:12]) for each in steps if each.kind == "tool"]
    assert tools == [
        ("reserve", "done", "reserve ok"),
        ("charge", "unknown", "charge: outc"),
        ("ship", "done", "ship ok"),
    ]
    requests = [each.request for each in steps if each.kind == "model" and "answered_by" not in each.details]
    assert [(x.system, x.messages, x.tools) for x in requests] == [
        (x.system, x.messages, x.tools) for x in shop.model.requests
    ]
    told = Counter(event.type for event in events)
    assert (told["model_finished"], told["tool_started"], told["tool_finished"]) == (4, 3, 3)


@pytest.mark.slow
async def test_replay_runs_the_tools_again_and_pays_nothing_again():
    shop = Shop(recovery="replay")
    async with Runtime(**shop.options) as rt:
        assert (await rt.run("order 7", role="shop")).output == "reserve ok | charge ok | ship ok"
    assert (shop.done, len(shop.model.requests)) == ({"reserve": 2, "charge": 2, "ship": 1}, 4)


@pytest.mark.slow
async def test_an_idempotent_tool_that_was_interrupted_runs_again():
    shop = Shop(idempotent_tools=["reserve", "charge"])
    async with Runtime(**shop.options) as rt:
        assert (await rt.run("order 7", role="shop")).output == "reserve ok | charge ok | ship ok"
    assert (shop.done, len(shop.model.requests)) == ({"reserve": 1, "charge": 2, "ship": 1}, 4)


async def test_dump_names_the_running_tool_and_another_runtime_takes_the_conversation_up(tmp_path):
    shop = HangingShop()
    async with Runtime(**shop.options, state_dir=tmp_path) as rt:
        run = await rt.submit("order 7", role="shop")
        await shop.hangs.wait()
        [row] = (await perform(rt, ops.Dump(role="shop")))["actors"]
        assert (row["status"], row["waiting_on"]) == ("tool", "tool charge")
        assert "waits on tool charge" in (await perform(rt, ops.Why(row["key"])))["cause"]
        assert [call.name for call in (await run.report()).agents[0].open_calls] == ["charge"]
        await rt.drain(0)
    async with Runtime(**shop.options, state_dir=tmp_path) as rt:
        check_resumed(shop, await (await rt.attach(run.id)).result())


@pytest.mark.slow
async def test_replies_are_progress_but_steps_bound_a_program_that_always_crashes():
    numbers = count()

    async def body(task, ctx):
        await say(ctx, f"try {next(numbers)}")
        raise RuntimeError("boom")

    limits = Limits(crashes_per_step=1, steps_per_agent=3)
    async with Runtime(
        roles={"shop": Role(body=body)}, model=(model := ScriptedModel(lambda _: "hm")), limits=limits
    ) as rt:
        assert (await rt.run("go", role="shop")).error.kind == "step_limit"
    assert len(model.requests) == 3


@pytest.mark.slow
async def test_a_recorded_reply_is_no_progress():
    async def body(task, ctx):
        await say(ctx)
        raise RuntimeError("boom")

    model, limits = ScriptedModel(["hm"]), Limits(crashes_per_step=2)
    async with Runtime(roles={"shop": Role(body=body)}, model=model, limits=limits) as rt:
        assert (await rt.run("go", role="shop")).error.kind == "crashed"


async def diverged(run):
    async for event in run.events(after=0):
        if event.type == "question_asked":
            return event
    raise AssertionError(await run.result())


@pytest.mark.parametrize("action", ["reuse", "retry"])
async def test_a_changed_prompt_waits_for_an_operator(action, no_patience):
    shop = ChangingShop()
    async with Runtime(**shop.options) as rt:
        run = await rt.submit("order 7", role="shop")
        key = (await diverged(run)).key
        [waiting] = (await perform(rt, ops.Why(key)))["waiting_for"]
        assert (waiting["kind"], shop.done["reserve"], len(shop.model.requests)) == ("diverged", 1, 2)
        assert ("a shop." in waiting["call"], "a secret bakery." in waiting["instead"]) == (True, True)
        assert "reserve, charge" in waiting["message"]
        assert "bakery" not in json.dumps([await perform(rt, ops.Dump()), await perform(rt, ops.Runs())])
        with pytest.raises(UsageError, match='choose "reuse" or "retry"'):
            await run.resolve("result", "fine")
        await run.resolve(action)
        result = await run.result()
    assert shop.model.requests[-1].system == shop.prompt
    if action == "reuse":
        check_resumed(shop, result)
    else:
        assert (result.output, shop.done["charge"]) == ("reserve ok | charge ok | ship ok", 2)


@pytest.mark.slow
async def test_a_run_that_diverged_leaves_memory_and_is_decided_there(no_patience):
    shop = ChangingShop()
    async with Runtime(**shop.options, limits=Limits(session_idle=0.001)) as rt:
        await diverged(run := await rt.submit("order 7", role="shop"))
        while not (await perform(rt, ops.Dump(role="shop")))["parked_runs"]:
            await asyncio.sleep(0.005)
        await run.resolve("reuse")
        check_resumed(shop, await run.result())


@pytest.mark.slow
async def test_under_middleware_each_reply_is_one_step_and_counts_once():
    class Passing:
        async def model(self, ctx, request, next):
            return await next(request)

    shop = Shop()
    async with Runtime(**shop.options, middleware=[Passing()]) as rt:
        run = await rt.submit("order 7", role="shop")
        check_resumed(shop, result := await run.result())
        steps = await run.steps()
    plain = Shop()
    async with Runtime(**plain.options) as rt:
        assert (await rt.run("order 7", role="shop")).usage == result.usage == steps.usage
    calls = [x.details["tool_calls"] for x in steps if x.kind == "model" and "answered_by" not in x.details]
    assert [[call["name"] for call in each] for each in calls] == [["reserve"], ["charge"], ["ship"], []]


@pytest.mark.slow
async def test_a_program_that_is_mended_goes_on_with_no_decision(tmp_path, no_patience):
    shop = ChangingShop()
    async with Runtime(**shop.options, state_dir=tmp_path) as rt:
        await diverged(run := await rt.submit("order 7", role="shop"))
    shop.prompt = "You keep a shop."
    async with Runtime(**shop.options, state_dir=tmp_path) as rt:
        run = await rt.attach(run.id)
        events = [event.type async for event in run.events(after=0)]
        check_resumed(shop, await run.result())
    assert (events.count("question_asked"), events.count("question_closed")) == (1, 1)


@pytest.mark.slow
async def test_a_new_conversation_waits_until_the_recorded_ones_are_taken_up(monkeypatch):
    monkeypatch.setattr(_conversations, "QUIET", 3600)
    shop = Shop()

    async def body(task, ctx):
        if shop.stops_in:
            await shop.body("order 1", ctx)
        new = asyncio.ensure_future(shop.body("order 2", ctx))
        while "matches no record" not in (await perform(rt, ops.Dump(role="shop")))["actors"][0]["waiting_on"]:
            assert not (await asyncio.wait([new], timeout=0))[0]
        return [await shop.body("order 1", ctx), await new]

    async with Runtime(roles={"shop": Role(body=body)}, model=shop.model) as rt:
        assert (await rt.run("go", role="shop")).status == "completed"
    assert Counter(map(task_of, shop.model.requests)) == {"order 1": 4, "order 2": 4}
    assert shop.done == Counter(STEPS * 2)


async def test_a_retry_repeats_no_tool():
    def out_of_credit(request):
        if len(shop.model.requests) == 3:
            raise BeamtreeError("no_credit", "pay up")
        return clerk(request)

    shop = Shop(stops_in=None, model=out_of_credit)
    async with Runtime(**shop.options) as rt:
        run = await rt.submit("order 7", role="shop")
        assert (await run.result()).status == "failed"
        assert (await (await run.retry()).result()).output == "reserve ok | charge ok | ship ok"
    assert (shop.done, len(shop.model.requests)) == (Counter(STEPS), 5)


class Receipt(BaseModel):
    total: int


@pytest.mark.slow
async def test_a_retry_asks_again_for_an_answer_that_would_not_do():
    answers = ['{"total": 3}', "three"]
    shop = Shop(stops_in=None, model=lambda request: clerk(request) if len(results_in(request)) < 3 else answers.pop())
    async with Runtime(**shop.options) as rt:
        run = await rt.submit("order 7", role="shop", output=Receipt)
        assert (await run.result()).error.kind == "invalid_output"
        assert json.loads((await (await run.retry()).result()).output) == {"total": 3}
    assert shop.done == Counter(STEPS)


@pytest.mark.parametrize(
    ("kind", "again", "requests"), [("model", ["charge", "ship"], 3), ("tool", ["charge", "ship"], 2)]
)
@pytest.mark.slow
async def test_a_fork_keeps_what_came_before_its_step(kind, again, requests):
    shop = Shop(stops_in=None)
    async with Runtime(**shop.options) as rt:
        run = await rt.submit("order 7", role="shop")
        output = (await run.result()).output
        step = [each for each in await run.steps() if each.kind == kind][1]
        with pytest.raises(UsageError, match="reads no message"):
            await run.fork(step.id, message="hurry")
        fork = await run.fork(step.id)
        async for event in fork.events(after=0):
            if event.type == "approval_requested":
                await fork.approve()
        assert (await fork.result()).output == output
    assert (shop.done, len(shop.model.requests)) == (Counter(STEPS + again), 4 + requests)


@pytest.mark.slow
async def test_an_export_has_its_requests_and_replies():
    shop, again = Shop(stops_in=None), Shop(stops_in=None)
    async with Runtime(**shop.options) as rt:
        result = await rt.run("order 7", role="shop")
        recording = Recording(await perform(rt, ops.Export(result.id)))
    last = [each for each in recording.steps if each.kind == "model" and each.request][-1]
    assert (last.request.messages, last.text) == (shop.model.requests[-1].messages, result.output)
    assert (await recording.replay(Runtime(**again.options))).output == result.output
    assert (again.model.requests, again.done) == ([], {})
