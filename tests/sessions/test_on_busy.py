"""A session's runs take turns, steer or interrupt each other, or are refused."""

import asyncio

import pytest
from pydantic import BaseModel

from actors import Deadlock
from registry import Key
from runtime import BeamtreeError, Context, DurableActor, Limits, Role, Team, UsageError, tool
from runtime.config import Config
from runtime.control import operations as ops
from runtime.journal import Append
from runtime.testing import ScriptedModel, fault, hang, tool_call
from tests.streams.screen import whole
from tests.support.agents import assert_valid, task_of
from tests.support.faults import FaultyJournal, kill, runtime_on, storage, virtual_runtime
from tests.support.media import image

pytestmark = pytest.mark.virtual_time

DAY = 86_400


async def look() -> str:
    await asyncio.sleep(1)
    return "seat 7 is free"


async def refund() -> str:
    return "refunded"


async def stall() -> str:
    await asyncio.sleep(100)
    return "late"


ROLES = {
    "desk": Role(tools=[look, stall, tool(refund, approval=True)]),
    "other": Role(),
    "lead": Role(can_delegate=True),
}


def heard(request):
    return [part for each in request.messages if each.role == "user" for part in each.text.split("\n\n")]


async def respond(request):
    """Calls the tool that a message names, and answers with all that it has been told."""
    await asyncio.sleep(1)
    if request.messages[-1].role == "user" and task_of(request) in ("look", "refund", "stall"):
        return tool_call(task_of(request))
    return hang() if task_of(request) == "hang" else " ".join(heard(request))


def desk(**options):
    return {"model": ScriptedModel(respond), "roles": ROLES} | options


async def say(rt, text, on_busy="queue", **options):
    return await rt.submit(text, **{"role": "desk", "session": "s", "on_busy": on_busy} | options)


async def outputs(*runs):
    return [(await run.result()).output for run in runs]


async def dump(rt, **filters):
    return (await rt.tree.operations.perform(ops.Dump(**filters)))["actors"]


# Queueing


async def test_runs_go_side_by_side_unless_the_request_or_the_config_says_otherwise():
    async with virtual_runtime(**desk()) as rt:
        assert await outputs(await say(rt, "a", None), await say(rt, "b", None)) == ["a", "b"]
    async with virtual_runtime(Config(runtime={"on_busy": "queue"}), **desk()) as rt:
        runs = await say(rt, "a", None), await say(rt, "b", "parallel"), await say(rt, "c", None)
        assert await outputs(*runs) == ["a", "b", "a b c"]
        with pytest.raises(UsageError, match="on_busy: Input should be 'parallel', 'queue'"):
            await say(rt, "d", "wait")


async def test_concurrent_submits_take_turns_in_order_of_arrival_however_long_each_takes_to_check():
    async with virtual_runtime(**desk()) as rt:
        slow = {"id": "x", "files": {"a.txt": "a"}}
        runs = await asyncio.gather(*(say(rt, str(n), **slow if n == 1 else {}) for n in range(6)))
        assert await outputs(*runs) == [" ".join(map(str, range(n + 1))) for n in range(6)]
        assert await rt.tree.services.journal.value("s", "queue") is None


async def test_a_full_queue_and_reject_refuse_and_leave_no_run():
    async with virtual_runtime(**desk(limits=Limits(queued_per_session=2))) as rt:
        runs = await asyncio.gather(*(say(rt, "hang", id=f"r{n}") for n in range(5)), return_exceptions=True)
        assert [getattr(each, "kind", None) for each in runs] == [None, None, None, "busy", "busy"]
        assert "raise limits.queued_per_session" in runs[3].message
        with pytest.raises(BeamtreeError, match=r"busy with run r0, and on_busy is \"reject\"") as refusal:
            await say(rt, "no", "reject")
        assert refusal.value.kind == "session_busy"
        assert (await say(rt, "hang", "reject", id="r1")).id == "r1"
        assert len(await rt.runs()) == 3
        assert await outputs(await say(rt, "stop", "interrupt")) == ["hang hang hang stop"]
        assert await outputs(await say(rt, "yes", "reject")) == ["hang hang hang stop yes"]


