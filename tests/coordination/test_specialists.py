"""The policy `resolve`, and its steps as tools."""

import json

import pytest

from runtime import Team, coordination
from runtime.testing import fault, tool_call
from tests.coordination.cast import Cast, statuses
from tests.support.agents import assert_valid, results_in

PRIORITIES = {"career": {"priority": 4}, "wellness": {"priority": 2}}
HOURS = {"domain": "career", "description": "long hours to take on", "severity": "high"}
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
    assert "The report of wellness (conflict: long hours to take on)" in cast.shown("career")
    assert "Take it" in cast.shown("wellness")
    assert "Save" not in cast.shown("wellness")
    assert "1. Cap the hours" in result.output


async def test_consultation_is_bounded_and_a_failed_revision_leaves_the_report_standing():
    career = [findings("Take it", priority) for priority in (5, 6, 7, 8)]
    cast = Cast(career=career, wellness=[DECLINE, DECLINE, fault("bad_request")])
    result = await cast.run(panel(consult=2), settings=PRIORITIES)
    assert cast.calls == {"career": 3, "wellness": 3}
    assert "long hours" in result.output
    assert result.warnings == ("wellness did not revise its report (failed: bad_request)",)


async def test_consultation_stops_when_only_the_prose_changes():
    cast = Cast(career=TAKE, wellness=[DECLINE, {**DECLINE, "analysis": "As I said"}])
    await cast.run(panel(consult=5))
    assert cast.calls == {"career": 2, "wellness": 2}


@pytest.mark.parametrize("again", [{"consult": 1}, {"rounds": 2}])
async def test_one_who_revises_sees_its_tool_calls_and_what_it_withdraws_is_listed(again):
    tickets = []

    async def open_ticket():
        tickets.append(1)
        return "TICKET-7"

    cast = Cast(career=TAKE, wellness=[tool_call("open_ticket"), DECLINE, findings("Cap the hours")])
    result = await cast.run(panel(**again), settings={"wellness": {"tools": [open_ticket]}})
    assert_valid(cast.requests["wellness"])
    assert (results_in(cast.requests["wellness"][-1]), tickets) == (["TICKET-7"], [1])
    assert "## Withdrawn objections\n\n- **wellness** to career (high): long hours to take on\n" in result.output


async def test_a_misspelt_domain_goes_back_once_and_one_outside_the_team_never_costs_the_report():
    misspelt, outside = (findings("Decline", 9, [{**HOURS, "domain": name}]) for name in ("carrer", "the state"))
    for replies, calls, settled in (([misspelt, DECLINE], 2, True), (misspelt, 2, False), (outside, 1, False)):
        cast = Cast(career=TAKE, wellness=replies)
        result = await cast.run(panel(), settings=PRIORITIES)
        assert (statuses(result)["wellness"], cast.calls["wellness"]) == ("completed", calls)
        assert ("did you mean 'career'" in cast.shown("wellness")) == (calls == 2)
        assert ("## Overruled" in result.output, not result.warnings) == (settled, settled)


async def test_the_schema_lets_two_specialists_have_several_conflicts():
    cast = Cast(career=TAKE, wellness=DECLINE)
    await cast.run(panel())
    assert cast.requests["career"][0].output_schema["properties"]["conflicts_with_other_domains"]["maxItems"] == 3


def advising(*titles, conflicts=()):
    advice = [{"title": title, "priority": 9 - n} for n, title in enumerate(titles)]
    return {**TAKE, "recommendations": advice, "conflicts_with_other_domains": conflicts}


async def arbitrated(arbiter):
    """By words, the conflict would be about the second recommendation of each."""
    objection = {"domain": "wellness", "description": "Leaving now wastes the training", "severity": "high"}
    cast = Cast(
        career=advising("Stay a year", "Finish the training", conflicts=[objection]),
        finance=advising("Hand in your notice"),
        wellness=advising("Quit", "Do breath training"),
        arbiter=arbiter,
    )
    return cast, await cast.run(panel("finance", arbiter="arbiter"), settings=PRIORITIES)


