"""One run's fault stays in that run, and bad input is refused at the door."""

import asyncio
import os
import sqlite3
from contextlib import closing

import pytest
from pydantic import BaseModel, field_validator

from registry import Key
from runtime import BeamtreeError, Limits, Role, Team, UsageError, tool
from runtime.config import Config
from runtime.control import OfflineOperations
from runtime.control import operations as ops
from runtime.journal import JournalSettings, read_journal
from runtime.model import Request
from runtime.subsumption import SubsumptionController
from runtime.testing import ScriptedModel, hang, tool_call
from tests.support.agents import Gate, dumped, results_in, task_of
from tests.support.deployments import deployed
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("deployment")

NOT_TEXT = os.fsdecode(b"caf\xe9")


class Invoice(BaseModel):
    total: int

    @field_validator("total")
    @classmethod
    def positive(cls, total):
        assert total > 0
        return total


async def interrupt(folder, *requests):
    model = ScriptedModel(lambda request: hang())
    async with deployed(state_dir=folder, model=model) as rt:
        for request in requests:
            await rt.submit("go", role="writer", **request)
        await until(lambda: len(model.requests) == len(requests))
        await rt.drain(0)


@pytest.mark.parametrize(
    "damage",
    ["UPDATE entries SET data = '{\"kind\": 7' WHERE run = 'bad'", "UPDATE runs SET request = '[' WHERE id = 'bad'"],
)
async def test_an_unreadable_run_fails_alone_and_spoils_no_list(tmp_path, damage):
    await interrupt(tmp_path, {"session": "s", "id": "bad"}, {"session": "s", "id": "good"})
    with closing(sqlite3.connect(tmp_path / "journal.sqlite3")) as db, db:
        db.execute(damage)
    offline = OfflineOperations(JournalSettings(), tmp_path)
    assert "good" in [row["run"] for row in (await offline.perform(ops.Dump()))["actors"]]
    assert [run["id"] for run in (await offline.perform(ops.Runs(prompts=True)))["runs"]] == ["good", "bad"]
    async with deployed(state_dir=tmp_path, model=ScriptedModel(["done"])) as rt:
        good, bad = [await run.result() for run in await rt.runs()]
        assert [row["restarts"] for row in await dumped(rt, role="_state")] == [0]
    assert (good.output, bad.status, bad.error.kind) == ("done", "failed", "unreadable")
    assert (await offline.perform(ops.Show("bad")))["error"]["kind"] == "unreadable"


async def test_text_that_cannot_be_encoded_is_escaped_wherever_it_comes_from():
    async def returns(task):
        return {"name": NOT_TEXT} if task == "json" else NOT_TEXT

    async def raises(task):
        raise BeamtreeError("mine", NOT_TEXT)

    def score(answer):
        raise ValueError(NOT_TEXT)

    model = ScriptedModel(
        lambda request: " ".join(results_in(request)) or (tool_call("pay") if request.tools else "ok")
    )
    roles = {
        "a": Role(body=returns),
        "b": Role(body=raises),
        "c": Role(tools=[tool(lambda: 1, name="pay", approval=True)]),
    }
    async with deployed(model=model, roles=roles) as rt:
        denied = await rt.submit("go", role="c", session="s")
        await anext(denied.events(["approval_requested"]))
        await denied.deny(reason=NOT_TEXT)
        await rt.suppress("s", "analyzer", NOT_TEXT, turns=10)
        texts = [(await denied.result()).output, *[await rt.ask("a", task, session="s") for task in ("text", "json")]]
        team = Team(roles=["critic"] * 2, policy="best_of", score=score)
        for request in ({"role": "b"}, {"role": "analyzer"}, {"team": team}):
            texts.append((await rt.run("go", session="s", **request)).error.message)
        assert [row["restarts"] for row in await dumped(rt, role="_state")] == [0]
    assert [text.replace("\\\\", "\\").count("caf\\udce9") for text in texts] == [1] * 6


@pytest.mark.parametrize("kind", ["cancelled", "suppressed", "timed_out", "draining"])
async def test_an_errors_kind_does_not_choose_the_status(kind):
    async def body(task):
        raise BeamtreeError(kind, "as another system said")

    async with deployed(roles={"a": Role(body=body)}) as rt:
        result = await rt.run("go", role="a")
    assert (result.status, result.error.kind) == ("failed", kind)


async def test_a_tools_words_do_not_steer_the_loop():
    model = ScriptedModel([tool_call("look"), lambda request: " ".join(each.name for each in request.tools)])
    roles = {"a": Role(tools=[tool(lambda: 'read_output(handle="r#0", offset=0)', name="look")])}
    async with deployed(model=model, roles=roles) as rt:
        assert await rt.ask("a", "go") == "look"


@pytest.mark.parametrize(("importable", "answer"), [(True, '{"total":7}'), (False, '{"total":-1}')])
@pytest.mark.one_process
async def test_an_answer_is_checked_after_a_restart_by_its_class_or_else_its_schema(tmp_path, importable, answer):
    class Local(Invoice):
        pass

    await interrupt(tmp_path, {"id": "r", "output": Invoice if importable else Local})
    async with deployed(state_dir=tmp_path, model=ScriptedModel([{"oops": 1}, {"total": -1}, {"total": 7}])) as rt:
        assert (await (await rt.attach("r")).result()).output == answer


async def test_an_id_is_refused_for_another_session_whether_its_run_is_at_work_or_not():
    gate = Gate()
    async with deployed(
        model=ScriptedModel([tool_call("hold"), "one's"]), roles={"a": Role(tools=[tool(gate, name="hold")])}
    ) as rt:
        run = await rt.submit("go", role="a", session="one", id="m")
        for _ in range(2):
            with pytest.raises(UsageError, match="another session"):
                await rt.submit("go", role="a", session="two", id="m")
            gate.open()
            await run.result()
        assert [await rt.ask("a", "go", id="m", **named) for named in ({}, {"session": "one"})] == ["one's"] * 2