async def test_a_queue_waits_for_days_out_of_memory_and_through_a_restart_and_its_time_limits_stand_still():
    async with storage() as journal:
        async with runtime_on(FaultyJournal(journal), **desk()) as rt:
            await say(rt, "refund", id="first")
            for id in "bc":
                await say(rt, id, id=id, timeout=5)
            await asyncio.sleep(100)
            assert not rt.registry.select(session="s")
            assert not rt.tree.sessions.directory.runs
        await asyncio.sleep(2 * DAY)
        async with runtime_on(FaultyJournal(journal), **desk()) as rt:
            last = await rt.attach("c")
            report = await last.report()
            assert (report.status, report.behind) == ("running", "b")
            assert not rt.registry.select(session="s")
            await (await rt.attach("first")).approve()
            assert await outputs(last) == ["refund b c"]
            assert await outputs(await say(rt, "hang", timeout=5)) == [None]


@pytest.mark.parametrize("wait", [2, 100])
async def test_dump_and_why_show_the_queue_and_what_holds_it_up(wait):
    async with virtual_runtime(**desk()) as rt:
        for id in ("refund", "b", "c"):
            await say(rt, id, id=id)
        await asyncio.sleep(wait)
        queued = [row for row in await dump(rt, stuck_after=0) if row["status"] == "in_queue"]
        assert [(row["run"], row["behind"], row["stuck"]) for row in queued] == [
            ("b", "refund", False),
            ("c", "b", False),
        ]
        why = await rt.tree.operations.perform(ops.Why(queued[1]["key"]))
        assert [row["run"] for row in why["chain"]] == ["c", "refund"]
        assert "approval of refund" in why["cause"]
        assert "2 unread messages" in why["cause"]


async def test_why_follows_the_queue_to_a_run_that_lacks_its_role():
    async with storage() as journal:
        async with runtime_on(FaultyJournal(journal), **desk()) as rt:
            await say(rt, "hang", id="a", role="other"), await say(rt, "b", id="b")
        async with runtime_on(FaultyJournal(journal), **desk(roles={"desk": Role()})) as rt:
            await asyncio.sleep(100)
            [queued] = [row for row in await dump(rt) if row["status"] == "in_queue"]
            assert "there is no role 'other'" in (await rt.tree.operations.perform(ops.Why(queued["key"])))["cause"]
            await (await rt.attach("a")).cancel()
            assert await outputs(await rt.attach("b")) == ["b"]


@pytest.mark.parametrize(("damaged", "seen"), [("refund", "b c"), ("b", "refund c")])
async def test_a_run_that_cannot_be_read_back_fails_and_passes_the_turn_on(damaged, seen):
    async with storage() as journal:
        async with runtime_on(FaultyJournal(journal), **desk()) as rt:
            for id in ("refund", "b", "c"):
                await say(rt, id, id=id)
            await asyncio.sleep(100)
        await journal.commit(None, Append(damaged, "0", 50, "{"))
        async with runtime_on(FaultyJournal(journal), **desk()) as rt:
            await (await rt.attach("refund")).cancel()
            assert await outputs(await rt.attach("c")) == [seen]
            assert (await (await rt.attach(damaged)).result()).error.kind == "unreadable"


@pytest.mark.parametrize("wait", [2, 100])
async def test_a_cancelled_run_leaves_the_queue_at_once_and_the_rest_keep_their_places(wait):
    async with virtual_runtime(**desk()) as rt:
        first, second, third = [await say(rt, text) for text in ("refund", "b", "c")]
        await asyncio.sleep(wait)
        assert (await second.cancel()).status == "cancelled"
        await asyncio.sleep(100)
        assert (await third.report()).behind == first.id
        assert [row["unread"] for row in await dump(rt, run=first.id)] == [1]
        await first.approve()
        assert await outputs(third) == ["refund c"]


