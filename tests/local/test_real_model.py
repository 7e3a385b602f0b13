"""The real ollama and the real default model."""

import asyncio
import json
import os
import signal
import subprocess
from contextlib import asynccontextmanager

import pytest

from registry import Registry
from runtime.errors import BeamtreeError
from runtime.model import Message, Request, ToolSchema
from runtime.providers import Providers, ProviderSettings
from supervisors import supervise
from tests.foreign.clients import APIS, asking, post, run_body
from tests.support.forks import python
from tests.support.processes import survivors

pytestmark = [pytest.mark.local_model, pytest.mark.timeout(900)]

WEATHER = ToolSchema(
    name="get_weather",
    description="The weather in a city",
    parameters={"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
)


def ask(text, *more, **options):
    return Request(messages=(Message(role="user", text=text), *more), **{"temperature": 0} | options)


@asynccontextmanager
async def dispatching(**settings):
    registry = Registry()
    providers = Providers(settings, registry)
    async with supervise(providers.child_spec(), registry):
        yield providers, registry


@pytest.fixture(params=["openai-chat", "openai-responses", "anthropic"])
async def complete(request, local_endpoint, monkeypatch):
    monkeypatch.setenv("DUMMY_KEY", "dummy")
    base_url = local_endpoint.url + ("" if request.param == "anthropic" else "/v1")
    main = ProviderSettings(api=request.param, base_url=base_url, api_key_env="DUMMY_KEY")
    async with dispatching(main=main) as (providers, _):
        yield lambda request: providers.complete(f"main/{local_endpoint.model}", request)


async def test_each_protocol_gets_a_whole_answer_with_usage(complete):
    reply = await complete(ask("What is the capital of France?"))
    assert "Paris" in reply.message.text
    assert reply.stop == "end"
    assert reply.usage.input_tokens > reply.usage.output_tokens > 0


async def test_each_protocol_carries_a_tool_call_and_its_result(complete):
    question = "What is the weather in Paris?"
    asked = await complete(ask(question, tools=(WEATHER,)))
    [call] = asked.message.tool_calls
    assert (asked.stop, call.name, json.loads(call.arguments)) == ("tool_calls", "get_weather", {"city": "Paris"})
    result = Message(role="tool", call_id=call.id, text="17 degrees")
    assert "17" in (await complete(ask(question, asked.message, result, tools=(WEATHER,)))).message.text


async def test_each_protocol_reports_a_reply_that_the_cap_cut_off(complete):
    assert (await complete(ask("Describe the sea.", max_output_tokens=3))).stop == "length"


async def test_with_no_config_answers_that_invite_rambling_end_by_themselves():
    tasks = [
        "Write a detailed plan for migrating a monolith to microservices.",
        "List ten risks of running cron jobs in containers and explain each.",
        "Tell me everything about Erlang.",
    ]
    async with dispatching() as (providers, _):
        replies = await asyncio.gather(*(providers.complete("local", ask(task)) for task in tasks))
    assert [reply.stop for reply in replies] == ["end"] * 3


async def test_a_prompt_past_the_window_is_refused_and_not_trimmed():
    async with dispatching() as (providers, _):
        with pytest.raises(BeamtreeError) as error:
            await providers.complete("local", ask("word " * 5000))
    assert error.value.kind == "context_overflow"


async def test_a_call_survives_a_kill_of_the_server():
    async with dispatching() as (providers, registry):
        await providers.complete("local", ask("Say hello."))
        [server] = [each for each in registry.snapshots() if "pid" in each.extras]
        os.kill(server.extras["pid"], signal.SIGKILL)
        assert "Paris" in (await providers.complete("local", ask("What is the capital of France?"))).message.text
        assert registry.snapshot(server.key).restarts == 1


OWNER = """
import sys
from registry import Key, Registry
from runtime.providers.local import LocalServer, LocalSettings, local_server_spec
from supervisors import Portal, supervise

key, registry = Key("test", "local", 0), Registry()
with Portal(supervise(local_server_spec(LocalSettings(), key), registry)) as portal:
    portal.call(portal.value.call, LocalServer.endpoint, timeout=None)
    print(registry.snapshot(key).extras["pid"], flush=True)
    sys.stdin.read()
"""


def test_neither_the_server_nor_its_runner_outlives_kill_9():
    with python("-c", OWNER, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        server = int(owner.stdout.readline())
        runners = [int(pid) for pid in subprocess.check_output(["pgrep", "-P", str(server)]).split()]
        owner.kill()
        assert survivors(server, *runners) == []


async def test_a_program_reaches_it_in_each_protocol():
    async def body(task, ctx):
        question = "What is the capital of France?"
        return [await post(ctx.endpoint, asking(question, api, temperature=0), api) for api in APIS]

    result = await run_body(body)
    assert [(status, "Paris" in json.dumps(reply)) for status, reply in json.loads(result.output)] == [(200, True)] * 3
