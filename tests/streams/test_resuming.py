"""A reader that leaves and comes back, in one process and on a cluster."""

import asyncio
import json

import pytest

from runtime import Role, Team, tool
from runtime.control import operations as ops
from runtime.errors import UsageError
from runtime.testing import ScriptedModel, fault, hang, tool_call
from tests.control.harness import serving
from tests.streams.screen import Screen, whole
from tests.support.agents import results_in, task_of
from tests.support.deployments import deployed
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("deployment")


@tool(approval=True)
async def refund() -> str:
    """Needs approval."""
    return "refunded"


def respond(request):
    if results_in(request):
        return f"It is {results_in(request)[-1]} now."
    if task_of(request) == "delegate":
        return ["I will ask.", tool_call("task", description="look", subagent_type="writer")]
    return ["One moment.", tool_call("refund")] if task_of(request) == "refund" else "Here is what I found."


ROLES = {"clerk": Role(tools=[f"{__name__}:refund"]), "boss": Role(can_delegate=True)}


async def test_a_live_reader_and_a_later_one_get_the_same_events_and_the_same_text(tmp_path):
    team = Team(roles=["boss", "critic"])
    async with deployed(state_dir=tmp_path, model=ScriptedModel(respond), roles=ROLES) as rt:
        run = await rt.submit("delegate", team=team)
        live, later = await whole(run), await whole(run)
        report = await run.report()
    assert live.numbered == later.numbered
    assert live.replies == later.replies
    assert (live.events[0].type, live.events[0].data) == ("run_accepted", {"team": "inline"})
    assert (live.events[-1].type, live.events[-1].data["status"]) == ("run_finished", "completed")
    assert {each.key for each in live.of("agent_finished")} == {each.key for each in report.agents}
    assert all(live.replies[each.id][-1] == each.output for each in report.agents)
    assert any(each.depth == 1 and each.data["parent_key"] for each in live.of("agent_started"))


async def test_a_reader_that_comes_back_gets_the_text_so_far_and_none_of_a_reply_that_was_cancelled(tmp_path):
    async with deployed(state_dir=tmp_path, model=ScriptedModel(hang(after="Let me think"))) as rt:
        run, screen = await rt.submit("hello", role="writer"), Screen()
        for _ in range(2):
            await screen.read(run, lambda event: event.type == "text" and screen.drafts["0"] == "Let me think")
        assert [each.data["reason"] for each in screen.of("reset")] == ["reconnected"]
        watcher = asyncio.create_task(whole(run))
        await run.cancel()
        assert await screen.read(run)
        assert (screen.drafts, screen.replies, (await watcher).drafts) == ({}, {}, {})


async def test_a_reply_that_is_retried_is_reset(tmp_path):
    seen = asyncio.Event()

    class Breaking(ScriptedModel):
        async def send(self, model, request, listener):
            if not seen.is_set():
                await listener.text("Wrong sta")
                await seen.wait()
            return await super().send(model, request, listener)

    async with deployed(state_dir=tmp_path, model=Breaking([fault("broken_stream"), "Right."])) as rt:
        screen = Screen()
        await screen.read(await rt.submit("hello", role="writer"), lambda event: event.type == "text" and seen.set())
    assert (screen.of("text")[0].data["text"], screen.replies) == ("Wrong sta", {"0": ["Right."]})


async def test_a_pending_approval_is_told_again_without_a_number_until_it_is_decided(tmp_path):
    async with deployed(state_dir=tmp_path, model=ScriptedModel(respond), roles=ROLES) as rt:
        run, screen = await rt.submit("refund", role="clerk"), Screen()
        for _ in range(2):
            await screen.read(run, lambda event: event.type == "approval_requested")
        await run.approve()
        await screen.read(run)
    first, again = screen.of("approval_requested")
    assert (first.data["name"], bool(first.seq), again.data, again.seq) == ("refund", True, first.data, None)
    assert [each.type for each in screen.numbered] == [
        *("run_accepted", "agent_started", "model_finished", "approval_requested", "approval_decided"),
        *("tool_started", "tool_finished", "model_finished", "agent_finished", "run_finished"),
    ]
    assert screen.replies == {"0": ["One moment.", "It is refunded now."]}


