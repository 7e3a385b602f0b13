"""What a stream takes from the journal: after crashes, for parked runs, and where something is gone."""

import asyncio
import json
import sqlite3
from collections import Counter
from contextlib import closing
from itertools import count
from pathlib import Path

import pytest
from pydantic import BaseModel

from registry import Key
from runtime import BeamtreeError, Context, DurableActor, Middleware, Role, Runtime, Team, tool
from runtime.config import Config
from runtime.journal import _pages
from runtime.model import Message, Reply, Usage
from runtime.testing import ScriptedModel, hang, tool_call
from tests.compatibility.killed import Office
from tests.streams.screen import Screen, whole
from tests.support.agents import results_in, task_of, tools_in
from tests.support.faults import FaultyJournal, kill, runtime_on, storage, virtual_runtime

virtual_time = pytest.mark.virtual_time


@tool(idempotent=True)
async def look() -> str:
    return "found"


@tool(approval=True)
async def pay(amount: int) -> str:
    return "paid"


async def refund(task: str, ctx: Context) -> str:
    await ctx.now()
    await ctx.step(look)
    await ctx.receive("manager", prompt="Refund?")
    return await ctx.step(pay, 7)


ROLES = {
    "clerk": Role(tools=[look]),
    "boss": Role(can_delegate=True, delegates=["clerk"]),
    "refund": Role(body=refund),
}


class SlowModel(ScriptedModel):
    """Its words take time, and differ in each attempt."""

    def __init__(self):
        super().__init__(self.respond)
        self.attempts = count()

    def respond(self, request):
        words = f"Attempt {next(self.attempts)} says this."
        if results_in(request) or not request.tools:
            return words
        delegates = "task" in tools_in(request)
        return [words, tool_call("task", description="go", subagent_type="clerk") if delegates else tool_call("look")]

    async def send(self, model, request, listener):
        class Slow:
            async def text(self, chunk):
                await listener.text(chunk)
                await asyncio.sleep(0.01)

        return await super().send(model, request, Slow())


PAIR = Team(roles=["boss", "clerk"])


@pytest.mark.slow
@virtual_time
@pytest.mark.parametrize("types", [None, ["text", "reset", "model_finished"]])
async def test_a_reader_may_leave_at_any_event_and_still_ends_with_exactly_what_was_committed(types):
    async with virtual_runtime(model=SlowModel(), roles=ROLES) as rt:
        for leaves_at in count(1):
            run, screen, seen = await rt.submit("go", team=PAIR), Screen(), count(1)
            if await screen.read(run, lambda _, seen=seen, n=leaves_at: next(seen) == n, types):
                break
            await asyncio.sleep(0.02 if leaves_at % 2 else 5)  # the reply may be under way still, or long finished
            await screen.read(run, types=types)
            await (expected := Screen()).read(run, types=types)
            assert (screen.numbered, screen.replies, screen.drafts) == (expected.numbered, expected.replies, {})
    assert leaves_at > 30


@virtual_time
@pytest.mark.parametrize("stored", [True, False])
async def test_a_number_means_the_same_after_a_crash_at_any_commit(stored):
    for at in count(2):
        options, screen = {"model": SlowModel(), "roles": ROLES}, Screen()
        async with storage() as journal:
            async with runtime_on(faulty := FaultyJournal(journal, at, stored=stored), **options) as rt:
                reading = asyncio.create_task(screen.read(await rt.submit("go", role="boss", id="r")))
                await asyncio.sleep(5)
                reading.cancel()
            if not faulty.struck:
                break
            async with runtime_on(FaultyJournal(journal), **options) as rt:
                await screen.read(run := await rt.attach("r"))
                expected, result = await whole(run), await run.result()
        assert (screen.numbered, screen.replies, screen.drafts) == (expected.numbered, expected.replies, {})
        assert screen.replies["0"][-1] == result.output
    assert at > 10


@virtual_time
async def test_the_text_of_an_agent_that_crashed_is_reset():
    async with virtual_runtime(model=ScriptedModel([hang(after="Lost"), "Kept."])) as rt:
        run, screen = await rt.submit("go", role="writer"), Screen()
        await screen.read(run, lambda event: event.data.get("text") == "Lost" and kill(rt, "writer"))
    assert screen.replies == {"0": ["Kept."]}
    assert [each.data["restarting"] for each in screen.of("agent_crashed")] == [True]


@virtual_time
async def test_a_reader_ends_with_the_committed_reply_where_that_is_not_the_streamed_one():
    class Revising:
        async def send(self, model, request, listener):
            await listener.text("first thoughts")
            await asyncio.sleep(1)
            return Reply(message=Message(role="assistant", text="final"), stop="end", usage=Usage(), model=model)

    async with virtual_runtime(model=Revising()) as rt:
        screen = await whole(await rt.submit("go", role="writer"))
    assert ([each.data for each in screen.of("reset")], screen.replies) == ([{"reason": "changed"}], {"0": ["final"]})


