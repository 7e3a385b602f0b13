"""What a run's result must say of its agents."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from runtime._values import Failure, FinalStatus
from runtime.agents._assignment import folded
from runtime.agents._process import AgentProcess

_QUOTED = 60  # characters of a task


def warnings_of(agents: Collection[AgentProcess]) -> Iterator[str]:
    continued = {agent.assignment.continues for agent in agents}
    for agent in agents:
        history = agent.history
        yield from history.warnings
        if history.outcome and history.outcome.warning:
            yield history.outcome.warning
        if agent.id not in continued:  # else the next has its list
            yield from _open_todos(agent)
        if history.files:
            yield from (f"{agent.name} could not change {path}: {why}" for path, why in history.files.refused.items())
        if agent.children or history.refused:
            yield from _absent_subagents(agent)


def why_absent(status: FinalStatus, error: Failure | None) -> str:
    if status == "completed":
        return "empty"
    return f"failed: {error.kind}" if status == "failed" and error else status


def _open_todos(agent: AgentProcess) -> Iterator[str]:
    todos = agent.history.todos
    if left := [f"{todo.id}. {todo.content[:100]}" for todo in todos if todo.status != "completed"]:
        yield f"{agent.name} left {len(left)} of {len(todos)} TODOs open: {'; '.join(left)}"


def _absent_subagents(agent: AgentProcess) -> Iterator[str]:
    """Warnings of subagents that gave no answer, unless another did their task or they ended with their parent."""
    called = (each for each in agent.children if "call" in each.assignment.tags and each.history.outcome)
    ended = [(each, each.visible_outcome()) for each in called]
    done = {(each.key.role, folded(each.assignment.task)) for each, outcome in ended if outcome.status == "completed"}
    absent = [
        f"{each.name} ({why_absent(outcome.status, outcome.error)}) on {each.assignment.task[:_QUOTED]!r}"
        for each, outcome in ended
        if (each.key.role, folded(each.assignment.task)) not in done and outcome.status != "cancelled"
    ]
    if absent:
        yield f"{agent.name} got no answer from {', '.join(absent)}"
    refused: dict[str, dict[str, None]] = {}
    tasks_done = {task for _, task in done}
    for each in agent.history.refused:
        task = folded(each.task)
        # A role that does not exist was misspelt, so any other may have done its task.
        if (each.role, task) not in done if each.role in agent.run.settings.roles else task not in tasks_done:
            refused.setdefault(each.why, {})[f"{each.role[:_QUOTED]} on {each.task[:_QUOTED]!r}"] = None
    for why, tasks in refused.items():
        yield f"{agent.name} was refused subagents ({why}): {', '.join(tasks)}"
