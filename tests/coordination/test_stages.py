"""Results that together pass the window are all read."""

import asyncio
import json

import pytest

from runtime import Limits, Role, Team
from runtime.model import ToolCall
from runtime.testing import fault, tool_call
from tests.coordination.survey import Survey, facts_in
from tests.support.faults import FaultyJournal, runtime_on, storage, virtual_runtime
from tests.support.forks import run_python


async def run(survey, how):
    async with virtual_runtime(**survey.options) as rt:
        return await rt.run("Survey.", **survey.how(how))


@pytest.mark.virtual_time
@pytest.mark.parametrize("window_known", [False, True])
@pytest.mark.parametrize("how", ["merge", "delegation", "plan", "rounds"])
async def test_every_fact_reaches_the_result_through_summaries_made_side_by_side(how, window_known):
    count, chars = (12, 9_000) if how == "plan" else (100, 1_000)
    survey = Survey(count, window_known=window_known, answer_chars=chars)
    result = await run(survey, how)
    answers = [each.output for each in result.members] if how == "rounds" else [result.output]
    assert all(facts_in(answer) == list(range(count)) for answer in answers)
    assert (result.warnings, survey.most_at_once > 3) == ((), True)
    assert survey.calls["summary"] <= 16
    assert survey.calls["overflow"] <= (0 if window_known else 6)


@pytest.mark.virtual_time
@pytest.mark.parametrize("window_known", [False, True])
async def test_a_judge_reads_every_answer_word_for_word(window_known):
    survey = Survey(100, window_known=window_known)
    result = await run(survey, "judge")
    assert (facts_in(result.output), result.warnings) == ([99], ())
    assert (survey.calls["summary"], survey.calls["other"]) == (0, 15)


@pytest.mark.virtual_time
@pytest.mark.parametrize(("how", "facts"), [("judge", [59]), ("merge", list(range(60)))])
async def test_an_overflow_in_words_that_nobody_knows_loses_nothing_either(how, facts):
    survey = Survey(60)
    survey.overflow = "bad_messages"
    assert facts_in((await run(survey, how)).output) == facts


@pytest.mark.virtual_time
@pytest.mark.parametrize("window_known", [False, True])
async def test_results_that_come_in_several_fan_outs_are_not_summarised_again_and_again(window_known):
    survey, batches = Survey(120, window_known=window_known), iter(range(0, 120, 12))

    async def respond(request):
        reply = await survey.respond(request)
        if not request.tools or not isinstance(reply, str | ToolCall) or (first := next(batches, None)) is None:
            return reply
        tasks = [{"description": f"place {n}", "subagent_type": "scout"} for n in range(first, first + 12)]
        return tool_call("parallel_tasks", tasks=tasks)

    survey.model._respond = respond
    assert facts_in((await run(survey, "delegation")).output) == list(range(120))
    assert sum(0 in facts_in(text) for text in survey.summarised) == 1 < len(survey.summarised)


@pytest.mark.virtual_time
async def test_two_answers_that_a_judge_cannot_read_together_are_summarised_and_that_is_told():
    result = await run(Survey(2, answer_chars=15_000), "judge")
    assert facts_in(result.output) == [1]
    assert result.warnings == (
        "the answers of scout/0, scout/1 were too long to judge whole, so summaries were judged",
    )


@pytest.mark.virtual_time
@pytest.mark.parametrize("window_known", [False, True])
@pytest.mark.parametrize(("how", "others"), [("merge", 1), ("judge", 1), ("delegation", 2), ("plan", 2), ("rounds", 0)])
async def test_a_fan_out_that_fits_costs_no_further_call(how, others, window_known):
    survey = Survey(10, window_known=window_known)
    await run(survey, how)
    assert len(survey.model.requests) == (20 if how == "rounds" else 10) + others


@pytest.mark.virtual_time
async def test_a_long_answer_is_summarised_for_its_parent_without_losing_its_middle():
    async def scout(task):
        return " ".join(f"F{n} {'x' * 2000}" for n in range(50))

    survey = Survey(1)
    survey.options["roles"]["scout"] = Role(body=scout)
    result = await run(survey, "delegation")
    assert (facts_in(result.output), result.warnings) == (list(range(50)), ())


@pytest.mark.virtual_time
@pytest.mark.parametrize("how", ["merge", "delegation"])
async def test_a_budget_that_ends_among_the_stages_loses_no_result_and_is_named(how):
    survey = Survey(100)
    survey.options["limits"] = Limits(steps_per_run=104)
    result = await run(survey, how)
    assert facts_in(result.output or result.partial) == list(range(100))
    assert "budget_exceeded" in (result.error.kind if result.error else result.warnings[0])


@pytest.mark.virtual_time
async def test_a_recap_that_has_to_be_cut_names_the_answers_left_out():
    survey = Survey(22)
    respond = survey.respond
    survey.model._respond = lambda r: respond(r) if r.system.startswith("Scout.") else fault("bad_request")
    async with virtual_runtime(**survey.options) as rt:
        result = await rt.run("Survey.", team=Team(roles=survey.how("rounds")["team"].roles, rounds=2))
    assert "without the answers of scout/19, scout/20, scout/21: the synthesizer gave no summary" in result.warnings[-1]


@pytest.mark.virtual_time
@pytest.mark.parametrize("how", ["merge", "judge"])
@pytest.mark.slow
async def test_a_death_at_any_commit_among_the_stages_loses_nothing_and_repeats_only_calls_in_flight(how):
    def small():
        return Survey(8, answer_chars=7_000)

    await run(plain := small(), how)
    for at in range(1, 1000):
        survey = small()
        async with storage() as journal:
            async with runtime_on(faulty := FaultyJournal(journal, at, FaultyJournal.die), **survey.options) as rt:
                running = asyncio.create_task(rt.run("Survey.", id="r", **survey.how(how)))
                await asyncio.wait(
                    [running, dead := asyncio.create_task(faulty.dead.wait())], return_when="FIRST_COMPLETED"
                )
                running.cancel(), dead.cancel()
            if not faulty.struck:
                break
            async with runtime_on(FaultyJournal(journal), **survey.options) as rt:
                run_again = await rt.submit("Survey.", id="r", **survey.how(how))
                result, report = await run_again.result(), await run_again.report()
        assert facts_in(result.output) == (list(range(8)) if how == "merge" else [7]), at
        assert len(report.agents) == (9 if how == "merge" else 18), at
        assert survey.calls["summary"] <= 2 * plain.calls["summary"], at
    assert at > 20


@pytest.mark.slow
@pytest.mark.parametrize("how", ["delegation", "merge"])
def test_a_thousand_facts_reach_the_result_through_a_kill_9_and_calls_grow_linearly(tmp_path, how):
    def survey(folder, count, kill_at=0):
        ended = run_python("-m", "tests.coordination.survey", tmp_path / folder, how, count, kill_at)
        assert ended.returncode == (-9 if kill_at else 0), ended.stderr
        return json.loads(ended.stdout)

    quarter, whole = survey("quarter", 250), survey("whole", 1000)
    assert whole["calls"]["summary"] <= 1000 / 10
    assert whole["calls"]["summary"] <= 4 * 1.5 * quarter["calls"]["summary"]
    killed, resumed = survey("killed", 1000, kill_at=whole["calls"]["summary"] - 1), survey("killed", 1000)
    assert (resumed["facts"], resumed["warnings"], killed["calls"]["scout"]) == (list(range(1000)), [], 1000)
    assert "scout" not in resumed["calls"]
    assert resumed["calls"]["summary"] < whole["calls"]["summary"]
