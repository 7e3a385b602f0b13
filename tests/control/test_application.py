"""The actors that the config names, and the host's own children."""

import asyncio
import threading

import pytest

from actors import Actor, ActorDied, Ignore
from registry import Key, Registry
from runtime import BeamtreeError, Role, Runtime, UsageError
from runtime.config import Config, ConfigError, actor_specs, load_config
from runtime.control import Client
from runtime.control import operations as ops
from runtime.testing import ScriptedModel, tool_call
from supervisors import Backoff, ChildSpec, DynamicSupervisor, RestartBudget, Supervisor
from tests.support.agents import results_in
from tests.support.faults import virtual_runtime

virtual = pytest.mark.virtual_time


class Service(Actor):
    trap_exit = True

    def __init__(self, log, name, outage=()):
        self.log, self.name, self.outage, self.total = log, name, outage, 0

    async def init(self):
        if self.outage:
            raise ConnectionError("the database is away")
        self.log.append(f"+{self.name}")

    async def terminate(self, reason):
        await asyncio.sleep(0)
        self.log.append(f"-{self.name}")

    async def add(self, n):
        self.total += n
        return self.total


def services(log, *names, outage=()):
    """A name such as "b2" is a changed "b"."""
    return {name[0]: {"start": Service, "args": (log, name, outage if "!" in name else ())} for name in names}


def app(name):
    return Key("app", name)


@virtual
async def test_actors_start_in_order_before_the_hosts_children_and_stop_in_reverse():
    log = []
    actors = {
        "a": ChildSpec(Service, args=(log, "a")),
        "tree": lambda: Supervisor.spec(children=[ChildSpec(Service, Key("x", "b"), (log, "b"))]),
        "keyed": ChildSpec(Service, Key("own", "key"), (log, "c")),
        "pool": DynamicSupervisor,
    }
    async with virtual_runtime(actors=actors) as rt:
        await rt.start_child(ChildSpec(Service, args=(log, "host")))
        assert set(rt.registry.select(session="app")) == {app("a"), app("tree"), app("pool")}
        assert Key("own", "key") in rt.registry
    assert log == ["+a", "+b", "+c", "+host", "-host", "-c", "-b", "-a"]


@virtual
async def test_an_actor_backs_off_through_a_long_outage_and_spares_the_others():
    log, outage = [], []
    async with virtual_runtime(actors=services(log, "a!", "b", outage=outage)) as rt:
        outage.append(True)
        rt.registry.lookup(app("a")).kill()
        await asyncio.sleep(600)
        assert 20 < rt.registry.snapshot(app("a")).restarts < 40
        outage.clear()
        assert await rt.registry.via(app("a"), Service).call(Service.add, 1, timeout=31) == 1
        assert log == ["+a!", "+b", "+a!"]


@virtual
async def test_an_actor_that_cannot_start_fails_the_start_with_its_name_and_line():
    log = []
    nested = lambda: Supervisor.spec(children=[ChildSpec(Service, Key("x", "db"), (log, "db", [1]))])  # noqa: E731
    with pytest.raises(BeamtreeError, match=r"^actors.store: x/db/0 failed .*database is away.*py:\d+ in init$"):
        async with virtual_runtime(actors={**services(log, "a"), "store": nested}):
            pass
    assert log == ["+a", "-a"]


@virtual
async def test_a_key_that_an_earlier_actor_has_fails_the_start_with_the_remedy():
    tree = Supervisor.spec(children=[ChildSpec(Actor, app("a"))])
    with pytest.raises(BeamtreeError, match=r"^actors.tree: app/a/0 is already registered; give each actor a key"):
        async with virtual_runtime(actors={"a": Actor, "tree": tree}):
            pass


async def test_an_operator_can_kill_an_actor_whose_init_holds_up_the_start(tmp_path):
    began = asyncio.Event()

    class Hung(Actor):
        async def init(self):
            began.set()
            await asyncio.Event().wait()

    async def kill():
        await began.wait()
        async with Client(tmp_path) as client:
            await client.perform(ops.Kill("app/hung/0"))

    killing = asyncio.create_task(kill())
    with pytest.raises(BeamtreeError, match=r"^actors.hung: app/hung/0 failed to start \(killed\)"):
        async with asyncio.timeout(20), Runtime(state_dir=tmp_path, actors={"hung": Hung}):
            pass
    await killing


async def test_a_reload_touches_only_what_changed_and_keeps_the_order_of_the_config():
    class Shy(Actor):
        async def init(self):
            raise Ignore

    log = []
    async with Runtime(Config(actors=services(log, "a", "b", "c", "d"))) as rt:
        log.clear()
        await rt.reload(Config(actors=services(log, "e", "a", "b2", "d") | {"shy": Shy}))
        assert log == ["-c", "-b", "+e", "+b2"]
        log.clear()
        await rt.reload()
        assert log == []
    assert log == ["-d", "-b2", "-a", "-e"]


