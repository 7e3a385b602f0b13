"""The operations that change something, through the socket."""

import asyncio
from contextlib import suppress

import pytest

from actors import Actor
from registry import Key
from runtime import Runtime
from runtime.control import Client
from runtime.control import operations as ops
from runtime.errors import BeamtreeError, UsageError
from runtime.testing import ScriptedModel
from supervisors import ChildSpec, Supervisor
from tests.control.harness import respond, serving
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("deployment")


class Leaf(Actor):
    trap_exit = True

    def __init__(self, log):
        self.log = log

    async def terminate(self, reason):
        self.log.append(reason.kind)

    async def note(self, secret):
        pass


async def test_a_run_is_submitted_once_and_can_be_waited_for_listed_and_shown(live):
    accepted = await live.perform(ops.Submit("hello", role="writer", id="r", session="s"))
    assert (accepted["id"], accepted["session"], accepted["status"]) == ("r", "s", "running")
    result = await live.perform(ops.Wait("r"))
    assert (result["status"], result["output"]) == ("completed", "answer to hello")
    assert await live.perform(ops.Submit("hello", role="writer", id="r")) == result
    assert len(live.model.requests) == 1

    (listed,) = (await live.perform(ops.Runs(session="s")))["runs"]
    assert (listed["id"], listed["role"], listed["team"], listed["usage"]) == ("r", "writer", None, result["usage"])
    assert [agent["key"] for agent in (await live.perform(ops.Show("r")))["agents"]] == ["s/writer/0"]


async def test_a_wait_that_times_out_or_is_given_up_leaves_the_run_working_until_it_is_cancelled(live):
    await live.perform(ops.Submit("hang", role="writer", id="r"))
    assert (await live.perform(ops.Wait("r", timeout=0.01)))["status"] == "running"
    with suppress(TimeoutError):
        async with asyncio.timeout(0.01):
            await live.perform(ops.Wait("r"))
    waiting = asyncio.create_task(live.perform(ops.Wait("r")))
    assert (await live.perform(ops.Cancel("r")))["status"] == "cancelled"
    assert (await waiting)["status"] == "cancelled"


async def test_a_killed_agent_comes_back_and_its_restart_is_counted(tmp_path):
    async with serving(tmp_path) as live:
        await live.perform(ops.Submit("work", role="hanger", session="s", id="r"))
        await live.hanging("s/hanger/0")
        assert await live.perform(ops.Kill("s/hanger/0")) == {"message": "killed s/hanger/0"}
        assert (await live.perform(ops.Wait("r")))["status"] == "completed"

        await live.perform(ops.Submit("hang", role="writer", session="t"))
        await live.actor("t/writer/0", status="streaming")
        await live.perform(ops.Kill("t/writer/0"))
        await live.actor("t/writer/0", status="streaming", restarts=1, last_exit="killed")


async def test_restarting_a_subtree_stops_it_in_good_order_and_starts_it_afresh(live):
    log = []
    leaf = Key("app", "leaf")
    await live.rt.start_child(Supervisor.spec(Key("app", "top"), [ChildSpec(Leaf, leaf, (log,))]))
    before = live.rt.registry.lookup(leaf)
    await live.perform(ops.Restart("app/top/0"))
    assert log == ["shutdown"]
    assert not before.alive
    assert live.rt.registry.lookup(leaf).alive


@pytest.mark.parametrize("key", ["s/writer/0", "s/_session/0", "_runtime/_work/0"])
async def test_a_run_survives_the_restart_of_any_subtree_above_it(tmp_path, key):
    async with serving(tmp_path, script=[respond, "second try"]) as live:
        await live.perform(ops.Submit("hang", role="writer", session="s", id="r"))
        worker = (await live.actor("s/writer/0", status="streaming")).get("worker", "runtime")
        await live.perform(ops.Restart(key.replace("runtime", worker)))
        assert (await live.perform(ops.Wait("r")))["output"] == "second try"


async def test_the_control_actor_comes_back_from_its_own_kill(live):
    await live.perform(ops.Kill("_runtime/_control/0"))

    async def restarted():
        with suppress(BeamtreeError):
            async with Client(live.state_dir) as client:
                return (await client.perform(ops.Dump(role="_control")))["actors"][0]["restarts"] == 1

    await until(restarted)


