"""A run that only waits for a person leaves memory, stays in view, and wakes when it is needed."""

import asyncio

import pytest
from pydantic import BaseModel, field_validator

from registry import Key
from runtime import Agent, BeamtreeError, Limits, Role, Team, tool
from runtime.config import Config
from runtime.control import operations as ops
from runtime.durable._directory import MOST_WAITING
from runtime.testing import ScriptedModel, hang, tool_call
from tests.support.agents import Gate, results_in, task_of, tools_in
from tests.support.faults import FaultyJournal, runtime_on, storage, virtual_runtime
from tests.support.waiting import until

pytestmark = pytest.mark.virtual_time

KEY = Key("s", "cashier", 0)


async def pay() -> str:
    return "paid"


PAY = tool(pay, approval=True)
ROLES = {"cashier": Role(tools=[PAY]), "lead": Role(can_delegate=True, delegates=["cashier"])}


def respond(request):
    if results_in(request) or not request.tools:
        return f"{task_of(request)}: {' '.join(results_in(request))}"
    if "task" in tools_in(request):
        return tool_call("task", description="pay it", subagent_type="cashier")
    return tool_call("pay")


def desk(**options):
    return {"model": ScriptedModel(respond), "roles": ROLES} | options


async def parked(rt, **request):
    run = await rt.submit("go", session="s", id="r", **request or {"role": "cashier"})
    await asyncio.sleep(40)
    assert not rt.registry.select(session="s")
    return run


async def test_a_parked_run_is_in_dump_why_and_the_metrics_and_its_age_survives_a_restart():
    async with storage() as journal:
        async with runtime_on(FaultyJournal(journal), **desk()) as rt:
            await parked(rt, role="lead")
        await asyncio.sleep(960)
        async with runtime_on(FaultyJournal(journal), **desk()) as rt:
            perform = rt.tree.operations.perform
            [stuck] = (await perform(ops.Dump(stuck=True, session="s")))["actors"]
            assert (stuck["key"], stuck["status"], stuck["parked"]) == (str(KEY), "waiting", True)
            assert stuck["idle"] == pytest.approx(1000, abs=1)
            assert "task" not in stuck
            why = await perform(ops.Why("s/lead/0"))
            assert [row["key"] for row in why["chain"]] == ["s/lead/0", str(KEY)]
            assert why["cause"].startswith("s/cashier/0 waits on approval of pay (run r")
            assert not rt.registry.select(session="s")

            for in_memory in (False, True):
                lines = (await perform(ops.Metrics()))["text"].splitlines()
                figures = dict(
                    line.removeprefix("beamtree_").split()
                    for line in lines
                    if not line.startswith("#") and "{" not in line
                )
                names = ("actors_stuck", "actors_stalled", "agents_waiting", "runs_parked")
                assert [float(figures[name]) for name in names] == [1, 0, 1, not in_memory]
                await rt.send(KEY, "hello")
                await asyncio.sleep(6)
            assert rt.registry.snapshot(KEY).extras["idle"] == pytest.approx(1012, abs=1)


async def tell(rt, run):
    await rt.registry.via(KEY, Agent).call(Agent.tell, "hello")
    await run.approve()


async def send_to_session(rt, run):
    await rt.tree.operations.perform(ops.Send("hello", "s"))
    await run.approve()


async def steer_and_park_again(rt, run):
    await run.steer("hello")
    await asyncio.sleep(40)
    [row] = (await rt.tree.operations.perform(ops.Dump(run="r")))["actors"]
    assert (row["parked"], row["mailbox"]) == (True, 1)
    await run.approve()


@pytest.mark.parametrize(
    ("act", "status", "output"),
    [
        (lambda rt, run: run.approve(), "completed", "go: paid"),
        (lambda rt, run: run.deny(reason="no"), "completed", "go: pay was not run: an operator denied it: no"),
        (lambda rt, run: run.cancel(), "cancelled", None),
        (lambda rt, run: rt.suppress("s", "cashier", "not now"), "suppressed", None),
        (tell, "completed", "hello: paid"),
        (send_to_session, "completed", "hello: paid"),
        (steer_and_park_again, "completed", "hello: paid"),
    ],
)
async def test_whatever_acts_on_a_parked_run_wakes_it(act, status, output):
    async with virtual_runtime(**desk()) as rt:
        run = await parked(rt)
        waiting = asyncio.create_task(run.result())
        await asyncio.sleep(100)
        assert (not rt.registry.select(session="s"), (await run.report()).status) == (True, "waiting")
        await act(rt, run)
        assert ((await waiting).status, waiting.result().output) == (status, output)


