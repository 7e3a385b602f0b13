"""The turn that a finished run leaves in its session's conversation, with the steers that it read."""

from __future__ import annotations

from collections.abc import Iterable

from runtime._result import Result
from runtime._values import storable
from runtime.agents import AgentProcess, Turn, no_answer_text, summary_briefing
from runtime.durable import Received
from runtime.journal import Put, Share, Write
from runtime.model import Message, Usage
from runtime.sessions._queue import ANSWER, QUEUE
from runtime.sessions._run import TaskRun

_LEAST_ROOM = 100


def remember_turn(run: TaskRun, root: AgentProcess | None) -> list[Write]:
    """The writes that add a run's turn to its session.

    A run that failed has one only if it called tools, since what they did stays done, or was interrupted. The steers
    that it read are part of its turn, and share its result. Any others take turns of their own.
    """
    result = run.result
    assert result is not None
    if result.output is None and not (run.call_ids or run.interrupted_by):
        return []
    # One agent's summary of the earlier turns saves every later run from making its own.
    leaders = [agent.history for agent in run.processes.values() if agent.parent is None]
    summary = next(filter(None, (each.summary for each in leaders)), None)
    saw = leaders[0].started.after_turn if leaders else run.store.conversation.last
    text = result.output or no_answer_text(
        result.status, interrupted=bool(run.interrupted_by), called_tools=bool(run.call_ids)
    )
    opening = (*summary_briefing(summary), Message(role="user", text=run.request.task, attachments=run.attachments))
    said, full = Message(role="assistant", text=text), tuple[Message, ...]()
    steers = _steers_read_by(run, result)
    if root and (len(root.history.messages) > 1 or root.history.call_ids or root.history.read):
        work = root.history.closed_messages(root.begun)
        if root.history.answer and root.history.answer.message.text:
            work = work[:-1]  # `said` takes its place: an answer that was suppressed or cut off is not remembered
        full = (*opening, *work, _with_calls(said, run, but=root))
    if steers:
        opening = (*opening, *(Message(role="user", text=x.text, attachments=x.attachments) for x in steers))
    turn = Turn(
        run=run.id,
        role=run.request.role if full else None,
        brief=(*opening, _with_calls(said, run)),
        full=full,
        sums_up=saw if summary else 0,
        arrived=run.request.arrived,
        shows_handle=any(each.saw_handle for each in leaders),
        omitted=frozenset().union(*(each.omitted for each in leaders)),
        known_files=root and root.known_files(),
    )
    held = run.store.conversation.blob_names()
    changes = run.store.conversation.supersede({run.origin.run, run.origin.retried}, turn) if run.origin else {}
    changes |= run.store.conversation.add(turn, most=run.limits.turns_per_session, saw=saw)
    needed = run.store.conversation.blob_names()
    shares = [Share(run.session, name, run.id if name in needed else None) for name in sorted(held ^ needed)]
    answers = _answers_to(steers, run, result)
    return [*(Put(run.session, name, value) for name, value in changes.items()), *shares, *answers]


def _with_calls(said: Message, run: TaskRun, but: AgentProcess | None = None) -> Message:
    """The last message of a turn. An interrupted one has no answer, so it tells of the calls that are not shown."""
    if run.interrupted_by and (calls := _finished_calls(run, but)):
        return Message(role="assistant", text=f"{said.text}\n\n{calls}")
    return said


def _steers_read_by(run: TaskRun, result: Result) -> list[Received]:
    """The steers that a run has read. If it has an answer, only those that an agent read and then answered."""
    read: dict[str | None, Received] = {}
    for agent in run.processes.values():
        if agent.history.steers and _counts_as_reader(agent, result):
            unread = {each.run for each in agent.history.unread}
            read |= {each.run: each for each in agent.history.steers if each.run not in unread}
    return list(read.values())


def _counts_as_reader(agent: AgentProcess, result: Result) -> bool:
    outcome = agent.history.outcome
    has_answered = outcome is not None and outcome.status == "completed"
    return (agent.is_workflow or not agent.is_code) and (has_answered or result.output is None)


def _answers_to(steers: Iterable[Received], run: TaskRun, result: Result) -> list[Put]:
    """The writes that give a run's result to the steers that it read. Its spending stays its own."""
    ids = [each.run for each in steers if each.run is not None and QUEUE + each.run in run.store.values]
    answers = (result.model_copy(update={"id": id, "usage": Usage(), "joined": run.id}) for id in ids)
    return [run.store.put(ANSWER + each.id, storable(each)[1]) for each in answers]


def _finished_calls(run: TaskRun, but: AgentProcess | None) -> str:
    """The tool calls of its agents and what came of each, in about as much room as one tool's output may take."""
    told = []
    for agent in (each for each in run.processes.values() if each is not but and not each.suppression()):
        messages = agent.history.closed_messages(agent.begun)
        results = {each.call_id: each.text for each in messages if each.role == "tool"}
        told += [
            (f"{agent.name} called {x.name}({x.arguments})", results[x.id]) for m in messages for x in m.tool_calls
        ]
    room = max(run.limits.tool_output_chars // max(2 * len(told), 1), _LEAST_ROOM)
    return "\n".join(f"{_clip(call, room)}: {_clip(result, room)}" for call, result in told)


def _clip(text: str, room: int) -> str:
    return text if len(text) <= room else f"{text[:room]}… [cut]"
