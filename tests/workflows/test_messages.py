"""Messages to durable code, and its questions to people."""

import asyncio
import json
from contextlib import suppress

import pytest

from actors import CallTimeout
from registry import Key
from runtime import Context, Role, ToolContext, UsageError, ask_user, tool
from runtime.testing import ScriptedModel, hang, tool_call
from tests.support.faults import NOON, storage
from tests.workflows.rig import is_parked, life, settled, start

pytestmark = pytest.mark.virtual_time


async def test_messages_come_by_topic_in_order_early_ones_included_and_one_id_once():
    async def flow(task, ctx: Context):
        await ctx.sleep(5)
        return [task, *[await ctx.receive(topic) for topic in ("b", "a", None, "a", "late")]]

    async with storage() as journal:
        async with life(journal, flow) as rt:
            run = await start(rt)
            await run.send({"n": 1}, topic="a", id="first")
            await run.send("again", topic="a", id="first")
            await run.send("true", topic="a")
            await run.steer("text")
            await rt.send(Key("s", "flow", 0), False, topic="b")
            await settled(run)
            assert rt.registry.snapshot(Key("s", "flow", 0)).mailbox == 4
        async with life(journal, flow) as rt:
            await settled(run := await rt.attach("r"), 60)
            assert is_parked(rt)
            await run.send(None, topic="late")
            assert json.loads((await run.result()).output) == ["go", False, {"n": 1}, "text", "true", None]


async def refund(task, ctx: Context):
    try:
        return await ctx.receive("manager", prompt="Refund 500?", timeout=100)
    except TimeoutError:
        return "nobody"


async def test_a_question_shows_and_a_full_mailbox_cannot_lock_its_answer_out():
    async with storage() as journal, life(journal, Role(body=refund, mailbox=1)) as rt:
        with rt.events(["question_asked", "question_closed"]) as events:
            report = await settled(run := await start(rt))
            [question] = report.waiting_for
            assert (report.status, question.kind, question.topic) == ("waiting", "question", "manager")
            assert (question.prompt, question.deadline) == ("Refund 500?", pytest.approx(NOON + 100, abs=1))
            await run.send("hurry up")
            with pytest.raises(CallTimeout):
                await run.send("no room", topic="other")
            blocked = asyncio.ensure_future(run.send("waits", topic="other", timeout=None))
            await asyncio.gather(*(run.send(True, topic="manager", id="webhook") for _ in range(2)))
            assert (await run.report()).waiting_for == ()
            assert (await run.result()).output == "true"
            assert [(await anext(events)).data["id"] for _ in range(2)] == [question.id] * 2
            with pytest.raises(UsageError):
                await blocked


async def test_a_question_times_out_at_its_first_deadline_across_a_restart():
    async with storage() as journal:
        async with life(journal, refund) as rt:
            await settled(await start(rt), 60)
        async with life(journal, refund) as rt:
            run = await rt.attach("r")
            assert (await run.result()).output == "nobody"
            assert (await run.report()).finished_at - NOON == pytest.approx(100, abs=1)


async def test_an_answer_by_id_answers_no_other_question():
    async def flow(task, ctx: Context):
        return await asyncio.gather(*(ctx.receive("manager", prompt=f"Refund {n}?") for n in (10, 9000)))

    async with storage() as journal, life(journal, flow) as rt:
        small, large = (await settled(run := await start(rt))).waiting_for
        send = rt.tree.sessions.messages.send
        await send("r", False, None, 5, question=large.id)
        with pytest.raises(UsageError, match="does not ask"):
            await send("r", True, None, 5, question=large.id)
        assert (await settled(run)).waiting_for == (small,)
        await run.send(True, topic="manager")
        assert (await run.result()).output == "[true,false]"


async def test_a_receive_that_is_cancelled_takes_no_message_and_asks_no_more():
    async def flow(task, ctx: Context):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(ctx.receive(prompt="Quick?"), 2)
        await ctx.sleep(5)
        return await ctx.receive()

    async with storage() as journal, life(journal, flow) as rt:
        run = await start(rt)
        assert (await settled(run, 3)).waiting_for == ()
        await run.send("slow")
        assert (await run.result()).output == "slow"


async def test_code_and_tools_send_to_other_runs():
    async def notify(context: ToolContext):
        await context.send("other", "from a tool", "news")

    async def flow(task, ctx: Context):
        await ctx.send("other", {"n": 1}, "news")
        await ctx.step(notify)
        with pytest.raises(UsageError, match="holds no run"):
            await ctx.send("nobody", "hello")
        await ctx.sleep(5)
        await ctx.send("other", "last", "news")

    async def listener(task, ctx: Context):
        return [await ctx.receive("news") for _ in range(3)]

    roles = {"listener": Role(body=listener)}
    async with storage() as journal:
        async with life(journal, flow, roles=roles) as rt:
            await rt.submit("go", role="listener", id="other")
            await settled(await start(rt))
        async with life(journal, flow, roles=roles) as rt:
            assert (await (await rt.attach("other")).result()).output == '[{"n":1},"from a tool","last"]'


