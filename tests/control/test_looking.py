"""dump, why, and what a dead runtime's journal tells."""

import asyncio
import json
import threading
from contextlib import suppress

import pytest

from actors import Actor
from registry import Key
from runtime.agents import Role
from runtime.control import OfflineOperations
from runtime.control import operations as ops
from runtime.errors import UsageError
from runtime.journal import JournalSettings
from runtime.providers import ProviderSettings
from runtime.testing import ScriptedModel, fault, tool_call
from supervisors import ChildSpec
from tests.control import harness
from tests.control.harness import serving
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("deployment")


class Chatterbox:
    async def send(self, model, request, listener):
        while True:
            await listener.text("word ")
            await asyncio.sleep(0.01)


class Plain(Actor):
    def __init__(self, extras=None):
        self.extras = extras or {}

    async def hang(self):
        await asyncio.Event().wait()

    async def ask(self, other):
        await other.call(Plain.hang, timeout=None)

    async def ignore_the_kill(self, done):
        while not done.is_set():
            with suppress(asyncio.CancelledError):
                await done.wait()

    def describe(self):
        return self.extras


async def stuck_keys(live, after):
    return {row["key"] for row in (await live.perform(ops.Dump(stuck=True, stuck_after=after)))["actors"]}


async def test_streaming_rate_limited_hung_and_suppressed_agents_are_told_apart(tmp_path):
    limited = ScriptedModel(lambda request: fault("rate_limited", retry_after=30))
    providers = {"chatty": ProviderSettings(wire=Chatterbox()), "limited": ProviderSettings(wire=limited)}
    roles = {"streamer": Role(model="chatty/m"), "throttled": Role(model="limited/m"), "paused": Role(model="chatty/m")}
    async with serving(tmp_path, providers=providers, roles=roles) as live:
        for role in ("streamer", "throttled", "hanger", "paused"):
            await live.perform(ops.Submit("work", role=role, session=role))
        await live.actor("paused/paused/0", status="streaming")
        await live.perform(ops.Suppress("paused", "paused", "too costly", turns=2))

        await live.actor("streamer/streamer/0", status="streaming")
        throttled = await live.actor("throttled/throttled/0", status="rate_limited")
        hung = await live.hanging("hanger/hanger/0")
        paused = await live.actor("paused/paused/0", status="suppressed")
        assert "limited" in throttled["waiting_on"]
        assert hung["waiting_on"] == "tool wait_for_ever"
        assert (paused["suppression"]["reason"], paused["suppression"]["turns_remaining"]) == ("too costly", 2)

        assert "too costly" in (await live.perform(ops.Why(paused["key"])))["cause"]

        async def only_the_stalled():
            return await stuck_keys(live, 0.3) == {"hanger/hanger/0", "throttled/throttled/0"}

        await until(only_the_stalled)
        provider = next(each for each in (await live.perform(ops.Dump()))["providers"] if each["name"] == "limited")
        assert (provider["breaker"], provider["in_flight"], provider["queued"]) == ("closed", 0, 1)
        cause = (await live.perform(ops.Why(throttled["key"])))["cause"]
        assert "provider limited has 0 in flight and 1 queued" in cause
        assert "it is paused for" in cause


async def test_suppressing_an_agent_does_not_hide_the_hung_tool_that_its_run_waits_for(live):
    await live.perform(ops.Submit("work", role="hanger", session="s"))
    await live.hanging("s/hanger/0")
    await live.perform(ops.Suppress("s", "hanger"))
    await live.actor("s/hanger/0", status="suppressed")
    assert "s/hanger/0" in await stuck_keys(live, 0)


async def test_why_of_an_agent_that_a_suppression_keeps_from_starting_says_so(live):
    await live.perform(ops.Suppress("s", "writer", "too costly"))
    with pytest.raises(UsageError, match=r"suppressed by operator \(too costly\)"):
        await live.perform(ops.Why("s/writer/0"))
    with pytest.raises(UsageError, match="may have finished"):
        await live.perform(ops.Why("s/critic/0"))


@pytest.mark.one_process
async def test_why_names_the_line_that_a_blocking_tool_hangs_on_even_once_it_is_abandoned(tmp_path):
    release = threading.Event()

    def send_mail() -> None:
        release.wait(60)

    line = f"{__file__}:{send_mail.__code__.co_firstlineno + 1} in "
    async with serving(tmp_path, roles={"mailer": Role(tools=[send_mail])}) as live:
        await live.perform(ops.Submit("work", role="mailer", session="s", id="r"))

        async def names_the_line():
            return line in (await live.perform(ops.Why("s/mailer/0")))["cause"]

        await live.actor("s/mailer/0", status="tool")
        await until(names_the_line)
        await live.perform(ops.Cancel("r"))
        zombie = await live.actor("_runtime/_tool_thread/0", status="zombie")
        cause = (await live.perform(ops.Why(zombie["key"])))["cause"]
        release.set()
    assert "tool send_mail, abandoned" in cause
    assert line in cause


