import asyncio
import itertools
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from registry import Key
from runtime import BeamtreeError, Context, Limits, Role, Runtime, Schedule, UsageError, tool
from runtime.config import Config
from runtime.control import operations as ops
from runtime.testing import ScriptedModel, fault, tool_call
from tests.erasure.desk import Cart, desk, fill, found_in, pdf
from tests.journal.rig import Place, refused
from tests.support.agents import perform, waiting
from tests.support.deployments import deployed
from tests.support.faults import FaultyJournal, kill, runtime_on, storage
from tests.support.waiting import until

ALICE, SECRET = "acme/alice-7c1", "s3cr3t"


async def remembered(rt):
    """All that the runtime tells of its past, as text."""
    asked = ops.Events(limit=1000), ops.DeadLetters(), ops.Runs(prompts=True), ops.Dump(prompts=True), ops.Schedules()
    return json.dumps([await perform(rt, each) for each in asked], default=str)


async def fill_actors(rt, session, secret):
    cart = rt.actor(Key(session, "cart", 0), Cart)
    await cart.call(Cart.add, secret, id=secret)
    await cart.cast(Cart.refuse, secret)
    await cart.call(Cart.tell, "shop")
    await until(lambda: rt.actor(Key("shop", "cart", 0), Cart).call(Cart.look))


async def test_no_byte_of_a_session_is_left_and_the_others_are_whole(tmp_path, deployment, any_size):
    async with deployed(state_dir=tmp_path, **desk()) as rt:
        bobs = await fill(rt, "acme/bob", "of-bob")
        await waiting(listener := await rt.submit("listen", role="listen", session="shop"))
        await rt.run(listener.id, role="notify", session=ALICE, id=f"{SECRET}-notify")
        unfinished = await fill(rt, ALICE, SECRET)
        await fill_actors(rt, ALICE, SECRET)
        results = asyncio.gather(*(run.result() for run in unfinished))
        before = await rt.transcript(bobs[0].session)
        assert found_in(tmp_path, SECRET)
        assert SECRET in await remembered(rt)

        await rt.forget(ALICE)

        assert found_in(tmp_path, SECRET) == found_in(tmp_path, "alice") == []
        assert SECRET not in await remembered(rt)
        assert "alice" not in await remembered(rt)
        for result in await asyncio.gather(results, return_exceptions=True):
            # A worker that waits for another's run asks the journal, which may no longer have it.
            assert deployment == "workers" or [each.status for each in result] == ["cancelled"] * 5
        assert await rt.transcript(bobs[0].session) == before
        await bobs[0].approve()
        assert (await bobs[0].result()).status == "completed"
        for run in bobs[:0:-1]:
            await run.cancel()
    assert found_in(tmp_path, SECRET) == found_in(tmp_path, "alice") == []
    assert found_in(tmp_path, "of-bob")
    assert Place(tmp_path).sql("PRAGMA integrity_check") == [("ok",)]


@pytest.mark.postgres
async def test_no_row_of_a_session_is_left_in_postgresql(database, deployment):
    def rows():
        tables = database.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'beamtree'")
        return repr([database.sql(f"SELECT * FROM {name}") for [name] in tables])

    async with deployed(Config(journal=database.settings()), **desk()) as rt:
        await rt.run("fetch of-bob", role="clerk", session="bob")
        await fill(rt, ALICE, SECRET)
        await fill_actors(rt, ALICE, SECRET)
        assert SECRET in rows()
        await rt.forget(ALICE)
        assert (SECRET in rows(), "alice" in rows(), "of-bob" in rows()) == (False, False, True)


async def test_parked_runs_and_actors_go_after_a_restart_and_leave_the_count(tmp_path):
    async with Runtime(state_dir=tmp_path, **desk(session_idle=0.01)) as rt:
        await waiting(await rt.submit(f"refund {SECRET}", role="clerk", session=ALICE))
        await rt.actor(Key(ALICE, "cart", 0), Cart).call(Cart.add, SECRET)
        await until(lambda: rt._tree.sessions.directory.parked == 2 and not rt._tree.sessions.directory.runs)
    async with Runtime(state_dir=tmp_path, **desk()) as rt:
        await rt.forget(ALICE)
        await until(lambda: rt._tree.sessions.directory.parked == 0)
    assert found_in(tmp_path, SECRET) == found_in(tmp_path, "alice") == []


