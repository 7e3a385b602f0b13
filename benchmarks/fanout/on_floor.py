"""The least that the openai SDK can cost: its aiohttp transport, raw lines parsed by jiter, and nothing else."""

import json

import jiter
from openai import AsyncOpenAI, DefaultAioHttpClient

from benchmarks.fanout import job

client = AsyncOpenAI(base_url=job.URL, api_key="dummy", http_client=DefaultAioHttpClient())


async def subagent(prompt):
    messages = [{"role": "user", "content": prompt}]
    while True:
        text, call, body = "", None, {"messages": messages, "tools": [job.LOOKUP]}
        create = client.chat.completions.with_streaming_response.create
        async with create(model=job.MODEL, messages=[], stream=True, extra_body=body) as response:
            async for line in response.iter_lines():
                if line.startswith("data: {"):
                    delta = jiter.from_json(line[6:].encode())["choices"][0]["delta"]
                    text += delta.get("content") or ""
                    for part in delta.get("tool_calls") or []:
                        if call:
                            call["function"]["arguments"] += part["function"]["arguments"]
                        else:
                            call = part
        if not call:
            return text
        result = await job.lookup(**json.loads(call["function"]["arguments"]))
        messages.append({"role": "assistant", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})


job.main(subagent)
