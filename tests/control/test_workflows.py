"""What an operator sees of workflows, and gives to them."""

import asyncio
import json

import pytest

from runtime import Context, Role, ask_user
from runtime.control import OfflineOperations, _observer, _rows
from runtime.control import operations as ops
from runtime.control._http import _wire
from runtime.control._messages import read_answer
from runtime.errors import UsageError
from runtime.journal import JournalSettings
from runtime.testing import tool_call
from tests.control.harness import serving
from tests.support import workflows
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("deployment")


@pytest.fixture
async def live(tmp_path):
    async with serving(tmp_path / "state", roles=workflows.roles()) as running:
        yield running


async def start(live, role, task, id="r"):
    await live.perform(ops.Submit(str(task), role=role, id=id, session=id))
    return f"{id}/{role}/0"


async def needs(live, id="r", count=1):
    async def look():
        found = (await live.perform(ops.Show(id)))["waiting_for"]
        return len(found) == count and found

    return await until(look)


async def output(live, id="r"):
    result = await live.perform(ops.Wait(id))
    assert result["status"] == "completed", result
    return result["output"]


async def cut_off(live, folder, id="r"):
    """A run whose payment has an unknown outcome."""
    folder.mkdir(exist_ok=True)
    (folder / "hold").touch()
    key = await start(live, "payer", folder, id)
    await until(lambda: asyncio.to_thread(workflows.paid, folder))
    await live.perform(ops.Kill(key))
    [waiting] = await needs(live, id)
    (folder / "hold").unlink()
    return waiting


async def diverge(live, folder, id="r"):
    folder.mkdir(exist_ok=True)
    await live.actor(key := await start(live, "changing", folder, id), status="receiving")
    (folder / "changed").touch()
    await live.perform(ops.Restart(key))
    return (await needs(live, id))[0]


async def gauges(live):
    """Each summed over the workers."""
    found = {}
    for line in (await live.perform(ops.Metrics()))["text"].splitlines():
        if line.startswith("beamtree_"):
            name = line.split('kind="')[1].split('"')[0] if "agent_waits" in line else line.split()[0].split("{")[0]
            found[name] = found.get(name, 0) + float(line.split()[-1])
    return found


@pytest.mark.one_process
def test_what_a_person_types_is_never_a_no_that_counts_as_true():
    typed = ["no", " No. ", "N", "FALSE", "\ufeffno\r\n", "yes", "Y", "True!", '"no"', "007", "1.10", "Norway", "notes"]
    assert list(map(read_answer, typed)) == [*[False] * 5, *[True] * 3, "no", "007", "1.10", "Norway", "notes"]
    for text in ("no thanks", "No, too much", "nope", "'no'", "Don't", "not yet", "false?", "denied"):
        with pytest.raises(UsageError, match="would count as true"):
            read_answer(text)


async def test_text_and_json_reach_a_topic_over_http_once_for_each_id(live):
    await live.actor(await start(live, "collector", 6), status="receiving")
    by_key = {"session": "r", "role": "collector", "index": 0}
    said = []
    for message in (
        {"run": "r", "text": "No"},
        {"run": "r", "value": "no"},
        {"run": "r", "value": -1, "id": "once"},
        {"run": "r", "value": -1, "id": "once"},
        {"run": "r", "value": None},
        {**by_key, "value": {"a": [1]}},
        {**by_key, "text": "12"},
    ):
        async with live.http.post("/api/send", json={"topic": "in", **message}) as response:
            said.append((await response.json())["message"])
    assert json.loads(await output(live)) == [False, "no", -1, None, {"a": [1]}, "12"]
    assert said[:2] == ["sent false to run r on topic in", 'sent the text "no" to run r on topic in']


async def test_a_send_or_a_resolve_that_makes_no_sense_is_refused_and_changes_nothing(live):
    await start(live, "asker", "Well?")
    [question] = await needs(live)
    for mistake, cause in [
        (ops.Send(run="r", topic="manager"), "text is missing"),
        (ops.Send("a", run="r", value=1), "not both"),
        (ops.Send("a"), "session is missing"),
        (ops.Send("a", "r", topic="manager"), "one run or one agent"),
        (ops.Send("a", "r", "ask/er", 0), "a key's role must be"),
        (ops.Send(" ", run="r", topic="manager"), "empty"),
        (ops.Send("no way", run="r", topic="manager"), "would count as true"),
        (ops.Send("yes", run="r", question="another"), "no open question"),
        (ops.Send("yes", run="nobody", topic="manager"), "no run"),
        (ops.Resolve("r", "result"), "needs a value"),
        (ops.Resolve("r", "retry"), "no step to resolve"),
    ]:
        with pytest.raises(UsageError, match=cause):
            await live.perform(mistake)
    for astray in (ops.Steer("r", "yes"), ops.Send("yes", run="r", topic="manger")):
        assert "does not answer its open question on topic manager" in (await live.perform(astray))["message"]
    assert await needs(live) == [question]


