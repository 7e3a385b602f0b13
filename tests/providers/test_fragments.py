"""However a server cuts, repeats and interleaves the fragments of tool calls, the calls are those the model meant."""

import json
import random
from itertools import accumulate

import pytest

from runtime import ProviderSettings, Role, Runtime
from runtime.providers import ModelSettings
from runtime.providers._wires._chat import ChatDecoder
from runtime.providers._wires._dialect import Target
from tests.providers.canned import delta, fragment, message, response, says, sse, tool_block
from tests.providers.support import APIS, ask

CHAT, RESPONSES, MESSAGES = APIS
VALUES = [7, "tea", 'a "quote" }{', '{"order": 7}', {"order": 7}, {"order": {"order": {}}}, [{}, {}], "", None, "é"]


def cut(text, rng):
    points = sorted(rng.sample(range(1, len(text)), min(len(text) - 1, rng.choice([0, 1, 3, 99]))))
    return [text[start:end] for start, end in zip([0, *points], [*points, len(text)], strict=True)]


def fragments_of(index, id, name, arguments, rng):
    """One call, with some of the habits of real servers."""
    text = json.dumps(arguments, ensure_ascii=False)
    pieces = cut(text, rng)
    if rng.random() < 0.3:
        pieces = list(accumulate(pieces))
    pieces = [*rng.choice([[], [""], ["{}"], ["null"], ["", "{}"]]), *pieces]
    head = rng.choice([(None, None), (id, None), (id, name)])
    events = [fragment(index, id, name, pieces[0]), *(fragment(index, *head, piece) for piece in pieces[1:])]
    for _ in range(rng.choice([0, 0, 1, 2])):
        again = rng.choice([text, json.dumps(arguments, separators=(",", ":"), sort_keys=True), "{}"])
        first, *rest = rng.choice([[again], cut(again, rng)])
        events += [fragment(index, id, name, first), *(fragment(index, *head, piece) for piece in rest)]
    return events


def a_reply(seed):
    """The calls that a model meant, and a stream of them."""
    rng = random.Random(seed)
    one_id, one_index = rng.random() < 0.3, rng.random() < 0.3
    meant = []
    for n in range(rng.randint(1, 4)):
        arguments = {"order": rng.choice(VALUES), "n": n if one_id else 0}  # under one id, only these tell them apart
        meant.append((rng.choice(["refund", "notify"]), arguments))
    streams = [
        fragments_of(0 if one_index else n, "call_0" if one_id else f"call_{n}", *call, rng)
        for n, call in enumerate(meant)
    ]
    events = []
    while streams := [each for each in streams if each]:
        events.append((streams[0] if one_index else rng.choice(streams)).pop(0))
    if rng.random() < 0.3:  # the whole list again, under further indexes
        for n, (name, arguments) in enumerate(meant):
            events.append(fragment(10 + n, "call_0" if one_id else f"call_{n}", name, json.dumps(arguments)))
    return meant, [*events, delta("tool_calls")]


def decoded(*events):
    decoder = ChatDecoder(Target("p/m", "m", ModelSettings(), vendors=False, prompt_cache=False), {})
    for event in (*events, delta("tool_calls")):
        decoder.feed(event)
    return [(call.name, call.arguments) for call in decoder.reply().message.tool_calls]


def in_any_order(calls):
    return sorted(json.dumps(call, sort_keys=True) for call in calls)


def test_the_calls_are_those_that_the_model_meant():
    for seed in range(1500):
        meant, events = a_reply(seed)
        got = [(name, json.loads(arguments)) for name, arguments in decoded(*events)]
        assert got == meant, seed


async def test_the_tools_run_exactly_as_the_model_meant(server):
    ran = []

    async def refund(order: object, n: int) -> str:
        ran.append(("refund", {"order": order, "n": n}))
        return "refunded"

    async def notify(order: object, n: int) -> str:
        ran.append(("notify", {"order": order, "n": n}))
        return "told"

    replies = [a_reply(seed) for seed in range(25)]
    script = [each for _, events in replies for each in (sse(*events), says(CHAT))]
    providers = {"p": ProviderSettings(**server.provider(CHAT, *script))}
    async with Runtime(model="p/m", providers=providers, roles={"clerk": Role(tools=[refund, notify])}) as rt:
        for meant, _ in replies:
            ran.clear()
            await rt.ask("clerk", "Go.")
            assert in_any_order(ran) == in_any_order(meant)


X, Y = '{"x":1}', '{"x":2}'


@pytest.mark.parametrize(
    ("fragments", "calls"),
    [
        ([(0, "1", "a", '{"x":'), (0, None, None, X), (0, None, None, "}")], [("a", '{"x":{"x":1}}')]),  # no snapshot
        ([(0, "1", "a", X), (0, "1", "a", '{"x":true}')], [("a", X), ("a", '{"x":true}')]),
        ([(0, "1", "a", X), (0, None, None, Y)], [("a", X + Y)]),  # not certain, so the model is told to mend it
        ([(0, "1", "a", X), (0, "1", "a", '{"x')], [("a", X)]),
        ([(0, "1", "a", '{"x'), (0, "1", "a", '{ "x": 1 }')], [("a", '{ "x": 1 }')]),
        ([(0, "1", "a", '{"x" 1}'), (0, "1", "a", Y)], [("a", '{"x" 1}'), ("a", Y)]),
        ([(0, "1", "a", "{}"), (0, "1", "a", "{}")], [("a", "{}")]),
        ([(0, None, "a", X), (0, None, "a", X)], [("a", X), ("a", X)]),
        ([(0, None, "a", '{"x"'), (0, None, None, ":1}"), (0, None, "a", X)], [("a", X)]),
        ([(0, None, None, '{"x"'), (0, "1", "a", ":1}")], [("a", X)]),
        ([(0, "1", "get_", ""), (0, None, "time", X)], [("get_time", X)]),
        ([(0, "1", "a", '{"x"'), (0, "2", None, ":1}")], [("a", X)]),
        ([(0, "1", "a", ""), (1, None, None, '{"x"'), (2, None, None, ":1}"), (3, None, None, "")], [("a", X)]),
        ([(0, "1", "a", '{"x"'), (0, "2", "a", Y), (0, "1", None, ":1}")], [("a", X), ("a", Y)]),
    ],
)
def test_a_habit_of_a_server_neither_adds_a_call_nor_loses_one(fragments, calls):
    assert decoded(*(fragment(*each) for each in fragments)) == calls


def item(arguments):
    return {"type": "function_call", "call_id": "1", "name": "a", "arguments": arguments}


@pytest.mark.parametrize(
    ("api", "canned"),
    [
        (RESPONSES, response(item(""), item(X), item('{"x": 1}'), item(Y))),
        (
            MESSAGES,
            message(tool_block(0, "1", "a", "{}", '{"x"', X), tool_block(1, "1", "a", X), tool_block(2, "1", "a", Y)),
        ),
    ],
)
async def test_the_other_protocols_repeat_no_call_either(start, server, api, canned):
    reply = await (await start(p=server.provider(api, canned))).complete("p/m", ask())
    assert [call.arguments for call in reply.message.tool_calls] == [X, Y]
