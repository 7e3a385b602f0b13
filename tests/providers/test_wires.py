"""What goes on the wire and what is made of the answer, through the official SDKs."""

import json
import subprocess
import sys

import pytest

from runtime.errors import BeamtreeError
from runtime.model import Message, Reasoning, ToolCall, Usage
from runtime.providers import estimate_tokens
from runtime.providers._endpoint import ProviderEndpoint
from tests.providers.canned import (
    block,
    delta,
    error,
    fragment,
    message,
    response,
    says,
    sse,
    text_block,
    tool_block,
)
from tests.providers.support import LOOKUP, Watcher, ask, every_api, results_of, tool_loop
from tests.support.faultline import answer

CHAT, RESPONSES, MESSAGES = "openai-chat", "openai-responses", "anthropic"
CUT = '{"path":"a.txt","n":12,"text":"hel'


def function_call(call_id, name, arguments):
    return {"type": "function_call", "id": "fc_0", "call_id": call_id, "name": name, "arguments": arguments}


def calls_in(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.message.tool_calls]


@every_api
async def test_tool_rounds_and_streamed_answers_share_a_connection_after_the_first_request(start, faultline, api):
    faultline.control(tool_rounds=1, chunk_delay=0.001, chunks=5)
    providers, ran = await start(p=faultline.provider(api)), []
    for _ in range(2):
        assert await tool_loop(providers, "p/m", "héllo", ran) == answer("héllo", 5)
    assert [call.name for call in ran] == ["lookup"] * 2
    assert faultline.stats().items() >= {"requests": 4, "invalid": 0, "connections": 2}.items()


@every_api
async def test_the_observer_gets_the_text_and_the_reply_its_usage_and_price(start, faultline, api):
    prices = {"m": {"input_price": 2.0, "output_price": 10.0}}
    providers, watcher = await start(p=faultline.provider(api, models=prices)), Watcher()
    request = ask("hello", system="Be brief. " * 50, tools=(LOOKUP,))
    reply = await providers.complete("p/m", request, observer=watcher)
    assert watcher.seen == reply.message.text == answer("hello")
    assert (reply.stop, reply.model, reply.usage.output_tokens) == ("end", "p/m", 50)
    assert 125 < reply.usage.input_tokens <= estimate_tokens(request)
    assert reply.usage.cost == pytest.approx((2 * reply.usage.input_tokens + 500) / 1e6)


@pytest.mark.parametrize(
    ("api", "canned"),
    [
        (
            CHAT,
            sse(
                fragment(0, "1", "a", '{"x"'),
                fragment(1, "2", "b", ""),
                fragment(0, arguments=":1}"),
                delta("tool_calls"),
            ),
        ),
        (CHAT, sse(fragment(0, "1", "a", '{"x":1}'), fragment(0, "2", "b", "{}"), delta("stop"))),  # one index for all
        (CHAT, sse(fragment(None, None, "a", {"x": 1}), fragment(None, None, "b"), delta("stop"))),  # no index, no ids
        (CHAT, sse(fragment(0, "1", "a", '{"x"'), fragment(0, "1", "a", ":1}"), fragment(1, "1", "b"), delta("stop"))),
        (RESPONSES, response(function_call("1", "a", '{"x":1}'), function_call("2", "b", ""))),
        (MESSAGES, message(tool_block(0, "1", "a", '{"x"', ":1}"), tool_block(1, "2", "b", ""), stop="tool_use")),
    ],
)
async def test_parallel_calls_are_assembled_and_get_ids_of_their_own(start, server, api, canned):
    providers = await start(p=server.provider(api, canned))
    first = await providers.complete("p/m", ask())
    second = await providers.complete("p/m", ask("hello", *results_of(first)))
    assert calls_in(first) == calls_in(second) == [("a", {"x": 1}), ("b", {})]
    assert first.stop == "tool_calls"
    assert len({call.id for reply in (first, second) for call in reply.message.tool_calls} - {""}) == 4


