"""What a run's result must say of one of its agents."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from runtime._values import Failure, FinalStatus
from runtime.agents._assignment import folded
from runtime.agents._process import AgentProcess


def warnings_of(agent: AgentProcess) -> Iterator[str]:
    history = agent.history
    yield from history.warnings
    if history.outcome is None:
        return
    if history.outcome.warning:
        yield history.outcome.warning
    if todos := [f"{todo.id}. {todo.content[:100]}" for todo in history.todos if todo.status != "completed"]:
        yield f"{agent.name} left {len(todos)} of {len(history.todos)} TODOs open: {'; '.join(todos)}"
    if agent.children and history.outcome.status == "completed" and (absent := _absent_subagents(agent)):
        yield f"{agent.name} got no answer from {', '.join(absent)}"


def why_absent(status: FinalStatus, error: Failure | None) -> str:
    if status == "completed":
        return "empty"
    return f"failed: {error.kind}" if status == "failed" and error else status


def _absent_subagents(agent: AgentProcess) -> list[str]:
    """Not those whose task another did after all, and not a plan's steps, for which the plan answers."""
    called: Iterable[AgentProcess] = (each for each in agent.children if "call" in each.assignment.tags)
    ended = [(each, each.visible_outcome()) for each in called if each.history.outcome]
    done = {(each.key.role, folded(each.assignment.task)) for each, outcome in ended if outcome.status == "completed"}
    return [
        f"{each.name} ({why_absent(outcome.status, outcome.error)}) on {each.assignment.task[:60]!r}"
        for each, outcome in ended
        if (each.key.role, folded(each.assignment.task)) not in done
    ]
