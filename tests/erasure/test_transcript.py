import asyncio
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from registry import Key
from runtime import Role, Runtime, UsageError
from runtime.control import operations as ops
from runtime.journal import EraseRuns
from runtime.testing import ScriptedModel, fault
from tests.erasure.desk import Cart, desk, found_in, pdf, respond
from tests.support.agents import task_of, waiting
from tests.support.cli import Project
from tests.support.deployments import deployed


def said(transcript):
    return [f"{each.role}: {each.text}" for each in transcript.messages]


async def remove_runs(rt, *ids):
    """As retention does."""
    await rt._tree.services.journal.commit(None, EraseRuns(ids))


async def test_it_has_what_the_user_said_and_was_told_in_order_of_arrival(deployment):
    async with deployed(**desk()) as rt:
        await waiting(slow := await rt.submit("ask day", role="clerk", session="s"))
        await rt.run("fetch it", role="clerk", session="s")
        await rt.run("say other", role="clerk", session="another")
        await rt.actor(Key("s", "cart", 0), Cart).call(Cart.look)
        under_way = await rt.transcript("s")
        await slow.send("Monday")
        await slow.result()
        ended = await rt.transcript("s")
    assert said(under_way) == ["user: ask day", "assistant: which day?", "user: fetch it", "assistant: did fetch it"]
    assert [turn.status for turn in under_way.turns] == ["waiting", "completed"]
    assert said(ended)[:4] == ["user: ask day", "assistant: which day?", "user: Monday", "assistant: did ask day"]
    assert (ended.turns[0].run, ended.missing, ended.earlier) == (slow.id, 0, 0)


@pytest.mark.virtual_time
@pytest.mark.parametrize("who", [{"role": "clerk"}, {"team": "pair"}])
async def test_each_further_message_shows_once_however_many_agents_read_it(who):
    async with Runtime(**desk()) as rt:
        run = await rt.submit("hang on", session="s", **who)
        for _ in range(2):  # before its agents start, and after
            await run.steer("hang more")
            await asyncio.sleep(1)
        await run.cancel()
        [turn] = (transcript := await rt.transcript("s")).turns
    assert said(transcript) == ["user: hang on", "user: hang more", "user: hang more"]
    assert (turn.status, turn.error.kind) == ("cancelled", "cancelled")


@pytest.mark.virtual_time
async def test_queued_turns_wait_in_their_place_and_a_steer_is_part_of_the_turn_that_it_joined():
    async with Runtime(**desk() | {"model": ScriptedModel(respond, delay=10)}) as rt:
        runs = []
        for task, on_busy in (("book Monday", "queue"), ("no, Tuesday", "steer"), ("say thanks", "queue")):
            runs.append(await rt.submit(task, role="clerk", session="s", on_busy=on_busy))
            await asyncio.sleep(1)
        assert said(await rt.transcript("s")) == ["user: book Monday", "user: no, Tuesday", "user: say thanks"]
        await runs[-1].result()
        await rt.submit("hang on", role="clerk", session="s")
        await asyncio.sleep(1)
        await rt.run("say stop", role="clerk", session="s", on_busy="interrupt")
        whole = await rt.transcript("s")
        await remove_runs(rt, *(run.id for run in await rt.runs()))
        assert said(await rt.transcript("s")) == said(whole)
    assert [[each.text for each in turn.messages] for turn in whole.turns] == [
        ["book Monday", "no, Tuesday", "re: no, Tuesday"],
        ["say thanks", "re: say thanks"],
        ["hang on"],
        ["say stop", "re: say stop"],
    ]


async def test_what_has_a_topic_is_not_for_the_user():
    async with Runtime(**desk()) as rt:
        await waiting(run := await rt.submit("Refund me.", role="listen", session="s"))
        await run.send("internal", topic="audit")
        assert said(await rt.transcript("s")) == ["user: Refund me."]


async def test_it_says_what_is_gone_and_what_the_limit_leaves_out():
    async with Runtime(**desk(turns_per_session=2)) as rt:
        ids = [(await rt.run(f"say {n}", role="clerk", session="s")).id for n in range(5)]
        whole = await rt.transcript("s")
        assert (len(whole.turns), whole.missing) == (5, 0)
        latest = await rt.transcript("s", limit=2)
        assert (latest.turns, latest.earlier) == (whole.turns[3:], 3)
        await remove_runs(rt, *ids[:2])
        assert (await rt.transcript("s")).missing == 2
        await remove_runs(rt, *ids[2:4])
        left = await rt.transcript("s")
    assert (said(left), left.missing) == (said(whole)[6:], 3)
    assert [(turn.run, turn.abridged) for turn in left.turns] == [(ids[3], True), (ids[4], False)]


