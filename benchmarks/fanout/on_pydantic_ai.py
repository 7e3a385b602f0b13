"""pydantic-ai: run_stream under asyncio.gather. With glue its opt-in finish_reason check is on."""

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from benchmarks.fanout import job

profile = {"openai_chat_streaming_requires_finish_reason": True} if job.OPTIONS.glue else None
model = OpenAIChatModel(job.MODEL, provider=OpenAIProvider(base_url=job.URL, api_key="dummy"), profile=profile)
agent = Agent(model, tools=[job.lookup])


async def subagent(prompt):
    async with agent.run_stream(prompt) as result:
        async for _ in result.stream_text():
            job.counts["events"] += 1
        return await result.get_output()


job.main(subagent)
