"""What the tests of this folder share."""

import asyncio

import pytest

from runtime.errors import BeamtreeError
from runtime.model import Message, Request, ToolSchema
from runtime.testing import ScriptedModel

APIS = ["openai-chat", "openai-responses", "anthropic"]
every_api = pytest.mark.parametrize("api", APIS)

LOOKUP = ToolSchema(
    name="lookup",
    description="Look up a key.",
    parameters={"type": "object", "properties": {"key": {"type": "string"}}, "required": ["key"]},
)


def ask(text="hello", *more, **fields):
    return Request(messages=(Message(role="user", text=text), *more), **fields)


def results_of(reply):
    """The reply, and an answer to each of its calls."""
    return reply.message, *(Message(role="tool", call_id=c.id, text="ok") for c in reply.message.tool_calls)


async def tool_loop(providers, models, prompt, ran):
    """Returns the final text, and appends each tool call to `ran`."""
    history = ()
    while True:
        reply = await providers.complete(models, ask(prompt, *history, tools=(LOOKUP,)), session=prompt)
        if reply.stop != "tool_calls":
            return reply.message.text
        ran += reply.message.tool_calls
        history += results_of(reply)


def now():
    return asyncio.get_running_loop().time()


def state(providers, name="p"):
    return next(each for each in providers.snapshot() if each.name == name)


class Watcher:
    """An observer that keeps the text as a subscriber would see it."""

    def __init__(self):
        self.seen, self.resets, self.waits = "", [], []

    def waiting(self, what, provider):
        self.waits.append((what, provider))

    async def text(self, chunk):
        self.seen += chunk

    async def reset(self, reason):
        self.seen = ""
        self.resets.append(reason)


class Timed(ScriptedModel):
    """Says "ok" once its script is over, and notes when each request came."""

    def __init__(self, *script, **options):
        steps = iter(script)
        super().__init__(lambda request: next(steps, "ok"), **options)
        self.times, self.in_flight, self.peak = [], 0, 0

    async def send(self, model, request, listener):
        self.times.append(now())
        self.in_flight += 1
        self.peak = max(self.peak, self.in_flight)
        try:
            return await super().send(model, request, listener)
        finally:
            self.in_flight -= 1


def many(providers, count, models="p", **options):
    return asyncio.gather(*(providers.complete(models, ask(str(n)), **options) for n in range(count)))


async def failure(call):
    with pytest.raises(BeamtreeError) as caught:
        await call
    return caught.value
