"""LangGraph with its SQLite checkpointer, told to finish each checkpoint before the next step."""

import asyncio
import itertools
from typing import TypedDict

from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import StateGraph

from benchmarks.durable.job import STEPS, check_durability, measure


class Count(TypedDict):
    count: int


async def add_one(state: Count) -> Count:
    return {"count": state["count"] + 1}


def graph_of(steps, checkpointer):
    builder = StateGraph(Count).add_sequence([(f"add_{n}", add_one) for n in range(steps)])
    return builder.set_entry_point("add_0").compile(checkpointer=checkpointer)


async def main():
    async with AsyncSqliteSaver.from_conn_string("langgraph.db") as checkpointer:
        await checkpointer.setup()
        ask = checkpointer.conn.execute_fetchall
        pragmas = {name: (await ask(f"PRAGMA {name}"))[0][0] for name in ("journal_mode", "synchronous")}
        check_durability(pragmas.get)
        graphs, threads = {steps: graph_of(steps, checkpointer) for steps in (1, STEPS)}, itertools.count()

        async def counting(steps):
            thread = {"configurable": {"thread_id": str(next(threads))}}
            return (await graphs[steps].ainvoke({"count": 0}, thread, durability="sync"))["count"]

        await measure(counting)


asyncio.run(main())
