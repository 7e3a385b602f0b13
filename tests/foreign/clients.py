"""Small programs for the endpoint, in each protocol, and a server that plays the streams that a test gives it."""

import json
from contextlib import asynccontextmanager

import aiohttp
from aiohttp import web

from runtime import Role, Runtime

APIS = ["openai-chat", "openai-responses", "anthropic"]
PATHS = {"openai-chat": "/chat/completions", "openai-responses": "/responses", "anthropic": "/messages"}
SCHEMA = {"type": "object", "properties": {"word": {"type": "string"}}}


async def converse(ctx, api, task, *, stream=False):
    """A tool loop on the official SDK, whose tool gives "found". Returns the last text."""
    return await _LOOPS[api](ctx, [{"role": "user", "content": task}], stream)


async def _chat(ctx, messages, stream):
    api, tools = ctx.openai_client().chat.completions, [{"name": "look", "parameters": SCHEMA, "strict": True}]
    while True:
        request = {"model": "any", "messages": messages, "tools": [{"type": "function", "function": t} for t in tools]}
        if stream:
            async with api.stream(**request) as events:
                message = (await events.get_final_completion()).choices[0].message
        else:
            message = (await api.create(**request)).choices[0].message
        if not message.tool_calls:
            return message.content
        messages += [message.to_dict()]
        messages += [{"role": "tool", "tool_call_id": call.id, "content": "found"} for call in message.tool_calls]


async def _responses(ctx, items, stream):
    api, tools = ctx.openai_client().responses, [{"type": "function", "name": "look", "parameters": SCHEMA}]
    while True:
        if stream:
            async with api.stream(model="any", input=items, tools=tools) as events:
                response = await events.get_final_response()
        else:
            response = await api.create(model="any", input=items, tools=tools)
        if not (calls := [item for item in response.output if item.type == "function_call"]):
            return response.output_text
        items += [item.to_dict() for item in response.output]
        items += [{"type": "function_call_output", "call_id": call.call_id, "output": "found"} for call in calls]


async def _messages(ctx, turns, stream):
    api = ctx.anthropic_client().messages
    while True:
        tools = [{"name": "look", "input_schema": SCHEMA}]
        request = {"model": "any", "max_tokens": 64_000, "messages": turns, "tools": tools}
        if stream:
            async with api.stream(**request) as events:
                message = await events.get_final_message()
        else:
            message = await api.create(**request)
        if not (calls := [block for block in message.content if block.type == "tool_use"]):
            return message.content[0].text
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": "found"} for call in calls]
        turns += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]


_LOOPS = {"openai-chat": _chat, "openai-responses": _responses, "anthropic": _messages}


def asking(text="hi", api="openai-chat", **fields):
    """The body of a request."""
    conversation = {"input" if api == "openai-responses" else "messages": [{"role": "user", "content": text}]}
    return {"model": "any", **conversation, **({"max_tokens": 1000} if api == "anthropic" else {}), **fields}


async def post(endpoint, body, api="openai-chat", *, headers=None, path=None):
    """With no SDK. Returns the status, and the JSON or the data of each event."""
    url, headers = endpoint.openai_base_url + (path or PATHS[api]), {"x-api-key": endpoint.token, **(headers or {})}
    data = body if isinstance(body, bytes) else json.dumps(body)
    async with aiohttp.ClientSession() as session, session.post(url, data=data, headers=headers) as response:
        text = await response.text()
    if response.content_type == "application/json":
        return response.status, json.loads(text)
    lines = [line.removeprefix("data: ") for line in text.splitlines() if line.startswith("data: ")]
    return response.status, [json.loads(line) for line in lines if line != "[DONE]"]


async def say(ctx, text="hi", **fields):
    """The text of one call's reply."""
    _, reply = await post(ctx.endpoint, asking(text, **fields))
    return reply["choices"][0]["message"]["content"]


async def run_body(body, *, role=None, **options):
    """The result of a run of that body."""
    async with Runtime(roles={"guest": Role(body=body, **(role or {}))}, **options) as rt:
        return await rt.run("go", role="guest")


@asynccontextmanager
async def playing(api, *replies, **settings):
    """Gives the options of a Runtime, and the requests. A reply is a list of events, or a status and a message."""
    received, left = [], list(replies)

    async def play(request):
        received.append({"path": request.path, "headers": request.headers, "body": await request.json()})
        reply = left.pop(0) if len(left) > 1 else left[0]
        if isinstance(reply, tuple):
            return web.json_response({"error": {"message": reply[1]}}, status=reply[0])
        text = "".join(f"data: {json.dumps(event)}\n\n" for event in reply)
        return web.Response(text=text, content_type="text/event-stream")

    await (runner := web.ServerRunner(web.Server(play, access_log=None))).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    provider = {"api": api, "base_url": f"http://127.0.0.1:{runner.addresses[0][1]}", **settings}
    try:
        yield {"providers": {"p": provider}, "model": "p/real"}, received
    finally:
        await runner.cleanup()
