"""A retry keeps what was finished, does the rest, and repeats no effect."""

import asyncio
import json

import pytest

from runtime import Attachment, Context, Limits, Member, Role, RunFailed, Team, ToolContext, UsageError, tool
from runtime.journal import EraseRuns
from runtime.testing import ScriptedModel, fault, hang, tool_call
from tests.reruns.shop import Shop, before, charge_next, entries, failed, needs
from tests.support.agents import Gate, assert_valid, results_in, task_of
from tests.support.faults import FaultyJournal, runtime_on, storage, virtual_runtime
from tests.support.media import png
from tests.support.waiting import until

pytestmark = pytest.mark.virtual_time


def runtime(shop, *, clerk=None, **roles):
    teams = roles.pop("teams", None)
    return virtual_runtime(model=shop.model, roles={"clerk": clerk or Role(tools=[shop.charge]), **roles}, teams=teams)


async def retried(run, **options):
    async with asyncio.timeout(600):
        return await (await run.retry(**options)).result()


async def test_a_run_that_failed_on_a_402_after_two_of_three_charges_makes_only_the_third():
    shop = Shop(broke=before("cy"))
    async with runtime(shop) as rt:
        run = await failed(rt, "ann bo cy", role="clerk")
        first, stored = await run.result(), await entries(rt, run)
        assert (first.error.kind, shop.charged) == ("out_of_money", ["ann", "bo"])
        shop.pay_up()
        retry = await run.retry()
        result = await retry.result()

        assert result.output == "charged ann; charged bo; charged cy"
        assert (shop.charged, len(shop.answered)) == (["ann", "bo", "cy"], 2)
        assert (await rt.attach(run.id)).session == retry.session
        assert ((await run.report()).status, await entries(rt, run)) == ("failed", stored)
        assert [(x.kind, x.run) for x in (await run.report()).reruns] == [("retry", retry.id)]
        assert ((origin := (await retry.report()).origin).kind, origin.run) == ("retry", run.id)
        events = [each async for each in retry.events(after=0)]
        assert [each.seq for each in events if each.seq] == sorted({each.seq for each in events if each.seq})
        assert [each.type for each in events].count("tool_finished") == 3
        assert "gap" not in [each.type for each in events]
        steps = await retry.steps()
        assert [each.details.get("kept_from") for each in steps if each.kind == "tool"] == [run.id, run.id, None]
        assert steps.usage == result.usage


async def test_a_run_has_one_retry_however_often_it_is_asked_for_and_that_can_be_retried_in_turn():
    shop = Shop(broke=before("bo"))
    async with runtime(shop) as rt:
        run = await failed(rt, "ann bo cy", role="clerk")
        shop.broke = before("cy")
        clicks = await asyncio.gather(run.retry(), run.retry(), run.retry())
        assert (await clicks[0].result()).status == "failed"
        shop.pay_up()
        assert {each.id for each in (*clicks, await run.retry())} == {clicks[0].id}
        assert shop.charged == ["ann", "bo"]
        assert (await retried(clicks[0])).status == "completed"
        assert shop.charged == ["ann", "bo", "cy"]
        assert {key for key, _ in shop.keys} == {run.id}


async def test_what_cannot_be_retried_is_refused_with_a_remedy():
    async with virtual_runtime(model=ScriptedModel(["Done.", hang()])) as rt:
        done = await rt.submit("a", role="writer")
        await done.result()
        with pytest.raises(UsageError, match=r"completed, and no agent failed.*`fork`"):
            await done.retry()
        working = await rt.submit("b", role="writer")
        with pytest.raises(UsageError, match="has not finished; wait for it, or cancel it first"):
            await working.retry()
        await working.cancel()
        for options in ({"timeout": "soon"}, {"limits": {"stepz": 1}}, {"model": "nowhere/m"}):
            with pytest.raises(UsageError):
                await working.retry(**options)
        assert (await working.report()).reruns == ()


