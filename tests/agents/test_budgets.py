import asyncio
import itertools

import pytest

from runtime import Limits, ProviderSettings, Role, Team
from runtime.model import Message, Reply, Usage
from runtime.testing import ScriptedModel, fault, hang, tool_call
from tests.support.agents import results_in
from tests.support.deployments import deployed
from tests.support.faults import FaultyJournal, runtime_on, storage

pytestmark = pytest.mark.usefixtures("deployment")


def greedy():
    """Each call would use 500 tokens, were it allowed to."""

    def respond(request):
        used = min(490, request.max_output_tokens or 490)
        usage = Usage(input_tokens=10, output_tokens=used)
        message = Message(role="assistant", text="answer")
        return Reply(message=message, stop="end" if used == 490 else "length", usage=usage, model="m")

    return ScriptedModel(respond, delay=0.001)


@pytest.mark.parametrize("cap", [None, 490])
@pytest.mark.parametrize("scope", ["run", "session", "day"])
async def test_twenty_parallel_calls_cannot_overshoot(scope, cap):
    limits = Limits(**{f"tokens_per_{scope}": 1000})
    async with deployed(model=greedy(), limits=limits, roles={"w": Role(max_output_tokens=cap)}) as rt:
        if scope == "run":
            results = (await rt.run("go", team=Team(roles=["w"] * 20, policy="all"))).members
        else:
            session = "s" if scope == "session" else None
            results = await asyncio.gather(*(rt.run("go", role="w", session=session) for _ in range(20)))
    assert 500 <= sum(each.usage.tokens for each in results) <= 1000
    assert any(each.output == "answer" for each in results)
    assert {each.error.kind for each in results if each.error} == {"budget_exceeded"}


async def test_a_reservation_that_does_not_fit_waits_for_the_others_to_settle():
    roles = {"w": Role(max_output_tokens=600)}
    async with deployed(model=ScriptedModel(lambda _: "ok"), limits=Limits(tokens_per_run=1000), roles=roles) as rt:
        result = await rt.run("go", team=Team(roles=["w"] * 20, policy="all"))
    assert [member.output for member in result.members] == ["ok"] * 20


@pytest.mark.parametrize("scope", ["session", "day"])
async def test_what_was_spent_survives_a_restart(tmp_path, scope):
    statuses = []
    for _ in range(3):
        limits = Limits(**{f"steps_per_{scope}": 2})
        async with deployed(state_dir=tmp_path, model=ScriptedModel(["ok"]), limits=limits) as rt:
            result = await rt.run("go", role="writer", session="s")
        statuses.append(result.status)
    assert statuses == ["completed", "completed", "failed"]
    assert f"limits.steps_per_{scope}" in result.error.message


@pytest.mark.one_process
@pytest.mark.virtual_time
@pytest.mark.parametrize(("scope", "shared"), [("session", False), ("day", False), ("day", True)])
@pytest.mark.parametrize(("reply", "lost"), [(hang(), 2), (fault("rate_limited", retry_after=30), 0)])
async def test_after_a_kill_requests_that_were_out_are_spent_and_those_that_waited_are_not(scope, shared, reply, lost):
    def setup(script):
        provider = ProviderSettings(wire=ScriptedModel(script), max_concurrent=2)
        return {"model": "p/m", "providers": {"p": provider}, "limits": Limits(**{f"steps_per_{scope}": 5})}

    async with storage() as journal:
        async with runtime_on(FaultyJournal(journal), shared=shared, **setup(lambda _: reply)) as rt:
            for _ in range(5):
                await rt.submit("go", role="writer", session="s")
            await asyncio.sleep(1)
        async with runtime_on(FaultyJournal(journal), shared=shared, **setup(lambda _: "ok")) as rt:
            statuses = [(await run.result()).status for run in await rt.runs()]
    assert (statuses.count("completed"), statuses.count("failed")) == (5 - lost, lost)


