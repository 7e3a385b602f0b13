"""What stands in a run's way, read from how it stood in the journal and how it stands once it has settled."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, cast

from runtime.agents import AgentContext, AgentProcess, History, fold_run, tools_to_answer_with
from runtime.deploys._stored import StoredRun
from runtime.durable import Waiting
from runtime.durable_actors import misfit_of
from runtime.journal import ACTOR_RUN
from runtime.model import Failure, ToolCall
from runtime.sessions import TaskRun
from runtime.tools import Tool

Verdict = Literal["lacks", "diverges", "fails", "hangs", "unknown"]

_GRAVEST_FIRST = ("lacks", "diverges", "fails", "unknown")
_MISSING = {"unknown_role", "unknown_team", "unknown_tool", "unknown_actor", "unknown_provider", "missing_key"}


@dataclass(frozen=True, slots=True)
class Finding:
    """A run that would not resume, or of which that is "unknown". `kind` is stable, and `why` is for people."""

    run: str
    session: str
    verdict: Verdict
    kind: str
    why: str
    agent: str | None = None


class _Obstacle(NamedTuple):
    verdict: Verdict
    kind: str
    why: str
    agent: str | None = None


async def judge(stored: StoredRun, run: TaskRun, dead_letters: list[str], *, prompts: bool) -> Finding | None:
    histories = fold_run(stored.entries)[1] if run.processes else []
    before = {each.started.assignment.id: each for each in histories}
    agents = {agent: before.get(id) or History(agent.history.started) for id, agent in run.processes.items()}
    # The old daemon is at a step of these, and will finish it. What its loss would lead to is beside the point.
    excused = {each for agent, earlier in agents.items() if _cut_short(agent, earlier) for each in agent.lineage()}
    obstacles: list[_Obstacle] = []
    for agent, earlier in agents.items():
        if not earlier.outcome:
            tools = await _tools_of(agent) if earlier.open_calls() else None
            found = *_of_replay(agent, prompts), *_of_calls(agent, earlier, tools), *_of_end(agent, earlier)
            obstacles += (
                x._replace(agent=str(agent.key)) for x in found if x.verdict != "fails" or agent not in excused
            )
    obstacles += _of_run(run, [] if excused else dead_letters)
    gravest = min(obstacles, key=lambda each: _GRAVEST_FIRST.index(each.verdict), default=None)
    return gravest and Finding(run.id, run.session, *gravest)


def is_remote(tool: object) -> bool:
    """Whether one of a role's tools is an MCP server's."""
    return isinstance(tool, str) and ":" not in tool


def _of_run(run: TaskRun, dead_letters: list[str]) -> Iterator[_Obstacle]:
    if run.lacks:
        yield _Obstacle("lacks", run.lacks_kind, run.lacks)
    if run.fault:
        yield _failure(run.fault)
    elif run.id.startswith(ACTOR_RUN) and (misfit := misfit_of(run)):
        yield _failure(misfit)
    for reason in dead_letters:
        if not reason.startswith("refused ("):  # which is a handler's answer
            yield _Obstacle("fails", "dead_letter", f"it would give up its message: {reason}")
    if run.halted and run.halted[0] == "timed_out":
        yield _failure(run.halted[1])
    error = run.result.error if run.result and run.result.status == "failed" else None
    if error and not any(each.ended == "failed" for each in run.processes.values()):  # else that agent is judged
        yield _failure(error)


def _of_replay(agent: AgentProcess, prompts: bool) -> Iterator[_Obstacle]:
    for waiting in agent.history.waiting_for():
        if waiting.kind == "diverged":
            yield _Obstacle("diverges", "diverged", waiting.message if prompts else _without_arguments(waiting))
    if any(each.called for each in agent.history.exchanges or ()) and not agent.ended:
        why = "its program has called tools, and only running it would show whether its requests still match"
        yield _Obstacle("unknown", "foreign_agent", why)
    for log in (agent.history.steps or {}).values() if not agent.ended else ():
        if record := next(iter(log.unreached.values()), None):
            why = f"its code has yet to reach the recorded {_by_name(record.call)}: a new step or wait comes first"
            yield _Obstacle("unknown", "not_reached", why)


def _of_calls(agent: AgentProcess, earlier: History, tools: Mapping[str, Tool] | None) -> Iterator[_Obstacle]:
    """The calls that were open. Where these go wrong the model reads an error, and what was to be done is not."""
    results = {each.call_id: each for each in agent.history.messages if each.role == "tool"}
    for _, call in earlier.open_calls():
        answer = earlier.answers.get(call.id)
        if answer and not answer.approved:
            continue
        if tools is not None and call.name not in tools:
            yield _missing_tool(agent, call)
        elif (result := results.get(call.id)) and result.is_error:
            was_accepted = answer or call.id in earlier.questions
            if call.id in (earlier.steps or ()) or (was_accepted and call.id not in earlier.intended):
                yield _Obstacle("fails", "tool_failed", f"its call of {call.name} would end: {result.text:.300}")


def _missing_tool(agent: AgentProcess, call: ToolCall) -> _Obstacle:
    tools = next((each.role.tools for each in agent.lineage() if each.role.tools is not None), ())
    if any(map(is_remote, tools)):
        return _Obstacle("unknown", "mcp_tool", f"it calls {call.name}, which only an MCP server could tell of")
    return _Obstacle("lacks", "unknown_tool", f"it calls {call.name}, which is no longer a tool of {agent.key.role}")


def _of_end(agent: AgentProcess, earlier: History) -> Iterator[_Obstacle]:
    history = agent.history
    if history.outcome and history.outcome.status in ("failed", "timed_out") and history.outcome.error:
        yield _failure(history.outcome.error)
    elif history.last_crash and (history.crashes > earlier.crashes or history.last_crash != earlier.last_crash):
        yield _Obstacle("fails", "crashed", f"its code raises {history.last_crash}")


def _cut_short(agent: AgentProcess, earlier: History) -> bool:
    """Whether the replay has come to an effect that was under way, and has taken its outcome for unknown."""
    return any(
        record.type == "effect" and agent.history.own_steps()[scope].records[id].status == "ended"
        for scope, log in (earlier.steps or {}).items()
        for id, record in log.open.items()
    )


async def _tools_of(agent: AgentProcess) -> Mapping[str, Tool] | None:
    """None unless it is at work."""
    return await tools_to_answer_with(cast("AgentContext", agent.activity)) if agent.activity else None


def _failure(error: Failure) -> _Obstacle:
    return _Obstacle("lacks" if error.kind in _MISSING else "fails", error.kind, error.message)


def _without_arguments(waiting: Waiting) -> str:
    why, call, instead = waiting.message, waiting.call or "", waiting.instead
    if instead:
        is_same_step = _by_name(instead) == _by_name(call)
        why = why.replace(
            f"calls {instead}", f"calls {'it with other arguments' if is_same_step else _by_name(instead)}"
        )
    return why.replace(call, _by_name(call)) if call else why


def _by_name(call: str) -> str:
    return f"{call.partition('(')[0]}(…)"
