"""journal-v2.sql holds all that the source can store, and a runtime carries on from it."""

import asyncio
import json
import sqlite3
from contextlib import closing
from datetime import date
from pathlib import Path
from typing import get_args

import pytest

from registry import Key
from runtime import BeamtreeError, Runtime
from runtime.control import Client
from runtime.control.operations import DeadLetters, Export
from runtime.durable import Entry, StepChanged, Waiting
from tests.compatibility.shop import BEGINNING, Cart, Shop, SoldOut, clock_at
from tests.support.agents import assert_valid
from tests.support.media import image, pdf
from tests.support.waiting import until

HERE = Path(__file__).parent
OF_LIVE_REPLICAS = {"replicas", "mail", "watches", "reservations"}  # their rows go with the process that wrote them
VALUES = """account answer/ dead_letters/ diverged/ file/ kept/resolutions lock/ memory/ parked queue/ schedule/ spent/
spent_by/ suppressing/ suppressions turn/"""
NOTES = """0/earlier 0/prompt 0/report/ 0/warnings began dead_letters/ given_files halted interrupted_by mailbox/
outbox/ plan plan.1/closing renew round1/closing round1/reports round1/response spent_before/ started_at state team
time_held timers/ turn_ended/"""
UNFINISHED_CALLS = """amended asks coach-stalls fails-stalls foreign hourly-stalls hourly-stalls hourly-stalls lead
mail-stalls original panel plan queued step-stalls sub-stalls thanks-stalls timed-stalls tool-hangs transfer user"""
OUTPUTS = [  # a part of each
    ("keep", "keep answered in first (write_file was not run"),
    ("order", "quoted in first | order paid in first | receipt answered in first () | declined | 2026-01-01 12 | "),
    ("order", "shipping paid in second"),
    ("question", "True {'total': 7} once"),
    ("unknown", "found paid"),
    ("step-hangs", "found paid too"),
    ("again", "again-hangs paid in second"),
    ("step-asks", "step-asks paid in second"),
    ("diverged", "diverged paid in first, rolled back"),
    ("reconciled", "reconciled paid in first, reused"),
    ("retry of charge", "accepted"),
    ("retry of fails", "answered in second (before failing paid in first)"),
    ("fork", "answered in second (original paid in first)"),
    ("steer", "host answered in first"),
    ("queued", "queued answered in second (asked paid in second)"),
    ("amended", "(refund: outcome unknown"),
    ("amended", 'refund({"what":"amended-hangs"})'),
    ("tool-hangs", "(pay: outcome unknown"),
    ("foreign", "answered in second (foreign paid in first | pay: outcome unknown"),
    ("transfer", "(transfer paid in first, cleared)"),
    ("user", "(Large.)"),
    ("panel", "Wait (critic), by Ship (analyzer)"),
    ("coach", "Top recommendation: Sleep"),
    ("lead", "deputy answered in first (Task 1 (expert):\nin short"),
    ("lead", "sub-stalls answered in second"),
]


def query(fixture, sql):
    with closing(sqlite3.connect(":memory:")) as db:
        db.executescript((HERE / fixture).read_text())
        return [row[0] for row in db.execute(sql)]


def subclasses(cls):
    return [each for child in cls.__subclasses__() for each in (child, *subclasses(child))]


def test_the_fixture_holds_every_kind_of_entry_value_and_note():
    entries = [json.loads(each) for each in query("journal-v2.sql", "SELECT data FROM entries")]
    ours = [each for each in subclasses(Entry) if each.__module__.startswith("runtime.")]
    kinds = {each.model_fields["kind"].default for each in ours if not each.model_fields["kind"].is_required()}
    assert kinds == {each["kind"] for each in entries}, "a new kind of entry needs a fixture that holds it"

    step_types = get_args(get_args(StepChanged.model_fields["type"].annotation)[0])
    assert {each["type"] for each in entries if each["kind"] == "step"} == {None, *step_types}
    reasons = get_args(Waiting.model_fields["kind"].annotation)
    assert {each["about"]["kind"] for each in entries if each.get("about")} == set(reasons)

    values = query("journal-v2.sql", "SELECT name FROM session_values")
    notes = [each["name"] for each in entries if each["kind"] == "noted"]
    for names, prefixes in (values, VALUES), (notes, NOTES):
        assert [prefix for prefix in prefixes.split() if not any(name.startswith(prefix) for name in names)] == []


