import asyncio
import gc
from datetime import UTC, date, datetime

import pytest

from runtime import (
    Context,
    Limits,
    Middleware,
    ProviderSettings,
    Role,
    Schedule,
    Spending,
    ToolContext,
    UsageError,
    tool,
)
from runtime.config import Config
from runtime.journal import spending_prefix
from runtime.testing import ScriptedModel, hang, tool_call
from tests.agents.test_budgets import greedy
from tests.support.agents import results_in, task_of
from tests.support.deployments import deployed
from tests.support.faults import NOON, FaultyJournal, runtime_on, storage

pytestmark = pytest.mark.usefixtures("deployment")
TODAY = datetime.fromtimestamp(NOON, UTC).date()


def virtual(test):
    return pytest.mark.one_process(pytest.mark.virtual_time(test))


async def spent(rt, measure="steps", **options):
    return {each.account: getattr(each, measure) for each in await rt.spending(**options)}


@pytest.mark.parametrize("runtimes", [None, 1500])
async def test_parallel_runs_overshoot_neither_their_accounts_budget_nor_the_runtimes(runtimes):
    async with deployed(model=greedy(), limits=Limits(tokens_per_day=runtimes)) as rt:

        async def tokens(account):
            runs = (rt.run("go", role="writer", account=account, limits=Limits(tokens_per_day=1000)) for _ in range(6))
            results = await asyncio.gather(*runs)
            assert {each.error.kind for each in results if each.error} == {"budget_exceeded"}
            return sum(each.usage.tokens for each in results)

        acme, beta = await asyncio.gather(tokens("acme"), tokens("beta"))
        assert await spent(rt, "tokens") == {"acme": acme, "beta": beta}
    assert 500 <= min(acme, beta) <= max(acme, beta) <= 1000
    assert 1000 < acme + beta <= (runtimes or 2000)


async def test_what_an_account_spent_with_no_limit_counts_after_a_restart(tmp_path):
    async with deployed(state_dir=tmp_path, model=ScriptedModel(["ok"])) as rt:
        await rt.ask("writer", "go", account="acme")
    async with deployed(state_dir=tmp_path, model=ScriptedModel(["ok"])) as rt:
        refused = await rt.run("go", role="writer", account="acme", limits=Limits(steps_per_day=1))
        assert await rt.ask("writer", "go", account="acme/eu", limits=Limits(steps_per_day=1)) == "ok"
        assert await spent(rt, account="acme") == {"acme": 1}
    assert refused.error.message.endswith("for account 'acme', with 1 steps spent; raise limits.steps_per_day")


@virtual
@pytest.mark.parametrize(
    ("runtimes", "asked", "steps"), [(3, 2, 2), (3, 5, 3), pytest.param(251, 250, 250, marks=pytest.mark.slow)]
)
async def test_a_runs_limits_only_lower_the_runtimes(runtimes, asked, steps):
    @tool
    async def count(n: int) -> int:
        return n

    model = ScriptedModel(lambda request: tool_call("count", n=len(request.messages)))
    async with deployed(model=model, limits=Limits(steps_per_agent=runtimes), roles={"w": Role(tools=[count])}) as rt:
        result = await rt.run("go", role="w", limits=Limits(steps_per_agent=asked))
    assert (result.error.kind, len(model.requests)) == ("step_limit", steps)
    assert any("the run kept to 3" in each for each in result.warnings) == (asked > runtimes)


@virtual
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"limits": Limits(active_runs=1)}, "limits: active_runs bounds all runs together"),
        ({"limits": Limits(cost_per_day=1)}, "cost_per_day counts against its account"),
        ({"limits": {"step_per_run": 1}}, "did you mean 'steps_per_run'"),
        ({"limits": {"steps_per_run": 0}}, "steps_per_run: Input should be greater than 0"),
        ({"limits": {"steps_per_run": True}}, "must be a number"),
        ({"limits": {"tokens_per_run": 10**400}}, "too large"),
        ({"limits": 5}, "it must be a Limits"),
        ({"limits": Limits(task_chars=1)}, "the task has 2 characters"),
        ({"account": " "}, "a run's account has 1 to 200 characters"),
        ({"account": 7}, "account: Input should be a valid string"),
    ],
)
async def test_a_limit_or_an_account_that_makes_no_sense_is_refused(options, words):
    async with deployed(model=ScriptedModel([])) as rt:
        with pytest.raises(UsageError, match=words):
            await rt.submit("go", role="writer", **options)
        assert await rt.runs() == []


@virtual
@pytest.mark.slow
@pytest.mark.parametrize("shared", [False, True])
async def test_after_a_kill_at_any_write_the_budget_holds_and_every_request_is_counted(shared):
    limits = Limits(steps_per_day=3)
    for at in range(1, 100):
        model = ScriptedModel(lambda _: "ok", delay=1)
        async with storage() as journal:
            for faulty in (first := FaultyJournal(journal, at), FaultyJournal(journal)):
                async with runtime_on(faulty, shared=shared, model=model) as rt:
                    runs = (rt.run("go", role="writer", id=id, account="acme", limits=limits) for id in "abcd")
                    work = asyncio.gather(*runs, return_exceptions=True)
                    await asyncio.wait([work], timeout=10)
                    steps = None if faulty is first else await spent(rt)
        assert len(model.requests) <= 3
        assert steps == {"acme": 3}
        if not first.struck:
            return
    pytest.fail("the writes never ended")


