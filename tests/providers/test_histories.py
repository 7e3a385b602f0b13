"""The form in which a conversation goes back to a server, and what is taken out of a reply."""

import json
import re

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from pydantic import BaseModel

from runtime import ProviderSettings, Role, Runtime
from runtime.model import Message, Reply, ToolCall, Usage
from runtime.providers._endpoint import ProviderEndpoint
from runtime.providers._think_tags import ThinkFilter, without_think_tags
from tests.providers.canned import Canned, delta, error, fragment, response, says, sse
from tests.providers.support import APIS, LOOKUP, Timed, Watcher, ask, every_api, failure, results_of

CHAT, RESPONSES, MESSAGES = APIS
KIMI = "functions.lookup:0"

pytestmark = pytest.mark.usefixtures("no_backoff")


def tool_round(id, written_id=None, by=None, result="ok"):
    call = ToolCall(id=id, name="lookup", written_id=written_id, written_by=by)
    return Message(role="assistant", tool_calls=(call,)), Message(role="tool", call_id=id, text=result)


def ids_in(body):
    calls = [call["id"] for each in body["messages"] for call in each.get("tool_calls", ())]
    assert calls == [each["tool_call_id"] for each in body["messages"] if each["role"] == "tool"]
    return calls


@every_api
async def test_no_message_is_sent_empty(start, server, api):
    blank = Message(role="assistant", text="\n"), Message(role="user", text=" ")
    request = ask("", *tool_round("1", result=""), *blank, system=" ")
    await (await start(p=server.provider(api, says(api)))).complete("p/m", request)
    sent = json.dumps(server.bodies[0])
    assert not re.search(r'"(\s|\\n)*"[,}]', sent)
    assert (sent.count("(empty)"), sent.count("(no output)")) == (2, 1)


async def test_an_id_goes_back_unchanged_to_its_model_even_after_a_restart_and_is_short_for_another(server, tmp_path):
    async def lookup() -> str:
        return "found"

    calls = sse(fragment(0, KIMI, "lookup"), delta("tool_calls"))
    providers = {"p": ProviderSettings(**server.provider(CHAT, calls, calls, says(CHAT)))}
    for model in ("p/m", "p/m", "p/other"):
        async with Runtime(
            state_dir=tmp_path, model=model, providers=providers, roles={"a": Role(tools=[lookup])}
        ) as rt:
            await rt.ask("a", "Go.", session="s")
    *_, own, other = map(ids_in, server.bodies)
    assert own == [KIMI, KIMI]
    assert [bool(re.fullmatch("[A-Za-z0-9]{9}", id)) for id in set(other)] == [True, True]


async def test_a_server_that_refuses_its_own_repeated_ids_gets_others_of_their_form(start, server):
    providers = await start(p=server.provider(CHAT, error(400, "Nope."), says(CHAT)))
    for _ in range(2):
        await providers.complete("p/m", ask("hello", *tool_round("a", KIMI, "p/m"), *tool_round("b", KIMI, "p/m")))
    assert [ids_in(body) for body in server.bodies] == [[KIMI, KIMI], *[[KIMI, "functions.lookup:1"]] * 2]


async def test_ids_of_unknown_origin_are_shortened_for_a_server_that_refuses_them(start, server):
    refusal = error(400, "Tool call id was call_1 but must be a-z, A-Z, 0-9, with a length of 9.")
    await (await start(p=server.provider(CHAT, refusal, says(CHAT)))).complete("p/m", ask("hi", *tool_round("call_1")))
    assert [len(ids_in(body)[0]) for body in server.bodies] == [6, 9]


STEERED = ask("hello", *tool_round("1"), Message(role="user", text="Stop."), Message(role="user", text="Be brief."))


async def test_the_speakers_take_turns_for_a_server_that_demands_it_in_any_words(start, server):
    providers = await start(p=server.provider(CHAT, error(400, "Nope."), says(CHAT)))
    for _ in range(2):
        await providers.complete("p/m", STEERED)
    first, second, third = (body["messages"] for body in server.bodies)
    assert [each["role"] for each in first] == ["user", "assistant", "tool", "user", "user"]
    assert [each["role"] for each in second] == ["user", "assistant", "tool", "assistant", "user"]
    assert (second[-1]["content"], third) == ("Stop.\n\nBe brief.", second)


