"""A fault at each commit of a run in turn: the run still completes, and nothing happens twice."""

import asyncio
import itertools
from collections import Counter

import pytest

from runtime import Limits, Role, Team, ToolContext, tool
from runtime.testing import ScriptedModel, tool_call
from tests.support.agents import assert_valid, results_in, task_of
from tests.support.faults import FaultyJournal, kill, runtime_on, storage

pytestmark = pytest.mark.virtual_time

PLAN = {"steps": [{"id": 1, "role": "clerk", "task": "one"}, {"id": 2, "role": "clerk", "task": "two", "needs": [1]}]}
WORK = {  # the request, its agents, and its calls of a tool with an effect
    "agent": ({"role": "worker"}, ["worker"], 3),
    "delegation": ({"role": "lead"}, ["clerk", "clerk", "lead"], 2),
    "team": ({"team": Team(roles=["clerk", "clerk"], synthesizer="plain")}, ["clerk", "clerk", "plain"], 2),
    "plan": ({"plan": True}, ["clerk", "clerk", "planner", "planner"], 2),
    "approval": ({"role": "cashier"}, ["cashier"], 1),
    "parked": ({"team": Team(roles=["cashier", "plain"], synthesizer="plain")}, ["cashier", "plain", "plain"], 1),
}
SUPERVISORS = [pytest.param(role, marks=pytest.mark.slow) for role in ("_agents", "_coordinator", "_session")]


class Office:
    def __init__(self):
        self.effects = Counter()
        self.model = ScriptedModel(self.respond)
        roles = {
            "worker": Role(prompt="worker", tools=[self.send]),
            "clerk": Role(prompt="clerk", tools=[self.send]),
            "cashier": Role(prompt="clerk", tools=[tool(self.send, approval=True)]),
            "lead": Role(prompt="lead", can_delegate=True, delegates=["clerk"]),
            "plain": Role(prompt="plain"),
        }
        self.options = {"model": self.model, "roles": roles, "limits": Limits(session_idle=1)}

    async def send(self, context: ToolContext):
        self.effects[context.call_id] += 1
        await asyncio.sleep(0)
        return f"sent {context.call_id}"

    def respond(self, request):
        role, results = request.system.split()[0], len(results_in(request))
        if request.output_schema:
            return PLAN
        if role == "worker" and results < 3:
            return [tool_call("send")] * (1 if results else 2)
        if role == "lead" and not results:
            return tool_call("parallel_tasks", tasks=[{"task": each, "role": "clerk"} for each in ("one", "two")])
        return tool_call("send") if role == "clerk" and not results else f"did {task_of(request)}"

    async def work(self, rt, kind):
        with rt.events(["approval_requested"]) as requests:
            run = await rt.submit("go", id="r", session="s", **WORK[kind][0])
            approving = asyncio.create_task(self.approve(run, requests, 3 * (kind == "parked")))
            try:
                await run.result()
            finally:
                approving.cancel()
        return await run.report()

    async def approve(self, run, requests, delay):
        if (await run.report()).status != "waiting":
            await anext(requests)
        await asyncio.sleep(delay)
        await run.approve()

    def judge(self, kind, report):
        _, agents, calls = WORK[kind]
        assert (report.status, report.output, report.warnings) == ("completed", "did go", ())
        assert sorted(agent.role for agent in report.agents) == agents
        assert_valid(self.model.requests)
        assert max(self.effects.values(), default=1) == 1
        told = {
            message.call_id: message.text
            for request in self.model.requests
            for message in request.messages
            if message.role == "tool" and not request.system.startswith("lead")
        }
        assert len(told) == calls
        assert self.effects.keys() <= told.keys()
        for id, text in told.items():
            assert "outcome unknown" in text or (text, self.effects[id]) == (f"sent {id}", 1)


@pytest.mark.parametrize("kind", WORK)
@pytest.mark.parametrize("victim", ["an agent", "_run", "_state", *SUPERVISORS])
@pytest.mark.slow
async def test_a_kill_at_each_commit_in_turn_repeats_nothing(kind, victim):
    for fatal in itertools.count(1):
        office = Office()
        roles = set(WORK[kind][1]) if victim == "an agent" else [victim]
        async with storage() as journal:
            faulty = FaultyJournal(journal, fatal, lambda _: [kill(rt, role) for role in roles])  # noqa: B023
            async with runtime_on(faulty, **office.options) as rt:
                office.judge(kind, await office.work(rt, kind))
        if (kind, victim) == ("agent", "an agent"):
            assert len(office.model.requests) == 3
        if not faulty.struck:
            break
    assert fatal > 8


@pytest.mark.parametrize("kind", WORK)
@pytest.mark.slow
async def test_the_death_of_the_process_at_each_commit_in_turn_repeats_nothing(kind):
    for fatal in itertools.count(1):
        office = Office()
        async with storage() as journal:
            faulty = FaultyJournal(journal, fatal, FaultyJournal.die)
            async with runtime_on(faulty, **office.options) as rt:
                ends = [asyncio.create_task(office.work(rt, kind)), asyncio.create_task(faulty.dead.wait())]
                await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
                for each in ends:
                    each.cancel()
            async with runtime_on(FaultyJournal(journal), **office.options, resume=False) as rt:
                office.judge(kind, await office.work(rt, kind))
        if not faulty.struck:
            break
    assert fatal > 8
