"""The output cap: raised if it was ours, lowered if it is refused, and kept to by a server that ignores it."""

import json
from itertools import accumulate

import pytest

from tests.providers.canned import block, delta, error, fragment, message, says, sse, text_block
from tests.providers.support import APIS, Watcher, ask

CHAT, RESPONSES, MESSAGES = APIS
CUT = message(text_block(0, "It is "), stop="max_tokens")


def above(most):
    return error(400, f"max_tokens: 32000 > {most}, which is the maximum allowed number of output tokens for m")


def caps(server):
    return [body["max_tokens"] for body in server.bodies]


async def test_our_own_cap_is_raised_when_it_cuts_a_reply_and_both_replies_are_paid_for(start, server):
    models = {"m": {"output_price": 1e6}}
    providers, watcher = await start(p=server.provider(MESSAGES, CUT, says(MESSAGES), models=models)), Watcher()
    reply = await providers.complete("p/m", ask(), observer=watcher)
    assert (reply.stop, reply.usage.output_tokens, reply.usage.cost) == ("end", 10, 10)
    assert (watcher.seen, watcher.resets) == ("hi", ["truncated"])
    for model in ("p/m", "p/other"):
        await providers.complete(model, ask())
    assert caps(server) == [4096, 32_000, 32_000, 4096]


@pytest.mark.parametrize(
    ("script", "sent", "paid", "then"),
    [
        ([CUT], [4096, 32_000, 128_000], 15, 128_000),
        ([CUT, above(8192), CUT], [4096, 32_000, 8192], 10, 8192),
        ([CUT, above(4096)], [4096, 32_000], 5, 4096),
        ([CUT, error(400, "max_tokens is too large"), CUT], [4096, 32_000, 16_000], 10, 16_000),
        (
            [CUT, error(400, "input length and `max_tokens` exceed context limit"), CUT],
            [4096, 32_000, 16_000],
            10,
            32_000,
        ),
    ],
)
async def test_the_cap_rises_no_further_than_the_model_allows(start, server, script, sent, paid, then):
    providers, watcher = await start(p=server.provider(MESSAGES, *script)), Watcher()
    reply = await providers.complete("p/m", ask(), observer=watcher)
    assert (reply.stop, watcher.seen, reply.usage.output_tokens) == ("length", "It is ", paid)
    assert (caps(server), providers.output_cap("p/m")) == (sent, then)


@pytest.mark.parametrize(
    ("cap", "model"), [(4096, {}), (None, {"max_output_tokens": 4096}), (None, {"extra_body": {"max_tokens": 4096}})]
)
async def test_a_cap_that_somebody_chose_is_never_exceeded(start, server, cap, model):
    providers = await start(p=server.provider(MESSAGES, CUT, models={"m": model}))
    assert providers.raise_output_cap("p/m", 4096) == (None if model else 32_000)
    assert (await providers.complete("p/m", ask(max_output_tokens=cap))).stop == "length"
    assert caps(server) == [4096]


async def test_a_caller_that_sets_the_cap_itself_can_raise_it_in_the_same_way(start, server):
    providers = await start(p=server.provider(CHAT, above(16_384), says(CHAT)))
    assert (providers.output_cap("p/m"), providers.raise_output_cap("p/m", 300)) == (4096, 4096)
    assert providers.raise_output_cap("p/m", 4096) == providers.output_cap("p/m") == 32_000
    await providers.complete("p/m", ask(max_output_tokens=32_000))
    assert caps(server) == [32_000, 16_384]
    assert (providers.output_cap("p/m"), providers.raise_output_cap("p/m", 16_384)) == (16_384, None)


WORDS = "word " * 40


@pytest.mark.parametrize(
    ("api", "opening", "event", "most"),
    [
        (CHAT, [], delta(content=WORDS), 5000),
        (CHAT, [], delta(reasoning=WORDS), 35_000),
        (CHAT, [fragment(0, "1", "a", '{"x":"')], fragment(0, arguments=WORDS), 9000),
        (RESPONSES, [], {"type": "response.output_text.delta", "delta": WORDS}, 5000),
        (RESPONSES, [], {"type": "response.function_call_arguments.delta", "delta": WORDS}, 9000),
        (MESSAGES, block(0, {"type": "text", "text": ""})[:1], text_block(0, WORDS)[1], 5000),
    ],
)
async def test_a_reply_that_is_plainly_past_its_cap_is_not_read_to_its_end(start, server, api, opening, event, most):
    providers = await start(p=server.provider(api, sse(*opening, *[event] * 2000, ending="hang")))
    reply = await providers.complete("p/m", ask(max_output_tokens=1000), timeout=30)
    assert (reply.stop, reply.message.tool_calls, len(server.bodies)) == ("length", (), 1)
    assert 1000 < reply.usage.output_tokens < most
    assert reply.usage.input_tokens


async def test_snapshots_and_long_tokens_are_not_taken_for_an_overrun(start, server):
    arguments = json.dumps({"text": "x" * 2000})
    snapshots = [fragment(0, "1", "a", each) for each in accumulate(arguments[at : at + 9] for at in range(0, 2020, 9))]
    canned = sse(*[delta(content="x" * 6)] * 500, *snapshots, delta("tool_calls"))
    reply = await (await start(p=server.provider(CHAT, canned))).complete("p/m", ask(max_output_tokens=1000))
    assert [call.arguments for call in reply.message.tool_calls] == [arguments]