@pytest.mark.parametrize("limits", [Limits(steps_per_run=2), Limits(steps_per_agent=2)])
async def test_kept_work_counts_against_no_budget_and_no_account_again(limits):
    shop = Shop()
    async with runtime(shop) as rt:
        run = await failed(rt, "ann bo cy", role="clerk", limits=limits, account="acme")
        first, second = await run.result(), await retried(run)
        assert (second.status, shop.charged) == ("completed", ["ann", "bo", "cy"])
        [spent] = await rt.spending("acme")
        assert (spent.steps, spent.tokens) == (4, first.usage.tokens + second.usage.tokens)
        assert (await rt.attach(second.id, account="acme")).id == second.id


@pytest.mark.parametrize("limit", ["run", "role"])
async def test_time_limits_start_afresh(limit):
    shop = Shop()
    shop.model.delay = 10
    clerk = Role(tools=[shop.charge], timeout=25 if limit == "role" else None)
    async with runtime(shop, clerk=clerk) as rt:
        run = await failed(rt, "ann bo cy", role="clerk", timeout=25 if limit == "run" else None)
        assert ((await run.result()).status, shop.charged) == ("timed_out", ["ann", "bo"])
        await asyncio.sleep(3600)
        assert ((await retried(run)).status, shop.charged) == ("completed", ["ann", "bo", "cy"])


@pytest.mark.parametrize("idempotent", [False, True])
async def test_a_call_whose_outcome_is_unknown_runs_again_only_if_it_is_idempotent_and_then_with_its_key(idempotent):
    gate, keys = Gate(), []

    @tool(idempotent=idempotent)
    async def charge(customer: str, ctx: ToolContext) -> str:
        keys.append((ctx.run, ctx.call_id))
        await gate()
        return "charged"

    async with virtual_runtime(model=ScriptedModel(charge_next), roles={"clerk": Role(tools=[charge])}) as rt:
        run = await rt.submit("ann", role="clerk")
        await gate.reached()
        await run.cancel()
        gate.open()
        output = (await retried(run)).output
    assert keys == [keys[0]] * (1 + idempotent)
    assert output == "charged" if idempotent else "outcome unknown" in output


async def test_an_approval_that_was_pending_is_asked_for_again():
    shop = Shop()
    async with runtime(shop, clerk=Role(tools=[tool(shop.charge, approval=True)])) as rt:
        run = await rt.submit("ann", role="clerk")
        await needs(run)
        await run.cancel()
        retry = await run.retry()
        assert [call.name for call in (await needs(retry)).approvals] == ["charge"]
        await asyncio.sleep(3600)  # it is parked meanwhile
        assert shop.charged == []
        await retry.approve()
        assert (await retry.result()).output == "charged ann"


async def test_an_answer_that_the_agent_failed_for_is_asked_for_again():
    async with virtual_runtime(model=ScriptedModel(["", "", "Here."]), limits=Limits(repairs=1)) as rt:
        run = await failed(rt, "Write", role="writer")
        assert ((await run.result()).error.kind, (await retried(run)).output) == ("empty_answer", "Here.")


# Delegation


def delegating(shop, *replies):
    """The lead gives these replies in turn, and then tells its results."""

    def reply(request):
        if task_of(request) != "lead":
            return charge_next(request)
        made = sum(bool(each.tool_calls) for each in request.messages)
        return replies[made] if made < len(replies) else " | ".join(results_in(request))

    shop.reply = reply
    return runtime(shop, lead=Role(can_delegate=True, tools=[shop.charge]))


def task(customers):
    return tool_call("task", description=customers, subagent_type="clerk")


@pytest.mark.parametrize("lead_fails_too", [False, True])
async def test_a_lead_forgets_the_failure_of_a_subagent_which_then_goes_on(lead_fails_too):
    shop = Shop(broke=lambda x: before("cy")(x) or (lead_fails_too and task_of(x) == "lead" and results_in(x)))
    calls = [task("ann"), task("bo cy"), tool_call("charge", customer="di")]
    async with delegating(shop, calls, tool_call("read_todos")) as rt:
        run = await rt.submit("lead", role="lead")
        assert (await run.result()).status == ("failed" if lead_fails_too else "completed")
        shop.pay_up()
        output = (await retried(run)).output
    assert output.startswith("charged ann | charged bo; charged cy | charged di |")
    assert sorted(shop.charged) == ["ann", "bo", "cy", "di"]
    assert "ann" not in map(task_of, shop.answered)
    assert_valid(shop.model.requests)