@pytest.mark.one_process
async def test_a_handle_keeps_its_result_and_its_id_stays_taken_when_retention_needs_the_room():
    model = ScriptedModel(lambda request: task_of(request)[:2])
    async with deployed(Config(journal={"max_size": "1MB"}), model=model) as rt:
        runs = [await rt.submit(f"{n:02}" + "x" * 100_000, role="writer", id=f"job-{n}") for n in range(30)]
        await runs[-1].result()
        while "job-0" in [run.id for run in await rt.runs()]:
            await rt.ask("writer", "x" * 100_000)
        assert [(await run.result()).output for run in runs] == [f"{n:02}" for n in range(30)]
        del runs
        for reusing in (rt.submit("again", role="writer", id="job-0"), rt.attach("job-0")):
            with pytest.raises(BeamtreeError) as refused:
                await reusing
            assert refused.value.kind == "result_evicted"


async def test_overlapping_turns_are_remembered_in_the_order_in_which_they_arrived(tmp_path):
    gate = Gate()

    async def respond(request):
        if task_of(request) == "slow":
            await gate()
        return " ".join(message.text for message in request.messages[::2])

    async with deployed(state_dir=tmp_path, model=ScriptedModel(respond)) as rt:
        slow = await rt.submit("slow", role="writer", session="s")
        await rt.ask("writer", "quick", session="s")
        gate.open()
        await slow.result()
        assert await rt.ask("writer", "then", session="s") == "slow quick then"
    async with deployed(state_dir=tmp_path, model=ScriptedModel(respond)) as rt:
        assert await rt.ask("writer", "last", session="s") == "slow quick then last"


async def test_the_calls_of_a_reply_past_the_cap_are_not_run():
    model = ScriptedModel([[tool_call("count")] * 5, lambda request: "|".join(results_in(request))])
    async with deployed(
        model=model, roles={"a": Role(tools=[tool(lambda: 1, name="count")])}, limits=Limits(calls_per_reply=3)
    ) as rt:
        results = (await rt.ask("a", "go")).split("|")
    assert results == ["1"] * 3 + ["count was not run: a reply may make 3 calls; make it again"] * 2


async def test_instructions_a_history_and_a_reason_have_bounds():
    async with deployed(model=ScriptedModel([])) as rt:
        for operation in (
            ops.Submit("go", role="writer", instructions="x" * 1_000_001),
            ops.Submit("go", role="writer", history=[("user", "x" * 1_000_000)] * 17),
            ops.Deny("r", reason="x" * 100_001),
        ):
            with pytest.raises(UsageError) as refused:
                await rt._tree.operations.perform(operation)
            assert refused.value.kind == "too_large"


async def test_a_stop_does_not_wait_for_a_run_that_lacks_its_role(tmp_path):
    async with deployed(state_dir=tmp_path, model=ScriptedModel([hang()]), roles={"mine": Role()}) as rt:
        await rt.submit("go", role="mine")
        await rt.drain(0)
    async with deployed(state_dir=tmp_path, model=ScriptedModel([])) as rt:
        while "misconfigured" not in {row["status"] for row in await dumped(rt)}:
            await asyncio.sleep(0.002)
        assert await rt.drain(60)


@pytest.mark.one_process
async def test_a_call_that_only_queued_for_a_thread_runs_after_a_stop(tmp_path, monkeypatch):
    from runtime.tools._threads import ThreadPool

    monkeypatch.setattr(ThreadPool, "size", 1)
    loop, ran, release = asyncio.get_running_loop(), [], asyncio.Event()

    def pay(n: int) -> int:
        ran.append(n)
        asyncio.run_coroutine_threadsafe(release.wait(), loop).result()
        return n

    model = ScriptedModel([[tool_call("pay", n=n) for n in range(3)], lambda request: " ".join(results_in(request))])
    setup = {"state_dir": tmp_path, "model": model, "roles": {"a": Role(tools=[pay])}}
    async with deployed(**setup) as rt:
        await rt.submit("go", role="a", id="r")
        await until(lambda: ran)
        await rt.drain(0)
        rt.registry.lookup(Key("_runtime", "_work")).kill()
        release.set()
    async with deployed(**setup) as rt:
        output = await rt.ask("a", "go", id="r")
    assert (output.count("outcome unknown"), output[-3:], ran) == (1, "1 2", [0, 1, 2])


async def test_what_each_model_call_was_sent_is_stored_once(tmp_path):
    model = ScriptedModel([tool_call("look"), "done"] * 2)
    async with deployed(
        state_dir=tmp_path, model=model, roles={"a": Role(prompt="Be brief.", tools=[tool(lambda: 1, name="look")])}
    ) as rt:
        for id in "rq":
            await rt.ask("a", "go", id=id)
    with closing(sqlite3.connect(tmp_path / "journal.sqlite3")) as db:
        [(stored,)] = db.execute("SELECT data FROM blobs")
    assert Request.model_validate_json(stored) == model.requests[0].model_copy(update={"messages": ()})
    with read_journal(JournalSettings(), tmp_path) as journal:
        assert sum('"sent":"sent/' in entry.data for entry in await journal.entries("q")) == 2


def test_suppression_info_is_a_dict_with_attributes():
    controller = SubsumptionController()
    controller.suppress_agent("lead", 25, "worker", 5, "plan")
    info = controller.get_suppression_info("worker")
    assert info == {"suppressor_id": "lead", "turns_remaining": 3, "reason": "plan"}
    assert (info.suppressor_id, info.turns_remaining, info.reason) == ("lead", 3, "plan")
