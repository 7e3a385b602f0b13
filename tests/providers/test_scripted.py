"""runtime.testing, as a user's own tests would use it."""

import asyncio

import pytest
from pydantic import BaseModel

from actors import Actor
from registry import Key
from runtime.errors import BeamtreeError, UsageError
from runtime.testing import ScriptedModel, crash, fault, tool_call
from supervisors import ChildSpec, Supervisor, supervise
from tests.providers.support import Watcher, ask

pytestmark = pytest.mark.virtual_time


class Verdict(BaseModel):
    urgent: bool


async def test_a_script_is_played_in_order_and_its_requests_recorded(start):
    model = ScriptedModel(
        [
            "plain text",
            ["Looking.", tool_call("a", name="x"), tool_call("b")],
            Verdict(urgent=True),
            lambda request: request.messages[-1].text.upper(),
        ]
    )
    providers = await start(p={"wire": model})
    text, calls, verdict, computed = [(await providers.complete("p", ask(f"q{n}"))).message for n in range(4)]
    assert (text.text, calls.text, verdict.text, computed.text) == ("plain text", "Looking.", '{"urgent":true}', "Q3")
    assert [(c.id, c.name, c.arguments) for c in calls.tool_calls] == [
        ("call_1", "a", '{"name":"x"}'),
        ("call_2", "b", "{}"),
    ]
    assert model.requests == [ask(f"q{n}") for n in range(4)]
    with pytest.raises(BeamtreeError, match="no reply for request 5"):
        await providers.complete("p", ask())


async def test_an_async_function_can_answer(start):
    async def respond(request):
        await asyncio.sleep(1)
        return {"echo": request.messages[0].text}

    reply = await (await start(p={"wire": ScriptedModel(respond)})).complete("p", ask("hi"))
    assert reply.message.text == '{"echo":"hi"}'


async def test_a_scripted_fault_is_handled_as_a_real_one(start):
    model, watcher = ScriptedModel([fault("broken_stream", after="wrong "), "right"]), Watcher()
    await (await start(p={"wire": model})).complete("p", ask(), observer=watcher)
    assert (watcher.seen, watcher.resets) == ("right", ["broken_stream"])


async def test_random_faults_follow_the_seed_and_use_up_no_reply(start):
    models = {name: ScriptedModel(map(str, range(20)), faults={"server_error": 0.3}, seed=4) for name in "ab"}
    providers = await start(**{name: {"wire": model} for name, model in models.items()})
    for name in models:
        assert [(await providers.complete(name, ask(str(n)))).message.text for n in range(20)] == list(
            map(str, range(20))
        )
    assert models["a"].requests == models["b"].requests
    assert 22 < len(models["a"].requests) < 40


@pytest.mark.parametrize(("step", "said"), [({"a": 1}, '{"a":1}'), ("text", "text"), (tool_call("go"), "")])
async def test_a_script_of_one_step_needs_no_list(start, step, said):
    assert (await (await start(p={"wire": ScriptedModel(step)})).complete("p", ask())).message.text == said


async def test_it_stops_at_the_output_cap(start):
    reply = await (await start(p={"wire": ScriptedModel(["word " * 50])})).complete("p", ask(max_output_tokens=5))
    assert (reply.stop, reply.usage.output_tokens, reply.message.text) == ("length", 5, "word " * 4)


async def test_mistakes_in_a_script_are_not_hidden(start):
    providers = await start(p={"wire": ScriptedModel([42, KeyError("mine")])})
    with pytest.raises(UsageError, match="42 is no reply"):
        await providers.complete("p", ask())
    with pytest.raises(KeyError, match="mine"):
        await providers.complete("p", ask())
    with pytest.raises(UsageError, match="did you mean 'rate_limited'"):
        fault("ratelimit")


async def test_crash_returns_the_next_incarnation_if_there_is_one(registry):
    kept, lost = ChildSpec(Actor, Key("s", "kept", 0)), ChildSpec(Actor, Key("s", "lost", 0), restart="temporary")
    async with supervise(Supervisor.spec(None, [kept, lost]), registry):
        before = registry.lookup(kept.key)
        assert ((await crash(registry, "s/kept/0")).alive, before.alive) == (True, False)
        assert await crash(registry, lost.key) is None
        with pytest.raises(UsageError, match="no actor took the key s/lost/0"):
            await crash(registry, lost.key, timeout=0.1)
