"""A coordinator that crashes takes up its work again, and nobody works twice."""

import asyncio
import time

import pytest

from runtime import Team, UsageError
from runtime.testing import crash, hang
from tests.coordination.cast import Cast, statuses

COORDINATOR = "s/_coordinator/0"


def held(gate, reply):
    async def part(request):
        await gate.wait()
        return reply

    return part


async def test_a_coordinator_killed_in_a_round_runs_no_one_twice_and_counts_each_turn_once():
    gate = asyncio.Event()
    cast = Cast(boss=["[[SUPPRESS:@worker:wait]]", held(gate, "B2")], a=["A1", "A2"], worker="W", merger=["M1", "M2"])
    team = Team(roles=["boss", "a", "worker"], rounds=2, order="layered", synthesizer="merger")
    async with cast.runtime() as rt:
        run = await rt.submit("t", team=team, session="s")
        await cast.until(asked="boss boss")
        await crash(rt.registry, COORDINATOR)
        gate.set()
        assert (await run.result()).output.startswith("M2")
        assert cast.calls == {"boss": 2, "a": 2, "merger": 2}
        later = [await rt.run("t", team=Team(roles=["worker"]), session="s") for _ in range(2)]
    assert [result.status for result in later] == ["suppressed", "completed"]


async def test_a_round_that_has_closed_is_replayed_as_it_closed():
    gate = asyncio.Event()
    cast = Cast(a=[hang(), hang()], b=["first", held(gate, "second")])
    async with cast.runtime() as rt:
        run = await rt.submit("t", team=Team(roles=["a", "b"], policy="first", rounds=2), session="s")
        await cast.until(asked="b b")
        await rt.suppress("s", "a", "too late to matter")
        await crash(rt.registry, COORDINATOR)
        gate.set()
        result, report = await run.result(), await run.report()
    assert (result.output, len(report.agents), cast.calls["b"]) == ("second", 4, 2)
    assert report.notes["round1/closing"]["verdict"]["output"] == "first"


async def test_after_a_restart_past_the_deadline_what_had_finished_comes_back(tmp_path, monkeypatch):
    cast = Cast(boss="B", lead=hang(), worker="W")
    async with cast.runtime(state_dir=tmp_path) as rt:
        await rt.submit("t", team=Team(roles=["boss", "lead", "worker"], order="layered", deadline=60), id="r")
        await cast.until(asked="lead")
        await rt.drain(0)
    clock = time.time
    monkeypatch.setattr(time, "time", lambda: clock() + 61)
    async with cast.runtime(state_dir=tmp_path) as rt:
        result = await (await rt.attach("r")).result()
    assert statuses(result) == {"boss": "completed", "lead": "timed_out", "worker": "timed_out"}
    assert cast.calls == {"boss": 1, "lead": 1}


async def test_an_inline_team_resumes_with_its_function_after_a_restart(tmp_path):
    cast = Cast(a="short", b=[hang(), "the longest"])
    async with cast.runtime(state_dir=tmp_path) as rt:
        with pytest.raises(UsageError, match="top of a module"):
            await rt.submit("t", team=Team(roles=["a"], policy="best_of", score=lambda answer: 1))
        await rt.submit("t", team=Team(roles=["a", "b"], policy="best_of", score=len), id="r")
        await cast.until(finished="a", asked="b")
        await rt.drain(0)
    async with cast.runtime(state_dir=tmp_path) as rt:
        assert (await (await rt.attach("r")).result()).output == "the longest"
    assert cast.calls["a"] == 1


async def test_a_plan_is_taken_up_where_it_was():
    gate = asyncio.Event()
    steps = [{"id": 1, "role": "a", "task": "one"}, {"id": 2, "role": "b", "task": "two", "needs": [1]}]
    cast = Cast(planner=[{"steps": steps}, "done"], a="A", b=held(gate, "B"))
    async with cast.runtime() as rt:
        run = await rt.submit("t", plan=True, session="s")
        await cast.until(asked="b")
        await crash(rt.registry, COORDINATOR)
        gate.set()
        assert (await run.result()).output == "done"
    assert cast.calls == {"planner": 2, "a": 1, "b": 1}
    assert [event.type for event in cast.events].count("plan") == 1