@virtual_time
@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("refuses", [False, True])
async def test_a_reader_ends_with_what_a_middleware_returned_and_sees_nothing_that_it_held_back(streams, refuses):
    class Guard(Middleware):
        async def model(self, ctx, request, next):
            await next(request)
            await asyncio.sleep(1)
            if refuses:
                raise BeamtreeError("impolite", "it may not be shown")
            return "Redacted."

    async def late(run):
        await asyncio.sleep(0.015)
        return await whole(run)

    Guard.streams = streams
    async with virtual_runtime(model=SlowModel(), middleware=[Guard()]) as rt:
        run = await rt.submit("go", role="writer")
        for screen in await asyncio.gather(whole(run), late(run)):
            assert (screen.replies, screen.drafts) == ({} if refuses else {"0": ["Redacted."]}, {})
            assert any("Attempt" in each.data["text"] for each in screen.of("text")) == streams


@virtual_time
async def test_a_parked_run_stays_parked_for_its_reader_and_its_question_is_told_after_a_restart():
    screen = Screen()
    async with storage() as journal:
        async with runtime_on(FaultyJournal(journal), roles=ROLES, model=SlowModel()) as rt:
            reading = asyncio.create_task(screen.read(await rt.submit("go", role="refund", id="r", session="s")))
            await asyncio.sleep(100)
            assert not rt.tree.sessions.directory.runs
            reading.cancel()
        async with runtime_on(faulty := FaultyJournal(journal), roles=ROLES, model=SlowModel()) as rt:
            reading = asyncio.create_task(screen.read(run := await rt.attach("r")))
            await asyncio.sleep(5)
            assert (rt.tree.sessions.directory.sessions, faulty.commits) == ({}, 0)
            assert [(x.data["prompt"], bool(x.seq)) for x in screen.of("question_asked")] == [
                ("Refund?", True),
                ("Refund?", False),
            ]
            await run.send(True, topic="manager")
            await asyncio.sleep(100)
            await run.approve(arguments={"amount": 5})
            await reading
    changed = [json.loads(screen.of(each)[0].data["arguments"]) for each in ("approval_decided", "tool_started")]
    assert changed == [{"amount": 5}] * 2
    assert [(each.type, each.data.get("name")) for each in screen.numbered[2:-2]] == [
        ("tool_finished", "look"),
        ("question_asked", None),
        ("question_closed", None),
        ("approval_requested", "pay"),
        ("approval_decided", None),
        ("tool_started", "pay"),
        ("tool_finished", "pay"),
    ]


@virtual_time
async def test_plans_lists_and_suppressions_are_those_that_a_subscriber_heard():
    def respond(request):
        if request.output_schema:
            return {"steps": [{"id": 1, "role": "writer", "task": "Write", "needs": []}]}
        if "write_todos" in tools_in(request) and not results_in(request):
            return tool_call("write_todos", todos=[{"id": 1, "content": "Think"}])
        return "[[SUPPRESS:@writer:enough]]" if task_of(request) == "pause" else "Done."

    types = ["plan", "todos", "suppression_created", "suppression_expired", "suppression_refused"]
    async with virtual_runtime(model=ScriptedModel(respond), roles={"chief": Role(level=40, can_delegate=True)}) as rt:
        told = []
        with rt.events(types) as subscription:
            for task, how in [("plan", {"plan": True}), *((task, {"role": "chief"}) for task in ("pause", "go", "on"))]:
                told += [event async for event in (await rt.submit(task, session="s", **how)).events(types, after=0)]
            rt._bus.close()
            heard = [event async for event in subscription]
    assert [(x.type, x.run, x.key, x.data) for x in told] == [(x.type, x.run, x.key, x.data) for x in heard]
    assert {each.type for each in told} == set(types[:4])


@virtual_time
async def test_a_slow_reader_loses_nothing_and_holds_nobody_up(monkeypatch):
    monkeypatch.setattr(_pages, "_PAGE_ROWS", 2)  # so that commits go in between the pages of a read
    model = ScriptedModel(lambda request: "Done." if results_in(request) else [tool_call("look")] * 3)
    async with virtual_runtime(model=model, roles=ROLES) as rt:
        run = await rt.submit("go", team=Team(roles=["clerk"] * 8))
        slow = run.events(after=0, max_queue=1)
        first, quick = await anext(slow), await whole(run)
        assert [first, *[event async for event in slow if event.seq]] == quick.numbered
    assert (len(quick.of("tool_finished")), quick.of("gap")) == (24, [])


