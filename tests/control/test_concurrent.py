"""Requests that arrive together have the effect that they would have one by one."""

import asyncio
from collections import Counter

import pytest

from runtime import Limits
from runtime.control import operations as ops
from runtime.errors import BeamtreeError
from tests.control.harness import serving

pytestmark = pytest.mark.usefixtures("deployment")


async def together(live, operations):
    """Each one's answer, or the kind of its refusal."""

    async def perform(operation):
        try:
            return await live.perform(operation)
        except BeamtreeError as error:
            return error.kind

    return await asyncio.gather(*map(perform, operations))


async def test_one_id_submitted_many_times_at_once_is_one_run_in_one_place(live):
    ids = [f"r{n}" for n in range(10)]
    async with live.client.follow(ops.Events(types=["run_accepted", "agent_started"])) as feed:
        accepted = await together(live, [ops.Submit("hang", role="writer", id=id) for id in ids for _ in range(4)])
        events = [await anext(feed) for _ in range(20)]
    assert len({(each["id"], each["session"]) for each in accepted}) == 10
    assert len({(event["run"], event["data"].get("worker")) for event in events}) == 10
    assert Counter(event["type"] for event in events) == {"run_accepted": 10, "agent_started": 10}


async def test_a_run_that_is_submitted_again_answers_as_the_first_submitter_would_hear(live):
    await live.perform(ops.Submit("work", role="mailer", id="r"))
    await live.perform(ops.Submit("hang", role="writer"))
    async with live.client.follow(ops.Events(run="r")) as feed:
        while (await live.perform(ops.Show("r")))["status"] != "waiting":
            await asyncio.sleep(0.01)
        again = await together(live, [ops.Submit("work", role="mailer", id="r")] * 4)
        await live.perform(ops.Approve("r"))
        assert [event["type"] async for event in feed].count("run_finished") == 1
    assert {each["status"] for each in again} == {"waiting"}


async def test_of_two_sessions_that_claim_one_id_at_once_exactly_one_gets_it(live):
    claims = [ops.Submit("hello", role="writer", id=f"r{n}", session=f"{side}{n}") for n in range(10) for side in "ab"]
    answers = await together(live, claims)
    assert [pair.count("id_taken") for pair in zip(answers[::2], answers[1::2], strict=True)] == [1] * 10
    results = await together(live, [ops.Wait(f"r{n}") for n in range(10)])
    assert ({each["status"] for each in results}, len(live.model.requests)) == ({"completed"}, 10)


async def test_turns_that_are_sent_together_to_a_new_session_are_remembered_in_their_order(live):
    turns = [f"turn {n}" for n in range(20)]
    await together(live, [ops.Submit(turn, role="writer", session="s", id=turn) for turn in turns])
    await together(live, map(ops.Wait, turns))
    await live.rt.ask("writer", "last", session="s")
    assert [each.text for each in live.model.requests[-1].messages if each.role == "user"] == [*turns, "last"]


@pytest.mark.parametrize("idle", [30, 0], ids=["in memory", "parked"])
async def test_of_decisions_that_arrive_together_one_counts(tmp_path, idle):
    async with serving(tmp_path, limits=Limits(session_idle=idle)) as live:
        await live.perform(ops.Submit("work", role="mailer", session="s", id="r"))
        await live.actor("s/mailer/0", status="waiting", **({} if idle else {"parked": True}))
        answers = await together(live, [ops.Approve("r"), ops.Deny("r", reason="no")] * 4)
        [taken] = [each["message"] for each in answers if each != "not_waiting"]
        assert ("mail sent" in (await live.perform(ops.Wait("r")))["output"]) == taken.startswith("approved")


async def test_all_who_wait_for_a_run_or_cancel_it_get_the_same_result(live):
    await together(live, [ops.Submit("hang", role="writer", id=id) for id in "abcd"])
    answers = await together(live, [kind(id) for id in "abcd" for kind in (ops.Wait, ops.Cancel) * 3])
    assert answers == [answers[6 * n] for n in range(4) for _ in range(6)]
    assert {each["status"] for each in answers} == {"cancelled"}


async def test_messages_that_are_sent_together_are_read_in_their_order_until_the_mailbox_is_full(live):
    await live.perform(ops.Submit("work", role="mailer", session="s", id="r"))
    await live.actor("s/mailer/0", status="waiting")
    answers = await together(live, [ops.Steer("r", f"m{n}") for n in range(110)])
    assert answers == [{"message": "sent to 1 agent"}] * 100 + ["busy"] * 10
    await together(live, [ops.Approve("r"), ops.Wait("r")])
    heard = " ".join(each.text for each in live.model.requests[-1].messages[1:] if each.role == "user")
    assert heard.split() == [f"m{n}" for n in range(100)]


async def test_suppressions_that_arrive_together_for_a_session_that_sleeps_all_stand(live):
    roles = ["writer", "critic", "hanger", "mailer"]
    await together(live, [ops.Suppress("s", role) for role in roles])
    assert {each["target"] for each in (await live.actor("s/_state/0"))["suppressions"]} == set(roles)


async def test_no_run_is_stranded_while_its_session_opens_and_closes_under_all_kinds_of_request(tmp_path):
    async def client(session, name):
        for turn in range(8):
            submit = ops.Submit("hello", role="writer", session=session, id=f"{session}-{name}-{turn}")
            await live.perform(submit)
            others = [ops.Submit("hello", role="writer", id=submit.id), ops.Release(session, "critic")]
            await together(live, others)
            while (await live.perform(ops.Show(submit.id)))["status"] == "running":  # unlike a wait, it wakes nothing
                await asyncio.sleep(0.01)

    async with serving(tmp_path, limits=Limits(session_idle=0)) as live:
        await asyncio.gather(*(client(session, name) for session in "abc" for name in "xy"))
        assert Counter(run["status"] for run in (await live.perform(ops.Runs()))["runs"]) == {"completed": 48}
    assert len(live.model.requests) == 48


async def test_a_days_budget_holds_against_a_burst_of_http_requests(tmp_path):
    chat = {"model": "writer", "messages": [{"role": "user", "content": "hello"}]}
    async with serving(tmp_path, limits=Limits(steps_per_day=15)) as live:
        responses = await asyncio.gather(*(live.http.post("/v1/chat/completions", json=chat) for _ in range(40)))
        assert Counter(each.status for each in responses) == {200: 15, 502: 25}
    assert len(live.model.requests) == 15
