"""Looking at users' actors: those without a key, what holds one up, inspect, trace, top and crashes."""

import asyncio
import json
import threading
import time

import pykka
import pytest

from actors import Actor, Refusal
from registry import Key, Registry
from registry.lowlevel import node_of
from runtime import BeamtreeError, Role, UsageError
from runtime.control import Client, OfflineOperations, _top
from runtime.control import operations as ops
from runtime.journal import JournalSettings
from runtime.providers import ProviderSettings
from runtime.testing import tool_call
from supervisors import ChildSpec, TaskSupervisor, map_tasks, run_task, start_task
from tests.control.harness import Blocker, serving
from tests.support.waiting import until

SHOP, TASKS = Key("app", "shop"), Key("app", "tasks")


async def healthy():
    await asyncio.Event().wait()


async def hung():
    await asyncio.Event().wait()


async def failing():
    raise ValueError("no luck")


class Shop(Actor):
    async def init(self):
        self.password = "open sesame"
        self.start_task(healthy())

    async def hang(self):
        await hung()

    async def owe(self):
        return self.defer(hung())

    async def delegate(self):
        await run_task(Registry.current().via(TASKS, TaskSupervisor), hung, timeout=None)

    async def map(self):
        async for _ in map_tasks(Registry.current().via(TASKS, TaskSupervisor), lambda _: hung(), [1], timeout=None):
            pass

    async def echo(self, text):
        if not text:
            raise Refusal("say something")
        return text

    async def spin(self):
        time.sleep(0.002)
        await asyncio.sleep(0)
        self.send_after(0, Shop.spin)


async def cause(live, key):
    why = await live.perform(ops.Why(key))
    return [row["key"] for row in why["chain"]], why["cause"], "\n".join(why["stack"])


async def unnamed(live, **expected):
    async def look():
        rows = (await live.perform(ops.Dump(session="_unnamed")))["actors"]
        return next((row for row in rows if expected.items() <= row.items()), None)

    return await until(look)


async def test_an_actor_without_a_key_is_listed_explained_restarted_and_killed(live):
    ref = await live.rt.start_child(ChildSpec(Shop))
    await ref.cast(Shop.hang)
    row = await unnamed(live, handler="Shop.hang")
    assert (row["key"], row["parent"]) == (f"_unnamed/{ref.name.replace('@', '/')}", "_runtime/_children/0")
    assert (await live.perform(ops.Dump(stuck=True, stuck_after=0, role="Shop")))["actors"][0]["key"] == row["key"]
    _, said, stack = await cause(live, row["key"])
    assert (" in hung;" in said, "healthy" in stack) == (True, False)

    await live.perform(ops.Restart(row["key"]))
    second = await unnamed(live, status="idle")
    with pytest.raises(UsageError, match="no actor has the key"):
        await live.perform(ops.Kill(row["key"]))
    await live.perform(ops.Kill(second["key"]))
    await unnamed(live, last_exit="killed", status="idle")


async def test_why_follows_a_handler_into_the_task_that_it_waits_for(live):
    await live.rt.start_child(TaskSupervisor.spec(TASKS))
    await (await live.rt.start_child(ChildSpec(Shop, SHOP))).cast(Shop.delegate)
    task = await unnamed(live, function="hung")
    await live.actor(str(SHOP), waits_for=[task["key"]])
    chain, said, _ = await cause(live, str(SHOP))
    assert chain == [str(SHOP), task["key"]]
    assert said.startswith(f"{task['key']} is running hung, at {__file__}:")


async def test_why_follows_a_handler_into_the_tasks_of_its_map(live):
    await live.rt.start_child(TaskSupervisor.spec(TASKS))
    await (await live.rt.start_child(ChildSpec(Shop, SHOP))).cast(Shop.map)
    task = await unnamed(live, type="Task")
    await live.actor(str(SHOP), tasks_wait_for=[task["key"]])
    chain, said, _ = await cause(live, str(SHOP))
    assert (chain, said.endswith(" in hung")) == ([str(SHOP), task["key"]], True)


async def test_hung_deferred_work_is_stuck_however_many_other_calls_are_answered(live):
    shop = await live.rt.start_child(ChildSpec(Shop, SHOP))
    waiting = asyncio.create_task(shop.call(Shop.owe, timeout=None))

    async def stuck():
        await shop.call(Shop.echo, "hi")
        return (await live.perform(ops.Dump(stuck=True, stuck_after=0.2, session="app")))["actors"]

    await until(stuck)
    _, said, stack = await cause(live, str(SHOP))
    assert said.startswith("app/shop/0 waits on the deferred reply of Shop.owe")
    assert (" in hung;" in said, "healthy" in stack) == (True, False)
    waiting.cancel()


