"""autogen-agentchat: one AssistantAgent per subagent (they hold state) under asyncio.gather."""

from autogen_agentchat.agents import AssistantAgent
from autogen_core.tools import FunctionTool
from autogen_ext.models.openai import OpenAIChatCompletionClient

from benchmarks.fanout import job

client = OpenAIChatCompletionClient(model=job.MODEL, base_url=job.URL, api_key="dummy")
tool = FunctionTool(job.lookup, description="Look up a key.")


async def subagent(prompt):
    agent = AssistantAgent("worker", client, tools=[tool], model_client_stream=True, reflect_on_tool_use=True)
    async for event in agent.run_stream(task=prompt):
        job.counts["events"] += 1
        last = event
    return last.messages[-1].content


job.main(subagent)
