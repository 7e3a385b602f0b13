"""The settings are edited between a stop and the resume."""

import pytest

from runtime import Team, tool
from runtime.testing import hang, tool_call
from tests.coordination.cast import Cast, statuses
from tests.support.waiting import until


async def interrupt(cast, folder, request, *, asked, finished="", **options):
    async with cast.runtime(state_dir=folder, **options) as rt:
        await rt.submit("t", id="r", session="s", **request)
        await cast.until(asked=asked, finished=finished)
        await rt.drain(0)


async def resume(cast, folder, **options):
    async with cast.runtime(state_dir=folder, **options) as rt:
        return await (await rt.attach("r")).result()


def with_status(rt, status):
    return [each for each in rt.registry.snapshots() if each.status == status]


async def wait_misconfigured(rt):
    (coordinator,) = await until(lambda: with_status(rt, "misconfigured"))
    return coordinator.waiting_on


def plan(*steps):
    """Each step needs the one before."""
    listed = enumerate(steps, 1)
    return {"steps": [{"id": n, "role": role, "task": f"{role}{n}", "needs": [n - 1][: n - 1]} for n, role in listed]}


@pytest.mark.parametrize("edited", [{"review": Team(roles=["c", "a"], policy="first")}, {}])
async def test_a_run_finishes_with_its_team_as_it_began(tmp_path, edited):
    cast = Cast(a="A", b=[hang(), "B"], c="C")
    teams = {"review": Team(roles=["a", "b"], policy="all")}
    await interrupt(cast, tmp_path, {"team": "review"}, asked="b", finished="a", teams=teams)
    result = await resume(cast, tmp_path, teams=edited)
    assert (result.output, cast.calls) == ("## a\n\nA\n\n## b\n\nB", {"a": 1, "b": 2})


async def test_an_edited_team_lends_the_run_its_function(tmp_path):
    def teams(*roles):
        return {"default": Team(roles=roles, policy="best_of", score=lambda answer: -len(answer))}

    cast = Cast(a="long", b=[hang(), "B"], c="")
    await interrupt(cast, tmp_path, {}, asked="b", finished="a", teams=teams("a", "b"))
    assert (await resume(cast, tmp_path, teams=teams("c"))).output == "B"


@pytest.mark.parametrize("limits", [{"depth": 0}, {"depth": 1}, {"agents_per_run": 1}])
async def test_a_plan_is_carried_out_as_it_was_written_under_lower_limits(tmp_path, limits):
    cast = Cast(planner=[plan("lead", "b"), "done"], lead=[plan("a")], a=[hang(), "A"], b="B")
    settings = {"lead": {"can_delegate": True}}
    await interrupt(cast, tmp_path, {"plan": True}, asked="a", settings=settings)
    result = await resume(cast, tmp_path, settings=settings, limits=limits)
    assert (result.output, [member.output for member in result.members]) == ("done", ["A", "B"])


async def test_a_task_begun_without_a_plan_is_not_read_as_one_under_higher_limits(tmp_path):
    cast = Cast(planner=[hang(), "plain words"])
    await interrupt(cast, tmp_path, {"plan": True}, asked="planner", limits={"depth": 0})
    assert (await resume(cast, tmp_path)).output == "plain words"


@pytest.mark.parametrize("missing", ["a", "b"])
async def test_a_plan_waits_for_the_role_of_a_step(tmp_path, missing):
    cast = Cast(planner=[plan("a", "b"), "done"], a=[hang(), "A"], b="B")
    await interrupt(cast, tmp_path, {"plan": True}, asked="a")
    async with Cast(**{role: "wrong" for role in cast.parts if role != missing}).runtime(state_dir=tmp_path) as rt:
        assert f"no role {missing!r}" in await wait_misconfigured(rt)
    assert (await resume(cast, tmp_path)).output == "done"


async def test_a_plan_that_waits_for_a_role_keeps_its_results_when_cancelled(tmp_path):
    cast = Cast(planner=[plan("a", "b", "lead")], a="A", b=hang())
    await interrupt(cast, tmp_path, {"plan": True}, asked="b", settings={"lead": {"can_delegate": True}})
    async with Cast(planner="wrong").runtime(state_dir=tmp_path) as rt:
        await wait_misconfigured(rt)
        result = await (await rt.attach("r")).cancel()
    assert list(statuses(result).values()) == ["completed", "cancelled", "cancelled"]


async def test_a_run_waits_for_the_role_of_a_subagent(tmp_path):
    delegate = tool_call("task", description="look", subagent_type="a")
    cast = Cast(lead=[delegate, lambda request: request.messages[-1].text], a=[hang(), "A"])
    settings = {"lead": {"can_delegate": True}}
    await interrupt(cast, tmp_path, {"role": "lead"}, asked="a", settings=settings)
    async with Cast(lead="wrong").runtime(settings, state_dir=tmp_path) as rt:
        assert "no role 'a'" in await wait_misconfigured(rt)
    assert (await resume(cast, tmp_path, settings=settings)).output == "A"


async def test_a_parked_call_waits_for_its_verdict_after_its_tool_loses_the_option(tmp_path):
    sent = []

    async def send():
        sent.append("mail")

    cast = Cast(a=[tool_call("send"), lambda request: request.messages[-1].text])
    async with cast.runtime({"a": {"tools": [tool(send, approval=True)]}}, state_dir=tmp_path) as rt:
        await anext((await rt.submit("t", role="a", id="r")).events(["approval_requested"]))
    async with cast.runtime({"a": {"tools": [send]}}, state_dir=tmp_path) as rt:
        await until(lambda: sent or any("approval" in str(each.waiting_on) for each in with_status(rt, "waiting")))
        await (run := await rt.attach("r")).deny()
        assert ((await run.result()).output, sent) == ("send was not run: an operator denied it", [])
