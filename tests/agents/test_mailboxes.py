"""Messages reach agents and runs through bounded, durable mailboxes."""

import asyncio
import itertools

import pytest

from actors import Actor, CallTimeout, Deadlock, MailboxFull, Reason
from registry import Key
from runtime import Agent, BeamtreeError, Role, Team, ToolContext, UsageError, tool
from runtime.control import operations as ops
from runtime.testing import ScriptedModel, crash, fault, hang, tool_call
from supervisors import ChildSpec
from tests.support.agents import Gate, results_in
from tests.support.faults import FaultyJournal, runtime_on, storage, virtual_runtime
from tests.support.waiting import until

pytestmark = pytest.mark.virtual_time

KEY = Key("s", "reader", 0)


def heard(request):
    """The messages that followed the task."""
    return [part for each in request.messages[1:] if each.role == "user" for part in each.text.split("\n\n")]


class Reader:
    """Takes a second for each step, and answers once it has been told "stop"."""

    def __init__(self, **role):
        self.gate = Gate()
        self.model = ScriptedModel(self.respond)
        self.options = {"model": self.model, "roles": {"reader": Role(**role)}}

    async def respond(self, request):
        await self.gate()
        await asyncio.sleep(1)
        return " ".join(heard(request)) if "stop" in heard(request) else tool_call("think", n=len(request.messages))

    async def start(self, rt, **request):
        run = await rt.submit("go", session="s", id="r", **request or {"role": "reader"})
        await self.gate.reached()
        return run


@pytest.mark.parametrize("to", [KEY, "r"], ids=["key", "run"])
async def test_a_fast_producer_is_slowed_to_the_agents_pace_and_dump_shows_why(to):
    reader, now = Reader(mailbox=5), asyncio.get_running_loop().time
    async with virtual_runtime(**reader.options) as rt:
        run, began = await reader.start(rt), now()

        async def produce():
            for text in [*map(str, range(149)), "stop"]:
                await rt.send(to, text)

        producing = asyncio.create_task(produce())
        await asyncio.sleep(1)
        [row] = (await rt.tree.operations.perform(ops.Dump(run="r")))["actors"]
        assert (row["mailbox"], row["capacity"]) == (5, 5)
        assert "beamtree_mailbox_fullest_ratio 1.0" in (await rt.tree.operations.perform(ops.Metrics()))["text"]
        reader.gate.open()
        await producing
        assert now() - began == pytest.approx(30, abs=1)
        assert (await run.result()).output.split() == [*map(str, range(149)), "stop"]


@pytest.mark.parametrize("to", [KEY, "r"], ids=["key", "run"])
async def test_a_full_mailbox_refuses_each_kind_of_sender_in_its_own_way_and_none_gets_in(to):
    reader = Reader(mailbox=1)
    async with virtual_runtime(**reader.options) as rt:
        run, agent = await reader.start(rt), rt.registry.via(KEY, Agent)
        assert rt.registry.broadcast(Agent, Agent.tell, "first", session="s").delivered == (KEY,)
        await asyncio.sleep(1)
        assert rt.registry.broadcast(Agent, Agent.tell, "lost", session="s").full == (KEY,)
        for waits in (rt.send(to, "lost"), agent.call(Agent.tell, "lost"), agent.cast(Agent.tell, "lost")):
            with pytest.raises(CallTimeout):
                await waits
        for refuses in (run.steer("lost"), rt.tree.operations.perform(ops.Send("lost", "s"))):
            with pytest.raises(BeamtreeError) as refused:
                await refuses
            assert refused.value.kind == "busy"
        with pytest.raises(MailboxFull):
            agent.cast_nowait(Agent.tell, "lost")
        reader.gate.open()
        await agent.call(Agent.tell, "stop")
        assert (await run.result()).output == "first stop"


async def test_a_full_mailbox_locks_out_neither_a_decision_nor_a_cancel():
    async def pay():
        pass

    model = ScriptedModel(lambda request: hang() if results_in(request) else tool_call("pay"))
    roles = {"reader": Role(mailbox=1, tools=[tool(pay, approval=True)])}
    async with virtual_runtime(model=model, roles=roles) as rt:
        run = await rt.submit("go", role="reader", session="s")
        await anext(run.events(["approval_requested"]))
        await rt.send(KEY, "one")
        await run.approve()
        await rt.send(KEY, "two")
        assert (await run.cancel()).status == "cancelled"
        assert [(each.to, each.why) for each in rt.registry.dead_letters()] == [(str(KEY), "unread (cancelled)")]


@pytest.mark.parametrize("to", [KEY, "r"], ids=["key", "run"])
async def test_one_id_is_delivered_once_even_after_the_run_has_ended(to):
    reader = Reader()
    async with virtual_runtime(**reader.options) as rt:
        run = await reader.start(rt)
        await asyncio.gather(*(rt.send(to, "once", id="m") for _ in range(3)))
        await crash(rt.registry, "s/_state/0")
        await rt.send(to, "once", id="m")
        await rt.send(to, "stop")
        reader.gate.open()
        assert (await run.result()).output == "once stop"
        await rt.send(to, "once", id="m")
        with pytest.raises(UsageError) as refused:
            await rt.send(to, "late", id="n")
    assert refused.value.kind == "not_working"