@virtual
async def test_a_parked_run_keeps_its_account_and_limits_through_a_restart():
    async def body(task: str, ctx: Context) -> str:
        await ctx.sleep("3m")
        return f"{ctx.account}: {await ctx.ask('writer', 'one')} {await ctx.ask('writer', 'two')}"

    setup = {"model": ScriptedModel(task_of), "roles": {"w": Role(body=body)}}
    async with storage() as journal:
        async with runtime_on(FaultyJournal(journal), **setup) as rt:
            for account, steps in (("acme", 1), ("beta", 2)):
                await rt.submit("go", role="w", id=account, account=account, limits=Limits(steps_per_day=steps))
            await asyncio.sleep(60)
            assert rt.tree.sessions.directory.parked == 2
        async with runtime_on(FaultyJournal(journal), **setup) as rt:
            acme, beta = [await (await rt.attach(id)).result() for id in ("acme", "beta")]
    assert ("for account 'acme'" in acme.error.message, beta.output) == (True, "beta: one two")


@virtual
async def test_spending_is_by_day_and_outlasts_the_runs_until_its_own_age():
    provider = ProviderSettings(wire=greedy(), models={"m": {"input_price": 1000, "output_price": 2000}})
    config = Config(journal={"max_age": "1h", "spending_max_age": "3d"})
    options = {"account": "acme", "limits": Limits(cost_per_day=1.2), "role": "writer"}
    async with deployed(config, model="p/m", providers={"p": provider}) as rt:
        statuses = [(await rt.run("go", **options)).status for _ in range(2)]
        await asyncio.sleep(86_400)
        statuses.append((await rt.run("go", **options)).status)
        await asyncio.sleep(86_400)
        assert (statuses, await rt.runs()) == (["completed", "failed", "completed"], [])
        second = Spending("acme", date.fromordinal(TODAY.toordinal() + 1), 1, 500, 0.99, 0.001)
        assert await rt.spending() == [second, Spending("acme", TODAY, 1, 500, 0.99, 0.001)]
        assert await rt.spending(days=2) == await rt.spending("acme", days=1, until=second.day) == [second]
        await asyncio.sleep(2 * 86_400)
        assert await rt.spending() == [second]
        for bad in ({"days": 0}, {"days": 367}, {"until": "soon"}):
            with pytest.raises(UsageError, match=next(iter(bad))):
                await rt.spending(**bad)


@virtual
async def test_an_accounts_time_is_its_own():
    async with deployed(model=ScriptedModel(lambda _: "ok", delay=40)) as rt:
        options = {"role": "writer", "limits": Limits(time_per_day=60)}
        results = [await rt.run("go", account=account, **options) for account in ("acme", "beta", "acme")]
        assert await spent(rt, "seconds") == {"acme": 60, "beta": 40}
    assert [each.status for each in results] == ["completed", "completed", "timed_out"]
    assert results[2].error.message.endswith("raise the account's limits.time_per_day")


@virtual
async def test_parallel_runs_share_their_accounts_time_and_give_back_what_they_did_not_use():
    model = ScriptedModel(lambda request: hang() if task_of(request) == "long" else "ok", delay=0.5)
    async with deployed(model=model) as rt:

        async def statuses(task):
            runs = (rt.run(task, role="writer", account="acme", limits=Limits(time_per_day=60)) for _ in range(8))
            return {each.status for each in await asyncio.gather(*runs)}

        assert [await statuses("short"), await statuses("long")] == [{"completed"}, {"timed_out"}]
        assert 59.5 < (await spent(rt, "seconds"))["acme"] <= 60


@virtual
async def test_after_a_kill_at_any_write_no_time_stays_held():
    for at in range(1, 100):
        async with storage() as journal:
            for faulty in (first := FaultyJournal(journal, at), FaultyJournal(journal)):
                async with runtime_on(faulty, model=ScriptedModel(lambda _: "ok", delay=1.5)) as rt:
                    run = rt.run("go", role="writer", id="a", account="acme", limits=Limits(time_per_day=600))
                    await asyncio.wait([work := asyncio.gather(run, return_exceptions=True)], timeout=10)
            held = await journal.value("", spending_prefix(NOON, "acme") + "seconds_held")
        assert (work.result()[0].output, float(held)) == ("ok", pytest.approx(0, abs=1e-6))
        if not first.struck:
            return
    pytest.fail("the writes never ended")


