"""The fake service is itself checked against the official SDKs, with their strict validation on."""

import asyncio

import anthropic
import openai
import pytest

from tests.support.faultline import answer

USER = {"role": "user", "content": "héllo"}
SCHEMA = {"type": "object", "properties": {"q": {"type": "string"}}, "required": ["q"]}
STRICT = {"api_key": "x", "max_retries": 0, "_strict_response_validation": True}


def chat(service, history):
    tools = [{"type": "function", "function": {"name": "a", "parameters": SCHEMA}}]
    with (
        openai.OpenAI(base_url=service.openai_url, **STRICT) as client,
        client.chat.completions.stream(model="m", messages=history, tools=tools) as stream,
    ):
        message = stream.get_final_completion().choices[0].message
    if not message.tool_calls:
        return message.content
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "ok"}
    return [{"role": "assistant", "tool_calls": [{"id": message.tool_calls[0].id}]}, result]


def responses(service, history):
    tools = [{"type": "function", "name": "a", "parameters": SCHEMA}]
    with (
        openai.OpenAI(base_url=service.openai_url, **STRICT) as client,
        client.responses.stream(model="m", input=history, tools=tools) as stream,
    ):
        response = stream.get_final_response()
    if response.output_text:
        return response.output_text
    pair = {"call_id": response.output[0].call_id}
    return [{"type": "function_call", **pair}, {"type": "function_call_output", **pair, "output": "ok"}]


def messages(service, history):
    tools = [{"name": "a", "input_schema": SCHEMA}]
    with (
        anthropic.Anthropic(base_url=service.anthropic_url, **STRICT) as client,
        client.messages.stream(model="m", messages=history, tools=tools, max_tokens=99) as stream,
    ):
        (block,) = stream.get_final_message().content
    if block.type == "text":
        return block.text
    result = {"type": "tool_result", "tool_use_id": block.id, "content": "ok"}
    return [{"role": "assistant", "content": [block.to_dict()]}, {"role": "user", "content": [result]}]


@pytest.mark.parametrize("ask", [chat, responses, messages])
def test_it_plays_a_tool_round_and_refuses_invalid_conversations(faultline, ask):
    faultline.control(tool_rounds=1)
    call, result = ask(faultline, [USER])
    assert ask(faultline, [USER, call, result]) == answer("héllo")
    for history, why in [
        ([USER, call], "without its result"),
        ([USER, call, USER, result], "without its result"),
        ([USER, result], "without its call"),
        ([USER, call, result, call, result], "duplicate"),
    ]:
        with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match=why):
            ask(faultline, history)
    assert faultline.stats()["invalid"] == 4


async def statuses(service, prompts):
    async def status(prompt):
        try:
            await client.chat.completions.create(model="m", messages=[{"role": "user", "content": str(prompt)}])
        except openai.APIStatusError as error:
            return error.status_code
        return 200

    async with openai.AsyncOpenAI(base_url=service.openai_url, **STRICT) as client:
        return await asyncio.gather(*map(status, prompts))


async def test_faults_do_not_depend_on_the_order_of_arrival(faultline):
    faultline.control(p500=0.5, seed=7)
    first = await statuses(faultline, range(20))
    faultline.control(reset=True)
    assert (await statuses(faultline, reversed(range(20))))[::-1] == first
    assert 3 < first.count(500) < 17


async def test_a_request_during_an_announced_pause_counts_as_early(faultline):
    faultline.control(rps=0.001, retry_after=60, grace=0)
    assert [await statuses(faultline, [n]) for n in range(3)] == [[200], [429], [429]]
    assert faultline.stats()["early_requests"] == 1
