"""Each request that `steps` gives equals the one that the model received."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

from runtime import Limits, Member, Middleware, Role, Runtime, Team
from runtime.model import Usage
from runtime.providers import ModelSettings, ProviderSettings
from runtime.testing import ScriptedModel, crash, crash_points, fault, tool_call
from tests.support.agents import results_in
from tests.support.media import image

pytestmark = pytest.mark.virtual_time


class Redact(Middleware):
    async def model(self, ctx, request, next):
        messages = [each.model_copy(update={"text": each.text.replace("4111", "####")}) for each in request.messages]
        return await next(request.model_copy(update={"messages": tuple(messages)}))


both_ways = pytest.mark.parametrize("middleware", [(), (Redact(),)], ids=["plain", "redacted"])


async def read(page: int):
    return f"page {page}, card 4111. " + "words " * 150


def is_summary(request):
    return request.system.startswith("Summarise")


def requests_in(*step_lists):
    return [step.request for steps in step_lists for step in steps if step.kind == "model"]


def reading(pages):
    """A lead that delegates to a reader, which reads until it has had so many pages."""
    count = iter(range(pages))

    def respond(request):
        if is_summary(request):
            return "I have read some."
        if request.system.startswith("Lead"):
            return "All read." if results_in(request) else tool_call("task", subagent_type="reader", description="Read")
        return tool_call("read", page=page) if (page := next(count, None)) is not None else "long answer " * 400

    return ScriptedModel(respond)


def providers(first, second, window):
    models = {"m": ModelSettings(context_window=window, max_output_tokens=100, input_price=3, output_price=7)}
    return {
        "first": ProviderSettings(wire=first, max_attempts=1, models=models),
        "second": ProviderSettings(wire=second, models=models),
    }


ROLES = {"lead": Role(prompt="Lead.", can_delegate=True), "reader": Role(prompt="Read.", tools=[read])}


@both_ways
async def test_with_compaction_delegation_and_a_fallback_and_the_costs_add_up(middleware):
    down, model = ScriptedModel(lambda _: fault("server_error")), reading(12)
    options = {"providers": providers(down, model, 2500), "model": ["first/m", "second/m"], "middleware": middleware}
    async with Runtime(roles=ROLES, **options) as rt:
        run = await rt.submit("Card 4111", role="lead")
        result, steps = await run.result(), await run.steps()

    assert result.output == "All read."
    assert requests_in(steps) == model.requests
    assert requests_in(reversed(steps)) == model.requests[::-1]
    assert ("4111" in str(model.requests)) == (not middleware)
    assert {"compaction", "summary"} <= {step.kind for step in steps}
    assert {step.name for step in steps if step.kind == "model"} == {"second/m"}
    total = sum((step.usage for step in steps if step.usage), Usage())
    assert total.tokens == steps.usage.tokens == result.usage.tokens
    assert total.cost == pytest.approx(result.usage.cost) != 0
    assert steps.lacks == ()


@pytest.mark.slow
@both_ways
async def test_the_journal_grows_linearly(tmp_path, middleware):
    async def size(pages):
        options = {"model": reading(pages), "middleware": middleware, "state_dir": tmp_path / str(pages)}
        async with Runtime(roles=ROLES, **options) as rt:
            await rt.ask("reader", "Read")
        with closing(sqlite3.connect(tmp_path / str(pages) / "journal.sqlite3")) as db:
            return sum(db.execute(f"SELECT sum(length(data)) FROM {x}").fetchone()[0] for x in ("entries", "blobs"))

    small, middle, large = [await size(pages) for pages in (5, 15, 25)]
    assert large - middle < (middle - small) * 1.05


@both_ways
async def test_with_a_conversation_whose_turns_the_session_has_since_dropped(middleware):
    model = ScriptedModel(lambda request: "ok" if request.messages[-1].role == "tool" else tool_call("read", page=1))
    roles = {"one": Role(tools=[read]), "other": Role(tools=[read], attachments=False)}
    async with Runtime(model=model, roles=roles, middleware=middleware, limits=Limits(turns_per_session=2)) as rt:
        runs = []
        for n, role in enumerate(["one", "one", "other", "one", "other"]):
            runs.append(await rt.submit(f"turn {n}", role=role, session="chat", attachments=[image(f"shot{n}")]))
            await runs[-1].result()
        runs.append(await rt.submit("go on", role="one", history=[("user", "before"), ("assistant", "yes")]))
        await runs[-1].result()
        assert requests_in(*[await run.steps() for run in runs]) == model.requests


@both_ways
async def test_with_refusals_probes_omissions_and_corrections(middleware):
    replies = iter([tool_call("read", page=7), "", "Done."])

    def respond(request):
        if "page 7" in str(request.messages):
            return fault("content_filter")
        return "fine" if request.max_output_tokens else next(replies)

    model = ScriptedModel(respond)
    async with Runtime(model=model, roles=ROLES, middleware=middleware) as rt:
        run = await rt.submit("Read", role="reader")
        assert (await run.result()).output == "Done."
        steps = await run.steps()

    assert requests_in(steps) == model.requests
    assert {"omission", "correction"} <= {step.kind for step in steps}
    assert {(x.details["purpose"], x.status) for x in steps if x.kind == "model"} == {
        (purpose, status) for purpose in ("answer", "probe") for status in ("done", "failed")
    }


@pytest.mark.slow
async def test_after_a_crash_at_any_write():
    async def drive(rt):
        for id in "ab":
            await (run := await rt.submit(id, role="reader", session="s", id=id)).result()
        return await run.steps(), await run.result()

    for point in crash_points():
        model = ScriptedModel(
            lambda request: "ok" if request.messages[-1].role == "tool" else tool_call("read", page=1)
        )
        steps, result = await point.run(lambda model=model: Runtime(model=model, roles=ROLES), drive)
        assert [each in model.requests for each in requests_in(steps)] == [True, True]
        assert steps.usage == result.usage


async def test_with_a_member_that_takes_up_its_work_of_the_round_before():
    model = ScriptedModel(lambda request: "ok" if request.messages[-1].role == "tool" else tool_call("read", page=1))
    async with Runtime(model=model, roles=ROLES) as rt:
        run = await rt.submit("Read", team=Team(roles=[Member(role="reader")], rounds=2, policy="all"))
        await run.result()
        steps = await run.steps()
    assert requests_in(steps) == model.requests
    assert len(results_in(model.requests[-1])) == 2


async def test_the_request_that_a_run_failed_on_is_there_with_its_error():
    model = ScriptedModel([tool_call("read", page=1), fault("out_of_money")])
    async with Runtime(model=model, roles=ROLES) as rt:
        run = await rt.submit("Read", role="reader")
        await run.result()
        *_, failed, result = steps = await run.steps()
    assert requests_in(steps) == model.requests
    assert (failed.status, failed.error.kind, result.error.kind) == ("failed", "out_of_money", "out_of_money")


async def test_each_request_of_a_middleware_that_asks_twice_is_a_step_and_one_that_it_answers_has_none():
    class Twice(Middleware):
        async def model(self, ctx, request, next):
            if request.messages[0].text == "cached":
                return "from the cache"
            await next(request)
            return await next(request.model_copy(update={"system": "Again."}))

    model = ScriptedModel(["first", "second"])
    async with Runtime(model=model, roles=ROLES, middleware=[Twice()]) as rt:
        runs = [await rt.submit(task, role="reader") for task in ("ask", "cached")]
        results = [await run.result() for run in runs]
        (_, first, second, _), (_, cached, _) = [await run.steps() for run in runs]
    assert [first.request, second.request, cached.request] == [*model.requests, None]
    assert [first.text, second.text, cached.text] == ["", "second", "from the cache"]
    assert first.usage + second.usage == results[0].usage


@both_ways
@pytest.mark.parametrize("how", ["cancelled", "timed_out", "crashed"])
async def test_a_call_that_is_cut_short_is_there_with_its_request_and_the_cause(middleware, how):
    hangs = asyncio.Event()

    async def respond(request):
        if not results_in(request):
            return tool_call("read", page=1)
        if not hangs.is_set():
            hangs.set()
            await asyncio.Future()
        return "Done."

    model, roles = ScriptedModel(respond), {"reader": Role(tools=[read], timeout=60)}
    async with Runtime(model=model, roles=roles, middleware=middleware) as rt:
        run = await rt.submit("Read", role="reader", session="s")
        await hangs.wait()
        if how == "cancelled":
            await run.cancel()
        elif how == "crashed":
            await crash(rt.registry, "s/reader/0")
        await run.result()
        steps = [step for step in await run.steps() if step.key]
    assert requests_in(steps) == model.requests
    assert (steps[3].kind, steps[3].status, steps[3].error.kind) == ("model", "unknown", how)
    assert steps[4].kind == ("crash" if how == "crashed" else "result")


@pytest.mark.slow
@both_ways
async def test_a_late_turn_of_a_long_conversation_adds_as_little_to_the_journal_as_an_early_one(tmp_path, middleware):
    model = ScriptedModel(lambda _: "ok")
    async with Runtime(model=model, roles=ROLES, middleware=middleware, state_dir=tmp_path) as rt:
        runs = []
        for n in range(24):
            runs.append(await rt.submit(f"turn {n}" if n else "card 4111", role="reader", session="chat"))
            await runs[-1].result()
        assert requests_in(*[await run.steps() for run in runs[::3]]) == model.requests[::3]
    with closing(sqlite3.connect(tmp_path / "journal.sqlite3")) as db:
        [[most]] = db.execute("SELECT max(n) FROM (SELECT count(*) AS n FROM run_blobs GROUP BY run)")
    assert most < 12


@both_ways
async def test_forgetting_leaves_no_turn_in_the_requests_of_later_runs_or_of_their_forks(tmp_path, middleware):
    model = ScriptedModel(lambda _: "ok")
    async with Runtime(model=model, roles=ROLES, middleware=middleware, state_dir=tmp_path) as rt:
        run = await rt.submit("Alice has card 4111", role="reader", session="s")
        for _ in range(2):
            await run.result()
            await (fork := await run.fork("0:1")).result()
            run = await rt.submit("next", role="reader", session=fork.session)
        await run.result()
        assert "Alice" in str(requests_in(await run.steps()))
        await rt.forget("s")
        assert not any(b"Alice" in each.read_bytes() for each in tmp_path.glob("journal.sqlite3*"))
