"""A subscription to a run hears of it wherever it is."""

import asyncio
import re
import subprocess
from contextlib import ExitStack

import aiohttp
import pytest

from runtime import Limits
from runtime.control import operations as ops
from runtime.testing import ScriptedModel, hang
from tests.replicas.rig import fleet_on, name_of, owner_of, replicas_of, take_session
from tests.replicas.shop import Shop, start
from tests.support.agents import waiting
from tests.support.cli import Project
from tests.support.waiting import until

ASKS = ["model_started", "model_finished", "approval_requested"]
PAYS = ["tool_started", "tool_finished"]
ANSWERS = ["model_started", "text", "model_finished", "agent_finished", "run_finished"]
WHOLE = ["run_accepted", "agent_started", *ASKS, *PAYS, *ASKS, *PAYS, *ANSWERS]


@pytest.fixture
def shop():
    return Shop()


class Heard:
    """Reads events as they come, as JSON."""

    def __init__(self, events):
        self.events = []
        self.ended = asyncio.create_task(self._read(events))

    async def _read(self, events):
        async for event in events:
            self.events.append(event if isinstance(event, dict) else event.to_json())

    @property
    def types(self):
        """With a reply's chunks as one."""
        types = [event["type"] for event in self.events]
        return [each for n, each in enumerate(types) if each != "text" or types[n - 1 : n] != ["text"]]

    @property
    def text(self):
        return "".join(event["data"]["text"] for event in self.events if event["type"] == "text")

    async def wait_asked(self, times):
        await until(lambda: self.types.count("approval_requested") >= times)


async def test_a_replica_that_lacks_the_run_hears_it_from_now_on_with_what_waits_for_a_person(fleet, shop):
    a, b = await start(fleet, shop, "a", "b")
    await take_session(a, "s")
    run = await b.attach((await a.submit("refund twice", role="clerk", session="s")).id)
    await waiting(run)
    heard, only_the_end = Heard(run.events()), Heard(run.events(["run_finished"]))
    async with asyncio.timeout(4):  # sooner than a poll
        for times in (1, 2):
            await heard.wait_asked(times)
            await run.approve()
        await asyncio.gather(heard.ended, only_the_end.ended)
    assert heard.types == ["approval_requested", *PAYS, *ASKS, *PAYS, *ANSWERS]
    assert (heard.text, {event["seq"] for event in heard.events}) == ("both refunded", {None})
    assert only_the_end.types == ["run_finished"]
    assert not replicas_of(b).watches._watchers


async def test_the_control_api_follows_a_run_that_is_then_submitted_for_anothers_session(fleet, shop):
    a, b = await start(fleet, shop, "a", "b")
    await take_session(a, "s")
    async with b.tree.operations.follow(ops.Events(run="turn")) as events, asyncio.timeout(4):
        heard = Heard(events)
        await b.submit("again", role="clerk", session="s", id="turn")
        await heard.ended
    assert (heard.types, heard.text) == (["run_accepted", "agent_started", *ANSWERS], "a: again")


@pytest.mark.parametrize("was_alone", [True, False])
async def test_each_event_comes_once_as_a_run_moves_away_from_its_subscriber(fleet, shop, was_alone):
    a, *others = await start(fleet, shop, *"ab"[: 1 if was_alone else 2])
    await take_session(a, "s")
    run = await a.submit("refund twice", role="clerk", session="s")
    heard = Heard(a.events(run=run.id))
    await heard.wait_asked(1)
    (b,) = others or await start(fleet, shop, "b")
    await a.drain()
    await run.approve()
    await heard.wait_asked(2)
    assert await owner_of(a, "s") == name_of(b)
    await run.approve()
    await heard.ended
    assert (heard.types, heard.text) == (WHOLE[1:], "both refunded")


def answer_late(journal):
    commit = journal.commit

    async def later(committed):
        await asyncio.sleep(0.05)
        await committed

    journal.commit = lambda *args: asyncio.ensure_future(later(commit(*args)))