@pytest.mark.virtual_time
async def test_a_parked_queue_is_cancelled_and_none_of_it_begins():
    options = desk()
    async with Runtime(**options) as rt:
        runs = [await rt.submit("refund it", role="clerk", session=ALICE, on_busy="queue") for _ in range(5)]
        await asyncio.sleep(600)
        assert not rt._tree.sessions.directory.runs
        await rt.forget(ALICE)
        assert {(await run.result()).status for run in runs} == {"cancelled"}
        await asyncio.sleep(600)
        assert len(options["model"].requests) == 1
        assert rt._tree.services.journal._store.db.query("SELECT * FROM sessions") == []


@pytest.mark.virtual_time
async def test_a_command_that_it_overtakes_is_done_again_on_the_fresh_session():
    epochs = []

    async def command(store):
        epochs.append(store.lease.epoch)
        if len(epochs) == 1:
            await rt.forget(ALICE)
        await store.commit()

    async with Runtime(**desk()) as rt, asyncio.timeout(60):
        await rt._tree.sessions.directory.act_on_session(ALICE, command)
    assert len(epochs) == 2


@pytest.mark.virtual_time
async def test_no_record_of_its_crashes_is_left():
    async with Runtime(**desk()) as rt:
        await rt.submit(f"hang {SECRET}", role="clerk", session=ALICE)
        await rt.actor(Key(ALICE, "cart", 0), Cart).cast(Cart.crash, SECRET)
        for role in ("clerk", "_state", "_session"):
            await asyncio.sleep(60)
            kill(rt, role)
        await asyncio.sleep(60)
        assert "ValueError: s3cr3t" in await remembered(rt)
        await rt.forget(ALICE)
        assert SECRET not in (told := await remembered(rt))
        assert "alice" not in told


@pytest.mark.virtual_time
async def test_the_mark_of_a_run_that_diverged_goes():
    @tool
    async def pay(amount: int) -> None: ...

    async def refund(task: str, ctx: Context) -> None:
        await ctx.step(pay, next(amounts))
        await ctx.sleep("1h")

    amounts = itertools.count()
    async with Runtime(model=ScriptedModel([]), roles={"refund": Role(body=refund)}) as rt:
        await rt.submit("go", role="refund", session=ALICE, id=SECRET)
        await asyncio.sleep(7200)
        assert list(await rt._tree.services.journal.values("", "diverged/")) == [f"diverged/{SECRET}"]
        await rt.forget(ALICE)
        assert SECRET not in repr(await rt._tree.services.journal.values(""))


@pytest.mark.virtual_time
async def test_an_actors_timers_never_fire_its_callers_are_told_and_it_can_begin_again():
    async with Runtime(**desk()) as rt:
        cart = rt.actor(Key(ALICE, "cart", 0), Cart)
        await cart.call(Cart.add, "tea")
        calls = [asyncio.ensure_future(cart.call(each, timeout=None)) for each in (Cart.wait, Cart.look)]
        await asyncio.sleep(1)
        await rt.forget(ALICE)
        assert [error.kind for error in await asyncio.gather(*calls, return_exceptions=True)] == ["forgotten"] * 2
        await asyncio.sleep(7200)
        assert await rt.runs() == []
        assert await cart.call(Cart.add, "milk") == ["milk"]


@pytest.mark.virtual_time
@pytest.mark.parametrize("turns", [0, 1, 4, 16, 40, 100])
@pytest.mark.parametrize("on_busy", ["parallel", "queue"])
async def test_work_that_races_with_it_is_erased_or_begins_afresh(turns, on_busy):
    options = desk()
    async with Runtime(**options) as rt:
        cart = rt.actor(Key(ALICE, "cart", 0), Cart)
        await cart.call(Cart.add, SECRET)
        await rt.run(f"say {SECRET}", role="clerk", session=ALICE)
        await rt.submit(f"hang {SECRET}", role="clerk", session=ALICE)
        racing = [
            rt.forget(ALICE),
            rt.run("say new", role="clerk", session=ALICE, on_busy=on_busy),
            cart.cast(Cart.add, "new"),
        ]
        tasks = []
        for each in racing if turns else reversed(racing):
            tasks.append(asyncio.ensure_future(each))
            for _ in range(turns):
                await asyncio.sleep(0)
        await asyncio.gather(*tasks)

        said = [each.text for each in (await rt.transcript(ALICE)).messages]
        assert said in ([], ["say new", "re: say new"])
        assert not said or len(options["model"].requests[-1].messages) == 1
        assert await cart.call(Cart.look) in ([], ["new"])


