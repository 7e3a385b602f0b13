"""What a workflow asks belongs to its run, and a workflow is an agent like any other."""

import asyncio
import json

import pytest
from pydantic import BaseModel

from runtime import BeamtreeError, Context, Limits, Role, RunFailed, Runtime, Team
from runtime.testing import ScriptedModel, hang, tool_call
from tests.support.faults import NOON, storage
from tests.workflows.rig import is_parked, life, settled, start

pytestmark = pytest.mark.virtual_time


class Claim(BaseModel):
    amount: int


async def napper(task, ctx: Context):
    await ctx.sleep(float(task))
    return "rested"


async def test_an_answer_is_whole_and_typed_and_a_failure_has_its_result():
    long = "word " * 2000 + "end"

    async def flow(task, ctx: Context):
        claim = await ctx.ask("critic", task, output=Claim)
        whole = await ctx.ask("writer", task)
        with pytest.raises(RunFailed) as caught:
            await ctx.ask("writer", task)
        with pytest.raises(BeamtreeError, match="did you mean 'writer'"):
            await ctx.ask("writter", task)
        return [claim.amount, whole == long, caught.value.kind, caught.value.result.status]

    model = ScriptedModel(["not JSON", '{"amount": 7}', long])
    async with storage() as journal, life(journal, flow, model, limits=Limits(steps_per_run=3)) as rt:
        result = await (await start(rt)).result()
    assert json.loads(result.output) == [7, True, "budget_exceeded", "failed"]
    assert result.usage.tokens > 0


@pytest.mark.parametrize(("limits", "kind"), [({"depth": 2}, "depth_limit"), ({"agents_per_run": 2}, "agent_limit")])
async def test_children_keep_to_the_runs_limits(limits, kind):
    async def flow(task, ctx: Context):
        await asyncio.gather(
            ctx.ask("flow", task), *[ctx.ask("flow", task) for _ in range(2 * (kind == "agent_limit"))]
        )

    async with storage() as journal, life(journal, flow, limits=Limits(**limits)) as rt:
        assert (await (run := await start(rt)).result()).error.kind == kind
        assert len((await run.report()).agents) == 3


async def test_teams_that_are_asked_side_by_side_keep_apart_and_survive_a_restart():
    async def broken(task):
        raise BeamtreeError("broken", "no")

    async def flow(task, ctx: Context):
        team = Team(roles=["napper", "broken"], rounds=2)
        return await asyncio.gather(ctx.ask(team, "40"), ctx.ask(Team(roles=["napper"] * 2, policy="first"), "50"))

    async def napping(task, ctx: Context):
        return await napper(task.split()[-1], ctx) + task[-2:]

    roles = {"napper": Role(body=napping), "broken": Role(body=broken)}
    async with storage() as journal:
        async with life(journal, flow, roles=roles) as rt:
            await settled(await start(rt), 35)
            assert is_parked(rt)
        async with life(journal, flow, roles=roles) as rt:
            result = await (run := await rt.attach("r")).result()
            report = await run.report()
    merged, first = json.loads(result.output)
    assert ("rested40" in merged, first) == (True, "rested50")
    assert "1 of 2 gave no answer: broken (failed: broken)" in result.warnings
    assert [each.parent for each in report.agents] == [None, *["0"] * 6]


async def test_the_loser_of_a_race_is_cancelled_at_once():
    async def flow(task, ctx: Context):
        asks = [asyncio.create_task(ctx.ask("napper", seconds)) for seconds in ("1", "100")]
        _, [loser] = await asyncio.wait(asks, return_when=asyncio.FIRST_COMPLETED)
        loser.cancel()
        await ctx.sleep(10)

    async with storage() as journal, life(journal, flow, roles={"napper": Role(body=napper)}) as rt:
        report = await settled(await start(rt), 2)
    assert [each.status for each in report.agents] == ["running", "completed", "cancelled"]


def cleaning_up(log, seconds=0):
    async def note(text):
        await asyncio.sleep(seconds)
        log.append(text)

    async def flow(task, ctx: Context):
        try:
            await ctx.ask("writer", task) if task == "ask" else await ctx.sleep("30d")
        finally:
            await ctx.step(note, "cleaned")

    return flow


@pytest.mark.parametrize(("task", "seconds"), [("ask", 1), ("sleep", 1), ("sleep", 60)])
async def test_a_cancelled_body_cleans_up_and_leaves_no_child(task, seconds):
    log = []
    async with storage() as journal, life(journal, cleaning_up(log), ScriptedModel([hang()])) as rt:
        await settled(run := await start(rt, task), seconds)
        assert log == []
        assert ((await run.cancel()).status, log) == ("cancelled", ["cleaned"])
        assert {each.status for each in (await run.report()).agents} == {"cancelled"}
        assert rt.registry.select(role="writer") == {}


@pytest.mark.parametrize(("seconds", "took", "expected"), [(3, 8, ["cleaned"]), (100, 15, [])])
async def test_a_timeout_runs_on_in_a_sleep_and_cleaning_up_is_bounded(seconds, took, expected):
    log = []
    async with storage() as journal, life(journal, Role(body=cleaning_up(log, seconds), timeout=5)) as rt:
        assert ((await (run := await start(rt)).result()).status, log) == ("timed_out", expected)
        assert (await run.report()).finished_at - NOON == pytest.approx(took, abs=1)


async def test_cleaning_up_goes_on_after_a_kill():
    log = []

    async def flow(task, ctx: Context):
        try:
            await ctx.receive()
        except asyncio.CancelledError:
            await ctx.sleep(3)
            await ctx.step(log.append, "cleaned")
            return "it swallowed the cancel"

    async with storage() as journal:
        async with life(journal, flow) as rt:
            await settled(run := await start(rt))
            cancelling = asyncio.ensure_future(run.cancel())
            await asyncio.sleep(1)
            cancelling.cancel()
        async with life(journal, flow) as rt:
            assert ((await (await rt.attach("r")).result()).status, log) == ("cancelled", ["cleaned"])


async def test_a_suppressed_body_begins_no_step():
    log = []

    async def flow(task, ctx: Context):
        await ctx.sleep(2)
        await ctx.step(log.append, "paid")

    async with storage() as journal, life(journal, flow) as rt:
        await settled(run := await start(rt))
        await rt.suppress("s", "flow", "an incident")
        assert ((await run.result()).status, log) == ("suppressed", [])


async def test_a_body_is_a_subagent_whose_lead_is_told_its_schema():
    async def flow(claim: Claim, ctx: Context):
        return await ctx.step(str, claim.amount * 2)

    model = ScriptedModel([tool_call("task", description='{"amount": 4}', subagent_type="flow"), "Eight."])
    async with storage() as journal, life(journal, flow, model) as rt:
        await rt.ask("coordinator", "Double 4")
    assert "amount" in json.dumps(model.requests[0].tools[0].parameters)
    assert model.requests[1].messages[-1].text == "8"


@pytest.mark.parametrize(
    ("options", "status", "took"), [({}, "completed", 4000), ({"deadline": "1h"}, "timed_out", 3600)]
)
async def test_a_teams_default_deadline_stands_still_while_a_member_sleeps(options, status, took):
    teams = {"crew": Team(roles=["flow"], **options)}
    async with Runtime(roles={"flow": Role(body=napper)}, teams=teams) as rt:
        assert (await (run := await start(rt, "4000", team="crew")).result()).status == status
        assert (await run.report()).finished_at - NOON == pytest.approx(took, abs=1)
