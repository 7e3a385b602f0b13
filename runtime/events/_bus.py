"""Delivers each event to the listeners and subscriptions that want it."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Iterable
from typing import cast, get_args

from actors.lowlevel import log
from runtime._settings import suggest
from runtime.errors import UsageError
from runtime.events._event import EVENT_TYPES, Event, EventType
from runtime.events._inlet import Inlet
from runtime.events._progress import Progress
from runtime.events._subscription import DropStrategy, Subscription

_RECENT_EVENTS = 1000

_Listener = Callable[[Event], object]
_Topic = tuple[str | None, str | None]  # a session or a run, or neither for everything


class EventBus:
    """One runtime's events. Use it on the runtime's loop; only `recent` may be called from another thread."""

    def __init__(self) -> None:
        # By topic, so that an event costs nothing for the subscribers of other runs.
        self._subscriptions: dict[_Topic, dict[Subscription, None]] = {}
        self._listeners: dict[EventType, dict[object, _Listener]] = {}
        self._recent: deque[Event] = deque(maxlen=_RECENT_EVENTS)
        self._closed = False
        self.progress = Progress()
        self.on_subscribe: Callable[[str | None, str | None, frozenset[str]], None] | None = None
        self.relay: Callable[[Inlet], None] | None = None  # gets each subscription to a run, if runs can be elsewhere

    async def publish(self, event: Event) -> None:
        """Deliver an event, then wait for any "block" subscriber that is full. Cancelling does not withdraw it."""
        for room in self._deliver(event, can_wait=True):
            await room

    def publish_nowait(self, event: Event, *, lossless: bool = False) -> None:
        """Deliver an event. Unless it is `lossless`, a "block" subscriber that is far behind gets a gap instead."""
        self._deliver(event, can_wait=lossless)

    def wants(self, type: EventType, session: str | None = None, run: str | None = None) -> bool:
        """Whether such an event is worth building. All but text are, since `recent` keeps them."""
        if type != "text" or self._listeners.get(type):
            return True
        for subscription in self._audience(session, run) if self._subscriptions else ():
            if type in subscription._types:
                return True
        return False

    def subscribe(
        self,
        *,
        session: str | None = None,
        run: str | None = None,
        types: Iterable[str] | None = None,
        max_queue: int = 1000,
        drop_strategy: DropStrategy = "drop_oldest",
    ) -> Subscription:
        """Queue matching events from this moment on.

        A subscription to one run ends after its `run_finished`, which is never dropped.
        """
        _check_queue(max_queue, drop_strategy)
        subscription = Subscription(session, run, known := known_types(types), max_queue, drop_strategy, self._detach)
        self._subscriptions.setdefault(_topic(subscription), {})[subscription] = None
        if self._closed:
            subscription._end()
            return subscription
        if run is not None and self.relay:
            self.relay(Inlet(subscription, run))
        if self.on_subscribe and not subscription._is_taken_over:
            self.on_subscribe(session, run, known)
        return subscription

    def listen(self, callback: _Listener, types: Iterable[str] | None = None) -> Callable[[], None]:
        """Call `callback` inside each publish, until the returned function is called. Its exceptions are logged."""
        token = object()
        tables = [self._listeners.setdefault(type, {}) for type in known_types(types)]
        for table in tables:
            table[token] = callback

        def remove() -> None:
            for table in tables:
                table.pop(token, None)

        return remove

    def recent(self, key: str | None = None) -> list[Event]:
        """The latest events other than text, oldest first: all of them, or one agent's."""
        events = self._recent.copy()  # one step under the GIL, where iterating is not
        return [event for event in events if key is None or event.key == key]

    def forget(self, session: str, is_its_run: Callable[[str], bool]) -> None:
        """Drop a session's recent events, and end the readers of it and of those of its runs that never finish."""
        self._recent = deque((each for each in self._recent if each.session != session), _RECENT_EVENTS)
        for followed in filter(is_its_run, list(self.progress.followers)):
            self.progress.note(followed, "end")
        for (_, run), group in list(self._subscriptions.items()):
            for subscription in list(group):
                if subscription._session == session or (run and is_its_run(run)):
                    subscription._end()

    def close(self) -> None:
        """End every subscription, once it has read what it holds."""
        self._closed = True
        self.progress.close()
        for subscription in [each for group in self._subscriptions.values() for each in group]:
            subscription._end()

    def _deliver(self, event: Event, can_wait: bool) -> list[asyncio.Future[None]]:
        if event.type != "text":
            self._recent.append(event)
            if event.type == "run_finished" and event.run:
                self.progress.note(event.run, "end")
        waits = []
        if self._subscriptions:
            for subscription in self._audience(event.session, event.run):
                if (room := subscription._offer(event, can_wait)) is not None:
                    waits.append(room)
        if listeners := self._listeners.get(event.type):
            for listener in tuple(listeners.values()):
                try:
                    listener(event)
                except Exception as error:
                    log(logging.ERROR, "events.listener_failed", type=event.type, exc_info=error)
        return waits

    def _audience(self, session: str | None, run: str | None) -> list[Subscription]:
        groups = self._subscriptions
        audience = [*groups.get((None, None), ())]
        if session is not None and (group := groups.get((session, None))):
            audience += group
        if run is not None and (group := groups.get((None, run))):
            audience += [each for each in group if not each._is_taken_over]
        return audience

    def _detach(self, subscription: Subscription) -> None:
        topic = _topic(subscription)
        del self._subscriptions[topic][subscription]
        if not self._subscriptions[topic]:
            del self._subscriptions[topic]


def _topic(subscription: Subscription) -> _Topic:
    return (subscription._session, None) if subscription._run is None else (None, subscription._run)


def known_types(types: Iterable[str] | None) -> frozenset[EventType]:
    """None stands for all. Raises UsageError."""
    if types is None:
        return EVENT_TYPES
    names = frozenset([types] if isinstance(types, str) else types)
    if unknown := names - EVENT_TYPES:
        name = min(unknown)
        raise UsageError("bad_subscription", f"unknown event type {name!r}; {suggest(name, EVENT_TYPES)}")
    return cast("frozenset[EventType]", names)


def _check_queue(max_queue: int, drop_strategy: str) -> None:
    if not isinstance(max_queue, int) or max_queue < 1:
        raise UsageError("bad_subscription", f"max_queue must be a whole number, 1 or more, not {max_queue!r}")
    if drop_strategy not in (strategies := get_args(DropStrategy)):
        remedy = suggest(str(drop_strategy), strategies)
        raise UsageError("bad_subscription", f"unknown drop_strategy {drop_strategy!r}; {remedy}")
