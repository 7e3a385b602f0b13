"""Who gave no answer is always named, a last good answer stands, and a run that fails keeps what was finished."""

import asyncio

import pytest

from runtime import Member, Team
from runtime.testing import fault, hang, tool_call
from tests.coordination.cast import Cast, after, statuses
from tests.coordination.test_planning import plan

BROKEN = fault("bad_request")
LEADS = {"lead": {"can_delegate": True}, "boss": {"can_delegate": True}}


def majority(answers, pending):
    return answers[0].output if len(answers) >= 2 else None


POLICIES = [{"policy": each} for each in ("merge", "first", "quorum", majority)] + [{"policy": "best_of", "score": len}]


def delegate(*roles):
    return tool_call("parallel_tasks", tasks=[{"description": f"do {role}", "subagent_type": role} for role in roles])


@pytest.mark.parametrize("policy", POLICIES)
async def test_every_policy_names_who_gave_no_answer(policy):
    result = await Cast(a=BROKEN, b=after("a", "yes"), c=after("a", "yes")).run(Team(roles=list("abc"), **policy))
    assert result.status == "completed"
    assert "gave no answer: a (failed: bad_request)" in result.warnings[0]
    assert (result.output == "yes") == (policy["policy"] in ("first", "quorum", majority))


async def test_those_not_waited_for_and_those_with_nothing_to_say_are_named():
    async def silent(task): ...

    cast = Cast(a=after("c", "yes"), b=hang())
    result = await cast.run(Team(roles=list("abc"), policy="first"), settings={"c": {"body": silent}})
    assert result.warnings == ("1 of 3 gave no answer: b (not waited for)", "1 of 3 gave an empty answer: c")


async def test_all_are_named_however_many_and_the_synthesizer_is_told():
    cast = Cast(a=BROKEN, b="B", merger="M")
    result = await cast.run(Team(roles=["a"] * 12 + ["b"], synthesizer="merger"))
    assert all(f"a/{n} (" in text for n in range(12) for text in (result.warnings[0], cast.shown("merger")))


@pytest.mark.parametrize("policy", [*POLICIES, {"policy": "all"}])
@pytest.mark.parametrize("reply", [BROKEN, "[[RELEASE:@b]]"], ids=["fails", "empty"])
async def test_a_required_member_is_waited_for_and_the_run_fails_without_it(policy, reply):
    team = Team(roles=[Member(role="a", required=True), "b", "c"], **policy)
    result = await Cast(a=after("b c", reply), b="yes", c="yes").run(team)
    assert (result.status, result.error.kind, result.output) == ("failed", "incomplete", None)
    assert result.error.message.startswith("a is required, and gave no answer")
    assert "## b\n\nyes\n\n## c\n\nyes" in result.partial


@pytest.mark.virtual_time
async def test_a_required_member_that_misses_the_deadline_fails_the_run():
    cast = Cast(a=hang(), b="yes")
    async with cast.runtime() as rt:
        run = await rt.submit("t", team=Team(roles=[Member(role="a", required=True), "b"], policy="first", deadline=9))
        await cast.until(finished="b", asked="a")
        await asyncio.sleep(9)
        assert (await run.result()).error.kind == "incomplete"


@pytest.mark.parametrize(("vote", "output"), [("YES", "yes"), ("no", None)])
async def test_a_quorum_must_include_a_required_member(vote, output):
    team = Team(roles=[Member(role="a", required=True), "b", "c"], policy="quorum")
    result = await Cast(a=after("b c", vote), b="yes", c="yes").run(team)
    assert result.output == output
    assert output or "the answer of a, which a quorum must include, cannot get 2 votes" in result.error.message


@pytest.mark.parametrize("required", [True, False])
async def test_an_earlier_rounds_answer_does_not_outlive_a_change_of_mind(required):
    team = Team(roles=[Member(role="a", required=required), "b"], policy="quorum", rounds=2)
    result = await Cast(a=["yes", "no"], b="yes").run(team)
    assert (result.output, result.error.kind) == (None, "no_quorum")
    assert "## a\n\nno" in result.partial


async def test_earlier_votes_alone_do_not_cancel_the_member_who_still_works():
    cast = Cast(
        a=lambda request: BROKEN if len(request.messages) > 1 else "yes",
        c=lambda request: late() if len(request.messages) > 1 else hang(),
    )

    async def late():
        await cast.until(finished="a a a a")
        return "no"

    result = await cast.run(Team(roles=["a", "a", "c"], policy="quorum", rounds=2))
    assert [member.output for member in result.members] == ["yes", "yes", "no"]


@pytest.mark.parametrize("policy", ["merge", "all"])
async def test_a_last_good_answer_stands_until_there_is_another(policy):
    cast = Cast(a=["I object", BROKEN, BROKEN], b=["B1", "B2", "B3"])
    result = await cast.run(Team(roles=[Member(role="a", required=True), "b"], rounds=3, policy=policy))
    assert result.warnings == ("a gave no answer in round 3 (failed: bad_request), so its earlier one stands",)
    assert result.output == f"## a\n\nI object\n\n## b\n\nB3\n\nNote: {result.warnings[0]}."
    assert "I object" in cast.shown("b")


