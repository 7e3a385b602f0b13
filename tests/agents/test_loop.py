import asyncio
import re

import pytest
from pydantic import BaseModel

from runtime import BeamtreeError, Limits, Role, Runtime, Team, tool
from runtime.model import ToolCall
from runtime.testing import ScriptedModel, fault, tool_call
from tests.support.agents import Gate, assert_valid, results_in, take, task_of, tools_in
from tests.support.faultline import answer


async def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def runtime(model, *tools, limits=None, **role):
    return Runtime(model=model, roles={"worker": Role(tools=tools, **role)}, limits=limits)


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "anthropic"])
async def test_a_tool_round_and_a_streamed_answer_on_every_protocol(faultline, api):
    faultline.control(tool_rounds=1)
    providers = {"main": faultline.provider(api)}
    async with Runtime(model="main/m", providers=providers, roles={"worker": Role(tools=[add])}) as rt:
        run = await rt.submit("sum it", role="worker")
        streamed = [event.data["text"] async for event in run.events(["text"])]
        result = await run.result()
    assert result.output == "".join(streamed) == answer("sum it")
    assert result.usage.output_tokens == 52
    assert (faultline.stats()["requests"], faultline.stats()["invalid"]) == (2, 0)


async def test_mistakes_go_back_to_the_model_as_errors():
    async def explode():
        raise ValueError("no such row")

    model = ScriptedModel([[tool_call("add", a="x", b=1), tool_call("ad"), tool_call("explode")], "sorry"])
    async with runtime(model, add, explode) as rt:
        assert await rt.ask("worker", "go") == "sorry"
    bad_argument, unknown, raised = model.requests[1].messages[-3:]
    assert "invalid arguments" in bad_argument.text
    assert "did you mean 'add'" in unknown.text
    assert raised.text == "ValueError: no such row"
    assert bad_argument.is_error
    assert unknown.is_error
    assert raised.is_error


async def test_calls_run_side_by_side_and_answer_in_the_order_asked():
    second_done = asyncio.Event()

    async def slow():
        await second_done.wait()
        return "first"

    async def quick():
        second_done.set()
        return "second"

    model = ScriptedModel([[tool_call("slow"), tool_call("quick")], "done"])
    async with runtime(model, slow, quick) as rt:
        await rt.ask("worker", "go")
    assert results_in(model.requests[1]) == ["first", "second"]


async def test_reused_call_ids_are_made_unique_even_across_runs():
    def call(a):
        return ToolCall(id="same", name="add", arguments=f'{{"a": {a}, "b": 0}}')

    model = ScriptedModel([[call(1), call(2)], call(3), "one", call(4), "two"])
    async with runtime(model, add) as rt:
        await rt.ask("worker", "go", session="s")
        await rt.ask("worker", "again", session="s")
    assert_valid(model.requests)
    assert results_in(model.requests[-1]) == ["1", "2", "3", "4"]


async def test_an_answer_that_stays_cut_off_is_a_failure_and_not_an_output():
    model = ScriptedModel(lambda request: "word " * 100)
    async with runtime(model, max_output_tokens=5) as rt:
        result = await rt.run("go", role="worker")
    assert (result.status, result.output, result.error.kind) == ("failed", None, "truncated")
    assert result.partial == "word " * 4
    assert len(model.requests) == 2


async def test_a_cut_off_answer_gets_one_chance_to_be_shorter():
    model = ScriptedModel(["word " * 100, "short"])
    async with runtime(model, max_output_tokens=5) as rt:
        assert await rt.ask("worker", "go") == "short"


async def test_an_empty_reply_is_no_answer():
    async with runtime(ScriptedModel(["", "here it is", "", " \n"]), limits=Limits(repairs=1)) as rt:
        assert await rt.ask("worker", "go") == "here it is"
        assert (await rt.run("go", role="worker")).error.kind == "empty_answer"


async def test_a_providers_error_is_a_result_and_not_a_crash():
    async with runtime(ScriptedModel([fault("bad_key")])) as rt:
        with pytest.raises(BeamtreeError) as raised:
            await rt.ask("worker", "go", id="r")
        (agent,) = (await (await rt.attach("r")).report()).agents
    assert (raised.value.kind, raised.value.result.id) == ("bad_key", "r")
    assert agent.last_crash is None


class City(BaseModel):
    name: str
    people: int


async def test_invalid_output_is_sent_back_with_the_reason():
    model = ScriptedModel(['{"name": "Lima"}', '```json\n{"name": "Lima", "people": 10}\n```'])
    async with runtime(model) as rt:
        assert await rt.ask("worker", "a city", output=City) == City(name="Lima", people=10)
    assert "people: Field required" in task_of(model.requests[1])


async def test_repairs_are_bounded():
    model = ScriptedModel(lambda request: "no JSON")
    async with runtime(model, limits=Limits(repairs=2)) as rt:
        with pytest.raises(BeamtreeError, match="does not fit its schema"):
            await rt.ask("worker", "a city", output=City)
    assert len(model.requests) == 3


async def test_an_agent_that_repeats_itself_is_stopped():
    model = ScriptedModel(lambda request: tool_call("add", a=len(results_in(request)) % 2, b=0))
    async with runtime(model, add, limits=Limits(steps_without_progress=3)) as rt:
        result = await rt.run("go", role="worker")
    assert result.error.kind == "no_progress"
    assert len(model.requests) == 2 + 3