async def test_a_reload_whose_actor_does_not_start_puts_the_old_ones_back():
    log = []
    async with Runtime(Config(actors=services(log, "a", "b", "c"))) as rt:
        log.clear()
        bad = Config(actors=services(log, "a2", "c", "d!", outage=[1]), roles={"fresh": Role()})
        with pytest.raises(BeamtreeError, match=r"^actors.d: app/d/0 failed to start"):
            await rt.reload(bad)
        assert await rt.registry.via(app("b"), Service).call(Service.add, 1) == 1
        assert log == ["-b", "-a", "+a2", "-a2", "+a", "+b"]
        with pytest.raises(UsageError, match="fresh"):
            await rt.submit("go", role="fresh")
        log.clear()
    assert log == ["-c", "-b", "-a"]


async def test_a_killed_supervisor_starts_the_actors_of_the_latest_config():
    log = []
    async with Runtime(Config(actors=services(log, "a"))) as rt:
        await rt.reload(Config(actors=services(log, "b")))
        supervisor = rt.registry.via(Key("_runtime", "_actors"), Supervisor)
        supervisor.kill()
        await supervisor.call(Supervisor.handle_exit, None, None)
        assert list(rt.registry.select(session="app")) == [app("b")]


async def drop(rt, how, outage, **options):
    spec = ChildSpec(Service, app("a"), ([], "a", outage), **options)
    if how == "host":
        await rt.start_child(spec)
    else:
        await rt.reload(Config(actors={"a": {"start": spec, "backoff": False}}))
    outage.append(True)
    rt.registry.lookup(app("a")).kill()


@pytest.mark.parametrize("how", ["host", "config"])
async def test_a_child_that_runs_out_of_restarts_stays_in_view_until_it_is_started_again(live, how):
    outage = []
    await drop(live.rt, how, outage)
    row = await live.actor("app/a/0", status="dropped", stuck=True)
    assert (row["restarts"], row["last_exit"]) == (10, "error: ConnectionError: the database is away")
    health = await live.perform(ops.Health())
    assert (health["alive"], health["dropped"], (await live.http.get("/readyz")).status) == (True, ["app/a/0"], 503)
    assert health["reason"].startswith("app/a/0 ran out of restarts (error: ConnectionError")
    assert await live.rt.ask("writer", "hi") == "answer to hi"
    why = await live.perform(ops.Why("app/a/0"))
    assert why["cause"].startswith("app/a/0 ran out of restarts")
    assert why["events"][-1]["data"]["action"] == "dropped"

    with pytest.raises(BeamtreeError, match="database is away"):
        await live.perform(ops.Restart("app/a/0"))
    assert not (await live.perform(ops.Health()))["ready"]
    outage.clear()
    await live.perform(ops.Restart("app/a/0"))
    await live.actor("app/a/0", status="idle")
    assert (await live.http.get("/readyz")).status == 200


async def test_kill_takes_a_dropped_actor_off_the_list_and_restart_still_finds_one_of_the_configs(live):
    outage = []
    await drop(live.rt, "config", outage)
    await live.actor("app/a/0", status="dropped")
    await live.perform(ops.Kill("app/a/0"))
    assert (await live.perform(ops.Dump(session="app")))["actors"] == []
    assert (await live.perform(ops.Health()))["ready"]
    outage.clear()
    await live.perform(ops.Restart("app/a/0"))
    assert live.rt.registry.lookup(app("a"))


@pytest.mark.parametrize("how", ["host", "config"])
async def test_a_child_that_escalates_stops_the_runtime_with_its_cause(how):
    with pytest.raises(ActorDied, match=r"app/a/0, error: ConnectionError"):  # noqa: PT012
        async with Runtime() as rt:
            await drop(rt, how, [], exhausted="escalate")
            with pytest.raises(ActorDied, match="over 10 restarts"):
                await rt.wait_stopped()


@virtual
async def test_a_host_can_still_have_a_child_forgotten():
    async with virtual_runtime() as rt:
        await drop(rt, "host", [], exhausted="forget")
        await asyncio.sleep(1)
        assert rt.registry.snapshot(app("a")) is None


