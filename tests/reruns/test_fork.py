"""A fork keeps what came before one step, and repeats a later effect only with approval."""

import asyncio
import json

import pytest

from runtime import Attachment, Context, Member, ProviderSettings, Role, Team, ToolContext, UsageError, tool
from runtime.testing import ScriptedModel, tool_call
from tests.reruns.shop import Shop, before, charge_next, entries, failed, needs, step_of
from tests.support.agents import assert_valid, results_in, task_of
from tests.support.faults import virtual_runtime
from tests.support.media import png

pytestmark = pytest.mark.virtual_time

REPLY, CALL = '"kind":"replied"', '"kind":"intended"'


def runtime(shop, **roles):
    return virtual_runtime(model=shop.model, roles={"clerk": Role(prompt="Old.", tools=[shop.charge]), **roles})


async def completed(rt, task, **options):
    run = await rt.submit(task, **options)
    assert (await run.result()).status == "completed"
    return run


async def approving_all(run):
    """Its result, and the calls that it asked about."""
    asked = []
    async with asyncio.timeout(600):
        while not (report := await run.report()).finished:
            for call in report.approvals:
                asked.append(call)
                await run.approve(call.id)
            await asyncio.sleep(1)
    return report, asked


async def test_a_fork_has_its_own_prompt_message_and_session_and_asks_before_it_charges_again():
    shop = Shop()
    async with runtime(shop) as rt:
        run = await completed(rt, "ann bo", role="clerk")
        stored, step = await entries(rt, run), await step_of(rt, run, REPLY, 1)
        shop.reply = lambda x: tool_call("charge", customer="bo") if len(results_in(x)) == 1 else "Over."
        fork = await run.fork(step, prompt="New.", message="Be kind.")
        assert ([call.name for call in (await needs(fork)).approvals], shop.charged) == (["charge"], ["ann", "bo"])
        request = shop.model.requests[-1]
        assert (request.system, results_in(request), task_of(request)) == ("New.", ["charged ann"], "Be kind.")
        await fork.approve()
        assert ((await fork.result()).output, shop.charged) == ("Over.", ["ann", "bo", "bo"])

        assert (shop.keys[-1][0], await entries(rt, run)) == (fork.id, stored)
        assert fork.session != run.session
        assert len((await rt.transcript(run.session)).turns) == 1
        origin = (await fork.report()).origin
        assert (origin.kind, origin.run, origin.step, origin.guarded) == ("fork", run.id, step, ("charge",))
        assert [(x.kind, x.run, x.step) for x in (await run.report()).reruns] == [("fork", fork.id, step)]
        await rt.forget(run.session)
        assert await rt.runs() == []


async def test_a_fork_at_the_failure_goes_on_with_another_model_and_one_id_gives_one_fork():
    shop, other = Shop(broke=before("bo")), ScriptedModel(charge_next)
    providers = {"a": ProviderSettings(wire=shop.model), "b": ProviderSettings(wire=other)}
    async with virtual_runtime(model="a/m", providers=providers, roles={"clerk": Role(tools=[shop.charge])}) as rt:
        run = await failed(rt, "ann bo", team=Team(roles=[Member(role="clerk", model="a/m")], policy="all"))
        step = await step_of(rt, run, '"kind":"finished"')
        forks = await asyncio.gather(*(run.fork(step, model="b/m", id="again") for _ in range(2)))
        assert "charged bo" in (await forks[0].result()).output
        assert {each.id for each in (*forks, await run.fork(step, id="again"))} == {"again"}
        with pytest.raises(UsageError, match="belongs to another run"):
            await run.fork(step, id=run.id)
    assert (shop.charged, len(other.requests)) == (["ann", "bo"], 2)