@pytest.mark.parametrize("slow_journal", [False, True])
async def test_an_agent_starts_once_however_soon_after_its_run_a_drain_begins(virtual_fleet, shop, slow_journal):
    await start(virtual_fleet, shop, "other")
    for turns in range(0, 30, 2):
        (a,) = await start(virtual_fleet, shop, "a")
        if slow_journal:
            answer_late(a.tree.services.journal)
        heard = Heard(a.events(run=(await a.submit("hi", role="clerk")).id))
        for _ in range(turns):
            await asyncio.sleep(0)
        await a.drain()
        await heard.ended
        assert [heard.types.count(each) for each in ("agent_started", "text", "run_finished")] == [1, 1, 1], turns
        await virtual_fleet.stop(a)


@pytest.mark.parametrize("end", ["stop", "kill"])
async def test_each_event_comes_once_as_a_run_moves_to_its_subscriber(virtual_fleet, shop, end):
    a, b = await start(virtual_fleet, shop, "a", "b")
    heard = Heard(b.events(run="r"))
    await a.submit("refund twice", role="clerk", session="s", id="r")
    await heard.wait_asked(1)
    await getattr(virtual_fleet, end)(a)
    await asyncio.sleep(2 * virtual_fleet.lease)
    run = await b.attach("r")
    for times in (1, 2):
        await heard.wait_asked(times)
        await run.approve()
    await heard.ended
    assert (heard.types, heard.text, shop.effects) == (WHOLE, "both refunded", [("b", 1), ("b", 2)])


@pytest.mark.parametrize("ends_there", [True, False])
async def test_a_replica_that_was_cut_off_takes_back_its_half_reply_and_tells_what_it_missed(
    virtual_fleet, shop, ends_there
):
    model = ScriptedModel([hang(after="Half of"), "both refunded"])
    a = await virtual_fleet.start(**shop.options("a") | {"model": model})
    (b,) = await start(virtual_fleet, shop, "b")
    run = await a.submit("refund twice", role="clerk", session="s")
    heard, replicas, back = Heard(a.events(run=run.id)), replicas_of(a), asyncio.Event()
    await until(lambda: heard.text == "Half of")
    renew = replicas.renew

    async def cut_off():
        await back.wait()
        return await renew()

    replicas.renew = cut_off
    await asyncio.sleep(2 * virtual_fleet.lease)
    for _ in range(2 if ends_there else 1):
        await (await b.attach(run.id)).approve()
        await asyncio.sleep(1)
    await virtual_fleet.stop(b)
    back.set()
    await heard.wait_asked(2)
    if not ends_there:
        await run.approve()
    await heard.ended
    assert heard.types == ["agent_started", "model_started", "text", "reset", *WHOLE[2:]]
    assert heard.text == "Half ofboth refunded"


async def test_a_run_ends_for_its_subscriber_when_a_replica_came_and_went_between_heartbeats(virtual_fleet, shop):
    (a,) = await start(virtual_fleet, shop, "a", limits=Limits(session_idle=1))
    run = await a.submit("1000", role="nap", session="s")
    heard = Heard(run.events(["run_finished"]))
    await asyncio.sleep(6)
    assert await owner_of(a, "s") is None
    replicas_of(a).heartbeat_now = lambda: None
    virtual_fleet._lives, lives = {}, virtual_fleet._lives  # so that the start does not wait for a to hear of it
    (b,) = await start(virtual_fleet, shop, "b", resume=False)
    virtual_fleet._lives |= lives
    await (await b.attach(run.id)).cancel()
    await virtual_fleet.stop(b)
    await heard.ended
    assert heard.events[0]["data"]["status"] == "cancelled"