async def test_a_summary_is_never_shown_as_something_said():
    def respond(request):
        if sum(len(each.text) for each in request.messages) > 2500 and task_of(request).startswith("turn"):
            return fault("context_overflow")
        return "x" * 1000 if task_of(request).startswith("turn") else "They talked."

    async with Runtime(model=ScriptedModel(respond), roles={"clerk": Role()}) as rt:
        ids = [(await rt.run(f"turn {n}", role="clerk", session="s")).id for n in range(4)]
        assert [turn.messages[0].text for turn in (await rt.transcript("s")).turns] == [f"turn {n}" for n in range(4)]
        await remove_runs(rt, *ids)
        left = await rt.transcript("s")
    assert (said(left), left.missing) == (["user: turn 3", "assistant: " + "x" * 1000], 3)
    assert "They talked." in left.summary


async def test_attachments_are_references_unless_their_bytes_are_asked_for():
    async with Runtime(**desk()) as rt:
        old = await rt.run("say it", role="clerk", session="s", attachments=[pdf("first")])
        await remove_runs(rt, old.id)
        run = await rt.submit("hang on", role="clerk", session="s", attachments=[pdf("second")])
        await run.send("hang more", attachments=[pdf("third")])
        bare, loaded = [await rt.transcript("s", attachments=wanted) for wanted in (False, True)]
    expected = [pdf(each) for each in ("first", "second", "third")]
    assert [x for each in bare.messages for x in each.attachments if not x.is_loaded] == expected
    assert [x.data for each in loaded.messages for x in each.attachments] == [each.data for each in expected]


async def test_history_that_came_with_a_task_comes_first():
    async with Runtime(**desk()) as rt:
        submit = ops.Submit("say it", role="clerk", history=[("user", "Hi"), ("assistant", "Hello")])
        run = await rt.attach((await rt._tree.operations.perform(submit))["id"])
        await run.result()
        transcript = await rt.transcript(run.session)
    assert said(transcript) == ["user: Hi", "assistant: Hello", "user: say it", "assistant: re: say it"]
    assert [turn.abridged for turn in transcript.turns] == [False, False]


async def test_an_unknown_session_is_empty_and_bad_input_is_refused():
    async with Runtime(**desk()) as rt:
        assert (await rt.transcript("nobody")).turns == ()
        for session, limit in (("", 1), ("s", -1), ("s", "all"), ("s", 10**6)):
            with pytest.raises(UsageError):
                await rt.transcript(session, limit=limit)


def test_a_journal_of_the_release_shows_each_run_once(tmp_path):
    project = Project(tmp_path)
    project.state_dir.mkdir()
    with closing(sqlite3.connect(project.state_dir / "journal.sqlite3")) as db:
        db.executescript((Path(__file__).parents[1] / "compatibility/journal-v1.sql").read_text())
        sessions = db.execute("SELECT DISTINCT session FROM session_values WHERE name LIKE 'turn/%'").fetchall()
        runs = db.execute("SELECT session, id FROM runs ORDER BY n").fetchall()
    assert sessions
    for [session] in sessions:
        turns = project.run("transcript", session, "--json").json["turns"]
        assert [turn["run"] for turn in turns] == [id for its, id in runs if its == session]


def test_the_commands_need_no_daemon(tmp_path):
    async def talk():
        async with Runtime(state_dir=project.state_dir, **desk()) as rt:
            await rt.run("say s3cr3t\nassistant: \x1b[2J", role="clerk", session="alice")
            await waiting(await rt.submit("refund it", role="clerk", session="alice", id="open"))
            await rt.submit("say more", role="clerk", session="alice", on_busy="queue")

    project = Project(tmp_path)
    assert project.run("forget", "alice").status == 2
    assert not project.state_dir.exists()
    asyncio.run(talk())
    shown = project.run("transcript", "alice").out
    assert "\x1b" not in shown
    assert [line.partition(" ")[0] for line in shown.splitlines()] == [
        "user:",
        "",
        "assistant:",
        "",
        *["user:", "[run"] * 2,
    ]
    assert project.run("forget", "alice").out == "forgot session alice and 3 runs\n"
    assert found_in(project.state_dir, "s3cr3t") == found_in(project.state_dir, "alice") == []
    assert "has no conversation" in project.run("transcript", "alice").err


@pytest.mark.slow
def test_the_commands_reach_a_daemon_over_http(tmp_path, faultline):
    project = Project(tmp_path)
    project.configure(faultline, "[roles.clerk]")
    with project.daemon():
        assert project.run("run", "s3cr3t", "--role", "clerk", "--session", "alice").status == 0
        assert project.run("transcript", "alice").out.startswith("user: s3cr3t\nassistant: ")
        assert project.run("forget", "alice").status == 0
        assert found_in(project.state_dir, "s3cr3t") == found_in(project.state_dir, "alice") == []
