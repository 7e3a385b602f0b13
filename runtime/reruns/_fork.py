"""What a fork leaves out of its copy: all that was committed from one step on, in every stream.

Commits are in one order, so a parent never keeps what it learnt from a part of a child's work that is cut.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator

from runtime.agents import Called, Corrected, FileWritten, Finished, Planned, ProgramCalled, Replied, Started
from runtime.calls import Intended, Returned
from runtime.durable import Decided, Question, Received, StepChanged
from runtime.errors import UsageError
from runtime.reruns._original import READING_TOOLS, AgentRecord, Changes, Original, PlacedEntry, leave_out

_WITHIN_THE_RUN = READING_TOOLS | {
    "format_specialist_message", "aggregate_results", "resolve_conflicts", "detect_cross_consultation",
    "generate_unified_response",
}  # fmt: skip


def find_step(original: Original, step: str) -> tuple[AgentRecord, PlacedEntry]:
    """A step's agent and first entry. Raises UsageError: "unknown_step", or "bad_step" if no step begins there."""
    id, _, place = step.rpartition(":")
    agent, run = original.agents.get(id), original.record.id
    if agent is None or not (place.isascii() and place.isdecimal() and len(place) < 10):
        why = f"no agent of run {run} has a step {step!r:.80}; `show {run} --steps` lists them"
        raise UsageError("unknown_step", why)
    starts = {placed.place: placed for placed in _starts(agent)}
    if (wanted := int(place)) in starts:
        return agent, starts[wanted]
    nearest = [max(each for each in starts if each < wanted), *sorted(each for each in starts if each > wanted)[:1]]
    remedy = f"fork at {' or '.join(starts[each].step_id for each in nearest)}"
    if wanted >= len(agent.entries):
        raise UsageError("unknown_step", f"agent {id} of run {run} ended before step {step}; {remedy}")
    raise UsageError("bad_step", f"the history cannot be cut at {step}, where no call or message begins; {remedy}")


def _starts(agent: AgentRecord) -> Iterator[PlacedEntry]:
    """The entries with which a step begins."""
    begun = set[str]()
    for placed in agent.entries:
        match placed.entry:
            case Started() | Called() | Corrected() | Received() | Finished() | StepChanged(status="began"):
                yield placed
            case Question(about=about) if about is None or about.kind == "question":
                yield placed
            case ProgramCalled() if not isinstance(agent.entries[placed.place - 1].entry, ProgramCalled):
                yield placed  # a program hears all the calls of a reply at once
            case Intended(call_id=id) | StepChanged(id=id) if id not in begun:
                yield placed
            case Returned(message=message) if message.call_id not in begun:
                yield placed
        if isinstance(placed.entry, Intended | StepChanged):
            begun.add(placed.entry.id if isinstance(placed.entry, StepChanged) else placed.entry.call_id)


def cut_before(original: Original, agent: AgentRecord, first: PlacedEntry) -> Changes:
    """Leaves out all from `first` on. An agent that is cut at its task keeps that, and what came with it."""
    entries, at = original.entries, first.seq
    if isinstance(first.entry, Started):
        while (at := at + 1) < len(entries) and entries[at].row.task == agent.id and _came_with(entries[at], first):
            pass
    elif isinstance(first.entry, Received):  # one message to a run is an entry of each of its readers
        while entries[at - 1].entry == first.entry and entries[at - 1].row.task != agent.id:
            at -= 1
    for halt in (placed for placed in original.notes.get("halted", ()) if placed.seq > agent.entries[0].seq):
        at = min(at, halt.seq)  # or the agents that it stopped first would stay so
    changes = leave_out(entries[at:])
    for each in original.agents.values():
        for placed in _results_of_begun(each, at):
            del changes[placed.seq]
        changes |= leave_out(_unused_approvals(each, changes))
    return changes


def _came_with(placed: PlacedEntry, started: PlacedEntry) -> bool:
    return isinstance(placed.entry, Received | Planned) and placed.row.at == started.row.at


def _results_of_begun(agent: AgentRecord, at: int) -> Iterator[PlacedEntry]:
    """The results of the effects that were under way at the cut. Those belong before it, so they are kept."""
    names, begun = _outside_calls(agent), set[str]()
    for placed in agent.entries:
        match placed.entry:
            case Intended(call_id=id, durable=False) if placed.seq < at and id in names:
                begun.add(id)
            case StepChanged(id=id, status="began") as step if placed.seq < at and _effect_of(step):
                begun.add(id)
            case StepChanged(id=id) if id in begun:
                begun.remove(id)
                yield from [placed] if placed.seq >= at else ()
            case Returned(message=message) if message.call_id in begun:
                begun.remove(message.call_id or "")
                yield from [placed] if placed.seq >= at else ()


def _unused_approvals(agent: AgentRecord, left_out: Container[int]) -> Iterator[PlacedEntry]:
    """The decisions on calls whose outcomes the fork does not keep. They were for the original, so it asks again."""
    decided: dict[str, PlacedEntry] = {}
    for placed in (each for each in agent.entries if each.seq not in left_out):
        match placed.entry:
            case Decided(call_id=id):
                decided[id] = placed
            case Intended(call_id=id, durable=True) | StepChanged(id=id, status="ended"):
                decided.pop(id, None)
            case Returned(message=message):
                decided.pop(message.call_id or "", None)
            case Finished():
                decided.clear()
    return iter(decided.values())


def effects(agents: Iterable[AgentRecord], is_kept: Container[int]) -> set[str]:
    """The names of the tools and steps that began, and whose outcomes a copy does not keep.

    What a plain body does is not recorded, so its role stands for all of it.
    """
    found = set[str]()
    for agent in agents:
        names, unsettled = _outside_calls(agent), dict[str, str]()
        for placed in agent.entries:
            match placed.entry:
                case Intended(call_id=id, durable=False) if id in names:
                    unsettled[id] = names[id]
                case Returned(message=message) if placed.seq in is_kept:
                    unsettled.pop(message.call_id or "", None)
                case StepChanged(id=id, status="ended") if placed.seq in is_kept:
                    unsettled.pop(id, None)
                case StepChanged(id=id) as step if name := _effect_of(step):
                    unsettled[id] = name
        found.update(unsettled.values())
        if agent.is_plain_body and agent.entries[-1].seq not in is_kept:
            found.add(agent.assignment.role)
    return found


def _outside_calls(agent: AgentRecord) -> dict[str, str]:
    """The tool's name, for each call that may reach beyond the run and its session, of which a fork has its own."""
    within = {*agent.delegations(), *(written.call_id for _, written in agent.of(FileWritten))}
    calls = (call for _, replied in agent.of(Replied) for call in replied.reply.message.tool_calls)
    return {call.id: call.name for call in calls if call.id not in within and call.name not in _WITHIN_THE_RUN}


def _effect_of(step: StepChanged) -> str | None:
    """The name of the function that it calls, or "send". An idempotent one may be so only by its key."""
    name = step.function
    acts = step.type == "effect" or (step.type == "idempotent" and name not in ("now", "parse"))
    return name if acts or (step.type, name) == ("resumable", "send") else None