async def test_the_fixture_has_a_row_in_every_table(tmp_path):
    async with Runtime(state_dir=tmp_path):
        pass
    with closing(sqlite3.connect(tmp_path / "journal.sqlite3")) as db:
        tables = {name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
    counts = " UNION ALL ".join(f"SELECT '{each}' WHERE NOT EXISTS (SELECT 1 FROM {each})" for each in tables)
    assert set(query("journal-v2.sql", counts)) == OF_LIVE_REPLICAS


async def when_waiting(rt, id, kind):
    run = await rt.attach(id)
    while not any(each.kind == kind for each in (await run.report()).waiting_for):
        await asyncio.sleep(0.01)
    return run


async def decide_what_waits(rt):
    await (await rt.attach("asks")).approve()
    await (await rt.attach("step-asks")).approve()
    await (await (await rt.attach("charge")).retry()).approve()
    await (await when_waiting(rt, "unknown", "outcome_unknown")).resolve("result", "found paid")
    await (await when_waiting(rt, "step-hangs", "outcome_unknown")).resolve("result", "found paid too")
    await (await when_waiting(rt, "again", "outcome_unknown")).resolve("retry")
    await rt.send("question", "twice", topic="hook", id="hook-1")
    await rt.send("question", True, topic="manager")
    await rt.send("transfer", "cleared", topic="bank")
    await rt.send("user", "Large.")
    await rt.send("diverged", "rolled back", topic="go")
    await rt.send("reconciled", "reused", topic="go")


async def items_in(rt, session, count):
    cart = rt.actor(Key(session, "cart", 0), Cart)
    while len(items := await cart.call(Cart.listed)) < count:
        await asyncio.sleep(0.01)
    return items


async def check_runs(rt, daemon):
    runs = {run.id: run for run in await rt.runs() if not run.id.startswith("_actor:")}
    results = {id: await run.result() for id, run in runs.items()}
    for id, run in runs.items():
        steps = await run.steps()
        assert (steps.lacks, steps.usage) == ((), results[id].usage)
        assert all(step.request for step in steps if step.kind == "model" and step.name != "body")
        assert [event.type async for event in run.events(after=0)][-1] == "run_finished"
        assert (await rt.transcript(run.session, attachments=True)).turns
        assert await daemon.perform(Export(id))

    ended_badly = {id: result.status for id, result in results.items() if result.status != "completed"}
    assert ended_badly == {"fails": "failed", "charge": "failed", "replaced": "cancelled", "booking": "cancelled"}
    for id in ("fails", "charge"):
        results[f"retry of {id}"] = results[(await runs[id].retry()).id]
    assert [(id, results[id].output) for id, part in OUTPUTS if part not in results[id].output] == []
    assert [step.output for step in results["plan"].members] == [
        "step answered in first ()",
        "step-stalls answered in second ()",
    ]
    assert results["steer"].joined == "host"
    assert "a retry repeats it" in results["retry of charge"].warnings[0]
    assert "was refused subagents" in results["lead"].warnings[1]
    assert [id[18:23] for id in results if id.startswith("hourly@")] == ["12:30", "12:00", "12:00"]


async def check_actors(rt, daemon):
    assert await items_in(rt, "ann", 2) == ["tea", "milk"]
    assert await items_in(rt, "bob", 4) == ["cart paid in first", "thanks-stalls answered in second ()", "jam", "salt"]
    assert await items_in(rt, "cy", 1) == ["bread"]
    assert await items_in(rt, "eve", 1) == ["review answered in first ()"]
    ann = rt.actor(Key("ann", "cart", 0), Cart)
    assert await ann.call(Cart.add, "tea", id="click-1") == 1
    with pytest.raises(SoldOut):
        await ann.call(Cart.add, "something else", id="click-2")
    assert [each["to"] for each in (await daemon.perform(DeadLetters()))["dead_letters"]] == ["ann/cart/0"]


async def check_sessions(rt):
    assert await rt.files("keep") == {"given.txt": "given", "log.txt": "once"}
    assert await rt.files("asks") == {"late.txt": "late"}
    assert [*(await rt.memory("clerk")).values()] == ["a shared note"]
    assert [*(await rt.memory("keeper", "keep")).values()] == ["a note"]
    assert (await rt.transcript("keep", attachments=True)).messages[0].attachments[0].data == pdf().data
    assert [(each.account, each.day, each.steps) for each in await rt.spending()] == [("acme", date(2026, 1, 1), 4)]
    assert (await rt.run("job-more", role="critic", session="layers")).status == "suppressed"
    for options, kind in ({"session": "keep"}, "session_taken"), ({"id": "forgotten"}, "result_evicted"):
        with pytest.raises(BeamtreeError) as refusal:
            await rt.submit("job-more", role="writer", **options)
        assert refusal.value.kind == kind


async def test_a_killed_format_2_journal_is_read_whole_and_finished_with_no_effect_twice(tmp_path):
    with closing(sqlite3.connect(tmp_path / "journal.sqlite3")) as db:
        db.executescript((HERE / "journal-v2.sql").read_text())
    shop = Shop(tmp_path, "second")
    with clock_at(BEGINNING + 70 * 60):
        async with shop.rt as rt, Client(tmp_path) as daemon:
            await decide_what_waits(rt)
            await until(lambda: shop.calls.count("job-hourly-stalls") == 3)
            await check_runs(rt, daemon)
            await check_actors(rt, daemon)
            await check_sessions(rt)

    # An operator asked for the first two again, and the third is idempotent.
    assert sorted(shop.effects) == sorted(["again-hangs", "charge", "notice-hangs", "asked", "shipping", "step-asks"])
    assert sorted(shop.calls) == sorted(f"job-{call}" for call in UNFINISHED_CALLS.split())
    assert_valid(shop.model.requests)
    mail = shop.model.requests[shop.calls.index("job-mail-stalls")]
    assert mail.system.startswith("Serve Bob in first.")
    assert [each.text for each in mail.messages if each.role == "user"] == [
        "job-replaced-stalls",
        "job-mail-stalls",
        "One.",
    ]
    assert mail.messages[-1].attachments[0].data == image("sent").data