async def test_a_queued_run_keeps_its_files_and_messages_for_its_turn_and_holds_up_no_send_or_drain():
    async with virtual_runtime(**desk()) as rt:
        first, second = await say(rt, "refund"), await say(rt, "b", files={"a.txt": "new"})
        await second.send("more")
        await asyncio.sleep(2)
        await rt.send(Key("s", "desk", 0), "hello")
        assert await rt.files("s") == {}
        await first.approve()
        assert await outputs(second) == ["refund hello b more"]
        assert await rt.files("s") == {"a.txt": "new"}
        await say(rt, "look"), await say(rt, "d")
        assert await rt.drain(10)


async def nap(task: str, ctx: Context) -> str:
    await ctx.sleep(200)
    return "rested"


@pytest.mark.parametrize("first", ["stall", "nap"])
async def test_waiting_for_a_queued_run_resumes_those_ahead_of_it_in_a_runtime_that_resumes_nothing(first):
    roles = {"desk": Role(tools=[tool(stall, idempotent=True)]), "nap": Role(body=nap)}
    async with storage() as journal:
        async with runtime_on(FaultyJournal(journal), **desk(roles=roles)) as rt:
            await say(rt, first, role="nap" if first == "nap" else "desk"), await say(rt, "b", id="b")
            await asyncio.sleep(60)
        async with runtime_on(FaultyJournal(journal), **desk(roles=roles, resume=False)) as rt:
            async with asyncio.timeout(400):
                assert await outputs(await rt.attach("b")) == [f"{first} b"]


@pytest.mark.parametrize("wait", [2, 100])
async def test_forgetting_a_session_begins_none_of_its_queued_runs(wait):
    async with virtual_runtime(**(options := desk())) as rt:
        runs = [await say(rt, "refund")]
        await asyncio.sleep(2)
        runs += [await say(rt, "b", "steer"), await say(rt, "c")]
        await asyncio.sleep(wait)
        await rt.forget("s")
        assert [(await run.result()).status for run in runs] == ["cancelled"] * 3
        assert await outputs(await say(rt, "d", "reject")) == ["d"]
        assert len(options["model"].requests) == 2


class Count(BaseModel):
    n: int = 0


class Counter(DurableActor[Count]):
    async def add(self) -> None:
        self.state.n += 1


async def test_a_durable_actor_never_makes_its_session_busy():
    async with virtual_runtime(**desk(actors={"counter": Counter})) as rt:
        await rt.actor(Key("s", "counter", 0), Counter).call(Counter.add)
        assert await outputs(await say(rt, "a", "reject"), await say(rt, "b")) == ["a", "a b"]


async def test_a_run_that_fails_passes_the_turn_on():
    async with virtual_runtime(model=ScriptedModel([fault("bad_key"), "next"], delay=1), roles=ROLES) as rt:
        first, second = await say(rt, "a"), await say(rt, "b")
        assert (await first.result()).status == "failed"
        assert (await second.result()).finished


@pytest.mark.parametrize("where", ["tool", "subagent", "body", "step"])
@pytest.mark.parametrize(("how", "wait"), [("queue", 0), ("queue", 100), ("steer", 0)])
async def test_a_wait_for_a_later_turn_of_ones_own_session_is_refused(where, how, wait):
    refusals = []

    async def follow_up(task: str = "") -> str:
        later, unwanted = await say(rt, "later", how, id="later"), await say(rt, "unwanted")
        await asyncio.sleep(wait)
        with pytest.raises(Deadlock) as refusal:
            await later.result()
        assert (await unwanted.cancel()).status == "cancelled"
        assert await outputs(await say(rt, "beside", "parallel"), await say(rt, "apart", session="t"))
        refusals.append(str(refusal.value))
        return "refused"

    async def workflow(task: str, ctx: Context) -> str:
        return await ctx.step(follow_up)

    def reply(request):
        calls = {
            "tool": tool_call("follow_up"),
            "subagent": tool_call("task", description="tool", subagent_type="tool"),
        }
        return calls.get(request.messages[-1].text, "done")

    roles = {"tool": Role(tools=[follow_up]), "subagent": Role(can_delegate=True), "body": Role(body=follow_up)}
    async with virtual_runtime(model=ScriptedModel(reply), roles=ROLES | roles | {"step": Role(body=workflow)}) as rt:
        async with asyncio.timeout(200):
            await outputs(await say(rt, where, role=where, id="own"))
        assert await outputs(await rt.attach("later")) == ["done"]
    assert ["run later stays queued until own has ended" in each for each in refusals] == [True]


