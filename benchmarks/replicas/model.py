"""The fake model on one namespace's loopback. It records what it is asked and what it bills, and ends with its stdin.

A task is JSON that names its session and run. The model calls the tool that it is offered, once for each task, and then
answers with that tool's receipt.
"""

import asyncio
import json
import random
import re
import secrets
import sys

from benchmarks.replicas.history import History
from tests.support.faultline._config import Config
from tests.support.faultline._conversation import Invalid, Reply, validate
from tests.support.faultline._server import Server, json_response

PORT = 8099
TOKENS = 8  # in every reply
FAILURES = 0.04  # a retry is a request that no committed step comes before


class Model(Server):
    def __init__(self, history, seed):
        super().__init__(Config())
        self._history = history
        self._chance = random.Random(seed)

    def record(self, path, headers, body):
        self._process = headers["x-process"]  # `complete` reads it before it first waits

    async def complete(self, api, body, reader, out):
        request, record = json.loads(body), self._history.record
        steps = list(api.steps(request))
        tasks = [json.loads(text) for kind, text in steps if kind == "user"]
        task = tasks[-1]
        call = {"process": self._process, "session": task["session"], "strand": task["run"], "call": "model"}
        record("began", **call, turns=[each["run"] for each in tasks])
        try:
            validate(steps)
        except Invalid as error:
            record("broken", what=f"the conversation of {task['run']} is invalid: {error}")
        if not (fails := self._chance.random() < FAILURES):
            record("billed", model=request["model"], account=task.get("account"), run=task["run"])
        await asyncio.sleep(self._chance.uniform(0, 0.1))
        record("ended", **call)
        if fails:
            out.write(json_response(500, api.error(500, "Internal server error")))
        else:
            await self.stream(api, reply_to(request, task, next(iter(api.tools(request)), None)), None, out)


def reply_to(request, task, tool):
    last, text = request["messages"][-1], "{}"
    if last["role"] == "tool":
        receipt = re.search(r"receipt-\w+", last["content"])
        tool, text = None, json.dumps({task["run"]: receipt and receipt[0]})
    return Reply(secrets.token_hex(6), request, [text] + [" "] * (TOKENS - 1), tool, input_tokens=1)


async def main(folder, seed):
    print("unshared", flush=True)
    await asyncio.to_thread(sys.stdin.readline)  # loopback is up
    async with await asyncio.start_server(Model(History(folder), seed).connection, "127.0.0.1", PORT):
        print("listening", flush=True)
        await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