@pytest.mark.parametrize(
    ("request_", "role"),
    [
        ({"role": "cashier", "timeout": 1000}, {}),
        ({"role": "cashier"}, {"timeout": 1000}),
        ({"team": Team(roles=["cashier"], deadline=1000)}, {}),
    ],
    ids=["run", "role", "team"],
)
async def test_a_deadline_wakes_a_parked_run_on_time(request_, role):
    now = asyncio.get_running_loop().time
    async with virtual_runtime(**desk(roles={"cashier": Role(tools=[PAY], **role)})) as rt:
        began, run = now(), await parked(rt, **request_)
        assert ((await run.result()).status, now() - began) == ("timed_out", pytest.approx(1000, abs=0.5))


async def test_a_run_stays_while_any_of_its_calls_or_agents_is_at_work():
    gate = Gate()

    def both(request):
        return " ".join(results_in(request)) or [tool_call("pay"), tool_call("slow")]

    roles = {"cashier": Role(tools=[PAY, tool(gate, name="slow", timeout=None)])}
    async with virtual_runtime(model=ScriptedModel(both), roles=roles) as rt:
        run = await rt.submit("go", role="cashier", session="s")
        await asyncio.sleep(100)
        assert rt.registry.snapshot(KEY).waiting_on == "tool slow"
        gate.open()
        await asyncio.sleep(40)
        assert KEY not in rt.registry
        await run.approve()
        assert ((await run.result()).output, gate.arrivals) == ("paid Done.", 1)


async def test_a_plan_goes_on_with_its_other_branches_before_it_is_parked():
    steps = [(1, "cashier", []), (2, "writer", []), (3, "critic", [2]), (4, "writer", [1, 3])]
    plan = {"steps": [{"id": id, "role": role, "task": f"step {id}", "needs": needs} for id, role, needs in steps]}
    model = ScriptedModel(lambda request: plan if request.output_schema else respond(request), delay=1)
    async with virtual_runtime(**desk(model=model), limits=Limits(session_idle=0)) as rt:
        run = await parked(rt, plan=True)
        assert [each.status for each in (await run.report()).agents] == [
            "completed",
            "waiting",
            "completed",
            "completed",
        ]
        await run.approve()
        assert (await run.result()).status == "completed"


async def test_a_parked_agent_keeps_its_key():
    async with virtual_runtime(**desk()) as rt:
        first = await parked(rt)
        second = await rt.submit("go", role="cashier", session="s")
        await asyncio.sleep(40)
        for run in (second, first):
            await run.approve()
            await run.result()
        third = await rt.submit("go", role="writer", session="s")
        await third.result()
        keys = [(await run.report()).agents[0].key for run in (first, second, third)]
    assert keys == ["s/cashier/0", "s/cashier/1", "s/writer/0"]


async def test_runs_that_wait_have_their_own_bound_and_only_so_many_stay_in_memory():
    many = MOST_WAITING + 20
    async with virtual_runtime(**desk(), limits=Limits(waiting_runs=many)) as rt:
        runs = [await rt.submit("go", role="cashier") for _ in range(many)]
        await asyncio.sleep(1)
        assert len(rt.registry.select(role="cashier")) == MOST_WAITING
        with pytest.raises(BeamtreeError, match="waiting_runs"):
            await rt.submit("go", role="cashier")
        await runs[0].approve()
        assert (await runs[0].result()).output == "go: paid"
        await rt.submit("go", role="cashier")


async def test_a_run_that_waits_does_not_count_as_active_or_hold_up_a_drain():
    model = ScriptedModel(lambda request: tool_call("pay") if request.tools else hang())
    async with virtual_runtime(**desk(model=model), limits=Limits(active_runs=1)) as rt:
        for _ in range(3):
            await anext((await rt.submit("go", role="cashier")).events(["approval_requested"]))
        working = await rt.submit("go", role="writer")
        with pytest.raises(BeamtreeError, match="active_runs"):
            await rt.submit("go", role="writer")
        await working.cancel()
        await anext((await rt.submit("go", role="cashier")).events(["approval_requested"]))
        assert await rt.drain(0.01)


