"""Approval with changed arguments."""

import asyncio
import json
import sys
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Annotated

import pytest
from pydantic import Field

from runtime import BeamtreeError, Context, McpSettings, Role, Runtime, ToolContext, UsageError, tool
from runtime.testing import crash_points, tool_call
from tests.middleware.rig import around, asked, clerk
from tests.support.agents import agents_in, assert_valid
from tests.support.deployments import deployed

NOTE = '\n\n[An operator changed the arguments before approving: refund({"order":"A1","amount":40})]'


@tool(approval=True)
async def refund(order: str, amount: Annotated[int, Field(gt=0)], note: str = "none") -> str:
    return f"refunded {amount} on {order} ({note})"


def desk(**options):
    model = clerk(tool_call("refund", order="A1", amount=100, note="late"))
    return {"model": model, "roles": {"clerk": Role(tools=[refund])}, **options}


async def test_the_tool_the_model_the_events_the_report_and_the_next_turn_get_the_changed_arguments():
    async with Runtime(**(options := desk())) as rt:
        with rt.events(["tool_started"]) as events:
            run = await rt.submit("Refund it.", role="clerk", session="s")
            (call,) = await asked(run)
            await run.approve(call.id, arguments={"order": "A1", "amount": 40})
            assert (await run.result()).output == f"refunded 40 on A1 (none){NOTE}"
            assert json.loads((await anext(events)).data["arguments"]) == {"order": "A1", "amount": 40}
        (changed,) = (await run.report()).agents[0].changed_calls
        await rt.ask("clerk", "How much was it?", session="s")
    assert (changed.id, json.loads(changed.arguments)["amount"]) == (call.id, 40)
    requests = options["model"].requests
    assert_valid(requests)
    assert [each.messages[1].tool_calls[0].arguments for each in requests[1:]] == [changed.arguments] * 2


async def test_a_bad_change_is_refused_and_the_call_goes_on_waiting(deployment):
    async with deployed(**desk()) as rt:
        run = await rt.submit("Refund it.", role="clerk")
        waiting = await asked(run)
        for arguments, why in [
            ({"order": "A1", "amount": 0}, "amount: Input should be greater than 0"),
            ({"amount": 5}, "order: Field required"),
            ({}, "order: Field required"),
            ({"order": "A1", "amount": 5, "amont": 5}, "amont: no such parameter"),
            ("[1]", "a JSON object"),
            ("", "a JSON object"),
            ('{"amount": NaN}', "a JSON object"),
        ]:
            with pytest.raises(UsageError, match=why) as refused:
                await run.approve(arguments=arguments)
            assert refused.value.kind == "bad_arguments"
        assert (await run.report()).approvals == waiting
        await run.approve(arguments='{"order":"A1","amount":40}')
        assert (await run.result()).output == f"refunded 40 on A1 (none){NOTE}"


async def test_the_same_arguments_are_no_change():
    async with Runtime(**desk()) as rt:
        await asked(run := await rt.submit("Refund it.", role="clerk"))
        await run.approve(arguments={"note": "late", "amount": 100, "order": "A1"})
        assert (await run.result()).output == "refunded 100 on A1 (late)"


@pytest.mark.virtual_time
async def test_a_parked_run_checks_a_change_and_only_one_of_two_is_taken():
    async with Runtime(**desk()) as rt:
        await asked(run := await rt.submit("Refund it.", role="clerk"))
        await asyncio.sleep(3600)
        assert not agents_in(rt)
        with pytest.raises(UsageError, match="greater than 0"):
            await run.approve(arguments={"order": "A1", "amount": -1})
        await asyncio.sleep(3600)
        assert not agents_in(rt)
        both = (run.approve(arguments={"order": "A1", "amount": amount}) for amount in (40, 50))
        taken, late = await asyncio.gather(*both, return_exceptions=True)
        assert (taken, late.kind) == (None, "not_waiting")
        assert (await run.result()).output.startswith("refunded 40")


@pytest.mark.virtual_time
async def test_a_change_that_cannot_be_checked_is_refused_in_time(tmp_path):
    async with Runtime(**desk(state_dir=tmp_path)) as rt:
        await asked(await rt.submit("Refund it.", role="clerk", id="r"))
    async with Runtime(model=clerk("-"), state_dir=tmp_path) as rt:  # which lacks the role
        with pytest.raises(BeamtreeError, match="cannot be checked"):
            await (await rt.attach("r")).approve(arguments={"order": "A1", "amount": 40})
    async with Runtime(**desk(state_dir=tmp_path)) as rt:
        assert json.loads((await asked(await rt.attach("r")))[0].arguments)["amount"] == 100


@pytest.mark.slow
async def test_a_change_to_an_mcp_call_is_checked_against_the_servers_schema():
    async def guard(ctx, call, next):
        return await next(call.replace(approval=call.values["a"] == 1))

    roles = {"clerk": Role(tools=["desk.add"], middleware=[around(tool=guard)])}
    mcp = {"desk": McpSettings(command=[sys.executable, str(Path(__file__).parents[1] / "support/mcp_server.py")])}
    async with Runtime(model=clerk(tool_call("desk_add", a=1, b=2)), roles=roles, mcp=mcp) as rt:
        await asked(run := await rt.submit("Add.", role="clerk"))
        for bad, why in [({"a": "x", "b": 2}, "a: 'x' is not of type 'integer'"), ({"a": 1}, "'b' is a required")]:
            with pytest.raises(UsageError, match=why):
                await run.approve(arguments=bad)
        await run.approve(arguments={"a": 40, "b": 2})
        assert (await run.result()).output.startswith("42\n")


class Speed(Enum):
    FAST = 1