@pytest.mark.parametrize(
    ("api", "canned", "stop"),
    [
        (CHAT, sse(fragment(0, "1", "write", CUT), delta("length")), "length"),
        (CHAT, sse(fragment(0, "1", "write", "{}"), delta("content_filter")), "refused"),
        (CHAT, sse(delta("MAX_TOKENS", content="It is")), "length"),
        (CHAT, sse(delta("content_filter: RECITATION", content="It is")), "refused"),
        (CHAT, sse(delta("model_context_window_exceeded", content="It is")), "length"),
        (CHAT, sse(delta("SAFETY", content="It is")), "refused"),
        (CHAT, sse(delta(refusal="I cannot."), delta("stop")), "refused"),
        (
            RESPONSES,
            response(
                function_call("1", "write", CUT), end="incomplete", incomplete_details={"reason": "max_output_tokens"}
            ),
            "length",
        ),
        (RESPONSES, response(end="incomplete", incomplete_details={"reason": "content_filter"}), "refused"),
        (MESSAGES, message(tool_block(0, "1", "write", CUT), stop="max_tokens"), "length"),
        (MESSAGES, message(tool_block(0, "1", "write", "{}"), stop="refusal"), "refused"),
    ],
)
async def test_a_reply_that_was_cut_off_or_refused_says_so_and_calls_no_tool(start, server, api, canned, stop):
    reply = await (await start(p=server.provider(api, canned))).complete("p/m", ask())
    assert (reply.stop, reply.message.tool_calls) == (stop, ())


@pytest.mark.parametrize(
    ("api", "canned", "cost"),
    [
        (
            CHAT,
            sse(
                delta("stop"),
                {
                    "choices": [],
                    "usage": {
                        "prompt_tokens": 100,
                        "completion_tokens": 5,
                        "prompt_tokens_details": {"cached_tokens": 60},
                    },
                },
            ),
            46,
        ),
        (
            RESPONSES,
            response(usage={"input_tokens": 100, "output_tokens": 5, "input_tokens_details": {"cached_tokens": 60}}),
            46,
        ),
        (
            MESSAGES,
            message(usage={"cache_read_input_tokens": 60, "cache_creation_input_tokens": 30}),
            10 + 6 + 30 * 1.25,
        ),
    ],
)
async def test_cached_tokens_are_part_of_the_input_and_have_their_own_prices(start, server, api, canned, cost):
    models = {"m": {"input_price": 1e6, "cached_price": 1e5, "cache_write_price": 1.25e6}}
    reply = await (await start(p=server.provider(api, canned, models=models))).complete("p/m", ask())
    assert reply.usage == Usage(input_tokens=100, output_tokens=5, cached_tokens=60, cost=cost)


async def test_a_compatible_server_that_calls_a_capped_reply_complete_is_not_believed(start, server):
    providers = await start(p=server.provider(RESPONSES, response(text="cut", usage={"output_tokens": 8})))
    assert [(await providers.complete("p/m", ask(max_output_tokens=cap))).stop for cap in (8, 9)] == ["length", "end"]


async def test_missing_usage_is_estimated(start, server):
    reply = await (await start(p=server.provider(CHAT, says(CHAT, "word " * 100)))).complete("p/m", ask())
    assert reply.usage.input_tokens == estimate_tokens(ask())
    assert 100 <= reply.usage.output_tokens <= 200


async def test_thinking_goes_back_unchanged_and_only_to_its_own_model(start, server):
    thinking = block(
        0,
        {"type": "thinking", "thinking": "", "signature": ""},
        {"type": "thinking_delta", "thinking": "Hm"},
        {"type": "thinking_delta", "thinking": "m."},
        {"type": "signature_delta", "signature": "sig"},
    )
    redacted = {"type": "redacted_thinking", "data": "xyz"}
    canned = message(thinking, block(1, redacted), tool_block(2, "t1", "a", "{}"), stop="tool_use")
    enabled = {"extra_body": {"thinking": {"type": "enabled", "budget_tokens": 1024}}}
    providers, watcher = (
        await start(p=server.provider(MESSAGES, canned, models={"m": enabled, "n": enabled})),
        Watcher(),
    )
    history = results_of(await providers.complete("p/m", ask(), observer=watcher))
    await providers.complete("p/m", ask("hello", *history))
    await providers.complete("p/n", ask("hello", *history))
    call = {"type": "tool_use", "id": "t1", "name": "a", "input": {}}
    _, own, other = server.bodies
    assert watcher.seen == ""
    assert own["messages"][1]["content"] == [
        {"type": "thinking", "thinking": "Hmm.", "signature": "sig"},
        redacted,
        call,
    ]
    assert other["messages"][1]["content"] == [call]
    assert [body["thinking"]["type"] for body in server.bodies] == ["enabled", "enabled", "disabled"]
    assert other["thinking"] == {"type": "disabled"}