async def test_runs_tells_which_wait_for_approval_and_what_they_have_spent_live_or_dead(tmp_path):
    async with serving(tmp_path) as live:
        await live.perform(ops.Submit("work", role="mailer", session="s"))
        await live.actor("s/mailer/0", status="waiting")
        [run] = (await live.perform(ops.Runs()))["runs"]
    assert (run["status"], run["finished_at"]) == ("waiting", None)
    assert run["usage"]["input_tokens"] > 0
    assert await OfflineOperations(JournalSettings(), tmp_path).perform(ops.Runs()) == {"runs": [run]}


async def test_an_idle_runtime_has_nothing_stuck_at_any_threshold(live):
    await live.rt.ask("writer", "hello", session="s")
    await live.actor("s/_coordinator/0", status="idle")
    await live.actor("_runtime/_journal/0", status="idle")

    async def none_stuck():
        return await stuck_keys(live, 0) == set()

    await until(none_stuck)


async def test_a_parent_is_not_stuck_and_why_leads_from_it_to_the_hung_tool(live):
    await live.perform(ops.Submit("delegate the secret plan", role="boss", session="s", id="r"))
    child = await live.hanging("s/hanger/0")
    assert (child["depth"], child["parent_key"], child["run"], child["layer"]) == (1, "s/boss/0", "r", 1)
    assert child["tokens"] > 0
    assert {key for key in await stuck_keys(live, 0) if key.startswith("s/")} == {"s/hanger/0"}

    why = await live.perform(ops.Why("s/_coordinator/0"))
    assert [row["key"] for row in why["chain"]] == ["s/_coordinator/0", "s/boss/0", "s/hanger/0"]
    assert why["cause"].startswith(f"s/hanger/0 waits on tool wait_for_ever, at {harness.__file__}:")
    assert any("harness.py" in line and "wait_for_ever" in line for line in why["stack"])
    assert (why["events"][-1]["type"], why["events"][-1]["key"]) == ("tool_started", "s/hanger/0")
    assert "secret plan" not in json.dumps(why)
    assert "secret plan" in json.dumps(await live.perform(ops.Why("s/boss/0", prompts=True)))


async def test_why_remembers_a_hung_agents_events_after_the_bus_has_forgotten_them(live):
    await live.perform(ops.Submit("work", role="hanger", session="s"))
    await live.hanging("s/hanger/0")
    await asyncio.gather(*(live.rt.ask("writer", f"task {n}") for n in range(200)))
    assert await live.perform(ops.Events(key="s/hanger/0")) == {"events": []}
    assert (await live.perform(ops.Why("s/hanger/0")))["events"][-1]["type"] == "tool_started"


async def test_why_follows_calls_between_plain_actors(live):
    caller = await live.rt.start_child(ChildSpec(Plain, Key("app", "caller")))
    callee = await live.rt.start_child(ChildSpec(Plain, Key("app", "callee")))
    await live.rt.start_child(ChildSpec(Plain, Key("app", "bystander")))
    await caller.cast(Plain.ask, callee)
    await callee.cast(Plain.hang)
    await live.actor("app/callee/0", status="running", mailbox=1)

    why = await live.perform(ops.Why("app/caller/0"))
    assert [row["key"] for row in why["chain"]] == ["app/caller/0", "app/callee/0"]
    assert why["cause"].startswith("app/callee/0 is handling Plain.hang")
    assert {key for key in await stuck_keys(live, 0) if key.startswith("app/")} == {"app/caller/0", "app/callee/0"}
    assert await stuck_keys(live, 60) == set()


async def test_a_zombie_is_stuck_at_once(live):
    done = asyncio.Event()
    ref = await live.rt.start_child(ChildSpec(Plain, Key("app", "stubborn"), restart="temporary"))
    await ref.cast(Plain.ignore_the_kill, done)
    await live.actor("app/stubborn/0", status="running")
    try:
        await live.perform(ops.Kill("app/stubborn/0"))
        await live.actor("app/stubborn/0", status="zombie", stuck=True)
        assert "swallowed the cancellation" in (await live.perform(ops.Why("app/stubborn/0")))["cause"]
    finally:
        done.set()


