"""Following events, over the socket and as server-sent events."""

import asyncio
import json
import socket
from urllib.parse import urlsplit

import pytest

from runtime.control import operations as ops
from runtime.control._http import _wire
from runtime.errors import UsageError
from runtime.events import Event
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("deployment")


@pytest.fixture(params=["socket", "in process"])
def operations(request, live):
    return live.client if request.param == "socket" else live.rt._tree.operations


async def test_a_run_can_be_followed_from_before_it_is_submitted_to_its_end(operations):
    async with operations.follow(ops.Events(run="r")) as feed:
        await operations.perform(ops.Submit("other", role="writer"))
        await operations.perform(ops.Submit("hello", role="writer", id="r"))
        events = [event async for event in feed]
    assert (events[0]["type"], events[-1]["type"]) == ("run_accepted", "run_finished")
    assert "".join(event["data"]["text"] for event in events if event["type"] == "text") == "answer to hello"


async def test_following_a_finished_run_gives_its_end_at_once(operations, live):
    await live.rt.ask("writer", "hello", id="r")
    async with operations.follow(ops.Events(run="r")) as feed:
        [event] = [event async for event in feed]
    assert (event["type"], event["data"]["status"]) == ("run_finished", "completed")
    assert event["data"]["output"] == "answer to hello"
    assert event["data"]["seconds"] >= 0


async def test_filters_apply_to_events_past_and_to_come(operations, live):
    wanted = ops.Events(key="a/b/critic/0", types=["agent_finished"])
    async with operations.follow(wanted) as feed:
        for session, role in (("other", "critic"), ("a/b", "writer"), ("a/b", "critic")):
            await live.rt.ask(role, "hello", session=session)
        event = await anext(feed)
    assert (event["key"], event["type"]) == ("a/b/critic/0", "agent_finished")
    assert await operations.perform(wanted) == {"events": [event]}
    latest = (await operations.perform(ops.Events(session="other", limit=1)))["events"]
    assert [event["type"] for event in latest] == ["run_finished"]


async def test_an_unknown_type_is_refused_with_a_suggestion(operations):
    with pytest.raises(UsageError, match="did you mean 'text'"):
        async with operations.follow(ops.Events(types=["txet"])):
            pass


async def test_server_sent_events_keep_alive_and_end_with_their_run(live, monkeypatch):
    monkeypatch.setattr(_wire, "KEEP_ALIVE", 0.01)
    response = await live.http.get("/api/follow?run=r&types=text,run_finished")
    assert response.content_type == "text/event-stream"
    assert await response.content.readline() == b": waiting\n"
    await live.perform(ops.Submit("two\n\ndata: lines", role="writer", id="r"))
    events = [json.loads(line[6:]) async for line in response.content if line.startswith(b"data: ")]
    assert "".join(event["data"]["text"] for event in events[:-1]) == "answer to two\n\ndata: lines"
    assert events[-1]["type"] == "run_finished"


async def test_a_subscriber_that_stops_reading_holds_nobody_up_and_later_learns_what_it_lost(live):
    bus, sent = live.rt._bus, 30_000
    stalled = socket.create_connection(("127.0.0.1", urlsplit(live.url).port))
    stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
    reader, writer = await asyncio.open_connection(sock=stalled)
    writer.write(f"GET /api/follow?run=r HTTP/1.0\r\nAuthorization: Bearer {live.token}\r\n\r\n".encode())
    await reader.readuntil(b"\r\n\r\n")

    for number in range(sent):
        await bus.publish(Event("text", run="r", data={"text": "x" * 2000}))
        if number % 100 == 0:
            await asyncio.sleep(0.001)
    assert await live.rt.ask("writer", "hello") == "answer to hello"
    bus.publish_nowait(Event("run_finished", run="r", data={"status": "completed", "seconds": 1}))

    events = [json.loads(line[6:]) async for line in reader if line.startswith(b"data: ")]
    writer.close()
    kept = sum(event["type"] == "text" for event in events)
    assert kept + sum(event["data"]["lost"] for event in events if event["type"] == "gap") == sent
    assert kept < 6000  # the subscription's 1,000, one batch, and what the kernel's buffers hold
    assert events[-1]["type"] == "run_finished"


async def test_a_subscriber_that_hangs_up_is_forgotten(live):
    async with live.client.follow(ops.Events()):
        assert live.rt._bus.wants("text")

    async def unwanted():
        return not live.rt._bus.wants("text")

    await until(unwanted)
