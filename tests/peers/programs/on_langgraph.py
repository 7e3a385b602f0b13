"""LangGraph, on streamed Chat Completions. The graph fans out to a subagent for each order."""

import asyncio
import operator
import sys
from typing import Annotated, TypedDict

import shop
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.graph import START, StateGraph
from langgraph.types import Send

model = ChatOpenAI(model="some-model", streaming=True, max_retries=0)
clerk = create_agent(model, tools=[shop.charge, shop.ship], system_prompt="You are the clerk.")


class State(TypedDict):
    orders: list[str]
    answers: Annotated[list[str], operator.add]


async def handle(order: str):
    result = await clerk.ainvoke({"messages": [{"role": "user", "content": order}]})
    return {"answers": [result["messages"][-1].content]}


graph = StateGraph(State).add_node("handle", handle)
graph.add_conditional_edges(START, lambda state: [Send("handle", order) for order in state["orders"]])
state = asyncio.run(graph.compile().ainvoke({"orders": sys.stdin.read().splitlines()}))
print(*state["answers"], sep="\n")