@pytest.mark.parametrize(
    ("decision", "output"), [(ops.Approve("r"), "mail sent"), (ops.Deny("r", reason="not today"), "not today")]
)
async def test_an_operator_decides_a_parked_call(live, decision, output):
    await live.perform(ops.Submit("work", role="mailer", session="s", id="r"))
    assert "approval of send_mail" in (await live.actor("s/mailer/0", status="waiting"))["waiting_on"]
    assert "send_mail" in (await live.perform(decision))["message"]
    assert output in (await live.perform(ops.Wait("r")))["output"]


async def test_a_message_reaches_one_agent_a_role_a_session_or_a_run(live):
    for id, role in (("a", "mailer"), ("b", "mailer"), ("c", "hanger")):
        await live.perform(ops.Submit("work", role=role, session="s", id=id))
    await live.actor("s/mailer/1", status="waiting")
    await live.hanging("s/hanger/0")
    messages = (
        ops.Send("all", "s"),
        ops.Send("role", "s", "mailer"),
        ops.Send("one", "s", "mailer", 1),
        ops.Steer("a", "run"),
    )
    replies = [(await live.perform(message))["message"] for message in messages]
    assert replies == ["sent to 3 agents", "sent to 2 agents", "sent to 1 agent", "sent to 1 agent"]

    await live.perform(ops.Approve("a"))
    await live.perform(ops.Wait("a"))
    heard = " ".join(message.text for message in live.model.requests[-1].messages[1:] if message.role == "user")
    assert heard.split() == ["all", "role", "run"]


async def test_a_suppressed_role_is_refused_until_it_is_released(live):
    async def status():
        return (await live.rt.run("hello", role="writer", session="s")).status

    done = await live.perform(ops.Suppress("s", "writer", "hold on", turns=2))
    assert done["message"].startswith("suppressed writer in session s for 2 turns; a task under way ends")
    assert await status() == "suppressed"
    assert "hold on" in str((await live.actor("s/_state/0"))["suppressions"])
    await live.perform(ops.Release("s", "writer"))
    assert await status() == "completed"


async def test_dead_letters_name_the_handler_but_not_its_arguments(live):
    live.rt.registry.via(Key("app", "gone"), Leaf).cast_nowait(Leaf.note, "the secret")
    (letter,) = (await live.perform(ops.DeadLetters()))["dead_letters"]
    assert letter.pop("worker", "head") == "head"
    assert letter | {"at": 0} == {"to": "app/gone/0", "handler": "Leaf.note", "reason": "not running", "at": 0}


@pytest.mark.parametrize(
    ("operation", "kind"),
    [
        (ops.Submit("x", role="writter"), "unknown_role"),
        (ops.Submit(" ", role="writer"), "empty_task"),
        (ops.Submit("not text: \udcff", role="writer"), "bad_request"),
        (ops.Submit("x" * 17_000_000), "too_large"),
        (ops.Wait("nothing"), "unknown_run"),
        (ops.Kill("s/nobody/0"), "unknown_actor"),
        (ops.Kill("_runtime/_root/0"), "bad_request"),
        (ops.Restart("_runtime/_control/0"), "bad_request"),
        (ops.Runs(limit=-1), "bad_request"),
        (ops.Events(types=["txet"]), "bad_request"),
        (ops.Stop(), "embedded"),
        (ops.Reload(), "no_config"),
    ],
    ids=lambda value: value if isinstance(value, str) else value.name,
)
async def test_a_mistake_is_a_usage_error_and_the_connection_lives_on(live, operation, kind):
    with pytest.raises(UsageError) as raised:
        await live.perform(operation)
    assert raised.value.kind == kind
    assert "\n" not in raised.value.message
    assert (await live.perform(ops.Health()))["ready"]


async def test_reload_and_stop_reach_the_host(tmp_path):
    file = tmp_path / "beamtree.toml"
    file.write_text("")

    async def has_poet():
        return "poet" in {model["name"] for model in (await client.perform(ops.Models()))["models"]}

    async with Runtime(file, state_dir=tmp_path, model=ScriptedModel([])) as rt, Client(tmp_path) as client:
        stopped = asyncio.create_task(rt.wait_stopped())
        assert not await has_poet()
        file.write_text("[roles.poet]\nprompt = 'Rhyme.'")
        assert await client.perform(ops.Reload()) == {"message": "reloaded the config"}
        file.write_text("[roles.poet]\n[http]\nport = 0\n[runtime]\nstate_dir = 'elsewhere'")
        assert (await client.perform(ops.Reload()))["message"].endswith("to state_dir and [http] needs a restart")
        file.write_text("[roles.poet")
        with pytest.raises(UsageError, match=r"beamtree\.toml"):
            await client.perform(ops.Reload())
        assert await has_poet()
        await client.perform(ops.Stop())
        await stopped