async def test_a_parked_run_keeps_its_roles_across_a_reload_and_the_objects_that_are_not_stored():
    class Receipt(BaseModel):
        total: int

        @field_validator("total")
        @classmethod
        def positive(cls, total):
            assert total > 0
            return total

    answers = iter([{"total": -1}, {"total": 7}, "short"])
    model = ScriptedModel(lambda request: next(answers) if results_in(request) else tool_call("pay"))
    async with virtual_runtime(Config(roles={"cashier": Role(tools=[PAY])}), model=model) as rt:
        typed = await rt.submit("go", role="cashier", output=Receipt)
        team = await rt.submit("go", team=Team(roles=["cashier"], policy=lambda answers, pending: "mine"))
        await asyncio.sleep(40)
        await until(lambda: not rt.registry.select(role="cashier"))
        await rt.reload(Config())
        for run, output in ((typed, '{"total":7}'), (team, "mine")):
            await run.approve()
            assert (await run.result()).output == output


@pytest.mark.parametrize("topic", [{}, {"session": "s"}, {"run": "r"}], ids=["all", "session", "run"])
async def test_a_subscriber_hears_once_of_an_approval_that_was_parked_before_a_restart(topic):
    async with storage() as journal:
        async with runtime_on(FaultyJournal(journal), **desk()) as rt:
            await parked(rt)
        async with runtime_on(FaultyJournal(journal), **desk()) as rt:
            with rt.events(**topic, types=["approval_requested", "run_finished"]) as events:
                assert (await anext(events)).data["name"] == "pay"
                await asyncio.sleep(40)
                assert KEY not in rt.registry
                await (await rt.attach("r")).approve()
                assert (await anext(events)).type == "run_finished"


async def test_a_run_stays_while_a_sender_waits_for_room():
    async with virtual_runtime(**desk(roles={"cashier": Role(tools=[PAY], mailbox=1)})) as rt:
        run = await parked(rt)
        await rt.send(KEY, "one")
        sending = asyncio.create_task(rt.send(KEY, "two", timeout=None))
        await asyncio.sleep(100)
        assert (KEY in rt.registry, sending.done()) == (True, False)
        await run.approve()
        await sending
        assert (await run.result()).output == "two: paid"


async def test_being_parked_gives_a_run_neither_more_time_nor_less():
    now = asyncio.get_running_loop().time
    async with virtual_runtime(**desk(), limits=Limits(time_per_session=1000)) as rt:
        began, run = now(), await parked(rt)
        other = await rt.submit("go", role="cashier", session="s")
        await asyncio.sleep(600)
        await other.cancel()
        await run.steer("hello")
        assert ((await run.result()).status, now() - began) == ("timed_out", pytest.approx(1000, abs=0.5))


@pytest.mark.parametrize("target", ["cashier/first", "cashier/0/1", "cashier/"])
async def test_a_suppression_whose_target_names_no_agent_is_refused(target):
    async with virtual_runtime(**desk()) as rt:
        run = await parked(rt)
        with pytest.raises(BeamtreeError) as refused:
            await rt.suppress("s", target, "wait")
        assert refused.value.kind == "unknown_role"
        assert "cashier" in refused.value.message.partition(";")[2]
        await run.approve()
        assert (await run.result()).output == "go: paid"


@pytest.mark.parametrize("turns", range(4))
async def test_a_session_that_is_evicted_just_as_its_supervisor_is_killed_closes_once(turns, caplog):
    async with virtual_runtime(model=ScriptedModel(lambda request: "ok")) as rt:
        await rt.run("go", role="writer", session="chat")
        session = rt.tree.sessions.directory.sessions["chat"]
        rt.registry.lookup(Key("_runtime", "_sessions")).kill()
        for _ in range(turns):
            await asyncio.sleep(0)
        session.evict()
        assert (await rt.run("go", role="writer", session="chat")).output == "ok"
    assert "on_exit_failed" not in caplog.text