async def test_a_subscription_ends_when_its_session_is_forgotten_elsewhere_or_its_runtime_stops(virtual_fleet, shop):
    a, b = await start(virtual_fleet, shop, "a", "b")
    runs = [await b.attach((await a.submit("1", role="collect", session=name)).id) for name in ("gone", "kept")]
    gone, kept = (Heard(run.events()) for run in runs)
    await asyncio.sleep(1)
    await a.forget("gone")
    await gone.ended
    assert not kept.ended.done()
    await virtual_fleet.stop(b)
    await kept.ended


async def test_a_slow_subscriber_keeps_its_bound_and_the_end(virtual_fleet, shop):
    a, b = await start(virtual_fleet, shop, "a", "b")
    with b.events(run="r", max_queue=2) as dropping, b.events(run="r", max_queue=2, drop_strategy="block") as blocking:
        await a.run("hi", role="clerk", id="r")
        await asyncio.sleep(1)
        assert [event.type async for event in dropping] == ["gap", *ANSWERS[-3:]]
        assert [event.type async for event in blocking if event.type != "text"][-3:] == ANSWERS[-3:]


@pytest.mark.postgres
@pytest.mark.timeout(180)
async def test_the_commands_tell_of_approvals_and_end_when_they_reach_a_replica_that_lacks_the_run(
    url, shop, tmp_path, monkeypatch
):
    monkeypatch.setenv("JOURNAL_URL", url)
    project = Project(tmp_path)
    project.configure(None, '[journal]\nurl_env = "JOURNAL_URL"')
    batch = project.write("tasks.jsonl", '{"task": "refund twice", "session": "batch"}\n')
    async with fleet_on(url, lease=600) as fleet:
        owner = await fleet.start(**shop.options("owner"))
        reached = await fleet.start(state_dir=project.state_dir, **shop.options("reached"))
        for session in ("run", "chat", "batch", "events"):
            await take_session(owner, session)
            await owner.submit("1", role="collect", session=session)  # so that it keeps the session
        await owner.submit("refund twice", role="clerk", session="events", id="followed")
        with ExitStack() as stack:
            commands = {
                "run": ("run", "refund twice", "--role", "clerk", "--session", "run"),
                "chat": ("chat", "--role", "clerk", "--session", "chat"),
                "batch": ("batch", batch, "--role", "clerk"),
                "events": ("events", "--run", "followed", "--follow"),
            }
            for session, arguments in commands.items():
                command = stack.enter_context(project.start(*arguments, stdin=subprocess.PIPE))
                command.popen.stdin.write(b"refund twice\n" if session == "chat" else b"")
                command.popen.stdin.close()
                for amount in (1, 2):
                    asked = re.compile(f"amount\\W+{amount}")
                    while not asked.search(command.out + command.err):
                        assert command.popen.poll() is None, command.err
                        await asyncio.sleep(0.02)
                    await (await reached.runs(session=session))[0].approve()
                ended = await asyncio.to_thread(command.wait)
                assert (ended.status, len(asked.findall(ended.out + ended.err))) == (0, 1), ended
                assert ("run_finished" if session == "events" else "both refunded") in ended.out
    assert {name for name, _ in shop.effects} == {"owner"}


@pytest.mark.postgres
async def test_the_openai_route_streams_the_answer_of_a_run_that_goes_to_another_replica(url, shop, tmp_path):
    async with fleet_on(url, lease=600) as fleet:
        await fleet.start(**shop.options("other"))
        reached = await fleet.start(state_dir=tmp_path, **shop.options("reached"))
        await reached.drain()
        [socket] = tmp_path.glob("control-*.sock")
        body = {"model": "clerk", "messages": [{"role": "user", "content": "hi"}], "stream": True}
        async with aiohttp.ClientSession(connector=aiohttp.UnixConnector(str(socket))) as http:
            stream = await (await http.post("http://localhost/v1/chat/completions", json=body)).text()
    assert "other: hi" in stream
    assert stream.endswith("data: [DONE]\n\n")
