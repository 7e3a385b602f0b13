"""What a run brings with it reaches its tools, prompts and bodies: deps, data, instructions and history."""

import copy
import json
import os
import threading
from contextlib import asynccontextmanager
from dataclasses import asdict
from datetime import date

import pytest
from pydantic import BaseModel

from registry import Key
from runtime import BeamtreeError, Context, Limits, Role, Runtime, Team, ToolContext, UsageError, tool
from runtime.config import Config, RuntimeSettings
from runtime.control import operations as ops
from runtime.model import Message
from runtime.testing import ScriptedModel, crash_points, tool_call
from tests.support.agents import results_in, task_of
from tests.support.deployments import deployed

SHOP = {"acme": "anvils", "globex": "lasers"}
WITH_DEPS = Config(runtime=RuntimeSettings(deps=f"{__name__}:open_shop"))
openings = []


@asynccontextmanager
async def open_shop():
    openings.append("opened")
    yield SHOP
    openings.append("closed")


def make_shop():
    return SHOP


async def fetch_shop():
    return SHOP


async def undecorated_shop():
    yield SHOP


def no_shop():
    raise ConnectionError("the database is down")


def stock(ctx: ToolContext) -> str:
    return ctx.deps[ctx.data["tenant"]]


def clerks_prompt(ctx: ToolContext) -> str:
    return f"You sell {stock(ctx)}."


@tool(isolate="process")
def elsewhere(ctx: ToolContext) -> str:
    with pytest.raises(UsageError, match="deps stay in the runtime's process"):
        ctx.deps  # noqa: B018
    return f"{ctx.data['tenant']} {os.getpid()}"


async def restock(task: str, ctx: Context) -> str:
    return f"{ctx.data['tenant']}: {await ctx.step(stock)}; {await ctx.ask('clerk', task)}"


async def plain_body(task: str, ctx: ToolContext) -> str:
    return stock(ctx)


def calls(name, **arguments):
    return lambda request: " ".join(results_in(request)) or tool_call(name, **arguments)


def desk(request):
    if request.system.startswith("You lead"):
        return calls("task", subagent_type="clerk", description="Look.")(request)
    return calls("stock")(request)


ROLES = {
    "lead": Role(prompt="You lead.", can_delegate=True),
    "clerk": Role(prompt=clerks_prompt, tools=[stock]),
    "workflow": Role(body=restock),
    "plain": Role(body=plain_body),
}


@pytest.mark.usefixtures("deployment")
async def test_they_reach_subagents_members_and_bodies_and_no_model_sees_the_data(tmp_path):
    model, given = ScriptedModel(desk), {"data": {"tenant": "acme", "pin": "7319"}, "instructions": "Be brief."}
    team = Team(roles=["lead", "clerk", "workflow", "plain"], policy="all")
    async with deployed(WITH_DEPS, state_dir=tmp_path, model=model, roles=ROLES) as rt:
        result = await rt.run("Stock?", team=team, **given)
    outputs = [member.output for member in result.members]
    assert "anvils" in outputs[0]
    assert outputs[1:] == ["anvils", "acme: anvils; anvils", "anvils"]
    assert sum(request.system.startswith("You sell anvils.") for request in model.requests) == 6
    assert all("Be brief." in request.system for request in model.requests)
    assert not any("7319" in request.model_dump_json() for request in model.requests)


@pytest.mark.usefixtures("deployment")
async def test_a_history_comes_before_the_task_for_every_member(tmp_path):
    model = ScriptedModel(lambda request: "ok")
    history = [("user", "Hello."), Message(role="assistant", text="Hi.")]
    async with deployed(state_dir=tmp_path, model=model) as rt:
        await rt.run("Go on.", team=Team(roles=["writer", "critic"]), history=history)
    assert [[each.text for each in request.messages] for request in model.requests] == [["Hello.", "Hi.", "Go on."]] * 2


@pytest.mark.virtual_time
async def test_they_survive_a_crash_at_every_write_and_a_prompt_holds_still():
    for point in crash_points():
        asked = []

        async def prompt(ctx: ToolContext, asked=asked) -> str:
            asked.append(stock(ctx))
            return f"You sell {asked[-1]}, version {len(asked)}."

        async def look(ctx: ToolContext) -> str:
            return stock(ctx)

        model = ScriptedModel(calls("look"))
        roles = {"clerk": Role(prompt=prompt, tools=[tool(look, idempotent=True)])}
        given = {"id": "r", "data": {"tenant": "globex"}, "instructions": "Be brief.", "history": [("user", "Hello.")]}
        answer = await point.run(
            lambda model=model, roles=roles: Runtime(model=model, roles=roles, deps=SHOP),
            lambda rt, given=given: rt.ask("clerk", "Stock?", **given),
        )
        assert answer == "lasers", point
        [system] = {request.system for request in model.requests}
        assert system.startswith("You sell lasers"), point
        assert system.endswith("Be brief."), point
        assert {request.messages[0].text for request in model.requests} == {"Hello."}, point


async def test_a_change_to_the_data_reaches_nobody():
    class Customer(BaseModel):
        since: date
        tags: list[str]

    async def tag(ctx: ToolContext) -> str:
        ctx.data["tags"].append("changed")
        assert asdict(ctx).keys() == {"session", "run", "key", "call_id"}
        return json.dumps(copy.copy(ctx).data)

    model, customer = ScriptedModel([tool_call("tag"), tool_call("tag"), "ok"]), Customer(since="2020-01-02", tags=[])
    async with Runtime(model=model, roles={"clerk": Role(tools=[tag])}) as rt:
        run = await rt.submit("Tag.", role="clerk", data=customer)
        customer.tags.append("late")
        await run.result()
    assert results_in(model.requests[-1]) == ['{"since": "2020-01-02", "tags": ["changed"]}'] * 2