async def test_a_blocking_tool_calls_an_actor_in_one_line_even_in_a_session_that_shares_its_key():
    def count() -> int:
        assert threading.current_thread() is not threading.main_thread()
        return Registry.current().via(app("a"), Service).call_blocking(Service.add, 7)

    model = ScriptedModel(lambda request: " ".join(results_in(request)) or tool_call("count"))
    async with Runtime(model=model, roles={"a": Role(tools=[count])}, actors=services([], "a")) as rt:
        assert [await rt.ask("a", "go"), await rt.ask("a", "go", session="app")] == ["7", "14"]


MODULE = """
import pykka
from actors import Actor
from registry import Key
from supervisors import Backoff, ChildSpec

class Poller(Actor):
    def __init__(self, queue, options=None): ...
class Threaded(pykka.ThreadingActor): ...
class NoActor: ...
def spec(n): return ChildSpec(Poller, args=(n,), capacity=n, backoff=Backoff(initial=3), shutdown=9)
def keyed(): return ChildSpec(Actor, Key("app", "first"))
def reserved(): return ChildSpec(Actor, Key("_runtime", "x"))
def hidden(): return ChildSpec(Actor, Key("app", "_x"))
def nothing(): pass
def broken(): raise KeyError("DB_URL")
async def job(): pass
"""


def load(folder, text):
    (folder / "shop.py").write_text(MODULE)
    (folder / "beamtree.toml").write_text(text)
    return load_config(folder / "beamtree.toml")


def test_the_config_sets_a_child_specs_options_and_leaves_the_rest(tmp_path):
    text = """
        [actors]
        threaded = "shop:Threaded"
        [actors.poller]
        start = "shop:Poller"
        args = [" orders ", {capacity = true}]
        restart = "transient"
        shutdown = "2m"
        start_timeout = "infinity"
        overflow = "drop_oldest"
        backoff = {initial = "1s", maximum = "1m"}
        budget = {max_restarts = 2, max_seconds = "1h"}
        exhausted = "escalate"
        [actors.made]
        start = "shop:spec"
        args = 5
        shutdown = "brutal_kill"
    """
    threaded, poller, made = actor_specs(load(tmp_path, text)).values()
    assert (threaded.backoff, threaded.budget, threaded.exhausted) == (Backoff(), RestartBudget(10, 5), "keep")
    assert poller == ChildSpec(
        poller.cls, app("poller"), (" orders ", {"capacity": True}), restart="transient", shutdown=120,
        start_timeout=None, overflow="drop_oldest", backoff=Backoff(1, 60), budget=RestartBudget(2, 3600),
        exhausted="escalate",
    )  # fmt: skip
    assert (made.key, made.capacity, made.backoff.initial, made.shutdown) == (app("made"), 5, 3, "brutal_kill")


def test_every_problem_of_the_actors_is_reported_at_once(tmp_path):
    wrong = {
        'a = "shop:Polr"': "did you mean 'Poller'?",
        'b = "shop:Poller"': "does not take 0 args (missing a required argument: 'queue')",
        'c = "shop:NoActor"': "no subclass of actors.Actor",
        'd = "shop:nothing"': "returned a NoneType",
        'e = "shop:broken"': "raised KeyError: 'DB_URL'",
        'f = "shop:job"': "task_spec(f",
        'g = "shop:keyed"': "also that of 'first'",
        'h = "shop:reserved"': "the runtime's own",
        "i = 3": '"module:name"',
        "j.args = []": "start is missing",
        'k = {start = "actors:Actor", capcity = 3}': "did you mean 'capacity'?",
        'l = {start = "actors:Actor", shutdown = "soon"}': "or brutal_kill or infinity",
        'm = {start = "actors:Actor", backoff.initial = "1h"}': "initial <= maximum",
        'n = {start = "actors:Actor", restart = "permanant"}': "did you mean 'permanent'?",
        'o = {start = "actors:Actor", budget.max_restart = 1}': "did you mean 'max_restarts'?",
        'q = "shop:hidden"': "a key other than app/_x/0",
        'r = {start = "actors:Actor", backoff = "1s"}': 'false, or a table such as {initial = "1s"',
        's = {start = "actors:Actor", budget = 3}': "a table such as {max_restarts",
        '_p = "actors:Actor"': "cannot name an actor",
    }
    with pytest.raises(ConfigError) as raised:
        load(tmp_path, "\n".join(["[actors]", 'first = "actors:Actor"', *wrong]))
    assert len(raised.value.problems) == len(wrong), raised.value
    for line, expected in wrong.items():
        name = line.split()[0].split(".")[0]
        assert any(f": actors.{name}" in each and expected in each for each in raised.value.problems), raised.value


def test_a_bad_actor_in_code_is_refused_by_the_constructor():
    with pytest.raises(UsageError, match=r"actors.a: Service does not take 0 args"):
        Runtime(actors={"a": Service})