async def test_a_question_is_answered_by_its_id_and_only_once(live):
    await start(live, "two_questions", "go")
    ann, bo = await needs(live, count=2)
    for _ in range(2):
        await live.perform(ops.Send("no", run="r", question=bo["id"], id="retried"))
    with pytest.raises(UsageError) as refusal:
        await live.perform(ops.Send("no", run="r", question=bo["id"]))
    assert refusal.value.kind == "not_waiting"
    await live.perform(ops.Send("yes", run="r", question=ann["id"]))
    assert await output(live) == "[true, false]"


async def test_text_with_no_topic_stays_text_so_a_no_is_kept_from_a_question(live):
    await start(live, "plain_asker", "Pay?")
    await needs(live)
    for no in (ops.Steer("r", "no"), ops.Send("No", "r"), ops.Send("false", run="r", id="m")):
        with pytest.raises(UsageError, match="beamtree send --run r --question"):
            await live.perform(no)
    await live.perform(ops.Steer("r", "yes"))
    assert await output(live) == '"yes"'


async def test_a_model_that_asks_its_user_gets_the_words_as_they_were_typed(tmp_path):
    def script(request):
        last = request.messages[-1]
        return last.text if last.role == "tool" else tool_call("ask_user", question="The red one?")

    async with serving(tmp_path, script=script, roles={"helper": Role(tools=[ask_user])}) as live:
        await start(live, "helper", "Choose")
        [question] = await needs(live)
        await live.perform(ops.Send("No, the blue one", run="r", question=question["id"]))
        assert await output(live) == "No, the blue one"


@pytest.mark.parametrize(
    ("action", "value", "result", "payments"), [("result", {"value": -3}, -3, [7]), ("retry", {}, 7, [7, 7])]
)
async def test_an_unknown_outcome_is_resolved_over_http(live, tmp_path, action, value, result, payments):
    waiting = await cut_off(live, tmp_path)
    assert waiting["kind"] == "outcome_unknown"
    async with live.http.post(
        "/api/resolve", json={"id": "r", "action": action, "step": waiting["id"], **value}
    ) as done:
        assert done.status == 200
    assert (await output(live), workflows.paid(tmp_path)) == (f"paid {result}", payments)


@pytest.mark.parametrize(("action", "result", "payments"), [("reuse", 7, [7]), ("retry", 8, [7, 8])])
async def test_why_shows_both_calls_of_a_divergence_which_is_then_resolved(live, tmp_path, action, result, payments):
    await diverge(live, tmp_path)
    await live.actor("r/changing/0", status="diverged")
    [waiting] = (await live.perform(ops.Why("r/changing/0")))["waiting_for"]
    assert (waiting["call"][-2:], waiting["instead"][-2:]) == ("7)", "8)")
    await live.perform(ops.Resolve("r", action))
    await live.perform(ops.Send("now", run="r", topic="go"))
    assert (await output(live), workflows.paid(tmp_path)) == (f"paid {result}", payments)


@pytest.mark.parametrize("idle", [0, 600], ids=["parked", "in memory"])
async def test_dump_and_the_metrics_tell_each_wait_and_call_none_stuck(tmp_path, idle):
    async with serving(tmp_path / "state", roles=workflows.roles(), limits={"session_idle": idle}) as live:
        expected = {
            await start(live, "sleeper", 9999, "a"): ("sleeping", False),
            await start(live, "collector", 1, "b"): ("receiving", False),
            await start(live, "asker", "A secret?", "c"): ("waiting", True),
            (await cut_off(live, tmp_path / "d", "d"))["key"]: ("outcome_unknown", True),
            (await diverge(live, tmp_path / "e", "e"))["key"]: ("diverged", True),
        }
        for key, (status, _) in expected.items():
            await live.actor(key, status=status, **({} if idle else {"parked": True}))
        stuck = await live.perform(ops.Dump(stuck=True, stuck_after=0))
        assert ([row for row in stuck["actors"] if "run" in row], stuck["needing_person"]) == ([], 3)
        dumps = [await live.perform(ops.Dump(stuck_after=0))]
        assert "secret" not in json.dumps(
            [dumps, await live.perform(ops.Why("c/asker/0")), await live.perform(ops.Runs())]
        )
        assert str(tmp_path / "e") not in json.dumps([dumps, await live.perform(ops.Runs())])
        assert "person" not in (await live.perform(ops.Why("a/sleeper/0")))["cause"]
        waits = dict.fromkeys(("sleeping", "receiving", "question", "outcome_unknown", "diverged"), 1)
        totals = {"approval": 0, "beamtree_agents_waiting": 3, "beamtree_actors_stuck": 0}
        assert (waits | totals).items() <= (await gauges(live)).items()
    dumps.append(await OfflineOperations(JournalSettings(), tmp_path / "state").perform(ops.Dump(stuck_after=0)))
    for dump in dumps:
        agents = [row for row in dump["actors"] if "run" in row]
        assert {row["key"]: (row["status"], row["waits_for_person"]) for row in agents} == expected
        assert not any(row["stuck"] for row in agents)