async def test_a_message_by_key_reaches_an_agent_whose_session_nobody_has_opened_since_a_restart():
    async with storage() as journal:
        async with life(journal, refund) as rt:
            await settled(await start(rt))
        async with life(journal, refund, resume=False) as rt:
            await rt.send(Key("s", "flow", 0), "yes", topic="manager")
            assert (await (await rt.attach("r")).result()).output == "yes"


async def test_a_message_reaches_a_child_that_waits_for_it():
    async def flow(task, ctx: Context):
        return await ctx.ask("child", task)

    async def child(task, ctx: Context):
        return await ctx.receive("go")

    async with storage() as journal, life(journal, flow, roles={"child": Role(body=child)}) as rt:
        await settled(run := await start(rt), 60)
        assert is_parked(rt)
        await run.send("now", topic="go")
        assert (await run.result()).output == "now"


async def test_a_model_asks_its_user_through_a_restart_and_past_a_tools_default_timeout():
    model, role = (
        ScriptedModel([tool_call("ask_user", question="Which colour?"), "Blue it is."]),
        Role(tools=[ask_user]),
    )
    async with storage() as journal:
        async with life(journal, role, model) as rt:
            await settled(await start(rt))
        async with life(journal, role, model) as rt:
            report = await settled(run := await rt.attach("r"), 400)
            assert ([each.prompt for each in report.waiting_for], is_parked(rt)) == (["Which colour?"], True)
            await run.send("Blue")
            assert (await run.result()).output == "Blue it is."
    assert [(each.role, each.text) for each in model.requests[1].messages[2:]] == [("tool", "Blue")]


async def test_a_tools_question_goes_when_the_tool_has_left_its_role():
    model = ScriptedModel([tool_call("ask_user", question="Which colour?"), hang()])
    async with storage() as journal:
        async with life(journal, Role(tools=[ask_user]), model) as rt:
            assert (await settled(await start(rt))).status == "waiting"
        async with life(journal, Role(), model) as rt:
            assert (await settled(await rt.attach("r"))).status == "running"


async def test_a_durable_tool_is_replayed_and_its_exception_goes_to_the_model():
    paid = []

    async def pay(amount: int):
        paid.append(amount)

    async def order(amount: int, ctx: Context):
        await ctx.step(pay, amount)
        await ctx.sleep(5)
        raise ValueError("out of stock")

    model = ScriptedModel([tool_call("order", amount=7), "Sorry."])
    async with storage() as journal:
        async with life(journal, Role(tools=[order]), model) as rt:
            await settled(await start(rt))
        async with life(journal, Role(tools=[order]), model) as rt:
            assert (await (await rt.attach("r")).result()).output == "Sorry."
    assert (paid, model.requests[1].messages[-1].text) == ([7], "ValueError: out of stock")


@pytest.mark.parametrize(("options", "seconds"), [({"timeout": 300}, 300), ({}, 400)])
async def test_a_tools_own_timeout_runs_on_and_the_default_counts_only_work(options, seconds):
    @tool(**options)
    async def slow(ctx: Context):
        await ctx.sleep(100)
        await ctx.step(tool(asyncio.sleep, timeout=None), 1000)

    model = ScriptedModel([tool_call("slow"), "Late."])
    async with storage() as journal, life(journal, Role(tools=[slow]), model) as rt:
        await (run := await start(rt)).result()
        assert (await run.report()).finished_at - NOON == pytest.approx(seconds, abs=1)
    assert "timed out after 300 s" in model.requests[1].messages[-1].text


async def test_a_tool_that_takes_a_context_must_be_async():
    def blocking(ctx: Context): ...

    with pytest.raises(UsageError, match="must be async"):
        tool(blocking)


@pytest.mark.parametrize("to", ["r", Key("s", "flow", 0)])
@pytest.mark.parametrize(("read", "status"), [(6, "completed"), (2, "failed")])
async def test_a_child_streams_to_a_slower_parent_and_deadlocks_only_once_that_stops_reading(to, read, status):
    got = []

    async def child(task, ctx: Context):
        for n in range(6):
            await ctx.send(to, n, topic="progress")

    async def flow(task, ctx: Context):
        asking = asyncio.create_task(ctx.ask("child", "Count."))
        for n in range(read):
            got.append(await ctx.receive("progress"))
            await (ctx.sleep(2) if n % 2 else ctx.step(asyncio.sleep, 2))
        await asking

    roles = {"child": Role(body=child)}
    async with storage() as journal, life(journal, Role(body=flow, mailbox=2), roles=roles) as rt:
        result = await settled(await start(rt), 60)
    assert (result.status, got) == (status, list(range(read)))
    assert status == "completed" or "Deadlock" in result.error.message


async def test_a_parent_and_a_child_that_fill_each_others_mailboxes_do_not_hang():
    async def flood(to, ctx: Context):
        for n in range(3):
            await ctx.send(Key("s", to, 0), n, topic="unread")

    async def flow(task, ctx: Context):
        asking = asyncio.create_task(ctx.ask("child", "flow"))
        await ctx.sleep(0.1)
        with suppress(UsageError):
            await flood("child", ctx)
        await asking

    roles = {"child": Role(body=flood, mailbox=1)}
    async with storage() as journal, life(journal, Role(body=flow, mailbox=1), roles=roles) as rt:
        assert "Deadlock" in (await settled(await start(rt), 60)).error.message