async def test_a_guess_that_did_not_help_is_forgotten(start, server):
    providers = await start(p=server.provider(CHAT, error(400), error(400), says(CHAT)))
    assert (await failure(providers.complete("p/m", STEERED))).kind == "bad_request"
    await providers.complete("p/m", STEERED)
    assert server.bodies[2] == server.bodies[0] != server.bodies[1]


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("<think>\nHm, so. \n</think>\n\nYes, it is.", "Yes, it is."),
        (" <think></think> <think>More.</think>Yes.", "Yes."),
        ("<think>Hm.</think>", ""),
        ("Write <think>x</think> first.", "Write <think>x</think> first."),
        ("<think> is a tag.", "<think> is a tag."),
        ("  <thin", "  <thin"),
    ],
)
async def test_reasoning_in_tags_is_no_part_of_the_answer_or_its_stream(start, text, answer):
    watcher = Watcher()
    reply = await (await start(p={"wire": Timed(text)})).complete("p", ask(), observer=watcher)
    assert reply.message.text == watcher.seen == answer


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("Hm, so.\n</think>\n\nYes.", "Yes."),
        ("It ends with </think>\nthere.", None),
        ("Add this:\n```\n</think>\n```", None),
        ("Like so:\n<think>\n</think>\nDone.", None),
    ],
)
async def test_reasoning_whose_opening_tag_was_in_the_prompt_is_no_part_of_the_answer(start, text, answer):
    assert (await (await start(p={"wire": Timed(text)})).complete("p", ask())).message.text == (answer or text)


@given(
    st.lists(st.sampled_from(["<think>", "</think>", "<", "think>", " ", "\n", "a"])).map("".join), st.integers(1, 9)
)
def test_the_stream_and_the_reply_agree_however_the_tags_are_split(text, size):
    assume("</think>" not in text.partition("<think>")[0])  # a stream cannot know that it began inside the tags
    opening, streamed = ThinkFilter(), ""
    for at in range(0, len(text), size):
        streamed += text[at : at + size] if opening.done else opening.feed(text[at : at + size])
    reply = Reply(message=Message(role="assistant", text=text), stop="end", usage=Usage(), model="m")
    assert streamed == (without_think_tags(reply, "m").message.text if opening.done else "")


async def test_reasoning_in_tags_goes_back_in_a_tool_loop_and_is_dropped_when_cut(start, server):
    thinks = sse(delta(content="<think>Hm.</think>\n"), fragment(0, "1", "a"), delta("tool_calls"))
    providers = await start(p=server.provider(CHAT, thinks, sse(delta("length", content="<think>Well"))))
    first = await providers.complete("p/m", ask())
    second = await providers.complete("p/m", ask("hello", *results_of(first)))
    assert (first.message.text, second.message.text) == ("", "")
    assert server.bodies[1]["messages"][1]["content"] == "<think>Hm.</think>\n"


async def test_responses_gets_back_plain_reasoning_and_a_placeholder_where_it_demands_one(start, server):
    plain = {"type": "reasoning", "id": "r", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]}
    call = {"type": "function_call", "call_id": "2", "name": "a", "arguments": "{}"}
    refusal = error(400, "The `reasoning_text` in the thinking mode must be passed back to the API.")
    calls = response({"type": "reasoning", "id": "bare", "summary": []}, plain, call)
    providers = await start(p=server.provider(RESPONSES, calls, refusal, says(RESPONSES)))
    await providers.complete("p/m", ask("hi", *tool_round("1"), *results_of(await providers.complete("p/m", ask()))))
    _, second, third = ([each for each in body["input"] if each["type"] == "reasoning"] for body in server.bodies)
    assert (second, len(third), server.bodies[2]["input"][1]["type"]) == ([plain], 2, "reasoning")


