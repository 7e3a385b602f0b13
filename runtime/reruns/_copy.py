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
    ends = {each.id: _last_place(each, changes) for each in original.streams.values()}
    rows: list[tuple[str, str | Entry, float | None]] = []
    going_on = {id: original.streams[id] for id, end in ends.items() if end >= 0}
    for line in original.lines:
        stream_id, entry = line.row.task, changes.get(line.seq, line.entry)
        if entry is None if stream_id == OWN_STREAM else line.place > ends[stream_id]:
            continue
        if isinstance(entry, Finished):
            del going_on[stream_id]
            rows += (
                (stream_id, kept, None),
                (stream_id, _unpaid(entry, session, original.streams[stream_id]), line.row.at),
            )
        else:
            rows.append((stream_id, line.row.data if entry is line.entry else entry or Dropped(), line.row.at))
    for stream_id, stream in going_on.items():
        rows += (
            (stream_id, entry, None) for entry in (kept, *_timeouts(stream, changes, now), *added.get(stream_id, ()))
        )
    texts = ((stream_id, entry if isinstance(entry, str) else storable(entry)[1], at) for stream_id, entry, at in rows)
    return [Append(id, stream_id, seq, text, at) for seq, (stream_id, text, at) in enumerate(texts)]


def _is_the_originals_own(line: PlacedEntry) -> bool:
    if not isinstance(entry := line.entry, Noted):
        return isinstance(entry, Crashed)
    name = entry.name
    return name in _OF_THE_ORIGINAL or name.startswith("spent_before/") or name.rpartition(".")[2] == "started_at"


def _unread_steers(original: Original) -> Changes:
    """Leaves out the steers that nobody read, since each of those runs has done its task itself."""
    read = set[str | None]()
    for stream in original.streams.values():
        last = max((line.place for line, _ in stream.of(InboxRead)), default=0)
        taken = max(
            (x.place for x, step in stream.of(StepChanged) if step.id.startswith("receive-") and step.value), default=0
        )
        read.update(message.run for line, message in stream.of(Received) if line.place < max(last, taken))
    steers = (x for x in original.lines if isinstance(x.entry, Received) and x.entry.run and x.entry.run not in read)
    return leave_out(steers)


def _last_place(stream: AgentRecord, changes: Changes) -> int:
    """The place of an agent's last entry that is kept, or -1 if the agent is left out."""
    return next((x.place for x in reversed(stream.lines) if changes.get(x.seq, x.entry) is not None), -1)


def _unpaid(finished: Finished, session: str, stream: AgentRecord) -> Finished:
    started = stream.lines[0].entry
    assert isinstance(started, Started)
    return Finished(outcome=finished.outcome.model_copy(update={"key": started.key_in(session), "usage": Usage()}))


def _timeouts(stream: AgentRecord, changes: Changes, now: float) -> Iterator[StepChanged]:
    """Entries that clear the timeouts under way, so that each starts afresh. A sleep still ends when it was due."""
    steps = (step for line in stream.lines if isinstance(step := changes.get(line.seq, line.entry), StepChanged))
    for step in {(each.scope, each.id): each for each in steps}.values():
        if step.status == "began" and step.type in ("timer", "receive") and step.until is not None:
            yield StepChanged(scope=step.scope, id=step.id, status="cleared", at=now)
