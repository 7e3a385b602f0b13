"""A command reaches only what its operator saw, and its answer says what really follows."""

import threading

import pytest

from runtime.agents import Role
from runtime.control import operations as ops
from runtime.errors import BeamtreeError
from runtime.testing import tool_call
from runtime.tools import tool
from tests.control.harness import send_mail, serving, wait_for_ever
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("deployment")

KEY = "s/hanger/0"


async def refusal(live, operation):
    with pytest.raises(BeamtreeError) as caught:
        await live.perform(operation)
    return caught.value


async def test_a_command_for_an_agent_that_has_ended_does_not_reach_the_next_at_its_key(tmp_path):
    def script(request):
        return request.messages[-1].text if request.messages[-1].role == "tool" else tool_call("wait_for_ever")

    async with serving(tmp_path, script=script) as live:
        await live.perform(ops.Submit("one", role="hanger", session="s", id="old"))
        await live.hanging(KEY)
        await live.perform(ops.Cancel("old"))
        await live.perform(ops.Submit("two", role="hanger", session="s", id="new"))
        task = (await live.hanging(KEY, run="new"))["task_id"]

        for meant in ({"run": "old"}, {"run": "new", "task_id": "another"}):
            for operation in (
                ops.Kill(KEY, **meant),
                ops.Restart(KEY, **meant),
                ops.Suppress("s", "hanger/0", **meant),
            ):
                error = await refusal(live, operation)
                assert (error.kind, error.message.partition(":")[0]) == ("not_working", "that agent has ended")
        for operation in (ops.Kill(KEY, task_id=task), ops.Suppress("s", "hanger", run="new")):
            assert (await refusal(live, operation)).kind == "bad_request"
        await live.hanging(KEY, restarts=0)

        await live.perform(ops.Kill(KEY, "new", task))
        assert "outcome unknown" in (await live.perform(ops.Wait("new")))["output"]
        assert (await live.perform(ops.Dump()))["restarts"] == 1  # though that agent has gone


@pytest.mark.one_process
async def test_a_second_decision_is_told_of_the_first_while_others_wait_and_after_the_run(tmp_path):
    def script(request):
        return "done" if request.messages[-1].role == "tool" else [tool_call("send_mail")] * 2

    async def approvals():
        return calls if len(calls := (await live.perform(ops.Show("r")))["approvals"]) == 2 else None

    async with serving(tmp_path, script=script, roles={"mailer": Role(tools=[send_mail])}) as live:
        await live.perform(ops.Submit("mail", role="mailer", id="r"))
        first, second = (call["id"] for call in await until(approvals))
        assert (await live.perform(ops.Show("r")))["agents"][0]["approvals"] == [first, second]
        await live.perform(ops.Approve("r", first))
        error = await refusal(live, ops.Deny("r", first))
        assert error.message.startswith(f"already approved: call {first}")
        assert error.kind == "which_call"  # "not_waiting" would tell a program that the run needs no decision
        assert (await refusal(live, ops.Deny("r", "typo"))).kind == "which_call"

        await live.perform(ops.Deny("r", second))
        await live.perform(ops.Wait("r"))
        error = await refusal(live, ops.Approve("r", second))
        assert (error.kind, error.message.partition(":")[0]) == ("not_waiting", "already denied")


@pytest.mark.one_process
async def test_a_kill_says_that_an_idempotent_call_runs_again_and_how_to_cancel(tmp_path):
    async with serving(tmp_path, roles={"hanger": Role(tools=[tool(wait_for_ever, idempotent=True)])}) as live:
        await live.perform(ops.Submit("one", role="hanger", session="s", id="r"))
        await live.actor(KEY, repeats=["tool wait_for_ever"])
        message = (await live.perform(ops.Kill(KEY)))["message"]
        assert "tool wait_for_ever will run again" in message
        assert message.endswith("beamtree cancel r")
        await live.hanging(KEY, restarts=1)


@pytest.mark.one_process
async def test_an_agents_restarts_outlast_the_runtime(tmp_path):
    async with serving(tmp_path) as live:
        await live.perform(ops.Submit("mail", role="mailer", session="s", id="r"))
        await live.actor("s/mailer/0", status="waiting")
        await live.perform(ops.Kill("s/mailer/0", "r"))
        await live.actor("s/mailer/0", status="waiting", restarts=1)
    async with serving(tmp_path) as live:
        assert (await live.actor("s/mailer/0", status="waiting"))["restarts"] == 1


@pytest.mark.one_process
async def test_a_thread_that_outlives_its_cancelled_run_is_named_by_both(tmp_path):
    began, release = threading.Event(), threading.Event()

    def write() -> None:
        began.set()
        release.wait(60)

    async def has_begun():
        return began.is_set()

    async def threads():
        return (await live.perform(ops.Dump(run="r")))["actors"]

    async def has_gone():
        return not await threads()

    async with serving(tmp_path, script=[tool_call("write")], roles={"clerk": Role(tools=[write])}) as live:
        await live.perform(ops.Submit("write", role="clerk", id="r"))
        await until(has_begun)
        [warning] = (await live.perform(ops.Cancel("r")))["warnings"]
        assert warning.startswith("tool write was still at work")

        [thread] = await until(threads)
        assert (thread["status"], thread["tool"]) == ("zombie", "write")
        assert "called by run r" in (await live.perform(ops.Why(thread["key"])))["cause"]
        assert "nothing can stop" in (await refusal(live, ops.Kill(thread["key"]))).message
        release.set()
        await until(has_gone)
