"""What one reader has been given, and so what it needs next. It does no I/O.

A reply's text has no number, and stands once the numbered `model_finished` after it has come. So a reader that comes
back may hold any part of a reply that was under way: it gets a `reset` for each, and then that reply from its start.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from runtime import journal
from runtime.errors import UsageError
from runtime.events import Draft, Event
from runtime.journal import RunRecord
from runtime.model import Reply
from runtime.streams._timeline import AgentProgress, Timeline, in_order, number_of


@dataclass(slots=True)
class _DraftShown:
    draft: Draft
    chunks: int = 0


class EventReader:
    """One reader of a run's events. It has had those up to `after`, and gets those it `wants`. Raises UsageError."""

    def __init__(self, run: str, session: str | None, after: int | str, wants: Callable[[Event], bool]) -> None:
        self.run = run
        self._session = session
        self._after = _checked(after)
        self._wants = wants
        self._timeline: Timeline | None = None
        self._shown: dict[str, _DraftShown] = {}
        # The agents that have had their `reset`. None from the first numbered event on: it cannot have seen past that.
        self._reset: set[str] | None = set()

    @property
    def position(self) -> int:
        """The `seq` of the first entry that it has not read."""
        return self._timeline.position if self._timeline else 0

    def knows(self, record: RunRecord) -> bool:
        """Whether this is the run that it has read, and not a later one with the same id."""
        return not self._timeline or self._timeline.record.accepted_at == record.accepted_at

    def gap(self, reason: str) -> Event:
        return Event("gap", self._session, self.run, data={"lost": None, "reason": reason})

    def committed(self, record: RunRecord, rows: Sequence[journal.Entry]) -> Iterator[Event | None]:
        """The events of the entries from `position` on. None follows each entry, so that the caller may pause."""
        return (each for each in self._committed(record, rows) if not each or each.type == "gap" or self._wants(each))

    def drafted(self, drafts: Mapping[str, Draft]) -> list[Event]:
        """What is new in the replies under way. One that is ahead of the entries that it has read must wait."""
        assert self._timeline is not None
        events: list[Event] = []
        for agent_id, draft in drafts.items():
            if (agent := self._timeline.replying.get(agent_id)) and agent.replied <= draft.position <= agent.length:
                events += self._draft(agent, draft)
        return list(filter(self._wants, events))

    def _committed(self, record: RunRecord, rows: Sequence[journal.Entry]) -> Iterator[Event | None]:
        is_first, has_ended = self._timeline is None, record.finished_at is not None
        timeline = self._timeline = self._timeline or Timeline(record)
        rows = in_order(rows) if is_first else sorted(rows, key=lambda row: row.seq)
        if is_first:
            self._session = record.session
            if self._after > number_of(rows[-1].seq if rows else -1) + has_ended:
                self._after = 0
                yield self.gap("unknown_seq")
            yield from self._numbered(timeline.accepted())
        for row in rows:
            yield from self._entry(timeline, row)
            yield None
        if self._after < number_of(timeline.position):
            yield from self._resets(timeline)
        if has_ended:
            for agent in timeline.agents.values():
                yield from self._forget(agent, "unfinished")
            yield from self._numbered(timeline.finished(record))
        elif is_first:
            yield from (replace(each, seq=None) for each in timeline.pending() if (each.seq or 0) <= self._after)
        self._reset = None

    def _entry(self, timeline: Timeline, row: journal.Entry) -> Iterator[Event]:
        if is_new := number_of(row.seq) > self._after:
            yield from self._resets(timeline)
        if row.seq > timeline.position and number_of(row.seq - 1) > self._after:
            yield self.gap("trimmed")
        agent = timeline.agents.get(row.task)
        try:
            event, reply = timeline.add(row)
        except (ValueError, LookupError):
            yield from [self.gap("unreadable")] if is_new else []
            return
        if not (event and is_new):
            return
        if agent and reply:
            yield from self._reply(agent, reply, row.at)
        elif agent and event.type == "agent_finished":
            yield from self._forget(agent, "unfinished")
        yield from self._numbered(event)

    def _numbered(self, event: Event) -> Iterator[Event]:
        if (event.seq or 0) > self._after and self._wants(event):
            self._reset = None
            yield event

    def _resets(self, timeline: Timeline) -> Iterator[Event]:
        if self._reset is not None:
            for agent_id in [agent_id for agent_id in timeline.replying if agent_id not in self._reset]:
                self._reset.add(agent_id)
                yield timeline.event("reset", {"reason": "reconnected"}, timeline.replying[agent_id])

    def _reply(self, agent: AgentProgress, reply: Reply, at: float) -> Iterator[Event]:
        """Bring its text to the one that was committed, which need not be the one that was streamed."""
        assert self._timeline is not None
        event, text = self._timeline.event, reply.message.text
        if (shown := self._shown.pop(agent.assignment.id, None)) is None:
            yield event("model_started", {"models": [reply.model]}, agent, at=at)
        elif text.startswith(seen := "".join(shown.draft.chunks[: shown.chunks])):
            text = text[len(seen) :]
        else:
            yield event("reset", {"reason": "changed"}, agent, at=at)
        if text:
            yield event("text", {"text": text}, agent, at=at)

    def _draft(self, agent: AgentProgress, draft: Draft) -> Iterator[Event]:
        assert self._timeline is not None
        event, shown = self._timeline.event, self._shown.get(agent.assignment.id)
        if shown is None:
            yield event("model_started", {"models": list(draft.models)}, agent)
        if shown is None or shown.draft is not draft:
            yield from self._forget(agent, draft.reason)
            shown = self._shown[agent.assignment.id] = _DraftShown(draft)
        text, shown.chunks = "".join(draft.chunks[shown.chunks :]), len(draft.chunks)
        if text:
            yield event("text", {"text": text}, agent)

    def _forget(self, agent: AgentProgress, reason: str) -> Iterator[Event]:
        assert self._timeline is not None
        if (shown := self._shown.pop(agent.assignment.id, None)) and shown.chunks:
            yield self._timeline.event("reset", {"reason": reason}, agent)


def _checked(after: int | str) -> int:
    """The number. Text is taken too, so that a `Last-Event-ID` header can be passed on as it is."""
    if isinstance(after, str) and after.isascii() and after.isdecimal() and len(after) < 20:
        return int(after)
    if type(after) is not int or after < 0:
        raise UsageError("bad_request", f"after must be an event's seq, or 0 for the start, not {after!r:.80}")
    return after
