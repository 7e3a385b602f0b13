"""What steers and an interrupt add to the turn that a run leaves in its session."""

from __future__ import annotations

from collections.abc import Iterable

from runtime._result import Result
from runtime._values import storable
from runtime.agents import AgentProcess
from runtime.durable import Received
from runtime.journal import Put
from runtime.model import Usage
from runtime.sessions._queue import ANSWER, QUEUE
from runtime.sessions._run import TaskRun

_LEAST_ROOM = 100


def steers_read_by(run: TaskRun, result: Result) -> list[Received]:
    """Those that a run has read. If it has an answer, only those that an agent read and then answered."""
    read: dict[str | None, Received] = {}
    for agent in run.processes.values():
        if agent.history.steers and _has_a_say(agent, result):
            unread = {each.run for each in agent.history.unread}
            read |= {each.run: each for each in agent.history.steers if each.run not in unread}
    return list(read.values())


def _has_a_say(agent: AgentProcess, result: Result) -> bool:
    outcome = agent.history.outcome
    has_answered = outcome is not None and outcome.status == "completed"
    return (agent.is_workflow or not agent.is_code) and (has_answered or result.output is None)


def answers_to(steers: Iterable[Received], run: TaskRun, result: Result) -> list[Put]:
    """The writes that give a run's result to the steers that it read. Its spending stays its own."""
    ids = [each.run for each in steers if each.run is not None and QUEUE + each.run in run.store.values]
    answers = (result.model_copy(update={"id": id, "usage": Usage(), "joined": run.id}) for id in ids)
    return [run.store.put(ANSWER + each.id, storable(each)[1]) for each in answers]


def finished_calls(run: TaskRun, but: AgentProcess | None) -> str:
    """The tool calls of its agents and what came of each, in about as much room as one tool's output may take."""
    told = []
    for agent in (each for each in run.processes.values() if each is not but and not each.suppression()):
        messages = agent.history.closed_messages(agent.begun)
        results = {each.call_id: each.text for each in messages if each.role == "tool"}
        told += [
            (f"{agent.name} called {x.name}({x.arguments})", results[x.id]) for m in messages for x in m.tool_calls
        ]
    room = max(run.limits.tool_output_chars // max(2 * len(told), 1), _LEAST_ROOM)
    return "\n".join(f"{_cut(call, room)}: {_cut(result, room)}" for call, result in told)


def _cut(text: str, room: int) -> str:
    return text if len(text) <= room else f"{text[:room]}… [cut]"