async def test_a_cut_that_is_not_valid_names_the_nearest_that_are():
    async def body(task):
        return "Done."

    async with runtime(Shop(), code=Role(body=body)) as rt:
        run = await completed(rt, "ann", role="clerk")
        for step, kind, words in [
            ("0:3", "bad_step", "fork at 0:2 or 0:4$"),
            ("0:99", "unknown_step", "fork at 0:5$"),
            ("7:0", "unknown_step", "--steps"),
            ("0:-1", "unknown_step", "--steps"),
            (3, "bad_request", "is text"),
        ]:
            with pytest.raises(UsageError, match=words) as refusal:
                await run.fork(step)
            assert refusal.value.kind == kind
        for options in ({"message": " "}, {"model": "nowhere/m"}, {"prompt": 7}, {"id": ""}):
            with pytest.raises(UsageError):
                await run.fork("0:1", **options)
        with pytest.raises(UsageError, match="is code, and has no prompt"):
            await (await completed(rt, "go", role="code")).fork("0:0", prompt="New.")
        assert len(await rt.runs()) == 2


@pytest.mark.slow
async def test_a_fork_at_every_step_of_a_tree_is_valid_and_charges_again_only_with_approval():
    shop = Shop()

    async def billing(task: str, ctx: Context) -> str:
        return await ctx.step(shop.charge, "ed") + await ctx.ask("clerk", "flo")

    def reply(request):
        if task_of(request) != "lead":
            return charge_next(request)
        tasks = [{"description": "ann bo", "subagent_type": "clerk"}, {"description": "go", "subagent_type": "billing"}]
        calls = [tool_call("parallel_tasks", tasks=tasks), tool_call("charge", customer="di")]
        return " ".join(results_in(request)) or calls

    shop.reply = reply
    team = Team(roles=["lead", Member(role="clerk", subtask="cy")], policy="all")
    async with runtime(shop, lead=Role(can_delegate=True, tools=[shop.charge]), billing=Role(body=billing)) as rt:
        run = await completed(rt, "lead", team=team)
        output = (await run.result()).output
        steps = [each.id for each in await run.steps() if each.key]
        assert len(steps) > 25
        for step in steps:
            shop.charged.clear()
            report, asked = await approving_all(fork := await run.fork(step))
            assert ((shown := await fork.steps()).usage, list(shown.lacks)) == (report.usage, []), step
            assert "gap" not in [each.type async for each in fork.events(after=0)], step
            assert report.output == output, step
            assert sorted(json.loads(call.arguments)["customer"] for call in asked) == sorted(shop.charged), step
    assert_valid(shop.model.requests)


async def test_a_decision_on_the_original_does_not_cover_the_fork():
    shop = Shop()
    async with runtime(shop, desk=Role(tools=[tool(shop.charge, approval=True)])) as rt:
        await approving_all(run := await rt.submit("ann", role="desk"))
        fork = await run.fork(await step_of(rt, run, CALL))
        assert ((await needs(fork)).status, shop.charged) == ("waiting", ["ann"])
        await fork.deny(reason="once is enough")
        assert "once is enough" in (await fork.result()).output


async def test_forks_of_forks_and_their_retries_still_ask_and_so_does_a_fork_of_a_run_that_was_retried():
    shop = Shop(broke=before("ann"))
    async with runtime(shop) as rt:
        run = await failed(rt, "ann", role="clerk")
        shop.pay_up()
        await (await run.retry()).result()
        shop.reply = lambda request: "Nothing to do."
        await (quiet := await run.fork("0:0")).result()
        shop.broke = before("ann")
        await (broke := await quiet.fork("0:0")).result()
        shop.broke, shop.reply = lambda request: False, charge_next
        assert ((await needs(await broke.retry())).status, shop.charged) == ("waiting", ["ann"])


async def test_a_retry_asks_before_it_does_what_a_fork_has_done():
    shop = Shop(broke=before("bo"))
    async with runtime(shop) as rt:
        run = await failed(rt, "ann bo", role="clerk")
        shop.pay_up()
        await (await run.fork(await step_of(rt, run, '"kind":"finished"'))).result()
        assert ((await needs(await run.retry())).status, shop.charged) == ("waiting", ["ann", "bo"])