async def test_an_arbiter_matches_by_meaning_in_one_call_and_rank_decides():
    cast, result = await arbitrated(
        {"conflicts": [{"objections": [1], "recommendations": [4, 1]}], "same_advice": [[3, 4]]}
    )
    assert '4. wellness: "Quit"' in cast.shown("arbiter")
    assert (cast.calls["arbiter"], result.warnings) == (1, ())
    assert result.output.split("## Top recommendations\n\n")[1].splitlines() == [
        "1. Stay a year (career, priority 9)",
        "2. Finish the training (career, priority 8)",
        "3. Do breath training (wellness, priority 8)",
    ]


@pytest.mark.parametrize(
    ("reply", "why"),
    [
        ({"conflicts": []}, "objection 1 is in no conflict"),
        ({"conflicts": [{"objections": [1], "recommendations": [9]}]}, "there is no recommendation 9"),
        ({"conflicts": [{"objections": [1], "recommendations": [1, 3]}]}, "lists a recommendation of finance"),
        ({"conflicts": [{"objections": [1], "recommendations": [1, 4]}], "same_advice": [[1, 4]]}, "both in conflict"),
        ({"conflicts": [{"objections": [1], "recommendations": [1, 4]}], "same": [[3, 4]]}, "there is no key 'same'"),
    ],
)
async def test_an_arbiter_that_keeps_failing_leaves_it_to_words_and_that_is_told(reply, why):
    cast, result = await arbitrated(reply)
    assert why in cast.shown("arbiter")
    assert result.warnings[0] == "conflicts were matched by words: the arbiter gave no answer (failed: invalid_output)"
    assert "only guess" in result.warnings[1]


async def test_an_arbiter_is_not_asked_if_there_is_no_conflict():
    cast = Cast(career=TAKE, wellness=findings("Rest"), arbiter="unused")
    assert (await cast.run(panel(arbiter="arbiter"))).status == "completed"
    assert "arbiter" not in cast.calls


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


async def test_the_five_tools_name_who_filed_nothing_and_list_what_was_withdrawn():
    steps = [
        tool_call("task", description="Advise", subagent_type="career"),
        tool_call("format_specialist_message", specialist_name="wellness", **DECLINE),
        tool_call("format_specialist_message", specialist_name="wellness", **findings("Rest")),
        tool_call("generate_unified_response"),
    ]
    cast = Cast(lead=[*steps, lambda request: request.messages[-1].text], career=fault("bad_request"))
    lead = {"can_delegate": True, "tools": [f"runtime.coordination:{step.name}" for step in steps[2:]]}
    async with cast.runtime({**PRIORITIES, "lead": lead}) as rt:
        result = await rt.run("Promotion?", role="lead")
    assert "Specialists: wellness. No report from: career." in result.output
    assert "- **wellness** to career (high): long hours" in result.output
    assert result.warnings == (
        "lead/0 filed no report of career",
        "lead/0 got no answer from career/0 (failed: bad_request) on 'Advise'",
    )


async def test_an_objection_to_a_role_that_repeats_is_one_to_each_of_its_members():
    cast = Cast(wellness=DECLINE, career=TAKE)
    result = await cast.run(panel("career"), settings={"wellness": {"priority": 9}})
    assert result.output.count("by Decline (wellness)") == 2


async def test_a_misspelt_domain_goes_back_after_another_repair_too():
    cast = Cast(career=TAKE, wellness=["Sure!", findings("Decline", 9, [{**HOURS, "domain": "carrer"}]), DECLINE])
    assert "## Overruled" in (await cast.run(panel())).output


async def test_a_member_keeps_its_filed_reports_and_its_todos_from_round_to_round():
    first = [
        tool_call("write_todos", todos=["respond"]),
        tool_call("format_specialist_message", specialist_name="wellness", **DECLINE),
    ]
    second = [tool_call("mark_todo_completed", id=1), tool_call("generate_unified_response")]
    cast = Cast(lead=[*first, "filed", *second, lambda request: request.messages[-1].text])
    tools = [f"runtime.coordination:{step.name}" for step in (first[1], second[1])]
    settings = {**PRIORITIES, "lead": {"can_delegate": True, "tools": tools}}
    result = await cast.run(Team(roles=["lead"], rounds=2), settings=settings)
    assert "Top recommendation: Decline" in result.output
    assert not [warning for warning in result.warnings if "TODO" in warning]
