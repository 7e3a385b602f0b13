"""openai-agents: Runner.run_streamed on the Chat Completions model under asyncio.gather."""

from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

from benchmarks.fanout import job

set_tracing_disabled(True)
model = OpenAIChatCompletionsModel(job.MODEL, AsyncOpenAI(base_url=job.URL, api_key="dummy"))
agent = Agent(name="worker", model=model, tools=[function_tool(job.lookup)])


async def subagent(prompt):
    result = Runner.run_streamed(agent, prompt)
    async for _ in result.stream_events():
        job.counts["events"] += 1
    return result.final_output


job.main(subagent)
