"""What a retry or a fork cannot do again without the risk of a second effect."""

import asyncio

import pytest

from runtime import Context, Role, UsageError, tool
from runtime.control.operations import Retry
from runtime.testing import ScriptedModel, tool_call
from tests.reruns.shop import failed, needs
from tests.support.agents import Gate, results_in, task_of
from tests.support.faults import virtual_runtime

pytestmark = pytest.mark.virtual_time


async def test_a_plain_body_that_began_needs_approval_in_each_retry_and_one_that_did_not_needs_none():
    mailed, down = [], {"bo"}

    async def mailer(task: str) -> str:
        mailed.append(task)
        if task in down:
            raise UsageError("down", "down")
        return task

    async def flow(task: str, ctx: Context) -> list[str]:
        return [await ctx.ask("mailer", each) for each in task.split()]

    roles = {"flow": Role(body=flow), "mailer": Role(body=mailer)}
    async with virtual_runtime(model=ScriptedModel([]), roles=roles) as rt:
        run = await failed(rt, "ann bo cy", role="flow")
        for decide in ("approve", "deny", "approve"):
            mailed.clear()
            run = await run.retry()
            assert ([call.name for call in (await needs(run)).approvals], mailed) == (["mailer"], [])
            await getattr(run, decide)()
            result = await run.result()
            if decide == "deny":
                down.clear()
    assert (result.status, mailed) == ("completed", ["bo", "cy"])


async def test_in_a_plan_a_plain_body_that_was_cancelled_needs_approval_and_one_that_lacked_its_input_does_not():
    gate, begun = Gate(), []
    steps = [{"id": id, "role": "mailer", "task": id, "needs": needs} for id, needs in (("a", []), ("b", ["a"]))]

    async def mailer(task: str) -> str:
        begun.append(task)
        await gate()
        if len(begun) == 2:
            raise UsageError("down", "down")
        return "sent"

    model = ScriptedModel(lambda request: {"steps": steps} if request.output_schema else "Done.")
    async with virtual_runtime(model=model, roles={"mailer": Role(prompt="Mails.", body=mailer)}) as rt:
        run = await rt.submit("mail", plan=True)
        await gate.reached()
        await run.cancel()
        gate.open()
        for times in (1, 2):
            run = await run.retry()
            assert (len((await needs(run)).approvals), len(begun)) == (1, times)
            await run.approve()
            async with asyncio.timeout(60):
                result = await run.result()
    assert (result.output, len(begun)) == ("Done.", 4)


async def test_a_lead_does_not_forget_a_plain_body_that_failed_after_another():
    mailed = []

    async def mailer(task: str) -> str:
        mailed.append(task)
        raise UsageError("down", "down")

    def lead(request):
        rest = task_of(request).split()[len(results_in(request)) :]
        return tool_call("task", description=rest[0], subagent_type="mailer") if rest else "Both failed."

    roles = {"lead": Role(can_delegate=True, delegates=["mailer"]), "mailer": Role(body=mailer)}
    async with virtual_runtime(model=ScriptedModel(lead), roles=roles) as rt:
        await (run := await rt.submit("ann bo", role="lead")).result()
        await needs(retry := await run.retry())
        await retry.deny()
        await retry.result()
    assert mailed == ["ann", "bo"]


async def test_a_step_that_raised_is_named_when_the_retry_is_accepted_and_its_approval_is_asked_for_again():
    tried = []

    @tool(approval=True)
    async def pay(card: str) -> str:
        tried.append(card)
        if len(tried) == 1:
            raise ConnectionResetError
        return "paid"

    async def flow(task: str, ctx: Context) -> str:
        return await ctx.step(pay, "4242")

    async with virtual_runtime(model=ScriptedModel([]), roles={"flow": Role(body=flow)}) as rt:
        await needs(run := await rt.submit("go", role="flow"))
        await run.approve()
        await run.result()
        [warning] = (await rt._tree.operations.perform(Retry(run.id)))["warnings"]
        assert ("pay" in warning, "ConnectionResetError" in warning, "4242" in warning) == (True, True, False)
        report = await needs(retry := await run.retry())
        assert (report.status, report.warnings, len(tried)) == ("waiting", (warning,), 1)
        await retry.approve()
        assert ((result := await retry.result()).output, result.warnings) == ("paid", (warning,))


async def test_a_step_that_ran_but_whose_result_could_not_be_stored_is_left_for_an_operator():
    paid = []

    async def pay() -> str:
        paid.append(True)
        return object()

    async def flow(task: str, ctx: Context) -> str:
        return await ctx.step(pay)

    async with virtual_runtime(model=ScriptedModel([]), roles={"flow": Role(body=flow)}) as rt:
        retry = await (await failed(rt, "go", role="flow")).retry()
        [waiting] = (await needs(retry)).waiting_for
        assert (waiting.kind, "pay() ran" in waiting.message) == ("outcome_unknown", True)
        await retry.resolve("result", "receipt")
        assert ((await retry.result()).output, len(paid)) == ("receipt", 1)


async def test_a_workflow_that_gives_steps_its_session_keeps_them_in_a_fork_and_in_a_fork_of_that():
    noted = []

    async def first(session: str, key: str) -> None:
        noted.append(session)

    @tool(idempotent=True)
    async def last(session: str) -> str:
        return session

    async def flow(task: str, ctx: Context) -> str:
        await ctx.step(first, ctx.session, str(ctx.key))
        await ctx.step(first, "named", "", id=f"of-{ctx.session}")
        return await ctx.step(last, ctx.session)

    async with virtual_runtime(model=ScriptedModel([]), roles={"flow": Role(body=flow)}) as rt:
        await (run := await rt.submit("go", role="flow", session="s")).result()
        for _ in range(2):
            run = await run.fork([each.id for each in await run.steps() if each.name == "last"][-1])
            assert (await needs(run)).output == run.session
    assert noted == ["s", "named"]
