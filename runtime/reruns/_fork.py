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
    stream, run = original.streams.get(id), original.record.id
    if stream is None or not (place.isascii() and place.isdecimal() and len(place) < 10):
        why = f"no agent of run {run} has a step {step!r:.80}; `show {run} --steps` lists them"
        raise UsageError("unknown_step", why)
    starts = {line.place: line for line in _starts(stream)}
    if (wanted := int(place)) in starts:
        return stream, starts[wanted]
    nearest = [max(each for each in starts if each < wanted), *sorted(each for each in starts if each > wanted)[:1]]
    remedy = f"fork at {' or '.join(starts[each].step_id for each in nearest)}"
    if wanted >= len(stream.lines):
        raise UsageError("unknown_step", f"agent {id} of run {run} ended before step {step}; {remedy}")
    raise UsageError("bad_step", f"the history cannot be cut at {step}, where no call or message begins; {remedy}")


def _starts(stream: AgentRecord) -> Iterator[PlacedEntry]:
    """The entries with which a step begins."""
    begun = set[str]()
    for line in stream.lines:
        match line.entry:
            case Started() | Called() | Corrected() | Received() | Finished() | StepChanged(status="began"):
                yield line
            case Question(about=about) if about is None or about.kind == "question":
                yield line
            case ProgramCalled() if not isinstance(stream.lines[line.place - 1].entry, ProgramCalled):
                yield line  # a program hears all the calls of a reply at once
            case Intended(call_id=id) | StepChanged(id=id) if id not in begun:
                yield line
            case Returned(message=message) if message.call_id not in begun:
                yield line
        if isinstance(line.entry, Intended | StepChanged):
            begun.add(line.entry.id if isinstance(line.entry, StepChanged) else line.entry.call_id)


def cut_before(original: Original, stream: AgentRecord, first: PlacedEntry) -> Changes:
    """Leaves out all from `first` on. An agent that is cut at its task keeps that, and what came with it."""
    lines, at = original.lines, first.seq
    if isinstance(first.entry, Started):
        while (at := at + 1) < len(lines) and lines[at].row.task == stream.id and _came_with(lines[at], first):
            pass
    elif isinstance(first.entry, Received):  # one message to a run is an entry of each of its readers
        while lines[at - 1].entry == first.entry and lines[at - 1].row.task != stream.id:
            at -= 1
    for halt in (line for line in original.notes.get("halted", ()) if line.seq > stream.lines[0].seq):
        at = min(at, halt.seq)  # or the agents that it stopped first would stay so
    changes = leave_out(lines[at:])
    for each in original.streams.values():
        for line in _results_of_begun(each, at):
            del changes[line.seq]
        changes |= leave_out(_unused_approvals(each, changes))
    return changes


def _came_with(line: PlacedEntry, started: PlacedEntry) -> bool:
    return isinstance(line.entry, Received | Planned) and line.row.at == started.row.at


def _results_of_begun(stream: AgentRecord, at: int) -> Iterator[PlacedEntry]:
    """The results of the effects that were under way at the cut. Those belong before it, so they are kept."""
    names, begun = _outside_calls(stream), set[str]()
    for line in stream.lines:
        match line.entry:
            case Intended(call_id=id, durable=False) if line.seq < at and id in names:
                begun.add(id)
            case StepChanged(id=id, status="began") as step if line.seq < at and _effect_of(step):
                begun.add(id)
            case StepChanged(id=id) if id in begun:
                begun.remove(id)
                yield from [line] if line.seq >= at else ()
            case Returned(message=message) if message.call_id in begun:
                begun.remove(message.call_id or "")
                yield from [line] if line.seq >= at else ()


def _unused_approvals(stream: AgentRecord, left_out: Container[int]) -> Iterator[PlacedEntry]:
    """The decisions on calls whose outcomes the fork does not keep. They were for the original, so it asks again."""
    decided: dict[str, PlacedEntry] = {}
    for line in (each for each in stream.lines if each.seq not in left_out):
        match line.entry:
            case Decided(call_id=id):
                decided[id] = line
            case Intended(call_id=id, durable=True) | StepChanged(id=id, status="ended"):
                decided.pop(id, None)
            case Returned(message=message):
                decided.pop(message.call_id or "", None)
            case Finished():
                decided.clear()
    return iter(decided.values())


def effects(streams: Iterable[AgentRecord], is_kept: Container[int]) -> set[str]:
    """The names of the tools and steps that began, and whose outcomes a copy does not keep.

    What a plain body does is not recorded, so its role stands for all of it.
    """
    found = set[str]()
    for stream in streams:
        names, unsettled = _outside_calls(stream), dict[str, str]()
        for line in stream.lines:
            match line.entry:
                case Intended(call_id=id, durable=False) if id in names:
                    unsettled[id] = names[id]
                case Returned(message=message) if line.seq in is_kept:
                    unsettled.pop(message.call_id or "", None)
                case StepChanged(id=id, status="ended") if line.seq in is_kept:
                    unsettled.pop(id, None)
                case StepChanged(id=id) as step if name := _effect_of(step):
                    unsettled[id] = name
        found.update(unsettled.values())
        if stream.is_plain_body and stream.lines[-1].seq not in is_kept:
            found.add(stream.assignment.role)
    return found


def _outside_calls(stream: AgentRecord) -> dict[str, str]:
    """The tool's name, for each call that may reach beyond the run and its session, of which a fork has its own."""
    within = {*stream.delegations(), *(written.call_id for _, written in stream.of(FileWritten))}
    calls = (call for _, replied in stream.of(Replied) for call in replied.reply.message.tool_calls)
    return {call.id: call.name for call in calls if call.id not in within and call.name not in _WITHIN_THE_RUN}


def _effect_of(step: StepChanged) -> str | None:
    """The name of the function that it calls, or "send". An idempotent one may be so only by its key."""
    name = step.function
    acts = step.type == "effect" or (step.type == "idempotent" and name not in ("now", "parse"))
    return name if acts or (step.type, name) == ("resumable", "send") else None
