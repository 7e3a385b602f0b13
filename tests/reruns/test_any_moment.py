"""Wherever a 402 or a cancel strikes a run, its retry ends as the run would have, with each charge made once."""

import asyncio
from itertools import count

import pytest

from runtime import Context, Member, Role, Team, UsageError
from runtime.testing import tool_call
from tests.reruns.shop import Shop, charge_next
from tests.support.agents import assert_valid, results_in, task_of
from tests.support.faults import virtual_runtime

pytestmark = [pytest.mark.virtual_time, pytest.mark.slow]

CLERKS = [
    Member(role="clerk", subtask="ann bo"),
    Member(role="clerk", subtask="cy"),
    Member(role="lead", subtask="lead"),
]
PLANS = {
    "all": [("a", "clerk", "ann", []), ("b", "coordinator", "inner", []), ("c", "clerk", "di", ["a", "b"])],
    "inner": [("a", "clerk", "bo", []), ("b", "clerk", "cy", ["a"])],
}
RUNS = {
    "merged": {"task": "all", "team": Team(roles=CLERKS, synthesizer="synthesizer")},
    "rounds": {"task": "all", "team": Team(roles=CLERKS[:2], policy="all", rounds=2, order="layered")},
    "plan": {"task": "all", "plan": True},
    "workflow": {"task": "all", "role": "billing"},
}


def reply(request):
    task, schema = task_of(request), (request.output_schema or {}).get("properties", {})
    if "steps" in schema:
        return {"steps": [dict(zip(("id", "role", "task", "needs"), each, strict=True)) for each in PLANS[task]]}
    if task in PLANS:
        return f"in all: {request.messages[0].text}"
    if task == "lead":
        tasks = [{"description": each, "subagent_type": "clerk"} for each in ("ed flo", "gus")]
        return " ".join(results_in(request)) or tool_call("parallel_tasks", tasks=tasks)
    return charge_next(request)


def runtime(shop):
    async def billing(task: str, ctx: Context) -> list[str]:
        first = await ctx.step(shop.charge, "zoe")
        asked = await asyncio.gather(ctx.ask(Team(roles=CLERKS[:2], policy="all"), task), ctx.ask("lead", "lead"))
        await ctx.sleep(1)
        return [first, *asked, await ctx.ask("clerk", "hal")]

    shop.reply, shop.model.delay = reply, 1
    roles = {"clerk": Role(tools=[shop.charge]), "lead": Role(can_delegate=True), "billing": Role(body=billing)}
    return virtual_runtime(model=shop.model, roles=roles)


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("fault", ["402", "cancel"])
async def test_the_retry_ends_as_a_run_with_no_fault_does(name, fault):
    shop = Shop()
    async with runtime(shop) as rt, asyncio.timeout(3600):
        whole = await rt.run(**RUNS[name])
        charged, calls = sorted(shop.charged), len(shop.answered)
        assert (whole.status, shop.repeated) == ("completed", [])
        for moment in count():
            shop.charged.clear()
            shop.answered.clear()
            shop.broke = lambda _, moment=moment: fault == "402" and len(shop.answered) >= moment
            run = await rt.submit(**RUNS[name])
            if fault == "cancel":
                await asyncio.sleep(moment + 0.5)
                await run.cancel()
            await run.result()
            await asyncio.sleep(60)  # for the provider's breaker
            shop.broke = lambda _: False
            try:
                result = await (await run.retry()).result()
            except UsageError:
                break
            assert (result.output, sorted(shop.charged)) == (whole.output, charged), moment
            assert fault == "cancel" or len(shop.answered) == calls, moment
    assert (moment > 2, (await run.result()).output) == (True, whole.output)
    assert_valid(shop.model.requests)
