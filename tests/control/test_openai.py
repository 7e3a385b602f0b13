"""The official openai client against our endpoint."""

import openai
import pytest

from runtime.control import operations as ops
from runtime.coordination import Team
from runtime.testing import fault
from tests.control.harness import serving
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("deployment")


def client_of(live, **options):
    return openai.AsyncOpenAI(base_url=f"{live.url}/v1", **{"api_key": live.token} | options)


def user(text):
    return {"role": "user", "content": text}


def text_of(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


async def test_it_streams_a_teams_answer(tmp_path):
    script = ["first view", "second view", "the merged answer"]
    teams = {"review": Team(roles=["researcher", "critic"], synthesizer="synthesizer")}
    async with serving(tmp_path, script=script, teams=teams) as live, client_of(live) as client:
        stream = await client.chat.completions.create(
            model="review", messages=[user("Is it sound?")], stream=True, stream_options={"include_usage": True}
        )
        chunks = [chunk async for chunk in stream]
        run = await live.perform(ops.Show(chunks[0].id))
    assert text_of(chunks) == run["output"] == "the merged answer"
    assert chunks[-2].choices[0].finish_reason == "stop"
    assert chunks[-1].usage.total_tokens == run["usage"]["input_tokens"] + run["usage"]["output_tokens"] > 0


async def test_a_runs_warnings_come_with_its_answer(tmp_path):
    teams = {"race": Team(roles=["writer", "writer"], policy="first")}
    async with serving(tmp_path, script=["yes"] * 4, teams=teams) as live, client_of(live) as client:
        whole = await client.chat.completions.create(model="race", messages=[user("Well?")])
        stream = await client.chat.completions.create(model="race", messages=[user("Well?")], stream=True)
        *_, last = [chunk async for chunk in stream]
    assert all("(not waited for)" in each.warnings[0] for each in (whole, last))


async def test_text_that_was_taken_back_is_never_sent(tmp_path):
    script = [fault("broken_stream", after="A false start "), "The answer."]
    async with serving(tmp_path, script=script) as live, client_of(live) as client:
        stream = await client.chat.completions.create(model="writer", messages=[user("Well?")], stream=True)
        assert text_of([chunk async for chunk in stream]) == "The answer."


async def test_earlier_messages_reach_the_model_as_a_conversation(live):
    messages = [
        {"role": "system", "content": "Be brief."},
        user("I am Ada."),
        {"role": "assistant", "content": "Hello, Ada."},
        user([{"type": "text", "text": "Who am I?"}]),
    ]
    async with client_of(live) as client:
        reply = await client.chat.completions.create(model="writer", messages=messages, temperature=0.3)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("answer to Who am I?", "stop")
    (request,) = live.model.requests
    assert "Be brief." in request.system
    assert [(message.role, message.text) for message in request.messages] == [
        ("user", "I am Ada."),
        ("assistant", "Hello, Ada."),
        ("user", "Who am I?"),
    ]


async def test_an_assistant_message_with_no_content_is_passed_over(live):
    async with client_of(live) as client:
        messages = [user("Hello."), {"role": "assistant", "content": None}, user("Well?")]
        await client.chat.completions.create(model="writer", messages=messages)
        with pytest.raises(openai.BadRequestError, match="user message has no content"):
            await client.chat.completions.create(model="writer", messages=[user(None)])
    assert [message.text for message in live.model.requests[0].messages] == ["Hello.", "Well?"]


async def test_a_failed_run_is_an_error_and_is_not_run_again(live):
    async with client_of(live, max_retries=2) as client:
        with pytest.raises(openai.InternalServerError, match="scripted bad_request"):
            await client.chat.completions.create(model="writer", messages=[user("fail")])
        assert len((await live.perform(ops.Runs()))["runs"]) == 1

        stream = await client.chat.completions.create(model="writer", messages=[user("fail")], stream=True)
        opening = await anext(stream)
        assert (opening.choices[0].delta.content, opening.choices[0].finish_reason) == ("", None)
        with pytest.raises(openai.APIError, match="scripted bad_request"):
            await anext(stream)


async def test_a_stream_cut_by_a_shutdown_is_an_error(tmp_path):
    async with serving(tmp_path) as live:
        client = client_of(live)
        stream = await client.chat.completions.create(model="writer", messages=[user("hang")], stream=True)
        await anext(stream)
    async with client:
        with pytest.raises(openai.APIError):
            await anext(stream)


async def test_hanging_up_cancels_the_run(live):
    async with client_of(live) as client:
        stream = await client.chat.completions.create(model="writer", messages=[user("hang")], stream=True)
        run = (await anext(stream)).id
        await stream.close()

    async def cancelled():
        return (await live.perform(ops.Show(run)))["status"] == "cancelled"

    await until(cancelled)


async def test_the_models_are_the_roles_and_teams(tmp_path):
    teams = {"review": Team(roles=["critic"]), "writer": Team(roles=["writer", "writer"])}
    async with serving(tmp_path, teams=teams) as live, client_of(live) as client:
        kinds = {model.id: model.kind async for model in client.models.list()}
        assert kinds.items() >= {"writer": "role", "team/writer": "team", "review": "team", "default": "team"}.items()
        assert (await client.models.retrieve("team/writer")).id == "team/writer"
        with pytest.raises(openai.NotFoundError, match="did you mean 'review'"):
            await client.chat.completions.create(model="reveiw", messages=[user("x")])


async def test_what_cannot_be_honoured_is_refused(live):
    async with client_of(live) as client:
        for options in (
            {"messages": []},
            {"messages": [user("x"), {"role": "assistant", "content": "y"}]},
            {"messages": [user([{"type": "image_url", "image_url": {"url": "data:,"}}])]},
            {"messages": [{"role": "tool", "content": "x", "tool_call_id": "1"}]},
            {"tools": [{"type": "function", "function": {"name": "f"}}]},
            {"response_format": {"type": "json_object"}},
            {"n": 2},
        ):
            with pytest.raises(openai.BadRequestError):
                await client.chat.completions.create(**{"model": "writer", "messages": [user("x")]} | options)
    async with client_of(live, api_key="wrong") as stranger:
        with pytest.raises(openai.AuthenticationError):
            await stranger.models.list()
    assert live.model.requests == []
