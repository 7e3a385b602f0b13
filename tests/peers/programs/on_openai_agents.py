"""openai-agents, on Responses. The clerk hands each order off to the packer."""

import asyncio
import sys

import shop
from agents import Agent, Runner, function_tool, set_default_openai_client
from openai import AsyncOpenAI

set_default_openai_client(AsyncOpenAI(max_retries=0, timeout=600))
packer = Agent(name="packer", instructions="You are the packer.", tools=[function_tool(shop.ship)])
clerk = Agent(name="clerk", instructions="You are the clerk.", tools=[function_tool(shop.charge)], handoffs=[packer])


async def main():
    for result in await asyncio.gather(*(Runner.run(clerk, order) for order in sys.stdin.read().splitlines())):
        print(result.final_output)


asyncio.run(main())
