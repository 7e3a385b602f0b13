"""pydantic-ai, on Chat Completions. One of the clerk's tools runs two subagents side by side."""

import asyncio
import sys
from datetime import datetime

import shop
from openai import AsyncOpenAI
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

model = OpenAIChatModel("some-model", provider=OpenAIProvider(openai_client=AsyncOpenAI(max_retries=0, timeout=600)))
reviewer = Agent(model, instructions="You are the reviewer.", tools=[shop.lookup])
clerk = Agent(model, instructions=f"You are the clerk. It is {datetime.now():%Y-%m-%d %H:%M:%S}.", tools=[shop.charge])


@clerk.tool_plain
async def review(order: str) -> str:
    """Have the order checked."""
    results = await asyncio.gather(*(reviewer.run(f"{order}: check the {what}") for what in ("address", "stock")))
    return "\n".join(each.output for each in results)


async def main():
    for result in await asyncio.gather(*map(clerk.run, sys.stdin.read().splitlines())):
        print(result.output)


asyncio.run(main())
