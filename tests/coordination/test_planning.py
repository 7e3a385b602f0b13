import itertools

import pytest

from runtime.testing import fault, tool_call
from tests.coordination.cast import Cast, after, statuses
from tests.support.agents import Gate

DELEGATING = {"lead": {"can_delegate": True}}


def plan(*steps):
    """Each step is its role, then the numbers of the steps that it needs."""
    rows = enumerate((step.split() for step in steps), 1)
    return {"steps": [{"id": n, "role": role, "task": f"do {role}", "needs": needs} for n, (role, *needs) in rows]}


async def carry_out(cast, settings=None, *, limits=None, **options):
    async with cast.runtime(settings, limits=limits) as rt:
        run = await rt.submit("the task", plan=True, **options)
        await run.result()
        return await run.report()


async def test_a_step_starts_as_soon_as_its_own_inputs_are_ready():
    cast = Cast(planner=[plan("a", "slow", "c 1"), "the report"], a="from a", slow=after("c", "from slow"), c="from c")
    report = await carry_out(cast)
    assert report.output == "the report"
    assert "from a" in cast.shown("c")
    assert cast.requests["c"][0].messages[-1].text == "do c"
    assert all(f"from {role}" in cast.shown("planner") for role in ("a", "slow", "c"))


@pytest.mark.parametrize(
    ("bad", "why"),
    [
        ("I would start by", "holds no JSON object"),
        (plan("a 2", "a 1"), "the plan has a cycle: 1 needs 2 needs 1"),
        (plan("a 1"), "the plan has a cycle"),
        (plan("writter"), "did you mean 'writer'"),
        (plan("chief"), "unknown role 'chief'"),
        (plan("a 9"), "needs step 9, which is not in the plan"),
        ({"steps": plan("a")["steps"] * 2}, "2 steps have the id 1"),
        (plan(), "from 1 to 12 steps"),
    ],
)
async def test_a_bad_plan_goes_back_to_the_model_with_the_reason(bad, why):
    cast = Cast(planner=[bad, plan("a")], a="A", chief="C")
    assert (await carry_out(cast)).output == "A"
    assert why in cast.requests["planner"][1].messages[-1].text


async def test_repairs_are_bounded():
    cast = Cast(planner=plan("a 1"), a="A")
    report = await carry_out(cast, limits={"repairs": 2})
    assert (report.status, report.error.kind, cast.calls) == ("failed", "invalid_output", {"planner": 3})


async def test_a_delegating_step_is_marked_and_plans_again_one_level_down():
    cast = Cast(planner=[plan("a", "lead 1"), "top"], lead=[plan("b", "b"), "nested"], a="from a", b="B")
    report = await carry_out(cast, DELEGATING)
    assert [step["delegates"] for step in report.notes["plan"]["steps"]] == [False, True]
    assert [event.data for event in cast.events if event.type == "plan"] == [
        report.notes["plan"],
        report.notes["plan.2"],
    ]
    assert [(agent.parent, agent.depth) for agent in report.agents if agent.role == "b"] == [("plan.2", 2)] * 2
    assert "from a" in cast.shown("lead", 0)
    assert "nested" in cast.shown("planner")


@pytest.mark.parametrize(("depth", "agents", "deepest"), [(3, 100, 3), (2, 100, 2), (9, 10, 2), (3, 2, 1), (0, 100, 0)])
async def test_a_model_that_always_delegates_ends_at_the_caps(depth, agents, deepest):
    numbers = itertools.count()

    def part(request):
        if not request.output_schema:
            return "done"
        return {"steps": [{"id": n, "role": "planner", "task": f"part {next(numbers)}"} for n in (1, 2)]}

    report = await carry_out(Cast(planner=part), limits={"agents_per_run": agents}, depth=depth)
    assert (report.output, max(agent.depth for agent in report.agents)) == ("done", deepest)
    assert sum(agent.depth > 0 for agent in report.agents) <= agents


async def test_a_step_that_repeats_its_parents_task_does_it_instead_of_planning_again():
    cast = Cast(planner=[{"steps": [{"id": 1, "role": "planner", "task": "The task"}]}, "done"])
    assert (await carry_out(cast)).output == "done"


async def test_a_failed_step_stops_only_those_that_need_it_and_the_run_is_not_passed_off_as_whole():
    cast = Cast(planner=plan("a", "b 1", "c"), a=fault("bad_request"), b="B", c="from c")
    report = await carry_out(cast)
    assert list(statuses(report).values()) == ["failed", "cancelled", "completed"]
    assert (report.status, report.error.kind, report.output) == ("failed", "incomplete", None)
    assert "from c" in report.partial
    assert "b" not in cast.calls


async def test_a_step_has_its_planners_tools_unless_its_role_has_its_own():
    def look() -> str:
        """Look."""
        return "seen"

    cast = Cast(planner=plan("a"), a=[tool_call("look"), lambda request: request.messages[-1].text])
    assert (await carry_out(cast, {"planner": {"tools": [look]}})).output == "seen"


async def test_a_steered_message_reaches_the_steps_that_start_later():
    gate = Gate()

    async def held(request):
        await gate()
        return "A"

    steps = [{"id": 1, "role": "a", "task": "one"}, {"id": 2, "role": "b", "task": "two", "needs": [1]}]
    cast = Cast(planner=[{"steps": steps}, "done"], a=held, b="B")
    async with cast.runtime() as rt:
        run = await rt.submit("t", plan=True)
        await gate.reached()
        await run.steer("in French")
        gate.open()
        await run.result()
    assert [role for role in cast.parts if "in French" in cast.shown(role)] == ["planner", "a", "b"]


async def test_a_nested_plans_steps_and_report_get_their_steps_inputs():
    cast = Cast(planner=[plan("a", "lead 1"), "top"], lead=[plan("b", "c 1"), "nested"], a="from a", b="from b", c="C")
    await carry_out(cast, DELEGATING)
    assert [cast.shown(role).count("from a") for role in ("b", "c", "lead")] == [1, 1, 1]
    assert "from b" in cast.shown("c")


async def test_a_depth_above_the_limit_is_reported():
    report = await carry_out(Cast(planner=plan("a"), a="A"), depth=9)
    assert report.warnings == ("a depth of 9 was asked for, and the run kept to 3; raise limits.depth",)
