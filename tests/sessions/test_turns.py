"""Turns in one process and on a cluster's workers. `test_on_busy` has the details, on virtual time."""

import asyncio

import pytest

from runtime import BeamtreeError, Limits, Role, tool
from runtime.control import operations as ops
from runtime.testing import ScriptedModel, tool_call
from tests.support.agents import dumped, task_of
from tests.support.deployments import deployed

pytestmark = pytest.mark.usefixtures("deployment")


def respond(request):
    if request.messages[-1].role == "user" and task_of(request) == "refund":
        return tool_call("refund")
    return " ".join(each.text for each in request.messages if each.role == "user")


async def test_a_steer_and_a_queued_turn_wait_out_of_memory_behind_an_approval():
    roles = {"desk": Role(tools=[tool(lambda: "done", name="refund", approval=True)])}
    async with deployed(model=ScriptedModel(respond), roles=roles, limits=Limits(session_idle=0.05)) as rt:

        async def say(text, on_busy):
            return await rt.submit(text, id=text, role="desk", session="s", on_busy=on_busy)

        runs = [await say("refund", "queue")]
        while not (await runs[0].report()).approvals:
            await asyncio.sleep(0.01)
        runs += [await say("b", "queue"), await say("c", "steer")]
        with pytest.raises(BeamtreeError, match="busy with run refund"):
            await say("d", "reject")
        assert [each.text for each in (await runs[0].report()).unread] == ["c", "b"]

        while len(rows := [row for row in await dumped(rt, session="s") if row.get("parked")]) < 3:
            await asyncio.sleep(0.01)
        why = await rt._tree.operations.perform(ops.Why(next(row["key"] for row in rows if row["run"] == "b")))
        assert [row["run"] for row in why["chain"]] == ["b", "refund"]
        await runs[0].approve()
        assert [(await run.result()).output for run in runs] == ["refund c", "refund c b", "refund c"]
