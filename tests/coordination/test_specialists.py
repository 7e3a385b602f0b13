"""The policy `resolve`, and its steps as tools."""

import json

from runtime import Team, coordination
from runtime.testing import fault, tool_call
from tests.coordination.cast import Cast, statuses

PRIORITIES = {"career": {"priority": 4}, "wellness": {"priority": 2}}
HOURS = {"domain": "career", "description": "long hours", "severity": "high"}
PRODUCTS = ["reports", "aggregate", "resolutions", "consultations", "response"]


def findings(title, priority=5, conflicts=(), **more):
    advice = [{"title": title, "priority": priority}]
    return {"analysis": "I think", "recommendations": advice, "conflicts_with_other_domains": conflicts, **more}


TAKE, DECLINE = findings("Take it"), findings("Decline", 9, [HOURS])


def panel(*roles, **settings):
    return Team(roles=["career", "wellness", *roles], policy="resolve", **settings)


async def test_reports_are_resolved_into_one_response_and_every_product_is_journalled():
    cast = Cast(career={**TAKE, "specialist_name": "chief"}, wellness=DECLINE)
    async with cast.runtime(PRIORITIES) as rt:
        run = await rt.submit("Promotion?", team=panel())
        result, notes = await run.result(), (await run.report()).notes
    assert result.output.endswith("## Top recommendations\n\n1. Take it (career, priority 5)")
    reports, aggregate, resolutions, consultations, response = (notes[f"round1/{name}"] for name in PRODUCTS)
    filed = [coordination.SpecialistReport.model_validate(report) for report in reports]
    assert [(each.specialist_name, each.user_query) for each in filed] == [
        ("career", "Promotion?"),
        ("wellness", "Promotion?"),
    ]
    assert (len(aggregate["conflicts"]), resolutions[0]["winner"]) == (1, "career")
    assert (consultations[0]["trigger_specialist"], response) == ("wellness", result.output)


async def test_an_invalid_report_goes_back_with_the_reason_a_bounded_number_of_times():
    cast = Cast(career=["Sure!", findings("Take it", 11), f"Here: {json.dumps(TAKE)}"], wellness="no JSON")
    result = await cast.run(panel(), limits={"repairs": 2})
    assert "recommendations.0.priority: Input should be less than or equal to 10" in cast.shown("career")
    assert cast.calls == {"career": 3, "wellness": 3}
    assert result.output.endswith("Note: 1 of 2 gave no answer: wellness (failed: invalid_output).")


async def test_a_suppressed_specialists_report_is_in_nothing():
    cast = Cast(career=TAKE, wellness=DECLINE, boss=findings("Wait", analysis="[[SUPPRESS:@wellness:biased]] Hm."))
    result = await cast.run(panel("boss"))
    assert statuses(result)["wellness"] == "suppressed"
    assert "Decline" not in result.output


async def test_consulted_specialists_see_each_others_reports_and_stop_when_they_agree():
    cast = Cast(career=TAKE, wellness=[DECLINE, findings("Cap the hours", 7)], finance=findings("Save", 1))
    result = await cast.run(panel("finance", consult=3))
    assert cast.calls == {"career": 2, "wellness": 2, "finance": 1}
    assert "The report of wellness (conflict: long hours)" in cast.shown("career")
    assert "Take it" in cast.shown("wellness")
    assert "Save" not in cast.shown("wellness")
    assert "1. Cap the hours" in result.output


async def test_consultation_is_bounded_and_a_failed_revision_leaves_the_report_standing():
    cast = Cast(career=TAKE, wellness=[DECLINE, DECLINE, fault("bad_request")])
    result = await cast.run(panel(consult=2))
    assert cast.calls == {"career": 3, "wellness": 3}
    assert "long hours" in result.output
    assert result.warnings == ("wellness did not revise its report (failed: bad_request)",)


async def test_a_revision_can_suppress_a_specialist_who_was_not_consulted():
    asks = findings("Wait", conflicts=[HOURS])
    boss = [asks, findings("Wait", analysis="[[SUPPRESS:@wellness:biased]] Hm.")]
    result = await Cast(career=TAKE, wellness=findings("Decline"), boss=boss).run(panel("boss", consult=1))
    assert statuses(result)["wellness"] == "suppressed"
    assert "Decline" not in result.output


async def test_earlier_resolutions_are_shown_to_the_same_roles_in_the_same_session():
    cast, earlier = Cast(career=TAKE, wellness=DECLINE, finance=findings("Save")), "- career and wellness: long hours"
    async with cast.runtime(PRIORITIES) as rt:
        for session in ("s", "s", "s", "another"):
            await rt.run("Promotion?", team=panel("finance"), session=session)
    assert [cast.shown("wellness", call).count(earlier) for call in range(4)] == [0, 1, 1, 0]
    assert earlier not in cast.shown("finance", 1)


async def test_a_lead_agent_takes_the_same_five_steps_with_tools():
    steps = [
        tool_call("aggregate_results"),
        tool_call("format_specialist_message", specialist_name="carer", **TAKE),
        (
            tool_call("format_specialist_message", specialist_name="career", **TAKE),
            tool_call("format_specialist_message", specialist_name="wellness", **DECLINE),
        ),
        tool_call("aggregate_results"),
        tool_call("resolve_conflicts", strategy="consensus_based"),
        tool_call("detect_cross_consultation"),
        tool_call("generate_unified_response"),
    ]
    names = ["format_specialist_message", *(step.name for step in steps[3:])]
    cast = Cast(lead=[*steps, lambda request: request.messages[-1].text])
    async with cast.runtime(
        {**PRIORITIES, "lead": {"tools": [f"runtime.coordination:{name}" for name in names]}}
    ) as rt:
        run = await rt.submit("Promotion?", role="lead")
        result, notes = await run.result(), (await run.report()).notes
    assert "no report has been filed" in cast.shown("lead", 1)
    assert "did you mean 'career'" in cast.shown("lead", 2)
    assert result.output.endswith("1. Take it (career, priority 5)\n2. Decline (wellness, priority 9)")
    assert notes["0/resolutions"][0]["method"] == "sequence"
    assert {f"0/{name}" for name in PRODUCTS} <= notes.keys()
