"""LangGraph: a Send fan-out to a node that runs a create_agent agent, with tokens streamed to the caller."""

import operator
from typing import Annotated, TypedDict

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.graph import END, START, StateGraph
from langgraph.types import Send

from benchmarks.fanout import job

agent = create_agent(ChatOpenAI(model=job.MODEL, base_url=job.URL, api_key="dummy"), tools=[job.lookup])


class State(TypedDict):
    prompts: list[str]
    answers: Annotated[list, operator.add]


async def subagent(prompt):
    result = await agent.ainvoke({"messages": [{"role": "user", "content": prompt}]})
    return result["messages"][-1].content


async def worker(state: dict):
    return {"answers": [await job.scored(subagent, state["prompt"])]}


builder = StateGraph(State).add_node("worker", worker).add_edge("worker", END)
builder.add_conditional_edges(START, lambda state: [Send("worker", {"prompt": p}) for p in state["prompts"]])
graph = builder.compile()


async def fan_out(prompts):
    async for _ in graph.astream({"prompts": prompts}, stream_mode="messages", subgraphs=True):
        job.counts["events"] += 1


job.main(subagent, fan_out)
