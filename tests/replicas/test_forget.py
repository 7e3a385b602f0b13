"""`forget`, as other replicas work on, are cut off, and come back."""

import asyncio
from types import SimpleNamespace

import pytest
from pydantic import BaseModel

from runtime import BeamtreeError, Limits, Member, Team
from runtime.sessions import _directory
from tests.replicas.rig import Link
from tests.replicas.shop import Shop, start

TRIP = 0.01


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
async def far_and_near(virtual_fleet, shop):
    """The first takes a `TRIP` each way to the journal, and can be cut off."""
    link = Link(SimpleNamespace(choice=lambda _: TRIP))
    far = await virtual_fleet.start(**shop.options("far"), link=link)
    near = await virtual_fleet.start(**shop.options("near"), limits=Limits(session_idle=1))
    await asyncio.sleep(1)
    return far, near, link


@pytest.mark.parametrize("trips", range(1, 20, 2))
async def test_an_owner_that_comes_back_with_a_forget_in_hand_spares_the_fresh_session(far_and_near, trips):
    far, near, link = far_and_near
    await far.submit("slow", role="clerk", session="s")
    await asyncio.sleep(1)
    forgotten = asyncio.ensure_future(near.forget("s"))
    await asyncio.sleep((trips + 0.5) * TRIP)
    link.up.clear()
    await forgotten
    await near.ask("clerk", "fresh", session="s")
    await near.submit("1000", role="nap", session="s")
    await asyncio.sleep(30)
    link.up.set()
    await asyncio.sleep(30)
    assert [turn.status for turn in (await near.transcript("s")).turns] == ["completed", "running"]


async def test_an_owner_that_comes_back_does_not_store_the_forgotten_name_again(far_and_near, virtual_fleet):
    far, near, link = far_and_near
    await far.submit("slow", role="clerk", session="alice")
    await asyncio.sleep(1)
    link.up.clear()
    await near.forget("alice")
    link.up.set()
    await asyncio.sleep(60)
    assert virtual_fleet.query("SELECT session FROM sessions") == []


async def test_a_replica_that_died_waiting_for_a_run_does_not_keep_its_forgotten_id(far_and_near, virtual_fleet):
    far, near, _ = far_and_near
    await near.submit("1000", role="nap", session="s", id="alice")
    waiting = asyncio.ensure_future((await far.attach("alice")).result())
    await asyncio.sleep(0.5)
    await virtual_fleet.kill(far)
    await near.forget("s")
    [[watched]] = virtual_fleet.query("SELECT run FROM watches")
    assert "alice" not in watched
    await asyncio.gather(waiting, return_exceptions=True)


@pytest.mark.parametrize("trips", range(7, 18, 2))
async def test_a_run_that_another_accepts_meanwhile_goes_too_or_keeps_its_account(far_and_near, trips):
    far, near, _ = far_and_near
    await far.ask("clerk", "old", session="s", account="acme")
    forgotten = asyncio.ensure_future(far.forget("s"))
    await asyncio.sleep((trips + 0.5) * TRIP)
    await near.submit("meanwhile", role="clerk", session="s", account="acme")
    await forgotten
    await asyncio.sleep(10)
    await near.ask("clerk", "later", session="s", account="acme")
    turns = (await near.transcript("s", account="acme")).turns
    assert [turn.messages[0].text for turn in turns] in (["later"], ["meanwhile", "later"])


async def test_a_result_that_a_handle_holds_is_not_given_to_others_afterwards(fleet, shop):
    a, b = await start(fleet, shop, "a", "b")
    await a.ask("clerk", "hello", session="s")
    run = await b.submit("secret", role="clerk", session="s")
    await run.result()
    await b.forget("s")
    with pytest.raises(BeamtreeError, match="no run"):
        await b.attach(run.id)


async def test_little_is_kept_of_parked_runs_that_another_replica_ends(virtual_fleet, shop, monkeypatch):
    class Local(BaseModel):
        text: str

    monkeypatch.setattr(_directory, "_SPARE_UNSTORED", 1)
    a, b = await start(virtual_fleet, shop, "a", "b", limits=Limits(session_idle=1))
    for _ in range(6):
        run = await a.submit("refund twice", team=Team(roles=[Member(role="clerk")]), output=Local)
        await asyncio.sleep(10)
        await (await b.attach(run.id)).cancel()
    assert [request for request, _ in a.tree.sessions.directory._unstored.values()] in ([None] * 2, [None] * 3)
