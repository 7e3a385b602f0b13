"""A call that waits for its place begins after no cancel or lost lease, and is not lost to a stop."""

import asyncio
import itertools
import time
from pathlib import Path

import pytest

from registry import Key
from runtime import Role, tool
from runtime._clock import Clock
from runtime._runtime import HostedRuntime
from runtime.testing import ScriptedModel, tool_call
from runtime.tools import McpSettings
from runtime.tools._processes import ProcessPool
from runtime.tools._threads import ThreadPool
from tests.support.agents import results_in, task_of
from tests.support.faults import FaultyJournal, runtime_on, storage
from tests.support.waiting import until
from tests.tools.test_mcp import SERVER

PLACES = ["thread", "process", pytest.param("mcp", marks=pytest.mark.slow)]


def hold(folder: str, name: str):
    with Path(folder, "effects").open("a") as effects:
        print(name, file=effects)
    while not Path(folder, "go").exists():
        time.sleep(0.01)
    return "held"


class Queue:
    """Four runs, whose calls want the one place that there is."""

    def __init__(self, place, folder):
        def respond(request):
            name = request.tools[0].name
            return (results_in(request) or [tool_call(name, folder=str(folder), name=task_of(request))])[0]

        self.folder = folder
        self.model = ScriptedModel(respond)
        tools = {"thread": hold, "process": tool(hold, isolate="process"), "mcp": "desk.hold"}
        mcp = {"desk": McpSettings(command=SERVER, concurrency=1)} if place == "mcp" else {}
        self.options = {"model": self.model, "roles": {"clerk": Role(tools=[tools[place]])}, "mcp": mcp}
        (folder / "effects").touch()

    async def fill(self, rt):
        runs = [await rt.submit("a", role="clerk", id="a", session="a")]
        await until(self.effects)
        runs += [await rt.submit(name, role="clerk", id=name, session=name) for name in "bcd"]
        await until(lambda: [each.status for each in rt.registry.snapshots(role="clerk")] == ["tool"] * 4)
        return runs

    def go(self):
        (self.folder / "go").touch()

    def effects(self):
        return sorted((self.folder / "effects").read_text().split())


@pytest.fixture(params=PLACES)
def queue(request, tmp_path, monkeypatch):
    for pool in (ThreadPool, ProcessPool):
        monkeypatch.setattr(pool, "size", 1)
    queue = Queue(request.param, tmp_path)
    yield queue
    queue.go()


@pytest.mark.slow
async def test_queued_calls_do_not_begin_during_a_stop_and_run_after_the_restart(queue, tmp_path):
    async def go_once_draining():
        await until(lambda: drain.begun)
        queue.go()

    async with HostedRuntime(state_dir=tmp_path / "state", **queue.options) as rt:
        await queue.fill(rt)
        drain, going = rt.tree.services.drain, asyncio.create_task(go_once_draining())
    await going
    assert queue.effects() == ["a"]
    async with HostedRuntime(state_dir=tmp_path / "state", **queue.options) as rt:
        assert [(await (await rt.attach(id)).result()).output for id in "abcd"] == ["held"] * 4
    assert queue.effects() == list("abcd")


async def test_a_queued_call_does_not_begin_once_its_run_is_cancelled_or_its_session_is_anothers(queue):
    async with HostedRuntime(**queue.options) as rt:
        _, cancelled, _, last = await queue.fill(rt)
        await cancelled.cancel()
        journal = rt.tree.services.journal
        await journal.release(rt.tree.sessions.directory.sessions["c"].store.lease)
        await journal.open_session("c", "another")
        queue.go()
        assert (await last.result()).output == "held"
    assert queue.effects() == ["a", "d"]


class AfterIntent(FaultyJournal):
    """Awaits `then(lease)` between the commit of a call's intent and the news of it."""

    def __init__(self, journal, then):
        super().__init__(journal)
        self._then = then

    def commit(self, lease, *writes):
        committed = super().commit(lease, *writes)
        is_intent = any('"intended"' in str(getattr(each, "data", "")) for each in writes)
        return self._follow(committed, lease) if is_intent else committed

    async def _follow(self, committed, lease):
        await committed
        await self._then(lease)


def paying(effects, calls):
    async def pay():
        effects.append("paid")

    model = ScriptedModel(lambda request: "done" if results_in(request) else [tool_call("pay")] * calls)
    return {"model": model, "roles": {"clerk": Role(tools=[pay])}}


@pytest.mark.virtual_time
@pytest.mark.parametrize("calls", [1, 2])
async def test_no_call_begins_after_a_cancel_at_any_turn_of_the_loop(calls):
    def cancel(turns_left):
        if turns_left:
            asyncio.get_running_loop().call_soon(cancel, turns_left - 1)
        elif "cancelled" not in effects:
            effects.append("cancelled")
            rt.tree.sessions.directory.runs[run.id].halt("cancelled", "no")

    async def cancel_soon(lease):
        cancel(turns)

    effects = []
    async with storage() as journal, runtime_on(AfterIntent(journal, cancel_soon), **paying(effects, calls)) as rt:
        for turns in itertools.count():  # noqa: B007
            effects.clear()
            run = await rt.submit("go", role="clerk")
            await run.result()
            assert effects[-1] == "cancelled"
            if effects.count("paid") == calls:
                break


class PausedClock(Clock):
    def __init__(self):
        super().__init__()
        self.pauses = []

    def now(self):
        return self.wall() + sum(self.pauses)


@pytest.mark.virtual_time
@pytest.mark.parametrize("taken", [True, False])
async def test_after_a_pause_past_the_lease_a_call_with_an_intent_begins_only_if_the_session_is_still_ours(taken):
    async def pause(lease):
        clock.pauses.append(60)
        if taken:
            await journal.release(lease)
            await journal.open_session(lease.session, "another")

    clock, effects = PausedClock(), []
    async with storage() as journal, runtime_on(AfterIntent(journal, pause), clock=clock, **paying(effects, 1)) as rt:
        await rt.submit("go", role="clerk", session="s")
        await asyncio.sleep(10)
        assert (clock.pauses, effects) == ([60], [] if taken else ["paid"])
        assert Key("s", "clerk", 0) not in rt.registry


@pytest.mark.virtual_time
@pytest.mark.parametrize("taken", [True, False])
async def test_after_a_pause_past_the_lease_a_queued_request_is_sent_only_if_the_session_is_still_ours(taken):
    async def pause(ticket, waiting):
        permit = await acquire(ticket, waiting)
        clock.pauses.append(60)
        if taken:
            await journal.release(rt.tree.sessions.directory.sessions["s"].store.lease)
            await journal.open_session("s", "another")
        return permit

    clock, model = PausedClock(), ScriptedModel(["done"])
    options = {"clock": clock, "model": model, "roles": {"clerk": Role()}}
    async with storage() as journal, runtime_on(FaultyJournal(journal), **options) as rt:
        admission = rt.tree.services.providers.admission
        acquire, admission.acquire = admission.acquire, pause
        await rt.submit("go", role="clerk", session="s")
        await asyncio.sleep(10)
        assert (clock.pauses, len(model.requests)) == ([60], 0 if taken else 1)
        assert Key("s", "clerk", 0) not in rt.registry