async def call_on_the_loop() -> None:
    await Registry.current().via(SHOP, Shop).call(Shop.hang, timeout=None)


def call_from_a_thread() -> None:
    Registry.current().via(SHOP, Shop).call_blocking(Shop.hang, timeout=None)


@pytest.mark.parametrize("function", [call_on_the_loop, call_from_a_thread])
async def test_why_follows_a_tools_call_into_the_actor_that_it_waits_for(tmp_path, function):
    options = {"script": [tool_call(function.__name__)], "roles": {"clerk": Role(tools=[function])}}
    async with serving(tmp_path, actors={"shop": Shop}, **options) as live:
        await live.perform(ops.Submit("go", role="clerk", session="s"))
        await live.actor("s/clerk/0", tasks_wait_for=[str(SHOP)])
        await live.actor(str(SHOP), handler="Shop.hang")
        chain, said, _ = await cause(live, "s/_coordinator/0")
        assert chain == ["s/_coordinator/0", "s/clerk/0", str(SHOP)]
        assert said.startswith("app/shop/0 is handling Shop.hang")
        stuck = (await live.perform(ops.Dump(stuck=True, stuck_after=0)))["actors"]
        assert "_runtime/_tool_threads/0" not in [row["key"] for row in stuck]


async def test_inspect_hides_values_unless_asked_and_answers_while_the_loop_is_blocked(live):
    shop = await live.rt.start_child(ChildSpec(Shop, SHOP))
    live.rt.registry.join("shops", shop)
    await shop.cast(Shop.hang)
    await shop.cast(Shop.echo, "a secret")
    await live.actor(str(SHOP), handler="Shop.hang")
    hidden = await live.perform(ops.Inspect(str(SHOP)))
    assert (hidden["state"], hidden["actor"]["mailbox"]) == ({"password": "<str>"}, 1)
    assert hidden["messages"] == [{"kind": "cast", "handler": "Shop.echo", "args": ["<str>"], "caller": None}]
    assert (hidden["links"], hidden["groups"], hidden["tasks"]) == (["_runtime/_children/0"], ["shops"], ["healthy"])

    entered, release = threading.Event(), threading.Event()

    async def look():
        async with Client(live.state_dir) as client:
            return await client.perform(ops.Inspect(str(SHOP), prompts=True))

    def from_outside():
        try:
            entered.wait(20)
            return asyncio.run(look())
        finally:
            release.set()

    looking = asyncio.get_running_loop().run_in_executor(None, from_outside)
    await (await live.rt.start_child(ChildSpec(Blocker))).cast(Blocker.block, entered, release)
    shown = await looking
    assert (shown["state"], shown["messages"][0]["args"]) == ({"password": "'open sesame'"}, ["'a secret'"])


class Store(pykka.ThreadingActor):
    def __init__(self):
        super().__init__()
        self.rows = 3

    def write(self, release):
        release.wait(20)


async def test_a_pykka_actor_shows_its_own_state_and_the_line_that_its_thread_is_at(live):
    release = threading.Event()
    await (await live.rt.start_child(ChildSpec(Store, SHOP))).cast(Store.write, release)

    async def names_the_line():
        return f"{__file__}:{Store.write.__code__.co_firstlineno + 1} in " in (await cause(live, str(SHOP)))[1]

    try:
        await until(names_the_line)
        assert (await live.perform(ops.Inspect(str(SHOP), prompts=True)))["state"] == {"rows": "3"}
    finally:
        release.set()


async def test_the_values_of_the_runtimes_own_actors_are_never_shown(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "sk-very-secret")
    provider = ProviderSettings(base_url="http://127.0.0.1:9/v1", api_key_env="SHOP_KEY")
    async with serving(tmp_path, providers={"main": provider}) as live:
        for row in (await live.perform(ops.Dump()))["actors"]:
            found = await live.perform(ops.Inspect(row["key"], prompts=True))
            assert not found["values"]
            assert all(value[1:-1].isidentifier() for value in found["state"].values())


async def test_a_trace_gives_each_message_as_it_is_handled_and_ends_at_its_count(live):
    shop = await live.rt.start_child(ChildSpec(Shop, SHOP))
    async with live.client.trace(ops.Trace(str(SHOP), count=2)) as hidden:
        response = await live.http.get("/api/trace", params={"key": str(SHOP), "count": 1, "prompts": "true"})
        await shop.call(Shop.echo, "a secret")
        first = await anext(hidden)
        assert (first["kind"], first["handler"], first["args"], first["result"]) == (
            "call",
            "Shop.echo",
            ["<str>"],
            "<str>",
        )
        assert json.loads((await response.text()).removeprefix("data: "))["result"] == "'a secret'"
        await shop.cast(Shop.echo, "")
        await shop.cast(Shop.echo, "one too many")
        assert [each["outcome"] async for each in hidden] == ["refused"]