@virtual
async def test_parked_runs_keep_to_their_accounts_time_through_a_restart():
    async def body(task: str, ctx: Context) -> str:
        return await ctx.receive("never")

    setup = {"model": ScriptedModel([]), "roles": {"w": Role(body=body)}, "limits": Limits(session_idle=1)}
    async with storage() as journal:
        async with runtime_on(FaultyJournal(journal), **setup) as rt:
            for id in "ab":
                await rt.submit("go", role="w", id=id, account="acme", limits=Limits(time_per_day="4m"))
            await asyncio.sleep(50)
            assert not rt.tree.sessions.directory.runs
        async with runtime_on(FaultyJournal(journal), **setup) as rt:
            assert [(await (await rt.attach(id)).result()).status for id in "ab"] == ["timed_out"] * 2
            assert await spent(rt, "seconds") == {"acme": pytest.approx(240, abs=1)}


@virtual
async def test_accounts_take_turns_at_the_runtimes_daily_budget():
    model, roles = ScriptedModel(lambda _: "ok", delay=1), {"w": Role(max_output_tokens=6000)}
    async with deployed(model=model, roles=roles, limits=Limits(tokens_per_day=10_000)) as rt:
        for _ in range(20):
            await rt.submit("busy", role="w", account="acme")
        await rt.ask("w", "quiet", account="beta")
    assert [task_of(each) for each in model.requests].index("quiet") <= 2


@virtual
async def test_an_account_whose_calls_are_stuck_leaves_others_room_in_the_runtimes_daily_budget():
    model = ScriptedModel(lambda request: hang() if task_of(request) == "stuck" else "ok")
    async with deployed(model=model, limits=Limits(steps_per_day=10)) as rt:
        for _ in range(12):
            await rt.submit("stuck", role="writer", account="acme")
        await asyncio.sleep(1)
        assert await asyncio.wait_for(rt.ask("writer", "go", account="beta"), 1) == "ok"
        assert await spent(rt) == {"acme": 5, "beta": 1}


async def test_a_key_is_found_wherever_the_run_is(monkeypatch):
    monkeypatch.setenv("ACME_KEY", "key")
    provider = ProviderSettings(wire=ScriptedModel(["ok"]), account_keys_env={"acme": "ACME_KEY"})
    async with deployed(model="p/m", providers={"p": provider}) as rt:
        assert await rt.ask("writer", "go", account="acme") == "ok"
        assert (await rt.run("go", role="writer")).error.kind == "missing_key"


@virtual
async def test_an_account_with_no_call_under_way_takes_no_memory():
    async with deployed(model=ScriptedModel(lambda request: hang() if task_of(request) == "hang" else "ok")) as rt:
        await rt.submit("hang", role="writer", account="acme")
        await asyncio.gather(*(rt.ask("writer", "go", account=str(n)) for n in range(20)))
        gc.collect()
        assert list(rt._tree.services.day._accounts) == ["acme"]


@virtual
async def test_a_schedules_runs_are_its_accounts():
    schedule = Schedule(task="go", role="writer", every="1h", account="acme", limits=Limits(steps_per_day=2))
    async with deployed(model=ScriptedModel(lambda _: "ok"), schedules={"hourly": schedule}) as rt:
        await asyncio.sleep(3.5 * 3600)
        assert [(await run.result()).status for run in await rt.runs()] == ["failed", "completed", "completed"]
        assert await spent(rt) == {"acme": 2}


@virtual
async def test_a_schedule_gives_its_runs_data_and_instructions():
    schedule = Schedule(task="go", role="w", every="1h", data={"tenant": "acme"}, instructions="Be brief.")
    model, roles = ScriptedModel(["ok"]), {"w": Role(prompt=lambda ctx: ctx.data["tenant"])}
    async with deployed(model=model, roles=roles, schedules={"hourly": schedule}):
        await asyncio.sleep(1.5 * 3600)
    assert model.requests[0].system.split() == ["acme", "Be", "brief."]


@virtual
async def test_middleware_and_a_prompt_know_the_account():
    class Sign(Middleware):
        async def model(self, ctx, request, next):
            return await next(request.model_copy(update={"system": f"{request.system}, {ctx.account}"}))

    model, roles = ScriptedModel(lambda request: request.system), {"w": Role(prompt=lambda ctx: ctx.account)}
    async with deployed(model=model, roles=roles, middleware=[Sign()]) as rt:
        assert await rt.ask("w", "go", account="acme") == "acme, acme"


@tool
def whose(ctx: ToolContext) -> str:
    return str(ctx.account)


@tool(isolate="process")
def whose_elsewhere(ctx: ToolContext) -> str:
    return str(ctx.account)


@pytest.mark.parametrize("given", [whose, pytest.param(whose_elsewhere, marks=pytest.mark.slow)])
async def test_a_tool_knows_its_runs_account(given):
    model = ScriptedModel(lambda request: "".join(results_in(request)) or tool_call(given.name))
    async with deployed(model=model, roles={"w": Role(tools=[given])}) as rt:
        answers = await asyncio.gather(*(rt.ask("w", "go", account=each) for each in ("acme", None, "beta")))
    assert answers == ["acme", "None", "beta"]
