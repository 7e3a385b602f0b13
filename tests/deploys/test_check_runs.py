"""`check --runs`: its verdicts, that they are those of a real resume, and that it does nothing."""

import asyncio
import shutil
import sqlite3
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest

from runtime import Context, Role, Runtime, Schedule, UsageError, tool
from runtime.config import Config
from runtime.control import operations as ops
from runtime.deploys import check_runs
from runtime.testing import ScriptedModel, virtual_time
from tests.compatibility import stored
from tests.deploys import desk
from tests.journal.rig import Place
from tests.support.waiting import until

ACTOR = f"_actor:{desk.CART}"
CHANGES = {
    "renamed": ({"flow", "team"}, "diverges", "recorded charge(…), but its code now calls bill(…)"),
    "argument": ({"flow", "team"}, "diverges", "now calls it with other arguments"),
    "raises": ({"flow", "team"}, "fails", "KeyError"),
    "member": ({"team"}, "lacks", "'member'"),
    "later": ({"queued"}, "lacks", "'later'"),
    "key": ({"team"}, "lacks", "NO_SUCH_KEY"),
    "tool gone": ({"mailer"}, "lacks", "mail, which is no longer a tool of mailer"),
    "tool arguments": ({"mailer"}, "fails", "subject"),
    "tool step": ({"refunder"}, "diverges", "bill"),
    "tool raises": ({"refunder"}, "fails", "oops"),
    "handler step": ({ACTOR}, "diverges", "bill"),
    "handler gone": ({ACTOR}, "fails", "no handler 'clear'"),
    "state": ({ACTOR}, "fails", "which the model would drop"),
    "class gone": ({ACTOR}, "lacks", "no durable actor 'cart'"),
    "new look": ({"flow", "team"}, "unknown", "has yet to reach the recorded charge"),
}


@pytest.fixture(scope="module")
def left(tmp_path_factory):
    """A journal with eight unfinished runs."""

    async def leave(place):
        with virtual_time():
            async with desk.runtime(place) as rt:
                await desk.fill(rt)
                await asyncio.sleep(1)

    asyncio.run(leave(place := Place(tmp_path_factory.mktemp("left"))))
    return place


def dump(place):
    with closing(sqlite3.connect(place.file)) as db:
        return list(db.iterdump())


async def hindered(rt):
    """The runs that a real resume leaves diverged, misconfigured or crashed, or that lose a call or a message."""
    await asyncio.sleep(1)
    if (await (await rt.attach("flow")).report()).status != "failed":
        await (await rt.attach("flow")).send("on", topic="go")  # so that the queued run has its turn
    for run in await rt.runs(text=ACTOR, status="waiting"):
        if (await run.report()).waiting_for[0].kind == "question":
            await run.send("yes", topic="paid")
    await asyncio.sleep(1)
    found = {id for id, run in rt._tree.sessions.directory.runs.items() if run.lacks}
    for run in await rt.runs():
        report = await run.report()
        if any(each.kind == "diverged" for each in report.waiting_for) or any(x.last_crash for x in report.agents):
            found.add(run.id)
        if run.id in ("mailer", "refunder") and report.status != "waiting":
            found.add(run.id)
    rows = (await rt._tree.operations.perform(ops.Dump(session="alice")))["actors"]
    if any(row["status"] == "misconfigured" or row.get("dead_letters") for row in rows):
        found.add(ACTOR)
    return found


