"""What the tests of this folder share."""

import asyncio

import pytest

from runtime.model import Message, Request, ToolSchema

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


async def until(condition, within=30):
    async with asyncio.timeout(within):
        while not condition():
            await asyncio.sleep(0.01)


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
