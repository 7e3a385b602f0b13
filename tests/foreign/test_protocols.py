"""What a provider is sent, and what the program hears: all that was written, known to us or not."""

import base64
import copy
import json

import pytest

from registry import Registry
from runtime import Middleware, ProviderSettings
from runtime.foreign._protocols import PROTOCOLS
from runtime.model import Message, ToolCall, ToolSchema
from runtime.providers import Providers, parse_json
from runtime.testing import ScriptedModel
from tests.foreign.clients import APIS, PATHS, SCHEMA, asking, playing, post, run_body
from tests.support.media import png

IMAGE = base64.b64encode(png()).decode()
URL = f"data:image/png;base64,{IMAGE}"
CALL = {"name": "look", "arguments": '{"word":"a"}'}
FORMAT = {"name": "out", "schema": SCHEMA}

REQUESTS = {
    "openai-chat": {
        "messages": [
            {"role": "developer", "content": "Be brief.", "new": 1},
            {
                "role": "user",
                "name": "ann",
                "content": [
                    {"type": "text", "text": "my secret", "new": 2},
                    {"type": "image_url", "image_url": {"url": URL, "detail": "low"}},
                    {"type": "image_url", "image_url": {"url": "https://example.invalid/a.png"}},
                ],
            },
            {"role": "assistant", "new": 3, "tool_calls": [{"id": "c1", "type": "function", "function": CALL}]},
            {"role": "tool", "tool_call_id": "c1", "content": "a secret", "new": 4},
        ],
        "tools": [{"type": "function", "function": {"name": "look", "parameters": SCHEMA, "strict": True}}],
        "response_format": {"type": "json_schema", "json_schema": FORMAT},
        "max_completion_tokens": 900,
    },
    "openai-responses": {
        "instructions": "Be brief.",
        "input": [
            {
                "role": "user",
                "content": [
                    {"type": "input_text", "text": "my secret", "new": 2},
                    {"type": "input_image", "image_url": URL, "detail": "low"},
                    {"type": "input_image", "file_id": "file-1"},
                ],
            },
            {"type": "reasoning", "id": "rs_1", "summary": []},
            {"type": "function_call", "call_id": "c1", **CALL, "new": 3},
            {"type": "function_call_output", "call_id": "c1", "output": "a secret", "new": 4},
        ],
        "tools": [{"type": "function", "name": "look", "parameters": SCHEMA, "strict": True}],
        "text": {"format": {"type": "json_schema", **FORMAT}},
        "max_output_tokens": 900,
        "store": True,
    },
    "anthropic": {
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "messages": [
            {
                "role": "user",
                "content": [
                    {"type": "text", "text": "my secret", "new": 2},
                    {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": IMAGE}},
                    {"type": "image", "source": {"type": "url", "url": "https://example.invalid/a.png"}},
                ],
            },
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm.", "signature": "s"},
                    {"type": "tool_use", "id": "c1", "name": "look", "input": {"word": "a"}, "new": 3},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "a secret"}]},
        ],
        "tools": [{"name": "look", "input_schema": SCHEMA, "strict": True}],
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "max_tokens": 900,
    },
}


def chunk(delta, finish=None, index=0):
    return {"id": "r1", "new": "x", "choices": [{"index": index, "delta": delta, "finish_reason": finish}]}


def block(index, start, *deltas):
    changes = [{"type": "content_block_delta", "index": index, "delta": each} for each in deltas]
    return [{"type": "content_block_start", "index": index, "content_block": start}, *changes]