def steps(paid):
    @tool(approval=True)
    async def pay(speed: Speed, ctx: ToolContext, amount: Annotated[int, Field(gt=0)], note: str = "none") -> str:
        paid.append(amount)
        return f"{speed.name} {amount} {note}"

    @tool(approval=True)
    async def pay_later(speed: Speed, amount: Annotated[int, Field(gt=0)], ctx: Context, note: str = "none") -> str:
        await ctx.step(paid.append, amount)
        return f"{speed.name} {amount} {note}"

    return {"plain": pay, "durable": pay_later}


@pytest.mark.virtual_time
@pytest.mark.parametrize("kind", ["plain", "durable"])
async def test_a_step_takes_changes_and_keeps_the_objects_that_were_left_alone(kind):
    step = steps(paid := [])[kind]

    async def body(task: str, ctx: Context) -> str:
        said = await ctx.step(partial(step, note="late"), Speed.FAST, 100)
        await ctx.sleep("1d")  # so that it is replayed
        return said

    async with Runtime(roles={"payer": Role(body=body)}) as rt:
        shown = json.loads((await asked(run := await rt.submit("Pay.", role="payer")))[0].arguments)
        await asyncio.sleep(3600)
        assert not agents_in(rt)
        for bad, why in [(shown | {"amount": 0}, "greater than 0"), ({"amount": 4}, "speed: Field required")]:
            with pytest.raises(UsageError, match=why):
                await run.approve(arguments=bad)
        await run.approve(arguments={"speed": shown["speed"], "amount": 40})
        assert (await run.result()).output == "FAST 40 none"
        assert paid == [40]
        assert [each.name for each in (await run.report()).agents[0].changed_calls] == [step.name]


async def test_the_model_hears_of_a_changed_step_within_its_tool():
    async def settle(ctx: Context) -> str:
        await ctx.step(refund, "A1", 100)
        return "Settled."

    async with Runtime(model=clerk(tool_call("settle")), roles={"clerk": Role(tools=[settle])}) as rt:
        await asked(run := await rt.submit("Settle it.", role="clerk"))
        await run.approve(arguments={"order": "A1", "amount": 40})
        assert (await run.result()).output == f"Settled.{NOTE}"


@pytest.mark.slow
@pytest.mark.parametrize("role", ["clerk", "payer"])
async def test_no_crash_runs_the_arguments_that_were_replaced(role):
    paid, unknown = [], []

    @tool(approval=True)
    async def pay(amount: int) -> str:
        paid.append(amount)
        return "paid"

    async def body(task: str, ctx: Context) -> str:
        return await ctx.step(pay, 100)

    def new_runtime():
        roles = {"clerk": Role(tools=[pay]), "payer": Role(body=body)}
        return Runtime(model=clerk(tool_call("pay", amount=100)), roles=roles)

    async def drive(rt):
        run = await rt.submit("Pay.", role=role, id="r")
        while not (report := await run.report()).finished:
            if report.approvals:
                await run.approve(arguments={"amount": 40})
            elif report.waiting_for:
                unknown.append(report.waiting_for[0].call)
                await run.resolve("result", "paid")
            await asyncio.sleep(0.01)
        return report

    for point in crash_points():
        paid.clear()
        unknown.clear()
        report = await point.run(new_runtime, drive)
        assert paid == [40] or (not paid and (unknown or "outcome unknown" in report.output)), point
        assert unknown in ([], ["pay(40)"]), point
        assert [each.arguments for each in report.agents[0].changed_calls] == ['{"amount":40}'], point


def payer(paid, kind, amount, name="pay", approval=True):
    """One version of a workflow whose step has an id, and so is the same step in the next."""

    async def plain(amount: int) -> None:
        paid.append(amount)

    async def durable(amount: int, ctx: Context) -> None:
        await ctx.sleep("1d")
        await ctx.step(plain, amount)

    step = tool({"plain": plain, "durable": durable}[kind], name=name, approval=approval)

    async def body(task: str, ctx: Context) -> None:
        await ctx.step(step, amount, id="the payment")

    return {"payer": Role(body=body)}


@pytest.mark.virtual_time
@pytest.mark.parametrize("name", ["pay", "wire"])
@pytest.mark.parametrize(("kind", "approved_first"), [("plain", False), ("durable", False), ("durable", True)])
async def test_new_code_cannot_change_what_a_person_approves(tmp_path, kind, approved_first, name):
    async with Runtime(roles=payer(paid := [], kind, 100), state_dir=tmp_path) as rt:
        await asked(run := await rt.submit("Pay.", role="payer", id="r"))
        if approved_first:
            await run.approve()
            await asyncio.sleep(60)
    async with Runtime(roles=payer(paid, kind, 900, name), state_dir=tmp_path) as rt:
        run = await rt.attach("r")
        if not approved_first:
            assert [(each.name, each.arguments) for each in await asked(run)] == [("pay", '{"amount": 100}')]
            await run.approve()
        result = await run.result()
    assert paid == ([100] if name == "pay" else [])
    assert name == "pay" or "wire was not run: an operator approved pay" in result.error.message


@pytest.mark.virtual_time
@pytest.mark.parametrize("approved_first", [False, True])
async def test_a_change_holds_after_a_durable_step_has_lost_the_option(tmp_path, approved_first):
    async with Runtime(roles=payer(paid := [], "durable", 100), state_dir=tmp_path) as rt:
        await asked(run := await rt.submit("Pay.", role="payer", id="r"))
        if approved_first:
            await run.approve(arguments={"amount": 40})
            await asyncio.sleep(60)
    async with Runtime(roles=payer(paid, "durable", 100, approval=False), state_dir=tmp_path) as rt:
        run = await rt.attach("r")
        if not approved_first:
            await run.approve(arguments={"amount": 40})
        await run.result()
    assert paid == [40]