async def test_the_subagent_that_did_the_work_goes_on_and_not_those_that_failed_in_its_place():
    shop = Shop(broke=lambda request: task_of(request) != "lead" and len(shop.charged) == 2)
    async with delegating(shop, task("ann bo cy"), task("ann bo cy")) as rt:
        run = await rt.submit("lead", role="lead")
        await run.result()
        shop.pay_up()
        shop.reply = lambda request: results_in(request)[0] if task_of(request) == "lead" else charge_next(request)
        assert (await retried(run)).output == "charged ann; charged bo; charged cy"
    assert shop.repeated == []


async def test_a_failure_that_the_lead_made_good_itself_stands():
    shop = Shop(broke=before("bo"))
    async with delegating(shop, task("ann bo"), tool_call("charge", customer="bo")) as rt:
        run = await rt.submit("lead", role="lead")
        await run.result()
        shop.pay_up()
        with pytest.raises(UsageError, match="what followed the failure has had effects"):
            await run.retry()


# Teams and plans

CLERKS = [Member(role="clerk", subtask="ann bo"), Member(role="clerk", subtask="cy di")]


def merging(request):
    return request.messages[0].text if "Merge their answers" in request.system else charge_next(request)


async def test_a_completed_team_takes_up_its_failed_member_and_merges_again():
    shop = Shop(broke=before("di"))
    shop.reply = merging
    async with runtime(shop) as rt:
        run = await rt.submit("bill", team=Team(roles=CLERKS, synthesizer="synthesizer"))
        assert [each.status for each in (await run.result()).members] == ["completed", "failed"]
        shop.pay_up()
        await asyncio.sleep(3600)  # past the team's deadline
        result = await retried(run)
    assert ([each.status for each in result.members], result.warnings) == (["completed", "completed"], ())
    assert "charged ann; charged bo" in result.output
    assert "charged cy; charged di" in result.output
    assert (sorted(shop.charged), list(map(task_of, shop.answered))) == (
        ["ann", "bo", "cy", "di"],
        ["cy di"] * 2 + ["bill"],
    )


async def test_a_team_goes_on_in_the_last_round_in_which_any_member_worked():
    shop = Shop(broke=lambda request: len(shop.charged) >= 3)
    shop.reply = lambda request: charge_next(request) if len(results_in(request)) < 2 else f"all of {task_of(request)}"
    async with runtime(shop) as rt:
        run = await failed(rt, "bill", team=Team(roles=CLERKS, policy="all", rounds=3))
        shop.pay_up()
        result = await retried(run)
    assert (result.status, sorted(shop.charged)) == ("completed", ["ann", "bo", "cy", "di"])
    assert all("all of cy di" in "".join(x.text for x in each.messages) for each in shop.answered[-4:])


async def test_a_race_that_was_won_is_not_run_again():
    shop = Shop(broke=before("cy"))
    async with runtime(shop) as rt:
        run = await rt.submit("bill", team=Team(roles=CLERKS, policy="first"))
        assert (await run.result()).status == "completed"
        with pytest.raises(UsageError, match="completed"):
            await run.retry()


async def test_a_cancelled_team_goes_on_in_every_member():
    shop = Shop()
    shop.reply = merging
    shop.model.delay = 10
    async with runtime(shop) as rt:
        run = await rt.submit("bill", team=Team(roles=CLERKS, synthesizer="synthesizer"))
        await asyncio.sleep(15)
        await run.cancel()
        result = await retried(run)
    assert (result.status, sorted(shop.charged), result.warnings) == ("completed", ["ann", "bo", "cy", "di"], ())


async def test_a_plan_keeps_its_finished_steps_and_gives_a_waiting_step_the_input_that_it_lacked():
    steps = [
        {"id": "a", "role": "clerk", "task": "ann", "needs": []},
        {"id": "b", "role": "clerk", "task": "bo cy", "needs": []},
        {"id": "c", "role": "clerk", "task": "di", "needs": ["b"]},
    ]
    shop = Shop(broke=before("cy"))
    shop.reply = lambda x: charge_next(x) if task_of(x) != "bill" else {"steps": steps} if x.output_schema else "Done."
    async with runtime(shop) as rt:
        run = await failed(rt, "bill", plan=True)
        shop.pay_up()
        assert (await retried(run)).output == "Done."
    assert sorted(shop.charged) == ["ann", "bo", "cy", "di"]
    assert list(map(task_of, shop.answered)) == ["bo cy", "bo cy", "di", "di", "bill"]
    assert "charged bo; charged cy" in shop.answered[2].messages[0].text


