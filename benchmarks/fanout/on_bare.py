"""The openai SDK and asyncio.gather. With glue it also checks that a stream reached its end."""

import json

from openai import AsyncOpenAI

from benchmarks.fanout import job

client = AsyncOpenAI(base_url=job.URL, api_key="dummy")


async def subagent(prompt):
    messages = [{"role": "user", "content": prompt}]
    while True:
        text, calls, finish = "", {}, None
        request = {"model": job.MODEL, "messages": messages, "tools": [job.LOOKUP]}
        async for chunk in await client.chat.completions.create(**request, stream=True):
            delta, finish = chunk.choices[0].delta, chunk.choices[0].finish_reason
            text += delta.content or ""
            for part in delta.tool_calls or []:
                new = {"id": part.id, "type": "function", "function": {"name": part.function.name, "arguments": ""}}
                calls.setdefault(part.index, new)["function"]["arguments"] += part.function.arguments
        if job.OPTIONS.glue and finish is None:
            raise EOFError("the stream ended early")
        if not calls:
            return text
        messages.append({"role": "assistant", "tool_calls": list(calls.values())})
        for call in calls.values():
            result = await job.lookup(**json.loads(call["function"]["arguments"]))
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})


job.main(subagent)