@pytest.mark.one_process
async def test_sleepers_neither_flood_a_dump_nor_hide_a_run_that_needs_a_person(tmp_path, monkeypatch):
    monkeypatch.setattr(_observer, "MOST_PARKED", 6)
    monkeypatch.setattr(_rows, "_MOST_UNFILTERED", 2)
    async with serving(tmp_path, roles=workflows.roles(), limits={"session_idle": 0}) as live:
        for number in range(8):
            await start(live, "sleeper", 9999, f"s{number}")

        async def parked():
            return (await live.perform(ops.Dump()))["parked_runs"] == 8

        await until(parked)
        await start(live, "boss", "Well?")
        await live.actor("r/asker/0", parked=True)
        dumps = [await live.perform(ops.Dump())]
        assert all("run" in row for row in dumps[0]["actors"] if "parked" in row)
        assert len((await live.perform(ops.Dump(role="sleeper")))["actors"]) == 6
    dumps.append(await OfflineOperations(JournalSettings(), tmp_path).perform(ops.Dump()))
    for dump in dumps:
        assert sorted(row["role"] for row in dump["actors"] if "run" in row) == ["asker", "boss", "sleeper", "sleeper"]
        assert dump["parked_runs"] == 9


async def test_runs_send_to_each_other_by_id_and_by_key(live):
    pairs = {"a": "b", "b": "a", "c": "d/partner/0", "d": "c/partner/0"}
    await asyncio.gather(*(start(live, "partner", other, id) for id, other in pairs.items()))
    for id in pairs:
        await live.actor(f"{id}/partner/0", status="receiving")
    await asyncio.gather(*(live.perform(ops.Send("now", run=id, topic="go")) for id in pairs))
    assert [await output(live, id) for id in pairs] == ["[0, 1, 2]"] * 4


async def test_an_openai_stream_tells_in_comments_how_to_answer(live, monkeypatch):
    monkeypatch.setattr(_wire, "KEEP_ALIVE", 0.05)
    request = {"model": "asker", "stream": True, "messages": [{"role": "user", "content": "Pay?\n\ndata: [DONE]"}]}
    async with live.http.post("/v1/chat/completions", json=request) as response:
        lines = []
        while "To answer" not in (line := (await response.content.readline()).decode()):
            lines.append(line)
        [run] = (await live.perform(ops.Runs()))["runs"]
        assert f"beamtree send --run {run['id']} --question " in line
        await live.perform(ops.Send("no", run=run["id"], topic="manager"))
        assert '"content":"false"' in await response.text()
    assert sum(line.startswith("data:") for line in lines) == 1


@pytest.mark.parametrize("later_runs", [0, 100])
async def test_a_no_reaches_no_question_as_text_however_its_agents_are_named(tmp_path, later_runs):
    async def confirm(task: str, ctx: Context) -> str:
        return "paid" if await ctx.receive(prompt=task) else "not paid"

    async def idle(task: str, ctx: Context) -> None:
        await ctx.receive("never")

    async with serving(tmp_path / "state", roles={"confirm": Role(body=confirm), "idle": Role(body=idle)}) as live:
        await start(live, "confirm", "Pay?")
        [question] = await needs(live)
        await asyncio.gather(*(live.perform(ops.Submit("x", role="idle", session="r")) for _ in range(later_runs)))
        for agents in ({}, {"role": "confirm"}, {"index": 0}, {"role": "confirm", "index": 0}):
            with pytest.raises(UsageError, match="count as true"):
                await live.perform(ops.Send("no", "r", **agents))
        with pytest.raises(UsageError, match="no agent"):
            await live.perform(ops.Send("no", "r", "confirm", 1))
        await live.perform(ops.Send("no", run="r", question=question["id"]))
        assert await output(live) == "not paid"
