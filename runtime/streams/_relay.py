"""Keeps subscriptions to a run going when another replica has the run, or may take it.

A subscription hears the bus for as long as the run's events are all published here. From then on it is fed from the
journal, starting at the first entry that was not committed here. It never changes back: `follow` serves a run that is
here too, so it changes source once, however often the run moves.
"""

from __future__ import annotations

import asyncio
import contextvars
import logging
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace

from actors.lowlevel import log
from runtime._signals import Latch
from runtime.durable import next_seq_after
from runtime.errors import BeamtreeError
from runtime.events import Event, Inlet
from runtime.journal import MEMBERS, MISSED
from runtime.sessions import RunDirectory, TaskRun
from runtime.streams._follow import follow
from runtime.streams._reader import EventReader
from runtime.streams._timeline import number_of

_POLL = 5.0  # for a run that is accepted, and commits nothing
_ASKING = ("approval_requested", "approval_flagged", "question_asked")


@dataclass(slots=True, eq=False)
class _Subscriber:
    """A subscription to one run, and what it has had from the bus.

    Attributes:
        position: The `seq` of the run's next entry when it was last here. None if it never was.
        replying: The agents of whose reply it may hold a part.
        started: The agents at work of which it was told. That may come before their first entry is stored.
        asked: The approvals and questions that it was told of.
    """

    inlet: Inlet
    position: int | None = None
    replying: set[str | None] = field(default_factory=set)
    started: set[str | None] = field(default_factory=set)
    asked: set[tuple[object, ...]] = field(default_factory=set)

    def note(self, event: Event) -> None:
        if event.type == "model_started":
            self.replying.add(event.task)
        elif event.type == "model_finished":
            self.replying.discard(event.task)
        elif event.type == "agent_started":
            self.started.add(event.task)
        elif event.type == "agent_finished":
            self.started.discard(event.task)
        else:
            self.asked.add(_ask_in(event))

    def lacks(self, event: Event) -> bool:
        """Whether it needs an event from `follow`, which begins with what any reader that comes back might need."""
        if event.type == "reset" and event.data["reason"] == "reconnected":
            return event.task in self.replying
        if event.type == "agent_started" and event.task in self.started:
            self.started.remove(event.task)
            return False
        is_repeat = event.type in _ASKING and event.seq is None and _ask_in(event) in self.asked
        return not is_repeat and event.type != "approval_decided"


class Relay:
    """Moves a runtime's subscriptions from its bus to the shared journal, when their runs go elsewhere."""

    def __init__(self, directory: RunDirectory) -> None:
        self._directory = directory
        environment = directory.environment
        self._journal, self._bus, self._replicas = environment.journal, environment.bus, environment.replicas
        self._on_bus: dict[str, dict[_Subscriber, None]] = {}
        directory.on_move = self._note_move
        self._bus.listen(
            self._note_event, ["agent_started", "agent_finished", "model_started", "model_finished", *_ASKING]
        )
        self._replicas.on_heartbeat.append(self._review)
        for topic in (MEMBERS, MISSED):
            self._replicas.notices.listen(topic, self._look_for_endings)

    def add(self, inlet: Inlet) -> None:
        subscriber = _Subscriber(inlet)
        self._on_bus.setdefault(inlet.run, {})[subscriber] = None
        inlet.on_end(lambda: self._remove(subscriber))
        if run := self._directory.runs.get(inlet.run):
            subscriber.replying.update(self._bus.progress.drafts(run.id))
        elif self._replicas.has_peers:
            self._take_over(subscriber)

    def _remove(self, subscriber: _Subscriber) -> None:
        del self._on_bus[run := subscriber.inlet.run][subscriber]
        if not self._on_bus[run]:
            del self._on_bus[run]

    def _note_event(self, event: Event) -> None:
        for subscriber in self._on_bus.get(event.run or "", ()):
            subscriber.note(event)

    def _note_move(self, run: TaskRun, found: int | None) -> None:
        if run.id not in self._on_bus:
            return
        subscribers = list(self._on_bus[run.id])
        for subscriber in subscribers if run.stored_seq is not None else ():
            subscriber.position = run.stored_seq
        if found is not None:
            for subscriber in subscribers:
                if subscriber.position is not None and found > subscriber.position:
                    self._take_over(subscriber)
        elif self._replicas.has_peers:
            # An agent that is stored and has yet to run is announced only where it goes.
            starting = [agent.announce() for agent in run.open if not agent.announced]
            for subscriber in subscribers:
                self._take_over(subscriber, [each for each in starting if each.task not in subscriber.started])
        elif run.stored_seq is not None:
            self._directory.in_background(self._look_for_ending(run.id))

    def _review(self, lapsed: bool) -> None:
        for run in self._absent() if self._replicas.has_peers else ():
            self._take_over_all(run)

    def _look_for_endings(self, replica: str | None = None) -> None:
        if replica != self._replicas.own.name and replica not in self._replicas.others:
            for run in self._absent():
                self._directory.in_background(self._look_for_ending(run))

    async def _look_for_ending(self, run: str) -> None:
        """Move the subscriptions to a run that has ended. A replica may come, end one and go between two heartbeats."""
        if (record := await self._journal.run(run)) and record.finished_at is not None:
            self._take_over_all(run)

    def _absent(self) -> list[str]:
        return [run for run in self._on_bus if run not in self._directory.runs]

    def _take_over_all(self, run: str) -> None:
        for subscriber in list(self._on_bus.get(run, ())):
            self._take_over(subscriber)

    def _take_over(self, subscriber: _Subscriber, first: Sequence[Event] = ()) -> None:
        self._remove(subscriber)
        subscriber.inlet.take_over()
        task = asyncio.create_task(self._feed(subscriber, first), context=contextvars.Context())
        subscriber.inlet.on_end(task.cancel)

    async def _feed(self, subscriber: _Subscriber, first: Sequence[Event]) -> None:
        inlet = subscriber.inlet
        try:
            for event in first:
                subscriber.note(event)
                await inlet.put(event)
            position = await self._position_now(inlet.run) if subscriber.position is None else subscriber.position
            if position is None:
                await self._wait_accepted(inlet.run)
            after = 0 if position is None else number_of(position - 1)
            reader = EventReader(inlet.run, inlet.session, after, lambda _: True)
            async with aclosing(follow(reader, self._journal, self._bus.progress)) as events:
                async for event in events:
                    if subscriber.lacks(event):
                        await inlet.put(replace(event, seq=None))
        except BeamtreeError as error:
            if error.kind not in ("stopped", "journal_closed"):
                log(logging.ERROR, "events.relay_failed", run=inlet.run, exc_info=error)
        finally:
            inlet.end()

    async def _position_now(self, run: str) -> int | None:
        """The `seq` of the run's next entry, or None if it is yet to be submitted."""
        record, rows = await asyncio.gather(self._journal.run(run), self._journal.entries(run))
        return None if record is None else next_seq_after(rows)

    async def _wait_accepted(self, run: str) -> None:
        changed = Latch()
        with self._bus.progress.following(run, lambda _: changed.set()):
            while await self._journal.run(run) is None:
                await changed.wait_at_most(_POLL)
                changed = Latch()


def _ask_in(event: Event) -> tuple[object, ...]:
    return event.type, event.task, event.data.get("call_id"), event.data.get("id")
