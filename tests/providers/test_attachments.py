"""Attachments in each protocol's own shapes, which are checked against the types of the installed SDKs."""

import json
from collections.abc import Iterable
from functools import cache
from types import UnionType
from typing import Annotated, Literal, Required, Union, get_args, get_origin

import pytest
from typing_extensions import get_type_hints, is_typeddict

from runtime.errors import BeamtreeError
from runtime.model import Message, Request, ToolCall
from runtime.providers import MessagesRefused
from tests.providers.canned import error, says
from tests.providers.support import APIS, every_api
from tests.support.media import base64_of, image, pdf

SHOT, BILL, SCREEN, PAGE = image(), pdf(), image("screen"), pdf("page")
CALLS = tuple(ToolCall(id=f"call_{n}", name="snap") for n in range(3))
REQUEST = Request(
    messages=(
        Message(role="user", text="", attachments=(SHOT, BILL)),
        Message(role="assistant", tool_calls=CALLS),
        Message(role="tool", call_id="call_0", attachments=(SCREEN,)),
        Message(role="tool", call_id="call_1", text="Nothing."),
        Message(role="tool", call_id="call_2", text="It froze.", is_error=True, attachments=(PAGE,)),
    )
)


@cache
def fields_of(kind):
    return get_type_hints(kind, include_extras=True)


def fits(value, kind):
    """Stricter than pydantic, which would let an unknown key through and leave an Iterable unread."""
    origin, inner = get_origin(kind), get_args(kind)
    if origin in (Required, Annotated):
        return fits(value, inner[0])
    if origin in (Union, UnionType):
        return any(fits(value, each) for each in inner)
    if origin is Literal:
        return value in inner
    if origin in (list, Iterable):
        return isinstance(value, list) and all(fits(each, inner[0]) for each in value)
    if is_typeddict(kind):
        fields = fields_of(kind)
        required = {name for name, each in fields.items() if get_origin(each) is Required}
        known = isinstance(value, dict) and required <= value.keys() <= fields.keys()
        return known and all(fits(each, fields[name]) for name, each in value.items())
    return (origin or kind) in (str, bool, int, dict, type(None)) and isinstance(value, origin or kind)


def sdk_type(api):
    if api == "anthropic":
        from anthropic.types import MessageParam

        return MessageParam
    from openai.types.chat import ChatCompletionMessageParam
    from openai.types.responses import ResponseInputItemParam

    return ChatCompletionMessageParam if api == "openai-chat" else ResponseInputItemParam


def check(api, body):
    turns = body.get("messages") or body["input"]
    assert [each for each in turns if not fits(each, sdk_type(api))] == []
    assert [json.dumps(turns).count(base64_of(each)) for each in (SHOT, BILL, SCREEN, PAGE)] == [1] * 4
    return turns


def test_the_check_refuses_an_image_in_a_tool_message_of_chat():
    content = [{"type": "image_url", "image_url": {"url": "data:"}}]
    assert fits({"role": "user", "content": content}, sdk_type("openai-chat"))
    assert not fits({"role": "tool", "tool_call_id": "1", "content": content}, sdk_type("openai-chat"))


@pytest.mark.parametrize(("first", "second"), list(zip(APIS, [*APIS[1:], APIS[0]], strict=True)))
async def test_they_fit_the_sdks_types_before_and_after_a_fallback(start, server, first, second):
    providers = await start(a=server.provider(first, error(402)), b=server.provider(second, says(second)))
    assert (await providers.complete(["a/m", "b/m"], REQUEST)).model == "b/m"
    check(first, server.bodies[0])
    check(second, server.bodies[1])


async def test_on_chat_those_of_tools_follow_the_last_result(start, server):
    refusal = error(400, "Unexpected role 'user' after role 'tool'")
    providers = await start(p=server.provider("openai-chat", refusal, says("openai-chat")))
    await providers.complete("p/m", REQUEST)
    plain, alternating = (check("openai-chat", body) for body in server.bodies)
    assert [each["role"] for each in plain] == ["user", "assistant", "tool", "tool", "tool", "user"]
    assert [each["role"] for each in alternating[-3:]] == ["tool", "assistant", "user"]
    note, screen, page = plain[-1]["content"]
    assert "2. From snap (call call_2): page.pdf" in note["text"]
    assert screen["image_url"]["url"] == f"data:image/png;base64,{base64_of(SCREEN)}"
    assert page["file"] == {"filename": "page.pdf", "file_data": f"data:application/pdf;base64,{base64_of(PAGE)}"}


@pytest.mark.parametrize(
    ("status", "words"),
    [
        (400, "Invalid content type. image_url is only supported by certain models."),
        (400, "m is not a multimodal model"),
        (404, "No endpoints found that support image input"),
        (500, "image input is not supported - hint: you may need to provide the mmproj"),
        (500, "this model is missing data required for image input"),
        (500, 'can only concatenate str (not "list") to str'),
        (500, "'list' object has no attribute 'strip'"),
        (500, 'Unsupported content part type: "image_url"'),
    ],
)
async def test_a_refusal_that_names_them_is_not_retried_and_goes_to_the_fallback(start, server, status, words):
    responses = error(status, words), says("openai-chat"), error(status, words)
    providers = await start(p=server.provider("openai-chat", *responses))
    assert (await providers.complete(["p/blind", "p/m"], REQUEST)).model == "p/m"
    with pytest.raises(MessagesRefused, match=words[:20]):
        await providers.complete("p/blind", REQUEST)
    assert len(server.bodies) == 3


@pytest.mark.parametrize(("status", "words"), [(400, "Unknown parameter: image_url"), (415, "No.")])
async def test_they_are_suspected_of_any_refusal(start, server, status, words):
    providers = await start(p=server.provider("openai-chat", error(status, words)))
    with pytest.raises(MessagesRefused):
        await providers.complete("p/m", Request(messages=REQUEST.messages[:1]))


@every_api
async def test_a_server_that_quotes_the_request_puts_no_bytes_into_an_error(start, server, api):
    refusal = error(400, f"cannot decode {base64_of(SHOT)} here")
    providers = await start(p=server.provider(api, refusal))
    with pytest.raises(BeamtreeError, match=r"cannot decode \[base64\] here"):
        await providers.complete("p/m", REQUEST)
