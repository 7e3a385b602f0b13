"""The lead agent's list of things to do."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from runtime.agents._context import AgentToolContext
from runtime.agents._entries import Planned, Todo
from runtime.tools import Tool, ToolResult, tool

_Text = Annotated[str, Field(min_length=1, max_length=2000)]


class Item(BaseModel):
    content: _Text
    status: Literal["pending", "in_progress", "completed"] = "pending"


@tool(idempotent=True, timeout=None)
async def write_todos(context: AgentToolContext, todos: Annotated[list[Item | _Text], Field(max_length=100)]) -> str:
    """Plan work of several steps: replace your whole list of things to do. They are numbered from 1."""
    summaries = {todo.content: todo.summary for todo in context.caller.history.todos}
    items = (Item(content=item) if isinstance(item, str) else item for item in todos)
    return await _store(
        context,
        (
            Todo(id=id, content=item.content, status=item.status, summary=summaries.get(item.content, ""))
            for id, item in enumerate(items, 1)
        ),
    )


@tool(idempotent=True, timeout=None)
async def read_todos(context: AgentToolContext) -> str:
    """Read your list of things to do."""
    return _listing(context.caller.history.todos)


@tool(idempotent=True, timeout=None)
async def mark_todo_completed(
    context: AgentToolContext, id: int, summary: Annotated[str, Field(max_length=2000)] = ""
) -> str | ToolResult:
    """Mark one thing on your list as completed.

    Args:
        id: Its number.
        summary: What came of it.
    """
    todos = context.caller.history.todos
    if not 1 <= id <= len(todos):
        return ToolResult(f"There is no number {id}.\n{_listing(todos)}", is_error=True)
    done = {"status": "completed", "summary": summary}
    return await _store(context, (todo.model_copy(update=done) if todo.id == id else todo for todo in todos))


async def _store(context: AgentToolContext, todos: Iterable[Todo]) -> str:
    step = Planned(todos=tuple(todos))
    await context.caller.commit(step)
    await context.caller.publish("todos", todos=[todo.model_dump() for todo in step.todos])
    return _listing(step.todos)


def _listing(todos: Iterable[Todo]) -> str:
    lines = (f"{todo.id}. [{todo.status}] {todo.content}" + (todo.summary and f": {todo.summary}") for todo in todos)
    return "\n".join(lines) or "The list is empty."


TODO_TOOLS: dict[str, Tool] = {each.name: each for each in (write_todos, read_todos, mark_todo_completed)}