# Workflows


async def test_a_workflow_takes_again_only_the_step_that_ended_it():
    tried, declined = [], {"bo", "di"}

    async def pay(customer: str, key: str) -> str:
        tried.append(customer)
        if customer in declined:
            raise PermissionError("402")
        return customer

    async def billing(task: str, ctx: Context) -> list[str]:
        paid = [await ctx.step(pay, "ann", ctx.run)]
        try:
            await ctx.step(pay, "bo", ctx.run)
        except PermissionError:
            paid.append("not bo")
        return [*paid, await ctx.step(pay, "cy", ctx.run), await ctx.step(pay, "di", ctx.run)]

    async with runtime(Shop(), billing=Role(body=billing)) as rt:
        run = await failed(rt, "go", role="billing")
        declined.clear()
        assert json.loads((await retried(run)).output) == ["ann", "not bo", "cy", "di"]
    assert tried == ["ann", "bo", "cy", "di", "di"]


@pytest.mark.parametrize("whom", ["clerk", Team(roles=["clerk"], policy="all")])
async def test_a_workflow_goes_on_in_the_ask_that_failed_and_in_those_that_its_end_cancelled(whom):
    shop = Shop(broke=before("bo"))
    shop.model.delay = 1

    async def billing(task: str, ctx: Context) -> list[str]:
        first = await ctx.step(shop.charge, "zoe")
        return [first, *await asyncio.gather(ctx.ask(whom, "ann bo"), ctx.ask(whom, "cy di ed flo"))]

    async with runtime(shop, billing=Role(body=billing)) as rt:
        run = await failed(rt, "go", role="billing")
        assert "flo" not in shop.charged
        shop.pay_up()
        assert "charged cy; charged di; charged ed; charged flo" in (await retried(run)).output
    assert sorted(shop.charged) == ["ann", "bo", "cy", "di", "ed", "flo", "zoe"]


async def test_an_ask_in_a_tool_goes_on_too():
    shop = Shop(broke=before("bo"))

    async def bill(ctx: Context) -> str:
        return await ctx.step(shop.charge, "zoe") + await ctx.ask("clerk", "ann bo")

    shop.reply = lambda x: charge_next(x) if task_of(x) != "desk" else (results_in(x) or [tool_call("bill")])[0]
    async with runtime(shop, desk=Role(tools=[bill])) as rt:
        run = await rt.submit("desk", role="desk")
        await run.result()
        shop.pay_up()
        assert (await retried(run)).output == "charged zoecharged ann; charged bo"
    assert shop.repeated == []


async def test_a_cancelled_workflow_asks_its_question_again_with_all_its_time():
    shop = Shop()

    async def billing(task: str, ctx: Context) -> str:
        await ctx.step(shop.charge, "ann")
        async with asyncio.timeout(100):
            return await ctx.step(shop.charge, await ctx.receive(prompt="Who next?", timeout=100))

    async with runtime(shop, billing=Role(body=billing)) as rt:
        run = await rt.submit("go", role="billing")
        await needs(run)
        await run.cancel()
        await asyncio.sleep(1000)
        retry = await run.retry()
        await asyncio.sleep(90)
        assert [each.prompt for each in (await retry.report()).waiting_for] == ["Who next?"]
        await retry.send("bo")
        assert ((await retry.result()).output, shop.charged) == ("charged bo", ["ann", "bo"])


async def test_a_workflow_that_ran_out_of_its_own_time_goes_on():
    shop = Shop()
    shop.model.delay = 10

    async def billing(task: str, ctx: Context) -> str:
        async with asyncio.timeout(25):
            return await ctx.ask("clerk", task)

    async with runtime(shop, billing=Role(body=billing)) as rt:
        run = await failed(rt, "ann bo cy", role="billing")
        assert ((await retried(run)).status, shop.charged) == ("completed", ["ann", "bo", "cy"])


