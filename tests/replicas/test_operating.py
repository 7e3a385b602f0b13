"""Replicas as an operator and a load balancer see them."""

import asyncio
import socket
from contextlib import suppress

import aiohttp
import pytest

from runtime import BeamtreeError, Runtime, UsageError
from runtime.cli._dump import dump_lines
from runtime.config import Config, HttpSettings
from runtime.control import Client, OfflineOperations
from runtime.control import operations as ops
from runtime.control._http import _listeners
from runtime.journal import JournalSettings
from tests.replicas.rig import fleet_on, name_of, owner_of
from tests.replicas.shop import Shop, now, start
from tests.support.agents import perform, waiting
from tests.support.waiting import until

AGENT = "s/clerk/0"


@pytest.fixture
def shop():
    return Shop()


async def refusal(operation):
    with pytest.raises(BeamtreeError) as raised:
        await operation
    return raised.value


async def test_any_replica_lists_the_others_and_has_the_owner_answer_for_a_session(fleet, shop):
    a, b = await start(fleet, shop, "a", "b")
    run = await a.submit("refund twice", role="clerk", session="s")
    await waiting(run)

    whole = await perform(b, ops.Dump())
    assert (whole["replica"], [each["name"] for each in whole["replicas"]]) == (name_of(b), [name_of(b), name_of(a)])
    assert "beamtree_replicas 2.0" in (await perform(b, ops.Metrics()))["text"]
    for wanted in (ops.Dump(session="s"), ops.Dump(run=run.id)):
        tree = await perform(b, wanted)
        [agent] = [each for each in tree["actors"] if each["key"] == AGENT]
        assert (tree["owner"], agent["replica"], agent["needs"]) == (name_of(a), name_of(a), "approval")
        assert f"Replica {name_of(a)} has " in "\n".join(dump_lines(tree, wanted))
    assert (await perform(a, ops.Dump(session="s")))["owner"] == name_of(a)
    assert (await perform(b, ops.Dump(session="unused")))["owner"] is None

    assert "approval" in (await perform(b, ops.Why(AGENT)))["cause"]
    assert (await perform(b, ops.Inspect(AGENT)))["actor"]["replica"] == name_of(a)
    assert (await refusal(perform(b, ops.Why("s/clerk/7")))).kind == "unknown_actor"
    assert name_of(a) in (await refusal(b.tree.operations.trace(ops.Trace(AGENT)).__aenter__())).message
    assert (await refusal(perform(b, ops.Kill(AGENT, run="another")))).kind == "not_working"
    with a.events(["agent_crashed"]) as crashes:
        assert (await perform(b, ops.Kill(AGENT)))["message"] == f"on replica {name_of(a)}: killed {AGENT}"
        assert (await anext(crashes)).key == AGENT
    assert "restarted" in (await perform(b, ops.Restart("s/_session/0")))["message"]


async def test_an_owner_that_is_silent_is_named_long_before_its_lease_ends(virtual_fleet, shop):
    a, b = await start(virtual_fleet, shop, "a", "b")
    await waiting(await a.submit("refund twice", role="clerk", session="s"))
    owner = name_of(a)
    await virtual_fleet.kill(a)
    died = now()
    asked = [refusal(perform(b, kind(AGENT))) for kind in (ops.Why, ops.Inspect, ops.Kill, ops.Restart)]
    tree, *errors = await asyncio.gather(perform(b, ops.Dump(session="s")), *asked)
    assert now() - died < virtual_fleet.lease / 3
    assert (tree["owner"], tree["unanswered"]) == (owner, [owner])
    assert all(error.kind == "owner_silent" and owner in error.message for error in errors)


async def test_a_replica_whose_journal_hangs_is_not_ready_and_still_answers(virtual_fleet, shop, monkeypatch):
    a, b = await start(virtual_fleet, shop, "a", "b")
    await waiting(await a.submit("refund twice", role="clerk", session="s"))
    assert (await perform(b, ops.Health()))["ready"]
    outbox, back = b.tree.services.journal._outbox, asyncio.Event()
    send = outbox._send

    async def held(batch):
        await back.wait()
        return await send(batch)

    monkeypatch.setattr(outbox, "_send", held)
    cut = now()
    while (health := await perform(b, ops.Health()))["ready"]:
        await asyncio.sleep(0.5)
    assert now() - cut < 5
    assert "has not answered" in health["reason"]
    tree = await perform(b, ops.Dump(session="s"))
    assert "owner" not in tree
    assert len(tree["replicas"]) == 2
    assert (await refusal(perform(b, ops.Why(AGENT)))).kind == "owner_unknown"
    back.set()
    await asyncio.sleep(1)
    assert (await perform(b, ops.Health()))["ready"]