@pytest.mark.one_process
@pytest.mark.virtual_time
@pytest.mark.parametrize("scope", ["session", "day"])
async def test_a_lost_request_does_not_use_up_a_budget_that_it_had_reserved_whole(scope):
    limits, model = Limits(**{f"tokens_per_{scope}": 4000}), ScriptedModel([hang(), "ok"])
    async with storage() as journal:
        async with runtime_on(FaultyJournal(journal), shared=False, model=model, limits=limits) as rt:
            await rt.submit("go", role="writer", session="s", id="r")
            await asyncio.sleep(1)
        async with runtime_on(FaultyJournal(journal), shared=False, model=model, limits=limits) as rt:
            assert (await (await rt.attach("r")).result()).output == "ok"
    lost, repeated = (each.max_output_tokens for each in model.requests)
    assert lost - repeated == (4000 - lost) + 256  # its input, and the least output


async def test_cost_comes_from_the_configured_prices_and_is_bounded():
    provider = ProviderSettings(wire=greedy(), models={"m": {"input_price": 1000, "output_price": 2000}})
    setup = {"model": "p/m", "providers": {"p": provider}, "roles": {"w": Role(max_output_tokens=490)}}
    async with deployed(**setup, limits=Limits(cost_per_run=2.5)) as rt:
        result = await rt.run("go", team=Team(roles=["w"] * 5, policy="all"))
    assert result.usage.cost == pytest.approx(2 * 0.99)


async def test_a_cost_limit_without_a_price_is_an_error_and_not_a_free_pass():
    model = ScriptedModel(["ok"])
    async with deployed(model=model, limits=Limits(cost_per_day=1)) as rt:
        assert (await rt.run("go", role="writer")).error.kind == "no_price"
    assert not model.requests


async def test_hitting_a_limit_keeps_what_the_subagents_found():
    def respond(request):
        if "lead" not in request.system:
            return "a finding"
        return ["thinking", tool_call("task", description=f"look {len(results_in(request))}", subagent_type="critic")]

    async with deployed(model=ScriptedModel(respond), limits=Limits(steps_per_run=4)) as rt:
        result = await rt.run("go", role="coordinator")
    assert (result.status, result.error.kind, result.output) == ("failed", "budget_exceeded", None)
    assert "critic: a finding" in result.partial


@pytest.mark.parametrize("limit", ["time_per_run", "time_per_session", "time_per_day"])
async def test_wall_time_is_bounded(limit):
    model = ScriptedModel(lambda _: hang())
    async with deployed(model=model, limits=Limits(**{limit: 0.05})) as rt:
        first = await rt.run("go", role="writer", session="s")
        asked = len(model.requests)
        second = await rt.run("go", role="writer", session="s")
    assert (first.status, second.status) == ("timed_out", "timed_out")
    assert limit in first.error.message
    assert limit == "time_per_run" or len(model.requests) == asked


async def test_a_limit_on_steps_alone_puts_no_cap_on_answers():
    model = ScriptedModel(["ok"])
    async with deployed(model=model, limits=Limits(steps_per_run=5)) as rt:
        await rt.ask("writer", "go")
    assert model.requests[0].max_output_tokens is None


async def test_calls_that_are_cancelled_in_flight_are_charged_too():
    model = ScriptedModel(lambda _: hang(after="word " * 50))
    async with deployed(model=model, limits=Limits(steps_per_day=2)) as rt:
        for _ in range(2):
            run = await rt.submit("go", role="writer")
            await anext(run.events(["text"]))
            await run.cancel()
        assert (await rt.run("go", role="writer")).error.kind == "budget_exceeded"


@pytest.mark.parametrize("scope", ["run", "session", "day"])
async def test_attempts_that_break_off_are_charged_and_cannot_overshoot(scope):
    model = ScriptedModel(lambda _: fault("broken_stream", after="x" * 1200))  # 400 tokens each
    limits = Limits(**{f"tokens_per_{scope}": 1000})
    async with deployed(model=model, limits=limits, roles={"w": Role(max_output_tokens=400)}) as rt:
        result = await rt.run("go", role="w")
    assert (result.error.kind, len(model.requests)) == ("budget_exceeded", 2)