async def test_an_agent_that_makes_progress_for_ever_meets_the_step_limit():
    model = ScriptedModel(lambda request: ["so far", tool_call("add", a=len(request.messages), b=0)])
    async with runtime(model, add, limits=Limits(steps_per_agent=12)) as rt:
        result = await rt.run("go", role="worker")
    assert (result.error.kind, result.partial, len(model.requests)) == ("step_limit", "so far", 12)


async def test_oversized_output_is_stored_aside_and_can_be_read_to_its_end():
    whole = "".join(f"line {n}\n" for n in range(400))

    async def big():
        return whole

    def read_on(request):
        if not (results := results_in(request)):
            return tool_call("big")
        if "read_output(" not in results[-1]:
            return "".join(text.split("\n[Characters")[0] for text in results)
        handle, offset = results[-1].split('handle="')[1].removesuffix(")]").split('", offset=')
        return tool_call("read_output", handle=handle, offset=int(offset))

    model = ScriptedModel(read_on)
    async with runtime(model, big, limits=Limits(tool_output_chars=1000)) as rt:
        assert await rt.ask("worker", "go") == whole
    assert max(map(len, results_in(model.requests[-1]))) <= 1000
    assert (tools_in(model.requests[0]), tools_in(model.requests[1])) == (["big"], ["big", "read_output"])


async def test_a_message_steered_in_during_a_tool_call_follows_its_result():
    gate = Gate()
    model = ScriptedModel([tool_call("hold"), lambda request: f"heard {task_of(request)}"])
    async with runtime(model, tool(gate, name="hold")) as rt:
        run = await rt.submit("go", role="worker")
        await gate.reached()
        await run.steer("in French")
        gate.open()
        assert (await run.result()).output == "heard in French"
        with pytest.raises(BeamtreeError, match="no agent that can still read"):
            await run.steer("too late")
    assert_valid(model.requests)


async def test_a_message_steered_in_during_the_last_reply_is_still_answered():
    gate = Gate()

    async def slowly(request):
        await gate()
        return "in English"

    model = ScriptedModel([slowly, "en français"])
    async with runtime(model) as rt:
        run = await rt.submit("go", role="worker")
        await gate.reached()
        await run.steer("in French")
        gate.open()
        assert (await run.result()).output == "en français"
    assert [each.text for each in model.requests[1].messages] == ["go", "in English", "in French"]


async def test_a_broken_stream_resets_what_subscribers_saw():
    async with runtime(ScriptedModel([fault("broken_stream", after="wrong"), "right"])) as rt:
        with rt.events(["text", "reset"]) as events:
            await rt.ask("worker", "go")
            seen = await take(events, 3)
    assert [event.data.get("text", event.type) for event in seen] == ["wrong", "reset", "right"]


async def test_a_body_is_supervised_like_any_agent():
    attempts = []

    async def foreign_agent(task):
        attempts.append(task)
        if len(attempts) < 3:
            raise ConnectionError("flaky")
        return City(name=task, people=1)

    async with Runtime(roles={"foreign": Role(body=foreign_agent)}) as rt:
        assert await rt.ask("foreign", "Lima", output=City) == City(name="Lima", people=1)
    assert attempts == ["Lima"] * 3


async def test_a_body_that_lets_out_a_cancellation_crashes_rather_than_hangs():
    async def body(task):
        future = asyncio.get_running_loop().create_future()
        future.cancel()
        await future

    async with Runtime(roles={"w": Role(body=body)}, limits=Limits(crashes_per_step=1)) as rt:
        assert "awaited was cancelled" in (await rt.run("go", role="w")).error.message


async def test_a_body_that_merges_gets_the_answers_and_may_ask_for_its_context():
    async def merge(task, context):
        return f"{context.run}: {task}"

    async with Runtime(model=ScriptedModel(["apples", "pears"]), roles={"merger": Role(body=merge)}) as rt:
        result = await rt.run("fruit?", team=Team(roles=["writer", "critic"], synthesizer="merger"), id="r")
    assert re.fullmatch(r"r: .*apples.*pears.*fruit\?", result.output, re.S)


async def test_a_message_steered_into_a_team_reaches_those_who_start_later():
    model = ScriptedModel(task_of)
    async with Runtime(model=model) as rt:
        run = await rt.submit("go", team=Team(roles=["writer", "critic"], synthesizer="synthesizer"))
        await run.steer("in French")
        assert (await run.result()).output == "in French"
    assert "merge" in model.requests[-1].system


async def test_serial_calls_of_one_reply_run_one_at_a_time_in_the_models_order():
    log = []

    async def edit(n: int):
        log.append(f"+{n}")
        for _ in range(50 // n):
            await asyncio.sleep(0)
        log.append(f"-{n}")

    tools = [tool(edit, serial=True), tool(edit, name="append", serial=True)]
    model = ScriptedModel([[tool_call("edit", n=1), tool_call("append", n=2), tool_call("edit", n=3)], "done"])
    async with Runtime(model=model, roles={"w": Role(tools=tools)}) as rt:
        await rt.ask("w", "go")
    assert log == ["+1", "-1", "+2", "-2", "+3", "-3"]
