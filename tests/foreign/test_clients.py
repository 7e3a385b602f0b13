"""The official clients and the bare address, in bodies, tools and steps."""

import asyncio
import json
import logging
import socket
import subprocess
import sys
import urllib.request
from urllib.parse import urlsplit

import aiohttp
import pytest

from runtime import Context, Role, Runtime, ToolContext, UsageError
from runtime.testing import ScriptedModel, tool_call
from tests.foreign.clients import APIS, asking, converse, post, run_body, say
from tests.support.agents import results_in, task_of
from tests.support.deployments import deployed
from tests.support.faultline import answer

# Importing Anthropic's SDK takes seconds.
SDK_APIS = [*APIS[:2], pytest.param("anthropic", marks=pytest.mark.slow)]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", SDK_APIS)
async def test_an_sdks_tool_loop_works_on_a_scripted_model(api, stream):
    model = ScriptedModel([["Looking.", tool_call("look", word="a"), tool_call("look", word="b")], "Done."])

    async def body(task, ctx):
        return await converse(ctx, api, task, stream=stream)

    result = await run_body(body, model=model)
    assert (result.output, result.error) == ("Done.", None)
    first, second = model.requests
    assert (task_of(first), [each.name for each in first.tools]) == ("go", ["look"])
    assert [json.loads(call.arguments) for call in second.messages[1].tool_calls] == [{"word": "a"}, {"word": "b"}]
    assert (second.messages[1].text, results_in(second)) == ("Looking.", ["found", "found"])


async def every_way(api, ctx):
    return [await converse(ctx, api, f"task {stream}", stream=stream) for stream in (False, True)]


@pytest.mark.parametrize("api", SDK_APIS)
async def test_an_sdks_tool_loop_works_on_the_roles_provider(faultline, api):
    faultline.control(tool_rounds=1, chunks=3)
    roles = {"guest": Role(body=every_way, model="p/real")}
    async with Runtime(roles=roles, providers={"p": faultline.provider(api)}) as rt:
        result = await rt.run(api, role="guest")
    assert json.loads(result.output) == [answer(f"task {stream}", 3) for stream in (False, True)]
    assert [(each["body"]["model"], each["body"]["stream"]) for each in faultline.requests()] == [("real", True)] * 4
    assert result.usage.output_tokens > 0


async def speaker(task, ctx):
    return await say(ctx, task)


async def test_the_bare_address_works_wherever_the_agent_runs(deployment):
    async with deployed(roles={"guest": Role(body=speaker)}, model=ScriptedModel(task_of)) as rt:
        assert await asyncio.gather(*(rt.ask("guest", task) for task in "abcd")) == list("abcd")


async def test_closing_a_client_leaves_the_agents_others_open():
    async def body(task, ctx):
        kept = ctx.openai_client()
        async with ctx.openai_client() as client:
            await client.responses.create(model="any", input="one")
        return (await kept.responses.create(model="any", input="two")).output_text

    assert (await run_body(body, model=ScriptedModel(task_of))).output == "two"


async def test_a_tools_calls_are_its_agents_whether_it_is_async_or_blocks():
    async def consult(ctx: ToolContext) -> str:
        return await say(ctx, "async")

    def consult_blocking(ctx: ToolContext) -> str:
        url, headers = f"{ctx.endpoint.openai_base_url}/responses", {"Authorization": f"Bearer {ctx.endpoint.token}"}
        with urllib.request.urlopen(urllib.request.Request(url, b'{"input": "blocking"}', headers)) as response:
            return json.load(response)["output"][0]["content"][0]["text"]

    def respond(request):
        if not request.tools:
            return task_of(request).upper()
        return " ".join(results_in(request)) or [tool_call("consult"), tool_call("consult_blocking")]

    async with Runtime(roles={"lead": Role(tools=[consult, consult_blocking])}, model=ScriptedModel(respond)) as rt:
        assert await rt.ask("lead", "go") == "ASYNC BLOCKING"
        result = await rt.run("again", role="lead", limits={"steps_per_run": 3})
    assert result.error.kind == "budget_exceeded"


async def test_durable_code_has_a_client_only_within_a_step():
    async def consult(text: str, ctx: ToolContext) -> str:
        return await say(ctx, text)

    async def workflow(task: str, ctx: Context):
        for ask in (ctx.openai_client, ctx.anthropic_client, lambda: ctx.endpoint):
            with pytest.raises(UsageError, match=r"for ctx\.step"):
                ask()
        return await asyncio.gather(ctx.step(consult, "a"), ctx.step(consult, "b"))

    assert (await run_body(workflow, model=ScriptedModel(task_of))).output == '["a","b"]'


def test_a_context_in_another_process_has_no_endpoint():
    with pytest.raises(UsageError, match="not isolated"):
        ToolContext("s", "r", None, "c").openai_client()


async def test_a_token_serves_one_incarnation_of_one_agent():
    endpoints, statuses = [], []

    async def body(task, ctx):
        endpoints.append(own := ctx.endpoint)
        if len(endpoints) == 1:
            raise RuntimeError("a crash")
        for key in (*(each.token for each in endpoints), "", "é"):
            statuses.append((await post(own, asking(), headers={"x-api-key": key}))[0])

    async with Runtime(roles={"guest": Role(body=body)}, model=(model := ScriptedModel(task_of))) as rt:
        await rt.run("go", role="guest")
        await rt.run("go", role="guest")
    assert statuses == [401, 200, 401, 401, *[401, 401, 200, 401, 401]]
    assert len(model.requests) == 2