CHAT_USAGE = {"prompt_tokens": 7, "completion_tokens": 5, "new": 1}
USAGE = {"input_tokens": 7, "output_tokens": 5, "new": 1}
WHOLES = {
    "openai-chat": {
        "id": "r1",
        "new": "x",
        "object": "chat.completion",
        "usage": CHAT_USAGE,
        "choices": [
            {
                "index": 0,
                "finish_reason": "tool_calls",
                "message": {
                    "role": "assistant",
                    "content": "A secret.",
                    "musing": "Hm, hm.",
                    "tool_calls": [{"id": "c2", "type": "function", "function": CALL, "new": 2}],
                },
            }
        ],
    },
    "openai-responses": {
        "id": "r1",
        "new": "x",
        "status": "completed",
        "usage": USAGE,
        "output": [
            {"type": "new_call", "id": "n1"},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "A secret."}]},
            {"type": "function_call", "call_id": "c2", **CALL, "new": 2},
        ],
    },
    "anthropic": {
        "id": "r1",
        "new": "x",
        "stop_reason": "tool_use",
        "stop_sequence": None,
        "usage": USAGE,
        "content": [
            {"type": "thinking", "thinking": "Hm.", "signature": "s"},
            {"type": "text", "text": "A secret.", "citations": [{"cited_text": "a"}]},
            {"type": "tool_use", "id": "c2", "name": "look", "input": {"word": "a"}, "new": 2},
        ],
    },
}
STREAMS = {
    "openai-chat": [
        chunk({"role": "assistant", "content": "A ", "musing": "Hm, "}),
        chunk({"role": "assistant", "content": "secret.", "musing": "hm."}),
        chunk({"tool_calls": [{"index": 0, "id": "c2", "new": 2, "function": {"name": "look", "arguments": '{"wo'}}]}),
        chunk({"tool_calls": [{"index": 0, "function": {"arguments": 'rd":"a"}'}}]}, "tool_calls"),
        {"id": "r1", "choices": [], "usage": CHAT_USAGE},
    ],
    "openai-responses": [
        {"type": "response.new", "new": 3},
        {"type": "response.output_text.delta", "delta": "A secret."},
        {"type": "response.completed", "response": WHOLES["openai-responses"]},
    ],
    "anthropic": [
        {"type": "message_start", "message": {"id": "r1", "new": "x", "usage": USAGE | {"output_tokens": 1}}},
        *block(
            0,
            {"type": "thinking", "thinking": ""},
            {"type": "thinking_delta", "thinking": "Hm."},
            {"type": "signature_delta", "signature": "s"},
        ),
        *block(
            1,
            {"type": "text", "text": ""},
            {"type": "text_delta", "text": "A "},
            {"type": "citations_delta", "citation": {"cited_text": "a"}},
            {"type": "text_delta", "text": "secret."},
        ),
        *block(
            2,
            {"type": "tool_use", "id": "c2", "name": "look", "input": {}, "new": 2},
            {"type": "input_json_delta", "partial_json": '{"wo'},
            {"type": "input_json_delta", "partial_json": 'rd":"a"}'},
        ),
        {"type": "new"},
        {"type": "message_delta", "delta": {"stop_reason": "tool_use", "stop_sequence": None}, "usage": USAGE},
        {"type": "message_stop"},
    ],
}
WITH_USAGE = {"stream_options": {"include_usage": True}}

# A provider of Messages imports Anthropic's SDK, which takes seconds.
each_api = pytest.mark.parametrize("api", [*APIS[:2], pytest.param("anthropic", marks=pytest.mark.slow)])


async def exchange(api, request, *replies, settings=None, headers=None, **options):
    """What the program heard, the requests that the provider got, and the run's result."""
    heard = []

    async def body(task, ctx):
        heard.append((await post(ctx.endpoint, request, api, headers=headers))[1])

    async with playing(api, *(replies or [STREAMS[api]]), **(settings or {})) as (setup, received):
        result = await run_body(body, **setup, **options)
    return heard and heard[0], received, result


def as_sent(api, request):
    return request | {"model": "real", "stream": True} | (WITH_USAGE if api == "openai-chat" else {})


@each_api
async def test_every_field_goes_through_in_both_directions(api):
    request = REQUESTS[api] | {"model": "theirs", "new": {"deep": [1.5, None]}}
    headers = {"anthropic-beta": "theirs", "x-other": "1"}
    settings = {"headers": {"Anthropic-Beta": "ours"}}
    heard, [sent], result = await exchange(api, request, headers=headers, settings=settings)
    assert sent["body"] == as_sent(api, request)
    assert (sent["headers"]["anthropic-beta"], sent["headers"].get("x-other")) == ("ours,theirs", None)
    assert "sk-beamtree" not in str(sent["headers"])
    assert heard == WHOLES[api]
    assert (result.usage.input_tokens, result.usage.output_tokens) == (7, 5)


@each_api
async def test_a_stream_is_heard_event_for_event(api):
    heard, _, _ = await exchange(api, asking(api=api, stream=True, **WITH_USAGE))
    assert heard == STREAMS[api]


async def test_a_stream_has_no_event_for_usage_that_was_not_asked_for():
    heard, _, result = await exchange("openai-chat", asking(stream=True))
    assert (heard, result.usage.output_tokens) == (STREAMS["openai-chat"][:-1], 5)


