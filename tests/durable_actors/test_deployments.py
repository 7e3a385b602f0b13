"""Durable actors on real time: from threads, through kill -9, on PostgreSQL, and on a cluster's workers."""

import asyncio
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from registry import Key
from runtime import BeamtreeError, Limits, Role, Runtime, UsageError
from runtime._runtime import HostedRuntime
from runtime.config import Config
from runtime.control import operations as ops
from runtime.durable_actors import _program, _run
from runtime.journal import JournalSettings
from runtime.testing import ScriptedModel, tool_call
from tests.durable_actors.shop import ACTORS, Account, Cart, Tally, bump_all
from tests.support.forks import run_python

ALICE = Key("alice", "cart")
ROOT = Path(__file__).parents[2]
NAMES = "abcdef"


async def test_a_blocking_tool_reaches_an_actor_without_the_runtime():
    def order(item: str) -> int:
        Cart.at(ALICE).cast_blocking(Cart.add, "bag")
        return Cart.at(ALICE).call_blocking(Cart.add, item)

    model = ScriptedModel([tool_call("order", item="tea"), lambda request: request.messages[-1].text])
    async with Runtime(model=model, roles={"clerk": Role(tools=[order])}, actors={"cart": Cart}) as rt:
        assert await rt.ask("clerk", "Order tea.") == "2"
        with pytest.raises(UsageError, match=r"use rt\.actor"):
            Cart.at(ALICE)


async def transfer_round(rt, count, on_reply=lambda n: None):
    """Each account gives the next one 0, 1, 2 and so on."""

    async def give(name, to):
        for n in range(count):
            await rt.actor(Key(name, "account"), Account).call(Account.transfer, to, n, id=str(n), timeout=60)
            on_reply(n)

    await asyncio.gather(*map(give, NAMES, NAMES[1:] + NAMES[0]))


async def assert_all_arrived_once(rt, count):
    for name in NAMES:
        account = rt.actor(Key(name, "account"), Account)
        while len((balance := await account.call(Account.read, timeout=60)).seen) < count:
            await asyncio.sleep(0.05)
        assert (balance.amount, balance.seen) == (100, list(range(count)))


async def transfer_until_killed(folder, at):
    async with Runtime(state_dir=folder, actors=ACTORS) as rt:
        await transfer_round(rt, 200, lambda n: n == at and os.kill(os.getpid(), signal.SIGKILL))


@pytest.mark.slow
async def test_transfers_survive_kill_9(tmp_path):
    for at in (20, 150):
        code = f"import asyncio, {__name__} as t; asyncio.run(t.transfer_until_killed({str(tmp_path)!r}, {at}))"
        child = run_python("-c", code, cwd=ROOT)
        assert child.returncode == -signal.SIGKILL, child.stderr
    async with Runtime(state_dir=tmp_path, actors=ACTORS) as rt:
        await transfer_round(rt, 200)
        await assert_all_arrived_once(rt, 200)


@pytest.mark.postgres
async def test_two_runtimes_share_actors_on_postgresql(postgres, monkeypatch):
    monkeypatch.setattr(_program, "_MOST_ENTRIES", 30)
    monkeypatch.setattr(_run, "_IDS_KEPT", 2)
    monkeypatch.setattr(Tally, "keep_ids", 0)
    config = Config(journal=JournalSettings(url=postgres.new_database()), limits=Limits(session_idle=0.3))
    async with HostedRuntime(config, actors=ACTORS) as one, HostedRuntime(config, actors=ACTORS) as other:
        await transfer_round(one, 20)
        await assert_all_arrived_once(one, 20)
        await one.actor(ALICE, Cart).call(Cart.add, "tea")
        assert await other.actor(ALICE, Cart).call(Cart.add, "bun") == 2
        await other.actor(Key("bob", "cart"), Cart).call(Cart.forward, "alice", ["jam"])
        with pytest.raises(BeamtreeError, match="gave up"):
            await one.actor(ALICE, Cart).call(Cart.spoil)
        tally = one.actor(Key("s", "tally"), Tally)
        assert [await tally.call(Tally.bump, id=str(n)) for n in (*range(20), 19, 0)] == [*range(1, 21), 20, 21]
        while (await other.tree.operations.perform(ops.Inspect("bob/cart/0")))["actor"]["outbox"]:
            await asyncio.sleep(0.05)
    async with HostedRuntime(config, actors=ACTORS) as rt:
        await transfer_round(rt, 25)
        await assert_all_arrived_once(rt, 25)
        assert [await rt.actor(ALICE, Cart).call(Cart.close) for _ in range(2)] == [3, 0]
        assert len((await rt.tree.operations.perform(ops.DeadLetters()))["dead_letters"]) == 1


@pytest.mark.ray
@pytest.mark.timeout(180)
async def test_actors_on_workers_hear_from_the_head_and_each_other_and_outlive_a_worker(runtime_on_workers, tmp_path):
    config = Config(journal=JournalSettings(lease=4))
    async with runtime_on_workers(config, state_dir=tmp_path, actors=ACTORS, roles={"bump": Role(body=bump_all)}) as rt:
        perform = rt._running.operations.perform
        await transfer_round(rt, 10)
        assert len({row["worker"] for row in (await perform(ops.Dump(role="account")))["actors"]}) == 2
        assert [await rt.ask("bump", "a b c") for _ in range(2)] == ["[1, 1, 1]", "[2, 2, 2]"]
        victims = [(await perform(ops.Dump(role="_worker")))["actors"][0]["pid"]]
        await transfer_round(rt, 40, lambda n: n == 20 and victims and os.kill(victims.pop(), signal.SIGKILL))
        await assert_all_arrived_once(rt, 40)
        assert (await perform(ops.Inspect("a/account/0", prompts=True)))["state"]["amount"] == "100"
        assert not rt.registry.select(role="account")


@pytest.mark.slow
def test_a_runtime_without_durable_actors_does_not_import_them():
    code = """
import asyncio, sys, actors, runtime
async def main():
    async with runtime.Runtime(actors={"plain": actors.Actor}):
        assert "runtime.durable_actors" not in sys.modules
asyncio.run(main())"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