# Steering


async def test_a_steer_goes_to_the_run_at_work_once_and_shares_its_answer():
    async with virtual_runtime(**desk()) as rt:
        first = await say(rt, "look")
        await asyncio.sleep(1.5)
        steers = await asyncio.gather(*(say(rt, id, "steer", id=id) for id in "bcb"))
        assert (await steers[0].report()).joined == first.id
        with pytest.raises(UsageError, match="no agent"):
            await steers[0].send("lost")
        assert await outputs(first, *steers) == ["look b c"] * 4
        result = await (await say(rt, "b", "steer", id="b")).result()
        assert (result.id, result.joined, result.usage.tokens) == ("b", first.id, 0)
        assert await outputs(await say(rt, "d", "steer"), await say(rt, "e", role="other")) == [
            "look b c d",
            "look b c d e",
        ]
        assert not {"queue", "answer/b"} & set(await rt.tree.services.journal.values("s"))


@pytest.mark.parametrize(("first", "joined", "answer"), [("look", "a", "look b"), ("hang", None, "b")])
async def test_a_steers_own_stream_names_the_run_that_it_joins_and_ends_with_its_answer(first, joined, answer):
    async with virtual_runtime(**desk()) as rt:
        await say(rt, first, id="a", timeout=10)
        await asyncio.sleep(1.5)
        with rt.events(["run_joined"]) as live:
            events = (await whole(await say(rt, "b", "steer", id="b", timeout=10))).numbered
            told = await anext(live)
    for event in (told, events[1]):
        assert (event.type, event.run, event.data) == ("run_joined", "b", {"run": "a"})
    assert (events[-1].data["joined"], events[-1].data["output"]) == (joined, answer)


async def test_steers_that_come_at_once_to_an_idle_session_make_one_turn_in_order():
    async with virtual_runtime(**desk()) as rt:
        runs = await asyncio.gather(*(say(rt, text, "steer") for text in "abcd"))
        assert await outputs(*runs) == ["a b c d"] * 4


async def test_a_steer_is_in_the_conversation_once_at_whichever_write_it_comes():
    seen = set()
    for at in range(1, 8):
        async with storage() as journal:
            steering = []
            faulty = FaultyJournal(journal, at, lambda _: steering.append(asyncio.ensure_future(say(rt, "b", "steer"))))  # noqa: B023
            async with runtime_on(faulty, **desk()) as rt:
                await outputs(await say(rt, "a", "parallel"))
                if steering:
                    result = await (await steering[0]).result()
                    seen.add(result.joined is None)
                    assert [result.output, *await outputs(await say(rt, "c"))] == ["a b", "a b c"]
    assert seen == {True, False}


@pytest.mark.parametrize("first", ["hang", "refund"])
async def test_a_steer_that_is_never_read_becomes_the_next_turn_and_no_dead_letter(first):
    async with virtual_runtime(**desk()) as rt:
        run = await say(rt, first)
        await asyncio.sleep(2)
        steer = await say(rt, "b", "steer")
        await asyncio.sleep(40)
        await run.cancel()
        result = await steer.result()
        assert (result.output, result.joined) == ("b" if first == "hang" else "refund b", None)
        assert not rt.registry.dead_letters()


@pytest.mark.parametrize("first", ["look", "hang"])
async def test_a_steer_carries_its_attachments_to_the_run_or_to_its_own_turn_and_later_turns_see_them_once(first):
    picture = image()
    async with virtual_runtime(**(options := desk())) as rt:
        run = await say(rt, first, timeout=10)
        await asyncio.sleep(1.5)
        steer = await say(rt, "b", "steer", timeout=10, attachments=[picture])
        assert (await steer.result()).joined == (run.id if first == "look" else None)
        await outputs(await say(rt, "c"), await say(rt, "d", role="other"))
    for request in options["model"].requests[-3:]:
        assert [each.data for message in request.messages for each in message.attachments] == [picture.data]