@virtual_time
async def test_a_number_that_the_run_never_reached_gives_a_gap_and_then_the_run_from_its_start():
    async with virtual_runtime(model=ScriptedModel("ok")) as rt:
        screen = await whole(run := await rt.submit("go", role="writer"))
        assert [event async for event in run.events(after=str(screen.last))] == []
        gap, *rest = [event async for event in run.events(["run_accepted", "run_finished"], after=screen.last + 1)]
    assert (gap.type, gap.data) == ("gap", {"lost": None, "reason": "unknown_seq"})
    assert rest == [screen.events[0], screen.events[-1]]


@virtual_time
async def test_a_run_that_retention_has_removed_gives_a_gap():
    async with virtual_runtime(Config(journal={"max_age": "1m"}), model=ScriptedModel("ok")) as rt:
        await whole(run := await rt.submit("go", role="writer"))
        await asyncio.sleep(600)
        assert [(each.type, each.data["reason"]) async for each in run.events(after=2)] == [("gap", "removed")]


@pytest.mark.parametrize(
    ("harm", "reason"), [("UPDATE entries SET data = '{'", "unreadable"), ("DELETE FROM entries", "trimmed")]
)
async def test_an_entry_that_is_damaged_or_gone_gives_a_gap_in_its_place(tmp_path, harm, reason):
    async with Runtime(state_dir=tmp_path, model=ScriptedModel("ok")) as rt:
        await rt.ask("writer", "go", id="r")
        with closing(sqlite3.connect(tmp_path / "journal.sqlite3")) as db, db:
            db.execute(f"{harm} WHERE seq = 1")
        screen = await whole(await rt.attach("r"))
    assert [each.data.get("reason", each.type) for each in screen.events] == [
        *("run_accepted", "agent_started", reason, "agent_finished", "run_finished")
    ]


async def test_a_stream_ends_when_its_runtime_stops():
    async with Runtime(model=ScriptedModel(hang(after="So"))) as rt:
        events = (run := await rt.submit("go", role="writer")).events(["text"], after=0)
        await anext(events)
    assert [event async for event in events] == []
    with pytest.raises(BeamtreeError, match="has stopped"):
        await anext(run.events(after=0))


class Tally(BaseModel):
    count: int = 0


class Tallier(DurableActor[Tally]):
    async def add(self) -> None:
        await self.ctx.step(look)

    async def quit(self) -> None:
        self.end()


@virtual_time
async def test_a_durable_actors_stream_goes_on_as_it_drops_its_history_and_ends_with_it():
    async with virtual_runtime(model=SlowModel(), actors={"tally": Tallier}) as rt:
        await (actor := rt.actor(Key("s", "tally", 0), Tallier)).call(Tallier.add)
        reading = asyncio.create_task(whole(await rt.attach("_actor:s/tally/0")))
        for method in (Tallier.add, Tallier.add, Tallier.quit):
            await asyncio.sleep(100)
            await actor.call(method)
        screen = await asyncio.wait_for(reading, 100)
    assert (len(screen.of("tool_finished")), screen.events[-1].type) == (3, "run_finished")


async def test_runs_that_the_last_release_began_keep_their_numbers_as_they_go_on(tmp_path):
    with closing(sqlite3.connect(tmp_path / "journal.sqlite3")) as db:
        db.executescript((Path(__file__).parents[1] / "compatibility/journal-v1-killed.sql").read_text())
    async with Office(tmp_path, "second").rt as rt:
        for id in ("plan", "lead", "to-approve"):
            run, screen = await rt.attach(id), Screen()
            await screen.read(run, lambda event: event.type == "approval_requested")
            await run.approve()
            await screen.read(run)
            assert screen.numbered == (await whole(run)).numbered
            assert not screen.of("gap")
            ends = Counter(each.task for each in screen.of("agent_finished"))
            assert ends == {each.id: 1 for each in (await run.report()).agents}


@pytest.mark.postgres
async def test_a_runtime_follows_a_run_that_another_has_on_the_same_database(postgres):
    config, options = Config(journal={"url": postgres.new_database()}), {"model": SlowModel(), "roles": ROLES}
    async with Runtime(config, **options) as owner, Runtime(config, resume=False, **options) as other:
        run, screen = await owner.submit("go", role="refund"), Screen()
        await screen.read(run, lambda event: event.type == "question_asked")
        events = (await other.attach(run.id)).events(after=screen.last)
        screen.add(await anext(events))
        await run.cancel()
        async for event in events:
            screen.add(event)
        assert screen.numbered == (await whole(run)).numbered