@pytest.mark.parametrize("to", [KEY, pytest.param("r", marks=pytest.mark.slow)], ids=["key", "run"])
@pytest.mark.parametrize("victim", ["reader", "_run", "_agents", "_state", "the process"])
async def test_each_acknowledged_message_is_read_once_and_in_order_whatever_dies_at_any_commit(to, victim):
    texts = ["a", "b", "c", "stop"]

    async def work(rt, reader):
        run = await rt.submit("go", role="reader", session="s", id="r")
        await until(lambda: reader.gate.arrivals)
        for text in texts:  # only a sender that dies too needs ids
            await rt.send(to, text, id=text if victim == "the process" else None, timeout=60)
        return (await run.result()).output

    def strike(journal):
        return (
            journal.die()
            if victim == "the process"
            else [ref.kill() for ref in rt.registry.select(role=victim).values()]
        )

    for fatal in itertools.count(1):
        reader = Reader(mailbox=2)
        reader.gate.open()
        async with storage() as journal:
            async with runtime_on(faulty := FaultyJournal(journal, fatal, strike), **reader.options) as rt:
                working, death = asyncio.create_task(work(rt, reader)), asyncio.create_task(faulty.dead.wait())
                await asyncio.wait([working, death], return_when=asyncio.FIRST_COMPLETED)
                output = working.result() if working.done() else working.cancel() and None
                death.cancel()
            if victim == "the process":
                async with runtime_on(FaultyJournal(journal), **reader.options) as rt:
                    output = await work(rt, reader)
        assert output.split() == texts
        if not faulty.struck:
            break
    assert fatal > 8


async def test_a_teams_message_waits_for_its_slowest_member_and_reaches_those_that_start_later():
    reader = Reader(mailbox=2)
    async with virtual_runtime(**reader.options) as rt:
        run = await reader.start(rt, team=Team(roles=["reader", "writer"], synthesizer="critic"))
        await reader.gate.reached(2)
        for text in "ab":
            await rt.send("r", text)
        with pytest.raises(CallTimeout, match="it was not sent"):
            await rt.send("r", "lost")
        reader.gate.open()
        await rt.send("r", "stop")
        result = await run.result()
    assert [member.output for member in result.members] == ["a b stop"] * 2
    assert result.output.endswith("a b stop")


async def test_a_subagent_that_would_wait_for_ever_on_its_parents_mailbox_is_refused():
    async def report(context: ToolContext) -> str:
        await rt.send(Key("s", "lead"), "one", timeout=None)
        assert rt.registry.snapshot(Key("s", "lead")).waits_for == context.key
        assert rt.registry.snapshot(Key("s", "_run")).waits_for == Key("s", "lead")
        with pytest.raises(Deadlock, match=r"s/sub/0 -> s/lead/0 -> s/sub/0.*raise its capacity"):
            await rt.send(Key("s", "lead"), "two", timeout=None)
        return "refused"

    script = [tool_call("task", description="look", subagent_type="sub"), tool_call("report")]
    model = ScriptedModel([*script, *[lambda request: results_in(request)[0]] * 2])
    roles = {"lead": Role(can_delegate=True, mailbox=1), "sub": Role(tools=[report])}
    async with virtual_runtime(model=model, roles=roles) as rt:
        assert await rt.ask("lead", "go", session="s") == "refused"


@pytest.mark.parametrize(
    ("reply", "status"), [("done", "completed"), (fault("bad_key"), "failed"), (hang(), "cancelled")]
)
async def test_a_monitor_reads_the_outcome_from_the_exit_reason(reply, status):
    gate, reasons = Gate(), []

    class Watcher(Actor):
        async def init(self):
            for role in ("writer", "_run"):
                self.monitor(rt.registry.lookup(Key("s", role)))

        async def handle_down(self, monitor, reason):
            reasons.append(reason)

    async def respond(request):
        await gate()
        return reply

    async with virtual_runtime(model=ScriptedModel(respond)) as rt:
        run = await rt.submit("go", role="writer", session="s")
        await gate.reached()
        await rt.start_child(ChildSpec(Watcher))
        gate.open()
        await (run.cancel() if status == "cancelled" else run.result())
        await until(lambda: len(reasons) == 2)
    assert reasons == [Reason("shutdown", status)] * 2


@pytest.mark.parametrize(
    ("text", "message"), [(" ", "is empty"), (object(), "(is|are) text"), ("\udcff", "is not text")]
)
async def test_a_message_that_cannot_be_read_is_refused_and_takes_no_slot(text, message):
    reader = Reader(mailbox=1)
    async with virtual_runtime(**reader.options) as rt:
        await reader.start(rt)
        for sending in (rt.send(KEY, text), rt.registry.via(KEY, Agent).call(Agent.tell, text)):
            with pytest.raises(UsageError, match=message):
                await sending
        assert (rt.registry.snapshot(KEY).mailbox, rt.registry.snapshot(KEY).restarts) == (0, 0)


async def test_an_agent_can_be_sent_to_as_soon_as_its_run_is_accepted():
    reader = Reader()
    async with virtual_runtime(**reader.options) as rt:
        run = await rt.submit("go", role="reader", session="s")
        await rt.send(KEY, "stop")
        for to, timeout in ((run, 5), (KEY, "soon")):
            with pytest.raises(UsageError, match="send takes a Key or a run's id, and seconds"):
                await rt.send(to, "lost", timeout=timeout)
        reader.gate.open()
        assert (await run.result()).output == "stop"
