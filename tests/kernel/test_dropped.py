import asyncio

import pytest

from actors import ActorDied, StartFailed
from supervisors import (
    ChildError,
    ChildSpec,
    DynamicSupervisor,
    RestartBudget,
    Supervisor,
    count_children,
    delete_child,
    recycle_child,
    restart_child,
    start_child,
    supervise,
    terminate_child,
)
from tests.kernel.cast import Puppet, Trapper, forever, key, settle, spawn, spec

pytestmark = pytest.mark.virtual_time

ONCE = RestartBudget(1, 5)


@pytest.fixture(params=["dynamic", "one_for_one", "one_for_all"])
async def sup(request, root):
    if request.param == "dynamic":
        return await start_child(root, DynamicSupervisor.spec(key("sup"), restart="temporary"))
    return await start_child(root, Supervisor.spec(key("sup"), strategy=request.param, restart="temporary"))


async def drop(sup, outage, name=key("a"), exhausted="keep"):  # noqa: B008
    def connect(_):
        if outage:
            raise ConnectionError("no database")

    ref = await start_child(sup, ChildSpec(Puppet, name, (None, connect), budget=ONCE, exhausted=exhausted))
    outage.append(True)
    ref.kill()
    await settle()


@pytest.mark.parametrize("name", [key("a"), None])
@pytest.mark.parametrize("again", [restart_child, recycle_child])
async def test_a_kept_child_is_listed_with_its_cause_until_a_start_succeeds(sup, registry, name, again):
    await drop(sup, outage := [], name)
    [dropped] = registry.dropped()
    assert (dropped.status, dropped.parent) == ("dropped", key("sup"))
    assert dropped.last_exit == "error: ConnectionError: no database"
    assert dropped.key in [each.key for each in registry.snapshots()]
    assert (registry.snapshot(dropped.key).status, dropped.key in registry) == ("dropped", False)
    with pytest.raises(StartFailed):
        await again(sup, dropped.key)
    await settle()
    [dropped] = registry.dropped()
    outage.clear()
    (await again(sup, dropped.key)).kill()
    await settle()
    assert (registry.dropped(), (await count_children(sup)).active) == ([], 1)  # Its budget was new.


async def test_by_default_a_dropped_child_leaves_nothing(sup, registry):
    await drop(sup, [], exhausted="forget")
    assert ([each.key for each in registry.snapshots(session="s")], sup.alive) == ([key("sup")], True)


async def test_a_child_can_escalate_instead(sup):
    await drop(sup, [], exhausted="escalate")
    assert "over 1 restarts in 5 s; the last was s/a/0" in str(await sup.wait())


@pytest.mark.parametrize("end", ["delete", "terminate", "kill", "stop", "replace"])
async def test_a_kept_child_does_not_stay_for_ever(root, sup, registry, end):
    await drop(sup, [])
    with pytest.raises(ActorDied, match="not running"):
        await registry.via(key("a"), Puppet).call(Puppet.note, 1)
    match end:
        case "delete" | "terminate":
            await (delete_child if end == "delete" else terminate_child)(sup, key("a"))
        case "kill":
            sup.kill()
        case "stop":
            await sup.stop()
        case "replace":
            await (await spawn(root)).stop()
    await settle()
    assert (registry.dropped(), registry.snapshot(key("a"))) == ([], None)


async def test_a_sibling_s_crash_does_not_start_a_kept_child(sup, registry):
    await drop(sup, outage := [])
    outage.clear()
    (await start_child(sup, spec("b"))).kill()
    await settle()
    assert (registry.snapshot(key("b")).restarts, len(registry.dropped())) == (1, 1)


async def test_get_or_start_needs_no_loop(sup):
    starts = [start_child(sup, spec("a", init=lambda _: asyncio.sleep(1))) for _ in range(2)]
    ref, refusal = await asyncio.gather(*starts, return_exceptions=True)
    assert (type(refusal), refusal.ref) == (ChildError, ref)


async def test_a_killed_supervisor_s_child_that_never_stops_gives_up_its_key(registry):
    ends = iter([forever, lambda: None])
    inner = Supervisor.spec(key("inner"), [spec("a", cls=Trapper, terminate=lambda _: next(ends)())])
    async with supervise(Supervisor.spec(None, [inner], max_restarts=1), registry) as top:
        old = registry.lookup(key("a"))
        stopping = asyncio.create_task(registry.lookup(key("inner")).stop())
        await settle()
        registry.lookup(key("inner")).kill()
        await stopping
        await asyncio.sleep(1)
        assert (top.alive, old.alive, registry.lookup(key("a")).alive) == (True, False, True)