async def test_responses_gets_back_its_reasoning_and_phase_and_stores_nothing(start, server):
    reasoning = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "whole"}
    said = {"type": "message", "role": "assistant", "phase": "commentary", "content": []}
    canned = response(reasoning, said, function_call("call_1", "a", "{}"), text="Looking.")
    canned.body = (
        sse({"type": "response.output_item.added", "item": {**reasoning, "encrypted_content": "wh"}}).body + canned.body
    )
    providers = await start(p=server.provider(RESPONSES, canned))
    await providers.complete("p/m", ask("hello", *results_of(await providers.complete("p/m", ask()))))
    assert server.bodies[1]["input"][1:] == [
        reasoning,
        {"type": "message", "role": "assistant", "content": "Looking.", "phase": "commentary"},
        {"type": "function_call", "call_id": "call_1", "name": "a", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "call_1", "output": "ok"},
    ]
    assert (server.bodies[1]["store"], server.bodies[1]["include"]) == (False, ["reasoning.encrypted_content"])


async def test_a_compatible_server_gets_back_its_reasoning_in_a_tool_loop(start, server):
    canned = sse(delta(reasoning_content="Hmm."), fragment(0, "1", "a", "{}", extra_content={"sig": 1}), delta("stop"))
    providers = await start(p=server.provider(CHAT, canned))
    await providers.complete("p/m", ask("hello", *results_of(await providers.complete("p/m", ask()))))
    sent = server.bodies[1]["messages"][1]
    assert (sent["reasoning_content"], sent["tool_calls"][0]["extra_content"]) == ("Hmm.", {"sig": 1})


async def test_a_paused_turn_is_sent_back_as_it_is_and_joined(start, server):
    search = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {}}
    searching = block(1, search, {"type": "input_json_delta", "partial_json": '{"q":"x"}'})
    paused = message(text_block(0, "One. "), searching, stop="pause_turn")
    reply = await (await start(p=server.provider(MESSAGES, paused, says(MESSAGES, "Two.")))).complete("p/m", ask())
    assert (reply.message.text, reply.stop, reply.usage.output_tokens) == ("One. Two.", "end", 10)
    assert server.bodies[1]["messages"][-1]["content"] == [
        {"type": "text", "text": "One. "},
        {**search, "input": {"q": "x"}},
    ]


async def test_a_reply_that_broke_its_schema_is_discarded_with_its_calls(start, server):
    broken = message(tool_block(0, "1", "a", "{}"), stop="schema_enforcement_failed")
    reply = await (await start(p=server.provider(MESSAGES, broken, says(MESSAGES)))).complete("p/m", ask())
    assert (reply.message.text, reply.message.tool_calls) == ("hi", ())


@every_api
async def test_any_history_is_valid_on_any_protocol(start, faultline, api):
    ids = ["functions.lookup:0", "x" * 80, "fine"]
    calls = tuple(
        ToolCall(id=id, name="my tool!", arguments=arguments)
        for id, arguments in zip(ids, [CUT, "[1]", ""], strict=True)
    )
    foreign = (Reasoning(model="other/m", block={"type": "thinking", "thinking": "secret"}),)
    history = (
        Message(role="assistant"),
        Message(role="user", text="half a \ud83d character"),
        Message(role="assistant", tool_calls=calls, reasoning=foreign),
        *(Message(role="tool", call_id=id, text="") for id in ids),
        Message(role="assistant", text="Done."),
    )
    await (await start(p=faultline.provider(api))).complete("p/m", ask("hello", *history))
    (body,) = (each["body"] for each in faultline.requests())
    sent = json.dumps(body)
    assert not any(unportable in sent for unportable in (*ids[:2], "my tool!", "secret", '"text": ""'))
    assert (sent.count('"fine"'), sent.count("invalid_json")) == (2, 2)
    assert {"role": "assistant", "content": ""} not in body.get("messages", ())
    if api == MESSAGES:
        assert [turn["role"] for turn in body["messages"]] == ["user", "assistant", "user", "assistant", "user"]