async def test_a_step_that_a_cancel_interrupted_is_left_for_an_operator():
    gate = Gate()

    async def pay() -> str:
        await gate()
        return "paid"

    async def billing(task: str, ctx: Context) -> str:
        return await ctx.step(pay)

    async with runtime(Shop(), billing=Role(body=billing)) as rt:
        run = await rt.submit("go", role="billing")
        await gate.reached()
        await run.cancel()
        retry = await run.retry()
        assert [each.kind for each in (await needs(retry)).waiting_for] == ["outcome_unknown"]
        await retry.resolve("result", "it was paid")
        assert ((await retry.result()).output, gate.arrivals) == ("it was paid", 1)


async def test_a_workflow_that_has_undone_its_work_waits_for_an_operator_before_it_does_more():
    shop = Shop(broke=lambda request: True)

    async def billing(task: str, ctx: Context) -> str:
        await ctx.step(shop.charge, "deposit")
        try:
            await ctx.ask("clerk", "ann")
        except RunFailed:
            await ctx.step(shop.charge, "refund")
            raise
        return await ctx.step(shop.charge, "rest")

    async with runtime(shop, billing=Role(body=billing)) as rt:
        run = await failed(rt, "go", role="billing")
        shop.pay_up()
        [waiting] = (await needs(await run.retry())).waiting_for
    assert (waiting.kind, "refund" in waiting.call, shop.charged) == ("diverged", True, ["deposit", "refund", "ann"])


async def test_a_step_that_was_denied_is_asked_about_again():
    shop = Shop()
    guarded = tool(shop.charge, approval=True)

    async def billing(task: str, ctx: Context) -> str:
        return await ctx.step(guarded, "ann")

    async with runtime(shop, billing=Role(body=billing)) as rt:
        run = await rt.submit("go", role="billing")
        await needs(run)
        await run.deny()
        await run.result()
        retry = await run.retry()
        assert ((await needs(retry)).status, shop.charged) == ("waiting", [])
        await retry.approve()
        assert (await retry.result()).output == "charged ann"


async def test_a_message_that_a_body_sent_is_not_delivered_again_and_one_to_its_own_run_arrives():
    works = False

    async def inbox(task: str, ctx: Context) -> list[object]:
        return [await ctx.receive("in"), await ctx.receive("in")]

    async def sender(task: str, ctx: ToolContext) -> str:
        await ctx.send("inbox", "first", "in")
        if not works:
            raise UsageError("not_yet", "not yet")
        await ctx.send("inbox", "second", "in")
        return "sent"

    async def echo(task: str, ctx: Context) -> object:
        await ctx.ask("sender", task)
        await ctx.send(ctx.run, "to myself", "own")
        return await ctx.receive("own")

    async with runtime(Shop(), inbox=Role(body=inbox), sender=Role(body=sender), echo=Role(body=echo)) as rt:
        reader = await rt.submit("read", role="inbox", id="inbox")
        run = await failed(rt, "go", role="echo")
        works = True
        await needs(retry := await run.retry())
        await retry.approve()
        assert (await retry.result()).output == "to myself"
        assert json.loads((await reader.result()).output) == ["first", "second"]


# The session, and storage


async def test_a_retry_takes_its_originals_place_in_the_conversation_and_leaves_the_files_as_they_are():
    append = tool_call("append_file", path="log", content="+")
    model = ScriptedModel(["Hello.", append, fault("out_of_money"), "Done.", "Bye."])
    async with virtual_runtime(model=model, roles={"desk": Role(files=True)}) as rt:
        await rt.run("hi", role="desk", session="s")
        await retried(await failed(rt, "log it", role="desk", session="s", files={"log": "start"}))
        await rt.run("bye", role="desk", session="s")
        assert await rt.files("s") == {"log": "start+"}
        assert [turn.status for turn in (await rt.transcript("s")).turns] == ["completed", "failed"] + ["completed"] * 2
    assert model.requests[2].messages == model.requests[3].messages
    assert [x.text for x in model.requests[-1].messages if x.role == "user"] == ["hi", "log it", "bye"]


