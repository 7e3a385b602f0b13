"""The refusals and replies of particular services, as their SDKs' types and their users' reports give them."""

import json
from typing import Any

import pytest
from pydantic import BaseModel, create_model

from runtime import Role, Runtime
from runtime.model import Message, Reasoning, ToolCall
from runtime.providers import ProviderSettings
from runtime.providers._endpoint import ProviderEndpoint
from tests.providers.canned import block, delta, error, fragment, message, response, says, sse, text_block, tool_block
from tests.providers.support import APIS, LOOKUP, ask, failure, results_of

CHAT, RESPONSES, MESSAGES = APIS
Answer = create_model("Answer", n=int)
SCHEMA = Answer.model_json_schema()

pytestmark = pytest.mark.usefixtures("no_backoff")


def tool_round(name, *blocks):
    reasoning = tuple(Reasoning(model="p/m", block=each) for each in blocks)
    turn = Message(role="assistant", tool_calls=(ToolCall(id=name, name="lookup"),), reasoning=reasoning)
    return turn, Message(role="tool", call_id=name, text="ok")


def thinking(signature):
    return {"type": "thinking", "thinking": "", "signature": signature}


def enforced(body):
    return bool(body.keys() & {"response_format", "text", "output_config"})


def prompt_of(body):
    return body.get("system") or body.get("instructions") or body["messages"][0]["content"]


@pytest.mark.parametrize(
    ("api", "refusal", "signed"),
    [
        (
            MESSAGES,
            "Invalid `signature` in `thinking` block. The block is bound to a different conversation.",
            thinking,
        ),
        (
            RESPONSES,
            "The encrypted content gAAA...wXBV could not be verified.",
            lambda signature: {"type": "reasoning", "encrypted_content": signature},
        ),
    ],
)
async def test_reasoning_that_no_longer_verifies_is_left_out_and_newer_is_kept(start, server, api, refusal, signed):
    providers = await start(p=server.provider(api, error(400, refusal), says(api)))
    history = tool_round("1", signed("stale"))
    await providers.complete("p/m", ask("hello", *history))
    await providers.complete("p/m", ask("hello", *history, *tool_round("2", signed("fresh"))))
    sent = [json.dumps(body) for body in server.bodies]
    assert [("stale" in each, "fresh" in each) for each in sent] == [(True, False), (False, False), (False, True)]


@pytest.mark.parametrize(
    "refusal", ["Invalid signature", "Invalid schema for response_format", "Missing `reasoning_content` field"]
)
async def test_a_refusal_that_outlasts_its_remedy_fails_the_call(start, server, refusal):
    providers = await start(p=server.provider(CHAT, error(400, refusal)))
    history = *tool_round("1", {"type": "reasoning_content", "value": "Hm."}), *tool_round("2")
    fault = await failure(providers.complete("p/m", ask("hello", *history, output_schema=SCHEMA)))
    assert (fault.kind, len(server.bodies)) == ("bad_request", 2)


async def test_thinking_between_other_blocks_goes_back_in_its_place(start, server):
    blocks = [block(0, thinking("a")), text_block(1, "One."), tool_block(2, "1", "x")]
    blocks += [block(3, thinking("b")), text_block(4, "Two."), tool_block(5, "2", "y")]
    providers = await start(p=server.provider(MESSAGES, message(*blocks, stop="tool_use")))
    await providers.complete("p/m", ask("hello", *results_of(await providers.complete("p/m", ask()))))
    sent = [
        each.get("signature") or each.get("text") or each["id"] for each in server.bodies[1]["messages"][1]["content"]
    ]
    assert sent == ["a", "One.", "1", "b", "Two.", "2"]


async def test_an_error_result_is_never_empty(start, server):
    call, result = tool_round("1")
    request = ask("hello", call, result.model_copy(update={"text": "", "is_error": True}))
    await (await start(p=server.provider(MESSAGES, says(MESSAGES)))).complete("p/m", request)
    assert server.bodies[0]["messages"][2]["content"][0].items() >= {"is_error": True, "content": "It failed."}.items()