@pytest.mark.parametrize("api", APIS)
def test_a_recorded_reply_is_streamed_without_loss(api):
    protocol, whole = PROTOCOLS[PATHS[api]], WHOLES[api]
    lines = protocol.stream_of(copy.deepcopy(whole), WITH_USAGE).splitlines()
    events = [parse_json(line[5:]) for line in lines if line.startswith(b"data: {")]
    nothing = type("Reply", (), {"message": Message(role="assistant")})
    assert protocol.assemble(events, nothing) == whole


@pytest.mark.parametrize("api", APIS)
async def test_a_scripted_model_reads_the_prompt_images_tools_and_schema(api):
    async def body(task, ctx):
        await post(ctx.endpoint, REQUESTS[api], api)

    await run_body(body, model=(model := ScriptedModel({"word": "a"})))
    [request] = model.requests
    user, assistant, result = request.messages
    assert (request.system, request.output_schema, request.max_output_tokens) == ("Be brief.", SCHEMA, 900)
    assert request.tools == (ToolSchema(name="look", description="", parameters=SCHEMA),)
    assert (user.text, user.attachments[0].data, user.attachments[1].is_loaded) == ("my secret", png(), False)
    assert [(call.id, call.name, call.arguments) for call in assistant.tool_calls] == [("c1", *CALL.values())]
    assert (result.call_id, result.text) == ("c1", "a secret")


class Redacting(Middleware):
    async def model(self, ctx, request, next):
        def redacted(message):
            return message.model_copy(update={"text": message.text.replace("secret", "thing")})

        changes = {"messages": tuple(map(redacted, request.messages)), "system": "Be kind."}
        reply = await next(request.model_copy(update=changes))
        return reply.model_copy(update={"message": redacted(reply.message)})


@each_api
@pytest.mark.parametrize("stream", [False, True])
async def test_only_what_a_middleware_changes_is_changed(api, stream):
    request = REQUESTS[api] | {"stream": stream}
    heard, [sent], result = await exchange(api, request, middleware=[Redacting()])
    expected = json.dumps(request).replace("secret", "thing").replace("Be brief.", "Be kind.")
    assert sent["body"] == as_sent(api, json.loads(expected))
    assert "secret" not in (text := json.dumps(heard))
    assert all(each in text for each in ("A thing.", '"c2"', '"new": "x"'))
    assert result.usage.output_tokens == 5


@each_api
async def test_a_middleware_that_changes_nothing_loses_nothing(api):
    class Watching(Middleware):
        async def model(self, ctx, request, next):
            return await next(type(request)(**vars(request)))

    heard, [sent], _ = await exchange(api, REQUESTS[api], middleware=[Watching()])
    assert (sent["body"], heard) == (as_sent(api, REQUESTS[api]), WHOLES[api])


@pytest.mark.parametrize("api", APIS)
def test_a_middleware_may_add_and_remove_messages_tools_and_options(api):
    protocol = PROTOCOLS[PATHS[api]]
    reading = protocol.read(REQUESTS[api] | {"tool_choice": "auto"})
    user, *rest = reading.request.messages
    bare = user.model_copy(update={"attachments": user.attachments[:1]})
    changes = {
        "messages": (bare, *rest, Message(role="user", text="And hurry.")),
        "tools": (ToolSchema(name="other", description="Another.", parameters=SCHEMA), *reading.request.tools),
        "temperature": 0.5,
        "output_schema": None,
        "system": "",
    }
    changed = reading.request.model_copy(update=changes)
    body = protocol.rewrite(reading, changed)
    assert protocol.read(body).request == changed
    assert body["tools"][1:] == REQUESTS[api]["tools"]
    without_tools = protocol.rewrite(reading, reading.request.model_copy(update={"tools": ()}))
    assert not {"tools", "tool_choice"} & without_tools.keys()


async def chained(task, ctx):
    _, first = await post(ctx.endpoint, {"input": "word " * 900}, "openai-responses")
    result = {"type": "function_call_output", "call_id": "c2", "output": "found"}
    await post(ctx.endpoint, {"input": [result], "previous_response_id": first["id"]}, "openai-responses")


async def test_a_conversation_that_the_server_keeps_stays_there_and_counts_in_the_budget():
    async with playing("openai-responses", STREAMS["openai-responses"]) as (setup, sent):
        await run_body(chained, **setup, limits={"tokens_per_run": 3000})
    assert (sent[1]["body"]["previous_response_id"], len(sent[1]["body"]["input"])) == ("r1", 1)
    assert sent[1]["body"]["max_output_tokens"] < sent[0]["body"]["max_output_tokens"] < 1500


