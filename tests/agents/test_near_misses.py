"""What a model nearly gets right is mended or sent back, and never read as something else."""

import json
from dataclasses import dataclass

import pytest
from pydantic import AliasChoices, BaseModel, Field

from runtime import Limits, Role, Runtime, Team
from runtime.agents import OutputFormat
from runtime.testing import ScriptedModel, tool_call
from tests.support.agents import results_in, task_of, tools_in

ASKS = {"needs_delegation": True, "subtasks": [{"role": "critic", "task": "check"}]}


class Price(BaseModel):
    amount: int
    currency: str = Field(default="USD", validation_alias=AliasChoices("currency", "unit"))


class Order(BaseModel):
    prices: list[Price]
    by_shop: dict[str, Price] = {}


@pytest.mark.parametrize("output", [OutputFormat.of(Order), OutputFormat.of_schema(Order.model_json_schema())])
@pytest.mark.parametrize(
    ("given", "fault"),
    [
        ({"prices": [{"amount": 1}]}, None),
        ({"prices": [{"amount": 1, "currency": "EUR", "note": "extra"}], "by_shop": {}, "mood": 1}, None),
        ({"prices": [{"amount": 1, "curency": "EUR"}]}, "there is no key 'curency'"),
        ({"prices": [], "by_shop": {"a": {"amount": 1, "money": "EUR"}}}, "you meant of: currency"),
        ({"prices": [], "shops": {}}, "you meant of: by_shop"),
    ],
)
def test_an_unknown_key_is_a_fault_only_where_a_known_one_is_missing(output, given, fault):
    found = output.fault_in(json.dumps(given))
    assert fault in str(found) if fault else found is None


def test_a_dataclass_is_checked_like_a_model():
    @dataclass
    class Review:
        blockers: tuple[str, ...] = ()

    class Verdict(BaseModel):
        review: Review

    assert "review: there is no key 'blocker'" in str(OutputFormat.of(Verdict).fault_in('{"review": {"blocker": []}}'))


def test_an_alias_is_a_known_key():
    assert OutputFormat.of(Price).fault_in('{"amount": 1, "unit": "EUR"}') is None


def test_the_parts_of_a_composed_schema_do_not_take_each_others_keys_for_unknown():
    schema = {"allOf": [{"properties": {"a": {}, "b": {}}}, {"properties": {"c": {}}}]}
    assert OutputFormat.of_schema(schema).fault_in('{"a": 1, "c": 1}') is None


@pytest.mark.parametrize(
    ("keys", "expected"),
    [(["curency", "curency", "currency"], "EUR"), (["money", "currency"], "EUR"), (["note", "note"], "USD")],
)
async def test_a_tool_is_not_run_with_a_misspelt_key_nor_at_first_with_any_other_in_place_of_one(keys, expected):
    paid = []

    async def pay(price: Price):
        paid.append(price.currency)

    calls = [tool_call("pay", price={"amount": 1, key: "EUR"}) for key in keys]
    model = ScriptedModel([*calls, "done"])
    async with Runtime(model=model, roles={"a": Role(tools=[pay])}) as rt:
        await rt.ask("a", "pay")
    assert paid == [expected]
    assert f"price: there is no key {keys[0]!r}" in results_in(model.requests[1])[0]


@pytest.mark.parametrize(
    ("how", "reply", "key"),
    [
        ({"role": "writer", "output": Price}, {"amount": 1, "curency": "EUR"}, "curency"),
        ({"plan": True}, {"steps": [{"id": 1, "role": "writer", "task": "x", "after": []}]}, "after"),
        ({"team": Team(roles=["writer"], policy="resolve")}, {"analysis": "x", "conflicts": []}, "conflicts"),
        ({"team": Team(roles=["writer"], policy="quorum", weighted=True)}, {"answer": "x", "sure": 0.1}, "sure"),
    ],
)
async def test_every_structured_answer_with_a_misnamed_key_goes_back(how, reply, key):
    model = ScriptedModel(lambda _: reply)
    async with Runtime(model=model, limits=Limits(repairs=1)) as rt:
        assert (await rt.run("t", **how)).error.kind == "invalid_output"
    assert f"there is no key {key!r}" in task_of(model.requests[1])