@pytest.mark.parametrize(
    "change", [None, "renamed", *(pytest.param(each, marks=pytest.mark.slow) for each in list(CHANGES)[1:])]
)
async def test_a_change_is_found_with_no_effect_and_a_real_resume_agrees(left, tmp_path, change, caplog):
    place = Place(Path(shutil.copytree(left.folder, tmp_path / "state")))
    ids, verdict, words = CHANGES.get(change, (set(), None, None))
    desk.effects.clear()
    schedules = {"tick": Schedule(every="1s", task="go", role="plain")}
    check = await check_runs(desk.runtime(place, change, schedules=schedules))
    assert {each.run: each.verdict for each in check.findings} == dict.fromkeys(ids, verdict), check.findings
    assert all(words in each.why for each in check.findings), check.findings
    assert (check.unfinished, check.resume, check.passed) == (8, 8 - len(ids), verdict is None)
    assert (desk.effects, caplog.records, place.file.read_bytes()) == ({}, [], left.file.read_bytes())
    with virtual_time():
        async with desk.runtime(place, change) as rt:
            assert await hindered(rt) == (set() if verdict == "unknown" else ids)


async def test_arguments_are_shown_only_on_request_and_a_lowered_time_limit_is_found(left):
    (_, finding) = (await check_runs(desk.runtime(left, "argument"), prompts=True)).findings
    assert (finding.agent, finding.why) == (
        "flow/flow/0",
        "the run recorded charge(10), but its code now calls charge(11)",
    )
    assert "timed_out" in {each.kind for each in (await check_runs(desk.runtime(left, "time"))).findings}


@pytest.mark.parametrize("kind", ["folder", pytest.param("database", marks=pytest.mark.postgres)])
async def test_it_works_beside_the_old_runtime_which_goes_on_undisturbed(kind, request):
    place = request.getfixturevalue(kind)
    async with desk.runtime(place) as rt:
        await desk.fill(rt)

        async def all_wait():
            return len(await rt.runs(status="waiting")) == 5

        await until(all_wait)
        check = await check_runs(desk.runtime(place, "renamed"))
        assert ([each.run for each in check.findings], check.resume) == (["team", "flow"], 6)
        await (run := await rt.attach("flow")).send("on", topic="go")
        assert (await run.result()).output == "on"


async def waiting(folder, body, count=1, config=None):
    with virtual_time():
        async with Runtime(config, state_dir=folder, roles={"flow": Role(body=body)}, model=ScriptedModel([])) as rt:
            for n in range(count):
                await rt.submit("go", role="flow", id=f"r{n}")
            await asyncio.sleep(1)


async def findings(folder, body, config=None, **options):
    runtime = Runtime(config, state_dir=folder, roles={"flow": Role(body=body)}, model=ScriptedModel([]))
    return (await check_runs(runtime, **options)).findings


async def test_code_that_has_more_to_do_now_begins_no_step_send_or_ask(tmp_path):
    await waiting(tmp_path, desk.flow_of(None))
    reached = []

    async def flow(task: str, ctx: Context) -> None:
        await ctx.step(desk.charge, 10)
        more = ctx.step(desk.bill, 1), ctx.step(desk.look), ctx.send("r0", "x"), ctx.ask("researcher", "Why?")
        reached.append("more")
        for first in asyncio.as_completed(more):
            reached.append(await first)

    desk.effects.clear()
    assert (await findings(tmp_path, flow), reached, desk.effects) == ((), ["more"], {})


async def test_a_step_that_the_old_daemon_is_at_counts_against_nobody(tmp_path):
    async def slow() -> None:
        await asyncio.Event().wait()

    async def flow(task: str, ctx: Context) -> None:
        try:
            await ctx.step(slow)
        except Exception:
            raise KeyError("lost") from None

    await waiting(tmp_path, flow, config=Config(runtime={"drain": 0}))
    assert await findings(tmp_path, flow) == ()


async def test_a_run_that_waits_on_an_unknown_outcome_is_replayed_up_to_that_step(tmp_path):
    @tool(timeout=0.1)
    async def slow() -> None:
        await asyncio.Event().wait()

    def flow_of(first):
        async def flow(task: str, ctx: Context) -> None:
            await ctx.step(first, 10)
            try:
                await ctx.step(slow)
            finally:
                await ctx.step(desk.charge, 0)

        return flow

    await waiting(tmp_path, flow_of(desk.charge))
    assert await findings(tmp_path, flow_of(desk.charge)) == ()
    assert [each.verdict for each in await findings(tmp_path, flow_of(desk.bill))] == ["diverges"]