async def test_adaptive_thinking_stays_on_after_a_step_that_did_not_think(start, server):
    models = {"m": {"extra_body": {"thinking": {"type": "adaptive"}}}}
    providers = await start(p=server.provider(MESSAGES, says(MESSAGES), models=models))
    await providers.complete("p/m", ask("hello", *tool_round("1")))
    assert server.bodies[0]["thinking"] == {"type": "adaptive"}


async def test_a_thinking_budget_is_always_below_the_cap(start, server):
    models = {"m": {"extra_body": {"thinking": {"type": "enabled", "budget_tokens": 10_000}}}}
    providers = await start(p=server.provider(MESSAGES, says(MESSAGES), models=models))
    for cap in (None, 4096, 1000):
        await providers.complete("p/m", ask(max_output_tokens=cap))
    sent = [(body["max_tokens"], body["thinking"].get("budget_tokens")) for body in server.bodies]
    assert sent == [(14_096, 10_000), (4096, 2048), (1000, None)]


async def test_a_cap_and_a_cache_lifetime_in_extra_body_hold_for_the_whole_request(start, server):
    models = {"m": {"extra_body": {"max_tokens": 9000, "cache_control": {"ttl": "1h"}}}}
    providers = await start(p=server.provider(MESSAGES, says(MESSAGES), models=models))
    await providers.complete("p/m", ask(system="Rules. " * 500))
    (body,) = server.bodies
    assert body["cache_control"] == body["system"][0]["cache_control"] == {"type": "ephemeral", "ttl": "1h"}
    assert body["max_tokens"] == 9000


class Part(BaseModel):
    type: str
    properties: list[str]


@pytest.mark.parametrize(
    ("annotation", "can"), [(dict[str, int], False), (list[dict] | None, False), (Any, False), (Part | None, True)]
)
async def test_anthropic_enforces_only_a_schema_that_it_can_express(start, server, annotation, can):
    schema = create_model("Answer", value=annotation).model_json_schema()
    await (await start(p=server.provider(MESSAGES, says(MESSAGES)))).complete("p/m", ask(output_schema=schema))
    (body,) = server.bodies
    assert (enforced(body), json.dumps(schema) in body.get("system", "")) == (can, not can)


@pytest.mark.parametrize(
    ("api", "refusal"),
    [
        (CHAT, error(400, "This response_format type is unavailable now")),
        (RESPONSES, error(400, "It must be an object.", param="text.format.schema")),
        (MESSAGES, error(400, "output_config.format.schema: Circular reference detected")),
    ],
)
async def test_a_refused_schema_is_asked_for_in_words_and_others_are_still_enforced(start, server, api, refusal):
    providers = await start(p=server.provider(api, refusal, says(api)))
    for schema in (SCHEMA, SCHEMA, {**SCHEMA, "title": "Other"}):
        await providers.complete("p/m", ask(output_schema=schema))
    assert [enforced(body) for body in server.bodies] == [True, False, False, True]
    assert json.dumps(SCHEMA) in prompt_of(server.bodies[1])


@pytest.mark.parametrize("api", [CHAT, RESPONSES])
@pytest.mark.parametrize("vendors", [True, False])
async def test_a_schema_does_not_silence_a_compatible_servers_tools(start, server, monkeypatch, api, vendors):
    monkeypatch.setattr(ProviderEndpoint, "is_vendors", vendors)
    providers, system = await start(p=server.provider(api, says(api))), f"Fit {json.dumps(SCHEMA)}"
    await providers.complete("p/m", ask(system=system, tools=(LOOKUP,), output_schema=SCHEMA))
    assert (enforced(server.bodies[0]), prompt_of(server.bodies[0])) == (vendors, system)