async def test_anthropic_is_told_of_past_tools_that_are_no_longer_offered(start, server, monkeypatch):
    monkeypatch.setattr(ProviderEndpoint, "is_vendors", True)
    providers = await start(p=server.provider(MESSAGES, message(tool_block(0, "1", "lookup"), stop="tool_use")))
    await providers.complete("p/m", ask("hello", *results_of(await providers.complete("p/m", ask()))))
    first, second = server.bodies
    assert "tools" not in first
    assert ([tool["name"] for tool in second["tools"]], second["tool_choice"]) == (["lookup"], {"type": "none"})


@every_api
async def test_options_take_each_protocols_names(start, server, api):
    schema = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 1}}, "required": ["n"]}
    extra = {"text": {"verbosity": "low"}, "stream": False}
    models = {"m": {"max_output_tokens": 70, "extra_body": extra}}
    providers = await start(p=server.provider(api, says(api), models=models))
    await providers.complete("p/m", ask(system="S", max_output_tokens=99, temperature=0, output_schema=schema))
    (body,) = server.bodies
    assert (body["model"], body["stream"], body["temperature"], body["text"]["verbosity"]) == ("m", True, 0, "low")
    if api == CHAT:
        assert (body["max_tokens"], body["messages"][0]) == (70, {"role": "system", "content": "S"})
        assert body["response_format"]["json_schema"]["schema"] == schema
    elif api == RESPONSES:
        assert (body["max_output_tokens"], body["instructions"], body["text"]["format"]["schema"]) == (70, "S", schema)
    else:
        supported = body["output_config"]["format"]["schema"]
        assert (body["max_tokens"], body["system"], supported["additionalProperties"]) == (70, "S", False)
        assert "minimum" not in supported["properties"]["n"]


@pytest.mark.parametrize(("prompt_cache", "breakpoints"), [(True, 2), (False, 0)])
async def test_anthropic_is_asked_to_cache_the_conversation_and_a_long_system_prompt(
    start, server, prompt_cache, breakpoints
):
    providers = await start(p=server.provider(MESSAGES, says(MESSAGES), prompt_cache=prompt_cache))
    await providers.complete("p/m", ask(system="Rules. " * 500))
    assert json.dumps(server.bodies).count('"cache_control": {"type": "ephemeral"}') == breakpoints


async def test_the_vendors_own_endpoints_get_their_newer_parameters(start, server, monkeypatch):
    assert ProviderEndpoint("https://api.openai.com/v1").is_vendors
    monkeypatch.setattr("runtime.providers._endpoint._VENDOR_HOSTS", ("127.0.0.1",))
    providers = await start(a=server.provider(CHAT, says(CHAT)), b=server.provider(MESSAGES, says(MESSAGES)))
    for model in ("a/m", "b/m"):
        await providers.complete(model, ask(max_output_tokens=9, temperature=1))
    chat, messages = server.bodies
    assert (chat["max_completion_tokens"], "max_tokens" in chat, "temperature" in messages) == (9, False, False)


def test_no_sdk_is_imported_before_it_is_needed():
    code = "import sys, runtime.testing; print({'openai', 'anthropic', 'httpx2', 'aiohttp'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


async def test_parameters_that_a_server_does_not_know_are_renamed_or_dropped_from_then_on(start, server):
    refusals = (
        error(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."),
        error(422, "stream_options: Extra inputs are not permitted"),
    )
    providers = await start(p=server.provider(CHAT, *refusals, says(CHAT)))
    for _ in range(2):
        await providers.complete("p/m", ask(max_output_tokens=9))
    assert len(server.bodies) == 4
    assert server.bodies[3].keys() == {"model", "messages", "stream", "max_completion_tokens"}


async def test_a_bad_value_of_a_known_parameter_is_not_worked_round(start, server):
    providers = await start(p=server.provider(CHAT, error(400, "temperature must be at most 2"), says(CHAT)))
    with pytest.raises(BeamtreeError, match="at most 2"):
        await providers.complete("p/m", ask(temperature=7))