async def test_only_calls_that_may_have_an_effect_need_approval():
    calls = [tool_call("remember", note="a"), *map(tool_call, ("look", "keyed", "write_file", "task", "fresh"))]
    model = ScriptedModel([calls[:-1], "Done.", calls, "Done."])

    @tool(idempotent=True)
    async def keyed(ctx: ToolContext) -> None: ...

    tools = [keyed, tool(lambda: "seen", name="look", idempotent=True), tool(lambda: "new", name="fresh")]
    tools += [tool(lambda: "the user's own", name=name) for name in ("write_file", "task")]
    async with virtual_runtime(model=model, roles={"desk": Role(tools=tools, memory=True)}) as rt:
        _, asked = await approving_all(await (await completed(rt, "go", role="desk")).fork("0:0"))
    assert [call.name for call in asked] == ["keyed", "write_file", "task"]


async def test_a_message_takes_the_place_of_an_answer_and_a_send_and_a_plain_body_need_approval():
    mailed = []

    async def mailer(task: str) -> None:
        mailed.append(task)

    async def inbox(task: str, ctx: Context) -> list[object]:
        return [await ctx.receive("in"), await ctx.receive("in")]

    async def flow(task: str, ctx: Context) -> str:
        colour = await ctx.receive("colour", prompt="Which?")
        await ctx.send("inbox", "chosen", "in")
        return await ctx.ask("mailer", colour)

    async with runtime(Shop(), flow=Role(body=flow), mailer=Role(body=mailer), inbox=Role(body=inbox)) as rt:
        reader, run = await rt.submit("read", role="inbox", id="inbox"), await rt.submit("go", role="flow")
        await needs(run)
        await run.send("red", topic="colour")
        await run.result()
        report, asked = await approving_all(await run.fork(await step_of(rt, run, '"steered"'), message="blue"))
        assert (report.status, [call.name for call in asked], mailed) == (
            "completed",
            ["send", "mailer"],
            ["red", "blue"],
        )
        assert json.loads((await reader.result()).output) == ["chosen", "chosen"]


async def test_a_forks_session_has_the_conversation_and_the_files_as_they_were_at_the_cut():
    image = Attachment(png(), "image/png")
    edits = [
        tool_call("append_file", path="log", content=" two"),
        tool_call("edit_file", path="log", old="one", new="1"),
        tool_call("write_file", path="new", content="later"),
        tool_call("delete_file", path="old"),
    ]
    model = ScriptedModel(["Hello.", *edits, "Done.", "Bye.", "Forked.", "More."])
    async with virtual_runtime(model=model, roles={"desk": Role(files=True)}) as rt:
        options = {"role": "desk", "session": "s", "account": "acme"}
        await rt.run("hi", attachments=[image], files={"log": "one", "old": "gone", "other": "same"}, **options)
        run = await completed(rt, "edit", **options)
        await rt.run("bye", **options)
        fork = await run.fork(await step_of(rt, run, REPLY, 1))
        [warning] = (await fork.result()).warnings
        assert warning.endswith("so they are as the original's are now: old")
        assert await rt.files(fork.session) == {"log": "one two", "other": "same"}
        assert await rt.files("s") == {"log": "1 two", "new": "later", "other": "same"}
        await rt.run("more", role="desk", session=fork.session, account="acme")
    assert model.requests[-2].messages == model.requests[2].messages
    assert model.requests[-2].messages[0].attachments[0].data == image.data
    assert [each.text for each in model.requests[-1].messages if each.role == "user"] == ["hi", "edit", "more"]


async def test_a_suppression_that_was_made_before_the_cut_holds_in_the_fork():
    shop = Shop()
    shop.reply = lambda x: "No. [[SUPPRESS:@clerk:it is unsafe]]" if "Guard." in x.system else charge_next(x)
    async with runtime(shop, guard=Role(prompt="Guard.", level=25)) as rt:
        run = await completed(rt, "ann", team=Team(roles=["guard", "clerk"], order="layered"))
        result = await (await run.fork("round1.clerk.0:0")).result()
    assert ([each.status for each in result.members], shop.charged) == (["completed", "suppressed"], [])