async def test_an_agent_with_tools_is_held_to_its_schema_once_it_has_missed_it(server):
    async def count() -> int:
        return 3

    replies = sse(fragment(0, "1", "count"), delta("tool_calls")), says(CHAT, "Three."), says(CHAT, '{"n": 3}')
    providers = {"p": ProviderSettings(**server.provider(CHAT, *replies))}
    async with Runtime(model="p/m", providers=providers, roles={"clerk": Role(tools=[count])}) as rt:
        assert await rt.ask("clerk", "How many?", output=Answer) == Answer(n=3)
    assert [enforced(body) for body in server.bodies] == [False, False, True]


async def test_a_model_that_does_not_reason_is_not_asked_for_its_reasoning(start, server):
    refusal = error(400, "Encrypted content is not supported with this model.", param="include")
    await (await start(p=server.provider(RESPONSES, refusal, says(RESPONSES)))).complete("p/m", ask())
    assert ["include" in body for body in server.bodies] == [True, False]


async def test_commentary_is_no_part_of_the_final_answer(start, server):
    said = [
        {"type": "message", "phase": phase, "content": [{"type": "output_text", "text": text}]}
        for phase, text in [("commentary", "Counting."), ("final_answer", '{"n":1}')]
    ]
    providers = await start(p=server.provider(RESPONSES, response(*said, text='Counting.{"n":1}')))
    assert (await providers.complete("p/m", ask())).message.text == '{"n":1}'


async def test_openrouters_reasoning_goes_back_as_whole_blocks(start, server):
    text, long_id = {"type": "reasoning.text", "index": 0}, "tool_" + "x" * 40
    sealed = {"type": "reasoning.encrypted", "index": 0, "id": long_id, "data": "xyz"}
    pieces = [{**text, "text": "Hm", "signature": ""}, {**text, "text": "m."}, {**text, "signature": "sig"}, sealed]
    canned = sse(*(delta(reasoning_details=[each]) for each in pieces), fragment(0, long_id, "a"), delta("tool_calls"))
    providers = await start(p=server.provider(CHAT, canned))
    await providers.complete("p/m", ask("hello", *results_of(await providers.complete("p/m", ask()))))
    sent = server.bodies[1]["messages"][1]
    whole = [{**text, "text": "Hmm.", "signature": "sig"}, {**sealed, "id": sent["tool_calls"][0]["id"]}]
    assert sent["reasoning_details"] == whole


@pytest.mark.parametrize(
    ("refusal", "field"),
    [
        ("The `reasoning_content` in the thinking mode must be passed back to the API.", "reasoning_content"),
        ("Function call is missing a thought_signature in functionCall parts.", "thought_signature"),
    ],
)
async def test_a_server_that_demands_reasoning_of_another_models_turn_gets_a_placeholder(start, server, refusal, field):
    providers = await start(p=server.provider(CHAT, error(400, refusal), says(CHAT)))
    for _ in range(2):
        await providers.complete("p/m", ask("hello", *tool_round("1")))
    assert [field in json.dumps(body) for body in server.bodies] == [False, True, True]


async def test_thinking_that_is_counted_only_in_the_total_is_output(start, server):
    usage = {"prompt_tokens": 20, "completion_tokens": 198, "total_tokens": 623}
    providers = await start(p=server.provider(CHAT, sse(delta("stop", content="hi"), {"usage": usage})))
    assert (await providers.complete("p/m", ask())).usage.output_tokens == 603


@pytest.mark.parametrize(
    ("api", "canned"),
    [
        (
            CHAT,
            sse(delta("stop"), {"usage": {"prompt_tokens": 10, "prompt_tokens_details": {"cache_write_tokens": 4}}}),
        ),
        (RESPONSES, response(usage={"input_tokens": 10, "input_tokens_details": {"cache_write_tokens": 4}})),
    ],
)
async def test_openais_cache_writes_have_their_price(start, server, api, canned):
    providers = await start(
        p=server.provider(api, canned, models={"m": {"input_price": 1e6, "cache_write_price": 2e6}})
    )
    assert (await providers.complete("p/m", ask())).usage.cost == 14