@pytest.mark.parametrize(
    "reply",
    [
        f"I will delegate.\n```json\n{json.dumps(ASKS)}\n```\nThen I will answer.",
        json.dumps({"needsDelegation": "Yes", "subtasks": ASKS["subtasks"]}),
        json.dumps({"needs_delegation": True, "tasks": ASKS["subtasks"]}),
        json.dumps({"requires_delegation": True, "subtasks": ASKS["subtasks"]}),
    ],
)
async def test_a_request_to_delegate_is_carried_out_however_it_is_put(reply):
    model = ScriptedModel([reply, "checked", lambda request: results_in(request)[0]])
    async with Runtime(model=model) as rt:
        assert await rt.ask("coordinator", "t") == "Task 1 (critic):\nchecked"


@pytest.mark.parametrize(
    "reply",
    [
        f"Here: {ASKS!r}",
        f"Use {{braces}}. {json.dumps(ASKS)}",
        '<tool_call>{"name": "task", "arguments": {"description": "x", "subagent_type": "critic"}}</tool_call>',
    ],
)
async def test_one_that_cannot_be_read_goes_back_and_is_never_the_answer(reply):
    model = ScriptedModel(lambda _: reply)
    async with Runtime(model=model) as rt:
        assert (await rt.run("t", role="coordinator")).error.kind == "bad_delegation"
    assert "is no answer" in task_of(model.requests[1])


@pytest.mark.parametrize(
    ("reply", "calls"),
    [
        ('{"subtasks": [{"task": "Buy flour", "owner": "Ann"}]}', 1),
        ('The ticket says {"id": 7, "needs_delegation": true}', 1),
        ('{"tasks": [{"role": "critic", "task": "check"}]}', 2),
    ],
)
async def test_an_answer_that_only_looks_like_a_request_stands_and_a_doubtful_one_is_asked_about_once(reply, calls):
    async with Runtime(model=(model := ScriptedModel(lambda _: reply))) as rt:
        result = await rt.run("t", role="coordinator")
    assert (result.output, len(model.requests)) == (reply, calls)
    assert result.warnings == ("the answer of coordinator/0 may be a request to delegate",) * (calls - 1)


async def test_a_planner_that_must_report_cannot_answer_with_a_request_to_delegate():
    steps = [{"id": n, "role": "writer", "task": f"part {n}"} for n in (1, 2)]
    async with Runtime(model=ScriptedModel([{"steps": steps}, "a", "b", ASKS, "the report"])) as rt:
        assert (await rt.run("t", plan=True)).output == "the report"


async def lists_after(*calls, **options):
    model = ScriptedModel([*calls, "done"])
    async with Runtime(model=model, **options) as rt:
        result = await rt.run("t", role="coordinator")
    return results_in(model.requests[-1]), result, model.requests[-1]


async def test_a_todo_keeps_its_id():
    shown, result, _ = await lists_after(
        tool_call("write_todos", todos=[{"id": "2", "content": "a"}, {"id": "fix", "content": "b"}, "c"]),
        tool_call("mark_todo_completed", id=2),
        tool_call("write_todos", todos=["d", "b"]),
        tool_call("mark_todo_completed", id="fix"),
        tool_call("write_todos", todos=[{"id": 1, "content": "x"}, {"id": "1", "content": "y"}]),
    )
    assert shown[1] == "2. [completed] a\nfix. [pending] b\n3. [pending] c"
    assert shown[3] == "4. [pending] d\nfix. [completed] b"
    assert "several items have the id 1" in shown[4]
    assert result.warnings == ("coordinator/0 left 1 of 2 TODOs open: 4. d",)


async def test_a_lead_with_no_subagent_left_keeps_its_list():
    calls = tool_call("write_todos", todos=["a"]), tool_call("task", description="a", subagent_type="mute")

    async def mute(task):
        return "ok"

    *_, last = await lists_after(*calls, roles={"mute": Role(body=mute)}, limits=Limits(agents_per_run=1))
    assert tools_in(last) == ["write_todos", "read_todos", "mark_todo_completed"]