async def test_no_command_or_prompt_function_runs_for_a_run_that_has_yet_to_begin(tmp_path):
    def roles(**more):
        return {"flow": Role(body=desk.flow_of(None)), **more}

    with virtual_time():
        before = roles(program=Role(prompt="a"), prompted=Role(prompt="b"))
        async with Runtime(state_dir=tmp_path, roles=before, model=ScriptedModel([])) as rt:
            for role in before:
                await rt.submit("go", role=role, session="s", on_busy="queue")
            await asyncio.sleep(1)
    ran = tmp_path / "ran"
    after = roles(program=Role(command=["touch", str(ran)]), prompted=Role(prompt=lambda ctx: ran.touch() or ""))
    check = await check_runs(Runtime(state_dir=tmp_path, roles=after, model=ScriptedModel([])))
    assert (check.resume, check.findings, ran.exists()) == (3, (), False)


opened = []


def make_deps():
    opened.append(True)
    return {"amount": 10}


async def test_deps_are_opened_only_for_code_that_reads_them(tmp_path):
    async def flow(task: str, ctx: Context) -> None:
        await ctx.step(desk.charge, ctx.deps["amount"])
        await ctx.receive("go")

    await waiting(tmp_path, desk.flow_of(None), 2)
    config = Config(runtime={"deps": f"{__name__}:make_deps"})
    assert (await findings(tmp_path, desk.flow_of(None), config), opened) == ((), [])
    assert (await findings(tmp_path, flow, config), opened) == ((), [True])


async def test_code_that_exits_and_a_damaged_run_are_reported_and_spoil_no_other(tmp_path):
    async def flow(task: str, ctx: Context) -> None:
        if ctx.run == "r2":
            sys.exit(3)
        await desk.flow_of(None)(task, ctx)

    await waiting(tmp_path, desk.flow_of(None), 3)
    Place(tmp_path).sql("UPDATE entries SET data = '{' WHERE run = 'r1'")
    exits, damaged = await findings(tmp_path, flow)
    assert (exits.run, "SystemExit" in exits.why, damaged.run, damaged.kind) == ("r2", True, "r1", "unreadable")


@pytest.mark.slow
async def test_code_that_spins_blocks_or_polls_is_reported_and_the_rest_of_its_role_is_not_waited_for(tmp_path):
    release = threading.Event()

    async def flow(task: str, ctx: Context) -> None:
        while ctx.run == "r3":
            pass
        if ctx.run == "r2":
            release.wait()
        while True:
            await asyncio.sleep(0)

    await waiting(tmp_path, desk.flow_of(None), 4)
    found = await findings(tmp_path, flow, timeout=1)
    release.set()
    assert [each.verdict for each in found] == ["hangs", "hangs", "hangs", "unknown"]
    assert all(__file__ in each.why for each in found[:2])
    await until(lambda: "beamtree-check" not in {each.name for each in threading.enumerate()})


async def test_a_journal_of_format_1_is_checked_as_it_is(tmp_path):
    with closing(sqlite3.connect(tmp_path / "journal.sqlite3")) as db:
        db.executescript((Path(stored.__file__).parent / "journal-v1.sql").read_text())
    before = dump(Place(tmp_path))
    runtime, model, effects = stored.runtime(tmp_path, first_life=False)
    check = await check_runs(runtime)
    assert (check.findings, check.resume > 3, model.requests, effects) == ((), True, [], [])
    bare = await check_runs(Runtime(state_dir=tmp_path, model=model))
    assert {each.kind for each in bare.findings} == {"unknown_role"}
    assert dump(Place(tmp_path)) == before


async def test_a_missing_journal_is_refused_and_not_made(tmp_path):
    for runtime in (Runtime(), Runtime(state_dir=tmp_path / "wrong")):
        with pytest.raises(UsageError, match="journal"):
            await check_runs(runtime)
    assert not (tmp_path / "wrong").exists()