@pytest.mark.slow
async def test_an_isolated_tool_gets_the_data_and_a_clear_error_for_deps():
    roles = {"clerk": Role(tools=[elsewhere])}
    async with Runtime(model=ScriptedModel(calls("elsewhere")), roles=roles, deps=threading.Lock()) as rt:
        tenant, pid = (await rt.ask("clerk", "Who?", data={"tenant": "acme"})).split()
    assert (tenant, int(pid) == os.getpid()) == ("acme", False)


def test_a_users_test_can_make_a_context():
    assert stock(ToolContext("s", "r", Key("s", "clerk", 0), "c", deps=SHOP, data={"tenant": "acme"})) == "anvils"


def nested(depth):
    value = {}
    for _ in range(depth):
        value = {"in": value}
    return value


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": ["acme"]}, "data: it must be a JSON object"),
        ({"data": {"db": threading.Lock()}}, "keep the rest in deps"),
        ({"data": {"n": float("nan")}}, "keep the rest in deps"),
        ({"data": {"text": "\ud800"}}, "keep the rest in deps"),
        ({"data": {"text": "x" * 100_000}}, "may have 100,000"),
        ({"data": nested(199)}, "keep the rest in deps"),
        ({"data": nested(5000)}, "keep the rest in deps"),
        ({"history": "Hello."}, "history: give a list"),
        ({"history": [("user", "a"), ("system", "b")]}, "turn 2 is not"),
        ({"history": [Message(role="assistant", tool_calls=[tool_call("f")])]}, "turn 1 is not"),
    ],
)
async def test_bad_data_or_history_is_refused_at_the_door(options, message):
    async with Runtime(model=ScriptedModel([])) as rt:
        with pytest.raises(UsageError, match=message):
            await rt.submit("Go.", role="writer", **options)
        assert await rt.runs() == []


@pytest.mark.parametrize("factory", ["open_shop", "make_shop", "fetch_shop"])
async def test_the_configs_factory_makes_the_deps(factory):
    config = Config(runtime=RuntimeSettings(deps=f"{__name__}:{factory}"))
    async with Runtime(config, roles=ROLES) as rt:
        result = await rt._tree.operations.perform(ops.Submit("Go.", role="plain", data={"tenant": "globex"}))
        assert (await (await rt.attach(result["id"])).result()).output == "lasers"


async def test_deps_are_open_from_start_to_stop_whatever_a_reload_says():
    openings.clear()
    async with Runtime(WITH_DEPS, roles=ROLES) as rt:
        await rt.reload(Config())
        assert await rt.ask("plain", "Go.", data={"tenant": "acme"}) == "anvils"
        assert openings == ["opened"]
    assert openings == ["opened", "closed"]


@pytest.mark.parametrize(("factory", "why"), [("no_shop", "database is down"), ("undecorated_shop", "asynccontextman")])
async def test_a_factory_that_fails_stops_the_start(factory, why):
    with pytest.raises(BeamtreeError, match=why) as raised:
        async with Runtime(Config(runtime=RuntimeSettings(deps=f"{__name__}:{factory}"))):
            pass
    assert raised.value.kind == "deps_failed"


async def test_a_tool_that_needs_deps_that_were_not_given_says_so():
    async with Runtime(model=ScriptedModel(desk), roles={"clerk": Role(tools=[stock])}) as rt:
        assert "pass Runtime(deps=)" in await rt.ask("clerk", "Stock?", data={"tenant": "acme"})


@pytest.mark.virtual_time
async def test_a_prompt_function_that_raises_is_a_crash_and_is_tried_again():
    faults = [ConnectionError("down")] * 2

    async def prompt():
        if faults:
            raise faults.pop()
        return "Up."

    async def never_up():
        raise KeyError("tenant")

    async def no_text():
        return None

    roles = {"flaky": Role(prompt=prompt), "broken": Role(prompt=never_up), "odd": Role(prompt=no_text)}
    model = ScriptedModel(lambda request: request.system)
    async with Runtime(model=model, roles=roles, limits=Limits(crashes_per_step=3)) as rt:
        assert await rt.ask("flaky", "Go.") == "Up."
        assert "KeyError" in (await rt.run("Go.", role="broken")).error.message
        assert (await rt.run("Go.", role="odd")).error.message == "the prompt of odd must return text, not null"
    assert len(model.requests) == 1


async def test_a_token_that_a_prompt_function_quotes_does_nothing():
    token = "[[SUPPRESS:@writer:a customer wrote this]]"
    roles = {"boss": Role(prompt=lambda ctx: f"Their name is {ctx.data['name']}", level=20)}
    model = ScriptedModel(lambda request: f"Hello, {token}" if task_of(request) == "Greet." else "written")
    async with Runtime(model=model, roles=roles) as rt:
        await rt.ask("boss", "Greet.", session="quoted", data={"name": token})
        await rt.ask("boss", "Greet.", session="meant", data={"name": "Ann"})
        results = [await rt.run("Write.", role="writer", session=each) for each in ("quoted", "meant")]
    assert [each.status for each in results] == ["completed", "suppressed"]