async def test_an_earlier_answer_counts_as_a_vote_but_does_not_win_a_race():
    def unanimous(answers, pending):
        return None if pending else " ".join(each.output for each in answers)

    assert (
        await Cast(a=["no", BROKEN], b="yes").run(Team(roles=["a", "b"], rounds=2, policy=unanimous))
    ).output == "no yes"
    cast = Cast(a=["old", BROKEN], b=lambda request: "new" if len(request.messages) > 1 else hang())
    assert (await cast.run(Team(roles=["a", "b"], rounds=2, policy="first"))).output == "new"


async def test_a_suppressed_members_earlier_answer_does_not_stand():
    cast = Cast(boss=["fine", "No. [[SUPPRESS:@a:wrong]]"], a=["secret", BROKEN])
    result = await cast.run(Team(roles=["boss", "a"], rounds=2))
    assert (statuses(result)["a"], "secret" in result.output) == ("suppressed", False)


@pytest.mark.parametrize("policy", ["quorum", "all", lambda answers, pending: None])
async def test_a_failed_team_keeps_its_answers_and_the_results_of_its_members_subagents(policy):
    cast = Cast(lead=[delegate("deep"), after("a", BROKEN)], deep="found deep", a="from a")
    result = await cast.run(
        Team(roles=["lead", "a"], policy=policy, quorum=2 if policy == "quorum" else None), settings=LEADS
    )
    assert result.status == "failed"
    assert "## lead, unfinished\n\ndeep: found deep" in result.partial
    assert "## a\n\nfrom a" in result.partial


@pytest.mark.virtual_time
async def test_a_lead_that_times_out_keeps_what_was_found_below_subagents_still_at_work():
    long = "word " * 600
    cast = Cast(boss=delegate("lead"), lead=delegate("deep", "slow"), deep=long, slow=hang())

    async def play(request, play=cast._play):
        return "gist" if request.system.startswith("Summarise") else await play(request)

    cast._play = play
    async with cast.runtime({**LEADS, "boss": {"can_delegate": True, "timeout": 60}}) as rt:
        run = await rt.submit("t", role="boss")
        await cast.until(finished="deep", asked="slow")
        await asyncio.sleep(60)
        assert (await run.result()).partial == f"lead, unfinished: deep: {long}"


async def test_a_failed_plan_keeps_the_results_of_a_nested_one():
    cast = Cast(planner=plan("lead", "a"), lead=plan("deep", "bad"), deep="found deep", bad=BROKEN, a="from a")
    async with cast.runtime(LEADS) as rt:
        result = await rt.run("t", plan=True)
    assert result.error.kind == "incomplete"
    assert all(text in result.partial for text in ("found deep", "from a"))
    assert "in step 1 (lead), 1 of 2 gave no answer: step 2 (bad) (failed: bad_request)" in result.warnings


async def test_a_team_cancelled_before_its_judge_answers_keeps_every_answer():
    cast = Cast(a="from a", b="from b", critic=hang())
    async with cast.runtime() as rt:
        run = await rt.submit("t", team=Team(roles=["a", "b"], policy="best_of"))
        await cast.until(asked="critic")
        assert (await run.cancel()).partial.startswith("## a\n\nfrom a\n\n## b\n\nfrom b")


@pytest.mark.parametrize("asks_again", [False, True])
async def test_a_subagent_that_gave_no_answer_is_named_unless_its_task_was_done_after_all(asks_again):
    cast = Cast(lead=[delegate("a"), *[delegate("a")] * asks_again, "All is well."], a=[BROKEN, "A"])
    async with cast.runtime(LEADS) as rt:
        result = await rt.run("t", role="lead")
    assert result.warnings == ("lead/0 got no answer from a/0 (failed: bad_request) on 'do a'",) * (not asks_again)


async def test_subtasks_that_were_refused_are_named_unless_done_after_all():
    misspelt = tool_call("task", description="do a", subagent_type="aa")
    cast = Cast(lead=[misspelt, delegate("a", "b", "chief"), "All is well."], a="A", b="B", chief="C")
    async with cast.runtime(LEADS, limits={"agents_per_run": 1}) as rt:
        assert (await rt.run("t", role="lead")).warnings == (
            "lead/0 was refused subagents (this run has used all its 1 subagents): b on 'do b'",
            "lead/0 was refused subagents (you cannot delegate to 'chief'): chief on 'do chief'",
        )


async def test_a_lead_is_shown_what_the_subagents_of_a_failed_one_had_finished():
    cast = Cast(boss=[delegate("lead"), "done"], lead=[delegate("deep"), BROKEN], deep="found deep")
    async with cast.runtime(LEADS) as rt:
        await rt.run("t", role="boss")
    assert cast.shown("boss").endswith("Its subagents had finished this:\n\ndeep: found deep")


@pytest.mark.parametrize("how", [{"role": "a"}, {"team": Team(roles=["a"])}])
async def test_an_answer_whose_suppression_ends_with_the_run_is_not_in_partial(how):
    async def suppressed_meanwhile(request):
        await rt.suppress("s", "a", "stop", turns=1)
        return "secret"

    async with Cast(a=suppressed_meanwhile).runtime() as rt:
        result = await rt.run("t", session="s", **how)
    assert (result.status, result.partial) == ("suppressed", None)
