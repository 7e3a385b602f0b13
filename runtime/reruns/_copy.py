"""The entries with which a retry or a fork begins."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from runtime._values import storable
from runtime.agents import Finished, Started
from runtime.durable import OWN_STREAM, Crashed, Dropped, Entry, InboxRead, Kept, Noted, Received, StepChanged
from runtime.journal import Append
from runtime.model import Usage
from runtime.reruns._original import AgentRecord, Changes, Original, PlacedEntry, leave_out

# The notes on how the original was stopped, and on its clocks. A team's is below the prefix of its ask.
_OF_THE_ORIGINAL = ("halted", "interrupted_by", "began", "time_held")


def copy_of(
    original: Original, changes: Changes, id: str, session: str, now: float, added: Mapping[str, Sequence[Entry]]
) -> list[Append]:
    """The writes that store the copy. Each agent's entries keep their places; those `added` follow, by agent."""
    changes = changes | leave_out(filter(_is_the_originals_own, original.own)) | _unread_steers(original)
    kept = Kept(run=original.record.id, at=now)
    ends = {each.id: _last_place(each, changes) for each in original.agents.values()}
    rows: list[tuple[str, str | Entry, float | None]] = []
    going_on = {id: original.agents[id] for id, end in ends.items() if end >= 0}
    for placed in original.entries:
        agent_id, entry = placed.row.task, changes.get(placed.seq, placed.entry)
        if entry is None if agent_id == OWN_STREAM else placed.place > ends[agent_id]:
            continue
        if isinstance(entry, Finished):
            del going_on[agent_id]
            rows += (
                (agent_id, kept, None),
                (agent_id, _unpaid(entry, session, original.agents[agent_id]), placed.row.at),
            )
        else:
            rows.append((agent_id, placed.row.data if entry is placed.entry else entry or Dropped(), placed.row.at))
    for agent_id, agent in going_on.items():
        rows += ((agent_id, entry, None) for entry in (kept, *_timeouts(agent, changes, now), *added.get(agent_id, ())))
    texts = ((agent_id, entry if isinstance(entry, str) else storable(entry)[1], at) for agent_id, entry, at in rows)
    return [Append(id, agent_id, seq, text, at) for seq, (agent_id, text, at) in enumerate(texts)]


def _is_the_originals_own(placed: PlacedEntry) -> bool:
    if not isinstance(entry := placed.entry, Noted):
        return isinstance(entry, Crashed)
    name = entry.name
    return name in _OF_THE_ORIGINAL or name.startswith("spent_before/") or name.rpartition(".")[2] == "started_at"


def _unread_steers(original: Original) -> Changes:
    """Leaves out the steers that nobody read, since each of those runs has done its task itself."""
    read = set[str | None]()
    for agent in original.agents.values():
        last = max((placed.place for placed, _ in agent.of(InboxRead)), default=0)
        taken = max(
            (x.place for x, step in agent.of(StepChanged) if step.id.startswith("receive-") and step.value), default=0
        )
        read.update(message.run for placed, message in agent.of(Received) if placed.place < max(last, taken))
    steers = (x for x in original.entries if isinstance(x.entry, Received) and x.entry.run and x.entry.run not in read)
    return leave_out(steers)


def _last_place(agent: AgentRecord, changes: Changes) -> int:
    """The place of an agent's last entry that is kept, or -1 if the agent is left out."""
    return next((x.place for x in reversed(agent.entries) if changes.get(x.seq, x.entry) is not None), -1)


def _unpaid(finished: Finished, session: str, agent: AgentRecord) -> Finished:
    started = agent.entries[0].entry
    assert isinstance(started, Started)
    return Finished(outcome=finished.outcome.model_copy(update={"key": started.key_in(session), "usage": Usage()}))


def _timeouts(agent: AgentRecord, changes: Changes, now: float) -> Iterator[StepChanged]:
    """Entries that clear the timeouts under way, so that each starts afresh. A sleep still ends when it was due."""
    steps = (step for placed in agent.entries if isinstance(step := changes.get(placed.seq, placed.entry), StepChanged))
    for step in {(each.scope, each.id): each for each in steps}.values():
        if step.status == "began" and step.type in ("timer", "receive") and step.until is not None:
            yield StepChanged(scope=step.scope, id=step.id, status="cleared", at=now)
