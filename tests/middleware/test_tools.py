"""Middleware round tool calls, and what a crash at each write does to it."""

import asyncio
import json
from itertools import count

import pytest

from runtime import BeamtreeError, Context, Limits, Middleware, Role, Runtime, ToolContext, ToolResult, tool
from runtime.config import Config
from runtime.testing import ScriptedModel, crash_points, tool_call
from tests.middleware.rig import around, asked, clerk, redact
from tests.support.agents import Gate, agents_in, results_in
from tests.support.deployments import deployed

virtual = pytest.mark.virtual_time


def bank(hook, paid, call=None, **options):
    async def pay(amount: int, note: str = "") -> str:
        paid.append(amount)
        return f"paid {amount}"

    roles = {"clerk": Role(tools=[tool(pay, **options)], middleware=[around(tool=hook)])}
    return {"model": clerk(call or tool_call("pay", amount=100)), "roles": roles}


async def test_arguments_and_results_are_changed_and_the_model_keeps_its_own_words():
    async def halve(ctx, call, next):
        result = await next(call.replace(arguments=call.values | {"amount": call.values["amount"] // 2}))
        return f"{result.text} for {ctx.data['tenant']}, {ctx.deps}"

    async with Runtime(**(options := bank(halve, paid := [])), deps="db") as rt:
        assert await rt.ask("clerk", "Pay.", data={"tenant": "acme"}) == "paid 50 for acme, db"
    assert paid == [50]
    assert json.loads(options["model"].requests[-1].messages[1].tool_calls[0].arguments) == {"amount": 100}


class Policy(Middleware):
    async def tool(self, ctx, call, next):
        return await next(call.replace(approval=call.values.get("amount", 0) > 100))


@pytest.mark.parametrize("guarded", [False, True])
async def test_a_policy_requires_and_waives_approval(deployment, guarded):
    async def pay(amount: int) -> str:
        return f"paid {amount}"

    def respond(request):
        return (results_in(request) or [tool_call("pay", amount=request.messages[0].text)])[0]  # a number as text

    roles = {"clerk": Role(tools=[tool(pay, approval=guarded)])}
    async with deployed(model=ScriptedModel(respond), roles=roles, middleware=[Policy()]) as rt:
        assert await rt.ask("clerk", "100") == "paid 100"
        assert "invalid arguments" in await rt.ask("clerk", "lots")
        await asked(run := await rt.submit("101", role="clerk"))
        await run.approve()
        assert (await run.result()).output == "paid 101"


@virtual
@pytest.mark.parametrize("wait", [0, 3600])
async def test_it_sees_an_operators_change_whether_or_not_the_run_was_parked(wait):
    done = []

    async def audit(ctx, call, next):
        result = await next(call.replace(arguments={"amount": call.values["amount"] + 1}))
        done.append((call.values["amount"], result.text))
        return result

    async with Runtime(**bank(audit, paid := [], approval=True)) as rt:
        (shown,) = await asked(run := await rt.submit("Pay.", role="clerk"))
        assert shown.arguments == '{"amount":101}'
        await asyncio.sleep(wait)
        assert bool(agents_in(rt)) == (not wait)
        await run.approve(arguments={"amount": 40})
        await run.result()
    assert (paid, done) == ([40], [(40, "paid 40")])


@pytest.fixture(params=["folder", pytest.param("database", marks=pytest.mark.postgres)])
def stored(request, tmp_path):
    if request.param == "folder":
        return {"state_dir": tmp_path}
    return {"config": Config(journal={"url": request.getfixturevalue("postgres").new_database()})}


async def test_what_was_shown_runs_even_if_the_middleware_is_gone_after_a_restart(stored):
    async def cap(ctx, call, next):
        return await next(call.replace(arguments={"amount": 7}, approval=True))

    options = bank(cap, paid := []) | stored
    async with Runtime(**options, middleware=[around(model=redact)]) as rt:
        await asked(await rt.submit("Pay.", role="clerk", id="r"))
    async with Runtime(**options | {"roles": {"clerk": Role(tools=options["roles"]["clerk"].tools)}}) as rt:
        run = await rt.attach("r")
        assert [each.arguments for each in await asked(run)] == ['{"amount":7}']
        await run.approve()
        await run.result()
    assert paid == [7]


async def twice(ctx, call, next):
    return ", ".join(each.text for each in await asyncio.gather(next(call), next(call)))


async def mends(ctx, call, next):
    assert (await next(call.replace(arguments="{"))).is_error
    return await next(call)


async def answers(ctx, call, next):
    return ToolResult("closed today", is_error=True)


@virtual
@pytest.mark.parametrize(
    ("hook", "idempotent", "effects", "output"),
    [
        (twice, False, 1, "paid 100, paid 100"),
        (twice, True, 2, "paid 100, paid 100"),
        (mends, False, 1, "paid 100"),
        (answers, False, 0, "closed today"),
    ],
)
async def test_only_an_idempotent_tool_runs_twice(hook, idempotent, effects, output):
    async with Runtime(**bank(hook, paid := [], idempotent=idempotent)) as rt:
        assert (await rt.ask("clerk", "Pay."), len(paid)) == (output, effects)
        assert await rt.drain(60)


@virtual
async def test_a_tool_that_was_given_up_on_is_not_run_again():
    calls = []

    async def slow() -> None:
        calls.append(1)
        await asyncio.sleep(100)

    async def impatient(ctx, call, next):
        try:
            return await asyncio.wait_for(next(call), 1)
        except TimeoutError:
            return await next(call)

    roles = {"clerk": Role(tools=[slow], middleware=[around(tool=impatient)])}
    async with Runtime(model=clerk(tool_call("slow")), roles=roles) as rt:
        assert "outcome unknown" in await rt.ask("clerk", "Go.")
    assert calls == [1]


async def forgets(ctx, call, next):
    await next(call)


async def pays_more(ctx, call, next):
    await next(call)
    return await next(call.replace(arguments={"amount": 1}))


async def renames(ctx, call, next):
    return await next(call.model_copy(update={"name": "steal"}))


@pytest.mark.parametrize(
    ("hook", "why"), [(forgets, "returned NoneType"), (pays_more, "it has run"), (renames, "another id or name")]
)
async def test_a_misuse_fails_the_agent_and_repeats_nothing(hook, why):
    async with Runtime(**bank(hook, paid := [])) as rt:
        error = (await rt.run("Pay.", role="clerk")).error
    assert (error.kind, len(paid)) == ("bad_middleware", hook is not renames)
    assert why in error.message


@virtual
async def test_a_call_that_was_left_behind_never_begins():
    async def hasty(ctx, call, next):
        left.append(asyncio.ensure_future(next(call)))
        left.append(asyncio.ensure_future(next(call.replace(approval=False))))
        await asyncio.sleep(1)
        return "never mind"

    left = []
    async with Runtime(**bank(hasty, paid := [], approval=True)) as rt:
        assert await rt.ask("clerk", "Pay.") == "never mind"
    assert ([each.cancelled() for each in left], paid) == ([True, True], [])


@virtual
@pytest.mark.parametrize(("error", "kind"), [(BeamtreeError("forbidden", "no"), "forbidden"), (KeyError(), "crashed")])
async def test_a_refusal_or_a_crash_lets_begun_calls_finish_and_waits_for_no_approval(error, kind):
    gate, done = Gate(), []

    async def work(name: str) -> None:
        await gate()
        await asyncio.sleep(1)
        done.append(name)

    async def guard(ctx, call, next):
        if call.values["name"] == "bad":
            await gate.reached()
            gate.open()
            raise error
        return await next(call.replace(approval=call.values["name"] == "asks"))

    model = clerk([tool_call("work", name=name) for name in ("asks", "slow", "bad")])
    roles = {"clerk": Role(tools=[work], middleware=[around(tool=guard)])}
    async with Runtime(model=model, roles=roles, limits=Limits(crashes_per_step=1)) as rt:
        assert ((await rt.run("Go.", role="clerk")).error.kind, done) == (kind, ["slow"])


async def test_built_in_and_durable_tools_and_delegation_pass_through_but_steps_do_not():
    seen = []

    async def note(ctx, call, next):
        seen.append(call.name)
        return await next(call)

    async def durable(ctx: Context) -> int:
        return await ctx.step(len, "abc")

    calls = [tool_call("durable"), tool_call("list_files"), tool_call("task", description="x", subagent_type="writer")]
    roles = {"lead": Role(tools=[durable], files=True, can_delegate=True)}
    model = ScriptedModel([calls, "Helped.", lambda request: " ".join(results_in(request))])
    async with Runtime(model=model, roles=roles, middleware=[around(tool=note)]) as rt:
        assert await rt.ask("lead", "Go.") == "3 {} Helped."
    assert sorted(seen) == ["durable", "list_files", "task"]


@virtual
async def test_its_messages_and_its_tools_are_each_delivered():
    async def inbox(task: str, ctx: Context) -> list[str]:
        return [await ctx.receive("log"), await ctx.receive("log")]

    async def act(ctx: ToolContext) -> None:
        await ctx.send("inbox", "from the tool", "log")

    async def log(ctx, call, next):
        await ctx.send("inbox", "from the middleware", "log")
        return await next(call)

    roles = {"inbox": Role(body=inbox), "clerk": Role(tools=[act], middleware=[around(tool=log)])}
    async with Runtime(model=clerk(tool_call("act")), roles=roles) as rt:
        run = await rt.submit("Listen.", role="inbox", id="inbox")
        await rt.ask("clerk", "Go.")
        assert json.loads((await run.result()).output) == ["from the middleware", "from the tool"]


@pytest.mark.slow
@pytest.mark.parametrize(("approval", "idempotent"), [(True, False), (True, True), (False, True)])
async def test_a_crash_at_any_write_runs_what_was_shown_or_begun_and_lets_nothing_past(approval, idempotent):
    paid, shown, new_amount, outcomes = [], set(), count(1).__next__, set()

    async def fickle(ctx, call, next):
        result = await next(call.replace(arguments={"amount": new_amount()}, approval=approval))
        return result.text.replace("paid", "checked")

    async def drive(rt):
        run = await rt.submit("Pay SECRET.", role="clerk", id="r")
        while not (report := await run.report()).finished:
            if report.approvals:
                shown.add(json.loads(report.approvals[0].arguments)["amount"])
                await run.approve()
            await asyncio.sleep(0.01)
        return report

    for point in crash_points():
        paid.clear()
        shown.clear()
        options = bank(fickle, paid, idempotent=idempotent) | {"middleware": [around(model=redact)]}
        report = await point.run(lambda options=options: Runtime(**options), drive)
        requests = options["model"].requests
        assert len(set(paid)) <= 1, point
        assert len(paid) <= 1 + idempotent, point
        assert not approval or (len(shown) == 1 and set(paid) <= shown), point
        assert "outcome unknown" in report.output or report.output == f"checked {paid[0]}", point
        assert 2 <= len(requests) <= 3, point
        assert not any("SECRET" in each.model_dump_json() or "paid" in each.messages[-1].text for each in requests)
        outcomes.add(("unknown" in report.output, len(paid)))
    assert outcomes == ({(False, 1), (False, 2)} if idempotent else {(False, 1), (True, 0), (True, 1)})


async def test_a_reader_that_comes_back_gets_what_was_shown_and_what_ran():
    async def cap(ctx, call, next):
        return await next(call.replace(arguments={"amount": 7}, approval=True))

    async with Runtime(**bank(cap, [])) as rt:
        await asked(run := await rt.submit("Pay.", role="clerk"))
        await run.approve(arguments={"amount": 5})
        events = run.events(["approval_requested", "approval_decided", "tool_started"], after=0)
        assert [json.loads(each.data["arguments"])["amount"] async for each in events] == [7, 5, 5]


@virtual
async def test_a_durable_tool_that_is_woken_keeps_its_arguments_and_asks_nobody():
    passes = []

    async def later(day: int, ctx: Context) -> int:
        await ctx.sleep("1d")
        return day

    async def fickle(ctx, call, next):
        passes.append(ctx.call_id)
        return await next(call.replace(arguments={"day": len(passes)}, approval=len(passes) > 1))

    roles = {"clerk": Role(tools=[later], middleware=[around(tool=fickle)])}
    async with Runtime(model=clerk(tool_call("later", day=0)), roles=roles) as rt:
        assert await rt.ask("clerk", "Go.", timeout="2d") == "1"
    assert passes == [passes[0]] * 2


@virtual
async def test_an_approval_can_be_given_up_on():
    async def impatient(ctx, call, next):
        try:
            async with asyncio.timeout(1):
                return await next(call)
        except TimeoutError:
            return "nobody answered"

    async with Runtime(**bank(impatient, paid := [], approval=True)) as rt:
        assert (await rt.ask("clerk", "Pay."), paid) == ("nobody answered", [])