async def test_a_conversation_with_a_reply_that_no_server_wrote_is_spelled_out():
    async with playing("openai-responses", STREAMS["openai-responses"]) as (setup, sent):
        await run_body(chained, **setup, middleware=[Redacting()])
    assert "previous_response_id" not in sent[1]["body"]
    assert "A thing." in json.dumps(sent[1]["body"]["input"])
    await run_body(chained, model=(model := ScriptedModel([ToolCall(id="c2", name="look"), "Done."])))
    assert [each.role for each in model.requests[1].messages] == ["user", "assistant", "tool"]


async def test_the_lowest_of_the_output_caps_holds_under_the_programs_own_name_for_it():
    for request, role, model, sent in [
        ({"max_completion_tokens": 900}, 500, None, {"max_completion_tokens": 500}),
        ({"max_tokens": 900}, 950, 600, {"max_tokens": 600}),
        ({}, 500, None, {"max_tokens": 500}),
        ({}, None, None, {}),
    ]:
        options = {"role": {"max_output_tokens": role}, "settings": {"models": {"real": {"max_output_tokens": model}}}}
        _, [got], _ = await exchange("openai-chat", asking(**request), **options)
        assert {name: cap for name, cap in got["body"].items() if name.startswith("max_")} == sent


async def test_a_parameter_of_ours_that_a_server_refuses_is_dropped_but_never_one_of_the_programs():
    refusals = [(400, f"unknown parameter: {name}") for name in ("stream_options", "temperature")]
    _, sent, result = await exchange("openai-chat", asking(temperature=1), *refusals)
    assert [("stream_options" in each["body"], each["body"]["temperature"]) for each in sent] == [(True, 1), (False, 1)]
    assert result.error.kind == "bad_request"


async def test_several_choices_are_kept_apart_and_share_the_budget():
    events = [
        chunk({"content": text}, finish, index) for text, finish in [("a", None), ("b", "stop")] for index in (1, 0)
    ]
    heard, [sent], _ = await exchange(
        "openai-chat", asking(n=2, max_tokens=900), events, limits={"tokens_per_run": 1013}
    )
    assert [(each["index"], each["message"]["content"]) for each in heard["choices"]] == [(0, "ab"), (1, "ab")]
    assert sent["body"]["max_tokens"] == 500


async def test_a_server_that_ignores_the_cap_is_cut_off_with_a_proper_end():
    heard, _, _ = await exchange(
        "openai-chat", asking(max_tokens=10, stream=True), [chunk({"content": "la " * 99})] * 99
    )
    assert heard[-1]["choices"][0]["finish_reason"] == "length"


async def test_a_reply_with_a_malformed_part_that_we_do_not_read_is_not_paid_for_again():
    odd = chunk({"content": "Fine."}, "stop")
    heard, sent, _ = await exchange("openai-chat", asking(), [odd | {"choices": [*odd["choices"], "nonsense"]}])
    assert (heard["choices"][0]["message"]["content"], len(sent)) == ("Fine.", 1)


@pytest.mark.slow
async def test_a_paused_turn_is_the_programs_to_carry_on():
    *events, delta, stop = STREAMS["anthropic"]
    paused = [*events, delta | {"delta": {"stop_reason": "pause_turn"}}, stop]
    request = asking(api="anthropic", max_tokens=64_000)
    heard, sent, result = await exchange("anthropic", request, paused, limits={"tokens_per_run": 5000})
    assert (heard["stop_reason"], len(sent), result.error) == ("pause_turn", 1, None)


async def test_a_provider_of_another_protocol_is_passed_over_or_else_fails_the_agent():
    async def body(task, ctx):
        return (await post(ctx.endpoint, asking(api="anthropic"), "anthropic"))[1]["content"][0]["text"]

    async with playing("openai-chat", []) as (setup, received):
        result = await run_body(body, **setup)
        setup["providers"]["spare"] = ProviderSettings(wire=ScriptedModel("spared"))
        assert (await run_body(body, **setup, role={"model": ["p/real", "spare/m"]})).output == "spared"
    assert (result.error.kind, received) == ("wrong_protocol", [])
    assert "the program speaks anthropic, but p/real speaks openai-chat" in result.error.message


def test_openai_itself_speaks_both_of_its_protocols_and_the_local_model_all():
    providers = Providers({"compatible": ProviderSettings(base_url="http://127.0.0.1:1/v1")}, Registry())
    models = ["openai/m", "compatible/m", "anthropic/m", "local"]
    assert providers.speaking(models, "openai-responses") == ("openai/m", "local")
    assert providers.speaking(models, "anthropic") == ("anthropic/m", "local")