async def test_prompts_and_todos_are_hidden_unless_asked_for(tmp_path):
    script = [tool_call("write_todos", todos=["the secret step"]), tool_call("wait_for_ever")]
    roles = {"lead": Role(can_delegate=True, tools=["tests.control.harness:wait_for_ever"])}
    async with serving(tmp_path, script=script, roles=roles) as live:
        await live.perform(ops.Submit("the secret task", role="lead", session="s"))
        row = await live.actor("s/lead/0", waiting_on="tool wait_for_ever")
        assert row["todos"] == [{"id": 1, "status": "pending"}]
        for hiding in (ops.Dump(), ops.Runs(), ops.Why("s/lead/0")):
            assert "secret" not in json.dumps(await live.perform(hiding))
        (shown,) = (await live.perform(ops.Dump(role="lead", prompts=True)))["actors"]
        assert (shown["task"], shown["todos"][0]["content"]) == ("the secret task", "the secret step")
        assert (await live.perform(ops.Runs(prompts=True)))["runs"][0]["task"] == "the secret task"


async def test_filters_choose_by_session_role_and_run(live):
    for session, role in (("a/b", "hanger"), ("a/b", "writer"), ("c", "hanger")):
        await live.perform(ops.Submit("hang", role=role, session=session, id=f"{session}-{role}"))
        await live.actor(f"{session}/{role}/0")

    async def keys(**filters):
        return {row["key"] for row in (await live.perform(ops.Dump(**filters)))["actors"]}

    assert await keys(role="hanger") == {"a/b/hanger/0", "c/hanger/0"}
    assert await keys(session="a/b", role="hanger") == {"a/b/hanger/0"}
    assert await keys(run="a/b-writer") == {"a/b/writer/0"}
    assert await keys(session="nobody") == set()


async def test_a_large_dump_arrives_whole_and_makes_one_tree(live):
    await asyncio.gather(*(live.rt.start_child(ChildSpec(Plain, Key("app", "worker", n))) for n in range(1001)))
    over_http = await (await live.http.get("/api/dump")).json()
    for tree in (await live.perform(ops.Dump()), over_http):
        rows = {row["key"]: row for row in tree["actors"]}
        assert sorted(row["index"] for row in tree["actors"] if row["role"] == "worker") == list(range(1001))
        assert [key for key, row in rows.items() if row["parent"] not in rows] == ["_runtime/_root/0"]


async def test_whatever_an_actor_describes_the_dump_is_json_with_its_own_fields_intact(live):
    loop = []
    loop.append(loop)
    extras = {"key": "forged", "nan": float("nan"), "set": {1}, "map": {(1, 2): b"x"}, "loop": loop, "todos": [3]}
    await live.rt.start_child(ChildSpec(Plain, Key("\x1b[31m<b>", "odd"), (extras,)))
    text = await (await live.http.get("/api/dump?role=odd")).text()
    (row,) = json.loads(text)["actors"]
    assert "\x1b" not in text
    assert (row["key"], row["nan"], row["set"], row["map"]) == ("\x1b[31m<b>/odd/0", None, [1], {"(1, 2)": "b'x'"})


@pytest.mark.parametrize(("key", "kind"), [("s/nobody/0", "unknown_actor"), ("nonsense", "bad_request")])
async def test_why_of_a_bad_key_says_so(live, key, kind):
    with pytest.raises(UsageError) as raised:
        await live.perform(ops.Why(key))
    assert raised.value.kind == kind


async def test_a_dead_runtimes_journal_gives_dump_runs_and_show(tmp_path):
    async with serving(tmp_path) as live:
        await live.rt.ask("writer", "hello", id="done")
        await live.perform(ops.Submit("delegate the secret", role="boss", session="s", id="left"))
        await live.hanging("s/hanger/0")
    offline = OfflineOperations(JournalSettings(), tmp_path)

    tree = await offline.perform(ops.Dump())
    assert tree["offline"]
    assert tree["at"] == (await offline.perform(ops.Dump()))["at"], "it is the journal's moment, not the reader's"
    assert "secret" not in json.dumps(tree)
    assert [(row["key"], row["parent"], row["waiting_on"]) for row in tree["actors"]] == [
        ("s/boss/0", None, "1 subagent"),
        ("s/hanger/0", "s/boss/0", "tool wait_for_ever"),
    ]
    stuck = await offline.perform(ops.Dump(stuck=True, stuck_after=0))
    assert [row["key"] for row in stuck["actors"]] == ["s/hanger/0"]
    runs = (await offline.perform(ops.Runs()))["runs"]
    assert [(run["id"], run["status"], run["role"]) for run in runs] == [
        ("left", "running", "boss"),
        ("done", "completed", "writer"),
    ]
    assert (await offline.perform(ops.Show("done")))["output"] == "answer to hello"
    with pytest.raises(UsageError, match="needs a running daemon"):
        await offline.perform(ops.Cancel("left"))