class Answer(BaseModel):
    text: str


@pytest.mark.parametrize(
    "differs",
    [
        {"role": "other"},
        {"output": Answer},
        {"data": {"tenant": 2}},
        {"files": {"a": "b"}},
        {"timeout": 60},
        {"limits": Limits(steps_per_run=9)},
    ],
)
async def test_a_steer_that_asks_for_more_than_the_run_at_work_did_takes_the_next_turn(differs):
    async with virtual_runtime(**desk()) as rt:
        first, steer = await say(rt, "look"), await say(rt, "b", "steer", **differs)
        assert await outputs(first) == ["look"]
        await steer.result()
        assert [agent.task for agent in (await steer.report()).agents] == ["b"]


async def test_a_steer_joins_only_a_run_whose_data_is_the_same_json():
    async with virtual_runtime(**desk()) as rt:
        first = await say(rt, "look", data={"tenant": 1, "plan": "a"})
        same = await say(rt, "b", "steer", data={"plan": "a", "tenant": 1})
        other = await say(rt, "c", "steer", data={"plan": "a", "tenant": True})
        assert [(await each.result()).joined for each in (same, other)] == [first.id, None]


async def test_a_steer_that_finds_the_mailbox_full_takes_the_next_turn():
    async with virtual_runtime(**desk(roles={"desk": Role(tools=[stall], mailbox=1)})) as rt:
        first = await say(rt, "stall")
        await asyncio.sleep(2)
        runs = first, await say(rt, "b", "steer"), await say(rt, "c", "steer")
        assert await outputs(*runs) == ["stall b", "stall b", "stall b c"]


async def test_a_steer_reaches_a_team_and_is_remembered_with_its_turn():
    async with virtual_runtime(**desk(teams={"pair": Team(roles=["desk", "other"], policy="first")})) as rt:
        runs = [await say(rt, text, "steer", role=None, team="pair") for text in "ab"]
        assert await outputs(*runs, await say(rt, "c")) == ["a b", "a b", "a b c"]


async def ask_name(task: str, ctx: Context) -> str:
    return f"{task} {await ctx.receive(prompt='Who?')}" if task == "ask" else await ctx.step(look)


async def plain(task: str) -> str:
    await asyncio.sleep(1)
    return task


async def test_a_steer_answers_a_workflows_question_and_waits_for_code_that_reads_nothing():
    async with virtual_runtime(roles={"desk": Role(body=ask_name), "other": Role(body=plain)}) as rt:
        first = await say(rt, "ask")
        await asyncio.sleep(DAY)
        assert await outputs(await say(rt, "Ann", "steer"), first) == ["ask Ann"] * 2
        deaf, steer = await say(rt, "work"), await say(rt, "again", "steer")
        assert [(await each.result()).joined for each in (deaf, steer)] == [None, None]
        assert await outputs(*[await say(rt, text, "steer", role="other") for text in "ab"]) == ["a", "b"]


# Interrupting


@pytest.mark.parametrize("role", ["desk", "other"])
async def test_an_interrupt_keeps_the_task_and_its_finished_tool_results(role):
    model = ScriptedModel([[tool_call("look"), tool_call("stall")], "done"])
    async with virtual_runtime(model=model, roles=ROLES) as rt:
        first = await say(rt, "Book Monday")
        await asyncio.sleep(2)
        second = await say(rt, "No, Tuesday", "interrupt", role=role)
        assert await outputs(second) == ["done"]
        result = await first.result()
        assert (result.status, result.error.message) == ("cancelled", f"run {second.id} interrupted it")
    assert_valid(model.requests)
    assert heard(model.requests[1]) == ["Book Monday", "No, Tuesday"]
    shown = "\n".join(each.text for each in model.requests[1].messages)
    assert (shown.count("seat 7 is free"), shown.count("was interrupted by"), "late" in shown.split()) == (1, 1, False)


