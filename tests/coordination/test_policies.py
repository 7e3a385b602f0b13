import asyncio

import pytest

from runtime import Member, Team
from runtime.testing import fault, hang
from tests.coordination.cast import Cast, after, crashing, statuses

BROKEN = fault("bad_request")


async def test_each_member_gets_the_task_unchanged_with_its_own_prompt_and_index():
    cast = Cast(a=lambda request: request.system)
    async with cast.runtime() as rt:
        run = await rt.submit(" the\ntask ", team=Team(roles=["a", Member(role="a", prompt="Be bold.")]), session="s")
        result, report = await run.result(), await run.report()
    assert result.output == "## a/0\n\n<a>\n\n## a/1\n\n<a>\n\nBe bold."
    assert [[message.text for message in request.messages] for request in cast.requests["a"]] == [[" the\ntask "]] * 2
    assert [agent.key for agent in report.agents] == ["s/a/0", "s/a/1"]


async def test_a_member_with_a_subtask_is_asked_that_and_shown_the_whole():
    cast = Cast(a=lambda request: request.messages[-1].text)
    result = await cast.run(Team(roles=[Member(role="a", subtask="north"), Member(role="a", subtask="south")]))
    assert [member.output for member in result.members] == ["north", "south"]
    assert "the task" in cast.shown("a")


async def test_first_takes_the_first_answer_and_cancels_the_rest():
    cast = Cast(a=BROKEN, b=hang(after="slow"), c=after("a", "fast"), d=hang())
    async with cast.runtime() as rt:
        result = await rt.run("t", team=Team(roles=list("abcd"), policy="first"), session="s")
        assert not rt.registry.select(session="s", role="d")
    assert result.output == "fast"
    assert statuses(result) == {"a": "failed", "b": "cancelled", "c": "completed", "d": "cancelled"}


async def test_quorum_forgives_case_and_spacing_and_stops_once_it_is_certain():
    cast = Cast(a="New  York", b=after("a", "Boston"), c=after("b", " new york\n"), d=hang())
    result = await cast.run(Team(roles=list("abcd"), policy="quorum", quorum=2))
    assert (result.output, statuses(result)["d"]) == ("New  York", "cancelled")


async def test_quorum_stops_once_it_is_impossible():
    result = await Cast(a="1", b="2", c="3", d=hang()).run(Team(roles=list("abcd"), policy="quorum"))
    assert (result.status, result.error.kind, statuses(result)["d"]) == ("failed", "no_quorum", "cancelled")


async def test_quorum_takes_the_users_own_comparison():
    team = Team(roles=list("abc"), policy="quorum", agree=lambda a, b: abs(float(a) - float(b)) < 0.1)
    assert (await Cast(a="7", b=after("a", "3.14"), c=after("b", "3.1416")).run(team)).output == "3.14"


async def test_a_weighted_quorum_counts_confidence_not_heads():
    def vote(earlier, answer, confidence):
        return after(earlier, {"answer": answer, "confidence": confidence})

    cast = Cast(a=vote("", "no", 0.2), b=vote("", "no", 0.3), c=vote("a b", "yes", 0.7), d=vote("c", "Yes", 0.1))
    assert (await cast.run(Team(roles=list("abcd"), policy="quorum", weighted=True, quorum=0.8))).output == "yes"


async def test_best_of_takes_a_scoring_function():
    result = await Cast(a="short", b="the longest", c=BROKEN).run(Team(roles=list("abc"), policy="best_of", score=len))
    assert result.output == "the longest\n\nNote: 1 of 3 gave no answer: c (failed: bad_request)."


async def test_a_judge_that_names_no_candidate_is_asked_again():
    cast = Cast(a="one", b="two", judge=[{"best": 7}, {"best": 2}])
    assert (await cast.run(Team(roles=["a", "b"], policy="best_of", judge="judge"))).output == "two"
    assert "best must be from 1 to 2, not 7" in cast.shown("judge")


async def test_an_unjudged_answer_says_so():
    result = await Cast(a="one", b="two", critic=BROKEN).run(Team(roles=["a", "b"], policy="best_of"))
    assert result.output.startswith("one\n\nNote: this is the answer of a, unjudged")


async def test_a_synthesizer_merges_what_there_is_and_the_gap_is_disclosed():
    cast = Cast(a="alpha", b=BROKEN, c="gamma", merger="merged")
    result = await cast.run(Team(roles=list("abc"), synthesizer="merger"))
    assert (result.status, result.output) == ("completed", f"merged\n\nNote: {result.warnings[0]}.")
    assert result.warnings == ("1 of 3 gave no answer: b (failed: bad_request)",)
    assert "## a\n\nalpha\n\n## c\n\ngamma" in cast.shown("merger")