@pytest.mark.slow
@pytest.mark.virtual_time
async def test_after_a_crash_at_any_write_a_second_call_finishes(monkeypatch):
    monkeypatch.setattr("runtime._erasure._RUNS_PER_COMMIT", 4)
    for nth in range(1, 100):
        async with storage() as stored:
            async with runtime_on(journal := FaultyJournal(stored), **desk()) as rt:
                await fill(rt, ALICE, SECRET)
                await fill_actors(rt, ALICE, SECRET)
                await asyncio.sleep(1)
                journal.at = journal.commits + nth
                ends = [asyncio.ensure_future(each) for each in (rt.forget(ALICE), journal.dead.wait())]
                await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
                for each in ends:
                    each.cancel()
            async with runtime_on(FaultyJournal(stored), **desk()) as rt:
                await rt.forget(ALICE)
                assert await stored.runs(session=ALICE) == []
                assert await stored.values(ALICE) == {}
                assert "alice" not in repr(await stored.values(""))
        if not journal.struck:
            break
    assert 5 < nth < 99


async def test_a_second_call_and_an_unknown_session_are_harmless_and_bad_names_are_refused(tmp_path):
    async with Runtime(state_dir=tmp_path, **desk(tokens_per_day=10**6)) as rt:
        for session in (ALICE, f"{ALICE}/cart", "acme"):
            await rt.run("say hello", role="clerk", session=session)
            await rt.actor(Key(session, "cart", 0), Cart).cast(Cart.refuse, "no")
            await rt.actor(Key(session, "cart", 0), Cart).call(Cart.look)
        spent = await rt._tree.services.journal.values("", "spent/")
        await asyncio.gather(rt.forget(ALICE), rt.forget(ALICE), rt.forget("nobody"))
        assert {run.session for run in await rt.runs()} == {f"{ALICE}/cart", "acme"}
        assert len((await perform(rt, ops.DeadLetters()))["dead_letters"]) == 2
        assert await rt._tree.services.journal.values("", "spent/") == spent != {}
        for name in ("", "_runtime", None):
            with pytest.raises(UsageError):
                await rt.forget(name)


async def test_its_accounts_spending_remains_and_its_name_is_free_for_another(tmp_path):
    async with Runtime(state_dir=tmp_path, **desk()) as rt:
        limits = Limits(tokens_per_day=10**6, tokens_per_session=10**6)
        await rt.run(f"say {SECRET}", role="clerk", session=ALICE, account="acme", limits=limits)
        spent = await rt.spending("acme")
        await rt.forget(ALICE)
        assert await rt.spending("acme") == spent != []
        assert found_in(tmp_path, SECRET) == found_in(tmp_path, "alice") == []
        assert (await rt.run("say hello", role="clerk", session=ALICE, account="globex")).status == "completed"


async def test_a_chosen_id_stays_taken_and_a_shared_blob_stays(tmp_path):
    async with Runtime(state_dir=tmp_path, **desk()) as rt:
        handle = await rt.submit("fetch common", role="clerk", session=ALICE, id="webhook-81")
        await handle.result()
        await rt.run("fetch common", role="clerk", session="bob")
        for session in (ALICE, "bob"):
            await rt.run("say it", role="clerk", session=session, attachments=[pdf("common")])
        await rt.forget(ALICE)
        assert found_in(tmp_path, "webhook-81") == []
        for again in (rt.attach("webhook-81"), rt.submit("say it", role="clerk", session=ALICE, id="webhook-81")):
            with refused("result_evicted", "forgotten"):
                await again
        assert found_in(tmp_path, "common common")
        assert (await rt.transcript("bob", attachments=True)).messages[2].attachments[0].data == pdf("common").data
        await rt.forget("bob")
        assert found_in(tmp_path, "common") == []


async def test_readers_of_its_events_are_ended_and_others_are_not(deployment):
    async def read(events):
        return [event["type"] async for event in events]

    async with deployed(**desk()) as rt:
        run = await rt.submit("hang on", role="clerk", session=ALICE)
        await rt.actor(Key(ALICE, "cart", 0), Cart).call(Cart.look)
        follow = rt._tree.operations.follow
        async with (
            follow(ops.Events(session=ALICE)) as of_session,
            follow(ops.Events(run=f"_actor:{ALICE}/cart/0")) as of_actor,
            follow(ops.Events(session="bob")) as of_bob,
            follow(ops.Events(run=run.id, after=0)) as resumed,
            follow(ops.Events(run=f"_actor:{ALICE}/cart/0", after=0)) as resumed_actor,
        ):
            await anext(resumed), await anext(resumed_actor)
            await rt.forget(ALICE)
            assert (await read(resumed))[-1] in ("run_finished", "gap")
            assert (await read(resumed_actor))[-1] == "gap"
            assert [each["type"] for each in (await perform(rt, ops.Events(run=run.id, after=0)))["events"]] == ["gap"]
            assert (await read(of_session))[-2:] == ["run_finished", "session_forgotten"]
            await read(of_actor)
            await rt.run("say hello", role="clerk", session="bob")
            assert (await anext(of_bob))["type"] == "run_accepted"


