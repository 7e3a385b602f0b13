import asyncio
import gc
import logging
import signal

import pytest
import structlog

from actors import Actor, ActorDied
from registry import Key
from runtime import BeamtreeError, Role, Runtime, UsageError
from runtime.testing import ScriptedModel, crash, hang
from supervisors import ChildSpec, Portal
from tests.support.agents import Gate
from tests.support.waiting import until


class Counter(Actor):
    total = 0

    async def add(self, n: int) -> int:
        self.total += n
        return self.total


async def test_the_hosts_own_actors_are_supervised_and_untouched_by_faults_elsewhere():
    async with Runtime() as rt:
        key = Key("s1", "counter", 0)
        ref = await rt.start_child(ChildSpec(Counter, key))
        await ref.cast(Counter.add, 1)
        await crash(rt.registry, "_runtime/_work/0")
        assert await ref.call(Counter.add, 2, timeout=5) == 3
        ref.kill()
        assert await rt.registry.via(key, Counter).call(Counter.add, 0) == 0


async def test_one_childs_crash_loop_leaves_its_siblings_alone():
    async with Runtime() as rt:
        sibling = await rt.start_child(ChildSpec(Counter, Key("s", "steady")))
        await rt.start_child(ChildSpec(Counter, Key("s", "flaky")))
        while await crash(rt.registry, "s/flaky/0"):
            pass
        assert sibling.alive


async def test_the_default_team_is_merged_by_the_synthesizer():
    model = ScriptedModel(lambda request: "merged" if "merge" in request.system else "a view")
    async with Runtime(model=model) as rt:
        result = await rt.run("a question")
    assert result.output == "merged"
    assert [member.role for member in result.members] == ["researcher", "analyzer", "critic"]


async def test_two_runtimes_in_one_process_do_not_meet():
    async with Runtime(model=ScriptedModel(["one"])) as one, Runtime(model=ScriptedModel(["two"])) as two:
        answers = await asyncio.gather(*(rt.ask("writer", "go", session="s", id="r") for rt in (one, two)))
    assert answers == ["one", "two"]


async def test_an_embedded_runtime_leaves_signals_logging_and_stdout_to_its_host(tmp_path, capfd):
    def set_up():
        handlers = [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
        return handlers, list(logging.getLogger().handlers), structlog.is_configured()

    before = set_up()
    async with Runtime(state_dir=tmp_path, model=ScriptedModel([ValueError("crash"), "ok"])) as rt:
        await rt.ask("writer", "go")
        assert set_up() == before
    assert capfd.readouterr().out == ""


async def test_the_host_hears_of_the_roots_death():
    rt = await Runtime(model=ScriptedModel([hang()])).__aenter__()
    result = asyncio.create_task((await rt.submit("go", role="writer")).result())
    waiting = asyncio.create_task(rt.wait_stopped())
    await asyncio.sleep(0)
    rt.registry.lookup(Key("_runtime", "_root")).kill()
    with pytest.raises(ActorDied, match="killed"):
        await waiting
    with pytest.raises(BeamtreeError, match="the runtime stopped"):
        await result
    with pytest.raises(ActorDied, match="killed"):
        await rt.__aexit__(None, None, None)


def test_synchronous_code_embeds_it_through_a_portal():
    with Portal(Runtime(model=ScriptedModel(["hello"]))) as portal:
        assert portal.call(portal.value.ask, "writer", "go") == "hello"


async def test_a_reload_changes_new_runs_keeps_old_ones_and_refuses_a_bad_file(tmp_path):
    config, gate = tmp_path / "beamtree.toml", Gate()

    async def respond(request):
        await gate()
        return request.system

    config.write_text('[roles.old]\nprompt = "old prompt"')
    async with Runtime(config, model=ScriptedModel(respond), roles={"coded": Role(prompt="in code")}) as rt:
        run = await rt.submit("go", role="old")
        await until(lambda: gate.arrivals)
        config.write_text('[roles.new]\nprompt = "new prompt"')
        await rt.reload()
        config.write_text("[roles.new]\npromt = 1")
        with pytest.raises(UsageError, match="prompt"):
            await rt.reload()
        gate.open()
        assert (await run.result()).output == "old prompt"
        assert [await rt.ask(role, "go") for role in ("new", "coded")] == ["new prompt", "in code"]


async def test_misuse_names_the_remedy():
    with pytest.raises(UsageError, match="async with"):
        await Runtime().run("go")
    with pytest.raises(UsageError, match="cannot name a role"):
        Runtime(roles={"_mine": Role()})
    with pytest.raises(UsageError, match="did you mean 'researcher'"):
        Runtime(roles={"lead": Role(can_delegate=True, delegates=["reseacher"])})


@pytest.mark.parametrize(("hosts", "while_up"), [(700, 50_000), (123, 123)])
async def test_the_collectors_threshold_is_raised_only_if_the_host_left_it_alone(hosts, while_up):
    before = gc.get_threshold()
    gc.set_threshold(hosts)
    try:
        async with Runtime():
            assert gc.get_threshold()[0] == while_up
        assert gc.get_threshold()[0] == hosts
    finally:
        gc.set_threshold(*before)
