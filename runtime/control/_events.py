"""Events for clients: those just past, and those to come."""

from __future__ import annotations

import asyncio
import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable
from contextlib import ExitStack, aclosing, suppress
from functools import partial
from typing import TYPE_CHECKING, Self, cast

from runtime._settings import suggest
from runtime.control import answers
from runtime.control._arguments import parse_key
from runtime.control._main_loop import MainLoop
from runtime.control.operations import Events
from runtime.errors import UsageError
from runtime.events import EVENT_TYPES, Event, EventBus
from runtime.sessions import Sessions

if TYPE_CHECKING:
    from runtime.streams import Entries, EventReader

_BATCH = 200
_GATHER_FOR = 0.01
_KEPT_EACH = 6
_MOST_AGENTS = 100_000
_PROMPT_FIELDS = frozenset({"task", "output", "arguments", "todos", "steps", "prompt", "message"})


def as_json(event: Event, *, prompts: bool = True) -> answers.Event:
    fields = event.to_json()
    if not prompts:
        fields["data"] = {name: value for name, value in event.data.items() if name not in _PROMPT_FIELDS}
    return cast("answers.Event", fields)


def check_filter(wanted: Events) -> None:
    if wanted.after is not None and wanted.run is None:
        raise UsageError("bad_request", "events are numbered within a run, so `after` and Last-Event-ID need a run")
    if wanted.key is not None:
        parse_key(wanted.key)
    for name in wanted.types:
        if name not in EVENT_TYPES:
            raise UsageError("bad_request", f"there is no event type {name[:80]!r}; {suggest(name[:80], EVENT_TYPES)}")


def matches(wanted: Events, event: Event) -> bool:
    return event.type == "gap" or (
        wanted.session in (None, event.session)
        and wanted.run in (None, event.run)
        and wanted.key in (None, event.key)
        and (not wanted.types or event.type in wanted.types)
    )


def latest(wanted: Events, events: Iterable[Event]) -> answers.EventList:
    check_filter(wanted)
    found = [event for event in events if matches(wanted, event)]
    return {"events": [as_json(event) for event in found[max(0, len(found) - wanted.limit) :]]}


async def since(wanted: Events, journal: Entries) -> answers.EventList:
    from runtime.streams import events_since

    return {"events": [as_json(each) for each in await events_since(_reader_for(wanted), journal, wanted.limit)]}


def _reader_for(wanted: Events) -> EventReader:
    from runtime.streams import EventReader

    check_filter(wanted)
    return EventReader(wanted.run or "", wanted.session, wanted.after or 0, partial(matches, wanted))


class _Feed(ABC):
    """Events for a reader on any thread, which takes them from the runtime's loop a batch at a time."""

    def __init__(self, loop: MainLoop) -> None:
        self._loop = loop
        self._batch: deque[Event] = deque()
        self._cleanup = ExitStack()

    async def open(self) -> None:
        await self._loop.run(self._start)

    def close(self) -> None:
        self._loop.call_soon(self._cleanup.close)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> answers.Event:
        return as_json(await self._next())

    async def _next(self) -> Event:
        if not self._batch:
            await self._loop.run(self._pull, wait_if_blocked=True)
        if not self._batch:
            raise StopAsyncIteration
        return self._batch.popleft()

    @abstractmethod
    async def _start(self) -> None: ...

    @abstractmethod
    async def _pull(self) -> None:
        """Add the next events to the batch, or none at the end."""


class ResumedFeed(_Feed):
    """A run's events `after` a number. While the reader does not read, the journal keeps the rest."""

    def __init__(self, wanted: Events, bus: EventBus, sessions: Sessions, loop: MainLoop) -> None:
        from runtime.streams import follow

        super().__init__(loop)
        self._events = follow(_reader_for(wanted), sessions.directory.environment.journal, bus.progress)
        self._ready: asyncio.Queue[Event | Exception | None] = asyncio.Queue(_BATCH)

    async def _start(self) -> None:
        self._cleanup.callback(asyncio.create_task(self._fill()).cancel)

    async def _fill(self) -> None:
        try:
            async with aclosing(self._events):
                async for event in self._events:
                    await self._ready.put(event)
        except Exception as error:
            await self._ready.put(error)
        while True:  # a pull may take the end along with the last events, and the next needs it too
            await self._ready.put(None)

    async def _pull(self) -> None:
        while not (self._batch and self._ready.empty()) and (event := await self._ready.get()):
            if isinstance(event, Exception):
                raise event
            self._batch.append(event)


class LiveFeed(_Feed):
    """The events from now on. While the reader does not read, the subscription's own bound applies."""

    def __init__(self, wanted: Events, bus: EventBus, sessions: Sessions, loop: MainLoop) -> None:
        check_filter(wanted)
        super().__init__(loop)
        self._wanted = wanted
        self._bus = bus
        self._sessions = sessions

    async def _next(self) -> Event:
        while not matches(self._wanted, event := await super()._next()):
            pass
        return event

    async def _start(self) -> None:
        wanted = self._wanted
        session = wanted.session or (wanted.key and parse_key(wanted.key).session)
        subscription = self._bus.subscribe(session=session, run=wanted.run, types=wanted.types or None)
        self._subscription = self._cleanup.enter_context(subscription)
        if wanted.run is not None and (ending := await self._past_ending(wanted.run)):
            await self._gather(math.inf)
            subscription.close()
            if not any(event.type == "run_finished" for event in self._batch):
                self._batch.append(ending)

    async def _past_ending(self, run: str) -> Event | None:
        try:
            return await self._sessions.finished_event(run)
        except UsageError:  # it is yet to be submitted
            return None

    async def _pull(self) -> None:
        if (first := await anext(self._subscription, None)) is not None:
            self._batch.append(first)
            await self._gather(_BATCH)

    async def _gather(self, most: float) -> None:
        with suppress(TimeoutError, StopAsyncIteration):
            async with asyncio.timeout(_GATHER_FOR):
                while len(self._batch) < most:
                    self._batch.append(await anext(self._subscription))


class AgentEvents:
    """Each working agent's last few events. The bus keeps too few to explain an agent that hung long ago."""

    TYPES = EVENT_TYPES - {"text", "gap", "run_accepted", "run_finished", "actor_crashed"}

    def __init__(self) -> None:
        self._events: dict[str, tuple[Event, ...]] = {}

    def record(self, event: Event) -> None:
        if event.key is None:
            return
        if event.type == "agent_finished":
            self._events.pop(event.key, None)
        elif (events := self._events.get(event.key)) is not None:
            self._events[event.key] = (*events[1 - _KEPT_EACH :], event)
        elif event.type == "agent_started" and len(self._events) < _MOST_AGENTS:
            self._events[event.key] = (event,)

    def forget(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._events.pop(key, None)

    def forget_session(self, session: str) -> None:
        self.forget([key for key, events in self._events.items() if events[-1].session == session])

    def of(self, keys: Iterable[str]) -> list[Event]:
        return sorted((event for key in keys for event in self._events.get(key, ())), key=lambda event: event.at)