async def test_a_trace_ends_with_its_time_its_actor_or_its_reader(live):
    shop = await live.rt.start_child(ChildSpec(Shop, SHOP, restart="temporary"))
    tracers = node_of(live.rt.registry).tracers

    async def is_off():
        return not tracers

    async with live.client.trace(ops.Trace(str(SHOP), seconds=0.01)) as messages:
        assert [each async for each in messages] == []
    async with live.client.trace(ops.Trace(str(SHOP))):
        assert tracers
    await until(is_off)
    async with live.client.trace(ops.Trace(str(SHOP))) as messages:
        shop.kill()
        assert [each async for each in messages] == []


@pytest.mark.parametrize(
    ("trace", "kind"),
    [
        (ops.Trace("app/nobody/0"), "unknown_actor"),
        (ops.Trace("nonsense"), "bad_request"),
        (ops.Trace("_runtime/_root/0", count=0), "bad_request"),
        (ops.Trace("_runtime/_root/0", seconds=1e9), "bad_request"),
    ],
)
async def test_a_bad_trace_is_refused(live, trace, kind):
    with pytest.raises(BeamtreeError) as raised:
        async with live.client.trace(trace):
            pass
    assert raised.value.kind == kind


async def test_top_ranks_by_cpu_mailbox_and_restarts(live, monkeypatch):
    monkeypatch.setattr(_top, "MEASURE_FOR", 0.2)
    busy, full, fuller, flaky = [await live.rt.start_child(ChildSpec(Shop, Key("app", "shop", n))) for n in range(4)]
    for ref, backlog in ((full, 2), (fuller, 5)):
        for _ in range(1 + backlog):
            await ref.cast(Shop.hang)
    for index in (1, 2):
        await live.actor(f"app/shop/{index}", handler="Shop.hang")
    flaky.kill()
    await live.actor("app/shop/3", status="idle", restarts=1)
    await busy.cast(Shop.spin)

    async def top(by, **filters):
        return [(row["index"], row[by]) for row in (await live.perform(ops.Dump(top=by, **filters)))["actors"]]

    row, *_ = (await live.perform(ops.Dump(top="cpu", session="app")))["actors"]
    assert (row["key"], 0 < row["cpu"] < row["held"] <= 1) == ("app/shop/0", True)
    assert (await top("mailbox", session="app"))[:2] == [(2, 5), (1, 2)]
    assert await top("restarts") == [(3, 1)]


async def test_crashes_of_users_actors_and_tasks_are_events_and_those_of_agents_are_not_repeated(live):
    await live.perform(ops.Submit("work", role="hanger", session="s"))
    await live.hanging("s/hanger/0")
    await live.perform(ops.Kill("s/hanger/0"))
    await live.perform(ops.Kill("_runtime/_tools/0"))
    with live.rt.events(["actor_crashed"]) as crashes:
        await start_task(await live.rt.start_child(TaskSupervisor.spec(TASKS)), failing)
        await anext(crashes)
    [event] = (await live.perform(ops.Events(types=["actor_crashed"])))["events"]
    assert event["key"].startswith("_unnamed/Task/")
    assert event["data"] == {
        "class": "Task",
        "reason": "error: ValueError: no luck",
        "handler": "failing",
        "action": "left stopped",
        "supervisor": str(TASKS),
    }
    assert 'beamtree_actor_crashes_total{class="Task"} 1.0' in (await live.perform(ops.Metrics()))["text"]


async def test_an_offline_dump_has_each_agents_unread_messages_and_capacity(tmp_path):
    async with serving(tmp_path) as live:
        await live.perform(ops.Submit("delegate", role="boss", session="s"))
        await live.hanging("s/hanger/0")
        for text in ("one", "two"):
            await live.rt.send(Key("s", "hanger"), text)
    offline = OfflineOperations(JournalSettings(), tmp_path, {"hanger": 7})
    rows = (await offline.perform(ops.Dump()))["actors"]
    assert [(row["role"], row["mailbox"], row["capacity"]) for row in rows] == [("boss", 0, 100), ("hanger", 2, 7)]
    assert [row["role"] for row in (await offline.perform(ops.Dump(top="mailbox")))["actors"]] == ["hanger"]
    with pytest.raises(UsageError, match="needs a running daemon"):
        await offline.perform(ops.Dump(top="cpu"))
