"""The lead agent's list of things to do."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from itertools import count
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from runtime._values import Value
from runtime.agents._context import AgentToolContext
from runtime.agents._entries import Planned, Todo
from runtime.tools import Tool, ToolResult, built_in_tool

_Text = Annotated[str, Field(min_length=1, max_length=2000)]


def _plain_id(id: int | str) -> int | str:
    """The id as a number if it is one, since a model gives it now as 2, now as "2"."""
    return int(id) if isinstance(id, str) and id.strip().isdecimal() else id


_Id = Annotated[int | Annotated[str, Field(min_length=1, max_length=100)], AfterValidator(_plain_id)]


class Item(Value):
    id: _Id | None = None
    content: _Text
    status: Literal["pending", "in_progress", "completed"] = "pending"


@built_in_tool(idempotent=True, timeout=None)
async def write_todos(
    context: AgentToolContext, todos: Annotated[list[Item | _Text], Field(max_length=100)]
) -> str | ToolResult:
    """Plan work of several steps: replace your whole list of things to do. Each keeps its id, or is given a number."""
    items = [Item(content=item) if isinstance(item, str) else item for item in todos]
    given = Counter(item.id for item in items if item.id is not None)
    if repeated := [id for id, times in given.items() if times > 1]:
        return ToolResult.not_run("write_todos", f"several items have the id {repeated[0]}; give each its own")
    old = context.caller.history.todos
    unclaimed = {todo.content: todo.id for todo in reversed(old) if todo.id not in given}
    ids = [unclaimed.pop(item.content, None) if item.id is None else item.id for item in items]
    # While any of the old list is left, the id of a dropped item is not given to another.
    taken = {*ids, *(todo.id for todo in old)} if any(todo.id in ids for todo in old) else set(ids)
    free = count(max((id for id in taken if isinstance(id, int)), default=0) + 1)
    summaries = {todo.content: todo.summary for todo in old}
    return await _store(
        context,
        (
            Todo(
                id=next(free) if id is None else id,
                content=item.content,
                status=item.status,
                summary=summaries.get(item.content, ""),
            )
            for id, item in zip(ids, items, strict=True)
        ),
    )


@built_in_tool(idempotent=True, timeout=None)
async def read_todos(context: AgentToolContext) -> str:
    """Read your list of things to do."""
    return _listing(context.caller.history.todos)


@built_in_tool(idempotent=True, timeout=None)
async def mark_todo_completed(
    context: AgentToolContext, id: _Id, summary: Annotated[str, Field(max_length=2000)] = ""
) -> str | ToolResult:
    """Mark one thing on your list as completed.

    Args:
        id: As the list shows it.
        summary: What came of it.
    """
    todos = context.caller.history.todos
    if all(todo.id != id for todo in todos):
        return ToolResult(f"There is no id {id}.\n{_listing(todos)}", is_error=True)
    done = {"status": "completed", "summary": summary}
    return await _store(context, (todo.model_copy(update=done) if todo.id == id else todo for todo in todos))


def reminder(todos: Iterable[Todo]) -> str:
    """The open items, to be shown beside a summary that may have left them out."""
    left = [todo for todo in todos if todo.status != "completed"]
    return f"Still open on your list of things to do:\n{_listing(left)}" if left else ""


async def _store(context: AgentToolContext, todos: Iterable[Todo]) -> str:
    entry = Planned(todos=tuple(todos))
    await context.caller.commit(entry)
    await context.caller.publish("todos", todos=[todo.model_dump() for todo in entry.todos])
    return _listing(entry.todos)


def _listing(todos: Iterable[Todo]) -> str:
    lines = (f"{todo.id}. [{todo.status}] {todo.content}" + (todo.summary and f": {todo.summary}") for todo in todos)
    return "\n".join(lines) or "The list is empty."


TODO_TOOLS: dict[str, Tool] = {each.name: each for each in (write_todos, read_todos, mark_todo_completed)}