async def test_a_retry_that_fails_leaves_its_originals_answer_in_the_conversation():
    shop = Shop(broke=before("di"))
    async with runtime(shop) as rt:
        run = await rt.submit("bill", team=Team(roles=CLERKS, synthesizer=None), session="s")
        answer = (await run.result()).output
        await (await run.retry(timeout=1e-9)).result()
        await rt.run("ed", role="clerk", session="s")
    assert shop.model.requests[-1].messages[1].text == answer


async def test_a_team_whose_function_cannot_be_found_again_is_refused():
    async with runtime(Shop(broke=before("di"))) as rt:
        run = await rt.submit("bill", team=Team(roles=CLERKS, policy="best_of", score=lambda answer: 1))
        await run.result()
        with pytest.raises(UsageError, match="define it at the top of a module"):
            await run.retry()


async def test_a_retry_takes_its_turn_and_leaves_an_unread_steer_to_the_run_that_did_it():
    gate, shop = Gate(), Shop()

    async def reply(request):
        if task_of(request) == "ann bo" and len(results_in(request)) == 1 and not gate.arrivals:
            await gate()
            return fault("out_of_money")
        if task_of(request) == "slow":
            await asyncio.sleep(100)
        return charge_next(request) if task_of(request) == "ann bo" else task_of(request)

    shop.reply = reply
    async with runtime(shop) as rt:
        run = await rt.submit("ann bo", role="clerk", session="s", on_busy="queue")
        await gate.reached()
        steer = await rt.submit("slow", role="clerk", session="s", on_busy="steer")
        gate.open()
        await run.result()
        retry = await run.retry()
        await asyncio.sleep(50)
        assert ((await retry.report()).behind, shop.charged) == (steer.id, ["ann"])
        assert (await retry.result()).output == "charged ann; charged bo"


async def test_attachments_and_long_outputs_outlive_the_original():
    image = Attachment(png(), "image/png")

    def read_on(request):
        return tool_call("read_output", handle=results_in(request)[0].split('handle="')[1].split('"')[0], offset=2990)

    model = ScriptedModel([tool_call("dump"), fault("out_of_money"), hang(), read_on, lambda x: results_in(x)[1]])
    roles = {"desk": Role(tools=[tool(lambda: "x" * 2990 + "the end", name="dump")])}
    async with virtual_runtime(model=model, roles=roles, limits=Limits(tool_output_chars=1000)) as rt:
        run = await failed(rt, "look", role="desk", attachments=[image])
        retry = await run.retry()
        await until(lambda: len(model.requests) == 3)
        await retry.cancel()
        await rt._tree.services.journal.commit(None, EraseRuns((run.id,)))
        assert (await retried(retry)).output == "the end"
        assert model.requests[-1].messages[0].attachments[0].data == image.data
        await rt.forget(run.session)
        assert await rt.runs() == []


@pytest.mark.slow
@pytest.mark.parametrize("stored", [True, False])
async def test_a_retry_that_is_killed_at_any_write_is_whole_or_absent_and_charges_nobody_twice(stored):
    for at in range(1, 100):
        shop = Shop(broke=before("cy"))
        options = {"model": shop.model, "roles": {"clerk": Role(tools=[shop.charge])}}
        async with storage() as disk:
            async with runtime_on(FaultyJournal(disk), **options) as rt:
                await failed(rt, "ann bo cy", team=Team(roles=["clerk"], policy="all"), id="first")
            shop.pay_up()
            async with runtime_on(journal := FaultyJournal(disk, at, stored=stored), **options) as rt:
                working = asyncio.ensure_future(retried(await rt.attach("first")))
                await until(lambda: journal.dead.is_set() or working.done())  # noqa: B023
                working.cancel()
            async with runtime_on(FaultyJournal(disk), **options) as rt:
                result = await retried(await rt.attach("first"))
                assert len(await rt.runs()) == 2
        assert (result.status, shop.repeated) == ("completed", [])
        assert "cy" in shop.charged or "outcome unknown" in result.output
        if not journal.struck:
            assert at > 5
            return
    pytest.fail("it never came to an end")