async def test_forks_go_with_it(tmp_path, deployment):
    async with deployed(state_dir=tmp_path, **desk()) as rt:
        for id, session, task in (
            ("original", ALICE, SECRET),
            ("fork", "what-if", SECRET),
            ("later", "what-if", SECRET),
            ("own", "bob", "of-bob"),
            ("fork-of-later", "bob", SECRET),
        ):
            await rt.run(f"say {task}", role="clerk", session=session, id=id, attachments=[pdf(task)])
        await waiting(await rt.submit(f"refund {SECRET}", role="clerk", session="deeper", id="fork-of-fork"))
        for id in ("fork", "fork-of-fork", "fork-of-later"):
            origin = id.partition("-of-")[2] or "original"
            Place(tmp_path).sql(f"UPDATE runs SET origin_run = '{origin}', origin_kind = 'fork' WHERE id = '{id}'")

        await rt.forget(ALICE)

        assert [run.id for run in await rt.runs()] == ["own"]
        assert found_in(tmp_path, SECRET) == found_in(tmp_path, "what-if") == []
        await rt.run("say more", role="clerk", session="bob")
        transcript = await rt.transcript("bob")
        assert ([turn.messages[0].text for turn in transcript.turns], transcript.missing) == (
            ["say of-bob", "say more"],
            0,
        )


async def test_a_schedule_no_longer_tells_how_its_run_failed(tmp_path):
    schedules = {"daily": Schedule(every="1d", role="clerk", task="Write.", session=ALICE)}
    model = ScriptedModel(lambda request: BeamtreeError("bad_request", SECRET))
    async with Runtime(state_dir=tmp_path, model=model, roles={"clerk": Role()}, schedules=schedules) as rt:
        await perform(rt, ops.Fire("daily"))

        async def is_recorded():
            return SECRET in await rt._tree.services.journal.value("", "schedule/daily")

        await until(is_recorded)
        await rt.forget(ALICE)
        assert SECRET not in await remembered(rt)
    assert found_in(tmp_path, SECRET) == []


async def test_a_tool_can_have_its_own_session_forgotten(tmp_path):
    @tool
    async def erase_me() -> None:
        await rt.forget(ALICE)

    model = ScriptedModel([tool_call("erase_me")])
    async with Runtime(state_dir=tmp_path, model=model, roles={"clerk": Role(tools=[erase_me])}) as rt:
        assert (await rt.run(SECRET, role="clerk", session=ALICE)).status == "cancelled"
        await until(lambda: not found_in(tmp_path, SECRET))


async def test_what_retention_freed_earlier_goes_too(tmp_path, any_size):
    async with Runtime(state_dir=tmp_path, **desk()) as rt:
        await rt.run(f"fetch {SECRET}", role="clerk", session=ALICE)
    async with Runtime(Config(journal={"max_age": 0.001}), state_dir=tmp_path, **desk()) as rt:

        async def is_removed():
            return not await rt.runs() and not (await rt.transcript(ALICE)).turns

        await until(is_removed)
        assert found_in(tmp_path, SECRET)
        await rt.forget(ALICE)
        assert found_in(tmp_path, SECRET) == found_in(tmp_path, "alice") == []


async def test_a_journal_of_the_release_is_rid_of_a_session_with_unfinished_runs(tmp_path, any_size):
    with closing(sqlite3.connect(tmp_path / "journal.sqlite3")) as db:
        db.executescript((Path(__file__).parents[1] / "compatibility/journal-v1-killed.sql").read_text())
        [[session]] = db.execute("SELECT session FROM runs WHERE id = 'lead'")
    assert found_in(tmp_path, "job-sub-asks")
    async with Runtime(state_dir=tmp_path, model=ScriptedModel(fault()), resume=False) as rt:
        others = {run.id for run in await rt.runs() if run.session != session}
        await rt.forget(session)
        assert found_in(tmp_path, "job-sub-asks") == []
        assert {run.id for run in await rt.runs()} == others != set()