async def test_an_interrupt_keeps_what_a_subagents_tools_found():
    script = [tool_call("task", description="go", subagent_type="desk"), tool_call("look"), hang(), "done"]
    async with virtual_runtime(model=(model := ScriptedModel(script)), roles=ROLES) as rt:
        await say(rt, "a", role="lead")
        await asyncio.sleep(2)
        await outputs(await say(rt, "b", "interrupt", role="lead"))
    assert "desk/0 called look({}): seat 7 is free" in model.requests[-1].messages[-2].text


@pytest.mark.parametrize("wait", [0, 100])
async def test_an_interrupt_ends_parked_and_queued_runs_too_and_loses_no_message(wait):
    async with virtual_runtime(**(options := desk())) as rt:
        runs = [await say(rt, "refund")]
        await asyncio.sleep(2)
        runs += [await say(rt, "b", "steer"), await say(rt, "c")]
        await asyncio.sleep(wait)
        assert await outputs(await say(rt, "d", "interrupt")) == ["refund b c d"]
        assert [(await run.result()).status for run in runs] == ["cancelled"] * 3
        assert len(options["model"].requests) == 2


# Approvals


@pytest.mark.parametrize("how", ["send", "steer", "queue"])
@pytest.mark.parametrize("wait", [2, 100])
async def test_a_message_is_flagged_beside_an_approval(how, wait):
    async with virtual_runtime(**desk()) as rt:
        first = await say(rt, "refund")
        await asyncio.sleep(wait)
        assert (await first.report()).unread == ()
        with rt.events(["approval_flagged"], run=first.id) as events:
            sent = await (first.send("Cancel that") if how == "send" else say(rt, "Cancel that", how))
            assert (await anext(events)).data["unread"] == 1
        for _ in ("in memory", "parked"):
            for result in (await first.report(), await rt.tree.sessions.result(first.id)):
                assert [(each.text, each.run) for each in result.unread] == [("Cancel that", sent and sent.id)]
            assert [row["unread"] for row in await dump(rt, run=first.id)] == [1]
            await asyncio.sleep(100)


async def test_an_approval_that_is_asked_for_later_is_flagged_too():
    async with virtual_runtime(**desk()) as rt:
        with rt.events(["approval_requested", "approval_flagged"]) as events:
            await say(rt, "refund"), await say(rt, "Cancel that")
            assert [(await anext(events)).type for _ in range(2)] == ["approval_requested", "approval_flagged"]


# Crashes


async def converse(rt, how):
    """Safe to repeat, as a client does that has lost its answer."""
    runs = [await say(rt, "look", id="a")]
    await asyncio.sleep(1.5)
    runs += [await say(rt, "b", how, id="b"), await say(rt, "c", id="c")]
    return await outputs(*runs)


def kill_actors(role):
    return lambda rt, _: kill(rt, role)


FAULTS = {"die": lambda _, journal: journal.die(), "coordinators": kill_actors("_run"), "lease": kill_actors("_state")}


@pytest.mark.slow
@pytest.mark.parametrize("how", ["steer", "interrupt"])
@pytest.mark.parametrize("kind", FAULTS)
async def test_each_message_is_taken_once_and_in_order_after_a_crash_at_any_write(how, kind):
    for at in range(1, 100):
        async with storage() as journal:
            faulty = FaultyJournal(journal, at, lambda it: FAULTS[kind](rt, it))
            async with runtime_on(faulty, **desk()) as rt:
                waits = [asyncio.ensure_future(each) for each in (converse(rt, how), faulty.dead.wait())]
                await asyncio.wait(waits, return_when="FIRST_COMPLETED")
                for each in waits:
                    each.cancel()
            async with runtime_on(FaultyJournal(journal), **desk()) as rt:
                assert (await converse(rt, how))[1:] == ["look b", "look b c"], at
                assert await journal.value("s", "queue") is None
        if not faulty.struck:
            break
    assert 10 < at < 99