async def test_a_message_that_may_withdraw_an_approval_is_flagged_beside_it(tmp_path):
    async with deployed(state_dir=tmp_path, model=ScriptedModel(respond), roles=ROLES) as rt:
        run, screen = await rt.submit("refund", role="clerk", session="s"), Screen()
        await screen.read(run, lambda event: event.type == "approval_requested")
        await rt.submit("Cancel that refund.", role="clerk", session="s", on_busy="queue")
        for _ in range(2):
            await screen.read(run, lambda event: event.type == "approval_flagged")
    assert [(each.data["unread"], bool(each.seq)) for each in screen.of("approval_flagged")] == [(1, True), (1, False)]


async def _sse(response):
    """The id and the event of each message."""
    for block in (await response.text()).split("\n\n")[:-1]:
        fields = dict(line.split(": ", 1) for line in block.split("\n"))
        yield fields.get("id"), json.loads(fields["data"])


async def test_server_sent_events_have_ids_and_resume_from_the_last(tmp_path):
    async with serving(tmp_path) as live:
        await live.perform(ops.Submit("two\n\nid: 99", role="writer", id="r"))
        sent = [each async for each in _sse(await live.http.get("/api/follow?run=r&after=0"))]
        assert all(id == (event["seq"] and str(event["seq"])) for id, event in sent)
        numbered = [each for each in sent if each[0]]
        response = await live.http.get("/api/follow?run=r&after=0", headers={"Last-Event-ID": numbered[1][0]})
        rest = [each async for each in _sse(response)]
        assert [each for each in rest if each[0]] == numbered[2:]
        assert [event["data"] for _, event in rest if event["type"] == "text"] == [{"text": "answer to two\n\nid: 99"}]

        page = (await live.perform(ops.Events(run="r", after=1, limit=2)))["events"]
        assert [event for event in page if event["seq"]] == [event for _, event in numbered[1:3]]

        [(_, gap)] = [each async for each in _sse(await live.http.get("/api/follow?run=gone&after=7"))]
        assert (gap["type"], gap["data"]["reason"]) == ("gap", "removed")

        for query, last, cause in [
            ("run=r", "x", "Last-Event-ID"),
            ("", "1", "need a run"),
            ("run=r&after=-1", "", "-1"),
        ]:
            response = await live.http.get(f"/api/follow?{query}", headers={"Last-Event-ID": last})
            assert (response.status, cause in await response.text()) == (400, True)


async def test_a_reader_that_hangs_up_is_forgotten(tmp_path):
    async with serving(tmp_path) as live:
        await live.perform(ops.Submit("hang", role="writer", id="r"))
        async with live.client.follow(ops.Events(run="r", after=0, types=["text"])) as feed:
            assert (await anext(feed))["data"]["text"].startswith("think")
        await until(lambda: not live.rt._bus.progress.followers)


@pytest.mark.one_process
async def test_bad_arguments_are_refused_at_the_call():
    async with deployed(model=ScriptedModel("ok")) as rt:
        run = await rt.submit("hello", role="writer")
        for after in (-1, "", "1e3", 1.5, True, "٣"):
            with pytest.raises(UsageError, match="after must be an event's seq"):
                run.events(after=after)
        with pytest.raises(UsageError, match="did you mean 'text'"):
            run.events(["txet"], after=0)


async def test_a_reply_that_is_lost_with_its_session_or_its_worker_is_reset(tmp_path):
    script, screen = [hang(after="Lost"), "Kept."], Screen()
    async with deployed(state_dir=tmp_path, model=ScriptedModel(script)) as rt:
        reading = asyncio.create_task(screen.read(await rt.submit("hello", role="writer", session="s")))
        await until(lambda: screen.drafts.get("0") == "Lost")
        perform = rt._tree.operations.perform
        worker = (await perform(ops.Dump(session="s")))["actors"][0].get("worker")
        await perform(ops.Kill(f"_runtime/_worker/{worker[-1]}" if worker else "s/_session/0"))
        await reading
    assert screen.replies == {"0": ["Kept."]}
