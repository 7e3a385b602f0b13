"""The CPU that the runtime spends on each call through the endpoint, against what the bare SDK spends on that call.

Another process makes the calls with the openai SDK: straight to the fake service, and then to the agents' endpoints.
As in the fan-out, a conversation is one tool round and an answer of 50 chunks, and the journal is durable.
"""

import argparse
import asyncio
import json
import statistics
import sys
import tempfile
import time

from benchmarks.goals import Goals
from tests.support.faultline import Faultline, answer

LOOKUP = {"name": "lookup", "parameters": {"type": "object", "properties": {"key": {"type": "string"}}}}


async def converse(client, prompt, stream):
    messages = [{"role": "user", "content": prompt}]
    while True:
        text, calls = "", {}
        request = {"model": "any", "messages": messages, "tools": [{"type": "function", "function": LOOKUP}]}
        if stream:
            async for chunk in await client.chat.completions.create(**request, stream=True):
                text += (delta := chunk.choices[0].delta).content or ""
                for part in delta.tool_calls or []:
                    new = {"id": part.id, "type": "function", "function": {"name": part.function.name, "arguments": ""}}
                    calls.setdefault(part.index, new)["function"]["arguments"] += part.function.arguments
        else:
            message = (await client.chat.completions.create(**request)).choices[0].message
            text, calls = message.content, {call.id: call.to_dict() for call in message.tool_calls or []}
        if not calls:
            return text == answer(prompt)
        messages.append({"role": "assistant", "tool_calls": list(calls.values())})
        messages += [{"role": "tool", "tool_call_id": call["id"], "content": "found"} for call in calls.values()]


async def program():
    """For each line of stdin, hold those conversations at each address, and print the CPU that this took."""
    from openai import AsyncOpenAI

    async def work(client, name, count, stream):
        return sum([not await converse(client, f"task {name} {n}", stream) for n in range(count)])

    first = AsyncOpenAI(api_key="dummy", base_url="http://127.0.0.1")
    while line := await asyncio.to_thread(sys.stdin.readline):
        addresses, count, stream = json.loads(line)
        clients = [first.with_options(base_url=url, api_key=key) for url, key in addresses]
        began = time.process_time()
        wrong = await asyncio.gather(*(work(client, n, count, stream) for n, client in enumerate(clients)))
        print(json.dumps([time.process_time() - began, sum(wrong)]), flush=True)


async def measure(goals, options, service, child, folder):
    from runtime import Role, Runtime

    arrivals = asyncio.Queue()

    async def body(task, ctx):
        arrivals.put_nowait((ctx.endpoint, done := asyncio.Event()))
        await done.wait()

    async def drive(addresses, stream):
        child.stdin.write(json.dumps([addresses, options.conversations, stream]).encode() + b"\n")
        cpu, wrong = json.loads(await child.stdout.readline())
        assert not wrong
        return cpu

    async def one_round(rt, stream):
        bare = await drive([(service.base_url("openai-chat"), "dummy")] * options.agents, stream)
        runs = [await rt.submit("go", role="guest") for _ in range(options.agents)]
        agents = [await arrivals.get() for _ in runs]
        began = time.process_time()
        await drive([(endpoint.openai_base_url, endpoint.token) for endpoint, _ in agents], stream)
        ours = time.process_time() - began
        for _, done in agents:
            done.set()
        assert {(await run.result()).status for run in runs} == {"completed"}
        return ours, bare

    setup = {"providers": {"main": service.provider()}, "model": "main/any", "roles": {"guest": Role(body=body)}}
    async with Runtime(state_dir=folder, **setup) as rt:
        await one_round(rt, True)  # imports are not charged
        for stream, name in ((True, "streamed"), (False, "not streamed")):
            rounds = [await one_round(rt, stream) for _ in range(options.rounds)]
            calls = 2 * options.agents * options.conversations
            ours, bare = (1000 * statistics.median(each) / calls for each in zip(*rounds, strict=True))
            goals.note(f"CPU for each call, {name}", beamtree_ms=ours, bare_sdk_ms=bare)
            goals.at_most(f"against the bare SDK, {name}", statistics.median(a / b for a, b in rounds), 0.5)


async def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.endpoint", description=__doc__)
    parser.add_argument("--agents", type=int, default=100)
    parser.add_argument("--conversations", type=int, default=3, help="of each agent, one after another")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--program", action="store_true", help=argparse.SUPPRESS)
    options, goals = parser.parse_args(), Goals()
    if options.program:
        return await program()
    pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
    child = await asyncio.create_subprocess_exec(sys.executable, "-m", "benchmarks.endpoint", "--program", **pipes)
    try:
        with Faultline(tool_rounds=1, latency=0.1) as service, tempfile.TemporaryDirectory() as folder:
            await measure(goals, options, service, child, folder)
    finally:
        child.stdin.close()
        await child.wait()
    return goals.finish()


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