async def test_the_port_is_on_loopback_and_closes_with_its_agent(monkeypatch):
    sockets, create = [], socket.create_server
    monkeypatch.setattr(socket, "create_server", lambda *a, **k: sockets.append(create(*a, **k)) or sockets[-1])

    async def body(task, ctx):
        await say(ctx)
        return sockets[0].getsockname() == ("127.0.0.1", urlsplit(ctx.endpoint.openai_base_url).port)

    async with Runtime(roles={"guest": Role(body=body)}, model=ScriptedModel("ok")) as rt:
        assert await rt.ask("guest", "go") == "true"
        assert [each.fileno() for each in sockets] == [-1]


async def test_a_token_is_in_no_log_event_or_journal(tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    tokens = []

    async def body(task, ctx):
        tokens.append(ctx.endpoint.token)
        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(ctx.endpoint.openai_base_url).port)
        writer.write(f"POST /v1/messages HTTP/1.1\r\nx-api-key {tokens[0]}\r\n\r\n".encode())
        assert b"400" in await reader.readline()
        writer.close()
        return [await say(ctx, f"I found {ctx.endpoint.env}"), ctx.endpoint]

    async with Runtime(roles={"guest": Role(body=body)}, model=ScriptedModel("ok"), state_dir=tmp_path) as rt:
        result = await rt.run("go", role="guest")
    assert result.output == '["ok","<Endpoint>"]'
    stored = b"".join(each.read_bytes() for each in tmp_path.rglob("*") if each.is_file())
    assert tokens[0] not in caplog.text + stored.decode(errors="replace")


@pytest.mark.parametrize("role", ["returns", "raises", "workflow", "lead"])
async def test_a_token_that_code_returns_or_raises_is_not_stored(tmp_path, role):
    async def returns(task: str, ctx: ToolContext) -> str:
        return f"key {ctx.endpoint.token}"

    async def raises(task: str, ctx: ToolContext) -> str:
        raise RuntimeError(f"key {ctx.endpoint.token}")

    async def workflow(task: str, ctx: Context):
        return await ctx.step(returns, task)

    def respond(request):
        return " ".join(results_in(request)) or [tool_call("returns", task="a"), tool_call("raises", task="b")]

    roles = {each.__name__: Role(body=each) for each in (returns, raises, workflow)}
    roles["lead"] = Role(tools=[returns, raises])
    setup = {"model": (model := ScriptedModel(respond)), "limits": {"crashes_per_step": 1}}
    async with Runtime(roles=roles, state_dir=tmp_path, **setup) as rt:
        result = await rt.run("go", role=role)
    assert "key [token]" in (result.output or result.error.message)
    stored = b"".join(each.read_bytes() for each in tmp_path.rglob("*") if each.is_file())
    assert "sk-beamtree-" not in f"{model.requests} {stored!r}"


async def test_a_client_that_asks_before_it_sends_its_body_is_told_to_go_on():
    async def body(task, ctx):
        url, headers = f"{ctx.endpoint.openai_base_url}/responses", {"x-api-key": ctx.endpoint.token}
        async with aiohttp.request("POST", url, json={"input": "hi"}, headers=headers, expect100=True) as response:
            return response.status

    assert (await run_body(body, model=ScriptedModel("ok"))).output == "200"


async def test_a_client_does_not_wait_while_a_provider_imports_another_sdk(monkeypatch):
    import openai

    async def body(task, ctx):
        return type(ctx.openai_client()) is openai.AsyncOpenAI

    monkeypatch.setattr("runtime.providers._wires._sdk._importing", None)  # to take it raises
    assert (await run_body(body, model=ScriptedModel("ok"))).output == "true"


@pytest.mark.slow
def test_a_command_imports_the_endpoint_off_the_loop_and_no_sdk():
    script = """
import asyncio, sys, threading
from runtime import Role, Runtime
from runtime.testing import ScriptedModel

class Watch:
    def find_spec(self, name, *_):
        if name in ("runtime.foreign", "openai", "anthropic"):
            print(name, threading.current_thread() is threading.main_thread())

async def main():
    async with Runtime(roles={"guest": Role(command=["true"])}, model=ScriptedModel("ok")) as rt:
        await rt.run("go", role="guest")

sys.meta_path.insert(0, Watch())
asyncio.run(main())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "runtime.foreign False\n"


@pytest.mark.parametrize(
    ("body", "path", "status", "why"),
    [
        (b"{", None, 400, "not a JSON object"),
        (b"[]", None, 400, "not a JSON object"),
        ({"model": "any"}, None, 400, "it lacks 'messages'"),
        ({"messages": ["hi"]}, None, 400, "wrong type"),
        (asking(max_tokens="many"), None, 400, "wrong type"),
        (asking(), "/embeddings", 404, "serves only POST to /v1/chat/completions"),
        (asking(), "/runs", 404, "serves only"),
        (asking("long" * 1000), None, 413, "send less"),
    ],
)
async def test_a_bad_request_is_refused_and_the_agent_goes_on(body, path, status, why, monkeypatch):
    monkeypatch.setattr("runtime.foreign._server.MAX_BODY", 1000)
    refusals = []

    async def program(task, ctx):
        refusals.append(await post(ctx.endpoint, body, path=path))
        return await say(ctx)

    assert (await run_body(program, model=ScriptedModel("ok"))).output == "ok"
    [(given, refusal)] = refusals
    assert given == status
    assert why in refusal["error"]["message"]
