"""A foreign program through a crash at each write, on each store."""

import asyncio
from collections import Counter
from itertools import count

import pytest

from runtime import Role, Runtime
from runtime.config import Config
from runtime.deploys import check_runs
from tests.foreign.clients import post
from tests.foreign.test_resuming import (  # noqa: F401
    STEPS,
    TOOLS,
    ChangingShop,
    HangingShop,
    Shop,
    check_resumed,
    diverged,
    no_patience,
)
from tests.journal.conftest import database, durable, folder  # noqa: F401
from tests.support.faults import FaultyJournal, runtime_on, storage


@pytest.mark.slow
@pytest.mark.parametrize("stored", [True, False])
async def test_a_crash_at_any_write_repeats_no_tool_and_no_committed_reply(stored):
    async def finish(rt):
        return await (await rt.submit("order 7", role="shop", id="order")).result()

    for at in count(1):
        shop = Shop(stops_in=None)
        async with storage() as store:
            async with runtime_on(journal := FaultyJournal(store, at, stored=stored), **shop.options) as rt:
                waits = [asyncio.ensure_future(each) for each in (finish(rt), journal.dead.wait())]
                await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
                for each in waits:
                    each.cancel()
            async with runtime_on(FaultyJournal(store), **shop.options) as rt:
                result = await finish(rt)
        assert (result.status, max(shop.done.values())) == ("completed", 1), at
        assert len(STEPS) - len(shop.done) <= result.output.count("outcome unknown") <= 1, at
        assert len(shop.model.requests) <= 4 + (not stored), at
        if not journal.struck:
            break
    assert at > 8


@pytest.mark.slow
@pytest.mark.usefixtures("no_patience")
async def test_on_each_store_it_diverges_resumes_and_is_forgotten(durable):  # noqa: F811
    shop = ChangingShop()
    options = {**shop.options, "state_dir": durable.folder, "config": Config(journal=durable.settings())}
    async with Runtime(**options) as rt:
        await diverged(run := await rt.submit("order 7", role="shop", session="ann"))
    async with Runtime(**options) as rt:
        run = await rt.attach(run.id)
        await run.resolve("reuse")
        check_resumed(shop, await run.result())
        assert Counter(each.name for each in await run.steps() if each.kind == "tool") == Counter(STEPS)
        assert durable.sql("SELECT count(*) FROM blobs") != [(0,)]
        await rt.forget(session="ann")
    assert durable.sql("SELECT count(*) FROM blobs") == [(0,)]


@pytest.mark.slow
async def test_a_check_of_runs_does_not_vouch_for_a_program_that_it_has_not_run(tmp_path):
    shop = HangingShop()
    async with Runtime(**shop.options, state_dir=tmp_path) as rt:
        await rt.submit("order 7", role="shop")
        await shop.hangs.wait()
        await rt.drain(0)
    [found] = (await check_runs(Runtime(**shop.options, state_dir=tmp_path))).findings
    assert (found.verdict, found.kind, shop.done["reserve"]) == ("unknown", "foreign_agent", 1)


@pytest.mark.slow
@pytest.mark.usefixtures("no_patience")
@pytest.mark.parametrize(("action", "times"), [("reuse", 1), ("retry", 2)])
async def test_an_operator_decides_on_a_tool_that_changed_the_prompt(action, times):
    shop = Shop()

    async def body(task, ctx):
        messages = [{"role": "user", "content": task}]
        while True:
            prompt = {"role": "system", "content": "It is reserved." if len(messages) > 1 else "It is new."}
            _, reply = await post(ctx.endpoint, {"model": "any", "messages": [prompt, *messages], "tools": TOOLS})
            messages.append(message := reply["choices"][0]["message"])
            if not (calls := message.get("tool_calls")):
                return message["content"]
            result = await shop.tool(calls[0]["function"]["name"])
            messages.append({"role": "tool", "tool_call_id": calls[0]["id"], "content": result})

    async with Runtime(roles={"shop": Role(body=body)}, model=shop.model) as rt:
        await diverged(run := await rt.submit("order 7", role="shop"))
        await run.resolve(action)
        assert (await run.result()).status == "completed"
    assert (shop.done, len(shop.model.requests)) == ({"reserve": times, "charge": 1, "ship": 1}, 4)