async def test_a_replica_that_reads_but_gets_no_renewal_is_not_ready(virtual_fleet, shop, monkeypatch):
    [a] = await start(virtual_fleet, shop, "a")
    journal, back = a.tree.services.journal, asyncio.Event()
    renew = journal.renew

    async def held(owner):
        await back.wait()
        return await renew(owner)

    monkeypatch.setattr(journal, "renew", held)
    await asyncio.sleep(virtual_fleet.lease + 1)
    assert "lease is overdue" in (await perform(a, ops.Health()))["reason"]
    back.set()
    await asyncio.sleep(1)
    assert (await perform(a, ops.Health()))["ready"]


@pytest.mark.postgres
async def test_a_folder_is_shared_only_by_runtimes_on_one_database(tmp_path, postgres, url):
    def on(url):
        return Runtime(Config(journal=JournalSettings(url=url)), state_dir=tmp_path)

    async def is_refused(rt, why):
        with pytest.raises(UsageError, match=why) as raised:
            await rt.__aenter__()
        assert raised.value.kind == "state_locked"

    other = postgres.new_database()
    async with on(url), on(url.replace("@/", "@localhost/")):  # its `host=` wins, so this is the same one
        await is_refused(on(other), "its journal is another")
        await is_refused(on(None), "give both the same journal.url")
    assert b"sw0rdfish" not in (tmp_path / "lock").read_bytes()
    async with on(None):
        await is_refused(on(None), "a web app's workers.*PostgreSQL")
        await is_refused(on(url), "shared only by runtimes on one PostgreSQL")
    async with on(other):
        pass
    assert [each.name for each in tmp_path.iterdir() if "sock" in each.name] == []


@pytest.mark.postgres
async def test_a_rolling_deploy_on_one_port_answers_those_who_wait(tmp_path, postgres, url, shop, monkeypatch):
    monkeypatch.setattr(_listeners.ReplicaListener, "_check_every", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        config = Config(http=HttpSettings(enabled=True, port=taken.getsockname()[1]))
        async with fleet_on(url, lease=600) as fleet:
            assert (await refusal(fleet.start(config, state_dir=tmp_path))).kind == "no_socket"

    async with fleet_on(url, lease=600) as fleet, aiohttp.ClientSession(f"http://127.0.0.1:{config.http.port}") as http:
        old, new = await start(fleet, shop, "old", "new", config=config, state_dir=tmp_path)
        http.headers["Authorization"] = f"Bearer {(tmp_path / 'http-token').read_text().strip()}"

        async def get(path):
            async with http.get(path) as response:
                return await response.json()

        async def is_ready(wanted=True):
            with suppress(aiohttp.ClientError):
                return (await get("/readyz"))["ok"] is wanted

        async def reached():
            async with Client(tmp_path) as client:
                return (await client.perform(ops.Health()))["replica"]

        assert (await get("/api/health"))["replica"] == await reached() == name_of(old)
        run = await old.submit("1", role="collect", session="s")
        result = asyncio.create_task(get(f"/api/wait?id={run.id}"))
        await until(old.tree.operations._unanswered)
        await until(lambda: owner_of(old, "s"))
        offline = await OfflineOperations(JournalSettings(url=url), tmp_path).perform(ops.Dump(session="s"))
        assert (len(offline["replicas"]), offline["owner"]) == (2, name_of(old))

        stopping = asyncio.create_task(fleet.stop(old))
        await until(lambda: "s" not in old.tree.sessions.directory.sessions)
        assert await is_ready(False)
        assert await reached() == name_of(new)
        await asyncio.wait([stopping], timeout=0.3)  # time enough to cut it off
        await new.send(run.id, "tea", topic="item")
        assert (await result)["output"] == "tea"
        await stopping
        await until(is_ready)
        assert (await get("/api/health"))["replica"] == name_of(new)
        assert {each.resolve() for each in tmp_path.glob("*.sock")} == {(tmp_path / "control.sock").resolve()}

        await asyncio.to_thread(postgres.stop)  # while it is idle, and its next heartbeat is minutes away
        await until(lambda: is_ready(False))
        assert (await get("/api/dump"))["replica"] == name_of(new)
        await asyncio.to_thread(postgres.start)
        await until(is_ready)