async def test_answers_are_joined_if_the_synthesizer_fails():
    result = await Cast(a="alpha", merger=BROKEN).run(Team(roles=["a"], synthesizer="merger"))
    assert result.output.startswith("## a\n\nalpha\n\nNote: the answers are joined, not merged")


@pytest.mark.virtual_time
async def test_a_member_that_hangs_leaves_the_synthesizer_time_but_only_until_the_deadline():
    cast = Cast(a="alpha", b=hang(), merger=hang())
    async with cast.runtime() as rt:
        run = await rt.submit("t", team=Team(roles=["a", "b"], synthesizer="merger", deadline=100))
        await cast.until(finished="a", asked="b")
        await asyncio.sleep(81)
        assert "merger" in cast.calls
        result = await asyncio.wait_for(run.result(), 20)
    assert result.output.startswith("## a\n\nalpha")
    assert "the synthesizer gave no answer (timed_out)" in result.warnings[0]


async def test_a_team_that_fails_for_one_cause_fails_with_that_cause():
    result = await Cast(a=BROKEN).run(Team(roles=["a"] * 3, policy="quorum"))
    assert (result.status, result.output, result.error.kind) == ("failed", None, "bad_request")


async def test_the_users_own_policy_sees_answers_in_the_teams_order_and_can_end_the_round():
    def two_answers(answers, pending):
        return f"{[answer.output for answer in answers]}, {pending} left" if len(answers) == 2 else None

    result = await Cast(a=after("b", "A"), b="B", c=hang()).run(Team(roles=list("abc"), policy=two_answers))
    assert (result.output, statuses(result)["c"]) == ("['A', 'B'], 1 left", "cancelled")


@pytest.mark.parametrize(
    ("settings", "kind", "message"),
    [
        ({"policy": lambda answers, pending: 1 / 0}, "policy_failed", "policy function raised ZeroDivisionError"),
        ({"policy": lambda answers, pending: 5}, "policy_failed", "returned int"),
        ({"policy": lambda answers, pending: None}, "undecided", "chose no answer"),
        ({"policy": "best_of", "score": float}, "policy_failed", "score function raised ValueError"),
        ({"policy": "quorum", "agree": int}, "policy_failed", "agree function raised TypeError"),
    ],
)
async def test_a_fault_in_the_users_function_fails_the_run_and_keeps_the_answers(settings, kind, message):
    result = await Cast(a="A", b="B").run(Team(roles=["a", "b"], **settings))
    assert (result.status, result.error.kind) == ("failed", kind)
    assert message in result.error.message
    assert "A" in [member.output for member in result.members]


@pytest.mark.parametrize(("policy", "status"), [("all", "timed_out"), ("merge", "completed")])
@pytest.mark.virtual_time
async def test_of_five_one_raises_and_one_hangs_and_the_rest_come_back_at_the_deadline(policy, status):
    cast = Cast(a="A", b="B", c="C", hangs=hang())
    async with cast.runtime({"raises": {"body": crashing}}) as rt:
        run = await rt.submit("t", team=Team(roles=["a", "raises", "b", "hangs", "c"], policy=policy, deadline=60))
        await cast.until(finished="a b c raises", asked="hangs")
        assert (await run.report()).status == "running"
        await asyncio.sleep(60)
        result = await run.result()
    assert result.status == status
    assert [member.output or member.error.kind for member in result.members] == ["A", "crashed", "B", "timed_out", "C"]
    assert "## c\n\nC\n\nNote: 2 of 5 gave no answer" in (result.output or result.partial)


async def test_later_rounds_see_what_the_round_before_came_to():
    cast = Cast(a=["draft", "better", "best"])
    assert (await cast.run(Team(roles=["a"], rounds=3, policy="first"))).output == "best"
    assert "better" in cast.shown("a")


@pytest.mark.virtual_time
async def test_a_deadline_in_a_later_round_returns_the_last_answer_and_starts_no_more():
    cast = Cast(a=["draft", hang()])
    async with cast.runtime() as rt:
        run = await rt.submit("t", team=Team(roles=["a"], rounds=5, policy="first", deadline=60))
        await cast.until(asked="a a")
        await asyncio.sleep(60)
        result = await run.result()
    assert result.output.startswith("draft\n\nNote: this is an earlier answer: in round 2")
    assert cast.calls == {"a": 2}


async def test_a_cancelled_run_lists_its_members_and_starts_no_further_round():
    cast = Cast(a="A", b=hang(), merger="merged")
    async with cast.runtime() as rt:
        run = await rt.submit("t", team=Team(roles=["a", "b"], rounds=3, synthesizer="merger"))
        await cast.until(finished="a", asked="b")
        result = await run.cancel()
    assert (result.status, statuses(result)) == ("cancelled", {"a": "completed", "b": "cancelled"})
    assert cast.calls == {"a": 1, "b": 1}