@pytest.mark.parametrize(
    "refusal",
    [
        error(400, "Function tools with reasoning_effort are not supported for m. Please use /v1/responses instead."),
        error(404, "This model is only supported in v1/responses and not in v1/chat/completions."),
    ],
)
async def test_a_model_that_is_served_only_on_responses_moves_there(start, server, monkeypatch, refusal):
    script = refusal, says(RESPONSES), says(RESPONSES), says(CHAT)
    models = {"m": {"extra_body": {"reasoning_effort": "low"}}}
    providers = await start(p=server.provider(CHAT, *script, models=models))
    for model in ("p/m", "p/m", "p/older"):
        assert (await providers.complete(model, ask(tools=(LOOKUP,)))).message.text == "hi"
    assert server.paths == ["/chat/completions", "/responses", "/responses", "/chat/completions"]
    assert (server.bodies[1]["reasoning"], "reasoning_effort" in server.bodies[1]) == ({"effort": "low"}, False)


class Line(BaseModel):
    item: str
    count: int = 1


class Order(BaseModel):
    lines: list[Line]
    note: str | None = None


class Tally(BaseModel):
    counts: dict[str, int]


def format_in(body):
    return body["response_format"]["json_schema"] if "messages" in body else body["text"]["format"]


@pytest.mark.parametrize("api", [CHAT, RESPONSES])
@pytest.mark.parametrize("vendors", [True, False])
async def test_a_schema_is_strict_and_is_closed_for_a_server_that_needs_it(start, server, monkeypatch, api, vendors):
    monkeypatch.setattr(ProviderEndpoint, "is_vendors", vendors)
    refusal = error(400, "Invalid schema for response_format: 'additionalProperties' is required to be false")
    providers = await start(p=server.provider(api, *[refusal] * (not vendors), says(api)))
    for shape in (Order, Tally):
        await providers.complete("p/m", ask(output_schema=shape.model_json_schema()))
    *_, order, tally = map(format_in, server.bodies)
    line = order["schema"]["$defs"]["Line"]
    assert (order["strict"], order["schema"]["required"]) == (True, ["lines", "note"])
    assert (line["required"], line["additionalProperties"]) == (["item", "count"], False)
    assert (tally["strict"], tally["schema"]) == (False, Tally.model_json_schema())


USAGE = {"usage": {"prompt_tokens": 9, "completion_tokens": 5}}


@pytest.mark.parametrize(
    ("canned", "outcome"),
    [
        (sse(delta(content="4"), USAGE, "[DONE]"), "end"),
        (sse(delta(content="4"), delta() | USAGE, "[DONE]"), "end"),
        (sse(fragment(0, "1", "a", "{}"), USAGE, "[DONE]"), "tool_calls"),
        (sse(delta(content="4"), {"usage": {"completion_tokens": 50}}, "[DONE]"), "length"),
        (sse(delta(content="4"), USAGE), "broken_stream"),
        (sse(delta(content="4") | USAGE, "[DONE]"), "broken_stream"),
        (sse(delta(content="4") | USAGE, delta() | USAGE, "[DONE]"), "broken_stream"),
        (sse(USAGE, delta(content="4"), "[DONE]"), "broken_stream"),
        (sse(fragment(0, "1", "a", '{"x'), USAGE, "[DONE]"), "broken_stream"),
        (Canned('error: {"code": 400, "message": "prompt is too long"}\n\n' + says(CHAT).body), "context_overflow"),
        (Canned("error: out of memory\n\n" + says(CHAT).body), "broken_stream"),
        (Canned('event: error\ndata: {"code": 402}\n\n' + says(CHAT).body), "out_of_money"),
        (sse({"object": "error", "message": "no"}, delta("stop")), "broken_stream"),
    ],
)
async def test_a_stream_is_whole_only_with_proof_and_with_no_error_in_it(start, server, canned, outcome):
    call = (await start(p=server.provider(CHAT, canned, max_attempts=1))).complete("p/m", ask(max_output_tokens=50))
    assert ((await call).stop if outcome in ("end", "tool_calls", "length") else (await failure(call)).kind) == outcome