async def test_a_retry_that_no_longer_fits_gets_a_lower_cap_and_is_no_further_step():
    model = ScriptedModel([fault("broken_stream", after="x" * 1200), "ok"])
    async with deployed(model=model, limits=Limits(tokens_per_run=2000, steps_per_run=1)) as rt:
        assert await rt.ask("writer", "go") == "ok"
    first, second = (request.max_output_tokens for request in model.requests)
    assert second == first // 2


async def test_what_a_broken_attempt_cost_the_day_survives_a_restart(tmp_path):
    setup = {"state_dir": tmp_path, "limits": Limits(tokens_per_day=1000)}
    async with deployed(model=ScriptedModel([fault("broken_stream", after="x" * 1200), "ok"]), **setup) as rt:
        await rt.ask("writer", "go")
    async with deployed(model=(model := ScriptedModel("ok")), **setup) as rt:
        await rt.ask("writer", "go")
    assert 500 < model.requests[0].max_output_tokens < 600


@pytest.mark.parametrize("scope", ["run", "session", "day"])
@pytest.mark.parametrize(("measure", "most"), [("tokens", 20_000), ("steps", 10)])
async def test_subagents_leave_the_lead_enough_of_every_budget_to_answer(scope, measure, most):
    numbers = itertools.count()

    def respond(request):
        tasks = [{"description": f"part {next(numbers)}", "subagent_type": "lead"} for _ in range(3)]
        return tool_call("parallel_tasks", tasks=tasks) if request.tools else "final"

    roles = {"lead": Role(can_delegate=True, delegates=["lead"])}
    limits = Limits(**{f"{measure}_per_{scope}": most})
    async with deployed(model=(model := ScriptedModel(respond)), limits=limits, roles=roles) as rt:
        result = await rt.run("go", role="lead")
    assert result.output == "final"
    assert {"tokens": result.usage.tokens, "steps": len(model.requests)}[measure] <= most


async def test_a_run_that_is_cut_short_keeps_what_was_found_two_levels_down():
    def respond(request):
        if "critic." in request.system:
            return "a finding"
        if results_in(request):
            return hang(after="So")
        below = "coordinator" if "planner" in request.system else "critic"
        return tool_call("task", description=f"ask the {below}", subagent_type=below)

    async with deployed(model=ScriptedModel(respond)) as rt:
        run = await rt.submit("go", role="planner")
        async for event in run.events(["text"]):
            if event.data["text"] == "So":
                break
        assert (await run.cancel()).partial == "coordinator, unfinished: critic: a finding"


@pytest.mark.parametrize(
    ("tokens", "role", "caps", "ending"),
    [
        (200_000, {}, [4096, 32_000, 32_000], "completed"),
        (4300, {}, [4096], "budget_exceeded"),
        (200_000, {"max_output_tokens": 4096}, [4096] * 4, "truncated"),
    ],
)
async def test_a_cap_that_only_the_budget_needed_is_raised_as_far_as_the_budget_allows(tokens, role, caps, ending):
    model = ScriptedModel(lambda request: "word" * 6000)
    async with deployed(model=model, roles={"w": Role(**role)}, limits=Limits(tokens_per_run=tokens)) as rt:
        result = await rt.run("write", role="w", session="s")
        if tokens > 5000:
            await rt.run("again", role="w", session="s")  # on the same worker, since each learns the cap for itself
    assert (result.error.kind if result.error else result.status) == ending
    assert [each.max_output_tokens for each in model.requests] == caps
    assert result.usage.output_tokens == {"completed": 4096 + 6000, "budget_exceeded": 4096, "truncated": 8192}[ending]


async def test_a_cut_reply_is_counted_and_kept_if_the_request_for_a_longer_one_fails():
    model = ScriptedModel(["word" * 6000, fault("bad_key")])
    async with deployed(model=model, limits=Limits(tokens_per_run=200_000)) as rt:
        result = await rt.run("write", role="writer")
    assert (result.error.kind, result.usage.output_tokens, result.partial[:8]) == ("bad_key", 4096, "wordword")
